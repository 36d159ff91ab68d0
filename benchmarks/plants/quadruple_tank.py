"""
Johansson's quadruple tank, at its minimum-phase setting: two pumps fill four tanks, and the lower two have set-points.

Levels are in centimetres, pump commands in volts and time in seconds. The valves' splits are known to 10%.
"""

import math

import numpy as np

from sb3_signrl import Plant, Uniform

DT = 2.0
G = 981.0
AREAS = (28.0, 32.0, 28.0, 32.0)
OUTLETS = (0.071, 0.057, 0.071, 0.057)
PUMPS = (3.33, 3.35)  # cm³ / (V s)
RESTING_VOLTAGE = 3.0


def outflow(x, tank):
    return OUTLETS[tank] * math.sqrt(2 * G * max(x[tank], 0.0))


def dynamics(x, u, p):
    first = PUMPS[0] * u[0]
    second = PUMPS[1] * u[1]
    return (
        (p.split1 * first + outflow(x, 2) - outflow(x, 0)) / AREAS[0],
        (p.split2 * second + outflow(x, 3) - outflow(x, 1)) / AREAS[1],
        ((1 - p.split2) * second - outflow(x, 2)) / AREAS[2],
        ((1 - p.split1) * first - outflow(x, 3)) / AREAS[3],
    )


def cost(x, u, r):
    effort = (u[0] - RESTING_VOLTAGE) ** 2 + (u[1] - RESTING_VOLTAGE) ** 2
    return (abs(r[0] - x[0]) + abs(r[1] - x[1]) + 0.05 * effort) * DT


plant = Plant(
    dynamics=dynamics,
    cost=cost,
    failed=lambda x: max(x[0], x[1], x[2], x[3]) > 20,
    output=lambda x: (x[0], x[1]),
    reference=[Uniform(10, 15), Uniform(10, 15)],
    integral_limits=[100.0, 100.0],
    params={"split1": Uniform.around(0.7, 0.1), "split2": Uniform.around(0.6, 0.1)},
    start=[Uniform(11, 14), Uniform(11, 14), 1.8, 1.4],
    actions=[(0, 10), (0, 10)],
    initial_action=[RESTING_VOLTAGE, RESTING_VOLTAGE],
    dt=DT,
    substeps=1,
    max_steps=200,
    sensor_noise=0.02,
    state_names=("lower1", "lower2", "upper1", "upper2"),
)
make_env = plant.make


class Conventional:
    """A PI loop from each lower tank to the pump that feeds it directly."""

    gains = np.array([3.0, 2.7])
    reset_times = np.array([30.0, 40.0])

    def __init__(self):
        self.integrals = np.zeros(2)

    def __call__(self, observation):
        errors = observation[4:6]
        voltages = RESTING_VOLTAGE + self.gains * errors + self.integrals
        unsaturated = (voltages > 0) & (voltages < 10)
        self.integrals += unsaturated * self.gains / self.reset_times * DT * errors
        return voltages
