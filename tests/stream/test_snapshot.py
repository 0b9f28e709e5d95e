from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import kronos_rt
from kronos_rt.data.clock import HOUR
from kronos_rt.errors import DataError, ModelError, OptionError
from kronos_rt.forecast.calibration import Calibration
from kronos_rt.io.readers.table import timestamps
from kronos_rt.model.checkpoint import random_checkpoint
from tests.oracle import COLUMNS, TINY
from tests.stream.feeds import assert_same, feed

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def saved(rt, tmp_path):
    rt.stream(feed()[0], lookback=40).save(tmp_path / "live.stream")
    return tmp_path / "live.stream"


def test_a_restored_stream_goes_on_with_identical_forecasts(rt, tmp_path):
    history, coming = feed(freq="B")
    history = pd.concat([history.assign(symbol="=A"), history[:-7].assign(symbol="沪深")])
    live = rt.stream(history, 3, samples=4, lookback=30, seed=5, top_p=0.8)
    live.update_many([bar | {"symbol": "=A"} for bar in coming[:9]])
    live.save(tmp_path / "live.stream")
    restored = rt.restore(tmp_path / "live.stream")
    for bar in coming[9:60]:
        ours, theirs = (one.update_many([bar | {"symbol": name} for name in live.symbols]) for one in (live, restored))
        np.testing.assert_array_equal(ours.paths, theirs.paths)
    pd.testing.assert_frame_equal(ours.to_frame(), theirs.to_frame())
    assert (tmp_path / "live.stream").stat().st_size < 20_000  # bars, not caches


def test_a_calibration_applies_and_is_kept(rt, tmp_path):
    history, coming = feed()
    plain = rt.stream(history, lookback=40)
    calibration = Calibration.fit(np.linspace(0, 9, 99)[:, None], rt.engine, plain.settings, HOUR, 0)
    rt.stream(history, lookback=40, calibration=calibration).save(tmp_path / "live.stream")
    forecast, expected = rt.restore(tmp_path / "live.stream").update(**coming[0]), plain.update(**coming[0])
    np.testing.assert_array_equal(forecast.quantiles(), calibration.correct(expected, np.array([0.1, 0.5, 0.9]), None))
    with pytest.raises(OptionError, match="bar size"):
        rt.stream(feed(freq="5min")[0], lookback=40, calibration=calibration)


@pytest.mark.parametrize("version", [1, 2])
def test_each_stored_version_opens_with_all_its_bars(version):
    rt, path = kronos_rt.load(FIXTURES / "model", backend="cpu"), FIXTURES / f"version-{version}.stream"
    live, stored = rt.restore(path), load_file(path)
    assert live.symbols == ["A", "B"] and (live.settings.horizon, live.settings.samples) == (2, 2)
    frames = [
        pd.DataFrame(stored[f"{i}.values"], columns=COLUMNS).assign(
            symbol=symbol, timestamp=timestamps(stored[f"{i}.instants"], live.forecast().inputs[i].zone)
        )
        for i, symbol in enumerate(live.symbols)
    ]
    options = {name: getattr(live.settings, name) for name in ("horizon", "samples", "lookback", "seed")}
    assert_same(live.forecast(), rt.stream(pd.concat(frames), **options, **vars(live.settings.sampling)).forecast())


def test_another_model_is_refused(saved, tiny):
    with pytest.raises(ModelError, match="another model"):
        kronos_rt.load(random_checkpoint(TINY, seed=1), backend="cpu", max_context=80).restore(saved)
    with pytest.raises(ModelError, match="context"):
        kronos_rt.load(tiny, backend="cpu").restore(saved)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-9], "damaged"),
        (lambda data: b"", "damaged"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "checksum"),
        (lambda data: data.replace(b'version\\": 2', b'version\\": 3'), "Upgrade"),
        (lambda data: data.replace(b"0.values", b"0.valuez"), "damaged"),
        (lambda data: data.replace(b"0.instants", b"0.instantz"), "damaged"),
    ],
)
def test_a_damaged_or_newer_snapshot_is_refused(rt, saved, damage, message):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(DataError, match=message):
        rt.restore(saved)


def test_saving_loses_nothing(rt, saved, tmp_path):
    live, before = rt.restore(saved), saved.read_bytes()

    def half_written(path, data):
        path.write_text("half")
        raise OSError("disk full")

    with mock.patch.object(Path, "write_bytes", half_written), pytest.raises(OSError, match="full"):
        live.save(saved)
    assert saved.read_bytes() == before and list(tmp_path.iterdir()) == [saved]
    (tmp_path / "bars.csv").write_text("precious")
    with pytest.raises(OptionError, match="destroy"):
        live.save(tmp_path / "bars.csv")
    with pytest.raises(DataError, match="can't read"):
        rt.restore(tmp_path / "missing")
