"""The paper's personal and global bests, which pyswarms keeps. It minimises costs, and we maximise returns."""

import functools
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np


class Best(NamedTuple):
    position: np.ndarray
    score: Any


@functools.cache
def pyswarms() -> SimpleNamespace:
    """Imported late, for it is slow and workers never need it."""
    # Left to itself, pyswarms replaces the root log handlers and creates report.log.
    with mock.patch.dict(os.environ, LOG_CFG=str(Path(__file__).with_name("quiet_logging.yaml"))):
        from pyswarms.backend import operators, topology

        star = topology.Star()
    star.neighbor_idx = ()  # It would build an unused table of all pairs of particles.
    return SimpleNamespace(operators=operators, star=star)


def personal_bests(earlier: Best, current: Best) -> Best:
    swarm = SimpleNamespace(
        dimensions=current.position.shape[1],
        position=current.position,
        current_cost=-current.score,
        pbest_pos=earlier.position,
        pbest_cost=-earlier.score,
    )
    position, cost = pyswarms().operators.compute_pbest(swarm)
    return Best(position, -cost)


def global_best(earlier: Best, personal: Best) -> Best:
    swarm = SimpleNamespace(
        pbest_pos=personal.position, pbest_cost=-personal.score, best_pos=earlier.position, best_cost=-earlier.score
    )
    position, cost = pyswarms().star.compute_gbest(swarm)
    return Best(position, -float(cost))
