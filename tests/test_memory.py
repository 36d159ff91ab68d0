"""The recurrent policy, PID and users' own laws."""

import contextlib
import math
import warnings

import gymnasium as gym
import numpy as np
import pytest
import scipy.optimize
import scipy.signal
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

from benchmarks.plants import crazyflie, oven, servo, swing_up, two_mass
from sb3_signrl import PID, SIGNRL, ControlLaw, Plant, PlantError, Uniform
from sb3_signrl.analysis import record
from signrl_envs import CART_POLE
from signrl_envs.simulation.observability import why_memory
from tests.helpers import Target, weights

LAG = Plant(
    dynamics=lambda x, u, p: ((p.gain * u[0] - x[0]) / 10,),
    cost=lambda x, r: abs(r[0] - x[0]),
    output=lambda x: x[0],
    reference=1.0,
    params={"gain": 1.0},
    start=[0.0],
    actions=[(-5, 5)],
    dt=0.2,
    delay=10,
    substeps=1,
)


def pi_law(y, m, p, dt):
    return p.kp * y[1] + m[0], (m[0] + p.ki * dt * y[1],)


PI_LAW = ControlLaw(pi_law, params={"kp": Uniform(0, 5), "ki": None}, n_memory=1)
KINDS = pytest.mark.parametrize("policy", ["RecurrentPolicy", PID(), PI_LAW], ids=["recurrent", "pid", "law"])


def actions_for(model, observations):
    state = None
    actions = []
    for observation in observations:
        action, state = model.predict(np.asarray(observation, float), state)
        actions.append(action)
    return np.array(actions)


@KINDS
def test_back_ends_and_workers_agree_and_a_file_resumes_exactly(policy):
    def trained(env, n, **kwargs):
        return SIGNRL(policy, env, seed=0, n_particles=5, horizon=30, **kwargs).learn(max_generations=n)

    compiled = trained(LAG.make(), 16)
    assert compiled.backend_used == "compiled"
    trained(LAG.make(), 14).save("model")
    resumed = SIGNRL.load("model", LAG.make(), trusted=policy is PI_LAW).learn(max_generations=2)
    np.testing.assert_array_equal(weights(resumed), weights(compiled))

    expected = trained(LAG.make(), 1).search_state.main.swarm.best_return
    with contextlib.closing(SubprocVecEnv([LAG.make] * 2, "fork")) as workers:
        for env, backend in ((workers, "episodes"), (make_vec_env(LAG.make, 3), "stepped")):
            returns = trained(env, 1, backend=backend).search_state.main.swarm.best_return
            np.testing.assert_allclose(returns, expected, rtol=1e-4)


@KINDS
def test_sb3s_evaluation_resets_the_memory_of_each_slot(policy):
    model = SIGNRL(policy, LAG.make(), seed=0).learn(max_generations=30)
    returns, _ = evaluate_policy(model, make_vec_env(LAG.make, 2), 6, return_episode_rewards=True)
    np.testing.assert_allclose(returns, record(model, LAG.make(), 1).returns[0], rtol=1e-4)


@pytest.mark.parametrize(("n_inputs", "n_memory"), [(1, None), (3, None), (2, 7), (9, None), (5, 2)])
def test_the_filter_starts_stable(n_inputs, n_memory):
    env = Target()
    env.observation_space = gym.spaces.Box(-1, 1, (n_inputs,))
    controller, parameters = SIGNRL("RecurrentPolicy", env, policy_kwargs={"n_memory": n_memory}).policy.lower()
    assert np.abs(np.linalg.eigvals(controller.filter(parameters.weights[0])[0][:, n_inputs:])).max() < 0.97


