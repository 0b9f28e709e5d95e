"""The PyTorch modules as an engine's oracle. They share neither its packed weights, its caches nor its pass."""

from collections.abc import Sequence

import numpy as np

from kronos_rt.engine.core import Engine
from kronos_rt.engine.job import Rollout, Sampling, Window
from kronos_rt.errors import needs_extra
from kronos_rt.model.checkpoint import Checkpoint

with needs_extra("torch", "the check against the PyTorch modules"):
    import torch

    from kronos_rt.model.predictor import Kronos
    from kronos_rt.model.tokenizer import KronosTokenizer


class ModuleOracle:
    """The PyTorch modules on the CPU, as a `Comparable`.

    Args:
        checkpoint: the weights.
        sampler: the engine under test. It gives the context length and samples the paths to score, since any likely
            paths will do.
    """

    def __init__(self, checkpoint: Checkpoint, sampler: Engine) -> None:
        self._sampler, self._context = sampler, sampler.context
        self._predictor = Kronos.from_arrays(checkpoint.predictor_config, checkpoint.predictor)
        self._tokenizer = KronosTokenizer.from_arrays(checkpoint.tokenizer_config, checkpoint.tokenizer)

    def forecast(self, windows: Sequence[Window], uniforms: np.ndarray, sampling: Sampling) -> Rollout:
        """Return the sampler's `Engine.forecast`."""
        return self._sampler.forecast(windows, uniforms, sampling)

    @torch.no_grad()
    def latents(self, window: Window) -> np.ndarray:
        """Return the encoder's output for a `window`, as [lookback, bits]. Its signs are the bits of the tokens."""
        outputs: list[torch.Tensor] = []
        with self._tokenizer.quant_embed.register_forward_hook(lambda _, __, output: outputs.append(output)):
            self._tokenizer.encode(torch.tensor(window.bars)[None])
        return outputs[0][0].numpy()

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def score(self, window: Window, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, Rollout]:
        """See `Engine.score`. The rollout has no rebuilt history."""
        paths, horizon, _ = tokens.shape
        lookback, context = len(window.bars), self._context
        history = torch.stack(list(self._tokenizer.encode(torch.tensor(window.bars)[None], half=True)), -1)
        coarse, fine = torch.cat([history.expand(paths, -1, -1), torch.tensor(tokens)], 1).unbind(-1)
        stamps = torch.tensor(window.stamps).expand(paths, -1, -1)

        def logits(last: int, count: int) -> tuple[torch.Tensor, ...]:
            """Return both heads' logits for the `count` tokens up to number `last`, from the context before it."""
            first = max(last - context, 0)
            seen, targets = slice(first, last), coarse[:, first + 1 : last + 1]
            heads = self._predictor(
                coarse[:, seen], fine[:, seen], stamps[:, seen], use_teacher_forcing=True, s1_targets=targets
            )
            return tuple(head[:, -count:] for head in heads)

        # One causal pass serves every step within the context. Past it, each step has a window of its own.
        steps_within = min(max(context + 1 - lookback, 0), horizon)
        passes = [logits(lookback + steps_within - 1, steps_within)] if steps_within else []
        passes += [logits(lookback + step, 1) for step in range(steps_within, horizon)]
        coarse_logits, fine_logits = (torch.cat(head, 1).numpy() for head in zip(*passes, strict=True))
        bars = self._tokenizer.decode([coarse[:, -context:], fine[:, -context:]], half=True)[:, -horizon:]
        return history[0].numpy(), coarse_logits, fine_logits, Rollout(bars[None].numpy(), tokens[None], [])
