"""The simulated plant is the one that its author described."""

import math
import warnings

import gymnasium as gym
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_signrl import SIGNRL, DisturbanceWrapper, Plant, PlantError, Step, Uniform, analysis

WEIGHT = 1.0
RATE = 1.0


def plant(**changes):
    fields = {"dynamics": lambda x, u: u[0] - x[0], "cost": lambda x: x[0] ** 2, "start": [0.0], "actions": [(-1, 1)]}
    return Plant(**fields | {"dt": 0.1} | changes)


def play(env, act, seed=0):
    """The observations, return and last info of one episode through `env.step`."""
    seen, total, over = [env.reset(seed=seed)[0]], 0.0, False
    while not over:
        observation, reward, ended, cut, info = env.step(np.float32(act(seen[-1])).ravel())
        seen.append(observation)
        total += reward
        over = ended or cut
    return np.array(seen), total, info


@pytest.mark.parametrize(
    ("changes", "resting"), [({}, 0), ({"initial_action": 0.5}, 0.5), ({"actions": [(0.25, 1)]}, 0.25)]
)
@pytest.mark.parametrize("delay", [1, 30, 255])
def test_the_initial_action_fills_the_dead_time(changes, resting, delay):
    env = plant(dynamics=None, step=lambda u: u, delay=delay, **changes).make(300)
    for _ in range(2):  # Nothing is left over from the last episode.
        assert play(env, lambda y: 1)[0][1 : delay + 2, 0].tolist() == [resting] * delay + [1]


def test_a_cost_sees_the_previous_action():
    moves = plant(cost=lambda u, u_prev: (u[0] - u_prev[0]) ** 2, initial_action=-1.0, delay=2)
    assert play(moves.make(), lambda y: 0.5)[1] == -(1.5**2)
    with pytest.raises(ValueError, match="`initial_action` is 3"):
        plant(initial_action=3)


def tracker(**changes):
    fields = {"dynamics": lambda u: (u[0], 0.0), "start": [0.33, 2.0], "output": lambda x: x[0], "reference": 1.0}
    return plant(**fields | changes)


@pytest.mark.parametrize(
    ("changes", "sensed"),
    [
        ({"sensor_noise": 0.1}, lambda y: y[0]),
        ({"sensor_noise": [0, 0, 0.1]}, lambda y: y[0]),
        ({"sensor_noise": [0.1, 0.2]}, lambda y: y[0]),
        ({"observe": lambda x: (x[1], 0.25 * math.floor(x[0] / 0.25))}, lambda y: y[1]),
        ({"observe": lambda x: min(max(round(x[0] * 8) / 8, -1.0), 1.0), "sensor_noise": 0.01}, lambda y: y[0]),
        ({"observe": lambda x: 1000 * x[0] + 273, "sensor_noise": 5.0}, lambda y: (y[0] - 273) / 1000),
        ({"observe": lambda x, p: x[0] + p.bias, "params": {"bias": Uniform(-0.2, 0.2)}}, lambda y: y[0]),
        ({"output": lambda x: x[0] * x[1], "sensor_noise": 0.1}, lambda y: y[0] * y[1]),
    ],
)
def test_one_sensor_gives_both_measurement_and_error(changes, sensed):
    env = tracker(**changes).make(30)
    seen = play(env, lambda y: 0.7)[0]
    np.testing.assert_allclose(seen[:, -1], 1 - sensed(seen.T), atol=1e-5)
    assert abs(seen[-1, -1] - (1 - env.unwrapped.simulation.lanes.output[0, 0])) > 1e-5


@pytest.mark.parametrize("observe", [lambda x: x[1], lambda x: math.sin(x[0]), lambda x, r: x[0] * r[0]])
def test_an_output_that_is_not_measured_has_its_own_sensor(observe):
    env = tracker(observe=observe, reference=Uniform(1, 2), sensor_noise=[0.5, 0.1]).make(2000)
    assert play(env, lambda y: 0)[0][:, -1].std() == pytest.approx(0.1, rel=0.06)


def test_a_limit_passed_between_samples_is_a_failure():
    ringing = plant(dynamics=lambda x, u: (x[1], 987 * (u[0] - x[0]) - 6 * x[1]), start=[0.0, 0.0], dt=0.2)
    for substeps in (None, 100):  # It peaks at 1.74, after 0.1 s.
        assert play(ringing.make(failed=lambda x: x[0] > 1.5, substeps=substeps), lambda y: 1)[2] == {"failed": True}
    assert play(ringing.make(failed=lambda x: x[0] > 1.8), lambda y: 1)[2] == {}


def test_constrain_holds_within_a_step():
    tank = plant(dynamics=lambda x, u: u[0] - 0.5 * math.sqrt(x[0]), constrain=lambda x: max(x[0], 0.0), start=[1.0])
    seen, _, info = play(tank.make(), lambda y: 0)
    assert not info and seen[-1, 0] < 1e-3
    governed = plant(dynamics=lambda x: (x[1], 50.0), constrain=lambda x: (x[0], min(x[1], 1.0)), start=[0.0, 1.0])
    assert play(governed.make(10, substeps=1), lambda y: 0)[0][-1, 0] == pytest.approx(1.0)


