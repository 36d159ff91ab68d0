"""Facts that hold for every space, architecture and setting. Hypothesis draws the cases, from a fixed seed."""

import contextlib
import importlib.util
import math
import pkgutil
import re
import tempfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_signrl import SIGNRL
from sb3_signrl.controllers.encoding import encode
from sb3_signrl.export import export
from tests.helpers import ROOT, weights
from tests.test_export import build, call, session

seeds = st.integers(0, 2**31 - 1)
shapes = st.lists(st.integers(1, 3), min_size=1, max_size=2).map(tuple)
starts = st.integers(-3, 3)


@st.composite
def boxes(draw, dtypes):
    """Each entry has bounds of its own."""
    shape = draw(shapes)
    dtype = draw(st.sampled_from(dtypes))
    rng = np.random.default_rng(draw(seeds))
    low = rng.uniform(-50, 50, shape)
    high = low + rng.uniform(2, 50, shape)
    return spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype)


@st.composite
def multi_discretes(draw):
    counts = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    dtype = draw(st.sampled_from([np.int64, np.int8]))
    return spaces.MultiDiscrete(counts, dtype, start=[draw(starts) for _ in counts])


choices = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 5), start=starts),
    multi_discretes(),
    st.builds(spaces.MultiBinary, st.integers(1, 4)),
)
arrays = boxes([np.float32, np.float64, np.int32, np.int8]) | choices
observation_spaces = arrays | st.dictionaries(st.sampled_from("abc"), arrays, min_size=1).map(spaces.Dict)
architectures = st.fixed_dictionaries(
    {
        "net_arch": st.lists(st.integers(1, 9), max_size=3),
        "activation_fn": st.sampled_from([torch.nn.Tanh, torch.nn.ReLU]),
    }
)
hyperparameters = st.fixed_dictionaries(
    {"n_particles": st.integers(4, 8)},
    optional={
        "n_eval_episodes": st.integers(1, 2),
        "inertia": st.floats(0, 0.9),
        "cognitive": st.floats(0, 2),
        "social": st.floats(0.5, 2),
        "gamma": st.floats(0.5, 1),
        "turbulence": st.floats(0.1, 2),
        "normalize_observations": st.booleans(),
        "common_starts": st.booleans(),
    },
)


class Sampled(gym.Env):
    """Three random observations an episode. The reward depends on the action, so that particles can be ranked."""

    def __init__(self, observation_space, action_space):
        self.observation_space = observation_space
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.left = 3
        return self.observation_space.sample(), {}

    def step(self, action):
        self.left -= 1
        reward = np.sin(np.sum(action, dtype=float) + self.np_random.random())
        return self.observation_space.sample(), reward, False, self.left == 0, {}


def samples(space, seed, count=8):
    space.seed(seed)
    return [space.sample() for _ in range(count)]


def batch(space, observations):
    return concatenate(space, observations, create_empty_array(space, len(observations)))


def trained(observation_space, action_space, architecture, seed, n_particles=4, **hyperparams):
    policy = "MultiInputPolicy" if isinstance(observation_space, spaces.Dict) else "MlpPolicy"
    env = Sampled(observation_space, action_space)
    model = SIGNRL(policy, env, policy_kwargs=architecture, seed=seed, n_particles=n_particles, **hyperparams)
    return model.learn(max_generations=2)


@settings(max_examples=100)
@given(observation_spaces, seeds)
def test_encoding_is_gymnasiums_flattening(space, seed):
    observations = samples(space, seed)
    expected = [spaces.flatten(space, observation) for observation in observations]
    np.testing.assert_array_equal(encode(space, batch(space, observations)), expected)


@given(observation_spaces, arrays, architectures, seeds, st.sampled_from([1e-3, 1.0, 1e3]))
def test_every_action_lies_in_its_space(observation_space, action_space, architecture, seed, weight_scale):
    model = trained(observation_space, action_space, architecture, seed)
    model.policy.load_from_vector(np.random.default_rng(seed).normal(0, weight_scale, len(weights(model))))
    for observation in samples(observation_space, seed):
        action = model.predict(observation)[0]
        assert action.dtype == action_space.dtype
        assert action.shape == action_space.shape
        assert action_space.contains(action)


@given(observation_spaces, arrays, architectures, hyperparameters, seeds)
def test_a_loaded_model_predicts_and_trains_on_alike(observation_space, action_space, architecture, hyperparams, seed):
    model = trained(observation_space, action_space, architecture, seed, **hyperparams)
    model.save("model")
    loaded = SIGNRL.load("model", Sampled(observation_space, action_space))
    observations = batch(observation_space, samples(observation_space, seed))
    np.testing.assert_array_equal(loaded.predict(observations)[0], model.predict(observations)[0], strict=True)
    assert {name: getattr(loaded, name) for name in hyperparams} == hyperparams
    for each in (model, loaded):
        each.learn(max_generations=3, reset_num_timesteps=False)
    np.testing.assert_array_equal(weights(loaded), weights(model))


def exported_actions(model, format, observations):
    # A folder for each case, since a process loads each library file only once.
    folder = tempfile.mkdtemp(dir=".")
    if format == "onnx":
        return session(export(model, folder, "onnx")[0]).run(None, {"observation": observations})[0]
    with contextlib.chdir(folder):
        library = build(export(model, ".")[1])
    assert library.policy_self_test() == 0
    return np.array([call(library.policy_act, row, math.prod(model.action_space.shape)) for row in observations])


@pytest.mark.parametrize("format", ["c", "onnx"])
@settings(max_examples=12)
@given(boxes([np.float32]), boxes([np.float32, np.float64]) | choices, architectures, seeds)
def test_an_export_acts_as_predict_does(format, observation_space, action_space, architecture, seed):
    model = trained(observation_space, action_space, architecture, seed)
    observations = np.array(samples(observation_space, seed, 50))
    expected = model.predict(observations)[0].reshape(50, -1)
    found = exported_actions(model, format, observations.reshape(50, -1))
    is_continuous = isinstance(action_space, spaces.Box)
    tolerance = 1e-4 * (action_space.high - action_space.low).max() if is_continuous else 0
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


API_ROWS = re.findall(r"^\| `([\w.]+)` \|.*\| `(.+\.py)` \|$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)


def test_each_name_on_the_api_page_imports_and_is_defined_in_its_file():
    assert len(API_ROWS) == (ROOT / "docs/api.md").read_text().count("\n| `") > 30
    for name, file in API_ROWS:
        definition = rf"^(class |def )?{name.rpartition('.')[2]}\b"
        assert re.search(definition, (ROOT / file).read_text(), re.MULTILINE), name
        if not name.startswith("ray.") or importlib.util.find_spec("ray"):
            pkgutil.resolve_name(f"sb3_signrl.{name}")
