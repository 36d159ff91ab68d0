"""Numba's disk cache, made so that a damaged, full or read-only one costs a recompile and nothing more."""

import contextlib
import hashlib
import pickle
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys
from numba.core.serialize import dumps


class _CheckedFiles(IndexDataCacheFile):
    """
    Each entry holds a checksum, since damaged machine code would crash the process.

    It also holds its key: after a failed write, the index can point to another signature's file.
    """

    def save(self, key: Any, data: Any) -> None:
        payload = dumps((key, data))
        super().save(key, (hashlib.sha256(payload).digest(), payload))

    def load(self, key: Any) -> Any:
        entry = super().load(key)
        if entry is None or entry[0] != hashlib.sha256(entry[1]).digest():
            return None
        saved_key, data = pickle.loads(entry[1])
        return data if saved_key == key else None

    def _load_index(self) -> dict[Any, str]:
        try:
            return dict(super()._load_index())
        except Exception:  # Unpickling garbage can raise anything. The next save writes a new index.
            return {}


class ForgivingCache(FunctionCache):
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            rtsys.initialize(context)  # Numba would also import all its own functions, which only compiling needs.
            return self._load_overload(signature, context)
        except Exception:
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, result)
