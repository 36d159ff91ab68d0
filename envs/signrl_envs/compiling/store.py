"""
What is slow to find about a user's plant, kept on disk between processes.

An entry is written whole or not at all, and holds a checksum of itself and its key. Any fault counts as a miss.
"""

import contextlib
import hashlib
import os
import pickle
import stat
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs

from signrl_envs.compiling.jit import version_of

MAX_BYTES = 200 * 2**20
MAX_ENTRIES = 2000
_SUFFIX = ".entry"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class Latest[T]:
    """The values that were last asked for, in memory."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: dict[str, T] = {}

    def recall(self, key: str, find: Callable[[], T]) -> T:
        value = self._values.pop(key, None)
        self._values[key] = value = find() if value is None else value
        for old in list(self._values)[: -self._size]:
            self._values.pop(old, None)
        return value


def folder() -> Path:
    """It has a name of its own, since old entries are deleted, and each user of a shared cache needs one."""
    parent = os.environ.get("SIGNRL_CACHE_DIR") or os.environ.get("NUMBA_CACHE_DIR")
    user = f"-{os.getuid()}" if hasattr(os, "getuid") else ""
    return Path(parent or platformdirs.user_cache_dir("sb3-signrl")).expanduser() / f"plants{user}"


def read(key: str) -> Any:
    """The value under this key, or None."""
    with contextlib.suppress(Exception):
        path = _path(key)
        data = path.read_bytes()
        payload = data[_CHECKSUM_BYTES:]
        if data[:_CHECKSUM_BYTES] == _checksum(path, payload):
            with contextlib.suppress(OSError):
                os.utime(path)  # The longest unused go first.
            return pickle.loads(payload)
    return None


def write(key: str, value: Any) -> None:
    payload = pickle.dumps(value)
    with contextlib.suppress(OSError, RuntimeError):  # The latter is for a user with no home.
        folder().mkdir(0o700, parents=True, exist_ok=True)
        path = _path(key)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=_SUFFIX, delete_on_close=False) as draft:
            draft.write(_checksum(path, payload) + payload)
            draft.close()
            os.replace(draft.name, path)
        _trim(path.parent)


def recall[T](key: str, find: Callable[[], T]) -> T:
    """The value under this key, which is found and written if there is none."""
    if entry := read(key):
        return entry[0]
    value = find()
    write(key, (value,))
    return value


def _path(key: str) -> Path:
    status = folder().lstat()
    # Entries are run as code, so nobody else may be able to write one.
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)):
        raise PermissionError(folder())
    name = hashlib.sha256((version_of(_path) + sys.version + key).encode()).hexdigest()
    return folder() / (name + _SUFFIX)


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _trim(parent: Path) -> None:
    entries = []
    for entry in os.scandir(parent):
        with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
            if entry.name.endswith(_SUFFIX):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    n_bytes = 0
    for n_newer, (_, size, path) in enumerate(sorted(entries, reverse=True)):
        n_bytes += size
        if n_bytes > MAX_BYTES or n_newer >= MAX_ENTRIES:
            Path(path).unlink(missing_ok=True)
