"""
The wait before training starts, with empty and with warm caches, and the memory that a sweep takes.

    python -m benchmarks.waiting
"""

import gc
import json
import math
import os
import subprocess
import sys
import tempfile
import time

import gymnasium as gym
import numpy as np
import psutil

from benchmarks.timing import table
from sb3_signrl import SIGNRL, Plant, Uniform

N_SWEPT = 1000


def pendulum(mass=1.0, friction=0.1, **changes):
    """Its `mass` is a parameter, and its `friction` is in a closure."""
    plant = Plant(
        dynamics=lambda x, u, p: (x[1], u[0] / p.mass + 9.81 * math.sin(x[0]) - friction * x[1]),
        cost=lambda x, u: x[0] ** 2 + 0.01 * u[0] ** 2,
        failed=lambda x: abs(x[0]) > 1.5,
        observe=lambda x: (math.sin(x[0]), x[1]),
        params={"mass": mass},
        start=[Uniform(-0.3, 0.3), 0.0],
        actions=[(-9, 9)],
        dt=0.02,
    )
    return plant.replace(**changes)


def linear(seed):
    rng = np.random.default_rng(seed)
    a = rng.normal(size=(20, 20)) / math.sqrt(20) - np.eye(20)
    b = rng.normal(size=(20, 4))
    task = {"start": [Uniform(-1, 1)] * 20, "actions": [(-1, 1)] * 4, "dt": 0.05}
    return Plant(dynamics=lambda x, u: a @ x + b @ u, cost=lambda x, u: x @ x + u @ u, **task)


CASES = {
    "Cart-pole, empty caches": lambda: gym.make("ContinuousCartPole-v0"),
    "Cart-pole again": lambda: gym.make("ContinuousCartPole-v0"),
    "A user's new plant": lambda: pendulum().make(),
    "The same plant again": lambda: pendulum().make(),
    "Other `params` and limits": lambda: pendulum(mass=1.3, actions=[(-12, 12)]).make(),
    "Another number in a closure": lambda: pendulum(friction=0.25).make(),
    "A new plant with 20 states and `A @ x`": lambda: linear(0).make(),
    "Other matrices": lambda: linear(1).make(),
}


def first_generation(name):
    began = time.perf_counter(), time.process_time()
    SIGNRL("MlpPolicy", CASES[name](), seed=0, n_threads=1).learn(max_generations=1)
    return time.perf_counter() - began[0], time.process_time() - began[1]


def sweep():
    """Megabytes in use after each quarter."""
    used = []
    for i, value in enumerate(np.linspace(0.1, 0.5, N_SWEPT).tolist(), 1):
        plant = pendulum(mass=1 + value, friction=value, max_steps=5)
        SIGNRL("MlpPolicy", plant.make(), seed=0, n_threads=1).learn(max_generations=1)
        if i % (N_SWEPT // 4) == 0:
            gc.collect()
            used.append(psutil.Process().memory_info().rss / 1e6)
    return used


def in_a_new_process(call, cache):
    script = f"from benchmarks.waiting import *; print(json.dumps({call}))"
    caches = {"NUMBA_CACHE_DIR": cache, "SIGNRL_CACHE_DIR": cache}
    return json.loads(subprocess.check_output([sys.executable, "-c", script], env=os.environ | caches))


def main():
    with tempfile.TemporaryDirectory() as cache:
        row = table("A new process, from `make` to the end of one generation", "Seconds", "CPU seconds")
        for name in CASES:
            row(name, *(f"{figure:.2f}" for figure in in_a_new_process(f"first_generation({name!r})", cache)))
        row = table("Plants swept", "Memory, MB")
        for quarter, used in enumerate(in_a_new_process("sweep()", cache), 1):
            row(quarter * N_SWEPT // 4, f"{used:.0f}")


if __name__ == "__main__":
    main()