def test_a_ball_bounces():
    def floor(x):
        return (-x[0], -x[1]) if x[0] < 0 else (x[0], x[1])

    ball = plant(dynamics=lambda x: (x[1], -9.81), constrain=floor, start=[1.0, 0.0], dt=0.01)
    assert play(ball.make(120), lambda y: 0)[0][60:, 0].max() == pytest.approx(1, abs=0.1)


def test_dry_friction_is_not_mistaken_for_stiffness():
    sliding = plant(dynamics=lambda x, u: (x[1], u[0] - 0.5 * np.sign(x[1])), start=[0.0, 1.0])
    assert play(sliding.make(40), lambda y: 0)[0][-1, 0] == pytest.approx(1.0, abs=0.02)


@pytest.mark.parametrize(
    ("changes", "rate"),
    [
        ({"dynamics": lambda x, u: 231 * (u[0] - x[0])}, 231),
        (
            {
                "dynamics": lambda x, u, p: p.r / p.l * (u[0] - x[0]),
                "params": {"r": Uniform(1, 9), "l": Uniform(0.03, 9)},
            },
            300,
        ),
    ],
)
def test_substeps_suffice_at_the_worst_corner(changes, rate):
    env = plant(dt=0.02, **changes).make()
    env.reset(seed=0)
    env.unwrapped.simulation.lanes.params[:, 0] = [9, 0.03][: len(env.unwrapped.plant.params)]
    assert env.step(np.float32([1]))[0][0] == pytest.approx(1 - math.exp(-0.02 * rate), abs=2e-5)


def test_substeps_follow_an_edit(monkeypatch):
    env = plant(dynamics=lambda x, u: RATE * (u[0] - x[0])).make(3)
    monkeypatch.setitem(globals(), "RATE", 400.0)
    assert play(env, lambda y: 1)[0][1:, 0] == pytest.approx(1, abs=1e-4)


def test_a_plant_that_is_too_stiff_is_refused():
    with pytest.raises(ValueError, match=r"too stiff for `dt`=0.1.*substeps"):
        plant(dynamics=lambda x, u: 1e7 * (u[0] - x[0])).make()


def test_a_plant_that_blows_up_is_not_stiff():
    assert play(plant(dynamics=lambda x, u: x[0] ** 2 + u[0], start=[Uniform(0, 1)]).make(), lambda y: 1)[2]["failed"]


@given(st.integers(0, 10**6), st.integers(1, 4), st.integers(0, 3))
def test_linear_plants_follow_their_exact_discretisation(seed, n, delay):
    rng = np.random.default_rng(seed)
    a = rng.normal(size=(n, n)) * 10 ** rng.uniform(0, 1.3)
    a -= np.linalg.eigvals(a).real.max() * np.eye(n)
    b = rng.normal(size=(n, 1))
    exact = scipy.linalg.expm(0.1 * np.block([[a, b], [np.zeros((1, n + 1))]]))[:n]
    env = plant(dynamics=lambda x, u: a @ x + b @ u, start=[Uniform(-1, 1)] * n, delay=delay).make(30)
    actions = rng.uniform(-1, 1, 30).astype(np.float32)
    commands = iter(actions)
    seen = play(env, lambda y: next(commands))[0]
    expected = [seen[0]]
    for action in np.append(np.zeros(delay), actions)[:30]:
        expected.append(exact @ np.append(expected[-1], action))
    np.testing.assert_allclose(seen, expected, atol=1e-3 * np.abs(expected).max())


def random_dynamics(x, u, p):
    return x[1], p.b * u[0] - p.k * math.sin(x[0]) - p.c * x[1] * abs(x[1])


@settings(max_examples=4)  # Each plant is calibrated anew, in Python.
@given(st.integers(0, 10**6))
def test_the_kernel_follows_env_step_on_random_plants(seed):
    rng = np.random.default_rng(seed)
    drawn = plant(
        dynamics=random_dynamics,
        constrain=lambda x: (x[0], min(max(x[1], -3.0), 3.0)),
        cost=lambda x, u, u_prev, r: abs(r[0] - x[0]) + (u[0] - u_prev[0]) ** 2,
        failed=lambda x: abs(x[0]) > 2,
        observe=lambda x: (math.floor(64 * x[0]) / 64, x[1]),
        output=lambda x: (x[0], x[0] + x[1]),
        reference=[Uniform(-1, 1), 0.5],
        integral_limits=rng.uniform(0.1, 3),
        params={"b": rng.normal(0, 9), "k": Uniform(*np.sort(rng.normal(0, 9, 2))), "c": rng.uniform(0, 2)},
        start=[Uniform(-1, 1)] * 2,
        delay=Uniform(0, int(rng.integers(5))),
        initial_action=Uniform(-1, 1),
        sensor_noise=rng.choice([0, 0.05]),
        max_steps=25,
    )
    env = DisturbanceWrapper(drawn.make(), Step(Uniform(0, 20), rng.normal()))
    model = SIGNRL("MlpPolicy", env, seed=seed, backend="compiled").learn(max_generations=1)
    kernel = analysis.record(model, env, 1, seed)
    actions = iter(kernel.actions[0])
    seen, total, info = play(env, lambda y: next(actions), seed)
    np.testing.assert_allclose(seen, kernel.observations[0, : kernel.lengths[0] + 1], atol=1e-5)
    assert (total, bool(info.get("failed"))) == (pytest.approx(kernel.returns[0]), kernel.failed[0])


