"""Our PyTorch modules against the reference's, on the same weights."""

import json
from dataclasses import asdict, replace

import model as reference
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from kronos_rt.errors import ModelError, OptionError
from kronos_rt.model.checkpoint import load_checkpoint, random_checkpoint
from kronos_rt.model.config import CALENDAR, SIZES
from kronos_rt.model.predictor import Kronos
from kronos_rt.model.tokenizer import KronosTokenizer
from tests.oracle import TINY, reference_modules, unrotated_and_causal

FIXED_CALENDAR = TINY._replace(predictor=replace(TINY.predictor, learn_te=False))
HEAD_52 = TINY._replace(predictor=replace(TINY.predictor, d_model=104, n_heads=2))


def our_modules(checkpoint):
    return (
        Kronos.from_arrays(checkpoint.predictor_config, checkpoint.predictor),
        KronosTokenizer.from_arrays(checkpoint.tokenizer_config, checkpoint.tokenizer),
    )


def inputs(time=21):
    torch.manual_seed(0)
    stamp = torch.stack([torch.randint(rows, (3, time)) for rows in CALENDAR.values()], -1).float()
    return torch.randint(1024, (3, time)), torch.randint(1024, (3, time)), stamp


def assert_same_gradients(ours, theirs):
    expected = {name: weight.grad for name, weight in theirs.named_parameters()}
    assert_close({name: weight.grad for name, weight in ours.named_parameters()}, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("size", [TINY, FIXED_CALENDAR, HEAD_52], ids=["tiny", "fixed calendar", "head 52"])
@pytest.mark.parametrize("time", [1, 21])
def test_inference_logits_match(size, time):
    checkpoint = random_checkpoint(size)
    ours, theirs = our_modules(checkpoint)[0], reference_modules(checkpoint)[0]
    coarse, fine, stamp = inputs(time)
    for stamps in (stamp, None):
        assert_close(ours.decode_s1(coarse, fine, stamps), theirs.decode_s1(coarse, fine, stamps), rtol=0, atol=2e-5)
    context = theirs.decode_s1(coarse, fine, stamp)[1]
    assert_close(ours.decode_s2(context, coarse[:, :1]), theirs.decode_s2(context, coarse[:, :1]), rtol=0, atol=2e-5)


@pytest.mark.parametrize("half", [False, True])
def test_tokens_and_rebuilt_bars_match(tiny, half):
    ours, theirs = our_modules(tiny)[1], reference_modules(tiny)[1]
    bars = torch.randn(3, 40, 6, generator=torch.Generator().manual_seed(0))
    tokens = theirs.encode(bars, half=half)
    assert_close(ours.encode(bars, half=half), tokens)
    assert_close(ours.decode(tokens, half=half), theirs.decode(tokens, half=half))


def test_tokenizer_loss_and_gradients_match(tiny):
    ours, theirs = our_modules(tiny)[1].train(), reference_modules(tiny)[1].train()
    bars = torch.randn(3, 40, 6, generator=torch.Generator().manual_seed(0))
    expected = (coarse, fine), bsq, _, _ = theirs(bars)
    assert_close(ours(bars), expected)
    parts = F.mse_loss(coarse, bars), F.mse_loss(fine, bars), bsq
    loss = ours.loss(bars)
    assert_close(tuple(loss), (sum(parts) / 2, *parts))
    loss.total.backward()
    (sum(parts) / 2).backward()
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("time, lookback", [(21, 1), (21, 13), (21, 20), (300, 30)])
def test_predictor_loss_and_gradients_match(tiny, time, lookback):
    ours, theirs = our_modules(tiny)[0].train(), unrotated_and_causal(reference_modules(tiny)[0])
    coarse, fine, stamp = inputs(time)
    arguments = coarse[:, :-1], fine[:, :-1], stamp[:, :-1], None, True, coarse[:, 1:]
    logits = theirs(*arguments)
    assert_close(ours(*arguments), logits, rtol=0, atol=2e-5)
    scored = [part[:, lookback - 1 :] for part in logits]
    expected = theirs.head.compute_loss(*scored, coarse[:, lookback:], fine[:, lookback:])
    loss = ours.loss(coarse, fine, stamp, lookback)
    assert_close(tuple(loss), expected)
    loss.total.backward()
    expected[0].backward()
    assert_same_gradients(ours, theirs)


def test_the_fine_head_can_be_fed_the_models_own_choice(tiny):
    ours = our_modules(tiny)[0]
    coarse, fine, stamp = inputs()
    with torch.no_grad():
        ours.head.proj_s1.bias[77] = 100
        logits = ours.decode_s2(ours.decode_s1(coarse, fine, stamp)[1], torch.full_like(coarse, 77))
        assert_close(ours(coarse, fine, stamp)[1], logits)
        expected = F.cross_entropy(logits[:, :-1].flatten(0, 1), fine[:, 1:].flatten())
        assert_close(ours.loss(coarse, fine, stamp, sampled=True).fine, expected)
        assert ours.loss(coarse, fine, stamp).fine != expected


@pytest.mark.parametrize("training", [False, True])
def test_the_fine_head_is_causal_and_trains_on_what_inference_computes(tiny, training):
    ours, theirs = our_modules(tiny)[0].train(training), reference_modules(tiny)[0]
    coarse, fine, stamp = inputs()
    logits = ours(coarse[:, :-1], fine[:, :-1], stamp[:, :-1], None, True, coarse[:, 1:])[1]
    for known in (1, 7, 20):
        context = theirs.decode_s1(coarse[:, :known], fine[:, :known], stamp[:, :known])[1]
        expected = theirs.decode_s2(context, coarse[:, known, None])[:, -1]
        assert_close(logits[:, known - 1], expected, rtol=0, atol=2e-5)


def test_autocast_leaves_tokens_alone(tiny):
    tokenizer = our_modules(tiny)[1]
    bars = torch.randn(8, 100, 6, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu", torch.bfloat16):
        mixed = tokenizer.encode(bars)
    assert_close(mixed, tokenizer.encode(bars))


@pytest.mark.parametrize("size", [TINY, FIXED_CALENDAR], ids=["tiny", "fixed calendar"])
def test_the_format_is_strict_in_both_directions(size, tmp_path):
    for ours, theirs, config in (
        (Kronos, reference.Kronos, size.predictor),
        (KronosTokenizer, reference.KronosTokenizer, size.tokenizer),
    ):
        there, here = tmp_path / "theirs" / ours.__name__, tmp_path / "ours" / ours.__name__
        original = theirs(**asdict(config))
        original.save_pretrained(there)
        loaded = ours.from_pretrained(there)
        assert not loaded.training and not loaded.is_demo
        assert_close(loaded.state_dict(), original.state_dict(), rtol=0, atol=0)

        fresh = ours(*asdict(config).values())
        fresh.save_pretrained(here)
        assert_close(theirs.from_pretrained(str(here), strict=True).state_dict(), fresh.state_dict(), rtol=0, atol=0)
        assert json.loads((here / "config.json").read_text()) == json.loads((there / "config.json").read_text())
        assert_close(dict(fresh.named_buffers()), {k: v for k, v in original.named_buffers() if "codebook" not in k})
    assert load_checkpoint(tmp_path / "theirs/Kronos", tmp_path / "ours/KronosTokenizer").context == 512


def test_fixed_calendar_tables_match():
    config = FIXED_CALENDAR.predictor
    ours, theirs = Kronos(**asdict(config)).time_emb, reference.module.TemporalEmbedding(config.d_model, False)
    assert_close(ours.state_dict(), theirs.state_dict())
    assert not any(weight.requires_grad for weight in ours.parameters())


def test_shapes_are_the_references_at_head_size_52():
    config = replace(SIZES["base"].predictor, n_layers=1)
    state = reference.Kronos(**asdict(config)).state_dict()
    assert {name: tuple(tensor.shape) for name, tensor in state.items()} == config.shapes()


def test_a_models_folder_gives_its_tokenizer_and_leaves_the_seed_alone(tiny, tiny_folder):
    before = torch.get_rng_state()
    tokenizer = KronosTokenizer.from_pretrained(tiny_folder)
    assert_close(tokenizer.to_arrays(), dict(tiny.tokenizer), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_tokenizer_is_not_saved_over_a_predictor(tiny, tmp_path):
    predictor, tokenizer = our_modules(tiny)
    predictor.save_pretrained(tmp_path)
    predictor.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="another kind of model"):
        tokenizer.save_pretrained(tmp_path)
    assert Kronos.from_pretrained(tmp_path).config == tiny.predictor_config


def test_a_padding_mask_is_refused_not_ignored(tiny):
    coarse, fine, stamp = inputs()
    with pytest.raises(OptionError, match="padding_mask"):
        our_modules(tiny)[0](coarse, fine, stamp, torch.zeros_like(coarse))
