"""Ordinary Gymnasium envs: against the bare simulator, sb3-contrib's ARS and EvoTorch."""

import contextlib
import logging

import gymnasium as gym
import ray
import torch
from evotorch.algorithms import PGPE
from evotorch.neuroevolution import GymNE, VecGymNE
from sb3_contrib import ARS
from sb3_contrib.common.vec_env.async_eval import AsyncEval
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

from benchmarks.timing import learning_rate, seconds, side_by_side, table
from sb3_signrl import SIGNRL
from sb3_signrl.ray import RayVecEnv, start_local_ray

# Steps for about a second of the simulator.
STEPS = {"Pendulum-v1": 120_000, "CartPole-v1": 200_000, "LunarLanderContinuous-v3": 40_000, "Swimmer-v5": 40_000}
NETWORK = "Linear(obs_length, 20) >> Tanh() >> Linear(20, act_length)"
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


def bare(env_id):
    """The simulator alone, on the very episodes that training plays: what a step costs depends on the actions."""
    recorder, env = Recorder(gym.make(env_id)), gym.make(env_id)
    steps = SIGNRL("MlpPolicy", recorder, seed=SEED).learn(STEPS[env_id]).num_timesteps

    def replay():
        for seed, actions in recorder.episodes:
            env.reset(seed=seed)
            for action in actions:
                env.step(action)

    return lambda: steps / seconds(replay)


def ars(env_id, stack):
    model = ARS("MlpPolicy", gym.make(env_id), policy_kwargs={"net_arch": [20]}, zero_policy=False, n_delta=8)
    workers = AsyncEval([lambda: make_vec_env(env_id, env_kwargs=UNSEEN)] * 2, model.policy)
    stack.callback(workers.close)
    workers.close = lambda: None  # `learn` would close them, and their start-up is not to be timed.
    model.learn(1, async_eval=workers)
    return lambda: learning_rate(model, STEPS[env_id] // 8, async_eval=workers)


def evotorch(problem, env_id, stack):
    searcher = PGPE(problem, popsize=30, center_learning_rate=0.05, stdev_learning_rate=0.1, stdev_init=0.3)
    stack.callback(problem.kill_actors)
    searcher.step()

    def run():
        while searcher.status["total_interaction_count"] < before + STEPS[env_id] // 8:
            searcher.step()

    def rate():
        nonlocal before
        before = searcher.status["total_interaction_count"]
        elapsed = seconds(run)
        return (searcher.status["total_interaction_count"] - before) / elapsed

    before = 0
    return rate


def measure(env_id, stack):
    def ours(n_envs, cls=None):
        venv = stack.enter_context(contextlib.closing(make_vec_env(env_id, n_envs, env_kwargs=UNSEEN, vec_env_cls=cls)))
        SIGNRL("MlpPolicy", venv).learn(1)
        return lambda: learning_rate(SIGNRL("MlpPolicy", venv, seed=SEED), STEPS[env_id])

    contenders = {
        "bare": bare(env_id),
        "one": ours(1),
        "subproc": ours(2, SubprocVecEnv),
        "ray": ours(2, RayVecEnv),
        "ARS": ars(env_id, stack),
        "GymNE": evotorch(GymNE(env_id, NETWORK, num_actors=2), env_id, stack),
        "VecGymNE": evotorch(VecGymNE(env_id, NETWORK, num_actors=2), env_id, stack),
    }
    return side_by_side(contenders, rounds=3)


def main():
    logging.getLogger("evotorch").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    start_local_ray()  # Before EvoTorch can start one that listens to the network.
    peers = ("ARS", "GymNE", "VecGymNE")
    row = table("k steps/s", "Bare", "One process", "Two workers", "Two Ray actors", *peers, "Over the best peer")
    for env_id in STEPS:
        with contextlib.ExitStack() as stack:
            rates = measure(env_id, stack)
        ours = [f"{rates[name] / 1e3:.0f} ({rates[name] / rates['bare']:.2f}x)" for name in ("one", "subproc", "ray")]
        lead = rates["subproc"] / max(rates[name] for name in peers)
        row(
            env_id, f"{rates['bare'] / 1e3:.0f}", *ours, *(f"{rates[name] / 1e3:.0f}" for name in peers), f"{lead:.1f}x"
        )
    ray.shutdown()
