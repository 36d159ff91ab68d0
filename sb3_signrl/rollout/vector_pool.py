"""
The gate of an EnvPool: it gives common starts, and steps only the slots that have an episode to play.

A pool's envs are seeded once, when it is made. But in a copy of it whose envs all have one seed, each env's n-th reset
gives the same start. So the number n serves as an episode's seed, and an env reaches it by being reset often enough.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np

from sb3_signrl.checks import warn
from sb3_signrl.rollout.gate import SEEDS
from sb3_signrl.rollout.vector_batches import mapped, put


class PoolGate:
    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._step = pool.step
        self._reset = pool.reset
        self._size = pool.num_envs
        self._n_resets = np.zeros(self._size, int)
        self._hands: list[Iterator[int]] = []  # Empty while someone else uses the pool.
        self._playing = np.zeros(self._size, bool)
        self._ended: list[int] = []
        self._observations: Any = None
        self._has_warned = False

    @functools.cached_property
    def _copy(self) -> Any:
        spec = self._pool.spec
        # The pool's own envs have the seeds before this one, so evaluating on it gives fresh starts.
        seed = (max(spec.config.env_seed, default=spec.config.seed) + self._size) % 2**31
        return type(self._pool)(type(spec)(spec.config._replace(env_seed=[seed] * self._size)))

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        self._hands = []
        with mock.patch.object(self._pool, "step", self.step), mock.patch.object(self._pool, "reset", self.reset):
            yield

    def numbers(self, seeds: np.ndarray) -> np.ndarray:
        """A start that no env has passed for each seed, the same for equal ones. Deal them in rising order."""
        _, ranks, counts = np.unique(seeds, return_inverse=True, return_counts=True)
        if counts.max() > self._size and not self._has_warned:  # An env cannot go back to a start.
            self._has_warned = True
            warn(
                f"`env` is an EnvPool with num_envs={self._size}, but {counts.max()} controllers are to play from one "
                f"start. It learns in fewer steps with num_envs={counts.max() + 4} or more, on any number of threads."
            )
        return self._n_resets.max() + ranks

    def reset(self, *arguments: Any, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        hands = (keywords.get("options") or {}).get(SEEDS, {})
        self._hands = [iter(hand) for hand in hands.values()]
        if not hands:
            return self._reset(*arguments, **keywords)
        if self._observations is None:
            self._observations = mapped(np.array, self._reset()[0])
        self._playing[:] = False
        self._ended = []
        self._start(list(range(self._size)))
        return mapped(np.array, self._observations), {}

    def step(self, actions: np.ndarray, *arguments: Any, **keywords: Any) -> tuple[Any, ...]:
        """With next-step autoreset, as the pool's own."""
        if not self._hands:
            return self._step(actions, *arguments, **keywords)
        slots = self._playing.nonzero()[0]
        if self._ended:
            self._start(self._ended)
        rewards = np.zeros(self._size)
        terminated = np.zeros(self._size, bool)
        truncated = np.zeros(self._size, bool)
        infos = {}
        if len(slots):
            seen, rewards[slots], terminated[slots], truncated[slots], infos = self._copy.step(actions[slots], slots)
            put(self._observations, slots, seen)
            infos = mapped(functools.partial(self._spread, slots), infos)
        self._ended = (terminated | truncated).nonzero()[0].tolist()
        self._playing[self._ended] = False
        return mapped(np.array, self._observations), rewards, terminated, truncated, infos

    step.is_tap = reset.is_tap = True  # type: ignore[attr-defined]

    def _start(self, free: list[int]) -> None:
        numbers = np.array([next(self._hands[slot], -1) for slot in free])
        slots = np.array(free)[numbers >= 0]
        numbers = numbers[numbers >= 0]
        self._playing[slots] = True
        while len(slots):
            put(self._observations, slots, self._copy.reset(slots)[0])
            self._n_resets[slots] += 1
            is_behind = self._n_resets[slots] <= numbers
            slots, numbers = slots[is_behind], numbers[is_behind]

    def _spread(self, slots: np.ndarray, values: np.ndarray) -> np.ndarray:
        batch = np.zeros((self._size, *values.shape[1:]), values.dtype)
        batch[slots] = values
        return batch
