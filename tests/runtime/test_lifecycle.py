import json
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures import TimeoutError as FutureTimeout

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import ddpm_prep
from ddpm_prep.v1 import prep_pb2
from tests.support.harness import (
    Server,
    array,
    free_port,
    pixels,
    run,
    run_cli,
    run_python,
    tensor,
    wait_until,
)

SLOW = "--model=slow=tests.support.factories:slow_witness,micro_batch=1", "--device=cpu"


def status(address, service=""):
    with grpc.insecure_channel(address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=service), 60, wait_for_ready=True
        )
    return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)


@pytest.mark.extended
def test_health_follows_start_up_and_sigterm_lets_calls_finish(host):
    health = f"127.0.0.1:{free_port()}"
    with Server(*SLOW, "--health-port", health.split(":")[1], wait=False) as server:
        wait_until(lambda: any(c.status == "LISTEN" for c in server.process.net_connections()))
        assert (status(health), status(health, "liveness")) == ("NOT_SERVING", "SERVING")
        server.await_serving()
        assert status(health) == "SERVING"

        request = prep_pb2.PrepareRequest(
            images=tensor(pixels(15, 3, 2, 2)), seed=0, model={"name": "slow"}
        )
        call = server.stub().Prepare.future(request, 60)
        wait_until(lambda: server.metric("model_calls_waiting") == 1)
        server.process.terminate()
        wait_until(lambda: server.events("draining"))
        assert status(health) == "NOT_SERVING"
        assert not call.done()
        assert array(call.result().batch.source_x0_hat).shape == (15, 3, 2, 2)
        assert server.process.wait(30) == 0


def test_health_knows_its_names_and_declines_watchers(server):
    for address in server.address, server.health_address:
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            status(address, "another")
        health = health_pb2_grpc.HealthStub(grpc.insecure_channel(address))
        watch = health.Watch(health_pb2.HealthCheckRequest(), 10)
        assert watch.code() == grpc.StatusCode.UNIMPLEMENTED


@pytest.mark.extended
def test_a_trainer_waits_for_a_server_that_is_loading(tmp_path):
    path, gate = tmp_path / "s", tmp_path / "gate"
    model = "--model=m=tests.support.factories:gated", "--device=cpu"
    with (
        Server(*model, listen=f"unix:{path}", env={"GATE": str(gate)}, wait=False),
        ddpm_prep.Client(f"unix:{path}") as patient,
        ddpm_prep.Client(f"unix:{path}", timeout=2) as hasty,
        ThreadPoolExecutor(1) as pool,
    ):
        wait_until(path.exists)
        waiting = pool.submit(patient.info)
        assert "another server is using it" in run_cli("serve", f"--listen=unix:{path}").stderr
        with pytest.raises(ddpm_prep.Unavailable, match="still loading its models; raise timeout"):
            hasty.info()
        with pytest.raises(FutureTimeout):
            waiting.result(4)  # A wrong address would have failed by now.
        gate.touch()
        assert list(waiting.result().models) == ["m"]


def test_sigterm_works_as_pid_1():
    prefix = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"]
    if run([*prefix, "true"]).returncode:
        pytest.skip("this user may not make a PID namespace")
    with Server(prefix=prefix) as server:
        [init] = server.process.children()
        init.terminate()
        assert server.process.wait(30) == 0


@pytest.mark.parametrize(
    "option", ["--listen=127.0.0.1:", "--listen=localhost:", "--health-port=", "--metrics-port="]
)
def test_a_taken_port_is_named(server, option):
    port = server.address.split(":")[1]
    result = run_cli("serve", "--listen=127.0.0.1:0", option + port)
    assert result.returncode == 2
    assert f"port {port}" in result.stderr


@pytest.mark.extended
def test_a_wrong_address_fails_soon_even_with_a_long_timeout():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(ddpm_prep.Unavailable, match=rf"{address} after \d\.\d s.*refused"):
            ddpm_prep.Client(address, timeout=200).info()


def test_a_closed_client_says_so(server):
    with server.client() as client:
        pass
    with pytest.raises(ddpm_prep.Error, match="closed"):
        client.info()


def test_metrics_count_calls_time_bytes_and_the_cache(host):
    names = ["calls_total", "call_seconds_sum", "received_bytes_total", "sent_bytes_total"]
    names += [
        "model_queue_seconds_count",
        "model_seconds_sum",
        "cache_misses_total",
        "cache_hits_total",
    ]
    before = {name: host.metric(name) for name in names}
    with host.client() as client:
        photos = client.upload(pixels(2, 3, 4, 4))
        for _ in range(2):
            list(client.batches(photos, batch_size=5, seed=77, steps=1, source="tiny"))
    grown = {name: host.metric(name) - before[name] for name in names}
    assert all(grown.values()), grown
    assert (grown["cache_misses_total"], grown["cache_hits_total"]) == (5, 5)


@pytest.mark.slow
def test_keepalive_spares_a_long_call_and_notices_a_frozen_server():
    with Server(*SLOW) as first, Server(*SLOW) as second:
        request = prep_pb2.PrepareRequest(
            images=tensor(pixels(300, 3, 2, 2)), seed=0, model={"name": "slow"}
        )
        with first.client(timeout=200) as client:
            raw = request.SerializeToString()
            client._connection.start_call("Prepare", raw, len(raw), 200).result()  # 60 s of pings
        with ddpm_prep.Client(f"ipv4:{first.address},{second.address}", timeout=200) as client:
            wait_until(lambda: client.info() and second.metric("calls_total"))
            first.process.send_signal(signal.SIGSTOP)
            began = time.monotonic()
            assert all(client.info() for _ in range(4))
            assert time.monotonic() - began < 60


def test_smoke_passes_by_both_commands(server):
    assert run_cli("smoke").stdout.endswith("6 of 6 checks passed\n")
    script = [sys.executable, "scripts/ddpm_protocol.py", "--smoke"]
    before = server.metric("calls_total")
    assert run(script, env={"DDPM_PREP_ADDRESS": server.address}).returncode == 0
    assert server.metric("calls_total") > before


def test_smoke_fails_on_a_server_with_a_wrong_formula(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from ddpm_prep._core import formulas\n"
        "right = formulas.scales\n"
        "formulas.scales = lambda alpha_bar_t, dtype: right(alpha_bar_t**1.001, dtype)\n"
    )
    with Server(env={"PYTHONPATH": str(tmp_path)}) as broken:
        result = run_cli("smoke", "--address", broken.address)
    assert result.returncode == 1
    assert "WRONG x_t and both reconstructions" in result.stdout


def test_the_script_names_the_install_command_on_a_bare_python():
    result = run([sys.executable, "-I", "-S", "scripts/ddpm_protocol.py", "--smoke"])
    assert result.returncode == 1
    assert "pip install" in result.stderr


def test_options_are_environment_variables_too():
    with Server(env={"DDPM_PREP_MAX_CACHE_BYTES": "3MiB"}) as server:
        result = run_cli("info", "--json", env={"DDPM_PREP_ADDRESS": server.address})
    assert json.loads(result.stdout)["limits"]["max_cache_bytes"] == 3 << 20


def test_the_client_and_the_command_import_nothing_heavy():
    code = "import sys, ddpm_prep_server.cli; print(*sys.modules)"
    modules = set(run_python(code).stdout.split())
    assert "ddpm_prep._client.client" in modules
    assert not modules & {"torch", "numba", "diffusers", "PIL", "jax", "prometheus_client"}
