"""`signrl export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from sb3_signrl.cli import common


def export(
    model: common.Model,
    out: Annotated[Path, Option(help="The folder to write to.")] = Path("exported"),
    format: Annotated[str, Option(help="c or onnx.")] = "c",
    prefix: Annotated[str, Option(help="Names the files and the C symbols.")] = "policy",
    env: common.Env = None,
    env_kwargs: common.EnvKwargs = None,
    statistics: common.Statistics = None,
) -> None:
    """Write a model as C99 for a microcontroller, or as ONNX."""
    from sb3_signrl import export
    from sb3_signrl.experiments import runs

    saved = runs.load(model, env, common.key_values(env_kwargs), statistics)
    # A SIGNRL model remembers what export needs, so its env's code need not be at hand.
    needs_env = env or env_kwargs or (saved.env and not getattr(saved.model, "env_info", None))
    for path in export.export(
        saved.model, out, format, prefix, saved.make_env() if needs_env else None, saved.vec_normalize
    ):
        print(f"Wrote {path}")
