"""What surrounds the swarm: the normaliser, the step size, matches and hard starts."""

import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_signrl import SIGNRL, analysis
from sb3_signrl.controllers.base import Parameters
from sb3_signrl.controllers.tally import count_steps, empty_tallies, samples
from sb3_signrl.rollout.base import Episodes
from sb3_signrl.search import contest, trial
from sb3_signrl.search.attempt import STEP_SIZE_RATE
from sb3_signrl.search.contest import Record
from sb3_signrl.search.normalizer import Normalizer
from sb3_signrl.search.phases import SCHEDULES, Phase
from sb3_signrl.search.trial import Layout
from tests.helpers import Target, weights

OLD = Parameters(*np.zeros((3, 1, 1)))
NEW = Parameters(*np.ones((3, 1, 1)))
USUAL = np.linspace(-110.0, -90.0, 200)  # The scores of a controller on 200 starts.


def test_input_scales_follow_the_ratios_of_the_deviations_but_not_their_level():
    def fitted(normalizer, deviations):
        tallies, observations = empty_tallies(np.zeros(2), 3), np.outer([1, -1, -1, 1], deviations) + 7.0
        count_steps(tallies, np.array([0, 0, 1, 1]), observations, np.zeros((4, 0)), np.zeros(4))
        return normalizer.fit(Episodes(np.zeros(2), np.zeros(2), tallies), np.ones(3, bool))

    normalizer = fitted(Normalizer.unfitted(np.zeros(3), np.ones(3)), [2, 2, 0])
    np.testing.assert_allclose(normalizer.input_scale, [0.5, 0.5, 0])
    for _ in range(1000):
        normalizer = fitted(normalizer, [1, 0.25, 0])
    np.testing.assert_allclose(normalizer.input_scale, [0.25, 1, 0], rtol=1e-4)
    np.testing.assert_allclose(normalizer.mean, 7)


@pytest.mark.parametrize(("mark", "sample"), [(0, 10), (2, 12), (3, 10)])
def test_an_episode_gives_the_observation_at_its_mark_or_else_its_first(mark, sample):
    tallies = empty_tallies(np.array([mark]), 1)
    count_steps(tallies, np.zeros(3, int), np.array([[10.0], [11.0], [12.0]]), np.zeros((3, 0)), np.zeros(3))
    assert samples(tallies, 1).tolist() == [[sample]]


@pytest.mark.parametrize(("scores", "success"), [([1, 1, 1, 1], 1), ([1, -1, -1, -1], 0.25), ([0, 0, 0, 0], 0.5)])
def test_the_step_size_follows_the_share_of_particles_that_beat_their_leader(scores, success):
    attempt = SIGNRL("MlpPolicy", Target(), seed=0).search_state.main
    attempt = attempt._replace(swarm=attempt.swarm._replace(age=1000), step_size=0.5)
    expected = 0.5 * math.exp(STEP_SIZE_RATE * (success - SCHEDULES[Phase.WIDE].success))
    assert attempt.adapt_step_size(np.array(scores), 0.0, steps=0).step_size == pytest.approx(expected)


@pytest.mark.parametrize("shift", [0, 200])
@pytest.mark.parametrize(("lead", "may_drift", "winner"), [(0.09, False, NEW), (0.09, True, OLD), (0.11, True, NEW)])
def test_a_leader_that_may_drift_must_lead_by_a_thousandth(lead, may_drift, winner, shift):
    record = Record(OLD, level=shift - 100)
    assert record.after_match(NEW, USUAL + shift + lead, USUAL + shift, may_drift).best is winner


def with_failures(scores, n, score=-1000.0):
    return np.append(np.full(n, score), scores[n:])


@pytest.mark.parametrize(("unit", "shift"), [(1, 0), (2**-20, 0), (1024, -1e8)])
@pytest.mark.parametrize(
    ("leader", "best", "wins"),
    [
        pytest.param(USUAL + 0.01, USUAL, True, id="a slight, sure lead"),
        pytest.param(USUAL - 0.01, USUAL, False, id="a slight, sure loss"),
        pytest.param(USUAL, USUAL, True, id="a tie"),
        pytest.param(USUAL[::-1] + 0.01, USUAL, False, id="a lead within luck"),
        pytest.param(with_failures(USUAL + 5, 1), USUAL, False, id="a lead with a rare failure"),
        pytest.param(USUAL, with_failures(USUAL, 1), True, id="a rare failure mended"),
        pytest.param(with_failures(USUAL + 50, 1, -np.inf), USUAL, False, id="one -inf"),
        pytest.param(USUAL - 50, with_failures(USUAL, 1, -np.inf), True, id="one -inf mended"),
        pytest.param(USUAL - np.inf, USUAL - np.inf, False, id="only -inf"),
    ],
)
def test_who_wins_a_match_in_any_units(leader, best, wins, unit, shift):
    record = Record(OLD, first=-200 * unit + shift, level=-100 * unit + shift)
    assert record.after_match(NEW, leader * unit + shift, best * unit + shift).best is (NEW if wins else OLD)


def test_a_player_that_usually_does_worse_needs_more_than_one_failure_of_the_best():
    record = Record(OLD, first=-200, level=-100)
    worse = USUAL - 200 * contest.CLEARLY
    assert not record.is_beaten(worse, with_failures(USUAL, 1, -1e6))
    assert record.is_beaten(worse, with_failures(USUAL, 10, -1e6))


def test_slight_improvements_count_once_they_add_up():
    record = Record(OLD, first=-1000, level=-100, steps=500)
    gain = 0.4 * record.tolerance
    improved_at = []
    for _ in range(3):
        record = record.after_match(NEW, USUAL + gain, USUAL)
        improved_at.append(record.improved_at)
    assert improved_at == [0, 0, 500]


