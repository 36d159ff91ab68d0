"""The last stage of every controller, which turns its outputs into an action."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_signrl.controllers.encoding import choice_counts
from sb3_signrl.controllers.simd import clamp, double, if_greater, inline, load, store, tanh
from signrl_envs.simulation.integrals import SATURATION

SQUASH = 0  # scale * tanh(output) + offset
CLIP = 1  # scale * output + offset, clipped to the bounds
CHOOSE = 2  # The place of the largest of a group of outputs, which has one for each value from low to high
THRESHOLD = 3  # 1 if the output is positive


class Head(NamedTuple):
    """The arrays have an entry for each action."""

    kind: int
    low: np.ndarray
    high: np.ndarray
    scale: np.ndarray
    offset: np.ndarray

    @classmethod
    def between(cls, kind: int, low: np.ndarray, high: np.ndarray) -> Head:
        return cls(kind, low, high, (high - low) / 2, (high + low) / 2)

    @classmethod
    def of(cls, space: Any) -> Head:
        if isinstance(space, spaces.Box):
            return cls.between(SQUASH, *_float_bounds(space))
        if isinstance(space, spaces.MultiBinary):
            return cls.between(THRESHOLD, np.zeros(spaces.flatdim(space)), np.ones(spaces.flatdim(space)))
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            raise ValueError(f"`env` has the actions {space}. Use Box, Discrete, MultiDiscrete or MultiBinary.")
        low = np.ravel(space.start).astype(float)
        return cls.between(CHOOSE, low, low + choice_counts(space) - 1)

    @property
    def groups(self) -> list[int]:
        """The number of outputs for each action."""
        return (self.high - self.low + 1).astype(int).tolist() if self.kind == CHOOSE else [1] * len(self.low)

    def clipping(self) -> Head:
        """For outputs that are in the action's own units."""
        return Head(CLIP, self.low, self.high, np.ones_like(self.low), np.zeros_like(self.low))


def _float_bounds(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """Flat float64 bounds. A 64-bit integer may round outwards, so such a bound is moved back in."""
    low = space.low.astype(float).ravel()
    high = space.high.astype(float).ravel()
    if not (np.abs([low, high]) < 1e30).all():  # Many envs spell "unbounded" as the largest float32.
        raise ValueError(
            f"`env` has unbounded actions, {space}. SIGNRL scales its output to the bounds, so give finite ones. "
            "Leave out any ClipAction wrapper, which hides them."
        )
    # Python compares a float with an integer exactly, and NumPy does not.
    too_low = low.astype(object) < space.low.astype(object).ravel()
    too_high = high.astype(object) > space.high.astype(object).ravel()
    return np.where(too_low, np.nextafter(low, np.inf), low), np.where(too_high, np.nextafter(high, -np.inf), high)


@inline
def to_action(head: Head, values: np.ndarray, first: int, action: np.ndarray) -> Any:
    """Map the outputs that begin at values[first] to an action. Returns the share of it that is saturated."""
    zero = if_greater(load(values, first), 0.0, 0.0, 0.0)  # A number or a pack, as the values are.
    saturated = zero
    for i in range(len(head.low)):
        low, high = head.low[i], head.high[i]
        y = load(values, first)
        first += 1
        if head.kind == THRESHOLD:
            store(action, i, if_greater(y, 0.0, 1.0, 0.0))
        elif head.kind == CHOOSE:
            choice = zero
            for option in range(1, int(high - low) + 1):
                rival = load(values, first)
                first += 1
                choice = if_greater(rival, y, option, choice)
                y = if_greater(rival, y, rival, y)
            store(action, i, double(choice) + low)
        else:
            if head.kind == SQUASH:
                y = tanh(y)
                saturated = saturated + if_greater(y * y, (1 - SATURATION) ** 2, 1 / len(head.low), 0.0)
            store(action, i, clamp(double(y) * head.scale[i] + head.offset[i], low, high))
    return saturated


@inline
def on_bound(head: Head, i: int, action: Any) -> Any:
    """Action i's part of the saturated share."""
    return if_greater((action - head.low[i]) * (head.high[i] - action), 0.0, 0.0, 1 / len(head.low))
