"""A plant and its controller as functions of z: the plant's state, its integrals, and the controller's memory."""

import numpy as np

from sb3_signrl.analysis.wrappers import Control
from sb3_signrl.linear.sampled import SampledPlant


class Feedback:
    """The first `n` entries of z are the plant's."""

    def __init__(self, plant: SampledPlant, control: Control) -> None:
        self.plant = plant
        self.control = control
        self.n = len(plant.start)
        self.start = np.append(plant.start, np.zeros(control.n_memory))

    def act(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The action and the next memory."""
        return self.control.act(self.plant.observe(z[: self.n]), z[self.n :])

    def change(self, z: np.ndarray, u: np.ndarray | None = None) -> np.ndarray:
        """How z changes in one sample, if the plant gets the action u. By default it gets the controller's."""
        action, memory = self.act(z)
        following = self.plant.step(z[: self.n], action if u is None else u)
        return self.difference(np.append(following, memory), z)

    def started_at(self, x: np.ndarray) -> np.ndarray:
        """The plant's entries x, with the memory of a controller that has seen them once."""
        return np.append(x, self.control.act(self.plant.observe(x), self.start[self.n :])[1])

    def difference(self, z: np.ndarray, other: np.ndarray) -> np.ndarray:
        """z - other, with wrapped states taken the short way round."""
        difference = z - other
        difference[..., : self.n] = self.plant.difference(z[..., : self.n], other[..., : self.n])
        return difference

    def scales(self, z: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of z and of the observation. They follow from the plant's: see `SampledPlant.scale`."""
        x = z[: self.n]
        x_scale = self.plant.scale(x, u)
        y = self.plant.observe(x)
        y_scale = _scale(np.array([self.plant.observe(x + shift) - y for shift in np.diag(x_scale)]), y)
        memory = z[self.n :]
        if not len(memory):
            return x_scale, y_scale
        share = 1e-3 if self.control.is_float64 else 1.0  # Short of saturation, but above rounding.
        usual = self._memories(y, memory)
        moves = [self._memories(y + share * shift, memory) - usual for shift in np.diag(y_scale)]
        return np.append(x_scale, _scale(np.vstack(moves) / share, memory)), y_scale

    def _memories(self, y: np.ndarray, memory: np.ndarray) -> np.ndarray:
        """The memory at each of some steps for which the observation is held."""
        memories = [memory]
        for _ in range(max(10, len(memory))):
            memories.append(self.control.act(y, memories[-1])[1])
        return np.array(memories)


def _scale(moves: np.ndarray, value: np.ndarray) -> np.ndarray:
    """The largest of moves[trial][entry]. What nothing moves has no scale of its own."""
    largest = np.nan_to_num(np.abs(moves), posinf=0.0).max(axis=0)
    return np.where(largest > 0, np.maximum(largest, 1e-3 * np.abs(value)), np.maximum(np.abs(value), 1.0))
