"""pyswarms' update rules, without its side effects on logging and on NumPy's global generator."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np


@functools.cache
def backend() -> SimpleNamespace:
    """Imported late, for it is slow and workers never need it."""
    # Left to itself, pyswarms replaces the root log handlers and creates report.log.
    with mock.patch.dict(os.environ, LOG_CFG=str(Path(__file__).with_name("quiet_logging.yaml"))):
        from pyswarms.backend import operators, topology

        star = topology.Star()
    star.neighbor_idx = ()  # It would build an unused table of all pairs of particles.
    return SimpleNamespace(
        personal_bests=operators.compute_pbest,
        global_best=star.compute_gbest,
        velocity=operators.compute_velocity,
        position=operators.compute_position,
    )


def velocity(swarm: Any, uniform: Callable[..., Any]) -> np.ndarray:
    """Eq. 7, drawing r1 and then r2 from `uniform`."""
    original = backend().velocity
    scope = {"np": SimpleNamespace(random=SimpleNamespace(uniform=uniform))}
    return FunctionType(original.__code__, scope)(swarm, None, lambda velocity, *_, **__: velocity, None)
