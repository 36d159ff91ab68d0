"""
How a particle's position becomes a network's weights.

Each tensor (a layer's matrix, or its biases) may have a scale that the particle carries:
weight = origin + unit * exp(log_scale) * coordinate. The right scale differs twentyfold between tasks,
and one coordinate can find it in a few generations where a hundred weights would each have to.

In a centred genome the last coordinates give the outputs at the mean observation, rather than the last
biases. A change to any other weight then leaves the operating point where it is.
"""

import math
from typing import NamedTuple

import numpy as np

from sb3_signrl.controllers.base import Controller, Tensor
from signrl_envs.compiling.jit import jit

_WARM_SIZE = 20.0  # Given weights lie this many units from 0, so turbulence only nudges them.


class Genome(NamedTuple):
    ends: np.ndarray  # Where each tensor ends.
    unit: np.ndarray  # For each weight.
    rate: np.ndarray  # Empty where particles carry no scales.
    origin: np.ndarray
    centred: bool

    @classmethod
    def of(cls, tensors: list[Tensor], adapt_scales: bool, centred: bool) -> Genome:
        return cls(
            ends=np.cumsum([tensor.origin.size for tensor in tensors]),
            unit=np.concatenate([np.full(tensor.origin.size, tensor.unit) for tensor in tensors]),
            rate=np.array([tensor.scale_rate for tensor in tensors if adapt_scales], float),
            origin=np.concatenate([tensor.origin for tensor in tensors]),
            centred=bool(centred),
        )

    @property
    def n_coordinates(self) -> int:
        return len(self.origin) + len(self.rate)

    def decode(self, controller: Controller, positions: np.ndarray, weights: np.ndarray) -> None:
        """Fill a row of `weights` for each row of `positions`."""
        _scale(self, positions, weights)
        if self.centred:
            controller.centre(weights[: len(positions)])

    def around(self, controller: Controller, weights: np.ndarray) -> tuple[Genome, np.ndarray]:
        """A genome whose units suit these weights, and their position in it."""
        weights = weights.copy()
        if self.centred:
            controller.uncentre(weights[None])
        offsets = weights - self.origin
        sizes = [np.full(len(tensor), np.sqrt(np.mean(tensor**2))) for tensor in np.split(offsets, self.ends[:-1])]
        unit = np.maximum(np.concatenate(sizes), 0.1 * self.unit) / _WARM_SIZE
        return self._replace(unit=unit), np.append(offsets / unit, np.zeros(len(self.rate))).astype(np.float32)


@jit
def _scale(genome: Genome, positions: np.ndarray, weights: np.ndarray) -> None:
    for k in range(len(positions)):
        start = 0
        for t, end in enumerate(genome.ends):
            log_scale = genome.rate[t] * positions[k, len(genome.origin) + t] if len(genome.rate) else 0.0
            scale = math.exp(log_scale)
            source = positions[k, start:end]
            origin = genome.origin[start:end]
            unit = genome.unit[start:end]
            target = weights[k, start:end]
            for i in range(len(target)):
                target[i] = origin[i] + np.float32(unit[i] * scale) * source[i]
            start = end
