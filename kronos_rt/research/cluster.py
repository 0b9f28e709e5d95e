"""Shards on a Dask cluster. The scheduler runs a lost worker's tasks again, and only the client keeps results."""

import logging
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from kronos_rt.backends.opening import open_engine
from kronos_rt.engine.core import Engine
from kronos_rt.errors import BackendError, ModelError, OptionError, needs_extra
from kronos_rt.model.sources import DEMO_FOLDER, local_folder
from kronos_rt.research.market import SymbolBars
from kronos_rt.research.shards import Shard, ShardTask
from kronos_rt.runtime import Runtime

log = logging.getLogger("kronos_rt")
_load_lock = threading.Lock()  # A worker's threads share one engine, which only the first of them loads.
_SHARDS_PER_THREAD = 4  # This many are in flight for each thread of the cluster, which bounds what the workers hold.
_MIN_THREADS = 4  # A cluster that has fewer, perhaps because it is still starting, gets work for this many.


class _WorkerModel(NamedTuple):
    """How a worker loads the client's model. It is hashable, so that the worker can cache the engine."""

    arguments: tuple[tuple[str, Any], ...]  # The keyword arguments of `open_engine`.
    fingerprint: str


def _worker_model(runtime: Runtime) -> _WorkerModel:
    arguments = dict(runtime.loaded_with)
    if arguments.get("model") is None:
        raise OptionError("workers load the model themselves: save it, and `load` it from a folder that they can read")
    for name in ("model", "tokenizer"):
        folder = None if arguments[name] is None else local_folder(arguments[name])
        # A worker has another working directory, and its own copy of the demo model.
        if folder is not None and folder != DEMO_FOLDER:
            arguments[name] = os.fspath(Path(folder).resolve())
    # Each of a worker's threads runs a shard, so a shard gets one thread unless the user asked for more.
    arguments |= {"backend": runtime.backend, "threads": arguments["threads"] or 1}
    return _WorkerModel(tuple(arguments.items()), runtime.engine.model.fingerprint)


@lru_cache(maxsize=1)
def _load_engine(model: _WorkerModel) -> Engine:
    engine = open_engine(**dict(model.arguments))
    if engine.model.fingerprint != model.fingerprint:
        raise ModelError(f"a worker's {engine.name} has other weights than this machine's")
    return engine


def _run_shard(model: _WorkerModel, task: ShardTask, cutoffs: list[np.ndarray], *symbols: SymbolBars) -> pa.Table:
    with _load_lock:
        engine = _load_engine(model)
    return task.run(engine, symbols, cutoffs)


def _identity(symbol: SymbolBars) -> SymbolBars:
    return symbol


def _upload(client: Any, symbol: SymbolBars) -> Any:
    """Send a symbol's bars to the cluster, and return their future."""
    # We send them as a task, and not with `scatter`, so that the scheduler can restore them when their worker dies.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.submit(_identity, symbol, pure=False)


def run_remotely(
    scheduler: Any, runtime: Runtime, task: ShardTask, symbols: Sequence[SymbolBars], shards: dict[int, Shard]
) -> Iterator[tuple[int, pa.Table]]:
    """Run shards on a Dask cluster.

    Args:
        scheduler: an address or a `distributed.Client`.
        runtime: the model, which each worker loads for itself.
        task: what to do with each shard.
        symbols: all of the market's symbols.
        shards: the shards to run, by index.

    Yields:
        Each shard's index and rows, exactly once, in the order in which they finish.

    Raises:
        MissingExtraError: if Dask is not installed.
        OptionError: if `scheduler` is neither, or the model was not loaded from a name or a folder.
        ModelError: if a worker finds other weights under the model's name.
        BackendError: if the scheduler can't be reached, or the cluster gives up on a shard.
    """
    with needs_extra("dask", "`scheduler`"):
        import distributed
    if not isinstance(scheduler, str | distributed.Client) or scheduler == "":
        raise OptionError(f"`scheduler` must be an address or a distributed.Client, not {scheduler!r}")
    model = _worker_model(runtime)
    with ExitStack() as stack:
        client: Any = scheduler
        if isinstance(scheduler, str):
            try:
                client = stack.enter_context(distributed.Client(scheduler, set_as_default=False))
            except (OSError, ValueError) as error:
                raise BackendError(f"can't reach a Dask scheduler at {scheduler}: {error}") from None
        if not client.nthreads():
            log.warning("the Dask cluster has no workers yet: waiting for one")

        pending = iter(shards.items())
        completed = distributed.as_completed(loop=client.loop)
        running: dict[Any, int] = {}  # The shard's index for each future.
        uploaded: dict[int, Any] = {}  # The futures of the latest shard's symbols, which the next shard may share.
        try:
            while True:
                limit = _SHARDS_PER_THREAD * max(sum(client.nthreads().values()), _MIN_THREADS)
                for index, shard in islice(pending, max(limit - len(running), 0)):
                    uploaded = {i: uploaded.get(i) or _upload(client, symbols[i]) for i in shard.symbol_indexes}
                    work = partial(_run_shard, model, task, shard.cutoffs)
                    future = client.submit(work, *uploaded.values(), pure=False)
                    running[future] = index
                    completed.add(future)
                if not running:
                    return
                future = next(completed)
                try:
                    table = future.result()
                except (distributed.KilledWorker, distributed.CancelledError) as error:
                    raise BackendError(f"the Dask cluster could not finish a shard: {error}") from None
                yield running.pop(future), table
        finally:
            if running:
                client.cancel(list(running))
