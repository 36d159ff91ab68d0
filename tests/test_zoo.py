import re
from pathlib import Path

from sb3_signrl import SIGNRL
from tests.helpers import python, require

require("rl_zoo3")  # Importing it here would patch Gymnasium for the other tests.


def zoo(script, *arguments):
    return python("-m", "sb3_signrl.zoo", script, "--env", "ContinuousCartPole-v0", "-f", "logs", *arguments)


def test_train_then_enjoy():
    zoo("train", "-n", 150_000, "--eval-freq", 50_000, "--seed", 0)
    assert SIGNRL.load(next(Path("logs").rglob("best_model.zip"))).generation > 5
    assert float(re.search(r"Mean reward: (\S+)", zoo("enjoy", "--no-render", "-n", 600))[1]) > 190


def test_tuning_runs_on_the_kernel():
    out = zoo(
        "train", "-n", 200_000, "--optimize", "--n-trials", 2, "--n-evaluations", 2, "--no-optim-plots", "--verbose", 2
    )
    assert "Using the compiled back end" in out
    assert "Number of finished trials:  2" in out and "turbulence" in out
