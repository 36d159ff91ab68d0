"""The episodes in the slots of a vectorised env: who plays in each, and what it has earned."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from sb3_signrl.controllers.actor import IDLE, bind, make_team
from sb3_signrl.controllers.base import Controller, Parameters
from sb3_signrl.controllers.tally import STEPS, count_step, empty_tallies
from sb3_signrl.rollout.base import Episodes, Jobs, Rules, logged_part
from signrl_envs.compiling.jit import jit


class Slots:
    """
    For each step: write `observations`, call `act`, send `actions`, write `rewards`, and call `score`.

    All that happens at every step is compiled. Python has work only where an episode starts or ends.

    :param n_raw: The width of `raw`, if that is to be tallied in place of the observations.
    """

    def __init__(
        self, n_slots: int, controller: Controller, parameters: Parameters, jobs: Jobs, rules: Rules, n_raw: int | None
    ) -> None:
        self._team = team = make_team(controller, parameters, n_slots)
        self.observations = team.observations
        self.raw = team.observations if n_raw is None else np.zeros((n_slots, n_raw))
        self.actions = team.actions
        self.rewards = np.zeros(n_slots)
        self.wanted = np.zeros(n_slots, bool)  # Those that have a job, or may yet take one.
        n_jobs = len(jobs.seeds)
        self._infos: list[dict[str, Any]] = [{} for _ in range(n_jobs)]
        tallies = empty_tallies(jobs.marks, self.raw.shape[1], controller.n_memory)
        self.episodes = Episodes(np.zeros(n_jobs), np.zeros(n_jobs), tallies, self._infos)

        self._rules = rules
        self._which = jobs.which
        self._queues: list[Iterator[int]] = []
        self._job = np.full(n_slots, IDLE)
        self._discount = np.ones(n_slots)
        self._last_reward = np.zeros(n_slots)
        self._neutral = np.clip(0.0, controller.head.low, controller.head.high)
        shared = (team.which, self._job, *self.episodes[:3])
        self._count = bind(_count, *shared, self.raw, team.memory, team.saturation, team.actions, self._neutral)
        limits = (rules.gamma + 0.0, rules.max_steps + 0.0)
        self._pay = bind(_pay, *shared, self.rewards, self._last_reward, self._discount, *limits)

    def begin(self, queues: list[Iterator[int]]) -> None:
        """:param queues: For each slot of an env that has just been reset, its jobs. Slots may share a queue."""
        self._queues = queues
        self._team.which[:] = self._job[:] = IDLE
        self.actions[:] = self._neutral
        for slot in range(len(queues)):
            self._take_next(slot)

    def act(self) -> bool:
        """Returns whether any slot still has a job."""
        self._team.act()
        return self._count()

    def score(self, endings: dict[int, dict[str, Any]], resetting: dict[int, Any]) -> None:
        """
        :param endings: The last info of each slot that the env has just reset.
        :param resetting: The slots whose episode is over, and that will be among the endings of the next step.
        """
        is_at_limit = self._pay()
        for slot in resetting:
            self._team.which[slot] = IDLE
        for slot, info in endings.items():
            if (job := self._job[slot]) != IDLE:
                last_reward = None if info.get("TimeLimit.truncated") else self._last_reward.item(slot)
                self._infos[job] = logged_part(info, last_reward)
            self._take_next(slot)
        if is_at_limit:
            self._cut()

    def _take_next(self, slot: int) -> None:
        self._job[slot] = job = next(self._queues[slot], IDLE)
        self.wanted[slot] = job != IDLE
        self._team.which[slot] = IDLE if job == IDLE else self._which[job]
        self._team.memory[slot] = 0.0
        self._discount[slot] = 1.0

    def _cut(self) -> None:
        """The env cannot be told, so these slots are lost until their episodes end."""
        is_cut = (self._team.which != IDLE) & (self.episodes.lengths[self._job] >= self._rules.max_steps)
        if is_cut.any():
            self._rules.check_cut()
            self._team.which[is_cut] = self._job[is_cut] = IDLE


@functools.partial(jit, nogil=False)
def _count(bundle: Any) -> bool:
    """Tally the step, and drop each episode that is no longer finite before its action reaches the env."""
    which, jobs, returns, totals, tallies, observations, memory, saturation, actions, neutral = bundle.contents
    is_busy = False
    for slot, job in enumerate(jobs):
        if which[slot] != IDLE:
            count_step(tallies[job], observations[slot], memory[slot], saturation[slot], 1.0)
            check = 0.0
            for i in range(observations.shape[1]):
                check += observations[slot, i]
            for i in range(actions.shape[1]):
                check += actions[slot, i]
            if not math.isfinite(check):
                returns[job] = totals[job] = math.nan
                which[slot] = jobs[slot] = IDLE
                for i in range(actions.shape[1]):
                    actions[slot, i] = neutral[i]
        is_busy |= jobs[slot] != IDLE
    return is_busy


@functools.partial(jit, nogil=False)
def _pay(bundle: Any) -> bool:
    """Returns whether an episode has had all its steps."""
    which, jobs, returns, totals, tallies, rewards, last_reward, discount, gamma, max_steps = bundle.contents
    is_at_limit = False
    for slot, job in enumerate(jobs):
        if which[slot] != IDLE:
            returns[job] += discount[slot] * rewards[slot]
            totals[job] += rewards[slot]
            last_reward[slot] = rewards[slot]
            discount[slot] *= gamma
            is_at_limit |= tallies[job, STEPS] >= max_steps
    return is_at_limit
