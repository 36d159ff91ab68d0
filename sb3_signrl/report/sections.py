"""What each section says. One that does not apply raises a `ValueError` with the reason."""

import contextlib
import importlib.metadata
import math
import platform
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_signrl import analysis
from sb3_signrl.analysis import LinearLoop, plots
from sb3_signrl.analysis.verification import Row
from sb3_signrl.analysis.wrappers import frozen_copy
from sb3_signrl.export.description import Description
from sb3_signrl.export.size import size_of
from sb3_signrl.loop.describing import describe_env
from sb3_signrl.loop.layers import Role, walk
from sb3_signrl.report.page import Block, Mark, Picture, Table, Verdict, cell
from sb3_signrl.report.study import Study
from sb3_signrl.trained.models import FunctionModel
from signrl_envs import DisturbanceWrapper, Step
from signrl_envs.plant import Signal
from signrl_envs.specs import Recovery, Spec, TimeSpec

_N_DRAWN = 5
_MOST_REPLAYS = 3
_DEFAULT_LOAD = 0.1  # As a share of each action's range.
_PACKAGES = ("sb3-signrl", "stable-baselines3", "gymnasium", "numpy", "numba", "scipy", "torch", "control")


def verdict(study: Study) -> Verdict:
    played = study.episodes[0]
    facts = [f"{played.survived.sum()} of {len(played.survived)} fresh episodes ran to the time limit."]
    if study.is_plant:
        facts[0] += f" The plant failed in {played.failed.sum() or 'none'}."
    with contextlib.suppress(ValueError):
        facts.append(f"The nominal loop: {study.loop.verdict}.")
    if not (study.is_plant and study.plant.specs):
        return Verdict(None, "No specs to meet", facts)
    try:
        found = study.verification
    except ValueError as refusal:
        return Verdict(None, "The specs could not be checked", [str(refusal), *facts])
    failed = [row for row in found.rows if not row.passed]
    n = len(found.rows)
    misses = [
        f"Failed: {row.name}. Worst: {_amount(row.worst, row)}; limit: {_amount(row.limit, row)}." for row in failed
    ]
    facts = [*misses, f"Cases tried: {found.n_cases:,}. That is a search, not a proof.", *facts]
    if found.baseline:
        facts.append(f"The baseline passes {sum(row.passed for row in found.baseline.rows)} of {n}.")
    if failed:
        return Verdict(False, f"FAIL: {len(failed)} of {n} checks failed", facts)
    return Verdict(True, f"PASS: {n} of {n} checks passed", facts)


def _amount(value: float, row: Row) -> str:
    return "not measurable" if math.isnan(value) else f"{cell(value)} {row.unit}".strip()


def specs(study: Study) -> Iterator[Block]:
    found = study.verification
    head = ["spec", "limit", "worst", "ratio", "result"]
    rows = [
        [row.name, _amount(row.limit, row), _amount(row.worst, row), row.ratio, Mark(row.passed)] for row in found.rows
    ]
    if found.baseline:
        head += ["baseline's worst", "result"]
        for cells, other in zip(rows, found.baseline.rows, strict=True):
            cells.extend([_amount(other.worst, other), Mark(other.passed)])
    yield Table(head, rows)
    yield "A ratio passes below 1. That of a settling or recovery time is the largest error after the limit, in bands."
    cases = [[row.name, str(row.case), row.note] for row in found.rows if row.spec or not row.passed]
    yield Table(["spec", "worst case", ""], cases)
    # The responses below show neither a rare failure, nor a spec that has settings of its own.
    unseen = [row for row in found.rows if isinstance(row.spec, TimeSpec) and (row.spec.at or not row.passed)]
    for row in sorted(unseen, key=lambda row: -row.ratio)[:_MOST_REPLAYS]:
        played = [row.case.replay(model, normalizer) for _, model, normalizer in study.entrants]
        caption = f"The controller's worst case for {row.name}."
        yield _picture(study.env.unwrapped, played, caption, [row.spec] if row.spec else [])


