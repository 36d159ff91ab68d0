"""A controller of a fixed law, whose few parameters are in the plant's own units."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_signrl.controllers.base import Controller, Tensor
from signrl_envs.ranges import Uniform, is_finite

type Bounds = list[float] | None
"""The lowest and highest value of a parameter, which may be equal. None is for any value."""

# An unbounded parameter is FINEST * sinh(coordinate), which is logarithmic on either side of 0.
FINEST = 1e-6
UNBOUNDED_UNIT = 12.0  # The first positions reach to about 1e3.


def bounds_of(name: str, value: Any) -> Bounds:
    if value is None:
        return None
    if isinstance(value, Uniform):
        return [float(value.low), float(value.high)]
    if not is_finite(value) or abs(value) > 1e30:
        raise ValueError(f"`{name}` is {value!r}. Give a number to fix it, a Uniform to bound it, or None.")
    return [float(value), float(value)]


@dataclass(frozen=True)
class Tuned(Controller):
    """:param bounds: For each weight."""

    bounds: list[Bounds]

    is_tuned = True

    def tensors(self, glorot: bool) -> list[Tensor]:
        coordinates = [(0.0, 1.0) if bounds else self.unbounded(i) for i, bounds in enumerate(self.bounds)]
        return [
            Tensor(np.full(1, origin, np.float32), unit, scale_rate=0.0, is_matrix=True) for origin, unit in coordinates
        ]

    def unbounded(self, i: int) -> tuple[float, float]:
        """The origin and unit of the coordinate of a weight that has no bounds."""
        return 0.0, UNBOUNDED_UNIT

    def centre(self, weights: np.ndarray) -> None:
        """A sine reaches both bounds smoothly, and has no flat end to get lost on."""
        coordinates = weights.astype(float)
        weights[:] = FINEST * sinh(coordinates)
        for i, bounds in enumerate(self.bounds):
            if bounds:
                low, high = bounds
                weights[:, i] = low + (high - low) * (1 + np.sin(coordinates[:, i])) / 2

    def uncentre(self, weights: np.ndarray) -> None:
        values = weights.astype(float)
        weights[:] = np.arcsinh(values / FINEST)
        for i, bounds in enumerate(self.bounds):
            if bounds:
                low, high = bounds
                weights[:, i] = np.arcsin(np.clip(2 * (values[:, i] - low) / ((high - low) or math.inf) - 1, -1, 1))

    def values(self, weights: np.ndarray) -> list[float]:
        """A value that float32 has rounded past its bound is put back on it."""
        shortest = [float(str(weight)) for weight in weights]
        return [
            min(max(value, bounds[0]), bounds[1]) if bounds and _is_near(value, *bounds) else value
            for value, bounds in zip(shortest, self.bounds, strict=True)
        ]

    def tuned(self, weights: np.ndarray) -> dict[str, Any]:
        """Its parameters by name."""
        raise NotImplementedError


def sinh(coordinates: np.ndarray) -> np.ndarray:
    """Held where a product of two still fits in float32."""
    return np.sinh(np.clip(coordinates, -45.0, 45.0))


def _is_near(value: float, low: float, high: float) -> bool:
    return low - 1e-6 * abs(low) <= value <= high + 1e-6 * abs(high)
