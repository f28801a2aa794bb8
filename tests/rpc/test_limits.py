import queue
import subprocess
import sys
import threading
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ddpm_prep import Busy, Client, ImageSet, Limits, Schedule, TooLarge
from ddpm_prep.v1 import prep_pb2
from tests.support.harness import (
    PeakMemory,
    Server,
    array,
    free_port,
    normal,
    pixels,
    run_cli,
    tensor,
    wait_until,
)

MIB = 1 << 20
LIMITS = Limits(
    max_calls=8, max_message_bytes=8 * MIB, max_bytes_in_flight=64 * MIB, max_sample_elements=2**22
)
SMALL = {"images": tensor(pixels(1, 1, 2, 2)), "seed": 0}


def memory_bound(limits):
    """As docs/limits.md states it, without image sets, shuffles or the cache."""
    return 3 * limits.max_bytes_in_flight + 4 * MIB * limits.max_calls + 128 * MIB


def flags(limits):
    return [f"--{name.replace('_', '-')}={value}" for name, value in vars(limits).items()]


@pytest.fixture(scope="module")
def tight():
    model = "--model=slow=tests.support.factories:slow_witness,micro_batch=1"
    capped = ["prlimit", f"--data={3 << 30}"]
    with Server(*flags(LIMITS), model, "--device=cpu", prefix=capped) as server:
        yield server


@contextmanager
def stalled_calls(server, count, announce="1"):
    """Calls that have begun and send nothing, so that each holds a worker."""
    wait_until(lambda: server.metric("bytes_in_flight") == 0)
    stub, gate = server.stub(), queue.SimpleQueue()
    metadata = [("ddpm-prep-bytes", announce)]
    calls = [stub.UploadPieces.future(iter(gate.get, None), 60, metadata) for _ in range(count)]
    try:
        wait_until(lambda: server.metric("bytes_in_flight") == count * int(announce))
        yield
    finally:
        for call in calls:
            call.cancel()
            gate.put(None)


@pytest.mark.shares_memory  # --wire sets a limit
def test_info_shows_the_limits(tight, client):
    assert tight.client().info().limits == LIMITS
    assert client.info().limits == Limits()
    assert "max_calls: 8\n" in run_cli("info", "--address", tight.address).stdout


def draw(stub, **change):
    uploaded = stub.Upload(prep_pb2.UploadRequest(images=tensor(pixels(1, 3, 256, 256))))
    fields = {
        "image_set_id": uploaded.image_set_id,
        "global_batch_size": 1,
        "schedule": {"preset": 1},
    }
    return stub.Draw(prep_pb2.DrawRequest(**fields | change), 5)


def upload(stub, count, shape):
    piece = {"images": tensor(pixels(*shape))}
    return stub.UploadPieces(
        iter([prep_pb2.UploadPiecesRequest(piece=piece, image_count=count)]), 5
    )


def prepare(stub, **change):
    return stub.Prepare(prep_pb2.PrepareRequest(**SMALL | change), 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: draw(s, count=60_000), r"is 9437\d{7}; max_message_bytes is 8388608"),
        (lambda s: draw(s, count=2**32 - 1), "4294967295; max_piece_samples is 65536"),
        (lambda s: upload(s, 2**60, (1, 1, 1, 1)), f"{2**60}; max_set_images is 4194304"),
        (lambda s: upload(s, 2**20, (1, 1, 1024, 1024)), f"{2**40} bytes; max_image_set_bytes"),
        (
            lambda s: prepare(s, schedule={"preset": 3, "num_timesteps": 2**32 - 1}),
            "4294967295; max_timesteps is 100000",
        ),
        (
            lambda s: prepare(s, images=tensor(pixels(1, 5, 1024, 1024))),
            "5242880; max_sample_elements is 4194304",
        ),
        (lambda s: prepare(s, images=tensor(pixels(9, 1, 1024, 1024))), r"9437\d{3} vs. 8388608"),
    ],
)
def test_a_request_past_a_limit_is_refused_with_size_and_limit(tight, call, message):
    with PeakMemory(tight.process.pid) as memory, pytest.raises(grpc.RpcError, match=message) as e:
        call(tight.stub())
    assert e.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert memory.growth < 64 * MIB


