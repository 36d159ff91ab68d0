"""The check, the envelope and the step measures, held to analytic answers and to python-control."""

import math

import control
import gymnasium as gym
import numpy as np
import pytest

from sb3_signrl import SIGNRL, DisturbanceWrapper, Plant, Step, Uniform
from sb3_signrl.analysis import check_closed_loop, evaluate, survival_envelope

DT = 0.02
INTEGRATOR = Plant(step=lambda x, u: x + 0.5 * u, cost=lambda x: x[0] ** 2, start=[0.2], actions=[(-1, 1)])
ARM = Plant(
    dynamics=lambda x, u: (x[1], 5 * u[0] - 9.81 * math.sin(x[0])),
    cost=lambda x, u: x[0] ** 2 + 0.01 * u[0] ** 2,
    start=[Uniform(-0.5, 0.5), 0.0],
    actions=[(-4, 4)],
    dt=DT,
)
SAMPLED_ARM = control.c2d(control.ss([[0, 1], [-9.81, 0]], [[0], [5]], np.eye(2), 0), DT)
MOTOR = Plant(
    dynamics=lambda x, u: (x[1], 20 * u[0] - 2 * x[1]),
    observe=lambda x: x[1],
    output=lambda x: x[1],
    reference=10.0,
    integral_limits=5.0,
    cost=lambda x, u, r: (r[0] - x[1]) ** 2 + u[0] ** 2,
    start=[0.0, Uniform(0, 10)],
    actions=[(-4, 4)],
    dt=DT,
)


def linear(source, gains):
    """A model whose action near the middle of its range changes by gains @ observation."""
    env = source.make() if isinstance(source, Plant) else source
    model = SIGNRL("LinearPolicy", env)
    model.policy.load_from_vector(np.append(gains, 0.0) / ((env.action_space.high - env.action_space.low) / 2))
    return model


def check(source, gains):
    return check_closed_loop(linear(source, gains), source)[0]


def envelope(source, gains):
    return {margin.kind: margin.largest for margin in survival_envelope(linear(source, gains), source, n_episodes=4)}


def assert_poles(loop, system, gains):
    expected = np.linalg.eigvals(system.A + system.B @ np.atleast_2d(gains))
    np.testing.assert_allclose(np.sort_complex(loop.poles), np.sort_complex(expected), atol=2e-4)


@pytest.mark.parametrize(("lowest", "top"), [(-math.pi, math.pi), (0.0, 0.0), (1.0, 1.0)])
def test_an_angle_that_wraps_at_its_equilibrium_has_its_true_poles(lowest, top):
    upright = Plant(
        dynamics=lambda x, u: (x[1], u[0] + 9.81 * math.sin(x[0] - top) - 0.1 * x[1]),
        constrain=lambda x: ((x[0] - lowest) % math.tau + lowest, x[1]),
        observe=lambda x: (math.sin(x[0] - top), x[1]),
        cost=lambda x: 1 - math.cos(x[0] - top),
        start=[Uniform(top - 0.2, top - 0.1), 0.0],
        actions=[(-15, 15)],
        dt=DT,
    )
    loop = check(upright, [-25, -5])
    assert loop.verdict == "stable"
    assert_poles(loop, control.c2d(control.ss([[0, 1], [9.81, -0.1]], [[0], [1]], np.eye(2), 0), DT), [-25, -5])


@pytest.mark.parametrize("constrain", [None, lambda x: (x[0] % math.tau, x[1])])
def test_a_turning_rotor_has_the_poles_of_its_speed_loop(constrain):
    loop = check(MOTOR.replace(constrain=constrain), [0, 0.5, 1])
    a = math.exp(-2 * DT)
    b = 10 * (1 - a)
    slope = 1 - 0.25**2  # Of tanh, at a quarter of the bound.
    assert loop.verdict == "stable" and loop.lqr_gains is not None
    assert_poles(loop, control.ss([[a, 0], [-DT * a, 1]], [[b], [-DT * b]], np.eye(2), 0), [-0.5 * slope, slope])


def test_an_integral_that_the_controller_ignores_has_no_pole():
    loop = check(MOTOR, [0, 0.5, 0])
    assert (loop.verdict, len(loop.poles)) == ("stable", 1)


