import gc
import os
import random
import time
import tracemalloc
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_signrl import SIGNRL
from sb3_signrl.analysis import evaluate_scenarios, record
from tests import helpers
from tests.helpers import Target, mean_miss, python, weights

CART_POLE = "ContinuousCartPole-v0"
GENERAL = ["episodes", "stepped"]


def test_defaults_pass_all_three_scenarios_without_chatter():
    runs = [evaluate_scenarios(SIGNRL("MlpPolicy", CART_POLE, seed=seed).learn()) for seed in range(5)]
    for reports in runs:
        assert [report["completion_rate"] for report in reports.values()] == [1, 1, 1]
        assert reports["long"]["settled_rms_effort"] < 0.1
    assert np.median([reports["disturbed"]["log10_xi"] for reports in runs]) < -3.7


def test_logs_reach_tensorboard_throttled():
    model = SIGNRL("MlpPolicy", CART_POLE, seed=0, tensorboard_log="tb").learn(3_000_000)
    events = EventAccumulator("tb/SIGNRL_1").Reload()
    swarm = {f"swarm/{k}" for k in ("best_return", "mean_return", "best_average_return", "diversity", "saturation")}
    swarm |= {"swarm/phase", "swarm/step_size"}
    assert set(events.Tags()["scalars"]) >= swarm | {"rollout/ep_rew_mean", "rollout/ep_len_mean", "time/fps"}
    lengths = events.Scalars("rollout/ep_len_mean")
    assert 20 < len(lengths) < 60 < model.generation
    assert lengths[0].value < 100 and max(event.value for event in lengths) > 150
    assert lengths[-1].step == model.num_timesteps
    assert events.Scalars("swarm/champion_return")[-1].value > events.Scalars("swarm/mean_return")[0].value


def test_no_trace_is_left_in_the_folder_or_in_logging():
    Path("locked").mkdir(0o555)
    code = f"""
import io, logging, os
handler = logging.StreamHandler(stream := io.StringIO())
logging.root.addHandler(handler)
from sb3_signrl import SIGNRL
SIGNRL("MlpPolicy", "{CART_POLE}").learn(200_000).save(file := io.BytesIO())
SIGNRL.load(file)
logging.warning("heard")
print(logging.root.handlers == [handler], logging.root.level, stream.getvalue().strip())
print(os.listdir(), "LOG_CFG" in os.environ)
"""
    assert python("-c", code, cwd="locked").split() == ["True", "30", "heard", "[]", "False"]


@pytest.mark.parametrize("backend", ["compiled", *GENERAL])
def test_global_generators_neither_matter_nor_move(backend):
    class Drawing(BaseCallback):
        def _on_step(self):
            return np.random.rand() + random.random() + torch.rand(1) >= 0

    models = [SIGNRL("MlpPolicy", CART_POLE, seed=0, backend=backend) for _ in range(2)]
    np.random.seed(5)
    models[0].learn(max_generations=3)
    assert np.random.rand() == np.random.RandomState(5).rand()
    np.testing.assert_array_equal(weights(models[0]), weights(models[1].learn(callback=Drawing(), max_generations=3)))


@pytest.mark.parametrize(
    "kwargs",
    [
        {"n_particles": 0},
        {"n_particles": 2.5},
        {"n_particles": 10**10},
        {"n_eval_episodes": 0},
        {"inertia": float("nan")},
        {"gamma": 2},
        {"backend": "gpu"},
        {"risk": "tail"},
        {"policy": "CnnPolicy"},
        {"seed": -1},
        {"env": None},
    ],
)
def test_bad_arguments_are_named(kwargs):
    with pytest.raises(ValueError, match=f"`{next(iter(kwargs))}`"):
        SIGNRL(**{"policy": "MlpPolicy", "env": CART_POLE, **kwargs})


def test_unbounded_actions_and_huge_networks_are_refused():
    env = Target()
    env.action_space = spaces.Box(-np.inf, np.inf, (1,))
    with pytest.raises(ValueError, match="unbounded actions"):
        SIGNRL("MlpPolicy", env)
    with pytest.raises(ValueError, match=r"`net_arch`.*GB"):
        SIGNRL("MlpPolicy", CART_POLE, policy_kwargs={"net_arch": [10**6, 10**6]})


