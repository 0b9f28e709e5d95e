"""A whole run: the stages that a recipe asks for, in order, into one folder."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kronos_rt.data.series import MIN_BARS, Series
from kronos_rt.errors import BackendError, OptionError
from kronos_rt.io.files import user_path
from kronos_rt.model import storage
from kronos_rt.model.checkpoint import Checkpoint, check_pair, load_checkpoint, write_checkpoint
from kronos_rt.model.config import SIZES
from kronos_rt.model.predictor import Kronos, PredictorLoss
from kronos_rt.model.sources import TOKENIZER
from kronos_rt.model.tokenizer import KronosTokenizer, TokenizerLoss
from kronos_rt.training import head_start
from kronos_rt.training.folder import RunFolder
from kronos_rt.training.loop import TrainingStage, fit
from kronos_rt.training.recipe import Recipe
from kronos_rt.training.windows import Shape, TrainingBatch, split_by_date

_CODE_TOKENS, _CODE_STRIDE = 4096, 16  # neighbouring bars are alike, so the code is taught on every sixteenth
_MOST_CODE_STEPS = 12_000


def train(
    series: Sequence[Series],
    output: str | os.PathLike[str],
    recipe: Recipe,
    *,
    device: str = "auto",
    progress: bool = False,
) -> dict[str, Any]:
    """Train into the folder `output`, or resume there, and return the run's record.

    The caller's torch random state is left as it was.
    """
    place = _find_device(device)
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
            run = _Run(series, user_path(output), recipe, place)
            with run.folder.claim():
                done = list(run.folder.stages)[:-1]  # a killed run's last stage is taken up, even at its last step
                for name, make_stage in run.plan().items():
                    if name not in done:
                        torch.manual_seed(recipe.seed)
                        fit(make_stage(), run.split, recipe, run.folder, progress)
                    # The next stage builds on the best tokenizer, not the last.
                    run.tokenizer = KronosTokenizer.from_pretrained(run.folder.path / TOKENIZER).to(place)
                return run.folder.finish()
    except torch.OutOfMemoryError as error:
        raise BackendError(f"{place} is out of memory. Lower `batch_tokens` from {recipe.batch_tokens}.") from error


class _Run:
    """The modules and the data, and each stage's use of them."""

    def __init__(self, series: Sequence[Series], output: Path, recipe: Recipe, device: torch.device) -> None:
        self.recipe, self.device = recipe, device
        self.start: Checkpoint | None = None
        given: list[storage.Tensors] = []
        torch.manual_seed(recipe.seed)
        if recipe.start is not None:
            start = self.start = load_checkpoint(recipe.start, recipe.tokenizer, revision=recipe.revision)
            self.config, context, given = start.predictor_config, start.context, [start.predictor, start.tokenizer]
            self.tokenizer = KronosTokenizer.from_arrays(start.tokenizer_config, start.tokenizer)
        else:
            self.config, tokenizer_config, context = SIZES[str(recipe.size)]
            if recipe.tokenizer is None:
                self.tokenizer = KronosTokenizer(**asdict(tokenizer_config))
            else:
                self.tokenizer = KronosTokenizer.from_pretrained(recipe.tokenizer)
                check_pair(f"a {recipe.size} predictor", self.config, self.tokenizer.config)
                given = [self.tokenizer.to_arrays()]
        self.tokenizer.to(device)

        self.context = recipe.context or context
        lookback, horizon = recipe.lookback or MIN_BARS, recipe.horizon or 1
        if lookback + horizon > self.context:
            raise OptionError(f"`lookback` {lookback} and `horizon` {horizon} exceed the `context` of {self.context}")
        shape = Shape(self.context, recipe.lookback, recipe.horizon)
        self.split = split_by_date(series, shape, recipe.validate_from, recipe.until)
        training, validation, cutoff = self.split
        self.steps = recipe.predictor_steps(training.targets)
        self.code_steps = 0
        if recipe.is_new_tokenizer:
            self.code_steps = min(4 * self.steps, _MOST_CODE_STEPS) if recipe.code_steps is None else recipe.code_steps

        bars = {
            "training": training.targets,
            "validation": validation.targets,
            "cutoff": cutoff,
            "sha256": _digest([training.values, training.stamps, validation.values, validation.stamps]),
        }
        weights = _digest(tensor for tensors in given for tensor in tensors.values()) if given else None
        self.folder = RunFolder(output, {"recipe": asdict(recipe), "bars": bars, "weights": weights})

    def plan(self) -> dict[str, Callable[[], TrainingStage]]:
        stages: dict[str, Callable[[], TrainingStage]] = {"code": self.code_stage} if self.code_steps else {}
        if self.recipe.trains("tokenizer"):
            stages["tokenizer"] = self.tokenizer_stage
        if self.recipe.trains("predictor"):
            stages["predictor"] = self.predictor_stage
        return stages

    def code_stage(self) -> TrainingStage:
        def loss(batch: TrainingBatch) -> TokenizerLoss:
            bars = self._tensor(batch.bars).flatten(0, 1)
            offset = int(torch.randint(_CODE_STRIDE, ()))
            return head_start.code_loss(self.tokenizer, bars[offset::_CODE_STRIDE])

        head_start.prepare_for_code(self.tokenizer)
        rate = self.recipe.tokenizer_learning_rate or 0.2 / self.tokenizer.config.d_model
        keep = self._keep_tokenizer
        return TrainingStage(
            "code", self.tokenizer, loss, keep, self.code_steps, rate, 0.0, _CODE_TOKENS, True, _CODE_STRIDE
        )

    def tokenizer_stage(self) -> TrainingStage:
        tokenizer, recipe = self.tokenizer, self.recipe
        if self.code_steps:
            # A straight-through gradient assumes that a bit's worth is the same everywhere. In a Gray code it
            # changes sign with the bits above it, so the gradient would scramble the encoder.
            for part in (tokenizer.embed, tokenizer.encoder, tokenizer.quant_embed):
                part.requires_grad_(False)
        rate = recipe.tokenizer_learning_rate or (1e-3 if recipe.is_new_tokenizer and not self.code_steps else 1e-4)
        steps = recipe.tokenizer_steps or max(self.steps // (10 if self.code_steps else 2), 1)

        def loss(batch: TrainingBatch) -> TokenizerLoss:
            return tokenizer.loss(self._tensor(batch.bars))

        return TrainingStage(
            "tokenizer", tokenizer, loss, self._keep_tokenizer, steps, rate, 0.01, recipe.batch_tokens, True
        )

    def predictor_stage(self) -> TrainingStage:
        recipe = self.recipe
        self.tokenizer.eval()
        if self.start:
            predictor = Kronos.from_arrays(self.config, self.start.predictor).to(self.device)
        else:
            predictor = self._new_predictor().to(self.device)
        mixed = recipe.precision == "bfloat16" or (recipe.precision == "auto" and _has_bfloat16(self.device))

        def loss(batch: TrainingBatch) -> PredictorLoss:
            coarse, fine = self._encode(batch)
            # Validation scores the bars' likelihood, in the precision that a forecast uses.
            sampled = recipe.coarse == "sampled" and predictor.training
            with torch.autocast(self.device.type, torch.bfloat16, enabled=mixed and predictor.training):
                return predictor.loss(coarse, fine, self._tensor(batch.stamps), batch.lookback, sampled)

        def keep() -> None:
            self._write(predictor.to_arrays())

        rate, decay = recipe.rates(self.config.d_model, is_new=not self.start)
        rate = recipe.learning_rate or rate
        return TrainingStage("predictor", predictor, loss, keep, self.steps, rate, decay, recipe.batch_tokens, False)

    def _new_predictor(self) -> Kronos:
        predictor = Kronos(**asdict(self.config))
        rng = np.random.default_rng(self.recipe.seed)
        batches = [self.split.training.draw(rng, 2048, mirror=self.recipe.mirror) for _ in range(min(self.steps, 64))]
        coarse, fine = torch.cat([torch.stack(self._encode(batch)).flatten(1) for batch in batches], 1).cpu()
        bars = torch.cat([torch.from_numpy(batch.bars).flatten(0, 1) for batch in batches])
        head_start.start_as_random_walk(predictor, bars, coarse, fine)
        return predictor

    @torch.no_grad()
    def _encode(self, batch: TrainingBatch) -> list[torch.Tensor]:
        return list(self.tokenizer.encode(self._tensor(batch.bars), half=True))

    def _keep_tokenizer(self) -> None:
        # While a predictor is still to be trained on these tokens, the folder must not pass for a model.
        if self.start and not self.recipe.trains("predictor"):
            self._write(self.start.predictor)
        else:
            self.tokenizer.save_pretrained(self.folder.path / TOKENIZER)

    def _write(self, predictor: storage.Tensors) -> None:
        path, tokenizer = self.folder.path, self.tokenizer
        checkpoint = Checkpoint(
            str(path), self.config, predictor, tokenizer.config, tokenizer.to_arrays(), self.context
        )
        write_checkpoint(checkpoint, path)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)


def _find_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, colon, index = name.partition(":")
    if kind not in ("cpu", "cuda") or (colon and not index.isdecimal()):
        raise OptionError(f"`device` must be auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise BackendError(f"There is no {name}: torch sees {torch.cuda.device_count()} GPUs. Set `device` to cpu.")
    return torch.device(kind, int(index)) if colon else torch.device(kind)


def _has_bfloat16(device: torch.device) -> bool:
    """Without instructions for them, bfloat16 products are emulated and slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _digest(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
