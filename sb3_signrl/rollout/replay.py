"""
A generation of the kernel as the steps of a VecEnv, for a user's callback.

Training keeps no steps. An episode is a function of its controller and its seed, so it is played again if one is read.
"""

import functools
import time
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from sb3_signrl.controllers import encoding
from sb3_signrl.controllers.base import Parameters
from sb3_signrl.rollout.base import Episodes, Jobs, dealing_order
from sb3_signrl.rollout.lookout import SHOWN
from sb3_signrl.rollout.wrapped import WrappedBackend

_WINDOW = 2**15  # Steps replayed at a time.
_MOST_TRACED = 2**19  # A trace gives each episode the room of its longest. This bounds that room.
_EDITABLE = ("new_obs", "rewards")  # Under real steps, an edit of these changes the episode.


class _Signals(NamedTuple):
    """The columns of a trace."""

    rewards: np.ndarray  # Of the step before.
    unnormalized: np.ndarray
    extra: np.ndarray
    observations: np.ndarray
    actions: np.ndarray
    disturbances: np.ndarray
    outcomes: np.ndarray  # Its first two steps hold whether the episode ended alive, and whether it failed.


class _Player(WrappedBackend):
    def signals(self, parameters: Parameters, jobs: Jobs, longest: int, extra: str) -> _Signals:
        """
        Each as [episode][step][entry].

        :param extra: The name of one of the simulation's own.
        """
        block = self._blocks[0]
        traced = (block.reward, block.tallied, getattr(self._simulations[0].lanes, extra))
        self._blocks[0] = block._replace(traced=traced)
        fields = (*traced, block.frame.observation, block.frame.action, block.disturbance)
        ends = np.cumsum([*map(len, fields)])
        trace = np.zeros((ends[-1] + 1, longest + 1, len(jobs.seeds)))
        self.run(parameters, jobs, trace)
        return _Signals(*np.split(trace.T, ends, axis=2))


class Replayer:
    """Shares no memory with the back end, so steps can still be read after that has moved on or closed."""

    def __init__(self, backend: WrappedBackend, n_slots: int) -> None:
        self.backend = backend
        self.n_slots = n_slots
        self.began = time.time()

    @functools.cached_property
    def player(self) -> _Player:
        backend = self.backend
        player = _Player(
            backend.scene, backend.controller, backend.rules._replace(deadline=None), 1, backend.normalizer
        )
        player.normalizer = None  # Each generation brings its own line.
        return player


