"""Specs, their verification, and training to them."""

import json
import math
import re
import warnings
from pathlib import Path
from types import SimpleNamespace

import control
import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import A2C, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_signrl import PID, SIGNRL, Uniform, analysis, specs
from sb3_signrl.cli import app
from sb3_signrl.cli.evaluate import load_baseline
from signrl_envs import DisturbanceWrapper, Impulse, Step
from tests.helpers import weights
from tests.test_cli import signrl  # noqa: F401

DT = 0.02
SOURCE = """
import numpy as np

from sb3_signrl import PID, Plant, Uniform, specs


def dynamics(x, u, p):
    damping = p.damping * (1 - 0.8 * np.exp(-(((p.heat - 0.37) / 0.04) ** 2)))  # It fades near one temperature.
    return x[1], (u[0] - damping * x[1]) / p.mass


plant = Plant(
    dynamics=dynamics,
    output=lambda x: x[0],
    cost=lambda u: u[0] ** 2,
    failed=lambda x: abs(x[0]) > 3,
    reference=1.0,
    params={"mass": 1.0, "damping": 2.0, "heat": 1.0},
    start=[0.0, 0.0],
    actions=[(-20, 20)],
    dt=0.02,
    max_steps=400,
    state_names=["position [m]", "speed [m/s]"],
    output_names=["position [m]"],
    action_names=["force [N]"],
)
demanding = plant.replace(
    mass=Uniform(0.8, 1.2),
    max_steps=100,
    specs=[specs.Overshoot(0.02), specs.SettlingTime(1.1), specs.Peak(2.0, state="speed")],
)
soft = PID(4, 0, 0)
"""
_module = {}
exec(SOURCE, _module)
MASS = _module["plant"]
DEMANDING = _module["demanding"]
P = _module["soft"]  # With it the loop is 4 / (s^2 + 2 s + 4).


def proportional(observation):
    return 4 * observation[-1]


def sampled(mass=1.0, damping=2.0):
    return control.c2d(control.tf(1, [mass, damping, 0]), DT)


def step_info(**params):
    loop = control.feedback(4 * sampled(**params))
    return control.step_info(loop, T=DT * np.arange(401), SettlingTimeThreshold=0.05)


def worst(controller, plant, *wanted, **kwargs):
    return [row.worst for row in analysis.verify(controller, plant.replace(specs=wanted), **kwargs).rows[:-1]]


@pytest.mark.parametrize("controller", [P, proportional], ids=["kernel", "python"])
@pytest.mark.parametrize("reference", [1.0, -1.0])
def test_a_step_is_measured_as_python_control_measures_it(controller, reference):
    info = step_info()
    wanted = [specs.Overshoot(1), specs.SettlingTime(5), specs.Peak(5, output=0), specs.Peak(5, action=0)]
    found = worst(controller, MASS.replace(reference=reference), *wanted, specs.ActionRate(1))
    assert found == pytest.approx([info["Overshoot"] / 100, info["SettlingTime"], info["Peak"], 4, 4 / DT], rel=1e-5)


def test_a_state_and_an_absolute_band_can_stand_in_for_the_output_and_the_share():
    info = step_info()
    at = {"start": [2.0, 0.0], "reference": 0.0}
    wanted = [specs.Overshoot(1, state=0, at=at), specs.SettlingTime(5, state="position", within=0.1, at=at)]
    found = worst(P, MASS, *wanted, specs.Peak(5, state=0, about=2.0, at=at))
    assert found == pytest.approx([info["Overshoot"] / 100, info["SettlingTime"], 2 * info["Peak"]], rel=1e-5)


def test_a_load_leaves_a_proportional_loop_an_offset_of_load_over_gain():
    plant = MASS.replace(reference=0.0)
    response = control.step_response(control.feedback(sampled(), 4), DT * np.arange(200)).outputs
    expected = (np.flatnonzero(response >= 0.26)[-1] + 1) * DT
    wanted = [specs.Recovery(3, load=1.0, within=0.26), specs.Recovery(3, load=1.0, within=0.24)]
    assert worst(P, plant, *wanted) == pytest.approx([expected, math.inf])

    env = DisturbanceWrapper(plant.make(specs=[specs.SteadyStateError(0.3)]), Step(0, Uniform(-1, 0.5)))
    row = analysis.verify(P, env, n_cases=20).rows[0]
    assert row.worst == pytest.approx(0.25, rel=2e-3)
    assert row.case.values == {"size of step": -1}


