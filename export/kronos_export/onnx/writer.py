"""From expressions to ONNX models that share one file of weights."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, BinaryIO

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from kronos_export.onnx.values import CONSTANT, INPUT, WEIGHT, LoopBody, Node, Shape, Value
from kronos_rt.backends.bundle.layout import OPSET, WEIGHTS

_IR_VERSION = 12  # This is the oldest version that has OPSET, so the most readers accept it.
_ALIGNMENT = 64


class WeightFile:
    """Appends each weight to `file` when a graph first needs it, so that all graphs share one copy."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._written: dict[Node, TensorProto] = {}

    def tensor(self, node: Node) -> TensorProto:
        """Return the initializer that refers to a WEIGHT `node`'s place in the file, after writing it if it is new."""
        if node not in self._written:
            array = node.attributes["array"]
            padding = -self._file.tell() % _ALIGNMENT
            self._file.write(bytes(padding))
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
    """Return the nodes that the values depend on, each after its inputs."""
    found, waiting = set(), [value.node for value in values]
    while waiting:
        node = waiting.pop()
        if node not in found:
            found.add(node)
            body = node.attributes.get("body", LoopBody([], []))
            waiting += [value.node for value in (*node.inputs, *body.inputs, *body.outputs)]
    return sorted(found, key=lambda node: node.order)


class _GraphWriter:
    """Turns nodes into protos. Equal nodes are written once, so every layer can ask for the same mask."""

    def __init__(self, weights: WeightFile, inputs: Iterable[Value], outputs: Mapping[str, Value]) -> None:
        self._weights, self._outer_inputs = weights, {value.node for value in inputs}
        self._output_names = {(value.node, value.index): name for name, value in outputs.items()}
        self._names: dict[Node, list[str]] = {}
        self._written: dict[Hashable, list[str]] = {}  # the names of results, by what they compute
        self._names_in_loop: set[str] = set()
        self._loop_nodes: list[NodeProto] = []
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        for node in _needed(outputs.values()):
            self._names[node] = self._write(node)

    def _name(self, value: Value) -> str:
        return self._names[value.node][value.index]

    def _write(self, node: Node) -> list[str]:
        """Add a node to the graph, and return the names of its results."""
        if node.kind == INPUT:
            if node not in self._outer_inputs:
                self._names_in_loop.add(node.label)
            return [node.label]
        if node.kind == WEIGHT:
            self.initializers.append(self._weights.tensor(node))
            return [self.initializers[-1].name]
        if node.kind == CONSTANT:
            return self._write_constant(node.attributes["array"])
        return self._write_operator(node)

    def _write_constant(self, array: np.ndarray) -> list[str]:
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._written:
            name = f"constant_{len(self._written)}"
            self._written[key] = [name]
            self.initializers.append(numpy_helper.from_array(array, name))
        return self._written[key]

    def _write_operator(self, node: Node) -> list[str]:
        inputs = [self._name(value) for value in node.inputs]
        attributes: dict[str, Any] = dict(node.attributes)
        key: Hashable
        if node.kind == "Loop":
            attributes["body"], key = self._body(attributes["body"]), node
        else:
            key = (node.kind, *inputs, *sorted(attributes.items()))
        # An output of the graph needs its own name, so it is written even if an equal node was.
        if key in self._written and (node, 0) not in self._output_names:
            return self._written[key]

        name = f"{node.kind}_{len(self.nodes)}_{len(self._written)}"
        results = [self._output_names.get((node, index), f"{name}_{index}") for index in range(node.results)]
        self._written[key] = results
        proto = helper.make_node(node.kind, inputs, results, node.label or name, **attributes)
        # Only what depends on a loop's own inputs goes into its body.
        if self._names_in_loop.intersection(inputs):
            self._names_in_loop.update(results)
            self._loop_nodes.append(proto)
        else:
            self.nodes.append(proto)
        return results

    def _body(self, body: LoopBody) -> GraphProto:
        nodes, self._loop_nodes = self._loop_nodes, []
        inputs = [_declare(value.node.label, value, value.node.attributes["shape"]) for value in body.inputs]
        outputs = [_declare(self._name(value), value, None) for value in body.outputs]
        return helper.make_graph(nodes, "step", inputs, outputs)


def to_model(
    name: str, inputs: Iterable[Value], outputs: Mapping[str, tuple[Value, Shape | None]], weights: WeightFile
) -> ModelProto:
    """Return the ONNX model that computes some outputs.

    Args:
        name: the graph's name.
        inputs: the graph's inputs, as `placeholder` made them.
        outputs: each output's value and declared shape, by its name.
        weights: receives the weights that the outputs depend on.
    """
    inputs = list(inputs)
    writer = _GraphWriter(weights, inputs, {output: value for output, (value, _) in outputs.items()})
    graph = helper.make_graph(
        writer.nodes,
        name,
        [_declare(value.node.label, value, value.node.attributes["shape"]) for value in inputs],
        [_declare(output, value, shape) for output, (value, shape) in outputs.items()],
        writer.initializers,
    )
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="kronos-rt")
