"""Searches that older formats saved in their later phases."""

import gymnasium as gym
import numpy as np
import pytest

from benchmarks.plants import reactor
from sb3_signrl import SIGNRL
from sb3_signrl.search.annealing import WARMEST
from sb3_signrl.search.phases import Phase
from tests.helpers import ROOT


def test_a_swarm_that_format_3_was_refining_goes_on_in_a_cool_spell():
    model = SIGNRL.load(ROOT / "tests/data/refining_3.zip")
    assert model.search_state.main.phase == Phase.REFINING and model.search_state.scout
    assert model.predict(np.array([0.01, 0.02, 0.03, 0.04]))[0] == pytest.approx([11.98375], abs=1e-3)
    model = SIGNRL.load(ROOT / "tests/data/refining_3.zip", gym.make("ContinuousCartPole-v0")).learn(max_generations=20)
    assert model.search_state.main.spell.heat <= WARMEST


@pytest.mark.parametrize(
    ("name", "action", "shapes"), [("hot", -1.9999988, [(3, 4), (1, 4)]), ("linear", 1.986971, [(1, 5)])]
)
def test_a_network_of_format_4_goes_on_with_round_factors(name, action, shapes):
    model = SIGNRL.load(ROOT / f"tests/data/{name}_4.zip", gym.make("signrl/Pendulum-v1"))
    assert model.predict(np.array([1.0, 0.0, 0.5]))[0] == pytest.approx([action], abs=1e-5)
    main = model.search_state.main
    for holder in filter(None, (main, main.shelf)):
        assert [one.places.shape for one in holder.covariance.factors] == shapes
    assert model.learn(max_generations=500).search_state.main.record.level > main.record.level * 2


def test_a_pid_of_format_4_keeps_the_shape_of_its_steps():
    model = SIGNRL.load(ROOT / "tests/data/tuning_4.zip", reactor.make_env())
    origin, ((_, _, right),) = model.search_state.main.covariance
    assert (model.tuned["kp"], origin[0], right[0, 0]) == pytest.approx((6.4065475, 1.995698, 0.92963636))
    assert model.learn(max_generations=2).generation == 10
