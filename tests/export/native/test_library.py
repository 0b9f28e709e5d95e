"""The C library gives the Python runtime's paths to the bit, and refuses bad input.

These tests are in one file, so that one process compiles the library once for all of them.
"""

import ctypes
import json
import platform
import shutil
import subprocess
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import kronos_export
import kronos_rt
from kronos_rt.backends.native.library import BAR, NativeModel, NativeStream, native_bars
from kronos_rt.cli.main import main
from kronos_rt.data.clock import HOUR
from kronos_rt.errors import BackendError, DataError, ModelError, OptionError
from kronos_rt.io.readers.reading import to_series
from tests.export.native.conftest import CONTEXT
from tests.oracle import COLUMNS, synthetic_bars

PRICES = COLUMNS[:4]
HERE = Path(__file__).parent
EXAMPLE = HERE.parents[2] / "export" / "examples" / "native"


def as_structs(frame):
    return native_bars(to_series(frame)[0])


def hours_after(time, count):
    return time + HOUR * np.arange(1, count + 1)


def assert_same_health(health, forecast):
    expected = forecast.reliable[0], forecast.health["bars"][0], forecast.stats_age[0]
    assert (health.reliable, health.bars, health.stats_age) == expected


@pytest.mark.parametrize(
    ("rows", "horizon", "options"),
    [
        (300, 24, {}),
        (16, 1, {"samples": 1}),
        (131, 32, {"samples": 64, "seed": 2**62}),
        (300, 19, {"samples": 33, "lookback": 237, "symbol": "沪深 300"}),
        (97, 3, {"samples": 7, "temperature": 0.6, "top_p": 0.9, "independent": True}),
        (65, 2, {"samples": 4, "top_k": 3, "top_p": 0.1}),
        (65, 5, {"samples": 3, "temperature": 0}),
    ],
)
@pytest.mark.parametrize("columns", [6, 4])
def test_a_forecast_equals_pythons(model, rt, rows, horizon, options, columns):
    frame = synthetic_bars(rows, rows)[["timestamp", *COLUMNS[:columns]]]
    if columns == 6:
        frame.loc[rows - 9, ["volume", "amount"]] = np.nan
    bars = as_structs(frame)
    paths, health = model.forecast(bars, hours_after(bars["time"][-1], horizon), **options)
    named = frame.assign(symbol=options["symbol"]) if "symbol" in options else frame
    expected = rt.forecast(named, horizon, clean=False, **{k: v for k, v in options.items() if k != "symbol"})
    np.testing.assert_array_equal(paths, expected.paths[0])
    assert_same_health(health, expected)


def test_the_default_lookback_is_shortened_as_in_python(model, rt):
    frame = synthetic_bars(300)
    frame[PRICES] = frame[PRICES].mul(np.interp(np.arange(300), [60, 150], [40, 1]), axis=0)
    bars = as_structs(frame)
    paths, health = model.forecast(bars, hours_after(bars["time"][-1], 2))
    np.testing.assert_array_equal(paths, rt.forecast(frame, 2, clean=False).paths[0])
    assert health.bars == 128


@pytest.mark.parametrize(
    ("start", "horizon", "options"),
    [(400, 1, {"samples": 10}), (17, 3, {"samples": 3, "lookback": 40}), (300, 2, {"lookback": 254, "symbol": "A"})],
)
def test_a_stream_equals_pythons_through_renewals_jumps_and_changed_bars(model, rt, start, horizon, options):
    frame = synthetic_bars(start + 460, volatility=1e-3)
    frame.loc[start + 40 :, PRICES] *= 1.09
    frame.loc[start + 70 : start + 75, ["volume", "amount"]] = np.nan
    bars, rng, ages = as_structs(frame), np.random.default_rng(start), set()
    ours = NativeStream(model, bars[:start], horizon=horizon, **options)
    history = frame[:start].assign(symbol=options["symbol"]) if "symbol" in options else frame[:start]
    theirs = rt.stream(history, horizon, clean=False, **{k: v for k, v in options.items() if k != "symbol"})

    def both(call, bar):
        time, *values = bar.item()
        arguments = (time,) if call == "retract" else (bar,)
        expected = getattr(theirs, call)(np.datetime64(time, "ns"), *([] if call == "retract" else values))
        np.testing.assert_array_equal(getattr(ours, call)(*arguments, expected.instants[0]), expected.paths[0])
        health = ours.health
        assert (health.reliable, health.stats_age) == (expected.reliable[0], expected.stats_age[0])
        ages.add(health.stats_age)

    for row in range(start, len(bars)):
        chance = rng.random()
        if chance < 0.1:
            forming = bars[row].copy()
            forming["close"] *= 1.05
            both("update", forming)
        both("update", bars[row])
        if chance > 0.95:
            earlier = bars[row - rng.integers(15)]
            both("retract", earlier)
            both("amend", earlier)
        elif chance > 0.6:
            ours.refresh()
    assert 0 in ages and max(ages) > 8