class Steps:
    """
    Each slot plays its share of the episodes in turn, and then waits for the others. Set `tick`, and read that step.

    As in any VecEnv, the observation that comes with the end of an episode is the first of the next.
    """

    def __init__(self, replayer: Replayer, parameters: Parameters, jobs: Jobs, episodes: Episodes) -> None:
        self.replayer = replayer
        self.parameters = parameters
        self.n_slots = n_slots = replayer.n_slots
        self.tick = 0
        order = dealing_order(jobs.seeds)
        self.jobs = jobs.take(order)
        self.lengths = episodes.lengths[order].astype(int)
        hands = np.zeros((-(-len(order) // n_slots), n_slots), int)
        hands.flat[: len(order)] = self.lengths
        ends = hands.cumsum(axis=0).ravel()[: len(order)]
        self.starts = ends - self.lengths
        self.n_ticks = int(ends.max())
        self.endings: dict[int, list[int]] = defaultdict(list)  # The jobs that end in each tick.
        for job, end in enumerate(ends.tolist()):
            self.endings[end - 1].append(job)
        assert replayer.backend.ledger
        self._ledger = ledger = replayer.backend.ledger
        self._entries = [ledger.held[job] for job in order.tolist()]
        ledger.held = []
        self._summaries: dict[int, dict[str, Any]] = {}
        self.line = replayer.backend.line.copy()
        self._is_disturbed = len(replayer.backend.scene.events) > 0
        self._slots = range(n_slots)
        self._window: _Window | None = None
        self._first = 0  # The window's first tick.
        self._columns: dict[str, np.ndarray] = {}  # Those of the window that have been read.
        self._infos: list[dict[str, Any]] = []
        self._infos_tick = -1
        self._edited: str | None = None

    def end_episodes(self) -> list[dict[str, Any]]:
        """Record those that end in this tick. Returns what a Monitor says of each."""
        self.replayer.backend.rules.check_time()  # A slow callback may take far longer than the kernel did.
        summaries = []
        for job in self.endings.get(self.tick, ()):
            total, length, *_ = entry = self._entries[job]
            self._ledger.post(job % self.n_slots, entry)
            self._summaries[job] = {"r": round(total, 6), "l": length, "t": round(time.time() - self.replayer.began, 6)}
            summaries.append(self._summaries[job])
        if self.tick == self.n_ticks - 1:
            self._ledger.write()
        return summaries

    def read(self, name: str) -> Any:
        """The infos, or a column of `_Window`. A callback may call this at every step."""
        tick = self.tick
        if name == "infos":
            if tick != self._infos_tick:
                self._infos_tick = tick
                self._infos = [{"TimeLimit.truncated": False} for _ in self._slots]
                if self._is_disturbed or tick in self.endings:
                    self._fill_infos()
            return self._infos
        try:
            return self._columns[name][tick - self._first]
        except LookupError:
            column = self._current_window().column(name)
            self._columns[name] = column
            return column[tick - self._first]

    def edited(self) -> str | None:
        """The name of any column that was written to. The episodes were over by then."""
        for name in _EDITABLE:
            if self._window and name in self._columns:
                is_intact = self._columns[name].tobytes() == self._window.column(name).tobytes()
                self._edited = self._edited if is_intact else name
        return self._edited

    def _fill_infos(self) -> None:
        if self._is_disturbed:
            for info, force in zip(self._infos, self.read("disturbances"), strict=True):
                info["df"] = force
        for job in self.endings.get(self.tick, ()):
            self._infos[job % self.n_slots] |= self._current_window().last_info(job) | {"episode": self._summaries[job]}

    def _current_window(self) -> _Window:
        if self._window is None or self.tick not in self._window.ticks:
            self.edited()
            self._window = self._next_window()
            self._first = self.tick
            self._columns = {}
        return self._window

    def _next_window(self) -> _Window:
        longest = int(self.lengths.max())
        room = max(_MOST_TRACED, 8 * self.n_slots * longest)
        n_ticks = min(max(_WINDOW // self.n_slots, 4 * longest), self.n_ticks - self.tick)
        while True:
            window = _Window(self, range(self.tick, self.tick + n_ticks))
            if len(window.lengths) * window.lengths.max() <= room:
                return window
            n_ticks //= 2


class _Window:
    """Some ticks. Its columns are [tick][slot], under A2C's names."""

    def __init__(self, steps: Steps, ticks: range) -> None:
        self.ticks = ticks
        self.replayer = steps.replayer
        self.parameters = steps.parameters
        self.line = steps.line
        self.controller = steps.replayer.backend.controller
        # Each slot's latest job, and the steps since that began. A slot with no job shadows another.
        times = np.arange(ticks.start, ticks.stop + 1)
        jobs = np.empty((len(times), steps.n_slots), int)
        for slot in range(steps.n_slots):
            own = np.arange(slot % len(steps.starts), len(steps.starts), steps.n_slots)
            jobs[:, slot] = own[steps.starts[own].searchsorted(times, "right") - 1]
        ages = times[:, None] - steps.starts[jobs]
        lengths = steps.lengths[jobs]

        self.played = np.flatnonzero(np.bincount(jobs.ravel()))
        self.jobs = steps.jobs.take(self.played)
        self.lengths = steps.lengths[self.played]
        rows = self.played.searchsorted(jobs)
        self.is_playing = (ages < lengths)[:-1] & (np.arange(steps.n_slots) < len(steps.starts))
        self.is_last = (ages == lengths - 1)[:-1]
        self.acting = rows[:-1], np.minimum(ages, lengths - 1)[:-1]
        self.seeing = rows[1:], np.minimum(ages, lengths)[1:]

    @functools.cached_property
    def signals(self) -> _Signals:
        return self._play("state")

    def _play(self, extra: str) -> _Signals:
        player = self.replayer.player
        player.line[:] = self.line
        return player.signals(self.parameters, self.jobs, int(self.lengths.max()), extra)

    def column(self, name: str) -> np.ndarray:
        """One of those below, or a signal of the simulation."""
        if name in SHOWN:
            return (self.signals if name == "state" else self._play(name)).extra[self.seeing]
        return getattr(self, name)()

    def dones(self) -> np.ndarray:
        return self.is_last & self.is_playing

    def new_obs(self) -> np.ndarray:
        return _shaped(self.signals.observations[self.seeing], self.controller.observation_space).astype(np.float32)

    def original_obs(self) -> np.ndarray:
        return self.signals.unnormalized[self.seeing].astype(np.float32)

    def actions(self) -> np.ndarray:
        space = self.controller.action_space
        return encoding.decoder(space)(_shaped(self.signals.actions[self.acting], space))

    clipped_actions = actions

    def rewards(self) -> np.ndarray:
        return np.where(self.is_playing, self.signals.rewards[:, 1:, 0][self.acting], 0.0).astype(np.float32)

    def disturbances(self) -> np.ndarray:
        return self.signals.disturbances[self.acting] * self.is_playing[..., None]

    def last_info(self, job: int) -> dict[str, Any]:
        signals = self.signals
        row = self.played.searchsorted(job)
        last = row, self.lengths[row]
        observation = _shaped(signals.observations[last], self.controller.observation_space).astype(np.float32)
        is_alive, has_failed = signals.outcomes[row, :2, 0]
        info = {"TimeLimit.truncated": bool(is_alive), "terminal_observation": observation}
        return info | {"failed": True} if has_failed else info


def _shaped(flat: np.ndarray, space: Any) -> np.ndarray:
    return flat.reshape(*flat.shape[:-1], *space.shape)
