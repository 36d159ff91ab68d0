"""A 1 kg two-wheeled robot stands up from a lean and holds its place. Geared DC motors drive it from 12 V."""

import math

from benchmarks.plants.design import lqr
from sb3_signrl import Plant, Uniform

DT = 0.005
G = 9.81
BODY = 0.9  # kg
BODY_INERTIA = 0.004  # kg m², about its centre of mass
WHEELS = 0.15  # kg, with the equivalent of their inertia
RADIUS = 0.04  # m
HEIGHT = 0.08  # m, from the axle to the centre of mass
MOTOR_CONSTANT = 0.25  # N m / A, at the wheel
RESISTANCE = 3.0  # Ohm, of both motors in parallel


def rates(x, u, height):
    _, speed, lean, rate = x
    torque = MOTOR_CONSTANT * (u[0] - MOTOR_CONSTANT * (speed / RADIUS - rate)) / RESISTANCE
    force = torque / RADIUS + BODY * height * math.sin(lean) * rate**2
    moment = BODY * G * height * math.sin(lean) - torque
    mass = BODY + WHEELS
    inertia = BODY_INERTIA + BODY * height**2
    coupling = BODY * height * math.cos(lean)
    determinant = mass * inertia - coupling**2
    acceleration = (inertia * force - coupling * moment) / determinant
    tipping = (mass * moment - coupling * force) / determinant
    return speed, acceleration, rate, tipping


plant = Plant(
    dynamics=lambda x, u, p: rates(x, u, p.height),
    cost=lambda x, u: (20 * x[0] ** 2 + 5 * x[2] ** 2 + 0.01 * u[0] ** 2) * DT,
    failed=lambda x: abs(x[2]) > 0.8 or abs(x[0]) > 1.5,
    params={"height": Uniform.around(HEIGHT, 0.2)},
    start=[Uniform(-0.2, 0.2), 0.0, Uniform(-0.25, 0.25), Uniform(-0.5, 0.5)],
    actions=[(-12, 12)],
    dt=DT,
    substeps=1,
    delay=1,
    max_steps=600,
    sensor_noise=[0.0005, 0.005, 0.002, 0.01],
    state_names=("position", "speed", "lean", "rate"),
)
make_env = plant.make


class Conventional:
    """LQR for the nominal height, without the delay."""

    gains = lqr(lambda x, u: rates(x, u, HEIGHT), DT, state_weights=[20.0, 0.0, 5.0, 0.0], input_weights=[0.01])

    def __call__(self, observation):
        return -self.gains @ observation
