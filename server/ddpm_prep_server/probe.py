"""The container's health check: `python -m ddpm_prep_server.probe HOST:HEALTH_PORT`."""

import click
import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

_TIMEOUT_S = 5


@click.command()
@click.argument("address")
def probe(address: str) -> None:
    """Exit 0 if the health port at ADDRESS says SERVING, and 1 otherwise."""
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check  # type: ignore[attr-defined]
        try:
            reply = check(health_pb2.HealthCheckRequest(), timeout=_TIMEOUT_S)
        except grpc.RpcError as error:
            raise click.ClickException(f"no answer from {address}: {error.details()}") from None
    if reply.status != reply.SERVING:
        raise click.ClickException(f"the server is {reply.ServingStatus.Name(reply.status)}")


if __name__ == "__main__":
    probe()
