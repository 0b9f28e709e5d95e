"""From a model's name (an alias, a hub id or a path) to a local folder."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from kronos_rt.errors import ModelError
from kronos_rt.io.files import user_path
from kronos_rt.model.storage import CONFIG, WEIGHTS

Source = str | os.PathLike[str]

DEMO_FOLDER = Path(__file__).resolve().parent / "demo"
MANIFEST = "kronos_rt.json"
TOKENIZER = "tokenizer"  # the subfolder of a checkpoint that records its own
FILES = [MANIFEST, CONFIG, WEIGHTS, f"{TOKENIZER}/{CONFIG}", f"{TOKENIZER}/{WEIGHTS}"]


class Published(NamedTuple):
    predictor: str
    tokenizer: str
    size: str


PUBLISHED = {
    "kronos-mini": Published("NeoQuasar/Kronos-mini", "NeoQuasar/Kronos-Tokenizer-2k", "mini"),
    "kronos-small": Published("NeoQuasar/Kronos-small", "NeoQuasar/Kronos-Tokenizer-base", "small"),
    "kronos-base": Published("NeoQuasar/Kronos-base", "NeoQuasar/Kronos-Tokenizer-base", "base"),
}
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>.+))?", re.ASCII)


def published(source: Source) -> Published | None:
    """The published model that an alias or a hub id names, if it names one."""
    name = os.fspath(source).partition("@")[0].lower()
    return PUBLISHED.get(name.removeprefix("neoquasar/"))


def local_folder(source: Source) -> Path | None:
    """The folder on this machine that a source names, or None if it is to be had from the hub."""
    path = user_path(source)
    if isinstance(source, str) and not (path / CONFIG).is_file():
        if source.lower() == "demo":
            return DEMO_FOLDER
        if published(source) or source.startswith("NeoQuasar/"):
            return None
        # "runs/first" is a mistyped path if "runs" is here, and the hub has no business hearing of it.
        if _HUB_ID.fullmatch(source) and not path.parent.is_dir():
            return None
    if path.is_file():
        raise ModelError(f"{path} is a file. Name the folder that holds {CONFIG} and {WEIGHTS}.")
    if not path.is_dir() or source == "":
        raise ModelError(
            f"There is no model {os.fspath(source)!r}. Name a folder, a hub id (owner/name), "
            f"or one of {', '.join(PUBLISHED)}, demo."
        )
    return path


def find_folder(source: Source, revision: str | None = None, **hub_options: Any) -> Path:
    """The source's folder, downloaded if need be. A hub id may end in `@revision`; offline, the cache serves."""
    if folder := local_folder(source):
        return folder
    repo, _, pinned = os.fspath(source).partition("@")
    if pinned and revision and pinned != revision:
        raise ModelError(f"{os.fspath(source)} and revision={revision!r} disagree. Give one of them.")
    revision = revision or pinned or None
    if known := published(repo):
        repo = known.predictor

    from huggingface_hub import snapshot_download  # slow to import, and local models never need it

    try:
        return Path(snapshot_download(repo, revision=revision, allow_patterns=FILES, **hub_options))
    except Exception as error:  # the hub's client lets its transport's errors through, and they share no base
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"Can't download {repo}{f' at {revision}' if revision else ''}, and the hub's cache holds no complete "
            f"copy ({type(error).__name__}: {cause}). Check the name, the network and HF_TOKEN, or name a local "
            "folder. The built-in model 'demo' needs no download."
        ) from error
