"""Slopes, poles and margins of controllers whose gains are too high for differences in float32."""

import control
import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_signrl import SIGNRL, Plant, specs
from sb3_signrl.analysis import check_closed_loop
from sb3_signrl.controllers.activations import ACTIVATIONS
from sb3_signrl.controllers.doubles import act_in_doubles
from sb3_signrl.policies import MlpPolicy, RecurrentPolicy
from sb3_signrl.training.loop_specs import LoopJudge

DT = 0.1
REST = 0.7  # Far from 0, where float32 is fine.
LAG = Plant(
    step=lambda x, u: (REST + 0.9 * (x[0] - REST) + 0.1 * u[0],),
    cost=lambda x: (x[0] - REST) ** 2,
    start=[REST + 1e-3],
    actions=[(-2, 2)],
    observation_bounds=[(-4, 4)],
    dt=DT,
    max_steps=100,
)
SAMPLED = control.ss(0.9, 0.1, 1, 0, DT)
MEAN = -2.3


def unit_actions(env):
    return gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))


def halved(env):
    env = gym.wrappers.NormalizeObservation(env, epsilon=1e-30)
    env.obs_rms.mean, env.obs_rms.var = np.array([MEAN]), np.array([4.0])
    env.update_running_mean = False
    return env


def filtered(env, at_rest):
    """A gain of 2,000 on the difference between two slow lags. Returns the model, and its law for unit actions."""
    model = SIGNRL("RecurrentPolicy", env, policy_kwargs={"net_arch": [], "n_memory": 2})
    lags = np.array([[2.0**-7, 1 - 2.0**-7, 0], [2.0**-7 + 2.0**-13, 0, 1 - 2.0**-7 - 2.0**-13]])
    gains = np.array([-0.5, 2000.0, -2000.0])
    model.policy.load_from_vector(np.concatenate([gains, [0.5 * at_rest], lags.ravel(), [0, 0]]))
    through = gains[1:] @ lags
    return model, control.ss(lags[:, 1:], lags[:, :1], through[1:], gains[0] + through[0], DT)


def assert_poles(model, source, law, atol=1e-6):
    expected = control.feedback(SAMPLED, law, sign=1).poles()
    poles = check_closed_loop(model, source)[0].linear.poles()
    np.testing.assert_allclose(np.sort_complex(poles), np.sort_complex(expected), atol=atol)


@pytest.mark.parametrize("given_env", [False, True], ids=["recorded", "live"])
@pytest.mark.parametrize(
    ("wrap", "at_rest", "gain"),
    [
        pytest.param(lambda env: env, REST, 2.0, id="bare"),
        pytest.param(unit_actions, REST, 2.0, id="RescaleAction"),
        pytest.param(halved, (REST - MEAN) / 2, 1.0, id="NormalizeObservation"),
        pytest.param(lambda env: gym.wrappers.RescaleObservation(env, 0.0, 4.0), (REST + 4) / 2, 1.0, id="Rescale"),
        pytest.param(gym.wrappers.FlattenObservation, REST, 2.0, id="FlattenObservation"),
    ],
)
def test_a_filter_with_cancelling_gains_has_its_poles(wrap, at_rest, gain, given_env):
    env = wrap(LAG.make())
    model, law = filtered(env, at_rest)
    assert_poles(model, env if given_env else LAG, gain * law)


def test_a_filter_has_its_poles_behind_a_wrapper_that_rounds():
    env = gym.wrappers.TransformObservation(LAG.make(), np.float32, None)
    model, law = filtered(env, REST)
    assert_poles(model, env, 2 * law, atol=1e-3)


@pytest.mark.parametrize("algorithm", [SIGNRL, A2C])
def test_a_network_with_cancelling_gains_has_its_pole_behind_vec_normalize(algorithm):
    env = VecNormalize(DummyVecEnv([lambda: unit_actions(LAG.make())]), training=False, epsilon=0.0)
    env.obs_rms.mean, env.obs_rms.var = np.array([MEAN]), np.array([4.0])
    model = algorithm("MlpPolicy", env, policy_kwargs={"net_arch": [2], "activation_fn": torch.nn.ReLU})
    layers = [module for name, module in model.policy.named_modules() if "value" not in name]
    first, last = (layer for layer in layers if isinstance(layer, torch.nn.Linear))
    values = ([[4096.0], [4099.0]], [0.0, 0.0], [[1.0, -1.0]], [3 * (REST - MEAN) / 2])
    for tensor, value in zip((*first.parameters(), *last.parameters()), values, strict=True):
        tensor.data = torch.tensor(value)
    assert_poles(model, LAG, control.tf(-3, 1, DT))


def test_the_poles_that_training_sees_are_the_filters_own():
    model, law = filtered(LAG.make(), REST)
    controller, parameters = model.policy.lower()
    radius = LoopJudge(LAG.replace(specs=[specs.Stable()]), controller).ratios(parameters).item()
    assert radius == pytest.approx(np.abs(control.feedback(SAMPLED, 2 * law, sign=1).poles()).max(), abs=1e-6)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_in_doubles_is_torchs(name):
    observations = np.linspace(-8, 8, 50).reshape(-1, 2)
    box = gym.spaces.Box(-1, 1, (2,), np.float64)
    policy = MlpPolicy(box, box, net_arch=[5], activation_fn=getattr(torch.nn, name))
    actions, _ = act_in_doubles(*policy.lower(), observations[None], np.empty((1, 25, 0)))
    expected = policy.layers.double()(torch.from_numpy(observations)).tanh()
    np.testing.assert_allclose(actions[0], expected.detach(), atol=1e-12)


def test_each_row_of_a_recurrent_policy_in_doubles_is_its_own_step():
    box = gym.spaces.Box(-3, 1, (2,))
    controller, parameters = RecurrentPolicy(box, box).lower()
    rng = np.random.default_rng(0)
    parameters = parameters.take([0, 0, 0])
    for field in parameters:
        field += rng.normal(scale=0.2, size=field.shape)
    observations = rng.normal(size=(3, 2))
    memory = rng.normal(size=(3, controller.n_memory))
    actions, following = act_in_doubles(controller, parameters, observations[:, None], memory[:, None])
    np.testing.assert_allclose(actions[:, 0], controller.act(parameters, observations, memory, np.arange(3))[0], 1e-4)
    np.testing.assert_allclose(following[:, 0], memory, atol=1e-5)