def test_the_recurrent_policy_holds_a_linear_filter():
    numerator, denominator = scipy.signal.butter(3, 0.2, "high")
    a, b, c, d = scipy.signal.tf2ss(numerator, denominator)
    model = SIGNRL("RecurrentPolicy", two_mass.make_env(), policy_kwargs={"net_arch": [], "n_memory": 3})
    controller, parameters = model.policy.lower()
    parameters.weights[:] = 0.0
    controller.filter(parameters.weights[0])[0][:] = np.hstack([b, a])
    readout = c @ np.linalg.inv(a)  # The network sees the memory after its update.
    controller.layers(parameters.weights[0])[0][0][:] = np.hstack([d - readout @ b, readout])
    signal = np.random.default_rng(0).normal(0, 0.1, (200, 1))
    expected = np.tanh(scipy.signal.lfilter(numerator, denominator, signal, axis=0))
    np.testing.assert_allclose(actions_for(model, signal), expected, atol=1e-5)


def test_it_balances_a_pole_without_velocities():
    blind = CART_POLE.replace(observe=lambda x: (x[0], x[2]), observation_bounds=None)
    model = SIGNRL("RecurrentPolicy", blind.make(), seed=0).learn(4_000_000)
    assert record(model, blind.make(), 100).survived.all()


def test_the_recurrent_policy_remembers_a_cue_on_a_python_env():
    class Cue(gym.Env):
        observation_space = gym.spaces.Discrete(3)
        action_space = gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.cue = int(self.np_random.integers(2))
            self.time = 0
            return self.cue, {}

        def step(self, action):
            self.time += 1
            return 2, float(action == self.cue and self.time == 3), self.time == 3, False, {}

    model = SIGNRL("RecurrentPolicy", Cue(), seed=0, n_eval_episodes=6).learn(max_generations=10)
    assert record(model, Cue(), 20).returns.min() == 1


def test_the_pids_discrete_form_is_the_manuals():
    kp, ki, kd, filter_time, weight, dt, u0 = 2.0, 0.5, 0.7, 0.3, 0.6, 0.2, 1.0
    pid = PID(kp, ki, kd, filter_time=filter_time, set_point_weight=weight)
    model = SIGNRL(pid, LAG.make(initial_action=u0))
    outputs = 3 + 2 * np.sin(np.arange(300) / 20)
    references = np.repeat([3.5, 9.0, 1.0], 100)
    integral = u0 + kp * (1 - weight) * outputs[0]
    slope = 0.0
    expected = []
    for y, before, r in zip(outputs, [outputs[0], *outputs], references, strict=False):
        slope = (filter_time * slope + y - before) / (filter_time + dt)
        wanted = kp * (weight * r - y) + integral - kd * slope
        expected.append(np.clip(wanted, -5, 5))
        if ki * (r - y) * (wanted - expected[-1]) <= 0:
            integral += ki * dt * (r - y)
    assert {-5, 5} < set(expected)
    found = actions_for(model, np.column_stack([outputs, references - outputs]))
    np.testing.assert_allclose(found.ravel(), expected, atol=1e-5)
    assert model.tuned == {"kp": kp, "ki": ki, "kd": kd, "filter_time": filter_time, "set_point_weight": weight}


@pytest.mark.parametrize("gain", [1.0, -3e3, 4e-4])
def test_a_pi_of_any_sign_and_size_is_as_good_as_scipys(gain):
    def cost(gains):
        """The plant, solved exactly."""
        pole = math.exp(-0.02)
        y = integral = total = 0.0
        commands = [0.0] * 10
        for _ in range(200):
            wanted = gains[0] * (1 - y) + integral
            commands.append(min(max(wanted, -5), 5))
            integral += gains[1] * 0.2 * (1 - y) * ((1 - y) * (wanted - commands[-1]) <= 0)
            total += abs(1 - y)
            y = pole * y + (1 - pole) * commands.pop(0)
        return total

    best = scipy.optimize.minimize(cost, [2.5, 0.25], method="Nelder-Mead")
    env = LAG.make(gain=gain, actions=[(-5 / abs(gain), 5 / abs(gain))])
    tuned = SIGNRL(PID(kd=0, set_point_weight=1), env, seed=0).learn().tuned
    assert tuned["kd"] == 0
    assert cost([tuned["kp"] * gain, tuned["ki"] * gain]) < 1.02 * best.fun < cost([2.5, 0.25])  # SIMC's.


