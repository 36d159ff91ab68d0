"""`fit` finds the parameters that a log was simulated with, and says how sure it is."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import signal

from benchmarks.fitting import CASES, OVEN, SPRING, Case, simulate, trial
from sb3_signrl import Plant, PlantError, Uniform, fit

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # A sound fit has no notes.

TRUTH = SPRING.params
GUESS = SPRING.replace(mass=10.0, damping=0.08, stiffness=10.0)
NAMED = SPRING.replace(
    state_names=["position [m]", "speed [m/s]"], measurement_names=["gauge [m]"], action_names=["force [N]"]
)
LAG = Plant(
    step=lambda x, u, p: p.pole * x[0] + p.gain * p.valve * u[0] + p.offset,
    cost=lambda: 0.0,
    params={"pole": 0.9, "gain": 2.0, "valve": 1.0, "offset": 0.0, "unused": 3.0},
    start=[0.0],
    actions=[(-1, 1)],
    sensor_noise=0.1,
)


def log_of(plant, n_samples=600, seed=0, **settings):
    return simulate(
        Case(plant, tuple(plant.action_bounds[:, 0] / 2), **settings), n_samples, np.random.default_rng(seed)
    )


def assert_finds(found, truth, rel):
    """The truth is within four standard errors, and those are small."""
    for name in found.params.keys() - {"delay"}:
        assert abs(found.params[name] - truth[name]) < 4 * found.standard_errors[name] < rel * abs(truth[name]), name


def test_an_exact_log_from_scipy_gives_the_exact_parameters_and_start():
    u = np.repeat([3.0, -2.0, 0.0, 4.0], 100)
    system = [[0, 1], [-25, -0.2]], [[0], [0.5]], [[1, 0]], [[0]]
    _, y, _ = signal.lsim(system, u, np.arange(400) * SPRING.dt, X0=[-0.2, 1.0], interp=False)
    found = fit(GUESS, u, y)
    assert found.params == pytest.approx(TRUTH, rel=1e-4)
    assert found.plant.params == found.params
    np.testing.assert_allclose(found.initial_states, [[-0.2, 1.0]], rtol=1e-4)
    assert found.held_out["y0"] > 99.99
    assert found.horizon is None


@pytest.mark.parametrize(
    "guess",
    [
        {"mass": 0.4, "damping": 2.0, "stiffness": 4000.0},
        {"mass": -2.0, "damping": -0.1, "stiffness": -160.0},
        {"mass": 0.0, "damping": 0.0, "stiffness": 0.0},
    ],
)
def test_a_ringing_plant_is_found_from_a_poor_guess(guess):
    ringing = SPRING.replace(damping=0.1, stiffness=800.0)
    assert_finds(fit(SPRING.replace(**guess), *log_of(ringing, 2000)), ringing.params, rel=0.1)


@pytest.mark.parametrize("name", ["spring", "gaps", "load", "colour", "unstable"])
def test_standard_errors_are_the_size_of_the_errors(name):
    errors = np.array([trial(CASES[name], 400, seed)[0] for seed in range(8)])
    assert 0.55 < np.sqrt(np.mean(errors**2)) < 1.5
    assert np.abs(errors).max() < 4


def test_standard_errors_are_those_of_linear_regression():
    u, y = log_of(LAG.replace(pole=0.0))
    found = fit(LAG.replace(pole=0.0), u, y, params=["gain", "offset"])
    estimates, covariance = np.polyfit(u[:-1], y[1:], 1, cov=True)
    np.testing.assert_allclose(list(found.params.values()), estimates, atol=1e-3)
    np.testing.assert_allclose(found.covariance, covariance, rtol=0.05)
    assert found.noise["y0"] == pytest.approx(0.1, rel=0.1)


def test_an_unstable_plant_is_scored_a_few_samples_ahead():
    case = CASES["unstable"]
    u, y = simulate(case, 3000, np.random.default_rng(0))
    u[500:520] = y[500:900] = np.nan
    found = fit(case.plant.replace(gravity=-4.0), u, y, params=["gravity"])
    assert_finds(found, case.plant.params, rel=0.2)
    assert 4 <= found.horizon <= 128
    assert "samples ahead" in str(found)


def test_a_step_test_gives_the_dead_time():
    rig = OVEN.make().unwrapped
    u = np.repeat([0.0, 50.0], [40, 300])
    y = [rig.reset(seed=0)[0]] + [rig.step([power])[0] for power in u]
    found = fit(OVEN.replace(gain=0.4, heater=100.0, ambient=0.0, delay=0), u, y, params=[*OVEN.params, "delay"])
    assert found.params["delay"] == found.plant.delay == 15
    assert_finds(found, OVEN.params, rel=0.25)


def test_a_dead_time_between_samples_biases_nothing():
    fine = SPRING.replace(dt=SPRING.dt / 2, delay=7, sensor_noise=0.001).make().unwrapped
    u = np.repeat(np.random.default_rng(0).uniform(-5, 5, 60), 10)
    y = [fine.reset(seed=0)[0]] + [fine.step([force])[0] for force in np.repeat(u, 2)]
    with pytest.warns(UserWarning, match=r"dead time is 3\.(49|50|51) samples"):
        found = fit(GUESS, u, y[::2], params=[*TRUTH, "delay"])
    assert_finds(found, TRUTH, rel=0.02)
    assert found.with_ranges().delay == Uniform(3, 4)


def test_a_delay_that_was_left_out_is_pointed_to():
    with pytest.warns(UserWarning) as caught:
        fit(SPRING, *log_of(SPRING.replace(delay=2)))
    assert "A delay of about 2 sample" in str(caught[0].message)


def test_a_log_may_begin_in_the_middle_of_a_run():
    u, y = simulate(CASES["delay"], 1000, np.random.default_rng(1))
    found = fit(OVEN.replace(delay=0), u[300:], y[300:], params=["gain", "heater", "delay"])
    assert found.params["delay"] == 15
    assert_finds(found, OVEN.params, rel=0.1)


def test_the_input_before_a_log_may_have_been_its_first():
    rig = OVEN.make(start=[160.0, 181.0], initial_action=80.0).unwrapped
    u = np.repeat([80.0, 60.0], [40, 60])
    y = [rig.reset(seed=0)[0]] + [rig.step([power])[0] for power in u]
    found = fit(OVEN, u, y, params=["gain"])
    assert found.held_out["y0"] == pytest.approx(100 * (1 - OVEN.sensor_noise / np.std(y)), abs=3)


def test_an_offset_that_the_model_lacks_is_reported():
    u = np.repeat([0.0, 1.0], [40, 260])
    y = signal.lfilter([0, 0.04], [1, -0.98], u) + np.random.default_rng(0).normal(1.4, 0.02, 300)
    with pytest.warns(UserWarning, match="any offset"):
        fit(LAG, u, y, params=["pole", "gain"])


def test_a_model_that_falls_out_of_a_magnets_reach_is_scored_before_it_does():
    magnet = Plant(
        dynamics=lambda x, u, p: (x[1], 9.81 - p.pull * (u[0] / x[0]) ** 2),
        cost=lambda: 0.0,
        observe=lambda x: x[0],
        params={"pull": 9.81e-4},
        start=[0.01, 0.0],
        actions=[(0, 3)],
        dt=0.002,
        substeps=2,
        sensor_noise=5e-6,
    )
    held = Case(magnet, (0.85, 1.15), feedback=lambda y, previous: 250 * (y - 0.01) + 1500 * (y - previous))
    found = fit(magnet.replace(pull=5e-3), *simulate(held, 3000, np.random.default_rng(0)))
    assert_finds(found, magnet.params, rel=0.01)
    assert found.held_out["y0"] > 80


@pytest.mark.parametrize("n_logs", [3, 6])
def test_several_logs_share_the_parameters_and_have_their_own_starts(n_logs):
    starts = [[0.3, 0.0], [-0.1, 2.0], [0.0, -1.0]] * (n_logs // 3)
    logs = [log_of(SPRING.replace(start=start), 200 + 50 * i, seed=i) for i, start in enumerate(starts)]
    found = fit(GUESS, *zip(*logs, strict=True))
    assert_finds(found, TRUTH, rel=0.1)
    np.testing.assert_allclose(found.initial_states, starts, atol=0.02)
    assert len(found.plot().axes) == 2 * min(n_logs, 4)


def test_long_gaps_and_a_slow_sensor_are_bridged():
    u, y = log_of(SPRING, 1500)
    u[300:400] = y[700:900] = y[np.arange(1500) % 3 > 0] = np.nan
    assert_finds(fit(GUESS, u, y, holdout=0), TRUTH, rel=0.1)


def test_an_encoder_dry_friction_and_a_limit_do_not_stop_it():
    servo = Plant(
        dynamics=lambda x, u, p: (x[1], p.gain * u[0] - 3 * x[1] - p.friction * np.sign(x[1])),
        observe=lambda x: 0.003 * math.floor(x[0] / 0.003),
        cost=lambda: 0.0,
        params={"gain": 40.0, "friction": 5.0},
        start=[0.0, 0.0],
        actions=[(-2, 2)],
        dt=0.005,
        substeps=4,
    )
    rig = servo.make().unwrapped
    u = np.repeat(np.random.default_rng(0).uniform(-1, 1, 20), 50)
    y = [rig.reset(seed=0)[0]] + [rig.step([volts])[0] for volts in u]
    found = fit(servo.replace(gain=8.0, friction=25.0, failed=lambda x: abs(x[0]) > 0.01), u, y)
    assert found.params == pytest.approx(servo.params, rel=0.005)
    assert found.noise["y0"] == pytest.approx(0.003 / math.sqrt(12), rel=0.2)


def test_it_names_what_the_log_cannot_tell():
    with pytest.warns(UserWarning) as caught:
        found = fit(LAG.replace(pole=0.5, gain=5.0), *log_of(LAG))
    assert found.undetermined == ("gain", "valve", "unused")
    assert [str(warning.message) for warning in caught] == list(found.notes)
    assert "changing gain by +1% and valve by -1% has no effect" in found.notes[0]
    assert found.notes[1].startswith("unused cannot be told")
    assert found.params["gain"] * found.params["valve"] == pytest.approx(2.0, rel=0.01)
    assert found.params["unused"] == pytest.approx(3.0)
    assert found.standard_errors["gain"] == math.inf
    assert abs(found.params["pole"] - 0.9) < 4 * found.standard_errors["pole"] < 0.01
    with pytest.raises(ValueError, match="no range for gain, valve, unused"):
        found.with_ranges()


def test_a_parameter_that_drowns_in_noise_is_undetermined():
    u, y = log_of(LAG.replace(gain=1e-4))
    with pytest.warns(UserWarning, match="gain cannot be told .* less effect than the noise"):
        assert fit(LAG.replace(gain=1e-4), u, y, params="gain").undetermined == ("gain",)


def test_a_wrong_model_and_a_glitch_are_reported():
    u, y = log_of(SPRING)
    for params in ([], ["damping"]):
        with pytest.warns(UserWarning) as caught:
            fit(SPRING.replace(stiffness=10.0), u, y, params=params)
        assert any("check the equations" in str(warning.message) for warning in caught)
    y[200] += 0.2
    with pytest.warns(UserWarning, match="1 sample.* glitches"):
        fit(SPRING, u, y)


def test_held_out_data_is_not_fitted_to():
    u, y = log_of(LAG, 800)
    y[600:] = log_of(LAG.replace(gain=4.0), 800)[1][600:]
    with pytest.warns(UserWarning):
        found = fit(LAG, u, y, params=["gain"])
    missed = y[600:] - log_of(LAG.replace(sensor_noise=0.0), 800)[1][600:]
    assert found.held_out["y0"] == pytest.approx(100 * (1 - np.sqrt(np.mean(missed**2)) / y.std()), abs=1)
    assert found.params["gain"] > 2.1


def test_ranges_cover_the_estimates_and_keep_the_others():
    found = fit(SPRING.replace(damping=Uniform(0.3, 0.5)), *log_of(SPRING), params=["mass"])
    ranged = found.with_ranges(4).params
    assert ranged["mass"].low < 2.0 < ranged["mass"].high
    assert ranged["mass"].high - ranged["mass"].low == pytest.approx(8 * found.standard_errors["mass"], rel=1e-3)
    assert ranged["damping"] == Uniform(0.3, 0.5)


def test_bounds_hold():
    found = fit(SPRING, *log_of(SPRING), params={"mass": 9.0, "damping": Uniform(0.41, 1.0)})
    assert found.params == pytest.approx({"mass": 2.0, "damping": 0.41}, rel=0.005)
    assert found.with_ranges().params["damping"].low >= 0.41


def test_all_forms_of_a_log_give_the_same_fit():
    u, y = log_of(SPRING, 200)
    y[50] = np.nan
    table = pd.DataFrame({"time": np.arange(200) * 0.02, "gauge [m]": y, "force": u})
    timed = table.set_index(pd.to_timedelta(table["time"], unit="s")).convert_dtypes()
    noted = table.assign(operator="night shift", position=np.nan).rename(columns={"force": "Force [N]"})
    expected = fit(NAMED, u, y, params="mass").params
    for inputs, outputs, signals in [
        (u[:-1], y, None),
        ([[force] for force in u], y.tolist(), None),
        (table, table, None),
        (timed["force"], timed["gauge [m]"], None),
        ({"force": u}, {"position": y}, None),
        ([u], [y], ["position"]),
        (noted, noted, None),
        (table.to_records(), table.to_records(), None),
        (table[["time", "force"]].rename(columns=str.upper), {"t": table["time"], "sensor 1": y}, None),
    ]:
        assert fit(NAMED, inputs, outputs, params="mass", signals=signals).params == pytest.approx(expected, rel=1e-4)


U, Y = np.sin(np.arange(100.0)), np.cos(np.arange(100.0))
TIMES = np.arange(100) * SPRING.dt


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"plant": "Pendulum-v1"}, "Give a Plant"),
        ({"params": ["mas"]}, r"'mas'.*Choose from \['mass'"),
        ({"params": {"mass": (1, 2)}}, r"gives \(1, 2\) for mass"),
        ({"params": {"delay": Uniform(0, 999)}}, "from 0 to 255"),
        ({"plant": NAMED.replace(positive=["mass"]), "params": {"mass": -1.0}}, "must be positive"),
        ({"outputs": Y[:-1]}, "100 samples and `outputs` has 99"),
        ({"outputs": np.column_stack([Y] * 3)}, r"3 column\(s\), but the plant measures \['gauge'\]"),
        ({"outputs": "log.csv"}, "Read a file first"),
        ({"outputs": Y * np.nan}, "only NaN"),
        ({"outputs": Y * 0}, "one constant value for gauge"),
        ({"outputs": np.append(Y, np.inf)}, "infinite at sample 100"),
        ({"outputs": np.where(np.arange(100) < 5, Y, np.nan)}, "5 values, too few"),
        ({"outputs": pd.Series(Y).drop(40), "inputs": U[1:]}, "by 2 after row 39"),
        ({"outputs": pd.Series(Y, np.arange(100) * 0.1)}, r"`dt` is 0\.02"),
        ({"outputs": pd.Series(Y, np.arange(100) * -0.02)}, "Sort the rows by time"),
        ({"outputs": {"time [ms]": np.delete(np.arange(101), 40), "gauge": Y}}, "'time' steps by 1, but by 2"),
        ({"outputs": pd.Series(Y, TIMES), "inputs": pd.Series(U, TIMES + 1)}, "the same span of time"),
        ({"outputs": {"gauge": [*Y[1:], "off"]}}, "Column 'gauge' of `outputs` does not hold only real numbers"),
        ({"outputs": {"gauge": Y, "speed": Y[1:]}}, "columns of the shapes"),
        ({"outputs": Y[None]}, r"the shape \(1, 100\)"),
        ({"inputs": pd.DataFrame(np.column_stack([U, Y]), columns=["force"] * 2)}, "2 columns named 'force'"),
        ({"inputs": np.column_stack([U, U])}, r"actions are \['force'\]"),
        ({"inputs": [U, U]}, "list of 2 logs"),
        ({"signals": ["angle"]}, r"Choose from \['gauge', 'position', 'speed'\]"),
        ({"holdout": 0.9}, "`holdout` is 0.9"),
    ],
)
def test_bad_input_is_explained(changes, message):
    with pytest.raises(ValueError, match=message):
        fit(**{"plant": NAMED, "inputs": U, "outputs": Y} | changes)


def test_inputs_beyond_the_bounds_are_clipped_as_the_plant_clips_them():
    u, y = simulate(Case(LAG, (-2, 2)), 300, np.random.default_rng(0))
    with pytest.warns(UserWarning, match="outside the plant's `actions`"):
        assert_finds(fit(LAG, u, y, params="gain"), LAG.params, rel=0.01)


def test_a_column_in_other_units_is_pointed_to():
    u, y = log_of(SPRING, 200)
    with pytest.warns(UserWarning, match=r"has gauge \[mm\], but the plant has gauge \[m\]"):
        fit(NAMED, u, {"gauge [mm]": y}, params="mass")


def test_a_plant_that_cannot_compile_is_refused():
    gains = {"u": 1.0}
    with pytest.raises(PlantError, match="`fit` needs a plant that compiles"):
        fit(LAG.replace(step=lambda u, p: p.gain * gains["u"] * u[0]), U, Y)
