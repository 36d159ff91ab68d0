"""Pictures of plants, and a window to show them in."""

import math
import os
from collections.abc import Sequence

import numpy as np

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
import pygame
from pygame import draw

_WIDTH = 600
_HEIGHT = 300
_MARGIN = 20
_INK = "#282c34"
_POLE = "#c49660"
_FORCE = "#1f77b4"
_PUSH = "#d62728"
_PIXELS_PER_NEWTON = 6


def cart_pole(position: float, angle: float, force: float, push: float, length: float, limit: float) -> np.ndarray:
    """The cart on its track, with arrows for the controller's force and for the disturbance."""
    surface = _blank()
    scale = (_WIDTH - 2 * _MARGIN) / (2 * limit)
    track = 230
    x = _WIDTH / 2 + position * scale
    draw.line(surface, _INK, (_MARGIN, track), (_WIDTH - _MARGIN, track))
    for mark in (_MARGIN, _WIDTH / 2, _WIDTH - _MARGIN):
        draw.line(surface, _INK, (mark, track), (mark, track + 8))
    draw.rect(surface, _INK, (x - 28, track - 30, 56, 30), border_radius=4)
    tip = (x + 2 * length * scale * math.sin(angle), track - 26 - 2 * length * scale * math.cos(angle))
    draw.line(surface, _POLE, (x, track - 26), tip, 8)
    for row, (name, value, colour) in enumerate((("force", force, _FORCE), ("disturbance", push, _PUSH))):
        _write(surface, f"{name} {value:+.1f} N", row, colour)
        if abs(value) > 0.05:
            y = track + 22 + 24 * row
            end = x + value * _PIXELS_PER_NEWTON
            draw.line(surface, colour, (x, y), (end, y), 5)
            draw.polygon(surface, colour, [(end, y - 8), (end, y + 8), (end + math.copysign(11, value), y)])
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
        self.clock = pygame.time.Clock()
        self.fps = fps

    def show(self, picture: np.ndarray) -> None:
        self.screen.blit(pygame.surfarray.make_surface(picture.swapaxes(0, 1)), (0, 0))
        pygame.event.pump()
        pygame.display.flip()
        self.clock.tick(self.fps)

    def close(self) -> None:
        pygame.display.quit()


def _blank() -> pygame.Surface:
    surface = pygame.Surface((_WIDTH, _HEIGHT))
    surface.fill("white")
    return surface


def _write(surface: pygame.Surface, text: str, row: int, colour: str) -> None:
    pygame.font.init()
    surface.blit(pygame.font.Font(None, 26).render(text, True, colour), (_MARGIN, 14 + 24 * row))


def _pixels(surface: pygame.Surface) -> np.ndarray:
    return pygame.surfarray.array3d(surface).swapaxes(0, 1)
