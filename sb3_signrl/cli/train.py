"""`signrl train`."""

import sys
import time
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from sb3_signrl.cli import common, evaluate, values
from sb3_signrl.experiments import FRESH_SEED

_DEFAULT_STEPS = "for SIGNRL on a compiled plant, until it stops improving; otherwise 3e6"
_DEFAULT_POLICY = "for signrl on a plant that needs a memory, recurrent; otherwise mlp"


def train(
    env: Annotated[str | None, Argument(help=common.ENV_HELP, show_default="ContinuousCartPole-v0")] = None,
    algo: Annotated[
        str | None, Option(help="signrl, paper (SIGNRL as published), a2c or ars.", show_default="signrl")
    ] = None,
    policy: Annotated[str | None, Option(help="mlp, linear, recurrent or pid.", show_default=_DEFAULT_POLICY)] = None,
    steps: Annotated[
        int | None, Option(parser=values.count, metavar="N", help="Env steps in all.", show_default=_DEFAULT_STEPS)
    ] = None,
    seed: Annotated[int | None, Option(show_default="0")] = None,
    n_envs: Annotated[int | None, Option(show_default="8 for a2c, otherwise 1")] = None,
    vec_env: Annotated[str | None, Option(help="dummy, subproc or ray.", show_default="dummy")] = None,
    out: Annotated[
        Path | None, Option(help="The model is saved as OUT/model.zip.", show_default="a new folder in runs/")
    ] = None,
    hyperparams: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A hyperparameter or a PID's gain. Repeatable.")
    ] = None,
    env_kwargs: common.EnvKwargs = None,
    checkpoint_every: Annotated[
        int | None, Option(parser=values.count, metavar="N", help="Steps between checkpoints.")
    ] = None,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Log to OUT/tensorboard.")] = False,
    resume: Annotated[bool, Option("--resume", help="Carry on the run in OUT, with its own settings.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in OUT.")] = False,
    trusted: common.Trusted = False,
) -> None:
    """Train a controller, save it, and print how it does. Ctrl-C saves too."""
    from sb3_signrl.experiments import envs, folders, runs, saved, training

    options = {
        "env": env and envs.absolute(env),
        "algo": algo,
        "policy": policy,
        "steps": steps,
        "seed": seed,
        "n_envs": n_envs,
        "vec_env": vec_env,
        "hyperparams": values.key_values(hyperparams) or None,
        "env_kwargs": values.key_values(env_kwargs) or None,
        "checkpoint_every": checkpoint_every,
        "tensorboard": tensorboard or None,
    }
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    if resume and (out is None or overwrite):
        raise ValueError("--resume needs --out, the folder of the run, and cannot go with --overwrite.")
    run = runs.Run.read(out).continued(**given) if resume and out else runs.Run(**given)
    began = time.perf_counter()
    with folders.made(out, f"{envs.short_name(run.env)}-{run.algo}") as folder:
        try:
            model = training.train(run, folder, resume, overwrite, sys.stdout.isatty(), trusted)
        except KeyboardInterrupt as interrupt:
            message = "Interrupted."
            if training.SAVED in getattr(interrupt, "__notes__", ()):
                message += f" Saved {folder / 'model.zip'}; carry on with --resume."
            print(message, file=sys.stderr)
            raise Exit(130) from None
    seconds = time.perf_counter() - began
    print(f"Trained to {model.num_timesteps:,} steps in {seconds:.1f} s. Saved {folder / 'model.zip'}")
    if reason := getattr(model, "stop_reason", ""):  # Only SIGNRL gives one.
        print(f"Training ended because {reason}.")
    print()
    evaluate.show_tuned(getattr(model, "tuned", None))
    saved_run = saved.Saved(model, None, run.env, run.env_kwargs)
    evaluate.show_reports(run.env, evaluate.play(saved_run, None, FRESH_SEED)[0])
