"""Asks a server about itself, and remembers its limits and whether it can share memory."""

import math

from ddpm_prep._core.info import Info, Limits
from ddpm_prep._transport import background, regions
from ddpm_prep._transport.calls import Sender
from ddpm_prep._transport.connection import Connection
from ddpm_prep._wire import framing
from ddpm_prep._wire.info import read_info
from ddpm_prep.v1 import prep_pb2


def ask(connection: Connection) -> Info:
    return background.run(connection, _ask)


def limits_have_changed(connection: Connection, limits: Limits) -> bool:
    """A server that finds a piece too large may have been restarted with other limits."""
    return ask(connection).limits != limits


def _ask(sender: Sender) -> Info:
    connection = sender.connection
    message, _ = framing.decode(prep_pb2.GetInfoResponse, sender.call("GetInfo", b""))
    info = read_info(message, connection.may_share_memory and bool(regions.attach(message.probe)))
    connection.limits = info.limits
    connection.no_shared_memory_until = 0 if info.shared_memory else math.inf
    return info
