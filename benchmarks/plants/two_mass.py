"""
The ACC 1990 benchmark of Wie and Bernstein: a force on one mass, and only the position of the other measured.

Its six specs, for m1 = m2 = k = 1 and a unit impulse on either mass, beside the conventional controller's figures:
  |x2| < 0.1 after 15 s (14.3); |u| <= 1 (0.78); gain margin 6 dB (7.06); phase margin 30 degrees (37.0);
  stable for k from 0.5 to 2 (0.47 to 2.68); stable with m1, m2 and k each off by 30% (41%).
"""

import numpy as np
from scipy import signal

from sb3_signrl import Plant, Uniform

DT = 0.1


def dynamics(x, u, p):
    pull = p.k * (x[1] - x[0])
    return x[2], x[3], (u[0] + pull) / p.m1, -pull / p.m2


plant = Plant(
    dynamics=dynamics,
    cost=lambda x, u: (x[1] ** 2 + u[0] ** 2) * DT,
    observe=lambda x: x[1],
    params={"k": Uniform(0.5, 2.0), "m1": 1.0, "m2": 1.0},
    start=[0.0, 0.0, 0.0, Uniform(-1, 1)],
    actions=[(-1, 1)],
    dt=DT,
    max_steps=300,
    state_names=("x1", "x2", "v1", "v2"),
)
make_env = plant.make


class Conventional:
    """Third order, by Manabe's coefficient diagram method. The figures above are for its continuous form."""

    def __init__(self):
        self.b, self.a = signal.bilinear(
            [3.754786, -3.648864, 6.05, 1], [0.205795, 3.444091, 9.194863, 10.975057], 1 / DT
        )
        self.memory = np.zeros(3)

    def __call__(self, observation):
        force, self.memory = signal.lfilter(self.b, self.a, [-float(observation[0])], zi=self.memory)
        return force
