"""How much gain, phase and delay a loop can take at each input before it turns unstable."""

import math
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl.analysis.closed_loop import check_closed_loop
from sb3_signrl.analysis.wrappers import plant_of
from sb3_signrl.linear import frequency
from sb3_signrl.linear.systems import LinearLoop
from signrl_envs import Plant

_N_SWEEP = 2000
_N_NEAR = 24
_N_SPARSE = 40
_N_BESIDE = 8  # On each side of a crossover.
_ON_AXIS = 0.02  # In radians. A phase that jumps past 180 degrees, as at an undamped mode, is no crossover.


@dataclass(frozen=True)
class Margins:
    """
    Of the loop broken at one input, with the others closed. All are 0 if it is unstable, and infinite if unbounded.

    :param gain_db: The smaller of the rise and the fall in gain that make it unstable.
    :param phase_deg: The smaller of the lag and the lead that do.
    :param delay: The further dead time that does, in the plant's unit of time.
    :param disk: The balanced disk margin, 1 / max |S - 1/2|, for gain and phase that change together.
    :param gain_range: The factors on the gain between which it is stable.
    :param crossover: Where the phase margin is taken, in radians for each unit of time. NaN if there is none.
    """

    name: str
    gain_db: float = 0.0
    phase_deg: float = 0.0
    delay: float = 0.0
    disk: float = 0.0
    gain_range: tuple[float, float] = (1.0, 1.0)
    crossover: float = math.nan

    def __str__(self) -> str:
        return (
            f"{self.name}: gain margin {self.gain_db:.3g} dB, phase margin {self.phase_deg:.3g} deg, "
            f"delay margin {self.delay:.3g}, disk margin {self.disk:.3g}"
        )


def margins(
    controller: Any, env: Plant | gym.Env, set_point: Any = None, vec_normalize: VecNormalize | None = None
) -> list[Margins]:
    """
    The margins at each input of the nominal plant, linearised at the loop's equilibrium.

    They are 0 if the loop has no equilibrium inside the action's bounds.

    :param controller: Any that `check_closed_loop` takes.
    :param env: A plant, or its env with the wrappers that the controller was trained behind.
    :param set_point: By default the middle of the plant's own.
    """
    set_points = None if set_point is None else [set_point]
    linear = check_closed_loop(controller, env, set_points, vec_normalize=vec_normalize)[0].linear
    names = [signal.name for signal in plant_of(env).signals("action")]
    return margins_of(linear, names) if linear else [Margins(name) for name in names]


def margins_of(linear: LinearLoop, names: list[str] | None = None) -> list[Margins]:
    """:param names: Of the inputs. By default u0, u1 and so on."""
    names = names or [f"u{i}" for i in range(linear.open_loop.b.shape[1])]
    poles = linear.poles()
    if not frequency.is_stable(np.abs(poles).max()):
        return [Margins(name) for name in names]
    return [_at_input(linear, poles, i, name) for i, name in enumerate(names)]


def _at_input(linear: LinearLoop, poles: np.ndarray, i: int, name: str) -> Margins:
    import control  # It takes a second, and loads pyplot.

    a, b, c, _, dt = linear.open_loop
    opened = frequency.opened(a - b @ c, b, c, i)
    open_poles = np.linalg.eigvals(opened)

    def sensitivity(frequencies: np.ndarray) -> np.ndarray:
        return frequency.sensitivity(open_poles, poles, frequencies)

    grid = frequency.grid(np.append(poles, open_poles[np.abs(open_poles) < 0.9999]), _N_SWEEP, _N_NEAR)
    grid = grid[np.diff(grid, append=np.inf) > 1e-6 * grid]
    s = sensitivity(grid)
    phase_crossovers, crossovers = _crossovers(grid, s)

    on_axis = sensitivity(phase_crossovers)
    on_axis = on_axis[np.abs(frequency.phase_to_spare(on_axis)) < _ON_AXIS]
    gains = frequency.critical_gains(np.append(on_axis, s[[0, -1]]))  # L is always real at both ends.
    on_circle = sensitivity(crossovers)
    tightest = crossovers[np.argsort(np.abs(frequency.phase_to_spare(on_circle)))]
    peak = grid[np.abs(s - 0.5).argmax()]
    loop = control.ss(opened, b[:, [i]], c[[i]], 0.0, 1.0)
    return Margins(
        name,
        gain_db=float(frequency.gain_margin(gains)),
        phase_deg=float(frequency.phase_margin(on_circle)),
        delay=float(frequency.delay_margin(on_circle, crossovers) * dt),
        disk=float(control.disk_margins(loop, np.array([peak]))[0]),
        gain_range=(float(gains[gains < 1].max(initial=0.0)), float(gains[gains > 1].min(initial=np.inf))),
        crossover=float(tightest[0] / dt) if len(tightest) else math.nan,
    )


def _crossovers(grid: np.ndarray, s: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The frequencies between the grid's ends at which L is negative and real, and those at which its size is 1."""
    import control

    kept = np.minimum(np.abs(s), np.abs(1 - s)) > 1 / frequency.WIDEST_GAIN
    kept[[0, -1]] = False
    if kept.sum() < 4:
        return np.empty(0), np.empty(0)
    loop = 1 / s[kept] - 1
    relevant = _relevant(loop)
    # python-control fits a spline, which a pole on the unit circle would spoil. This has L's crossovers, and no poles.
    bounded = 2 * loop / (1 + np.abs(loop))
    found = control.stability_margins(control.frd(bounded[relevant], grid[kept][relevant], smooth=True), returnall=True)
    return found[3], found[4]


def _relevant(loop: np.ndarray) -> np.ndarray:
    """
    The frequencies to give to python-control, whose time grows with their number and with that of the crossovers.

    They are dense only at a crossover. A delay makes many on the axis, but the small late ones set no margin.
    """
    sizes = np.abs(loop)
    on_circle = np.diff(sizes > 1)
    on_axis = np.diff(loop.imag > 0) & (np.minimum(loop.real[:-1], loop.real[1:]) < 0)
    is_rise = on_axis & (np.maximum(loop.real[:-1], loop.real[1:]) < 0) & (np.maximum(sizes[:-1], sizes[1:]) < 1)
    nearest = np.minimum(sizes[:-1], sizes[1:])[is_rise].max(initial=0.0)
    last = np.flatnonzero(sizes >= nearest / 2)[-1]
    crossings = np.flatnonzero((on_circle | on_axis)[: last + 1])
    dense = np.clip(crossings[:, None] + np.arange(-_N_BESIDE, _N_BESIDE + 2), 0, len(loop) - 1)
    return np.union1d(dense, np.linspace(0, max(last, 3), _N_SPARSE).astype(int))
