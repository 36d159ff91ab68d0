"""`python -m sb3_signrl.zoo train|enjoy ...`: the Zoo's own scripts and options, with SIGNRL as the algorithm."""

import argparse
import importlib
import os
import sys

from sb3_signrl.zoo import HYPERPARAMS_FILE, register


def main() -> None:
    parser = argparse.ArgumentParser("python -m sb3_signrl.zoo", add_help=False, allow_abbrev=False)
    parser.add_argument("script", choices=("train", "enjoy"))
    parser.add_argument("--algo", default="signrl")
    known, rest = parser.parse_known_args()
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # The Zoo imports Hugging Face's client.
    try:
        register()
    except ModuleNotFoundError as error:
        sys.exit(str(error))
    # Ours come first, so that the user's own options override them.
    ours = ["--algo", known.algo, "--gym-packages", "sb3_signrl"]
    # Where `train` writes by default. In the Zoo's own default folder, `enjoy` would download a missing model.
    ours += ["-f", "logs"]
    if (known.script, known.algo) == ("train", "signrl"):
        ours += ["--conf-file", str(HYPERPARAMS_FILE)]
    sys.argv[1:] = ours + rest
    getattr(importlib.import_module(f"rl_zoo3.{known.script}"), known.script)()


if __name__ == "__main__":
    main()