def measures(study: Study) -> Iterator[Block]:
    columns = []
    for played in study.episodes:
        column = {key.replace("_", " "): value for key, value in analysis.summarize(played, study.env).items()}
        column.pop("log10 xi", None)
        column.pop("time unit", None)
        for name, response in column.pop("signals", {}).items():
            unit = response.get("unit", "")
            time_unit = study.plant.time_unit if study.plant.dt else "steps"
            column[str(Signal(f"{name}: settling time", time_unit))] = response["settling_time"]
            column[f"{name}: overshoot [%]"] = 100 * response["overshoot"]
            column[str(Signal(f"{name}: steady-state error", unit))] = response["steady_state_error"]
        columns.append(column)
    yield "On the env as given, with any disturbances of its own. A signal's measures are medians over the episodes."
    yield Table(["", *study.labels], [[key, *(column[key] for column in columns)] for key in columns[0]])
    if not study.is_plant:
        yield _picture(study.env, study.episodes, "The observations and actions of these episodes.")


def step_response(study: Study) -> Iterator[Block]:
    start = "From the start to the set-point" if study.plant.output else "From the start"
    played = study.play(_calm(study.env), _N_DRAWN)
    yield _picture(study.env, played, f"{start}, with no disturbance: {_N_DRAWN} draws from the plant's ranges.")


