"""Whole runs: what they write, what they keep, and how they stop and resume."""

import json
import math
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import model as reference
import numpy as np
import pytest
import torch
from filelock import FileLock
from torch.nn import functional as F

import kronos_rt
from kronos_rt.cli.main import main
from kronos_rt.errors import ModelError, OptionError
from kronos_rt.io.readers.reading import to_series
from kronos_rt.model import storage
from kronos_rt.model.checkpoint import load_checkpoint
from kronos_rt.model.manifest import TrainingDates
from kronos_rt.model.predictor import Kronos
from kronos_rt.model.tokenizer import KronosTokenizer
from kronos_rt.training import loop
from kronos_rt.training.folder import LOCK, RunFolder
from kronos_rt.training.recipe import Recipe
from kronos_rt.training.run import train
from tests.oracle import COLUMNS, reference_modules, synthetic_bars, unrotated_and_causal

BARS = synthetic_bars(1500)
SERIES = to_series(BARS)
NEW = Recipe(size="demo", context=40, steps=6, tokenizer_steps=4, code_steps=4, validate_every=2, batch_tokens=128)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(loop, "_MAX_VALIDATION_TOKENS", 1024)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # these products are too small to share
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def tune(tiny_folder):
    return Recipe(start=str(tiny_folder), steps=6, validate_every=2, batch_tokens=128)


@pytest.fixture
def csv(tmp_path):
    BARS.to_csv(tmp_path / "bars.csv", index=False)
    return str(tmp_path / "bars.csv")


def weights(folder):
    checkpoint = load_checkpoint(folder)
    return {"predictor": dict(checkpoint.predictor), "tokenizer": dict(checkpoint.tokenizer)}


def improvement(stage):
    """By how much a stage of a run's record lowered its validation loss."""
    first = stage["validation"][0]
    return first["coarse"] + first["fine"] - stage["best"]


def stop_at(patch, owner, name, count):
    """Interrupt just before a function's `count`-th call."""
    original, calls = getattr(owner, name), iter(range(1, 10**6))

    def stopping(*args):
        if next(calls) == count:
            raise KeyboardInterrupt
        return original(*args)

    patch.setattr(owner, name, stopping)


def test_the_command_makes_a_model_that_forecasts_here_and_in_the_reference(csv, tmp_path, capsys):
    output = str(tmp_path / "model")
    options = ["--size", "demo", "--context", "48", "--steps", "40", "--code-steps", "200", "--batch-tokens", "256"]
    assert main(["train", csv, "--output", output, *options]) == 0
    assert "predictor 40/40: coarse" in capsys.readouterr().err
    record = json.loads(Path(output, "training.json").read_text())
    assert list(record["stages"]) == ["code", "tokenizer", "predictor"]
    for name, factor in (("code", 0.1), ("predictor", 0.8)):
        first = record["stages"][name]["validation"][0]
        assert record["stages"][name]["best"] < factor * (first["coarse"] + first["fine"])
    files = ["config.json", "kronos_rt.json", "model.safetensors", "tokenizer", "training.json"]
    assert sorted(file.name for file in Path(output).iterdir()) == files

    forecast = kronos_rt.load(output, threads=1).forecast(BARS[:40], 6, samples=1, temperature=0, raw=True)
    assert not forecast.label.is_demo and load_checkpoint(output).context == 48
    predictor = reference.Kronos.from_pretrained(output, strict=True).eval()
    tokenizer = reference.KronosTokenizer.from_pretrained(f"{output}/tokenizer", strict=True).eval()
    expected = reference.KronosPredictor(predictor, tokenizer, device="cpu", max_context=48).predict(
        BARS[COLUMNS][:40], BARS["timestamp"][:40], BARS["timestamp"][40:46], 6, top_k=1, verbose=False
    )
    np.testing.assert_allclose(forecast.paths[0, 0], expected, rtol=1e-5)


