"""The engine's stages as calls of a bundle's graphs, on any runner."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from kronos_kernels.api import Budget, Span
from kronos_rt.backends.bundle.layout import OWN, PREFIX, STAGES, UPDATED, Stage, Tensor, cache_names, is_cache
from kronos_rt.backends.bundle.manifest import Manifest
from kronos_rt.backends.bundle.memory import HostMemory
from kronos_rt.engine.stages import Stack, State
from kronos_rt.errors import OptionError

_MOST_CALLS = 64  # kept ready for each set of caches

Call = Callable[[Mapping[str, np.ndarray]], list[np.ndarray]]


class Buffer(NamedTuple):
    address: int
    owner: Any  # the memory lasts as long as this does


class Placed(NamedTuple):
    """A graph's input or output in one call."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    address: int | None  # of a cache; anything else comes from the host, or goes to it


class Runner(Protocol):
    """What runs the graphs. Many threads use one runner; one thread at a time uses each of its calls."""

    budget: Budget
    device: str  # cpu or cuda:N

    def capacity(self, stage: Stage, positions: int) -> int:
        """The length of a cache that holds so many positions."""

    def zeros(self, size: int) -> Buffer:
        """Bytes on the device."""

    def prepare(self, graph: str, inputs: list[Placed], outputs: list[Placed]) -> Call:
        """A function from the host's inputs to its outputs, as new arrays."""


class Caches:
    """All of a stack's caches in one buffer, and the calls that are bound to them."""

    def __init__(self, runner: Runner, tensors: Mapping[str, Tensor], slots: int, paths: int, capacity: int) -> None:
        self.capacity, self.offsets, size = capacity, {}, 0
        for name, tensor in tensors.items():
            self.offsets[name] = size
            size += _bytes(tensor, tensor.at({"series": slots, "paths": paths, "capacity": capacity}))
        self.buffer = runner.zeros(max(size, 1))
        self.calls: OrderedDict[tuple, Call] = OrderedDict()


def _bytes(tensor: Tensor, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * np.dtype(tensor.dtype).itemsize


def _runs(slots: list[int], most: int) -> Iterator[list[int]]:
    """A batch's rows, in groups of at most `most` whose slots are consecutive."""
    run: list[int] = []
    for row in sorted(range(len(slots)), key=slots.__getitem__):
        if run and (len(run) == most or slots[row] != slots[run[-1]] + 1):
            yield run
            run = []
        run.append(row)
    yield run


class BundleStages:
    """A graph sees the caches of consecutive slots, where they lie. No cache is ever copied."""

    def __init__(self, manifest: Manifest, runner: Runner, context: int) -> None:
        self.manifest, self.runner = manifest, runner
        self.model, self.memory = replace(manifest.model, context=context), HostMemory(runner.budget, runner.device)
        self._signatures = {graph: manifest.signature(graph) for graph in STAGES}

    def require(self, paths: int, horizon: int) -> None:
        limits = self.manifest.limits
        for name, asked, most, option in (
            ("samples", paths, limits.paths, "--max-paths"),
            ("horizon", horizon, limits.horizon, "--max-horizon"),
        ):
            if asked > most:
                raise OptionError(
                    f"{name} is {asked:,}, and this bundle was exported for at most {most:,}: lower `{name}`, or "
                    f"export it again with a larger {option}"
                )

    def state(self, stack: Stack, slots: int, paths: int, capacity: int, after: int = 0) -> State:
        stage = Stage(stack, after > 0)
        if stage.of_paths:
            self.require(paths, capacity)
        elif capacity > self.manifest.capacity(stage):
            raise OptionError(
                f"this bundle was exported for a lookback of at most {self.manifest.limits.lookback:,}: lower "
                "`lookback`, or export it again with a larger --max-lookback"
            )
        inputs = self._signatures[next(graph for graph in STAGES if STAGES[graph] == stage)].inputs
        names = [name for layer in range(len(self.model.caches(stack))) for name in cache_names(layer)]
        tensors = {name: inputs[OWN + name] for name in names}
        return State(None, [Caches(self.runner, tensors, slots, paths, self.runner.capacity(stage, capacity))])

    def encode(self, bars: np.ndarray, state: State, span: Span) -> np.ndarray:
        return self._run("encode", state, span, bars=bars)[0]

    def predict(
        self, tokens: np.ndarray, stamps: np.ndarray, last: np.ndarray | None, state: State, span: Span
    ) -> np.ndarray:
        graph, last = "step" if state.prefix else "prefill", np.zeros_like(span.start) if last is None else last
        return self._run(graph, state, span, tokens=tokens, calendar=stamps, last=last)[0]

    def draw(
        self, hidden: np.ndarray, uniforms: np.ndarray, settings: np.ndarray, state: State, span: Span
    ) -> tuple[np.ndarray, ...]:
        return tuple(self._run("draw", state, span, hidden=hidden, uniforms=uniforms, settings=settings))

    def decode(self, tokens: np.ndarray, state: State, span: Span) -> np.ndarray:
        return self._run("decode_paths" if state.prefix else "decode_history", state, span, tokens=tokens)[0]

    def _run(self, graph: str, state: State, span: Span, **inputs: np.ndarray) -> list[np.ndarray]:
        """The first input is [S, N, T, width]."""
        series, paths, count, _ = next(iter(inputs.values())).shape
        inputs |= {"shared": span.prefix_length, "start": span.start}
        assert span.slots is not None
        slots, most = span.slots.tolist(), self.manifest.limits.batch
        if series <= most and slots == list(range(slots[0], slots[0] + series)):
            return self._call(graph, state, slots[0], series, paths, count)(inputs)
        runs, parts = list(_runs(slots, most)), []
        for rows in runs:
            chosen = {name: values if name == "settings" else values[rows] for name, values in inputs.items()}
            parts.append(self._call(graph, state, slots[rows[0]], len(rows), paths, count)(chosen))
        order = np.concatenate(runs).argsort()
        return [np.concatenate(results)[order] for results in zip(*parts, strict=True)]

    def _call(self, graph: str, state: State, slot: int, series: int, paths: int, count: int) -> Call:
        suffix: Caches = state.suffix[0]
        key = graph, slot, series, paths, count
        if call := suffix.calls.get(key):
            suffix.calls.move_to_end(key)
            return call
        prefix: Caches = (state.prefix or state.suffix)[0]
        sizes = {"series": series, "paths": paths, "positions": count, "capacity": suffix.capacity}
        sizes["prefix"] = prefix.capacity

        def place(name: str, tensor: Tensor) -> Placed:
            shape, address = tensor.at(sizes), None
            if is_cache(name):
                # Fewer paths than there is room for are packed closer. A rollout keeps one number of them throughout.
                caches = prefix if name.startswith(PREFIX) else suffix
                offset = caches.offsets[name.removeprefix(OWN).removeprefix(PREFIX).removeprefix(UPDATED)]
                address = caches.buffer.address + offset + slot * _bytes(tensor, shape[1:])
            return Placed(name, np.dtype(tensor.dtype), shape, address)

        inputs, outputs = ([place(*item) for item in side.items()] for side in self._signatures[graph])
        call = suffix.calls[key] = self.runner.prepare(graph, inputs, outputs)
        if len(suffix.calls) > _MOST_CALLS:
            suffix.calls.popitem(last=False)
        return call
