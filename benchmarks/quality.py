"""
How good the trained policies are: `python -m benchmarks.quality [targets] [cartpole] [ablation] [lander] [ars]`.

Finished runs are kept in results/quality, so an interrupted suite resumes. Delete that folder after changing the swarm.
Defaults are tuned on seeds below 3000 and reported on seeds from 3000.
"""

import argparse
import contextlib
import warnings
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np

from benchmarks.timing import table
from sb3_signrl import PAPER_HYPERPARAMS, SIGNRL
from sb3_signrl.analysis import evaluate_scenarios, record
from sb3_signrl.experiments import FRESH_SEED, compare
from sb3_signrl.experiments.jobs import run_jobs
from sb3_signrl.machine import n_cores

OUT, CART_POLE = Path("results/quality"), "ContinuousCartPole-v0"

# Steps, seeds and the target for the median.
TASKS = {
    "CartPole-v1": (50_000, 20, 500),
    "Pendulum-v1": (2_000_000, 20, -170),
    "MountainCar-v0": (500_000, 20, -102),
    "MountainCarContinuous-v0": (500_000, 20, 97),
    "Acrobot-v1": (500_000, 20, -82),
    "LunarLanderContinuous-v3": (1_000_000, 5, 230),
    "Swimmer-v5": (1_000_000, 5, 340),
    "InvertedDoublePendulum-v5": (1_000_000, 5, 9100),
    "Hopper-v5": (3_000_000, 5, 2500),
}

# From the paper to the default, one change at a time; then the default with one mechanism removed or added.
LADDER = {
    "+ common starts, rescored bests": {"common_starts": True, "rescore": True, "selection": "champion"},
    "+ normalised observations": {"normalize_observations": True},
    "+ turbulence, wide start, less inertia": {
        "turbulence": 1.0,
        "initial_weights": "wide",
        "inertia": 0.05,
        "social": 1.4,
        "n_particles": 25,
    },
    "+ blended leader": {"blend_leader": True},
    "+ gains": {"adapt_gains": True},
    "+ centred outputs": {"centre_outputs": True},
    "+ more episodes with age": {"n_eval_episodes": None},
    "- personal bests": {"cognitive": 0.0},
    "+ cooling": {"cooling": True},
    "+ restarts = **default**": {"restarts": True},
}
REMOVALS = {
    "no common starts": {"common_starts": False},
    "no normalisation": {"normalize_observations": False},
    "no turbulence": {"turbulence": 0.0},
    "one leader": {"blend_leader": False},
    "no push from the worse half": {"constants": {"search.swarm.PUSH": 0.0}},
    "leads by return alone": {"constants": {"search.swarm.BY_RANK": 0.0}},
    "input scales that never narrow": {"constants": {"search.normalizer.NARROWEST": 1.0}},
    "no cooling": {"cooling": False},
    "no gains": {"adapt_gains": False},
    "gains at full rate for choices": {"constants": {"controllers.network.CHOICE_RATE": 1.0}},
    "no centring": {"centre_outputs": False},
    "one episode": {"n_eval_episodes": 1},
    "Glorot's start": {"initial_weights": "glorot"},
    "champion after one win": {"constants": {"search.contest.PROOF": 1e-9}},
    "no champion, cooling or restarts": {"selection": "leader"},
}
LANDER_REMOVALS = ("no push from the worse half", "leads by return alone", "input scales that never narrow")

# RL Zoo's ars.yml, as changes to `baselines.ARS_HYPERPARAMS`. For Swimmer it has no normalisation.
ZOO_ARS = {
    "Pendulum-v1": {},
    "MountainCar-v0": {"n_delta": 8},
    "Swimmer-v5": {
        "policy": "LinearPolicy",
        "learning_rate": 0.02,
        "delta_std": 0.01,
        "n_delta": 1,
        "zero_policy": True,
    },
}


def fastest_form(env):
    return f"signrl/{env}" if f"signrl/{env}" in gym.registry else env


def train(env, steps, seed, hyperparams, on_plant=False):
    """Scored on 100 fresh episodes of Gymnasium's own env, unless `on_plant`."""
    warnings.filterwarnings("ignore", "A generation takes")
    if hyperparams == "random search":
        # One generation that spends the whole budget, at five episodes for each candidate.
        size = steps // (5 * gym.spec(env).max_episode_steps)
        model = SIGNRL("MlpPolicy", fastest_form(env), seed=seed, n_particles=size, n_eval_episodes=5, n_threads=1)
        model.learn(max_generations=1)
    else:
        arguments = {name: value for name, value in hyperparams.items() if name != "constants"}
        with contextlib.ExitStack() as stack:
            for name, value in hyperparams.get("constants", {}).items():
                stack.enter_context(mock.patch(f"sb3_signrl.{name}", value))
            model = SIGNRL("MlpPolicy", gym.make(fastest_form(env)), seed=seed, n_threads=1, **arguments).learn(steps)
    if env != CART_POLE:
        return {
            "return": record(
                model, gym.make(fastest_form(env) if on_plant else env), 100, FRESH_SEED + 100 * seed
            ).returns.mean()
        }
    reports = evaluate_scenarios(model, seed=FRESH_SEED + 100 * seed)
    passed = all(report["completion_rate"] == 1 for report in reports.values())
    force = max(reports[name]["settled_rms_effort"] for name in ("long", "disturbed"))
    return {"passed": passed, "xi": reports["disturbed"]["log10_xi"], "force": force}


