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

INPUT, CONSTANT, WEIGHT = "input", "constant", "weight"  # These kinds of node are not operators.


@dataclass(eq=False)
class Node:
    """One node of a graph.

    Attributes:
        kind: an ONNX operator's name, or INPUT, CONSTANT or WEIGHT.
        inputs: the values that it reads.
        attributes: an operator's attributes, an input's "shape", or the "array" of a constant or a weight.
        results: the number of its outputs.
        label: its name in the graph. An operator without one gets a generated name.
        order: counts nodes as they are made, so sorting by it puts every node after its inputs.
    """

    kind: str
    inputs: tuple["Value", ...]
    attributes: dict[str, Any]
    results: int = 1
    label: str = ""
    order: int = field(default_factory=count().__next__)


def _binary(kind: str, dtype: DTypeLike | None = None) -> Callable[["Value", Operand], "Value"]:
    return lambda value, other: op(kind, value, _like(other, value), dtype=dtype)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph. Operators and methods return new values, and a plain number takes the value's type.

    Attributes:
        node: the node that makes it.
        dtype: its type.
        index: which of the node's outputs it is.
        shape: for an activation, its series, paths and positions as values, since `Forward` reads them. Otherwise ().
    """

    node: Node
    dtype: np.dtype
    index: int = 0
    shape: tuple[Any, ...] = ()

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("Add", "Sub", "Mul", "Div"))
    __lt__, __le__ = _binary("Less", bool), _binary("LessOrEqual", bool)
    __gt__, __ge__ = _binary("Greater", bool), _binary("GreaterOrEqual", bool)
    __and__, __or__, __matmul__ = map(_binary, ("And", "Or", "MatMul"))

    def cast(self, dtype: DTypeLike) -> "Value":
        """Return the value as `dtype`."""
        if self.dtype == dtype:
            return self
        return op("Cast", self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), dtype=dtype)

    def size(self, axis: int) -> "Value":
        """Return the length of `axis`, as int64 [1]."""
        return op("Shape", self, start=axis, end=axis + 1, dtype=np.int64)

    def reshape(self, *sizes: Operand) -> "Value":
        """Return the value with these `sizes`. As in ONNX, 0 keeps an axis as it is, and -1 takes the rest."""
        return op("Reshape", self, vector(*sizes))

    def expand(self, *sizes: Operand) -> "Value":
        """Return the value broadcast with these `sizes`."""
        return op("Expand", self, vector(*sizes))

    def transpose(self, *axes: int) -> "Value":
        """Return the value with its `axes` in this order."""
        return op("Transpose", self, perm=axes)

    def unsqueeze(self, *axes: int) -> "Value":
        """Return the value with new `axes` of length 1."""
        return op("Unsqueeze", self, vector(*axes))

    def slice(self, axis: int, start: Operand, end: Operand = 2**31 - 1) -> "Value":
        """Return the part from `start` up to `end` along `axis`. Negative numbers count from the end."""
        return op("Slice", self, vector(start), vector(end), vector(axis))

    def gather(self, indices: Operand, axis: int = 0) -> "Value":
        """Return the entries at `indices` along `axis`. A single number removes the axis."""
        return op("Gather", self, indices if isinstance(indices, Value) else constant(indices, np.int64), axis=axis)

    def reduce(self, operation: str, *axes: int, keep: bool = True) -> "Value":
        """Return the "Sum", "Min" or "Max", as `operation` says, over `axes`. With `keep` they stay, of length 1."""
        return op(f"Reduce{operation}", self, vector(*axes), keepdims=int(keep))

    def split(self, axis: int, parts: int | Sequence[Operand]) -> list["Value"]:
        """Return the `parts` along `axis`: so many equal ones, or ones of these lengths."""
        if isinstance(parts, int):
            node = Node("Split", (self,), {"axis": axis, "num_outputs": parts}, parts)
        else:
            node = Node("Split", (self, vector(*parts)), {"axis": axis}, len(parts))
        return [Value(node, self.dtype, index) for index in range(node.results)]


class LoopBody(NamedTuple):
    """A loop's subgraph."""

    inputs: list[Value]
    outputs: list[Value]


