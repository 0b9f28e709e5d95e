"""The one optimisation loop that every stage runs."""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from kronos_rt.errors import ModelError
from kronos_rt.model.predictor import PredictorLoss
from kronos_rt.model.pytorch import torch
from kronos_rt.model.tokenizer import TokenizerLoss
from kronos_rt.training.folder import RunFolder, StageProgress
from kronos_rt.training.recipe import Recipe
from kronos_rt.training.windows import VOLUME_DROPOUT, DateSplit, TrainingBatch

Loss = PredictorLoss | TokenizerLoss

_WARM_UP = 0.05  # as a share of the steps
_FINAL_RATE = 0.02  # as a share of the peak learning rate
_MAX_GRADIENT_NORM = 1.0
_MIN_VALIDATION_TOKENS = 8192
_MAX_VALIDATION_TOKENS = 131_072
_VALIDATION_BATCH_TOKENS = 1024
_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}"


@dataclass(kw_only=True)
class TrainingStage:
    """What one stage of a run trains, and how.

    Attributes:
        name: "code", "tokenizer" or "predictor".
        module: the module to train.
        loss: returns the module's loss on a batch.
        save_best: writes the module's current weights to the output folder.
        steps: the number of optimiser steps.
        peak_rate: the highest learning rate.
        weight_decay: AdamW's weight decay for matrices.
        batch_tokens: about how many bars a batch holds.
        scores_lookback: whether the loss is a mean over whole windows, and not only over their horizons.
        stride: the loss reads one bar in this many.
    """

    name: str
    module: torch.nn.Module
    loss: Callable[[TrainingBatch], Loss]
    save_best: Callable[[], None]
    steps: int
    peak_rate: float
    weight_decay: float
    batch_tokens: int
    scores_lookback: bool
    stride: int = 1


def learning_rate(step: int, steps: int) -> float:
    """Return the learning rate at `step` of `steps` as a share of the peak: a linear warm-up, and a cosine decay."""
    warm_up = min((step + 1) / (_WARM_UP * steps), 1)
    decay = (1 + math.cos(math.pi * step / steps)) / 2
    return warm_up * (_FINAL_RATE + (1 - _FINAL_RATE) * decay)


def make_optimiser(module: torch.nn.Module, rate: float, weight_decay: float) -> torch.optim.Optimizer:
    """Return AdamW at learning rate `rate` for a module's trainable weights. Only matrices get the `weight_decay`."""
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": weight_decay},
        {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, rate, betas=(0.9, 0.95), fused=True)


