"""One call of `learn`, apart from the search: its back end, callbacks, budget, logs and warnings."""

import contextlib
import operator
import os
import time
import warnings
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import configure_logger, safe_mean

from sb3_signrl import rollout
from sb3_signrl.controllers.base import Parameters
from sb3_signrl.controllers.tally import SATURATED
from sb3_signrl.machine import n_cores
from sb3_signrl.rollout.base import Backend, Episodes, Rules, Stop
from sb3_signrl.rollout.replay import Replayer, Steps
from sb3_signrl.rollout.wrapped import WrappedBackend
from sb3_signrl.search.figures import Generation
from sb3_signrl.search.generation import Search
from sb3_signrl.search.state import SearchState
from sb3_signrl.search.trial import Trial
from sb3_signrl.training import requirements
from sb3_signrl.training.budget import DEFAULT_TIMESTEPS, FEWEST_TIMESTEPS, Budget
from sb3_signrl.training.clock import Clock
from sb3_signrl.training.edits import Edits
from sb3_signrl.training.endings import Endings
from sb3_signrl.training.variables import keep_originals, show_originals

_CALLER = 4  # The stack level of the user's code, from a method here that `learn` calls through a context manager.
_INNER_FILES = (str(Path(__file__).parent.parent) + os.sep, str(Path(contextlib.__file__).with_suffix("")))
_backend_settings = operator.attrgetter("backend", "gamma", "horizon", "episode_limit", "n_threads")


