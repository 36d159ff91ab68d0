"""
A pytest plugin for `make coverage`: a line counts as covered once Numba compiles it.

Machine code is not traced, so its branches count only where a test also runs them in Python.
NUMBA_JIT_COVERAGE does the same, but fails with coverage 7.19. NUMBA_DISABLE_JIT cannot run LLVM intrinsics.
"""

from collections import defaultdict

import coverage
import pytest
from numba.core import event


class CompiledLines(event.Listener):
    def __init__(self):
        self.arcs = defaultdict(set)

    def on_start(self, compilation):
        function = compilation.data["dispatcher"].py_func
        code = function.__code__
        if str(function.__module__).startswith(("sb3_signrl.", "signrl_envs.")):
            # An arc from a line to itself marks the line, and no branch.
            self.arcs[code.co_filename] |= {(line, line) for _, _, line in code.co_lines() if line}

    def on_end(self, compilation):
        pass


_compiled = CompiledLines()
event.register("numba:compile", _compiled)


@pytest.fixture(scope="session", autouse=True)
def _count_compiled_lines():
    yield
    coverage.Coverage.current().get_data().add_arcs(_compiled.arcs)
