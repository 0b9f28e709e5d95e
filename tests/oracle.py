"""The authors' implementation as an oracle, and seeded bars to feed it.

Only the functions that build the reference import torch, so tests of the base install can use the rest.
"""

from dataclasses import asdict

import numpy as np
import pandas as pd

from kronos_rt.model.config import PredictorConfig, Size, TokenizerConfig

COLUMNS = ["open", "high", "low", "close", "volume", "amount"]

# The head sizes are 12, 18 (the fine head) and 20. Like base's 52, none is a multiple of the SIMD width.
TINY = Size(
    PredictorConfig(s1_bits=10, s2_bits=10, n_layers=2, d_model=72, n_heads=6, ff_dim=88),
    TokenizerConfig(d_in=6, d_model=40, n_heads=2, ff_dim=48, n_enc_layers=3, n_dec_layers=3),
    context=32,
)


def reference_modules(checkpoint):
    """The reference's (Kronos, KronosTokenizer) with a checkpoint's weights, in eval mode."""
    import model as reference
    import torch

    def build(kind, config, tensors):
        with torch.random.fork_rng(devices=[]):
            module = kind(**asdict(config))
        module.load_state_dict({name: torch.tensor(tensor) for name, tensor in tensors.items()}, strict=True)
        return module.eval()

    return (
        build(reference.Kronos, checkpoint.predictor_config, checkpoint.predictor),
        build(reference.KronosTokenizer, checkpoint.tokenizer_config, checkpoint.tokenizer),
    )


def unrotated_and_causal(predictor):
    """The reference's predictor in training mode, where its fine head is causal, with that head's rotation off."""
    predictor.dep_layer.cross_attn.rotary.inv_freq.zero_()
    return predictor.train()


def reference_predictor(checkpoint, max_context=None):
    """The reference's KronosPredictor on the CPU, at the checkpoint's context length."""
    import model as reference

    modules = reference_modules(checkpoint)
    return reference.KronosPredictor(*modules, device="cpu", max_context=max_context or checkpoint.context)


def reference_greedy(checkpoint, bars, future):
    """The reference's greedy forecast from all of `bars` for the timestamps `future`, as [horizon, 6]."""
    history = bars[[column for column in COLUMNS if column in bars]]
    stamps = pd.Series(bars["timestamp"]), pd.Series(future)
    forecast = reference_predictor(checkpoint).predict(history, *stamps, len(future), top_k=1, top_p=1, verbose=False)
    return forecast[COLUMNS].to_numpy()


def synthetic_bars(rows, seed=0, *, freq="1h", start="2024-01-01", price=100.0, volatility=0.005):
    """Valid candles with fat tails, clustered volatility, and volume that rises with the range."""
    rng = np.random.default_rng(seed)
    memory = 0.97 ** np.arange(128)
    regime = np.convolve(rng.normal(0, 0.08, rows + len(memory) - 1), memory, "valid")
    scale = volatility * np.exp(regime)
    ticks = rng.standard_t(5, (rows, 9)) * scale[:, None] / 4
    ticks[:, 0] *= 0.2  # the gap from the last close to this open
    path = price * np.exp(ticks.cumsum().reshape(rows, -1))
    high, low = path.max(axis=1), path.min(axis=1)
    volume = np.ceil(1e4 * np.sqrt(np.log(high / low) / volatility) * rng.lognormal(0, 0.4, rows))
    values = [path[:, 0], high, low, path[:, -1], volume, volume * path.mean(axis=1)]
    timestamps = pd.date_range(start, periods=rows, freq=freq)
    return pd.DataFrame({"timestamp": timestamps, **dict(zip(COLUMNS, values, strict=True))})
