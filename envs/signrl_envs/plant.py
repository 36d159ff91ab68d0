"""The description of a plant: its equations, its task and what varies between episodes."""

import dataclasses
import inspect
import itertools
import re
from collections import namedtuple
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from signrl_envs.compiling.arithmetic import Function
from signrl_envs.compiling.interpreter import interpreted
from signrl_envs.ranges import Uniform, Value, Values, check_count, limits, nominal
from signrl_envs.specs import Spec, check_specs

ARGUMENTS = {
    "dynamics": ("x", "u", "p", "t", "d", "w"),
    "step": ("x", "u", "p", "t", "d", "w"),
    "constrain": ("x", "p"),
    "cost": ("x", "u", "p", "t", "r", "x_next", "u_prev"),
    "reward": ("x", "u", "p", "t", "r", "x_next", "u_prev"),
    "failed": ("x", "p", "t", "r"),
    "done": ("x", "p", "t", "r"),
    "observe": ("x", "p", "t", "r"),
    "output": ("x", "p"),
    "reference": ("p", "t"),
}
"""The arguments that each of a plant's functions may ask for."""

MAX_DELAY = 255
LARGEST_STATE = 1e30  # Beyond this a plant has diverged: observations must fit in float32.
ENV_SETTINGS = ("start", "reference", "delay", "initial_action", "sensor_noise", "dt", "substeps", "max_cost")
"""What may be changed on a live env, beside the parameters."""
UNNAMED = "Plant-v0"  # The id of an env that `make` gives.
GENERATED = "<Plant.from_lti>"  # The file name of functions that no module holds.


@cache
def _params_type(names: tuple[str, ...]) -> Any:
    return namedtuple("Params", names)


class Signal(NamedTuple):
    name: str
    unit: str = ""

    @classmethod
    def parse(cls, label: str) -> Signal:
        """From a label such as "speed [rad/s]"."""
        match = re.fullmatch(r"(.+?)\s*\[([^\[\]]*\D[^\[\]]*)\]", label, re.DOTALL)
        return cls(*match.groups()) if match else cls(label)

    def __str__(self) -> str:
        return f"{self.name} [{self.unit}]" if self.unit else self.name


class _ByValue(NamedTuple):
    function: Function

    def __reduce__(self) -> Any:
        return cloudpickle.loads, (cloudpickle.dumps(self.function),)


def no_cost() -> float:
    return 0.0


class Sizes(NamedTuple):
    states: int
    actions: int
    disturbances: int
    noises: int
    measurements: int
    errors: int
    integrals: int

    def returned_by(self, role: str) -> int:
        if role in ("dynamics", "step", "constrain"):
            return self.states
        return {"observe": self.measurements, "output": self.errors, "reference": self.errors}.get(role, 1)


