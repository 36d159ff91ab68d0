import csv
import json
import math
import shlex
import signal
import sys
import time
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl import SIGNRL
from sb3_signrl.cli import main, values
from sb3_signrl.experiments import envs, folders, sources
from sb3_signrl.experiments.runs import Run
from sb3_signrl.experiments.saved import open_model
from sb3_signrl.loop.record import Loop
from tests.helpers import ROOT, Target, python, start, weights


@pytest.fixture
def signrl(capsys, monkeypatch):
    """Runs a command in this process, and returns its output, or its error if it fails as expected."""

    def run(command, fails=False):
        monkeypatch.setattr(sys, "argv", ["signrl", *shlex.split(command)])
        monkeypatch.setenv("COLUMNS", "160")
        handler = signal.getsignal(signal.SIGTERM)
        with warnings.catch_warnings(), pytest.raises(SystemExit) as stop:
            main()
        signal.signal(signal.SIGTERM, handler)
        out, err = capsys.readouterr()
        assert bool(stop.value.code) == fails, (stop.value.code, err)
        return (stop.value.code if isinstance(stop.value.code, str) else err.strip()) if fails else out

    return run


def rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_the_main_job_then_evaluate_and_export(signrl):
    printed = " ".join(signrl("train").split())
    assert "completion rate 1 1 1" in printed
    assert "Training ended because it stopped improving" in printed
    (run,) = Path("runs").iterdir()
    assert json.loads((run / "run.json").read_text())["steps"] is None
    result = json.loads(signrl(f"evaluate {run} --json --check --plot fig/5.png --envelope-plot fig/envelope.png"))
    assert result["scenarios"]["disturbed"]["log10_xi"] < -3.2
    assert result["closed_loop"][0]["verdict"] == "stable" and len(result["closed_loop"][0]["poles"]) == 4
    assert result["envelope"][0]["largest"] > 15
    assert min(Image.open(file).width for file in Path("fig").iterdir()) > 500
    assert "limit cycle" not in signrl(f"evaluate {run}/model.zip --check --envelope --episodes 2")
    signrl(f"export {run} --out c --prefix pole")
    assert "void pole_act(const float *observation, float *action);" in Path("c/pole.h").read_text()


def test_a_model_from_python_knows_its_env(signrl):
    env = gym.make("signrl/MountainCar-v0", max_episode_steps=7)
    SIGNRL("MlpPolicy", env).learn(max_generations=1).save("plain")
    SIGNRL("MlpPolicy", Target()).learn(max_generations=1).save("unregistered")
    assert json.loads(signrl("evaluate plain --json"))["scenarios"]["result"]["mean_return"] == -7
    assert "Pass --env" in signrl("evaluate unregistered", fails=True)


def test_help_imports_nothing_heavy():
    code = (
        "import sys, sb3_signrl.cli; print([name for name in ('torch', 'numba', 'matplotlib') if name in sys.modules])"
    )
    assert python("-c", code).strip() == "[]"


def test_a_run_is_never_overwritten_unasked_and_resumes_exactly(signrl):
    signrl("train --out a --steps 2e5 --set net_arch=[8] --env-kwarg length=0.6 --tensorboard --checkpoint-every 70000")
    assert "already holds a run" in signrl("train --out a", fails=True)
    assert "Leave it out" in signrl("train --out a --resume --seed 5", fails=True)
    Path("a/model.zip").unlink()  # As if it had been killed.
    signrl("train --out a --resume --steps 4e5")
    signrl("train --out b --steps 4e5 --set net_arch=[8] --env-kwarg length=0.6")
    np.testing.assert_array_equal(weights(SIGNRL.load("a/model.zip")), weights(SIGNRL.load("b/model.zip")))
    assert list(Path("a/tensorboard").rglob("events*"))
    signrl("train --out a --overwrite --steps 2e5")
    assert sorted(path.name for path in Path("a").iterdir()) == ["model.zip", "run.json"]


def test_ctrl_c_saves():
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += "from sb3_signrl.cli import main; main()"
    with start("-c", code, "train", "--out", "a", "--steps", "1e11", "--checkpoint-every", "2e7") as process:
        while not list(Path("a/checkpoints").glob("*.zip")) and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130 and "--resume" in process.stderr.read()
    assert SIGNRL.load("a/model.zip").num_timesteps >= 2e7