@pytest.mark.parametrize("stage", ["tokenizer", "predictor", "both", None])
def test_fine_tuning_changes_only_the_stages_asked_for(stage, tune, tiny_folder, tmp_path):
    state = torch.get_rng_state()
    train(SERIES, tmp_path, replace(tune, stage=stage))
    before, after = weights(tiny_folder), weights(tmp_path)
    for part, name in (("predictor", "norm.weight"), ("tokenizer", "embed.weight")):
        assert np.array_equal(before[part][name], after[part][name]) == ((stage or "predictor") not in (part, "both"))
    assert load_checkpoint(tmp_path).context == 32 and torch.equal(torch.get_rng_state(), state)


def test_a_model_tuned_from_the_demo_keeps_its_mark_and_its_dates(tune, tmp_path):
    later = BARS.assign(timestamp=BARS["timestamp"] + np.timedelta64(366, "D"))
    train(to_series(later), tmp_path, replace(tune, start="demo", steps=1, context=32, until="2025-02-01"))
    tuned = load_checkpoint(tmp_path)
    assert tuned.is_demo and tuned.training_dates == TrainingDates("2012-05-17T08:00:00", "2025-01-31T23:00:00")
    assert kronos_rt.load(tmp_path, threads=1).engine.model.training_dates == tuned.training_dates
    Kronos.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
    assert load_checkpoint(tmp_path / "saved", "demo").is_demo


def test_the_stages_can_be_trained_one_at_a_time(tmp_path):
    train(SERIES, tmp_path / "first", replace(NEW, stage="tokenizer", code_steps=0))
    with pytest.raises(ModelError, match="is missing"):
        load_checkpoint(tmp_path / "first")
    second = replace(NEW, stage="predictor", tokenizer=str(tmp_path / "first"), code_steps=None, tokenizer_steps=None)
    assert list(train(to_series(BARS[200:1200]), tmp_path / "second", second)["stages"]) == ["predictor"]
    first, last = (time.isoformat() for time in BARS["timestamp"].iloc[[0, -1]])
    assert load_checkpoint(tmp_path / "second").training_dates == TrainingDates(first, last)  # the tokenizer's dates
    expected = KronosTokenizer.from_pretrained(tmp_path / "first").to_arrays()
    np.testing.assert_equal(weights(tmp_path / "second")["tokenizer"], expected)


@pytest.mark.parametrize(
    "change, tolerance",
    # Mirroring changes the windows themselves, so it moves the result the most.
    [({"coarse": "sampled"}, 0.02), ({"precision": "bfloat16"}, 0.01), ({"mirror": True}, 0.1)],
    ids=str,
)
def test_each_variant_takes_effect_and_learns(change, tolerance, tune, tmp_path):
    tune = replace(tune, stage="predictor", learning_rate=1e-3, precision="float32")
    plain, varied = (
        train(SERIES, tmp_path / str(index), recipe)["stages"]["predictor"]
        for index, recipe in enumerate([tune, replace(tune, **change)])
    )
    assert varied["best_step"] == 6 and varied["best"] != plain["best"]
    assert improvement(varied) == pytest.approx(improvement(plain), rel=tolerance)


