"""When one call of `learn` stops, and when it logs."""

import math
import time

from sb3_signrl.checks import check_number, warn
from signrl_envs.ranges import check_count

DEFAULT_TIMESTEPS = 3_000_000
FEWEST_TIMESTEPS = 6_000_000  # For a run that goes on while it improves...
MOST_TIMESTEPS = 120_000_000  # ...and its cap.
FEW_GENERATIONS = 20
LOG_SHARE = 0.02
LOG_GROWTH = 1.2
LOG_SECONDS = 10


class Budget:
    """Counts scored steps only. Training stops at the end of the first generation that reaches a limit."""

    def __init__(
        self, steps: float | None, generations: int | None, seconds: float | None, log_interval: int | str | None
    ) -> None:
        for name, number in (("total_timesteps", steps), ("max_seconds", seconds)):
            if number is not None:
                check_number(name, number)
        if generations is not None:
            check_count("max_generations", generations, lowest=0)
        if log_interval not in (None, "auto"):
            check_count("log_interval", log_interval)
        self.has_limit = (steps, generations, seconds) != (None, None, None)
        self.is_open = False
        self.nominal_steps = DEFAULT_TIMESTEPS if steps is None else int(steps)
        self.max_steps = math.inf if steps is None and self.has_limit else self.nominal_steps
        self.max_generations = generations
        self.max_seconds = seconds
        self.log_interval = log_interval
        self.steps = self.generations = 0
        self.began = self._logged_at = time.time()
        self._logged_fraction = -math.inf

    def set_open(self, is_open: bool) -> None:
        """A run with an open budget ends when it stops improving."""
        self.is_open = is_open
        self.max_steps = self.nominal_steps = MOST_TIMESTEPS if is_open else DEFAULT_TIMESTEPS

    @property
    def deadline(self) -> float | None:
        return None if self.max_seconds is None else self.began + self.max_seconds

    def fraction(self) -> float:
        """The share used of the nearest limit."""
        return max(self._used().values())

    def nearest_limit(self) -> str:
        used = self._used()
        name = max(used, key=used.__getitem__)
        return f"{name}={self.max_steps if name == 'total_timesteps' else getattr(self, name):,}"

    def _used(self) -> dict[str, float]:
        limits = {
            "total_timesteps": (self.steps, self.max_steps),
            "max_generations": (self.generations, self.max_generations),
            "max_seconds": (time.time() - self.began, self.max_seconds),
        }
        return {name: spent / limit if limit else 1.0 for name, (spent, limit) in limits.items() if limit is not None}

    def spend(self, steps: int, generations: int) -> None:
        self.steps += steps
        self.generations += generations

    def warn_if_short(self, generation_steps: float) -> None:
        affordable = self.max_steps / generation_steps
        if affordable < FEW_GENERATIONS and self.max_generations is None:
            warn(
                f"A generation takes about {generation_steps:,.0f} steps, so the {self.nominal_steps:,} steps "
                f"to train for buy only about {math.ceil(affordable)} generation(s). "
                f"Raise `total_timesteps` to {FEW_GENERATIONS * generation_steps:,.0f} or more, "
                "train on shorter episodes with `horizon`, or lower `n_particles`."
            )

    def log_is_due(self) -> bool:
        """By default about fifty times, and every ten seconds: a generation can take less time than its log."""
        if self.log_interval != "auto":
            return self.log_interval is not None and self.generations % int(self.log_interval) == 0
        fraction = self.fraction()
        due = self._logged_fraction * LOG_GROWTH if self.is_open else self._logged_fraction + LOG_SHARE
        if fraction < due and time.time() < self._logged_at + LOG_SECONDS:
            return False
        self._logged_fraction = fraction
        self._logged_at = time.time()
        return True
