"""
Steps to come within 5% of the best known cost: `python -m benchmarks.peers [NAME ...] [--cache FILE]`.

Default SIGNRL races four evolution strategies, which train a linear and an MLP policy on our kernel by ask and tell.
Each peer tries three initial step sizes with each policy, and its best median counts. SIGNRL gets one try.
The incumbent is checked after every 25% more steps, on 200 held-out episodes that are not counted. None may fail.
A peer's incumbent is the mean of its distribution. Delete the cache after changing a plant or a peer's settings.
"""

import argparse
import functools
import itertools
import json
import math
import statistics
import sys
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import cmaes
import numpy as np
from scipy.stats import rankdata

from benchmarks.plants import FIRST_SEED, N_EPISODES, costs, load
from benchmarks.timing import table
from sb3_signrl import SIGNRL
from sb3_signrl.controllers.base import Parameters
from sb3_signrl.policies import LinearPolicy, MlpPolicy
from sb3_signrl.rollout.base import Jobs, Rules
from sb3_signrl.rollout.compiled import CompiledBackend
from sb3_signrl.rollout.scene import describe

MARGIN = 1.05
FIRST_CHECK = 10_000
CHECK_RATIO = 1.25
MAX_CMA_SECONDS = 30  # For full CMA-ES on the MLP, which decomposes a matrix of every pair of weights each generation.
POLICIES = {"linear": LinearPolicy, "MLP": MlpPolicy}
STEP_SIZES = (0.1, 0.02, 0.5)  # No one serves all: linear plants want a small one, and the swing-up a large one.
PGPE_POPULATION = 32


class Task(NamedTuple):
    """The peers' inputs are (observation - operating_point) / magnitudes, which an engineer would know."""

    best_known: float | None  # None where the conventional controller is the optimum, and is measured.
    magnitudes: list[float] | float
    operating_point: list[float] | float = 0.0


TASKS = {
    "hover": Task(9.54, magnitudes=0.3),
    "crazyflie": Task(16.9, magnitudes=[0.3] * 3 + [0.6] * 3 + [0.15] * 3 + [2.0] * 3 + [0.1] * 4),
    "swing_up": Task(3.30, magnitudes=[0.5, 1.5, 0.7, 0.7, 4.0]),
    "planar_quadrotor": Task(1.62, magnitudes=[0.3] + [1.0] * 7),
    "reactor": Task(0.56, magnitudes=[2.0, 2.0, 1.0], operating_point=[350.0, 0.0, 0.0]),
    "lq_6x2": Task(None, magnitudes=0.6),
    "lq_10x3": Task(None, magnitudes=0.6),
}


class Outcome(NamedTuple):
    steps: float  # To the target, or the limit if the run did not get there.
    reached: bool
    timed_out: bool = False

    def __str__(self):
        return f"{'' if self.reached else '>'}{self.steps / 1e6:.3g}{'†' if self.timed_out else ''}"


class Setup(NamedTuple):
    step_size: float
    policy: str
    peer: str


class Cmaes:
    """A strategy of the cmaes library, with its default population."""

    def __init__(self, name, mean, step_size, seed):
        self.strategy = getattr(cmaes, name)(mean, step_size, seed=seed)

    def ask(self):
        return np.array([self.strategy.ask() for _ in range(self.strategy.population_size)])

    def tell(self, candidates, mean_costs):
        self.strategy.tell(list(zip(candidates, mean_costs, strict=True)))

    def mean(self):
        return self.strategy.mean

    def is_spent(self):
        return self.strategy.should_stop()


class Evosax:
    """A strategy of evosax, with its default parameters."""

    def __init__(self, name, mean, step_size, seed):
        import jax  # Slow, and not needed when every result is cached.

        self.strategy = _evosax_strategy(name, len(mean))
        self.params = self.strategy.default_params.replace(std_init=step_size)
        self.rng = np.random.default_rng(seed)
        self.state = self.strategy.init(jax.random.PRNGKey(seed), mean, self.params)

    def ask(self):
        candidates, self.state = self.strategy.ask(self._key(), self.state, self.params)
        return np.asarray(candidates)

    def tell(self, candidates, mean_costs):
        # Both strategies use only ranks. In JAX's float32, the penalty for a failure would hide the other costs.
        ranks = rankdata(mean_costs, method="ordinal").astype(np.float32)
        self.state, _ = self.strategy.tell(self._key(), candidates, ranks, self.state, self.params)

    def mean(self):
        return np.asarray(self.state.mean)

    def is_spent(self):
        parts = [np.asarray(getattr(self.state, name, 1.0)) for name in ("mean", "std", "D")]
        return not all(np.isfinite(part).all() for part in parts) or np.asarray(self.state.std).max() < 1e-6

    def _key(self):
        return self.rng.integers(2**32, size=2, dtype=np.uint32)


