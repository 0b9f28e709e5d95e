"""The errors that bad input raises. A command prints any of them in one line, and exits with status 2."""

from collections.abc import Iterator
from contextlib import contextmanager


class KronosError(ValueError):
    """The base of every error that the user can fix."""


class DataError(KronosError):
    """Bars or timestamps that can't be used."""


class ModelError(KronosError):
    """A checkpoint or bundle that can't be found or read, or whose tokenizer does not match."""


class OptionError(KronosError):
    """An option out of range, or a request past a limit."""


class BackendError(KronosError):
    """A backend or device that is missing, out of memory or gives wrong results."""


class MissingExtraError(BackendError, ImportError):
    """An optional dependency that is not installed."""


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn a failed import inside the block into an error that gives the install command.

    Args:
        extra: the name of the extra that brings the missing package, such as "torch".
        feature: what needs it, such as "training".

    Raises:
        MissingExtraError: if the block imports a package that is not installed.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{feature} needs {error.name}, which is not installed: "
            f'run `pip install ".[{extra}]"` in your clone of kronos-rt'
        ) from error
