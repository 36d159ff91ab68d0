"""The parts of a loop that change observations, actions or time. Their fields are plain data."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

WHOLE = ""
"""The key of an observation that is not a Dict."""


@dataclass(frozen=True)
class Part:
    """What one wrapper does. `name` is its class."""

    name: str

    def observe(self, observation: Any, memory: dict[str, Any]) -> Any:
        """What it passes on to the policy. `memory` is its own, and is empty at the start of an episode."""
        return observation

    def act(self, action: Any) -> Any:
        """What it passes on to the plant."""
        return action


@dataclass(frozen=True)
class Unknown(Part):
    """
    A part that cannot be applied without its code.

    :param changes: What it was seen to change. Empty if it has not been watched.
    """

    changes: str = ""


@dataclass(frozen=True)
class Repeat(Part):
    """Holds each action for several of the plant's samples."""

    count: int


@dataclass(frozen=True)
class ScaleAction(Part):
    """Maps the policy's bounds to the plant's. Each is a pair of (low, high)."""

    policy_bounds: list[Any]
    plant_bounds: list[Any]

    @functools.cached_property
    def line(self) -> tuple[np.ndarray, np.ndarray]:
        """The scale and the offset."""
        scale = np.subtract(*self.plant_bounds) / np.subtract(*self.policy_bounds)
        return scale, self.plant_bounds[0] - scale * self.policy_bounds[0]

    def act(self, action: Any) -> Any:
        scale, offset = self.line
        return (scale * action + offset).astype(np.asarray(action).dtype)


@dataclass(frozen=True)
class Affine(Part):
    """Turns an observation into clip((observation - mean) * scale)."""

    @functools.cached_property
    def lines(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The mean and the scale, for each key that it changes."""
        raise NotImplementedError

    @property
    def limit(self) -> float:
        return math.inf

    def observe(self, observation: Any, memory: dict[str, Any]) -> Any:
        return self.scaled(observation, np.float32)

    def scaled(self, observation: Any, dtype: type = float) -> Any:
        changed = _by_key(observation)
        for key, (mean, scale) in self.lines.items():
            changed[key] = np.clip((changed[key] - mean) * scale, -self.limit, self.limit).astype(dtype)
        return changed.get(WHOLE, changed)


@dataclass(frozen=True)
class ScaleObservation(Affine):
    scale: list[Any]
    offset: list[Any]

    @functools.cached_property
    def lines(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return {WHOLE: (-np.divide(self.offset, self.scale), np.array(self.scale))}


@dataclass(frozen=True)
class Normalize(Affine):
    """Running statistics: the `mean`, `var` and `count` of each key."""

    moments: dict[str, dict[str, Any]]
    epsilon: float
    clip: float | None = None

    @functools.cached_property
    def lines(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return {
            key: (np.array(m["mean"]), 1 / np.sqrt(np.add(m["var"], self.epsilon))) for key, m in self.moments.items()
        }

    @property
    def limit(self) -> float:
        return math.inf if self.clip is None else self.clip


@dataclass(frozen=True)
class Transpose(Part):
    """Turns images from [height][width][channel] into [channel][height][width]."""

    keys: list[str]

    def observe(self, observation: Any, memory: dict[str, Any]) -> Any:
        changed = _by_key(observation)
        for key in self.keys:
            changed[key] = np.moveaxis(changed[key], -1, -3)
        return changed.get(WHOLE, changed)


@dataclass(frozen=True)
class Reshape(Part):
    """Gives an array another shape, and keeps the order of its entries."""

    shape: list[int]

    def observe(self, observation: Any, memory: dict[str, Any]) -> Any:
        return np.reshape(observation, self.shape)


@dataclass(frozen=True)
class Flatten(Part):
    """Gymnasium's flattening, in which choices become one-hot. It needs the space that it is applied to."""

    def observe(self, observation: Any, memory: dict[str, Any]) -> Any:
        return spaces.flatten(memory["space"], observation)


@dataclass(frozen=True)
class Stack(Part):
    """Joins the last few observations along an axis, oldest first. Those before the start are zero."""

    count: int
    axis: int

    @property
    def repeats_first(self) -> bool:
        return False

    def observe(self, observation: Any, memory: dict[str, Any]) -> Any:
        padding = np.copy(observation) if self.repeats_first else np.zeros_like(observation)
        earlier = memory.get("frames", [padding] * self.count)
        memory["frames"] = [*earlier[1:], np.copy(observation)]
        return np.concatenate(memory["frames"], self.axis)


@dataclass(frozen=True)
class Frames(Stack):
    """A stack along a new axis. Those before the start are "zero", or copies of the one that "reset" gave."""

    padding: str

    @property
    def repeats_first(self) -> bool:
        return self.padding == "reset"

    def observe(self, observation: Any, memory: dict[str, Any]) -> Any:
        return super().observe(np.expand_dims(observation, self.axis), memory)


_KINDS = (Unknown, Repeat, ScaleAction, ScaleObservation, Normalize, Transpose, Reshape, Flatten, Stack, Frames)
KINDS = {kind.__name__: kind for kind in _KINDS}


def _by_key(observation: Any) -> dict[str, Any]:
    return dict(observation) if isinstance(observation, dict) else {WHOLE: observation}
