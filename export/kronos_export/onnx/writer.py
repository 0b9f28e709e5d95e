"""From expressions to ONNX models that share one file of weights."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, BinaryIO

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from kronos_export.onnx.values import CONSTANT, INPUT, WEIGHT, Body, Node, Shape, Value
from kronos_rt.backends.bundle.layout import OPSET, WEIGHTS

_IR_VERSION = 12  # the oldest that has OPSET, so that the most readers accept it
_ALIGNMENT = 64


class WeightFile:
    """Writes each weight when a graph first needs it, and never again."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._written: dict[Node, TensorProto] = {}

    def tensor(self, node: Node) -> TensorProto:
        if node not in self._written:
            array = node.attributes["array"]
            self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
            tensor = TensorProto(name=f"weight_{len(self._written)}", dims=array.shape, data_type=_type(array.dtype))
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in (("location", WEIGHTS), ("offset", self._file.tell()), ("length", array.nbytes)):
                tensor.external_data.add(key=key, value=str(value))
            self._file.write(array.data)
            self._written[node] = tensor
        return self._written[node]


def _type(dtype: np.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype)


def _declare(name: str, value: Value, shape: Shape | None) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, _type(value.dtype), shape)


def _needed(values: Iterable[Value]) -> list[Node]:
    """The nodes that the values depend on, each after its inputs."""
    found, waiting = set(), [value.node for value in values]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            body = node.attributes.get("body", Body([], []))
            waiting += [value.node for value in (*node.inputs, *body.inputs, *body.outputs)]
    return sorted(found, key=lambda node: node.order)


class _Writer:
    """Nodes that compute the same thing are written once, so every layer can ask for the same mask."""

    def __init__(self, weights: WeightFile, inputs: Iterable[Value], outputs: Mapping[str, Value]) -> None:
        self._weights, self._outer_inputs = weights, {value.node for value in inputs}
        self._output_names = {(value.node, value.index): name for name, value in outputs.items()}
        self._names: dict[Node, list[str]] = {}
        self._known: dict[Hashable, list[str]] = {}
        self._in_loop: set[str] = set()
        self._loop_nodes: list[NodeProto] = []
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        for node in _needed(outputs.values()):
            self._names[node] = self._write(node)

    def _name(self, value: Value) -> str:
        return self._names[value.node][value.index]

    def _write(self, node: Node) -> list[str]:
        if node.kind == INPUT:
            if node not in self._outer_inputs:
                self._in_loop.add(node.label)
            return [node.label]
        if node.kind == WEIGHT:
            self.initializers.append(self._weights.tensor(node))
            return [self.initializers[-1].name]
        if node.kind == CONSTANT:
            array = node.attributes["array"]
            key: Hashable = array.dtype, array.shape, array.tobytes()
            if key not in self._known:
                self._known[key] = [f"constant_{len(self._known)}"]
                self.initializers.append(numpy_helper.from_array(array, *self._known[key]))
            return self._known[key]

        inputs, attributes = [self._name(value) for value in node.inputs], dict[str, Any](node.attributes)
        if node.kind == "Loop":
            attributes["body"] = self._body(attributes["body"])
        key = node if node.kind == "Loop" else (node.kind, *inputs, *sorted(attributes.items()))
        if key not in self._known or (node, 0) in self._output_names:
            name = f"{node.kind}_{len(self.nodes)}_{len(self._known)}"
            results = [self._output_names.get((node, i), f"{name}_{i}") for i in range(node.results)]
            self._known[key], nodes = results, self.nodes
            if self._in_loop.intersection(inputs):
                self._in_loop.update(results)
                nodes = self._loop_nodes
            nodes.append(helper.make_node(node.kind, inputs, results, node.label or name, **attributes))
        return self._known[key]

    def _body(self, body: Body) -> GraphProto:
        nodes, self._loop_nodes = self._loop_nodes, []
        inputs = [_declare(value.node.label, value, value.node.attributes["shape"]) for value in body.inputs]
        outputs = [_declare(self._name(value), value, None) for value in body.outputs]
        return helper.make_graph(nodes, "step", inputs, outputs)


def to_model(
    name: str, inputs: Iterable[Value], outputs: Mapping[str, tuple[Value, Shape | None]], weights: WeightFile
) -> ModelProto:
    inputs = list(inputs)
    writer = _Writer(weights, inputs, {name: value for name, (value, _) in outputs.items()})
    graph = helper.make_graph(
        writer.nodes,
        name,
        [_declare(value.node.label, value, value.node.attributes["shape"]) for value in inputs],
        [_declare(name, *output) for name, output in outputs.items()],
        writer.initializers,
    )
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="kronos-rt")
