"""Small envs with known answers, and shortcuts that several test files share."""

import importlib.util
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

ROOT = Path(__file__).parent.parent
CC = [sys.executable, "-m", "ziglang", "cc"]


def import_or_skip(name):
    """Only Python 3.15 may skip a test. On 3.14 a missing library is a failure."""
    if sys.version_info < (3, 15):
        return importlib.import_module(name)
    return pytest.importorskip(name, reason=f"{name} cannot be installed from wheels on Python 3.15")


def require(name):
    """As `import_or_skip`, for a library that only another process is to import."""
    if importlib.util.find_spec(name) is None:
        import_or_skip(name)


class Target(gym.Env):
    """The best action equals the observation. An episode lasts 5 to 15 steps, as its seed decides."""

    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def draw(self):
        return self.np_random.uniform(-1, 1)

    def observe(self):
        self.goal = self.draw()
        return np.array([self.goal], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(5, 16)
        return self.observe(), {}

    def step(self, action):
        miss = abs(float(action[0]) - self.goal)
        self.left -= 1
        return self.observe(), 1 - miss, False, bool(self.left == 0), {"is_success": miss < 0.2}


class FromGlobalNumpy(Target):
    def draw(self):
        return np.random.uniform(-1, 1)


class FromGlobalRandom(Target):
    def draw(self):
        return random.uniform(-1, 1)


class IgnoresSeed(Target):
    def __init__(self):
        self.np_random = np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        return super().reset()


class WalksData(Target):
    data, row = np.sin(np.arange(320.0)), 0

    def draw(self):
        self.row += 1
        return self.data[self.row % len(self.data)]


class ReusesBuffer(Target):
    def __init__(self):
        self.buffer = np.zeros(1, np.float32)

    def observe(self):
        self.buffer[:] = super().observe()
        return self.buffer


class Faulty(Target):
    """Fails on its 2,000th step, in the way named. With a `flag` file, only the first env to get there does."""

    def __init__(self, fault, flag=None):
        self.fault, self.flag, self.count = fault, flag, 0

    def step(self, action):
        self.count += 1
        if self.count == 2000 and self.is_first():
            self.break_down()
        return super().step(action)

    def is_first(self):
        try:
            return self.flag is None or Path(self.flag).touch(exist_ok=False) is None
        except FileExistsError:
            return False

    def break_down(self):
        if self.fault == "raise":
            raise ZeroDivisionError("the gearbox broke")
        if self.fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        print("stalled", flush=True)
        time.sleep(120)


def weights(model):
    return model.policy.parameters_to_vector()


def mean_miss(model):
    """How far a model is from the perfect policy of `Target`."""
    goals = np.linspace(-0.9, 0.9, 19, dtype=np.float32)[:, None]
    return np.abs(model.predict(goals)[0] - goals).mean()


def start(*arguments, **kwargs):
    """A new Python that can import these helpers."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "envs")]), "COLUMNS": "160"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **pipes, **kwargs)


def python(*arguments, **kwargs):
    """The output of a new Python, which must succeed."""
    with start(*arguments, **kwargs) as process:
        try:
            out, err = process.communicate(timeout=400)
        finally:
            process.kill()
    assert process.returncode == 0, err
    return out