class Session:
    """:param model: The SIGNRL that learns."""

    backend: Backend

    def __init__(self, model: Any, search: Search, budget: Budget, callback: BaseCallback) -> None:
        self.model = model
        self.search = search
        self.budget = budget
        self.clock = Clock(model, callback)
        self._endings = Endings()
        self._latest: Generation | None = None
        self._surveyed = False
        self._opened = contextlib.ExitStack()  # Holds the back end.
        self._opened_for: tuple[Any, ...] | None = None
        self._replayer: Replayer | None = None
        self._set_policy: Parameters | None = None
        self._need: str | None = None  # What the callback has done that takes real steps.

    @contextlib.contextmanager
    def running(self, access: rollout.Access) -> Iterator[None]:
        """A callback or the time limit may end the block early."""
        model = self.model
        self._access = access
        self._can_seed = not access.is_native
        self._edits = Edits(model, access) if self.clock.own_callback else None
        with self.clock.running(), self._opened:
            if self._edits and self._edits.are_settings_edited(self.search.settings):
                self.search = model._make_search()
            self._open_backend()
            if self.backend.name == "compiled" and self.search.has_contest and not self.budget.has_limit:
                self._open_budget()
            with contextlib.suppress(Stop):
                yield
                self.clock.finish()
            if self._edits:
                self._follow_env(self._edits)
            self.backend.confirm(model.search_state.champion)
            if isinstance(self.backend, requirements.SpecBackend) and (
                misses := self.backend.misses(model.search_state.champion)
            ):
                warnings.warn(requirements.in_words(misses), stacklevel=_CALLER)
        if self._latest and self.budget.log_interval is not None:
            model.dump_logs()
        model.stop_reason = self._stop_reason()
        model.logger.info(f"Training ended because {model.stop_reason}.")
        if not model.loop.fingerprint:  # A plant charges for crashing.
            self._endings.warn_if_early(_CALLER + 1)

    def is_over(self) -> bool:
        if self._surveyed:  # However small the budget, a survey trains nothing.
            return False
        return self.budget.fraction() >= 1 or self._has_converged()

    def _has_converged(self) -> bool:
        is_due = self.budget.is_open and self.budget.steps >= FEWEST_TIMESTEPS
        return is_due and self.search.has_converged(self.model.search_state)

    def _open_budget(self) -> None:
        model = self.model
        self.budget.open()
        model._total_timesteps = model.num_timesteps + self.budget.nominal_steps
        if self.search.has_converged(model.search_state):  # Whoever asks again wants more.
            model.search_state = model.search_state.renewed()

    def _stop_reason(self) -> str:
        if self._has_converged():
            return f"it stopped improving, after {self.budget.steps:,} steps"
        if self.budget.fraction() < 1:
            return "a callback stopped it"
        reason = f"it reached {self.budget.nearest_limit()}"
        if self.search.has_contest and not self.model.search_state.main.has_stalled:
            return f"{reason} while it was still improving, so a further `learn` may gain more"
        return reason

    def play(self, trial: Trial) -> Episodes:
        if not (edits := self._edits):
            return self.clock.rollout(lambda: self.backend.run(trial.parameters, trial.jobs))

        def play() -> Episodes:
            self._follow_env(edits)
            return self.backend.run(trial.parameters, trial.jobs)

        before = self.model.policy.lower().parameters.take([0])
        episodes = self.clock.rollout(play, lambda episodes: self._steps(trial, episodes))
        self._set_policy = edits.policy(before)
        return episodes

    def _steps(self, trial: Trial, episodes: Episodes) -> Steps | None:
        if not self._replayer:
            return None
        steps = Steps(self._replayer, trial.parameters, trial.jobs, episodes)
        if normalizer := self.model.get_vec_normalize_env():
            show_originals(normalizer, steps)
        return steps

    def _follow_env(self, edits: Edits) -> None:
        """The kernel plays a copy of the env, which a callback may have left behind."""
        has_changed, need = edits.env()
        if need and self.backend.name == "compiled":
            self._need = need
            self._open_backend()
        elif has_changed or self._opened_for != _backend_settings(self.search.settings):
            self._open_backend()

    def _follow_model(self, edits: Edits) -> None:
        """The next generation starts from what a callback has set."""
        if self._set_policy:  # The champion has since been written over it.
            self.model.policy.lower().parameters.put(0, self._set_policy)
        if edits.are_settings_edited(self.search.settings):
            self.search = self.model._make_search()

    def account(self, before: SearchState, trial: Trial, episodes: Episodes, is_generation: bool) -> None:
        """The search has accepted these episodes."""
        model = self.model
        after = model.search_state
        self.backend.commit(episodes)
        self._surveyed = not is_generation
        generation = Generation(self.search.settings, before, after, trial, episodes)
        if episodes.infos:
            self._endings.watch(episodes, generation.played_by_policy() if is_generation else None)
        if self.budget.steps == 0:
            self.budget.warn_if_short(episodes.lengths.mean() * model.n_particles * self.search.n_episodes(after))
        # A wrapper's running statistics make equal starts look different.
        if before.starts_repeat and not after.starts_repeat and self._can_seed and not model.loop.statistics:
            warnings.warn(_UNCOMMON_STARTS, stacklevel=3)
        self.budget.spend(after.steps - before.steps, is_generation)
        used = min(self.budget.fraction(), 1.0)
        self.clock.show_progress(used)
        if is_generation:
            self._latest = generation
            if model.logger.output_formats and self.budget.log_is_due() and not self.is_over():
                model.dump_logs()
        if self._edits:
            self._follow_model(self._edits)

    def figures(self) -> dict[str, float]:
        """Of the latest generation."""
        if not self._latest:
            return {}
        episodes = self._latest.episodes
        saturation = float(np.nansum(episodes.tallies[:, SATURATED]) / episodes.lengths.sum())
        return self._latest.figures() | {"saturation": saturation}

    def _open_backend(self) -> None:
        """In place of any that is open."""
        self._opened.close()
        s = self.search.settings
        access = self._access
        own = self.clock.own_callback
        if self._need and s.backend == "compiled":
            raise ValueError(f"`backend` is 'compiled', but the callback {own} {self._need}. Use 'stepped'.")
        controller = self.search.controller
        rules = Rules(float(s.gamma), s.horizon, s.episode_limit, self.budget.deadline)
        n_threads = s.n_threads or n_cores()
        name = "stepped" if self._need else s.backend
        opening = rollout.open_backend(
            name, access, controller, rules, n_threads, self.clock.live_step if own else None
        )
        backend, reason = self._opened.enter_context(opening)
        if self._opened_for is None or backend.name != self.model.backend_used:
            self._announce(backend.name, f"the callback {own} {self._need}" if self._need else reason)
        self._opened_for = _backend_settings(s)
        self._replayer = Replayer(backend, self.model.n_envs) if own and isinstance(backend, WrappedBackend) else None
        if self._replayer and (normalizer := self.model.get_vec_normalize_env()):
            self._opened.callback(keep_originals, normalizer)
        scene = requirements.spec_scene(access, controller, backend)
        if self._edits and (self._replayer or scene):
            self._edits.watch_env()
        if scene:
            backend = requirements.SpecBackend(backend, scene, controller, rules, n_threads)
            self._opened.callback(backend.close)
        self.backend = backend

    def _announce(self, name: str, reason: str) -> None:
        own = self.clock.own_callback
        if name == "stepped" and own and self.search.settings.backend == "auto":
            if self._opened_for:
                warnings.warn(_LEFT_KERNEL.format(reason), skip_file_prefixes=_INNER_FILES)
            elif self._access.has_whole_episodes:
                warnings.warn(_SLOW_CALLBACK.format(own), skip_file_prefixes=_INNER_FILES)
        if self.budget.is_open and name != "compiled":  # It would take hours to stop improving.
            self.budget.is_open = False
            self.budget.max_steps = self.budget.nominal_steps = DEFAULT_TIMESTEPS
        self.model.backend_used = name
        self.model.logger.info(f"Using the {name} back end: {reason}.")


