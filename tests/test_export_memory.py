import ctypes
import functools
import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from benchmarks.plants import oven, servo
from examples import mixing_tank
from sb3_signrl import PID, SIGNRL, ControlLaw, DisturbanceWrapper, Step, Uniform
from sb3_signrl.export import export
from sb3_signrl.export.expressions import formula, trace
from sb3_signrl.trained.pilot import predictor
from tests.helpers import CC, python
from tests.test_export import BOX, CENTRE, SPREAD, STRICT, Awkward, build, call, session

N_STEPS = 10_000
PLANTS = {"servo": servo.plant, "oven": oven.plant, "tank": mixing_tank.plant}
OVERLOADS = {"servo": 0.8, "oven": -90.0, "tank": 4e-3}  # More than the actions can make up for.
PIDS = {
    "servo": PID(36.3, 665.5, 0.61, set_point_weight=0.62),
    "oven": PID(0.6, 0.005, 8.0, set_point_weight=0.8),
    "tank": PID([4e-7, -4e-5], [2e-8, -2e-6], [1e-7, -1e-5], set_point_weight=[0.7, 0.9]),
}
CASES = [("pid", "servo"), ("pid", "oven"), ("pid", "tank"), ("recurrent", "servo"), ("recurrent", "oven")]


class CStepper:
    def __init__(self, model):
        self.library = build(export(model, ".")[1])
        self.n_actions = model.policy.lower().controller.n_actions
        self.state = np.full(64, np.nan, np.float32)
        self.reset()
        assert self.library.policy_self_test() == 0
        assert not hasattr(self.library, "policy_act")

    def reset(self):
        self.library.policy_reset(self.state.ctypes)

    def __call__(self, measurement):
        return call(self.library.policy_step, measurement, self.n_actions, self.state.ctypes)


class OnnxStepper:
    def __init__(self, model):
        (path,) = export(model, ".", "onnx")
        assert path.name == "policy_step.onnx"
        self.graph = session(path)
        self.reset()

    def reset(self):
        self.state = np.zeros((1, self.graph.get_inputs()[1].shape[1]), np.float32)

    def __call__(self, measurement):
        action, self.state = self.graph.run(None, {"measurement": np.float32([measurement]), "state": self.state})
        return action[0]


both_formats = pytest.mark.parametrize("stepper", [CStepper, OnnxStepper])


@functools.cache
def model_of(kind, plant):
    if kind == "pid":
        return SIGNRL(PIDS[plant], PLANTS[plant].make(), seed=0).learn(max_generations=1)
    return SIGNRL("RecurrentPolicy", PLANTS[plant].make(), seed=0, initial_weights="wide").learn(1_000_000)


def long_run(plant):
    """An episode that does not end early, with a load that saturates the action."""
    overload = Step(3000, OVERLOADS[plant], length=60 if plant == "tank" else 200)
    return DisturbanceWrapper(PLANTS[plant].make(N_STEPS, failed=lambda x: False), overload)


def measured(plant, observation):
    return observation[: -PLANTS[plant].sizes.errors]


def stirred(model):
    """Every weight matters, the filter's too."""
    weights = model.policy.parameters_to_vector()
    model.policy.load_from_vector(weights + np.random.default_rng(0).normal(0, 0.005, weights.shape))
    return model


@both_formats
@pytest.mark.parametrize(("kind", "plant"), CASES)
def test_a_reloaded_export_matches_predict_in_closed_loop(kind, plant, stepper):
    model = model_of(kind, plant)
    model.save("model")
    step = stepper(SIGNRL.load("model"))
    env = long_run(plant)
    observation = env.reset(seed=0)[0]
    state = None
    found = []
    expected = []
    for _ in range(N_STEPS):
        action, state = model.predict(observation, state)
        expected.append(action)
        found.append(step(measured(plant, observation)))
        observation = env.step(found[-1])[0]
    low = model.action_space.low
    shares = (np.array([found, expected]) - low) / (model.action_space.high - low)
    np.testing.assert_allclose(*shares, rtol=0, atol=1e-4)
    if kind == "pid":
        assert 0 < np.mean(np.abs(shares[0] - 0.5) > 0.4999) < 0.5


