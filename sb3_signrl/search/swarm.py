"""
The particle swarm, as ask and tell. It knows nothing of envs or networks. Returns are maximised.

A state is never changed in place, and its random numbers follow from its key and generation.
So a generation either commits whole or leaves no trace, and a saved state resumes exactly.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sb3_signrl.search.bests import Best, global_best, personal_bests
from sb3_signrl.search.settings import Settings
from sb3_signrl.search.turbulence import stir
from signrl_envs.compiling.jit import inline, jit
from signrl_envs.simulation.noise import bits

COGNITIVE, SOCIAL, TURBULENCE, START, START_VELOCITY, FEATURES = range(6)

SCALE_AGE = 60.0  # The turbulence of the scales has halved by this age.
SCALE_PULL = 0.1  # The share by which the leader's log scales above 0 shrink in each generation.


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


class Gait(NamedTuple):
    """How the swarm moves in one generation. The last three are for a blended leader."""

    free: np.ndarray  # The coordinates that the turbulence moves.
    step_size: float = 1.0  # Multiplies the turbulence.
    greed: float = 1.0  # The higher, the more the leader follows the few best.
    repulsion: float = 0.0  # The push away from the worse half, against the pull of the better.
    pace: float = 1.0  # The share of that way that the leader goes.


@dataclass(frozen=True)
class Swarm:
    """
    Eq. 7-8, plus turbulence and a leader that is the mean of several bests.

    :param n_scales: The last coordinates are logarithms of scales, by which the others get multiplied.
    """

    settings: Settings
    n_scales: int = 0

    @staticmethod
    def start(key: int, position: np.ndarray, velocity: np.ndarray, age: int = 0) -> SwarmState:
        n = len(position)
        return SwarmState(
            key, 0, age, position, velocity, position, np.full(n, -np.inf), np.zeros(n), position[0], -np.inf
        )

    def ask(self, state: SwarmState) -> np.ndarray:
        """The positions, followed by the personal bests if those need scoring again."""
        if self.settings.rescore and self.settings.cognitive > 0 and state.generation > 0:
            return np.vstack([state.position, state.best_position])
        return state.position

    def tell(self, state: SwarmState, returns: np.ndarray, gait: Gait) -> SwarmState:
        """The next state, given a return for each row of `ask`. A return that is not finite never wins."""
        s = self.settings
        n = len(state.position)
        generation = state.generation + 1
        returns = np.where(np.isfinite(returns), returns, -np.inf)
        bests = Best(state.position, returns[:n])
        if len(returns) > n or not s.rescore:
            bests = personal_bests(Best(state.best_position, returns[n:] if s.rescore else state.best_return), bests)
        leader = self._leader(state, bests, gait)

        x = state.position
        pulls = np.array([s.inertia, s.cognitive, s.social], np.float32)
        draws = (not s.turbulence, state.key, generation)
        velocity = _accelerate(x, state.velocity, bests.position, leader.position, pulls, *draws)
        if s.turbulence:
            std = np.full(x.shape[1], gait.step_size * s.turbulence, np.float32)
            # A scale moves a whole tensor at once, which soon drowns the search of its weights.
            std[len(std) - self.n_scales :] /= 1 + (state.age / SCALE_AGE) ** 2
            stir(velocity, state.key + TURBULENCE, generation, gait.free, std[gait.free])
        return SwarmState(
            state.key,
            generation,
            state.age + 1,
            position=x + velocity,  # Eq. 8
            velocity=velocity,
            best_position=bests.position,
            best_return=bests.score,
            average_return=(state.generation * state.average_return + returns[:n]) / generation,  # Eq. 9
            leader=leader.position,
            leader_return=leader.score,
        )

    def _leader(self, state: SwarmState, bests: Best, gait: Gait) -> Best:
        if self.settings.blend_leader:
            first = state.generation == 0  # There is no leader yet to go on from.
            repulsion, pace = (0.0, 1.0) if first else (gait.repulsion, gait.pace)
            weights = _weights(bests.score, standings(bests.score), median(bests.score), gait.greed, repulsion, pace)
            leader = Best(_moved(state.leader, bests.position, weights), -math.inf)
        else:
            leader = global_best(Best(state.leader, -math.inf if self.settings.rescore else state.leader_return), bests)
        position = leader.position.copy()
        if self.n_scales:
            # Once outputs saturate, more scale changes nothing. Unchecked, it drifts up until the controller chatters.
            position[-self.n_scales :] -= SCALE_PULL * np.maximum(position[-self.n_scales :], 0)
        return Best(position, leader.score)


def most_consistent(state: SwarmState) -> np.ndarray:
    """Eq. 9: the personal best of the particle with the highest average return."""
    return state.best_position[np.lexsort((state.best_return, state.average_return))[-1]]


def new_key(entropy: int | list[int] | None) -> int:
    """The key of a swarm's random numbers."""
    return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0] >> 2)


