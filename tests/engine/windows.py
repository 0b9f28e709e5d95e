"""Inputs for the engine, and the reference's answers to them."""

from dataclasses import replace

import numpy as np

from kronos_rt.engine.job import Window, draw_uniforms
from tests.oracle import COLUMNS, reference_modules, synthetic_bars


def window(lookback, horizon, seed=0):
    bars = synthetic_bars(lookback + horizon, seed, freq="37min")
    values, clock = bars[COLUMNS].to_numpy()[:lookback], bars["timestamp"].dt
    normalised = np.clip((values - values.mean(0)) / (values.std(0) + 1e-5), -5, 5)
    stamps = np.stack([clock.minute, clock.hour, clock.day_of_week, clock.day, clock.month], axis=1)
    return Window(normalised.astype(np.float32), stamps.astype(np.int32))


def uniforms(series, paths, horizon, seed=0):
    return np.stack([draw_uniforms(seed, position, 0, paths, horizon) for position in range(series)])


def overflowing(checkpoint, head):
    """The checkpoint with finite weights from which one logit of `head` overflows."""
    weight = checkpoint.predictor[f"{head}.weight"].copy()
    weight[7] = 1e38
    gain = "norm.weight" if head == "head.proj_s1" else "dep_layer.cross_attn.out_proj.bias"
    changed = {f"{head}.weight": weight, gain: checkpoint.predictor[gain] + np.float32(100)}
    return replace(checkpoint, predictor={**checkpoint.predictor, **changed})


def reference_score(checkpoint, window, history, tokens):
    """The reference's latents for the bars, then its logits and bars along `history` and each path of `tokens`."""
    import torch

    predictor, tokenizer = reference_modules(checkpoint)
    paths, horizon, _ = tokens.shape
    lookback, context = len(history), checkpoint.context
    ids = torch.tensor(np.concatenate([np.broadcast_to(history, (paths, lookback, 2)), tokens], axis=1)).long()
    stamps = torch.tensor(window.stamps).expand(paths, -1, -1)
    latents, coarse, fine = [], [], []
    tokenizer.quant_embed.register_forward_hook(lambda module, inputs, output: latents.append(output[0]))
    with torch.no_grad():
        tokenizer.encode(torch.tensor(window.bars)[None], half=True)
        for end in range(lookback, lookback + horizon):
            seen = slice(max(end - context, 0), end)
            logits, hidden = predictor.decode_s1(*ids[:, seen].unbind(-1), stamps[:, seen])
            coarse.append(logits[:, -1])
            fine.append(predictor.decode_s2(hidden, ids[:, end, :1])[:, -1])
        bars = tokenizer.decode((ids[..., 0] + (ids[..., 1] << tokenizer.s1_bits))[:, -context:])[:, -horizon:]
    return latents[0].numpy(), torch.stack(coarse, 1).numpy(), torch.stack(fine, 1).numpy(), bars.numpy()