@pytest.mark.parametrize("sign", [1, -1], ids=["heater", "cooler"])
@pytest.mark.parametrize("bias", [0, -5])
def test_the_integral_can_lift_an_actuator_off_its_bound(sign, bias):
    room = plant(
        dynamics=lambda x, u: (2 * sign * u[0] - x[0]) / 5,
        output=lambda x: x[0],
        reference=10.0 * sign,
        integral_limits=1000.0,
        actions=[(0, 100)],
    )
    seen = play(room.make(3000), lambda y: bias + 0.05 * sign * (y[1] + y[2]))[0]
    assert seen[-1, 0] == pytest.approx(10 * sign, abs=0.01)
    # Flat out towards a set-point beyond reach, it does not wind up.
    assert play(room.make(50, reference=500.0 * sign), lambda y: 100)[0][-1, 2] == 50 * sign


def test_healthy_episodes_are_no_crashes(monkeypatch):
    late = tracker(reference=lambda t: 0.33 if t < 15 else 1e4, cost=lambda x, r: (r[0] - x[0]) ** 2)
    assert play(late.make(), lambda y: 0)[2] == {}
    assert "failed" not in play(DisturbanceWrapper(plant().make(), Step(50, 1000.0)), lambda y: 0)[2]
    env = plant(cost=lambda x: WEIGHT * x[0] ** 2, failed=lambda x: x[0] < -0.5).make()
    monkeypatch.setitem(globals(), "WEIGHT", 1e15)
    _, healthy, info = play(env, lambda y: 1)
    assert info == {} and play(env, lambda y: -1)[1] < healthy


def test_a_run_away_is_a_failure_below_every_survivor():
    env = plant(dynamics=lambda x, u: x[0] + u[0], start=[0.5]).make(400)
    _, diverged, info = play(env, lambda y: 0)
    assert info == {"failed": True} and diverged < play(env.unwrapped.plant.make(100), lambda y: 0)[1]


@pytest.mark.parametrize(
    "changes",
    [
        {"failed": lambda x: x[0] > 0.5},
        {"failed": lambda x: x[0] > 0.5, "max_cost": 1.0},
        {"done": lambda x: math.sqrt(0.5 - x[0]) > 9},
    ],
)
def test_crashing_loses_under_a_longer_time_limit(changes):
    plant(cost=lambda: 1.0, max_steps=10, **changes).register("Ledge-v0")
    env = gym.make("Ledge-v0", max_episode_steps=3000)
    assert play(env, lambda y: 1)[1] < play(env, lambda y: 0)[1] == -3000


class Drive(gym.Env):
    """Each step costs 1. A large action ends the episode, from a given step on."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, last_reward, earliest):
        self.last_reward, self.earliest = last_reward, earliest

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        over = bool(abs(action[0]) > 0.2 and self.steps >= self.earliest)
        return np.zeros(1, np.float32), self.last_reward if over else -1.0, over, False, {}


@pytest.mark.parametrize("backend", ["episodes", "stepped"])
@pytest.mark.parametrize(
    ("last_reward", "earliest", "warned"),
    [(-10, 1, True), (-10, 20, True), (-1, 1, True), (-500, 1, False), (0, 20, False)],
)
def test_ending_early_to_dodge_costs_is_pointed_out(last_reward, earliest, warned, backend):
    env = gym.wrappers.TimeLimit(Drive(last_reward, earliest), 100)
    with warnings.catch_warnings(record=True, action="always") as said:
        SIGNRL("MlpPolicy", env, seed=0, backend=backend).learn(max_generations=8)
    assert any("early" in str(warning.message) for warning in said) == warned


def test_the_champion_is_replayed_in_python_at_full_length(monkeypatch):
    def differs_late(function, role):
        return lambda **arguments: function(**arguments) + (arguments.get("t", 0) > 25)

    env = plant(cost=lambda x, t: x[0] ** 2, max_steps=300).make()
    monkeypatch.setattr("signrl_envs.simulation.equations.interpreted", differs_late)
    model = SIGNRL("MlpPolicy", env)
    with pytest.raises(PlantError, match=r"another value for the reward at step 25[12]"):
        model.learn(max_generations=2)
    assert model.generation == 2


def test_a_time_limit_cuts_a_compiled_generation_short():
    env = gym.make("signrl/Pendulum-v1", max_episode_steps=10**9)
    model = SIGNRL("MlpPolicy", env, episode_limit=10**9).learn(max_seconds=0.3)
    assert (model.backend_used, model.num_timesteps) == ("compiled", 0)
