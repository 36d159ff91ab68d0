"""The experiments of Martínez and Rendón, "Implementation and Evaluation of Advantage Actor-Critic Algorithm"."""

import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3 import A2C
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_signrl.analysis import plots
from sb3_signrl.baselines import paper_a2c_hyperparams
from sb3_signrl.checks import check_choice, check_number
from sb3_signrl.experiments import FRESH_SEED, envs
from sb3_signrl.experiments.jobs import Meter, run_jobs, write_csv
from signrl_envs.ranges import check_count

_ENV = "sb3_signrl.experiments.cartpole_v0:make"
SETTINGS = ("figure", "vec_env", "learning_rate")
EPOCH = 1000
"""Vector steps. The paper does not define an epoch; the notebook that its code follows tests this often."""


class Experiment(NamedTuple):
    n_envs: int
    units: int
    epochs: int
    published_rewards: tuple[int, ...]
    published_seconds: int


EXPERIMENTS = {
    12: Experiment(16, 256, 20, (186, 200, 112, 134), 136),
    13: Experiment(16, 256, 40, (200, 171, 200, 200), 274),
    14: Experiment(32, 256, 20, (110, 200, 200, 200), 160),
    15: Experiment(16, 512, 20, (98, 200, 200, 86), 126),
}
"""By the number of the paper's figure."""


def label(run: dict[str, Any]) -> str:
    return f"{run['vec_env']}, rate {run['learning_rate']:g}"


def train(figure: int, vec_env: str, learning_rate: float, seed: int, epoch: int) -> dict[str, Any]:
    """The mean reward of ten sampled episodes after each epoch. As in the paper, those tests are timed too."""
    torch.set_num_threads(1)
    experiment = EXPERIMENTS[figure]
    hyperparams = paper_a2c_hyperparams(experiment.units, learning_rate)
    meter = Meter()
    rewards = []
    test_env = envs.make_vec_env(_ENV, {})
    test_env.seed(FRESH_SEED + seed)
    with meter.running():
        venv = envs.make_vec_env(_ENV, {}, experiment.n_envs, vec_env)
        model = A2C("MlpPolicy", venv, seed=seed, device="cpu", **hyperparams)
    with contextlib.closing(venv):
        for _ in range(experiment.epochs):
            with meter.running():
                model.learn(epoch * experiment.n_envs, reset_num_timesteps=False)
                rewards.append(float(np.mean(evaluate_policy(model, test_env, 10, deterministic=False)[0])))
    return {"rewards": rewards, **vars(meter)}


def reproduce(
    out: str | Path,
    n_runs: int = 4,
    vec_envs: Sequence[str] = ("dummy", "subproc"),
    learning_rates: Sequence[float] = (3e-4,),
    figures: Sequence[int] = tuple(EXPERIMENTS),
    epoch: int = EPOCH,
    n_jobs: int = 1,
) -> list[dict[str, Any]]:
    """Write Fig. 12-15 with their data, and return a row for each experiment and setting beside the paper's figures."""
    check_count("runs", n_runs)
    check_count("epoch", epoch)
    out = Path(out)
    jobs = []
    for figure, vec_env, rate in itertools.product(figures, vec_envs, learning_rates):
        check_choice("figure", figure, EXPERIMENTS)
        check_choice("vec_env", vec_env, ("dummy", "subproc"))
        check_number("learning_rate", rate)
        setting = {"figure": figure, "vec_env": vec_env, "learning_rate": rate}
        jobs += [setting | {"seed": seed, "epoch": epoch} for seed in range(n_runs)]
    results = run_jobs(train, jobs, out, n_jobs)

    summary = []
    for runs in itertools.batched(results, n_runs, strict=True):
        row = {name: runs[0][name] for name in SETTINGS}
        experiment = EXPERIMENTS[row["figure"]]
        row["final_rewards"] = " ".join(f"{run['rewards'][-1]:.0f}" for run in runs)
        row["published_rewards"] = " ".join(map(str, experiment.published_rewards))
        row |= {key: float(np.mean([run[key] for run in runs])) for key in ("seconds", "cpu_seconds", "peak_mb")}
        summary.append(row | {"published_seconds": experiment.published_seconds})
    write_csv(out / "summary.csv", summary)
    for figure in figures:
        _plot(figure, [run for run in results if run["figure"] == figure], n_runs, out)
    return summary


def _plot(number: int, runs: list[dict[str, Any]], n_runs: int, out: Path) -> None:
    experiment = EXPERIMENTS[number]
    figure, axes = plots.panels(1, n_runs, width=max(2.7, 6 / n_runs), height=3.0, sharey=True)
    for run in runs:
        style = "-" if run["vec_env"] == "dummy" else ":"
        axes[0, run["seed"]].plot(range(1, experiment.epochs + 1), run["rewards"], style, label=label(run))
    for seed, ax in enumerate(axes[0]):
        ax.set(title=f"seed {seed}", xlabel="epoch", ylim=(0, 210), xticks=range(0, experiment.epochs + 1, 10))
    axes[0, 0].set_ylabel("test reward")
    axes[0, 0].legend(loc="lower right", fontsize="small")
    figure.suptitle(f"Fig. {number}: {experiment.n_envs} envs, {experiment.units} units, {experiment.epochs} epochs")
    figure.savefig(out / f"fig{number}.png")
    keys = ("vec_env", "learning_rate", "seed")
    rows = [
        {key: run[key] for key in keys} | {"epoch": k, "reward": r}
        for run in runs
        for k, r in enumerate(run["rewards"], 1)
    ]
    write_csv(out / f"fig{number}.csv", rows)
