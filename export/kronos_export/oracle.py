"""The PyTorch modules as the judge of an engine. They share neither its folded weights, its caches nor its pass."""

import numpy as np
import torch

from kronos_rt.engine.core import Engine
from kronos_rt.engine.job import Rollout, Window
from kronos_rt.model.checkpoint import Checkpoint
from kronos_rt.model.predictor import Kronos
from kronos_rt.model.tokenizer import KronosTokenizer


class ModuleOracle:
    """What `compare` asks of an engine. The paths to follow are sampled by `sampler`, since any likely ones will do."""

    def __init__(self, checkpoint: Checkpoint, sampler: Engine) -> None:
        self.forecast, self._context = sampler.forecast, sampler.context
        self._predictor = Kronos.from_arrays(checkpoint.predictor_config, checkpoint.predictor)
        self._tokenizer = KronosTokenizer.from_arrays(checkpoint.tokenizer_config, checkpoint.tokenizer)

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def score(self, window: Window, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, Rollout]:
        """As `Engine.score`."""
        (paths, horizon, _), lookback, context = tokens.shape, len(window.bars), self._context
        history = torch.stack(list(self._tokenizer.encode(torch.tensor(window.bars)[None], half=True)), -1)
        coarse, fine = torch.cat([history.expand(paths, -1, -1), torch.tensor(tokens)], 1).unbind(-1)
        stamps, total = torch.tensor(window.stamps).expand(paths, -1, -1), lookback + horizon

        def logits(end: int, count: int) -> tuple[torch.Tensor, ...]:
            """Of the `count` tokens up to number `end`, from the window that ends before it."""
            seen, following = slice(max(end - context, 0), end), slice(max(end - context, 0) + 1, end + 1)
            forced = {"use_teacher_forcing": True, "s1_targets": coarse[:, following]}
            heads = self._predictor(coarse[:, seen], fine[:, seen], stamps[:, seen], **forced)
            return tuple(head[:, -count:] for head in heads)

        # One causal pass serves every step within the context. Past it, each step has a window of its own.
        within = min(max(context + 1 - lookback, 0), horizon)
        passes = [logits(lookback + within - 1, within)] if within else []
        passes += [logits(end, 1) for end in range(lookback + within, total)]
        coarse_logits, fine_logits = (torch.cat(head, 1).numpy() for head in zip(*passes, strict=True))
        bars = self._tokenizer.decode([coarse[:, -context:], fine[:, -context:]], half=True)[:, -horizon:]
        return history[0].numpy(), coarse_logits, fine_logits, Rollout(bars[None].numpy(), tokens[None], [])
