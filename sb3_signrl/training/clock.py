"""
Gives SB3's callbacks the ticks that A2C would: one `on_step` for every `n_envs` steps.

Episodes are laid end to end and cut into ticks after they are played. Stock callbacks act only at ticks
that can be worked out beforehand, so all others are counted in bulk and cost nothing.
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


def _own_callback(callback: sb3.BaseCallback) -> str | None:
    """The name of a callback that may need real steps, if there is one."""
    for member in _ticked(callback):
        if not _is_stock(member):
            return type(member).__name__
        if isinstance(member, sb3.EventCallback) and not isinstance(member, sb3.LogEveryNTimesteps):
            for child in (member.callback, getattr(member, "callback_on_new_best", None)):
                if child is not None and (name := _own_callback(child)):
                    return name
    return None


class Clock:
    """Counts the model's timesteps and episodes during one `learn`. Raises `Stop` when a callback says so."""

    def __init__(self, model: BaseAlgorithm, callback: sb3.BaseCallback) -> None:
        self.model = model
        self.callback = callback
        self.own_callback = _own_callback(callback)
        self._members = list(_ticked(callback))
        self._bars = [member for member in self._members if isinstance(member, sb3.ProgressBarCallback)]
        self._steps = self._ticks = 0
        self._live = False
        # Batches of episodes not yet in SB3's buffers: the step at which each ends, its total, length and info.
        self._pending: list[tuple[np.ndarray, np.ndarray, np.ndarray, Any]] = []
        self._own = not all(map(_is_stock, self._members))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.callback.on_training_start({"self": self.model, "total_timesteps": self.model._total_timesteps}, globals())
        try:
            yield
        except BaseException:
            for member in self._bars:  # One left open would keep hold of the terminal.
                member.pbar.close()
            raise
        self.record_episodes()

    def end(self) -> None:
        self.callback.on_training_end()

    def rollout(self, play: Callable[[], Episodes]) -> Episodes:
        self.callback.on_rollout_start()
        episodes = play()
        self._replay(episodes)
        self.callback.on_rollout_end()
        return episodes

    def live_step(self, variables: dict[str, Any]) -> None:
        """Pass on one real step of the VecEnv."""
        self._live = True
        self.model.num_timesteps += self.model.n_envs
        self._tick(variables)

    def _replay(self, episodes: Episodes) -> None:
        """Tick through the steps of these episodes, unless they were live. Less than a tick is carried forward."""
        lengths = episodes.lengths.copy()
        ends = self._steps + lengths.cumsum()
        self._pending.append((ends, episodes.totals, lengths, episodes.infos))
        self._steps = int(ends[-1])
        if self._live:
            self._ticks = self._steps
        self._run_to(self._steps // self.model.n_envs)
        if len(self._pending) > 100:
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

    def _tick(self, variables: dict[str, Any]) -> None:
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
