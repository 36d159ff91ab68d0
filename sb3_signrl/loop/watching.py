"""Learns what a user's own wrapper does, by comparing both its sides while it works."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_signrl.loop import layers, parts

_WATCHED_STEPS = 10_000


class Tap:
    """Stands in for a method, and reports each call. As an object rather than a closure, it survives a deep copy."""

    is_tap = True

    def __init__(self, method: Callable[..., Any], watch: Watch, before: Any, after: Any) -> None:
        self.method = method
        self.watch = watch
        self.before = before
        self.after = after

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self.watch.steps >= _WATCHED_STEPS:
            return self.method(*arguments, **keywords)
        if self.before:
            self.before(*arguments, *keywords.values())
        result = self.method(*arguments, **keywords)
        if self.after:
            self.after(result[0] if isinstance(result, tuple) else result, result)
        return result


class Watch:
    """What has been seen of one wrapper."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper
        self.steps = 0
        self.changes: set[str] = set()
        self.repeats: set[int] = set()
        self._action: Any = None
        self._observation: Any = None
        self._inner_steps = 0

    def verdict(self) -> parts.Part | None:
        """None if it changes neither observations, actions nor time."""
        name = type(self.wrapper).__name__
        changes = self.changes | ({"time"} if len(self.repeats) > 1 or 0 in self.repeats else set())
        if changes or not self.steps:
            return parts.Unknown(name, " and ".join(sorted(changes)))
        return parts.Repeat(name, max(self.repeats)) if self.repeats - {1} else None

    @contextlib.contextmanager
    def tapping(self) -> Iterator[None]:
        outer = self.wrapper
        inner = layers.inner(outer)
        taps: list[tuple[Any, ...]] = [(outer, "reset", None, self._passed_on), (inner, "reset", None, self._observed)]
        for env, before, after in ((outer, self._commanded, self._stepped), (inner, self._acted, self._observed)):
            if isinstance(env, VecEnv) and type(env).step is VecEnv.step:
                taps += [(env, "step_async", before, None), (env, "step_wait", None, after)]
            else:
                taps.append((env, "step", before, after))
        with contextlib.ExitStack() as stack:
            for env, name, before, after in taps:
                tap = Tap(getattr(env, name), self, before, after)
                tap.is_tap = getattr(vars(env).get(name, tap), "is_tap", False)  # A user's own patch stays visible.
                stack.enter_context(mock.patch.object(env, name, tap))
            yield

    def _commanded(self, action: Any) -> None:
        self._action = copy.deepcopy(action)
        self._inner_steps = 0

    def _acted(self, action: Any) -> None:
        self._inner_steps += 1
        if self._action is not None and not _is_equal(action, self._action):
            self.changes.add("actions")

    def _observed(self, observation: Any, _: Any) -> None:
        self._observation = copy.deepcopy(observation)

    def _passed_on(self, observation: Any, _: Any) -> None:
        if not _is_equal(observation, self._observation):
            self.changes.add("observations")

    def _stepped(self, observation: Any, result: tuple[Any, ...]) -> None:
        self._passed_on(observation, result)
        self._action = None
        self.steps += 1
        is_last = isinstance(self.wrapper, gym.Env) and (result[2] or result[3])
        if not is_last:  # The end of an episode may cut a repeat short.
            self.repeats.add(self._inner_steps)


@contextlib.contextmanager
def watching(env: Any) -> Iterator[list[Watch]]:
    """Watch each wrapper of this env that is not known."""
    watches = [
        Watch(layer.wrapper)
        for layer in layers.walk(env)
        if layer.role is layers.Role.PART and isinstance(layer.part(), parts.Unknown)
    ]
    with contextlib.ExitStack() as stack:
        for watch in watches:
            stack.enter_context(watch.tapping())
        yield watches


def _is_equal(one: Any, other: Any) -> bool:
    """Equal as float32, in which policies work."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_is_equal(one[key], other[key]) for key in one)
    try:
        return np.array_equal(np.asarray(one, np.float32), np.asarray(other, np.float32), equal_nan=True)
    except TypeError, ValueError:
        return False
