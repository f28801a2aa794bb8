import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

from ddpm_prep import Busy, Client, Error, InvalidInput, ModelMismatch
from tests.support.harness import Server, free_port, pixels, wait_until

MODEL = "--model=m=tests.support.factories:tiny", "--device=cpu"
STEPS = 500
HAPROXY = """
defaults
  mode http
  timeout connect 1s
  timeout client 1m
  timeout server 1m
frontend trainers
  bind {address} proto h2
  default_backend replicas
backend replicas
  balance roundrobin
  default-server proto h2 check inter 200ms fall 1 rise 1
"""


def open_stream(client, source):
    photos = client.upload(pixels(10, 3, 8, 8))
    return client.batches(photos, batch_size=4, seed=3, steps=STEPS, flip=True, source=source)


@contextmanager
def directly(addresses, _):
    yield "ipv4:" + ",".join(addresses)


@contextmanager
def behind_haproxy(addresses, folder):
    haproxy = shutil.which("haproxy", path=os.environ["PATH"] + ":/usr/sbin")
    if not haproxy:
        (pytest.fail if "CI" in os.environ else pytest.skip)("haproxy is not installed")
    address = f"127.0.0.1:{free_port()}"
    servers = "".join(f"  server r{n} {replica}\n" for n, replica in enumerate(addresses))
    (folder / "haproxy.cfg").write_text(HAPROXY.format(address=address) + servers)
    with subprocess.Popen([haproxy, "-db", "-q", "-f", folder / "haproxy.cfg"]) as proxy:
        try:
            yield address
        finally:
            proxy.kill()


@pytest.mark.parametrize("route", [directly, behind_haproxy])
@pytest.mark.extended
def test_replicas_come_and_go_during_a_stream(host, tmp_path, route):
    with host.client() as client:
        undisturbed = list(open_stream(client, "tiny"))
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(3)]
    with ExitStack() as stack:

        def start(n):
            return stack.enter_context(Server(*MODEL, listen=addresses[n], wait=False))

        replicas = [start(n) for n in range(3)]
        for replica in replicas:
            replica.await_serving()
        client = stack.enter_context(Client(stack.enter_context(route(addresses, tmp_path))))
        found = []
        for batch in open_stream(client, "m"):
            found.append(batch)
            turn, within = divmod(batch.step, 150)
            if turn < 3 and within == 50:
                assert replicas[turn].metric("calls_total", method="Draw", code="OK") > 0
                if turn == 1:  # One leaves politely, and two crash.
                    replicas[turn].process.terminate()
                    assert replicas[turn].process.wait(30) == 0
                replicas[turn].kill()
            if turn < 3 and within == 100:
                replicas[turn] = start(turn)
                replicas[turn].await_serving()
                wait_until(lambda new=replicas[turn]: client.info() and new.metric("calls_total"))
        assert all(replica.metric("model_samples_total") > 0 for replica in replicas)
    assert len(found) == STEPS
    for batch, expected in zip(found, undisturbed, strict=True):
        for name in "x_t", "target", "timesteps", "image_indices":
            assert np.array_equal(getattr(batch, name), getattr(expected, name))
        np.testing.assert_allclose(batch.source_x0_hat, expected.source_x0_hat, 1e-4, 1e-4)


def test_a_replica_with_other_weights_precision_or_schedule_is_noticed(host):
    others = {"tiny": "other_weights", "tiny_bf16": "tiny", "velocity": "other_schedule"}
    models = [
        f"--model={name}=tests.support.factories:{factory}" for name, factory in others.items()
    ]
    with Server(*models) as odd, Client(f"ipv4:{host.address},{odd.address}") as client:
        for source in others:
            with pytest.raises(ModelMismatch, match=f"model '{source}' had") as caught:
                list(open_stream(client, source))
            assert all(f" at {replica.address}" in str(caught.value) for replica in (host, odd))


@pytest.mark.extended
def test_a_server_that_comes_back_with_another_model_uses_up_no_item():
    items = [pixels(1, 3, 4, 4, seed=seed) for seed in range(3)]
    address = f"127.0.0.1:{free_port()}"
    first = [f"--model={name}=tests.support.factories:tiny" for name in ("gone", "other")]
    with Client(address) as client:
        with Server(*first, listen=address):
            streams = [client.prepare_each(items, seed=0, source=n) for n in ("gone", "other")]
        with Server("--model=other=tests.support.factories:other_schedule", listen=address):
            for stream, message in zip(streams, ["not hosted", "v_prediction"], strict=True):
                for _ in range(4):
                    with pytest.raises(ModelMismatch, match=message):
                        next(iter(stream))
                assert stream.state_dict()["step"] == 0


def test_a_device_without_memory_uses_up_no_item(host):
    with host.client() as client:
        stream = client.prepare_each([pixels(1, 3, 4, 4)], seed=0, timesteps=15, source="awkward")
        for _ in range(2):
            with pytest.raises(Busy, match="out of memory on one sample"):
                next(iter(stream))
        assert stream.state_dict()["step"] == 0


FAILING = "--model=tiny=tests.support.factories:failing", "--device=cpu"


@pytest.mark.extended
def test_a_lost_device_hands_its_calls_to_another_replica(host):
    address = f"127.0.0.1:{free_port()}"
    with Client(f"ipv4:{host.address},{address}") as client:

        def is_right():
            batch = client.prepare(pixels(1, 3, 4, 4), seed=0, timesteps=3, source="tiny")
            return np.isfinite(batch.source_x0_hat).all()

        def right_until_the_fault():
            assert is_right()
            return failing.events("device lost")

        assert is_right()  # The client holds all replicas to the model that it meets first.
        with Server(*FAILING, listen=address) as failing:
            wait_until(right_until_the_fault)
            assert failing.process.wait(30) == 1


def test_device_errors_are_the_servers_fault_and_a_fatal_input_is_not_repeated():
    with Server(*FAILING) as failing, failing.client() as client:
        call = {"images": pixels(1, 3, 4, 4), "seed": 0, "source": "tiny"}
        with pytest.raises(Error, match="INTERNAL"):
            client.prepare(timesteps=1, **call)
        with pytest.raises(InvalidInput, match=r"index out of range.*device-side assert"):
            client.prepare(timesteps=2, **call)
        assert failing.process.wait(30) == 1
