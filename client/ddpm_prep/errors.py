"""Every exception that ddpm-prep raises, on either side of the wire."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

# What a terminal obeys, what breaks or reorders a line, and a file name's bytes that are no UTF-8.
_CONTROLS = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: str) -> str:
    """`text` on one line, with control characters written as Python's escapes."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


class Error(Exception):
    """The base of all ddpm-prep errors.

    Each argument is one line of the message. Within a line, control characters show as escapes, so
    a file name or a prompt can neither command a terminal nor start a line of its own.
    """

    def __str__(self) -> str:
        return "\n".join(printable(str(line)) for line in self.args)


class InvalidInput(Error, ValueError):
    """An argument breaks a rule. Repeating the call cannot help."""


class TooLarge(InvalidInput):
    """The input passes a stated limit, such as those that `Client.info` lists."""


class OutOfMemory(TooLarge):
    """The server's device has no memory for even one sample. That may pass."""


class UnknownImageSet(Error):
    """The server does not hold the image set. Streams handle this by uploading it again."""


class Unauthenticated(Error):
    """The server needs a token, or another one."""


class Unavailable(Error):
    """The server gave no answer in time. The same call may work later."""


class Busy(Unavailable):
    """The server has no room for the call at the moment."""


class StillLoading(Unavailable):
    """The server has started, and is loading its models."""


class ModelMismatch(Error):
    """The server, or one of its replicas, no longer hosts the model that the client first saw."""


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
