import math

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env

from sb3_signrl import baselines
from sb3_signrl.analysis import evaluate, metrics, record, scenario_env
from sb3_signrl.experiments import signrl_paper

CART_POLE = "ContinuousCartPole-v0"


def test_eq_10_and_11():
    signal = np.array([[1, 1], [2, np.nan], [3, 3], [4, 4], [5, 5]])
    assert metrics.mean_squares(signal).tolist() == [1, 4, 9, 16, 25]
    assert metrics.xi([signal, 2 * signal]) == (9 + 16 - 4) * 5


def test_the_step_response_of_a_second_order_system():
    damping, t = 0.3, np.arange(0, 40, 0.001)
    root = math.sqrt(1 - damping**2)
    error = np.exp(-damping * t) * (np.cos(root * t) + damping / root * np.sin(root * t))
    response = metrics.step_response(error[None], 0.001)
    assert response["overshoot"] == pytest.approx(math.exp(-math.pi * damping / root), abs=1e-4)
    assert metrics.step_response(np.exp(-t)[None], 0.001)["settling_time"] == pytest.approx(math.log(20), abs=0.002)
    offset = metrics.step_response(0.2 + 0.8 * np.exp(-t)[None], 0.001)
    assert (offset["settling_time"], offset["steady_state_error"]) == (math.inf, pytest.approx(0.2))


def test_a_controller_that_only_pushes():
    report = evaluate(signrl_paper.authors_agent(np.eye(121)[120] * 50), scenario_env("short"))
    assert (report["completion_rate"], report["rms_effort"], report["time_in_saturation"]) == (0, pytest.approx(20), 1)


def test_bootstrap_interval_of_a_known_median():
    median, low, high = metrics.bootstrap_median(np.arange(101.0))
    assert median == 50 and (low, high) == pytest.approx((40, 60), abs=2)


@pytest.mark.parametrize("algorithm", ["a2c", "ars"])
def test_the_kernel_runs_other_algorithms_as_predict_does(algorithm):
    model = baselines.make_model(algorithm, baselines.normalized(algorithm, make_vec_env(CART_POLE, 1)), seed=0).learn(
        500
    )
    fast, slow = record(model, gym.make(CART_POLE), 3), record(model, gym.Wrapper(gym.make(CART_POLE)), 3)
    np.testing.assert_allclose(fast.actions[:, :5], slow.actions[:, :5], atol=1e-3)


def test_the_a2c_baseline_learns_and_acts_in_newtons_once_saved():
    venv = baselines.normalized("a2c", make_vec_env(CART_POLE, 8))
    baselines.make_model("a2c", venv, seed=0).learn(100_000).save("a2c")
    model = A2C.load("a2c")
    assert evaluate(model, scenario_env("short"))["completion_rate"] > 0.9
    assert model.predict(np.float32([0, 0, 0.15, 1]), deterministic=True)[0] > 3


def test_the_run_as_its_authors_ran_it_reaches_207_15():
    best = [signrl_paper.train_and_score("as run", seed, 500)["curves"][-1][0] for seed in range(3)]
    assert np.median(best) == pytest.approx(207.15, abs=0.02)


def test_weights_are_read_in_the_order_of_eq_4(tmp_path):
    w, state = np.random.default_rng(0).normal(size=121), np.array([0.1, -0.2, 0.05, 0.3])
    (tmp_path / "W_Cartpole_7.txt").write_text("\ufeff" + "\r\n".join(map(str, w)) + "\r\n\r\n")
    force = 20 * np.tanh(np.tanh(state @ w[:80].reshape(4, 20) + w[80:100]) @ w[100:120] + w[120])
    assert signrl_paper.authors_agent(signrl_paper.read_weights(tmp_path)[7]).predict(state)[0] == pytest.approx(
        force, abs=1e-4
    )
    (tmp_path / "W_Cartpole_8.txt").write_text("0,5\n" * 121)
    with pytest.raises(ValueError, match=r"W_Cartpole_8.*decimal point"):
        signrl_paper.read_weights(tmp_path)