@inline
def _draw(key: int, generation: int, stream: int, index: int) -> np.float32:
    return np.float32(np.int32(bits(key + stream, generation, index) >> np.uint64(40))) * np.float32(2.0**-24)


@jit
def _fill_uniform(key: int, generation: int, stream: int, draws: np.ndarray) -> None:
    for i in range(len(draws)):
        draws[i] = _draw(key, generation, stream, i)


def uniform(key: int, generation: int, stream: int, shape: tuple[int, int]) -> np.ndarray:
    """Draws from [0, 1), in float32."""
    draws = np.empty(shape, np.float32)
    _fill_uniform(key, generation, stream, draws.reshape(-1))
    return draws


def median(returns: np.ndarray) -> float:
    """Of those that are not -inf. Between two, it is the lower."""
    ranked = np.sort(returns)
    n_unsound = int(ranked.searchsorted(-math.inf, "right"))
    return float(ranked[(n_unsound + len(ranked) - 1) // 2])


def standings(scores: np.ndarray) -> np.ndarray:
    """Each rank less the middle one, scaled so that the better half sums to 1 and the worse to -1. Ties share."""
    return _standings(scores, scores.argsort())


@jit
def _standings(scores: np.ndarray, order: np.ndarray) -> np.ndarray:
    n = len(scores)
    ranks = np.empty(n)
    total = first = 0
    for end in range(1, n + 1):
        if end == n or scores[order[end]] != scores[order[first]]:
            for place in range(first, end):
                ranks[order[place]] = first + end - n
                total += max(first + end - n, 0)
            first = end
    for k in range(n):
        ranks[k] /= max(total, 1)
    return ranks


@jit
def _weights(
    returns: np.ndarray, ranks: np.ndarray, middle: float, greed: float, repulsion: float, pace: float
) -> np.ndarray:
    """
    The better half pulls, each by a power of its lead over the median. The worse half pushes, by rank.

    So one discovery far above the rest leads almost alone, and one crash does not.
    """
    top = middle
    for score in returns:  # Numba's `max` of an array takes 0.3 s to compile.
        top = max(top, score)
    pulls = np.zeros(len(returns))
    total = 0.0
    for k, score in enumerate(returns):
        if score > middle or score == top:
            pulls[k] = ((score - middle) / (top - middle)) ** greed if top > middle else 1.0
            total += pulls[k]
    for k in range(len(pulls)):
        pulls[k] = pace * (pulls[k] / total + repulsion * min(ranks[k], 0.0))
    return pulls


@jit
def _moved(leader: np.ndarray, bests: np.ndarray, weights: np.ndarray) -> np.ndarray:
    moved = np.zeros(len(leader), np.float32)
    for k in range(len(bests)):
        weight = np.float32(weights[k])
        for i in range(len(leader)):
            moved[i] += weight * (bests[k, i] - leader[i])
    for i in range(len(leader)):
        moved[i] += leader[i]
    return moved


@jit
def _accelerate(
    x: np.ndarray,
    v: np.ndarray,
    own_best: np.ndarray,
    leader: np.ndarray,
    pulls: np.ndarray,
    is_random: bool,
    key: int,
    generation: int,
) -> np.ndarray:
    """Eq. 7, for particle k and coordinate i. Under turbulence r1 and r2 take their mean, or they would spoil it."""
    inertia, cognitive, social = pulls[0], pulls[1], pulls[2]
    n, size = x.shape
    velocity = np.empty((n, size), np.float32)
    for k in range(n):
        for i in range(size):
            r1 = _draw(key, generation, COGNITIVE, k * size + i) if is_random else np.float32(0.5)
            r2 = _draw(key, generation, SOCIAL, k * size + i) if is_random else np.float32(0.5)
            velocity[k, i] = (
                inertia * v[k, i] + cognitive * r1 * (own_best[k, i] - x[k, i]) + social * r2 * (leader[i] - x[k, i])
            )
    return velocity
