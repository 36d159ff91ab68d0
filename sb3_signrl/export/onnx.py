"""A controller as an ONNX graph from `observation` [batch, inputs] to `action` [batch, actions], or as a step."""

import json
from typing import Any

import numpy as np

from sb3_signrl.checks import import_extra
from sb3_signrl.controllers.base import NotLowerable
from sb3_signrl.controllers.heads import CHOOSE, SQUASH, THRESHOLD, Head
from sb3_signrl.export.description import Description
from sb3_signrl.export.symbols import Symbol
from signrl_envs.simulation.integrals import bound_side, is_blocked, winds_up

_OPSET = 17
_IR_VERSION = 8
_GIVE_FLAGS = ("Equal", "Not", "And", "Or", "Greater", "Less", "GreaterOrEqual", "LessOrEqual", "IsNaN", "IsInf")


class _Graph:
    def __init__(self) -> None:
        self.onnx: Any = import_extra("onnx", "onnx")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def __call__(self, operation: str, *inputs: Any, name: str | None = None, **attributes: Any) -> Symbol:
        """Add a node, and return its output. Inputs are such outputs, or constants."""
        if operation == "Mul":
            inputs = tuple(self.as_float(x) if isinstance(x, Symbol) and x.is_flag else x for x in inputs)
        name = name or f"{operation}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operation, list(map(self._named, inputs)), [name], **attributes))
        return Symbol(name, self, is_flag=operation in _GIVE_FLAGS)

    def _named(self, value: Any) -> str:
        if isinstance(value, Symbol):
            return value.text
        array = np.asarray(value)
        array = array.astype(np.int64 if array.dtype.kind == "i" else np.float32)
        self.constants.append(self.onnx.numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def as_float(self, value: Symbol) -> Symbol:
        return self("Cast", value, to=self.onnx.TensorProto.FLOAT)

    def clamp(self, value: Symbol, low: Any, high: Any) -> Symbol:
        return self("Min", self("Max", value, low), high)

    def if_greater(self, a: Any, b: Any, yes: Any, no: Any) -> Symbol:
        return self("Where", self("Greater", a, b), yes, no)

    def split(self, value: Symbol, sizes: list[int]) -> list[Symbol]:
        """Into groups of columns."""
        ends = np.cumsum(sizes).tolist()
        return [self("Slice", value, [end - size], [end], [1]) for size, end in zip(sizes, ends, strict=True)]

    def is_finite(self, values: Symbol) -> Symbol:
        """Whether all of a row is."""
        faults = self.as_float(self("Or", self("IsNaN", values), self("IsInf", values)))
        return self("Equal", self("ReduceSum", faults, [1]), 0.0)


def render(description: Description, prefix: str) -> dict[str, bytes]:
    """The files by name: `<prefix>.onnx` if there is no memory, and `<prefix>_step.onnx` with memory or integrals."""
    files = {}
    try:
        if not description.controller.n_memory:
            files[f"{prefix}.onnx"] = _stateless_file(description)
        if description.controller.n_memory or description.n_integrals:
            files[f"{prefix}_step.onnx"] = _step_file(description)
    except NotLowerable as what:
        raise ValueError(
            f"`format` is 'onnx', which does not cover {what}. Give 'c' for a header of its tuned parameters."
        ) from None
    return files


def _stateless_file(description: Description) -> bytes:
    controller = description.controller
    g = _Graph()
    _act(g, description, Symbol("observation", g))
    return _serialise(g, description, {"observation": controller.n_inputs}, {"action": controller.n_actions})


def _step_file(description: Description) -> bytes:
    """The state is the integrals, their rounding and the side of each action, if it keeps them, and then the memory."""
    controller = description.controller
    n = description.n_integrals
    sizes = [n, n, controller.n_actions if n else 0, controller.n_memory]
    g = _Graph()
    measurement = Symbol("measurement", g)
    state = Symbol("state", g)
    if n:
        integrals, lost, side, *memory = g.split(state, [size for size in sizes if size])
        integrals, lost = _integrate(g, description, measurement, integrals, lost, side)
        action, next_memory = _act(g, description, g("Concat", measurement, integrals, axis=1), *memory)
        side = bound_side(action, controller.head.low, controller.head.high)
        following = g("Concat", integrals, lost, side, *([next_memory] if memory else []), axis=1)
    else:
        _, following = _act(g, description, measurement, state)
    g("Where", g.is_finite(measurement), following, state, name="next_state")
    inputs = {"measurement": description.n_measured, "state": sum(sizes)}
    return _serialise(g, description, inputs, {"action": controller.n_actions, "next_state": sum(sizes)})


def _act(g: _Graph, description: Description, observation: Symbol, memory: Symbol | None = None) -> tuple[Symbol, Any]:
    """The action and the next memory."""
    controller = description.controller
    inputs = observation
    if not controller.is_tuned:
        mean, mean_rest = description.split_mean()
        inputs = (observation - mean - mean_rest) * description.parameters.input_scale[0]
    outputs, next_memory = controller.graph(g, description.parameters.weights[0], inputs, memory)
    action = _to_action(g, controller.head, outputs)
    return g("Where", g.is_finite(observation), action, np.nan, name="action"), next_memory


def _to_action(g: _Graph, head: Head, outputs: Symbol) -> Symbol:
    if head.kind == CHOOSE:
        choices = [g("ArgMax", group, axis=1) for group in g.split(outputs, head.groups)]
        return g.as_float(g("Concat", *choices, axis=1)) + head.low
    if head.kind == THRESHOLD:
        return g.as_float(outputs > 0.0)
    outputs = g("Tanh", outputs) if head.kind == SQUASH else outputs
    return g.clamp(outputs * head.scale + head.offset, head.low, head.high)


def _integrate(
    g: _Graph, description: Description, measurement: Symbol, before: Symbol, lost: Symbol, side: Symbol
) -> tuple[Symbol, Symbol]:
    """The next integrals, and their rounding."""
    limits = np.array(description.integral_limits, float)
    _, error = g.split(measurement, [description.n_measured - len(limits), len(limits)])
    change = error * float(description.dt or 1) + lost
    total = before + change
    after = g.clamp(total, -limits, limits)
    rounding = g("Where", abs(total) < limits, change - (after - before), 0.0)

    each = is_blocked(g("Unsqueeze", side, [1]), description.directions.astype(float), g("Unsqueeze", error, [2]))
    held = winds_up(g("ReduceMin", g.as_float(each), axes=[2], keepdims=0) > 0.0, before, after)
    return g("Where", held, before, after), g("Where", held, lost, rounding)


def _serialise(g: _Graph, description: Description, inputs: dict[str, int], outputs: dict[str, int]) -> bytes:
    helper = g.onnx.helper
    ends = [
        [helper.make_tensor_value_info(name, g.onnx.TensorProto.FLOAT, ["batch", size]) for name, size in side.items()]
        for side in (inputs, outputs)
    ]
    graph = helper.make_graph(g.nodes, "policy", *ends, g.constants)
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION, producer_name="sb3-signrl"
    )
    names = description.input_names[: description.n_measured + description.n_integrals]
    facts = {"env": description.env_name, "inputs": names, "sample_time": description.dt}
    helper.set_model_props(model, {key: json.dumps(value) for key, value in facts.items()})
    g.onnx.checker.check_model(model)
    return model.SerializeToString()
