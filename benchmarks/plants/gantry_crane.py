"""
A gantry crane brings a load of 2 to 8 t to rest over its target, from up to 10 m away, on 8 to 12 m of rope.

The force on the trolley is in newtons. The load must never swing by more than 0.3 rad.
"""

import math

from benchmarks.plants.design import lqr
from sb3_signrl import Plant, Uniform

DT = 0.1
G = 9.81
TROLLEY = 4000.0  # kg
FRICTION = 500.0  # N s / m
MAX_FORCE = 8000.0


def rates(x, u, load, rope):
    _, speed, swing, rate = x
    sin = math.sin(swing)
    cos = math.cos(swing)
    force = u[0] - FRICTION * speed + load * sin * (rope * rate**2 + G * cos)
    acceleration = force / (TROLLEY + load * sin**2)
    return speed, acceleration, rate, -(G * sin + acceleration * cos) / rope


def cost(x, u, p):
    miss = x[0] + p.rope * math.sin(x[2])
    return (abs(miss) + 100 * x[2] ** 2 + (u[0] / MAX_FORCE) ** 2) * DT


plant = Plant(
    dynamics=lambda x, u, p: rates(x, u, p.load, p.rope),
    cost=cost,
    failed=lambda x: abs(x[2]) > 0.3 or abs(x[0]) > 15,
    params={"load": Uniform(2000, 8000), "rope": Uniform(8, 12)},
    start=[Uniform(-10, 10), 0.0, Uniform(-0.03, 0.03), 0.0],
    actions=[(-MAX_FORCE, MAX_FORCE)],
    dt=DT,
    max_steps=400,
    state_names=("position", "speed", "swing", "rate"),
)
make_env = plant.make


class Conventional:
    """LQR for 5 t on 10 m of rope."""

    gains = lqr(
        lambda x, u: rates(x, u, load=5000.0, rope=10.0),
        DT,
        state_weights=[0.5, 0.2, 100.0, 0.0],
        input_weights=[MAX_FORCE**-2],
    )

    def __call__(self, observation):
        return -self.gains @ observation
