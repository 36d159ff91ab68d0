import ctypes
import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from gymnasium import spaces
from stable_baselines3 import A2C, DQN
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from examples import mixing_tank
from sb3_signrl import SIGNRL, DisturbanceWrapper, Plant, Step, baselines
from sb3_signrl.analysis import record, scenario_env
from sb3_signrl.export import export
from sb3_signrl.loop import Loop
from sb3_signrl.trained.pilot import predictor
from tests.helpers import CC, import_or_skip

STRICT = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
CENTRE, SPREAD = np.array([1e5, 0.0, -3.0]), np.array([20.0, 1e-3, 2.0])
BOX = spaces.Box(np.float32([-1, 10]), np.float32([5, 11]))


class Awkward(gym.Env):
    observation_space = spaces.Box(-1e6, 1e6, (3,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(CENTRE, SPREAD).astype(np.float32), {}

    def step(self, action):
        return self.reset()[0], 0.0, self.np_random.random() < 0.2, False, {}


def build(*sources):
    library = Path(f"{Path(sources[0]).stem}.so").resolve()
    subprocess.run([*CC, *STRICT, "-O2", "-shared", "-fPIC", *sources, "-lm", "-o", library], check=True)
    return ctypes.CDLL(library)


def session(path):
    return import_or_skip("onnxruntime").InferenceSession(path)


def call(function, observation, n_actions, *state):
    observation, action = np.array(observation, np.float32), np.empty(n_actions, np.float32)
    function(*state, observation.ctypes, action.ctypes)
    return action


@pytest.mark.parametrize(
    ("kind", "space"),
    [
        ("signrl", BOX),
        ("linear", spaces.MultiBinary(3)),
        ("relu", spaces.MultiDiscrete([3, 2], start=[1, -1])),
        ("a2c", BOX),
        ("rescaled", BOX),
        ("a2c", spaces.Discrete(4)),
    ],
    ids=str,
)
@pytest.mark.parametrize("format", ["c", "onnx"])
def test_an_export_matches_predict(format, kind, space):
    if kind in ("a2c", "rescaled"):
        policy = baselines.RescaledPolicy if kind == "rescaled" else "MlpPolicy"
        venv = VecNormalize(DummyVecEnv([lambda: Awkward(space)]), clip_obs=2.5)
        model = A2C(policy, venv, seed=0, policy_kwargs={"ortho_init": False}).learn(300)
    else:
        layers = {"net_arch": [9, 7], "activation_fn": torch.nn.ReLU} if kind == "relu" else {}
        model = SIGNRL(
            "LinearPolicy" if kind == "linear" else "MlpPolicy", Awkward(space), seed=0, policy_kwargs=layers
        )
        model.learn(max_generations=1)
    observations = np.random.default_rng(0).normal(CENTRE, 2 * SPREAD, (10_000, 3)).astype(np.float32)
    expected = predictor(model)(observations).reshape(10_000, -1)
    assert len(np.unique(expected[:, 0])) > 1
    observations = np.vstack([observations, [0, np.nan, 0], [np.inf, 0, 0]], dtype=np.float32)

    if format == "c":
        library = build(export(model, ".")[1])
        assert library.policy_self_test() == 0
        found = np.array([call(library.policy_act, o, expected.shape[1]) for o in observations])
    else:
        (found,) = session(export(model, ".", "onnx")[0]).run(None, {"observation": observations})
    assert (np.abs(found[:-2] - expected) <= (1e-4 * (BOX.high - BOX.low) if space is BOX else 0)).all()
    assert np.isnan(found[-2:]).all()


def test_the_c_controller_passes_the_disturbed_scenario(cartpole_model):
    library, env = build(export(cartpole_model, ".")[1]), scenario_env("disturbed")
    assert all(
        text in Path("policy.h").read_text() for text in ("0.02 s", "observation[2]  theta", "from -20 to 20", "NaN")
    )
    for seed in range(5):
        observation = env.reset(seed=seed)[0]
        for _ in range(2000):
            observation, _, fell, _, _ = env.step(call(library.policy_act, observation, 1))
            assert not fell


def c_stepper(model):
    library, state = build(export(model, ".")[1]), ctypes.create_string_buffer(b"\xff" * 64)
    library.policy_reset(state)
    return lambda measurement: call(library.policy_step, measurement, model.action_space.shape[0], state)


def onnx_stepper(model):
    graph = session(export(model, ".", "onnx")[1])
    state = np.zeros((1, graph.get_inputs()[1].shape[1]), np.float32)

    def step(measurement):
        action, state[:] = graph.run(None, {"measurement": measurement[None], "state": state})
        return action[0]

    return step


@pytest.mark.parametrize("stepper", [c_stepper, onnx_stepper])
def test_the_exported_tracker_keeps_its_zero_offset(stepper):
    mixing_tank.train().save("tracker")
    model, set_point = SIGNRL.load("tracker"), np.array([112_000, 312])
    loads = [Step(100, 2e-3, length=100), Step(400, 3.5e-4)]
    env = DisturbanceWrapper(mixing_tank.plant.make(1200, reference=set_point, area=0.04, drain=1.2e-3), loads)
    step, observation, states = stepper(model), env.reset(seed=0)[0], []
    for _ in range(1200):
        assert np.isnan(step(np.full(4, np.nan, np.float32))).all()
        observation = env.step(step(observation[:4]))[0]
        states.append(env.unwrapped.state.copy())
    np.testing.assert_allclose(states, record(model, env, 1).states[0, 1:], rtol=1e-4)
    np.testing.assert_allclose(states[-1], set_point, rtol=1e-5)


def test_two_policies_link_together_and_the_self_test_can_fail(cartpole_model):
    sources = [export(cartpole_model, ".", prefix=prefix)[1] for prefix in ("left", "right")]
    sources[1].write_text(sources[1].read_text().replace("sum += ", "sum -= "))
    library = build(*sources)
    assert library.left_self_test() == 0 < library.right_self_test()


def test_the_cortex_m4_object_is_under_2_kb(cartpole_model):
    target = ["-target", "thumb-linux-musleabihf", "-mcpu=cortex_m4+vfp4d16sp", "-Os"]
    subprocess.run([*CC, *STRICT, *target, "-c", export(cartpole_model, ".")[1], "-o", "policy.o"], check=True)
    with ELFFile.load_from_path("policy.o") as elf:
        assert elf.get_machine_arch() == "ARM"
        loaded = [section for section in elf.iter_sections() if section["sh_flags"] & SH_FLAGS.SHF_ALLOC]
    assert 484 < sum(section["sh_size"] for section in loaded) < 2000
    assert sum(section["sh_size"] for section in loaded if section["sh_flags"] & SH_FLAGS.SHF_WRITE) == 0


@pytest.mark.parametrize("text", ['a" b', "*/ int broken; /*", "x\n#error", "end??/", "back\\", "{{ 7 * 7 }}"])
def test_users_text_cannot_alter_the_c(text):
    def code(model):
        return subprocess.check_output([*CC, *STRICT, "-E", "-P", export(model, ".")[1]])

    model = SIGNRL("MlpPolicy", "ContinuousCartPole-v0")
    plain = code(model)
    model.loop = Loop(env=text, inputs=[text] * 4)
    assert code(model) == plain
    with pytest.raises(ValueError, match="`prefix` is"):
        export(model, ".", prefix=text)


def test_what_cannot_be_exported_is_refused_by_name():
    prelu = {"policy_kwargs": {"activation_fn": torch.nn.PReLU}}
    for algorithm, kwargs, name in (
        (SIGNRL, prelu, "PReLU"),
        (A2C, prelu, "PReLU"),
        (DQN, {"buffer_size": 1}, "DQNPolicy"),
    ):
        with pytest.raises(ValueError, match=name):
            export(algorithm("MlpPolicy", "CartPole-v1", **kwargs), "out")
    A2C("MlpPolicy", VecNormalize(DummyVecEnv([lambda: Awkward(BOX)]))).learn(10).save("model")
    with pytest.raises(ValueError, match="`vec_normalize`"):
        export(A2C.load("model"), "out")
    assert not Path("out").exists()


def thermal_model(sign, limit=50.0):
    """A PI controller of a heater (1) or a cooler (-1), whose set points can be out of reach."""
    plant = Plant(
        dynamics=lambda x, u: sign * u[0] - x[0],
        cost=lambda x, r: abs(r[0] - x[0]),
        output=lambda x: x[0],
        reference=sign * 0.5,
        integral_limits=limit,
        start=[0.0],
        actions=[(0, 1)],
        dt=0.1,
    )
    model = SIGNRL("LinearPolicy", plant.make(), seed=0).learn(max_generations=1)
    model.policy.mean.zero_()
    model.policy.gain.fill_(1.0)
    model.policy.load_from_vector(np.array([0.0, sign, sign, 0.0]))
    return model, plant


def c_integrator(model, integral=0.0):
    library = build(export(model, ".")[1])
    state = np.float32([integral, 0, 0])
    return state, lambda measurement: call(library.policy_step, measurement, 1, state.ctypes)


def onnx_integrator(model, integral=0.0):
    graph = session(export(model, ".", "onnx")[1])
    state = np.float32([integral, 0, 0])

    def step(measurement):
        action, state[None] = graph.run(None, {"measurement": measurement[None], "state": state[None]})
        return action[0]

    return state, step


@pytest.mark.parametrize("sign", [1.0, -1.0], ids=["heater", "cooler"])
@pytest.mark.parametrize("integrator", [c_integrator, onnx_integrator])
def test_exported_integrals_follow_the_envs_under_saturation(integrator, sign):
    model, plant = thermal_model(sign)
    state, step = integrator(model)
    # The first load saturates the action at its top, and the second at its bottom.
    env = DisturbanceWrapper(plant.make(600), [Step(50, -2 * sign, length=150), Step(300, 2 * sign, length=150)])
    observation = env.reset(seed=0)[0]
    held_on = set()
    for _ in range(600):
        before = state[0]
        action = step(observation[:2])
        assert state[0] == pytest.approx(observation[2], abs=1e-4)
        if state[0] == before and abs(observation[1]) > 0.1:
            held_on.add(state[2])
        observation = env.step(action)[0]
    assert held_on >= {-1, 1}


@pytest.mark.parametrize("integrator", [c_integrator, onnx_integrator])
def test_a_tiny_error_adds_up_on_a_large_integral(integrator):
    model, _ = thermal_model(1.0, limit=2000.0)
    model.policy.load_from_vector(np.zeros(4))
    state, step = integrator(model, 1000.0)
    for _ in range(2000):
        step(np.float32([0, 1e-4]))  # Each adds 1e-5, and float32 is spaced by 6e-5 here.
    assert state[0] == pytest.approx(1000.02, abs=1e-4)


@pytest.mark.parametrize("language", [["-std=c99"], ["-x", "c++", "-std=c++11", "-nostdinc++"]], ids=["c", "c++"])
def test_exports_compile_in_one_unit(language):
    model, _ = thermal_model(1.0)
    prefixes = ("left", "right", "Left")
    sources = [export(model, str(k), prefix=prefix)[1] for k, prefix in enumerate(prefixes)]
    Path("unit.c").write_text("".join(f'#include "{source}"\n' for source in sources))
    flags = [*language, *STRICT[1:], "-O2", "-fPIC"]
    subprocess.run([*CC, *flags, "-c", "unit.c", "-o", "unit.o"], check=True)
    library = build("unit.o")
    assert [getattr(library, f"{prefix}_self_test")() for prefix in prefixes] == [0, 0, 0]


def test_prefixes_that_share_macros_of_other_values_do_not_compile():
    export(SIGNRL("MlpPolicy", "CartPole-v1"), "one", prefix="left")
    export(SIGNRL("MlpPolicy", "Pendulum-v1"), "other", prefix="LEFT")
    Path("unit.c").write_text('#include "one/left.h"\n#include "other/LEFT.h"\n')
    result = subprocess.run([*CC, "-c", "unit.c"], capture_output=True, text=True)
    assert result.returncode and "differs only in case" in result.stderr


@pytest.mark.parametrize(
    "prefix", ["errno", "Assert", "SIGNAL", "unistd", "a__b", "a_", "_a", "pthread_x", "nul", None]
)
def test_a_prefix_that_clashes_is_refused(prefix):
    with pytest.raises(ValueError, match="`prefix` is"):
        export(SIGNRL("MlpPolicy", "CartPole-v1"), ".", prefix=prefix)
