"""Hands out the numbers of episodes to the processes of one machine, with no lock and no message."""

import os
from collections.abc import Iterator
from pathlib import Path


class Queue:
    """Each process appends a byte to a file, and its number is where that byte landed. POSIX makes this atomic."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def restart(self) -> None:
        # Emptying the file instead would make some file systems write it to disk.
        Path(self.folder, "queue").unlink(missing_ok=True)

    def draw(self, n: int) -> Iterator[int]:
        """Numbers below `n` that no other process gets."""
        os.sched_yield()  # This worker may have displaced the process that has yet to wake the others.
        with Path(self.folder, "queue").open("ab", buffering=0) as file:
            while file.write(b".") and (number := file.tell() - 1) < n:
                yield number