def placeholder(name: str, dtype: DTypeLike, shape: Shape | None) -> Value:
    """Return a graph's input of this `name`, `dtype` and `shape`. A shape of None is left undeclared."""
    return Value(Node(INPUT, (), {"shape": shape}, label=name), np.dtype(dtype))


def constant(values: Any, dtype: DTypeLike | None = None, kind: str = CONSTANT) -> Value:
    """Return `values` as `dtype`. They are stored in the graph, or in the file of weights if `kind` is WEIGHT."""
    array = np.asarray(values, dtype, order="C")
    return Value(Node(kind, (), {"array": array}), array.dtype)


def op(kind: str, *inputs: Value, dtype: DTypeLike | None = None, label: str = "", **attributes: Any) -> Value:
    """Return the result of an operator that has one.

    Args:
        kind: the operator's name in ONNX.
        *inputs: its inputs.
        dtype: the result's type, if it is not the first input's.
        label: the node's name.
        **attributes: the operator's attributes.
    """
    return Value(Node(kind, inputs, attributes, label=label), np.dtype(dtype or inputs[0].dtype))


def _like(operand: Operand, other: Value) -> Value:
    return operand if isinstance(operand, Value) else constant(operand, other.dtype)


def vector(*parts: Operand) -> Value:
    """Return int64 [n] of `parts`, which are whole numbers or values of shape [1]."""
    if not any(isinstance(part, Value) for part in parts):
        return constant(parts, np.int64)
    return concat([part if isinstance(part, Value) else vector(part) for part in parts], 0)


def concat(parts: Sequence[Value], axis: int) -> Value:
    """Return `parts` joined along `axis`."""
    return parts[0] if len(parts) == 1 else op("Concat", *parts, axis=axis)


def arange(length: Value) -> Value:
    """Return int64 0, 1, and so on, below `length` [1]."""
    return op("Range", constant(0, np.int64), op("Squeeze", length, vector(0)), constant(1, np.int64))


def zeros(dtype: DTypeLike, *sizes: Operand) -> Value:
    """Return zeros of this `dtype` and these `sizes`."""
    return constant(0, dtype).expand(*sizes)


def where(condition: Value, chosen: Operand, other: Operand) -> Value:
    """Return `chosen` where `condition` holds, and `other` elsewhere. At least one of the two must be a Value."""
    typed = chosen if isinstance(chosen, Value) else other
    return op("Where", condition, _like(chosen, typed), _like(other, typed), dtype=typed.dtype)


def maximum(value: Value, other: Operand) -> Value:
    """Return the larger of `value` and `other`, element by element."""
    return op("Max", value, _like(other, value))


def minimum(value: Value, other: Operand) -> Value:
    """Return the smaller of `value` and `other`, element by element."""
    return op("Min", value, _like(other, value))


def top_values(value: Value, number: Value) -> Value:
    """Return the `number` [1] largest entries of `value` along its last axis, in descending order."""
    return Value(Node("TopK", (value, number), {"axis": -1}, 2), value.dtype)


def loop(times: Value, carried: Sequence[Value], step: Callable[[Value, list[Value]], list[Value]]) -> list[Value]:
    """Return the carried values after an ONNX loop.

    Args:
        times: int64 [1], the number of iterations.
        carried: the values before the first iteration.
        step: takes the iteration's number and the carried values, and returns the next ones. Whatever it computes
            from neither is computed once, outside the loop.
    """
    iteration, condition = placeholder("turn", np.int64, ()), placeholder("going", bool, ())
    before = [placeholder(f"carried_{index}", value.dtype, None) for index, value in enumerate(carried)]
    body = LoopBody([iteration, condition, *before], [condition, *step(iteration, before)])
    node = Node("Loop", (op("Squeeze", times, vector(0)), constant(True), *carried), {"body": body}, len(carried))
    return [Value(node, value.dtype, index) for index, value in enumerate(carried)]
