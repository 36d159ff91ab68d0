"""Figures. They are built without pyplot, so no window opens and no global state changes."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MultipleLocator
from PIL import Image
from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl.analysis.envelope import Margin
from sb3_signrl.analysis.spec_limits import Limit, spec_limits
from sb3_signrl.analysis.trajectories import Trajectories
from sb3_signrl.linear import frequency
from sb3_signrl.linear.systems import LinearLoop
from sb3_signrl.trained.models import as_model
from sb3_signrl.trained.pilot import predictor, statistics_held
from signrl_envs import ContinuousCartPoleEnv, Plant, PlantEnv
from signrl_envs.specs import Spec

_MOST_ROWS = 8
_MOST_FRAMES = 1000


def panels(rows: int, columns: int, width: float, height: float, **sharing: Any) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(width * columns, height * rows), dpi=100, layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **sharing)
    for ax in axes.flat:
        ax.grid(alpha=0.25)
    return figure, axes


def plot_trajectories(
    trajectories: Trajectories,
    env: gym.Env,
    baseline: Trajectories | None = None,
    specs: Sequence[Spec] | None = None,
) -> Figure:
    """
    Fig. 5 of the paper: the outputs, states and actions of every episode, with set-points, limits and disturbances.

    Where set-points or specs are drawn, they belong to the first episode, which is bold.

    :param baseline: Another controller's episodes, from the same seeds.
    :param specs: Those whose limits to draw. By default, the plant's own that apply to these episodes.
    """
    plant = env.unwrapped.plant if isinstance(env.unwrapped, PlantEnv) else None
    rows = _rows(trajectories, env)
    limits = spec_limits(trajectories, plant, specs) if plant else []
    dt = plant.sample_time if plant else 1
    has_bold = bool(limits or trajectories.references.shape[2] or len(trajectories.lengths) == 1)
    heights = [1.7 if row.signals[0][0] == "output" else 1.0 for row in rows]  # The bands are narrow.
    height = (1.25 * sum(heights) + 0.7) / len(rows)
    figure, axes = panels(len(rows), 1, width=8, height=height, sharex=True, height_ratios=heights)
    for ax, row in zip(axes[:, 0], rows, strict=True):
        kind, i = row.signals[0]
        for played, color, label in ((baseline, "C1", "baseline"), (trajectories, "C0", "controller")):
            if played is not None:
                _draw_episodes(ax, getattr(played, f"{kind}s")[..., i], dt, color, label, has_bold)
        if kind == "output":
            reference = trajectories.references[0, :, i]
            ax.plot(np.arange(len(reference)) * dt, reference, "k--", linewidth=0.9, label="set-point")
        if kind == "action":
            _draw_disturbance(ax, trajectories, i, dt)
        own = [limit for limit in limits if (limit.kind, limit.place) in row.signals]
        _draw_limits(ax, own, row.bounds, dt)
        ax.set_ylabel(textwrap.fill(row.label, 16), parse_math=False)
    axes[-1, 0].set_xlabel(f"time [{plant.time_unit}]" if plant and plant.dt else "step", parse_math=False)
    figure.align_ylabels()
    _shared_legend(figure)
    return figure


class _Row(NamedTuple):
    label: str
    signals: list[tuple[str, int]]  # Each is a kind and a place. An output that is also a state has two.
    bounds: Sequence[float] = ()


def _rows(trajectories: Trajectories, env: gym.Env) -> list[_Row]:
    base = env.unwrapped
    states = trajectories.states
    state_labels = [f"state {i}" for i in range(states.shape[2])]
    action_labels = [f"action {i}" for i in range(trajectories.actions.shape[2])]
    bounds: Any = [()] * len(action_labels)
    if isinstance(base, ContinuousCartPoleEnv):
        force = _Row("force [N]", [("action", 0)], base.plant.action_bounds[:, 0].tolist())
        return [_Row("x [m]", [("state", 0)]), _Row("θ [rad]", [("state", 2)]), force]
    outputs = []
    if isinstance(base, PlantEnv):
        plant = base.plant
        state_labels = list(map(str, plant.signals("state")))
        if env.action_space == base.action_space:  # Otherwise a wrapper changes the actions' units.
            action_labels = list(map(str, plant.signals("action")))
        for i, output in enumerate(plant.signals("output")):
            values = trajectories.outputs[..., i]
            twins = [j for j in range(states.shape[2]) if np.array_equal(states[..., j], values, equal_nan=True)][:1]
            is_named = twins and plant.state_names and not state_labels[twins[0]].startswith("_")
            label = state_labels[twins[0]] if is_named and not plant.output_names else str(output)
            outputs.append(_Row(label, [("output", i), *(("state", j) for j in twins)]))
    if isinstance(space := env.action_space, gym.spaces.Box):
        bounds = np.column_stack([space.low.ravel(), space.high.ravel()]).tolist()
    shown = {signal for row in outputs for signal in row.signals}
    others = [_Row(label, [("state", i)]) for i, label in enumerate(state_labels) if ("state", i) not in shown]
    others = [row for row in others if not row.label.startswith("_")]
    actions = [_Row(label, [("action", i)], bounds[i]) for i, label in enumerate(action_labels)]
    return (outputs + others)[:_MOST_ROWS] + actions[:_MOST_ROWS]


def _draw_episodes(ax: Any, signal: np.ndarray, dt: float, color: str, label: str, has_bold: bool) -> None:
    time = np.arange(signal.shape[1]) * dt
    first, *_ = ax.plot(time, signal.T, color=color, alpha=0.35, linewidth=0.7)
    first.set_label(label)
    if has_bold:
        first.set(alpha=1, linewidth=1.4)


def _draw_disturbance(ax: Any, trajectories: Trajectories, i: int, dt: float) -> None:
    """Beside action i. A plant may have more disturbances than actions, and the last action takes those."""
    is_last = i == trajectories.actions.shape[2] - 1
    pushes = trajectories.disturbances[trajectories.lengths.argmax(), :, i : None if is_last else i + 1]
    for push in pushes.T:
        if np.nan_to_num(push).any():
            ax.plot(np.arange(len(push)) * dt, push, color="C4", linewidth=1, label="disturbance")


def _draw_limits(ax: Any, limits: Sequence[Limit], bounds: Sequence[float], dt: float) -> None:
    """A limit far from the signal would flatten it, so that one is named above the panel."""
    low, high = ax.get_ylim()
    reach = 3 * (high - low)
    far = []
    for limit in limits:
        steps = np.arange(limit.first, len(limit.values))
        values = limit.values[limit.first :]
        if ((low - reach < values) & (values < high + reach)).any():
            ax.plot(steps * dt, values, color="C3", linewidth=1, label="spec")
        elif np.isfinite(values).any():
            far.append(f"spec at {np.nanmean(values):.4g}")
    for bound in filter(math.isfinite, bounds):
        if low - reach < bound < high + reach:
            ax.axhline(bound, color="0.3", linestyle=":", linewidth=1.2, label="action bound")
        else:
            far.append(f"bound at {bound:.4g}")
    if far:
        ax.set_title(f"out of view: {', '.join(far)}", loc="right", fontsize="small", color="0.3", pad=3)


def _shared_legend(figure: Figure) -> None:
    lines = {str(line.get_label()): line for ax in figure.axes for line in ax.get_legend_handles_labels()[0]}
    if len(lines) > 1:
        figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=6, frameon=False, fontsize=9)


def plot_bode(loop: LinearLoop, plant: Plant, baseline: LinearLoop | None = None) -> Figure:
    """
    The gain and phase of the loop broken at each input in turn, up to the Nyquist frequency.

    :param loop: The `linear` of a result of `check_closed_loop`.
    """
    actions = plant.signals("action")
    dt = loop.plant.dt
    rates = np.abs(np.log(loop.poles() + 1e-300))
    slowest = np.clip(rates.min(initial=np.pi) / 30, 1e-6, 1e-2)
    angles = np.geomspace(slowest, 0.999 * np.pi, 800)
    figure, axes = panels(2, len(actions), width=max(8 / len(actions), 3), height=2.0, sharex=True)
    for linear, color, label in ((baseline, "C1", "baseline"), (loop, "C0", "controller")):
        if linear is None:
            continue
        for (gain_ax, phase_ax), response in zip(axes.T, loop_gains(linear, angles).T, strict=True):
            size = np.abs(response)
            phase = np.degrees(np.unwrap(np.angle(response)))
            # The turn on which the phase is nearest to -180 degrees where the gain is nearest to 1.
            phase -= 360 * np.round((phase[np.abs(size - 1).argmin()] + 180) / 360)
            gain_ax.plot(angles / dt, 20 * np.log10(np.where(size > 0, size, np.nan)), color=color, label=label)
            phase_ax.plot(angles / dt, phase, color=color)
    for (gain_ax, phase_ax), action in zip(axes.T, actions, strict=True):
        gain_ax.set_title(f"broken at {action.name}", fontsize="medium", parse_math=False)
        gain_ax.axhline(0, color="0.3", linestyle=":")
        phase_ax.axhline(-180, color="0.3", linestyle=":")
        bottom = max(phase_ax.dataLim.ymin, -450) - 20  # A delay's phase falls without end.
        top = max(phase_ax.dataLim.ymax, -90) + 20
        phase_ax.set_ylim(min(bottom, -200), top)
        phase_ax.yaxis.set_major_locator(MultipleLocator(90 * math.ceil((top - bottom) / 540)))
        phase_ax.set_xscale("log")
        phase_ax.xaxis.set_major_formatter("{x:g}")
        phase_ax.minorticks_off()
        phase_ax.set_xlabel(f"frequency [rad/{plant.time_unit if plant.dt else 'step'}]", parse_math=False)
    axes[0, 0].set_ylabel("gain [dB]")
    axes[1, 0].set_ylabel("phase [deg]")
    _shared_legend(figure)
    return figure


def loop_gains(loop: LinearLoop, angles: np.ndarray) -> np.ndarray:
    """The response [frequency][input] of the loop broken at one input, with the others closed. In rad a sample."""
    a, b, c, *_ = loop.open_loop
    poles = loop.poles()
    open_poles = [np.linalg.eigvals(frequency.opened(a - b @ c, b, c, i)) for i in range(b.shape[1])]
    return np.transpose([1 / frequency.sensitivity(opened, poles, angles) - 1 for opened in open_poles])


def plot_poles(loop: LinearLoop, baseline: LinearLoop | None = None) -> Figure:
    """The closed loop's poles with the unit circle, and beside them the slow ones, which crowd near 1."""
    figure, axes = panels(1, 2, width=4, height=3.5)
    circle = np.exp(2j * np.pi * np.linspace(-1, 1, 401) ** 3 / 2)  # Finest near 1.
    for ax, title in zip(axes[0], ("all poles", "the slowest"), strict=True):
        ax.plot(circle.real, circle.imag, color="0.3", linestyle=":", linewidth=1.2)
        for linear, style, label in ((baseline, "C1+", "baseline"), (loop, "C0x", "controller")):
            if linear is not None:
                poles = linear.poles()
                ax.plot(poles.real, poles.imag, style, label=label)
        ax.set(xlabel="real", ylabel="imaginary", aspect="equal")
        ax.set_title(title, fontsize="medium")
        ax.locator_params(nbins=4)
    reach = 1.2 * np.sort(np.abs(loop.poles() - 1))[:4].max(initial=1e-4)
    axes[0, 1].set(xlim=(1 - 1.5 * reach, 1 + 0.5 * reach), ylim=(-reach, reach))
    _shared_legend(figure)
    return figure