@pytest.mark.parametrize("backend", GENERAL)
@pytest.mark.parametrize("kind", ["FromGlobalNumpy", "FromGlobalRandom", "IgnoresSeed", "WalksData", "ReusesBuffer"])
def test_envs_as_people_write_them_learn(kind, backend):
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = SIGNRL("MlpPolicy", getattr(helpers, kind)(), seed=0, backend=backend).learn(60_000)
    assert mean_miss(model) < 0.2
    uncommon = kind in ("IgnoresSeed", "WalksData") or (backend == "stepped" and "Global" in kind)
    assert sum("different starts" in str(warning.message) for warning in caught) == uncommon


def test_running_statistics_are_not_taken_for_different_starts():
    model = SIGNRL("MlpPolicy", gym.wrappers.NormalizeObservation(Target()), seed=0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.learn(max_generations=3)
    assert not [warning for warning in caught if "different starts" in str(warning.message)]


def test_an_env_that_cannot_be_copied():
    env = Target()
    env.handle = (x for x in ())
    assert mean_miss(SIGNRL("MlpPolicy", env, seed=0).learn(30_000)) < 0.2


class Poisoned(Target):
    """Positive actions earn the most, and then a NaN or an infinity."""

    def __init__(self, where, value, above=0.5):
        self.where, self.value, self.above = where, value, above

    def step(self, action):
        observation, _, *rest = super().step(action)
        if action[0] <= self.above:
            return observation, float(action[0]), *rest
        return (
            (observation, self.value, *rest)
            if self.where == "reward"
            else (observation * self.value, 1.0, False, False, {})
        )


@pytest.mark.parametrize("backend", GENERAL)
@pytest.mark.parametrize(
    ("where", "value"), [("reward", np.nan), ("reward", np.inf), ("observation", np.nan), ("observation", np.inf)]
)
def test_particles_that_meet_nan_never_win(where, value, backend):
    model = SIGNRL("MlpPolicy", Poisoned(where, value), seed=0, backend=backend).learn(max_generations=15)
    assert np.isfinite(model.policy.gain.numpy()).all()
    assert np.median(model.predict(np.linspace(-1, 1, 21)[:, None])[0]) <= 0.5
    with pytest.raises(ValueError, match="Every particle met a NaN"):
        SIGNRL("MlpPolicy", Poisoned(where, value, above=-2), backend=backend).learn(max_generations=2)


@pytest.mark.parametrize("backend", ["compiled", *GENERAL])
def test_endless_episodes_are_an_error_unless_there_is_a_horizon(backend):
    env = gym.make("signrl/Pendulum-v1", max_episode_steps=-1)
    with pytest.raises(ValueError, match="`episode_limit`=300"):
        SIGNRL("MlpPolicy", env, episode_limit=300, backend=backend).learn()
    model = SIGNRL("MlpPolicy", env, horizon=7, backend=backend).learn(max_generations=2)
    assert {info["l"] for info in model.ep_info_buffer} == {7}


def test_a_budget_of_few_generations_is_announced_early():
    model = SIGNRL("MlpPolicy", "signrl/Pendulum-v1")
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match=r"about 12 generation.*horizon"):
        model.learn(60_000)
    assert model.generation == 0


@pytest.mark.filterwarnings("ignore:A generation takes")
def test_the_smallest_budget_buys_one_generation():
    assert SIGNRL("MlpPolicy", CART_POLE).learn(1).generation == 1


def test_a_wall_clock_limit_cuts_a_generation_short():
    env = gym.wrappers.TransformReward(Target(), lambda reward: time.sleep(0.01) or reward)
    assert (
        SIGNRL("MlpPolicy", env, n_particles=10_000, normalize_observations=False).learn(max_seconds=0.2).generation
        == 0
    )


@pytest.mark.parametrize("backend", GENERAL)
def test_monitor_rows_and_success_rate(backend, capsys):
    env = Monitor(Target(), "log", allow_early_resets=False)
    model = SIGNRL("MlpPolicy", env, seed=0, backend=backend, verbose=1).learn(20_000)
    assert load_results(".")["l"].sum() == model.num_timesteps
    assert np.mean(model.ep_success_buffer) > 0.3
    assert "success_rate" in capsys.readouterr().out


