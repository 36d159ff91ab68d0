"""The analyses and the command on controllers with memory, held to SciPy and to python-control."""

import json
from pathlib import Path

import control
import numpy as np
import pytest
from scipy import signal

from benchmarks.plants import two_mass
from sb3_signrl import PID, SIGNRL, ControlLaw, Plant, Uniform
from sb3_signrl.analysis import check_closed_loop, evaluate, plots, record, survival_envelope
from sb3_signrl.experiments.runs import Run
from tests.test_cli import signrl  # noqa: F401

DT = 0.1
LAG = Plant(
    dynamics=lambda x, u, p: (x[1], u[0] - p.stiffness * x[0] - 3 * x[1]),
    cost=lambda x, r: (r[0] - x[0]) ** 2,
    observe=lambda x: x[0],
    output=lambda x: x[0],
    reference=1.0,
    params={"stiffness": 2.0},
    start=[0.0, 0.0],
    actions=[(-50, 50)],
    dt=DT,
    substeps=4,
    max_steps=100,
)
GAINS = {"kp": 6.0, "ki": 2.0, "kd": 1.5, "filter_time": 0.05}
TWO_MASS = two_mass.plant.replace(start=[0.0, 0.0, 0.0, 0.01], max_steps=100)
B, A = two_mass.Conventional().b, two_mass.Conventional().a


def conventional(y, m):
    force = m[0] - B[0] * y[0]
    return force, (m[1] - B[1] * y[0] - A[1] * force, m[2] - B[2] * y[0] - A[2] * force, -B[3] * y[0] - A[3] * force)


CONVENTIONAL = ControlLaw(conventional, n_memory=3)


def pid_poles(stiffness, delay, kp, ki, kd, filter_time):
    """The roots of 1 + C G / z^delay, where C = kp + ki dt / (z - 1) + kd (z - 1) / ((Tf + dt) z - Tf)."""
    numerator, denominator, _ = signal.cont2discrete(([1], [1, 3, stiffness]), DT)
    z = np.poly1d([1, 0])
    lag = (filter_time + DT) * z - filter_time
    top = kp * lag + kd * (z - 1)
    bottom = lag
    if ki:
        top = top * (z - 1) + ki * DT * lag
        bottom = lag * (z - 1)
    return (bottom * np.poly1d(denominator) * z**delay + top * np.poly1d(numerator[0])).roots


def assert_poles(poles, expected, atol=1e-5):
    """Poles at 0 are left aside: their number depends on the realisation."""
    ours, theirs = (np.sort_complex(np.round(p[np.abs(p) > 1e-2], 9)) for p in (poles, expected))
    np.testing.assert_allclose(ours, theirs, atol=atol)


@pytest.mark.parametrize(
    ("stiffness", "delay", "integral_limits", "changes"),
    [
        (2.0, 0, None, {}),
        (2.0, 3, None, {}),
        (-2.0, 1, None, {}),
        (2.0, 0, 1e-3, {}),
        (2.0, 0, 0.5, {"ki": 0.0}),
        (2.0, 0, None, {"kd": 0.0, "filter_time": 0.0}),
        (2.0, 0, None, {"ki": 0.01}),
    ],
)
def test_a_pid_has_scipys_poles(stiffness, delay, integral_limits, changes):
    gains = GAINS | changes
    plant = LAG.replace(stiffness=stiffness, delay=delay, integral_limits=integral_limits)
    (loop,) = check_closed_loop(PID(**gains), plant)
    assert loop.verdict == "stable"
    assert_poles(loop.poles, pid_poles(stiffness, delay, **gains))
    assert len(loop.poles) == 4 + bool(gains["ki"]) + delay
    assert loop.error == pytest.approx(0 if gains["ki"] else 0.25, abs=1e-5)


def test_a_pid_too_weak_for_an_unstable_plant_has_its_poles():
    gains = GAINS | {"kp": 1.0}
    (loop,) = check_closed_loop(PID(**gains), LAG.replace(stiffness=-2.0))
    assert loop.verdict != "stable"
    assert_poles(loop.linear.poles(), pid_poles(-2.0, 0, **gains))


def test_a_pid_that_cannot_reach_its_set_point_is_saturated():
    assert check_closed_loop(PID(**GAINS), LAG, set_points=[30.0])[0].verdict == "saturated"


@pytest.mark.parametrize(("k", "stable"), [(0.44, False), (0.5, True), (2.0, True), (2.8, False)])
def test_the_conventional_filter_has_its_published_range(k, stable):
    (loop,) = check_closed_loop(CONVENTIONAL, TWO_MASS.replace(k=k))
    assert (loop.verdict == "stable", abs(loop.linear.poles()[0]) < 1) == (stable, stable)
    plant = control.c2d(control.tf([k], [1, 0, 2 * k, 0, 0]), DT)
    assert_poles(loop.linear.poles(), control.feedback(plant * control.tf(B, A, DT)).poles(), atol=1e-4)


def test_rounding_in_a_memory_at_rest_is_no_quantiser():
    (loop,) = check_closed_loop(CONVENTIONAL, two_mass.plant.replace(k=0.5))
    assert loop.verdict == "stable"
    assert "quantised" not in " ".join(loop.notes)


