"""`Plant.from_lti`, against python-control and closed forms."""

import math
import pickle

import control
import numpy as np
import pytest
from scipy import signal

from sb3_signrl import PID, SIGNRL, DisturbanceWrapper, Plant, Step, Uniform, analysis, specs
from sb3_signrl.analysis import plots
from sb3_signrl.export import export
from tests.helpers import python

s = control.tf("s")
DT = 0.1
N_STEPS = 60
LAG = 2 / (5 * s + 1)
WOOD_BERRY = control.tf([[[12.8], [-18.9]], [[6.6], [-19.4]]], [[[16.7, 1], [21, 1]], [[10.9, 1], [14.4, 1]]])
SPRING = control.ss([[0, 1], [-4, -0.4]], [[0, 0.5], [1, 0]], np.eye(2), [[0, 0], [0.3, 0]])


def from_lti(system, n_inputs=1, **fields):
    return Plant.from_lti(system, **{"dt": DT, "actions": [(-1, 1)] * n_inputs} | fields)


def respond(plant, inputs, wrap=lambda env: env):
    """The true outputs as [sample][output], from the first sample after the start."""
    env = wrap(plant.make(max_steps=len(inputs), max_cost=1e30))
    env.reset(seed=0)
    outputs = []
    for u in inputs:
        env.step(u)
        outputs.append(env.unwrapped.simulation.lanes.observation[: plant.sizes.measurements, 0].copy())
    return np.array(outputs)


def step_of(system, dead_time=0.0):
    """python-control's step response at the same samples, shifted by the dead time."""
    times = DT * np.arange(1, N_STEPS + 1) - dead_time
    return [control.step_response(system, [0, max(t, 1e-14)]).outputs[-1] if t > -1e-12 else 0.0 for t in times]


SYSTEMS = {
    "lag": LAG,
    "integrators": (s + 1) / s**3,
    "unstable": 1 / (s - 0.7),
    "undamped": 9 / (s**2 + 9),
    "inverse response": (1 - 2 * s) / (s + 1) ** 2,
    "feedthrough": (2 * s + 1) / (s + 3),
    "static": control.tf(3, 1),
    "stiff": 1 / ((s + 1) * (1e-4 * s + 1) * (1e-6 * s + 1)),
    "tenth order": 1 / (0.3 * s + 1) ** 10,
    "state space": control.ss(LAG * (s + 2) / (s + 1)),
}


@pytest.mark.parametrize("dead_time", [0.0, 0.03, 0.3, 0.47])
@pytest.mark.parametrize("name", SYSTEMS)
def test_step_responses_match_python_control(name, dead_time):
    found = respond(from_lti(SYSTEMS[name], dead_time=dead_time), np.ones((N_STEPS, 1)))
    np.testing.assert_allclose(found[:, 0], step_of(SYSTEMS[name], dead_time), atol=1e-7, rtol=1e-7)


@pytest.mark.parametrize(
    ("system", "dt"),
    [
        (signal.lti([2, 6], [1, 3, 2]), DT),
        (signal.lti([-3], [-1, -2], 2), DT),
        (signal.lti([2, 6], [1, 3, 2]).to_ss(), DT),
        (signal.lti([2, 6], [1, 3, 2]).to_ss().to_discrete(DT), None),
        (control.zpk([-3], [-1, -2], 2), DT),
        (control.c2d(control.tf([2, 6], [1, 3, 2]), DT), None),
        (control.c2d(control.ss(control.tf([2, 6], [1, 3, 2])), DT), DT),
    ],
)
def test_every_form_of_a_model_gives_the_same_plant(system, dt):
    plant = from_lti(system, dt=dt)
    t = DT * np.arange(1, N_STEPS + 1)
    assert plant.dt == DT
    np.testing.assert_allclose(respond(plant, np.ones((N_STEPS, 1)))[:, 0], 3 - 4 * np.exp(-t) + np.exp(-2 * t), 1e-9)


@pytest.mark.parametrize(
    "system", [control.tf(1, [1, -0.5], True), signal.dlti([], [0.5], 1), signal.dlti(1, [1, -0.5])]
)
def test_a_discrete_model_without_a_sample_time_takes_any(system):
    assert from_lti(system, dt=None).dt is None
    found = respond(from_lti(system, dt=3.0, dead_time=3.0), np.ones((4, 1)))
    np.testing.assert_allclose(found[:, 0], [0, 1, 1.5, 1.75])


