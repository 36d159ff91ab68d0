"""Plants as users write them: what the env computes, and that compiling changes none of it."""

import math
import random
import types

import gymnasium as gym
import numpy as np
import pytest
import scipy.linalg
from gymnasium.utils.env_checker import check_env
from stable_baselines3 import A2C

from sb3_signrl import SIGNRL, Plant, PlantError, Uniform
from sb3_signrl.analysis import record

A, B = np.array([[0, 1], [-4, 0]]), np.array([[0.0], [1.0]])
SETTINGS = types.SimpleNamespace(bonus=0.0)
PRICE = [1.0]


def spring(**changes):
    fields = {"dynamics": lambda x, u: (x[1], u[0] - 4 * x[0]), "cost": lambda x: x[0] ** 2, "start": [1.0, 0.0]}
    return Plant(**fields | {"actions": [(-1, 1)], "dt": 0.1, "max_steps": 10} | changes)


def leaky(**changes):
    return Plant(
        **{"step": lambda x, u: x + u, "cost": lambda: 1.0, "start": [0.0], "actions": [(-1, 1)], "max_steps": 10}
        | changes
    )


def play(env, actions, seed=0):
    env.reset(seed=seed)
    steps = []
    for action in actions:
        steps.append(env.step(np.float32([action])))
        if steps[-1][2] or steps[-1][3]:
            break
    return np.array([step[0] for step in steps]), sum(step[1] for step in steps)


def trained(plant, **kwargs):
    return SIGNRL("MlpPolicy", plant.make(), seed=0, **kwargs).learn(max_generations=2)


@pytest.mark.parametrize(("integrator", "order"), [("euler", 1), ("semi-implicit", 1), ("rk4", 4)])
def test_integrators_converge_at_their_order(integrator, order):
    errors = []
    for substeps in (4, 8):
        play(env := spring(integrator=integrator, velocities=[1], substeps=substeps).make(), [0] * 10)
        errors.append(np.linalg.norm(env.unwrapped.state - scipy.linalg.expm(A) @ [1, 0]))
    assert math.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.15)


def clipped_pull(position, stiffness=4):
    return max(-100, min(stiffness * position, 100.0))


def in_place(x, u):
    x[0], x[1] = x[1], np.clip(u[0], -5, 5) - clipped_pull(x[0])
    return x


@pytest.mark.parametrize(
    "changes",
    [
        {"dynamics": lambda x, u: np.array([x[1], u[0] - 4 * x[0]]), "cost": lambda x: np.sum(x[:1] ** 2)},
        {"dynamics": lambda x, u: A @ x + B @ u, "cost": lambda x: x @ np.diag(np.array([1.0, 0.0])) @ x},
        {"dynamics": lambda x, u: [x[1], u[0] - 4 * x[0]], "observe": lambda x: 1 * x},
        {"dynamics": in_place},
    ],
    ids=["array", "matrix", "list", "helper"],
)
def test_every_style_compiles_to_the_same_answer(changes):
    model = trained(spring(**changes))
    assert model.backend_used == "compiled"
    expected = record(model, gym.Wrapper(spring().make()), 1)
    np.testing.assert_allclose(record(model, spring(**changes).make(), 1).states, expected.states, atol=1e-5)


def test_every_feature_at_once_agrees_with_the_env():
    plant = spring(
        dynamics=lambda x, u, p, t, d, w: (x[1], u[0] - p.k * math.sin(x[0]) + d[1] + 0.1 * w[0] + t),
        integrator="semi-implicit",
        velocities=[1],
        substeps=2,
        params={"k": Uniform(3, 5)},
        n_disturbances=2,
        output=lambda x: x[0],
        reference=lambda t: math.cos(t),
        integral_limits=0.05,
        delay=Uniform(0, 3),
        sensor_noise=0.01,
        max_steps=30,
    )
    check_env(plant.make().unwrapped, skip_render_check=True)
    model = trained(plant, backend="compiled")
    compiled, stepped = record(model, plant.make(), 4), record(model, gym.Wrapper(plant.make()), 4)
    np.testing.assert_allclose(compiled.observations, stepped.observations, atol=1e-4)


def price():
    return PRICE[0] + SETTINGS.bonus


def test_edits_never_run_stale_code(monkeypatch):
    model = SIGNRL("MlpPolicy", leaky(cost=lambda: price()).make(), backend="compiled")

    def cost_of_an_episode():
        return -model.learn(max_generations=1).ep_info_buffer[-1]["r"]

    assert cost_of_an_episode() == 10
    monkeypatch.setitem(globals(), "PRICE", [2.0])
    assert cost_of_an_episode() == 20
    monkeypatch.setattr(SETTINGS, "bonus", 1.0)
    assert cost_of_an_episode() == 30
    monkeypatch.setitem(globals(), "price", lambda: 4000.0)
    assert cost_of_an_episode() == 40_000


def looks_up(x):
    prices = {"low": 1.0, 2: object()}
    return prices["low"]


