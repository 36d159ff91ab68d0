"""One swarm, with all that gives its positions their meaning."""

import math
from typing import NamedTuple

import numpy as np

from sb3_signrl.controllers.base import Controller, Parameters
from sb3_signrl.search.annealing import Spell
from sb3_signrl.search.contest import Record
from sb3_signrl.search.covariance import Covariance
from sb3_signrl.search.genome import Genome
from sb3_signrl.search.normalizer import Normalizer
from sb3_signrl.search.pace import Pace
from sb3_signrl.search.phases import SCHEDULES, Phase, Schedule
from sb3_signrl.search.saturation import Saturation
from sb3_signrl.search.swarm import Gait, SwarmState
from sb3_signrl.search.whitening import Whitening

STEP_SIZE_RATE = 0.3
GREED_HALVES = 75.0  # At this age.
SHRINK = 0.3  # A hot spell starts from this share of the best weights.
SMALLEST_STEP = 1e-4
STALL_AGE = 50  # A phase has at least this many generations.


class Shelf(NamedTuple):
    """The steps that suit the best from before a hot spell, whose weights are the whitening's origin."""

    whitening: Whitening
    covariance: Covariance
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
    pace: Pace | None = None  # Only a cool spell adapts it.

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
    def gait(self) -> Gait:
        schedule = self.schedule
        free = self.covariance.places if self.covariance else np.arange(len(self.swarm.leader))
        greed = schedule.last_greed + (schedule.first_greed - schedule.last_greed) / (1 + self.phase_age / GREED_HALVES)
        if self.shelf:  # A hot spell is there to take risks, so it follows the better half all the way.
            return Gait(free, self.step_size, greed)
        return Gait(free, self.step_size, greed, schedule.repulsion, self.pace.value if self.pace else schedule.pace)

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
        halved_at = schedule.annealing_age
        smallest = schedule.first_step / (1 + (self.phase_age / halved_at) ** 2) if halved_at else 0.0
        return self._replace(step_size=min(max(step_size, smallest, SMALLEST_STEP), schedule.largest_step))

    def cooled(self, steps: int, generation_steps: float) -> Attempt:
        return self._replace(
            spell=Spell.cool(steps, generation_steps, self.record.relative_gain, is_first=not self.spell),
            pace=Pace(self.schedule.pace, path=np.zeros_like(self.swarm.leader)),
            record=self.record._replace(gain=0.0),
        )

    def in_next_spell(self, steps: int, generation_steps: float) -> Attempt:
        """It goes on from its best."""
        assert self.whitening and self.covariance
        best = self.record.best.weights[0]
        whitening = self.whitening._replace(origin=best)
        if self.shelf:  # A hot spell has ended.
            was_in_vain = np.array_equal(self.shelf.whitening.origin, best)
            resumed = self.shelf._asdict() if was_in_vain else {"whitening": whitening}
            return self._replace(shelf=None, **resumed).cooled(steps, generation_steps)
        # Saturated units, and a covariance that has learned to spare all that matters, would not feel the heat.
        return self._replace(
            spell=Spell.hot(steps, generation_steps),
            pace=None,
            shelf=Shelf(whitening, self.covariance, self.step_size),
            settled_at=self.heated_at,
            heated_at=self.record.improved_at,
            whitening=whitening._replace(origin=SHRINK * best),
            covariance=self.covariance.forgotten(),
        )

    def reshaped(self, positions: np.ndarray, scores: np.ndarray) -> Attempt:
        """
        Learn from the scores that have just moved the swarm from these positions.

        The origin moves to the leader, which then acts as before under the steps' new shape.
        """
        assert self.covariance
        swarm = self.swarm
        (shift,) = self.covariance.apply(swarm.leader[None])
        rate = self.schedule.covariance_rate
        if self.whitening:
            covariance = self.covariance.fit(positions, scores, rate)
        else:
            covariance = self.covariance._replace(origin=shift).fit_on_plateaus(positions, scores, rate)
        return self._replace(
            swarm=swarm._replace(
                position=swarm.position - swarm.leader,
                best_position=swarm.best_position - swarm.leader,
                leader=np.zeros(len(swarm.leader), np.float32),
            ),
            whitening=self.whitening and self.whitening.moved_to(shift),
            covariance=covariance,
            saturation=self.saturation and self.saturation.moved_to(shift),
            pace=self.pace and self.pace.after(swarm.leader),
        )
