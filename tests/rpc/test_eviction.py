"""Image sets leave the server only to make room for a set that it accepts, and then for good."""

from contextlib import ExitStack

import grpc
import numpy as np
import pytest

from ddpm_prep import ImageSet, Limits
from ddpm_prep.v1 import prep_pb2
from tests.rpc.test_limits import MIB, flags, memory_bound
from tests.support.harness import PeakMemory, Server, normal, pixels, tensor, wait_until

SETS = [pixels(400, 1, 32, 32, seed=seed) for seed in range(3)]  # Two fit into 1 MiB.
IDS = [ImageSet(images.copy(), {}).id for images in SETS]


@pytest.fixture(scope="module")
def small():
    with Server("--max-image-set-bytes=1MiB") as server:
        yield server.stub()


def draw(image_set_id, **fields):
    return prep_pb2.DrawRequest(image_set_id=image_set_id, global_batch_size=1, count=1, **fields)


def held(stub):
    calls = (stub.Draw.future(draw(name, schedule={"preset": 1}), 10) for name in IDS)
    return [call.code() == grpc.StatusCode.OK for call in calls]


def upload(stub, images):
    stub.Upload(prep_pb2.UploadRequest(images=tensor(images)), 10)


def upload_pieces(stub, *pieces, **header):
    messages = [prep_pb2.UploadPiecesRequest(piece={"images": tensor(p)}) for p in pieces]
    messages[0].MergeFrom(prep_pb2.UploadPiecesRequest(image_count=400, **header))
    stub.UploadPieces(iter(messages), 10)


@pytest.fixture
def full(small):
    for images in SETS[:2]:
        upload(small, images)
    assert held(small) == [True, True, False]
    return small


@pytest.mark.parametrize(
    ("pieces", "header", "message"),
    [
        ([SETS[2][:200]], {}, "200 images arrived"),
        ([SETS[2], SETS[2][:1]], {}, "401 images arrived"),
        ([SETS[2][:200], SETS[2][200:, :, 1:]], {}, "they must agree"),
        ([normal(200, 1, 16, 16), np.nan * normal(200, 1, 16, 16)], {}, "nan in sample 200"),
        ([SETS[2]], {"image_set_id": "0" * 64}, "what arrived has"),
    ],
    ids=["short", "long", "ragged", "nan", "misnamed"],
)
def test_a_refused_upload_evicts_nothing(full, pieces, header, message):
    with pytest.raises(grpc.RpcError, match=message):
        upload_pieces(full, *pieces, **header)
    assert held(full) == [True, True, False]


@pytest.mark.parametrize("send", [upload, upload_pieces])
def test_a_known_set_evicts_nothing_and_a_new_one_the_least_recently_used(full, send):
    send(full, SETS[1])
    assert held(full) == [True, True, False]
    send(full, SETS[2])
    assert held(full) == [False, True, True]


@pytest.mark.extended
def test_calls_that_wait_for_a_model_keep_no_evicted_set_in_memory():
    limits = Limits(
        max_calls=32,
        max_message_bytes=8 * MIB,
        max_bytes_in_flight=64 * MIB,
        max_image_set_bytes=48 * MIB,
        max_set_images=16_000,
        max_cache_bytes=0,
    )
    bound = memory_bound(limits) + 2 * limits.max_image_set_bytes + 128 * limits.max_set_images
    images, count = np.zeros((16_000, 3, 32, 32), np.uint8), 20
    model = "--model=m=tests.support.factories:sleeper", "--device=cpu"
    with Server(*flags(limits), *model) as server, server.client() as client, ExitStack() as stack:
        stub = server.stub()
        with PeakMemory(server.process.pid) as memory:
            for number in range(count):
                images[0] = number
                photos = client.upload(images, conditions={"per_pass": np.full(16_000, 200.0)})
                call = stub.Draw.future(draw(photos.id, model={"name": "m"}), 200)
                stack.callback(call.cancel)
                wait_until(lambda n=number: server.metric("model_calls_waiting") == n + 1)
    assert memory.growth < bound < 0.7 * count * images.nbytes
