from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from sb3_signrl import PAPER_HYPERPARAMS, SIGNRL
from sb3_signrl.search.bests import pyswarms
from sb3_signrl.search.settings import Settings
from sb3_signrl.search.swarm import COGNITIVE, SOCIAL, Gait, Swarm, standings, uniform
from tests.helpers import Target, weights


def swarm_with(n_gains=0, **hyperparams):
    return Swarm(Settings.of(vars(SIGNRL("MlpPolicy", Target(), **hyperparams))), n_gains)


PAPER = swarm_with(**PAPER_HYPERPARAMS)
DEFAULT = swarm_with(inertia=0.15, social=1.55, turbulence=0.3)


def started(n, size):
    position = np.random.default_rng(0).normal(size=(n, size)).astype(np.float32)
    return Swarm.start(7, position, np.zeros_like(position))


def told(swarm, state, returns, **gait):
    return swarm.tell(state, np.array(returns, float), Gait(np.arange(len(state.leader)))._replace(**gait))


def test_eq_7_to_9_on_a_small_case():
    state = started(3, 2)
    x, v, p = state.position.tolist(), np.zeros((3, 2)).tolist(), state.position.tolist()
    history = [[1.0, 5.0, 2.0], [4.0, 3.0, 2.0], [0.0, 1.0, 9.0]]
    # Who improves strictly on their own best, and who then leads.
    for generation, (returns, improved, leader) in enumerate(
        zip(history, [(0, 1, 2), (0,), (2,)], [1, 1, 2], strict=True), 1
    ):
        r1, r2 = (uniform(7, generation, stream, (3, 2)) for stream in (COGNITIVE, SOCIAL))
        for i in improved:
            p[i] = list(x[i])
        for i, j in np.ndindex(3, 2):
            v[i][j] = 0.9 * v[i][j] + 0.5 * r1[i, j] * (p[i][j] - x[i][j]) + 0.3 * r2[i, j] * (p[leader][j] - x[i][j])
            x[i][j] += v[i][j]
        state = told(PAPER, state, np.array(returns))
        np.testing.assert_allclose(state.position, x, atol=1e-6)
    np.testing.assert_allclose(state.average_return, [5 / 3, 3, 13 / 3])
    np.testing.assert_array_equal(state.best_return, [4, 5, 9])


def test_eq_7_and_8_agree_with_pyswarms_on_equal_draws(monkeypatch):
    operators, state = pyswarms().operators, started(30, 7)
    for generation in range(1, 20):
        following = told(PAPER, state, -np.square(state.position - 1).sum(axis=1))
        draws = iter([uniform(7, generation, stream, (30, 7)) for stream in (COGNITIVE, SOCIAL)])
        monkeypatch.setattr(np.random, "uniform", lambda *_, draws=draws: next(draws))
        theirs = SimpleNamespace(
            position=state.position,
            velocity=state.velocity,
            pbest_pos=following.best_position,
            best_pos=following.leader,
            options={"w": 0.9, "c1": 0.5, "c2": 0.3},
        )
        theirs.velocity = operators.compute_velocity(theirs, None, lambda velocity, *_, **__: velocity)
        np.testing.assert_array_equal(following.velocity, theirs.velocity)
        np.testing.assert_array_equal(following.position, operators.compute_position(theirs, None, None))
        state = following


@pytest.mark.parametrize("swarm", [PAPER, DEFAULT])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_return_that_is_not_finite_never_leads(swarm, bad):
    state = started(3, 2)
    np.testing.assert_allclose(told(swarm, state, np.array([-4.0, bad, -1.0])).leader, state.position[2], atol=1e-6)


def test_one_success_among_ties_leads_alone():
    state = started(30, 5)
    np.testing.assert_allclose(told(DEFAULT, state, np.eye(30)[11] - 200).leader, state.position[11], atol=1e-6)


def test_the_worse_half_has_no_say_however_bad_it_is():
    state = started(5, 2)
    x = state.position
    for worst in (-2.0, -1e9):
        leader = told(DEFAULT, state, np.array([10.0, 5.0, 0.0, -1.0, worst])).leader
        np.testing.assert_allclose(leader, (x[0] + 0.5 * x[1]) / 1.5, rtol=1e-5)


@pytest.mark.parametrize("greed", [1.0, 2.0, 7.0])
def test_a_particle_weighs_a_power_of_its_lead_over_the_median(greed):
    state = started(5, 2)
    pull = 0.9**greed  # Nine tenths of the way from the median to the top.
    leader = told(DEFAULT, state, np.array([10.0, 9.0, 0.0, -1.0, -2.0]), greed=greed).leader
    np.testing.assert_allclose(leader, (state.position[0] + pull * state.position[1]) / (1 + pull), rtol=1e-5)


