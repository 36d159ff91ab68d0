"""Gymnasium's classic control tasks as plants. The tests hold each to the original, step by step."""

import math
from typing import Any

import numpy as np

from signrl_envs.env import PlantEnv
from signrl_envs.plant import Plant
from signrl_envs.ranges import Uniform
from signrl_envs.simulation.tuples import Vector
from signrl_envs.tasks import cartpole

_MAX_COST = 1e9  # Out of reach: Gymnasium's tasks have no penalty for failing.
_PENDULUM_DT = 0.05


def wrap_angle(angle: float) -> float:
    return angle - 2 * math.pi * np.floor(angle / (2 * math.pi) + 0.5)


def clamp(value: float, low: float, high: float) -> float:
    if value < low:
        return low
    return high if value > high else value


def pushed_cart_pole(x: np.ndarray, u: np.ndarray, d: np.ndarray, p: Any) -> Vector:
    return cartpole.dynamics(x, (p.force_mag * (2 * u[0] - 1) + d[0],), p)


def pendulum_step(x: np.ndarray, u: np.ndarray, p: Any) -> Vector:
    theta_acc = 3 * p.g / (2 * p.l) * math.sin(x[0]) + 3 / (p.m * p.l**2) * u[0]
    theta_dot = clamp(x[1] + theta_acc * _PENDULUM_DT, -8.0, 8.0)
    return x[0] + theta_dot * _PENDULUM_DT, theta_dot


def pendulum_cost(x: np.ndarray, u: np.ndarray) -> float:
    return wrap_angle(x[0]) ** 2 + 0.1 * x[1] ** 2 + 0.001 * u[0] ** 2


def car_step(x: np.ndarray, u: Any, p: Any) -> Vector:
    velocity = clamp(x[1] + (u[0] * p.power - p.gravity * math.cos(3 * x[0])), -0.07, 0.07)
    position = clamp(x[0] + velocity, -1.2, 0.6)
    return position, 0.0 if position == -1.2 and velocity < 0 else velocity


def geared_car_step(x: np.ndarray, u: np.ndarray, d: np.ndarray, p: Any) -> Vector:
    return car_step(x, (u[0] - 1 + d[0],), p)


def car_arrived(x: np.ndarray, p: Any) -> bool:
    return (x[0] >= p.goal_position) & (x[1] >= p.goal_velocity)


def car_reward(u: np.ndarray, x_next: np.ndarray, p: Any) -> float:
    return (100.0 if car_arrived(x_next, p) else 0.0) - 0.1 * u[0] ** 2


def acrobot_dynamics(x: np.ndarray, u: np.ndarray, d: np.ndarray) -> Vector:
    """Two links of unit mass, length and inertia, in the form of Sutton and Barto's book."""
    q1, q2, dq1, dq2 = x
    sin = math.sin(q2)
    cos = math.cos(q2)
    d1 = 3.5 + cos
    d2 = 1.25 + 0.5 * cos
    phi2 = 4.9 * math.sin(q1 + q2)
    phi1 = 14.7 * math.sin(q1) + phi2 - dq2 * (0.5 * dq2 + dq1) * sin
    torque = u[0] - 1 + d[0]
    ddq2 = (torque + d2 / d1 * phi1 - 0.5 * dq1**2 * sin - phi2) / (1.25 - d2**2 / d1)
    ddq1 = -(d2 * ddq2 + phi1) / d1
    return dq1, dq2, ddq1, ddq2


def acrobot_limits(x: np.ndarray) -> Vector:
    dq1 = clamp(x[2], -4 * math.pi, 4 * math.pi)
    dq2 = clamp(x[3], -9 * math.pi, 9 * math.pi)
    return wrap_angle(x[0]), wrap_angle(x[1]), dq1, dq2


def acrobot_is_up(x: np.ndarray) -> bool:
    return -math.cos(x[0]) - math.cos(x[0] + x[1]) > 1.0


_CAR: dict[str, Any] = {
    "done": car_arrived,
    "start": [Uniform(-0.6, -0.4), 0.0],
    "observation_bounds": [(-1.2, 0.6), (-0.07, 0.07)],
    "state_names": ("position", "velocity"),
    "max_cost": _MAX_COST,
}

PLANTS = {
    "CartPole-v1": cartpole.CART_POLE.replace(
        dynamics=pushed_cart_pole,
        reward=lambda: 1.0,
        params=cartpole.PHYSICS | {"force_mag": 10.0},
        actions=2,
        observation_bounds=cartpole.observation_bounds(2.4, math.radians(12)),
        draw=lambda x, u, d, p: cartpole.draw(x, p.force_mag * (2 * u - 1), d, p),
    ),
    "Pendulum-v1": Plant(
        step=pendulum_step,
        cost=pendulum_cost,
        observe=lambda x: (math.cos(x[0]), math.sin(x[0]), x[1]),
        params={"g": 10.0, "m": 1.0, "l": 1.0},
        positive=("m", "l"),
        start=[Uniform(-math.pi, math.pi), Uniform(-1.0, 1.0)],
        actions=[(-2.0, 2.0)],
        dt=_PENDULUM_DT,
        observation_bounds=[(-1, 1), (-1, 1), (-8, 8)],
        state_names=("theta", "theta_dot"),
        max_cost=_MAX_COST,
    ),
    "MountainCar-v0": Plant(
        step=geared_car_step,
        cost=lambda: 1.0,
        params={"power": 0.001, "gravity": 0.0025, "goal_position": 0.5, "goal_velocity": 0.0},
        actions=3,
        **_CAR,
    ),
    "MountainCarContinuous-v0": Plant(
        step=car_step,
        reward=car_reward,
        params={"power": 0.0015, "gravity": 0.0025, "goal_position": 0.45, "goal_velocity": 0.0},
        actions=[(-1.0, 1.0)],
        **_CAR,
    ),
    "Acrobot-v1": Plant(
        dynamics=acrobot_dynamics,
        constrain=acrobot_limits,
        cost=lambda x_next: 0.0 if acrobot_is_up(x_next) else 1.0,
        done=acrobot_is_up,
        observe=lambda x: (math.cos(x[0]), math.sin(x[0]), math.cos(x[1]), math.sin(x[1]), x[2], x[3]),
        start=[Uniform(-0.1, 0.1)] * 4,
        actions=3,
        dt=0.2,
        integrator="rk4-free",
        substeps=1,
        observation_bounds=[(-bound, bound) for bound in (1, 1, 1, 1, 4 * math.pi, 9 * math.pi)],
        state_names=("theta1", "theta2", "theta1_dot", "theta2_dot"),
        max_cost=_MAX_COST,
    ),
}


class ClassicEnv(PlantEnv):
    """The env behind `signrl/<name>`. It takes a name so that its spec stays plain data."""

    def __init__(self, name: str, render_mode: str | None = None, **changes: Any) -> None:
        super().__init__(PLANTS[name], render_mode, **changes)
