"""The running statistics of `NormalizeObservation` and `VecNormalize`, as plain data and back."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl.loop.parts import WHOLE

type Moments = dict[str, dict[str, Any]]


def as_data(running: Any) -> dict[str, Any]:
    return {"mean": running.mean.tolist(), "var": running.var.tolist(), "count": float(running.count)}


def fill(running: Any, data: dict[str, Any]) -> None:
    running.mean = np.array(data["mean"], running.mean.dtype)
    running.var = np.array(data["var"], running.var.dtype)
    running.count = data["count"]


def moments_of(wrapper: Any) -> Moments:
    return {key: as_data(running) for key, running in _by_key(wrapper).items()}


def set_moments(wrapper: Any, moments: Moments) -> None:
    own = _by_key(wrapper)
    if own.keys() != moments.keys():
        raise ValueError(
            f"`env` normalises the keys {sorted(own)}, but the model was trained with {sorted(moments)}. "
            "Give it the same `norm_obs_keys`."
        )
    for key, running in own.items():
        fill(running, moments[key])


@contextlib.contextmanager
def held(wrapper: Any, moments: Moments | None = None) -> Iterator[None]:
    """The wrapper's statistics stay put, at these `moments` if any are given, and rewards pass unscaled."""
    flags = ("training", "norm_reward") if isinstance(wrapper, VecNormalize) else ("update_running_mean",)
    with contextlib.ExitStack() as undo:
        for flag in flags:
            undo.callback(setattr, wrapper, flag, getattr(wrapper, flag))
            setattr(wrapper, flag, False)
        if moments:
            undo.callback(set_moments, wrapper, moments_of(wrapper))
            set_moments(wrapper, moments)
        yield


def _by_key(wrapper: Any) -> dict[str, Any]:
    return wrapper.obs_rms if isinstance(wrapper.obs_rms, dict) else {WHOLE: wrapper.obs_rms}
