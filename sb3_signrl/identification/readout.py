"""Where the filter reads each logged signal."""

import numpy as np

from sb3_signrl.identification.kalman import Readout
from sb3_signrl.identification.logs import Channel
from signrl_envs import Plant
from signrl_envs.simulation.derivatives import jacobian
from signrl_envs.simulation.probing import Probe

_N_DITHERS = 256
_ROLES = {"measurement": "observe", "output": "output"}


def readout_of(plant: Plant, channels: list[Channel]) -> Readout:
    """A signal that the plant rounds has no slope. It is read as the straight line through its staircase."""
    n = plant.sizes
    n_observed = n.measurements + n.errors + n.integrals
    first = {"measurement": 0, "output": n_observed, "state": n_observed + n.errors}
    weights = np.zeros((len(channels), first["state"] + n.states))
    offsets = np.zeros(len(channels))
    probe = Probe(plant)
    for j, channel in enumerate(channels):
        if _ROLES.get(channel.kind) in plant.functions and (line := _through_staircase(probe, channel)):
            weights[j, first["state"] :], offsets[j] = line
        else:
            weights[j, first[channel.kind] + channel.place] = 1.0
    return Readout(weights, offsets)


@np.errstate(all="ignore")
def _through_staircase(probe: Probe, channel: Channel) -> tuple[np.ndarray, float] | None:
    """The slope in each state and the offset, if the measurement is quantised."""

    def read(x: np.ndarray) -> np.ndarray:
        return np.array([probe.call(_ROLES[channel.kind], probe.nominal.at(x))[channel.place]])

    centre = np.array(probe.nominal.x)
    scale = np.maximum(np.abs(centre), 1.0)
    centre += 1e-3 * np.sqrt(2) * scale  # Off the edge of a step.
    (slopes,), is_quantised = jacobian(read, centre, scale)
    if not is_quantised:
        return None

    # Find the height of a step, then average over a few of them.
    uphill = np.sign(slopes) * scale
    rises = np.array([read(centre + share * uphill)[0] for share in 2.0 ** np.arange(-30, 11)]) - read(centre)
    height = np.abs(rises[rises != 0][0])
    shares = np.linspace(0, 4, _N_DITHERS, endpoint=False)
    points = centre + np.outer(shares, uphill) * height / (slopes @ uphill)
    misses = np.array([read(x)[0] for x in points]) - points @ slopes
    _check_line(probe, channel, slopes, misses.mean(), height)
    return slopes, misses.mean()


def _check_line(probe: Probe, channel: Channel, slopes: np.ndarray, offset: float, height: float) -> None:
    """The line must hold at other states and parameters too, but for saturation."""
    cases = list(probe.scattered())
    others = [case._replace(p=type(case.p)(*(1.1 * value + 0.1 for value in case.p))) for case in cases]
    readings, moved = (
        np.array([probe.call(_ROLES[channel.kind], c)[channel.place] for c in group]) for group in (cases, others)
    )
    line = np.clip(np.array([case.x for case in cases]) @ slopes + offset, readings.min(), readings.max())
    if (readings != moved).any() or not (np.abs(readings - line) <= 1.5 * height + 1e-6 * np.abs(line)).all():
        raise ValueError(
            f"`{_ROLES[channel.kind]}` rounds {channel.signal.name}, which is not a fixed linear function of the "
            "state, so it has no slope to fit along. Fit a copy of the plant without the rounding, which then counts "
            "as noise."
        )