@functools.cache  # JAX compiles each instance anew.
def _evosax_strategy(name, n_weights):
    from evosax import algorithms

    # evosax has no default population. CR-FM-NES gets that of CMA-ES, rounded up to whole mirrored pairs.
    n_pairs = math.ceil((4 + int(3 * math.log(n_weights))) / 2)
    population = PGPE_POPULATION if name == "PGPE" else 2 * n_pairs
    return getattr(algorithms, name)(population, np.zeros(n_weights, np.float32))


PEERS = {
    "CMA-ES": functools.partial(Cmaes, "CMA"),
    "Sep-CMA-ES": functools.partial(Cmaes, "SepCMA"),
    "CR-FM-NES": functools.partial(Evosax, "CR_FM_NES"),
    "PGPE": functools.partial(Evosax, "PGPE"),
}


class Problem:
    """A plant and a policy on the kernel, as a function of the weights."""

    def __init__(self, name, policy):
        env = load(name).make_env()
        self.task = TASKS[name]
        self.controller = POLICIES[policy](env.observation_space, env.action_space).lower().controller
        self.backend = CompiledBackend(describe(env), self.controller, Rules())

    def first_weights(self, rng):
        """Zeros, but for a hidden layer's matrix, which is random so that its units differ."""
        weights = np.zeros(sum(tensor.origin.size for tensor in self.controller.tensors(glorot=False)))
        for matrix, _ in self.controller.layers(weights)[:-1]:
            matrix[...] = rng.normal(0, 1 / math.sqrt(matrix.shape[1]), matrix.shape)
        return weights

    def play(self, candidates, seeds):
        """Each candidate's mean cost on the same seeds, with the penalties for failure, and the steps taken in all."""
        shape = (len(candidates), self.controller.n_inputs)
        parameters = Parameters(
            weights=np.array(candidates, np.float32),
            mean=np.full(shape, self.task.operating_point),
            input_scale=1 / np.full(shape, self.task.magnitudes),
        )
        which = np.repeat(np.arange(len(candidates)), len(seeds))
        episodes = self.backend.run(parameters, Jobs.unmarked(which, np.tile(seeds, len(candidates))))
        mean_costs = -episodes.totals.reshape(len(candidates), -1).mean(axis=1)
        return np.nan_to_num(mean_costs, nan=np.finfo(float).max), int(episodes.lengths.sum())

    def held_out_cost(self, weights):
        """The penalty for one failed episode puts this far above any target."""
        mean_costs, _ = self.play([weights], FIRST_SEED + np.arange(N_EPISODES))
        return mean_costs[0]


@functools.cache
def target(name):
    module = load(name)
    return MARGIN * (TASKS[name].best_known or costs(module.Conventional, module).mean())


def checks(limit):
    """The step counts at which the incumbent is checked."""
    steps = FIRST_CHECK
    while steps < limit:
        yield math.ceil(steps)
        steps *= CHECK_RATIO
    yield math.ceil(limit)


def run_peer(name, setup, seed, n_episodes, limit):
    """A strategy that has converged or broken down starts again, and its steps go on counting."""
    problem = Problem(name, setup.policy)
    rng = np.random.default_rng(seed)

    def start():
        return PEERS[setup.peer](problem.first_weights(rng), setup.step_size, int(rng.integers(2**31)))

    strategy = start()
    is_slow = setup.peer == "CMA-ES" and setup.policy == "MLP"
    deadline = time.perf_counter() + MAX_CMA_SECONDS if is_slow else math.inf
    steps = 0
    for check in checks(limit):
        while steps < check and time.perf_counter() < deadline:
            if strategy.is_spent():
                strategy = start()
            candidates = strategy.ask()
            seeds = rng.integers(FIRST_SEED + N_EPISODES, 2**31, n_episodes)
            mean_costs, taken = problem.play(candidates, seeds)
            strategy.tell(candidates, mean_costs)
            steps += taken
        if problem.held_out_cost(strategy.mean()) <= target(name):
            return Outcome(steps, reached=True)
        if steps < check:
            return Outcome(limit, reached=False, timed_out=True)
    return Outcome(limit, reached=False)


def run_signrl(name, policy, seed, limit):
    module = load(name)
    model = SIGNRL(policy, module.make_env(), seed=seed)
    for check in checks(limit):
        if model.num_timesteps >= check:
            continue
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Each call is short, by design.
            model.learn(check - model.num_timesteps, reset_num_timesteps=False)
        if costs(model, module).mean() <= target(name):  # NaN if an episode failed.
            return Outcome(model.num_timesteps, reached=True)
    return Outcome(limit, reached=False)