def runs(env, steps, seeds, **arguments):
    return [{"env": env, "steps": steps, "seed": seed, "hyperparams": {}, **arguments} for seed in seeds]


def execute(function, jobs, isolated=False):
    return run_jobs(function, jobs, OUT, n_cores(), isolated)


def targets(first):
    jobs = [job for env, (steps, n, _) in reversed(TASKS.items()) for job in runs(env, steps, range(first, first + n))]
    results, row = execute(train, jobs), table("Env", "Steps", "Target", "Median", "Met", "Every seed")
    for env, (steps, _, target) in TASKS.items():
        returns = sorted(result["return"] for result in results if result["env"] == env)
        median = np.median(returns)
        row(
            env,
            f"{steps:,}",
            target,
            f"{median:.1f}",
            "yes" if median >= target else "**no**",
            " ".join(f"{r:.0f}" for r in returns),
        )


def cartpole(first):
    row = table("Steps", "Agents that pass all three", "Median log10 ξ, disturbed", "Largest settled RMS force, N")
    for steps in (1_000_000, 3_000_000):
        results = execute(train, runs(CART_POLE, steps, range(first, first + 50)))
        passed, xi, force = ([result[key] for result in results] for key in ("passed", "xi", "force"))
        row(f"{steps:,}", f"{sum(passed)} of 50", f"{np.median(xi):.2f}", f"{max(force):.2g}")


def ablation(first):
    variants = {"random search": "random search", "the paper's algorithm": (settings := PAPER_HYPERPARAMS)}
    for name, change in LADDER.items():
        variants[name] = settings = settings | change
    variants |= REMOVALS
    budgets = {CART_POLE: 1_000_000} | {env: task[0] for env, task in TASKS.items() if fastest_form(env) != env}
    seeds = range(first, first + 100)
    jobs = [
        j
        for h in variants.values()
        for env, steps in budgets.items()
        for j in runs(env, steps, seeds, hyperparams=h, on_plant=True)
    ]
    results, row = iter(execute(train, jobs)), table("Variant", "Cart-pole, of 100", *list(budgets)[1:])
    for name in variants:
        passing, *others = ([next(results) for _ in seeds] for _ in budgets)
        ranked = (np.sort([run["return"] for run in group]) for group in others)
        cells = (f"{np.median(returns):.4g} ({returns[:10].mean():.0f})" for returns in ranked)
        passed = sum(run["passed"] and run["force"] < 0.1 for run in passing)
        row(name, f"{passed} ({np.median([run['xi'] for run in passing]):.1f})", *cells)


def lander(first):
    """Mechanisms that the small envs have no need of."""
    env, row = "LunarLanderContinuous-v3", table("Variant", "Median", "Every seed")
    for name in ("default", *LANDER_REMOVALS):
        jobs = runs(env, TASKS[env][0], range(first, first + 10), hyperparams=REMOVALS.get(name, {}))
        returns = sorted(result["return"] for result in execute(train, jobs))
        row(name, f"{np.median(returns):.0f}", " ".join(f"{r:.0f}" for r in returns))


def track(algo, env, steps, seed):
    """Both on Gymnasium's own env, so that the seconds compare."""
    settings = {"hyperparams": ZOO_ARS[env], "normalize": env != "Swimmer-v5"} if algo == "ars" else {}
    return compare.train_and_track(algo, env, steps, seed, **settings)


def ars(first):
    row = table("Env", "Algorithm", "Steps", "Return of each seed", "Seconds")
    for env in ZOO_ARS:
        steps = TASKS[env][0]
        jobs = [{"algo": a, "env": env, "steps": steps, "seed": first + k} for a in ("ars", "signrl") for k in range(3)]
        results = execute(track, jobs, isolated=True)
        for summary in compare.report(results, OUT / env):
            returns = " ".join(f"{run['return']:.0f}" for run in results if run["algo"] == summary["algo"])
            row(env, summary["algo"], f"{steps:,}", returns, f"{summary['seconds']:.0f}")


if __name__ == "__main__":
    suites = {suite.__name__: suite for suite in (cartpole, targets, ablation, lander, ars)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(suites))
    parser.add_argument("--first-seed", type=int, default=3000)
    options = parser.parse_args()
    for name in options.suites:
        suites[name](options.first_seed)
