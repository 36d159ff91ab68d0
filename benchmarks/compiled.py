"""The compiled back end: against evosax, on two cores, at start-up, and on users' plants."""

import functools
import itertools
import os
import subprocess
import sys
import tempfile

import gymnasium as gym
import numpy as np

from benchmarks import evosax_peer, plants
from benchmarks.timing import learning_rate, seconds, side_by_side, table
from examples import maglev, mixing_tank
from sb3_signrl import SIGNRL, Plant, Uniform
from sb3_signrl.machine import n_cores
from sb3_signrl.rollout.base import Jobs, Rules
from sb3_signrl.rollout.compiled import CompiledBackend
from sb3_signrl.rollout.scene import describe

CART_POLE, BUDGET = "ContinuousCartPole-v0", 3_000_000
LONG_BUDGET = 30_000_000
seeds = itertools.count(5000)

NEW_PROCESS = f"""
import time, stable_baselines3
began = time.perf_counter()
from sb3_signrl import SIGNRL
SIGNRL("MlpPolicy", "{CART_POLE}", seed=0).learn()
print(time.perf_counter() - began)
"""


def against_evosax():
    controller, parameters = SIGNRL("MlpPolicy", CART_POLE, seed=0).learn().policy.lower()
    kernel = CompiledBackend(describe(gym.make(CART_POLE)), controller, Rules(), n_cores())
    jobs = np.zeros(BUDGET // 200, np.int64), np.arange(BUDGET // 200)
    row = table("Work", "Ours, M steps/s", "evosax, live", "Ratio", "evosax, with dead steps", "Ratio")
    for n in (30, 1024):
        evosax, live_share = evosax_peer.contender(n, BUDGET)
        rates = side_by_side(
            {
                "`learn`": lambda n=n: learning_rate(SIGNRL("MlpPolicy", CART_POLE, n_particles=n, seed=next(seeds))),
                "kernel alone": lambda: BUDGET / seconds(lambda: kernel.run(parameters, Jobs.unmarked(*jobs))),
                "evosax": evosax,
            },
            rounds=15,
        )
        peer = rates.pop("evosax")
        for name, rate in rates.items():
            versus = [cell for p in (live_share * peer, peer) for cell in (f"{p / 1e6:.1f}", f"{rate / p:.1f}x")]
            row(f"{name}, {n:,} particles", f"{rate / 1e6:.0f}", *versus)


def two_cores():
    makers = {"cart-pole": functools.partial(gym.make, CART_POLE)}
    makers |= {name: plants.load(name).make_env for name in plants.MEMORYLESS}
    row = table(f"`learn({LONG_BUDGET:_})`", "One thread, M steps/s", "Two threads", "Ratio")
    for name, make_env in makers.items():

        def rate(n_threads, make_env=make_env):
            return learning_rate(SIGNRL("MlpPolicy", make_env(), seed=0, n_threads=n_threads), LONG_BUDGET)

        SIGNRL("MlpPolicy", make_env(), seed=0).learn(max_generations=1)  # Compiles the plant.
        one, two = side_by_side({n: functools.partial(rate, n) for n in (1, 2)}, rounds=1).values()
        row(name, f"{one / 1e6:.1f}", f"{two / 1e6:.1f}", f"{two / one:.2f}x")


def start_up():
    row = table("A new process trains the cart-pole", "Seconds beyond importing SB3")
    with tempfile.TemporaryDirectory() as cache:
        for name in ("the very first", "with Numba's cache warm"):
            out = subprocess.check_output(
                [sys.executable, "-c", NEW_PROCESS], env=os.environ | {"NUMBA_CACHE_DIR": cache}
            )
            row(name, f"{float(out):.2f}")


A, B = np.array([[0.0, 1.0], [-4.0, -0.1]]), np.array([[0.0], [1.0]])
STYLES = {
    "tuple": lambda x, u: (x[1], u[0] - 4 * x[0] - 0.1 * x[1]),
    "array": lambda x, u: np.array([x[1], u[0] - 4 * x[0] - 0.1 * x[1]]),
    "matrix": lambda x, u: A @ x + B @ u,
}


def users_plants():
    spring = {"cost": lambda x: x[0] ** 2, "start": [Uniform(-1, 1)] * 2, "actions": [(-1, 1)], "dt": 0.05}
    examples = {"maglev": maglev.plant, "maglev, uncertain": maglev.uncertain, "mixing tank": mixing_tank.plant}
    examples |= {f"spring, {style} style": Plant(dynamics=dynamics, **spring) for style, dynamics in STYLES.items()}
    row = table("Plant (RK4)", "First `learn(1)`, s", "Compiled, M steps/s", "Uncompiled, k steps/s", "Ratio")
    for name, plant in examples.items():
        first = seconds(lambda plant=plant: SIGNRL("MlpPolicy", plant.make()).learn(1))
        fast = learning_rate(SIGNRL("MlpPolicy", plant.make(), seed=next(seeds)), BUDGET)
        slow = learning_rate(SIGNRL("MlpPolicy", plant.make(), seed=next(seeds), backend="episodes"), 10_000)
        row(name, f"{first:.1f}", f"{fast / 1e6:.1f}", f"{slow / 1e3:.0f}", f"{fast / slow:.0f}x")


def main():
    against_evosax()
    two_cores()
    start_up()
    users_plants()
