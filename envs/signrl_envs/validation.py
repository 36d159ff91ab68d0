"""Refuses a plant that is described wrongly."""

import dataclasses
import keyword
from typing import Any

import gymnasium as gym

from signrl_envs.plant import ARGUMENTS, MAX_DELAY, Plant
from signrl_envs.ranges import Uniform, check_count, is_finite, limits

INTEGRATORS = ("euler", "semi-implicit", "rk4", "rk4-free")
MAX_STATES = 200


def check_functions(plant: Plant) -> None:
    for role in ARGUMENTS.keys() - {"reference", *plant.functions}:
        if (value := getattr(plant, role)) is not None:
            raise ValueError(f"`{role}` is {value!r}. Give a function.")
    for one, other in (("dynamics", "step"), ("cost", "reward")):
        if (one in plant.functions) == (other in plant.functions):
            raise ValueError(f"A plant needs either `{one}` or `{other}`. Give exactly one of them.")
    for role in plant.functions:
        if unknown := [name for name in plant.arguments(role) if name not in ARGUMENTS[role]]:
            raise ValueError(
                f"`{role}` has an argument named {unknown[0]!r}. Arguments are passed by name: "
                f"use any of {', '.join(ARGUMENTS[role])} (x is the state, u the action, p the parameters)."
            )


def check_settings(plant: Plant) -> None:
    taken = {f.name for f in dataclasses.fields(plant)} | {"state", "plant", "simulation", "edits", *dir(gym.Env)}
    for name, value in plant.params.items():
        if not str(name).isidentifier() or keyword.iskeyword(name) or name[0] == "_" or name in taken:
            raise ValueError(f"`params` has the name {name!r}, which is reserved or not an identifier. Rename it.")
        if not (is_finite(value) or isinstance(value, Uniform)):
            raise ValueError(
                f"Parameter `{name}` is {value!r}. Give a finite number or a Uniform; keep matrices in globals."
            )
        if name in plant.positive and limits(name, value).min() <= 0:
            raise ValueError(f"Parameter `{name}` is {value!r}. Give a positive number.")
    for name in ("max_steps", "n_noises"):
        check_count(name, getattr(plant, name))
    for name in ("substeps", "n_disturbances"):
        if getattr(plant, name) is not None:
            check_count(name, getattr(plant, name))
    if plant.dynamics or plant.dt is not None:
        check_positive("dt", plant.dt)
    if (sampled_at := getattr(plant.step, "sample_time", plant.sample_time)) != plant.sample_time:
        raise ValueError(f"`dt` is {plant.dt!r}, but the model was sampled at {sampled_at:g}. Call `from_lti` again.")
    if plant.max_cost is not None:
        check_positive("max_cost", plant.max_cost)
    if plant.integrator not in INTEGRATORS:
        raise ValueError(f"`integrator` is {plant.integrator!r}. Choose from {INTEGRATORS}.")
    if plant.step and plant.substeps not in (None, 1):
        raise ValueError(f"`substeps` is {plant.substeps}, but `step` is not integrated. Leave it out.")
    delay = limits("delay", plant.delay, 1)
    if (delay % 1).any() or delay.min() < 0 or delay.max() > MAX_DELAY:
        raise ValueError(f"`delay` is {plant.delay!r}. Give whole samples, from 0 to {MAX_DELAY}.")


def check_lengths(plant: Plant) -> None:
    states = limits("start", plant.start).shape[1]
    if not 1 <= states <= MAX_STATES:
        raise ValueError(f"`start` has {states} entries. A plant has from 1 to {MAX_STATES} states.")
    if plant.integrator == "semi-implicit" and not (plant.velocities and set(plant.velocities) <= set(range(states))):
        raise ValueError(
            f"`velocities` is {plant.velocities!r}. The semi-implicit integrator needs the indices "
            "of the states that are velocities, as in (1, 3)."
        )
    if len(plant.state_names) not in (0, states):
        raise ValueError(f"`start` has {states} entries, but the states are {plant.state_names}. Give one for each.")
    n = plant.sizes
    for name, size in (("measurement_names", n.measurements), ("output_names", n.errors), ("action_names", n.actions)):
        names = getattr(plant, name)
        if isinstance(names, str) or len(names) not in (0, size):
            raise ValueError(f"`{name}` is {names!r}. Give a list of {size} name(s).")
    _ = plant.initial_action_range
    if plant.noise_levels.min() < 0:
        raise ValueError(f"`sensor_noise` is {plant.sensor_noise!r}. Give standard deviations, 0 or more.")
    if plant.integral_limits is not None and (
        not plant.output or limits("integral_limits", plant.integral_limits, plant.sizes.errors).min() <= 0
    ):
        raise ValueError(f"`integral_limits` is {plant.integral_limits!r}. Give a positive limit for each `output`.")


def check_positive(name: str, value: Any) -> None:
    if not (is_finite(value) and value > 0):
        raise ValueError(f"`{name}` is {value!r}. Give a positive number.")