def test_a_conserved_quantity_has_no_pole():
    tanks = INTEGRATOR.replace(step=lambda x, u: (x[0] + 0.1 * u[0], x[1] - 0.1 * u[0]), start=[3.0, 1.0])
    loop = check(tanks, [-1, 1])
    assert loop.verdict == "stable"
    np.testing.assert_allclose(loop.poles, [0.8], atol=1e-4)
    np.testing.assert_allclose(loop.state, [2, 2], atol=1e-4)


@pytest.mark.parametrize(("growth", "drift", "verdict"), [(1.0001, 0, "unstable"), (1, 1e-4, "not settled")])
def test_a_mode_out_of_reach_is_not_hidden(growth, drift, verdict):
    plant = INTEGRATOR.replace(
        step=lambda x, u: (x[0] + 0.5 * u[0], growth * x[1] + drift), cost=lambda x: x @ x, start=[0.2, 0.1]
    )
    assert check(plant, [-1, 0]).verdict == verdict


@pytest.mark.parametrize(
    ("a", "gain", "verdict"), [(1, -1e-3, "stable"), (1, 0.1, "unstable"), (1.5, -0.1, "unstable")]
)
def test_a_loop_that_never_arrives_has_its_poles(a, gain, verdict):
    loop = check(INTEGRATOR.replace(step=lambda x, u: a * x + 0.5 * u), [gain])
    assert (loop.verdict, loop.poles[0]) == (verdict, pytest.approx(a + 0.5 * gain, abs=1e-5))


@pytest.mark.parametrize("count", [1e-5, 3e-3, 0.05])
def test_a_quantiser_has_its_mean_slope(count):
    loop = check(ARM.replace(observe=lambda x: (count * round(x[0] / count), x[1])), [-3, -2])
    np.testing.assert_allclose(loop.gains, [[3, 2]], rtol=1e-3)
    assert "quantised" in " ".join(loop.notes)


@pytest.mark.parametrize(("unit", "width"), [(1, 0.5), (1, 1e-6), (1e-4, 0.5), (1e5, 0.5)])
def test_results_depend_on_neither_units_nor_starts(unit, width):
    arm = ARM.replace(
        dynamics=lambda x, u: (unit * x[1], 5 * u[0] - 9.81 * math.sin(x[0] / unit)),
        cost=lambda x, u: (x[0] / unit) ** 2 + 0.01 * u[0] ** 2,
        start=[Uniform(0, unit * width), 0.0],
    )
    loop = check(arm, [-12 / unit, -2])
    assert_poles(loop, SAMPLED_ARM, [-12, -2])
    np.testing.assert_allclose(loop.lqr_gains * [unit, 1], control.dlqr(SAMPLED_ARM, np.diag([1, 0]), 0.01)[0], 1e-3)


@pytest.mark.parametrize(
    "cost",
    [lambda x, u: abs(x[0]) + u[0] ** 2, lambda x, u: abs(x[0]) + abs(u[0]), lambda x, u: abs(x[0] - 1) + u[0] ** 2],
)
def test_a_cost_without_curvature_gives_no_lqr_gains(cost):
    loop = check(ARM.replace(cost=cost), [-12, -2])
    assert loop.lqr_gains is None and "not quadratic" in loop.notes[0]


def test_the_check_follows_wrappers_and_leaves_their_statistics():
    env = gym.wrappers.ClipAction(ARM.make())
    env.action_space = ARM.action_space()
    env = gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))
    env = gym.wrappers.NormalizeObservation(gym.wrappers.TransformObservation(env, lambda y: 3 * y, None))
    model = linear(env, [-2, -0.5])
    env.obs_rms.mean[:] = 0
    env.obs_rms.var[:] = 4
    np.testing.assert_allclose(check_closed_loop(model, env)[0].gains, [[12, 3]], rtol=1e-3)
    assert env.obs_rms.var.tolist() == [4, 4] and env.update_running_mean


