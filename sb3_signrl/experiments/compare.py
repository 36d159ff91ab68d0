"""Several algorithms on one env, at equal steps, over several seeds."""

import contextlib
import hashlib
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sb3_signrl import baselines
from sb3_signrl.analysis import passes_scenarios, plots, record
from sb3_signrl.analysis.metrics import bootstrap_median
from sb3_signrl.analysis.scenarios import has_scenarios
from sb3_signrl.experiments import FRESH_SEED, envs, sources
from sb3_signrl.experiments.jobs import Meter, grouped, run_jobs, write_csv
from sb3_signrl.experiments.runs import Run
from sb3_signrl.loop.describing import describe_env
from signrl_envs.ranges import check_count

_POINTS = 20


def train_and_track(algo: str, env: str, steps: int, seed: int, source: str = "", **settings: Any) -> dict[str, Any]:
    """
    One run, with a curve of (steps, seconds, return). Evaluation is not timed.

    :param source: A digest of the env's code and plant, which tells this job from one that was run before an edit.
    """
    torch.set_num_threads(1)  # Faster than more, at these sizes.
    warnings.filterwarnings("ignore", "A generation takes")  # It would speak of one stretch between evaluations.
    run = Run(env, algo, steps, seed, **settings)
    meter = Meter()
    test_env = envs.make_env(env, **run.env_kwargs)
    tested = has_scenarios(env) and not run.env_kwargs
    curve = []
    passed_at = None
    with contextlib.closing(run.make_vec_env()) as venv:
        with meter.running():
            model = run.make_model(venv)
        for k in range(1, _POINTS + 1):  # Closer together at first, where learning is fastest.
            if (due := math.ceil(steps * (k / _POINTS) ** 2) - model.num_timesteps) > 0:
                with meter.running():
                    model.learn(due, reset_num_timesteps=False)
            score = record(model, test_env, 100 if k == _POINTS else 5, FRESH_SEED).returns.mean()
            curve.append((int(model.num_timesteps), meter.seconds, float(score)))
            if tested and passed_at is None and passes_scenarios(model, seed=FRESH_SEED):
                passed_at = curve[-1][:2]
    result = {"curve": curve, "return": curve[-1][2], **vars(meter)}
    if tested:
        result["steps_to_pass"], result["seconds_to_pass"] = passed_at or (math.inf, math.inf)
        result["passes_at_end"] = passes_scenarios(model, seed=FRESH_SEED)
    return result


def compare(
    env: str,
    out: str | Path,
    steps: int = 500_000,
    n_seeds: int = 5,
    algorithms: Sequence[str] = baselines.ALGORITHMS,
    env_kwargs: Mapping[str, Any] | None = None,
    n_jobs: int = 1,
) -> list[dict[str, Any]]:
    """
    Train each algorithm on each seed, and return a row of medians for each. Every run has a process of its own,
    so a script needs the usual `if __name__ == "__main__"` guard.

    :param env: An id, or "file.py:name".
    :param out: Gets summary.csv, runs.csv, curves.csv and curves.png. Runs already finished there are reused.
    :param n_jobs: Runs at a time. Times are comparable only while each has a core to itself.
    """
    check_count("n_seeds", n_seeds)
    check_count("steps", steps)
    for algorithm in algorithms:
        baselines.algorithm_class(algorithm)
    env = envs.absolute(env)
    with envs.make_env(env, **(env_kwargs or {})) as made:
        fingerprint = describe_env(made).fingerprint
    source = hashlib.sha256(f"{sources.digest(env)} {fingerprint}".encode()).hexdigest()
    shared = {"env": env, "steps": steps, "source": source, "env_kwargs": dict(env_kwargs or {})}
    jobs = [{"algo": algorithm, "seed": seed, **shared} for seed in range(n_seeds) for algorithm in algorithms]
    return report(run_jobs(train_and_track, jobs, Path(out), n_jobs), Path(out))


def report(results: Sequence[dict[str, Any]], out: Path) -> list[dict[str, Any]]:
    """Write the tables and the picture for runs of `train_and_track` on one env."""
    groups = grouped(results, "algo")
    summary = []
    for algo, runs in groups.items():
        row: dict[str, Any] = {"algo": algo, "runs": len(runs)}
        row["return"], row["return_low"], row["return_high"] = bootstrap_median([run["return"] for run in runs])
        # A run that never passes counts as infinitely late.
        for key in ("seconds", "cpu_seconds", "peak_mb", "steps_to_pass", "seconds_to_pass"):
            if key in runs[0]:
                row[key] = float(np.median([run[key] for run in runs]))
        if "steps_to_pass" in row:
            row["never_passed"] = sum(run["steps_to_pass"] == math.inf for run in runs)
            row["pass_at_end"] = sum(run["passes_at_end"] for run in runs)
        summary.append(row)
    write_csv(out / "summary.csv", summary)
    write_csv(out / "runs.csv", results, hidden=("curve", "source", "env_kwargs", "hyperparams"))
    points = [
        {"algo": run["algo"], "seed": run["seed"], "steps": steps, "seconds": seconds, "return": score}
        for run in results
        for steps, seconds, score in run["curve"]
    ]
    write_csv(out / "curves.csv", points)
    figure, axes = plots.panels(1, 2, width=4.6, height=3.4, sharey=True)
    plots.plot_curves(axes[0], {algo: [run["curve"] for run in runs] for algo, runs in groups.items()})
    figure.suptitle(f"{results[0]['env'].rpartition(':')[2]}: median and quartiles", parse_math=False)
    figure.savefig(out / "curves.png")
    return summary
