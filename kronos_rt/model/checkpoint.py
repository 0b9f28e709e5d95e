"""A predictor with its tokenizer and context length, as NumPy arrays. Nothing here imports torch."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kronos_rt.errors import ModelError, OptionError
from kronos_rt.io.files import atomic, is_system_file, user_path
from kronos_rt.model import sources, storage
from kronos_rt.model.config import BAR_WIDTH, SIZES, Config, PredictorConfig, Size, TokenizerConfig, named_size
from kronos_rt.model.manifest import (
    MAX_CONTEXT,
    CheckpointManifest,
    TrainingDates,
    is_context,
    read_manifest,
    write_manifest,
)
from kronos_rt.model.sources import Source
from kronos_rt.model.storage import TOKENIZER, Tensors


@dataclass(eq=False)
class Checkpoint:
    """A predictor and its tokenizer, with everything that is needed to run them.

    Attributes:
        name: what the user called the model, for messages.
        predictor_config: the predictor's shape.
        predictor: its whole `state_dict`, buffers included, in float32.
        tokenizer_config: the tokenizer's shape.
        tokenizer: its whole `state_dict`, in float32 except for the two `*basis` tables of integers.
        context: the largest number of bars that the predictor reads at once.
        is_demo: whether this is the built-in demonstration model, or was copied or fine-tuned from it.
        training_dates: the period that it was trained and validated on, or None if that is not recorded.

    Raises:
        ModelError: if the predictor can't read the tokenizer's tokens.
    """

    name: str
    predictor_config: PredictorConfig
    predictor: Tensors = field(repr=False)
    tokenizer_config: TokenizerConfig
    tokenizer: Tensors = field(repr=False)
    context: int
    is_demo: bool = False
    training_dates: TrainingDates | None = None

    def __post_init__(self) -> None:
        check_pair(self.name, self.predictor_config, self.tokenizer_config)


def check_pair(name: str, predictor: PredictorConfig, tokenizer: TokenizerConfig) -> None:
    """Raise ModelError unless the tokenizer reads bars and makes tokens that the predictor called `name` reads."""
    if (predictor.s1_bits, predictor.s2_bits) != (tokenizer.s1_bits, tokenizer.s2_bits):
        raise ModelError(
            f"The tokenizer makes tokens of {tokenizer.s1_bits} + {tokenizer.s2_bits} bits, but {name} reads "
            f"{predictor.s1_bits} + {predictor.s2_bits}. Use the tokenizer that it was trained with."
        )
    if tokenizer.d_in != BAR_WIDTH:
        raise ModelError(
            f"The tokenizer of {name} reads {tokenizer.d_in} columns, but a bar has {BAR_WIDTH}. "
            "Use one trained on open, high, low, close, volume and amount."
        )


def load_checkpoint(
    model: Source, tokenizer: Source | None = None, *, revision: str | None = None, max_context: int | None = None
) -> Checkpoint:
    """Read a model, with the tokenizer and context length that belong to it.

    Args:
        model: an alias, a hub id or a folder.
        tokenizer: the same for the tokenizer; by default the one that the model records. It is another repository,
            so its revision is pinned as `owner/name@revision`.
        revision: the predictor's revision on the hub.
        max_context: a context length to use in place of the model's.

    Returns:
        The checkpoint.

    Raises:
        ModelError: if a file is missing or damaged, or the tokenizer is unknown or does not match.
        OptionError: if `max_context` is out of range, or `revision` is given for a local folder.
    """
    name = os.fspath(model)
    check_context(max_context)
    local = sources.local_folder(model)
    if local and revision is not None:
        raise OptionError(f"revision applies to a model on the hub, and {name} is a local one")
    published = None if local else sources.published(model)
    folder = local or sources.find_folder(model, revision, needs_manifest=tokenizer is None and not published)
    config = storage.read_config(folder, PredictorConfig)
    manifest = read_manifest(folder)

    if tokenizer is not None:
        tokenizer_folder = find_tokenizer(tokenizer)
    elif manifest:
        tokenizer_folder = folder / TOKENIZER
    elif published:
        tokenizer_folder = sources.find_folder(published.tokenizer)
    else:
        # Guessing by shape would pair a fine-tuned predictor with the wrong tokens, and nothing would show it.
        raise ModelError(
            f"{name} does not record its tokenizer. Name the one that it was trained with (tokenizer=, or "
            "--tokenizer): a folder, NeoQuasar/Kronos-Tokenizer-base (small, base) or NeoQuasar/Kronos-Tokenizer-2k "
            "(mini)."
        )
    tokenizer_config = storage.read_config(tokenizer_folder, TokenizerConfig)
    tokenizer_tensors = storage.read_weights(tokenizer_folder, tokenizer_config)

    if published and tokenizer is not None:
        # The two published tokenizers have weights of the same shapes, and only group_size tells them apart.
        expected_group_size = SIZES[published.size].tokenizer.group_size
        if tokenizer_config.group_size != expected_group_size:
            raise ModelError(f"The tokenizer {tokenizer} does not match {name}, which needs {published.tokenizer}.")
    if manifest and tokenizer_folder != folder / TOKENIZER and not _holds(folder / TOKENIZER, tokenizer_tensors):
        raise ModelError(
            f"The tokenizer {tokenizer} does not match {name}, which was trained with the one in its own "
            "folder. Leave the tokenizer out."
        )

    if max_context is not None:
        context = int(max_context)
    elif manifest:
        context = manifest.context
    elif published:
        context = SIZES[published.size].context
    else:
        context = _default_context(config, tokenizer_config)
    return Checkpoint(
        name=name,
        predictor_config=config,
        predictor=storage.read_weights(folder, config),
        tokenizer_config=tokenizer_config,
        tokenizer=tokenizer_tensors,
        context=context,
        is_demo=is_demo(folder),
        training_dates=manifest.training_dates if manifest else None,
    )


def is_demo(folder: Path) -> bool:
    """Return whether the module in `folder`, whose weights have been read, is the demo model's or comes from it."""
    manifest = read_manifest(folder)
    return (manifest is not None and manifest.is_demo) or storage.has_demo_mark(folder)