def plot_learning_curve(curve: Sequence[Sequence[float]]) -> Figure:
    """:param curve: A SIGNRL model's `learning_curve`: pairs of steps and the champion's return."""
    steps, returns = np.array(curve, dtype=float).reshape(-1, 2).T
    figure, ((ax,),) = panels(1, 1, width=8, height=2.6)
    ax.plot(steps, returns, marker=".", markersize=3, drawstyle="steps-post")
    ax.set(xlabel="steps", ylabel="champion's return")
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    finite = returns[np.isfinite(returns)]
    if len(finite) and finite.max() < 0 and finite.min() < 30 * finite.max():  # Early failures dwarf the rest.
        ax.set_yscale("symlog", linthresh=-finite.max() / 10)
        ax.set_ylim(2 * finite.min(), finite.max() / 2)
        ax.yaxis.set_major_formatter("{x:g}")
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
    figure, axes = panels(
        math.ceil(len(groups) / columns), columns, width=5.2, height=1.0 + 0.35 * max(3, *map(len, groups.values()))
    )
    for ax in axes.flat[len(groups) :]:
        ax.remove()
    for ax, (unit, group) in zip(axes.flat, groups.items(), strict=False):
        sizes = np.nan_to_num([margin.largest for margin in group])
        bars = ax.barh(range(len(group)), sizes)
        labels = [textwrap.fill(f"{margin.kind}: {margin.name}", 28) for margin in group]
        ax.set_yticks(range(len(group)), labels, parse_math=False)
        ax.bar_label(bars, [f" {'>' * margin.capped}{margin.largest:.3g}" for margin in group])
        ax.set_xlabel(f"largest survived [{unit}]")
        ax.set_xlim(0, 1.45 * sizes.max() or 1)
        ax.locator_params(axis="x", nbins=4)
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
