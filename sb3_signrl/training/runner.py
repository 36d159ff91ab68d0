"""Holds the back end of one `learn`, and opens another if a callback changes what the first was opened for."""

import contextlib
import operator
from typing import Any

from sb3_signrl import rollout
from sb3_signrl.checks import warn
from sb3_signrl.controllers.base import Parameters
from sb3_signrl.machine import n_cores
from sb3_signrl.rollout.base import Backend, Episodes, Rules
from sb3_signrl.rollout.compiled import CompiledBackend
from sb3_signrl.rollout.replay import Replayer, Steps
from sb3_signrl.rollout.wrapped import WrappedBackend
from sb3_signrl.search.generation import Search
from sb3_signrl.search.trial import Trial
from sb3_signrl.training import requirements
from sb3_signrl.training.clock import Clock
from sb3_signrl.training.edits import EnvEdits
from sb3_signrl.training.stability import Stabiliser, can_hide_instability
from sb3_signrl.training.variables import keep_originals, show_originals

_backend_settings = operator.attrgetter("backend", "gamma", "horizon", "episode_limit", "n_threads")


class Runner:
    """
    :param model: The SIGNRL that learns.
    :param deadline: As time.time().
    """

    backend: Backend

    def __init__(self, model: Any, access: rollout.Access, clock: Clock, deadline: float | None) -> None:
        self.model = model
        self.access = access
        self.deadline = deadline
        self._callback = clock.own_callback
        self._on_step = clock.live_step if self._callback else None
        self._edits = EnvEdits(model, access) if self._callback else None
        self._need: str | None = None  # What the callback has done that takes real steps.
        self._opened = contextlib.ExitStack()
        self._opened_for: tuple[Any, ...] | None = None
        self._replayer: Replayer | None = None
        self._specs: requirements.SpecBackend | None = None
        self._stabiliser: Stabiliser | None = None

    def open(self, search: Search) -> None:
        """In place of any back end that is open."""
        self.close()
        settings = search.settings
        if self._need and settings.backend == "compiled":
            raise ValueError(f"`backend` is 'compiled', but {self._need}. Use 'stepped'.")
        name = "stepped" if self._need else settings.backend
        rules = Rules(float(settings.gamma), settings.horizon, settings.episode_limit, self.deadline)
        n_threads = settings.n_threads or n_cores()
        opening = rollout.open_backend(name, self.access, search.controller, rules, n_threads, self._on_step)
        self.backend, reason = self._opened.enter_context(opening)
        self._announce(self._need or reason, was_chosen=settings.backend != "auto")
        self._opened_for = _backend_settings(settings)

        if self._callback and isinstance(self.backend, WrappedBackend):
            self._replayer = Replayer(self.backend, self.model.n_envs)
            self._opened.callback(keep_originals, self.model.get_vec_normalize_env())
        if isinstance(self.backend, CompiledBackend) and can_hide_instability(self.backend.scene, search.controller):
            self._stabiliser = self._opened.enter_context(contextlib.closing(Stabiliser(self.model, self.backend)))
        if scene := requirements.spec_scene(self.access, search.controller, self.backend):
            self._specs = requirements.SpecBackend(self.backend, scene, search.controller, rules, n_threads)
            self.backend = self._opened.enter_context(contextlib.closing(self._specs))
        if self._edits and (self._replayer or self._specs):
            self._edits.watch()

    def close(self) -> None:
        self._opened.close()
        self._replayer = self._specs = self._stabiliser = None
        if self._edits:
            self._edits.feed.steps = None

    def run(self, search: Search, trial: Trial) -> Episodes:
        self._follow_edits(search)
        episodes = self.backend.run(trial.parameters, trial.jobs)
        return self._stabiliser.charged(trial, episodes) if self._stabiliser else episodes

    def commit(self, episodes: Episodes) -> None:
        """The search has accepted these episodes."""
        self.backend.commit(episodes)
        if self._stabiliser:
            self._stabiliser.watch()

    def steps(self, trial: Trial, episodes: Episodes) -> Steps | None:
        """For a callback, if the kernel played these episodes."""
        if not (self._replayer and self._edits):
            return None
        self._edits.feed.steps = steps = Steps(self._replayer, trial.parameters, trial.jobs, episodes)
        show_originals(self.model.get_vec_normalize_env(), steps)
        return steps

    def check(self, search: Search, champion: Parameters) -> None:
        """Check the result of training on the env as it is now."""
        self._follow_edits(search)
        self.backend.confirm(champion)
        if self._specs and (misses := self._specs.misses(champion)):
            warn(requirements.in_words(misses))

    def _follow_edits(self, search: Search) -> None:
        """The kernel plays a copy of the env, which a callback may have left behind."""
        if not self._edits:
            return
        has_changed, need = self._edits.report()
        if need and self._replayer:
            self._need = f"the callback {self._callback} {need}"
            has_changed = True
        if has_changed or self._opened_for != _backend_settings(search.settings):
            self.open(search)

    def _announce(self, reason: str, was_chosen: bool) -> None:
        name = self.backend.name
        is_first = self._opened_for is None
        if not is_first and name == self.model.backend_used:
            return
        if name == "stepped" and self._callback and not was_chosen:
            if not is_first:
                warn(_LEFT_KERNEL.format(reason))
            elif self.access.has_whole_episodes:
                warn(_SLOW_CALLBACK.format(self._callback))
        self.model.backend_used = name
        self.model.logger.info(f"Using the {name} back end: {reason}.")


_SLOW_CALLBACK = (
    "The callback {} may need each real step, so SIGNRL is using its slowest back end. If it reads none of "
    'new_obs, actions and rewards and does not change the env, pass backend="episodes".'
)
_LEFT_KERNEL = (
    "SIGNRL goes on with its slowest back end, since {}. The last generation was compiled, and never stepped the env. "
    'Pass backend="stepped" for real steps from the start. To stay compiled, read steps from `locals`, and change '
    "all slots alike in `_on_rollout_start`."
)
