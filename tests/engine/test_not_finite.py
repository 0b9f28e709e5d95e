"""Logits and bars that are not finite are an error on every backend."""

from dataclasses import replace

import numpy as np
import pytest

from kronos_rt.backends.opening import open_engine
from kronos_rt.engine.job import Sampling
from kronos_rt.errors import BackendError
from tests.engine.windows import overflowing, uniforms, window


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("head", ["head.proj_s1", "head.proj_s2"])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0), Sampling(top_p=0.9)], ids=str)
def test_logits_that_overflow(tiny, backend, head, sampling):
    engine = open_engine(overflowing(tiny, head), backend=backend, device="cpu", threads=1)
    with pytest.raises(BackendError, match="logits that are not finite"):
        engine.forecast([window(20, 3)], uniforms(1, 4, 3), sampling)


def test_bars_that_overflow(tiny):
    weight = np.full_like(tiny.tokenizer["head.weight"], 3e38)
    engine = open_engine(replace(tiny, tokenizer={**tiny.tokenizer, "head.weight": weight}), backend="cpu", threads=1)
    with pytest.raises(BackendError, match="bars that are not finite"):
        engine.forecast([window(20, 3)], uniforms(1, 4, 3), Sampling())
