"""When one call of `learn` stops, and when it logs."""

import math
import time
import warnings

from sb3_signrl.checks import check_number
from signrl_envs.ranges import check_count

DEFAULT_TIMESTEPS = 3_000_000
FEW_GENERATIONS = 20


class Budget:
    """Counts scored steps only. Training stops at the end of the first generation that reaches a limit."""

    def __init__(
        self, steps: float | None, generations: int | None, seconds: float | None, log_interval: int | str | None
    ) -> None:
        for name, number in (("total_timesteps", steps), ("max_seconds", seconds)):
            if number is not None:
                check_number(name, number)
        for name, count, lowest in (("max_generations", generations, 0), ("log_interval", log_interval, 1)):
            if count not in (None, "auto" if lowest else None):
                check_count(name, count, lowest)
        self.nominal_steps = DEFAULT_TIMESTEPS if steps is None else int(steps)
        unlimited = steps is None and (generations, seconds) != (None, None)
        self.max_steps = math.inf if unlimited else self.nominal_steps
        self.max_generations, self.max_seconds, self.log_interval = generations, seconds, log_interval
        self.steps = self.generations = 0
        self.began = self._logged_at = time.time()
        self._logged_fraction = -math.inf

    @property
    def deadline(self) -> float | None:
        return None if self.max_seconds is None else self.began + self.max_seconds

    def fraction(self) -> float:
        """The share used of the nearest limit."""
        used = (
            (self.steps, self.max_steps),
            (self.generations, self.max_generations),
            (time.time() - self.began, self.max_seconds),
        )
        return max([spent / limit if limit else 1.0 for spent, limit in used if limit is not None])

    def spend(self, steps: int, generations: int) -> None:
        self.steps += steps
        self.generations += generations

    def warn_if_short(self, generation_steps: float) -> None:
        affordable = self.max_steps / generation_steps
        if affordable < FEW_GENERATIONS and self.max_generations is None:
            warnings.warn(
                f"A generation takes about {generation_steps:,.0f} steps, so total_timesteps={self.nominal_steps:,} "
                f"buys only about {math.ceil(affordable)} generations. "
                f"Raise it to {FEW_GENERATIONS * generation_steps:,.0f} or more, "
                "train on shorter episodes with `horizon`, or lower `n_particles`.",
                stacklevel=4,
            )

    def log_is_due(self) -> bool:
        """By default after each 2% of the budget, or 10 seconds: a generation can take less time than its log."""
        if self.log_interval != "auto":
            return self.log_interval is not None and self.generations % int(self.log_interval) == 0
        fraction, now = self.fraction(), time.time()
        if fraction < self._logged_fraction + 0.02 and now < self._logged_at + 10:
            return False
        self._logged_fraction, self._logged_at = fraction, now
        return True
