import copy
import math
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.env_checker import check_env as sb3_check_env

from sb3_signrl import DisturbanceWrapper, Impulse, Noise, Step, Uniform
from signrl_envs.compiling.jit import jit
from signrl_envs.tasks import trig
from tests.helpers import Target, python

CART_POLE = "ContinuousCartPole-v0"
CLASSIC = ["CartPole-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Acrobot-v1"]


@pytest.mark.filterwarnings("ignore:.*(symmetric|different from the unwrapped)")
@pytest.mark.parametrize("env_id", [CART_POLE, *(f"signrl/{name}" for name in CLASSIC)])
def test_both_checkers_pass(env_id):
    check_env(gym.make(env_id).unwrapped)
    sb3_check_env(gym.make(env_id).unwrapped)


def test_at_ten_newtons_it_is_gymnasiums_cart_pole():
    ours, theirs, rng = gym.make(CART_POLE), gym.make("CartPole-v1"), np.random.default_rng(0)
    for seed in range(10):
        theirs.reset(seed=seed)
        ours.reset(options={"state": theirs.unwrapped.state})
        over = False
        while not over:
            right = int(rng.integers(2))
            over = theirs.step(right)[2]
            assert ours.step([20.0 * right - 10])[2] == over
            np.testing.assert_allclose(ours.unwrapped.state, theirs.unwrapped.state, rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", CLASSIC)
def test_classic_plants_follow_gymnasium_step_by_step(name):
    ours, theirs = gym.make(f"signrl/{name}"), gym.make(name)
    assert ours.action_space == theirs.action_space
    assert ours.spec.max_episode_steps == theirs.spec.max_episode_steps
    starts = [np.array([env.reset(seed=seed)[0] for seed in range(300)]) for env in (ours, theirs)]
    np.testing.assert_allclose(*(np.percentile(s, [0, 100], axis=0) for s in starts), atol=0.03 * np.ptp(starts[1]))
    theirs.action_space.seed(0)
    endings = 0
    for step in range(3000):
        ours.unwrapped.state = np.array(theirs.unwrapped.state, float)
        action = theirs.action_space.sample()
        if step > 1000 and name != "CartPole-v1":  # Pumping reaches the goals, the walls and the speed limits.
            forwards = ours.unwrapped.state[-1] > 0
            action = 2 * int(forwards) if np.ndim(action) == 0 else theirs.action_space.high * (1 if forwards else -1)
        expected, found = theirs.step(action), ours.unwrapped.step(action)
        np.testing.assert_allclose(found[0], expected[0], atol=1e-5)
        assert found[1:3] == (pytest.approx(expected[1], abs=1e-6), expected[2])
        endings += expected[2]
        if expected[2] or expected[3]:
            theirs.reset()
    assert endings > 0 or name == "Pendulum-v1"


def test_reward_is_eq_1_to_3_on_magnitudes():
    env = gym.make(CART_POLE, theta_max=0.2, x_max=2.0, x_weight=4.0)
    env.reset(options={"state": [-1.0, 5.0, -0.1, 1.0]})
    assert env.step([0.0])[1] == pytest.approx(1 + 100 * 0.02 / 0.2 + 4 * 0.1 / 2)
    env.reset(options={"state": [0.0, 0.0, 0.2, 1.0]})
    assert env.step([0.0])[1:3] == (pytest.approx(-100 * 0.02 / 0.2), True)


def test_fixed_start_and_length():
    env = gym.make(CART_POLE, start=[0.0] * 4)
    assert not env.reset(seed=3)[0].any()
    assert [env.step([0.0])[3] for _ in range(200)] == [False] * 199 + [True]


@pytest.mark.parametrize("action", [[math.nan], [1.0, 2.0]])
def test_bad_actions_are_refused(action):
    env = gym.make(CART_POLE)
    env.reset()
    with pytest.raises(ValueError, match="`action` is"):
        env.unwrapped.step(action)


@pytest.mark.parametrize("kwargs", [{"length": 0}, {"masspole": math.nan}, {"lenght": 1}, {"start": [0, 0]}])
def test_bad_settings_are_refused(kwargs):
    with pytest.raises(ValueError, match=next(iter(kwargs))):
        gym.make(CART_POLE, **kwargs)


def test_an_edit_that_cannot_take_effect_is_refused():
    for name, value in (("integrator", "rk4"), ("reward", lambda: 0.0), ("max_force", 5)):
        with pytest.raises((ValueError, AttributeError), match=name):
            setattr(gym.make(CART_POLE).unwrapped, name, value)


def test_a_copy_carries_on_alike_and_apart():
    env = gym.make(CART_POLE)
    env.reset(seed=0)
    env.step([3.0])
    for twin in (copy.deepcopy(env), pickle.loads(pickle.dumps(env))):
        before = env.unwrapped.state.copy()
        observation = twin.step([5.0])[0]
        np.testing.assert_array_equal(env.unwrapped.state, before)
    np.testing.assert_array_equal(env.step([5.0])[0], observation)


def test_picture_shows_force_and_disturbance():
    env = DisturbanceWrapper(gym.make(CART_POLE, render_mode="rgb_array"), Impulse(0, -15))
    env.reset(options={"state": [0.0] * 4})
    env.step([10.0])
    below_track = env.render()[240:]
    assert np.nonzero((below_track == (31, 119, 180)).all(axis=2))[1].max() > 350
    assert np.nonzero((below_track == (214, 39, 40)).all(axis=2))[1].min() < 220


def test_envs_need_neither_torch_nor_sb3():
    code = (
        "import sys, gymnasium as g; g.make('signrl_envs:ContinuousCartPole-v0').reset(); print('torch' in sys.modules)"
    )
    assert python("-c", code).strip() == "False"


def test_sine_and_cosine_have_double_precision():
    both = jit(lambda x: (trig.sin(x), trig.cos(x)))
    for x in np.random.default_rng(0).normal(size=2000) * np.geomspace(1e-6, 1e5, 2000):
        np.testing.assert_allclose(both(x), (math.sin(x), math.cos(x)), rtol=0, atol=5e-16)


def pushes(env, n, seed=0):
    env.reset(seed=seed)
    forces = []
    for _ in range(n):
        env.unwrapped.state = [0.0] * 4
        forces.append(env.step([0.0])[4]["df"].item())
    return np.array(forces)


def test_the_default_schedule_is_the_papers():
    expected = np.zeros(2000)
    expected[[200, 225, 250]], expected[701:750], expected[[1300, 1325, 1350]], expected[1701:1750] = 15, 8, -15, -8
    np.testing.assert_array_equal(
        pushes(DisturbanceWrapper(gym.make(CART_POLE, max_episode_steps=2000)), 2000), expected
    )


@pytest.mark.parametrize("rescaled", [False, True])
def test_action_is_clipped_and_the_sum_is_not(rescaled):
    env = gym.make(CART_POLE)
    env = DisturbanceWrapper(
        gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1)) if rescaled else env, Step(0, 15)
    )
    strong = gym.make(CART_POLE, max_force=100)
    for each in (env, strong):
        each.reset(seed=0)
    np.testing.assert_array_equal(env.step(np.float32([1 if rescaled else 500]))[0], strong.step([35.0])[0])


def test_noise_and_random_events_follow_the_seed():
    env = DisturbanceWrapper(gym.make(CART_POLE, max_episode_steps=4000), Noise(2.0))
    noise = pushes(env, 4000)
    assert (noise.mean(), noise.std()) == pytest.approx((0, 2), abs=0.1)
    np.testing.assert_array_equal(pushes(env, 50), noise[:50])
    assert not np.isin(pushes(env, 50, seed=1), noise).any()
    env = gym.make(DisturbanceWrapper(gym.make(CART_POLE), Impulse(Uniform(5, 10), Uniform(1, 2))).spec)
    hits = np.array([pushes(env, 12, seed) for seed in range(60)])
    assert (np.count_nonzero(hits, axis=1) == 1).all()
    assert set(hits.argmax(axis=1)) == {5, 6, 7, 8, 9}


def test_on_other_envs_the_disturbance_adds_to_the_action():
    env = DisturbanceWrapper(Target(), Step(0, 0.5))
    goal = env.reset(seed=0)[0][0]
    assert env.step(np.float32([7.0]))[1] == pytest.approx(1 - (1.5 - goal))
    with pytest.raises(ValueError, match="Discrete"):
        DisturbanceWrapper(gym.make("CartPole-v1"))
