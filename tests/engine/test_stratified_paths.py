"""One stratified path, taken alone over many seeds, has the distribution that the reference samples from."""

import numpy as np
import pytest
from scipy import stats

from kronos_rt.backends.opening import open_engine
from kronos_rt.engine.job import Sampling, draw_uniforms
from tests.engine.test_parity import fits
from tests.engine.windows import reference_score, window

SEEDS = 6000


@pytest.mark.parametrize("sampling", [Sampling(0.25), Sampling(0.3, top_p=0.6), Sampling(1.3, top_k=4)], ids=str)
@pytest.mark.parametrize(("backend", "paths", "path"), [("cpu", 32, 0), ("cpu", 10, 9), ("cpu", 7, 6), ("torch", 4, 2)])
def test_each_draw_given_the_ones_before(tiny, backend, paths, path, sampling):
    engine, history = open_engine(tiny, backend=backend, device="cpu", threads=1), window(9, 2)
    uniforms = np.stack([draw_uniforms(seed, 0, 0, paths, 2)[path] for seed in range(SEEDS)])
    tokens = engine.forecast([history], uniforms[None], sampling).tokens[0]
    history_tokens = engine.score(history, tokens[:1])[0]
    # The first coarse subtoken, the first fine one and the second coarse one are each tested among the paths that share
    # the commonest draws before it.
    for step, subtoken in [(0, 0), (0, 1), (1, 0)]:
        drawn = tokens[:, step, subtoken]
        logits = reference_score(tiny, history, history_tokens, tokens[:1])[1 + subtoken][0, step]
        assert len(drawn) >= 100
        assert fits(drawn, logits, sampling) > 1e-4
        tokens = tokens[drawn == stats.mode(drawn).mode]
