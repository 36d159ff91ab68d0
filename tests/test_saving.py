import io
import os
import signal
import zipfile
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_signrl import PAPER_HYPERPARAMS, SIGNRL
from sb3_signrl.analysis import passes_scenarios
from sb3_signrl.saving import FORMAT, SEARCH_FILE
from tests.helpers import ROOT, python, start, weights

CART_POLE = "ContinuousCartPole-v0"


@pytest.mark.parametrize(
    "kwargs",
    [{"backend": "compiled"}, {"backend": "episodes", "cognitive": 1.0}, {"backend": "stepped", **PAPER_HYPERPARAMS}],
)
def test_resuming_in_a_new_process_equals_an_unbroken_run(kwargs):
    unbroken = SIGNRL("MlpPolicy", CART_POLE, seed=0, **kwargs).learn(
        callback=CheckpointCallback(1777, "."), max_generations=9
    )
    SIGNRL("MlpPolicy", CART_POLE, seed=0, **kwargs).learn(max_generations=4).save("between")
    code = f"""
import gymnasium as gym, numpy as np
from sb3_signrl import SIGNRL
for name in ("between", "rl_model_1777_steps"):
    model = SIGNRL.load(name, gym.make("{CART_POLE}"))
    assert 0 < model.generation < 9
    model.learn(max_generations=9 - model.generation, reset_num_timesteps=False)
    np.save(name, model.policy.parameters_to_vector())
"""
    python("-c", code)
    for name in ("between", "rl_model_1777_steps"):
        np.testing.assert_array_equal(np.load(f"{name}.npy"), weights(unbroken))


def test_best_model_is_whole():
    best = EvalCallback(make_vec_env(CART_POLE), eval_freq=1_000_000, best_model_save_path=".", verbose=0)
    SIGNRL("MlpPolicy", CART_POLE, seed=0).learn(3_000_000, best)
    assert passes_scenarios(SIGNRL.load("best_model"))


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
@pytest.mark.parametrize("saved_again", [False, True])
def test_every_format_opens_whole(version, saved_again):
    model = SIGNRL.load(ROOT / f"tests/data/format_{version}.zip", make_vec_env(CART_POLE))
    if saved_again:
        model.save("again")
        model = SIGNRL.load("again", model.env)
    expected = np.load(ROOT / f"tests/data/format_{version}.npz")
    np.testing.assert_allclose(model.predict(expected["observations"])[0], expected["actions"], atol=1e-3)
    np.testing.assert_array_equal(model.search_state.main.swarm.position, expected["position"])
    assert model.search_state.active.swarm.generation == expected["generation"]
    assert model.learn(max_generations=2).search_state.active.swarm.generation == expected["generation"] + 2


def test_set_parameters_is_where_learning_starts(cartpole_model):
    model = SIGNRL("MlpPolicy", CART_POLE, seed=9)
    model.set_parameters(cartpole_model.get_parameters())
    model.save("unlearned")
    for warm in (model, SIGNRL.load("unlearned", make_vec_env(CART_POLE))):
        warm.learn(max_generations=2)
        assert np.corrcoef(weights(warm), weights(cartpole_model))[0, 1] > 0.95
        np.testing.assert_array_equal(warm.policy.gain, cartpole_model.policy.gain)
        assert np.median([info["l"] for info in warm.ep_info_buffer]) == 200


def test_loading_with_another_swarm_size_keeps_the_policy(cartpole_model):
    cartpole_model.save(stream := io.BytesIO())
    model = SIGNRL.load(stream, make_vec_env(CART_POLE, 2), n_particles=12).learn(max_generations=2)
    assert len(model.search_state.main.swarm.position) == 12 and passes_scenarios(model)
    with pytest.raises(ValueError, match="`n_particles` is 0"):
        SIGNRL.load(stream, n_particles=0)


def test_a_failure_or_a_kill_during_save_keeps_the_old_file():
    model = SIGNRL("MlpPolicy", CART_POLE, seed=0)
    model.save("m")
    model.unpicklable = (x for x in ())
    with pytest.raises(TypeError):
        model.save("m")
    assert os.listdir() == ["m.zip"]
    # The kernel kills a process that writes past its file size limit.
    code = f"""
import resource, signal
from sb3_signrl import SIGNRL
model = SIGNRL("MlpPolicy", "{CART_POLE}", seed=1)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
model.save("m")
"""
    with start("-B", "-c", code) as process:
        assert process.wait() == -signal.SIGXFSZ
    np.testing.assert_array_equal(weights(SIGNRL.load("m")), weights(model))


def test_suffixes_follow_sb3(cartpole_model):
    for name in ("new/a", "new/b.zip", "new/c_0.5"):
        cartpole_model.save(name)
        assert SIGNRL.load(name).generation == cartpole_model.generation
    assert sorted(os.listdir("new")) == ["a.zip", "b.zip", "c_0.5"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [("steps", "lacks the entry"), ("main.record.level", "lacks the entry"), ("main.heat", "has an unknown entry,")],
)
def test_a_missing_or_unknown_entry_of_the_search_is_an_error(entry, message):
    SIGNRL("MlpPolicy", CART_POLE, seed=0).save("whole")
    with zipfile.ZipFile("whole.zip") as whole, zipfile.ZipFile("damaged.zip", "w") as damaged:
        entries = dict(np.load(io.BytesIO(whole.read(SEARCH_FILE))))
        if entries.pop(entry, None) is None:
            entries[entry] = 1.0
        np.savez(search := io.BytesIO(), **entries)
        for name in whole.namelist():
            damaged.writestr(name, search.getvalue() if name == SEARCH_FILE else whole.read(name))
    with pytest.raises(ValueError, match=f"{message} '{entry}'"):
        SIGNRL.load("damaged")


def test_wrong_files_are_explained():
    model = SIGNRL("MlpPolicy", CART_POLE)
    model.format_version = 99
    model.save("future")
    Path("cut.zip").write_bytes(Path("future.zip").read_bytes()[:-200])
    A2C("MlpPolicy", CART_POLE).save("a2c")
    for name, message in (
        ("future", "Upgrade"),
        ("cut", "truncated"),
        ("a2c", "not saved by SIGNRL"),
        ("none", "no model file"),
    ):
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            SIGNRL.load(name)
