"""Cases on which a plant is tried in Python, to find the settings that its author need not give."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from signrl_envs.compiling.compiler import formulas
from signrl_envs.plant import ARGUMENTS, LARGEST_STATE, Plant
from signrl_envs.ranges import limits
from signrl_envs.simulation.equations import as_python
from signrl_envs.simulation.tuples import Vector

# The columns of a two-level design of 16 runs. The first four form a full factorial.
_COLUMNS = (1, 2, 4, 8, 7, 11, 13, 14, 15, 3, 5, 6, 9, 10, 12)
_N_CORNERS = 16
_N_SCATTERED = 128


class Case(NamedTuple):
    """The arguments of a plant's functions at one sample."""

    x: Vector
    p: Any
    r: Vector
    u: Vector
    u_prev: Vector
    d: Vector
    w: Vector
    x_next: Vector = ()
    t: float = 0.0
    step: int = 0

    def at(self, x: Any) -> Case:
        return self._replace(x=tuple(map(float, x)))


class Probe:
    """Calls a plant's functions on cases. Where one raises, its result is NaN: a case may be far out of range."""

    def __init__(self, plant: Plant, frozen: bool = False) -> None:
        """:param frozen: Whether it may miss later edits of what the functions read, which makes it faster."""
        self.plant = plant
        self.equations = as_python(plant, formulas(plant) if frozen else None)
        self.dt = plant.sample_time
        self.work = 0  # Substeps taken so far.
        self._ranges = [
            limits("params", list(plant.params.values())),
            limits("start", plant.start),
            limits("reference", () if callable(plant.reference) else plant.reference),
        ]
        self._widths = np.concatenate([np.ptp(ranges, axis=0) for ranges in self._ranges])
        self.nominal = self._case(np.full(len(self._widths), 0.5))

    def corners(self) -> Iterator[Case]:
        """Ends of the ranges of the parameters, the start and the reference."""
        columns = np.take(_COLUMNS, np.cumsum(self._widths > 0) - 1, mode="wrap")
        for run in range(_N_CORNERS):
            yield self._case(np.bitwise_count(columns & run) % 2)

    def scattered(self) -> Iterator[Case]:
        """States at all distances from the start, with random parameters, references and times."""
        rng = np.random.default_rng(0)
        centre = np.array(self.nominal.x)
        scale = np.maximum(np.ptp(self._ranges[1], axis=0), np.abs(centre))
        scale[scale == 0] = 1.0
        for _ in range(_N_SCATTERED):
            x = centre + scale * rng.uniform(-1, 1, len(centre)) * 10 ** rng.uniform(-2, 2.5)
            case = self._case(rng.random(len(self._widths))).at(x)
            yield self.at_step(case, int(rng.integers(self.plant.max_steps)))

    def at_step(self, case: Case, step: int) -> Case:
        case = case._replace(step=step, t=step * self.dt)
        return case._replace(r=self.call("reference", case)) if callable(self.plant.reference) else case

    def advance(self, case: Case, substeps: int) -> np.ndarray:
        """The state one sample later, which is NaN if it diverges."""
        x = case.x
        h = self.dt / substeps
        for i in range(substeps):
            self.work += 1
            try:
                x = self.equations.substep(x, case.u, case.p, case.t + i * h, case.d, case.w, h, self.bounces)
            except Exception:
                x = (math.nan,)
            if not sum(map(abs, x)) < LARGEST_STATE:
                return np.full(len(case.x), math.nan)
        return np.array(x)

    def following(self, case: Case, x: np.ndarray) -> Case:
        return self.at_step(case.at(x), case.step + 1)

    def call(self, role: str, case: Case) -> Vector:
        try:
            return getattr(self.equations, role)(*(getattr(case, name) for name in ARGUMENTS[role]))
        except Exception:
            return (math.nan,) * self.plant.sizes.returned_by(role)

    def rates(self, case: Case) -> np.ndarray:
        return np.array(self.call("dynamics", case))

    def cost(self, case: Case, x_next: Any) -> float:
        return self.call("cost", case._replace(x_next=tuple(x_next)))[0]

    def has_failed(self, case: Case) -> bool:
        return self.call("failed", case)[0] != 0

    def is_random(self) -> bool:
        return self.rates(self.nominal).tobytes() != self.rates(self.nominal).tobytes()

    @np.errstate(all="ignore")
    def signature(self) -> bytes:
        """The plant's values at one point. It is quick, and changes with most edits of a global."""
        case = self.nominal.at(1.07 * x + 0.013 * (i + 1) for i, x in enumerate(self.nominal.x))  # Off any symmetry.
        case = case._replace(u=tuple(self.plant.action_bounds[1].tolist()))
        values = *self.rates(case), self.cost(case, case.x), *self.call("observe", case), *self.call("output", case)
        return np.array(values).tobytes()

    def _case(self, shares: np.ndarray) -> Case:
        lowest = np.concatenate([ranges[0] for ranges in self._ranges])
        ends = np.cumsum([ranges.shape[1] for ranges in self._ranges])
        p, x, r = (tuple(part.tolist()) for part in np.split(lowest + shares * self._widths, ends[:-1]))
        u = tuple(self.plant.initial_action_range.mean(axis=0).tolist())
        n = self.plant.sizes
        d = (0.0,) * n.disturbances
        w = (0.0,) * n.noises
        return self.at_step(Case(x, self.plant.params_type(*p), r or (0.0,) * n.errors, u, u, d, w), 0)

    @functools.cached_property
    def bounces(self) -> Vector:
        """1 for each state that `constrain` reflects: it changes the sign, and keeps the size in proportion."""
        reflected = np.zeros(len(self.nominal.x), bool)
        for case in self.scattered() if self.plant.constrain and self.plant.dynamics else ():
            x = np.array(case.x)
            ratio = self.call("constrain", case) / x
            for i in np.flatnonzero((ratio < 0) & ~reflected):
                x[i] *= 1.001
                reflected[i] = math.isclose(self.call("constrain", case.at(x))[i] / x[i], ratio[i])
                x[i] = case.x[i]
        return tuple(reflected.astype(float).tolist())


class Watcher:
    """Notices most edits of what a plant's functions read, in far less time than a fingerprint takes."""

    def __init__(self, plant: Plant) -> None:
        self.probe = Probe(plant)
        self.signature = self.probe.signature()
        self.is_random = self.signature != self.probe.signature()

    def __reduce__(self) -> tuple[Any, ...]:
        return Watcher, (self.probe.plant,)

    def has_changed(self) -> bool:
        if self.is_random:
            return False
        earlier, self.signature = self.signature, self.probe.signature()
        return earlier != self.signature
