"""The rule on which draws rounding can change, and the comparisons of the tests that rest on it."""

import numpy as np
import pytest
import torch

from kronos_export.draws import possible_tokens
from kronos_kernels.reference import ReferenceKernels
from kronos_rt.engine.job import Sampling
from tests.engine.windows import uniforms, window
from tests.export.equality import SAMPLINGS, ForecastJob, assert_same_paths, assert_same_rollouts

ORDER = np.random.default_rng(1).permutation(32).astype(np.int32)


def reference_draws(logits, numbers, sampling):
    arguments = logits[None, :, None], np.stack([numbers, numbers], -1)[None], sampling.settings()
    tensors = [torch.tensor(array, dtype=torch.float32) for array in arguments]
    return ReferenceKernels().sample(*tensors, torch.tensor(ORDER)).numpy().ravel()


@pytest.mark.parametrize("sampling", [*SAMPLINGS, Sampling(top_k=100), Sampling(top_p=1e-6)], ids=str)
def test_every_draw_from_nearby_logits_is_possible_and_few_others_are(sampling):
    rng = np.random.default_rng(0)
    logits, numbers = rng.normal(0, 2, (2000, 32)).astype(np.float32), rng.random(2000, np.float32)
    numbers[:2] = 0, 1 - 2**-24
    possible = possible_tokens(logits, numbers, sampling, ORDER, tolerance=0.02)
    drawn = np.zeros_like(possible)
    for _ in range(20):
        drawn[np.arange(2000), reference_draws(logits + rng.choice([-0.02, 0.02], logits.shape), numbers, sampling)] = 1
    assert (drawn.sum(-1) > 1).any() and possible[drawn].all()
    assert (possible_tokens(logits, numbers, sampling, ORDER, tolerance=1e-5).sum(-1) == 1).mean() > 0.995


@pytest.mark.parametrize(
    ("probabilities", "number", "sampling", "expected"),
    [
        ([0.25, 0.25, 0.5], 0.499, Sampling(), [1]),
        ([0.25, 0.25, 0.5], 0.499_999, Sampling(), [1, 2]),
        ([0.4, 0.2, 0.4], 0.1, Sampling(0), [0, 2]),
        ([0.41, 0.19, 0.4], 0.9, Sampling(0), [0]),
        ([0.6, 0.3, 0.1], 0.99, Sampling(top_p=0.899), [1]),
        ([0.6, 0.3, 0.1], 0.99, Sampling(top_p=0.9), [1, 2]),
    ],
)
def test_draws_at_and_beside_a_boundary(probabilities, number, sampling, expected):
    possible = possible_tokens(np.log(probabilities), np.array(number), sampling, np.arange(3), tolerance=1e-5)
    assert np.flatnonzero(possible).tolist() == expected


@pytest.fixture
def job():
    return ForecastJob([window(20, 4)], uniforms(1, 20, 4), Sampling())


def with_number(job, number):
    """The job with another random number for the coarse subtoken of path 7 at step 2."""
    numbers = job.uniforms.copy()
    numbers[0, 7, 2, 0] = number
    return job._replace(uniforms=numbers)


@pytest.mark.parametrize("distance", [1e-6, 2e-4])
def test_a_path_may_differ_only_from_a_draw_within_rounding_of_a_boundary(cpu_engine, job, distance):
    _, logits, _, _ = cpu_engine.score(job.windows[0], cpu_engine.forecast(*job).tokens[0])
    order = cpu_engine.token_order.coarse
    weights = np.exp(logits[7, 2, order].astype(np.float64))
    boundary = weights[: weights.argmax()].sum() / weights.sum()
    job = with_number(job, boundary + distance)
    ours, theirs = cpu_engine.forecast(*with_number(job, boundary - 1e-6)), cpu_engine.forecast(*job)
    assert (ours.tokens[0, 7, 2, 0], theirs.tokens[0, 7, 2, 0]) == (
        order[weights.argmax() - 1],
        order[weights.argmax()],
    )
    if distance == 1e-6:
        assert_same_rollouts(ours, theirs, cpu_engine, job)
        assert_same_paths(ours.bars, theirs.bars, cpu_engine, job)
    else:
        with pytest.raises(AssertionError, match="rounding can't explain"):
            assert_same_rollouts(ours, theirs, cpu_engine, job)
        with pytest.raises(AssertionError, match="path 7 of series 0 differs from step 2"):
            assert_same_paths(ours.bars, theirs.bars, cpu_engine, job)


@pytest.mark.parametrize("error", [1e-3, np.nan])
def test_one_wrong_number_in_one_path_fails(cpu_engine, job, error):
    ours, theirs = cpu_engine.forecast(*job), cpu_engine.forecast(*job)
    ours.bars[0, 7, 3, 0] += error
    with pytest.raises(AssertionError, match="path"):
        assert_same_rollouts(ours, theirs, cpu_engine, job)
    with pytest.raises(AssertionError, match="path"):
        assert_same_paths(ours.bars, theirs.bars, cpu_engine, job)
