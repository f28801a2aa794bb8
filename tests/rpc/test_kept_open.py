"""A call that is kept open behaves as its unary calls would."""

import queue
import time
from contextlib import ExitStack

import grpc
import numpy as np
import pytest

from ddpm_prep import Client, Schedule, Unavailable
from ddpm_prep.v1 import prep_pb2, prep_pb2_grpc
from tests.support.harness import Server, free_port, normal, pixels, tensor, wait_until
from tests.support.messages import valid_requests

REQUESTS = valid_requests()
METHODS = ["Prepare", "Reconstruct", "Draw"]
PREPARE = prep_pb2.KeepOpenRequest(prepare=REQUESTS["Prepare"])


def test_each_message_gets_its_unary_answer_in_order(server, stub):
    stub.Upload(REQUESTS["Upload"])
    expected = [getattr(stub, method)(REQUESTS[method]).batch for method in METHODS]
    before = server.metric("calls_total", method="Reconstruct", code="OK")
    messages = [prep_pb2.KeepOpenRequest(**{m.lower(): REQUESTS[m]}) for m in METHODS]
    assert [reply.batch for reply in stub.KeepOpen(iter(messages * 2), 30)] == expected * 2
    assert server.metric("calls_total", method="Reconstruct", code="OK") == before + 2


@pytest.mark.parametrize(
    ("fields", "code", "message"),
    [
        ({}, "INVALID_ARGUMENT", "none of prepare"),
        ({"prepare": {"seed": 0}}, "INVALID_ARGUMENT", "images is missing"),
        ({"draw": {"image_set_id": "0"}}, "NOT_FOUND", "upload the set again"),
        ({"prepare": {"images": tensor(pixels(5, 1, 1024, 1024))}}, "RESOURCE_EXHAUSTED", "unary"),
    ],
)
def test_the_first_failure_ends_it_with_the_unary_status(server, stub, fields, code, message):
    replies = stub.KeepOpen(iter([PREPARE, prep_pb2.KeepOpenRequest(**fields), PREPARE]), 30)
    assert next(replies).batch.x_t.data
    with pytest.raises(grpc.RpcError, match=message) as caught:
        next(replies)
    assert caught.value.code().name == code
    wait_until(lambda: server.metric("bytes_in_flight") == 0)


def test_a_large_answer_ends_the_call_which_would_else_keep_it_in_memory(server):
    channel = grpc.insecure_channel(server.address, [("grpc.max_receive_message_length", -1)])
    prepare = {"images": tensor(pixels(2, 1, 1024, 1024)), "seed": 0, "alpha_bar_t": [0.5]}
    messages = [prep_pb2.KeepOpenRequest(prepare=prepare), PREPARE]
    replies = prep_pb2_grpc.PrepServiceStub(channel).KeepOpen(iter(messages), 30)
    assert [reply.last for reply in replies] == [True]


def test_idle_calls_take_few_workers_and_do_not_delay_a_drain():
    with Server("--max-calls=8") as server:
        outboxes = [queue.SimpleQueue() for _ in range(12)]
        calls, lasts = [], []
        for outbox in outboxes:
            outbox.put(PREPARE)
            calls.append(server.stub().KeepOpen(iter(outbox.get, None), 60))
            lasts.append(next(calls[-1]).last)
            if lasts[-1]:
                assert calls[-1].code() == grpc.StatusCode.OK
        assert lasts == [False] * 2 + [True] * 10
        server.process.terminate()
        assert server.process.wait(10) == 0  # The grace period is 25 s.
        for outbox in outboxes:
            outbox.put(None)


def test_a_frozen_server_is_a_timeout_and_not_a_hang():
    with Server() as server, server.client(timeout=1) as client:
        client.prepare(normal(1, 1, 2, 2), seed=0, alpha_bar_t=0.5)
        server.process.suspend()
        wait_until(lambda: server.process.status() == "stopped")
        time.sleep(0.05)  # for its other threads
        with pytest.raises(Unavailable, match="does not answer other calls either"):
            client.prepare(normal(1, 1, 2, 2), seed=0, alpha_bar_t=0.5)
        server.process.resume()
        assert len(client.prepare(normal(1, 1, 2, 2), seed=0, alpha_bar_t=0.5)) == 1


@pytest.mark.parametrize(
    "shared_memory", [pytest.param(True, marks=pytest.mark.shares_memory), False]
)
@pytest.mark.extended
def test_a_new_replica_gets_work_and_a_rolling_restart_changes_no_batch(client, shared_memory):
    def stream(connected):
        photos = connected.upload(pixels(10, 3, 64, 64))
        return connected.batches(photos, batch_size=4, seed=0, schedule=Schedule.linear())

    addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    with ExitStack() as stack:
        old = stack.enter_context(Server(listen=addresses[0]))
        both = stack.enter_context(
            Client("ipv4:" + ",".join(addresses), shared_memory=shared_memory)
        )
        pairs = zip(stream(both), stream(client), strict=True)

        def train_until(condition):
            deadline = time.monotonic() + 60
            for found, expected in pairs:
                assert np.array_equal(found.x_t, expected.x_t)
                if found.step % 10 == 0 and condition():
                    return
                assert time.monotonic() < deadline

        train_until(lambda: old.metric("calls_total", method="Draw", code="OK") > 10)
        new = stack.enter_context(Server(listen=addresses[1]))
        train_until(lambda: new.metric("calls_total", method="Draw", code="OK") > 10)
        old.process.terminate()
        train_until(lambda: old.process.poll() == 0)
        served = new.metric("calls_total")
        train_until(lambda: new.metric("calls_total") > served + 20)
        assert (new.metric("shared_bytes_total") > 0) is shared_memory
