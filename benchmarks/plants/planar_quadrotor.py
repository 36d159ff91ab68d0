"""A planar quadrotor flies to a set-point, with 50 ms of motor lag and its mass known to 25%."""

import math

import numpy as np

from sb3_signrl import Plant, Uniform

DT = 0.02
G = 9.81
ARM = 0.15
INERTIA = 0.01


def dynamics(x, u, p):
    lift = (x[6] + x[7]) / p.m
    return (
        x[3],
        x[4],
        x[5],
        -lift * math.sin(x[2]),
        lift * math.cos(x[2]) - G,
        ARM * (x[7] - x[6]) / INERTIA,
        (u[0] - x[6]) / p.lag,
        (u[1] - x[7]) / p.lag,
    )


def cost(x, u, r):
    return (abs(r[0] - x[0]) + abs(r[1] - x[1]) + 0.5 * x[2] ** 2 + 0.02 * x[5] ** 2 + 0.01 * (u[0] - u[1]) ** 2) * DT


plant = Plant(
    dynamics=dynamics,
    cost=cost,
    failed=lambda x: abs(x[2]) > 1.2 or abs(x[0]) > 6 or abs(x[1]) > 6,
    observe=lambda x: (x[2], x[3], x[4], x[5]),
    output=lambda x: (x[0], x[1]),
    reference=[Uniform(-2, 2), Uniform(-2, 2)],
    integral_limits=[1.0, 1.0],
    params={"m": Uniform.around(1.0, 0.25), "lag": 0.05},
    start=[0.0] * 6 + [4.9, 4.9],
    actions=[(0, 10), (0, 10)],
    dt=DT,
    max_steps=400,
    state_names=("x", "z", "pitch", "vx", "vz", "rate", "thrust1", "thrust2"),
)
make_env = plant.make


class Conventional:
    """Cascaded PID: position outside, attitude inside."""

    def __init__(self):
        self.integral = 0.0

    def __call__(self, observation):
        pitch, vx, vz, rate, x_error, z_error = map(float, observation[:6])
        climb_error = np.clip(2.5 * z_error, -3, 3) - vz
        self.integral = np.clip(self.integral + 8 * climb_error * DT, -4, 4)
        thrust = (G + np.clip(7 * climb_error, -4.5, 5) + self.integral) / max(math.cos(pitch), 0.5)
        wanted = np.clip(-2.8 * (1.15 * x_error - vx) / G, -0.55, 0.55)
        difference = INERTIA / ARM * (60 * (wanted - pitch) - 14 * rate)
        thrust = np.clip(thrust, abs(difference), 20 - abs(difference))
        return [(thrust - difference) / 2, (thrust + difference) / 2]
