"""A ball rolls on a 1 m beam, which a torque turns about its middle. The ball must reach the centre and not fall."""

import math

from benchmarks.plants.design import lqr
from sb3_signrl import Plant, Uniform

DT = 0.01
G = 9.81
BALL = 0.11  # kg
BEAM = 0.02  # kg m²
FRICTION = 0.005  # N m s
ROLLING = 5 / 7  # The share of its acceleration that a solid ball keeps when it rolls.


def dynamics(x, u):
    position, speed, angle, rate = x
    acceleration = ROLLING * (position * rate**2 - G * math.sin(angle))
    torque = u[0] - FRICTION * rate - BALL * position * (2 * speed * rate + G * math.cos(angle))
    return speed, acceleration, rate, torque / (BEAM + BALL * position**2)


plant = Plant(
    dynamics=dynamics,
    cost=lambda x, u: (abs(x[0]) + 0.5 * x[2] ** 2 + 0.05 * u[0] ** 2) * DT,
    failed=lambda x: abs(x[0]) > 0.5 or abs(x[2]) > 0.6,
    start=[Uniform(-0.35, 0.35), Uniform(-0.1, 0.1), Uniform(-0.05, 0.05), 0.0],
    actions=[(-1.5, 1.5)],
    dt=DT,
    max_steps=400,
    state_names=("position", "speed", "angle", "rate"),
)
make_env = plant.make


class Conventional:
    """LQR."""

    gains = lqr(dynamics, DT, state_weights=[4.0, 0.1, 1.0, 0.005], input_weights=[0.1])

    def __call__(self, observation):
        return -self.gains @ observation
