"""The disk cache never runs stale code, and its faults cost a recompile."""

import contextlib
import errno
import gc
import importlib
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from numba.core import event
from numba.core.caching import IndexDataCacheFile

from signrl_envs import Plant
from signrl_envs.compiling import compiler, jit, store
from signrl_envs.compiling.linking import as_a_whole
from signrl_envs.simulation import calibration
from signrl_envs.simulation.simulator import Simulation
from tests.helpers import python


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


@pytest.fixture
def restart(tmp_path, monkeypatch):
    """Gives an empty cache of plants, and a function that forgets all that a new process would not know."""
    monkeypatch.setenv("SIGNRL_CACHE_DIR", str(tmp_path / "plants"))

    def restart():
        for memory in (compiler._formulas, compiler._objects, compiler._programs, calibration._findings):
            monkeypatch.setattr(memory, "_values", {})

    restart()
    return restart


def decay(rate, **changes):
    return Plant(step=lambda x: rate * x, cost=lambda x: x @ x, start=[1.0], actions=2).replace(**changes)


def next_state(plant):
    simulation = Simulation(plant, compiled=True)
    simulation.advance(lane=0)
    simulation.advance()
    return simulation.lanes.state[0, 0]


@contextlib.contextmanager
def no_compiling():
    with event.install_recorder("numba:compile") as recorder:
        yield
    assert not recorder.buffer


SCRIPT = """
import sys
import numpy as np
from numba.core import event
from sb3_signrl import ControlLaw, Plant, SIGNRL, Uniform

rate = float(sys.argv[1])
TABLE = np.array([[1.0, 2.0], [3.0, 4.0]])
plant = Plant(
    step=lambda x, u: rate * x + 0 * u,
    cost=lambda x: (TABLE[int(x[0] > 9) :] @ TABLE[0])[0] * x[0],  # It has no formula, and calls BLAS.
    start=[1.0],
    actions=[(-9, 9)],
    max_steps=2,
)
law = ControlLaw(lambda y, p: rate * y + 0 * p.gain, params={"gain": Uniform(0, 1)})
with event.install_recorder("numba:compile") as recorder:
    model = SIGNRL(law, plant.make(), backend="compiled", gamma=1).learn(max_generations=1)
print(len(recorder.buffer), model.ep_info_buffer[-1]["r"], model.predict(np.ones(1))[0][0])
"""


def test_a_new_process_compiles_neither_plant_nor_law_for_other_numbers(restart):
    first, second = (python("-c", SCRIPT, rate).split() for rate in ("0.5", "2"))
    assert int(first[0]) > 0
    assert [float(value) for value in first[1:]] == [-7.5, 0.5]
    assert [float(value) for value in second] == [0, -15, 2]


def test_a_sweep_compiles_once_and_frees_its_programs():
    earliest = Simulation(decay(0.25), compiled=True)
    with no_compiling():
        second = weakref.ref(compiler.compile_plant(decay(0.75)))
        assert [next_state(decay(rate, max_steps=2)) for rate in range(40)] == list(range(40))
    gc.collect()
    assert second() is None
    earliest.advance(lane=0)
    earliest.advance()
    assert earliest.lanes.state[0, 0] == 0.25


EDITED = """
import enum, types, typing
import numpy as np
NUMBER = 1.0
ARRAY = np.ones(2)
other = types.ModuleType("other")
exec("SCALE = 1.0\\ndef helper(): return SCALE", vars(other))
class Settings:
    size = 1.0
    @property
    def twice(self): return 2 * self.size
class Pair(typing.NamedTuple):
    a: float
    @property
    def scaled(self): return self.a * NUMBER
    def __neg__(self): return NUMBER
class Gear(enum.Enum):
    LOW = 1
    @property
    def ratio(self): return NUMBER
SETTINGS, PAIR = Settings(), Pair(1.0)
def read(settings): return settings.twice
def default(a=1.0, *, b=1.0): return a * b
def closure(value): return lambda: value
closed = closure(1.0)
"""


@pytest.mark.parametrize(
    ("read", "edit", "expected"),
    [
        ("other.helper()", "other.SCALE = 3.0", 3),
        ("other.helper()", "other.helper = lambda: 3.0", 3),
        ("ARRAY[1]", "ARRAY[1] = 3", 3),
        ("ARRAY[int(x[0])]", "ARRAY[1] = 3", 3),
        ("default()", "default.__defaults__ = (3.0,)", 3),
        ("default()", "default.__kwdefaults__['b'] = 3.0", 3),
        ("closed()", "closed.__closure__[0].cell_contents = 3.0", 3),
        ("Settings.size", "Settings.size = 3.0", 3),
        ("read(SETTINGS) / 2", "Settings.size = 3.0", 3),
        ("PAIR.scaled", "NUMBER = 3.0", 3),
        ("-PAIR", "NUMBER = 3.0", 3),
        ("Gear.LOW.ratio", "NUMBER = 3.0", 3),
        ("np.copysign(1, ARRAY[0])", "ARRAY[0] = -0.0", -1),
        ("1.0 * (NUMBER == NUMBER)", "NUMBER = np.nan", 0),
        ("np.reciprocal(NUMBER + NUMBER) * 2", "NUMBER = 1", 0),
    ],
)
def test_every_kind_of_edit_is_noticed(read, edit, expected):
    scope = {"__name__": "wave"}  # As a module of Python's own is named.
    exec(compile(f"{EDITED}step = lambda x: {read}", "wave.py", "exec"), scope)
    plant = decay(1, step=scope["step"], max_cost=99)
    assert next_state(plant) == 1
    before = compiler.identity(plant)
    exec(edit, scope)
    assert compiler.identity(plant) != before
    assert next_state(plant) == expected


