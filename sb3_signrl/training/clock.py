"""
Gives SB3's callbacks the ticks that A2C would: one `on_step` for every `n_envs` steps.

Episodes are laid end to end and cut into ticks after they are played. Stock callbacks act only at ticks
that can be worked out beforehand, so all others are counted in bulk and cost nothing.
A user's own callback gets every tick: live from the `stepped` back end, or from the kernel's `Steps`.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from stable_baselines3.common import callbacks as sb3
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_signrl.loop.layers import full_name
from sb3_signrl.rollout.base import Episodes, Stop
from sb3_signrl.rollout.replay import Steps
from sb3_signrl.training.variables import Variables

_STOCK = {
    full_name(cls)
    for cls in (
        sb3.CallbackList,
        sb3.CheckpointCallback,
        sb3.EvalCallback,
        sb3.EveryNTimesteps,
        sb3.LogEveryNTimesteps,
        sb3.ProgressBarCallback,
        sb3.StopTrainingOnMaxEpisodes,
        sb3.StopTrainingOnNoModelImprovement,
        sb3.StopTrainingOnRewardThreshold,
    )
} | {"rl_zoo3.callbacks.TrialEvalCallback", "rl_zoo3.callbacks.SaveVecNormalizeCallback"}


def _is_stock(callback: sb3.BaseCallback) -> bool:
    if type(callback) is sb3.ConvertCallback:
        return callback.callback is None
    return full_name(type(callback)) in _STOCK and not {"on_step", "_on_step"} & vars(callback).keys()


def _ticked(callback: sb3.BaseCallback) -> Iterator[Any]:
    """The callbacks that get every tick."""
    yield callback
    if type(callback) is sb3.CallbackList:
        for child in callback.callbacks:
            yield from _ticked(child)


def _own_callbacks(callback: sb3.BaseCallback) -> Iterator[sb3.BaseCallback]:
    """Those that may read any step, or change anything."""
    for member in _ticked(callback):
        if not _is_stock(member):
            yield member
        elif isinstance(member, sb3.EventCallback) and not isinstance(member, sb3.LogEveryNTimesteps):
            for child in (member.callback, getattr(member, "callback_on_new_best", None)):
                yield from _own_callbacks(child) if child is not None else ()


def _shares(callback: Any, variables: Variables) -> bool:
    """Whether it and its children hold these very variables, and have no way of their own to take in a step's."""
    methods = (callback.update_locals, callback.update_child_locals)
    if callback.locals is not variables or any(method.__module__ != sb3.__name__ for method in methods):
        return False
    children = callback.callbacks if isinstance(callback, sb3.CallbackList) else []
    if isinstance(callback, sb3.EventCallback) and callback.callback is not None:
        children = [callback.callback]
    return all(_shares(child, variables) for child in children)


