"""When `learn` ends, and the reason that it gives."""

import gymnasium as gym
import pytest
from stable_baselines3.common import callbacks as sb3
from stable_baselines3.common.env_util import make_vec_env

from sb3_signrl import SIGNRL
from sb3_signrl.search.phases import Phase
from sb3_signrl.training import budget
from sb3_signrl.training.budget import FEWEST_TIMESTEPS, MOST_TIMESTEPS
from tests.helpers import Target

CART_POLE = "ContinuousCartPole-v0"


def test_with_no_limit_it_stops_by_its_rule(cartpole_model):
    steps = cartpole_model.num_timesteps
    assert FEWEST_TIMESTEPS <= steps < MOST_TIMESTEPS / 2
    assert cartpole_model.stop_reason == f"it stopped improving, after {steps:,} steps"


def test_logs_a_bar_and_callbacks_follow_a_run_with_no_limit(cartpole_model, capsys):
    model = SIGNRL("MlpPolicy", CART_POLE, seed=0, verbose=1)
    bar = sb3.ProgressBarCallback()
    evaluation = sb3.EvalCallback(make_vec_env(CART_POLE), eval_freq=2_000_000, n_eval_episodes=1, log_path=".")
    model.learn(callback=[bar, evaluation])
    printed = capsys.readouterr().out
    assert model.num_timesteps == cartpole_model.num_timesteps
    assert f"Training ended because {cartpole_model.stop_reason}." in printed
    assert 10 < printed.count("champion_return") < 60
    assert bar.pbar.n == bar.pbar.total
    assert evaluation.evaluations_timesteps == list(range(2_000_000, model.num_timesteps + 1, 2_000_000))


def test_a_swarm_with_no_scouts_is_refined_before_it_stops():
    model = SIGNRL("MlpPolicy", CART_POLE, seed=0, restarts=False).learn()
    assert model.stop_reason.startswith("it stopped improving")
    assert model.search_state.main.phase == Phase.REFINING


def test_a_second_learn_trains_on(cartpole_model):
    cartpole_model.save("model")
    model = SIGNRL.load("model", gym.make(CART_POLE))
    assert model.stop_reason is None
    model.learn(progress_bar=True)
    assert model.num_timesteps >= FEWEST_TIMESTEPS and model.generation > cartpole_model.generation
    assert model.stop_reason.startswith("it stopped improving")


@pytest.mark.parametrize("limit", [{"total_timesteps": 100_000}, {"max_generations": 5}], ids=str)
def test_a_run_that_is_cut_off_says_that_it_still_improves(limit):
    ((name, value),) = limit.items()
    reason = SIGNRL("MlpPolicy", CART_POLE, seed=0).learn(**limit).stop_reason
    assert reason.startswith(f"it reached {name}={value:,} while it was still improving")


def test_a_run_that_has_stalled_only_names_its_limit():
    env = gym.wrappers.TransformReward(Target(), lambda _: 0.0)
    model = SIGNRL("MlpPolicy", env, seed=0, n_particles=4, n_eval_episodes=1, restarts=False)
    assert model.learn(max_generations=150).stop_reason == "it reached max_generations=150"


def test_a_callback_that_stops_it_is_the_reason():
    model = SIGNRL("MlpPolicy", CART_POLE, seed=0).learn(callback=sb3.StopTrainingOnMaxEpisodes(50))
    assert model.stop_reason == "a callback stopped it"


@pytest.mark.parametrize(
    ("hyperparams", "steps"),
    [({}, MOST_TIMESTEPS), ({"backend": "episodes"}, 3_000_000), ({"selection": "leader"}, 3_000_000)],
)
def test_only_a_compiled_run_with_a_champion_goes_past_three_million_steps(hyperparams, steps):
    model = SIGNRL("MlpPolicy", CART_POLE, seed=0, **hyperparams).learn(callback=sb3.StopTrainingOnMaxEpisodes(50))
    assert model._total_timesteps == steps


def test_a_run_with_no_limit_has_a_cap(monkeypatch):
    monkeypatch.setattr(budget, "MOST_TIMESTEPS", 200_000)
    model = SIGNRL("MlpPolicy", CART_POLE, seed=0).learn()
    assert model.stop_reason.startswith("it reached total_timesteps=200,000")