@pytest.mark.parametrize("algo", ["a2c", "ars"])
def test_baselines_train_resume_and_export(signrl, algo):
    signrl(f"train --algo {algo} --out a --steps 1000")
    assert int(signrl("train --out a --resume --steps 3000").split()[2].replace(",", "")) >= 3000
    assert json.loads(signrl("evaluate a --json"))["scenarios"]["short"]["episodes"] == 50
    assert "policy.onnx" in signrl("export a --format onnx")


def test_own_modules_workers_and_animation(signrl):
    signrl(f"train {ROOT}/tests/helpers.py:Target --out a --steps 2e4 --n-envs 2 --vec-env subproc")
    assert json.loads(signrl("evaluate a --json"))["scenarios"]["result"]["mean_return"] > 6
    signrl(f"train {ROOT}/examples/maglev.py:plant --out b --steps 3e6")
    signrl("evaluate b --animation b.gif")
    assert Image.open("b.gif").n_frames > 10


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train Nowhere-v0", "Nowhere-v0"),
        ("train missing.py:plant", "missing.py"),
        ("train math:pi", "gives a float"),
        ("train --algo ppo", "Choose from"),
        ("train --steps many", "5e5"),
        ("train --set n_particles=0", "`n_particles` is 0"),
        ("train --set particles=3", "particles"),
        ("train --set inertia=1,5", "ambiguous"),
        ("train --set restarts=no", "true or false"),
        ("train --set net_arch=[8,", "no number, list"),
        ("train --env-kwarg dt=1/50", "no number, list"),
        ("train --set inertia", "KEY=VALUE"),
        ("train --env-kwarg lenght=1", "lenght"),
        ("train CartPole-v1 --env-kwarg length=1", "length"),
        ("train --n-envs 0", "`n_envs` is 0"),
        ("train --resume --out nowhere", "no run"),
        ("evaluate nothing.zip", "no model file"),
        ("compare --seeds 0", "`n_seeds` is 0"),
        ("reproduce signrl --weights nowhere", "W_Cartpole_K.txt"),
        ("reproduce a2c --figure 3", "`figure` is 3"),
        ("trian", "trian"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(signrl, command, message):
    error = signrl(command, fails=True)
    assert message in error and "\n" not in error
    assert not list(Path().iterdir())


def test_compare_keeps_finished_runs(signrl):
    signrl("compare --steps 4e5 --seeds 1 --algo signrl --out c")
    (first,) = rows("c/runs.csv")
    signrl("compare --steps 4e5 --seeds 1 --algo signrl --algo paper --out c")
    assert rows("c/runs.csv")[0] == first and float(first["return"]) > 200 and float(first["peak_mb"]) > 50
    assert [row["algo"] for row in rows("c/summary.csv")] == ["signrl", "paper"]
    assert len(rows("c/curves.csv")) == 40 and Image.open("c/curves.png").width > 500


def test_reproduce_both_papers_in_small(signrl):
    signrl("reproduce signrl --runs 2 --generations 60 --jobs 1 --out s")
    assert [row["variant"] for row in rows("s/summary.csv")] == ["printed", "as run", "default", "published"]
    assert len(rows("s/table2.csv")) == 6 and len(rows("s/fig3.csv")) == 60 and len(list(Path("s").glob("*.png"))) == 5
    signrl("reproduce a2c --runs 1 --figure 12 --epoch 10 --vec-env dummy --out a")
    assert len(rows("a/fig12.csv")) == 20 and rows("a/summary.csv")[0]["published_seconds"] == "136"


ARM = """
from sb3_signrl import Plant
from sb3_signrl import Uniform
from arm_constants import SPRING
GAINS = {"spring": 1.0}
arm = Plant(dynamics=lambda x, u: u[0] - SPRING * x[0], cost=lambda x: abs(x[0]), start=[Uniform(-1, 1)],
            actions=[(-4, 4)], dt=0.1, max_steps=20)
def broken():
    env = arm.make()
    env.step = lambda action: float("jammed")
    return env
"""
QUICK = "--steps 2000 --set backend=episodes"


@pytest.fixture
def arm(monkeypatch):
    """Writes a plant's file and its module. As in a new process, both are imported anew."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(spring=1.0):
        Path("arm.py").write_text(ARM)
        Path("arm_constants.py").write_text(f"SPRING = {spring}")
        sys.modules.pop("arm_constants", None)
        envs.import_source.cache_clear()

    write()
    return write


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("FALSE", False),
        ("True", True),
        ("NONE", None),
        ("null", None),
        ("1e3", 1000),
        ("1e-3", 0.001),
        ("2.0", 2.0),
        ("010", 10),
        ("-Inf", -math.inf),
        ("[1e2, [TRUE, inf], tanh]", [100, [True, math.inf], "tanh"]),
        ('{"a": false}', {"a": False}),
        ("4x4", "4x4"),
        ("data/map.txt", "data/map.txt"),
        ("'no'", "no"),
    ],
)
def test_values_are_read_as_people_mean_them(text, value):
    assert repr(values.key_values([f"key={text}"])["key"]) == repr(value)


def test_a_run_that_cannot_start_changes_nothing(signrl, arm):
    signrl(f"train arm.py:arm {QUICK} --out run --checkpoint-every 1000")
    before = contents(".")
    for where in ("--out run --overwrite --checkpoint-every 1 --tensorboard", "--out new/run", ""):
        assert "jammed" in signrl(f"train arm.py:broken {QUICK} {where}", fails=True)
        assert contents(".") == before


def test_runs_started_together_get_a_folder_each():
    with folders.made(None, "a") as first, folders.made(None, "a") as second:
        assert first != second


def test_signals_during_a_save_do_not_lose_the_model(signrl, monkeypatch):
    save = SIGNRL.save

    def disturbed(*args):
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        save(*args)

    monkeypatch.setattr(SIGNRL, "save", disturbed)
    assert "Saved" in signrl("train --steps 1e9 --checkpoint-every 1e4 --out during", fails=True)
    assert "Saved" in signrl("train --steps 1e4 --out after", fails=True)
    assert min(SIGNRL.load(f"{name}/model").num_timesteps for name in ("during", "after")) >= 1e4


def test_an_edited_or_moved_plant_is_noticed(signrl, arm):
    signrl(f"train arm.py:arm {QUICK} --env-kwarg dt=0.005 --out run")
    signrl("export run --env ./arm.py:arm --out named")
    digest = sources.digest(envs.absolute("arm.py:arm"))
    arm(spring=2.0)
    assert sources.digest(envs.absolute("arm.py:arm")) != digest
    assert "were edited" in signrl("evaluate run", fails=True)
    assert "were edited" in signrl("train --resume --out run --steps 4000", fails=True)
    with warnings.catch_warnings(action="always"):
        assert "mean return" in signrl("evaluate run --env arm.py:arm --episodes 1")
    arm()
    Path("arm.py").rename("moved.py")
    assert "moved or deleted" in signrl("evaluate run", fails=True)
    signrl("export run --out moved")
    assert all("0.005 s" in Path(folder, "policy.h").read_text() for folder in ("named", "moved"))
    signrl("train moved.py:arm --resume --out run --steps 4000")
    assert "moved.py" in signrl("evaluate run --json --episodes 1")


def test_files_beside_a_model_are_applied_only_if_they_are_its_own(signrl):
    signrl("train --out run --steps 1e4")
    settings = Path("run/run.json")
    settings.write_text(settings.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert json.loads(signrl("evaluate run --json --episodes 1"))["env"] == "ContinuousCartPole-v0"
    model = SIGNRL("MlpPolicy", "signrl/Pendulum-v1", seed=0).learn(max_generations=2)
    model.save("alone")
    model.save("run/model")
    other = VecNormalize(make_vec_env("signrl/Pendulum-v1", seed=0))
    A2C("MlpPolicy", other).learn(50)
    other.save("run/vecnormalize.pkl")
    assert signrl("evaluate run --json --episodes 1") == signrl("evaluate alone --json --episodes 1")
    assert "not this run's" in signrl("train --resume --out run", fails=True)


def test_a_baseline_holds_its_own_statistics(signrl):
    signrl("train Pendulum-v1 --algo ars --out run --steps 1600 --checkpoint-every 1000")
    result = signrl("evaluate run --json --episodes 1")
    trained = open_model(Path("run/model.zip")).loop
    Path("run/vecnormalize.pkl").unlink()
    assert signrl("evaluate run --json --episodes 1") == result
    assert signrl("evaluate run --json --episodes 1 --without VecNormalize") != result
    signrl("train --resume --out run --steps 1600")
    assert open_model(Path("run/model.zip")).loop == trained
    assert open_model(next(Path("run/checkpoints").glob("*.zip"))).loop["parts"]


def test_a_model_names_nothing_to_import_and_its_code_needs_trust(signrl):
    Path("payload.py").write_text("open('ran', 'w').close()")
    model = A2C("MlpPolicy", "CartPole-v1", learning_rate=lambda _: 0.1)
    model.loop = Loop(env="payload.py:Env").to_data()
    model.save("model")
    assert "--trusted" in signrl("evaluate model", fails=True)
    assert "Pass --env" in signrl("evaluate model --trusted", fails=True)
    assert not Path("ran").exists()


def test_a_recurrent_model_is_evaluated(signrl):
    RecurrentPPO("MlpLstmPolicy", "Pendulum-v1").save("model")
    result = signrl("evaluate model --env Pendulum-v1 --env-kwarg max_episode_steps=1e1 --json --episodes 1")
    assert json.loads(result)["scenarios"]["result"]["mean_length"] == 10


DIALS = """
import gymnasium as gym
from gymnasium import spaces
from stable_baselines3.common.envs import IdentityEnv
def observing(space):
    return gym.wrappers.TransformObservation(IdentityEnv(2), lambda _: space.sample(), space)
def discrete(): return observing(spaces.Discrete(3, start=1))
def multi(): return observing(spaces.MultiDiscrete([2, 2], start=[0, -1]))
def nested(): return observing(spaces.Dict(dial=spaces.Discrete(3, start=1)))
def flattened(): return gym.wrappers.FlattenObservation(discrete())
"""


@pytest.mark.parametrize("algo", ["a2c", "ars"])
def test_baselines_refuse_choices_that_do_not_start_at_zero_and_the_remedy_works(signrl, tmp_path, algo):
    file = tmp_path / "dials.py"
    file.write_text(DIALS)
    for name in ("discrete", "multi", "nested"):
        error = signrl(f"train {file}:{name} --algo {algo} --steps 200 --out a", fails=True)
        assert "start=" in error and "FlattenObservation" in error
        assert not Path("a").exists()
    assert "Saved" in signrl(f"train {file}:flattened --algo {algo} --steps 200 --out a")


def test_a_plant_file_may_have_its_suffix_in_capitals(signrl):
    file = Path("oven.PY")
    file.write_text((ROOT / "examples/maglev.py").read_text())
    signrl("train oven.PY:plant --steps 1000 --out a")
    assert json.loads(Path("a/run.json").read_text())["env"] == f"{file.resolve()}:plant"
    before = sources.digest("oven.PY:plant")
    file.write_text(file.read_text() + "EDITED = True\n")
    assert sources.digest("oven.PY:plant") != before
    file.unlink()
    assert "moved or deleted" in signrl("evaluate a", fails=True)


def test_signrl_is_given_a_limit_only_if_the_run_has_one(signrl, monkeypatch):
    limits = []
    learn = SIGNRL.learn

    def learn_briefly(model, total_timesteps, *args, **kwargs):
        limits.append(total_timesteps)
        return learn(model, None, *args, max_generations=1, **kwargs)

    monkeypatch.setattr(SIGNRL, "learn", learn_briefly)
    signrl("train --out a --checkpoint-every 1000")
    signrl("train --out a --resume")
    assert limits == [None, None]
    assert json.loads(Path("a/run.json").read_text())["steps"] is None
    for option in ("--steps 1e6", ""):
        done = SIGNRL.load("a/model.zip").search_state.steps
        signrl(f"train --out a --resume {option}")
        assert limits[-1] == 1_000_000 - done


@pytest.mark.parametrize("algo", ["a2c", "ars"])
def test_a_baseline_always_has_a_limit(algo):
    assert Run(algo=algo).steps == 3_000_000