@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_reduced_precisions_pass_the_exports_check(tmp_path, precision):
    report = kronos_export.export("demo", tmp_path, format="native", precision=precision, max_paths=8, max_horizon=4)
    assert report.passed and report.differing["stream"] == (0, 100)


def test_streams_on_many_threads_share_one_model(folder, model):
    shared, bars = NativeModel(folder, threads=2), as_structs(synthetic_bars(330))

    def follow(opened, symbol):
        stream = NativeStream(opened, bars[:300], symbol=symbol, horizon=2, samples=4)
        return [stream.update(bar, hours_after(bar["time"], 2)).copy() for bar in bars[300:]]

    results = {}
    threads = [threading.Thread(target=lambda s=name: results.update({s: follow(shared, s)})) for name in "ABC"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for symbol in "ABC":
        np.testing.assert_array_equal(results[symbol], follow(model, symbol))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 33}, "horizon must be from 1 to 32 for this export, not 33"),
        ({"horizon": 0}, "horizon must be"),
        ({"samples": 65}, "samples must be from 1 to 64"),
        ({"lookback": 15}, "lookback must be"),
        ({"lookback": CONTEXT}, "to the 232 that the horizon leaves"),
        ({"temperature": np.nan}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"top_k": -1}, "top_k"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_options_are_named(model, options, message):
    with pytest.raises(OptionError, match=message):
        NativeStream(model, as_structs(synthetic_bars(40)), **options)


def test_a_bad_bar_leaves_the_stream_as_it_was(model):
    bars = as_structs(synthetic_bars(42))
    live, twin = (NativeStream(model, bars[:40], horizon=1, samples=2) for _ in range(2))
    future = hours_after(bars["time"][40], 1)
    for field, value, message in [
        ("close", np.nan, "price that is not finite"),
        ("low", -np.inf, "price that is not finite"),
        ("volume", -1, "negative"),
        ("amount", np.inf, "above 1e100"),
        ("time", bars["time"][38], "out of order"),
        ("time", -(2**63), "out of order"),
        ("time", 2**63 - 1, "more than a year"),
        ("time", bars["time"][41], r"future\[0\] is not after"),
    ]:
        bad = bars[40].copy()
        bad[field] = value
        with pytest.raises(DataError, match=message):
            live.update(bad, future)
    with pytest.raises(DataError, match="no bar at"):
        live.retract(5, future)
    np.testing.assert_array_equal(live.update(bars[40], future), twin.update(bars[40], future))
    for history, message in [(bars[:15], "only 15 bars"), (bars[::-1], "out of order")]:
        with pytest.raises(DataError, match=message):
            model.forecast(history, hours_after(bars["time"][-1], 1))


def test_logits_that_are_not_finite_are_an_error(tiny, tmp_path, monkeypatch):
    huge = {name: tiny.predictor[name] * np.float32(1e30) for name in ("head.proj_s1.weight", "norm.weight")}
    broken = replace(tiny, predictor=tiny.predictor | huge)
    with pytest.raises(BackendError, match="not finite"):
        kronos_export.export(broken, tmp_path / "broken", format="native", max_paths=2, max_horizon=2)
    assert not list(tmp_path.iterdir())

    monkeypatch.setattr("kronos_export.native.checking._compare", lambda *arguments: {})
    kronos_export.export(broken, tmp_path / "broken", format="native", max_paths=2, max_horizon=2)
    with pytest.raises(BackendError, match="the model gave numbers that are not finite"):
        NativeStream(NativeModel(tmp_path / "broken"), as_structs(synthetic_bars(20)), horizon=1, samples=2)


