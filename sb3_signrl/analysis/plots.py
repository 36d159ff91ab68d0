"""Figures. They are built without pyplot, so no window opens and no global state changes."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl.analysis.envelope import Margin
from sb3_signrl.analysis.trajectories import Trajectories
from sb3_signrl.trained.models import as_model
from sb3_signrl.trained.pilot import predictor, statistics_held
from signrl_envs import ContinuousCartPoleEnv, PlantEnv

_MOST_ROWS = 8
_MOST_FRAMES = 1000


def panels(rows: int, columns: int, width: float, height: float, **sharing: Any) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(width * columns, height * rows), dpi=100, layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **sharing)
    for ax in axes.flat:
        ax.grid(alpha=0.25)
    return figure, axes


def plot_trajectories(trajectories: Trajectories, env: gym.Env) -> Figure:
    """Fig. 5 of the paper: the states and actions of every episode, with any disturbance."""
    base = env.unwrapped
    plant = base.plant if isinstance(base, PlantEnv) else None
    states = trajectories.states
    actions = trajectories.actions
    if isinstance(base, ContinuousCartPoleEnv):
        rows = [("x [m]", states[..., 0]), ("θ [rad]", states[..., 2])]
        labels = ["force [N]"]
    else:
        names = (plant.state_names if plant else ()) or [f"state {i}" for i in range(states.shape[2])]
        rows = [(name, states[..., i]) for i, name in enumerate(names)][:_MOST_ROWS]
        labels = [f"action {i}" for i in range(actions.shape[2])][:_MOST_ROWS]
    rows += [(label, actions[..., i]) for i, label in enumerate(labels)]
    figure, axes = panels(len(rows), 1, width=8, height=1.9, sharex=True)
    time = np.arange(states.shape[1]) * (plant.sample_time if plant else 1)
    for ax, (label, signal) in zip(axes[:, 0], rows, strict=True):
        ax.plot(time[: signal.shape[1]], signal.T, color="C0", alpha=0.35, linewidth=0.7)
        ax.set_ylabel(label, parse_math=False)
    pushes = trajectories.disturbances[trajectories.lengths.argmax()]
    for ax, push in zip(axes[-len(labels) :, 0], pushes.T, strict=False):
        if np.nan_to_num(push).any():
            ax.plot(time[:-1], push, color="C3", linewidth=1, label="disturbance")
            ax.legend(loc="upper right")
    axes[-1, 0].set_xlabel("time [s]" if plant and plant.dt else "step")
    return figure


def plot_band(ax: Any, x: np.ndarray, runs: np.ndarray, label: str | None = None) -> None:
    """The median of runs[run][point], with the interquartile range shaded."""
    lower, median, upper = np.nanpercentile(runs, [25, 50, 75], axis=0)
    (line,) = ax.plot(x, median, label=label)
    ax.fill_between(x, lower, upper, color=line.get_color(), alpha=0.2, linewidth=0)


def plot_curves(axes: Sequence[Any], curves: Mapping[str, Sequence[Sequence[Sequence[float]]]]) -> None:
    """Return against steps and against seconds, from each algorithm's runs of (steps, seconds, return) points."""
    for label, runs in curves.items():
        points = np.array([run[: min(map(len, runs))] for run in runs])
        for column, ax in enumerate(axes):
            plot_band(ax, np.median(points[..., column], axis=0), points[..., 2], label)
    axes[0].set(xlabel="steps", ylabel="return")
    axes[0].ticklabel_format(axis="x", style="sci", scilimits=(0, 3))
    axes[1].set(xlabel="seconds of training", xscale="log")
    axes[0].legend()


def plot_envelope(margins: Sequence[Margin]) -> Figure:
    """A panel for each unit. ">" marks a search that ended without a failure."""
    groups: dict[str, list[Margin]] = {}
    for margin in margins:
        groups.setdefault(margin.unit, []).append(margin)
    columns = min(2, len(groups))
    figure, axes = panels(math.ceil(len(groups) / columns), columns, width=5.2, height=3.0)
    for ax in axes.flat[len(groups) :]:
        ax.remove()
    for ax, (unit, group) in zip(axes.flat, groups.items(), strict=False):
        sizes = np.nan_to_num([margin.largest for margin in group])
        bars = ax.barh(range(len(group)), sizes)
        ax.set_yticks(range(len(group)), [f"{margin.kind}: {margin.name}" for margin in group], parse_math=False)
        ax.bar_label(bars, [f" {'>' * margin.capped}{margin.largest:.3g}" for margin in group])
        ax.set_xlabel(f"largest survived [{unit}]")
        ax.set_xlim(0, 1.25 * sizes.max() or 1)
        ax.set_ylim(max(len(group), 3) - 0.5, -0.5)
    return figure


def save_animation(
    model: Any, env: gym.Env, path: str | Path, seed: int = 0, vec_normalize: VecNormalize | None = None
) -> None:
    """One episode as a GIF in real time, for up to 1,000 frames. The env's `render_mode` must be "rgb_array"."""
    if env.render_mode != "rgb_array":
        raise ValueError(f'`env` has render_mode={env.render_mode!r}. Make it with render_mode="rgb_array".')
    model = as_model(model, env)
    pilot = predictor(model, env, vec_normalize)
    fps = env.metadata.get("render_fps", 30)
    stride = math.ceil(fps / 25)
    frames: list[Image.Image] = []
    with statistics_held(model, env, vec_normalize):
        observation, _ = env.reset(seed=seed)
        for k, step in zip(range(_MOST_FRAMES * stride), pilot.play(env, observation), strict=False):
            # A disturbed step replaces the frame before it, so that no impulse falls between two.
            if k % stride == 0 or np.any(step.info.get("df", 0)):
                frame = Image.fromarray(np.asarray(env.render()))
                frames[k // stride :] = [frame.quantize(32, Image.Quantize.FASTOCTREE)]
    frames[0].save(path, "GIF", save_all=True, append_images=frames[1:], duration=1000 * stride / fps, loop=0)
