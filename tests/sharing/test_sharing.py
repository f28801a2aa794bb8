"""How callers share a model. The witness models report each sample's forward pass."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ddpm_prep import Error, Schedule, Unavailable
from ddpm_prep.v1 import prep_pb2
from tests.support.harness import array, normal, pixels, tensor, wait_until

PREDICTION = {"outputs": ["source_prediction"]}
SEEDS = itertools.count(4000)  # Each call gets its own, so that none is answered from the cache.


def passes(prediction):
    """Each sample's pass size and pass number."""
    return prediction[:, 0, 0, 0].tolist(), prediction[:, 1, 0, 0].tolist()


def start(stub, count, caller_id, name="slow_witness"):
    request = prep_pb2.PrepareRequest(
        images=tensor(normal(count, 3, 2, 2)),
        seed=next(SEEDS),
        model={"name": name, "caller_id": caller_id},
        reply={"outputs": ["OUTPUT_SOURCE_PREDICTION"]},
    )
    return stub.Prepare.future(request, timeout=60)


def finish(future):
    return passes(array(future.result().batch.source_prediction))


@pytest.fixture
def occupied(host):
    """A stub, while someone else's 50 passes of 0.2 s are waiting. They are cancelled after."""
    stub = host.stub()
    hog = start(stub, 400, "hog")
    wait_until(lambda: host.metric("model_calls_waiting") == 1)
    yield stub
    assert hog.cancel()
    wait_until(lambda: host.metric("model_calls_waiting") == 0)


@pytest.mark.parametrize("side", [2, 256])
def test_a_large_batch_runs_in_micro_batches(hosted, side):
    batch = hosted.prepare(pixels(20, 3, side, side), seed=0, source="witness", **PREDICTION)
    sizes, numbers = passes(batch.source_prediction)
    assert max(sizes) == 8
    assert len(set(numbers)) == 3


def test_one_large_message_is_split(host):
    assert finish(start(host.stub(), 20, "", "witness"))[0] == [8] * 16 + [4] * 4


def test_calls_with_other_samples_never_share_a_pass(occupied):
    calls = [start(occupied, 1, caller_id) for caller_id in ("a", "a", "", "")]
    assert [finish(call)[0] for call in calls] == [[1]] * 4


def test_callers_take_turns(occupied):
    _, numbers = finish(start(occupied, 24, "me"))
    assert np.diff(numbers[::8]).tolist() == [2, 2]


def test_other_calls_do_not_wait_for_the_model(host, occupied):
    health = health_pb2_grpc.HealthStub(host.channel())
    before = host.metric("model_seconds_count")
    with host.client() as client:
        for _ in range(20):
            client.prepare(normal(1, 3, 2, 2), seed=0, alpha_bar_t=0.5)
            assert health.Check(health_pb2.HealthCheckRequest()).status == 1
    assert host.metric("model_seconds_count") - before < 10  # Waiting would cost a pass each.


def test_a_call_that_runs_out_of_time_stops_its_work(host):
    before = host.metric("model_samples_total")
    with host.client(timeout=0.1) as client, pytest.raises(Unavailable, match="Deadline"):
        client.prepare(pixels(400, 3, 2, 2), seed=0, source="slow_witness", timesteps=0)
    wait_until(lambda: host.metric("model_calls_waiting") == host.metric("bytes_in_flight") == 0)
    assert host.metric("model_samples_total") - before < 200


@pytest.mark.parametrize("kind", ["batches", "prepare_each"])
def test_four_trainers_with_the_same_samples_cost_one(host, kind):
    settings = {"seed": next(SEEDS), "source": "slow_witness", **PREDICTION}

    def train(_):
        with host.client() as client:
            if kind == "batches":
                photos = client.upload(pixels(10, 3, 4, 4))
                stream = client.batches(photos, batch_size=8, steps=3, **settings)
            else:
                stream = client.prepare_each([pixels(8, 3, 4, 4)] * 3, **settings)
            return np.stack([batch.source_prediction for batch in stream])

    finish(start(host.stub(), 1, "", "witness"))  # Any pass left by an earlier test is now over.
    before = host.metric("model_samples_total"), host.metric("model_seconds_count")
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(train, range(4)))
    assert all(np.array_equal(run, runs[0]) for run in [*runs, train(0)])
    assert host.metric("model_samples_total") - before[0] == 24
    assert host.metric("model_seconds_count") - before[1] == 3


