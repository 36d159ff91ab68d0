"""`signrl report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from sb3_signrl.cli import common, evaluate, values
from sb3_signrl.experiments import FRESH_SEED


def report(
    model: common.Model,
    out: Annotated[Path, Option(help="The page to write.")] = Path("report.html"),
    baseline: Annotated[
        str | None, Option(help="A controller to set beside it: a model, or FILE.py:NAME for a PID, law or function.")
    ] = None,
    env: common.Env = None,
    env_kwargs: common.EnvKwargs = None,
    statistics: common.Statistics = None,
    seed: Annotated[int, Option(help="Of the first episode.")] = FRESH_SEED,
    without: common.Without = None,
    trusted: common.Trusted = False,
) -> None:
    """Write one self-contained HTML page: the verdict, specs, responses, margins, envelope and the C's size."""
    from sb3_signrl.experiments.saved import load
    from sb3_signrl.report import report

    saved = load(model, env, values.key_values(env_kwargs), statistics, without or (), trusted)
    saved.check_plant(chosen=bool(env or env_kwargs))
    other = evaluate.load_baseline(baseline, trusted) if baseline else None
    title = Path(str(saved.env)).name
    verdict = report(saved.model, saved.make_env(), out, other, seed, saved.vec_normalize, title)
    print(verdict.headline)
    print(f"Wrote {out}")
