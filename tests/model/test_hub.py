"""Aliases and hub ids, against a hand-made cache with the hub's client offline. test_download.py has the network."""

import shutil
from dataclasses import replace

import huggingface_hub
import numpy as np
import pytest

from kronos_rt.errors import ModelError
from kronos_rt.model import hub
from kronos_rt.model.checkpoint import load_checkpoint, random_checkpoint, save_checkpoint
from kronos_rt.model.predictor import Kronos
from kronos_rt.model.storage import write_module
from kronos_rt.model.tokenizer import KronosTokenizer
from tests.oracle import TINY

MAIN, OLD = "a" * 40, "b" * 40


@pytest.fixture(scope="module")
def old():
    return random_checkpoint(TINY._replace(tokenizer=replace(TINY.tokenizer, group_size=5)), seed=1)


@pytest.fixture(autouse=True)
def cache(tiny, old, tmp_path, monkeypatch):
    """Small at two revisions, mini, both tokenizers, and someone's fine-tuned model."""
    cache = tmp_path / "cache"

    def snapshot(repo, commit=MAIN):
        root = cache / f"models--{repo.replace('/', '--')}"
        (root / "refs").mkdir(parents=True, exist_ok=True)
        (root / "refs" / "main").write_text(MAIN)
        return root / "snapshots" / commit

    write_module(snapshot("NeoQuasar/Kronos-small"), tiny.predictor_config, tiny.predictor)
    write_module(snapshot("NeoQuasar/Kronos-small", OLD), old.predictor_config, old.predictor)
    write_module(snapshot("NeoQuasar/Kronos-mini"), old.predictor_config, old.predictor)
    write_module(snapshot("NeoQuasar/Kronos-Tokenizer-base"), tiny.tokenizer_config, tiny.tokenizer)
    write_module(snapshot("NeoQuasar/Kronos-Tokenizer-2k"), old.tokenizer_config, old.tokenizer)
    save_checkpoint(old, snapshot("someone/tuned"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    return cache


def holds(loaded, predictor, tokenizer):
    return np.array_equal(loaded.predictor["norm.weight"], predictor.predictor["norm.weight"]) and np.array_equal(
        loaded.tokenizer["embed.bias"], tokenizer.tokenizer["embed.bias"]
    )


@pytest.mark.parametrize("name", ["kronos-small", "Kronos-small", "NeoQuasar/Kronos-small"])
def test_a_published_model_gets_its_tokenizer_and_context(name, tiny):
    loaded = load_checkpoint(name)
    assert holds(loaded, tiny, tiny) and loaded.context == 512 and not loaded.is_demo


def test_mini_gets_the_other_tokenizer_and_refuses_smalls(old):
    loaded = load_checkpoint("kronos-mini")
    assert holds(loaded, old, old) and loaded.context == 2048
    with pytest.raises(ModelError, match="needs NeoQuasar/Kronos-Tokenizer-2k"):
        load_checkpoint("kronos-mini", "NeoQuasar/Kronos-Tokenizer-base")


def test_a_revision_is_the_predictors_alone(tiny, old):
    assert holds(load_checkpoint("kronos-small", revision=OLD), old, tiny)
    assert holds(load_checkpoint(f"kronos-small@{OLD}", f"NeoQuasar/Kronos-Tokenizer-base@{MAIN}"), old, tiny)
    with pytest.raises(ModelError, match=f"Tokenizer-base at {OLD}"):
        load_checkpoint("kronos-small", f"NeoQuasar/Kronos-Tokenizer-base@{OLD}")


def test_a_trained_folder_works_from_the_hub_too(old):
    loaded = load_checkpoint("someone/tuned")
    assert holds(loaded, old, old) and loaded.context == 32


def test_a_model_that_cannot_be_had_is_an_error_not_the_demo(cache):
    with pytest.raises(ModelError, match=r"Can't download NeoQuasar/Kronos-base.*local folder"):
        load_checkpoint("kronos-base")
    shutil.rmtree(cache / "models--NeoQuasar--Kronos-Tokenizer-base")
    with pytest.raises(ModelError, match="Can't download NeoQuasar/Kronos-Tokenizer-base"):
        load_checkpoint("kronos-small")


def test_an_interrupted_download_is_named(cache):
    (cache / "models--NeoQuasar--Kronos-small" / "snapshots" / MAIN / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="Kronos-small"):
        load_checkpoint("kronos-small")


@pytest.mark.parametrize("name", ["", "small", "./gone", "cache/gone", "a/b/c", "cache/../nothing"])
def test_a_mistyped_path_never_reaches_the_hub(name, monkeypatch):
    monkeypatch.setattr(hub, "fetch", lambda *_, **__: pytest.fail("asked the hub"))
    with pytest.raises(ModelError, match="There is no model"):
        load_checkpoint(name)


def test_from_pretrained_takes_the_hubs_options(cache, old, tmp_path):
    options = {"cache_dir": cache.rename(tmp_path / "moved"), "local_files_only": True, "token": False}
    predictor = Kronos.from_pretrained("NeoQuasar/Kronos-small", revision=OLD, **options)
    np.testing.assert_equal(predictor.to_arrays(), dict(old.predictor))
    tokenizer = KronosTokenizer.from_pretrained("NeoQuasar/Kronos-Tokenizer-2k", **options)
    np.testing.assert_equal(tokenizer.to_arrays(), dict(old.tokenizer))
    assert not predictor.is_demo and Kronos.from_pretrained("demo").is_demo
