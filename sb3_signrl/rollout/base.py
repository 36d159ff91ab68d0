"""What every back end does: play episodes with given controllers and seeds."""

import time
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from sb3_signrl.controllers.base import Parameters
from sb3_signrl.controllers.tally import STEPS


class Rules(NamedTuple):
    """How episodes are scored and when they are cut short."""

    gamma: float = 1.0
    horizon: int | None = None
    episode_limit: int = 100_000
    deadline: float | None = None  # As time.time().

    @property
    def max_steps(self) -> int:
        return self.horizon or self.episode_limit

    def check_cut(self) -> None:
        """Call when an episode is still running after `max_steps`."""
        if self.horizon is None:
            raise ValueError(
                f"An episode had not ended after `episode_limit`={self.episode_limit:,} steps. Wrap the env in "
                "TimeLimit, pass `horizon` to train on the first steps of each episode, or raise `episode_limit`."
            )

    def check_time(self) -> None:
        if self.deadline is not None and time.time() > self.deadline:
            raise Stop


class Stop(Exception):
    """Training ends now. The generation in hand is dropped, since part of one cannot be ranked."""


class Jobs(NamedTuple):
    """Episode k is played by controller which[k], from `reset(seed=seeds[k])`, and sampled at the step marks[k]."""

    which: np.ndarray
    seeds: np.ndarray
    marks: np.ndarray

    @classmethod
    def unmarked(cls, which: np.ndarray, seeds: np.ndarray) -> Jobs:
        return cls(which, seeds, np.zeros(len(seeds)))

    def take(self, rows: np.ndarray | slice) -> Jobs:
        return Jobs(self.which[rows], self.seeds[rows], self.marks[rows])


class Episodes(NamedTuple):
    """A row for each episode, in the order asked for. A return is NaN if anything in the episode was."""

    returns: np.ndarray  # Discounted, Eq. 5.
    totals: np.ndarray  # Undiscounted.
    tallies: np.ndarray
    infos: list[dict[str, Any]] | None = None  # What SB3 logs from each last step.
    survived: np.ndarray | None = None  # From the kernel: 1 if a limit on its steps ended it, and else 0.

    @property
    def lengths(self) -> np.ndarray:
        return self.tallies[:, STEPS]


class Trajectories(NamedTuple):
    """Signals by episode, step and entry, NaN after an episode's end. States and observations include the start."""

    states: np.ndarray  # A plant's true state, or else the same as the observations.
    observations: np.ndarray  # As flat vectors.
    actions: np.ndarray
    disturbances: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray
    survived: np.ndarray  # Whether the episode ran into its time limit.
    failed: np.ndarray  # Whether a plant's `failed` held, or it diverged.
    outputs: np.ndarray  # A plant's true outputs, the start included. Any other env has none.
    references: np.ndarray

    def held(self) -> Trajectories:
        """With the last values held on, in each episode that ended early without a failure."""
        rows = np.flatnonzero(~self.failed & ~self.survived)
        signals = {}
        for name in ("states", "outputs", "references", "actions") if len(rows) else ():
            signals[name] = signal = getattr(self, name).copy()
            for k in rows:
                last = self.lengths[k] - (name == "actions")
                signal[k, last:] = signal[k, last]
        return self._replace(**signals)


def logged_part(info: dict[str, Any], terminal_reward: float | None) -> dict[str, Any]:
    """:param terminal_reward: The last reward of an episode that the env ended, rather than a time limit."""
    part: dict[str, Any] = {key: info[key] for key in ("episode", "is_success") if key in info}
    return part if terminal_reward is None else part | {"terminal_reward": terminal_reward}


def dealing_order(seeds: np.ndarray) -> np.ndarray:
    """A shuffle that differs each generation, so no particle is tied to one env or one place in a data set."""
    return np.random.default_rng(seeds[0]).permutation(len(seeds))


class Backend(ABC):
    name: str

    @abstractmethod
    def run(self, parameters: Parameters, jobs: Jobs) -> Episodes:
        """Play the episodes."""

    def close(self) -> None:  # noqa: B027
        """Called when training ends, for whatever reason."""

    def commit(self, episodes: Episodes) -> None:  # noqa: B027
        """Called once the swarm has accepted these episodes."""

    def confirm(self, parameters: Parameters) -> None:  # noqa: B027
        """Called with the result of training. Raises if its episodes here are not those of the env itself."""