def load_response(study: Study) -> Iterator[Block]:
    plant = study.plant
    recoveries = [spec for spec in plant.specs if isinstance(spec, Recovery) and not spec.at]
    drawn: list[Spec] | None = None
    env = study.env
    if recoveries:
        schedule = recoveries[0].schedule(plant)
        env = DisturbanceWrapper(_calm(env), schedule)
        drawn = [spec for spec in recoveries if spec.schedule(plant) == schedule]
        load = f"The recovery spec's load, {recoveries[0].load}, from halfway on"
    elif np.nan_to_num(study.episodes[0].disturbances).any():
        load = "The env's own disturbances"
    elif plant.asks_for("d") or isinstance(plant.actions, int):
        raise ValueError("The size of a load is not known. Give the plant a Recovery spec, or a DisturbanceWrapper.")
    else:
        sizes = _DEFAULT_LOAD * np.ptp(plant.action_bounds, axis=0)
        env = DisturbanceWrapper(env, Step(plant.max_steps // 2, sizes.tolist()))
        drawn = []
        load = f"No load is specified, so {_DEFAULT_LOAD:.0%} of each action's range is added to it from halfway on"
    yield _picture(study.env, study.play(env, _N_DRAWN), f"{load}: {_N_DRAWN} draws from the plant's ranges.", drawn)


def _calm(env: gym.Env) -> gym.Env:
    env = frozen_copy(env)
    for layer in walk(env):
        if layer.role is Role.DISTURBANCE:
            layer.wrapper.schedule = ()
    return env


def _picture(
    env: gym.Env, played: Sequence[analysis.Trajectories], caption: str, specs: Sequence[Spec] | None = None
) -> Picture:
    baseline = played[1] if len(played) > 1 else None
    return Picture(plots.plot_trajectories(played[0], env, baseline, specs), caption)


def margins(study: Study) -> Iterator[Block]:
    loop = study.loop
    plant = study.plant
    if loop.linear is None:
        found = f"No equilibrium was found inside the bounds. The run ends as: {loop.verdict}."
        raise ValueError(" ".join([found, *loop.notes]))
    where = f" for the set-point {cell(loop.set_point)}" if len(loop.set_point) else ""
    yield f"Of the nominal plant, linearised at its equilibrium{where}. Without noise, its run ends as: {loop.verdict}."
    if loop.too_coarse:
        yield loop.notes[-1]
    other = study.baseline_loop
    baseline = other if isinstance(other, LinearLoop) else None
    head = ["", "input", "gain [dB]", "phase [deg]", f"delay [{plant.time_unit}]", "disk", "largest pole"]
    rows = [
        [label, found.name, found.gain_db, found.phase_deg, found.delay, found.disk, _radius(linear)]
        for label, linear in (("controller", loop.linear), ("baseline", baseline))
        if linear
        for found in analysis.margins_of(linear, [action.name for action in plant.signals("action")])
    ]
    yield Table(head, rows)
    if other and isinstance(other, str):
        yield other
    yield Picture(plots.plot_bode(loop.linear, plant, baseline), "The open loop, with any other inputs closed.")
    yield Picture(plots.plot_poles(loop.linear, baseline), "The sampled closed loop. Inside the circle is stable.")


def _radius(linear: LinearLoop) -> str:
    return f"{np.abs(linear.poles()).max(initial=0):.6g}"


def envelope(study: Study) -> Iterator[Block]:
    if study.plant.done and not study.episodes[0].survived.all():
        raise ValueError("The plant's `done` ends episodes early. Call survival_envelope, and say if that is the goal.")
    found = analysis.survival_envelope(study.model, study.env, 8, seed=study.seed, vec_normalize=study.vec_normalize)
    if all(math.isnan(margin.largest) for margin in found):
        raise ValueError("Even on the nominal plant, some long episodes end early, keep ringing or run away.")
    caption = 'The most that 8 long episodes all survive, one change at a time. ">" marks a search that met no failure.'
    yield Picture(plots.plot_envelope(found), caption)
    if not study.plant.failed:
        yield "The plant has no `failed`, so any episode survives that neither rings nor runs away, whatever its error."


def learning_curve(study: Study) -> Iterator[Block]:
    if not (curve := getattr(study.model, "learning_curve", None)):
        raise ValueError(
            "The controller holds no record of its training. Only SIGNRL keeps one, and older files do not."
        )
    fines = ", less its fines for missed specs" if study.is_plant and study.plant.specs else ""
    caption = f"The return of the best controller so far, as training measured it{fines}."
    yield Picture(plots.plot_learning_curve(curve), caption)


def c_size(study: Study) -> Iterator[Block]:
    if isinstance(study.model, FunctionModel):
        raise ValueError("The controller is a Python function, which is not exported.")
    size = size_of(Description.of(study.model, frozen_copy(study.env), study.vec_normalize))
    constants = "weights or gains, scales and bounds" if size.is_whole else "parameters; the law is yours to write in C"
    rows = [["constants", size.constants, constants], ["state", size.state, "what is kept between samples"]]
    yield Table(["", "bytes", "holds"], rows)
    yield "Counted in the exported source, at 4 bytes a float. Machine code, the stack and the self-test are extra."


def reproduction(study: Study) -> Iterator[Block]:
    model = study.model
    rows = [["first seed of this report", str(study.seed)]]
    for label, each, _ in study.entrants:
        rows.append([label, _describe(each)])
    if hasattr(model, "num_timesteps"):
        rows.append(["training seed", "not set" if model.seed is None else str(model.seed)])
        rows.append(["training steps", cell(model.num_timesteps)])
    loop = describe_env(study.env)
    if study.is_plant:
        rows.append(["plant", "; ".join(f"{name} = {value}" for name, value in loop.fingerprint.items())])
    if loop.parts:
        rows.append(["wrappers", ", ".join(part.name for part in loop.parts)])
    versions = [f"Python {platform.python_version()}", *(f"{name} {_version(name)}" for name in _PACKAGES)]
    rows.append(["versions that made this page", ", ".join(versions)])
    rows.append(["machine", f"{platform.system()} {platform.machine()}"])
    yield Table(["item", "value"], rows)


def _describe(model: Any) -> str:
    if isinstance(model, FunctionModel):
        return f"the function {model.name}"
    kind = type(model.policy).__name__
    if hasattr(model, "num_timesteps"):
        kind = f"{type(model).__name__} with {kind}"
    if hasattr(model.policy, "lower"):
        controller, parameters = model.policy.lower()
        if controller.is_tuned:
            tuned = controller.tuned(parameters.weights[0])
            kind += ": " + "; ".join(f"{name} = {cell(value)}" for name, value in tuned.items())
    return kind


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


SECTIONS: dict[str, Callable[[Study], Iterator[Block]]] = {
    "Specs": specs,
    "Step response": step_response,
    "Load response": load_response,
    "Measures": measures,
    "Margins, Bode plot and poles": margins,
    "Envelope": envelope,
    "Learning curve": learning_curve,
    "Size of the C": c_size,
    "To reproduce": reproduction,
}
