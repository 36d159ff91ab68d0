import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.envs import FakeImageEnv, IdentityEnv, SimpleMultiObsEnv
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_signrl import SIGNRL, MlpPolicy
from tests.helpers import Target, mean_miss, weights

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
@pytest.mark.parametrize("kwargs", [{"activation_fn": torch.nn.ELU}, {"features_extractor_class": Doubling}])
def test_parts_with_no_compiled_form_train_through_torch(kwargs, backend):
    model = SIGNRL("MlpPolicy", Target(), policy_kwargs=kwargs, seed=0, backend=backend).learn(20_000)
    assert mean_miss(model) < 0.25
    model.save("model")
    assert mean_miss(SIGNRL.load("model")) == mean_miss(model)
    inputs = ((0.3 - model.policy.mean) * model.policy.gain).float()[None]
    assert model.predict(np.array([0.3]))[0] == pytest.approx(model.policy.outputs(inputs).tanh().item(), abs=1e-5)


def test_images_alone_and_in_a_dict():
    for policy, env in (
        ("MlpPolicy", FakeImageEnv(screen_height=8, screen_width=8)),
        ("MultiInputPolicy", SimpleMultiObsEnv()),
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
