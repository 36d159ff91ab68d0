"""Takes users' arrays and tables, and says which of the plant's signals their columns are."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from signrl_envs.plant import Plant, Signal

KINDS = ("measurement", "output", "state")
"""What a log may hold, in the order in which a name is looked for."""

FEWEST_SAMPLES = 10


class Channel(NamedTuple):
    """One of the plant's signals."""

    kind: str
    place: int
    signal: Signal


class Log(NamedTuple):
    """A row for each sample. `inputs[k]` is applied after `outputs[k]` is read. A gap is NaN."""

    inputs: np.ndarray
    outputs: np.ndarray

    def head(self, length: int) -> Log:
        return Log(self.inputs[:length], self.outputs[:length])


def read_logs(
    plant: Plant, inputs: Any, outputs: Any, signals: Sequence[str] | None
) -> tuple[list[Log], list[Channel]]:
    """The logs, and the signal in each column of their outputs."""
    if not _is_several(inputs, plant.sizes.actions):
        pairs = [("inputs", inputs, "outputs", outputs)]
    elif isinstance(outputs, list | tuple | np.ndarray) and len(outputs) == len(inputs):
        pairs = [(f"inputs[{i}]", inputs[i], f"outputs[{i}]", outputs[i]) for i in range(len(inputs))]
    else:
        raise ValueError(f"`inputs` is a list of {len(inputs)} logs, but `outputs` is not. Give a list as long.")

    logs = []
    layouts = []
    for input_name, given_inputs, output_name, given_outputs in pairs:
        u = _actions(plant, input_name, *_table(plant, input_name, given_inputs))
        y, channels = _signals(plant, output_name, *_table(plant, output_name, given_outputs), signals)
        if len(y) - len(u) not in (0, 1):
            raise ValueError(
                f"`{input_name}` has {len(u)} samples and `{output_name}` has {len(y)}. Give as many outputs as "
                "inputs, or one more: inputs[k] is applied after outputs[k] is read."
            )
        logs.append(Log(np.pad(u, [(0, len(y) - len(u)), (0, 0)], mode="edge"), y))  # The last input never acts.
        layouts.append(channels)
    return _aligned(logs, layouts)


def _is_several(inputs: Any, n_actions: int) -> bool:
    """A list of samples has a number for each action in its first entry. A list of logs has more."""
    if isinstance(inputs, np.ndarray):
        return inputs.ndim == 3
    if not (isinstance(inputs, list | tuple) and inputs):
        return False
    return isinstance(inputs[0], dict) or np.size(inputs[0]) >= max(FEWEST_SAMPLES, n_actions + 1)


