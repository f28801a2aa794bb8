"""A forward pass that never returns."""

import numpy as np
import pytest

from ddpm_prep import Client
from ddpm_prep.v1 import prep_pb2
from tests.rpc.test_limits import stalled_calls
from tests.runtime.test_lifecycle import status
from tests.support.harness import Server, pixels, tensor, wait_until

HANGING = "--model=sleeper=tests.support.factories:hanging", "--device=cpu"
IMAGES = pixels(2, 3, 4, 4)


@pytest.mark.extended
def test_a_hung_pass_ends_its_server_and_the_stream_moves_to_another(host):
    def run(client):
        photos = client.upload(IMAGES)
        return list(client.batches(photos, batch_size=2, seed=80, steps=30, source="sleeper"))

    with (
        Server(*HANGING, "--max-pass-seconds=1") as hung,
        Client(f"ipv4:{host.address},{hung.address}", timeout=20) as client,
    ):
        wait_until(lambda: client.info() and hung.metric("calls_total"))
        # A call that has yet to send its request keeps the server draining, for health to be seen.
        with stalled_calls(hung, 1):
            found = run(client)
            assert status(hung.health_address) == "NOT_SERVING"
        assert hung.process.wait(20) == 1
        assert hung.events("forward pass hung")[0]["max_pass_seconds"] == 1
    assert len(found) == 30
    for batch in found:
        assert np.array_equal(batch.source_x0_hat, batch.reconstruct(batch.x_t / 2))


@pytest.mark.extended
def test_sigterm_ends_a_server_whose_pass_hangs():
    request = prep_pb2.PrepareRequest(images=tensor(IMAGES), seed=0, model={"name": "sleeper"})
    with Server(*HANGING, "--grace-seconds=0.5") as hung:
        call = hung.stub().Prepare.future(request, 60)
        wait_until(lambda: hung.metric("model_queue_seconds_count") == 1)
        hung.process.terminate()
        assert hung.process.wait(20) == 0
        assert call.code().name == "UNAVAILABLE"
