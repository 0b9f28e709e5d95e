"""ONNX as expressions: a `Value` knows the node that makes it, so a graph is whatever its outputs depend on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from onnx import helper

Operand = Any  # a Value, or numbers that become a constant
Shape = Sequence[int | str]

INPUT, CONSTANT, WEIGHT = "input", "constant", "weight"  # kinds of node that are no operator


@dataclass(eq=False)
class Node:
    kind: str
    inputs: tuple["Value", ...]
    attributes: dict[str, Any]
    results: int = 1
    label: str = ""
    order: int = field(default_factory=count().__next__)  # a node is always younger than its inputs


def _binary(kind: str, dtype: DTypeLike | None = None) -> Callable[["Value", Operand], "Value"]:
    return lambda value, other: op(kind, value, _like(other, value), dtype=dtype)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor. A number beside it in an expression takes its type."""

    node: Node
    dtype: np.dtype
    index: int = 0
    shape: tuple[Any, ...] = ()  # set only where `Forward` reads it

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("Add", "Sub", "Mul", "Div"))
    __lt__, __le__ = _binary("Less", bool), _binary("LessOrEqual", bool)
    __gt__, __ge__ = _binary("Greater", bool), _binary("GreaterOrEqual", bool)
    __and__, __or__, __matmul__ = map(_binary, ("And", "Or", "MatMul"))

    def cast(self, dtype: DTypeLike) -> "Value":
        if self.dtype == dtype:
            return self
        return op("Cast", self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), dtype=dtype)

    def size(self, axis: int) -> "Value":
        """The length of an axis, as int64 [1]."""
        return op("Shape", self, start=axis, end=axis + 1, dtype=np.int64)

    def reshape(self, *sizes: Operand) -> "Value":
        """As in ONNX, 0 keeps an axis as it is."""
        return op("Reshape", self, vector(*sizes))

    def expand(self, *sizes: Operand) -> "Value":
        return op("Expand", self, vector(*sizes))

    def transpose(self, *axes: int) -> "Value":
        return op("Transpose", self, perm=axes)

    def unsqueeze(self, *axes: int) -> "Value":
        return op("Unsqueeze", self, vector(*axes))

    def slice(self, axis: int, start: Operand, end: Operand = 2**31 - 1) -> "Value":
        return op("Slice", self, vector(start), vector(end), vector(axis))

    def gather(self, indices: Operand, axis: int = 0) -> "Value":
        return op("Gather", self, indices if isinstance(indices, Value) else constant(indices, np.int64), axis=axis)

    def reduce(self, how: str, *axes: int, keep: bool = True) -> "Value":
        return op(f"Reduce{how}", self, vector(*axes), keepdims=int(keep))

    def split(self, axis: int, parts: int | Sequence[Operand]) -> list["Value"]:
        """Into so many equal parts, or into parts of these lengths."""
        if isinstance(parts, int):
            node = Node("Split", (self,), {"axis": axis, "num_outputs": parts}, parts)
        else:
            node = Node("Split", (self, vector(*parts)), {"axis": axis}, len(parts))
        return [Value(node, self.dtype, index) for index in range(node.results)]


class Body(NamedTuple):
    """A loop's subgraph."""

    inputs: list[Value]
    outputs: list[Value]


def placeholder(name: str, dtype: DTypeLike, shape: Shape | None) -> Value:
    return Value(Node(INPUT, (), {"shape": shape}, label=name), np.dtype(dtype))


def constant(values: Any, dtype: DTypeLike | None = None, kind: str = CONSTANT) -> Value:
    """Held in the graph's own file, or as a WEIGHT in the file that all graphs share."""
    array = np.asarray(values, dtype, order="C")
    return Value(Node(kind, (), {"array": array}), array.dtype)


def op(kind: str, *inputs: Value, dtype: DTypeLike | None = None, label: str = "", **attributes: Any) -> Value:
    """An operator with one result, which has its first input's type unless `dtype` is given."""
    return Value(Node(kind, inputs, attributes, label=label), np.dtype(dtype or inputs[0].dtype))


def _like(operand: Operand, other: Value) -> Value:
    return operand if isinstance(operand, Value) else constant(operand, other.dtype)


def vector(*parts: Operand) -> Value:
    """int64 [n], of whole numbers and of values of shape [1]."""
    if not any(isinstance(part, Value) for part in parts):
        return constant(parts, np.int64)
    return concat([part if isinstance(part, Value) else vector(part) for part in parts], 0)


def concat(parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else op("Concat", *parts, axis=axis)


def arange(length: Value) -> Value:
    """0, 1, ... as int64."""
    return op("Range", constant(0, np.int64), op("Squeeze", length, vector(0)), constant(1, np.int64))


def zeros(dtype: DTypeLike, *sizes: Operand) -> Value:
    return constant(0, dtype).expand(*sizes)


def where(condition: Value, chosen: Operand, other: Operand) -> Value:
    typed = chosen if isinstance(chosen, Value) else other
    return op("Where", condition, _like(chosen, typed), _like(other, typed), dtype=typed.dtype)


def maximum(value: Value, other: Operand) -> Value:
    return op("Max", value, _like(other, value))


def minimum(value: Value, other: Operand) -> Value:
    return op("Min", value, _like(other, value))


def top_values(value: Value, number: Value) -> Value:
    """The largest along the last axis, in descending order."""
    return Value(Node("TopK", (value, number), {"axis": -1}, 2), value.dtype)


def loop(times: Value, carried: Sequence[Value], step: Callable[[Value, list[Value]], list[Value]]) -> list[Value]:
    """carried = step(turn, carried), `times` ([1]) times. What does not depend on either is computed outside."""
    turn, going = placeholder("turn", np.int64, ()), placeholder("going", bool, ())
    before = [placeholder(f"carried_{index}", value.dtype, None) for index, value in enumerate(carried)]
    body = Body([turn, going, *before], [going, *step(turn, before)])
    node = Node("Loop", (op("Squeeze", times, vector(0)), constant(True), *carried), {"body": body}, len(carried))
    return [Value(node, value.dtype, index) for index, value in enumerate(carried)]