def _table(plant: Plant, name: str, data: Any) -> tuple[np.ndarray, list[str]]:
    """The values as [sample][column], and the columns' names without units. They are empty for an array."""
    labels = list(data) if isinstance(data, dict) else list(getattr(data, "columns", [getattr(data, "name", "")]))
    try:
        if isinstance(data, dict):
            values = np.column_stack(list(data.values())).astype(float)
        elif hasattr(data, "iloc"):
            values = data.astype(float).to_numpy()  # pandas' own missing value becomes NaN.
        else:
            values = np.ma.filled(np.ma.asarray(data, dtype=float), np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{name}` is a {type(data).__name__} that does not hold only numbers ({error}). Give an array or a "
            "table with a row for each sample, and NaN in any gap. Read a file first, as with pandas.read_csv."
        ) from None
    if values.ndim not in (1, 2) or len(values) < FEWEST_SAMPLES:
        raise ValueError(
            f"`{name}` has shape {values.shape}. Give a row for each of at least {FEWEST_SAMPLES} samples, "
            "and a column for each signal. Several logs go in a list."
        )
    if np.isinf(values).any():
        raise ValueError(f"`{name}` is infinite at sample {np.nonzero(np.isinf(values))[0][0]}. Mark a gap with NaN.")
    if hasattr(data, "iloc"):
        _check_index(plant, name, data.index.values)
    values = values.reshape(len(values), -1)
    names = [Signal.parse(str(label)).name for label in labels]
    return values, names if len(names) == values.shape[1] else [""] * values.shape[1]


def _check_index(plant: Plant, name: str, index: np.ndarray) -> None:
    """Rows that were dropped, or logged at another rate, would give wrong parameters without a sign."""
    if index.dtype.kind not in "iufmM":
        return
    steps = np.diff(index) / (np.timedelta64(1, "s") if index.dtype.kind in "mM" else 1)
    usual = np.median(steps)
    if (uneven := ~(np.abs(steps - usual) < 0.5 * usual)).any():
        raise ValueError(
            f"The index of `{name}` steps by {usual:g}, but by {steps[uneven][0]:g} after row {uneven.argmax()}. "
            "Give evenly spaced samples: reindex the table, so that a missing row is NaN."
        )
    is_time = index.dtype.kind == "f" or (index.dtype.kind in "mM" and plant.time_unit == "s")
    if is_time and plant.dt and abs(steps.mean() / plant.dt - 1) > 0.01:
        raise ValueError(
            f"The index of `{name}` steps by {steps.mean():g}, but the plant's `dt` is {plant.dt:g}. "
            f"Fit `plant.replace(dt={steps.mean():g})`, or drop the index if it is in other units."
        )


def _actions(plant: Plant, name: str, values: np.ndarray, columns: list[str]) -> np.ndarray:
    names = [signal.name for signal in plant.signals("action")]
    if set(names) <= set(columns):
        values = values[:, [columns.index(action) for action in names]]
    elif len(columns) != len(names) or _is_misplaced(columns, names, names):
        raise ValueError(
            f"`{name}` has {_describe(columns)}, but the plant's actions are {names}. Give a column for each."
        )
    if (empty := np.isnan(values).all(axis=0)).any():
        raise ValueError(f"`{name}` has only NaN for {names[empty.argmax()]}. Give the input that was applied.")
    low, high = plant.action_bounds
    if isinstance(plant.actions, int) and not np.isin(values[~np.isnan(values)], range(plant.actions)).all():
        raise ValueError(f"`{name}` holds other values than choices. Give whole numbers from 0 to {high[0]:g}.")
    clipped = np.clip(values, low, high)
    if (outside := np.abs(values - clipped) > 1e-6 * (high - low)).any():
        warnings.warn(
            f"`{name}` is outside the plant's `actions`, {plant.actions!r}, in {outside.any(axis=1).sum()} samples, "
            "and is clipped there. If the rig received these inputs, widen `actions`.",
            stacklevel=4,
        )
    return clipped


def _signals(
    plant: Plant, name: str, values: np.ndarray, columns: list[str], signals: Sequence[str] | None
) -> tuple[np.ndarray, list[Channel]]:
    by_kind = {kind: [Channel(kind, i, s) for i, s in enumerate(plant.signals(kind))] for kind in KINDS}
    known: dict[str, Channel] = {}
    for kind in KINDS:
        known |= {channel.signal.name: channel for channel in by_kind[kind] if channel.signal.name not in known}

    if signals is not None:
        names = [Signal.parse(str(label)).name for label in ([signals] if isinstance(signals, str) else signals)]
        if not names or len(set(names) & known.keys()) < len(names):
            raise ValueError(f"`signals` is {signals!r}. Choose from {list(known)}, each at most once.")
        if set(names) <= set(columns):
            return values[:, [columns.index(signal) for signal in names]], [known[signal] for signal in names]
        if len(names) != len(columns):
            raise ValueError(f"`{name}` has {_describe(columns)}, but `signals` is {signals!r}. Name each column.")
        return values, [known[signal] for signal in names]

    named = [column for column in columns if column in known]
    measurements = [channel.signal.name for channel in by_kind["measurement"]]
    if len(named) == len(set(named)) and (named == columns or set(measurements) <= set(named)):
        return values[:, [columns.index(column) for column in named]], [known[column] for column in named]

    n = plant.sizes
    widths = {n.measurements + n.errors + n.integrals: "measurement"} if not any(columns) else {}  # An observation.
    widths |= {n.errors: "output"}
    widths |= {n.measurements: "measurement"}
    channels = by_kind.get(widths.get(len(columns), ""))
    if not channels or _is_misplaced(columns, [channel.signal.name for channel in channels], list(known)):
        raise ValueError(
            f"`{name}` has {_describe(columns)}, but the plant measures {measurements}. Give a column for each, "
            f"or name your columns with `signals=[...]`, from {list(known)}."
        )
    return values[:, : len(channels)], channels


def _is_misplaced(columns: list[str], expected: list[str], known: list[str]) -> bool:
    """Whether a column has the name of one signal and the place of another."""
    return any(column in known and column != name for column, name in zip(columns, expected, strict=False))


def _describe(columns: list[str]) -> str:
    return f"the columns {columns}" if any(columns) else f"{len(columns)} column(s)"


def _aligned(logs: list[Log], layouts: list[list[Channel]]) -> tuple[list[Log], list[Channel]]:
    """Give all logs the same columns: those of the signals that any of them has a value for."""
    columns = [
        {channel: y for channel, y in zip(layout, log.outputs.T, strict=True) if not np.isnan(y).all()}
        for log, layout in zip(logs, layouts, strict=True)
    ]
    if not all(columns):
        raise ValueError("`outputs` has a log that holds only NaN. Give at least one measured signal.")
    channels = list(dict.fromkeys(channel for found in columns for channel in found))
    aligned = []
    for log, found in zip(logs, columns, strict=True):
        absent = np.full(len(log.inputs), np.nan)
        aligned.append(Log(log.inputs, np.column_stack([found.get(channel, absent) for channel in channels])))
    return aligned, channels