def test_a_gain_far_below_1_is_kept():
    found = respond(from_lti(signal.lti([], [-1, -2], 2e-18)), np.ones((400, 1)))
    assert found[-1, 0] == pytest.approx(1e-18, rel=1e-9, abs=0)


def test_each_input_has_its_own_dead_time():
    """The reference runs ten times as finely, where each dead time is whole."""
    inputs = np.random.default_rng(0).uniform(-1, 1, (N_STEPS, 2))
    fine = np.repeat(inputs, 10, axis=0)
    late = [np.pad(u, (lag, 0))[: len(fine) + 1] for u, lag in zip(fine.T, (20, 57), strict=True)]
    expected = control.forced_response(control.c2d(SPRING, DT / 10), inputs=late).outputs[:, 10::10].T
    np.testing.assert_allclose(respond(from_lti(SPRING, 2, dead_time=[0.2, 0.57]), inputs), expected, atol=1e-10)


def test_each_transfer_function_has_its_own_dead_time():
    dead_times = [[0.1, 0.35], [0.7, 0.3]]
    plant = from_lti(WOOD_BERRY, 2, dead_time=dead_times)
    for j, axis in enumerate(np.eye(2)):
        expected = [step_of(WOOD_BERRY[i, j], dead_times[i][j]) for i in range(2)]
        np.testing.assert_allclose(respond(plant, np.tile(axis, (N_STEPS, 1))).T, expected, atol=1e-9)


@pytest.mark.parametrize("den", [[1, -1], [1, 0, 0], [1, 0, 4]], ids=["unstable", "integrators", "undamped"])
def test_a_shared_pole_that_does_not_decay_is_kept_once(den):
    system = control.tf([[[1], [2]], [[3], [6]]], [[den, den], [den, den]])
    plant = from_lti(system, 2)
    assert plant.sizes.states == len(den) - 1
    found = respond(plant, np.tile([0.0, 1.0], (N_STEPS, 1)))
    np.testing.assert_allclose(found[:, 1], step_of(system[1, 1]), atol=1e-9, rtol=1e-9)


def test_a_state_space_model_keeps_its_states_and_names():
    system = control.ss(SPRING[:, 0], inputs="force [N]", outputs=["position [m]", "jolt"], states=["x", "v"])
    plant = from_lti(system, start=[Uniform(0.1, 0.2), 0.0], initial_action=0.5)
    assert plant.start == [Uniform(0.1, 0.2), 0.0, 0.5]  # The last is the input that the feedthrough shows.
    assert plant.state_names[:2] == ["x", "v"]
    assert plant.action_names == ["force [N]"]
    assert plant.observation_names == ["position [m]", "jolt", "position error [m]"]  # One action, so one set-point.


def test_the_last_inputs_may_be_disturbances():
    plant = from_lti(WOOD_BERRY, 1, n_disturbances=1, dead_time=1.0)
    found = respond(plant, np.zeros((N_STEPS, 1)), lambda env: DisturbanceWrapper(env, Step(0, 1.0)))
    np.testing.assert_allclose(found[:, 0], step_of(WOOD_BERRY[0, 1]), atol=1e-9)


def test_gain_and_dead_time_may_be_ranges():
    plant = from_lti(LAG, gain=Uniform(1, 3), dead_time=Uniform(0.25, 0.6), delay=1)
    assert plant.delay == Uniform(3, 7)
    found = respond(plant.replace(gain=3.0, delay=0), np.ones((N_STEPS, 1)))
    np.testing.assert_allclose(found[:, 0], step_of(3 * LAG), atol=1e-9)


def test_default_set_points_take_the_middle_half_of_each_action():
    assert from_lti(-LAG, actions=[(0, 100)]).reference == [Uniform(-150, -50)]
    assert from_lti(LAG, gain=Uniform(0.05, 0.15)).reference == [Uniform(-0.1, 0.1)]
    ends = np.array([[r.low, r.high] for r in from_lti(WOOD_BERRY, 2, dt=1.0).reference])
    corners = [[ends[0, i], ends[1, j]] for i in (0, 1) for j in (0, 1)]
    assert np.abs(np.linalg.solve(WOOD_BERRY.dcgain(), np.transpose(corners))).max() == pytest.approx(0.5, rel=1e-4)


def test_a_default_episode_outlasts_the_response():
    assert from_lti(LAG, dead_time=5.0).max_steps * DT == 80
    with pytest.warns(UserWarning, match="Lengthen `dt`"):
        from_lti(LAG, dt=1e-4)


