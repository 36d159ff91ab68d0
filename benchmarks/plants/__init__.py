"""
Plants as engineers write them. Each has `plant`, `make_env()`, and `Conventional`: the usual controller, or None.

`python -m benchmarks.plants` compares default SIGNRL with those controllers.
"""

import functools
import importlib
import re

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from benchmarks.plants import linear_quadratic
from sb3_signrl.analysis import record

MEMORYLESS = ("hover", "crazyflie", "swing_up", "planar_quadrotor", "reactor")
NEED_MEMORY = ("servo", "two_mass", "oven")
LINEAR_QUADRATIC = ("lq_6x2", "lq_10x3")
HELD_OUT = ("ball_and_beam", "quadruple_tank", "balancing_robot", "gantry_crane")  # Not for tuning defaults on.
NAMES = MEMORYLESS + NEED_MEMORY + LINEAR_QUADRATIC + HELD_OUT

N_EPISODES = 200
FIRST_SEED = 10**6


@functools.cache
def load(name):
    """A plant's module. "lq_6x2" is a random linear plant with 6 states and 2 inputs, and "lq_6x2_1" is another."""
    if match := re.fullmatch(r"lq_([1-9]\d*)x([1-9]\d*)(?:_(\d+))?", name):
        n_states, n_inputs, seed = map(int, match.groups(default="0"))
        return linear_quadratic.make(n_states, n_inputs, seed)
    if name not in NAMES:
        raise ValueError(f"`name` is {name!r}. Give one of {', '.join(NAMES)}, or lq_STATESxINPUTS_SEED.")
    return importlib.import_module(f"{__name__}.{name}")


def costs(controller_or_model, module, n_episodes=N_EPISODES):
    """
    The cost of each held-out episode, NaN where it failed.

    :param controller_or_model: An SB3 model, or a class such as `Conventional`, which is made anew for each episode.
    """
    env = module.make_env()
    if isinstance(controller_or_model, BaseAlgorithm):
        played = record(controller_or_model, env, n_episodes, FIRST_SEED)
        return np.where(played.failed, np.nan, -played.returns)
    return np.array([_episode_cost(controller_or_model(), env, FIRST_SEED + k) for k in range(n_episodes)])


def mean_cost(episodes):
    finished = episodes[~np.isnan(episodes)]
    return finished.mean() if len(finished) else np.inf


def _episode_cost(controller, env, seed):
    observation, _ = env.reset(seed=seed)
    total = 0.0
    while True:
        action = np.asarray(controller(observation), np.float32)
        observation, reward, terminated, truncated, info = env.step(action)
        total -= reward
        if terminated or truncated:
            return np.nan if info.get("failed") else total
