"""A script written for the reference gets the same numbers from `kronos_rt.compat`."""

import model as reference
import numpy as np
import pandas as pd
import pytest
import torch
from model import kronos as reference_functions
from scipy import stats

from kronos_rt import compat
from kronos_rt.errors import KronosError, ModelError
from kronos_rt.model.checkpoint import load_checkpoint
from tests.oracle import COLUMNS, reference_modules, reference_predictor, synthetic_bars

SMALL_REVISION = "901c26c1332695a2a8f243eb2f37243a37bea320"
TOKENIZER_REVISION = "0e0117387f39004a9016484a186a908917e22426"
GREEDY = {"top_k": 1, "verbose": False}


def inputs(lookback, horizon, seed=0, columns=COLUMNS):
    bars = synthetic_bars(lookback + horizon, seed, freq="5min")
    return bars[:lookback][columns], bars["timestamp"][:lookback], bars["timestamp"][lookback:], horizon


def assert_same(ours, theirs):
    """To 1e-5 of each column's size, since a volume near 0 is the difference of two large numbers."""
    pd.testing.assert_frame_equal(ours * 0, theirs * 0)
    assert ((ours - theirs).abs() <= 1e-5 * theirs.abs().max()).all(axis=None)


@pytest.fixture
def predictor(tiny_folder):
    modules = compat.Kronos.from_pretrained(tiny_folder), compat.KronosTokenizer.from_pretrained(tiny_folder)
    return compat.KronosPredictor(*modules, device="cpu", max_context=32)


@pytest.mark.parametrize("columns", [COLUMNS, COLUMNS[:5], COLUMNS[:4], [*COLUMNS[:4], "amount"]], ids=len)
@pytest.mark.parametrize(("lookback", "horizon"), [(1, 3), (20, 5), (30, 8), (90, 2), (8, 32)])
def test_one_script_runs_on_both(tiny_folder, lookback, horizon, columns):
    def script(package):
        tokenizer = package.KronosTokenizer.from_pretrained(str(tiny_folder / "tokenizer")).to("cpu").eval()
        model = package.Kronos.from_pretrained(str(tiny_folder)).to("cpu").eval()
        predictor = package.KronosPredictor(model, tokenizer, device="cpu", max_context=32)
        df, x, y, _ = inputs(lookback, horizon, columns=columns)
        return predictor.predict(df=df, x_timestamp=x, y_timestamp=y, pred_len=horizon, T=1.0, sample_count=2, **GREEDY)

    assert_same(script(compat), script(reference))


def test_the_demo_model_agrees_and_says_what_it_is(caplog):
    modules = compat.Kronos.from_pretrained("demo"), compat.KronosTokenizer.from_pretrained("demo")
    ours = compat.KronosPredictor(*modules, device="cpu").predict(*inputs(508, 6), **GREEDY)
    theirs = reference_predictor(load_checkpoint("demo")).predict(*inputs(508, 6), **GREEDY)
    assert_same(ours, theirs)
    assert "demonstration" in caplog.text and "demonstration" in ours.attrs["note"]


def test_reference_modules_an_index_and_uneven_batches(tiny):
    theirs = reference_predictor(tiny)
    ours = compat.KronosPredictor(theirs.model, theirs.tokenizer, device="cpu", max_context=32)
    frames, pasts, futures, _ = zip(*(inputs(length, 4, length) for length in (12, 40, 31)), strict=True)
    pasts, futures = ([times.dt.tz_localize("Asia/Tokyo") for times in part] for part in (pasts, futures))
    results = ours.predict_batch(
        frames, [*map(pd.DatetimeIndex, pasts)], [*map(pd.DatetimeIndex, futures)], 4, **GREEDY
    )
    for result, *one in zip(results, frames, pasts, futures, strict=True):
        assert_same(result, theirs.predict(*one, 4, **GREEDY))
    pd.testing.assert_frame_equal(compat.calc_time_stamps(futures[0]), reference_functions.calc_time_stamps(futures[0]))


@pytest.mark.parametrize(("lookback", "horizon"), [(10, 4), (31, 4), (3, 32)])
def test_the_lower_functions_return_the_decoded_history_too(tiny, lookback, horizon):
    model, tokenizer = reference_modules(tiny)
    generator = torch.Generator().manual_seed(0)
    x = 2 * torch.randn(2, lookback, 6, generator=generator)
    stamps = torch.randint(7, (2, lookback + horizon, 5), generator=generator).float().split([lookback, horizon], 1)
    ours, theirs = (
        module.auto_regressive_inference(tokenizer, model, x, *stamps, 32, horizon, clip=3, top_k=1)
        for module in (compat, reference_functions)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)
    predictor = compat.KronosPredictor(model, tokenizer, "cpu", 32, clip=3)
    generated = predictor.generate(x.numpy(), *(part.numpy() for part in stamps), horizon, 1, 1, 1, 5, False)
    np.testing.assert_array_equal(generated, ours[:, -horizon:])


