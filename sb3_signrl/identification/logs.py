"""Says which of the plant's signals the columns of users' logs are."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_signrl.identification.tables import FEWEST_SAMPLES, Table, check_together
from signrl_envs.plant import Plant, Signal

KINDS = ("measurement", "output", "state")
"""What a log may hold, in the order in which a name is looked for."""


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
        input_table = Table(plant, input_name, given_inputs)
        output_table = Table(plant, output_name, given_outputs)
        u = _actions(plant, input_table)
        y, channels = _signals(plant, output_table, signals)
        check_together(input_table, output_table)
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


def _actions(plant: Plant, table: Table) -> np.ndarray:
    name = table.argument
    actions = plant.signals("action")
    names = [signal.name for signal in actions]
    places: list[Any] = [table.find(action) for action in names]
    if None in places:
        if len(table.names) != len(names) or any(place not in (None, j) for j, place in enumerate(places)):
            raise ValueError(f"`{name}` has {table}, but the plant's actions are {names}. Give a column for each.")
        places = list(range(len(names)))
    values = table.take(places, actions)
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


def _signals(plant: Plant, table: Table, signals: Sequence[str] | None) -> tuple[np.ndarray, list[Channel]]:
    by_kind = {kind: [Channel(kind, i, s) for i, s in enumerate(plant.signals(kind))] for kind in KINDS}
    known: dict[str, Channel] = {}
    for kind in KINDS:
        known |= {channel.signal.name: channel for channel in by_kind[kind] if channel.signal.name not in known}
    found = _by_name(plant, table, known) if signals is None else _as_stated(table, known, signals)

    if not found:
        n = plant.sizes
        widths = {} if any(table.names) else {n.measurements + n.errors + n.integrals: "measurement"}  # An observation.
        widths |= {n.errors: "output"}
        widths |= {n.measurements: "measurement"}
        found = dict(enumerate(by_kind.get(widths.get(len(table.names), ""), [])))
    if not found:
        measurements = [signal.name for signal in plant.signals("measurement")]
        raise ValueError(
            f"`{table.argument}` has {table}, but the plant measures {measurements}. Give a column for each, "
            f"or name your columns with `signals=[...]`, from {list(known)}."
        )
    return table.take(list(found), [channel.signal for channel in found.values()]), list(found.values())


def _by_name(plant: Plant, table: Table, known: dict[str, Channel]) -> dict[int, Channel]:
    """The signal in each column that has the name of one. A state that has an action's name leaves it the column."""
    actions = [signal.name for signal in plant.signals("action")]
    found: dict[int, Channel] = {}
    for name, channel in known.items():
        j = table.find(name)
        if j is None or (channel.kind == "state" and name in actions):
            continue
        if table.names[j] == name or table.names[j] not in (*known, *actions):
            found.setdefault(j, channel)
    return dict(sorted(found.items()))


def _as_stated(table: Table, known: dict[str, Channel], signals: Sequence[str]) -> dict[int, Channel]:
    names = [Signal.parse(str(label)).name for label in ([signals] if isinstance(signals, str) else signals)]
    if not names or len(set(names) & known.keys()) < len(names):
        raise ValueError(f"`signals` is {signals!r}. Choose from {list(known)}, each at most once.")
    places: list[Any] = [table.find(name) for name in names]
    if None in places:
        if len(names) != len(table.names):
            raise ValueError(f"`{table.argument}` has {table}, but `signals` is {signals!r}. Name each column.")
        places = list(range(len(names)))
    return {j: known[name] for j, name in zip(places, names, strict=True)}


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
