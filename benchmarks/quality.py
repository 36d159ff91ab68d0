"""
How good the trained policies are: `python -m benchmarks.quality [cartpole] [classic] [physics] [ablation] [ars]`.

Finished runs are kept in results/quality, so an interrupted suite resumes. Delete that folder after changing the swarm.
Defaults are tuned on seeds below 12000 and reported on seeds from 12000.
"""

import argparse
import contextlib
import math
import warnings
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np

from benchmarks import plants
from benchmarks.timing import table
from sb3_signrl import PAPER_HYPERPARAMS, SIGNRL
from sb3_signrl.analysis import evaluate_scenarios, record
from sb3_signrl.experiments import FRESH_SEED, compare
from sb3_signrl.experiments.jobs import run_jobs
from sb3_signrl.machine import n_cores
from sb3_signrl.search.phases import SCHEDULES

OUT = Path("results/quality")
CART_POLE = "ContinuousCartPole-v0"

# The steps of a run.
CLASSIC = {
    "CartPole-v1": 50_000,
    "Pendulum-v1": 2_000_000,
    "MountainCar-v0": 500_000,
    "MountainCarContinuous-v0": 500_000,
    "Acrobot-v1": 500_000,
}
PHYSICS = {
    "Hopper-v5": 1_000_000,
    "Swimmer-v5": 1_000_000,
    "InvertedDoublePendulum-v5": 1_000_000,
    "LunarLanderContinuous-v3": 1_000_000,
    "Walker2d-v5": 2_000_000,
    "HalfCheetah-v5": 3_000_000,
}
ABLATION_ENVS = ("Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0")
ABLATION_PLANTS = {"hover": 1_000_000, "crazyflie": 7_500_000, "swing_up": 15_000_000}
SEEDS_PER_PLANT_SEED = 5


def in_every_phase(**constants):
    return {"attempt.SCHEDULES": {phase: one._replace(**constants) for phase, one in SCHEDULES.items()}}


def stir_independently(velocity, key, generation, free, std):
    noise = std * np.random.default_rng([key, generation]).standard_normal((len(velocity), len(free)))
    velocity[:, free] += np.stack([noise, -noise], axis=1).reshape(-1, len(free))[: len(velocity)]


# Each changes one thing. A name with a dot is within `sb3_signrl.search`, and any other is a hyperparameter.
VARIANTS = {
    "default": {},
    "the paper's algorithm": PAPER_HYPERPARAMS,
    "no linear starts": {"initial_weights": "wide"},
    "no restless start": {"survival.reward": lambda *_: 0.0},
    "no refining": in_every_phase(length=math.inf),
    "no whitening": {"whitening.FIRST_RATE": 0.0, "whitening.RATE": 0.0, "whitening.SLOWEST_RATE": 0.0},
    "no covariance": in_every_phase(covariance_rate=0.0),
    "no repulsion": in_every_phase(repulsion=0.0, pace=0.8),
    "a fixed pace": {"pace.RATE": 0.0},
    "no right angles": {"swarm.stir": stir_independently},
    "no searched limits": {"saturation.STRIDE": 0.0},
    "no step-size rule": {"attempt.STEP_SIZE_RATE": 0.0},
    "no hot spells": {"annealing.HOT_LENGTH": 1},
    "no restarts": {"restarts": False},
    "no hard starts": {"contest.FEWEST_FOR_OUTLIERS": math.inf},
    "matches that do not grow": {"contest.COST": 0.0},
    "no scales": {"adapt_gains": False},
    "no centring": {"centre_outputs": False},
    "one episode": {"n_eval_episodes": 1},
    "one leader": {"blend_leader": False},
    "no common starts": {"common_starts": False},
    "no normalisation": {"normalize_observations": False},
}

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


def trained(env, steps, seed, variant):
    warnings.filterwarnings("ignore", "A generation takes")
    hyperparams = {}
    with contextlib.ExitStack() as stack:
        for name, value in VARIANTS[variant].items():
            if "." in name:
                stack.enter_context(mock.patch(f"sb3_signrl.search.{name}", value))
            else:
                hyperparams[name] = value
        return SIGNRL("MlpPolicy", env, seed=seed, n_threads=1, **hyperparams).learn(steps)


def train(env, steps, seed, variant="default", on_twin=False):
    """An env is scored on 100 fresh episodes of Gymnasium's own form, unless `on_twin`."""
    if env in plants.NAMES:
        module = plants.load(env)
        costs = plants.costs(trained(module.make_env(), steps, seed, variant), module)
        return {"cost": plants.mean_cost(costs), "n_failed": int(np.isnan(costs).sum())}
    model = trained(gym.make(fastest_form(env)), steps, seed, variant)
    first_episode = FRESH_SEED + 100 * seed
    if env != CART_POLE:
        played = record(model, gym.make(fastest_form(env) if on_twin else env), 100, first_episode)
        return {"return": played.returns.mean()}
    reports = evaluate_scenarios(model, seed=first_episode)
    passed = all(report["completion_rate"] == 1 for report in reports.values())
    force = max(reports[name]["settled_rms_effort"] for name in ("long", "disturbed"))
    return {"passed": passed, "xi": reports["disturbed"]["log10_xi"], "force": force}


