"""A repository on the Hugging Face hub: from its cache if that is complete, and otherwise downloaded."""

import json
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from kronos_rt.errors import ModelError
from kronos_rt.model.storage import CONFIG, FILES, MANIFEST, TOKENIZER, WEIGHTS

# How long we wait for the hub to list a repository. The hub's client has limits of its own for each file.
LISTING_SECONDS = 15


def fetch(
    repo: str,
    revision: str | None,
    *,
    cache_dir: str | Path | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
    force_download: bool = False,
    needs_manifest: bool = False,
) -> Path:
    """Return the folder of a repository in the hub's cache.

    A complete cached copy is used without asking the hub. So a restart never changes the weights, and no fault of the
    network can stop it.

    Args:
        repo: the hub id.
        revision: a branch, a tag or a commit; by default the main branch.
        cache_dir: the hub's cache folder.
        token: the token for a private repository.
        local_files_only: never download.
        force_download: download even if the cache has a complete copy.
        needs_manifest: ask the hub if the cached copy has no manifest. Another program, such as the reference, may
            have downloaded only the predictor's files.

    Raises:
        ModelError: if the repository is needed from the hub and can't be downloaded.
    """
    try:
        folder = None if force_download else _cached(repo, revision, cache_dir)
        if folder and (not needs_manifest or (folder / MANIFEST).exists()):
            return folder
        if local_files_only:
            raise FileNotFoundError("local_files_only is set")
        # `snapshot_download` would do this too, but it waits for ever for a hub that doesn't answer.
        listing = HfApi().model_info(repo, revision=revision, timeout=LISTING_SECONDS, token=token)
        present = {file.rfilename for file in listing.siblings or []}
        # The predictor's config comes last, so that an interrupted download never looks complete.
        for name in sorted(present.intersection(FILES), key=lambda name: (name == CONFIG, name)):
            hf_hub_download(
                repo, name, revision=revision, cache_dir=cache_dir, token=token, force_download=force_download
            )
        if folder := _cached(repo, revision, cache_dir):
            return folder
        raise FileNotFoundError(f"the hub lists no {CONFIG} with its {WEIGHTS}")
    except Exception as error:  # the hub's client also raises its HTTP library's errors, of no common base class
        wanted = f"{repo} at {revision}" if revision else repo
        if not force_download:
            wanted += ", and the hub's cache holds no complete copy"
        raise ModelError(
            f"Can't download {wanted} ({_cause(error)}). Check the name, the network, any proxy and HF_TOKEN. Set "
            "HF_ENDPOINT to use a mirror of the hub, or name a local folder. The built-in model 'demo' needs no "
            "download."
        ) from error


def _cached(repo: str, revision: str | None, cache_dir: str | Path | None) -> Path | None:
    """Return the cached folder of a repository, or None if it is missing or lacks a file."""
    try:
        folder = Path(
            snapshot_download(repo, revision=revision, cache_dir=cache_dir, allow_patterns=FILES, local_files_only=True)
        )
    except LocalEntryNotFoundError:
        return None
    held = {name for name in FILES if (folder / name).is_file()}
    module = {CONFIG, WEIGHTS}
    tokenizer = {f"{TOKENIZER}/{name}" for name in module}
    is_complete = held == set(FILES) if MANIFEST in held else module <= held or held == tokenizer
    return folder if is_complete else None


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return "the answer is not the hub's: a proxy or a network's login page may be in the way"
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