@pytest.mark.parametrize(
    ("cost", "message"),
    [
        (lambda: np.random.rand(), r"np.random.rand\(\)(.|\n)*noise `w`"),
        (lambda: random.random(), "noise `w`"),
        (looks_up, r"test_plant.py\", line \d+\n +prices = "),
    ],
)
def test_what_would_differ_is_refused_with_a_way_on(cost, message):
    with pytest.raises(PlantError, match=message) as caught:
        trained(leaky(cost=cost))
    assert 'backend="episodes"' in str(caught.value)
    assert trained(leaky(cost=cost), backend="episodes").generation == 2


def test_an_index_out_of_range_never_reads_garbage():
    table = np.ones(3)
    plant = leaky(cost=lambda t: table[int(t / 100)], max_steps=400, max_cost=10)
    with pytest.raises(PlantError, match="index out of range"):
        trained(plant)


@pytest.mark.parametrize(
    "changes",
    [
        {"failed": lambda x: x[0] > 2.5},
        {"step": lambda x, u: max(0.0, x[0] + u[0] + 0 * math.sqrt(2.5 - x[0] - u[0]))},
        {"step": lambda x, u: x + u + (1e300 * x if x[0] + u[0] > 2.5 else 0 * x)},
    ],
    ids=["failed", "nan", "overflow"],
)
def test_crashing_never_wins(changes):
    # Crashing is free here, and staying put is dear.
    plant = leaky(cost=lambda u: 50 * (1 - u[0]), **changes)
    early, late, survivor = (play(plant.make(), actions) for actions in ([1] * 10, [0] * 7 + [1] * 3, [-1, 0] * 5))
    assert early[1] < late[1] < survivor[1] == -750
    assert np.isfinite(early[0]).all() and len(early[0]) == 3
    assert record(SIGNRL("MlpPolicy", plant.make(), seed=0).learn(max_generations=30), plant.make(), 1).survived.all()


def test_delay_spread_and_noise():
    assert play(leaky(delay=2).make(), [0, 1, 0, 0, 0])[0].ravel().tolist() == [0, 0, 0, 1, 1]
    env = leaky(step=lambda p: p.k, params={"k": Uniform(2, 4)}).make()
    draws = np.array([play(env, [0, 0], seed)[0].ravel() for seed in range(200)])
    assert (draws[:, 0] == draws[:, 1]).all() and (draws.min(), draws.max()) == pytest.approx((2, 4), abs=0.1)
    assert play(leaky(sensor_noise=0.5, max_steps=2000).make(), [0] * 2000)[0].std() == pytest.approx(0.5, rel=0.06)


def test_integrals_stop_at_their_limit_and_in_saturation():
    env = leaky(step=lambda x: x, output=lambda x: x, reference=2.0, integral_limits=3.5, dt=0.5).make()
    assert play(env, [0, 0, 0, 0])[0][:, 2].tolist() == [2, 3, 3.5, 3.5]
    assert play(env, [1, 1, 0])[0][:, 2].tolist() == [1, 1, 2]


def test_risk_decides_what_is_optimised():
    # The mean is best served by u = 0.25, the mean of the targets; the worst case by 0.5, between their extremes.
    plant = leaky(cost=lambda u, p: (u[0] - p.k**3) ** 2, params={"k": Uniform(0, 1)}, max_steps=1)
    mean, tail, worst = (
        SIGNRL("LinearPolicy", plant.make(), seed=0, risk=risk, n_eval_episodes=100)
        .learn(max_generations=150)
        .predict(np.zeros(1))[0][0]
        for risk in ("mean", 0.3, "worst")
    )
    assert (mean, worst) == pytest.approx((0.25, 0.5), abs=0.05)
    assert mean + 0.03 < tail < worst - 0.03


def test_a2c_trains_on_a_plant():
    plant = leaky(step=lambda x: x, cost=lambda u: (u[0] - 0.5) ** 2, max_steps=2)
    assert (
        A2C("MlpPolicy", plant.make(), seed=0, learning_rate=3e-3)
        .learn(2000)
        .predict(np.zeros(1), deterministic=True)[0]
        > 0.25
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dynamics": lambda state, u: state}, "argument named 'state'"),
        ({"dynamics": lambda x: x[0]}, "must return 2 number"),
        ({"cost": lambda x: None}, "`cost` returned None"),
        ({"reward": lambda: 1.0}, "either `cost` or `reward`"),
        ({"dt": None}, "`dt` is None"),
        ({"actions": [(1, -1)]}, "`actions` is"),
        ({"delay": 1000}, "`delay` is 1000"),
        ({"params": {"dt": 1.0}}, "reserved"),
        ({"params": {"gains": np.eye(2)}}, "keep matrices in globals"),
        ({"integrator": "semi-implicit"}, "`velocities`"),
        ({"output": lambda x: x[0]}, "both or neither"),
        ({"integral_limits": 1.0}, "`integral_limits`"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        spring(**changes)