def test_too_large_is_never_retried(tight):
    before = tight.metric("calls_total", method="Prepare")
    with tight.client() as client, pytest.raises(TooLarge, match=r"\d{8}.*; max_message_bytes is"):
        client.prepare(normal(1, 3, 1024, 1024), seed=0, alpha_bar_t=0.5)
    assert tight.metric("calls_total", method="Prepare") == before + 1


@pytest.mark.parametrize("call", ["prepare", "reconstruct", "upload", "batches"])
def test_samples_past_the_limit_are_refused_before_the_client_allocates(tight, call):
    images = np.broadcast_to(np.int32(0), (4, 5, 1024, 1024))  # Converting them would allocate.
    photos, linear = ImageSet(pixels(1, 5, 1024, 1024), {}), {"schedule": Schedule.linear()}
    with tight.client() as client:
        calls = {
            "prepare": lambda: client.prepare(images, seed=0, **linear),
            "reconstruct": lambda: client.reconstruct(images, source=images, alpha_bar_t=0.5),
            "upload": lambda: client.upload(images),
            "batches": lambda: next(client.batches(photos, batch_size=4, seed=0, **linear)),
        }
        tracemalloc.start()
        try:
            with pytest.raises(TooLarge, match="5242880; max_sample_elements is 4194304"):
                calls[call]()
            assert tracemalloc.get_traced_memory()[1] < 4 * MIB
        finally:
            tracemalloc.stop()


def test_a_false_size_header_is_refused(stub):
    with pytest.raises(grpc.RpcError, match="header ddpm-prep-bytes says 3"):
        stub.Prepare(prep_pb2.PrepareRequest(**SMALL), 5, [("ddpm-prep-bytes", "3")])


@pytest.mark.parametrize(
    ("count", "announce"), [(8, "1"), (4, str(8 * MIB))], ids=["calls", "bytes"]
)
def test_busy_is_retried_until_there_is_room_and_probes_are_answered(tight, count, announce):
    health = health_pb2_grpc.HealthStub(grpc.insecure_channel(tight.health_address))
    with ThreadPoolExecutor(1) as pool, tight.client() as patient:
        with stalled_calls(tight, count, announce):
            waiting = pool.submit(patient.prepare, normal(1, 1, 2, 2), seed=0, alpha_bar_t=0.5)
            with tight.client(timeout=1.5) as hasty, pytest.raises(Busy):
                hasty.prepare(normal(1, 1, 2, 2), seed=0, alpha_bar_t=0.5)
            health.Check(health_pb2.HealthCheckRequest(), 10)  # connects
            assert health.Check(health_pb2.HealthCheckRequest(), timeout=0.1).status == 1
            assert not waiting.done()
        assert waiting.result().x_t.shape == (1, 1, 2, 2)


def test_a_full_model_queue_leaves_room_for_other_calls(tight):
    stub = tight.stub()
    request = prep_pb2.PrepareRequest(
        images=tensor(pixels(999, 3, 2, 2)), seed=0, model={"name": "slow"}
    )
    calls = []
    try:
        for number in range(12):
            request.model.caller_id, request.seed = str(number), number
            calls.append(stub.Prepare.future(request, 60))
            wait_until(
                lambda: (
                    sum(c.done() for c in calls) + tight.metric("model_calls_waiting") == len(calls)
                )
            )
        turned_away = [call for call in calls if call.done()]
        assert len(turned_away) == 6
        for call in turned_away:
            assert "the queue for its models is full" in call.details()
            assert "grpc-retry-pushback-ms" in dict(call.trailing_metadata())
        # Nothing is noised at alpha_bar 1. A stub does not retry, so the room was there at once.
        x_t = array(prepare(stub, alpha_bar_t=[1]).batch.x_t)
        assert np.array_equal(x_t, pixels(1, 1, 2, 2) / np.float32(127.5) - 1)
        assert tight.metric("model_calls_waiting") == 6
        assert stub.GetInfo(prep_pb2.GetInfoRequest(), 5).load.callers > 6
    finally:
        for call in calls:
            call.cancel()
    wait_until(lambda: tight.metric("bytes_in_flight") == 0)