class Clock:
    """Counts the model's timesteps and episodes during one `learn`. Raises `Stop` when a callback says so."""

    def __init__(self, model: BaseAlgorithm, callback: sb3.BaseCallback) -> None:
        self.model = model
        self.callback = callback
        own = list(_own_callbacks(callback))
        self.own_callback = type(own[0]).__name__ if own else None
        self._variables: Any = Variables() if own else {}
        self._pushes_variables = False
        self._members = list(_ticked(callback))
        self._bars = [member for member in self._members if isinstance(member, sb3.ProgressBarCallback)]
        self._steps = self._ticks = 0
        self._live = False
        # Batches of episodes not yet in SB3's buffers: the step at which each ends, its total, length and info.
        self._pending: list[tuple[np.ndarray, np.ndarray, np.ndarray, Any]] = []
        self._stock = list(filter(_is_stock, self._members))
        self._own = [member for member in self._members if member not in self._stock]
        self._on_own_step = self._own[0].on_step if len(self._own) == 1 else sb3.CallbackList(self._own)._on_step

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._variables |= {"self": self.model, "total_timesteps": self.model._total_timesteps}
        self.callback.on_training_start(self._variables, globals())
        self._pushes_variables = bool(self.own_callback) and not _shares(self.callback, self._variables)
        try:
            yield
        except BaseException:
            for member in self._bars:  # One left open would keep hold of the terminal.
                member.pbar.close()
            raise
        self.record_episodes()

    def end(self) -> None:
        self.callback.on_training_end()

    def rollout(self, play: Callable[[], Episodes], steps_of: Callable[[Episodes], Any] | None = None) -> Episodes:
        """:param steps_of: Gives the `Steps` of the episodes, if they can be replayed."""
        self.callback.on_rollout_start()
        episodes = play()
        if steps_of and (steps := steps_of(episodes)):
            self._walk(steps)
        else:
            self._replay(episodes)
        self.callback.on_rollout_end()
        return episodes

    def live_step(self, variables: dict[str, Any]) -> None:
        """Pass on one real step of the VecEnv."""
        self._live = True
        self._variables.steps = None
        self.model.num_timesteps += self.model.n_envs
        self._tick(variables)

    def _walk(self, steps: Steps) -> None:
        """Tick through these steps. Stock callbacks are left out of the ticks at which they cannot act."""
        model = self.model
        self._variables.steps = steps
        first = 0
        for last in sorted(steps.endings):
            while first <= last:
                wait = 1 if self._pushes_variables else min(map(self._wait, self._stock), default=math.inf)
                due = int(min(first + wait - 1, last))
                self._pass(steps, range(first, due))
                steps.tick = due
                for summary in steps.end_episodes():
                    model._episode_num += 1
                    if math.isfinite(summary["r"]):
                        model.ep_info_buffer.append(summary)  # type: ignore[union-attr]
                model.num_timesteps += model.n_envs
                self._tick(dict(self._variables) if self._pushes_variables else None)
                first = due + 1

    def _pass(self, steps: Steps, ticks: range) -> None:
        """Only the user's own callbacks get these. This loop is all that they cost, so it uses only local names."""
        model = self.model
        n_envs = model.n_envs
        n_passed = len(ticks)
        goes_on = True
        if self._own:
            on_step = self._on_own_step
            for steps.tick in ticks:
                model.num_timesteps += n_envs
                if not on_step():
                    n_passed = steps.tick + 1 - ticks.start
                    goes_on = False
                    break
        else:
            model.num_timesteps += n_passed * n_envs
        for member in self._stock:
            member.n_calls += n_passed
            member.num_timesteps = model.num_timesteps
        if not goes_on:
            raise Stop

    def _replay(self, episodes: Episodes) -> None:
        """Tick through the steps of these episodes, unless they were live. Less than a tick is carried forward."""
        if self.own_callback:
            self._variables.steps = None
        lengths = episodes.lengths.copy()
        ends = self._steps + lengths.cumsum()
        self._pending.append((ends, episodes.totals, lengths, episodes.infos))
        self._steps = int(ends[-1])
        if self._live:
            self._ticks = self._steps
        self._run_to(self._steps // self.model.n_envs)
        if len(self._pending) > 100 or self.own_callback:
            self.record_episodes()

    def finish(self) -> None:
        """Count the steps still carried, as a last tick."""
        self._run_to(-(-self._steps // self.model.n_envs))
        self.show_progress(1.0)

    def show_progress(self, fraction: float) -> None:
        self.model._current_progress_remaining = 1 - fraction
        for member in self._bars:
            member.pbar.total = self.model._total_timesteps - self.model._num_timesteps_at_start
            member.pbar.update(round(fraction * member.pbar.total) - member.pbar.n)

    def record_episodes(self) -> list[tuple[int, dict[str, Any]]]:
        """Put the episodes that have ended into SB3's buffers. Returns the slot and info of those in the last tick."""
        if not self._pending:
            return []
        n_envs = self.model.n_envs
        ends, totals, lengths = (np.concatenate([batch[i] for batch in self._pending]) for i in range(3))
        infos = [info for batch in self._pending for info in batch[3] or ()]
        earlier, ended = ends.searchsorted([(self._ticks - 1) * n_envs, self._ticks * n_envs], side="right").tolist()
        in_last_tick = []
        for k in range(max(0, min(earlier, ended - self.model._stats_window_size)), ended):
            info = {"episode": {"r": float(totals[k]), "l": int(lengths[k])}} | (infos[k] if infos else {})
            if math.isfinite(totals[k]):
                self.model._update_info_buffer([info], np.ones(1, bool))
            if k >= earlier:
                in_last_tick.append((int(ends[k] - 1) % n_envs, info))
        self.model._episode_num += ended
        rest = (ends[ended:], totals[ended:], lengths[ended:], infos[ended:])
        self._pending = [rest] if ended < len(ends) else []
        return in_last_tick

    def _run_to(self, last_tick: int) -> None:
        n_envs = self.model.n_envs
        while self._ticks < last_tick:
            wait = 1 if self._own else min([self._wait(member) for member in self._members])
            quiet = wait > 1 and int(min(wait - 1, last_tick - self._ticks))
            if quiet:
                self.model.num_timesteps += quiet * n_envs
                self._ticks += quiet
                for member in self._members:
                    member.n_calls += quiet
                    member.num_timesteps = self.model.num_timesteps
            if self._ticks < last_tick:
                self.model.num_timesteps += n_envs
                self._ticks += 1
                dones = np.zeros(n_envs, bool)
                infos: list[dict[str, Any]] = [{} for _ in range(n_envs)]
                if self._next_end() <= self._ticks:
                    for slot, info in self.record_episodes():
                        dones[slot] = True
                        infos[slot] = info
                self._tick({"dones": dones, "infos": infos})

    def _tick(self, variables: dict[str, Any] | None) -> None:
        if variables:
            self.callback.update_locals(variables)
        if not self.callback.on_step():
            raise Stop

    def _next_end(self) -> float:
        """The tick in which the first pending episode ends."""
        return math.ceil(self._pending[0][0][0] / self.model.n_envs) if self._pending else math.inf

    def _wait(self, member: Any) -> float:
        """Ticks until the next one at which this stock callback may act."""
        if isinstance(member, sb3.EveryNTimesteps):
            due = member.last_time_trigger + member.n_steps - self.model.num_timesteps
            return max(1, math.ceil(due / self.model.n_envs))
        if isinstance(member, sb3.StopTrainingOnMaxEpisodes):
            return max(1, self._next_end() - self._ticks)
        period = getattr(member, "eval_freq", None) or getattr(member, "save_freq", 0)
        if period > 0:
            return period - member.n_calls % period if period % 1 == 0 else 1
        acts_always = isinstance(member, sb3.StopTrainingOnRewardThreshold | sb3.StopTrainingOnNoModelImprovement)
        return 1 if acts_always else math.inf
