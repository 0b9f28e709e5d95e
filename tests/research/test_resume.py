"""Runs that are killed, and runs on a cluster."""

import os
import signal
import socket
import sys

import numpy as np
import pandas as pd
import pytest

import kronos_rt
from kronos_rt import BackendError, ModelError, OptionError
from kronos_rt.errors import MissingExtraError
from kronos_rt.model.checkpoint import random_checkpoint, save_checkpoint
from kronos_rt.research import cluster, evaluate, shards
from kronos_rt.research.study import Study
from tests.oracle import TINY
from tests.research.markets import LIVE, SMALL, jumpy_market, market, paths_table, rescaled, streamed_paths

BARS = rescaled(market("ABCD", 100), "B", 40, 0.5)  # a whole shard of B's windows is skipped
BARS["timestamp"] = BARS["timestamp"].dt.tz_localize("America/New_York")
RUN = SMALL | {"step": 1}


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_WINDOWS", 6)


@pytest.fixture(scope="module")
def local(rt):
    return rt.walk_forward(BARS, **RUN)


def on_write(monkeypatch, action):
    """Call `action` with the count of shards kept so far, and return the list of their indexes."""
    written, write = [], shards.ShardFolder.write

    def spy(folder, index, table):
        write(folder, index, table)
        written.append(index)
        action(len(written))

    monkeypatch.setattr(shards.ShardFolder, "write", spy)
    return written


def test_a_killed_run_goes_on_from_its_shards(rt, local, tmp_path, monkeypatch):
    def interrupt(count):
        if count == 25:
            raise KeyboardInterrupt

    written = on_write(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        rt.walk_forward(BARS, resume=tmp_path, **RUN)
    damaged = tmp_path / "shard-0000003.parquet"
    damaged.write_bytes(damaged.read_bytes()[:-20])
    pd.testing.assert_frame_equal(rt.walk_forward(BARS, resume=tmp_path, **RUN), local, check_exact=True)
    assert written == [*range(25), 3, *range(25, 49)]
    assert pd.read_parquet(tmp_path)["close"].tolist() == local["close"].tolist()


def test_scores_come_back_from_a_folder_unchanged(rt, tmp_path, monkeypatch):
    (tmp_path / "Thumbs.db").touch()  # A folder that holds only the system's own files is empty.
    first = evaluate(rt, BARS, resume=tmp_path, **SMALL).to_json()
    monkeypatch.setattr(shards.ShardTask, "run", None)
    assert evaluate(rt, BARS, resume=tmp_path, **SMALL).to_json() == first


def test_a_folder_of_another_run_is_refused(rt, tmp_path):
    run = SMALL | {"windows": 2, "resume": tmp_path / "run"}
    with pytest.raises(OptionError, match="calendar"):  # a run that kept nothing leaves the folder free
        rt.walk_forward(BARS, calendar=5, **run)
    rt.walk_forward(BARS, **run)
    kept = {file: file.read_bytes() for file in run["resume"].iterdir()}
    other = kronos_rt.load(random_checkpoint(TINY, seed=1), threads=1)
    for words, attempt in {
        "its bars": lambda: rt.walk_forward(rescaled(BARS, "D", 99, 1.001), **run),
        "its model": lambda: other.walk_forward(BARS, **run),
        "its settings": lambda: rt.walk_forward(BARS, seed=1, **run),
        "its cutoffs": lambda: rt.walk_forward(BARS, step=3, **run),
        "its cleaning": lambda: rt.walk_forward(BARS, adjusted=True, **run),
        "its live": lambda: rt.walk_forward(BARS, live=True, **run),
        "its task": lambda: evaluate(rt, BARS, **run),
        "neither empty nor an earlier run": lambda: rt.walk_forward(BARS, **run | {"resume": tmp_path}),
    }.items():
        with pytest.raises(OptionError, match=words):
            attempt()
    assert {file: file.read_bytes() for file in run["resume"].iterdir()} == kept
    for manifest, words in {'{"version": 2}': "format version 2", "[]": "is damaged", "{": "is damaged"}.items():
        (run["resume"] / shards.MANIFEST).write_text(manifest)
        with pytest.raises(OptionError, match=words):
            rt.walk_forward(BARS, **run)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    distributed = pytest.importorskip("distributed")
    import dask

    patience = {"distributed.scheduler.worker-ttl": None}
    # With no dashboard the scheduler still serves its health over HTTP, so that too is kept to this machine.
    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set(patience | {"temporary-directory": str(tmp_path_factory.mktemp("dask"))}),
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, scheduler_kwargs=quiet
        ) as workers,
        distributed.Client(workers, set_as_default=False) as client,
    ):
        yield client


def test_a_cluster_gives_the_local_result_and_loads_the_model_once(rt, local, client):
    pd.testing.assert_frame_equal(rt.walk_forward(BARS, scheduler=client, **RUN), local, check_exact=True)
    remote = evaluate(rt, BARS, scheduler=client.scheduler.address, **SMALL)
    assert remote.to_json() == evaluate(rt, BARS, **SMALL).to_json()
    loads = client.run(lambda: tuple(cluster._load_engine.cache_info()[:2]))
    assert all(hits > 0 and misses == 1 for hits, misses in loads.values())


def test_a_cluster_gives_a_streams_paths(rt, client):
    bars = jumpy_market()
    expected, _ = streamed_paths(rt, bars, 80, **LIVE)
    study = Study(rt, bars, live=True, start=bars["timestamp"][80], scheduler=client, **LIVE)
    table, _ = study.run(study.cutoff_positions(step=1, ahead=0), "paths", paths_table)
    np.testing.assert_array_equal(table["path"].to_numpy(), expected.ravel())


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_no_row_is_lost_or_doubled_when_a_worker_is_killed(rt, local, client, tmp_path, monkeypatch):
    pids, victims = client.run(os.getpid), []

    def kill(count):
        if count == 5:
            victims.append(max(busy := client.processing(), key=lambda worker: len(busy[worker])))
            os.kill(pids[victims[0]], signal.SIGKILL)

    written = on_write(monkeypatch, kill)
    walked = rt.walk_forward(BARS, scheduler=client, resume=tmp_path, **RUN)
    pd.testing.assert_frame_equal(walked, local, check_exact=True)
    assert sorted(written) == list(range(49))
    assert victims[0] not in client.nthreads()


def test_workers_must_find_the_same_weights(tiny, client, tmp_path):
    with pytest.raises(OptionError, match="workers load the model themselves"):
        kronos_rt.load(tiny, threads=1).walk_forward(BARS, scheduler=client, **RUN)
    save_checkpoint(tiny, tmp_path / "model")
    rt = kronos_rt.load(tmp_path / "model", threads=1)
    save_checkpoint(random_checkpoint(TINY, seed=1), tmp_path / "model")
    with pytest.raises(ModelError, match="other weights"):
        rt.walk_forward(BARS, scheduler=client, windows=1, **RUN)


def test_without_dask_the_error_gives_the_install_command(rt, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(MissingExtraError, match=r'`scheduler` needs distributed.*pip install "\.\[dask\]"'):
        rt.walk_forward(BARS, scheduler="never contacted", **RUN)


def test_a_scheduler_that_is_not_there_is_an_error(rt):
    dask = pytest.importorskip("dask")
    with socket.socket() as ours, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        ours.bind(("127.0.0.1", 0))  # and never listens
        with pytest.raises(BackendError, match="can't reach a Dask scheduler"):
            rt.walk_forward(BARS, scheduler=f"tcp://127.0.0.1:{ours.getsockname()[1]}", **RUN)
