import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_signrl import SIGNRL, DisturbanceWrapper, Noise, Step, Uniform
from sb3_signrl.analysis import record
from signrl_envs import ContinuousCartPoleEnv
from tests.helpers import weights

CART_POLE = "ContinuousCartPole-v0"


def trained(env, **kwargs):
    return SIGNRL("MlpPolicy", env, seed=0, **kwargs).learn(max_generations=4)


@pytest.mark.parametrize("seed", range(8))
def test_kernel_agrees_with_env_predict_and_torch(seed):
    rng = np.random.default_rng(seed)
    physics = {"length": rng.uniform(0.3, 1), "masspole": rng.uniform(0.05, 0.5), "gravity": Uniform(8, 11)}
    env = gym.make(CART_POLE, delay=Uniform(0, seed % 2), sensor_noise=1e-4 * (seed % 3), **physics)
    env = DisturbanceWrapper(DisturbanceWrapper(env, Noise(0.3)), [Step(Uniform(0, 50), 1.0, 20), Noise(0.3)])
    layers = {
        "net_arch": rng.integers(1, 40, seed % 4).tolist(),
        "activation_fn": (torch.nn.Tanh, torch.nn.ReLU)[seed // 4],
    }
    model = SIGNRL("MlpPolicy", env, policy_kwargs=layers, seed=seed).learn(max_generations=60)
    assert model.backend_used == "compiled"

    kernel = record(model, env, 3)
    for k, length in enumerate(kernel.lengths):
        observation, total = env.reset(seed=k)[0], 0.0
        for step in range(length):
            np.testing.assert_allclose(model.predict(observation)[0], kernel.actions[k, step], atol=20 * 1e-5)
            observation, reward, terminated, truncated, _ = env.step(kernel.actions[k, step])
            np.testing.assert_allclose(env.unwrapped.state, kernel.states[k, step + 1], atol=1e-8)
            total += reward
        assert terminated or truncated
        assert total == pytest.approx(kernel.returns[k], abs=1e-6)

    observations = kernel.observations[0, : kernel.lengths[0]].astype(np.float32)
    inputs = ((torch.as_tensor(observations) - model.policy.mean) * model.policy.gain).float()
    np.testing.assert_allclose(
        model.predict(observations)[0], 20 * model.policy.outputs(inputs).tanh().detach(), atol=2e-4
    )


def test_closed_loop_returns_agree(cartpole_model):
    env = gym.make(CART_POLE, length=0.55)
    stepped = record(cartpole_model, gym.Wrapper(env), 5)
    np.testing.assert_allclose(record(cartpole_model, env, 5).returns, stepped.returns, atol=1e-3)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0"])
def test_back_ends_score_a_generation_alike(name):
    models = [
        SIGNRL("MlpPolicy", f"signrl/{name}", seed=0, gamma=0.95, horizon=30, backend=backend).learn(max_generations=1)
        for backend in ("compiled", "episodes", "stepped")
    ]
    for other in models[1:]:
        assert other.num_timesteps == models[0].num_timesteps
        np.testing.assert_allclose(
            other.search_state.main.swarm.best_return, models[0].search_state.main.swarm.best_return, rtol=1e-4
        )
        np.testing.assert_allclose(
            other.search_state.main.normalizer.spread, models[0].search_state.main.normalizer.spread, rtol=1e-5
        )


def test_threads_and_slots_do_not_change_the_result():
    results = [weights(trained(make_vec_env(CART_POLE, n), n_particles=700, n_threads=n)) for n in (1, 2, 3)]
    np.testing.assert_array_equal(results[0], results[1])
    np.testing.assert_array_equal(results[0], results[2])


class Unpaid(ContinuousCartPoleEnv):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 0.0, *rest


def patched():
    env = gym.make(CART_POLE)
    step = env.unwrapped.step
    env.unwrapped.step = lambda action: (lambda o, _, *rest: (o, 0.0, *rest))(*step(action))
    return env


@pytest.mark.parametrize(
    "make",
    [
        lambda: gym.wrappers.TransformReward(gym.make(CART_POLE), lambda _: 0.0),
        lambda: gym.wrappers.TimeLimit(Unpaid(), 200),
        patched,
    ],
)
def test_a_wrapper_subclass_or_patch_is_honoured(make):
    model = trained(make())
    assert model.backend_used == "episodes"
    assert {info["r"] for info in model.ep_info_buffer} == {0.0}
    with pytest.raises(ValueError, match="cannot serve this env"):
        trained(make(), backend="compiled")


def test_edits_are_honoured_at_each_learn():
    env = gym.make(CART_POLE)
    model = trained(env)
    for name, value in (("alive_weight", 3.0), ("theta_weight", 0), ("x_weight", 0), ("_max_episode_steps", 2)):
        env.set_wrapper_attr(name, value)
    model.learn(max_generations=4)
    assert model.backend_used == "compiled"
    assert {info["r"] for info in model.ep_info_buffer} == {6.0}


def test_slots_that_differ_rule_the_kernel_out():
    assert (
        trained(DummyVecEnv([lambda: gym.make(CART_POLE), lambda: gym.make(CART_POLE, length=1)])).backend_used
        == "episodes"
    )
