import csv
import json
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

from sb3_signrl import SIGNRL
from sb3_signrl.cli import main
from tests.helpers import ROOT, python, start, weights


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
    assert "completion rate 1 1 1" in " ".join(signrl("train").split())
    (run,) = Path("runs").iterdir()
    result = json.loads(signrl(f"evaluate {run} --json --check --plot fig/5.png --envelope-plot fig/envelope.png"))
    assert result["scenarios"]["disturbed"]["log10_xi"] < -3.2
    assert result["closed_loop"][0]["verdict"] == "stable" and len(result["closed_loop"][0]["poles"]) == 4
    assert result["envelope"][0]["largest"] > 15
    assert min(Image.open(file).width for file in Path("fig").iterdir()) > 500
    assert "limit cycle" not in signrl(f"evaluate {run}/model.zip --check --envelope --episodes 2")
    signrl(f"export {run} --out c --prefix pole")
    assert "void pole_act(const float *observation, float *action);" in Path("c/pole.h").read_text()


def test_a_model_from_python_knows_its_env_unless_a_wrapper_hides_it(signrl):
    env = gym.make("signrl/MountainCar-v0", max_episode_steps=7)
    SIGNRL("MlpPolicy", env).learn(max_generations=1).save("plain")
    SIGNRL("MlpPolicy", gym.Wrapper(env)).learn(max_generations=1).save("wrapped")
    assert json.loads(signrl("evaluate plain --json"))["scenarios"]["result"]["mean_return"] == -7
    assert "Pass --env" in signrl("evaluate wrapped", fails=True)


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
    signrl(f"train {ROOT}/examples/maglev.py:plant --out b")
    signrl("evaluate b --animation b.gif")
    assert Image.open("b.gif").n_frames > 10


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train Nowhere-v0", "Nowhere-v0"),
        ("train missing.py:plant", "missing.py"),
        ("train --algo ppo", "Choose from"),
        ("train --steps many", "5e5"),
        ("train --set n_particles=0", "`n_particles` is 0"),
        ("train --set particles=3", "particles"),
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