def open_status(model, path):
    """Opens a folder in C alone, since NativeModel would find any damage first."""
    handle = ctypes.c_void_p()
    status = model.library.kronos_model_open(bytes(path), 1, ctypes.byref(handle))
    model.library.kronos_model_close(handle)
    return status, model.library.kronos_last_error().decode(errors="replace")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.bin", lambda data: data[:-16], "truncated"),
        ("model.bin", lambda data: data + bytes(16), "damaged"),
        ("model.bin", lambda data: data[:8192] + bytes(4096) + data[12288:], "checksum"),
        ("manifest.json", lambda data: data.replace(b'"version": 1', b'"version": 2'), "format version 2"),
        ("manifest.json", lambda data: data[:60], "damaged"),
        ("manifest.json", lambda data: b"", "damaged"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused(model, folder, tmp_path, name, damage, message):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / name).write_bytes(damage((copy / name).read_bytes()))
    status, error = open_status(model, copy)
    assert status == 4 and message in error
    with pytest.raises(ModelError):
        NativeModel(copy)


def test_a_manifest_that_an_editor_saved_again_still_opens(model, folder, tmp_path):
    manifest = shutil.copytree(folder, tmp_path / "copy") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()), sort_keys=True, indent="\t"), newline="\r\n")
    assert open_status(model, manifest.parent)[0] == 0


def test_the_library_exports_its_header_alone_and_needs_only_libc(folder):
    symbols = subprocess.check_output(["nm", "-D", folder / "lib" / "libkronos_rt.so"], text=True).splitlines()
    exported = {line.split()[-1] for line in symbols if " T " in line}
    header = (folder / "include" / "kronos_rt.h").read_text()
    assert len(exported) == header.count("KRONOS_API") - 1 and all(f"{name}(" in header for name in exported)
    used = {line.split()[-1].partition("@")[0] for line in symbols if " U " in line}
    assert not used & {"exit", "_exit", "abort", "signal", "sigaction", "printf", "puts", "write", "pthread_mutex_lock"}


def build_host(folder, source, output, *options):
    libraries = f"-L{folder}/lib", "-lkronos_rt", f"-Wl,-rpath,{folder}/lib", "-lm"
    command = ["cc", "-Wall", "-Wextra", "-Werror", "-g", *options, f"-I{folder}/include", source, *libraries]
    subprocess.run([*command, "-o", output], check=True)
    return output


def test_from_c_null_pointers_are_refused_and_an_update_allocates_nothing(folder, tmp_path):
    host = build_host(folder, HERE / "host.c", tmp_path / "host", "-DCOUNT_ALLOCATIONS")
    run = subprocess.run([host, folder, "300"], capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "0 allocations\n", "")


def test_the_commands(folder, tiny_folder, tmp_path, capsys):
    synthetic_bars(90, freq="B").to_csv(tmp_path / "bars.csv", index=False)
    assert main(["verify", str(tmp_path / "bars.csv"), "--model", str(folder)]) == 0
    assert "passed" in capsys.readouterr().out
    export = ["export", "--model", str(tiny_folder), "--format", "native", "--output"]
    for arguments, message in [
        ([*export, str(folder)], "--overwrite"),
        ([*export, str(tmp_path / "new"), "--cpu", "z80"], "--cpu must be one of"),
        ([*export, str(tmp_path / "new"), "--precision", "float16"], "float32 or int16 or int8"),
        (["forecast", str(tmp_path / "bars.csv"), "--model", str(folder)], "for hosts in C"),
    ]:
        assert main(arguments) == 2 and message in capsys.readouterr().err
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / ".DS_Store").touch()
    assert main([*export, str(copy), "--overwrite"]) == 0


