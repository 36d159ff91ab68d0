import os

import gymnasium as gym
import pytest
import torch

from sb3_signrl import SIGNRL

os.environ["SDL_VIDEODRIVER"] = "dummy"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def cartpole_model():
    return SIGNRL("MlpPolicy", gym.make("ContinuousCartPole-v0"), seed=0).learn()
