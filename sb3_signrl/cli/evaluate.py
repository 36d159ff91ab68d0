"""`signrl evaluate`."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from sb3_signrl.cli import common, values
from sb3_signrl.experiments import FRESH_SEED

SPEC_FAILED = 3  # The exit status. Errors have 1 and 2.


def evaluate(
    model: common.Model,
    env: common.Env = None,
    env_kwargs: common.EnvKwargs = None,
    statistics: common.Statistics = None,
    episodes: Annotated[int | None, Option(show_default="50 on a plant, otherwise 10")] = None,
    seed: Annotated[int, Option(help="Of the first episode.")] = FRESH_SEED,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
    plot: Annotated[Path | None, Option(help="Save a picture of states and actions here (the paper's Fig. 5).")] = None,
    animation: Annotated[Path | None, Option(help="Save a GIF of one episode here.")] = None,
    check: Annotated[bool, Option("--check", help="A plant's equilibrium, poles, and gains beside LQR's.")] = False,
    set_points: Annotated[
        list[str] | None, Option("--set-point", help="Check here, as in 1.5 or 1.5,20. Repeatable.")
    ] = None,
    envelope: Annotated[
        bool, Option("--envelope", help="The largest disturbance, delay, noise and parameter error survived.")
    ] = False,
    envelope_plot: Annotated[Path | None, Option(help="Save a picture of the envelope here.")] = None,
    baseline: Annotated[
        str | None, Option(help="A controller to set beside it: a second model, or FILE.py:NAME of a PID or function.")
    ] = None,
    without: common.Without = None,
    trusted: common.Trusted = False,
) -> None:
    """
    Measure a saved model on fresh episodes. On the cart-pole, these are the paper's three scenarios.

    A plant's specs are verified too, and the exit status is 3 if one fails.
    """
    from sb3_signrl import PlantEnv, analysis
    from sb3_signrl.analysis import plots
    from sb3_signrl.experiments.saved import load

    saved = load(model, env, values.key_values(env_kwargs), statistics, without or (), trusted)
    normalizer = saved.vec_normalize
    saved.check_plant(chosen=bool(env or env_kwargs))
    rival = load_baseline(baseline, trusted) if baseline else None
    for path in filter(None, (plot, animation, envelope_plot)):
        path.parent.mkdir(parents=True, exist_ok=True)
    reports, trajectories, last_env = play(saved, episodes, seed)
    result: dict[str, Any] = {"env": saved.env, "scenarios": reports}
    rivals_trajectories = None
    if rival is not None:
        result["baseline"], rivals_trajectories, _ = play(
            saved._replace(model=rival, vec_normalize=None), episodes, seed
        )
    verification = None
    if isinstance(last_env.unwrapped, PlantEnv) and last_env.unwrapped.plant.specs:
        verification = analysis.verify(saved.model, saved.make_env(), rival, seed, vec_normalize=normalizer)
        result["verification"] = _verification_data(verification)
    if tuned := getattr(saved.model, "tuned", None):
        result["tuned"] = tuned
    if plot:
        plots.plot_trajectories(trajectories, last_env, rivals_trajectories).savefig(plot)
    if animation:
        shown = list(_scenarios(saved, render_mode="rgb_array").values())[-1]
        plots.save_animation(saved.model, shown, animation, seed, normalizer)
    if check or set_points:
        points = [values.literal(point) for point in set_points] if set_points else None
        loops = analysis.check_closed_loop(saved.model, saved.make_env(), points, vec_normalize=normalizer)
        result["closed_loop"] = [
            {key: _listed(value) for key, value in vars(loop).items() if key != "linear"} for loop in loops
        ]
    if envelope or envelope_plot:
        margins = analysis.survival_envelope(saved.model, saved.make_env(), seed=seed, vec_normalize=normalizer)
        result["envelope"] = [margin._asdict() for margin in margins]
        if envelope_plot:
            plots.plot_envelope(margins).savefig(envelope_plot)
    if as_json:
        print(json.dumps(_for_json(result), indent=2))
    else:
        _show(result)
        if verification:
            print(verification)
    if verification and not verification.passed:
        raise Exit(SPEC_FAILED)


def load_baseline(text: str, trusted: bool = False) -> Any:
    """A controller from "FILE.py:NAME", or from the path of a model or a run."""
    from sb3_signrl.experiments import envs
    from sb3_signrl.experiments.saved import load
    from sb3_signrl.trained.loops import loop_of

    source, _, name = text.rpartition(":")
    if envs.names_a_file(text):
        raise ValueError(f"`--baseline` is {text!r}. Name the controller in that file, as in {text}:NAME.")
    if envs.names_a_file(source):
        controller = getattr(envs.import_source(source), name, None)
        if controller is None:
            raise ValueError(f"`--baseline` is {text!r}, but {source} has no {name!r}. Name a PID or a function in it.")
        return controller
    saved = load(Path(text), trusted=trusted)
    if saved.vec_normalize:
        saved.model.loop = loop_of(saved.model, saved.vec_normalize)  # So that they go wherever it does.
    return saved.model


def _verification_data(verification: Any) -> dict[str, Any]:
    rows = []
    for row in verification.rows:
        data = {key: getattr(row, key) for key in ("name", "unit", "limit", "worst", "ratio", "passed", "note")}
        rows.append(data | {"case": row.case.values, "seed": row.case.seed})
    result = {"passed": verification.passed, "n_cases": verification.n_cases, "rows": rows}
    if verification.baseline:
        result["baseline"] = _verification_data(verification.baseline)
    return result


def play(saved: Any, episodes: int | None, seed: int) -> tuple[dict[str, Any], Any, Any]:
    """A report on each scenario, and the trajectories and env of the last."""
    from sb3_signrl import PlantEnv, analysis

    reports = {}
    for name, env in _scenarios(saved).items():
        if episodes is None:
            episodes = 50 if isinstance(env.unwrapped, PlantEnv) else 10
        trajectories = analysis.record(saved.model, env, episodes, seed, saved.vec_normalize)
        reports[name] = analysis.summarize(trajectories, env)
    return reports, trajectories, env


def _scenarios(saved: Any, **kwargs: Any) -> dict[str, Any]:
    from sb3_signrl import analysis

    if not analysis.scenarios.has_scenarios(saved.env):
        return {"result": saved.make_env(**kwargs)}
    kwargs |= {key: value for key, value in saved.env_kwargs.items() if key != "max_episode_steps"}
    return {name: analysis.scenario_env(name, **kwargs) for name in analysis.SCENARIOS}


def show_reports(env: str, reports: dict[str, Any]) -> None:
    columns = {name: dict(report) for name, report in reports.items()}
    for column in columns.values():
        for signal, row in column.pop("signals", {}).items():
            column |= {f"{signal} {key}": value for key, value in row.items() if key != "unit"}
            if "unit" in row:
                column[f"{signal} steady_state_error [{row['unit']}]"] = column.pop(f"{signal} steady_state_error")
    common.show(env, columns)


def show_tuned(tuned: dict[str, Any] | None) -> None:
    if tuned:
        common.show("Tuned parameters", {"value": tuned})


def _show(result: dict[str, Any]) -> None:
    show_tuned(result.get("tuned"))
    columns = {}
    for name, report in result["scenarios"].items():
        columns[name] = report
        if "baseline" in result:
            columns["baseline" if name == "result" else f"{name}, baseline"] = result["baseline"][name]
    show_reports(result["env"], columns)
    for loop in result.get("closed_loop", ()):
        hidden = ("verdict", "notes", "too_coarse")
        shown = {key: value for key, value in loop.items() if key not in hidden and value not in (None, [])}
        common.show("Closed loop", {loop["verdict"]: shown})
        print(*loop["notes"], "", sep="\n")
    if margins := {f"{m['kind']}: {m['name']}": m for m in result.get("envelope", ())}:
        sizes = {key: _size(m["largest"], m["capped"]) for key, m in margins.items()}
        common.show("Envelope", {"largest survived": sizes, "in": {key: m["unit"] for key, m in margins.items()}})


def _size(largest: float, capped: bool) -> str:
    return "fails even without" if math.isnan(largest) else f"{'> ' * capped}{largest:.3g}"


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _for_json(value: Any) -> Any:
    """JSON has no infinity, NaN or complex numbers: they become null and [real, imaginary]."""
    if isinstance(value, dict):
        return {key: _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_for_json(item) for item in value]
    if isinstance(value, complex):
        return [value.real, value.imag]
    return None if isinstance(value, float) and not math.isfinite(value) else value
