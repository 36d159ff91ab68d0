"""What surrounds the swarm: the normaliser, the contest for champion, cooling and restarts."""

import gymnasium as gym
import numpy as np
import pytest
from sb3_signrl.search.progress import COLDEST, Progress
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl import SIGNRL
from sb3_signrl.controllers.base import Parameters
from sb3_signrl.controllers.tally import count_steps, empty_tallies
from sb3_signrl.rollout.base import Episodes
from sb3_signrl.search.contest import Contest
from sb3_signrl.search.normalizer import Normalizer
from tests.helpers import Target, weights


def test_gains_follow_the_ratios_of_the_deviations_but_not_their_level():
    def fitted(normalizer, deviations):
        tallies, observations = empty_tallies(2, 3), np.outer([1, -1, -1, 1], deviations) + 7.0
        count_steps(tallies, np.array([0, 0, 1, 1]), observations, np.zeros(4))
        return normalizer.fit(Episodes(np.zeros(2), np.zeros(2), tallies), np.ones(3, bool))

    normalizer = fitted(Normalizer.unfitted(np.zeros(3), np.ones(3)), [2, 2, 0])
    np.testing.assert_allclose(normalizer.gain, [0.5, 0.5, 0])
    for _ in range(1000):
        normalizer = fitted(normalizer, [1, 0.25, 0])
    np.testing.assert_allclose(normalizer.gain, [0.25, 1, 0], rtol=1e-4)
    np.testing.assert_allclose(normalizer.mean, 7)


def champion_after(rounds):
    """Each round gives the scores of a new leader, the challenger and the champion. Leaders are numbered from 1."""
    contest = Contest.won_by(Parameters(*np.zeros((3, 1, 1))))
    for number, scores in enumerate(rounds, 1):
        played = Parameters(*np.full((3, 3, 1), float(number)))
        contest = contest.after(played, np.array(scores, float), age=100, margin=5.0)
    return contest.champion.weights.item()


@pytest.mark.parametrize(
    ("rounds", "champion"),
    [
        ([(5, 0, 0)], 1),
        ([(0.01, 0.01, 0)] * 9, 0),
        ([(0.01, 0.01, 0)] * 10, 1),
        ([(0.01, 0.01, 0)] * 8 + [(-1, -9, 0)] + [(-1, 0.01, 0)] * 20, 0),
        ([(0.01, 0, 0), (5, -9, 0)], 2),
        ([(-np.inf, -np.inf, 0)] * 20, 0),
        ([(-3, -4, -np.inf)], 1),
    ],
)
def test_a_clear_lead_wins_at_once_and_a_slight_one_must_last(rounds, champion):
    assert champion_after(rounds) == champion


def progress_of(levels, leader, scale=1.0, shift=0.0):
    """Scores lie evenly within 1 of each level, and the leader's is `leader` above it."""
    progress = Progress()
    for age, level in enumerate(levels):
        scores = (level + np.linspace(-1, 1, 26)) * scale + shift
        progress = progress.after(scores, (level + leader) * scale + shift, 1000, age)
    return progress


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-6, 0), (1e3, -1e8)])
def test_a_flat_peak_stalls_and_a_flat_wander_cools(scale, shift):
    climbing, flat = np.arange(200.0), np.minimum(np.arange(200.0), 5) * 20
    cases = [(climbing, 0.9, False, 1), (climbing, 0, False, 1), (flat, 0.9, True, 1), (flat, 0, False, COLDEST)]
    for levels, leader, stalled, heat in cases:
        progress = progress_of(levels, leader, scale, shift)
        assert (progress.has_stalled(200), progress.heat) == (stalled, heat)


class TwoPeaks(Target):
    """The reward peaks at an action of 0.3. Below -0.1 it is higher still, once that side is no longer `closed`."""

    closed = True

    def step(self, action):
        reward = 1 - abs(action[0] - 0.3) if self.closed or action[0] > -0.1 else 2
        return self.observe(), 10 * round(float(reward), 1), True, False, {}

    def draw(self):
        return 0.0


def scouting_model(env):
    model = SIGNRL("MlpPolicy", env, seed=0, n_eval_episodes=1, turbulence=0.1)
    while not model.search_state.scouting:
        assert model.learn(max_generations=1).generation < 200
    return model


def test_a_scout_finds_a_peak_that_the_swarm_cannot_reach():
    for restarts in (True, False):
        model = scouting_model(env := TwoPeaks())
        env.closed, model.restarts = False, restarts
        model.set_random_seed(0)  # This also calls back the scout, which has not yet played.
        assert (model.learn(max_generations=100).predict(np.zeros(1))[0] < -0.1) == restarts


def test_a_scout_leaves_the_policy_alone_and_resumes_exactly():
    model = scouting_model(TwoPeaks())
    before = weights(model).copy()
    model.learn(max_generations=3).save("model")
    np.testing.assert_array_equal(weights(model), before)
    assert model.search_state.scout.swarm.generation == 3
    resumed = SIGNRL.load("model", TwoPeaks()).learn(max_generations=100)
    np.testing.assert_equal(resumed.search_state, model.learn(max_generations=100).search_state)


def test_the_log_says_whose_generation_it_was():
    model = scouting_model(TwoPeaks())
    model.set_logger(configure("log", ["csv"]))
    model.learn(max_generations=10, log_interval=1)
    assert np.genfromtxt("log/progress.csv", delimiter=",", names=True)["swarmscouting"].tolist() == [1] * 8 + [0, 1]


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
    main = model.learn(max_generations=100).search_state.main
    assert main.progress.has_stalled(main.swarm.age) and main.swarm.generation == 100
