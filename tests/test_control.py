"""Trained controllers held to what a control engineer knows to be right."""

import numpy as np
import pytest
import scipy.linalg
from stable_baselines3 import A2C

from examples import maglev, mixing_tank
from sb3_signrl import SIGNRL, DisturbanceWrapper, Plant, Step, Uniform
from sb3_signrl.analysis import check_closed_loop, passes_scenarios, record, survival_envelope
from tests.helpers import Target, python

A, B, Q, R = np.array([[1.02, 0.1], [0.1, 1.0]]), np.array([[0.0], [0.1]]), np.diag([1.0, 0.5]), np.array([[0.2]])
P = scipy.linalg.solve_discrete_are(A, B, Q, R)
K = np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)
LINEAR = Plant(
    step=lambda x, u: A @ x + B @ u,
    cost=lambda x, u: x @ Q @ x + u @ R @ u,
    start=[Uniform(-1, 1)] * 2,
    actions=[(-10, 10)],
    max_steps=100,
)
INTEGRATOR = Plant(
    step=lambda x, u, p: x + p.b * u, cost=lambda x: x[0] ** 2, start=[0.5], actions=[(-1, 1)], params={"b": 0.5}
)


def linear_model(plant, gains, bias=0.0):
    """u = -gains @ observation + bias, before the squashing."""
    model = SIGNRL("LinearPolicy", plant.make())
    model.policy.load_from_vector(np.append(-np.ravel(gains), bias) / plant.action_bounds[1, 0])
    return model


def cost_over_lqr(model):
    played = record(model, LINEAR.make(), 200)
    starts = played.states[:, 0]
    return -played.returns.sum() / np.einsum("ki,ij,kj", starts, P, starts)


@pytest.mark.parametrize("seed", range(3))
def test_within_two_percent_of_lqr(seed):
    assert 0.999 < cost_over_lqr(SIGNRL("MlpPolicy", LINEAR.make(), seed=seed).learn(2_000_000)) < 1.02


def test_run_aways_do_not_set_the_input_scale():
    # Left alone for 100 steps, this plant grows by a factor of 30,000.
    model = SIGNRL("MlpPolicy", LINEAR.make(max_cost=1e20), seed=0).learn(500_000)
    assert (1 / model.policy.gain < 20).all() and cost_over_lqr(model) < 1.5


def test_a_warm_start_from_lqr_gains():
    model = SIGNRL("MlpPolicy", LINEAR.make(), seed=0).imitate(lambda x: -K @ x, 2000)
    assert cost_over_lqr(model) < 1.03
    assert cost_over_lqr(model.learn(max_generations=10)) < 1.03


def test_a_warm_start_from_models(cartpole_model):
    assert passes_scenarios(SIGNRL("MlpPolicy", "ContinuousCartPole-v0", seed=1).imitate(cartpole_model))
    for env in (Target(), "CartPole-v1"):
        teacher = A2C("MlpPolicy", env, seed=0).learn(500)
        pupil = SIGNRL("MlpPolicy", env, seed=0).imitate(teacher, 1000)
        observations = np.array([pupil.env.reset()[0] for _ in range(50)])
        assert (
            np.abs(pupil.predict(observations)[0] - teacher.predict(observations, deterministic=True)[0]).mean() < 0.1
        )


def test_the_tracker_has_no_offset_and_recovers_from_saturation():
    model, set_point = mixing_tank.train(), np.array([112_000, 312])
    rig = mixing_tank.plant.make(1200, reference=set_point, area=0.04, drain=1.2e-3)
    # The second load is more than both valves can supply.
    for load in (Step(400, 3.5e-4), Step(400, 2.0e-3, length=100)):
        played = record(model, DisturbanceWrapper(rig, load), 5)
        # A thousandth of the pressure above the atmosphere's, and of the temperature above freezing.
        assert (np.abs(played.states[:, -1] - set_point) < 1e-3 * (set_point - [101_325, 273])).all()
    assert (played.actions[:, 480].max(axis=1) > 0.97 * 1.5e-3).all()
    loops = check_closed_loop(model, mixing_tank.plant, [[110_000, 310], [112_000, 320], [112_000, 360]])
    assert [loop.verdict for loop in loops] == ["stable", "stable", "saturated"]
    assert loops[1].gains.shape == loops[1].lqr_gains.shape == (2, 4)