@pytest.mark.parametrize("native, precision", [(True, "bfloat16"), (False, "float32")])
def test_the_default_precision_follows_the_cpu(native, precision, tune, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    for name in ("auto", precision):
        train(SERIES, tmp_path / name, replace(tune, learning_rate=1e-3, precision=name), device="cpu")
    np.testing.assert_equal(weights(tmp_path / "auto"), weights(tmp_path / precision))


def test_the_best_weights_are_kept_not_the_last(tune, tiny_folder, tmp_path):
    record = train(SERIES, tmp_path, replace(tune, stage="both", learning_rate=3.0, tokenizer_learning_rate=3.0))
    assert [stage["best_step"] for stage in record["stages"].values()] == [0, 0]
    np.testing.assert_equal(weights(tmp_path), weights(tiny_folder))


def test_validation_predicts_each_bar_from_earlier_bars_only(tune, tiny, tmp_path, monkeypatch):
    """The reported loss is what inference scores, fed one prefix at a time."""
    seen, validate = [], loop.validate
    monkeypatch.setattr(loop, "validate", lambda *args: seen.append(args[1]) or validate(*args))
    record = train(SERIES, tmp_path, replace(tune, stage="predictor", steps=1, lookback=16, horizon=4))
    predictor = Kronos.from_arrays(tiny.predictor_config, tiny.predictor)
    tokenizer = KronosTokenizer.from_arrays(tiny.tokenizer_config, tiny.tokenizer)
    (batch,) = seen[0]
    losses = []
    for known in range(16, 20):
        coarse, fine = tokenizer.encode(torch.tensor(batch.bars[:, : known + 1]), half=True)
        logits, context = predictor.decode_s1(coarse[:, :-1], fine[:, :-1], torch.tensor(batch.stamps[:, :known]))
        pairs = (logits, coarse), (predictor.decode_s2(context, coarse[:, -1:]), fine)
        losses.append([torch.nn.functional.cross_entropy(a[:, -1], b[:, -1]).item() for a, b in pairs])
    reported = record["stages"]["predictor"]["validation"][0]
    np.testing.assert_allclose([reported["coarse"], reported["fine"]], np.mean(losses, 0), rtol=1e-5)


def test_a_run_stopped_again_and_again_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    recipe = replace(NEW, coarse="sampled")
    train(SERIES, tmp_path / "whole", recipe)
    # Within a stage, between stages, between the best weights and the state, and between a checkpoint's files.
    stops = [(RunFolder, "save", 1), (loop, "_step", 4), (RunFolder, "save", 2), (loop, "_step", 4)]
    stops += [(RunFolder, "save", 2), (storage, "write_json", 2), (loop, "_step", 4), (RunFolder, "finish", 1)]
    for stop in stops:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            stop_at(patch, *stop)
            train(SERIES, tmp_path / "broken", recipe)
    train(SERIES, tmp_path / "broken", recipe)
    np.testing.assert_equal(weights(tmp_path / "broken"), weights(tmp_path / "whole"))


@pytest.mark.skipif(sys.platform == "win32", reason="has no SIGKILL")
def test_a_run_killed_in_the_middle_of_a_write_leaves_a_model_and_resumes(csv, tiny_folder, tmp_path, capsys):
    script = """
import os, sys
from kronos_rt.cli.main import main
from kronos_rt.model import storage
save, calls = storage.save_file, iter(range(100))
def dying(tensors, file, metadata):
    save(tensors, file, metadata)
    if file.name == "model.safetensors" and next(calls) == 5:
        os.truncate(file, 1000)
        os.kill(os.getpid(), 9)
storage.save_file = dying
main(sys.argv[1:])
"""
    output = tmp_path / "model"
    command = ["train", csv, "--from", str(tiny_folder), "--stage", "predictor", "--output", str(output)]
    command += ["--steps", "6", "--validate-every", "2", "--batch-tokens", "128", "--threads", "1"]
    assert subprocess.run([sys.executable, "-c", script, *command], capture_output=True).returncode == -signal.SIGKILL
    assert list(output.glob(".model*")) and load_checkpoint(output).context == 32
    assert main(command) == 0
    log = capsys.readouterr().err
    assert "predictor 4/6" in log and "predictor 2/6" not in log and not list(output.glob(".*"))


@pytest.mark.skipif(sys.platform == "win32", reason="has no limit on the size of files")
@pytest.mark.parametrize("failing", ["training.json", "model.safetensors", "resume.safetensors"])
def test_a_full_disk_is_one_line_and_the_run_resumes(failing, csv, tiny_folder, tmp_path, capsys):
    import resource

    def command(name):
        options = ["--steps", "2", "--batch-tokens", "128", "--threads", "1", "--output", str(tmp_path / name)]
        return main(["train", csv, "--from", str(tiny_folder), *options])

    assert command("whole") == 0
    capsys.readouterr()
    # A limit on the size of files makes a write fail halfway, as a full disk does. The state for resuming outgrows
    # the weights once it has the optimiser's moments.
    weights_size = (tiny_folder / "model.safetensors").stat().st_size
    limit = {"training.json": 100, "model.safetensors": weights_size // 2, "resume.safetensors": 2 * weights_size}
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit[failing], usual[1]))
    try:
        status = command("broken")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    (line,) = capsys.readouterr().err.splitlines()
    assert status == 2 and f"{failing} (" in line and "too large" in line and "same command" in line
    assert command("broken") == 0
    np.testing.assert_equal(weights(tmp_path / "broken"), weights(tmp_path / "whole"))


