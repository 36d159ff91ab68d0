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
from sb3_signrl.rollout import kernel
from sb3_signrl.rollout.base import Episodes, Jobs, dealing_order
from sb3_signrl.rollout.wrapped import WrappedBackend
from signrl_envs.simulation.simulator import Simulation

_WINDOW = 2**15  # Steps replayed at a time, which bounds the memory.


class _Signals(NamedTuple):
    """The columns of a trace."""

    rewards: np.ndarray  # Of the step before.
    unnormalized: np.ndarray
    observations: np.ndarray
    actions: np.ndarray
    disturbances: np.ndarray
    alive: np.ndarray
    failed: np.ndarray


class _Player(WrappedBackend):
    def _block(self, simulation: Simulation) -> kernel.Block:
        block = super()._block(simulation)
        return block._replace(traced=(block.reward, block.tallied, block.reward[:0]))

    def signals(self, parameters: Parameters, jobs: Jobs, longest: int) -> _Signals:
        """Each as [episode][step][entry]."""
        block = self._blocks[0]
        fields = (*block.traced[:2], block.frame.observation, block.frame.action, block.disturbance)
        ends = np.cumsum([*map(len, fields), 1])
        rows = np.zeros((len(jobs.seeds), longest + 1, ends[-1] + 1))
        self.run(parameters, jobs, rows)
        return _Signals(*np.split(rows, ends, axis=2))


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


class _Window(NamedTuple):
    """Some ticks, as [tick][slot]."""

    new_obs: np.ndarray
    original_obs: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    disturbances: np.ndarray
    last_steps: dict[int, dict[str, Any]]  # The info of each job's last step.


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
        seconds = round(time.time() - replayer.began, 6)
        outcomes = zip(episodes.totals[order].round(6).tolist(), self.lengths.tolist(), strict=True)
        self.summaries = [{"r": total, "l": length, "t": seconds} for total, length in outcomes]
        self._line = replayer.backend.line.copy()
        self._is_disturbed = len(replayer.backend.scene.events) > 0
        self._none_done = _read_only(np.zeros(n_slots, bool))
        self._window: Any = None
        self._ticks = range(0)
        self._infos: list[dict[str, Any]] = []
        self._infos_tick = -1

    def dones(self) -> np.ndarray:
        if self.tick not in self.endings:
            return self._none_done
        dones = np.zeros(self.n_slots, bool)
        dones[[job % self.n_slots for job in self.endings[self.tick]]] = True
        return dones

    def infos(self) -> list[dict[str, Any]]:
        tick = self.tick
        if tick != self._infos_tick:
            self._infos_tick = tick
            self._infos = infos = [{"TimeLimit.truncated": False} for _ in range(self.n_slots)]
            if self._is_disturbed:
                for info, force in zip(infos, self.read("disturbances"), strict=True):
                    info["df"] = force
            if tick in self.endings:
                self._replay()
                for job in self.endings[tick]:
                    infos[job % self.n_slots] |= self._window.last_steps[job]
        return self._infos

    def read(self, name: str) -> np.ndarray:
        """A field of `_Window`."""
        if self.tick not in self._ticks:
            self._replay()
        return getattr(self._window, name)[self.tick - self._ticks.start]

    def _replay(self) -> None:
        """Make sure that the window holds this tick."""
        if self.tick in self._ticks:
            return
        n_ticks = max(_WINDOW // self.n_slots, 4 * int(self.lengths.max()))
        ticks = range(self.tick, min(self.tick + n_ticks, self.n_ticks))
        jobs, steps = self._places(np.arange(ticks.start, ticks.stop + 1))
        played = np.flatnonzero(np.bincount(jobs.ravel()))
        rows = played.searchsorted(jobs)
        player = self.replayer.player
        player.line[:] = self._line
        signals = player.signals(self.parameters, self.jobs.take(played), int(self.lengths[played].max()))

        lengths = self.lengths[jobs]
        is_playing = (steps < lengths)[:-1] & (np.arange(self.n_slots) < len(self.lengths))
        acting = rows[:-1], np.minimum(steps, lengths - 1)[:-1]
        seeing = rows[1:], np.minimum(steps, lengths)[1:]
        shape = is_playing.shape
        observation_space, action_space = player.controller.observation_space, player.controller.action_space
        fields = (
            signals.observations[seeing].astype(np.float32).reshape(*shape, *observation_space.shape or ()),
            signals.unnormalized[seeing].astype(np.float32),
            encoding.decoder(action_space)(signals.actions[acting].reshape(*shape, *action_space.shape or ())),
            np.where(is_playing, signals.rewards[acting[0], acting[1] + 1, 0], 0.0).astype(np.float32),
            signals.disturbances[acting] * is_playing[..., None],
        )
        last_steps = self._last_steps(played, signals, observation_space.shape or ())
        self._window = _Window(*map(_read_only, fields), last_steps)  # type: ignore[call-arg, arg-type]
        self._ticks = ticks

    def _places(self, ticks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each slot's latest job at these ticks, and the steps since it began. A slot with none repeats another."""
        jobs = np.empty((len(ticks), self.n_slots), int)
        for slot in range(self.n_slots):
            first = slot % len(self.starts)
            jobs[:, slot] = first + self.n_slots * (self.starts[first :: self.n_slots].searchsorted(ticks, "right") - 1)
        return jobs, ticks[:, None] - self.starts[jobs]

    def _last_steps(self, jobs: np.ndarray, signals: _Signals, shape: tuple[int, ...]) -> dict[int, dict[str, Any]]:
        last = np.arange(len(jobs)), self.lengths[jobs]
        observations = signals.observations[last].astype(np.float32).reshape(-1, *shape)
        infos = {}
        for job, observation, alive, failed in zip(
            jobs.tolist(),
            observations,
            signals.alive[*last, 0].tolist(),
            signals.failed[*last, 0].tolist(),
            strict=True,
        ):
            info = {"episode": self.summaries[job], "TimeLimit.truncated": bool(alive)}
            infos[job] = info | {"terminal_observation": observation} | ({"failed": True} if failed else {})
        return infos


def _read_only(array: np.ndarray) -> np.ndarray:
    """The episode is over, so an edit could change nothing."""
    array.flags.writeable = False
    return array
