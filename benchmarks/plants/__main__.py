"""
Default SIGNRL beside each plant's conventional controller: `python -m benchmarks.plants [NAME ...]`.

A cost is the mean over those of 200 held-out episodes that did not fail. Seconds leave out compiling.
"""

import argparse
import time

import numpy as np

from benchmarks.plants import NAMES, costs, load, mean_cost
from benchmarks.timing import table
from sb3_signrl import SIGNRL


def figure(cost):
    return f"{cost:,.0f}" if cost >= 1000 else f"{cost:.4g}"


def conventional_cell(module):
    if module.Conventional is None:
        return "none"
    episodes = costs(module.Conventional, module)
    n_failed = np.isnan(episodes).sum()
    return figure(mean_cost(episodes)) + (f" ({n_failed} failed)" if n_failed else "")


def trained_cells(module, policy, seeds):
    SIGNRL(policy, module.make_env(), seed=0).learn(max_generations=1)  # Compiles the plant.
    means = []
    failures = []
    steps = []
    seconds = []
    for seed in seeds:
        model = SIGNRL(policy, module.make_env(), seed=seed)
        began = time.perf_counter()
        model.learn()
        seconds.append(time.perf_counter() - began)
        steps.append(model.num_timesteps)
        episodes = costs(model, module)
        means.append(mean_cost(episodes))
        failures.append(np.isnan(episodes).sum())
    return (
        ", ".join(map(figure, means)),
        figure(np.median(means)),
        ", ".join(map(str, failures)),
        f"{np.median(steps) / 1e6:.1f}",
        f"{np.median(seconds):.1f}",
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plants", description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, metavar="NAME", help=f"of {', '.join(NAMES)}")
    parser.add_argument(
        "--seeds", nargs=2, type=int, default=(12_000, 12_005), metavar=("A", "B"), help="from A to B - 1"
    )
    parser.add_argument("--policy", default="MlpPolicy", choices=SIGNRL.policy_aliases)
    args = parser.parse_args()
    seeds = range(*args.seeds)
    if not seeds or seeds.start < 0:
        parser.error(f"--seeds is {seeds.start} {seeds.stop}. Give 0 <= A < B.")
    try:
        modules = {name: load(name) for name in args.names}
    except ValueError as error:
        parser.error(str(error))
    row = table("Plant", "Conventional", "SIGNRL, each seed", "Median", "Failed episodes", "M steps", "Seconds")
    for name, module in modules.items():
        row(name, conventional_cell(module), *trained_cells(module, args.policy, seeds))


if __name__ == "__main__":
    main()
