"""The experiments of Zambrano-Gutierrez et al., "SIGNRL: A Population-based Reinforcement Learning Method"."""

import math
import re
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.logger import KVWriter, Logger

from sb3_signrl.analysis import SCENARIOS, metrics, plots, record, scenario_env
from sb3_signrl.analysis.scenarios import TABLE_II_WEIGHTS
from sb3_signrl.experiments import FRESH_SEED
from sb3_signrl.experiments.jobs import grouped, run_jobs, write_csv
from sb3_signrl.search.settings import PAPER_HYPERPARAMS
from sb3_signrl.signrl import SIGNRL
from signrl_envs.ranges import check_count

AUTHORS_START = (-0.03742824, -0.02316945, 0.0148571, 0.0296055)
"""Their code began every training episode here."""

VARIANTS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "printed": (PAPER_HYPERPARAMS, {}),
    "as run": (PAPER_HYPERPARAMS | {"initial_weights": "unit_interval"}, {"start": AUTHORS_START, "theta_max": 0.21}),
    "default": ({}, {}),
}
"""Hyperparameters, and arguments of the training env."""

# Counts and medians of the paper's Table II, and the level that its Fig. 3 reaches.
PUBLISHED = {
    "variant": "published",
    "agents": 50,
    "final_return": 207.0,
    "short_finish_all": 50,
    "long_finish_all": 38,
    "disturbed_finish_all": 32,
    "short_finish_most": 50,
    "long_finish_most": 40,
    "disturbed_finish_most": 36,
    "short_table_log_xi": -4.274,
    "long_table_log_xi": -3.168,
    "disturbed_table_log_xi": -3.27,
}


class _Curves(KVWriter):
    def __init__(self) -> None:
        self.points: list[tuple[float, float]] = []

    def write(self, values: dict[str, Any], excluded: dict[str, Any], step: int = 0) -> None:
        self.points.append((values["swarm/best_return"], values["swarm/best_average_return"]))


def _train(variant: str, seed: int, generations: int) -> tuple[SIGNRL, _Curves]:
    hyperparams, env_kwargs = VARIANTS[variant]
    # One episode a generation, as in the paper, so that all variants have its budget.
    hyperparams = {**hyperparams, "n_eval_episodes": 1}
    model = SIGNRL("MlpPolicy", gym.make("ContinuousCartPole-v0", **env_kwargs), seed=seed, n_threads=1, **hyperparams)
    curves = _Curves()
    model.set_logger(Logger(None, [curves]))
    return model.learn(max_generations=generations, log_interval=1), curves


def train_and_score(variant: str, seed: int, generations: int) -> dict[str, Any]:
    model, curves = _train(variant, seed, generations)
    return {"curves": curves.points, **score(model)}


def score(model: Any) -> dict[str, float]:
    """A row of Table II: 50 episodes of each scenario."""
    row = {}
    for name in SCENARIOS:
        trajectories = record(model, scenario_env(name), 50, seed=FRESH_SEED)
        signals = trajectories.states[..., 0], trajectories.states[..., 2]
        row[f"{name}_log_xi"] = math.log10(metrics.xi(signals))
        row[f"{name}_table_log_xi"] = math.log10(metrics.xi(signals, TABLE_II_WEIGHTS))
        row[f"{name}_percent"] = 100 * float(trajectories.survived.mean())
    return row


def authors_agent(weights: np.ndarray) -> SIGNRL:
    """A model with 121 weights in the order of Eq. 4, whose first matrix is torch's transposed."""
    model = SIGNRL("MlpPolicy", "ContinuousCartPole-v0", **PAPER_HYPERPARAMS)
    model.policy.load_from_vector(np.concatenate([weights[:80].reshape(4, 20).T.ravel(), weights[80:]]))
    return model


def read_weights(folder: Path) -> dict[int, np.ndarray]:
    """The authors' W_Cartpole_K.txt files, in the folder or below it, by K."""
    agents = {}
    for file in sorted(folder.rglob("W_Cartpole_*.txt")):
        if not (number := re.fullmatch(r"W_Cartpole_(\d+)", file.stem)):
            continue
        try:
            weights = np.array(file.read_text(encoding="utf-8-sig").split(), dtype=float)
        except ValueError as error:
            raise ValueError(
                f"{str(file)!r}: {error}. It must be UTF-8 text, one number a line, with a decimal point."
            ) from None
        n_finite = np.isfinite(weights).sum()
        if not n_finite == len(weights) == 121:
            raise ValueError(f"{str(file)!r} has {n_finite} finite numbers of {len(weights)}. It must have 121.")
        if int(number[1]) in agents:
            raise ValueError(f"{str(folder)!r} holds {file.name} twice. Give one folder, such as Train_Results.")
        agents[int(number[1])] = weights
    if not agents:
        raise FileNotFoundError(f"{str(folder)!r} has no W_Cartpole_K.txt. Give the authors' Train_Results folder.")
    return dict(sorted(agents.items()))


