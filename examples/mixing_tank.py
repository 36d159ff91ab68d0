"""A set-point tracker with two inputs and awkward units: hot and cold water hold a tank's pressure and temperature."""

import math

import numpy as np

from sb3_signrl import SIGNRL, DisturbanceWrapper, Plant, Step, Uniform
from sb3_signrl.analysis import record

ATMOSPHERE, PASCALS_PER_METRE = 101_325.0, 9_810.0


def dynamics(x, u, p, d):
    pressure, temperature = x  # Pa at the bottom, K
    hot, cold = u  # m³/s
    level = (pressure - ATMOSPHERE) / PASCALS_PER_METRE
    outflow = p.drain * math.sqrt(level) + d[0]  # The load is a tap that someone opens.
    heating = hot * (p.hot_water - temperature) + cold * (p.cold_water - temperature)
    return (hot + cold - outflow) / p.area * PASCALS_PER_METRE, heating / (p.area * level)


def cost(x, r):
    return abs(r[0] - x[0]) / 1000 + abs(r[1] - x[1]) / 5


plant = Plant(
    dynamics=dynamics,
    cost=cost,
    failed=lambda x: not 102_500 < x[0] < 125_000,
    output=lambda x: x,
    reference=[Uniform(109_000, 113_000), Uniform(308, 322)],
    integral_limits=[20_000, 150],  # Pa s, K s
    params={"area": 0.05, "drain": 1e-3, "hot_water": 350.0, "cold_water": 285.0},
    start=[Uniform(108_000, 114_000), Uniform(305, 325)],
    actions=[(0.0, 1.5e-3), (0.0, 1.5e-3)],
    n_disturbances=1,
    dt=1.0,
    max_steps=300,
    state_names=("pressure", "temperature"),
)


def train(seed=0):
    env = plant.make(area=Uniform.around(0.05, 0.25), drain=Uniform.around(1e-3, 0.25))
    load = Step(at=Uniform(50, 150), size=Uniform(-3e-4, 3e-4))
    # A linear law of the errors and their integrals is a PI controller for both valves.
    return SIGNRL("LinearPolicy", DisturbanceWrapper(env, load), seed=seed).learn(5_000_000)


if __name__ == "__main__":
    set_point = np.array([112_000, 312])
    rig = plant.make(1000, reference=set_point, area=0.04, drain=1.2e-3)
    final = record(train(), DisturbanceWrapper(rig, Step(at=400, size=3.5e-4)), n_episodes=1).states[0, -1]
    print("Offset after an unseen load, with 20% parameter error: {:.3f} Pa, {:.5f} K".format(*(final - set_point)))
