"""`Plant.from_lti`: a linear model as an ordinary plant."""

import inspect
import math
from typing import Any

import numpy as np

from signrl_envs.lti import reading, sampling, source, tracking
from signrl_envs.lti.reading import Model
from signrl_envs.lti.sampling import Sampled
from signrl_envs.plant import Plant, no_cost
from signrl_envs.ranges import Uniform, check_count, limits, nominal
from signrl_envs.validation import check_positive

_FROM_SYSTEM = ("dynamics", "step", "integrator", "substeps", "velocities")


def plant_from(system: Any, dt: float | None, actions: Any, dead_time: Any, gain: Any, fields: dict[str, Any]) -> Plant:
    """The arguments are those of `Plant.from_lti`."""
    if given := [name for name in _FROM_SYSTEM if name in fields]:
        raise ValueError(
            f"`{given[0]}` is given, but `system` holds the equations, and is solved exactly. Leave it out."
        )
    if dt is not None:
        check_positive("dt", dt)
    model = reading.read(system)
    dt = sampling.sample_time(model, dt)
    n_actions = _count_actions(model, actions, fields.get("n_disturbances"))
    lags, spread = _lags(model, dead_time, dt or 1.0, n_actions)
    sampled = sampling.sample(model, dt or 1.0, lags, n_actions)
    step: Any = source.step(sampled, n_actions)
    step.sample_time = dt or 1.0

    bare = Plant(
        step=step,
        cost=no_cost,
        start=[0.0] * len(sampled.a),
        actions=actions,
        dt=dt,
        params={"gain": gain, **fields.pop("params", {})},
        delay=_delay(fields.pop("delay", 0), sampled.delay, spread),
        n_disturbances=fields.pop("n_disturbances", None),
        initial_action=fields.pop("initial_action", None),
    )
    fields["start"] = _start(model, sampled, bare, fields.get("start"))
    given_names = fields.get("state_names") or reading.labels(system, "state")
    fields["state_names"] = _state_names(model, sampled, given_names)
    fields.setdefault("action_names", reading.labels(system, "input")[:n_actions])
    names = reading.labels(system, "output") or _shown_states(model, given_names)
    if "output" not in fields:
        names = fields.get("output_names") or names
    if "observe" not in fields:
        fields["observe"] = source.outputs(sampled.c)
        fields.setdefault("measurement_names", names if len(names) == len(sampled.c) else ())
    return bare.replace(**{"cost": None} | fields | _task(sampled, bare, names, fields))


def _task(sampled: Sampled, plant: Plant, names: list[str], fields: dict[str, Any]) -> dict[str, Any]:
    """The outputs, set-points, cost and length of an episode, as far as `fields` leaves them open."""
    has_score = "cost" in fields or "reward" in fields
    n_tracked = _count_tracked(sampled, plant, None if "output" in fields else fields.get("reference"))
    tracked = sampled._replace(b=nominal("gain", plant.params["gain"]) * sampled.b, c=sampled.c[:n_tracked])
    if "max_steps" in fields:
        check_count("max_steps", fields["max_steps"])
    delay = float(limits("delay", plant.delay).max())
    scales = tracking.scales(tracked, plant.action_bounds, delay, fields.get("max_steps"))
    task = {"max_steps": fields.get("max_steps") or scales.max_steps()}
    if "output" in fields:
        if not (has_score or fields.get("specs")):
            raise ValueError("`output` is given, but the default cost is on the system's own. Give a `cost` too.")
        return task
    reference = fields["reference"] if "reference" in fields else scales.references()
    task["reference"] = [reference] * n_tracked if _is_lone(reference) else reference
    task["output"] = source.outputs(tracked.c)
    task["output_names"] = names[:n_tracked] if len(names) == len(sampled.c) else names
    if not has_score:
        task["cost"] = source.cost(tracked.c, *scales.weights())
    return task


def _is_lone(value: Any) -> bool:
    return not callable(value) and np.ndim(value) == 0


def _count_actions(model: Model, actions: Any, n_disturbances: int | None) -> int:
    n_actions = 1 if isinstance(actions, int) else len(np.array(actions, object, ndmin=2))
    if n_disturbances is not None:
        check_count("n_disturbances", n_disturbances)
    if n_actions + (n_disturbances or 0) != model.n_inputs:
        raise ValueError(
            f"`actions` is {actions!r} and `n_disturbances` is {n_disturbances}, but `system` has {model.n_inputs} "
            "input(s). Give a (low, high) for each, or count its last ones in `n_disturbances`."
        )
    return n_actions


