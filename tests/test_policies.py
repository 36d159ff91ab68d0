import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.envs import FakeImageEnv, IdentityEnv, SimpleMultiObsEnv
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import obs_as_tensor

from sb3_signrl import SIGNRL, LinearPolicy, MlpPolicy, MultiInputPolicy
from tests.helpers import Target, import_or_skip, mean_miss, weights

SPACES = [
    spaces.Box(np.float32([[-1, 2], [0, -9]]), np.float32([[3, 2.5], [0, -8]])),
    spaces.Box(-1, 4, (), np.float64),
    spaces.Box(-3, 9, (2,), np.int32),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 3], [1, 4]]),
    spaces.MultiBinary((2, 2)),
]


class Strict(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action))
        return self.observation_space.sample(), float(np.sum(action)), True, False, {}


@pytest.mark.parametrize("backend", ["episodes", "stepped"])
@pytest.mark.parametrize("action_space", SPACES, ids=str)
def test_every_space_in_and_out(action_space, backend):
    parts = {"a": SPACES[0], "b": spaces.Discrete(3), "c": spaces.MultiDiscrete([2, 3]), "d": spaces.MultiBinary(2)}
    for observation_space in (spaces.Dict(parts), *SPACES):
        policy = "MultiInputPolicy" if isinstance(observation_space, spaces.Dict) else "MlpPolicy"
        model = SIGNRL(policy, Strict(observation_space, action_space), n_particles=5, backend=backend)
        action = model.learn(max_generations=2).predict(observation_space.sample())[0]
        assert action_space.contains(action) and action.dtype == action_space.dtype
        assert model.predict(model.env.reset())[0].shape == (1, *action_space.shape)


@pytest.mark.parametrize("space", [spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)], ids=str)
def test_discrete_identity_tasks_are_solved(space):
    model = SIGNRL("MlpPolicy", IdentityEnv(space=space, ep_length=20), seed=0, n_eval_episodes=1).learn(
        max_generations=70
    )
    for _ in range(20):
        observation = space.sample()
        np.testing.assert_array_equal(model.predict(observation)[0], observation)


class Doubling(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.layer = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.PReLU())

    def forward(self, observations):
        return 2 * self.layer(observations)


@pytest.mark.parametrize("backend", ["episodes", "stepped"])
@pytest.mark.parametrize("kwargs", [{"activation_fn": torch.nn.PReLU}, {"features_extractor_class": Doubling}])
def test_parts_with_no_compiled_form_train_through_torch(kwargs, backend):
    model = SIGNRL("MlpPolicy", Target(), policy_kwargs=kwargs, seed=0, backend=backend).learn(20_000)
    assert mean_miss(model) < 0.25
    model.save("model")
    assert mean_miss(SIGNRL.load("model", trusted="features_extractor_class" in kwargs)) == mean_miss(model)
    inputs = ((0.3 - model.policy.mean) * model.policy.gain).float()[None]
    assert model.predict(np.array([0.3]))[0] == pytest.approx(model.policy.outputs(inputs).tanh().item(), abs=1e-5)


@pytest.mark.parametrize(("features_dim", "hidden"), [(np.int32(2**20), 2**20), (2**20, np.int32(2**20))])
def test_a_huge_network_is_refused_when_its_sizes_are_numpy_integers(features_dim, hidden):
    extractor = {
        "features_extractor_class": BaseFeaturesExtractor,
        "features_extractor_kwargs": {"features_dim": features_dim},
    }
    with pytest.raises(ValueError, match=r"would need 17,592\.2 GB"):
        MlpPolicy(spaces.Box(-1, 1), spaces.Box(-1, 1), net_arch=[hidden], **extractor)


def test_images_alone_and_in_a_dict():
    def in_a_dict(env):
        return gym.wrappers.TransformObservation(env, lambda x: {"x": x}, spaces.Dict(x=env.observation_space))

    for policy, env in (
        ("MlpPolicy", FakeImageEnv(screen_height=8, screen_width=8)),
        ("MultiInputPolicy", SimpleMultiObsEnv()),
        ("MultiInputPolicy", in_a_dict(FakeImageEnv(screen_height=8, screen_width=8))),
    ):
        model = SIGNRL(policy, env, n_particles=2, horizon=3).learn(max_generations=1)
        assert env.action_space.contains(model.predict(env.reset()[0])[0])


def test_predict_follows_every_way_of_editing_the_weights():
    model, observation = SIGNRL("LinearPolicy", Target()), np.float32([0.5])
    edits = [
        lambda w: model.policy.load_from_vector(np.array([w, 0.0])),
        lambda w: model.policy.layers[0].weight.data.fill_(w),
        lambda w: setattr(model.policy.layers[0], "weight", torch.nn.Parameter(torch.tensor([[w]]))),
        lambda w: model.set_parameters({"policy": {"layers.0.weight": torch.tensor([[w]])}}, exact_match=False),
    ]
    for w, edit in enumerate(edits, 1):
        edit(float(w))
        assert model.predict(observation)[0] == pytest.approx(np.tanh(0.5 * w), abs=1e-6)
    twin = copy.deepcopy(model.policy)
    edits[1](0.0)
    twin.save("policy.pth")
    assert MlpPolicy.load("policy.pth").predict(observation)[0] == pytest.approx(np.tanh(2.0), abs=1e-6)
    assert weights(model).tolist() == [0, 0]


@pytest.mark.parametrize("observation", [np.zeros(3), np.zeros((2, 3)), (np.zeros(1), {})])
def test_a_misshapen_observation_is_refused(observation):
    with pytest.raises(ValueError, match="observation"):
        SIGNRL("MlpPolicy", Target()).predict(observation)


