"""Training to margins and poles: a generation's estimates, the fines, and the ACC benchmark."""

import itertools
import runpy

import control
import numpy as np
import pytest

from sb3_signrl import PID, SIGNRL, Uniform, specs
from sb3_signrl.analysis import check_closed_loop, margins_of
from sb3_signrl.linear.operating import corners, operating_point
from sb3_signrl.trained.models import as_model
from sb3_signrl.training.loop_specs import LoopJudge
from tests.helpers import ROOT
from tests.test_checks_memory import GAINS, LAG

UNIT_SPECS = [specs.GainMargin(1), specs.PhaseMargin(1), specs.DelayMargin(1), specs.Stable()]


def fixed(plant, **changes):
    return as_model(PID(**GAINS | {"set_point_weight": 1.0} | changes), plant.make())


def judged(model, plant, wanted=UNIT_SPECS):
    controller, parameters = model.policy.lower()
    return LoopJudge(plant.replace(specs=wanted), controller), parameters


def assert_estimates_agree(model, plant):
    judge, parameters = judged(model, plant)
    linear = check_closed_loop(model, plant)[0].linear
    (exact,) = margins_of(linear)
    *ratios, radius = judge.ratios(parameters)[:, 0]
    assert exact.gain_db > 0
    np.testing.assert_allclose(1 / np.array(ratios), [exact.gain_db, exact.phase_deg, exact.delay], rtol=0.02)
    assert radius == pytest.approx(abs(linear.poles()[0]), abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "gains"),
    [({"delay": 2}, {}), ({"stiffness": -2.0}, {}), ({"integral_limits": 0.5}, {"ki": 0.0})],
    ids=["delay", "unstable plant", "unused integrals"],
)
def test_the_estimates_for_a_pid_are_those_of_the_analysis(settings, gains):
    plant = LAG.replace(**settings)
    assert_estimates_agree(fixed(plant, **gains), plant)


def test_the_operating_point_holds_the_output_on_its_reference():
    point = operating_point(LAG.replace(reference=3.0))
    assert point.u == pytest.approx([6.0])
    assert point.y == pytest.approx([3.0, 0.0], abs=1e-6)


def test_corners_follow_the_nominal_plant():
    found = corners(LAG.replace(stiffness=Uniform(1, 3), delay=Uniform(0, 2)))
    assert [(plant.params["stiffness"], plant.delay) for plant in found] == [(2, 1), (1, 0), (1, 2), (3, 0), (3, 2)]


def test_a_more_unstable_loop_gets_a_worse_grade():
    judge, parameters = judged(fixed(LAG), LAG, [specs.PhaseMargin(60), specs.Stable()])
    parameters = parameters.take([0, 0, 0, 0])
    parameters.weights[:, 0] = [6, 30, 200, 400]
    assert (np.diff(judge.graded(parameters, aim=0.95)[0]) > 0).all()
    assert (np.diff(judge.graded(parameters, aim=0.95)[1, 1:]) > 0).all()
    assert np.isinf(judge.ratios(parameters)[0]).tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("policy", "n_generations"), [(PID(), 100), ("RecurrentPolicy", 600)], ids=["pid", "recurrent"]
)
def test_training_keeps_the_margins_that_the_cost_would_give_up(policy, n_generations):
    plant = LAG.replace(delay=1, actions=[(-10, 10)], specs=[specs.GainMargin(12), specs.PhaseMargin(50)])
    model = SIGNRL(policy, plant.make(), seed=0).learn(max_generations=n_generations)
    (found,) = margins_of(check_closed_loop(model, plant)[0].linear)
    assert found.gain_db > 12
    assert found.phase_deg > 50
    assert_estimates_agree(model, plant)


def test_a_margin_that_cannot_be_met_is_named():
    plant = LAG.replace(delay=1, actions=[(-10, 10)], specs=[specs.GainMargin(40), specs.Stable()])
    with pytest.warns(UserWarning, match=r"misses 1 spec\(s\): gain margin, \d\.\d+ times"):
        SIGNRL(PID(kp=Uniform(3, 6), ki=1.0, kd=0.0), plant.make(), seed=0).learn(max_generations=5)


def test_the_two_mass_example_meets_the_acc_benchmark_by_python_control():
    example = runpy.run_path(str(ROOT / "examples/two_mass_specs.py"), run_name="__main__")
    dt = example["plant"].dt
    p = example["model"].tuned
    z = control.tf([1, 0], [1], dt)
    slope = (z - 1) / (dt * z)
    position = p["frequency"] ** 2 / (slope**2 + (2 * p["damping"] * p["frequency"] * slope + p["frequency"] ** 2) / z)
    gains = sum(p[f"k{i}"] * slope**i for i in range(4))
    law = control.ss(control.minreal(position * gains / (p["lag"] * slope + 1), 1e-4, verbose=False))

    def masses(k=1.0, m1=1.0, m2=1.0):
        a = [[0, 0, 1, 0], [0, 0, 0, 1], [-k / m1, k / m1, 0, 0], [k / m2, -k / m2, 0, 0]]
        return control.ss(a, [[0], [0], [1 / m1], [0]], [[0, 1, 0, 0]], 0).sample(dt)

    def is_stable(system):
        return np.abs(control.feedback(system, law).poles()).max() < 1

    assert all(is_stable(masses(k)) for k in np.linspace(0.5, 2, 31))
    assert all(is_stable(masses(*values)) for values in itertools.product([0.7, 1, 1.3], repeat=3))
    assert all(is_stable(gain * masses()) for gain in 10 ** np.linspace(-6 / 20, 6 / 20, 21))
    response = control.frd(law * masses(), np.geomspace(0.01, 30, 3000), smooth=True)
    assert np.abs(control.stability_margins(response, returnall=True)[1]).min() > 30
    times = dt * np.arange(300)
    for mass in (2, 3):
        start = np.eye(4 + law.nstates)[mass]
        x2 = control.initial_response(control.feedback(masses(), law), times, start).outputs
        assert np.abs(x2[150:]).max() < 0.1
        assert np.abs(control.forced_response(law, times, x2).outputs).max() < 1