def test_a_missing_compiler_is_named(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(BackendError, match="needs a C compiler"):
        kronos_export.export(tiny, tmp_path / "new", format="native")


def test_bench_times_the_library(folder, tmp_path, capsys):
    command = ["bench", "64/2/3/2", "--model", str(folder), "--threads", "1", "--seconds", "0", "--no-reference"]
    files = ["--output", str(tmp_path / "bench.json"), "--plot", str(tmp_path / "bench.png")]
    for interface in (["--interface", "forecast"], ["--interface", "stream", "--refresh"]):
        assert main([*command, *interface, *files]) == 0
        (result,) = json.loads((tmp_path / "bench.json").read_text())["results"]
        assert (result["backend"], result["runs"], result["refresh"]) == ("native", 3, "--refresh" in interface)
        assert result["open"] > 0 and min(result["floor"].values()) > 0 and "open ms" in capsys.readouterr().out
    for option, message in (("--precision=int8", "was exported in float32"), ("--backend=cpu", "takes no --backend")):
        assert main([*command, option]) == 2 and message in capsys.readouterr().err


@pytest.mark.exhaustive
def test_the_example_host_builds_outside_the_checkout_and_prints_pythons_forecast(folder, rt, tmp_path):
    source = shutil.copytree(EXAMPLE, tmp_path / "example")
    options = f"-DCMAKE_PREFIX_PATH={folder}", "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"
    subprocess.run(["cmake", "-S", source, "-B", tmp_path / "build", *options], check=True)
    subprocess.run(["cmake", "--build", tmp_path / "build"], check=True)
    synthetic_bars(1200).to_csv(tmp_path / "bars.csv", index=False, encoding="utf-8-sig", lineterminator="\r\n")
    output = subprocess.check_output([tmp_path / "build" / "replay", folder, tmp_path / "bars.csv"], text=True)
    first, *latencies = output.splitlines()
    expected = rt.stream(kronos_rt.read_bars(tmp_path / "bars.csv")[:-1], samples=10, clean=False).forecast()
    assert float(first.split()[-1]) == pytest.approx(expected.mean[0, 0, 3], rel=1e-9)
    assert [line.split()[0] for line in latencies] == ["p50", "p99", "max"]


@pytest.mark.exhaustive
def test_under_address_sanitizer_with_a_fuzzed_folder(tiny, tmp_path, monkeypatch):
    sanitizers = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    monkeypatch.setenv("CFLAGS", " ".join(sanitizers))
    monkeypatch.setattr(
        "kronos_export.native.checking.check_library", lambda *arguments: kronos_export.NativeReport("")
    )
    folder = tmp_path / "sanitized"
    kronos_export.export(tiny, folder, format="native", max_context=CONTEXT, max_paths=4, max_horizon=2)
    subprocess.run([build_host(folder, HERE / "host.c", tmp_path / "host", *sanitizers), folder, "300"], check=True)
    fuzzer = build_host(folder, HERE / "fuzz_loader.c", tmp_path / "fuzzer", *sanitizers)
    subprocess.run([fuzzer, shutil.copytree(folder, tmp_path / "victim"), "2000"], check=True)


@pytest.mark.exhaustive
@pytest.mark.skipif(not shutil.which("valgrind"), reason="Valgrind is not installed")
def test_for_a_named_cpu_under_valgrind_which_lacks_the_newest_instructions(tiny, folder, tmp_path):
    if "avx2" not in json.loads((folder / "manifest.json").read_text())["cpu_features"]:
        pytest.skip("this CPU can't run x86-64-v3")
    older = tmp_path / "older"
    assert kronos_export.export(tiny, older, format="native", max_context=CONTEXT, cpu="x86-64-v3").passed
    valgrind = "valgrind", "-q", "--fair-sched=yes", "--error-exitcode=9", "--leak-check=full"
    subprocess.run([*valgrind, build_host(older, HERE / "host.c", tmp_path / "host"), older, "40"], check=True)

    if "avx512f" in json.loads((folder / "manifest.json").read_text())["cpu_features"]:
        host = build_host(folder, HERE / "host.c", tmp_path / "newer-host")
        run = subprocess.run([*valgrind, host, folder, "1"], capture_output=True, text=True)
        assert run.returncode == 1 and "this one lacks" in run.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored library is for x86-64")
def test_a_folder_of_version_1_opens_and_gives_the_paths_that_it_did():
    bars = np.zeros(18, BAR)
    bars["time"], bars["volume"] = HOUR * np.arange(18), np.arange(18)
    for name in PRICES:
        bars[name] = 100 + np.arange(18) % 7
    stream = NativeStream(NativeModel(HERE / "stored" / "format-1"), bars[:17], horizon=2, samples=2)
    paths = stream.update(bars[17], hours_after(bars["time"][17], 2))
    np.testing.assert_array_equal(paths, np.load(HERE / "stored" / "format-1.npy"))
