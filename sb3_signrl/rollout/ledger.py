"""The kernel never steps the env, so the wrappers that record episodes are told of them afterwards."""

import csv
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.wrappers import RecordEpisodeStatistics
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecMonitor

from sb3_signrl.loop.layers import Layer, Role, walk
from sb3_signrl.rollout.base import Episodes, dealing_order

RECORDERS = (Monitor, RecordEpisodeStatistics, VecMonitor)
_PATIENCE = 0.1  # Seconds. Writing a file, or to a worker, can take longer than a generation.


class Entries(NamedTuple):
    """An entry for each episode."""

    totals: np.ndarray
    lengths: np.ndarray
    survived: np.ndarray
    seconds: np.ndarray
    ended_at: np.ndarray  # As time.time().

    def take(self, rows: np.ndarray) -> Entries:
        return Entries(*(field[rows] for field in self))


class Ledger:
    """
    Deals the episodes to the slots as the `stepped` back end does.

    :param access: The `Access` to the envs.
    :param time_limit: Theirs.
    :param is_prompt: Whether to write each generation at once, for a callback that may read it.
    """

    def __init__(self, access: Any, time_limit: int | None, is_prompt: bool) -> None:
        self.workers = access.workers
        self.monitors = [layer.wrapper for layer in walk(access.venv) if is_recorder(layer)]
        self.time_limit = time_limit or math.inf
        self._patience = 0.0 if is_prompt else _PATIENCE
        self._pending: list[tuple[np.ndarray, ...]] = []
        self._written_at = time.time()

    def add(self, seeds: np.ndarray, episodes: Episodes, began: float) -> None:
        """The episodes ran side by side. Each is given its steps' share of the time."""
        assert episodes.survived is not None
        now = time.time()
        order = dealing_order(seeds)
        lengths = episodes.lengths[order]
        steps = lengths.cumsum()
        pace = (now - began) / steps[-1]
        slots = np.arange(len(order)) % self.workers.size
        fields = (episodes.totals[order], lengths, episodes.survived[order], pace * lengths, began + pace * steps)
        self._pending.append((slots, *fields))
        if now - self._written_at >= self._patience:
            self.write()

    def write(self) -> None:
        if not self._pending:
            return
        slots, *fields = map(np.concatenate, zip(*self._pending, strict=True))
        entries = Entries(*fields)
        self._pending = []
        for slot in range(self.workers.size):
            self.workers.send([slot], "record", entries.take(slots == slot))
        for _ in range(self.workers.size):
            self.workers.receive()
        for monitor in self.monitors:
            _record(monitor, entries, self.time_limit)
        self._written_at = time.time()


def is_recorder(layer: Layer) -> bool:
    return type(layer.wrapper) in RECORDERS and layer.role is not Role.PART


def record_in(env: Any, entries: Entries) -> None:
    """Leave the env's recording wrappers as if these episodes had passed through them."""
    time_limit = math.inf
    for layer in reversed(list(walk(env))):
        if layer.role is Role.TIME_LIMIT:
            time_limit = min(time_limit, layer.time_limit)
        elif is_recorder(layer):
            _record(layer.wrapper, entries, time_limit)


def _record(wrapper: Any, entries: Entries, time_limit: float) -> None:
    """:param time_limit: That inside the wrapper. It does not see the end of an episode that is cut outside it."""
    ended = entries.take((entries.survived == 0) | (entries.lengths >= time_limit))
    lengths = ended.lengths.astype(int).tolist()
    if isinstance(wrapper, RecordEpisodeStatistics):
        wrapper.return_queue.extend(ended.totals.tolist())
        wrapper.length_queue.extend(lengths)
        wrapper.time_queue.extend(ended.seconds.round(6).tolist())
        wrapper.episode_count += len(lengths)
        return
    times = ended.ended_at - wrapper.t_start
    if isinstance(wrapper, Monitor):
        wrapper.episode_returns += ended.totals.tolist()
        wrapper.episode_lengths += lengths
        wrapper.episode_times += times.tolist()
        wrapper.total_steps += int(entries.lengths.sum())
    else:
        wrapper.episode_count += len(lengths)
    if wrapper.results_writer:
        _write_rows(wrapper.results_writer, ended.totals.round(6).tolist(), lengths, times.round(6).tolist())


def _write_rows(writer: Any, *columns: Sequence[float]) -> None:
    """Its own `write_row` flushes the file for each row."""
    csv.writer(writer.file_handler).writerows(zip(*columns, strict=True))
    writer.file_handler.flush()
