"""What ordinary SB3 habits cost the cart-pole: `python -m benchmarks.habits`."""

import functools
import itertools
import tempfile
import time
import warnings

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize
from torch import nn

from benchmarks.timing import side_by_side, table
from sb3_signrl import SIGNRL

BUDGET, ROUNDS = 1_000_000, 5


class Logs(BaseCallback):
    def _on_step(self):
        if self.n_calls % 10_000 == 0:
            self.logger.record("own/steps", self.num_timesteps)
        return True


class LogsEpisodes(BaseCallback):
    def _on_step(self):
        for info in self.locals["infos"]:
            if "episode" in info:
                self.logger.record_mean("own/return", info["episode"]["r"])
        return True


class ReadsSteps(BaseCallback):
    def _on_step(self):
        self.latest = self.locals["new_obs"], self.locals["actions"], self.locals["rewards"]
        return True


def vec(env):
    return DummyVecEnv([lambda: env])


def rescaled(env):
    return gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))


def habits(folder):
    """The arguments of `seconds_per_step` for each."""

    def everything(env):
        return VecNormalize(VecFrameStack(vec(Monitor(rescaled(env), folder)), 4))

    return {
        "None": {},
        "A callback that logs": {"callback": Logs},
        "The same, beside a stock one": {"callback": lambda: [Logs(), CheckpointCallback(10 * BUDGET, folder)]},
        "A function that stops": {"callback": lambda: lambda *_: True},
        "A callback that reads `infos` at each step": {"callback": LogsEpisodes},
        "A callback that reads observations, actions and rewards": {"callback": ReadsSteps},
        "`Monitor` with a file": {"wrap": lambda env: Monitor(env, folder)},
        "`VecMonitor` with a file": {"wrap": lambda env: VecMonitor(vec(env), folder)},
        "`RecordEpisodeStatistics`": {"wrap": gym.wrappers.RecordEpisodeStatistics},
        "`RescaleAction`": {"wrap": rescaled},
        "`VecNormalize`": {"wrap": lambda env: VecNormalize(vec(env))},
        "`VecFrameStack`, 4 frames": {"wrap": lambda env: VecFrameStack(vec(env), 4)},
        "`FrameStackObservation`, 4 frames": {"wrap": lambda env: gym.wrappers.FrameStackObservation(env, 4)},
        **{kind.__name__: {"activation": kind} for kind in (nn.ReLU, nn.SiLU, nn.GELU, nn.ELU, nn.Softplus, nn.Mish)},
        "`Monitor`, `RescaleAction`, `VecFrameStack`, `VecNormalize` and SiLU": {
            "wrap": everything,
            "activation": nn.SiLU,
        },
    }


def seconds_per_step(seeds, steps, wrap=lambda env: env, callback=lambda: None, activation=nn.Tanh):
    env = wrap(gym.make("ContinuousCartPole-v0"))
    model = SIGNRL("MlpPolicy", env, policy_kwargs={"activation_fn": activation}, seed=next(seeds), n_threads=1)
    began = time.process_time()
    model.learn(steps, callback())
    elapsed = time.process_time() - began
    model.env.close()
    assert model.backend_used == "compiled"
    return elapsed / model.num_timesteps


def main():
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        contenders = {}
        for name, habit in habits(folder).items():
            seconds_per_step(itertools.count(), 20_000, **habit)  # Compiles.
            contenders[name] = functools.partial(seconds_per_step, itertools.count(), BUDGET, **habit)
        costs = side_by_side(contenders, ROUNDS)
    row = table("Habit", "M steps/s", "Times slower than with none")
    for name, cost in costs.items():
        row(name, f"{1e-6 / cost:.1f}", f"{cost / costs['None']:.2f}")


if __name__ == "__main__":
    main()