def median(outcomes):
    """It is a lower bound if a run at or below the middle did not get there."""
    lower_half = sorted(outcomes)[: len(outcomes) // 2 + 1]
    return Outcome(
        steps=statistics.median(outcome.steps for outcome in outcomes),
        reached=all(outcome.reached for outcome in lower_half),
        timed_out=any(outcome.timed_out for outcome in lower_half),
    )


class Cache:
    """The peers' outcomes, written to a JSON file as they come in."""

    def __init__(self, path):
        self.path = path
        self.outcomes = self._read()

    def get(self, key, limit):
        """None if the run is missing, or was stopped short of this limit."""
        if key not in self.outcomes:
            return None
        outcome = Outcome(**self.outcomes[key])
        if outcome.reached:
            return outcome
        return outcome._replace(steps=limit) if outcome.steps >= limit else None

    def put(self, key, outcome):
        self.outcomes = self.outcomes | self._read() | {key: outcome._asdict()}
        if self.path:
            draft = self.path.with_name(self.path.name + ".part")
            draft.write_text(json.dumps(self.outcomes, indent=1))
            draft.replace(self.path)

    def _read(self):
        return json.loads(self.path.read_text()) if self.path and self.path.exists() else {}


def peer_median(name, setup, limit, args, cache):
    outcomes = []
    for seed in range(*args.seeds):
        key = (
            f"{name}, {setup.peer}, {setup.policy}, step size {setup.step_size}, {args.episodes} episodes, seed {seed}"
        )
        outcome = cache.get(key, limit)
        if outcome is None:
            outcome = run_peer(name, setup, seed, args.episodes, limit)
            cache.put(key, outcome)
            print(f"{key}: {outcome}", file=sys.stderr, flush=True)
        outcomes.append(outcome)
        misses = [outcome for outcome in outcomes if not outcome.reached]
        if len(misses) > len(range(*args.seeds)) // 2:  # The other seeds cannot change the median.
            return median(misses)
    return median(outcomes)


def race_peers(name, args, cache):
    """Each peer's best median, and the setup that gave it."""
    entries = {peer: [] for peer in PEERS}
    limit = args.cap
    for setup in itertools.starmap(Setup, itertools.product(STEP_SIZES, POLICIES, PEERS)):
        outcome = peer_median(name, setup, limit, args, cache)
        entries[setup.peer].append((outcome, setup))
        if outcome.reached:
            limit = min(limit, outcome.steps)
    return [min(own, key=_order) for own in entries.values()]


def _order(entry):
    outcome, _ = entry
    return not outcome.reached, outcome.steps, not outcome.timed_out


def peer_cell(outcome, setup):
    return f"{outcome} ({setup.policy}, {setup.step_size})" if outcome.reached else str(outcome)


def ratio_cell(ours, best):
    ratio = f"{ours.steps / best.steps:.2f}"
    if ours.reached:
        return ratio if best.reached else f"<{ratio}"
    return f">{ratio}" if best.reached else f"{ratio}, both at the cap"


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("names", nargs="*", choices=list(TASKS), metavar="NAME", help=f"of {', '.join(TASKS)}")
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 3), metavar=("A", "B"), help="from A to B - 1")
    parser.add_argument("--signrl-seeds", nargs=2, type=int, metavar=("A", "B"), help="if other than the peers'")
    parser.add_argument("--policy", default="MlpPolicy", choices=SIGNRL.policy_aliases, help="SIGNRL's")
    parser.add_argument("--episodes", type=int, default=3, help="for each of a peer's candidates")
    parser.add_argument("--cap", type=float, default=40e6, help="the most steps of a run")
    parser.add_argument("--cache", type=Path, help="a JSON file for the peers' results")
    parser.add_argument("--peers-only", action="store_true", help="leave SIGNRL out")
    args = parser.parse_args()
    args.signrl_seeds = args.signrl_seeds or args.seeds
    if not all(0 <= first < last for first, last in (args.seeds, args.signrl_seeds)):
        parser.error("Give seeds with 0 <= A < B.")
    if args.episodes < 1 or not 1 <= args.cap < math.inf:
        parser.error("--episodes and --cap must be finite, and at least 1.")
    return args


def main():
    args = parse_arguments()
    cache = Cache(args.cache)
    ours = [] if args.peers_only else ["SIGNRL", "SIGNRL / best peer"]
    row = table("Median M steps", "Target cost", *PEERS, *ours)
    ratios = []
    for name in args.names or TASKS:
        entries = race_peers(name, args, cache)
        cells = [peer_cell(outcome, setup) for outcome, setup in entries]
        if not args.peers_only:
            best, _ = min(entries, key=_order)
            signrl = median([run_signrl(name, args.policy, seed, args.cap) for seed in range(*args.signrl_seeds)])
            ratios.append(signrl.steps / best.steps)
            cells += [signrl, ratio_cell(signrl, best)]
        row(name, f"{target(name):.4g}", *cells)
    print()
    if ratios:
        print(f"SIGNRL's steps over the best peer's, as a geometric mean: {statistics.geometric_mean(ratios):.2f}.")
    print(f"A run marked > did not get there, and counts as its limit: at most {args.cap / 1e6:g}M steps.")
    print("In brackets are a peer's policy and initial step size.")
    print("A peer is stopped once past the best median so far, so only the best peer's figure is surely its best.")
    print(f"† CMA-ES on the MLP was stopped after {MAX_CMA_SECONDS} s a run, before that many steps.")


if __name__ == "__main__":
    main()