def test_matches_grow_with_the_steps_up_to_a_cap():
    def size(steps, matched_at=0):
        return contest.match_size(steps, matched_at, episode_length=100, fewest=2)

    assert size(1000) == 2 < size(10**6) < size(10**7) < size(10**12) == contest.MOST_EPISODES
    assert size(10**7, matched_at=10**7 - 1) == 0


def test_only_outliers_are_hard_starts_and_the_latest_are_kept():
    record = Record(OLD, first=-200, level=-100)
    seeds = np.arange(200)
    assert record.with_hard_starts(seeds, USUAL).hard_seeds.tolist() == []
    record = record.with_hard_starts(seeds, with_failures(USUAL, 2))
    assert record.hard_seeds.tolist() == [0, 1]
    assert record.with_hard_starts(seeds, with_failures(USUAL, 1, np.nan)).hard_seeds.tolist() == [1, 0]
    record = record.with_hard_starts(seeds + 1000, with_failures(USUAL, contest.MOST_HARD_SEEDS))
    assert record.hard_seeds.tolist() == list(range(1000, 1000 + contest.MOST_HARD_SEEDS))


def test_every_particle_and_every_player_meets_a_hard_start():
    layout = Layout(n_ranked=4, n_episodes=3, has_hard_start=True, n_players=2, match_size=trial.MATCH_PER_HARD)
    jobs = trial.deal(layout, 7, trial.RANKING, 5, True, np.array([123]), 100.0)
    ranked = layout.ranked(jobs.seeds)
    matched = layout.matched(jobs.seeds)
    assert (ranked == ranked[0]).all() and (matched == matched[0]).all()
    assert set(ranked[0]) & set(matched[0]) == {123} == {ranked[0, -1]}
    assert layout.matched(jobs.which)[:, 0].tolist() == [3, 4]
    returns = np.where(jobs.seeds == 123, -50.0, 2.0)
    np.testing.assert_allclose(layout.scores(returns, "mean"), 2 - 50 * trial.HARD_WEIGHT)


@pytest.mark.parametrize("seed", [0, 6, 7])
def test_more_steps_do_not_trade_a_sure_success_for_a_slight_gain(seed):
    env = gym.make("signrl/MountainCarContinuous-v0")
    model = SIGNRL("MlpPolicy", env, seed=seed)
    before, after = (
        analysis.record(model.learn(steps), env, 1000, 10**6).returns.mean() for steps in (1_000_000, 7_000_000)
    )
    assert after > before - 2  # Each episode that misses the goal loses 100.


def seen_as(space, observe):
    return gym.wrappers.TransformObservation(Target(), observe, space)


def short_pendulum():
    return gym.make("signrl/Pendulum-v1", max_episode_steps=5)


def pole():
    return gym.make("signrl/CartPole-v1", max_episode_steps=15)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("make_env", [short_pendulum, pole])
@pytest.mark.parametrize(
    "hyperparams",
    [
        {"n_particles": 1},
        {"n_particles": 2},
        {"horizon": 1},
        {"risk": "worst"},
        {"cognitive": 1.0},
        {"cognitive": 1.0, "rescore": False},
        {"blend_leader": False},
        {"selection": "leader"},
        {"common_starts": False},
        {"cooling": False},
        {"turbulence": 0.0},
        {"initial_weights": "linear"},
        {"normalize_observations": False},
    ],
    ids=str,
)
def test_odd_hyperparameters_train_and_resume_exactly(hyperparams, make_env):
    model = SIGNRL("MlpPolicy", make_env(), seed=0, **hyperparams).learn(max_generations=250)
    model.save("model")
    resumed = SIGNRL.load("model", make_env()).learn(max_generations=50)
    np.testing.assert_equal(resumed.search_state, model.learn(max_generations=50).search_state)
    assert np.isfinite(weights(model)).all()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("space", "observe", "best_actions"),
    [
        (spaces.Box(0, 9, (2,)), lambda _: np.float32([3, 0]), [0, 0]),
        (spaces.Discrete(2), lambda goal: int(goal[0] > 0), [-0.5, 0.5]),
        (spaces.Dict(goal=Target.observation_space), lambda goal: {"goal": goal}, [-0.5, 0.5]),
        (spaces.Box(0, 255, (1, 3, 3), np.uint8), lambda g: np.full((1, 3, 3), 127 + 100 * g, np.uint8), [-0.5, 0.5]),
    ],
    ids=["constant", "discrete", "dict", "image"],
)
def test_a_linear_start_learns_from_any_observation(space, observe, best_actions):
    policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"
    model = SIGNRL(policy, seen_as(space, observe), seed=0, initial_weights="linear", n_particles=8)
    model.learn(max_generations=40)
    actions = [model.predict(observe(np.float32([goal])))[0].item() for goal in (-0.5, 0.5)]
    assert actions == pytest.approx(best_actions, abs=0.3)


@pytest.mark.parametrize(
    "changes",
    [
        {"n_particles": 5},
        {"cognitive": 1.0},
        {"risk": "worst"},
        {"selection": "leader"},
        {"cooling": False},
        {"restarts": False},
        {"adapt_gains": False},
        {"centre_outputs": False},
        {"initial_weights": "wide"},
        {"normalize_observations": False},
    ],
    ids=str,
)
def test_a_trained_model_trains_on_under_other_hyperparameters(cartpole_model, changes):
    cartpole_model.save("model")
    env = gym.make("ContinuousCartPole-v0")
    model = SIGNRL.load("model", env, **changes).learn(max_generations=30)
    assert model.generation == cartpole_model.generation + 30
    assert analysis.record(model, env, 20).survived.mean() >= 0.9
