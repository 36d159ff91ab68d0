"""A plant's functions have one right value, in Python and compiled, or are refused by name."""

import collections
import dataclasses
import enum
import functools
import math
import re
import types
from math import inf, nan

import cloudpickle
import numba
import numpy as np
import pytest
import scipy.interpolate
import scipy.special
import sympy

from benchmarks.plants import crazyflie, servo
from signrl_envs import Plant, PlantError
from signrl_envs.compiling.arithmetic import PREDICATES
from signrl_envs.compiling.compiler import _compile, _freeze, compile_plant, formulas, identity
from signrl_envs.compiling.interpreter import interpreted
from signrl_envs.compiling.linking import as_a_whole
from signrl_envs.compiling.tracing.tracer import trace
from signrl_envs.simulation.tuples import as_vector
from tests.helpers import python
from tests.test_tracing import run_compiled


class Mode(enum.Enum):
    ECO = 1
    BOOST = 2


class Gear(enum.IntEnum):
    LOW = 1
    HIGH = 3


@dataclasses.dataclass
class Scaled:
    """Callable, and not hashable."""

    scale: float

    def __call__(self, value):
        return self.scale * value


MODE = Mode.ECO
SETTINGS = types.SimpleNamespace(mode=Mode.BOOST, gear=Gear.HIGH)
ZERO = 0
BIG = 10**10
TABLE = np.array([10.0, 20.0, 30.0])
SQUARE = np.array([[1, 2], [0, 4]])
MIXED = [1, 2.5]
X = (0.0, 1.0, -8.0, nan)


def plant(**functions):
    return Plant(**{"step": lambda x: x, "cost": lambda: 1.0, "start": [1.0] * 4, "actions": [(-1, 1)]} | functions)


def both_paths(function, role="observe", states=(X,)):
    """What the function gives at each state, first in Python and then compiled. Its formula must give the same."""
    described = types.SimpleNamespace(functions={role: function}, arguments=lambda role: ("x",))
    frozen = _freeze(described, [role])[0][role]
    with np.errstate(all="ignore"):
        in_python = [np.ravel(np.array(interpreted(function, role)(x=np.array(x)), float)) for x in states]
    like = (0.0,) * len(in_python[0])
    if formula := trace(function, {"x": len(states[0])}, ["x"], len(like), strict=role in PREDICATES):
        np.testing.assert_allclose(run_compiled(formula, states), in_python, rtol=1e-12, atol=5e-324)
    compiled = numba.njit(lambda x: as_vector(frozen(x), like))
    with as_a_whole():
        return np.array(in_python), np.array([compiled(np.array(x)) for x in states])


def ratio(a, b=0.0):
    return a / b


def accumulates(x):
    power = 1
    for _ in range(15 * len(x)):
        power *= 3
    count = x[1] > 0
    count += x[1] > 0
    return power, count, float(x[1] > 0), np.ones(2, dtype=np.int64).sum(), (x**-1)[0], divmod(1, ZERO)[0]


def with_integers(x):
    matrix = SQUARE.copy()
    matrix[0, 0] = 2.5 * x[1]
    clipped = np.array([0, max(x[2], -1)])
    clipped[0] = 0.5
    return (matrix @ x[:2])[0], np.dot(SQUARE, x[:2])[1], np.linalg.solve(SQUARE, x[:2])[1], matrix[0, 0], clipped[0]


