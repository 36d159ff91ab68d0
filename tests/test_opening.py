"""Opening a model runs none of its code."""

import base64
import errno
import functools
import io
import json
import os
import pickle
import shutil
import zipfile
from collections import deque
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import ARS, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl import SIGNRL, saving


class Note:
    def __reduce__(self):
        return Path("ran").touch, ()


def pickled(value):
    content = value if isinstance(value, bytes) else cloudpickle.dumps(value)
    return {":serialized:": base64.b64encode(content).decode()}


def test_a_new_file_holds_no_pickle():
    model = SIGNRL("MlpPolicy", "Pendulum-v1", policy_kwargs={"activation_fn": torch.nn.ReLU}, seed=0)
    model.learn(max_generations=1).save("model")
    assert b":serialized:" not in zipfile.ZipFile("model.zip").read("data")
    loaded = SIGNRL.load("model")
    assert loaded.policy_kwargs == model.policy_kwargs
    assert loaded.observation_space == model.observation_space
    assert loaded.ep_info_buffer == model.ep_info_buffer
    np.testing.assert_array_equal(loaded.action_space.sample(), model.action_space.sample())


def test_code_runs_only_if_trusted():
    model = SIGNRL("MlpPolicy", "Pendulum-v1")
    model.note = Note()
    model.save("model")
    with pytest.raises(ValueError, match=r"`note`.*Note.*trusted=True"):
        SIGNRL.load("model")
    assert SIGNRL.load("model", custom_objects={"note": 1}).note == 1
    assert not Path("ran").exists()
    SIGNRL.load("model", trusted=True)
    assert Path("ran").exists()


@pytest.mark.parametrize("protocol", [4, 5])
@pytest.mark.parametrize(
    "value",
    [
        np.arange(6, dtype=np.float32).reshape(2, 3).T,
        np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2),
        np.array([0.0, -0.0, np.inf]),
        np.zeros((0, 2), bool),
        np.float32(0.1),
        deque([{1: (2, None)}], 5),
        deque(),
        Path("logs/a"),
        spaces.Dict(a=spaces.Box(0, 255, (4, 4, 3), np.uint8), b=spaces.Discrete(3, start=-1)),
        spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])]),
    ],
)
def test_allowed_values_come_back_equal(value, protocol):
    objects = saving.custom_objects(SIGNRL, {"x": pickled(pickle.dumps(value, protocol))})
    assert repr(objects["x"]) == repr(value)


@pytest.mark.parametrize(
    ("attributes", "named"),
    [
        ({"x": pickled(functools.partial(print))}, "functools.partial"),
        ({"x": pickled({"f": lambda: 0})}, "code of a function"),
        ({"x": pickled(np.array([None]))}, "dtype object"),
        ({"x": pickled(torch.zeros(1))}, "torch.storage"),
        ({"x": pickled(b"csb3_signrl.policies\nMlpPolicy.load\n.")}, "MlpPolicy.load"),
        ({"x": pickled(b"csb3_signrl.policies\nMlpPolicy\n(N}Vx\nNstb.")}, "not plain data"),
        ({"x": pickled(b"cthis\ns\n.")}, "this.s"),
        ({"x": {":plain:": {":kind:": "class", "name": "os.system"}}}, "os.system"),
        ({"predict": pickled(torch.nn.ReLU)}, "SIGNRL.predict"),
        ({"env": "this:Env-v0"}, "an env"),
    ],
)
def test_anything_else_is_refused_by_name(attributes, named):
    with pytest.raises(ValueError, match=f"{named}.*--trusted"):
        saving.custom_objects(SIGNRL, json.loads(json.dumps(attributes)))


@pytest.mark.parametrize("cls", [A2C, PPO, DQN, SAC, TD3, ARS, RecurrentPPO])
def test_other_algorithms_open_with_nothing_unpickled(cls, monkeypatch):
    settings = {"buffer_size": 10} if cls in (DQN, SAC, TD3) else {}
    policy = "MlpLstmPolicy" if cls is RecurrentPPO else "MlpPolicy"
    model = cls(policy, "CartPole-v1" if cls is DQN else "Pendulum-v1", **settings)
    model.save(stream := io.BytesIO())
    monkeypatch.delattr(cloudpickle, "loads")
    stream, attributes = saving.read_model(stream)
    loaded = cls.load(stream, custom_objects=saving.custom_objects(cls, attributes))
    np.testing.assert_array_equal(loaded.policy.parameters_to_vector(), model.policy.parameters_to_vector())


def test_statistics_are_read_with_the_same_care():
    env = VecNormalize(make_vec_env("Pendulum-v1", 2))
    observations = env.reset()
    env.save("good.pkl")
    read = saving.read_statistics(Path("good.pkl"))
    np.testing.assert_array_equal(read.normalize_obs(env.get_original_obs()), observations)
    env.note = Note()
    env.save("bad.pkl")
    with pytest.raises(ValueError, match="--trusted"):
        saving.read_statistics(Path("bad.pkl"))
    assert not Path("ran").exists()


def test_saving_needs_neither_chmod_nor_fsync(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(shutil, "copymode", refuse)
    monkeypatch.setattr(os, "fsync", refuse)
    saving.write_atomically("file", b"old")
    saving.write_atomically("file", b"new")
    assert Path("file").read_bytes() == b"new"
