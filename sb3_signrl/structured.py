"""What engineers give in place of a policy's name: a PID, or a law of their own."""

import keyword
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_signrl.controllers import pid, user_law
from sb3_signrl.controllers.tuned import Bounds, bounds_of
from sb3_signrl.loop import Loop
from sb3_signrl.policies import LawPolicy, PidPolicy
from signrl_envs import Plant
from signrl_envs.compiling.arithmetic import Function
from signrl_envs.ranges import Value, check_count
from signrl_envs.simulation.calibration import calibrate
from signrl_envs.simulation.sensors import Sensor

type Setting = Value | Sequence[Value | None] | None

FILTER_RATIO = 10.0  # The usual N, of a derivative's time to its filter's.


@dataclass(frozen=True)
class PID:
    """
    One PID loop for each output of a plant. Output i is driven by action i.

    A number fixes a parameter, a `Uniform` bounds it, and None leaves it free in sign and size.
    A list gives each loop its own. If all three gains are numbers, the other two default to the textbook's.

    :param kp: In action per unit of error.
    :param ki: The same, per unit of time.
    :param kd: The same, times the unit of time.
    :param filter_time: The time constant of the derivative's filter. The textbook's is a tenth of kd / kp.
    :param set_point_weight: The share of the set-point that the proportional term sees. Tuned between 0 and 1.
    """

    kp: Setting = None
    ki: Setting = None
    kd: Setting = None
    _: KW_ONLY
    filter_time: Setting = None
    set_point_weight: Setting = None

    def __post_init__(self) -> None:
        for name in pid.NAMES:
            for bounds in self._bounds(name):
                if name == "filter_time" and bounds and bounds[0] < 0:
                    raise ValueError(f"`filter_time` is {self.filter_time!r}. Give 0 or more.")

    def policy(self, plant: Plant | None, loop: Loop, action_space: gym.Space) -> tuple[type, dict[str, Any]]:
        """The policy's class and its arguments."""
        check_env("PID", loop, action_space)
        if plant is None or not plant.output:
            raise ValueError(
                "`env` is not a plant with an `output`, so a PID has no error to act on. "
                "Give a Plant that has `output` and `reference`, or write the loop as a ControlLaw."
            )
        n = plant.sizes
        if n.errors != n.actions:
            raise ValueError(
                f"The plant has {n.errors} `output`(s) and {n.actions} `actions`, and a PID pairs them one to one. "
                "Give it as many of each, or write the loops as a ControlLaw."
            )
        given = [self._bounds(name, n.errors) for name in pid.NAMES]
        bounds = []
        sensors = []
        for i, sensor in enumerate(calibrate(plant).wiring.outputs):
            is_measured = sensor.measurement >= 0
            bounds += _completed([column[i] for column in given], is_measured)
            # With a constant set-point, minus the error differs from the output by a constant.
            sensors.append(list(sensor if is_measured else Sensor(n.measurements + i, -1.0)))
        return PidPolicy, {
            "bounds": bounds,
            "sensors": sensors,
            "first_error": n.measurements,
            "initial_action": plant.initial_action_range.mean(axis=0).tolist(),
            "dt": float(plant.sample_time),
        }

    def _bounds(self, name: str, n_loops: int | None = None) -> list[Bounds]:
        value = getattr(self, name)
        entries = list(value) if isinstance(value, list | tuple | np.ndarray) else [value] * (n_loops or 1)
        if n_loops not in (None, len(entries)):
            raise ValueError(f"`{name}` is {value!r}, but the plant has {n_loops} output(s). Give one for each.")
        return [bounds_of(name, entry) for entry in entries]


def _completed(given: list[Bounds], is_measured: bool) -> list[Bounds]:
    """One loop's bounds, with the defaults of its filter and its set-point weight."""
    kp, ki, kd, filter_time, weight = given
    is_fixed = all(gain and gain[0] == gain[1] for gain in (kp, ki, kd))
    if filter_time is None and kd == [0.0, 0.0]:
        filter_time = [0.0, 0.0]
    elif filter_time is None and is_fixed and kp and kd:
        filter_time = [abs(kd[0] / kp[0]) / FILTER_RATIO if kp[0] else 0.0] * 2
    if not is_measured and weight not in (None, [1.0, 1.0]):
        raise ValueError(
            f"`set_point_weight` is in {weight}, but the controller sees only the error of this output. "
            "Add the output to the plant's `observe`, or leave the weight out."
        )
    # Without an integral, a weight under 1 would leave an offset that depends on the start.
    has_weight = is_measured and not is_fixed and ki != [0.0, 0.0]
    return [kp, ki, kd, filter_time, weight or [0.0 if has_weight else 1.0, 1.0]]


@dataclass(frozen=True)
class ControlLaw:
    """
    Your own control law, whose parameters are tuned.

    :param law: Returns `action, next_memory`, or with no memory the action alone, which is clipped to its bounds.
        It asks by name for the flat observation `y`, the memory `m`, the parameters `p` and the sample time `dt`.
    :param params: By name: a number to fix it, a `Uniform` to bound it, or None to leave it free in sign and size.
    :param n_memory: The length of `m`, which is zeros at the start of each episode.
    """

    law: Function
    params: Mapping[str, Value | None] = field(default_factory=dict)
    n_memory: int = 0

    def __post_init__(self) -> None:
        user_law.arguments(self.law)
        check_count("n_memory", self.n_memory, lowest=0)
        if not isinstance(self.params, Mapping):
            raise ValueError(f"`params` is {self.params!r}. Give a dict, such as {{'gain': Uniform(0, 50)}}.")
        for name, value in self.params.items():
            if not (isinstance(name, str) and name.isidentifier()) or name[0] == "_" or keyword.iskeyword(name):
                raise ValueError(f"`params` has the name {name!r}. Give one that can be written as `p.name`.")
            bounds_of(name, value)

    def policy(self, plant: Plant | None, loop: Loop, action_space: gym.Space) -> tuple[type, dict[str, Any]]:
        """The policy's class and its arguments."""
        check_env("ControlLaw", loop, action_space)
        dt = plant.sample_time if plant else loop.dt
        if dt is None and "dt" in user_law.arguments(self.law):
            raise ValueError("`law` asks for `dt`, but `env` has no sample time. Put the number in the law.")
        params = {name: bounds_of(name, value) for name, value in self.params.items()}
        return LawPolicy, {"law": self.law, "params": params, "n_memory": int(self.n_memory), "dt": float(dt or 1)}


def check_env(kind: str, loop: Loop, action_space: gym.Space) -> None:
    if not isinstance(action_space, gym.spaces.Box):
        raise ValueError(f"`env` has the actions {action_space}, but a {kind} gives continuous ones. Use a Box.")
    if loop.known_parts:
        raise ValueError(
            f"`env` is wrapped in {loop.known_parts[0].name}, but a {kind} works in the plant's own units and at its "
            "own sample time. Leave that wrapper out."
        )
