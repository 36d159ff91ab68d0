"""Pictures of plants, and a window to show them in."""

import math
import os
from collections.abc import Sequence

import numpy as np

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
import pygame

_SIZE = (600, 300)
_INK, _POLE, _FORCE, _PUSH = (40, 44, 52), (196, 150, 96), (31, 119, 180), (214, 39, 40)
_PIXELS_PER_NEWTON = 6


def cart_pole(position: float, angle: float, force: float, push: float, length: float, limit: float) -> np.ndarray:
    """The cart on its track, with arrows for the controller's force and for the disturbance."""
    surface = _blank()
    scale, track = (_SIZE[0] - 40) / (2 * limit), 230
    x = _SIZE[0] / 2 + position * scale
    pygame.draw.line(surface, _INK, (20, track), (_SIZE[0] - 20, track))
    for mark in (20, _SIZE[0] / 2, _SIZE[0] - 20):
        pygame.draw.line(surface, _INK, (mark, track), (mark, track + 8))
    pygame.draw.rect(surface, _INK, (x - 28, track - 30, 56, 30), border_radius=4)
    tip = (x + 2 * length * scale * math.sin(angle), track - 26 - 2 * length * scale * math.cos(angle))
    pygame.draw.line(surface, _POLE, (x, track - 26), tip, 8)
    for row, (name, value, colour) in enumerate((("force", force, _FORCE), ("disturbance", push, _PUSH))):
        _write(surface, f"{name} {value:+.1f} N", row, colour)
        if abs(value) > 0.05:
            y, end = track + 22 + 24 * row, x + value * _PIXELS_PER_NEWTON
            pygame.draw.line(surface, colour, (x, y), (end, y), 5)
            pygame.draw.polygon(surface, colour, [(end, y - 8), (end, y + 8), (end + math.copysign(11, value), y)])
    return _pixels(surface)


def readout(names: Sequence[str], state: np.ndarray, action: np.ndarray, disturbance: np.ndarray) -> np.ndarray:
    """The values as text, for a plant that has no picture of its own."""
    surface = _blank()
    _write(surface, "action " + "  ".join(f"{value:+.4g}" for value in action), 0, _FORCE)
    _write(surface, "disturbance " + "  ".join(f"{value:+.4g}" for value in disturbance), 1, _PUSH)
    for i, value in enumerate(state):
        _write(surface, f"{names[i] if names else f'x[{i}]'} {value:+.6g}", i + 2, _INK)
    return _pixels(surface)


class Window:
    def __init__(self, shape: tuple[int, ...], fps: int) -> None:
        pygame.display.init()
        self.screen = pygame.display.set_mode((shape[1], shape[0]))
        self.clock, self.fps = pygame.time.Clock(), fps

    def show(self, picture: np.ndarray) -> None:
        self.screen.blit(pygame.surfarray.make_surface(picture.swapaxes(0, 1)), (0, 0))
        pygame.event.pump()
        pygame.display.flip()
        self.clock.tick(self.fps)

    def close(self) -> None:
        pygame.display.quit()


def _blank() -> pygame.Surface:
    surface = pygame.Surface(_SIZE)
    surface.fill((255, 255, 255))
    return surface


def _write(surface: pygame.Surface, text: str, row: int, colour: tuple[int, int, int]) -> None:
    pygame.font.init()
    surface.blit(pygame.font.Font(None, 26).render(text, True, colour), (20, 14 + 24 * row))


def _pixels(surface: pygame.Surface) -> np.ndarray:
    return pygame.surfarray.array3d(surface).swapaxes(0, 1)
