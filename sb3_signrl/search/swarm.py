"""
The particle swarm, as ask and tell. It knows nothing of envs or networks. Returns are maximised.

A state is never changed in place, and its random numbers follow from its key and generation.
So a generation either commits whole or leaves no trace, and a saved state resumes exactly.
"""

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from sb3_signrl.search import pyswarms_backend as pso
from signrl_envs.compiling.jit import jit
from signrl_envs.simulation.noise import bits

COGNITIVE, SOCIAL, TURBULENCE, START, START_VELOCITY = range(5)

GREED, GREED_HALVES = 6.0, 75.0  # The leader follows the few best at first, and many more after this age.
BY_RANK = 0.4  # How much of a particle's lead is measured in places rather than in return.
PUSH = 0.4  # How far the leader moves away from the worse half.
GAIN_PULL = 0.1  # The share by which the leader's gains above 0 shrink in each generation.


class SwarmState(NamedTuple):
    key: int
    generation: int
    age: int  # Drives the schedules. A search that starts from trained weights starts old.
    position: np.ndarray
    velocity: np.ndarray
    best_position: np.ndarray  # Personal bests.
    best_return: np.ndarray
    average_return: np.ndarray  # Eq. 9.
    leader: np.ndarray
    leader_return: float


@dataclass(frozen=True)
class Swarm:
    """
    Eq. 7-8, plus turbulence and a leader that is the mean of several bests. The arguments are `SIGNRL`'s.

    :param n_gains: The last coordinates are logarithms of gains, by which the others get multiplied.
    """

    inertia: float
    cognitive: float
    social: float
    turbulence: float
    blend_leader: bool
    rescore: bool
    n_gains: int = 0

    @staticmethod
    def start(key: int, position: np.ndarray, velocity: np.ndarray, age: int = 0) -> SwarmState:
        n = len(position)
        return SwarmState(
            key, 0, age, position, velocity, position, np.full(n, -np.inf), np.zeros(n), position[0], -np.inf
        )

    def ask(self, state: SwarmState) -> np.ndarray:
        """The positions, followed by the personal bests if those need scoring again."""
        if self.rescore and self.cognitive > 0 and state.generation > 0:
            return np.vstack([state.position, state.best_position])
        return state.position

    def tell(self, state: SwarmState, returns: np.ndarray, heat: float = 1.0) -> SwarmState:
        """
        The next state, given a return for each row of `ask`. A return that is not finite never wins.

        :param heat: Multiplies the turbulence.
        """
        n, generation = len(state.position), state.generation + 1
        returns = np.where(np.isfinite(returns), returns, -np.inf)
        current = returns[:n]
        swarm = SimpleNamespace(
            position=state.position,
            velocity=state.velocity,
            pbest_pos=state.position,
            pbest_cost=-current,
            options={"w": self.inertia, "c1": self.cognitive, "c2": self.social},
        )
        if len(returns) > n or not self.rescore:
            swarm.dimensions, swarm.current_cost = state.position.shape[1], -current
            swarm.pbest_pos, swarm.pbest_cost = (
                state.best_position,
                -(returns[n:] if self.rescore else state.best_return),
            )
            swarm.pbest_pos, swarm.pbest_cost = pso.backend().personal_bests(swarm)
        best_return = -swarm.pbest_cost

        if self.blend_leader:
            greed = 1 + GREED / (1 + state.age / GREED_HALVES)
            push = PUSH if state.age else 0.0
            ranked, middle = rank(best_return)
            places = ranked.searchsorted(best_return)
            swarm.best_pos = _blend(swarm.pbest_pos, ranked, places, middle, greed, BY_RANK, push)
            leader_cost = math.inf
        else:
            swarm.best_pos, swarm.best_cost = state.leader, math.inf if self.rescore else -state.leader_return
            swarm.best_pos, leader_cost = pso.backend().global_best(swarm)
        if self.n_gains:
            # Once outputs saturate, more gain changes nothing. Unchecked, it drifts up until the controller chatters.
            swarm.best_pos = swarm.best_pos.copy()
            swarm.best_pos[-self.n_gains :] -= GAIN_PULL * np.maximum(swarm.best_pos[-self.n_gains :], 0)

        # With no cognitive pull, r1 is multiplied by 0 and need not be drawn.
        r1 = uniform(state.key, generation, COGNITIVE, state.position.shape) if self.cognitive else 0.0
        draws = iter((r1, uniform(state.key, generation, SOCIAL, state.position.shape)))
        swarm.velocity = pso.velocity(swarm, lambda *_: next(draws))
        if self.turbulence:
            # Weights grow by their random walk, so the same turbulence moves them ever less. Gains do not.
            calm = (1 + state.age / 4) ** -0.125
            _stir(swarm.velocity, state.key, generation, heat * self.turbulence, self.n_gains, calm)
        return SwarmState(
            state.key,
            generation,
            state.age + 1,
            position=pso.backend().position(swarm, None, None),
            velocity=swarm.velocity,
            best_position=swarm.pbest_pos,
            best_return=best_return,
            average_return=(state.generation * state.average_return + current) / generation,
            leader=swarm.best_pos,
            leader_return=-float(leader_cost),
        )


