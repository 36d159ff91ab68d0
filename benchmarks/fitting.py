"""
How fast `fit` is, how often it finds the truth from poor guesses, and how honest its standard errors are.

    python -m benchmarks.fitting [CASE ...] [--draws N] [--samples N]
"""

import argparse
import math
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sb3_signrl import Plant, fit
from signrl_envs.simulation.simulator import Simulation


def spring(x, u, p):
    return x[1], (u[0] - p.damping * x[1] - p.stiffness * x[0]) / p.mass


def oven(x, u, p):
    return (p.gain * u[0] - x[0]) / p.heater, (x[0] + p.ambient - x[1]) / 120


def pendulum(x, u, p):
    return x[1], p.gravity * math.sin(x[0]) - p.friction * x[1] + u[0] / p.inertia


SPRING = Plant(
    dynamics=spring,
    cost=lambda: 0.0,
    observe=lambda x: x[0],
    params={"mass": 2.0, "damping": 0.4, "stiffness": 50.0},
    start=[0.1, 0.0],
    actions=[(-10, 10)],
    dt=0.02,
    sensor_noise=0.005,
)
OVEN = Plant(
    dynamics=oven,
    cost=lambda: 0.0,
    observe=lambda x: x[1],
    params={"gain": 2.0, "heater": 20.0, "ambient": 21.0},
    start=[0.0, 21.0],
    actions=[(0, 100)],
    dt=2.0,
    delay=15,
    sensor_noise=0.5,
)
PENDULUM = Plant(
    dynamics=pendulum,
    cost=lambda: 0.0,
    observe=lambda x: x[0],
    params={"gravity": 20.0, "friction": 0.8, "inertia": 0.25},
    start=[0.1, 0.0],
    actions=[(-30, 30)],
    dt=0.01,
    sensor_noise=0.002,
)


def upright(y, previous):
    return -15 * y - 1.5 * (y - previous) / PENDULUM.dt


class Case(NamedTuple):
    plant: Plant
    levels: tuple[float, float]  # Between which the input steps at random.
    feedback: Callable | None = None  # From the measurement and the one before it, to what is added to the input.
    load: float = 0.0  # The standard deviation of a white disturbance.
    gaps: float = 0.0  # The share of the inputs, and of the outputs, that is missing.
    colour: float = 0.0  # The standard deviation of slow noise on the measurement.


CASES = {
    "spring": Case(SPRING, (-5, 5)),
    "gaps": Case(SPRING, (-5, 5), gaps=0.1),
    "load": Case(SPRING, (-5, 5), load=1.0),
    "colour": Case(SPRING, (-5, 5), colour=0.01),
    "delay": Case(OVEN, (0, 100)),
    "unstable": Case(PENDULUM, (-3, 3), feedback=upright, load=0.2),
}


def simulate(case, n_samples, rng):
    """A log of the case, from the simulator that the plant's env uses."""
    simulation = Simulation(case.plant, compiled=True)
    lanes = simulation.lanes
    lanes.seed[0] = rng.integers(2**62)
    simulation.advance(lane=0)
    u = np.repeat(rng.uniform(*case.levels, n_samples), rng.integers(5, 40, n_samples))[:n_samples]
    y = np.zeros(n_samples)
    slow = 0.0
    for k, (load, drift) in enumerate(rng.normal(size=(n_samples, 2))):
        slow = 0.9 * slow + math.sqrt(1 - 0.9**2) * case.colour * drift
        y[k] = lanes.observation[0, 0] + slow
        if case.feedback:
            u[k] = np.clip(u[k] + case.feedback(y[k], y[max(k - 1, 0)]), *case.plant.actions[0])
        lanes.action[0, 0] = u[k]
        lanes.disturbance[0, 0] = case.load * load
        simulation.advance()
    for signal in (u, y):
        signal[rng.random(n_samples) < case.gaps] = np.nan
    return u, y


def trial(case, n_samples, seed):
    """Fit from guesses that are off by a factor of five. Returns the errors in standard errors, and the seconds."""
    rng = np.random.default_rng(seed)
    truth = case.plant.params
    log = simulate(case, n_samples, rng)
    guess = case.plant.replace(delay=0, **{name: value * rng.choice([0.2, 5]) for name, value in truth.items()})
    began = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        found = fit(guess, *log, params=[*truth, "delay"] if case.plant.delay else list(truth))
    seconds = time.process_time() - began
    return [(found.params[name] - value) / found.standard_errors[name] for name, value in truth.items()], seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=list(CASES))
    parser.add_argument("--draws", type=int, default=8)
    parser.add_argument("--samples", type=int, default=1000)
    options = parser.parse_args()

    print("Errors are in standard errors, and times in seconds.\n")
    print(f"| Case | Within 1.96 | RMS error | Largest | Time for {options.samples:,} samples | For 10,000 |")
    print("| --- " * 6 + "|")
    for name in options.cases or CASES:
        errors, seconds = zip(
            *(trial(CASES[name], options.samples, seed) for seed in range(options.draws)), strict=True
        )
        sizes = np.abs(errors)
        print(
            f"| {name} | {np.sum(sizes < 1.96)} of {sizes.size} | {np.sqrt(np.mean(sizes**2)):.2f} | {sizes.max():.1f} "
            f"| {np.median(seconds):.2f} | {trial(CASES[name], 10_000, 0)[1]:.2f} |",
            flush=True,
        )
    if not options.cases:
        print(f"\nThe spring with 100,000 samples: {trial(CASES['spring'], 100_000, 0)[1]:.1f} s")


if __name__ == "__main__":
    main()