CASES = {
    "loops": (accumulates, [3.0**60, 2, 1, 2, inf, inf]),
    "overflow": (
        lambda x: (1 / (1 + math.exp(800 * x[1])), float(x[2]) ** 401, math.sinh(100 * x[2]), 10.0 ** (400 + ZERO)),
        [0, -inf, -inf, inf],
    ),
    "domain": (
        lambda x: (math.log(x[0]), float(x[2]) ** (1 / 3), math.sqrt(x[2]), math.pow(x[0], -1), math.log(-x[2], 2)),
        [nan, nan, nan, nan, 3],
    ),
    "division": (
        lambda x: (1 / float(x[0]), 1 / ZERO, 1 % ZERO, -1 // ZERO, 1 % math.sin(x[0]), ratio(2), float(x[0]) ** -1),
        [inf, inf, nan, -inf, nan, inf, inf],
    ),
    "booleans": (
        lambda x: ((x[1] > 0) + (x[1] < 2), (x[2] > 0) - (x[2] < 0), ~(x[1] > 0), -(x[1] > 0), ~(ZERO > 1)),
        [2, -1, 0, -1, 1],
    ),
    "counts": (
        lambda x: (sum([value > -1 for value in x]), np.isnan(x[3]) + np.isfinite(x[0]), (x[1] > 0) is True),
        [2, 2, 1],
    ),
    "enums": (
        lambda x: (MODE is Mode.ECO, SETTINGS.mode == Mode.ECO, SETTINGS.mode.value, SETTINGS.gear * x[2]),
        [1, 0, 2, -24],
    ),
    "extremes": (
        lambda x: (max(0.0, x[3]), min(1, x[3]), max(x), min((1, x[3])), max([0.0, x[3]]), max(x[:3]), min(1, 2)),
        [nan, nan, nan, nan, nan, 1, 1],
    ),
    "rounding": (
        lambda x: (math.floor(x[3]), int(x[3]), round(1e30 * x[1]), math.ceil(1 / x[0]), round(2.5 * x[1])),
        [nan, nan, 1e30, inf, 2],
    ),
    "integers": (
        lambda x: (2 ** (ZERO - 1), BIG * BIG, BIG**3, 2**62 * len(x), 1 << (70 + ZERO), pow(2, ZERO - 2)),
        [0.5, 1e20, 1e30, 2.0**64, 2.0**70, 0.25],
    ),
    "indices": (
        lambda x: (TABLE[int(x[1]) * 2], TABLE[: len(x) // 2].sum(), np.ones(2 * len(x)).sum(), MIXED[round(x[1])]),
        [30, 30, 8, 2.5],
    ),
    "lists": (lambda x: np.array([[0, 1], [x[2], 2]]) @ x[:2], [1, 2]),
    "exponentials": (
        lambda x: (math.exp(ZERO), math.tanh(x[1] > 2), math.log(1 + ZERO), np.exp(ZERO), np.log(x[:2] + 1)[0]),
        [1, 0, 0, 1, 0],
    ),
    "digits": (lambda x: (int(math.log(1000 * x[1], 10)), int(math.log(-x[2], 2))), [2, 3]),
    "singular": (
        lambda x: (
            np.linalg.solve(np.diag(x[:2]), x[:2])[1],
            np.linalg.inv(np.diag(x[:2]))[1, 1],
            np.linalg.inv(np.diag(x[1:3]))[1, 1],
        ),
        [nan, nan, -0.125],
    ),
    "integer arrays": (with_integers, [2, 4, 0.25, 2, 0.5]),
    "mixed list": (lambda x: [0, x[2], 1], [0, -8, 1]),
}


@pytest.mark.parametrize("name", CASES)
def test_both_paths_give_the_right_value(name):
    function, expected = CASES[name]
    for found in both_paths(function):
        np.testing.assert_allclose(found[0], expected, rtol=1e-14)


@pytest.mark.parametrize("function", [math.exp, math.tanh, math.log, np.exp, np.tanh, np.log])
def test_exponentials_and_logarithms_have_double_precision(function):
    rng = np.random.default_rng(0)
    sizes = np.concatenate([np.geomspace(5e-324, 1e308, 1000), rng.uniform(0, 750, 1000), rng.uniform(0, 3, 3000)])
    values = [*sizes, *-sizes, 0.0, -0.0, 1.0, 1 + 2**-52, 1 - 2**-53, 709.78, 709.79, inf, -inf, nan]
    expected, found = both_paths(lambda x: function(x[0]), states=[[value] for value in values])
    np.testing.assert_allclose(found, expected, rtol=7e-16, atol=5e-324)


@pytest.mark.parametrize("library", [math, np])
def test_common_functions_compile_without_calls_that_stop_vectorisation(library):
    swinging = Plant(
        dynamics=lambda x, u: (x[1], u[0] - library.sin(x[0]) - library.tanh(x[1]) * library.exp(library.cos(x[0]))),
        constrain=lambda x: x,
        cost=lambda x: x[0] ** 2,
        start=[0.1, 0.0],
        actions=[(-1, 1)],
        dt=0.02,
    )
    code = _compile(swinging).inspect_llvm()
    assert not re.findall(r"@(?:llvm\.)?(?:sin|cos|tanh|exp|numba_attempt_nocopy_reshape)\b", code)


@pytest.mark.parametrize("example", [servo, crazyflie])
def test_the_equations_of_a_large_plant_vectorise(example):
    code = _compile(example.plant).inspect_llvm()
    n_products = sum(step.operation == "mul" for step in formulas(example.plant)["dynamics"].steps)
    assert code.count("fmul <") > 2 * n_products


@pytest.mark.parametrize(
    "predicate", [lambda x: math.sqrt(x[0]) > 3, lambda x: x[0] ** 0.5 > 3, lambda x: np.sqrt(x).max() > 3]
)
def test_a_domain_error_makes_a_predicate_nan(predicate):
    for found in both_paths(predicate, "done", [(-1.0,), (4.0,), (16.0,)]):
        np.testing.assert_array_equal(found.ravel(), [nan, 0, 1])


@pytest.mark.parametrize(("modules", "container"), [(None, tuple), (None, sympy.Matrix), ("math", list)])
def test_equations_from_sympy_compile(modules, container):
    a, b = sympy.symbols("a b", real=True)
    pieces = sympy.Piecewise((a, (a > 0) & (b < 1)), (2, (b > 2) | (a < -1)), (sympy.sin(a + b), True))
    entries = [1, pieces, sympy.Max(a, b, 1), sympy.Min(a, 0), abs(a + b), sympy.sign(a), sympy.sin(a + b) / b**2]
    rates = cloudpickle.loads(cloudpickle.dumps(sympy.lambdify((a, b), container(entries), modules, cse=True)))
    states = [(0.5, 0.5), (-2.0, 1.5), (-0.5, 1.5)]
    expected = [np.ravel(rates(*state)) for state in states]
    for found in both_paths(lambda x: rates(x[0], x[1]), states=states):
        np.testing.assert_allclose(found, expected, rtol=1e-14)


def random_expression(rng, depth):
    if depth == 0:
        return rng.choice(["x[0]", "x[1]", "float(x[1])", "ZERO", "len(x)", "(x[0] > 0)", "(x[1] < 1)"])
    forms = ["({} + {})", "({} - {})", "({} * {})", "({} / {})", "({} % {})", "({} // {})", "({} ** {})", "max({}, {})"]
    forms += ["math.exp({})", "math.log({})", "math.sqrt({})", "math.floor({})", "(-{})"]
    return rng.choice(forms).format(random_expression(rng, depth - 1), random_expression(rng, depth - 1))


def test_random_expressions_agree():
    rng = np.random.default_rng(0)
    function = eval(f"lambda x: ({', '.join(random_expression(rng, 2) for _ in range(30))})")
    values = [0.0, 1.0, -2.5, 800.0, nan]
    np.testing.assert_allclose(*both_paths(function, states=[(a, b) for a in values for b in values]), rtol=1e-12)


def catches(x):
    try:
        return math.sqrt(-x[0])
    except ValueError:
        return 2.0


def edits(x):
    table = TABLE
    table *= 1.0
    return 2.0


def counter():
    calls = 0

    def counts(x):
        nonlocal calls
        calls += 1
        return 2.0

    return counts


PRICES = {"low": 2.0}
DOUBLE = functools.partial(ratio, b=0.5)
LINE = np.poly1d([1.0, 1.0])
SCALED = Scaled(2.0)
CURVE = scipy.interpolate.interp1d([0, 2], [0, 4])


@pytest.mark.parametrize(
    ("cost", "named"),
    [
        (catches, "`try`"),
        (edits, "edits an array"),
        (counter(), "`calls`"),
        (lambda x: PRICES["low"], "dict"),
        (lambda x: DOUBLE(x[0]), "partial"),
        (lambda x: LINE(x[0]), "poly1d"),
        (lambda x: SCALED(x[0]), "Scaled"),
        (lambda x: SCALED.__call__(x[0]), "method"),
        (lambda x: CURVE(x[0]), "interp1d"),
        (lambda x: scipy.special.exp2(x[0]), "exp2"),
    ],
)
def test_what_cannot_compile_is_named_and_runs_in_python(cost, named):
    assert interpreted(cost, "cost")(x=np.ones(4)) == 2
    with pytest.raises(PlantError, match=rf"(?s)test_agreement.py\", line.*{named}.*backend=\"episodes\""):
        compile_plant(plant(cost=cost))


@pytest.mark.parametrize("a", [np.array([0.1, -2.0, 3.7]), np.array([1, 2, 3]), np.eye(3), [0.5, 1, inf]])
def test_a_cross_product_in_python_is_numpys_to_the_last_bit(a):
    b = np.array([1e-3, 0.7, -1.3])
    np.testing.assert_array_equal(interpreted(lambda x: np.cross(x, b), "dynamics")(x=a), np.cross(a, b), strict=True)


def test_python_sees_edits_and_reports_the_users_line(monkeypatch):
    function = interpreted(lambda x: ratio(TABLE[x], 2), "cost")
    assert function(x=0) == 5
    monkeypatch.setitem(globals(), "ratio", lambda a, b: a * b)
    assert function(x=0) == 20
    with pytest.raises(IndexError) as caught:
        function(x=3)
    assert "TABLE[x]" in str(caught.traceback[-1].statement)


def test_identity_covers_all_that_is_read(monkeypatch):
    mixture = plant(cost=lambda x: PRICES["low"] + DOUBLE(x[0]) + LINE(x[0]) + SCALED(x[0]) + CURVE(x[0]))
    seen = {identity(mixture), identity(mixture)}
    changes = {
        "PRICES": {"low": 3.0},
        "DOUBLE": functools.partial(ratio, b=0.25),
        "LINE": np.poly1d([1.0, 2.0]),
        "SCALED": Scaled(3.0),
        "CURVE": scipy.interpolate.interp1d([0, 2], [0, 5]),
    }
    for name, value in changes.items():
        monkeypatch.setitem(globals(), name, value)
        seen.add(identity(mixture))
    assert len(seen) == 1 + len(changes)


def test_identity_survives_the_trip_to_a_worker(tmp_path):
    pair = collections.namedtuple("Pair", "low high")(1.0, 2.0)
    sent = plant(cost=lambda x: x[0] * pair.high)
    (tmp_path / "plant").write_bytes(cloudpickle.dumps(sent))
    script = "import pickle, signrl_envs.compiling.compiler as c; print(c.identity(pickle.load(open('plant', 'rb'))))"
    assert python("-c", script).strip() == identity(sent)


def test_identity_ignores_the_process_and_the_layout(monkeypatch):
    script = """
from signrl_envs import Plant
from signrl_envs.compiling import compiler
NAMES = {"a", "b", "c", "d"}
cost = lambda x: x[0] * len(NAMES) + ("a" in {"a", "b", "c"})
print(compiler.identity(Plant(step=lambda x: x, cost=cost, start=[0.0], actions=2)))
"""
    printed = []
    for seed in (1, 2):
        monkeypatch.setenv("PYTHONHASHSEED", str(seed))
        printed.append(python("-c", "# A comment.\n" * seed + script))
    assert printed[0] == printed[1] != ""