def test_the_check_names_a_wrapper_that_it_cannot_follow():
    rng = np.random.default_rng(0)
    late = gym.wrappers.DelayObservation(ARM.make(), 1)
    noisy = gym.wrappers.TransformObservation(ARM.make(), lambda y: y + rng.normal(), None)
    for env in (late, noisy):
        with pytest.raises(ValueError, match=type(env).__name__):
            check_closed_loop(linear(ARM, [-12, -2]), env)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"delay": 1},
        {"sensor_noise": 0.02},
        {"observe": lambda x: 0.01 * math.floor(x[0] / 0.01) + 0.005},
        {"start": [30.0]},
    ],
)
def test_a_delay_at_which_the_loop_rings_is_no_margin(changes):
    # z^(d+1) - z^d + 0.5 has roots outside the unit circle from d = 3.
    assert envelope(INTEGRATOR.replace(**changes), [-1])["delay"] == 2


@pytest.mark.parametrize(
    "reference",
    [lambda t: math.sin(t / 20), lambda t: 0.01 * t, lambda t: float(t // 70 % 2), lambda t: 1.0 if t > 500 else 0.0],
)
def test_following_a_reference_is_not_ringing(reference):
    assert envelope(INTEGRATOR.replace(output=lambda x: x[0], reference=reference), [0, 1])["delay"] == 2


def test_a_run_away_has_not_survived_but_a_turning_rotor_has():
    assert envelope(INTEGRATOR, [-1])["step"] == pytest.approx(1, rel=0.04)
    assert envelope(MOTOR, [0, 0.5, 1])["delay"] >= 2


def test_the_answer_to_a_late_load_is_not_ringing():
    assert envelope(DisturbanceWrapper(INTEGRATOR.make(), Step(500, 0.3)), [-1])["delay"] == 2


def test_the_envelope_keeps_the_delay_and_the_wrappers():
    assert math.isnan(envelope(INTEGRATOR.make(delay=3), [-1])["impulse"])
    loaded = DisturbanceWrapper(INTEGRATOR.make(), Step(0, 0.6))
    assert envelope(loaded, [-1])["step"] == pytest.approx(0.4, rel=0.05)
    # Half the gain: z^(d+1) - z^d + 0.25 is stable up to d = 5.
    halved = gym.wrappers.TransformAction(INTEGRATOR.make(100), lambda u: u / 2, None)
    assert survival_envelope(linear(INTEGRATOR, [-1]), halved, n_episodes=1)[2].largest == 5
    assert halved.unwrapped.delay == 0


@pytest.mark.parametrize("zero", [0, -1, 2])
@pytest.mark.parametrize(
    ("before", "after", "gain", "at", "again"),
    [(0, 1, 1, 0, 99), (5, 2, 1, 0, 99), (0, 1, 0.8, 0, 99), (3, 4, 1, 5, 99), (0, -1, 1, 2, 25)],
)
def test_step_measures_are_python_controls(zero, before, after, gain, at, again):
    def reference(t):
        return after if at <= t < again else before

    sampled = control.c2d(control.ss([[0, 1], [-1, -1]], [[0], [1]], np.eye(2), 0), DT)
    plant = Plant(
        step=lambda x, t: sampled.A @ x + sampled.B[:, 0] * gain * (reference(t) - before),
        output=lambda x: before + x[0] + zero * x[1],
        reference=reference,
        cost=lambda x: x[0] ** 2,
        start=[0.0, 0.0],
        actions=[(-1, 1)],
        dt=DT,
        sensor_noise=0.03,
    )
    env = plant.make(1500)
    measures = evaluate(SIGNRL("LinearPolicy", env), gym.Wrapper(env), 1)["signals"]["error0"]
    expected = control.step_info(control.tf([zero, 1], [1, 1, 1]), np.arange(0, 30, DT), SettlingTimeThreshold=0.05)
    assert measures["overshoot"] == pytest.approx(expected["Overshoot"] / 100, abs=0.002)
    assert measures["settling_time"] == pytest.approx(expected["SettlingTime"], abs=2 * DT)


def test_a_later_load_is_not_overshoot_and_a_steady_action_is_no_effort():
    lag = INTEGRATOR.replace(
        step=lambda x, u: 0.9 * x + 0.1 * u, output=lambda x: x[0], reference=8.0, start=[0.0], actions=[(0, 16)]
    )
    report = evaluate(linear(lag, [0, 0]), DisturbanceWrapper(lag.make(), Step(100, 4.0)), 1)
    assert report["signals"]["error0"]["overshoot"] == pytest.approx(0, abs=1e-3)
    assert report["signals"]["error0"]["settling_time"] == math.ceil(math.log(0.05, 0.9))
    assert report["rms_effort"] == pytest.approx(0)
