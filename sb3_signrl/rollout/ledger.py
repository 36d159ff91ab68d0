"""The kernel never steps the env, so the wrappers that record episodes are told of them afterwards."""

import csv
import math
import time
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from gymnasium.wrappers import RecordEpisodeStatistics, vector
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecMonitor

from sb3_signrl.loop.layers import Layer, Role, walk
from sb3_signrl.rollout.base import Episodes, dealing_order

_STATISTICS = (RecordEpisodeStatistics, vector.RecordEpisodeStatistics)
_RECORDERS = (Monitor, VecMonitor, *_STATISTICS)
_PATIENCE = 0.1  # Seconds. Writing a file, or to a worker, can take longer than a generation.

type Entry = tuple[float, int, float, float, float]
"""An episode's total and length, whether it survived, the seconds that it took, and the time.time() of its end."""


class Ledger:
    """
    Deals the episodes to the slots as the `stepped` back end does.

    :param access: The `Access` to the envs.
    :param time_limit: Theirs.
    :param is_watched: Whether a callback walks through the steps. Each episode is then held until it has seen the end.
    """

    def __init__(self, access: Any, time_limit: int | None, is_watched: bool) -> None:
        self.workers = access.workers
        self.is_watched = is_watched
        self.held: list[Entry] = []  # In the order of the jobs.
        self._monitors = [Recorder(own.wrapper, time_limit or math.inf) for own in recorders_of(access.venv)]
        self._pending: dict[int, list[Entry]] = defaultdict(list)
        self._written_at = time.time()
        self.workers.call_all("find_recorders")

    def add(self, seeds: np.ndarray, episodes: Episodes, began: float) -> None:
        """The episodes ran side by side. Each is given its steps' share of the time."""
        assert episodes.survived is not None
        now = time.time()
        order = slice(None) if self.is_watched else dealing_order(seeds)
        lengths = episodes.lengths[order].astype(int)
        seconds = lengths * ((now - began) / lengths.sum())
        fields = (episodes.totals[order], lengths, episodes.survived[order], seconds, began + seconds.cumsum())
        entries = list(zip(*(field.tolist() for field in fields), strict=True))
        if self.is_watched:
            self.held += entries
            return
        for slot in range(min(self.workers.size, len(entries))):
            self._pending[slot] += entries[slot :: self.workers.size]
        if now - self._written_at >= _PATIENCE:
            self.write()

    def post(self, slot: int, entry: Entry) -> None:
        """A held episode ends now. Other processes hear of it at the next `write`."""
        self._pending[slot].append((*entry[:-1], time.time()))
        if not self.workers.concurrent:
            self.write()

    def write(self) -> None:
        pending, self._pending = self._pending, defaultdict(list)
        for slot, entries in pending.items():
            self.workers.send([slot], "record", entries)
            for monitor in self._monitors:
                monitor.record(entries)
        for _ in pending:
            self.workers.receive()
        self._written_at = time.time()


class Recorder(NamedTuple):
    wrapper: Any
    time_limit: float  # That inside the wrapper. It does not see the end of an episode that is cut outside it.

    def record(self, entries: list[Entry]) -> None:
        """Leave the wrapper as if these episodes had passed through it."""
        wrapper, time_limit = self
        kind = type(wrapper)
        rows = []
        for total, length, survived, seconds, ended_at in entries:
            if kind is Monitor:
                wrapper.total_steps += length
            if survived and length < time_limit:
                continue
            if kind in _STATISTICS:
                wrapper.return_queue.append(total)
                wrapper.length_queue.append(length)
                wrapper.time_queue.append(round(seconds, 6))
                wrapper.episode_count += 1
                continue
            if kind is Monitor:
                wrapper.episode_returns.append(total)
                wrapper.episode_lengths.append(length)
                wrapper.episode_times.append(ended_at - wrapper.t_start)
            else:
                wrapper.episode_count += 1
            if wrapper.results_writer:
                rows.append((round(total, 6), length, round(ended_at - wrapper.t_start, 6)))
        if rows:  # The writer's own `write_row` flushes the file for each.
            csv.writer(wrapper.results_writer.file_handler).writerows(rows)
            wrapper.results_writer.file_handler.flush()


def is_recorder(layer: Layer) -> bool:
    return type(layer.wrapper) in _RECORDERS and layer.role is not Role.PART


def recorders_of(env: Any) -> list[Recorder]:
    recorders = []
    time_limit = math.inf
    for layer in reversed(list(walk(env))):
        if layer.role is Role.TIME_LIMIT:
            time_limit = min(time_limit, layer.time_limit)
        elif is_recorder(layer):
            recorders.append(Recorder(layer.wrapper, time_limit))
    return recorders
