"""A formula gives what its function gives, and a function that could mislead the tracer gets none."""

import ctypes
import functools
import math
import time
import types
from math import inf, nan

import numba
import numpy as np
import pytest
from numba.core.ccallback import CFunc

from signrl_envs.compiling import compiler
from signrl_envs.compiling.interpreter import interpreted
from signrl_envs.compiling.program import ObjectCode, Program
from signrl_envs.compiling.tracing.symbols import FUNCTIONS
from signrl_envs.compiling.tracing.tracer import trace
from signrl_envs.simulation.tuples import as_vector

RNG = np.random.default_rng(0)
A = RNG.normal(size=(4, 4))
B = np.array([[0, 1], [2, 0], [0, 0], [1, 1]])
Q = np.diag([1.0, 2.0, 0.0, 4.0])
GAINS = [1, 2.5, -3, 0.5]
SETTINGS = types.SimpleNamespace(mass=2.0, limits=types.SimpleNamespace(high=3.0), notes={"unused": 1})
KNOTS = np.linspace(-2, 3, 100)
CURVE = np.sin(KNOTS)
ORDINARY = [*RNG.normal(size=(12, 4)) * 2, (0.0, 1.0, -1.0, 0.5), (1.0, 1.0, 2.5, -2.0)]
EXTREME = [(nan, 1.0, 2.0, 3.0), (1.0, inf, -2.0, 0.0), (0.0, 0.0, 0.0, 0.0), (inf, 1.0, 2.0, -inf)]


def run_compiled(formula, states):
    """The results at each state of a formula whose one argument is an array."""
    evaluate = formula.compiled(0)
    like = (0.0,) * len(states[0])

    def entry(x, out):
        for i, value in enumerate(evaluate((as_vector(numba.carray(x, len(like)), like),))):
            out[i] = value

    doubles = numba.types.CPointer(numba.float64)
    code = compiler.compiled(CFunc(entry, ((doubles, doubles), numba.void), {}, {"error_model": "numpy"}), [])
    program = Program("", ObjectCode.of(code), formula.numbers)
    call = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(program.address)
    results = np.zeros((len(states), len(formula.outputs)))
    for x, out in zip(np.array(states, float), results, strict=True):
        call(x.ctypes.data, out.ctypes.data)
    return results


def flat(result):
    return np.hstack([np.ravel(np.array(part, float)) for part in result])


def filled_in(x):
    rates = np.zeros(4)
    first = rates[:2]
    rates[0] = x[1]
    rates[1:3] = A[:2] @ x
    rates[3] = x[0] > 0
    rates += x
    rates[rates < -1] = -1
    first *= 2
    square = np.eye(2)
    flat_view = square.ravel()
    square[0, 1] = x[2]
    same = np.asarray(rates)
    same[2] -= 1
    copied = np.array(rates)
    copied.fill(7)
    blank = np.empty_like(x)
    blank[:] = x[::-1]
    x[0] = 5
    grid = 0.5 * np.arange(4)
    grid.reshape(2, 2)[1, 0] = x[1]
    return grid, rates, first, flat_view, copied, blank, x


def branches(x):
    force = x[0]
    if force > 1:
        force = 1.0
    elif force < -1 and not x[1] > 0:
        force = -1.0
    friction = 0.3 * math.copysign(1, x[1]) if abs(x[1]) > 0.5 else 0.6 * x[1]
    if -1 < x[2] < 1:
        return [math.sin(force - friction), x[3]]
    return [math.exp(force) / (1 + friction**2), math.sqrt(x[3]) if x[3] > 0 else 0]


def loops(x):
    terms = []
    for i, (gain, value) in enumerate(zip(GAINS, x)):  # noqa: B905
        terms.append(gain * value**i)
    return terms, sum(terms), list(map(abs, x)), any(v > 2 for v in x), functools.reduce(max, x)


def weigh(value, settings):
    return settings.mass * value + settings.limits.high


