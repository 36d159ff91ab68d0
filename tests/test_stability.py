"""A recurrent policy may not buy a low cost with an instability that its episodes are too short to show."""

import numpy as np
import pytest

from benchmarks.plants import swing_up, two_mass
from sb3_signrl import SIGNRL
from sb3_signrl.analysis import check_closed_loop


@pytest.fixture(scope="module")
def trained():
    model = SIGNRL("RecurrentPolicy", two_mass.make_env(), seed=1, restarts=False)
    while not model.needs_poles:
        assert model.learn(1_000_000).search_state.steps < 40_000_000
    return model.learn(6_000_000)


def test_the_two_mass_controller_is_stable_for_every_spring(trained):
    assert trained.needs_poles
    for k in np.linspace(0.5, 2.0, 7):
        (loop,) = check_closed_loop(trained, two_mass.plant.replace(params={"k": k, "m1": 1.0, "m2": 1.0}))
        assert np.abs(loop.linear.poles()).max() < 1


def test_resuming_is_exact_once_poles_count(trained):
    trained.save("model")
    resumed = SIGNRL.load("model", two_mass.make_env())
    assert resumed.needs_poles
    np.testing.assert_equal(*(model.learn(max_generations=10).search_state for model in (trained, resumed)))


def test_a_rest_that_costs_more_than_the_episodes_do_need_not_be_stable():
    model = SIGNRL("RecurrentPolicy", swing_up.make_env(), seed=0, restarts=False)
    while model.search_state.main.phase.name != "REFINING":
        assert model.learn(max_generations=50).generation < 1000
    assert not model.learn(max_generations=50).needs_poles
