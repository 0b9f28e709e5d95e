"""A whole run: the stages that a recipe asks for, in order, into one folder."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np

from kronos_rt.data.checks import reject_unknown
from kronos_rt.data.clock import format_instant, to_instant
from kronos_rt.data.series import MIN_BARS, Series
from kronos_rt.errors import BackendError, OptionError
from kronos_rt.io.files import user_path
from kronos_rt.model import storage
from kronos_rt.model.checkpoint import Checkpoint, check_pair, find_tokenizer, load_checkpoint, write_checkpoint
from kronos_rt.model.config import SIZES
from kronos_rt.model.manifest import TrainingDates, joined_dates, recorded_dates
from kronos_rt.model.predictor import Kronos, PredictorLoss
from kronos_rt.model.pytorch import torch
from kronos_rt.model.storage import TOKENIZER
from kronos_rt.model.tokenizer import KronosTokenizer, TokenizerLoss
from kronos_rt.training import initialisation
from kronos_rt.training.folder import RunFolder
from kronos_rt.training.loop import TrainingStage, fit
from kronos_rt.training.recipe import Recipe
from kronos_rt.training.windows import TrainingBatch, WindowShape, split_by_date

_CODE_BATCH_TOKENS = 4096
_CODE_STRIDE = 16  # neighbouring bars are alike, so the Gray code is taught on every sixteenth
_MAX_CODE_STEPS = 12_000
# A new predictor is initialised from a sample of the training bars, of at most this many batches.
_MAX_SAMPLE_BATCHES = 64
_SAMPLE_BATCH_TOKENS = 2048


def train(
    series: Sequence[Series],
    output: str | os.PathLike[str],
    recipe: Recipe,
    *,
    device: str = "auto",
    progress: bool = False,
    **unknown: object,
) -> dict[str, Any]:
    """Train a model into a folder, or resume the same run there. The caller's torch random state is left as it was.

    Args:
        series: the bars to train and validate on.
        output: a new or empty folder, or that of an unfinished run.
        recipe: the options that decide the result.
        device: "auto", "cpu", "cuda" or "cuda:N".
        progress: report progress on stderr.
        **unknown: any other option is refused by name.

    Returns:
        The run's record, as in `training.json`.

    Raises:
        OptionError: if an option is unknown or does not fit the model, or `output` holds anything else.
        DataError: if there are too few bars.
        ModelError: if the starting model or the run's files can't be read or written, or training diverges.
        BackendError: if the device is missing or out of memory.
    """
    for field in fields(Recipe):
        if field.name in unknown:
            raise OptionError(f"`{field.name}` is not an option of train: give it to the Recipe")
    reject_unknown(unknown, ["device", "progress"])
    torch_device = _find_device(device)
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
            return _TrainingRun(series, user_path(output), recipe, torch_device).train(progress)
    except torch.OutOfMemoryError as error:
        raise BackendError(
            f"{torch_device} is out of memory. Lower `batch_tokens` from {recipe.batch_tokens}."
        ) from error


class _TrainingRun:
    """Holds a run's modules, data and folder, and builds its stages from them."""

    def __init__(self, series: Sequence[Series], output: Path, recipe: Recipe, device: torch.device) -> None:
        self.recipe, self.device = recipe, device
        self.start: Checkpoint | None = None
        starting_weights: list[storage.Tensors] = []
        earlier_dates = None
        torch.manual_seed(recipe.seed)
        if recipe.start is not None:
            self.start = load_checkpoint(recipe.start, recipe.tokenizer, revision=recipe.revision)
            self.config, context = self.start.predictor_config, self.start.context
            self.tokenizer = KronosTokenizer.from_arrays(self.start.tokenizer_config, self.start.tokenizer)
            starting_weights = [self.start.predictor, self.start.tokenizer]
            earlier_dates = self.start.training_dates
        else:
            size = SIZES[str(recipe.size)]
            self.config, context = size.predictor, size.context
            if recipe.tokenizer is None:
                self.tokenizer = KronosTokenizer(**asdict(size.tokenizer))
            else:
                self.tokenizer = KronosTokenizer.from_pretrained(recipe.tokenizer)
                check_pair(f"a {recipe.size} predictor", self.config, self.tokenizer.config)
                starting_weights = [self.tokenizer.to_arrays()]
                tokenizer_folder = find_tokenizer(recipe.tokenizer)
                if tokenizer_folder.name == TOKENIZER:
                    earlier_dates = recorded_dates(tokenizer_folder.parent)
        self.tokenizer.to(device)

        self.context = recipe.context or context
        lookback, horizon = recipe.lookback or MIN_BARS, recipe.horizon or 1
        if lookback + horizon > self.context:
            raise OptionError(f"`lookback` {lookback} and `horizon` {horizon} exceed the `context` of {self.context}")
        shape = WindowShape(self.context, recipe.lookback, recipe.horizon)
        self.split = split_by_date(series, shape, recipe.validate_from, recipe.until)
        self.dates = joined_dates([earlier_dates, *_dates_of(series, recipe.until)])
        self.steps = recipe.predictor_steps(self.split.training.targets)
        if not recipe.is_new_tokenizer:
            self.code_steps = 0
        elif recipe.code_steps is None:
            self.code_steps = min(4 * self.steps, _MAX_CODE_STEPS)
        else:
            self.code_steps = recipe.code_steps
        assert self.dates is not None  # The split has refused a run with no bars.
        self.folder = RunFolder(output, self._identity(starting_weights) | {"training_dates": asdict(self.dates)})

    def train(self, show_progress: bool) -> dict[str, Any]:
        """Train every stage that is not finished yet, and return the run's record."""
        with self.folder.claim():
            # The last stage that a stopped run had begun is resumed, even if it has no steps left.
            finished = list(self.folder.stages)[:-1]
            for name, make_stage in self._plan().items():
                if name not in finished:
                    torch.manual_seed(self.recipe.seed)
                    fit(make_stage(), self.split, self.recipe, self.folder, show_progress)
                # The next stage builds on the best tokenizer, not the last.
                self.tokenizer = KronosTokenizer.from_pretrained(self.folder.path / TOKENIZER).to(self.device)
            return self.folder.finish()

    def _identity(self, starting_weights: list[storage.Tensors]) -> dict[str, Any]:
        """Return what must be the same for an unfinished run to be resumed."""
        training, validation = self.split.training, self.split.validation
        bars = {
            "training": training.targets,
            "validation": validation.targets,
            "cutoff": self.split.cutoff,
            "sha256": _digest([training.values, training.stamps, validation.values, validation.stamps]),
        }
        arrays = [array for tensors in starting_weights for array in tensors.values()]
        return {"recipe": asdict(self.recipe), "bars": bars, "weights": _digest(arrays) if arrays else None}

    def _plan(self) -> dict[str, Callable[[], TrainingStage]]:
        """Return a function that builds each stage. A stage is built late, since it needs the one before it."""
        stages: dict[str, Callable[[], TrainingStage]] = {}
        if self.code_steps:
            stages["code"] = self._code_stage
        if self.recipe.trains("tokenizer"):
            stages["tokenizer"] = self._tokenizer_stage
        if self.recipe.trains("predictor"):
            stages["predictor"] = self._predictor_stage
        return stages

    def _code_stage(self) -> TrainingStage:
        def loss(batch: TrainingBatch) -> TokenizerLoss:
            bars = self._tensor(batch.bars).flatten(0, 1)
            offset = int(torch.randint(_CODE_STRIDE, ()))
            return initialisation.code_loss(self.tokenizer, bars[offset::_CODE_STRIDE])

        initialisation.prepare_for_code(self.tokenizer)
        return TrainingStage(
            name="code",
            module=self.tokenizer,
            loss=loss,
            save_best=self._save_tokenizer,
            steps=self.code_steps,
            peak_rate=self.recipe.tokenizer_learning_rate or 0.2 / self.tokenizer.config.d_model,
            weight_decay=0.0,
            batch_tokens=_CODE_BATCH_TOKENS,
            scores_lookback=True,
            stride=_CODE_STRIDE,
        )

    def _tokenizer_stage(self) -> TrainingStage:
        tokenizer, recipe = self.tokenizer, self.recipe
        if self.code_steps:
            # A straight-through gradient assumes that setting a bit always moves the bar the same way. In a Gray
            # code the direction depends on the bits above it, so that gradient would scramble the encoder.
            for part in (tokenizer.embed, tokenizer.encoder, tokenizer.quant_embed):
                part.requires_grad_(False)
        has_random_weights = recipe.is_new_tokenizer and not self.code_steps
        default_rate = 1e-3 if has_random_weights else 1e-4
        default_steps = self.steps // 10 if self.code_steps else self.steps // 2

        def loss(batch: TrainingBatch) -> TokenizerLoss:
            return tokenizer.loss(self._tensor(batch.bars))

        return TrainingStage(
            name="tokenizer",
            module=tokenizer,
            loss=loss,
            save_best=self._save_tokenizer,
            steps=recipe.tokenizer_steps or max(default_steps, 1),
            peak_rate=recipe.tokenizer_learning_rate or default_rate,
            weight_decay=0.01,
            batch_tokens=recipe.batch_tokens,
            scores_lookback=True,
        )

    def _predictor_stage(self) -> TrainingStage:
        recipe = self.recipe
        self.tokenizer.eval()
        if self.start:
            predictor = Kronos.from_arrays(self.config, self.start.predictor).to(self.device)
        else:
            predictor = self._new_predictor().to(self.device)
        mixed = recipe.precision == "bfloat16" or (recipe.precision == "auto" and _has_bfloat16(self.device))

        def loss(batch: TrainingBatch) -> PredictorLoss:
            coarse, fine = self._encode(batch)
            # Validation measures the bars' likelihood as a forecast would compute it, so it always feeds the true
            # coarse subtoken and always runs in float32.
            sampled = recipe.coarse == "sampled" and predictor.training
            with torch.autocast(self.device.type, torch.bfloat16, enabled=mixed and predictor.training):
                return predictor.loss(coarse, fine, self._tensor(batch.stamps), batch.lookback, sampled)

        peak_rate, weight_decay = recipe.predictor_rate_and_decay(self.config.d_model)
        return TrainingStage(
            name="predictor",
            module=predictor,
            loss=loss,
            save_best=lambda: self._save_model(predictor.to_arrays()),
            steps=self.steps,
            peak_rate=peak_rate,
            weight_decay=weight_decay,
            batch_tokens=recipe.batch_tokens,
            scores_lookback=False,
        )

    def _new_predictor(self) -> Kronos:
        predictor = Kronos(**asdict(self.config))
        rng = np.random.default_rng(self.recipe.seed)
        batches = [
            self.split.training.draw(rng, _SAMPLE_BATCH_TOKENS, mirror=self.recipe.mirror)
            for _ in range(min(self.steps, _MAX_SAMPLE_BATCHES))
        ]
        subtokens = [self._encode(batch) for batch in batches]
        coarse = torch.cat([coarse.flatten() for coarse, _ in subtokens]).cpu()
        fine = torch.cat([fine.flatten() for _, fine in subtokens]).cpu()
        bars = torch.cat([torch.from_numpy(batch.bars).flatten(0, 1) for batch in batches])
        initialisation.start_as_random_walk(predictor, bars, coarse, fine)
        return predictor

    @torch.no_grad()
    def _encode(self, batch: TrainingBatch) -> list[torch.Tensor]:
        """Return the coarse and the fine subtokens of a batch."""
        return list(self.tokenizer.encode(self._tensor(batch.bars), half=True))

    def _save_tokenizer(self) -> None:
        # While a predictor is still to be trained on these tokens, only the tokenizer is saved, so that the folder
        # does not load as a model.
        if self.start and not self.recipe.trains("predictor"):
            self._save_model(self.start.predictor)
        else:
            self.tokenizer.save_pretrained(self.folder.path / TOKENIZER)

    def _save_model(self, predictor: storage.Tensors) -> None:
        checkpoint = Checkpoint(
            name=str(self.folder.path),
            predictor_config=self.config,
            predictor=predictor,
            tokenizer_config=self.tokenizer.config,
            tokenizer=self.tokenizer.to_arrays(),
            context=self.context,
            is_demo=self.start is not None and self.start.is_demo,
            training_dates=self.dates,
        )
        write_checkpoint(checkpoint, self.folder.path)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)


def _dates_of(series: Sequence[Series], until: str | None) -> list[TrainingDates]:
    """Return the period of each series that has bars before `until`, which is read as `split_by_date` reads it."""
    if until:
        stop = to_instant(until, next((one.zone for one in series if one.zone), None))
        series = [one.until(stop - 1) for one in series]
    return [
        TrainingDates(format_instant(one.instants[0], one.zone), format_instant(one.instants[-1], one.zone))
        for one in series
        if len(one.instants)
    ]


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
    """Return whether the device has bfloat16 instructions. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _digest(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
