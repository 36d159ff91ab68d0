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

from sb3_signrl import pyswarms_backend as pso
from signrl_envs.jit import jit
from signrl_envs.noise import bits

COGNITIVE, SOCIAL, TURBULENCE, START, START_VELOCITY = range(5)

GAIN_PULL = 0.1
"""Each generation, the share by which the leader's gains above 0 shrink."""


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
    n_leaders: int | None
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

    def tell(self, state: SwarmState, returns: np.ndarray) -> SwarmState:
        """The next state, given a return for each row of `ask`. A return that is not finite never wins."""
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

        if self.n_leaders == 1 and not self.rescore:
            swarm.best_pos, swarm.best_cost = state.leader, -state.leader_return
            swarm.best_pos, leader_cost = pso.backend().global_best(swarm)
        else:
            # Few leaders explore. More, later, average out the luck of the episodes.
            n_leaders = self.n_leaders or max(1, int(n * min(0.5, (4 + state.age / 25) / 30)))
            order = swarm.pbest_cost.argsort(kind="stable")
            swarm.best_pos, leader_cost = _lead(swarm.pbest_pos, best_return, order, n_leaders, self.n_gains), math.inf

        # With no cognitive pull, r1 is multiplied by 0 and need not be drawn.
        r1 = uniform(state.key, generation, COGNITIVE, state.position.shape) if self.cognitive else 0.0
        draws = iter((r1, uniform(state.key, generation, SOCIAL, state.position.shape)))
        swarm.velocity = pso.velocity(swarm, lambda *_: next(draws))
        if self.turbulence:
            # Weights grow by their random walk, so the same turbulence moves them ever less. Gains do not.
            calm = (1 + state.age / 4) ** -0.25
            _stir(swarm.velocity, state.key, generation, self.turbulence, self.n_gains, calm)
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


@jit
def uniform(key: int, generation: int, stream: int, shape: tuple[int, int]) -> np.ndarray:
    """Draws from [0, 1), in float32."""
    draws = np.empty(shape[0] * shape[1], np.float32)
    for i in range(len(draws)):
        draws[i] = np.int32(bits(key + stream, generation, i) >> np.uint64(40)) * np.float32(2.0**-24)
    return draws.reshape(shape)


@jit
def _lead(bests: np.ndarray, returns: np.ndarray, order: np.ndarray, n_leaders: int, n_gains: int) -> np.ndarray:
    """The mean of the best positions, weighted by rank. Equal returns share their weight."""
    leader, total, first = np.zeros(bests.shape[1], np.float32), 0.0, 0
    while first < min(n_leaders, len(order)):
        last = first + 1
        while last < len(order) and returns[order[last]] == returns[order[first]]:
            last += 1
        if first > 0 and last == len(order):
            break  # Where rewards are sparse, the many that found nothing must not dilute the few that did.
        weight = 0.0
        for rank in range(first, min(last, n_leaders)):
            weight += math.log((n_leaders + 0.5) / (rank + 1))
        total += weight
        for k in order[first:last]:
            for i in range(len(leader)):
                leader[i] += np.float32(weight / (last - first)) * bests[k, i]
        first = last
    for i in range(len(leader)):
        leader[i] /= total
        # Once outputs saturate, more gain changes nothing. Unchecked, it drifts up until the controller chatters.
        if i >= len(leader) - n_gains and leader[i] > 0:
            leader[i] *= 1 - GAIN_PULL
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
