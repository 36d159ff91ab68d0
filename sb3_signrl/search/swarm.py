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

    def tell(self, state: SwarmState, returns: np.ndarray, step_size: float = 1.0, greed: float = 1.0) -> SwarmState:
        """
        The next state, given a return for each row of `ask`. A return that is not finite never wins.

        :param step_size: Multiplies the turbulence.
        :param greed: The higher, the more a blended leader follows the few best.
        """
        s = self.settings
        n = len(state.position)
        generation = state.generation + 1
        returns = np.where(np.isfinite(returns), returns, -np.inf)
        bests = Best(state.position, returns[:n])
        if len(returns) > n or not s.rescore:
            bests = personal_bests(Best(state.best_position, returns[n:] if s.rescore else state.best_return), bests)
        leader = self._leader(state, bests, greed)

        x = state.position
        pulls = np.array([s.inertia, s.cognitive, s.social], np.float32)
        velocity = _accelerate(x, state.velocity, bests.position, leader.position, pulls, state.key, generation)
        if s.turbulence:
            # A scale moves a whole tensor at once, which soon drowns the search of its weights.
            calm = 1 / (1 + (state.age / SCALE_AGE) ** 2)
            _stir(velocity, state.key, generation, step_size * s.turbulence, self.n_scales, calm)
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

    def _leader(self, state: SwarmState, bests: Best, greed: float) -> Best:
        if self.settings.blend_leader:
            leader = Best(_blend(bests.position, bests.score, median(bests.score), greed), -math.inf)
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


@jit
def _blend(bests: np.ndarray, returns: np.ndarray, middle: float, greed: float) -> np.ndarray:
    """
    The mean of the better half, each weighted by a power of its lead over the median.

    So one discovery far above the rest leads almost alone, and many that are alike average out their luck.
    """
    top = middle
    for score in returns:  # Numba's `max` of an array takes 0.3 s to compile.
        top = max(top, score)
    leader = np.zeros(bests.shape[1], np.float32)
    total = np.float32(0.0)
    for k, score in enumerate(returns):
        if score > middle or score == top:
            weight = np.float32(((score - middle) / (top - middle)) ** greed if top > middle else 1.0)
            total += weight
            for i in range(len(leader)):
                leader[i] += weight * bests[k, i]
    for i in range(len(leader)):
        leader[i] /= total
    return leader


@jit
def _accelerate(
    x: np.ndarray, v: np.ndarray, own_best: np.ndarray, leader: np.ndarray, pulls: np.ndarray, key: int, generation: int
) -> np.ndarray:
    """Eq. 7, for particle k and coordinate i."""
    inertia, cognitive, social = pulls[0], pulls[1], pulls[2]
    n, size = x.shape
    velocity = np.empty((n, size), np.float32)
    for k in range(n):
        for i in range(size):
            r1 = _draw(key, generation, COGNITIVE, k * size + i) if cognitive else cognitive
            r2 = _draw(key, generation, SOCIAL, k * size + i)
            velocity[k, i] = (
                inertia * v[k, i] + cognitive * r1 * (own_best[k, i] - x[k, i]) + social * r2 * (leader[i] - x[k, i])
            )
    return velocity


@jit
def _stir(velocity: np.ndarray, key: int, generation: int, std: float, n_scales: int, calm: float) -> None:
    """Add noise in mirrored pairs, whose luck then cancels in the leader."""
    n, size = velocity.shape
    width = np.float32(math.sqrt(12) * std)
    scale_width = np.float32(width * calm)
    for k in range(n):
        sign = np.float32(1 - 2 * (k % 2))
        for i in range(size):
            draw = _draw(key, generation, TURBULENCE, k // 2 * size + i) - np.float32(0.5)
            velocity[k, i] += sign * (width if i < size - n_scales else scale_width) * draw
