"""What bad input raises. A command prints any of these in one line and exits 2."""


class KronosError(ValueError):
    """The base of every error that the user can mend."""


class DataError(KronosError):
    """Bars or timestamps that can't be used."""


class ModelError(KronosError):
    """A checkpoint or bundle that can't be had, read or paired."""


class OptionError(KronosError):
    """An option out of range, or a request past a limit."""


class BackendError(KronosError):
    """A backend or device that is missing, out of memory or gives wrong results."""
