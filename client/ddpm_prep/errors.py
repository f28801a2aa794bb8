"""Every exception that ddpm-prep raises, on either side of the wire."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of all ddpm-prep errors."""


class InvalidInput(Error, ValueError):
    """An argument breaks a rule. Repeating the call cannot help."""


class TooLarge(InvalidInput):
    """The call passes one of the limits that `Client.info` lists."""


class UnknownImageSet(Error):
    """The server does not hold the image set. Streams handle this by uploading it again."""


class Unauthenticated(Error):
    """The server needs a token, or another one."""


class Unavailable(Error):
    """The server gave no answer in time. The same call may work later."""


class Busy(Unavailable):
    """The server has no room for the call at the moment."""


class ModelMismatch(Error):
    """A replica hosts other weights, or another precision, under the model's name."""


class MissingOutput(Error, AttributeError):
    """A `Batch` does not hold the tensor that was read."""


class MissingExtra(Error, ImportError):
    """An optional dependency is not installed."""


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import in the block into the command that fixes it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"{purpose} needs {error.name}, which comes with ddpm-prep[{extra}]; "
            f"in a checkout of ddpm-prep, run: pip install '.[{extra}]'"
        ) from error