def test_robust_training_survives_more_perturbed_plants():
    nominal, robust = (
        np.median(
            [record(maglev.train(p, seed), maglev.uncertain.make(1000), 500).survived.mean() for seed in range(5)]
        )
        for p in (maglev.plant, maglev.uncertain)
    )
    assert robust > 0.95 and robust > nominal + 0.1


def test_a_model_from_a_notebook_loads_elsewhere():
    cell = """
from sb3_signrl import SIGNRL
from sb3_signrl import Plant
from sb3_signrl import Uniform
def helper(u): return 0.5 * u
plant = Plant(step=lambda x, u: x + helper(u), cost=lambda x: x[0] ** 2, start=[Uniform(-1, 1)], actions=[(-1, 1)])
SIGNRL("MlpPolicy", plant.make(), seed=0, backend="compiled").learn(300_000).save("model")
"""
    python("-c", f"exec(compile({cell!r}, '<cell 1>', 'exec'))")
    assert SIGNRL.load("model").predict(np.array([0.8]))[0] < -0.5


@pytest.mark.parametrize("delay", [0, 2])
def test_poles_and_gains_are_the_analytic_ones(delay):
    gains = np.array([[2.5, 2.0]])
    (loop,) = check_closed_loop(linear_model(LINEAR, gains), LINEAR.replace(delay=delay))
    # The roots of z^delay det(zI - A) + gains adj(zI - A) B.
    characteristic = np.polyadd(np.append(np.poly(A), [0] * delay), np.poly(A - B @ gains) - np.poly(A))
    assert loop.verdict == "stable" and not loop.too_coarse
    np.testing.assert_allclose(np.sort_complex(loop.poles), np.sort_complex(np.roots(characteristic)), atol=1e-4)
    np.testing.assert_allclose(loop.gains, gains, rtol=1e-4)
    np.testing.assert_allclose(loop.lqr_gains, K, rtol=1e-4)


def test_what_has_no_meaningful_poles_is_named():
    leaky = INTEGRATOR.replace(step=lambda x, u: 0.5 * x + u)
    chattering = INTEGRATOR.replace(start=[0.4])  # From 0.5, one saturated step would land on the equilibrium.
    cases = [(chattering, 50, 0, "limit cycle"), (leaky, 0, 9, "saturated"), (INTEGRATOR, 0, 1e-3, "not settled")]
    for plant, gain, bias, verdict in [*cases, (INTEGRATOR.replace(failed=lambda x: x[0] > 9), -1, 0, "failed")]:
        (loop,) = check_closed_loop(linear_model(plant, gain, bias), plant)
        assert (loop.verdict, loop.poles) == (verdict, None)


def test_a_coarse_integration_step_is_reported():
    plant = INTEGRATOR.replace(step=None, dynamics=lambda x, u: u - 9 * x, dt=0.1, integrator="euler", substeps=1)
    coarse, fine = (
        check_closed_loop(linear_model(plant, 1), p)[0] for p in (plant, plant.replace(integrator="rk4", substeps=4))
    )
    assert coarse.too_coarse and "substeps" in coarse.notes[-1] and not fine.too_coarse


def test_the_envelope_of_a_loop_with_known_limits():
    plant = INTEGRATOR.replace(failed=lambda x: abs(x[0]) > 2, start=[0.0], params={"b": 0.5, "unused": 1.0})
    margins = {margin.kind: margin for margin in survival_envelope(linear_model(plant, 1), plant)}
    # An impulse moves x by half its size. A step is held only while tanh(x) can match it within |x| < 2.
    assert margins["impulse"].largest == pytest.approx(4, rel=0.04)
    assert margins["step"].largest == pytest.approx(np.tanh(2), rel=0.04)
    assert not margins["step"].capped and margins["delay"].capped  # Starting at rest, it has nothing to ring with.
    assert 0.3 < margins["sensor noise"].largest < 3
    assert "unused" not in {margin.name for margin in margins.values()}