def test_a_settling_time_passes_exactly_when_it_is_within_its_limit():
    time = step_info()["SettlingTime"]
    plant = MASS.replace(specs=[specs.SettlingTime(time), specs.SettlingTime(time - DT / 2)])
    assert [row.passed for row in analysis.verify(P, plant).rows] == [True, False, True]


def test_a_spec_applies_over_the_ranges_or_at_its_own_values():
    plant = MASS.replace(mass=Uniform(0.5, 2.0))
    found = worst(P, plant, specs.Overshoot(1), specs.Overshoot(1, at={"mass": 1.0}), n_cases=20)
    assert found == pytest.approx([step_info(mass=mass)["Overshoot"] / 100 for mass in (2.0, 1.0)], rel=1e-5)


def test_a_case_shows_the_values_that_its_spec_states():
    plant = MASS.replace(specs=[specs.Overshoot(1, at={"mass": Uniform(1, 2), "damping": 3.0})])
    assert str(analysis.verify(P, plant, n_cases=8).rows[0].case) == "mass = 2, damping = 3.0"


def test_rows_carry_the_names_and_units():
    wanted = [
        specs.Overshoot(0.05),
        specs.Peak(2, state=1),
        specs.ActionRate(500),
        specs.SteadyStateError(0.01, name="<offset>"),
    ]
    result = analysis.verify(P, MASS.replace(specs=wanted))
    assert [(row.name, row.unit) for row in result.rows] == [
        ("overshoot of position", ""),
        ("peak of speed", "m/s"),
        ("rate of force", "N/s"),
        ("<offset>", "m"),
        ("no episode fails", "episodes"),
    ]
    assert re.search(r"overshoot of position +0.05 +0.17\d* +FAIL", str(result))
    assert "Failed 1 of 5 checks, in the 1 case tried" in str(result)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: specs.Overshoot(0), "`limit` of Overshoot is 0"),
        (lambda: specs.Overshoot(math.nan), "`limit` of Overshoot is nan"),
        (lambda: specs.Overshoot(1, at=2), "`at` is 2"),
        (lambda: 0.05, "`specs` is .* Give a list of specs"),
        (lambda: specs.Overshoot(1, at={"weight": 2}), "has the name 'weight'"),
        (lambda: specs.Overshoot(1, at={"reference": 0.0}), "starts on its set-point"),
        (lambda: specs.Overshoot(1, at={"reference": lambda t: t}), "needs one step"),
        (lambda: specs.Overshoot(1, state=0, output=0), "both `output` and `state`"),
        (lambda: specs.SettlingTime(8), "cannot be seen in the 8 s"),
        (lambda: specs.SettlingTime(1, band=-1), "`band` of SettlingTime is -1"),
        (lambda: specs.Recovery(4, load=1, within=1), "cannot be seen in the 4 s"),
        (lambda: specs.Recovery(1, load=[1, 2], within=1), "`load` is"),
        (lambda: specs.Peak(1), r"`Peak\(1\)` needs one signal"),
        (lambda: specs.Peak(1, state="sped"), r"`state` is 'sped'. Give one of \['position', 'speed'\]"),
        (lambda: specs.Peak(1, state=0, about=Uniform(0, 1)), "`about` of Peak"),
        (lambda: specs.GainMargin(6, action=1), "`action` is 1"),
    ],
)
def test_a_bad_spec_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        MASS.replace(specs=[make()])


@pytest.mark.parametrize("controller", [P, proportional], ids=["kernel", "python"])
def test_verify_finds_a_narrow_worst_case_between_the_corners_and_replays_it(controller):
    spec = specs.Overshoot(0.5)
    plant = MASS.replace(heat=Uniform(0, 1), mass=Uniform(0.9, 1.0), max_steps=120, specs=[spec])
    assert worst(controller, plant.replace(heat=0.0), spec, n_cases=8)[0] < 0.2
    row = analysis.verify(controller, plant).rows[0]
    assert not row.passed
    assert row.worst == pytest.approx(step_info(damping=0.4)["Overshoot"] / 100, rel=0.02)
    assert row.case.values == pytest.approx({"mass": 1.0, "heat": 0.37}, abs=0.01)
    assert spec.values(row.case.replay(controller), row.case.plant).item() == row.worst


