"""One swarm, with all that gives its positions their meaning, and the ways in which it can start."""

import enum
import math
from typing import NamedTuple

import numpy as np

from sb3_signrl.controllers.base import Controller, Parameters
from sb3_signrl.search.annealing import Spell
from sb3_signrl.search.contest import Record
from sb3_signrl.search.covariance import Covariance
from sb3_signrl.search.genome import Genome
from sb3_signrl.search.normalizer import Normalizer
from sb3_signrl.search.saturation import Saturation
from sb3_signrl.search.swarm import SwarmState
from sb3_signrl.search.whitening import Whitening

STEP_SIZE_RATE = 0.3
GREED_HALVES = 75.0  # At this age.
SHRINK = 0.3  # A hot spell starts from this share of the best weights.
SMALLEST_STEP = 1e-4
STALL_AGE = 50  # A phase has at least this many generations.


class Phase(enum.IntEnum):
    """A swarm starts in one of the first three, and ends in the last."""

    WIDE = 0
    LINEAR = 1
    RESTLESS = 2  # Linear, and ranked without the reward for surviving.
    REFINING = 3
    TUNING = 4  # The only phase of a fixed law, which has few parameters.


class Schedule(NamedTuple):
    """The step size of a whitened swarm is the RMS change of an output, before it is squashed."""

    first_step: float
    largest_step: float
    annealing_age: float  # The smallest step allowed has halved by this age.
    length: float  # The phase is over when it stalls after this age...
    overtime: float = 2.0  # ...and at so many times that age in any case.
    patience: float = 1.5  # It has stalled once its steps grow by this factor with no improvement that matters.
    first_greed: float = 2.0  # The power of the leads that weigh the leader's blend.
    last_greed: float = 2.0
    most_episodes: int = 4  # For each particle.
    success: float = 0.22  # The share of particles that should beat their leader, as in Rechenberg's one-fifth rule.


SCHEDULES = {
    Phase.TUNING: Schedule(1.0, largest_step=1.0, annealing_age=25, length=50, first_greed=3.0, most_episodes=16),
    Phase.WIDE: Schedule(
        1.0, largest_step=1.0, annealing_age=300, length=250, patience=2.0, first_greed=7.0, last_greed=1.0
    ),
    # A mean of many bests can use longer steps than one best can.
    Phase.LINEAR: Schedule(0.15, largest_step=0.15, annealing_age=50, length=100, overtime=5, success=0.1),
    Phase.RESTLESS: Schedule(0.6, largest_step=0.6, annealing_age=100, length=150),
    Phase.REFINING: Schedule(0.05, largest_step=1.0, annealing_age=1, length=math.inf, patience=4.0, success=0.35),
}


class Shelf(NamedTuple):
    """The steps that suit the best from before a hot spell, whose weights are the whitening's origin."""

    whitening: Whitening
    covariance: Covariance | None
    step_size: float


