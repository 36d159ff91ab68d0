"""
A VecEnv resets a slot as soon as its episode ends, with no seed, and steps it on while the others finish. A gate around
each env starts each episode from its own seed, and absorbs the rest, so the env plays only the episodes that count.
"""

import contextlib
import enum
from collections.abc import Iterator
from typing import Any
from unittest import mock

import gymnasium as gym

SEEDS = "signrl_seeds"
"""
The option of `reset` that lists the seeds of each slot's episodes. After the last, the slot waits.
Gymnasium gives all slots the same options, so each finds its list under the `seed` that it is given.
"""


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
        self._seeds: Iterator[int] = iter(())
        self._observation: Any = None

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        options = arguments.get("options", {})  # None in Gymnasium's reset of all slots, which is never an autoreset.
        hands = (options or {}).get(SEEDS, {})
        if arguments.get("seed") in hands:
            self._seeds = iter(hands[arguments["seed"]])
        elif hands or options is None or self._mode is not _Mode.ENDED:
            if hands:  # A wrapper has changed the seed.
                del arguments["options"]
            self._mode = _Mode.OPEN
            self._observation, info = self._reset(**arguments)
            return self._observation, info
        seed = next(self._seeds, None)
        self._mode = _Mode.WAITING if seed is None else _Mode.PLAYING
        if seed is None and self._observation is not None:
            return self._observation, {}
        self._observation, info = self._reset(seed=seed or 0)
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
