"""
A VecEnv resets a slot as soon as its episode ends, and steps it on while the others finish. A gate around each env
absorbs all that, so that the env is reset once an episode and plays only the episodes that count.
"""

import contextlib
import enum
from collections.abc import Iterator
from typing import Any
from unittest import mock

import gymnasium as gym

SEED = "signrl_seed"
"""The option of `reset` that starts an episode from this seed. None makes the slot wait."""


class _Mode(enum.Enum):
    PLAYING = enum.auto()
    ENDED = enum.auto()
    WAITING = enum.auto()
    OPEN = enum.auto()  # Someone else has reset the env, as an EvalCallback that shares it would.


class _Gate:
    def __init__(self, env: gym.Env) -> None:
        self._step = env.step
        self._reset = env.reset
        self._mode = _Mode.OPEN
        self._observation: Any = None

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        options = arguments.get("options") or {}
        if SEED in options:
            self._mode = _Mode.WAITING if options[SEED] is None else _Mode.PLAYING
            arguments = {"seed": options[SEED] or 0}
        else:
            self._mode = _Mode.WAITING if self._mode is _Mode.ENDED else _Mode.OPEN
        if self._mode is _Mode.WAITING and self._observation is not None:
            return self._observation, {}
        self._observation, info = self._reset(**arguments)
        return self._observation, info

    def step(self, action: Any) -> tuple[Any, ...]:
        if self._mode is _Mode.WAITING:
            return self._observation, 0.0, False, False, {}
        self._observation, _, terminated, truncated, _ = result = self._step(action)
        if self._mode is _Mode.PLAYING and (terminated or truncated):
            self._mode = _Mode.ENDED
        return result

    step.is_tap = reset.is_tap = True  # type: ignore[attr-defined]


@contextlib.contextmanager
def gated(env: gym.Env) -> Iterator[None]:
    gate = _Gate(env)
    with mock.patch.object(env, "step", gate.step), mock.patch.object(env, "reset", gate.reset):
        yield
