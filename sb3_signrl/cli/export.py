"""`signrl export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from sb3_signrl.cli import common, values


def export(
    model: common.Model,
    out: Annotated[Path, Option(help="The folder to write to.")] = Path("exported"),
    format: Annotated[str, Option(help="c or onnx.")] = "c",
    prefix: Annotated[str, Option(help="Names the files and the C symbols.")] = "policy",
    env: common.Env = None,
    env_kwargs: common.EnvKwargs = None,
    statistics: common.Statistics = None,
    without: common.Without = None,
    trusted: common.Trusted = False,
) -> None:
    """Write a model as C99 for a microcontroller, or as ONNX. A ControlLaw gives a C header of its parameters."""
    from sb3_signrl import SIGNRL, export
    from sb3_signrl.experiments.saved import load
    from sb3_signrl.trained.loops import loop_of

    saved = load(model, env, values.key_values(env_kwargs), statistics, without or (), trusted)
    # These models remember what export needs, so their env's code need not be at hand.
    remembers = loop_of(saved.model).complete or isinstance(saved.model, SIGNRL)
    needs_env = env or env_kwargs or (saved.env and not remembers)
    made = saved.make_env() if needs_env else None
    for path in export.export(saved.model, out, format, prefix, made, saved.vec_normalize):
        print(f"Wrote {path}")