def reproduce(
    out: str | Path, n_runs: int = 50, generations: int = 500, weights: str | Path | None = None, n_jobs: int = 1
) -> list[dict[str, Any]]:
    """
    Write Fig. 3, 4 and 5 and Table II for each variant, and return a summary beside the published one.

    :param weights: A folder of the authors' own agents, to score instead of training any.
    """
    check_count("runs", n_runs)
    check_count("generations", generations)
    out = Path(out)
    if weights is None:
        jobs = [
            {"variant": name, "seed": seed, "generations": generations} for name in VARIANTS for seed in range(n_runs)
        ]
        rows = run_jobs(train_and_score, jobs, out, n_jobs, isolated=False)
        _plot_training(rows, out)
    else:
        agents = read_weights(Path(weights))
        rows = [{"variant": "authors", "seed": k, **score(authors_agent(agent))} for k, agent in agents.items()]
    write_csv(out / "table2.csv", rows, hidden=["curves"])

    summary = []
    for variant, group in grouped(rows, "variant").items():
        summary.append(_summarize(group))
        best = min(group, key=lambda row: (-row["disturbed_percent"], row["disturbed_log_xi"]))["seed"]
        model = _train(variant, best, generations)[0] if weights is None else authors_agent(agents[best])
        _plot_disturbed(model, variant, out / f"fig5_{variant.replace(' ', '_')}")
    summary.append(PUBLISHED)
    write_csv(out / "summary.csv", summary)
    return summary


def _summarize(group: list[dict[str, Any]]) -> dict[str, Any]:
    row = {"variant": group[0]["variant"], "agents": len(group)}
    if "curves" in group[0]:
        row["final_return"] = float(np.median([run["curves"][-1][0] for run in group]))
    row |= {f"{name}_finish_all": sum(run[f"{name}_percent"] == 100 for run in group) for name in SCENARIOS}
    row |= {f"{name}_finish_most": sum(run[f"{name}_percent"] > 50 for run in group) for name in SCENARIOS}
    for key in (f"{name}_{scale}" for scale in ("table_log_xi", "log_xi") for name in SCENARIOS):
        row[key] = float(np.median([run[key] for run in group]))
    return row


def _plot_training(rows: list[dict[str, Any]], out: Path) -> None:
    for column, (name, label) in enumerate((("fig3", "best return"), ("fig4", "best average return (Eq. 9)"))):
        figure, axes = plots.panels(1, len(VARIANTS), width=3.4, height=3.0, sharey=True)
        table: dict[str, np.ndarray] = {}
        for ax, variant in zip(axes[0], VARIANTS, strict=True):
            runs = np.array([row["curves"] for row in rows if row["variant"] == variant])[..., column]
            generation = np.arange(1, runs.shape[1] + 1)
            ax.plot(generation, runs.T, color="0.8", linewidth=0.3, zorder=0)
            plots.plot_band(ax, generation, runs, "median and quartiles")
            ax.axhline(PUBLISHED["final_return"], color="C3", linestyle="--", linewidth=1, label="the paper's 207")
            ax.set(title=variant, xlabel="generation")
            table |= {f"{variant} {seed}": run for seed, run in enumerate(runs)}
        axes[0, 0].set_ylabel(label)
        axes[0, 0].legend(loc="lower right")
        figure.savefig(out / f"{name}.png")
        lines = [{"generation": g} | {key: run[g - 1] for key, run in table.items()} for g in generation]
        write_csv(out / f"{name}.csv", lines)


def _plot_disturbed(model: SIGNRL, variant: str, stem: Path) -> None:
    env = scenario_env("disturbed")
    trajectories = record(model, env, 50, seed=FRESH_SEED)
    figure = plots.plot_trajectories(trajectories, env)
    figure.supxlabel(f"The best agent, {variant}: 50 disturbed episodes")
    figure.savefig(stem.with_suffix(".png"))
    columns = np.dstack([trajectories.states[:, :-1, ::2], trajectories.actions, trajectories.disturbances])
    names = ("x", "theta", "force", "disturbance")
    rows = [
        {"episode": k, "step": step, **dict(zip(names, values, strict=True))}
        for k, length in enumerate(trajectories.lengths)
        for step, values in enumerate(columns[k, :length].tolist())
    ]
    write_csv(stem.with_suffix(".csv"), rows)
