"""A predictor with its tokenizer and context length, as NumPy arrays. Nothing here imports torch."""

import os
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from kronos_rt.errors import ModelError, OptionError
from kronos_rt.io.files import atomic, user_path
from kronos_rt.model import sources, storage
from kronos_rt.model.config import BAR_WIDTH, SIZES, Config, PredictorConfig, Size, TokenizerConfig, named_size
from kronos_rt.model.sources import MANIFEST, TOKENIZER, Source
from kronos_rt.model.storage import Tensors

FORMAT_VERSION = 1
MAX_CONTEXT = 65_536


@dataclass(eq=False)
class Checkpoint:
    """Each mapping is a whole `state_dict`, buffers included: float32, but for the tokenizer's two `*basis`."""

    name: str
    predictor_config: PredictorConfig
    predictor: Tensors = field(repr=False)
    tokenizer_config: TokenizerConfig
    tokenizer: Tensors = field(repr=False)
    context: int
    is_demo: bool = False

    def __post_init__(self) -> None:
        check_pair(self.name, self.predictor_config, self.tokenizer_config)


def check_pair(name: str, predictor: PredictorConfig, tokenizer: TokenizerConfig) -> None:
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
    """Read a model by alias, hub id or folder, with the tokenizer and context length that belong to it.

    `revision` is the predictor's. A tokenizer is another repository, and is pinned as `owner/name@revision`.
    """
    name = os.fspath(model)
    check_context(max_context)
    local = sources.local_folder(model)
    if local and revision is not None:
        raise OptionError(f"revision applies to a model on the hub, and {name} is a local one")
    folder = local or sources.find_folder(model, revision)
    config = storage.read_config(folder, PredictorConfig)
    manifest = _read_manifest(folder)
    known = None if local else sources.published(model)

    if tokenizer is not None:
        tokenizer_folder = find_tokenizer(tokenizer)
    elif manifest:
        tokenizer_folder = folder / TOKENIZER
    elif known:
        tokenizer_folder = sources.find_folder(known.tokenizer)
    else:
        # Guessing by shape would pair a fine-tuned predictor with the wrong tokens, and nothing would show it.
        raise ModelError(
            f"{name} does not record its tokenizer. Name the one that it was trained with (tokenizer=, or "
            "--tokenizer): a folder, NeoQuasar/Kronos-Tokenizer-base (small, base) or NeoQuasar/Kronos-Tokenizer-2k "
            "(mini)."
        )
    tokenizer_config = storage.read_config(tokenizer_folder, TokenizerConfig)
    tokenizer_tensors = storage.read_weights(tokenizer_folder, tokenizer_config)

    # The two published tokenizers have tensors of the same shapes, and only group_size tells them apart.
    if known and tokenizer is not None and tokenizer_config.group_size != SIZES[known.size].tokenizer.group_size:
        raise ModelError(f"The tokenizer {tokenizer} does not match {name}, which needs {known.tokenizer}.")
    if manifest and tokenizer_folder != folder / TOKENIZER:
        own = storage.read_weights(folder / TOKENIZER, storage.read_config(folder / TOKENIZER, TokenizerConfig))
        if own.keys() != tokenizer_tensors.keys() or any(not np.array_equal(own[k], tokenizer_tensors[k]) for k in own):
            raise ModelError(
                f"The tokenizer {tokenizer} does not match {name}, which was trained with the one in its own "
                "folder. Leave the tokenizer out."
            )

    if manifest:
        context = manifest["context"]
    else:
        context = SIZES[known.size].context if known else _usual_context(config, tokenizer_config)
    is_demo = folder.resolve() == sources.DEMO_FOLDER or manifest.get("demo") is True
    tensors = storage.read_weights(folder, config)
    return Checkpoint(name, config, tensors, tokenizer_config, tokenizer_tensors, int(max_context or context), is_demo)


