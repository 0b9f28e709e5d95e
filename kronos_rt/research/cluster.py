"""Shards on a Dask cluster. The scheduler redoes a lost worker's tasks, and only the client keeps results."""

import logging
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from kronos_rt.backends.opening import open_engine
from kronos_rt.engine.core import Engine
from kronos_rt.errors import BackendError, ModelError, OptionError
from kronos_rt.model.sources import DEMO_FOLDER, local_folder
from kronos_rt.research.market import SymbolBars
from kronos_rt.research.shards import Shard, ShardTask

if TYPE_CHECKING:
    from kronos_rt.runtime import Runtime

log = logging.getLogger("kronos_rt")
_loading = threading.Lock()
_AHEAD = 4  # shards in flight for each thread of the cluster, which bounds what workers hold

Recipe = tuple[tuple[str, Any], ...]  # the arguments of `open_engine`


def recipe_of(runtime: "Runtime") -> Recipe:
    """How a worker loads the same model. Each of its threads runs a shard, so a shard gets one unless told."""
    options = dict(runtime.loaded_with)
    if options.get("model") is None:
        raise OptionError("workers load the model themselves: save it, and `load` it from a folder that they can read")
    for name in ("model", "tokenizer"):
        if options[name] is not None and (folder := local_folder(options[name])) not in (None, DEMO_FOLDER):
            options[name] = os.fspath(Path(str(folder)).resolve())
    return tuple((options | {"backend": runtime.backend, "threads": options["threads"] or 1}).items())


@lru_cache(maxsize=1)
def _engine(recipe: Recipe, fingerprint: str) -> Engine:
    engine = open_engine(**dict(recipe))
    if engine.model.fingerprint != fingerprint:
        raise ModelError(f"a worker's {engine.name} has other weights than this machine's")
    return engine


def _run(recipe: Recipe, fingerprint: str, job: ShardTask, cutoffs: list[np.ndarray], *tracks: SymbolBars) -> pa.Table:
    with _loading:
        engine = _engine(recipe, fingerprint)
    return job.run(engine, tracks, cutoffs)


def _hold(track: SymbolBars) -> SymbolBars:
    """A task, not scattered data, so that the scheduler can make it again when its worker dies."""
    return track


def run_remotely(
    scheduler: Any, runtime: "Runtime", job: ShardTask, tracks: Sequence[SymbolBars], shards: dict[int, Shard]
) -> Iterator[tuple[int, pa.Table]]:
    """Each shard's index and result, once, as it finishes. `scheduler` is an address or a `distributed.Client`."""
    try:
        import distributed
    except ImportError:
        raise BackendError("`scheduler` needs Dask: pip install 'kronos-rt[dask]'") from None
    if not isinstance(scheduler, str | distributed.Client) or scheduler == "":
        raise OptionError(f"`scheduler` must be an address or a distributed.Client, not {scheduler!r}")
    identity = recipe_of(runtime), runtime.engine.model.fingerprint
    with ExitStack() as stack:
        client: Any = scheduler
        if isinstance(scheduler, str):
            try:
                client = stack.enter_context(distributed.Client(scheduler, set_as_default=False))
            except (OSError, ValueError) as error:
                raise BackendError(f"can't reach a Dask scheduler at {scheduler}: {error}") from None
        if not client.nthreads():
            log.warning("the Dask cluster has no workers yet: waiting for one")
        waiting, finished = iter(shards), distributed.as_completed(loop=client.loop)
        held: dict[int, Any] = {}
        running: dict[Any, int] = {}
        stack.callback(lambda: running and client.cancel(list(running)))

        def submit(index: int) -> None:
            nonlocal held
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                held = {i: held.get(i) or client.submit(_hold, tracks[i], pure=False) for i, _ in shards[index]}
            task = partial(_run, *identity, job, [cutoffs for _, cutoffs in shards[index]])
            running[future := client.submit(task, *held.values(), pure=False)] = index
            finished.add(future)

        while True:
            room = _AHEAD * max(sum(client.nthreads().values()), 4) - len(running)
            for index in islice(waiting, max(room, 0)):
                submit(index)
            if not running:
                return
            future = next(finished)
            try:
                table = future.result()
            except (distributed.KilledWorker, distributed.CancelledError) as error:
                raise BackendError(f"the Dask cluster could not finish a shard: {error}") from None
            yield running.pop(future), table
