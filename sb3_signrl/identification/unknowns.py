"""All that a fit estimates, as one vector in which a step of 1 is about a factor of e."""

from collections.abc import Mapping, Sequence

import numpy as np

from sb3_signrl.identification.kalman import Models
from signrl_envs import Plant, Uniform
from signrl_envs.plant import MAX_DELAY
from signrl_envs.ranges import is_finite, limits, nominal

type Wanted = Sequence[str] | Mapping[str, float | Uniform | None] | None

DELAY = "delay"
FLOOR = 1e-6  # The least noise, as a share of a signal's spread. Without it an exact log would have no best fit.
KNEE = 0.1  # Below this share of its size, a parameter's coordinate turns from logarithmic to linear.


class Parameters:
    """The plant's parameters that are fitted. Each is sinh of its coordinate, or exp if it must be positive."""

    def __init__(self, plant: Plant, wanted: Wanted) -> None:
        choices = _choices(plant, wanted)
        self.order = list(choices)
        self.names = [name for name in choices if name != DELAY]
        self.places = [list(plant.params).index(name) for name in self.names]
        self.nominal = nominal("params", list(plant.params.values()))
        self.is_positive = np.array([name in plant.positive for name in self.names], bool)

        rows = [_guess_and_bounds(plant.params[name], choices[name]) for name in self.names]
        self.guess, self.low, self.high, self.size = np.reshape(rows, (-1, 4)).T.copy()
        self.low[self.is_positive] = np.maximum(self.low[self.is_positive], 0.0)
        if (refused := self.is_positive & (self.guess <= 0)).any():
            name = self.names[refused.argmax()]
            raise ValueError(f"`params` gives {choices[name]!r} for {name}, which must be positive. Give more than 0.")
        self.has_size = self.size > 0  # The search finds a size for a guess of 0.
        self.size[~self.has_size] = 1.0

        self.fits_delay = DELAY in choices
        delay, shortest, longest, _ = _guess_and_bounds(plant.delay, choices.get(DELAY))
        if self.fits_delay:
            plant.replace(delay=choices[DELAY] or 0)  # Refuses a delay that no plant can have.
        self.delay = round(delay)
        self.delay_bounds = max(shortest, 0), min(longest, MAX_DELAY)

    def values(self, coordinates: np.ndarray) -> np.ndarray:
        return self.size * np.where(self.is_positive, np.exp(coordinates), KNEE * np.sinh(coordinates))

    def coordinates(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.is_positive, np.log(values / self.size), np.arcsinh(values / (KNEE * self.size)))

    def slopes(self, coordinates: np.ndarray) -> np.ndarray:
        return self.size * np.where(self.is_positive, np.exp(coordinates), KNEE * np.cosh(coordinates))


def _choices(plant: Plant, wanted: Wanted) -> dict[str, float | Uniform | None]:
    if wanted is None:
        wanted = list(plant.params)
    choices = (
        dict(wanted) if isinstance(wanted, Mapping) else dict.fromkeys([wanted] if isinstance(wanted, str) else wanted)
    )
    for name, choice in choices.items():
        if name not in (*plant.params, DELAY):
            raise ValueError(
                f"`params` names {name!r}, which the plant does not have. Choose from {[*plant.params, DELAY]}. "
                "The initial state is always estimated."
            )
        if not (choice is None or is_finite(choice) or (isinstance(choice, Uniform) and choice.low < choice.high)):
            raise ValueError(
                f"`params` gives {choice!r} for {name}. Give a number as a guess, a Uniform(low, high) as bounds, "
                "or None for the plant's value as the guess."
            )
    return choices


def _guess_and_bounds(own: float | Uniform, choice: float | Uniform | None) -> tuple[float, float, float, float]:
    """The guess, the lowest and highest value allowed, and the size to expect, which is 0 if nothing tells it."""
    ends = limits("params", own if choice is None or isinstance(choice, Uniform) else choice)
    guess = float(ends.mean())
    if not isinstance(choice, Uniform):
        return guess, -np.inf, np.inf, abs(guess) or float(ends.max())
    if not choice.low < guess < choice.high:
        guess = (choice.low + choice.high) / 2
    return guess, choice.low, choice.high, abs(guess) or choice.high


class Layout:
    """
    The places in the vector. A noise level is the logarithm of a standard deviation.

    :param spread: The standard deviation of each logged signal.
    """

    def __init__(self, parameters: Parameters, n_states: int, n_logs: int, spread: np.ndarray) -> None:
        self.parameters = parameters
        self.spread = spread
        sizes = [len(parameters.names), 1, n_states, len(spread), 1, 1, n_states, n_logs * n_states]
        self.size = sum(sizes)
        parts = np.split(np.arange(self.size), np.cumsum(sizes)[:-1])
        self.params, self.delay, self.process, self.sensor, self.gap, self.past, self.start_noise, starts = parts
        self.starts = starts.reshape(n_logs, n_states)
        self.noise = np.concatenate(parts[2:7])

    def bounds(self) -> np.ndarray:
        """Two rows: the lowest and the highest vector."""
        parameters = self.parameters
        bounds = np.repeat([[-np.inf], [np.inf]], self.size, axis=1)
        bounds[:, self.params] = parameters.coordinates(np.array([parameters.low, parameters.high]))
        bounds[:, self.delay[0]] = parameters.delay_bounds
        return bounds

    def models(self, vectors: np.ndarray, log: int) -> Models:
        params = np.tile(self.parameters.nominal, (len(vectors), 1))
        params[:, self.parameters.places] = self.parameters.values(vectors[:, self.params])
        variances = np.exp(2 * vectors)
        fields = Models(
            params=params,
            delay=np.maximum(vectors[:, self.delay[0]], 0.0),
            start=vectors[:, self.starts[log]],
            start_noise=variances[:, self.start_noise],
            process_noise=variances[:, self.process],
            sensor_noise=variances[:, self.sensor] + (FLOOR * self.spread) ** 2,
            gap_noise=variances[:, self.gap[0]],
            past_noise=variances[:, self.past[0]],
        )
        return Models(*(np.ascontiguousarray(field.T) for field in fields))