def test_a_case_replays_its_noise_its_delay_and_its_disturbance():
    spec = specs.Peak(5, state=0)
    plant = MASS.replace(sensor_noise=0.02, delay=Uniform(0, 3), max_steps=100, specs=[spec])
    env = DisturbanceWrapper(plant.make(), Impulse(Uniform(0, 50), Uniform(-5, 5)))
    row = analysis.verify(P, env, n_cases=100).rows[0]
    assert (row.case.values["delay in samples"], row.case.values["size of impulse"]) == (3, 5)
    played = row.case.replay(P)
    assert spec.values(played, plant).item() == row.worst
    assert played.disturbances[0, row.case.values["sample of impulse"], 0] == 5
    np.testing.assert_allclose(row.case.replay(proportional).states, played.states, atol=1e-5)


def test_a_crash_fails_every_spec_and_shows_on_a_plant_without_specs():
    plant = MASS.replace(reference=Uniform(0.0, 2.6))  # The overshoot passes 3 from 2.56 on.
    (row,) = analysis.verify(P, plant, n_cases=20).rows
    assert not row.passed and row.case.replay(P).failed.all()
    assert worst(proportional, plant, specs.Peak(100, action=0), n_cases=6) == [math.inf]
    assert "not a proof" in str(analysis.verify(P, MASS))


def test_margins_are_the_least_over_the_parameters_and_the_delay():
    wanted = [specs.GainMargin(6), specs.PhaseMargin(30), specs.Stable()]
    plant = MASS.replace(mass=Uniform(0.5, 2.0), delay=Uniform(0, 2), max_steps=100, specs=wanted)
    result = analysis.verify(P, plant, n_cases=12)
    loop = 4 * sampled(mass=2.0) * control.tf(1, [1, 0, 0], DT)
    gain, phase, *_ = control.stability_margins(control.frd(loop, np.geomspace(0.1, 20, 500), smooth=True))
    expected = [20 * math.log10(gain), phase, np.abs(control.feedback(loop).poles()).max()]
    assert [row.worst for row in result.rows[:3]] == pytest.approx(expected, rel=1e-3)
    assert result.rows[1].case.values == {"mass": 2.0, "delay in samples": 2}
    assert np.abs(result.rows[2].case.linearise(P).poles()).max() == result.rows[2].worst


def test_a_controller_with_hidden_state_fails_its_margins_with_the_reason():
    class Integrating:
        total = 0.0

        def __call__(self, observation):
            self.total += DT * observation[-1]
            return 4 * observation[-1] + self.total

    margin, peak, _ = analysis.verify(
        Integrating, MASS.replace(specs=[specs.GainMargin(6), specs.Peak(2, state=0)])
    ).rows
    assert not margin.passed and "Write it as a ControlLaw" in margin.note
    assert peak.passed


def test_actions_are_measured_at_the_plant_behind_any_wrapper():
    env = gym.wrappers.RescaleAction(MASS.make(specs=[specs.Peak(5, action=0)]), np.float32(-1), np.float32(1))
    assert analysis.verify(lambda y: y[-1] / 5, env).rows[0].worst == pytest.approx(4, rel=1e-5)


def test_a_baseline_stands_beside_any_sb3_model():
    plant = MASS.replace(max_steps=100, specs=[specs.Peak(5, action=0)])
    model = SAC("MlpPolicy", plant.make(), buffer_size=1, policy_kwargs={"net_arch": [4]}, seed=0)
    result = analysis.verify(P, plant, baseline=model)
    assert result.rows[0].worst == pytest.approx(4)
    expected = np.abs(analysis.record(model, plant.make(), 1).actions).max()
    assert result.baseline.rows[0].worst == pytest.approx(expected)
    assert "Baseline:" in str(result)