def test_a_zeroed_page_in_the_state_for_resuming_is_refused(tune, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(patch, loop, "_step", 1)
        train(SERIES, tmp_path, tune)
    file = tmp_path / "resume.safetensors"
    file.write_bytes(file.read_bytes()[:-4096] + bytes(4096))
    with pytest.raises(ModelError, match=r"resume\.safetensors is damaged \(its checksum"):
        train(SERIES, tmp_path, tune)


def test_another_run_is_not_resumed_or_overwritten(tune, tmp_path, monkeypatch):
    (tmp_path / ".DS_Store").touch()  # A folder that Finder has shown still counts as empty.
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(patch, loop, "_step", 3)
        train(SERIES, tmp_path, tune)
    with pytest.raises(OptionError, match="unfinished run that had `steps` 6"):
        train(SERIES, tmp_path, replace(tune, steps=7))
    with pytest.raises(OptionError, match="other bars"):
        train(to_series(BARS[1:]), tmp_path, tune)
    with FileLock(tmp_path / LOCK), pytest.raises(OptionError, match="Another run"):
        train(SERIES, tmp_path, tune)
    train(SERIES, tmp_path, tune)
    with pytest.raises(OptionError, match="finished run"):
        train(SERIES, tmp_path, tune)


def test_a_run_ends_well_where_an_open_file_cannot_be_deleted(tune, tmp_path, monkeypatch):
    """Windows refuses to delete the lock file while the run holds it."""
    unlink = Path.unlink

    def refusing(path, **options):
        if path.name == LOCK:
            raise PermissionError(13, "The file is being used by another process", str(path))
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", refusing)
    assert train(SERIES, tmp_path, replace(tune, steps=1))["finished"]
    with pytest.raises(OptionError, match="finished run"):  # so the lock was released
        train(SERIES, tmp_path, tune)


def test_an_unknown_option_is_named(tune, tmp_path):
    with pytest.raises(OptionError, match="unknown option `step`: did you mean `steps`"):
        Recipe(size="demo", step=5)
    with pytest.raises(OptionError, match="unknown option `devise`: did you mean `device`"):
        train(SERIES, tmp_path, tune, devise="cpu")
    with pytest.raises(OptionError, match=r"`steps` is not an option of train.*Recipe"):
        train(SERIES, tmp_path, tune, steps=5)
    assert not list(tmp_path.iterdir())


def test_a_folder_in_use_is_left_alone(tune, tiny_folder):
    before = sorted(tiny_folder.rglob("*"))
    with pytest.raises(OptionError, match="not empty"):
        train(SERIES, tiny_folder, tune)
    assert sorted(tiny_folder.rglob("*")) == before


def test_a_version_1_run_still_resumes(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "fixtures" / "run-v1", tmp_path / "run")
    record = json.loads((folder / "training.json").read_text())
    run = RunFolder(folder, {name: record[name] for name in ("recipe", "bars", "weights")})
    assert Recipe(**record["recipe"]).steps == 4
    predictor = Kronos(2, 2, 1, 8, 2, 8)
    optimiser = loop.make_optimiser(predictor, 1e-3, 0.01)
    with run.claim():
        run.restore(predictor, optimiser)
    assert run.stages["predictor"].step == 2 and optimiser.state[predictor.norm.weight]["step"] == 2

    (folder / "resume.safetensors").write_bytes(b"damaged")
    with pytest.raises(ModelError, match=r"resume\.safetensors is damaged"), run.claim():
        pass
    (folder / "training.json").write_text(json.dumps(record | {"version": 2}))
    with pytest.raises(ModelError, match="version 2"), run.claim():
        pass


def test_divergence_stops_the_run_and_leaves_the_best_model(tune, tiny_folder, tmp_path):
    with pytest.raises(ModelError, match=r"diverged: the predictor stage's .* is (nan|inf) at step \d.*learning_rate"):
        train(SERIES, tmp_path, replace(tune, stage="predictor", learning_rate=1e30))
    np.testing.assert_equal(weights(tmp_path), weights(tiny_folder))


@pytest.mark.parametrize(
    "options, cause",
    [
        ("", "either --size"),
        ("--size demo --from demo", "either --size"),
        ("--size huge", "--size must be one of"),
        ("--size demo --stage predictor", "needs a trained tokenizer"),
        ("--from demo --code-steps 5", "--code-steps applies only"),
        ("--from demo --tokenizer-steps 5", "Set --stage both"),
        ("--from demo --steps 0", "--steps must be a whole number"),
        ("--from demo --learning-rate nan", "--learning-rate must be a positive"),
        ("--from demo --validate-from soon", "--validate-from must be written like"),
        ("--from demo --lookback 500 --horizon 20", "exceed the --context of 512"),
        ("--from demo --until 2024-01-03", "Too little data"),
        ("--from demo --device cuda:99", "There is no cuda:99"),
        ("--from demo --device tpu", "--device must be"),
        ("--from ./gone", "There is no model"),
    ],
)
def test_a_bad_command_says_why_and_writes_nothing(options, cause, csv, tmp_path, capsys):
    assert main(["train", csv, "--output", str(tmp_path / "model"), *options.split()]) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "model").exists()