def test_plant_and_controller_are_separate_systems():
    (loop,) = check_closed_loop(PID(**GAINS), LAG.replace(delay=2, integral_limits=1.0))
    linear = loop.linear
    product = -control.ss(*linear.controller) * control.ss(*linear.plant.delayed(linear.delay))
    assert_poles(control.feedback(product).poles(), loop.poles)
    assert product(0.9 + 0.3j) == pytest.approx(control.ss(*linear.open_loop)(0.9 + 0.3j))


def test_a_recurrent_policy_has_the_poles_of_its_filter():
    plant = TWO_MASS.replace(k=1.0)
    model = SIGNRL("RecurrentPolicy", plant.make(), policy_kwargs={"net_arch": [], "n_memory": 2})
    lags = np.array([[0.5, 0.5, 0.0], [0.02, 0.0, 0.98]])
    gains = np.array([-0.3, 0.2, 0.05])
    model.policy.load_from_vector(np.concatenate([gains, [0], lags.ravel(), [0, 0]]))
    through = gains[1:] @ lags
    law = control.ss(lags[:, 1:], lags[:, :1], through[1:], gains[0] + through[0], DT)
    sampled = control.c2d(control.tf([1], [1, 0, 2, 0, 0]), DT)
    linear = check_closed_loop(model, plant)[0].linear
    assert_poles(linear.poles(), control.feedback(control.ss(sampled), law, sign=1).poles(), atol=1e-4)


def test_a_function_has_poles_unless_it_hides_a_state():
    (loop,) = check_closed_loop(lambda y: 6 * y[1], LAG)
    assert_poles(loop.poles, pid_poles(2.0, 0, 6.0, 0, 0, 0))
    for hidden in (two_mass.Conventional, two_mass.Conventional()):
        with pytest.raises(ValueError, match=r"Conventional.*ControlLaw"):
            check_closed_loop(hidden, TWO_MASS)


def test_a_class_is_made_anew_for_each_episode():
    env = TWO_MASS.make()
    np.testing.assert_allclose(
        record(two_mass.Conventional, env, 3).actions, record(CONVENTIONAL, env, 3).actions, atol=1e-6
    )


@pytest.mark.parametrize(
    ("controller", "message"),
    [
        (PID(kp=1, ki=1), "`kd` is None"),
        (PID(kp=Uniform(0, 1), ki=1, kd=0), "`kp` is Uniform"),
        (ControlLaw(lambda y, p: p.gain * y[1], {"gain": None}), "`gain` is None"),
        (PID, "`model` is"),
        ("model.zip", "`model` is 'model.zip'"),
        (lambda y: y, "Return an action"),
    ],
)
def test_what_is_no_controller_is_named(controller, message):
    with pytest.raises(ValueError, match=message):
        evaluate(controller, LAG.make(), 1)


def test_a_fixed_pid_has_its_delay_margin_and_a_plot():
    pid = PID(**GAINS)
    margins = {margin.kind: margin.largest for margin in survival_envelope(pid, LAG, n_episodes=1)}
    longest = max(delay for delay in range(30) if np.abs(pid_poles(2.0, delay, **GAINS)).max() < 1)
    assert longest - 1 <= margins["delay"] <= longest
    assert len(plots.plot_trajectories(record(pid, LAG.make(), 2), LAG.make()).axes) == 3


@pytest.fixture
def train(signrl):  # noqa: F811
    Path("lag.py").write_text("from tests.test_checks_memory import LAG\n")
    return lambda options, **kwargs: signrl(f"train lag.py:LAG --steps 6000 --out run {options}", **kwargs)


def test_the_command_picks_a_memory_and_keeps_it(train, signrl):  # noqa: F811
    assert "recurrent policy, as this plant may need a memory: its sensors" in train("")
    assert Run.read(Path("run")).policy == "recurrent"
    assert "Using" not in train("--resume")
    assert "the run has 'recurrent'" in train("--resume --policy mlp", fails=True)
    result = json.loads(signrl("evaluate run --check --envelope --json --episodes 2"))
    assert result["closed_loop"][0]["verdict"] and result["envelope"]


def test_the_command_tunes_a_pi_and_prints_it(train, signrl):  # noqa: F811
    assert "Tuned parameters" in train("--policy pid --set kd=0")
    assert json.loads(signrl("evaluate run --json"))["tuned"]["kd"] == 0
    assert "Tuned parameters" in signrl("evaluate run --check")


@pytest.mark.parametrize("options", ["--policy mlp", "--policy linear", "--set policy=LinearPolicy"])
def test_a_policy_without_memory_is_warned_of_once(train, monkeypatch, options):
    shown = []
    monkeypatch.setattr("sb3_signrl.cli._show_warning", lambda message, *_: shown.append(str(message)))
    train(options)
    (warning,) = [message for message in shown if "no memory" in message]
    assert "--policy recurrent" in warning


def test_a_run_of_an_earlier_release_stays_an_mlp(train):
    train("--policy mlp")
    settings = json.loads(Path("run/run.json").read_text())
    del settings["policy"]
    Path("run/run.json").write_text(json.dumps(settings))
    Path("run/model.zip").unlink()
    train("--resume")
    assert type(SIGNRL.load("run/model.zip").policy).__name__ == "MlpPolicy"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--algo a2c --policy linear", "a2c lacks"),
        ("--algo paper --policy pid", "paper lacks"),
        ("--policy lstm", "Choose from"),
        ("--policy mlp --set policy=LinearPolicy", "both"),
    ],
)
def test_a_wrong_policy_is_named(train, options, message):
    assert message in train(options, fails=True)
