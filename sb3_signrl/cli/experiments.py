"""`signrl compare` and `signrl reproduce`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from sb3_signrl.cli import common, values
from sb3_signrl.machine import n_cores

reproduce = Typer(help="Regenerate the tables and figures of a paper.", no_args_is_help=True)

_OUT_HELP = "For the pictures and CSV files. Runs already finished there are reused."


def compare(
    env: Annotated[str, Argument(help=common.ENV_HELP)] = "ContinuousCartPole-v0",
    steps: Annotated[int, Option(parser=values.count, metavar="N", help="For each run.")] = 500_000,
    seeds: Annotated[int, Option(help="Runs of each algorithm.")] = 5,
    algos: Annotated[
        list[str] | None, Option("--algo", help="Repeatable.", show_default="signrl, paper, a2c, ars")
    ] = None,
    out: Annotated[Path | None, Option(help=_OUT_HELP, show_default="a folder in results/")] = None,
    env_kwargs: common.EnvKwargs = None,
    jobs: common.Jobs = 1,
) -> None:
    """Train SIGNRL, the paper's SIGNRL, A2C and ARS for equal steps, over several seeds."""
    from sb3_signrl.baselines import ALGORITHMS
    from sb3_signrl.experiments import compare, envs

    out = out or Path("results", f"compare-{envs.short_name(env)}-{steps}")
    summary = compare.compare(env, out, steps, seeds, algos or ALGORITHMS, values.key_values(env_kwargs), jobs)
    common.show_rows(f"{env}: medians, and a 95% bootstrap interval of the return", summary, "algo")
    print(f"Curves and CSV files are in {out}")


@reproduce.command()
def signrl(
    out: Annotated[Path | None, Option(help=_OUT_HELP, show_default="results/signrl, or results/authors")] = None,
    runs: int = 50,
    generations: int = 500,
    weights: Annotated[
        Path | None, Option(help="Score the authors' W_Cartpole_K.txt files in this folder instead.")
    ] = None,
    jobs: Annotated[int | None, Option(help="Runs at a time.", show_default="one for each core, up to 8")] = None,
) -> None:
    """Fig. 3, 4 and 5 and Table II of the SIGNRL paper: as printed, as its authors ran it, and our default."""
    from sb3_signrl.experiments import signrl_paper

    jobs = min(n_cores(), 8) if jobs is None else jobs
    out = out or Path("results", "authors" if weights else "signrl")
    summary = signrl_paper.reproduce(out, runs, generations, weights, jobs)
    common.show_rows("Counts of agents, and medians", summary, "variant")
    print(f"Figures and CSV files are in {out}")


@reproduce.command()
def a2c(
    out: Annotated[Path, Option(help=_OUT_HELP)] = Path("results/a2c"),
    runs: int = 4,
    vec_envs: Annotated[
        list[str] | None, Option("--vec-env", help="Repeatable.", show_default="dummy, subproc")
    ] = None,
    rates: Annotated[list[float] | None, Option("--learning-rate", help="Repeatable.", show_default="3e-4")] = None,
    figures: Annotated[list[int] | None, Option("--figure", help="Repeatable.", show_default="12, 13, 14, 15")] = None,
    epoch: Annotated[int, Option(help="Vector steps between tests.")] = 1000,
    jobs: common.Jobs = 1,
) -> None:
    """Fig. 12-15 of the A2C paper, on CartPole-v0."""
    from sb3_signrl.experiments import a2c_paper

    figures = figures or list(a2c_paper.EXPERIMENTS)
    summary = a2c_paper.reproduce(out, runs, vec_envs or ("dummy", "subproc"), rates or (3e-4,), figures, epoch, jobs)
    for figure in figures:
        columns = {
            a2c_paper.label(row): {key: value for key, value in row.items() if key not in a2c_paper.SETTINGS}
            for row in summary
            if row["figure"] == figure
        }
        common.show(f"Fig. {figure}: means over the runs", columns)
    print(f"Figures and CSV files are in {out}")