TYPED_SPACES = [
    spaces.Box(-0.1, 0.3, (2,), np.float16),
    spaces.Box(0, 255, (), np.uint8),
    spaces.Box(-(2**62) - 513, 2**63 - 1, (2,), np.int64),
    spaces.Discrete(100, start=20, dtype=np.int8),
    spaces.MultiDiscrete([200, 100], np.uint8),
]
IMAGE = spaces.Box(0, 255, (3, 36, 36), np.uint8)
VECTOR = spaces.Box(-1, 1, (3,))
MIXED = spaces.Dict({"a": SPACES[0], "b": SPACES[1], "c": SPACES[3], "d": spaces.MultiBinary(2)})


@pytest.mark.parametrize("backend", ["episodes", "stepped"])
@pytest.mark.parametrize("space", TYPED_SPACES, ids=str)
def test_envs_get_actions_of_their_own_type(space, backend):
    types = set()

    class Noting(Strict):
        def step(self, action):
            types.add(action.dtype)
            assert space.contains(action)
            return self.observation_space.sample(), 0.0, True, False, {}

    SIGNRL(
        "MlpPolicy", Noting(spaces.MultiDiscrete([200, 100], np.uint8), space), n_particles=5, backend=backend
    ).learn(max_generations=2)
    assert types == {space.dtype}


@pytest.mark.parametrize("space", SPACES + TYPED_SPACES, ids=str)
def test_saturated_actions_stay_in_their_space(space):
    policy = LinearPolicy(VECTOR, space)
    for bias in (-100.0, 100.0):
        policy.layers[0].bias.data.fill_(bias)
        for action in (policy.predict(np.zeros(3))[0], policy(torch.zeros(3)).detach().numpy()):
            assert isinstance(action, np.ndarray) and action.dtype == space.dtype
            assert space.contains(action)


def batch_of(space, n):
    space.seed(n)
    return concatenate(space, [space.sample() for _ in range(n)], create_empty_array(space, n))


def as_tensors(batch):
    return obs_as_tensor(batch, "cpu")


def through_export(policy, example):
    program = torch.export.export(policy, (as_tensors(example),)).module()
    return lambda batch: program(as_tensors(batch)).detach().numpy()


def through_onnx(policy, example):
    runtime = import_or_skip("onnxruntime")
    torch.onnx.export(policy, (as_tensors(example), True), "policy.onnx", opset_version=17)
    session = runtime.InferenceSession("policy.onnx")
    names = [graph_input.name for graph_input in session.get_inputs()]
    return lambda batch: session.run(
        None, dict(zip(names, batch.values() if isinstance(batch, dict) else [batch], strict=True))
    )[0]


@pytest.mark.parametrize("convert", [through_export, through_onnx])
@pytest.mark.parametrize(
    "make",
    [
        *(partial(MlpPolicy, seen, done) for seen, done in zip(SPACES, SPACES[1:] + SPACES[:1], strict=True)),
        partial(MlpPolicy, IMAGE, SPACES[0], activation_fn=torch.nn.Softshrink),
        partial(LinearPolicy, MIXED, SPACES[0]),
        partial(MultiInputPolicy, spaces.Dict({"image": IMAGE, "vector": VECTOR}), SPACES[0]),
    ],
)
def test_torchs_exports_agree_with_predict(make, convert):
    torch.manual_seed(0)
    policy = make()
    policy.mean += 0.1
    policy.gain *= 3
    batch = batch_of(policy.observation_space, 8)
    expected = policy.predict(batch)[0]
    example = batch_of(policy.observation_space, 9)
    example = {key: part[1:] for key, part in example.items()} if isinstance(example, dict) else example[1:]
    np.testing.assert_allclose(convert(policy, example)(batch), expected, atol=1e-4, strict=True)
    np.testing.assert_array_equal(policy.predict(batch)[0], expected)


def test_sb3s_own_predict_agrees_on_images_with_channels_last():
    policy = MlpPolicy(IMAGE, SPACES[0])
    batch = batch_of(IMAGE, 2).transpose(0, 2, 3, 1)
    expected = policy.predict(batch)[0]
    np.testing.assert_allclose(BasePolicy.predict(policy, batch)[0], expected, atol=1e-5)
    np.testing.assert_allclose(policy(as_tensors(batch)).detach(), expected, atol=1e-5)


@pytest.mark.parametrize("activation_fn", [torch.nn.Tanh, torch.nn.Softshrink])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("space", SPACES, ids=str)
def test_an_unsound_observation_picks_no_action(space, value, activation_fn):
    policy = MlpPolicy(VECTOR, space, activation_fn=activation_fn)
    batch = batch_of(VECTOR, 40)
    batch[1, 2] = value
    for act in (lambda seen: policy.predict(seen)[0], lambda seen: policy(as_tensors(seen)).detach().numpy()):
        for observation in (batch[1], batch[1:2], batch[:2], batch):
            if space.dtype.kind != "f":
                with pytest.raises(ValueError, match="`observation` holds NaN or infinity"):
                    act(observation)
                continue
            unsound = ~np.isfinite(observation).reshape(-1, 3).all(axis=1)
            assert (np.isnan(act(observation)).reshape(len(unsound), -1) == unsound[:, None]).all()


def test_an_exported_graph_answers_nan_with_no_valid_choice():
    act = through_export(MlpPolicy(VECTOR, spaces.Discrete(3)), batch_of(VECTOR, 1))
    assert act(np.float32([[0, np.nan, 0]])) == [-1]
