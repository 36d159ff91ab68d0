"""CartPole-v0 as the A2C paper used it. In its own module, so that workers import little."""

import warnings
from typing import Any

import gymnasium as gym


class _TimeoutIsTerminal(gym.Wrapper):
    """The paper's code does not bootstrap at the time limit, as SB3 would."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or truncated, False, info


def make() -> gym.Env:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return _TimeoutIsTerminal(gym.make("CartPole-v0"))