def train_all(budgets, n_seeds, options, variants=("default",), **arguments):
    """The results of each env and variant. Every env gets its first seed before any gets a second."""
    jobs = [
        {"env": env, "steps": steps, "seed": options.first_seed + k, "variant": variant, **arguments}
        for k in range(max(n_seeds.values(), default=0))
        for env, steps in budgets.items()
        for variant in variants
        if k < n_seeds[env]
    ]
    groups = {}
    for result in run_jobs(train, jobs, OUT, options.jobs, isolated=False):
        groups.setdefault((result["env"], result["variant"]), []).append(result)
    return groups


def return_table(budgets, n_seeds, options):
    budgets = {env: steps for env, steps in budgets.items() if not options.envs or env in options.envs}
    groups = train_all(budgets, dict.fromkeys(budgets, options.seeds or n_seeds), options)
    row = table("Env", "Steps", "Median", "Every seed")
    for (env, _), group in groups.items():
        returns = sorted(run["return"] for run in group)
        row(env, f"{budgets[env]:,}", f"{np.median(returns):.1f}", " ".join(f"{r:.0f}" for r in returns))


def classic(options):
    return_table(CLASSIC, 20, options)


def physics(options):
    return_table(PHYSICS, 3, options)


def cartpole(options):
    n = options.seeds or 50
    row = table("Steps", "Agents that pass all three", "Median log10 ξ, disturbed", "Largest settled RMS force, N")
    for steps in (1_000_000, 3_000_000):
        (group,) = train_all({CART_POLE: steps}, {CART_POLE: n}, options).values()
        passed, xi, force = ([run[key] for run in group] for key in ("passed", "xi", "force"))
        row(f"{steps:,}", f"{sum(passed)} of {n}", f"{np.median(xi):.2f}", f"{max(force):.2g}")


def ablation(options):
    n = options.seeds or 30
    budgets = {CART_POLE: 1_000_000} | {env: CLASSIC[env] for env in ABLATION_ENVS} | ABLATION_PLANTS
    seeds = dict.fromkeys(budgets, n) | dict.fromkeys(ABLATION_PLANTS, math.ceil(n / SEEDS_PER_PLANT_SEED))
    groups = train_all(budgets, seeds, options, options.variants, on_twin=True)
    row = table("Variant", f"Cart-pole, of {n}", *ABLATION_ENVS, *ABLATION_PLANTS)
    for variant in options.variants:
        row(variant, *(ablation_cell(groups[env, variant]) for env in budgets))


def ablation_cell(group):
    if "passed" in group[0]:
        n_quiet = sum(run["passed"] and run["force"] < 0.1 for run in group)
        return f"{n_quiet} ({np.median([run['xi'] for run in group]):.1f})"
    if "cost" in group[0]:
        n_failed = sum(run["n_failed"] for run in group)
        return f"{np.median([run['cost'] for run in group]):.4g}" + (f" ({n_failed} failed)" if n_failed else "")
    returns = np.sort([run["return"] for run in group])
    return f"{np.median(returns):.1f} ({returns[: math.ceil(len(returns) / 10)].mean():.0f})"


def track(algo, env, steps, seed):
    """Both on Gymnasium's own env, so that the seconds compare."""
    settings = {"hyperparams": ZOO_ARS[env], "normalize": env != "Swimmer-v5"} if algo == "ars" else {}
    return compare.train_and_track(algo, env, steps, seed, **settings)


def ars(options):
    first = options.first_seed
    row = table("Env", "Algorithm", "Steps", "Return of each seed", "Seconds")
    for env in ZOO_ARS:
        steps = (CLASSIC | PHYSICS)[env]
        jobs = [{"algo": a, "env": env, "steps": steps, "seed": first + k} for a in ("ars", "signrl") for k in range(3)]
        results = run_jobs(track, jobs, OUT, options.jobs, isolated=True)
        for summary in compare.report(results, OUT / env):
            returns = " ".join(f"{run['return']:.0f}" for run in results if run["algo"] == summary["algo"])
            row(env, summary["algo"], f"{steps:,}", returns, f"{summary['seconds']:.0f}")


if __name__ == "__main__":
    suites = {suite.__name__: suite for suite in (cartpole, classic, physics, ablation, ars)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", choices=list(suites))
    parser.add_argument("--first-seed", type=int, default=12_000)
    parser.add_argument("--seeds", type=int, help="how many, in place of each suite's own number")
    parser.add_argument("--envs", nargs="+", choices=[*CLASSIC, *PHYSICS], help="only these, in classic and physics")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS), help="of the ablation")
    parser.add_argument("--jobs", type=int, default=n_cores(), help="processes")
    options = parser.parse_args()
    for name in options.suites or suites:
        suites[name](options)
