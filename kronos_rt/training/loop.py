"""The one optimisation loop that every stage runs."""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from tqdm import tqdm

from kronos_rt.errors import ModelError
from kronos_rt.model.predictor import PredictorLoss
from kronos_rt.model.tokenizer import TokenizerLoss
from kronos_rt.training.folder import Progress, RunFolder
from kronos_rt.training.recipe import Recipe
from kronos_rt.training.windows import VOLUME_DROPOUT, Split, TrainingBatch

Loss = PredictorLoss | TokenizerLoss

_WARM_UP = 0.05  # of the steps
_FINAL_RATE = 0.02  # of the peak
_VALIDATION_TOKENS = 131_072
_BAR = "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}"


@dataclass
class TrainingStage:
    name: str
    module: torch.nn.Module
    loss: Callable[[TrainingBatch], Loss]
    keep: Callable[[], None]  # writes the module out, as the best so far
    steps: int
    rate: float
    weight_decay: float
    batch_tokens: int
    scores_lookback: bool  # whether the loss is a mean over whole windows, or only over what follows the lookback
    stride: int = 1  # the loss reads one bar in this many


def learning_rate(step: int, steps: int) -> float:
    """As a share of the peak: a linear warm-up, and a cosine decay."""
    decay = (1 + math.cos(math.pi * step / steps)) / 2
    return min((step + 1) / (_WARM_UP * steps), 1) * (_FINAL_RATE + (1 - _FINAL_RATE) * decay)


def make_optimiser(module: torch.nn.Module, rate: float, weight_decay: float) -> torch.optim.Optimizer:
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": weight_decay},
        {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, rate, betas=(0.9, 0.95), fused=True)


def fit(stage: TrainingStage, split: Split, recipe: Recipe, folder: RunFolder, show: bool) -> None:
    """Train a stage to its last step, from wherever the folder says that it had got to."""
    optimiser = make_optimiser(stage.module, stage.rate, stage.weight_decay)
    if stage.name in folder.stages:
        folder.restore(stage.module, optimiser)
    progress = folder.stages.setdefault(stage.name, Progress())
    every = recipe.validate_every or min(max(stage.steps // 10, 10), 1000)

    # The same windows every time, and few enough that validation takes a small part of the run.
    rng = np.random.default_rng([recipe.seed, 0])
    tokens = min(_VALIDATION_TOKENS, max(min(every, stage.steps) * stage.batch_tokens // 4, 8192))
    held_out = [split.validation.draw(rng, 1024) for _ in range(tokens // 1024)]

    def checkpoint() -> None:
        coarse, fine = validate(stage, held_out, recipe.seed)
        _check_finite(coarse + fine, "validation loss", stage, progress)
        progress.validation.append({"step": progress.step, "coarse": coarse, "fine": fine})
        if progress.best is None or coarse + fine < progress.best:
            progress.best, progress.best_step = coarse + fine, progress.step
            stage.keep()
        folder.save(stage.module, optimiser)

    if not progress.validation:
        checkpoint()  # so that training which only does harm changes nothing
    recent = None
    hide = None if show else True  # None shows the bar on a terminal only
    with tqdm(desc=stage.name, total=stage.steps, initial=progress.step, bar_format=_BAR, disable=hide) as bar:
        while progress.step < stage.steps:
            began = time.perf_counter()
            # A step's randomness follows from its number, so a resumed run is the run that was killed.
            rng = np.random.default_rng([recipe.seed, len(folder.stages), progress.step])
            torch.manual_seed(int(rng.integers(2**63)))
            batch = split.training.draw(rng, stage.batch_tokens, VOLUME_DROPOUT, recipe.mirror)
            losses = _step(stage, optimiser, batch, progress)
            progress.step += 1
            progress.tokens += batch.bars[..., 0].size // stage.stride
            progress.seconds += time.perf_counter() - began
            validating = progress.step % every == 0 or progress.step == stage.steps
            if validating:
                checkpoint()
            recent = losses if recent is None else 0.95 * recent + 0.05 * losses
            status = _status(recent, progress)
            bar.set_postfix_str(status, refresh=False)
            bar.update()
            if show and bar.disable and validating:  # a log file gets lines, not a bar
                tqdm.write(f"{stage.name} {progress.step}/{stage.steps}: {status}", sys.stderr)


@torch.no_grad()
def validate(stage: TrainingStage, batches: list[TrainingBatch], seed: int) -> tuple[float, float]:
    """The mean coarse and fine loss for each scored bar."""
    stage.module.eval()
    torch.manual_seed(seed)
    losses = [[part.item() for part in stage.loss(batch)[1:3]] for batch in batches]
    counts = [batch.bars[:, 0 if stage.scores_lookback else batch.lookback :, 0].size for batch in batches]
    coarse, fine = np.average(losses, 0, counts).tolist()
    return coarse, fine


def _step(
    stage: TrainingStage, optimiser: torch.optim.Optimizer, batch: TrainingBatch, progress: Progress
) -> np.ndarray:
    if not stage.module.training:
        stage.module.train()
    for group in optimiser.param_groups:
        group["lr"] = stage.rate * learning_rate(progress.step, stage.steps)
    optimiser.zero_grad()
    loss = stage.loss(batch)
    loss.total.backward()
    weights = [weight for group in optimiser.param_groups for weight in group["params"]]
    norm = torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
    total, coarse, fine, size = torch.stack([*loss[:3], norm]).tolist()  # one wait for the device
    _check_finite(total, "loss", stage, progress)
    _check_finite(size, "gradient", stage, progress)
    optimiser.step()
    return np.array([coarse, fine])


def _check_finite(value: float, what: str, stage: TrainingStage, progress: Progress) -> None:
    if not math.isfinite(value):
        option = "learning_rate" if stage.name == "predictor" else "tokenizer_learning_rate"
        kept = "" if progress.best is None else f" The best weights, of step {progress.best_step}, are kept."
        raise ModelError(
            f"Training diverged: the {stage.name} stage's {what} is {value} at step {progress.step}.{kept} "
            f"Start again in a new folder, with a `{option}` below {stage.rate:g}."
        )


def _status(recent: np.ndarray, progress: Progress) -> str:
    last = progress.validation[-1]
    return (
        f"coarse {recent[0]:.4g}, fine {recent[1]:.4g}, validation {last['coarse']:.4g} + {last['fine']:.4g}, "
        f"{progress.tokens / progress.seconds:,.0f} tokens/s"
    )
