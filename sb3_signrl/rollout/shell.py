"""The stock wrappers around an env only count steps, yet can cost as much as the policy. They are told afterwards."""

import itertools
import math
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor

from sb3_signrl.loop.layers import Layer, Role, walk


class Shell:
    """The outer wrappers of an env, down to the first that may do more than count. `core` is what they hold."""

    def __init__(self, env: Any) -> None:
        layers = list(itertools.takewhile(_only_counts, walk(env)))
        self.wrappers = [layer.wrapper for layer in layers]
        self.core = self.wrappers[-1].env if layers else env
        self._timers = [layer for layer in layers if layer.role is Role.TIME_LIMIT]
        self._monitors = [wrapper for wrapper in self.wrappers if type(wrapper) is Monitor]

    def time_limit(self, most: int) -> int:
        return math.ceil(min([most] + [max(timer.time_limit, 1) for timer in self._timers]))

    def catch_up(self, rewards: list[float], last: tuple[Any, ...]) -> tuple[Any, ...]:
        """
        Leave the wrappers as if the episode had passed through them, and return their form of its `last` step.

        That step does pass through, so what they do at the end of an episode is their own code.
        """
        if not self.wrappers:
            return last
        for timer in self._timers:
            timer.wrapper._elapsed_steps = len(rewards) - 1
        for monitor in self._monitors:
            monitor.rewards = rewards[:-1]
            monitor.total_steps += len(rewards) - 1
        try:
            self.wrappers[-1].env = SimpleNamespace(step=lambda _: last)
            return self.wrappers[0].step(None)
        finally:
            self.wrappers[-1].env = self.core


def _only_counts(layer: Layer) -> bool:
    if type(layer.wrapper) is gym.wrappers.PassiveEnvChecker and not layer.wrapper.checked_step:
        return False
    return layer.role in (Role.COUNTER, Role.TIME_LIMIT)