@both_formats
@pytest.mark.parametrize(("kind", "plant"), [("pid", "oven"), ("pid", "tank"), ("recurrent", "oven")])
def test_the_plant_takes_the_same_path_under_the_export(kind, plant, stepper):
    def path(control):
        env = long_run(plant)
        observations = [env.reset(seed=0)[0]]
        for _ in range(N_STEPS):
            observations.append(env.step(control(observations[-1]))[0])
        return np.array(observations)[:, 0]

    model = model_of(kind, plant)
    step = stepper(model)
    np.testing.assert_allclose(path(lambda y: step(measured(plant, y))), path(predictor(model)), rtol=1e-4)


@both_formats
@pytest.mark.parametrize("kind", ["pid", "recurrent"])
def test_a_faulty_input_leaves_the_state_and_a_reset_clears_it(kind, stepper):
    step = stepper(model_of(kind, "oven"))
    measurements = [[80.0 + 0.1 * k, 1.0 - 0.1 * k] for k in range(5)]
    first = [step(measurement) for measurement in measurements]
    before = step.state.copy()
    for fault in ([np.nan, 1.0], [80.0, np.inf], [-np.inf, 1.0]):
        assert np.isnan(step(fault)).all()
        np.testing.assert_array_equal(step.state, before)
    assert step(measurements[0]) != first[0]
    step.reset()
    np.testing.assert_array_equal([step(measurement) for measurement in measurements], first)


@both_formats
@pytest.mark.parametrize("observe", [lambda x: 1.8 * x[1] + 32, lambda x: x[0]], ids=["fahrenheit", "only the error"])
def test_a_pid_reads_its_output_through_any_sensor(observe, stepper):
    env = oven.plant.make(observe=observe, sensor_noise=0.0)
    model = SIGNRL(PID(0.6, 0.005, 8.0), env, seed=0).learn(max_generations=1)
    step = stepper(model)
    pilot = predictor(model)
    observation = env.reset(seed=0)[0]
    for _ in range(300):
        action = pilot(observation)
        assert step(observation[:2]) == pytest.approx(action, abs=1e-2)
        observation = env.step(action)[0]


@both_formats
@pytest.mark.parametrize("space", [BOX, spaces.MultiDiscrete([3, 2], start=[1, -1]), spaces.MultiBinary(3)], ids=str)
def test_the_loop_folds_into_a_recurrent_policy(space, stepper):
    env = gym.wrappers.RescaleAction(Awkward(space), np.float32(-1), np.float32(1)) if space is BOX else Awkward(space)
    venv = VecNormalize(DummyVecEnv([lambda: env]), clip_obs=1.5)
    model = stirred(SIGNRL("RecurrentPolicy", venv, seed=0).learn(max_generations=1))
    step = stepper(model)
    pilot = predictor(model)
    observations = np.random.default_rng(0).normal(CENTRE, 2 * SPREAD, (500, 3)).astype(np.float32)
    expected = np.array([pilot(observation) for observation in observations])
    assert len(np.unique(expected, axis=0)) > 1
    assert (np.abs([step(observation) for observation in observations] - expected) <= 1e-4).all()
    assert np.isnan(step([0, np.nan, 0])).all()


def test_a_pid_has_named_gains_and_no_code_for_the_plants_integrals():
    header, source = (path.read_text() for path in export(model_of("pid", "tank"), "."))
    assert "policy_kp[] = {4.0e-07f, -4.0e-05f};" in source
    assert "const float increment = ki * dt * e;" in source
    assert "POLICY_N_MEASUREMENTS 4" in header
    assert "integral" not in header
    assert "winds_up" not in source


@pytest.mark.parametrize(
    ("kind", "line"), [("pid", "memory[1] = next_integral;"), ("recurrent", "x0[3 + j] = memory[j];")]
)
def test_the_self_test_notices_a_lost_memory(kind, line):
    source = export(model_of(kind, "oven"), ".")[1]
    source.write_text(source.read_text().replace(line, line.replace("= ", "= 0.0f * ")))
    assert build(source).policy_self_test() > 0


