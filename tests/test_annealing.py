"""Refining's cool and hot spells."""

import math

import numpy as np
import pytest
import torch

from sb3_signrl import SIGNRL, Plant
from sb3_signrl.search import annealing
from sb3_signrl.search.annealing import COOLEST, LAST_END, WARMEST, Spell
from sb3_signrl.search.attempt import STEP_SIZE_RATE
from sb3_signrl.search.phases import Phase
from sb3_signrl.training.budget import MOST_TIMESTEPS
from tests.helpers import Target


@pytest.mark.parametrize("seed", range(5))
def test_cool_spells_double_and_one_ends_just_before_the_cap(seed):
    generation_steps = np.random.default_rng(seed).uniform(28, 28_000)
    ends = [Spell.cool(0, generation_steps, gain=0.0).ends_at]
    while ends[-1] < LAST_END:
        ends.append(Spell.cool(ends[-1] + 1, generation_steps / 2, gain=0.0).ends_at)
    assert np.divide(ends[1:], ends[:-1]) == pytest.approx(2, rel=1e-3)
    assert 0.99 * MOST_TIMESTEPS < ends[-1] < MOST_TIMESTEPS


@pytest.mark.parametrize(("gain", "heat"), [(0.0, COOLEST), (0.05, 0.1), (math.inf, WARMEST)])
def test_a_cool_spell_is_as_warm_as_the_last_gain_suggests(gain, heat):
    spell = Spell.cool(1000, 10, gain)
    assert spell.temperature(1000) == heat
    assert spell.temperature(spell.ends_at) == spell.temperature(2 * spell.ends_at) == 0


@pytest.mark.parametrize(("steps", "success"), [(0, 0.75), (50, 0.5), (100, 0.25)])
def test_a_particle_succeeds_if_it_trails_by_less_than_the_temperature(steps, success):
    attempt = SIGNRL("MlpPolicy", Target(), seed=0).search_state.main
    attempt = attempt._replace(phase=Phase.REFINING, step_size=0.5, spell=Spell(0, 100, heat=0.1))
    scores = np.array([-99.0, -101.0, -109.0, -111.0])  # The temperature is a loss of 10, then of 3.5, then of 0.
    expected = 0.5 * math.exp(STEP_SIZE_RATE * (success - attempt.schedule.success))
    assert attempt.adapt_step_size(scores, -100.0, steps).step_size == pytest.approx(expected)


def two_valleys(x, u):
    """The cost is 2 at an action of 0.9, and 1 at 0. A ridge lies between."""
    return min(2 + 100 * (u[0] - 0.9) ** 2, 1 + 4 * u[0] ** 2)


PLANT = Plant(step=lambda x, u: (x[0],), cost=two_valleys, start=[0.0], actions=[(-1, 1)], dt=1.0, max_steps=1)


def in_the_worse_valley():
    model = SIGNRL("LinearPolicy", PLANT.make(), seed=0, n_eval_episodes=1)
    with torch.no_grad():
        for tensor in model.policy.parameters():
            tensor.fill_(math.atanh(0.9))
    return model


def action(model):
    return model.predict(np.zeros(1))[0].item()


def test_only_a_hot_spell_leaves_a_local_optimum(monkeypatch):
    assert action(in_the_worse_valley().learn(max_generations=2000)) == pytest.approx(0, abs=0.01)
    monkeypatch.setattr(annealing, "SHORTEST_FIRST", 20_000)
    assert action(in_the_worse_valley().learn(max_generations=2000)) == pytest.approx(0.9, abs=0.01)


def test_it_has_stalled_once_a_hot_and_a_cool_spell_have_gained_nothing():
    model = in_the_worse_valley()
    spells = []
    while not model.search_state.main.has_stalled:
        assert model.learn(max_generations=50).generation < 20_000
        if model.search_state.main.spell not in spells:
            spells.append(model.search_state.main.spell)
    heats = "".join("h" if spell.heat > WARMEST else "c" for spell in spells)
    assert heats.lstrip("c").startswith("hchch")  # The first hot one gains, and the second does not.
    assert not model.search_state.renewed().main.has_stalled


def test_a_hot_spell_that_gains_nothing_leaves_the_steps_as_they_were():
    before = in_the_worse_valley().learn(max_generations=200).search_state.main
    hot = before.in_next_spell(10**6, generation_steps=28)
    np.testing.assert_allclose(hot.whitening.origin, 0.3 * before.record.best.weights[0], rtol=1e-6)
    assert hot.spell.heat > WARMEST and (hot.covariance.factors[0].right == np.eye(2)).all()
    assert (before.covariance.factors[0].right != np.eye(2)).any()
    after = hot._replace(step_size=1e-4).in_next_spell(hot.spell.ends_at, generation_steps=28)
    np.testing.assert_equal((after.covariance, after.step_size), (before.covariance, before.step_size))
    np.testing.assert_array_equal(after.whitening.origin, before.record.best.weights[0])


def test_resuming_is_exact_across_spells():
    model = in_the_worse_valley()
    while not model.search_state.main.shelf:
        assert model.learn(max_generations=50).generation < 5000
    model.save("hot")
    resumed = SIGNRL.load("hot", PLANT.make())
    np.testing.assert_equal(*(one.learn(max_generations=500).search_state for one in (model, resumed)))
    assert not model.search_state.main.shelf


def test_a_wide_swarm_begins_its_refining_hot_and_a_linear_one_cool():
    for start, is_hot in (("wide", True), ("linear", False)):
        model = SIGNRL("MlpPolicy", PLANT.make(), seed=0, initial_weights=start, restarts=False)
        while not model.search_state.main.spell:
            assert model.learn(max_generations=20).generation < 500
        assert (model.search_state.main.spell.heat > WARMEST) == is_hot
