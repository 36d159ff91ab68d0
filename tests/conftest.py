import os
import tempfile

import gymnasium as gym
import hypothesis
import pytest
import torch

from sb3_signrl import SIGNRL

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads this when it is imported.
os.environ["SDL_VIDEODRIVER"] = "dummy"
torch.set_num_threads(1)
hypothesis.settings.register_profile(
    "quick",
    max_examples=20,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


def pytest_configure(config):
    """A new cache of plants for each run. Workers and subprocesses inherit it."""
    if not hasattr(config, "workerinput"):
        cache = tempfile.TemporaryDirectory(prefix="signrl-cache-", ignore_cleanup_errors=True)
        config.add_cleanup(cache.cleanup)
        os.environ["SIGNRL_CACHE_DIR"] = cache.name


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def cartpole_model():
    return SIGNRL("MlpPolicy", gym.make("ContinuousCartPole-v0"), seed=0).learn()
