"""Ctrl-C and SIGTERM stop training, and never a save."""

import contextlib
import math
import signal
import time
from collections.abc import Iterator
from typing import Any

_GRACE_SECONDS = 10.0  # To get from a signal to the save. One that comes later shows that the first went unheard.


class Interrupts:
    def __init__(self) -> None:
        self.held = False
        self._pending = False
        self._raised_at = -math.inf

    @contextlib.contextmanager
    def handled(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not signal.SIG_IGN:  # As Ctrl-C is, in a shell's background job.
                    stack.callback(signal.signal, number, signal.signal(number, self._receive))
            yield

    def release(self) -> None:
        """Stop holding signals back, and raise one that came meanwhile."""
        self.held = False
        if self._pending:
            self._pending = False
            self._receive()

    def _receive(self, *_: Any) -> None:
        if self.held:
            self._pending = True
        elif time.monotonic() > self._raised_at + _GRACE_SECONDS:
            self._raised_at = time.monotonic()
            raise KeyboardInterrupt
