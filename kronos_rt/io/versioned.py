"""The version number that every stored format carries, and the one check of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kronos_rt.errors import KronosError


@dataclass(frozen=True)
class StoredFormat:
    """A kind of file or folder that users keep. Every version from 1 to `version` can be read.

    Attributes:
        version: the version that this release writes.
        error: the exception class for a file that can't be read.
    """

    version: int
    error: type[KronosError]

    def stamp(self, content: Mapping[str, Any]) -> dict[str, Any]:
        """Return `content` with the current version as its first key."""
        return {"version": self.version, **content}

    def check(self, content: Any, source: object) -> int:
        """Return the version of a stored JSON object.

        Args:
            content: the parsed JSON.
            source: the file's name, for messages.

        Raises:
            KronosError: as `error`, if there is no valid version, or a later release wrote the file.
        """
        version = content.get("version") if isinstance(content, Mapping) else None
        if type(version) is not int or version < 1:
            raise self.error(f"{source} is damaged: it has no valid format version")
        if version > self.version:
            raise self.error(
                f"{source} has format version {version}; this release reads {self.version}. Upgrade kronos-rt."
            )
        return version