def _holds(tokenizer_folder: Path, tensors: Tensors) -> bool:
    """Return whether a tokenizer's folder stores exactly these tensors."""
    stored = storage.read_weights(tokenizer_folder, storage.read_config(tokenizer_folder, TokenizerConfig))
    return stored.keys() == tensors.keys() and all(np.array_equal(stored[name], tensors[name]) for name in stored)


def find_tokenizer(source: Source, revision: str | None = None, **hub_options: Any) -> Path:
    """Return the local folder of a tokenizer.

    Args:
        source: the tokenizer, or a model that records it, as an alias, a hub id or a folder.
        revision: the source's revision on the hub. A published predictor's revision does not apply to its tokenizer.
        **hub_options: passed to `hub.fetch`.

    Raises:
        ModelError: if the source can't be found or downloaded.
    """
    if not sources.local_folder(source) and (published := sources.published(source)):
        source, revision = published.tokenizer, None
    folder = sources.find_folder(source, revision, **hub_options)
    # A run that trains only a tokenizer writes the subfolder, with no predictor or manifest beside it.
    trained_alone = (folder / TOKENIZER).is_dir() and not (folder / storage.CONFIG).exists()
    return folder / TOKENIZER if read_manifest(folder) or trained_alone else folder


def save_checkpoint(checkpoint: Checkpoint, folder: Source) -> None:
    """Atomically write a folder that holds all that `load_checkpoint` needs.

    Args:
        checkpoint: what to save.
        folder: a new folder, an empty one, or an earlier checkpoint to replace.

    Raises:
        ModelError: if `folder` is a file or holds other files, if the weights are misshapen or not finite, or if a
            file can't be written.
    """
    folder = user_path(folder)
    if folder.is_file():
        raise ModelError(f"{folder} is a file. Name a folder to save the checkpoint in.")
    for path in folder.rglob("*"):
        is_ours = path.relative_to(folder).as_posix() in (*storage.FILES, TOKENIZER)
        if not is_ours and not is_system_file(path.name):
            raise ModelError(f"{folder} holds {path.name}, which saving there would delete. Name a new folder.")
    with atomic(folder) as staged:
        write_checkpoint(checkpoint, staged)


def write_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    """Write a checkpoint into `folder` file by file, and leave whatever else the folder holds.

    The manifest comes last, so a new folder does not load until it is complete.

    Raises:
        ModelError: if the weights are misshapen or not finite, or a file can't be written.
    """
    storage.write_module(folder / TOKENIZER, checkpoint.tokenizer_config, checkpoint.tokenizer, checkpoint.is_demo)
    storage.write_module(folder, checkpoint.predictor_config, checkpoint.predictor, checkpoint.is_demo)
    write_manifest(folder, CheckpointManifest(checkpoint.context, checkpoint.is_demo, checkpoint.training_dates))


def random_checkpoint(size_or_configs: str | Size | tuple[Any, ...], seed: int = 0) -> Checkpoint:
    """Return a checkpoint with random weights, for tests and timing.

    Args:
        size_or_configs: the name of a size, or (predictor config, tokenizer config[, context]).
        seed: the same seed gives the same weights.

    Raises:
        ModelError: if there is no such size, or the two configs don't fit each other.
    """
    if isinstance(size_or_configs, str):
        name, size = f"random-{size_or_configs}", named_size(size_or_configs)
    else:
        name, size = "random", Size(*size_or_configs)
    rng = np.random.default_rng(seed)
    predictor, tokenizer = _random_tensors(size.predictor, rng), _random_tensors(size.tokenizer, rng)
    return Checkpoint(name, size.predictor, predictor, size.tokenizer, tokenizer, size.context)


def _random_tensors(config: Config, rng: np.random.Generator) -> Tensors:
    tensors = storage.buffers(config)
    for name, shape in config.shapes().items():
        if name not in tensors:
            # A matrix keeps the scale of its input. Biases are not 0 and gains are not 1, so that a test fails if
            # the code under test leaves one out.
            deviation = shape[1] ** -0.5 if len(shape) == 2 else 0.1
            values = rng.random(shape, np.float32)
            values -= 0.5
            values *= deviation * 12**0.5  # a uniform number's deviation is 1 / sqrt(12)
            tensors[name] = values + 1 if "norm" in name else values
    return tensors


def _default_context(predictor: PredictorConfig, tokenizer: TokenizerConfig) -> int:
    """Return the context of a model that records none: mini's if it has mini's shapes, else the reference's 512."""
    mini = SIZES["mini"]
    is_mini = predictor.shapes() == mini.predictor.shapes() and tokenizer.shapes() == mini.tokenizer.shapes()
    return mini.context if is_mini else SIZES["small"].context


def check_context(max_context: Any) -> None:
    """Raise OptionError unless `max_context` is None or a valid context length."""
    if max_context is not None and not is_context(max_context):
        raise OptionError(f"max_context must be a whole number from 1 to {MAX_CONTEXT}, not {max_context!r}")