@pytest.mark.parametrize(
    ("system", "fields", "message"),
    [
        (s + 1, {}, "improper"),
        (control.c2d(LAG, 0.2), {}, "`dt` is 0.1, but `system` is sampled every 0.2"),
        (LAG, {"dt": None}, "`system` is continuous"),
        (LAG, {"dt": -1}, "`dt` is -1"),
        (([2], [5, 1]), {}, "`system` is a tuple"),
        (0 * LAG, {}, "`system` is zero"),
        (control.tf([math.nan], [1, 1]), {}, "finite, real"),
        (1 / (s - 1e5), {}, "overflows"),
        (s / (s + 1), {}, "no steady-state gain"),
        (WOOD_BERRY, {}, "`system` has 2 input"),
        (LAG, {"dead_time": -1}, "`dead_time` is -1"),
        (LAG, {"dead_time": [1, 2]}, r"`dead_time` is \[1, 2\]"),
        (LAG, {"dead_time": 100}, "Lengthen `dt`"),
        (control.c2d(LAG, DT), {"dead_time": 0.15}, "multiples of 0.1"),
        (LAG, {"delay": 2.0}, "Give a time as `dead_time`"),
        (LAG, {"start": [1.0]}, "no states of its own"),
        (LAG, {"reference": [1, 2]}, "`reference` gives"),
        (LAG, {"substeps": 4}, "`substeps` is given"),
        (LAG, {"deadtime": 4}, "deadtime"),
        (LAG, {"output": lambda x: x[0], "reference": 1.0}, "Give a `cost` too"),
    ],
)
def test_mistakes_are_named(system, fields, message):
    with pytest.raises(ValueError, match=message):
        from_lti(system, **fields)


def test_outputs_that_are_states_have_their_names():
    cart = control.ss([[0, 1], [0, -1]], [[0], [1]], [[0, 1], [1, 0]], 0)
    plant = from_lti(cart, state_names=["position [m]", "speed [m/s]"], reference=0.5)
    assert plant.observation_names == ["speed [m/s]", "position [m]", "speed error [m/s]"]
    assert from_lti(cart, reference=0.5).observation_names == ["y0", "y1", "error0"]


def test_another_sample_time_is_refused_later_too():
    plant = pickle.loads(pickle.dumps(from_lti(LAG)))
    with pytest.raises(ValueError, match="Call `from_lti` again"):
        plant.make(dt=0.2)


def test_margins_match_python_control():
    plant = from_lti(LAG, dead_time=1.0, actions=[(-10, 10)])
    (found,) = analysis.margins(PID(1.0, 0.3, 0.0), plant)
    z = control.tf([1, 0], 1, DT)
    frequencies = np.geomspace(0.01, 5, 2000)
    loop = ((1 + 0.3 * DT / (z - 1)) * control.c2d(LAG, DT))(np.exp(1j * DT * frequencies)) * np.exp(-1j * frequencies)
    gain, phase, *_ = control.stability_margins((abs(loop), np.degrees(np.unwrap(np.angle(loop))), frequencies))
    assert found.gain_db == pytest.approx(20 * math.log10(gain), abs=1e-3)
    assert found.phase_deg == pytest.approx(phase, abs=1e-3)


@pytest.mark.parametrize("system", [-50 / (s + 1) ** 2, 1 / (s - 1)], ids=["negative", "unstable"])
def test_the_defaults_take_a_transfer_function_to_a_sound_pid_and_to_c(system, tmp_path):
    plant = from_lti(system, dt=0.05, dead_time=0.12)
    SIGNRL(PID(), plant.make(), seed=4).learn(5_000_000).save(tmp_path / "pid")
    model = SIGNRL.load(tmp_path / "pid")
    assert model.backend_used == "compiled"
    wanted = [specs.Overshoot(0.1), specs.SettlingTime(5), specs.GainMargin(5), specs.PhaseMargin(25)]
    result = analysis.verify(model, plant.replace(specs=wanted), n_cases=8)
    assert result.passed, str(result)
    assert {path.suffix for path in export(model, tmp_path)} >= {".c", ".h"}
    figure = plots.plot_trajectories(analysis.record(model, plant.make(), 1), plant.make())
    assert [ax.get_ylabel() for ax in figure.axes] == ["output0", "u0"]


def test_it_imports_neither_torch_nor_python_control():
    code = """
import sys
from scipy.signal import lti
from signrl_envs import Plant
Plant.from_lti(lti(1, [1, 1]), 0.1, actions=[(-1, 1)]).make().reset()
print(sorted({"torch", "stable_baselines3", "control"} & sys.modules.keys()))
"""
    assert python("-c", code).strip() == "[]"