class Attempt(NamedTuple):
    swarm: SwarmState
    genome: Genome
    normalizer: Normalizer
    record: Record
    warm: bool = False  # Whether it started from weights that it was given.
    episode_length: float = math.inf
    step_size: float = 1.0  # Multiplies the turbulence.
    phase: Phase = Phase.WIDE
    phase_began: int = 0  # At this age.
    spell: Spell | None = None  # Of refining, from its second generation on.
    shelf: Shelf | None = None  # During a hot one.
    heated_at: int = -1  # The record's `improved_at` when the latest hot spell began...
    settled_at: int = -1  # ...which this becomes once the cool one after it has ended.
    whitening: Whitening | None = None  # After the wide phase it takes the genome's place.
    covariance: Covariance | None = None  # It shapes the coordinates before either of those reads them.
    saturation: Saturation | None = None  # Only of a linear law.

    @property
    def schedule(self) -> Schedule:
        return SCHEDULES[self.phase]

    @property
    def phase_age(self) -> int:
        return self.swarm.age - self.phase_began

    @property
    def has_stalled(self) -> bool:
        if self.phase == Phase.REFINING:
            return self.settled_at == self.record.improved_at and self.is_out_of_patience
        return min(self.swarm.generation, self.phase_age) >= STALL_AGE and self.is_out_of_patience

    @property
    def is_out_of_patience(self) -> bool:
        return self.record.steps > self.schedule.patience * self.record.improved_at

    @property
    def phase_is_over(self) -> bool:
        return self.phase_age >= self.schedule.length * (1 if self.has_stalled else self.schedule.overtime)

    @property
    def has_ended(self) -> bool:
        """One that can be refined leaves a phase as soon as it is over."""
        return self.has_stalled and (self.phase == Phase.REFINING or self.phase_is_over)

    @property
    def greed(self) -> float:
        """A wide start must follow its rare discoveries. Within one valley it is better to average."""
        schedule = self.schedule
        return schedule.last_greed + (schedule.first_greed - schedule.last_greed) / (1 + self.phase_age / GREED_HALVES)

    def decode(self, controller: Controller, positions: np.ndarray, n_spare: int = 0) -> Parameters:
        """A row for each position, and some more that are left to fill."""
        n = len(positions) + n_spare
        weights = np.empty((n, len(self.genome.origin)), np.float32)
        if self.covariance:
            positions = self.covariance.apply(positions)
        if self.whitening:
            self.whitening.decode(positions, weights)
        else:
            self.genome.decode(controller, positions, weights)
        if self.saturation:
            self.saturation.apply(positions, weights)
        _, _, mean, input_scale = self.normalizer
        return Parameters(weights, mean[None].repeat(n, 0), input_scale[None].repeat(n, 0))

    def adapt_step_size(self, scores: np.ndarray, leader_score: float, steps: int) -> Attempt:
        """A success beats the leader, less any temperature. A tie is half of one, so that steps grow on a plateau."""
        schedule = self.schedule
        bar = leader_score
        if self.spell and leader_score > -math.inf:
            bar -= self.spell.temperature(steps) * min(self.record.scale, abs(leader_score))
        wins = np.count_nonzero(scores > bar) + np.count_nonzero(scores == bar) / 2
        step_size = self.step_size * math.exp(STEP_SIZE_RATE * (wins / len(scores) - schedule.success))
        smallest = schedule.first_step / (1 + (self.phase_age / schedule.annealing_age) ** 2)
        return self._replace(step_size=min(max(step_size, smallest, SMALLEST_STEP), schedule.largest_step))

    def cooled(self, steps: int, generation_steps: float) -> Attempt:
        spell = Spell.cool(steps, generation_steps, self.record.relative_gain)
        return self._replace(spell=spell, record=self.record._replace(gain=0.0))

    def in_next_spell(self, steps: int, generation_steps: float) -> Attempt:
        """It goes on from its best."""
        assert self.whitening
        best = self.record.best.weights[0]
        whitening = self.whitening._replace(origin=best)
        if self.shelf:  # A hot spell has ended.
            was_in_vain = np.array_equal(self.shelf.whitening.origin, best)
            resumed = self.shelf._asdict() if was_in_vain else {"whitening": whitening}
            return self._replace(shelf=None, **resumed).cooled(steps, generation_steps)
        attempt = self._replace(whitening=whitening, settled_at=self.heated_at)
        if (spell := Spell.hot(steps, generation_steps)) is None:
            return attempt.cooled(steps, generation_steps)
        # Saturated units, and a covariance that has learned to spare all that matters, would not feel the heat.
        return attempt._replace(
            spell=spell,
            shelf=Shelf(whitening, self.covariance, self.step_size),
            heated_at=self.record.improved_at,
            whitening=whitening._replace(origin=SHRINK * best),
            covariance=self.covariance and self.covariance.forgotten(),
        )

    def recentred(self) -> Attempt:
        """The origin moves to the leader, which then acts as before when the steps change their shape."""
        swarm = self.swarm
        centred = swarm._replace(
            position=swarm.position - swarm.leader,
            best_position=swarm.best_position - swarm.leader,
            leader=np.zeros(len(swarm.leader), np.float32),
        )
        if not self.whitening:
            return self._replace(swarm=centred, covariance=self.covariance and self.covariance.moved_to(swarm.leader))
        leader = self.covariance.apply(swarm.leader[None])[0] if self.covariance else swarm.leader
        saturation = self.saturation and self.saturation.moved_to(leader)
        return self._replace(swarm=centred, whitening=self.whitening.moved_to(leader), saturation=saturation)
