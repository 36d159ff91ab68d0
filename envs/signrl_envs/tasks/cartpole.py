"""The cart-pole of the SIGNRL paper."""

import math
from typing import Any

import numpy as np

from signrl_envs.env import PlantEnv
from signrl_envs.plant import Plant
from signrl_envs.ranges import Uniform


def dynamics(x: np.ndarray, u: Any, p: Any) -> tuple[float, ...]:
    """The frictionless cart-pole of Barto, Sutton and Anderson, as in Gymnasium's CartPole-v1."""
    _, x_dot, theta, theta_dot = x
    sin = math.sin(theta)
    cos = math.cos(theta)
    per_mass = 1 / (p.masscart + p.masspole)
    push = (u[0] + p.masspole * p.length * theta_dot**2 * sin) * per_mass
    theta_acc = (p.gravity * sin - cos * push) / (p.length * (4 / 3 - p.masspole * cos**2 * per_mass))
    x_acc = push - p.masspole * p.length * theta_acc * cos * per_mass
    return x_dot, x_acc, theta_dot, theta_acc


def out_of_bounds(x: np.ndarray, p: Any) -> bool:
    return (abs(x[0]) > p.x_limit) | (abs(x[2]) > p.theta_limit)


def reward(x: np.ndarray, x_next: np.ndarray, p: Any) -> float:
    """Eq. 1-3 of the paper, on magnitudes: signed differences would pay for falling left."""
    upright = 0.0 if out_of_bounds(x_next, p) else 1.0
    straightened = (abs(x[2]) - abs(x_next[2])) / p.theta_max
    centred = (abs(x[0]) - abs(x_next[0])) / p.x_max
    return p.alive_weight * upright + p.theta_weight * straightened + p.x_weight * centred


def draw(x: np.ndarray, u: np.ndarray, d: np.ndarray, p: Any) -> np.ndarray:
    from signrl_envs.tasks import drawing  # pygame is slow to import.

    return drawing.cart_pole(x[0], x[2], u[0], d[0], p.length, p.x_limit)


PHYSICS = {
    "gravity": 9.8,
    "masscart": 1.0,
    "masspole": 0.1,
    "length": 0.5,
    "x_limit": 2.4,
    "theta_limit": math.radians(12),
}
REWARD = {"alive_weight": 1.0, "theta_weight": 100.0, "x_weight": 5.0, "theta_max": math.radians(12), "x_max": 2.4}

CART_POLE = Plant(
    dynamics=dynamics,
    reward=reward,
    done=out_of_bounds,
    params=PHYSICS | REWARD,
    start=[Uniform(-0.05, 0.05)] * 4,
    actions=[(-20.0, 20.0)],
    dt=0.02,
    integrator="euler",
    substeps=1,
    velocities=(1, 3),
    max_cost=1e9,
    positive=("masscart", "masspole", "length", "x_limit", "theta_limit", "theta_max", "x_max"),
    state_names=("x", "x_dot", "theta", "theta_dot"),
    draw=draw,
)


def observation_bounds(x_limit: float, theta_limit: float) -> list[tuple[float, float]]:
    """Twice the limits, so that the observation that ends an episode is still inside."""
    return [(-bound, bound) for bound in (2 * x_limit, math.inf, 2 * theta_limit, math.inf)]


class ContinuousCartPoleEnv(PlantEnv):
    """
    `ContinuousCartPole-v0`: balance a pole on a cart with a force of up to 20 N.

    The observation is the cart's position and velocity, and the pole's angle and angular velocity.
    Each starts within ±0.05. An episode ends beyond 12° or 2.4 m, or after 200 steps of 0.02 s.
    A step pays 1 within those limits, plus 100 and 5 times the share of them won back.

    :param max_force: The bound of the action, in newtons.
    :param changes: `gravity`, `masscart`, `masspole`, `length` (half the pole's), `x_limit`, `theta_limit`;
        `alive_weight`, `theta_weight`, `x_weight`, `theta_max`, `x_max`; or a field of `Plant`, such as `start`.
    """

    def __init__(self, render_mode: str | None = None, max_force: float = 20.0, **changes: Any) -> None:
        changes.setdefault("actions", [(-max_force, max_force)])
        p = CART_POLE.replace(**changes).nominal_params()
        changes.setdefault("observation_bounds", observation_bounds(p.x_limit, p.theta_limit))
        super().__init__(CART_POLE, render_mode, **changes)

    @property
    def max_force(self) -> float:
        """Read-only, since the action space depends on it."""
        return float(self.plant.action_bounds[1, 0])
