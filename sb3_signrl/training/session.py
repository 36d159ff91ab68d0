"""One call of `learn`, apart from the search: when it ends, and what it reports on the way."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_signrl.checks import warn
from sb3_signrl.controllers.tally import SATURATED
from sb3_signrl.rollout import Access
from sb3_signrl.rollout.base import Episodes, Stop
from sb3_signrl.search.figures import Generation
from sb3_signrl.search.generation import Search
from sb3_signrl.search.state import SearchState
from sb3_signrl.search.trial import Trial
from sb3_signrl.training.budget import FEWEST_TIMESTEPS, Budget
from sb3_signrl.training.clock import Clock
from sb3_signrl.training.edits import ModelEdits
from sb3_signrl.training.endings import Endings
from sb3_signrl.training.runner import Runner


class Session:
    """:param model: The SIGNRL that learns."""

    def __init__(self, model: Any, access: Access, search: Search, budget: Budget, callback: BaseCallback) -> None:
        self.model = model
        self.access = access
        self.search = search
        self.budget = budget
        self.clock = Clock(model, callback)
        self.runner = Runner(model, access, self.clock, budget.deadline)
        self._edits = ModelEdits(model) if self.clock.own_callback else None
        self._endings = Endings()
        self._latest: Generation | None = None
        self._surveyed = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A callback or the time limit may end the block early."""
        model = self.model
        with self.clock.running(), contextlib.closing(self.runner):
            self._follow_edits()
            self.runner.open(self.search)
            if model.backend_used == "compiled" and self.search.has_contest and not self.budget.has_limit:
                self._open_budget()
            with contextlib.suppress(Stop):
                yield
                self.clock.finish()
            self.runner.check(self.search, model.search_state.champion)
        if self._latest and self.budget.log_interval is not None:
            model.dump_logs()
        model.stop_reason = self._stop_reason()
        model.logger.info(f"Training ended because {model.stop_reason}.")
        if not model.loop.fingerprint:  # A plant charges for crashing.
            self._endings.warn_if_early()

    def is_over(self) -> bool:
        if self._surveyed:  # However small the budget, a survey trains nothing.
            return False
        return self.budget.fraction() >= 1 or self._has_converged()

    def play(self, trial: Trial) -> Episodes:
        run = functools.partial(self.runner.run, self.search, trial)
        if not self._edits:
            return self.clock.rollout(run)
        with self._edits.noting_policy():
            return self.clock.rollout(run, functools.partial(self.runner.steps, trial))

    def account(self, before: SearchState, trial: Trial, episodes: Episodes, is_generation: bool) -> None:
        """The search has accepted these episodes."""
        model = self.model
        after = model.search_state
        generation = Generation(self.search.settings, before, after, trial, episodes)
        self.runner.commit(episodes)
        self._surveyed = not is_generation
        if episodes.infos:
            self._endings.watch(episodes, generation.played_by_policy() if is_generation else None)
        if before.starts_repeat and not after.starts_repeat and self._should_repeat_starts():
            warn(_UNCOMMON_STARTS)

        if self.budget.steps == 0:
            self.budget.warn_if_short(episodes.lengths.mean() * model.n_particles * self.search.n_episodes(after))
        if self.budget.is_open and model.backend_used != "compiled":  # It would take hours to stop improving.
            self._set_budget_open(False)
        self.budget.spend(after.steps - before.steps, is_generation)
        self.clock.show_progress(min(self.budget.fraction(), 1.0))
        if is_generation:
            self._latest = generation
            if model.logger.output_formats and self.budget.log_is_due() and not self.is_over():
                model.dump_logs()
        self._follow_edits()

    def figures(self) -> dict[str, float]:
        """Of the latest generation."""
        if not self._latest:
            return {}
        episodes = self._latest.episodes
        saturation = float(np.nansum(episodes.tallies[:, SATURATED]) / episodes.lengths.sum())
        return self._latest.figures() | {"saturation": saturation}

    def _follow_edits(self) -> None:
        """The next generation starts from what a callback has set."""
        if self._edits:
            self._edits.restore_policy()
            if self._edits.are_settings_edited(self.search.settings):
                self.search = self.model._make_search()

    def _should_repeat_starts(self) -> bool:
        """A native vector env cannot seed one slot, and running statistics make equal starts look different."""
        return not (self.access.is_native or self.model.loop.statistics)

    def _open_budget(self) -> None:
        self._set_budget_open(True)
        if self.search.has_converged(self.model.search_state):  # Whoever asks again wants more.
            self.model.search_state = self.model.search_state.renewed()

    def _set_budget_open(self, is_open: bool) -> None:
        self.budget.set_open(is_open)
        self.model._total_timesteps = self.model._num_timesteps_at_start + self.budget.nominal_steps

    def _has_converged(self) -> bool:
        is_due = self.budget.is_open and self.budget.steps >= FEWEST_TIMESTEPS
        return is_due and self.search.has_converged(self.model.search_state)

    def _stop_reason(self) -> str:
        if self._has_converged():
            return f"it stopped improving, after {self.budget.steps:,} steps"
        if self.budget.fraction() < 1:
            return "a callback stopped it"
        reason = f"it reached {self.budget.nearest_limit()}"
        if self.search.has_contest and not self.model.search_state.main.has_stalled:
            return f"{reason} while it was still improving, so a further `learn` may gain more"
        return reason


_UNCOMMON_STARTS = (
    "This env gave different starts for equal seeds, so particles cannot be compared on the same episodes. SIGNRL "
    "will score each on at least three unless `n_eval_episodes` is set. It learns faster if `reset` honours its seed."
)
