"""Notices a reward under which it pays to end an episode early, as by crashing."""

import math

import numpy as np

from sb3_signrl.checks import warn
from sb3_signrl.rollout.base import Episodes

AT_ONCE = 0.05  # An episode this short, beside the longest, has hardly begun.


class Endings:
    """Compares the policy's latest episodes with the longest that any particle has played."""

    def __init__(self) -> None:
        self.longest = 0.0
        self.longest_total = -math.inf  # The best return at that length.
        self.latest: tuple[Episodes, np.ndarray] | None = None

    def watch(self, episodes: Episodes, own: np.ndarray | None) -> None:
        """:param own: Which of the episodes were the policy's, if it played."""
        sound = np.isfinite(episodes.totals)
        for length, total in zip(episodes.lengths[sound].tolist(), episodes.totals[sound].tolist(), strict=True):
            self.longest, self.longest_total = max((self.longest, self.longest_total), (length, total))
        if own is not None:
            self.latest = episodes, own

    def warn_if_early(self) -> None:
        """Reaching a goal also ends an episode early. But that takes a while, and is not fined."""
        if self.latest is None or not self.longest_total < 0:
            return
        episodes, own = self.latest
        fine = 2 * self.longest_total / self.longest
        dodged = []
        for k in np.flatnonzero(own):
            info = (episodes.infos or [])[k]
            last_reward = info.get("terminal_reward", math.inf)
            share = episodes.lengths[k] / self.longest
            is_crash = last_reward < fine or (last_reward <= 0 and share <= AT_ONCE)
            pays = episodes.totals[k] > self.longest_total
            dodged.append(is_crash and pays and share < 0.5 and not info.get("is_success"))
        if np.mean(dodged) > 0.5:
            warn(
                f"The policy wins by ending its episodes early: it scores {episodes.totals[own].mean():.4g} in "
                f"{episodes.lengths[own].mean():.0f} step(s), and the longest episodes score {self.longest_total:.4g} "
                f"in {self.longest:.0f}. Unless that ending is the goal, make its penalty larger than the cost of a "
                "whole episode, or add a bonus to each step."
            )
