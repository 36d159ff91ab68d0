"""An exothermic stirred tank at its unstable point, 350 K. It must never pass 358 K. Time is in minutes."""

import math

from sb3_signrl import DisturbanceWrapper, Plant, Step, Uniform

DT = 0.02


def dynamics(x, u, p, d):
    rate = 7.2e10 * math.exp(-8750 / x[1]) * x[0]
    return 1 - x[0] - rate, 350 + d[0] - x[1] + 209.2 * rate + p.ua * (u[0] - x[1])


plant = Plant(
    dynamics=dynamics,
    cost=lambda x, u, r: (abs(r[0] - x[1]) + 0.001 * (u[0] - 300) ** 2) * DT,
    failed=lambda x: x[1] > 358,
    observe=lambda x: x[1],
    output=lambda x: x[1],
    reference=350.0,
    integral_limits=3.0,
    params={"ua": Uniform.around(2.092, 0.1)},
    start=[Uniform(0.45, 0.55), Uniform(346, 354)],
    actions=[(270, 330)],
    initial_action=300.0,  # The coolant stands at 300 K before the start.
    dt=DT,
    substeps=2,
    delay=1,
    max_steps=300,
    sensor_noise=0.05,
    n_disturbances=1,
    state_names=("concentration", "temperature"),
)


def make_env():
    return DisturbanceWrapper(plant.make(), Step(at=Uniform(100, 150), size=Uniform(-10, 10)))


class Conventional:
    """PI on the temperature."""

    def __init__(self):
        self.integral = 0.0

    def __call__(self, observation):
        error = float(observation[1])
        coolant = 300 + 8 * error + self.integral
        if 270 < coolant < 330:
            self.integral += 20 * DT * error
        return [coolant]
