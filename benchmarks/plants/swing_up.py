"""Swing a pole up and balance it, on 2 m of track with 15 N. Angle 0 is upright."""

import math

import numpy as np
from scipy.linalg import solve_continuous_are

from sb3_signrl import Plant, Uniform

CART = 1.0
BOB = 0.2
LENGTH = 0.5
G = 9.81


def dynamics(x, u):
    sin, cos = math.sin(x[2]), math.cos(x[2])
    acceleration = (u[0] + BOB * sin * (LENGTH * x[3] ** 2 - G * cos)) / (CART + BOB * sin * sin)
    return x[1], acceleration, x[3], (G * sin - acceleration * cos) / LENGTH


def cost(x, u):
    return (2 * (1 - math.cos(x[2])) + x[0] ** 2 + 0.002 * u[0] ** 2) * 0.02


plant = Plant(
    dynamics=dynamics,
    cost=cost,
    failed=lambda x: abs(x[0]) > 1,
    observe=lambda x: (x[0], x[1], math.sin(x[2]), math.cos(x[2]), x[3]),
    start=[Uniform(-0.1, 0.1), 0.0, Uniform(math.pi - 0.1, math.pi + 0.1), 0.0],
    actions=[(-15, 15)],
    dt=0.02,
    max_steps=500,
    state_names=("x", "v", "angle", "rate"),
)
make_env = plant.make


class Conventional:
    """Energy pumping, then LQR."""

    def __init__(self):
        a = np.array(
            [[0, 1, 0, 0], [0, 0, -BOB * G / CART, 0], [0, 0, 0, 1], [0, 0, (CART + BOB) * G / CART / LENGTH, 0]]
        )
        b = np.array([[0], [1 / CART], [0], [-1 / CART / LENGTH]])
        self.gains = (b.T @ solve_continuous_are(a, b, np.diag([1, 0, 1, 0.0]), [[0.01]]) / 0.01)[0]

    def __call__(self, observation):
        x, v, sin, cos, rate = map(float, observation)
        angle = math.atan2(sin, cos)
        if abs(angle) < 0.45:
            return [-self.gains @ [x, v, angle, rate]]
        energy = 0.5 * LENGTH * rate**2 + G * (cos - 1) - 0.3
        acceleration = np.clip(3 * energy * rate * cos, -8, 8) - 6 * x - 3 * v
        return [acceleration * (CART + BOB * sin * sin) - BOB * sin * (LENGTH * rate**2 - G * cos)]
