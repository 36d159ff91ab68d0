"""
How a particle's position becomes a network's weights.

Each tensor (a layer's matrix, or its biases) has a unit, and may have a gain that the particle carries:
weight = origin + unit * exp(gain) * coordinate. The right scale differs twentyfold between tasks,
and one gain can find it in a few generations where a hundred weights would each have to.

In a centred genome the last coordinates give the outputs at the mean observation, rather than the last
biases. A change to any other weight then leaves the operating point where it is.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from sb3_signrl.controllers.forward import CHOOSE, Architecture, run_layers
from signrl_envs.compiling.jit import jit

# For a matrix and for its biases: how far one unit of a gain's coordinate moves its logarithm.
FIRST_RATES, RATES = (0.28, 0.11), (0.23, 0.2)
CHOICE_RATE = 0.2  # Scale matters little where only the largest output counts, and searching it adds noise.
FIRST, LAST, LINEAR, HIDDEN = (3.9, 5.0), (0.62, 0.63), (0.9, 0.7), (0.5, 0.5)  # See `_units`.

_WARM_SIZE = 20.0  # Given weights lie this many units from 0, so turbulence only nudges them.


class Genome(NamedTuple):
    ends: np.ndarray  # Where each tensor ends.
    unit: np.ndarray
    rate: np.ndarray  # Empty where particles carry no gains.
    origin: np.ndarray
    centred: bool

    @classmethod
    def of(cls, policy: nn.Module, head: int, plain: bool, adapt_gains: bool, centred: bool) -> Genome:
        """:param plain: Whether every unit is Glorot's standard deviation itself."""
        owners = {id(p): module for module in policy.modules() for p in module.parameters(recurse=False)}
        tensors = list(policy.parameters())
        # A bias takes its scale from the matrix beside it.
        matrices = [
            p if p.ndim > 1 else next((m for m in owners[id(p)].parameters(False) if m.ndim > 1), None) for p in tensors
        ]
        layers = [matrix for matrix in matrices if matrix is not None]
        unit, rate, origin = [], [], []
        for tensor, matrix in zip(tensors, matrices, strict=True):
            is_bias = tensor is not matrix
            rate.append((FIRST_RATES if matrix is layers[0] and len(layers) > 1 else RATES)[is_bias])
            if matrix is None:  # Such as LayerNorm's scale, which belongs near its initial value.
                unit.append(0.02)
                origin.append(tensor.detach().numpy().ravel())
                continue
            unit.append(_glorot(matrix) if plain else _units(matrix, layers)[is_bias])
            origin.append(np.zeros(tensor.numel(), np.float32))
        ends = np.cumsum([tensor.numel() for tensor in tensors])
        rates = np.array(rate if adapt_gains else [], float) * (CHOICE_RATE if head == CHOOSE else 1.0)
        return cls(ends, np.array(unit), rates, np.concatenate(origin), bool(centred))

    @property
    def n_coordinates(self) -> int:
        return len(self.origin) + len(self.rate)

    def around(self, net: Architecture, weights: np.ndarray) -> tuple[Genome, np.ndarray]:
        """A genome whose units suit these weights, and their position in it."""
        tensors = np.split(weights - self.origin, self.ends[:-1])
        if self.centred:
            tensors[-1] = _outputs_at_rest(net, weights)
        sizes = np.maximum([np.sqrt(np.mean(np.square(tensor))) for tensor in tensors], 0.1 * self.unit)
        unit = sizes / _WARM_SIZE
        position = np.concatenate(
            [*(tensor / u for tensor, u in zip(tensors, unit, strict=True)), np.zeros(len(self.rate))]
        )
        return self._replace(unit=unit), position.astype(np.float32)


def _glorot(matrix: Tensor) -> float:
    return math.sqrt(2 / (matrix.numel() / matrix.shape[0] + matrix.numel() / matrix.shape[1]))


def _units(matrix: Tensor, layers: Sequence[Tensor]) -> tuple[float, float]:
    """
    The units of a matrix and of its biases.

    With few inputs, a swarm can afford to search sharply bent functions. With many, it does better among
    nearly linear ones: small first weights, which the last layer makes up for.
    """
    n_inputs, glorot = layers[0][0].numel(), _glorot(matrix)
    straightness = min(max(n_inputs, 2), 16)
    if len(layers) == 1:
        return LINEAR[0] * glorot, LINEAR[1] * glorot
    if matrix is layers[0]:
        return FIRST[0] / (straightness * math.sqrt(n_inputs)), FIRST[1] / (straightness * math.sqrt(n_inputs))
    if matrix is layers[-1]:
        return LAST[0] * math.sqrt(straightness) * glorot, LAST[1] * glorot
    return HIDDEN[0] * glorot, HIDDEN[1] * glorot


@jit
def decode(genome: Genome, net: Architecture, positions: np.ndarray, weights: np.ndarray) -> None:
    """Fill a row of `weights` for each row of `positions`."""
    values = np.zeros(net.sizes.sum(), np.float32)
    for k in range(len(positions)):
        start = 0
        for t, end in enumerate(genome.ends):
            gain = genome.rate[t] * positions[k, len(genome.origin) + t] if len(genome.rate) else 0.0
            scale = np.float32(genome.unit[t] * math.exp(gain))
            source, origin, target = positions[k, start:end], genome.origin[start:end], weights[k, start:end]
            for i in range(len(target)):
                target[i] = origin[i] + scale * source[i]
            start = end
        if genome.centred:
            first = run_layers(net, weights[k], values)
            for j in range(len(target)):
                target[j] += target[j] - values[first + j]


@jit
def _outputs_at_rest(net: Architecture, weights: np.ndarray) -> np.ndarray:
    values = np.zeros(net.sizes.sum(), np.float32)
    return values[run_layers(net, weights, values) :]
