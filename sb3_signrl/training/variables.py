"""A callback's `locals` under the kernel. Each value of a step is found only if it is read."""

from collections import UserDict
from collections.abc import Iterator
from typing import Any

import numpy as np

from sb3_signrl.rollout.replay import Steps

_NAMES = dict.fromkeys(("new_obs", "actions", "clipped_actions", "rewards", "dones", "infos"))


class Variables(UserDict[str, Any]):
    """A dict that also has the values of the current step of `steps`, under A2C's names."""

    steps: Steps | None = None

    def __getitem__(self, key: str) -> Any:
        if self.steps and key in _NAMES:
            return self.steps.read(key)
        return self.data[key]

    def __contains__(self, key: object) -> bool:
        return key in self.data or (self.steps is not None and key in _NAMES)

    def __iter__(self) -> Iterator[str]:
        return iter(self.data | _NAMES if self.steps else self.data)

    def __len__(self) -> int:
        return len(list(iter(self)))

    def copy(self) -> Any:
        """It keeps this step's values."""
        return dict(self)

    __copy__ = copy


class _Original:
    """Stands in for a VecNormalize's `old_obs` or `old_reward`, which it only ever copies."""

    def __init__(self, steps: Steps, name: str, shape: tuple[int, ...]) -> None:
        self.steps = steps
        self.name = name
        self.shape = shape

    def copy(self) -> np.ndarray:
        return self.steps.read(self.name).reshape(self.shape).copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.copy(), dtype)

    def __getitem__(self, index: Any) -> Any:
        return self.copy()[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return np.array, (self.copy(),)


def show_originals(normalizer: Any, steps: Steps) -> None:
    """Let any VecNormalize's `get_original_obs` and `get_original_reward` give those of the current step."""
    if normalizer is None:
        return
    shape = (steps.n_slots, *normalizer.observation_space.shape)
    normalizer.old_obs = _Original(steps, "original_obs", shape)
    normalizer.old_reward = _Original(steps, "rewards", shape[:1])


def keep_originals(normalizer: Any) -> None:
    """Leave arrays in place of the stand-ins."""
    for name in ("old_obs", "old_reward"):
        if isinstance(value := getattr(normalizer, name, None), _Original):
            setattr(normalizer, name, value.copy())