@pytest.mark.parametrize("token", ["", "unknown-to-the-callers"], ids=["open", "guarded"])
@pytest.mark.extended
def test_200_large_calls_at_once_stay_within_the_memory_bound(token):
    limits = Limits(max_calls=32, max_message_bytes=16 * MIB, max_bytes_in_flight=64 * MIB)
    images = tensor(normal(8, 3, 256, 256))
    request = prep_pb2.PrepareRequest(
        images=images, noise=images, alpha_bar_t=[1]
    ).SerializeToString()
    with Server(*flags(limits), env=token and {"DDPM_PREP_TOKEN": token}) as server:
        options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
        channels = [grpc.insecure_channel(server.address, options) for _ in range(20)]
        with PeakMemory(server.process.pid) as memory:
            methods = [c.unary_unary("/ddpm_prep.v1.PrepService/Prepare") for c in channels]
            calls = [method.future(request, 60) for method in methods * 10]
            codes = Counter(call.code().name for call in calls)
    expected = "UNAUTHENTICATED" if token else "OK"
    assert codes[expected] > 0
    assert set(codes) <= {expected, "RESOURCE_EXHAUSTED"}
    assert memory.growth < memory_bound(limits) < 200 * len(request) / 4


def test_many_clients_on_a_small_server_all_finish(tight, client):
    images, together = normal(12, 3, 256, 256), threading.Barrier(10, timeout=60)

    def noise(client, seed):
        return client.prepare(images, seed=seed, schedule=Schedule.linear()).x_t

    def run(seed):
        with tight.client() as crowded:
            together.wait()
            return noise(crowded, seed)

    with ThreadPoolExecutor(10) as pool:
        with stalled_calls(tight, 4, str(8 * MIB)):  # until the server has had to say no
            before = tight.metric("calls_total", code="RESOURCE_EXHAUSTED")
            results = pool.map(run, range(10))
            wait_until(lambda: tight.metric("calls_total", code="RESOURCE_EXHAUSTED") > before)
        for seed, x_t in enumerate(results):
            assert np.array_equal(x_t, noise(client, seed))


def test_a_client_killed_mid_transfer_leaves_nothing_behind():
    code = """
import sys, time, grpc, numpy as np
from ddpm_prep.v1 import prep_pb2, prep_pb2_grpc
def pieces():
    images = {"dtype": 5, "shape": [1, 1, 1024, 1024], "data": bytes(1 << 20)}
    yield prep_pb2.UploadPiecesRequest(piece={"images": images}, image_count=60)
    time.sleep(60)
prep_pb2_grpc.PrepServiceStub(grpc.insecure_channel(sys.argv[1])).UploadPieces(pieces(), 60)
"""
    with Server("--max-image-set-bytes=64MiB") as server:
        descriptors = server.process.num_fds()
        with subprocess.Popen([sys.executable, "-c", code, server.address]) as uploader:
            wait_until(lambda: server.metric("received_bytes_total") > MIB)
            assert server.metric("bytes_in_flight") > 0
            uploader.kill()
        wait_until(lambda: server.metric("bytes_in_flight") == 0)
        wait_until(lambda: server.process.num_fds() <= descriptors)
        with server.client(timeout=10) as client:  # The room kept for the lost set is free again.
            assert len(client.upload(pixels(60, 1, 1024, 1024))) == 60


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.extended
def test_a_client_goes_on_when_its_server_comes_back_with_lower_limits(shared_memory):
    address, many, large = (
        f"127.0.0.1:{free_port()}",
        normal(10000, 1, 2, 2),
        normal(64, 3, 128, 128),
    )
    settings = {"seed": 0, "schedule": Schedule.linear()}

    def results(of_prepare, of_streams, of_audit):
        batch = of_prepare.prepare(many, **settings)
        report = of_audit.audit(large, noise=large, x_t=large, alpha_bar_t=1)
        photos = of_streams.upload(normal(2, 3, 700, 700))
        drawn = of_streams.batches(photos, batch_size=2, steps=3, **settings)
        return batch.x_t.tobytes(), report.findings, [batch.x_t.tobytes() for batch in drawn]

    with ExitStack() as stack:
        clients = [stack.enter_context(Client(address, shared_memory=shared_memory)) for _ in "psa"]
        with Server(listen=address):
            expected = results(*clients)
        with Server("--max-piece-samples=4096", "--max-message-bytes=8MiB", listen=address):
            assert results(*clients) == expected