def find_tokenizer(source: Source, revision: str | None = None, **hub_options: Any) -> Path:
    """The folder of a tokenizer, given that tokenizer or a model that records it."""
    if not sources.local_folder(source) and (known := sources.published(source)):
        source, revision = known.tokenizer, None
    folder = sources.find_folder(source, revision, **hub_options)
    trained_alone = (folder / TOKENIZER).is_dir() and not (folder / storage.CONFIG).exists()
    return folder / TOKENIZER if _read_manifest(folder) or trained_alone else folder


def save_checkpoint(checkpoint: Checkpoint, folder: Source) -> None:
    """Write a folder that `load_checkpoint` needs nothing beside. It replaces a checkpoint, and nothing else."""
    folder = user_path(folder)
    if folder.is_file():
        raise ModelError(f"{folder} is a file. Name a folder to save the checkpoint in.")
    for path in folder.rglob("*"):
        if path.relative_to(folder).as_posix() not in (*sources.FILES, TOKENIZER):
            raise ModelError(f"{folder} holds {path.name}, which saving there would delete. Name a new folder.")
    with atomic(folder) as staged:
        write_checkpoint(checkpoint, staged)


def write_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    """Write in place, file by file. The manifest comes last, so a new folder is no checkpoint until it is whole."""
    storage.write_module(folder / TOKENIZER, checkpoint.tokenizer_config, checkpoint.tokenizer)
    storage.write_module(folder, checkpoint.predictor_config, checkpoint.predictor)
    manifest = {"version": FORMAT_VERSION, "context": checkpoint.context, "demo": checkpoint.is_demo}
    storage.write_json(folder / MANIFEST, manifest)


def random_checkpoint(size_or_configs: str | Size | tuple[Any, ...], seed: int = 0) -> Checkpoint:
    """Random weights of a named size, or of (predictor config, tokenizer config[, context]), for tests and timing."""
    named = isinstance(size_or_configs, str)
    size = named_size(size_or_configs) if isinstance(size_or_configs, str) else Size(*size_or_configs)
    rng = np.random.default_rng(seed)
    predictor, tokenizer = _random_tensors(size.predictor, rng), _random_tensors(size.tokenizer, rng)
    name = f"random-{size_or_configs}" if named else "random"
    return Checkpoint(name, size.predictor, predictor, size.tokenizer, tokenizer, size.context)


def _random_tensors(config: Config, rng: np.random.Generator) -> Tensors:
    tensors = storage.buffers(config)
    for name, shape in config.shapes().items():
        if name not in tensors:
            # A matrix keeps its input's scale. Biases and gains stray from 0 and 1, so that dropping one shows.
            deviation = shape[1] ** -0.5 if len(shape) == 2 else 0.1
            values = rng.random(shape, np.float32)
            values -= 0.5
            values *= deviation * 12**0.5
            tensors[name] = values + 1 if "norm" in name else values
    return tensors


def _read_manifest(folder: Path) -> dict[str, Any]:
    """What we record beside the published files; empty for a folder that the reference saved."""
    file = folder / MANIFEST
    if not file.exists():
        return {}
    manifest = storage.read_json(file)
    version = manifest.get("version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ModelError(
            f"{file} has format version {version}; this release reads {FORMAT_VERSION}. Upgrade kronos-rt."
        )
    if version != FORMAT_VERSION or not _is_context(manifest.get("context")):
        raise ModelError(f"{file} has no valid version and context. Copy the checkpoint again.")
    return manifest


def _usual_context(predictor: PredictorConfig, tokenizer: TokenizerConfig) -> int:
    """For a pair that records none: mini's if it has mini's shape and kind of tokenizer, else the reference's 512."""
    mini = SIZES["mini"]
    is_mini = predictor.shapes() == mini.predictor.shapes() and tokenizer.shapes() == mini.tokenizer.shapes()
    return mini.context if is_mini else SIZES["small"].context


def check_context(max_context: Any) -> None:
    if max_context is not None and not _is_context(max_context):
        raise OptionError(f"max_context must be a whole number from 1 to {MAX_CONTEXT}, not {max_context!r}")


def _is_context(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and 1 <= int(value) <= MAX_CONTEXT