def test_bounds_hold_and_a_law_finds_the_same_pi():
    pid = SIGNRL(PID(kp=Uniform(0.1, 0.7), kd=0, set_point_weight=1), LAG.make(), seed=0).learn(2_000_000)
    law = SIGNRL(ControlLaw(pi_law, {"kp": Uniform(0.1, 0.7), "ki": None}, 1), LAG.make(), seed=0).learn(2_000_000)
    assert 0.699 < pid.tuned["kp"] <= 0.7
    assert law.tuned == pytest.approx({name: pid.tuned[name] for name in ("kp", "ki")}, rel=0.02)


def test_set_parameters_starts_a_pid_from_those_gains():
    model = SIGNRL(PID(), LAG.make(), seed=0)
    with torch.no_grad():
        model.policy.weights[:] = torch.tensor([2.5, 0.25, 0.0, 0.1, 1.0])
    before = record(model, LAG.make(), 1).returns[0]
    assert record(model.learn(1_000_000), LAG.make(), 1).returns[0] > before


def test_a_law_without_memory_or_a_plant():
    model = SIGNRL(ControlLaw(lambda y, p: p.gain * y, {"gain": None}), Target(), seed=0).learn(max_generations=40)
    assert model.tuned["gain"] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ControlLaw(lambda y, state: 0.0), "`law` has the argument 'state'"),
        (lambda: ControlLaw(pi_law, {"kp": "big"}), "`kp` is 'big'"),
        (lambda: ControlLaw(pi_law, {"kp": 1, "ki": 1}, n_memory=2), "`n_memory` is 2"),
        (lambda: ControlLaw(pi_law, {"kp": 1, "ki": 1}), "`n_memory`=0"),
        (lambda: ControlLaw(pi_law, {"kp": 1}, n_memory=1), r"'ki'.*`params` \['kp'\]"),
        (lambda: ControlLaw(lambda y: (0.0, 1.0, 2.0)), "must have 1 number"),
        (lambda: PID(kp=math.nan), "`kp` is nan"),
        (lambda: PID(kp=[1, 2]), "`kp` is .* 1 output"),
        (lambda: PID(filter_time=-1), "`filter_time` is -1"),
    ],
)
def test_a_wrong_law_or_gain_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        SIGNRL(make(), LAG.make())


def test_a_wrong_env_is_named():
    with pytest.raises(ValueError, match="not a plant with an `output`"):
        SIGNRL(PID(), two_mass.make_env())
    with pytest.raises(ValueError, match="wrapped in RescaleAction"):
        SIGNRL(PID(), gym.wrappers.RescaleAction(LAG.make(), -1, 1))
    model = SIGNRL(PID(), LAG.make())
    model.set_env(LAG.make(dt=0.1))
    with pytest.raises(ValueError, match=r"dt=0.1, but the controller was made for 0.2"):
        model.learn()
    table = {"gain": 2.0}
    with pytest.raises(PlantError, match=r"(?s)law cannot be compiled.*`table`"):
        SIGNRL(ControlLaw(lambda y: table["gain"] * y[1]), LAG.make())


def test_it_knows_when_memory_is_needed():
    motor = Plant(
        dynamics=lambda x, u: (x[1], u[0] - x[1]),
        cost=lambda x: x[1] ** 2,
        observe=lambda x: x[1],  # The angle bears on nothing.
        start=[0.0, Uniform(-1, 1)],
        actions=[(-1, 1)],
        dt=0.1,
    )
    assert [why_memory(plant) for plant in (motor, CART_POLE, swing_up.plant, crazyflie.plant)] == [None] * 4
    assert "30 sample(s) of dead time" in why_memory(oven.plant)
    assert "do not give speed, current" in why_memory(servo.plant)


def test_a_policy_without_memory_is_warned_once():
    with pytest.warns(UserWarning, match="dead time.*RecurrentPolicy") as caught:
        SIGNRL("MlpPolicy", LAG.make()).learn(max_generations=1).learn(max_generations=1).save("model")
        SIGNRL.load("model", LAG.make())
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        SIGNRL("MlpPolicy", VecFrameStack(make_vec_env(LAG.make), 4))
