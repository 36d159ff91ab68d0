"""Writes matrices out as the functions that an author would: tuples of sums, which compile to the fastest code."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from signrl_envs.compiling.arithmetic import Function
from signrl_envs.lti.sampling import Sampled
from signrl_envs.plant import GENERATED


def step(system: Sampled, n_actions: int) -> Function:
    """The inputs after the actions are the disturbances. The parameter `gain` scales the actions."""
    n_disturbances = system.b.shape[1] - n_actions
    inputs = [f"(p.gain * u[{j}])" for j in range(n_actions)] + [f"d[{j}]" for j in range(n_disturbances)]
    rows = _product(np.hstack([system.a, system.b]), _states(system.a) + inputs)
    return _function("step", "x, u, p, d" if n_disturbances else "x, u, p", f"({', '.join(rows)},)")


def outputs(c: np.ndarray) -> Function:
    return _function("outputs", "x", f"({', '.join(_product(c, _states(c)))},)")


def cost(c: np.ndarray, error_weights: np.ndarray, move_weights: np.ndarray) -> Function:
    errors = [f"abs(r[{i}] - ({y}))" for i, y in enumerate(_product(c, _states(c)))]
    moves = [f"abs(u[{j}] - u_prev[{j}])" for j in range(len(move_weights))]
    return _function("cost", "x, u, r, u_prev", _sum(np.append(error_weights, move_weights), errors + moves))


def _states(matrix: np.ndarray) -> list[str]:
    return [f"x{i}" for i in range(matrix.shape[1])]


def _product(matrix: np.ndarray, vector: Sequence[str]) -> list[str]:
    return [_sum(row, vector) for row in matrix]


def _sum(weights: np.ndarray, terms: Sequence[str]) -> str:
    pairs = zip(weights.tolist(), terms, strict=True)
    return " + ".join(term if weight == 1 else f"{weight!r} * {term}" for weight, term in pairs if weight) or "0.0"


def _function(name: str, arguments: str, result: str) -> Function:
    scope: dict[str, Any] = {"__name__": "__main__"}  # So it is checked and pickled as a user's own function is.
    # Each state is read once, since Numba takes far longer to compile an index than a name.
    reads = "".join(f"    x{i} = x[{i}]\n" for i in dict.fromkeys(re.findall(r"\bx(\d+)", result)))
    exec(compile(f"def {name}({arguments}):\n{reads}    return {result}", GENERATED, "exec"), scope)
    return scope[name]
