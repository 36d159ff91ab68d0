"""Whether a plant needs a controller with memory."""

import itertools

import numpy as np

from signrl_envs import Plant
from signrl_envs.ranges import limits
from signrl_envs.simulation.calibration import calibrate, once
from signrl_envs.simulation.derivatives import jacobian
from signrl_envs.simulation.probing import Case, Probe

_NEGLIGIBLE = 1e-5  # As a share of the largest effect on the same signal.
_N_CASES = 3


def why_memory(plant: Plant) -> str | None:
    """The reason that its present observation is not enough to act on, in words, or None if it is."""
    if delay := int(limits("delay", plant.delay).max()):
        return f"it has {delay} sample(s) of dead time"
    if plant.observe is None:
        return None
    found = _hidden_at_corners(plant)
    if not all(hidden.any() for hidden in found):  # A sensor may be blind at one point, as a cosine is at 0.
        return None
    names = list(plant.state_names) or [f"x[{i}]" for i in range(plant.sizes.states)]
    return f"its sensors do not give {', '.join(np.compress(np.any(found, axis=0), names))}"


@once
def _hidden_at_corners(plant: Plant) -> list[np.ndarray]:
    probe = Probe(plant, frozen=True)
    return [_hidden_states(probe, case) for case in itertools.islice(probe.corners(), _N_CASES)]


def _hidden_states(probe: Probe, case: Case) -> np.ndarray:
    """The states that bear on the next observation in a way that the present one does not show."""
    substeps = calibrate(probe.plant).substeps

    def seen(case: Case) -> np.ndarray:
        return np.array(probe.call("observe", case) + probe.call("output", case))

    def now_and_next(x: np.ndarray) -> np.ndarray:
        now = case.at(probe.call("constrain", case.at(x)))
        return np.append(seen(now), seen(now.at(probe.advance(now, substeps))))

    x = np.array(case.x)
    scale = np.where(x == 0, 1.0, np.abs(x))
    off_symmetry = x + 0.01 * scale * np.linspace(1, 2, len(x))
    slopes = np.nan_to_num(jacobian(now_and_next, off_symmetry, scale)[0] * scale, posinf=0, neginf=0)
    now, following = np.split(slopes / np.maximum(np.abs(slopes).max(axis=1, keepdims=True), 1e-300), 2)
    unseen = following - following @ np.linalg.pinv(now, rcond=1e-7) @ now
    return np.abs(unseen).max(axis=0) > _NEGLIGIBLE