@pytest.mark.parametrize("language", [["-std=c99"], ["-x", "c++", "-std=c++11", "-nostdinc++"]], ids=["c", "c++"])
def test_controllers_with_memory_compile_in_one_unit(language):
    sources = [export(model_of(*case), ".", prefix="_".join(case))[1] for case in CASES]
    Path("unit.c").write_text("".join(f'#include "{source}"\n' for source in sources))
    subprocess.run([*CC, *language, *STRICT[1:], "-O2", "-fPIC", "-c", "unit.c", "-o", "unit.o"], check=True)
    library = build("unit.o")
    assert not any(getattr(library, f"{source.stem}_self_test")() for source in sources)


@pytest.mark.parametrize(("kind", "limit"), [("pid", 1200), ("recurrent", 4000)])
def test_the_cortex_m4_object_is_small_and_has_no_static_ram(kind, limit):
    flags = ["-target", "thumb-linux-musleabihf", "-mcpu=cortex_m4+vfp4d16sp", "-Os", "-Wdouble-promotion", "-Wshadow"]
    source = export(model_of(kind, "servo"), ".")[1]
    subprocess.run([*CC, *STRICT, *flags, "-c", source, "-o", "policy.o"], check=True)
    with ELFFile.load_from_path("policy.o") as elf:
        loaded = [section for section in elf.iter_sections() if section["sh_flags"] & SH_FLAGS.SHF_ALLOC]
    assert sum(section["sh_size"] for section in loaded) < limit
    assert not any(section["sh_size"] for section in loaded if section["sh_flags"] & SH_FLAGS.SHF_WRITE)


@pytest.mark.parametrize("n_memory", [0, 1])
def test_a_control_law_exports_its_parameters(n_memory):
    params = {"k": Uniform(0.1, 1), "K": -2.0, "ω": 3.0, "u03c9": 4.0, "N_ACTIONS": 5.0}
    law = (lambda y, m, p: (p.k * y[1], m[0])) if n_memory else (lambda y, p: p.k * y[1])
    model = SIGNRL(ControlLaw(law, params, n_memory), oven.plant.make(), seed=0).learn(max_generations=1)
    assert export(model, ".", prefix="oven") == [Path("oven.h")]
    macros = ", ".join(f"OVEN_PARAM_{name}" for name in ("k", "K", "u03c9_2", "u03c9", "N_ACTIONS"))
    Path("law.c").write_text(f'#include "oven.h"\nconst float values[] = {{{macros}, OVEN_DT, OVEN_N_MEMORY}};\n')
    values = (ctypes.c_float * 7).in_dll(build("law.c"), "values")
    assert list(values) == pytest.approx([*model.tuned.values(), oven.DT, n_memory])
    with pytest.raises(ValueError, match=r"`format` is 'onnx'.*ControlLaw.*Give 'c'"):
        export(model, "out", "onnx")
    assert not Path("out").exists()


@pytest.mark.parametrize("kind", ["pid", "recurrent"])
def test_the_command_exports_a_controller_with_memory(kind):
    model_of(kind, "oven").save("model")
    Path("command.py").write_text(
        "import sys\nfrom sb3_signrl.cli import main\nsys.argv[1:] = ['export', 'model.zip', '--out', '.']\nmain()\n"
    )
    assert "Wrote policy.c" in python("command.py")
    assert build("policy.c").policy_self_test() == 0


def test_a_formula_keeps_its_order_of_operations():
    assert formula(lambda a, b, c: a / (b * c) - (a - b) * -(b + c) - (a - c)) == (
        "a / (b * c) - (a - b) * -(b + c) - (a - c)"
    )


def test_a_traced_variable_that_is_assigned_twice_gets_two_names():
    def make(if_greater):
        def function(x):
            x = x + 1.0
            return if_greater(x, 0.0, x, 0.0)

        return function

    code = trace(make, "in[0]")
    assert code.declarations == ["const float x = in[0];", "const float x_2 = x + 1.0f;"]
    assert code.result.text == "x_2 > 0.0f ? x_2 : 0.0f"
