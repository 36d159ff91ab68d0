"""Reads python-control's and SciPy's linear models as matrices."""

import sys
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg


class Model(NamedTuple):
    """
    The matrices of a system. A column of b and d is a channel, and channel k is fed by input k % n_inputs.

    A state-space model has a channel for each input. Transfer functions have one each, row by row, so that each may
    have its own dead time.

    :param dt: None in continuous time, and True if it is discrete but names no sample time.
    """

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    d: np.ndarray
    dt: float | bool | None
    n_inputs: int
    is_state_space: bool


def read(system: Any) -> Model:
    if _is_instance(system, "control", "StateSpace") or _is_instance(system, "scipy.signal", "StateSpace"):
        a, b, c, d = map(_real, (system.A, system.B, system.C, system.D))
        model = Model(a, b, c, d, system.dt or None, d.shape[1], is_state_space=True)
    elif _is_instance(system, "control", "TransferFunction"):
        model = _realise(system.num, system.den, system.dt)
    elif _is_instance(system, "scipy.signal", "lti") or _is_instance(system, "scipy.signal", "dlti"):
        if _is_instance(system, "scipy.signal", "ZerosPolesGain"):  # `to_tf` would drop a small gain.
            num, den = system.gain * np.poly(system.zeros), np.poly(system.poles)
        else:
            num, den = system.num, system.den
        rows = np.atleast_2d(num)
        model = _realise([[row] for row in rows], [[den]] * len(rows), system.dt)
    else:
        raise ValueError(
            f"`system` is a {type(system).__name__}. Give a transfer function or a state-space model of "
            "python-control's or SciPy's, such as control.tf([2], [5, 1]) or scipy.signal.lti([2], [5, 1])."
        )
    if not (model.d.any() or (model.b.any() and model.c.any())):
        raise ValueError("`system` is zero: no input reaches an output. Check its gain, or its B and C.")
    return model


def labels(system: Any, kind: str) -> list[str]:
    """The names that its author gave to each "input", "output" or "state", if any."""
    names = list(getattr(system, f"{kind}_labels", ()))
    letter = {"input": "u", "output": "y", "state": "x"}[kind]
    return [] if all(name.endswith("]") and f"{letter}[" in name for name in names) else names


def balanced(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The matrix in units of the states that make its rows and columns alike in size, and those units."""
    with np.errstate(invalid="ignore"):  # SciPy casts the units to integers too.
        a, (units, _) = scipy.linalg.matrix_balance(a, permute=False, separate=True)
    return a, units


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Both libraries are slow to import, and whoever has one of their models has done so."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _real(values: Any) -> np.ndarray:
    array = np.real_if_close(np.asarray(values) * 1.0)
    if np.iscomplexobj(array) or not np.isfinite(array).all():
        raise ValueError(f"`system` has the coefficients {array.tolist()}. Give finite, real ones.")
    return array.astype(float)


def _realise(nums: Any, dens: Any, dt: Any) -> Model:
    """From polynomials as [output][input]. python-control would need Slycot for more than one."""
    n_outputs = len(nums)
    n_inputs = len(nums[0])
    forms = [_observer_form(nums[i][j], dens[i][j]) for i, j in np.ndindex(n_outputs, n_inputs)]
    a, b, c, d = (scipy.linalg.block_diag(*matrices) for matrices in zip(*forms, strict=True))
    add_up = np.kron(np.eye(n_outputs), np.ones(n_inputs))
    return Model(a, b, add_up @ c, add_up @ d, dt or None, n_inputs, is_state_space=False)


def _observer_form(num: Any, den: Any) -> tuple[np.ndarray, ...]:
    """Its first state is the output, less any feedthrough. SciPy's `tf2ss` would drop coefficients under 1e-14."""
    num, den = (np.trim_zeros(_real(np.ravel(polynomial)), "f") for polynomial in (num, den))
    if len(num) > len(den):
        raise ValueError(
            f"`system` is improper: {num.tolist()} over {den.tolist()} has more zeros than poles, so its output "
            "would depend on future inputs. Add the fast poles that the real plant has."
        )
    n = len(den) - 1 if len(num) else 0
    num = np.pad(num, (len(den) - len(num), 0)) / den[0]
    den = den / den[0]
    if not n:
        return np.zeros((0, 0)), np.zeros((0, 1)), np.zeros((1, 0)), num[:1, None]
    a = np.eye(n, k=1)
    a[:, 0] = -den[1:]
    a, units = balanced(a)
    b = (num[1:] - num[0] * den[1:]) * units[0] / units
    return a, b[:, None], np.eye(1, n), num[:1, None]
