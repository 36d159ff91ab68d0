"""Ordinary Gymnasium envs: against the bare simulator and sb3-contrib's ARS."""

import contextlib
import functools
import multiprocessing

import gymnasium as gym
import ray
import torch
from sb3_contrib import ARS
from sb3_contrib.common.vec_env.async_eval import AsyncEval
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

from benchmarks.timing import learning_rate, seconds, side_by_side, table
from sb3_signrl import SIGNRL
from sb3_signrl.ray import RayVecEnv, start_local_ray

# Steps for about a second of the simulator.
STEPS = {"Pendulum-v1": 35_000, "CartPole-v1": 60_000, "LunarLanderContinuous-v3": 12_000, "Swimmer-v5": 28_000}
UNSEEN = {"render_mode": None}  # SB3 asks for pictures by default, which slows LunarLander.
SEED = 5000


class Recorder(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.episodes = []

    def reset(self, *, seed=None, options=None):
        self.episodes.append((seed, []))
        return super().reset(seed=seed)

    def step(self, action):
        self.episodes[-1][1].append(action)
        return super().step(action)


@functools.cache
def played(env_id):
    """The very episodes that training plays, since what a step costs depends on the actions."""
    recorder = Recorder(gym.make(env_id))
    SIGNRL("MlpPolicy", recorder, seed=SEED).learn(STEPS[env_id])
    return recorder.episodes


def bare(env_id):
    env, episodes = gym.make(env_id), played(env_id)

    def replay():
        for seed, actions in episodes:
            env.reset(seed=seed)
            for action in actions:
                env.step(action)

    return sum(len(actions) for _, actions in episodes) / seconds(replay)


def bare_twice(env_id, stack):
    """Two simulators that never wait for each other: the most that two cores can give."""
    played(env_id)
    pool = stack.enter_context(multiprocessing.get_context("fork").Pool(2))
    return lambda: sum(pool.map(bare, [env_id] * 2, chunksize=1))


def ours(env_id, stack, n_envs, cls=None):
    venv = stack.enter_context(contextlib.closing(make_vec_env(env_id, n_envs, env_kwargs=UNSEEN, vec_env_cls=cls)))
    SIGNRL("MlpPolicy", venv).learn(1)
    return lambda: learning_rate(SIGNRL("MlpPolicy", venv, seed=SEED), STEPS[env_id])


def ars(env_id, stack):
    model = ARS("MlpPolicy", gym.make(env_id), policy_kwargs={"net_arch": [20]}, zero_policy=False, n_delta=8)
    workers = AsyncEval([lambda: make_vec_env(env_id, env_kwargs=UNSEEN)] * 2, model.policy)
    stack.callback(workers.close)
    workers.close = lambda: None  # `learn` would close them, and their start-up is not to be timed.
    model.learn(1, async_eval=workers)
    return lambda: learning_rate(model, STEPS[env_id] // 8, async_eval=workers)


def against_the_simulator():
    """Before Ray starts, whose idle processes take a share of the cores."""
    row = table("k steps/s", "Bare", "One process", "Two workers", "Two bare processes")
    for env_id in STEPS:
        with contextlib.ExitStack() as stack:
            contenders = {
                "bare": functools.partial(bare, env_id),
                "one": ours(env_id, stack, 1),
                "two": ours(env_id, stack, 2, SubprocVecEnv),
                "bare twice": bare_twice(env_id, stack),
            }
            alone, *others = side_by_side(contenders, rounds=3).values()
        row(env_id, f"{alone / 1e3:.0f}", *(f"{rate / 1e3:.0f} ({rate / alone:.2f}x)" for rate in others))


def against_peers():
    torch.set_num_threads(1)
    start_local_ray()
    row = table("k steps/s", "Two workers", "Two Ray actors", "ARS", "Over ARS")
    for env_id in STEPS:
        with contextlib.ExitStack() as stack:
            contenders = {
                "two": ours(env_id, stack, 2, SubprocVecEnv),
                "ray": ours(env_id, stack, 2, RayVecEnv),
                "ARS": ars(env_id, stack),
            }
            rates = list(side_by_side(contenders, rounds=3).values())
        row(env_id, *(f"{rate / 1e3:.0f}" for rate in rates), f"{rates[0] / rates[2]:.1f}x")
    ray.shutdown()


def main():
    against_the_simulator()
    against_peers()