@pytest.fixture(scope="module")
def trained():
    with warnings.catch_warnings(action="error", category=UserWarning):
        return SIGNRL(PID(), DEMANDING.make(), seed=0).learn(3_000_000)


def test_training_meets_the_specs_ahead_of_a_cost_that_wants_no_force(trained):
    result = analysis.verify(trained, DEMANDING)
    assert result.passed, result


def test_training_says_by_how_much_it_misses():
    plant = MASS.replace(start=[0.0, 2.0], max_steps=100, specs=[specs.Peak(1, state="speed")])
    with pytest.warns(UserWarning, match="peak of speed, 2 times what is allowed"):
        SIGNRL(PID(), plant.make(), seed=0).learn(100_000)


@pytest.mark.filterwarnings("ignore:The controller misses")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("extra", [[], [specs.Peak(10, action=0)]], ids=["free", "peak"])
def test_free_gains_do_not_run_to_a_relay(extra, seed):
    plant = MASS.replace(cost=None, max_steps=200, specs=[specs.Overshoot(0.02), specs.SettlingTime(1.5), *extra])
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = SIGNRL(PID(), plant.make(), seed=seed).learn(1_500_000)
    assert np.ptp(analysis.record(model, plant.make(), 1).actions[0, 150:]) < 0.1


def test_a_clipped_action_is_graded_by_how_long_it_stays_beyond_its_limit():
    played = SimpleNamespace(actions=np.array([[20, 20, 20], [20, 5, 0], [5, -8, 0.0]])[:, :, None])
    peak = specs.Peak(10, action=0)
    assert peak.ratios(played, MASS).tolist() == [2, 2, 0.8]
    assert peak.graded(played, MASS).tolist() == [4, 2, 0.8]


@pytest.mark.parametrize("bound", [0.3, 0.7, 2.0])
def test_an_action_that_saturates_misses_a_peak_at_its_bound(bound):
    played = SimpleNamespace(actions=np.full((1, 3, 1), np.float32(bound), float))
    assert specs.Peak(bound, action=0).ratios(played, MASS) >= 1


def test_training_to_specs_resumes_exactly():
    model = SIGNRL(PID(), DEMANDING.make(), seed=0).learn(60_000)
    model.save("half")
    loaded = SIGNRL.load("half", DEMANDING.make())
    for twin in (model, loaded):
        twin.learn(60_000, reset_num_timesteps=False)
    np.testing.assert_array_equal(weights(loaded), weights(model))


@pytest.mark.filterwarnings("ignore:.*not the plant that")
def test_evaluate_exits_with_3_on_a_failed_spec(trained, signrl, capsys):  # noqa: F811
    Path("mass.py").write_text(SOURCE)
    trained.save("model.zip")
    command = "evaluate model.zip --env mass.py:demanding"
    result = json.loads(signrl(f"{command} --json --baseline mass.py:soft"))["verification"]
    assert result["passed"] and not result["baseline"]["passed"]
    assert result["rows"][2]["unit"] == "m/s"
    assert "has no 'hard'" in signrl(f"{command} --baseline mass.py:hard", fails=True)
    assert app(f"{command} --env-kwarg mass=5.0 --baseline model.zip".split(), standalone_mode=False) == 3
    assert re.search(r"settling time of position.*FAIL.*FAIL", capsys.readouterr().out)


@pytest.mark.filterwarnings("ignore:.*not the plant that")
def test_the_plot_of_evaluate_shows_the_baseline(trained, signrl):  # noqa: F811
    Path("mass.py").write_text(SOURCE)
    trained.save("model.zip")
    signrl("evaluate model.zip --env mass.py:plant --episodes 1 --baseline mass.py:soft --plot both.svg")
    assert "<!-- baseline -->" in Path("both.svg").read_text()


def test_a_saved_baseline_takes_along_the_statistics_beside_it():
    normalizer = VecNormalize(DummyVecEnv([DEMANDING.make]))
    model = A2C("MlpPolicy", normalizer, seed=0).learn(20)
    model.save("model.zip")
    normalizer.save("vecnormalize.pkl")
    result = analysis.verify(model, DEMANDING, load_baseline("model.zip"), n_cases=4)
    assert [row.worst for row in result.baseline.rows] == [row.worst for row in result.rows]
