"""A controller as an ONNX graph from `observation` [batch, inputs] to `action` [batch, actions]."""

import json
from typing import Any

import numpy as np

from sb3_signrl.checks import import_extra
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

    def split(self, value: Symbol, sizes: list[int]) -> list[Symbol]:
        """Into groups of columns."""
        ends = np.cumsum(sizes).tolist()
        return [self("Slice", value, [end - size], [end], [1]) for size, end in zip(sizes, ends, strict=True)]

    def is_finite(self, values: Symbol) -> Symbol:
        """Whether all of a row is."""
        faults = self.as_float(self("Or", self("IsNaN", values), self("IsInf", values)))
        return self("Equal", self("ReduceSum", faults, [1]), 0.0)


def render(description: Description, prefix: str) -> dict[str, bytes]:
    """The file by name. With integrals there is a second, `<prefix>_step.onnx`, that also updates them."""
    n_integrals = len(description.integral_limits)
    n_inputs = description.controller.n_inputs
    n_actions = description.controller.n_actions
    g = _Graph()
    _act(g, description, Symbol("observation", g))
    files = {f"{prefix}.onnx": _serialise(g, description, {"observation": n_inputs}, {"action": n_actions})}
    if n_integrals:
        g = _Graph()
        _step(g, description, Symbol("measurement", g), Symbol("state", g))
        n_state = 2 * n_integrals + n_actions
        inputs = {"measurement": n_inputs - n_integrals, "state": n_state}
        files[f"{prefix}_step.onnx"] = _serialise(g, description, inputs, {"action": n_actions, "next_state": n_state})
    return files


def _act(g: _Graph, description: Description, observation: Symbol) -> Symbol:
    controller = description.controller
    mean, mean_rest = description.split_mean()
    inputs = (observation - mean - mean_rest) * description.parameters.input_scale[0]
    action = _to_action(g, controller.head, controller.graph(g, description.parameters.weights[0], inputs, None)[0])
    return g("Where", g.is_finite(observation), action, np.nan, name="action")


def _to_action(g: _Graph, head: Head, outputs: Symbol) -> Symbol:
    if head.kind == CHOOSE:
        choices = [g("ArgMax", group, axis=1) for group in g.split(outputs, head.groups)]
        return g.as_float(g("Concat", *choices, axis=1)) + head.low
    if head.kind == THRESHOLD:
        return g.as_float(outputs > 0.0)
    outputs = g("Tanh", outputs) if head.kind == SQUASH else outputs
    return g.clamp(outputs * head.scale + head.offset, head.low, head.high)


def _step(g: _Graph, description: Description, measurement: Symbol, state: Symbol) -> None:
    """The state is the integrals, their rounding, and the side of each action. It starts as zeros."""
    head = description.controller.head
    limits = np.array(description.integral_limits, float)
    n = len(limits)
    before, lost, side = g.split(state, [n, n, len(head.low)])
    _, error = g.split(measurement, [description.controller.n_inputs - 2 * n, n])
    change = error * float(description.dt or 1) + lost
    total = before + change
    after = g.clamp(total, -limits, limits)
    rounding = g("Where", abs(total) < limits, change - (after - before), 0.0)

    each = is_blocked(g("Unsqueeze", side, [1]), description.directions.astype(float), g("Unsqueeze", error, [2]))
    held = winds_up(g("ReduceMin", g.as_float(each), axes=[2], keepdims=0) > 0.0, before, after)
    integrals = g("Where", held, before, after)

    action = _act(g, description, g("Concat", measurement, integrals, axis=1))
    following = g(
        "Concat", integrals, g("Where", held, lost, rounding), bound_side(action, head.low, head.high), axis=1
    )
    g("Where", g.is_finite(measurement), following, state, name="next_state")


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
    facts = {"env": description.env_name, "inputs": description.input_names, "sample_time": description.dt}
    helper.set_model_props(model, {key: json.dumps(value) for key, value in facts.items()})
    g.onnx.checker.check_model(model)
    return model.SerializeToString()
