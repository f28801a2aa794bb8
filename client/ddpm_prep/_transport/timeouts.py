"""The error for a wait that has been too long. It says where the time went."""

import time

import grpc

from ddpm_prep._transport import statuses
from ddpm_prep._transport.calls import Sender
from ddpm_prep._transport.connection import Connection
from ddpm_prep.errors import Busy, StillLoading, Unavailable
from ddpm_prep.v1 import prep_pb2

_ASKING_S = 1.0  # how long the server gets to describe its load


def explain(sender: Sender, waited: float) -> Unavailable:
    connection, failure, sent_at = sender.connection, sender.last_failure, sender.sent_at
    causes = [str(failure)] if failure else []
    if sent_at is not None and not isinstance(failure, StillLoading):
        unanswered = time.monotonic() - sent_at
        causes.append(f"Deadline exceeded with the call unanswered for {unanswered:.1f} s")
    if isinstance(failure, StillLoading):
        causes.append("raise timeout")
    elif not connection.has_answered:
        causes += statuses.guess_cause(str(failure), connection.is_secure)
    elif isinstance(failure, Busy) or sent_at is not None:
        causes += _describe_load(connection)
    error_type = Busy if isinstance(failure, Busy) else Unavailable
    return error_type(statuses.no_result(connection.address, waited, causes))


def _describe_load(connection: Connection) -> list[str]:
    try:
        raw = connection.start_call("GetInfo", b"", 0, _ASKING_S).result()
    except grpc.RpcError as failure:
        if isinstance(statuses.translate(failure), Busy):
            return ["the server is at its max_calls"]
        return ["the server does not answer other calls either"]
    load = prep_pb2.GetInfoResponse.FromString(raw).load
    if not (load.callers or load.running_seconds):
        return []
    if load.running_seconds > load.pass_seconds:  # Nobody knows yet how long this pass takes.
        speed = f"a forward pass has run for {load.running_seconds:.2f} s and has not ended"
    else:
        speed = (
            f"a forward pass takes about {load.pass_seconds:.2f} s, so a turn for each takes "
            f"{max(load.callers, 1) * load.pass_seconds:.1f} s"
        )
    return [
        f"{load.callers} in the queue for the server's models, where {speed}; "
        "raise timeout, lower the model's micro_batch or look_ahead, or add a replica"
    ]
