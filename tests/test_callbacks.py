import contextlib
import os

import numpy as np
import pytest
from stable_baselines3 import A2C
from stable_baselines3.common import callbacks as sb3
from stable_baselines3.common.env_util import make_vec_env

from sb3_signrl import SIGNRL
from tests.helpers import Target

CART_POLE = "ContinuousCartPole-v0"
pytestmark = pytest.mark.parametrize("backend", ["compiled", "episodes", "stepped"])


def model_on(backend, n_envs=3):
    return SIGNRL("MlpPolicy", make_vec_env(CART_POLE, n_envs), seed=0, backend=backend)


def test_evaluations_and_checkpoints_come_when_a2cs_do(backend):
    seen = []
    for name, model in (("a2c", A2C("MlpPolicy", make_vec_env(CART_POLE, 3))), ("signrl", model_on(backend))):
        evaluation = sb3.EvalCallback(
            make_vec_env(CART_POLE), eval_freq=170, n_eval_episodes=1, log_path=name, verbose=0
        )
        every = sb3.EveryNTimesteps(700, sb3.CheckpointCallback(1, f"{name}/saved", "every"))
        model.learn(
            3000, [evaluation, sb3.CheckpointCallback(333, f"{name}/saved"), every, sb3.LogEveryNTimesteps(500)]
        )
        assert evaluation.n_calls * 3 == model.num_timesteps >= 3000
        files = {file for file in os.listdir(f"{name}/saved") if int(file.split("_")[-2]) <= 3000}
        seen.append(([step for step in evaluation.evaluations_timesteps if step <= 3000], files))
    assert seen[0] == seen[1]
    assert (len(seen[0][0]), len(seen[0][1])) == (5, 7)


def test_false_stops_at_once(backend):
    model = model_on(backend)
    assert model.learn(10_000, lambda *_: model.num_timesteps < 900).num_timesteps == 900


def test_stock_stopping_callbacks(backend):
    threshold = sb3.EvalCallback(
        make_vec_env(CART_POLE), sb3.StopTrainingOnRewardThreshold(-1e9), eval_freq=100, verbose=0
    )
    assert model_on(backend).learn(10_000, threshold).num_timesteps == 300
    episodes = sb3.StopTrainingOnMaxEpisodes(20)
    model = model_on(backend).learn(100_000, episodes)
    assert episodes.n_episodes == len(model.ep_info_buffer) == 60
    assert model.num_timesteps - sum(info["l"] for info in model.ep_info_buffer) in (0, 1, 2)


def test_progress_bar_ends_full_also_on_resuming(backend):
    model = model_on(backend)
    for _ in range(2):
        model.learn(2000, bar := sb3.ProgressBarCallback(), reset_num_timesteps=False)
        assert bar.pbar.n == bar.pbar.total == 2000


def test_an_own_callback_sees_each_ending_and_by_default_real_steps(backend):
    class Watching(sb3.BaseCallback):
        goals = None
        checked = dones = 0

        def _on_step(self):
            self.dones += self.locals["dones"].sum()
            if live:
                if self.goals is not None:
                    np.testing.assert_allclose(
                        self.locals["rewards"], 1 - abs(self.locals["actions"] - self.goals)[0], atol=1e-6
                    )
                    self.checked += "is_success" in self.locals["infos"][0]
                self.goals = None if self.locals["dones"].any() else self.locals["new_obs"]
            return True

    live = backend == "stepped"
    model = SIGNRL("MlpPolicy", CART_POLE if backend == "compiled" else Target(), backend="auto" if live else backend)
    with pytest.warns(UserWarning, match="Watching") if live else contextlib.nullcontext():
        model.learn(callback=(watching := Watching()), max_generations=2)
    assert model.backend_used == backend
    assert watching.n_calls == model.num_timesteps
    assert watching.dones == model._episode_num > 60
    assert watching.checked == (watching.n_calls - watching.dones if live else 0)
