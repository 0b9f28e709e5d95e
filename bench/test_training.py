"""A training step of our modules beside the reference's: the same weights, windows, loss and optimiser.

Tokens a second are in each benchmark's `extra_info`, and are 1,024 divided by its time.
"""

from itertools import product

import pytest
import torch
from torch.nn import functional as F

from kronos_rt.model.checkpoint import random_checkpoint
from kronos_rt.model.predictor import Kronos
from kronos_rt.model.tokenizer import KronosTokenizer
from kronos_rt.training.loop import make_optimiser
from tests.oracle import reference_modules

TOKENS = 1024


def our_losses(checkpoint, bars, stamps, mixed=False):
    predictor = Kronos.from_arrays(checkpoint.predictor_config, checkpoint.predictor)
    tokenizer = KronosTokenizer.from_arrays(checkpoint.tokenizer_config, checkpoint.tokenizer)

    def predictor_loss():
        with torch.no_grad():
            coarse, fine = tokenizer.encode(bars, half=True)
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            return predictor.loss(coarse, fine, stamps).total

    return {
        "tokenizer": (tokenizer, lambda: tokenizer.loss(bars).total),
        "predictor": (predictor, predictor_loss),
    }


def our_mixed_losses(*inputs):
    return our_losses(*inputs, mixed=True)


def reference_losses(checkpoint, bars, stamps):
    predictor, tokenizer = reference_modules(checkpoint)

    def tokenizer_loss():
        (coarse, fine), bsq, _, _ = tokenizer(bars)
        return (F.mse_loss(coarse, bars) + F.mse_loss(fine, bars) + bsq) / 2

    def predictor_loss():
        with torch.no_grad():
            coarse, fine = tokenizer.encode(bars, half=True)
        logits = predictor(
            coarse[:, :-1], fine[:, :-1], stamps[:, :-1], use_teacher_forcing=True, s1_targets=coarse[:, 1:]
        )
        return predictor.head.compute_loss(*logits, coarse[:, 1:], fine[:, 1:])[0]

    return {"tokenizer": (tokenizer, tokenizer_loss), "predictor": (predictor, predictor_loss)}


@pytest.mark.parametrize(
    "stage, losses",
    [*product(["tokenizer", "predictor"], [reference_losses, our_losses]), ("predictor", our_mixed_losses)],
)
@pytest.mark.parametrize("size, length, rounds", [("demo", 64, 20), ("demo", 512, 20), ("small", 512, 4)])
def test_training_step(benchmark, size, length, rounds, stage, losses):
    torch.manual_seed(0)
    bars = torch.randn(TOKENS // length, length, 6)
    module, loss = losses(random_checkpoint(size), bars, torch.randint(7, (*bars.shape[:2], 5)))[stage]
    optimiser = make_optimiser(module.train(), 1e-4, 0.01)

    def step():
        optimiser.zero_grad()
        value = loss()
        value.backward()
        optimiser.step()
        return value

    benchmark.group = f"train {size}'s {stage}, {TOKENS} bars in windows of {length}"
    assert benchmark.pedantic(step, rounds=rounds, warmup_rounds=1).isfinite()
    if benchmark.stats:
        benchmark.extra_info["tokens a second"] = round(TOKENS / benchmark.stats["median"])