def test_a_result_does_not_depend_on_what_was_cached(host):
    """Another split of the same samples has passes of another size, and so other last bits."""
    settings = {"seed": next(SEEDS), "steps": 1, "source": "witness", **PREDICTION}
    with host.client() as client:
        photos = client.upload(pixels(10, 3, 4, 4))
        [whole] = client.batches(photos, batch_size=8, **settings)
        [half] = client.batches(photos, batch_size=4, rank=1, world_size=2, **settings)
    assert (passes(whole.source_prediction)[0], passes(half.source_prediction)[0]) == (
        [8] * 8,
        [4] * 4,
    )


def test_a_trainer_outlives_the_one_whose_call_it_joined(host, occupied):
    with host.client() as client:
        request = prep_pb2.DrawRequest(
            image_set_id=client.upload(pixels(10, 3, 4, 4)).id,
            seed=42,
            global_batch_size=24,
            count=24,
            model={"name": "slow_witness", "caller_id": "owner"},
        )
    owner = occupied.Draw.future(request, timeout=60)
    wait_until(lambda: host.metric("model_calls_waiting") == 2)
    reserved = host.metric("bytes_in_flight")
    joiner = occupied.Draw.future(request, timeout=60)
    wait_until(lambda: reserved < host.metric("bytes_in_flight") < 1 << 20)
    assert owner.cancel()
    assert array(joiner.result().batch.source_x0_hat).shape == (24, 3, 4, 4)


@pytest.mark.parametrize(
    "change",
    [
        {"flip": True},
        {"timestep_range": (0, 10)},
        {"shared_timestep": True},
        {"batch_size": 7},
        {"dtype": "bfloat16"},
        {"source": "velocity"},
        {"source": "tiny_bf16"},
        {"seed": 44},
        {"images": pixels(10, 3, 4, 4, seed=1)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_the_cache_never_answers_for_another_stream(hosted, change):
    def run(images, **settings):
        return list(hosted.batches(hosted.upload(images), **settings))

    settings = {"images": pixels(10, 3, 4, 4), "batch_size": 8, "seed": 43, "steps": 2}
    settings |= {"source": "tiny", "outputs": ["x_t", "source_prediction"]}
    run(**settings)
    settings |= change
    first, second = run(**settings)
    for batch in first, second:
        call = {"timesteps": batch.timesteps, "source": settings["source"], **PREDICTION}
        uncached = hosted.reconstruct(batch.x_t, **call).source_prediction
        # Rounding hides a stale answer, unless it is compared after the same rounding.
        found, expected = batch.source_prediction, uncached.astype(batch.x_t.dtype)
        np.testing.assert_allclose(found.astype(float), expected.astype(float), 0, 1e-5)


def test_a_nan_from_the_model_is_named_and_not_cached(host):
    marks = np.array([0, 0, 0, 0, 0, 7, 0, 0])
    with host.client() as client:
        photos = client.upload(pixels(8, 3, 4, 4), conditions={"mark": marks})
        settings = {"batch_size": 4, "seed": 45, "start_step": 2, "steps": 4}
        plain = list(client.batches(photos, schedule=Schedule.linear(), **settings))
        [(step, row, timestep)] = [
            (batch.step, row, batch.timesteps[row])
            for batch in plain
            for row in np.flatnonzero(batch.image_indices == 5)
        ]
        stream, found = client.batches(photos, source="glitch", **settings), []
        where = rf"nan in sample {row} of step {step} \(image 5, timestep {timestep}\)"
        with pytest.raises(Error, match=where):
            found.extend(stream)
        found.extend(stream)
    for batch, expected in zip(found, plain, strict=True):
        assert np.array_equal(batch.source_x0_hat, expected.reconstruct(expected.x_t / 2))