def test_an_edit_is_noticed_in_a_function_that_has_no_formula(restart):
    table = np.array([3.0, 2.0])
    plant = decay(1, step=lambda x: table[: int(x[0])].sum())
    assert compiler.formulas(plant)["step"] is None
    assert next_state(plant) == 3
    table[0] = 4
    restart()
    assert next_state(plant) == 4


def test_findings_are_kept_only_for_a_plant_that_reads_no_file(restart, tmp_path):
    calls = []
    find = calibration.once(lambda plant: calls.append(plant) or len(calls))
    (tmp_path / "price").write_text("1")
    impure = decay(0.5, cost=lambda: np.loadtxt("price"))
    assert [find(decay(0.5)), find(impure)] == [1, 2]
    restart()
    assert [find(decay(0.5)), find(impure), find(decay(0.6)), find(decay(0.5, start=[2.0]))] == [1, 3, 4, 5]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: b"",
        lambda data, other: data[:-1],
        lambda data, other: data.replace(b"mine", b"mint"),
        lambda data, other: other,
    ],
    ids=["empty", "cut", "edited", "swapped"],
)
def test_a_damaged_entry_is_found_again(restart, damage):
    store.write("a", ("mine",))
    store.write("b", ("other",))
    store._path("a").write_bytes(damage(store._path("a").read_bytes(), store._path("b").read_bytes()))
    assert store.recall("a", lambda: "new") == "new"
    assert store.recall("a", lambda: "newer") == "new"


def test_a_folder_that_others_can_write_is_not_trusted(restart):
    store.write("key", 1)
    assert store.folder().stat().st_mode & 0o777 == 0o700
    assert store.read("key") == 1
    store.folder().chmod(0o777)
    assert store.read("key") is None


def test_a_plant_compiles_where_nothing_can_be_written(restart, tmp_path):
    (tmp_path / "plants").write_text("A file is in the way.")
    assert next_state(decay(0.5)) == 0.5


@pytest.mark.parametrize(("limit", "value"), [("MAX_ENTRIES", 3), ("MAX_BYTES", 3500)])
def test_the_longest_unused_entries_go_first(restart, monkeypatch, limit, value):
    monkeypatch.setattr(store, limit, value)
    for age, key in enumerate("abc"):
        store.write(key, bytes(1000))
        os.utime(store._path(key), (age, age))
    store.read("a")
    store.write("d", bytes(1000))
    assert [key for key in "abcd" if store.read(key)] == ["a", "c", "d"]


def test_readers_see_whole_entries_while_others_write(restart):
    def write_and_read(i):
        store.write("key", bytes([i]) * 100_000)
        return len(set(store.read("key")))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(100))) == {1}


def is_even(n):
    if n < 1:
        return 1.0
    return is_odd(n - 1)


def is_odd(n):
    if n < 1:
        return 0.0
    return is_even(n - 1)


HUGE = np.arange(200_000.0)


def talks(x):
    print("state", x[0])
    return HUGE[int(x[0]) + 4] + is_odd(x[0])


def test_code_that_is_tied_to_its_process_runs_and_is_not_kept(restart, capsys):
    plant = decay(1, step=talks, max_cost=1e9)
    capsys.readouterr()
    assert next_state(plant) == 6
    assert "state 1.0" in capsys.readouterr().out
    assert store.read(compiler.compile_plant(plant).key) is None


def test_others_code_can_share_numbas_functions_with_ours():
    def spread(n):
        return np.linspace(0, 1, n).astype(np.int16).cumsum()[-1]

    assert jit.jit(spread)(3) == numba.njit(spread)(3) == 1


def test_an_overload_that_is_remembered_still_follows_types_and_constants():
    def doubled(x):
        raise NotImplementedError

    @numba.extending.overload(doubled, prefer_literal=True)
    def choose(x):
        constant = getattr(x, "literal_value", None)
        return (lambda x: x + x) if constant is None else (lambda x: 2 * constant)

    with as_a_whole():
        function = numba.njit("(i8, f8)")(lambda n, x: (doubled(1), doubled(n), doubled(2), doubled(x), doubled(1)))
    assert function(5, 0.25) == (2, 10, 4, 0.5, 2)