def look_up(x):
    i = int(x[0] > 0) - int(x[1] > 0)
    square = np.outer(x[:2], x[2:])
    square[i][0] = 7
    place = min(max(int(20 * x[2]), 0), 99) if x[2] == x[2] else 0
    return square, GAINS[i], A[i] @ x, A[1:, i], B[place % 4, i], CURVE[place], (abs, math.tanh)[i](x[3])


def rotation(angle):
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


IDIOMS = {
    "products": lambda x: (
        *(A @ x + B @ x[:2], x @ A, x @ Q @ x, Q @ x, x.T @ x, A.dot(x), x.dot(x), np.dot(A, x), np.dot(x, 2)),
        *(np.matmul(A.T, x), np.inner(x, GAINS), np.outer(x, x[:2]), rotation(x[0]) @ rotation(x[1]).T @ x[2:]),
        *(A @ x.reshape(-1, 1), np.cross(x[:3], x[1:]), np.cross([0, 0, 1], x[1:]), np.linalg.inv(A) @ x),
    ),
    "entrywise": lambda x: (
        *(x**2, -x / 3, 2**x, x**-1, np.abs(x) ** 1.5, x % 2, x // 0.7, np.square(x), x * GAINS, x[:, None] - x),
        *(np.clip(x, -1, 1), np.clip(x[0], None, 0), x.clip(min=0), np.clip(x, -np.ones(4), GAINS), np.maximum(x, 0)),
        *(np.where(x > 0, x, 0.1 * x), np.where(x[0] > 0, 1, 0), (x > 0) * x, (x > 0) & ~(x > 1), np.round(x)),
        *(np.heaviside(x, 0.5), np.interp(x, [-1, 0, 2], [3, 1, 2]), (x > 0).astype(float), np.sign(x) * x),
    ),
    "reductions": lambda x: (
        *(np.sum(x**2), x.sum(), (x > 0).sum(), x.mean(), np.prod(x), x.max(), np.min(x), np.any(x > 1), (x < 2).all()),
        *(np.linalg.norm(x), np.linalg.norm(x, 1), np.linalg.norm(x, np.inf), np.linalg.norm([x[0], 1])),
        *((A * x).sum(axis=0), np.mean(A * x, axis=1, keepdims=True), np.linalg.norm(x.reshape(2, 2), axis=1)),
        *(np.std(x), x.var(), np.count_nonzero(x > 0), np.vdot(x, x), math.prod(x), np.round(x, 2)),
        *(np.cumsum(x), np.diff(x), np.trace(A * x), max(x), min(x[0], 1), math.hypot(*x[:3])),
    ),
    "shapes": lambda x: (
        *(np.concatenate([x[2:], [1], x[:1]]), np.hstack((x[0], x[1:])), np.vstack([x, GAINS]), np.stack([x, x]).T),
        *(np.append(x, 0), np.roll(x, 1), x[[3, 0]], np.diag(x), np.block([[A * x, B]]), np.full(2, x[0])),
        *(x.copy().flatten(), np.zeros_like(x), np.tile(x, 2), x.shape, len(x), np.array([x[0] > 0, 2.5]), x.tolist()),
    ),
    "filled in": filled_in,
    "branches": branches,
    "loops": loops,
    "lookups": look_up,
    "tables": lambda x: (
        *(np.interp(x, KNOTS, CURVE), np.interp(x, [0, 0, 1, 1], [5, 0, 2, 1]), np.interp(x, [0, 1], [2, 3], -1, 9)),
        *(np.searchsorted(KNOTS, x), np.searchsorted([0, 1, 1, 2], x, side="right"), round(x[0], 1)),
    ),
    "settings": lambda x: (weigh(x, SETTINGS), GAINS == [1, 2.5, -3, 0.5], GAINS + [x[0]], np.clip(x, None, None)),  # noqa: RUF005
}


def check(function, states):
    in_python = interpreted(function, "observe")
    with np.errstate(all="ignore"):
        expected = np.array([flat(in_python(x=np.array(x))) for x in states])
        formula = trace(function, {"x": 4}, ["x"], expected.shape[1], strict=False)
        as_python = formula.as_python(lambda x: flat(in_python(x=np.array(x))))
        np.testing.assert_allclose([as_python((list(map(float, x)),)) for x in states], expected, 1e-12, 1e-14)
    np.testing.assert_allclose(run_compiled(formula, states), expected, 1e-12, 1e-14)


@pytest.mark.parametrize("name", IDIOMS)
def test_a_formula_gives_what_python_gives(name):
    check(IDIOMS[name], ORDINARY + EXTREME)


def test_linear_systems_are_solved_with_pivoting():
    def solve(x):
        matrix = np.array([[x[0], 1, 0], [x[1], x[2], 2], [1, 0, x[3]]])
        return (
            np.linalg.solve(matrix, x[1:]),
            np.linalg.inv(x.reshape(2, 2)),
            np.linalg.solve(A, x),
            np.linalg.det(matrix),
        )

    check(solve, [*ORDINARY, (0.0, 0.0, 0.0, 0.0)])


def test_every_function_of_a_formula_compiles():
    calls = []
    for name in FUNCTIONS:
        takes_two = name.endswith(("tan2", "pow", "hypot", "fmod", "copysign", "logaddexp", "fmax", "fmin"))
        calls.append(f"{name}(x[0], x[1])" if takes_two else f"{name}(x[0])")
    check(eval(f"lambda x: ({', '.join(calls)})", {"math": math, "numpy": np}), ORDINARY + EXTREME)


def test_what_follows_an_if_is_computed_once():
    def function(x):
        total = 0.0
        for value in x:
            total += value if value > 0 else 0.1 * value
        return math.sin(total)

    operations = [step.operation for step in trace(function, {"x": 4}, ["x"], 1, strict=False).steps]
    assert operations.count("math.sin") == 1
    assert operations.count("select") == 4


def test_numbers_are_no_part_of_the_code():
    def key(mass, matrix, settings):
        return trace(lambda x: matrix @ x / mass + settings.bias * matrix[int(x[0])], {"x": 4}, ["x"], 4, False).key

    assert key(1, A, types.SimpleNamespace(bias=0.0)) == key(2.7, A + 1, types.SimpleNamespace(bias=-3.0))


LOG = []
MODULE = types.ModuleType("settings")  # A digest covers only the attributes that the caller names.
vars(MODULE).update(vars(SETTINGS))
BUFFER = np.zeros(4)


def edits_a_view(x):
    BUFFER[:2][0] += x[0]
    return BUFFER[0]


def edits_a_row(x):
    row = A[int(x[0])]
    row *= 2
    return row[0]


def converges(x):
    while abs(x[0]) > 1:
        x = x / 2
    return x[0]


def truncates(x):
    counts = np.array([0, 0])
    counts[0] = x[0]
    return counts[0]


def fills_in_integers(x):
    matrix = B.copy()
    matrix[0, 0] = x[0]
    return matrix[0, 0]


def reads_a_stale_view(x):
    square = np.zeros((2, 2))
    flipped = np.flipud(square)
    square[0, 0] = x[0]
    return flipped[1, 0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: LOG.append(x[0]) or 1.0,
        lambda x: x[0] + time.time(),
        lambda x: x[0] * isinstance(x[0], float),
        lambda x: x[0] if x[0] < 1e9 else x[7],
        lambda x: x[0] * (SETTINGS is SETTINGS.limits),
        lambda x: x[0] * (SETTINGS.limits == SETTINGS),
        lambda x: np.sin(x, x)[0],
        lambda x: GAINS.pop(),
        fills_in_integers,
        lambda x: 1.0 * (x[0] in {1.0, 2.0, 3.0}),
        lambda x: ((x > 0) + (x > 1))[0],
        edits_a_view,
        edits_a_row,
        lambda x: weigh(x[0], MODULE),
        converges,
        truncates,
        reads_a_stale_view,
    ],
)
def test_what_a_formula_cannot_say_is_left_to_numba(function):
    assert trace(function, {"x": 4}, ["x"], 1, strict=False) is None
    assert not LOG
    assert not BUFFER.any()
