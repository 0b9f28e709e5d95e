"""The order in which the vocabularies are sampled."""

import numpy as np
import pytest
import torch
from scipy import stats

from kronos_rt.backends.opening import open_engine
from kronos_rt.engine.job import Sampling
from kronos_rt.engine.token_order import token_order
from kronos_rt.model.checkpoint import load_checkpoint, random_checkpoint
from kronos_rt.model.config import PredictorConfig, TokenizerConfig
from tests.engine.windows import window
from tests.oracle import reference_modules

# Subtokens of the least and of a large size, and a decoder of no blocks.
UNEVEN = PredictorConfig(1, 11, 1, 8, 2, 8), TokenizerConfig(6, 8, 2, 8, 1, 1, s1_bits=1, s2_bits=11), 16


@pytest.mark.parametrize("name", ["tiny", "demo"])
def test_coarse_subtokens_are_in_the_order_of_the_references_closes_in_float64(tiny, name):
    checkpoint = tiny if name == "tiny" else load_checkpoint(name)
    tokenizer = reference_modules(checkpoint)[1].double()
    bits = (torch.arange(1024)[:, None, None] >> torch.arange(10) & 1).double()
    x = tokenizer.post_quant_embed_pre((2 * bits - 1) / 20**0.5)
    for block in tokenizer.decoder:
        for norm in (block.norm1, block.norm2):  # The reference's own forward rounds to float32.
            norm.forward = lambda x, norm=norm: norm._norm(x) * norm.weight
        x = block(x)
    np.testing.assert_array_equal(token_order(checkpoint).coarse, tokenizer.head(x)[:, 0, 3].argsort())


def test_fine_subtokens_rise_with_the_close(tiny):
    coarse = torch.randint(1024, (16, 1), generator=torch.Generator().manual_seed(0))
    tokens = coarse + (torch.tensor(token_order(tiny).fine).long() << 10)
    with torch.no_grad():
        closes = reference_modules(tiny)[1].decode(tokens.reshape(-1, 1))[:, 0, 3].reshape(16, -1).mean(0)
    assert stats.spearmanr(np.arange(1024), closes).statistic > 0.8


def test_each_order_holds_every_id_once():
    for ids, size in zip(token_order(random_checkpoint(UNEVEN)), (2, 2048), strict=True):
        assert ids.dtype == np.int32 and sorted(ids) == list(range(size))


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_higher_number_draws_a_higher_close(backend):
    engine = open_engine("demo", backend=backend, device="cpu", threads=1)
    uniforms = np.full((1, 50, 1, 2), 0.5, np.float32)
    uniforms[0, :, 0, 0] = np.linspace(0.01, 0.99, 50)
    closes = engine.forecast([window(64, 1)], uniforms, Sampling()).bars[0, :, 0, 3]
    assert np.corrcoef(stats.norm.ppf(uniforms[0, :, 0, 0]), closes)[0, 1] > 0.9
