"""Training on vector envs, beside a single env and the bare simulator: `python -m benchmarks.vector`."""

import functools
import importlib
import statistics
import warnings

import gymnasium as gym
import numpy as np

from benchmarks.timing import learning_rate, seconds, side_by_side, table
from sb3_signrl import SIGNRL

CART_POLE_STEPS = 1_000_000
HOPPER_STEPS = 100_000


def bare_rate(env, n_calls):
    """Steps per second under random actions."""
    space = env.single_action_space
    actions = [np.array([space.sample() for _ in range(env.num_envs)]) for _ in range(10)]
    env.reset()
    return n_calls * env.num_envs / seconds(lambda: [env.step(actions[k % 10]) for k in range(n_calls)])


def cart_pole_score(model, n_episodes=200):
    env = gym.make_vec("CartPole-v1", n_episodes)
    observations, _ = env.reset(seed=10**6)
    alive = np.ones(n_episodes, bool)
    total = 0.0
    while alive.any():
        observations, rewards, terminated, truncated, _ = env.step(model.predict(observations)[0])
        total += rewards[alive].sum()
        alive &= ~(terminated | truncated)
    return total / n_episodes


def cart_pole(rounds=2):
    setups = {
        "one env": (lambda: gym.make("CartPole-v1"), {}),
        "32 slots": (lambda: gym.make_vec("CartPole-v1", 32), {}),
        "128 slots": (lambda: gym.make_vec("CartPole-v1", 128), {}),
        "128 slots, 4 episodes a particle": (lambda: gym.make_vec("CartPole-v1", 128), {"n_eval_episodes": 4}),
        "256 slots, 8 episodes a particle": (lambda: gym.make_vec("CartPole-v1", 256), {"n_eval_episodes": 8}),
        "512 slots, 16 episodes a particle": (lambda: gym.make_vec("CartPole-v1", 512), {"n_eval_episodes": 16}),
    }
    scores = {name: [] for name in setups}

    def train(name, steps=CART_POLE_STEPS):
        make, settings = setups[name]
        model = SIGNRL("MlpPolicy", make(), seed=len(scores[name]), **settings)
        rate = learning_rate(model, steps)
        scores[name] += [cart_pole_score(model)] if steps == CART_POLE_STEPS else []
        return rate

    for name in setups:
        train(name, 30_000)  # Compiles.
    rates = side_by_side({name: functools.partial(train, name) for name in setups}, rounds)
    row = table("CartPole-v1", "Steps a second", "Against one env", "Score")
    for name, rate in rates.items():
        row(name, f"{rate:,.0f}", f"{rate / rates['one env']:.1f}", f"{statistics.mean(scores[name]):.1f}")


def hopper():
    try:
        envpool = importlib.import_module("envpool")
    except ImportError:
        print("\nEnvPool is not installed.")
        return
    pool = envpool.make_gymnasium("Hopper-v5", num_envs=32, seed=0)
    model = SIGNRL("MlpPolicy", pool, seed=0)
    row = table("EnvPool's Hopper-v5, 32 slots", "Steps a second", "Bare", "Share", "Return")
    for k in range(1, 4):
        bare = bare_rate(pool, 500)
        rate = learning_rate(model, HOPPER_STEPS)
        level = model.learning_curve[-1][1]
        row(f"up to {k * HOPPER_STEPS:,} steps", f"{rate:,.0f}", f"{bare:,.0f}", f"{rate / bare:.0%}", f"{level:.0f}")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "A generation takes")
    cart_pole()
    hopper()
