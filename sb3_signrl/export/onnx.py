"""A controller as an ONNX graph from `observation` [batch, inputs] to `action` [batch, actions]."""

import json
from typing import Any

import numpy as np

from sb3_signrl.checks import import_extra
from sb3_signrl.controllers.forward import CHOOSE, SQUASH, THRESHOLD
from sb3_signrl.export.description import Description
from signrl_envs.simulation.integrals import SATURATION

_OPSET, _IR_VERSION = 17, 8


class _Graph:
    def __init__(self) -> None:
        self.onnx: Any = import_extra("onnx", "onnx")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def __call__(self, operation: str, *inputs: Any, name: str | None = None, **attributes: Any) -> str:
        """Add a node, and return the name of its output. Inputs are such names, or constants."""
        name = name or f"{operation}_{len(self.nodes)}"
        self.nodes.append(
            self.onnx.helper.make_node(operation, [self._named(value) for value in inputs], [name], **attributes)
        )
        return name

    def _named(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        name = f"constant_{len(self.constants)}"
        self.constants.append(
            self.onnx.numpy_helper.from_array(array.astype(np.int64 if array.dtype.kind == "i" else np.float32), name)
        )
        return name

    def as_float(self, value: str) -> str:
        return self("Cast", value, to=self.onnx.TensorProto.FLOAT)

    def clamp(self, value: str, low: Any, high: Any) -> str:
        return self("Min", self("Max", value, low), high)


def render(description: Description, prefix: str) -> dict[str, bytes]:
    """The file by name. With integrals there is a second, `<prefix>_step.onnx`, that also updates them."""
    net, n_integrals = description.network.architecture, len(description.integral_limits)
    n_inputs, n_actions = int(net.sizes[0]), len(net.low)
    g = _Graph()
    _act(g, description, "observation")
    files = {f"{prefix}.onnx": _serialise(g, description, {"observation": n_inputs}, {"action": n_actions})}
    if n_integrals:
        g = _Graph()
        _step(g, description)
        n_state = 2 * n_integrals + n_actions
        inputs = {"measurement": n_inputs - n_integrals, "state": n_state}
        files[f"{prefix}_step.onnx"] = _serialise(g, description, inputs, {"action": n_actions, "next_state": n_state})
    return files


def _act(g: _Graph, description: Description, observation: str) -> str:
    net, (mean, mean_rest) = description.network.architecture, description.split_mean()
    x = g("Mul", g("Sub", g("Sub", observation, mean), mean_rest), description.controller.gain[0])
    if net.input_limit < 1e38:
        x = g.clamp(x, -net.input_limit, net.input_limit)
    for k, (matrix, biases) in enumerate(description.layers()):
        x = g("Gemm", g("Relu" if net.relu else "Tanh", x) if k else x, matrix, biases, transB=1)
    if net.head == CHOOSE:
        ends = np.cumsum(net.high - net.low + 1).astype(int)
        groups = [g("Slice", x, [start], [end], [1]) for start, end in zip([0, *ends], ends, strict=False)]
        x = g("Add", g.as_float(g("Concat", *(g("ArgMax", group, axis=1) for group in groups), axis=1)), net.low)
    elif net.head == THRESHOLD:
        x = g.as_float(g("Greater", x, 0.0))
    elif net.head == SQUASH:
        x = g("Add", g("Mul", g("Tanh", x), (net.high - net.low) / 2), (net.high + net.low) / 2)
    return g("Where", _sound(g, observation), g.clamp(x, net.low, net.high), np.nan, name="action")


def _sound(g: _Graph, values: str) -> str:
    """Whether all of a row is finite."""
    return g("Equal", g("ReduceSum", g.as_float(g("Or", g("IsNaN", values), g("IsInf", values))), [1]), 0.0)


def _step(g: _Graph, description: Description) -> None:
    """As the C does it. The state is the integrals, their rounding, and the side of each action. It starts as zeros."""
    net = description.network.architecture
    limits = np.array(description.integral_limits, float)
    n = len(limits)
    before = g("Slice", "state", [0], [n], [1])
    lost = g("Slice", "state", [n], [2 * n], [1])
    side = g("Unsqueeze", g("Slice", "state", [2 * n], [2 * n + len(net.low)], [1]), [1])
    error = g("Slice", "measurement", [-n], [int(net.sizes[0])], [1])
    change = g("Add", g("Mul", error, float(description.dt or 1)), lost)
    total = g("Add", before, change)
    after = g.clamp(total, -limits, limits)
    rounding = g("Where", g("Less", g("Abs", total), limits), g("Sub", change, g("Sub", after, before)), 0.0)

    push = g("Mul", g("Mul", side, description.directions.astype(float)), g("Unsqueeze", error, [2]))
    free = g("ReduceMax", g.as_float(g("Or", g("Equal", side, 0.0), g("Less", push, 0.0))), axes=[2], keepdims=0)
    held = g("And", g("Equal", free, 0.0), g("Greater", g("Abs", after), g("Abs", before)))
    integrals = g("Where", held, before, after)

    action = _act(g, description, g("Concat", "measurement", integrals, axis=1))
    offset = g("Sub", g("Mul", action, 2.0), net.high + net.low)
    side = g("Where", g("Less", g("Abs", offset), (1 - SATURATION) * (net.high - net.low)), 0.0, g("Sign", offset))
    state = g("Concat", integrals, g("Where", held, lost, rounding), side, axis=1)
    g("Where", _sound(g, "measurement"), state, "state", name="next_state")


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
