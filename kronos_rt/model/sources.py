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


class Published(NamedTuple):
    """A model that the authors published: the hub ids of its two parts, and its key in `SIZES`."""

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
    """Return the published model that an alias or a hub id names, or None if it names none."""
    name = os.fspath(source).partition("@")[0].lower()
    return PUBLISHED.get(name.removeprefix("neoquasar/"))


def local_folder(source: Source) -> Path | None:
    """Return the folder on this machine that a source names, or None if the source is on the hub.

    A checkpoint folder in the working directory wins over an alias or a hub id of the same name.

    Raises:
        ModelError: if the source is not a folder, an alias or a hub id.
    """
    path = user_path(source)
    if isinstance(source, str) and not (path / CONFIG).is_file():
        if source.lower() == "demo":
            return DEMO_FOLDER
        if published(source) or source.startswith("NeoQuasar/"):
            return None
        # If the folder "runs" exists, "runs/first" is a mistyped path, and must not be sent to the hub.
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
    """Return a source's local folder, and download it first if it is on the hub and not in the hub's cache.

    Args:
        source: an alias, a hub id or a folder. A hub id may end in `@revision`.
        revision: the revision on the hub.
        **hub_options: passed to `hub.fetch`.

    Raises:
        ModelError: if the source can't be found or downloaded, or two different revisions are given.
    """
    if folder := local_folder(source):
        return folder
    repo, _, pinned = os.fspath(source).partition("@")
    if pinned and revision and pinned != revision:
        raise ModelError(f"{os.fspath(source)} and revision={revision!r} disagree. Give one of them.")
    revision = revision or pinned or None
    if known := published(repo):
        repo = known.predictor

    from kronos_rt.model import hub  # slow to import, and local models never need it

    return hub.fetch(repo, revision, **hub_options)