def train_the_reference(checkpoint, stage, batches, peak_rate):
    """The weights after the manual's recipe, written out plainly on the authors' modules, on the CPU."""
    predictor, tokenizer = reference_modules(checkpoint)
    module = unrotated_and_causal(predictor) if stage == "predictor" else tokenizer.train()
    groups = [{"params": [weight], "weight_decay": 0.01 if weight.ndim > 1 else 0} for weight in module.parameters()]
    optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for step, batch in enumerate(batches):
        bars, stamps = torch.tensor(batch.bars), torch.tensor(batch.stamps)
        if stage == "predictor":
            coarse, fine = tokenizer.encode(bars, half=True)
            inputs = coarse[:, :-1], fine[:, :-1], stamps[:, :-1]
            logits = predictor(*inputs, use_teacher_forcing=True, s1_targets=coarse[:, 1:])
            scored = [part[:, batch.lookback - 1 :] for part in logits]
            loss = predictor.head.compute_loss(*scored, coarse[:, batch.lookback :], fine[:, batch.lookback :])[0]
        else:
            (from_coarse, from_all), bsq, _, _ = tokenizer(bars)
            loss = (F.mse_loss(from_coarse, bars) + F.mse_loss(from_all, bars) + bsq) / 2
        warm_up = min((step + 1) / (0.05 * len(batches)), 1)
        cosine = (1 + math.cos(math.pi * step / len(batches))) / 2
        for group in optimiser.param_groups:
            group["lr"] = peak_rate * warm_up * (0.02 + 0.98 * cosine)
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1)
        optimiser.step()
    return {name: weight.detach().numpy() for name, weight in module.named_parameters()}


NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
@pytest.mark.parametrize("stage, peak_rate", [("predictor", 3e-4), ("tokenizer", 1e-4)])
def test_training_moves_the_weights_as_a_plain_loop_does(stage, peak_rate, device, tune, tiny, tmp_path, monkeypatch):
    batches, take_step = [], loop._step

    def recording(stage, optimiser, batch, progress):
        batches.append(batch)
        return take_step(stage, optimiser, batch, progress)

    monkeypatch.setattr(loop, "_step", recording)
    steps = 24  # enough for the first step to be part of the warm-up
    recipe = replace(tune, stage=stage, steps=steps, validate_every=steps, precision="float32")
    if stage == "tokenizer":
        recipe = replace(recipe, tokenizer_steps=steps)
    train(SERIES, tmp_path, recipe, device=device)
    assert len(batches) == steps

    # The error is measured against the distance that training moved the weights, so doing nothing scores 1.
    expected = train_the_reference(tiny, stage, batches, peak_rate)
    start, trained = getattr(tiny, stage), weights(tmp_path)[stage]
    moved = np.concatenate([(expected[name] - start[name]).ravel() for name in expected])
    error = np.concatenate([(expected[name] - trained[name]).ravel() for name in expected])
    tolerance = 2e-4 if device == "cpu" else 1e-2  # a GPU adds in another order, which can change a token
    assert np.linalg.norm(error) < tolerance * np.linalg.norm(moved)