def fit(stage: TrainingStage, split: DateSplit, recipe: Recipe, folder: RunFolder, show_progress: bool) -> None:
    """Train a stage to its last step, from its start or from where the folder says that it stopped.

    Args:
        stage: what to train.
        split: the training and the validation windows.
        recipe: the run's options.
        folder: the claimed output folder, in which every validation saves the state for resuming.
        show_progress: report on stderr, with a bar on a terminal and otherwise with a line for each validation.

    Raises:
        ModelError: if a loss or a gradient is not finite.
    """
    optimiser = make_optimiser(stage.module, stage.peak_rate, stage.weight_decay)
    if stage.name in folder.stages:
        folder.restore(stage.module, optimiser)
    progress = folder.stages.setdefault(stage.name, StageProgress())
    stage_number = len(folder.stages)
    validate_every = recipe.validate_every or min(max(stage.steps // 10, 10), 1000)
    held_out = _validation_batches(stage, split, validate_every, recipe.seed)

    def validate_and_save() -> None:
        coarse, fine = validate(stage, held_out, recipe.seed)
        _check_finite(coarse + fine, "validation loss", stage, progress)
        progress.validation.append({"step": progress.step, "coarse": coarse, "fine": fine})
        if progress.best is None or coarse + fine < progress.best:
            progress.best, progress.best_step = coarse + fine, progress.step
            stage.save_best()
        folder.save(stage.module, optimiser)

    # The starting weights are validated too, so that they are kept if training only makes them worse.
    if not progress.validation:
        validate_and_save()
    smoothed = None
    hide = None if show_progress else True  # with None, tqdm shows the bar on a terminal only
    with tqdm(desc=stage.name, total=stage.steps, initial=progress.step, bar_format=_BAR_FORMAT, disable=hide) as bar:
        while progress.step < stage.steps:
            began = time.perf_counter()
            # Each step is seeded by its number, so a resumed run draws what an unbroken run would have drawn.
            rng = np.random.default_rng([recipe.seed, stage_number, progress.step])
            torch.manual_seed(int(rng.integers(2**63)))
            batch = split.training.draw(rng, stage.batch_tokens, VOLUME_DROPOUT, recipe.mirror)
            losses = _step(stage, optimiser, batch, progress)
            windows, length, _ = batch.bars.shape
            progress.step += 1
            progress.tokens += windows * length // stage.stride
            progress.seconds += time.perf_counter() - began

            validating = progress.step % validate_every == 0 or progress.step == stage.steps
            if validating:
                validate_and_save()
            smoothed = losses if smoothed is None else 0.95 * smoothed + 0.05 * losses
            status = _status(smoothed, progress)
            bar.set_postfix_str(status, refresh=False)
            bar.update()
            if show_progress and bar.disable and validating:
                tqdm.write(f"{stage.name} {progress.step}/{stage.steps}: {status}", sys.stderr)


def _validation_batches(stage: TrainingStage, split: DateSplit, validate_every: int, seed: int) -> list[TrainingBatch]:
    """Draw the batches that every validation of a stage uses: few enough to take a small part of its time."""
    tokens_between_validations = min(validate_every, stage.steps) * stage.batch_tokens
    tokens = min(max(tokens_between_validations // 4, _MIN_VALIDATION_TOKENS), _MAX_VALIDATION_TOKENS)
    rng = np.random.default_rng([seed, 0])  # the stages' steps use the numbers from 1 on
    return [split.validation.draw(rng, _VALIDATION_BATCH_TOKENS) for _ in range(tokens // _VALIDATION_BATCH_TOKENS)]


@torch.no_grad()
def validate(stage: TrainingStage, batches: list[TrainingBatch], seed: int) -> tuple[float, float]:
    """Return a stage's coarse and fine loss, as means over the scored bars of `batches`, with torch set to `seed`."""
    stage.module.eval()
    torch.manual_seed(seed)
    losses, scored_bars = [], []
    for batch in batches:
        loss = stage.loss(batch)
        losses.append([loss.coarse.item(), loss.fine.item()])
        windows, length, _ = batch.bars.shape
        scored_length = length if stage.scores_lookback else length - batch.lookback
        scored_bars.append(windows * scored_length)
    coarse, fine = np.average(losses, axis=0, weights=scored_bars).tolist()
    return coarse, fine


def _step(
    stage: TrainingStage, optimiser: torch.optim.Optimizer, batch: TrainingBatch, progress: StageProgress
) -> np.ndarray:
    """Take one optimiser step, and return the batch's coarse and fine loss."""
    if not stage.module.training:
        stage.module.train()
    for group in optimiser.param_groups:
        group["lr"] = stage.peak_rate * learning_rate(progress.step, stage.steps)
    optimiser.zero_grad()
    loss = stage.loss(batch)
    loss.total.backward()
    weights = [weight for group in optimiser.param_groups for weight in group["params"]]
    norm = torch.nn.utils.clip_grad_norm_(weights, _MAX_GRADIENT_NORM, foreach=True)
    # The four numbers are read together, because each read waits for the device.
    total, coarse, fine, gradient_norm = torch.stack([loss.total, loss.coarse, loss.fine, norm]).tolist()
    _check_finite(total, "loss", stage, progress)
    _check_finite(gradient_norm, "gradient", stage, progress)
    optimiser.step()
    return np.array([coarse, fine])


def _check_finite(value: float, what: str, stage: TrainingStage, progress: StageProgress) -> None:
    if not math.isfinite(value):
        option = "learning_rate" if stage.name == "predictor" else "tokenizer_learning_rate"
        kept = "" if progress.best is None else f" The best weights, of step {progress.best_step}, are kept."
        raise ModelError(
            f"Training diverged: the {stage.name} stage's {what} is {value} at step {progress.step}.{kept} "
            f"Start again in a new folder, with a `{option}` below {stage.peak_rate:g}."
        )


def _status(smoothed: np.ndarray, progress: StageProgress) -> str:
    last = progress.validation[-1]
    return (
        f"coarse {smoothed[0]:.4g}, fine {smoothed[1]:.4g}, validation {last['coarse']:.4g} + {last['fine']:.4g}, "
        f"{progress.tokens / progress.seconds:,.0f} tokens/s"
    )