def new_key(entropy: int | list[int] | None) -> int:
    """The key of a swarm's random numbers."""
    return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0] >> 2)


@jit
def uniform(key: int, generation: int, stream: int, shape: tuple[int, int]) -> np.ndarray:
    """Draws from [0, 1), in float32."""
    draws = np.empty(shape[0] * shape[1], np.float32)
    for i in range(len(draws)):
        draws[i] = np.int32(bits(key + stream, generation, i) >> np.uint64(40)) * np.float32(2.0**-24)
    return draws.reshape(shape)


def rank(returns: np.ndarray) -> tuple[np.ndarray, int]:
    """The returns from worst to best, and the place of the median of those that are not -inf."""
    ranked = returns.copy()
    ranked.sort()
    return ranked, (int(ranked.searchsorted(-math.inf, "right")) + len(ranked) - 1) // 2


@jit
def _blend(
    bests: np.ndarray, ranked: np.ndarray, places: np.ndarray, middle: int, greed: float, by_rank: float, push: float
) -> np.ndarray:
    """
    The mean of the better half, each weighted by a power of its lead over the median.

    So one discovery far above the rest leads almost alone, and many that are alike average out their luck.
    The worse half pushes it away, all alike: one disaster says little about the way up.

    :param places: For each of `bests`, the first place of its return in `ranked`.
    """
    n, best, n_worse = len(places), 0, 0
    for place in places:
        best, n_worse = max(best, place), n_worse + (ranked[place] < ranked[middle])
    pulls, total = np.zeros(n), 0.0
    for k, place in enumerate(places):
        if place == best:
            pulls[k] = 1.0
        elif place > middle:
            lead = (ranked[place] - ranked[middle]) / (ranked[best] - ranked[middle])
            pulls[k] = (lead + by_rank * ((place - n_worse) / (best - n_worse) - lead)) ** greed
        total += pulls[k]
    leader = np.zeros(bests.shape[1], np.float32)
    for k, place in enumerate(places):
        away = 1 / n - (place < n_worse) / n_worse if n_worse else 0.0
        weight = np.float32(pulls[k] / total + push * away)
        for i in range(len(leader)):
            leader[i] += weight * bests[k, i]
    return leader


@jit
def _stir(velocity: np.ndarray, key: int, generation: int, std: float, n_gains: int, calm: float) -> None:
    """Add noise in mirrored pairs, whose luck then cancels in the leader."""
    n, size = velocity.shape
    draws = uniform(key, generation, TURBULENCE, ((n + 1) // 2, size))
    widths = np.full(size, math.sqrt(12) * std, np.float32)
    for i in range(size - n_gains, size):
        widths[i] *= calm
    for k in range(n):
        sign = np.float32(1 - 2 * (k % 2))
        for i in range(size):
            velocity[k, i] += sign * widths[i] * (draws[k // 2, i] - np.float32(0.5))
