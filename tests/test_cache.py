"""The disk cache never runs stale code, and its faults cost a recompile."""

import errno
import importlib
import sys

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

from signrl_envs.compiling import jit


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports a small package as a new process would, and gives its compiled function."""
    package = tmp_path / "cached_package"
    package.mkdir()
    (package / "__init__.py").write_text(
        "from signrl_envs.compiling.jit import jit\nfrom .constants import SCALE\nscaled = jit(lambda x: SCALE * x)\n"
    )
    (package / "constants.py").write_text("SCALE = 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))

    def load():
        jit._source_digest.cache_clear()
        for name in (package.name, f"{package.name}.constants"):
            sys.modules.pop(name, None)
        return importlib.import_module(package.name).scaled

    return load


def test_an_edit_to_a_file_that_never_mentions_numba_is_noticed(load, tmp_path):
    assert load()(1) == 2
    (tmp_path / "cached_package" / "constants.py").write_text("SCALE = 30\n")
    assert load()(1) == 30


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-40], lambda data: data[:100] + bytes(200) + data[300:]],
    ids=["empty", "cut", "zeroed"],
)
def test_a_damaged_cache_is_rebuilt(load, tmp_path, pattern, damage):
    load()(1)
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    for n_hits in (0, 1):
        function = load()
        assert function(1) == 2
        assert function.stats.cache_hits.total() == n_hits


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_cache_that_cannot_be_written_is_done_without(load, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, "cannot write")

    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", refuse)
    assert load()(1) == 2