@pytest.mark.parametrize("horizon", [None, 6])
@pytest.mark.parametrize("monitor_outside", [True, False])
def test_stock_wrappers_end_up_as_if_they_had_seen_every_step(monitor_outside, horizon):
    def train(hidden):
        monitor = Monitor(
            gym.wrappers.TimeLimit(Target(), 9) if monitor_outside else Target(), None, True, (), ("is_success",)
        )
        env = monitor if monitor_outside else gym.wrappers.TimeLimit(monitor, 9)
        venv = DummyVecEnv([lambda: gym.Wrapper(env) if hidden else env])  # An unknown wrapper gets every step.
        model = SIGNRL("MlpPolicy", venv, seed=0, gamma=0.9, horizon=horizon).learn(max_generations=3)
        return weights(model), monitor.episode_returns, monitor.episode_lengths, monitor.total_steps

    np.testing.assert_equal(train(False), train(True))


def test_a_strict_monitor_is_strict_again_after_an_error():
    env = Monitor(helpers.Faulty("raise"), allow_early_resets=False)
    with pytest.raises(ZeroDivisionError):
        SIGNRL("MlpPolicy", env).learn()
    assert not env.allow_early_resets


def test_vec_normalize_gives_true_rewards_and_is_the_only_normaliser():
    def shifted():
        env = gym.wrappers.TransformObservation(Target(), lambda o: o * 50 + 300, spaces.Box(0, 400, (1,)))
        return gym.wrappers.TransformReward(env, lambda reward: 1000 * reward)

    venv = VecNormalize(DummyVecEnv([shifted] * 3))
    model = SIGNRL("MlpPolicy", venv, seed=0).learn(40_000)
    assert (model.policy.mean.item(), model.policy.gain.item()) == (0, 1)
    assert (venv.obs_rms.mean.item(), venv.obs_rms.var.item()) == pytest.approx((300, 50**2 / 3), rel=0.1)
    assert venv.training and venv.norm_reward
    assert model.search_state.main.swarm.best_return.max() > 4000
    played = record(model, shifted(), 20)
    assert played.returns.sum() / played.lengths.sum() > 800


def test_frame_stack_and_vec_monitor():
    venv = VecMonitor(VecFrameStack(DummyVecEnv([Target] * 4), 2), "log")
    model = SIGNRL("MlpPolicy", venv, seed=0).learn(40_000)
    assert model.backend_used == "stepped"
    assert model.predict(np.float32([[0, -0.6], [0, 0.6]]))[0].ravel() == pytest.approx([-0.6, 0.6], abs=0.25)
    assert len(load_results(".")) > 3000


@pytest.mark.parametrize(("scale", "shift", "reach"), [(2**-10, 0.0, 1.0), (1024.0, 1e5, 64.0)])
def test_units_and_a_constant_observation_do_not_matter(scale, shift, reach):
    space = spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def train(scale, shift, reach):
        env = gym.wrappers.TransformObservation(
            Target(), lambda o: np.append(o.astype(float), 3) * scale + shift, space
        )
        env = gym.wrappers.TransformAction(env, lambda a: a / reach, spaces.Box(-reach, reach, (1,)))
        env = gym.wrappers.TransformReward(env, lambda reward: reward * scale)
        model = SIGNRL("MlpPolicy", env, seed=0).learn(max_generations=40)
        return model.predict(np.array([[-0.5, 3], [0.5, 3]]) * scale + shift)[0].ravel() / reach

    assert train(scale, shift, reach) == pytest.approx(train(1.0, 0.0, 1.0), abs=1e-3)
    assert train(scale, shift, reach) == pytest.approx([-0.5, 0.5], abs=0.25)


def test_memory_and_checkpoint_size_stay_flat():
    model = SIGNRL("MlpPolicy", make_vec_env(CART_POLE, 1), seed=0, n_particles=4, n_eval_episodes=1, horizon=5)
    model.learn(max_generations=10)
    held, sizes = [], {}
    tracemalloc.start()
    for generations in (500, 1000, 1000, 1000):
        tracemalloc.reset_peak()
        model.learn(max_generations=generations)
        held.append(tracemalloc.get_traced_memory()[1])
        model.save("model")
        size = os.path.getsize("model.zip")
        state = model.search_state
        phases = (state.main.phase, state.scout and state.scout.phase)  # A whitened swarm holds more.
        assert size == pytest.approx(sizes.setdefault(phases, size), rel=0.02)
        gc.collect()
    tracemalloc.stop()
    assert len(sizes) < len(held)
    # A leak would show in every stretch. Python's own tables grow now and then.
    assert np.diff(held).min() < 1000 * 100