def test_calls_differ_and_the_torch_seed_repeats_them(predictor):
    def twice():
        torch.manual_seed(7)
        return [predictor.predict(*inputs(20, 3), verbose=False) for _ in range(2)]

    (first, second), again = twice(), twice()
    assert not first.equals(second) and first.equals(again[0]) and second.equals(again[1])


def test_sampled_forecasts_have_the_reference_distribution(tiny, predictor):
    def closes(source, temperature):
        torch.manual_seed(0)
        frames = source.predict_batch(*([part] * 600 for part in inputs(6, 2)[:3]), 2, T=temperature, verbose=False)
        return np.array([frame["close"].iloc[-1] for frame in frames]).round(3)

    theirs = closes(reference_predictor(tiny), 0.3)
    assert stats.ks_2samp(closes(predictor, 0.3), theirs).pvalue > 1e-3
    assert stats.ks_2samp(closes(predictor, 0.01), theirs).pvalue < 1e-3


def test_changed_weights_are_noticed(tiny, predictor):
    theirs = reference_predictor(tiny)
    predictor.predict(*inputs(20, 3), **GREEDY)
    for one in (predictor, theirs):
        one.tokenizer.head.bias.data[3] += 1
    assert_same(predictor.predict(*inputs(20, 3), **GREEDY), theirs.predict(*inputs(20, 3), **GREEDY))
    predictor.model.norm.weight.data[0] = torch.nan
    with pytest.raises(ModelError, match=r"norm\.weight"):
        predictor.predict(*inputs(20, 3), **GREEDY)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"df": a["df"].to_numpy()}, "DataFrame"),
        (lambda a: {"df": a["df"].drop(columns="low")}, "no column low"),
        (lambda a: {"df": a["df"].assign(high=lambda df: df.high.mask(df.index == 7))}, "column high, row 7"),
        (lambda a: {"df": a["df"].assign(volume=np.inf)}, "column volume, row 0"),
        (lambda a: {"df": a["df"].assign(open="x")}, "column open"),
        (lambda a: {"x_timestamp": a["x_timestamp"][1:]}, "x_timestamp has 19"),
        (lambda a: {"x_timestamp": pd.Series(range(20))}, "x_timestamp must"),
        (lambda a: {"pred_len": 4}, "y_timestamp has 3"),
        (lambda a: {"T": -1}, "temperature"),
        (lambda a: {"sample_count": 0}, "sample_count"),
    ],
)
def test_bad_input_is_named(predictor, change, message):
    arguments = dict(zip(("df", "x_timestamp", "y_timestamp", "pred_len"), inputs(20, 3), strict=True))
    with pytest.raises(KronosError, match=message):
        predictor.predict(**arguments | change(arguments), verbose=False)


def test_swapped_modules_are_named(predictor):
    with pytest.raises(ModelError, match="must be a Kronos"):
        compat.KronosPredictor(predictor.tokenizer, predictor.model, "cpu").predict(*inputs(20, 3))


@pytest.mark.parametrize("lookback", [256, 512])
def test_the_authors_regression_case(test_data, lookback):
    """Runs wherever the hub, or its cache, has the published weights."""
    try:
        model = compat.Kronos.from_pretrained("NeoQuasar/Kronos-small", revision=SMALL_REVISION)
        tokenizer = compat.KronosTokenizer.from_pretrained(
            "NeoQuasar/Kronos-Tokenizer-base", revision=TOKENIZER_REVISION
        )
    except ModelError as error:
        pytest.skip(f"the published weights can't be had: {error}")
    folder = test_data / "reference-regression"
    bars = pd.read_csv(folder / "regression_input.csv", parse_dates=["timestamps"])
    expected, times = pd.read_csv(folder / f"regression_output_{lookback}.csv"), bars["timestamps"]
    predictor = compat.KronosPredictor(model, tokenizer, device="cpu", max_context=512)
    forecast = predictor.predict(bars[:lookback], times[:lookback], times[lookback : lookback + 8], 8, **GREEDY)
    np.testing.assert_allclose(forecast[COLUMNS], expected[COLUMNS], rtol=1e-5)