@pytest.mark.parametrize("worst", [-2.0, -1e9, -np.inf])
def test_a_later_leader_goes_a_share_of_the_way_from_the_worse_half_to_the_better(worst):
    state = started(5, 2)._replace(generation=1, leader=np.float32([3, 4]))
    x = state.position
    leader = told(DEFAULT, state, [10.0, 0.0, 0.0, -1.0, worst], repulsion=1.0, pace=0.25).leader
    np.testing.assert_allclose(leader, state.leader + 0.25 * (x[0] - (x[3] + 2 * x[4]) / 3), rtol=1e-5)


def test_standings_are_centred_ranks_that_ties_share():
    assert standings(np.array([5.0, -np.inf, 7.0, 5.0, -np.inf])) * 6 == pytest.approx([1, -3, 4, 1, -3])
    assert not standings(np.ones(4)).any()


def test_by_default_the_particles_regroup_on_their_leader():
    state = told(swarm_with(), started(6, 5), np.arange(6), step_size=1e-9)
    np.testing.assert_allclose(state.position, state.leader[None].repeat(6, 0), atol=1e-6)


@pytest.mark.parametrize(("n_particles", "n_free", "at_once"), [(27, 40, 14), (27, 3, 3), (100, 40, 16), (1, 1, 1)])
def test_pairs_of_turbulence_are_at_right_angles_in_the_free_coordinates(n_particles, n_free, at_once):
    swarm = swarm_with(social=0.0)
    velocity = told(swarm, started(n_particles, 50), np.arange(n_particles), free=np.arange(n_free)).velocity
    assert velocity[:, :n_free].all() and not velocity[:, n_free:].any()
    directions = velocity[::2] / np.linalg.norm(velocity[::2], axis=1, keepdims=True)
    for first in range(0, len(directions), at_once):
        group = directions[first : first + at_once]
        np.testing.assert_allclose(group @ group.T, np.eye(len(group)), atol=1e-4)


def test_turbulence_comes_in_mirrored_pairs_of_the_step_size():
    swarm = swarm_with(inertia=0.0, social=0.0, turbulence=2.0)
    velocity = told(swarm, started(6, 5000), np.arange(6.0), step_size=0.25).velocity
    np.testing.assert_array_equal(velocity[::2], -velocity[1::2])
    assert velocity.std() == pytest.approx(0.5, rel=0.02)


def test_the_step_size_narrows_the_turbulence_of_weights_and_scales_alike():
    swarm, state = swarm_with(2, inertia=0.0, social=0.0), started(6, 5)
    hot, cool = (told(swarm, state, np.arange(6.0), step_size=size).velocity for size in (1.0, 0.25))
    assert hot.all()
    np.testing.assert_allclose(cool, hot / 4, rtol=1e-6)


def test_it_climbs_a_hill_and_leaves_old_states_alone():
    state = first = started(30, 5)
    for _ in range(100):
        state = told(DEFAULT, state, -np.square(DEFAULT.ask(state) - 3).sum(axis=1))
    np.testing.assert_allclose(state.leader, 3, atol=0.4)
    np.testing.assert_array_equal(first.position, started(30, 5).position)


def test_rescoring_unseats_a_lucky_personal_best():
    swarm = swarm_with(inertia=0.5, cognitive=1.2, social=1.2, turbulence=0.1, blend_leader=False)
    state = told(swarm, started(2, 3), np.array([100.0, 0.0]))
    assert len(swarm.ask(state)) == 4
    after = told(swarm, state, np.array([1.0, 2.0, 0.0, 3.0]))
    np.testing.assert_array_equal(after.best_position, [state.position[0], state.best_position[1]])


def test_the_papers_settings():
    model = SIGNRL("MlpPolicy", "ContinuousCartPole-v0", seed=0, **PAPER_HYPERPARAMS)
    assert model.search_state.main.swarm.position.shape == (30, 121)
    assert not model.search_state.main.swarm.velocity.any()
    assert not weights(model)[80:100].any()
    assert 0.45 < np.abs(weights(model)[:80]).max() <= np.sqrt(6 / 24)
    state = model.learn(max_generations=20).search_state.main
    chosen = state.swarm.best_position[state.swarm.average_return.argmax()]
    np.testing.assert_allclose(weights(model)[:80], chosen[:80] * np.sqrt(2 / 24), rtol=1e-5)


def test_starts_are_new_for_each_episode_or_common_to_a_generation():
    def uses_of_each_seed(**hyperparams):
        uses = Counter()

        class Recording(Target):
            def reset(self, *, seed=None, options=None):
                uses[seed] += seed not in (None, 0)
                return super().reset(seed=seed)

        SIGNRL("MlpPolicy", Recording(), seed=0, **hyperparams).learn(max_generations=3)
        return sorted((+uses).values())

    assert uses_of_each_seed(**PAPER_HYPERPARAMS) == [1] * 90
    # Two players meet in each match. The nine particles and their leader share one start in each generation.
    *matches, first, second, third = uses_of_each_seed(n_particles=9, n_eval_episodes=1, normalize_observations=False)
    assert (set(matches), first, second, third) == ({2}, 10, 10, 10)