def start_counters(model: Any, steps: int, reset: bool, tb_log_name: str) -> None:
    """As SB3's `_setup_learn`, less its reset of the env, which would skip an episode and move VecNormalize."""
    model.start_time = time.time_ns()
    if model.ep_info_buffer is None or reset:
        model.ep_info_buffer = deque(maxlen=model._stats_window_size)
        model.ep_success_buffer = deque(maxlen=model._stats_window_size)
    if reset:
        model.num_timesteps = model._episode_num = 0
    model._num_timesteps_at_start = model.num_timesteps
    model._total_timesteps = model.num_timesteps + steps
    if not model._custom_logger:
        model._logger = configure_logger(model.verbose, model.tensorboard_log, tb_log_name, reset)


def write_logs(model: Any, session: Session | None) -> None:
    record = model.logger.record
    if session:
        session.clock.record_episodes()
        for name, value in session.figures().items():
            record(f"swarm/{name}", value)
    if model.ep_info_buffer:
        record("rollout/ep_rew_mean", safe_mean([info["r"] for info in model.ep_info_buffer]))
        record("rollout/ep_len_mean", safe_mean([info["l"] for info in model.ep_info_buffer]))
    if model.ep_success_buffer:
        record("rollout/success_rate", safe_mean(model.ep_success_buffer))
    elapsed = max(time.time_ns() - model.start_time, 1) / 1e9
    record("time/fps", int((model.num_timesteps - model._num_timesteps_at_start) / elapsed))
    record("time/iterations", model.generation, exclude="tensorboard")
    record("time/time_elapsed", int(elapsed), exclude="tensorboard")
    record("time/total_timesteps", model.num_timesteps, exclude="tensorboard")
    model.logger.dump(step=model.num_timesteps)


_SLOW_CALLBACK = (
    "The callback {} may need each real step, so SIGNRL is using its slowest back end. If it reads none of "
    'new_obs, actions and rewards and does not change the env, pass backend="episodes".'
)
_LEFT_KERNEL = (
    "SIGNRL goes on with its slowest back end, since {}. The last generation was compiled, and never stepped the env. "
    'Pass backend="stepped" for real steps from the start. To stay compiled, read steps from `locals`, and change '
    "all slots alike in `_on_rollout_start`."
)
_UNCOMMON_STARTS = (
    "This env gave different starts for equal seeds, so particles cannot be compared on the same episodes. SIGNRL "
    "will score each on at least three unless `n_eval_episodes` is set. It learns faster if `reset` honours its seed."
)