def _count_tracked(sampled: Sampled, plant: Plant, reference: Any) -> int:
    """The first outputs follow the reference. By default there is one for each action."""
    n_outputs = len(sampled.c)
    if _is_lone(reference):
        return min(n_outputs, plant.sizes.actions)
    if callable(reference):
        values = {"t": 0.0, "p": plant.nominal_params()}
        asked = inspect.signature(reference).parameters
        reference = reference(**{name: value for name, value in values.items() if name in asked})
    if not 1 <= np.size(reference) <= n_outputs:
        raise ValueError(f"`reference` gives {reference!r}. Give from 1 to {n_outputs} set-point(s), one an output.")
    return np.size(reference)


def _lags(model: Model, dead_time: Any, dt: float, n_actions: int) -> tuple[np.ndarray, int]:
    """Each channel's dead time in samples, and by how many samples that of the actions may be longer."""
    spread = 0
    shape = (len(model.c), model.n_inputs)
    times = dead_time
    if isinstance(dead_time, Uniform):  # The plant draws whole samples, so the range is rounded outwards.
        low, high = sampling.in_samples([dead_time.low, dead_time.high], dt)
        times = math.floor(low) * dt
        spread = math.ceil(high) - math.floor(low)
    try:
        times = np.array(times, float)
    except TypeError, ValueError:
        times = np.array(np.nan)
    shapes = [(), shape[1:]] + [shape] * (not model.is_state_space)
    if times.shape not in shapes or not (np.isfinite(times) & (times >= 0)).all():
        raise ValueError(
            f"`dead_time` is {dead_time!r}. Give a time of 0 or more, a Uniform, a time for each of the "
            f"{shape[1]} input(s), or for transfer functions a {shape[0]} by {shape[1]} matrix of times."
        )
    if not times.ndim:
        times = times * (np.arange(model.n_inputs) < n_actions)
    lags = np.resize(sampling.in_samples(times, dt), model.b.shape[1])
    if model.dt and (lags % 1).any():
        raise ValueError(
            f"`dead_time` is {dead_time!r}, but `system` is known only at multiples of {dt:g}. "
            "Give such a multiple, or the continuous model."
        )
    return lags, spread


def _delay(given: Any, whole: int, spread: int) -> int | Uniform:
    """The dead time's whole samples, and any further ones that are given."""
    ends = (given.low, given.high) if isinstance(given, Uniform) else (given, given)
    if not all(isinstance(end, int | np.integer) and end >= 0 for end in ends):
        raise ValueError(f"`delay` is {given!r}, and counts whole samples. Give a time as `dead_time`.")
    low = int(ends[0]) + whole
    high = int(ends[1]) + whole + spread
    return low if low == high else Uniform(low, high)


def _start(model: Model, sampled: Sampled, plant: Plant, given: Any) -> list[Any]:
    """The model's own states, and then the past inputs."""
    before = nominal("gain", plant.params["gain"]) * plant.initial_action_range.mean(axis=0)
    start = (sampled.held[:, : len(before)] @ before).tolist()
    if given is None:
        return start
    if not model.is_state_space:
        raise ValueError(
            f"`start` is {given!r}, but a transfer function has no states of its own, and starts at rest. "
            "Give a state-space model, or leave `start` out."
        )
    n = len(model.a)
    limits("start", given, n)
    return [*([given] * n if _is_lone(given) else given), *start[n:]]


def _state_names(model: Model, sampled: Sampled, names: Any) -> list[str]:
    """Those that the user's model does not have begin with an underscore, so plots leave them out."""
    n = len(model.a) if model.is_state_space else 0
    if names and (isinstance(names, str) or len(names) != n):
        raise ValueError(f"`state_names` is {names!r}, but `system` has {n} states of its own. Give a name for each.")
    names = names or [f"x{i}" for i in range(n)]
    return [*names, *(f"_z{i}" for i in range(len(sampled.a) - n))]


def _shown_states(model: Model, state_names: Any) -> list[str]:
    """The outputs' names, if each is a different one of the named states."""
    places: Any = model.c.argmax(axis=1) if len(state_names) else []
    if len(set(places)) != len(model.c) or model.d.any() or (model.c != np.eye(len(model.a))[places]).any():
        return []
    return [state_names[i] for i in places]