@dataclass(frozen=True, kw_only=True, eq=False)
class Plant:
    """
    A system to control, written as plain functions.

    Each function asks for what it needs by the names of its arguments: the state `x`, the action `u`,
    the parameters `p` (as in `p.mass`), the time `t`, the reference `r`, the disturbance `d`, standard
    normal noise `w`, the next state `x_next` and the previous action `u_prev`. All but `p` and `t` are NumPy arrays.

    :param start: The first state. Any entry may be a `Uniform`.
    :param actions: The (low, high) of each input, or a number of choices, of which `u[0]` is the index.
    :param dynamics: Returns dx/dt, from any of x, u, p, t, d, w. Give this or `step`.
    :param step: Returns the next state, from any of x, u, p, t, d, w.
    :param constrain: Returns the state after hard stops or wrapping, from x and p. It holds within a sample too.
    :param cost: The cost of one step, from any of x, u, p, t, r, x_next, u_prev. Give this or `reward`.
    :param reward: The reward of one step, from the same arguments.
    :param failed: True where the plant has crashed, from any of x, p, t, r.
        It is also tested between samples. The episode ends, and scores below every episode that did not fail.
    :param done: True where the task is over. The episode ends with no penalty.
    :param observe: What the controller measures, from any of x, p, t, r. The whole state by default.
    :param output: The signals that should follow `reference`, from x and p.
        The errors, reference minus output, are appended to the observation.
    :param reference: A set-point for each output (numbers or `Uniform`), or a function of t and p.
    :param integral_limits: Appends the errors' integrals to the observation, each held within its limit.
    :param params: Named numbers or `Uniform` ranges.
    :param positive: The parameters for which a value of 0 or less is a mistake.
    :param dt: The controller's sample time. Required with `dynamics`.
    :param integrator: "rk4", "euler", "semi-implicit", or "rk4-free", whose inner stages ignore `constrain`.
    :param substeps: Integration steps per sample. By default, as many as accuracy needs.
    :param velocities: The indices of the states that "semi-implicit" updates first.
    :param max_steps: The length of an episode.
    :param delay: Whole samples from a command to its effect, or a `Uniform` range of them.
    :param initial_action: The input before the start, which fills the delay. By default the one nearest 0.
    :param sensor_noise: Standard deviation of the noise on each measurement, then on each error.
        An error whose output is measured shares that sensor, and its noise.
    :param n_disturbances: The length of `d`; by default that of `u`.
        If the equations do not ask for `d`, disturbances add to `u`.
    :param n_noises: The length of `w`.
    :param max_cost: A step that costs more is a failure. Also sets the size of the penalty.
        By default only a run-away fails on its cost.
    :param observation_bounds: The (low, high) of each observation, for the observation space.
    :param specs: Requirements, which training ranks ahead of the cost. With them, `cost` may be left out.
    :param state_names: Labels for plots, tables and the C header. A unit goes in brackets, as in "speed [rad/s]".
        Plots leave out a state whose name begins with an underscore.
    :param measurement_names: The same for what `observe` returns.
    :param output_names: The same for the outputs.
    :param action_names: The same for the actions.
    :param time_unit: That of `dt`, for labels.
    :param draw: Returns an RGB picture from x, u, d and p. The default shows the values.
    """

    start: Values
    actions: Sequence[tuple[float, float]] | tuple[float, float] | int
    dynamics: Function | None = None
    step: Function | None = None
    constrain: Function | None = None
    cost: Function | None = None
    reward: Function | None = None
    failed: Function | None = None
    done: Function | None = None
    observe: Function | None = None
    output: Function | None = None
    reference: Values | Function = ()
    integral_limits: Values | None = None
    params: Mapping[str, Value] = field(default_factory=dict)
    positive: Sequence[str] = ()
    dt: float | None = None
    integrator: str = "rk4"
    substeps: int | None = None
    velocities: Sequence[int] = ()
    max_steps: int = 200
    delay: int | Uniform = 0
    initial_action: Values | None = None
    sensor_noise: Values = 0.0
    n_disturbances: int | None = None
    n_noises: int = 1
    max_cost: float | None = None
    observation_bounds: Sequence[tuple[float, float]] | None = None
    specs: Sequence[Spec] = ()
    state_names: Sequence[str] = ()
    measurement_names: Sequence[str] = ()
    output_names: Sequence[str] = ()
    action_names: Sequence[str] = ()
    time_unit: str = "s"
    draw: Function | None = None

    def __post_init__(self) -> None:
        from signrl_envs import validation  # It imports this module.

        object.__setattr__(self, "params", dict(self.params))
        if self.specs and self.cost is None and self.reward is None:
            object.__setattr__(self, "cost", no_cost)
        validation.check_functions(self)
        validation.check_settings(self)
        validation.check_lengths(self)
        check_specs(self)

    @staticmethod
    def from_lti(
        system: Any,
        dt: float | None = None,
        *,
        actions: Sequence[tuple[float, float]] | tuple[float, float] | int,
        dead_time: Any = 0.0,
        gain: Value = 1.0,
        **fields: Any,
    ) -> Plant:
        """
        A plant from a linear model, sampled exactly. Its outputs are measured, and follow set-points.

        :param system: A transfer function or a state-space model of python-control's or SciPy's.
        :param dt: The controller's sample time. A discrete model has its own.
        :param actions: The (low, high) of each input. Any further inputs are counted in `n_disturbances`.
        :param dead_time: In the unit of `dt`: a number or a `Uniform` for all actions, a list with one for each input,
            or for transfer functions a matrix as `[output][input]`.
        :param gain: A factor on the actions, such as `Uniform(0.8, 1.2)`. It becomes the parameter "gain".
        :param fields: Any others of a plant's. `start`, `reference`, `cost` and `max_steps` have defaults that
            follow from the model.
        """
        from signrl_envs import lti  # It imports this module, and SciPy.

        return lti.plant_from(system, dt, actions, dead_time, gain, fields)

    def __getstate__(self) -> dict[str, Any]:
        """`pickle` refers to a function by its module, so it could not send a linear model's to another process."""
        state = dict(vars(self))
        for role, function in self.functions.items():
            if getattr(getattr(function, "__code__", None), "co_filename", "") == GENERATED:
                state[role] = _ByValue(function)
        return state

    def __copy__(self) -> Plant:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Plant:
        return self  # Gymnasium copies an env's arguments. A copied bound method would miss later edits.

    def replace(self, **changes: Any) -> Plant:
        """A copy with other values for any fields or parameters, by name."""
        fields = [f.name for f in dataclasses.fields(self)]
        if unknown := changes.keys() - {*fields, *self.params}:
            raise ValueError(
                f"The plant has no setting {min(unknown)!r}. Its parameters are {list(self.params)}, "
                f"and you may also set {list(ENV_SETTINGS)}."
            )
        params = {**changes.pop("params", self.params)}
        params |= {name: changes.pop(name) for name in self.params if name in changes}
        return dataclasses.replace(self, params=params, **changes)

    def make(self, max_episode_steps: int | None = None, render_mode: str | None = None, **changes: Any) -> gym.Env:
        """A Gymnasium env of this plant, with any `changes` as for `replace`."""
        if max_episode_steps is not None:
            changes["max_steps"] = max_episode_steps
        return gym.make(self.replace(**changes)._spec(UNNAMED), render_mode=render_mode)

    def register(self, env_id: str) -> None:
        """Make this plant known to `gym.make` and to the command line."""
        gym.registry[env_id] = self._spec(env_id)

    def _spec(self, env_id: str) -> EnvSpec:
        return EnvSpec(env_id, "signrl_envs.env:PlantEnv", max_episode_steps=self.max_steps, kwargs={"plant": self})

    @property
    def functions(self) -> dict[str, Function]:
        return {role: getattr(self, role) for role in ARGUMENTS if callable(getattr(self, role))}

    @property
    def sample_time(self) -> float:
        return self.dt or 1.0

    @property
    def observation_names(self) -> list[str]:
        labels = list(map(str, self.signals("measurement")))
        for kind, size in (("error", self.sizes.errors), ("integral", self.sizes.integrals)):
            for i, (name, unit) in enumerate(self.signals("output")[:size]):
                unit = f"{unit} {self.time_unit}" if unit and kind == "integral" else unit
                labels.append(str(Signal(f"{name} {kind}", unit)) if self.output_names else f"{kind}{i}")
        return labels

    def signals(self, kind: str) -> list[Signal]:
        """The name and unit of each "state", "measurement", "output" or "action"."""
        n = self.sizes
        labels = getattr(self, f"{kind}_names")
        if kind == "measurement" and not (labels or self.observe):
            labels = self.state_names
        stem, size = {
            "state": ("x", n.states),
            "measurement": ("y", n.measurements),
            "output": ("output", n.errors),
            "action": ("u", n.actions),
        }[kind]
        return [Signal.parse(str(label)) for label in labels] or [Signal(f"{stem}{i}") for i in range(size)]

    @cached_property
    def largest_steps(self) -> np.ndarray:
        """For each output, about the furthest that it starts from a constant reference."""
        output = interpreted(self.functions["output"], "output")
        values = [{"x": x, "p": self.nominal_params()} for x in limits("start", self.start)]
        outputs = [np.ravel(output(**{name: given[name] for name in self.arguments("output")})) for given in values]
        pairs = itertools.product(limits("reference", self.reference), outputs)
        return np.max([np.abs(reference - y) for reference, y in pairs], axis=0)

    def arguments(self, role: str) -> tuple[str, ...]:
        """What the function in this role asks for."""
        parameters = inspect.signature(self.functions[role]).parameters.values()
        return tuple(p.name for p in parameters if p.default is p.empty or p.name in ARGUMENTS[role])

    def asks_for(self, argument: str) -> bool:
        return any(argument in self.arguments(role) for role in self.functions)

    def nominal_params(self) -> Any:
        """`p`, with every range at its middle."""
        return self.params_type(*nominal("params", list(self.params.values())).tolist())

    @property
    def params_type(self) -> Any:
        return _params_type(tuple(self.params))

    @property
    def initial_action_range(self) -> np.ndarray:
        """Two rows: the lowest and the highest value of each input before the start."""
        low, high = self.action_bounds
        if self.initial_action is None:
            return np.clip(np.zeros((2, len(low))), low, high)
        ends = limits("initial_action", self.initial_action, len(low))
        single = ends.astype(np.float32)  # As the bounds are.
        is_valid = not isinstance(self.actions, int) or ends[0, 0] == ends[1, 0] == round(ends[0, 0])
        if (single < low).any() or (single > high).any() or not is_valid:
            raise ValueError(f"`initial_action` is {self.initial_action!r}. Give an action within {self.actions!r}.")
        return ends

    @property
    def noise_levels(self) -> np.ndarray:
        """`sensor_noise` for each measurement and each error. A list may leave the errors out."""
        n = self.sizes
        if np.shape(np.array(self.sensor_noise, object)) == (n.measurements,):
            return np.append(limits("sensor_noise", self.sensor_noise)[1], np.zeros(n.errors))
        return limits("sensor_noise", self.sensor_noise, n.measurements + n.errors)[1]

    @cached_property
    def action_bounds(self) -> np.ndarray:
        """Two rows: the lowest and the highest value of each input."""
        if isinstance(self.actions, int):
            check_count("actions", self.actions, lowest=2)
            return np.array([[0.0], [self.actions - 1.0]])
        bounds = np.array(self.actions, dtype=np.float32, ndmin=2)
        if bounds.shape[1:] != (2,) or not np.isfinite(bounds).all() or (bounds[:, 0] >= bounds[:, 1]).any():
            raise ValueError(
                f"`actions` is {self.actions!r}. Give a finite (low, high) for each input, as in [(-1, 1), (0, 5)]."
            )
        return bounds.T.astype(float)

    def action_space(self) -> spaces.Space:
        if isinstance(self.actions, int):
            return spaces.Discrete(self.actions)
        low, high = self.action_bounds.astype(np.float32)
        return spaces.Box(low, high)

    def observation_space(self) -> spaces.Box:
        size = self.sizes.measurements + self.sizes.errors + self.sizes.integrals
        widest = float(np.finfo(np.float32).max) / 2  # Gymnasium's checker warns of infinity.
        bounds = np.clip(self.observation_bounds or [(-widest, widest)] * size, -widest, widest).astype(np.float32)
        if bounds.shape != (size, 2):
            raise ValueError(f"`observation_bounds` is {self.observation_bounds!r}. Give {size} pairs of (low, high).")
        return spaces.Box(bounds[:, 0], bounds[:, 1])

    @cached_property
    def sizes(self) -> Sizes:
        """The length of each signal, found by calling each function once."""
        x = nominal("start", self.start)
        u = self.action_bounds[0] if isinstance(self.actions, int) else self.action_bounds.mean(axis=0)
        own_input = self.asks_for("d") and self.n_disturbances is not None
        values: dict[str, Any] = {"x": x, "x_next": x, "u": u, "u_prev": u, "p": self.nominal_params(), "t": 0.0}
        values["d"] = np.zeros(self.n_disturbances if own_input else len(u))
        values["w"] = np.zeros(self.n_noises if self.asks_for("w") else 0)

        def call(role: str, size: int | None = None) -> np.ndarray:
            arguments = {name: copy(values[name]) for name in self.arguments(role)}
            with np.errstate(all="ignore"):
                result = interpreted(self.functions[role], role)(**arguments)
            if result is None or np.asarray(result).dtype.kind not in "biuf" or size not in (None, np.size(result)):
                raise ValueError(f"`{role}` returned {result!r}. It must return {size or 'one or more'} number(s).")
            return np.ravel(result).astype(float)

        values["r"] = call("reference") if callable(self.reference) else nominal("reference", self.reference)
        errors = len(values["r"])
        if bool(errors) != bool(self.output):
            raise ValueError(
                f"`output` is {self.output!r} and `reference` is {self.reference!r}. Give both or neither."
            )
        measurements = len(call("observe")) if self.observe else len(x)
        integrals = 0 if self.integral_limits is None else errors
        sizes = Sizes(len(x), len(u), len(values["d"]), len(values["w"]), measurements, errors, integrals)
        for role in self.functions:
            call(role, sizes.returned_by(role))
        return sizes
