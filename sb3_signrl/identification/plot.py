"""The figure of a fit."""

import textwrap

import numpy as np
from matplotlib.figure import Figure

from sb3_signrl.analysis.plots import panels
from sb3_signrl.identification.logs import Channel, Log
from sb3_signrl.identification.validation import Comparison
from signrl_envs import Plant

_MOST_LOGS = 4


def plot_logs(
    plant: Plant, logs: list[Log], channels: list[Channel], whole: Comparison, held_out: Comparison | None
) -> Figure:
    signals = [channel.signal for channel in channels] + plant.signals("action")
    n_logs = min(len(logs), _MOST_LOGS)
    heights = [2] * len(channels) + [1] * plant.sizes.actions
    height = (sum(heights) + 0.8) / len(heights)
    figure, axes = panels(len(signals), n_logs, 4 + 4 / n_logs, height, sharex="col", height_ratios=heights)

    for i, (column, log) in enumerate(zip(axes.T, logs, strict=False)):
        time = np.arange(len(log.inputs)) * plant.sample_time
        for j, ax in enumerate(column[: len(channels)]):
            ax.plot(time, log.outputs[:, j], ".", color="0.6", markersize=3, label="log")
            ax.plot(time, whole.predictions[i][:, j], "C0", linewidth=1.2, label=f"model, {whole.method}")
            if held_out:
                end = slice(held_out.firsts[i], None)
                ax.plot(time[end], held_out.predictions[i][end, j], "C1--", linewidth=1.2, label="held out")
        for ax, applied in zip(column[len(channels) :], log.inputs.T, strict=True):
            ax.step(time, applied, where="post", color="0.3", linewidth=0.8)
        column[-1].set_xlabel(f"time [{plant.time_unit}]" if plant.dt else "step", parse_math=False)

    for ax, signal in zip(axes[:, 0], signals, strict=True):
        ax.set_ylabel(textwrap.fill(str(signal), 16), parse_math=False)
    title = f"The first {n_logs} of {len(logs)} logs" if n_logs < len(logs) else None
    figure.legend(
        *axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False, title=title
    )
    figure.align_ylabels()
    return figure
