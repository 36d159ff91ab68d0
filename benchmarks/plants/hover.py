"""A quadrotor near hover: linear, with 12 states, 4 rotors and a quadratic cost. So LQR is the optimum."""

import numpy as np
from scipy.linalg import expm, solve_discrete_are

from sb3_signrl import Plant, Uniform

DT = 0.02


def dynamics(x, u):
    return (
        x[3],
        x[4],
        x[5],
        9.81 * x[7],
        -9.81 * x[6],
        2 * (u[0] + u[1] + u[2] + u[3]),
        x[9],
        x[10],
        x[11],
        30 * (u[1] - u[3]),
        30 * (u[2] - u[0]),
        3 * (u[0] - u[1] + u[2] - u[3]),
    )


def cost(x, u):
    return (
        x[0] ** 2
        + x[1] ** 2
        + x[2] ** 2
        + 0.1 * (x[3] ** 2 + x[4] ** 2 + x[5] ** 2)
        + 0.5 * (x[6] ** 2 + x[7] ** 2 + x[8] ** 2)
        + 0.01 * (x[9] ** 2 + x[10] ** 2 + x[11] ** 2)
        + 0.5 * (u[0] ** 2 + u[1] ** 2 + u[2] ** 2 + u[3] ** 2)
    )


plant = Plant(
    dynamics=dynamics,
    cost=cost,
    start=[Uniform(-0.5, 0.5)] * 3 + [Uniform(-0.2, 0.2)] * 9,
    actions=[(-2, 2)] * 4,
    dt=DT,
)
make_env = plant.make


class Conventional:
    """LQR."""

    def __init__(self):
        rates = np.array([dynamics(axis[:12], axis[12:]) for axis in np.eye(16)]).T
        sampled = expm(np.vstack([rates, np.zeros((4, 16))]) * DT)
        a = sampled[:12, :12]
        b = sampled[:12, 12:]
        weights = np.diag([cost(v[:12], v[12:]) for v in np.eye(16)])
        p = solve_discrete_are(a, b, weights[:12, :12], weights[12:, 12:])
        self.gains = np.linalg.solve(weights[12:, 12:] + b.T @ p @ b, b.T @ p @ a)

    def __call__(self, observation):
        return -self.gains @ observation
