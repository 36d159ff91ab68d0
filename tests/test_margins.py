"""Margins, held to known answers and to a search for the point at which poles leave the unit circle."""

import math

import control
import numpy as np
import pytest

from sb3_signrl.analysis import LinearLoop, StateSpace, margins, margins_of
from tests.test_checks_memory import CONVENTIONAL, TWO_MASS

s = control.tf("s")
z = control.tf("z")


def loop_of(system, dt=1.0, delay=0):
    sampled = control.ss(system) if system.isdtime() else control.ss(system).sample(dt)
    own = StateSpace(sampled.A, sampled.B, sampled.C, sampled.D, dt)
    return LinearLoop(own, own, delay, own.delayed(delay))


def is_stable(linear, gains=1.0, delay=0):
    a, b, c, _, _ = linear.open_loop.delayed(delay)
    return np.abs(np.linalg.eigvals(a - b * gains @ c)).max() < 1


def test_an_integrator_has_its_phase_crossover_at_the_nyquist_frequency():
    (found,) = margins_of(loop_of(0.5 / (z - 1), dt=0.1))
    crossover = 2 * math.asin(0.25)
    phase = math.pi / 2 - crossover / 2
    assert found.gain_range == pytest.approx((0, 4))
    assert found.gain_db == pytest.approx(20 * math.log10(4))
    assert found.phase_deg == pytest.approx(math.degrees(phase))
    assert found.crossover == pytest.approx(crossover / 0.1)
    assert found.delay == pytest.approx(0.1 * phase / crossover)
    assert found.disk == pytest.approx(1 / (4 / 3 - 1 / 2))


def test_an_unstable_plant_has_the_smaller_margin_downwards():
    (found,) = margins_of(loop_of(0.8 / (z - 1.5)))
    assert found.gain_range == pytest.approx((0.5 / 0.8, 2.5 / 0.8))
    assert found.gain_db == pytest.approx(20 * math.log10(0.8 / 0.5))


def test_a_small_loop_gain_has_no_crossover():
    (found,) = margins_of(loop_of(0.1 / (z - 0.5)))
    assert found.phase_deg == found.delay == math.inf
    assert math.isnan(found.crossover)


def test_a_loop_with_no_gain_has_unbounded_margins():
    (found,) = margins_of(loop_of(control.ss(0.5, 1.0, 0.0, 0.0, 1.0)))
    assert (found.gain_db, found.phase_deg, found.disk) == (math.inf, math.inf, pytest.approx(2))


def test_an_unstable_loop_has_no_margins():
    (found,) = margins_of(loop_of(0.4 / (z - 1.5)))
    assert found.gain_db == found.phase_deg == found.delay == found.disk == 0


ACC = (3.754786 * s**3 - 3.648864 * s**2 + 6.05 * s + 1) / (
    (0.205795 * s**3 + 3.444091 * s**2 + 9.194863 * s + 10.975057) * s**2 * (s**2 + 2)
)


@pytest.mark.parametrize("dt", [1e-3, 1e-5])
def test_fast_sampling_gives_the_published_margins_of_the_continuous_loop(dt):
    (found,) = margins_of(loop_of(ACC, dt))
    assert found.gain_db == pytest.approx(7.06, abs=0.02)
    assert found.phase_deg == pytest.approx(37.0, abs=0.1)


COUPLED = control.ss([[0.5, 1.0], [-0.3, -1.0]], [[1.0, 0.4], [-0.5, 1.0]], [[2.0, 0.7], [1.0, 3.0]], 0)
LOOPS = {
    "undamped mode": loop_of(ACC, 0.05),
    "long dead time": loop_of(0.08 * (5 * s + 1) / (s * (4 * s + 1)), 0.1, delay=100),
    "three crossovers": loop_of(0.3 / s * (s**2 + 0.02 * s + 4) / (s**2 + 0.02 * s + 6), 0.02),
    "conditionally stable": loop_of(4 * (s + 1) ** 2 / s**3, 0.02, delay=2),
    "two inputs": loop_of(COUPLED, 0.02, delay=1),
}


@pytest.mark.parametrize("name", LOOPS)
def test_poles_leave_the_unit_circle_at_the_gain_margins(name):
    linear = LOOPS[name]
    found = margins_of(linear)
    for own, axis in zip(found, np.eye(len(found)), strict=True):
        low, high = own.gain_range
        for gain in np.geomspace(max(low, 0.01) * 1.001, high * 0.999, 12):
            assert is_stable(linear, gain**axis)
        assert not is_stable(linear, (high * 1.001) ** axis)
        assert low == 0 or not is_stable(linear, (low * 0.999) ** axis)


@pytest.mark.parametrize("name", list(LOOPS)[:-1])
def test_poles_leave_the_unit_circle_at_the_delay_margin(name):
    linear = LOOPS[name]
    first = next(delay for delay in range(200) if not is_stable(linear, delay=delay))
    assert math.ceil(margins_of(linear)[0].delay / linear.open_loop.dt) == first


def test_margins_include_the_states_of_the_controller():
    """Holding each action for 0.1 s costs the continuous loop's 37 degrees the lag of half a sample."""
    (found,) = margins(CONVENTIONAL, TWO_MASS.replace(k=1.0, action_names=["force [N]"]))
    assert found.name == "force"
    lags = np.angle(-ACC(1j * found.crossover)) - 0.05 * found.crossover
    assert found.phase_deg == pytest.approx(abs(math.degrees(lags)), abs=0.3)
    assert found.gain_db == pytest.approx(7.06, abs=0.7)
