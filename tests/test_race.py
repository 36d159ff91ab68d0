"""The race between the main swarm and scouts from other starts."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_signrl import SIGNRL
from sb3_signrl.search import restarts, survival
from sb3_signrl.search.phases import Phase
from tests.helpers import Target, weights

CART_POLE = "ContinuousCartPole-v0"


class TwoPeaks(Target):
    """The reward peaks at an action of 0.3. Below -0.1 it is higher still, once that side is no longer `closed`."""

    closed = True

    def step(self, action):
        reward = 1 - abs(action[0] - 0.3) if self.closed or action[0] > -0.1 else 2
        return self.observe(), 10 * round(float(reward), 1), True, False, {}

    def draw(self):
        return 0.0


def scouting_model(env, seed=0):
    """It has climbed the lower peak, and the next generation is the first of a scout."""
    model = SIGNRL("MlpPolicy", env, seed=seed, n_eval_episodes=1, turbulence=0.01)
    while not model.search_state.scouting:
        assert model.learn(max_generations=1).generation < 200
    return model


@pytest.mark.parametrize("races", [True, False])
def test_a_scout_finds_a_peak_that_the_swarm_cannot_reach(races):
    model = scouting_model(env := TwoPeaks())
    env.closed = False
    model.restarts = races
    assert (model.learn(max_generations=100).predict(np.zeros(1))[0] < -0.1) == races


def test_a_scout_leaves_the_policy_alone_until_it_takes_over():
    model = scouting_model(env := TwoPeaks())
    env.closed = False
    scout_key = model.search_state.scout.swarm.key
    n_scouted = 0
    while model.search_state.key != scout_key:
        assert model.predict(np.zeros(1))[0] > -0.1 and model.generation < 200
        before = weights(model).copy()
        scouting = model.search_state.scouting
        model.learn(max_generations=1)
        n_scouted += scouting
        assert not scouting or (weights(model) == before).all()
    assert n_scouted and model.predict(np.zeros(1))[0] < -0.1


def test_resuming_is_exact_in_every_phase_and_with_a_scout():
    model = SIGNRL("MlpPolicy", CART_POLE, seed=0, horizon=60)
    saved = {}
    while len(saved) < len(set(Phase) - {Phase.TUNING}):
        assert model.learn(max_generations=3 if model.generation < 60 else 25).generation < 4000
        state = model.search_state
        for attempt in filter(None, (state.main, state.scout)):
            if attempt.phase not in saved and attempt.phase_age:
                saved[attempt.phase] = f"at_{model.generation}"
                model.save(saved[attempt.phase])
    end = model.generation + 20
    unbroken = SIGNRL("MlpPolicy", CART_POLE, seed=0, horizon=60).learn(max_generations=end)
    for name in saved.values():
        resumed = SIGNRL.load(name, gym.make(CART_POLE))
        resumed.learn(max_generations=end - resumed.generation)
        np.testing.assert_equal(resumed.search_state, unbroken.search_state)


def test_the_number_of_threads_does_not_change_a_whole_race(cartpole_model):
    for n_threads in (1, 3):
        model = SIGNRL("MlpPolicy", gym.make(CART_POLE), seed=0, n_threads=n_threads).learn()
        np.testing.assert_equal(model.search_state, cartpole_model.search_state)


def test_the_number_of_workers_does_not_change_the_race():
    def raced(env):
        return SIGNRL("MlpPolicy", env, seed=0, n_particles=6, n_eval_episodes=1).learn(max_generations=60).search_state

    alone = raced(Target())
    assert alone.n_scouts > 0
    with contextlib.closing(SubprocVecEnv([Target] * 3, "fork")) as venv:
        np.testing.assert_equal(raced(venv), alone)


def test_the_log_says_whose_generation_it_was():
    model = scouting_model(TwoPeaks())
    expected = []
    for _ in range(10):
        expected.append(model.search_state.scouting)
        model.learn(max_generations=1)
    model = scouting_model(TwoPeaks())
    model.set_logger(configure("log", ["csv"]))
    model.learn(max_generations=10, log_interval=1)
    assert np.genfromtxt("log/progress.csv", delimiter=",", names=True)["swarmscouting"].tolist() == expected
    assert set(expected) == {True, False}


def test_a_scout_that_meets_only_nan_is_dropped_but_the_main_swarm_raises():
    model = scouting_model(TwoPeaks())
    before = weights(model).copy()
    model.set_env(gym.wrappers.TransformReward(TwoPeaks(), lambda _: np.nan))
    with pytest.raises(ValueError, match="Every particle met a NaN"):
        model.learn(max_generations=1)
    assert model.search_state.scout is None
    np.testing.assert_array_equal(weights(model), before)


def test_no_scout_moves_the_statistics_of_vec_normalize():
    model = SIGNRL("MlpPolicy", VecNormalize(make_vec_env(TwoPeaks)), seed=0, n_eval_episodes=1, turbulence=0.1)
    state = model.learn(max_generations=100).search_state
    assert state.main.has_stalled and state.main.swarm.generation == 100 and state.n_scouts == 0


def test_no_wide_scout_starts_once_the_main_swarm_is_refined():
    model = SIGNRL("MlpPolicy", Target(), seed=0, n_particles=6, n_eval_episodes=1)
    while model.search_state.main.phase != Phase.REFINING or model.search_state.scout:
        assert model.learn(max_generations=50).generation < 3000
    n_scouts = model.search_state.n_scouts
    state = model.learn(max_generations=100).search_state
    assert state.scout is None and state.n_scouts == n_scouts > 0


class Stilts(gym.Env):
    """Each step earns 1, and a fall 30 more. An action far from 0.6 falls sooner, and one within 0.02 lasts."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.lean = 0.0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.lean += abs(action[0] - 0.6)
        return np.zeros(1, np.float32), 1.0 + 30 * (self.lean > 2), bool(self.lean > 2), False, {}


def test_a_restless_scout_waits_until_the_reward_for_surviving_is_known():
    model = SIGNRL("MlpPolicy", gym.wrappers.TimeLimit(Stilts(), 100), seed=0)
    assert model.learn(max_generations=1).search_state.survival_reward > 2
    while not model.search_state.scout:
        assert model.learn(max_generations=1).generation < survival.LONGEST_WAIT
    assert model.search_state.scout.phase == Phase.RESTLESS
    assert model.search_state.survival_reward == 1


@pytest.mark.parametrize(
    ("main", "scout", "gap", "takes_over"),
    [
        (Phase.LINEAR, Phase.WIDE, 0.1, True),
        (Phase.LINEAR, Phase.WIDE, 1.0, False),
        (Phase.WIDE, Phase.LINEAR, -0.1, False),
        (Phase.REFINING, Phase.WIDE, 0.1, False),
    ],
)
def test_of_two_that_score_alike_a_wide_swarm_is_preferred_to_a_linear_law(main, scout, gap, takes_over):
    state = SIGNRL("MlpPolicy", Target(), seed=0).search_state
    attempt = state.main._replace(record=state.main.record._replace(level=-100.0))
    state = state._replace(main=attempt._replace(phase=main), scout=attempt._replace(phase=scout))
    scores = np.linspace(-110, -90, 5)
    assert restarts.after_title_match(state, scores - gap, scores).main.phase == (scout if takes_over else main)
