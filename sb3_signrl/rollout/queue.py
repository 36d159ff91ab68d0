"""Hands out the numbers of episodes to the processes of one machine, with no lock and no message."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from signrl_envs.compiling.jit import jit


class Queue:
    """A counter and a flag in a file. Each process maps it on unpickling, and then the file may go."""

    N_BYTES = 128  # The flag is read at every step, so it has a cache line of its own.

    def __init__(self, path: str) -> None:
        self.path = path
        self._counter = np.asarray(np.memmap(path, np.int64, "r+"))
        self.called_off = self._counter[-1:].data

    def __reduce__(self) -> tuple[Any, ...]:
        return Queue, (self.path,)

    def restart(self) -> None:
        self._counter[0] = 0

    def call_off(self) -> None:
        """Every worker drops its episode at the next step."""
        self.called_off[0] = 1

    def draw(self, n: int) -> Iterator[int]:
        """Numbers below `n` that no other process gets."""
        os.sched_yield()  # This worker may have displaced the process that has yet to wake the others.
        while (number := _take(self._counter)) < n:
            yield number


@jit
def _take(counter: np.ndarray) -> int:
    return _fetch_and_increment(counter)


@intrinsic
def _fetch_and_increment(_: Any, counter: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", address, context.get_constant(types.int64, 1), "monotonic")

    return types.int64(counter), generate
