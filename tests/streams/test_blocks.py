"""With look_ahead, a stream's coming steps share forward passes."""

import itertools

import grpc
import numpy as np
import pytest

from ddpm_prep import Busy, InvalidInput
from ddpm_prep._transport.recycling import Recycler
from ddpm_prep.v1 import prep_pb2
from tests.support.harness import Server, normal, pixels, tensor, wait_until
from tests.support.loaders import stored, train

OUTPUTS = ["x_t", "target", "source_prediction", "source_x0_hat"]
SETTINGS = {"source": "ahead", "outputs": OUTPUTS}
_seeds = itertools.count(1900)


@pytest.fixture(params=[True, False], ids=["shared", "wire"])
def ahead(host, request):
    with host.client(shared_memory=request.param) as client:
        yield client


@pytest.fixture
def seed():
    """One that no cached pass has."""
    return next(_seeds)


def seats(batches):
    """For each sample, the size of its pass and its row there, as the model reports them."""
    predictions = np.concatenate([batch.source_prediction[:, :2, 0, 0] for batch in batches])
    return [(int(size), int(row)) for size, row in predictions]


def bits(batches, names=(*OUTPUTS, "timesteps", "images")):
    return [(b.step, *(getattr(b, name).tobytes() for name in names)) for b in batches]


def drawn(client, **settings):
    return client.batches(client.upload(pixels(10, 3, 24, 24)), flip=True, **SETTINGS | settings)


def items(count, sides=(24,), size=1):
    return [pixels(size, 3, s, s, seed=k) for k, s in zip(range(count), itertools.cycle(sides))]


@pytest.mark.parametrize("share", [{}, {"rank": 1, "world_size": 3}], ids=["alone", "a rank"])
@pytest.mark.parametrize("kind", ["batches", "prepare_each"])
def test_sixteen_steps_share_a_pass_and_keep_their_bits(host, ahead, seed, kind, share):
    def run(source):
        settings = {"seed": seed, "source": source, **share}
        if kind == "batches":
            return list(drawn(ahead, batch_size=1, steps=48, **settings))
        return list(ahead.prepare_each(items(48), **SETTINGS | settings))

    before = host.metric("model_seconds_count", model="ahead")
    found = run("ahead")
    assert host.metric("model_seconds_count", model="ahead") - before == 3
    assert seats(found) == [(16, row) for row in range(16)] * 3
    names = "x_t", "target", "timesteps", "images"
    assert bits(found, names) == bits(run("witness"), names)
    for batch in found:
        assert np.array_equal(batch.source_prediction[:, 2], batch.x_t[:, 2])
        assert np.array_equal(batch.source_x0_hat, batch.reconstruct(batch.source_prediction))


@pytest.mark.parametrize(("batch_size", "block"), [(3, 15), (8, 16), (9, 9)])
def test_a_block_holds_whole_steps(ahead, seed, batch_size, block):
    found = seats(drawn(ahead, batch_size=batch_size, seed=seed, steps=10))
    assert found == [(block, row % block) for row in range(10 * batch_size)]


@pytest.mark.parametrize("stop", [1, 7, 8, 13])
def test_an_image_set_resumed_or_ended_inside_a_block_gives_the_same_bits(ahead, seed, stop):
    settings = {"batch_size": 2, "seed": seed, "rank": 1, "world_size": 2}
    first, resumed = drawn(ahead, steps=stop, **settings), drawn(ahead, steps=20, **settings)
    found = list(first)
    resumed.load_state_dict(first.state_dict())
    assert bits([*found, *resumed]) == bits(drawn(ahead, steps=24, **settings))[:20]


@pytest.mark.parametrize("stops", [[1], [15, 16, 17], [5, 9, 40], [49, 50, 53]], ids=str)
@pytest.mark.parametrize("sides", [(24,), (24, 8, 8, 16)], ids=["one size", "buckets"])
def test_a_loader_resumed_inside_a_block_gives_the_same_bits(ahead, seed, sides, stops):
    def make():
        return ahead.prepare_each(items(50, sides), seed=seed, **SETTINGS)

    stream, found = make(), []
    for stop in stops:
        found += train(stream, stop=stop)
        state, stream = stored(stream), make()
        stream.load_state_dict(state)
        assert stored(stream) == state
    assert bits(found + train(stream, epochs=2)) == bits(train(make(), epochs=2))


def test_mixed_sizes_arrive_in_order_and_each_size_fills_its_blocks(ahead, seed):
    loader = items(96, sides=(24, 8, 16))
    found = list(ahead.prepare_each(loader, seed=seed, **SETTINGS))
    assert all(batch.item is item for batch, item in zip(found, loader, strict=True))
    assert [size for size, _ in seats(found[:46])] == [16, 15, 15] * 15 + [16]
    alone = ahead.prepare_each(loader, seed=seed, **SETTINGS | {"source": "witness"})
    assert bits(found, ["x_t", "images"]) == bits(alone, ["x_t", "images"])


def test_items_with_their_own_noise_timesteps_and_conditions_share_a_pass(ahead):
    loader = [
        {"images": image, "noise": normal(*image.shape, seed=k), "timesteps": k}
        | {"conditions": {"shift": np.full(2, k, np.float32)}}
        for k, image in enumerate(items(8, size=2))
    ]
    found = list(ahead.prepare_each(loader, arguments=dict, **SETTINGS))
    assert seats(found) == [(16, row) for row in range(16)]
    for k, batch in enumerate(found):
        assert np.array_equal(batch.x_t, ahead.prepare(**loader[k], **SETTINGS).x_t)
        assert np.array_equal(batch.noise, loader[k]["noise"])
        assert np.array_equal(batch.source_prediction[:, 2], batch.x_t[:, 2] + k)


def test_the_denoiser_runs_only_on_the_steps_that_ask_for_it(host, ahead, seed):
    def arguments(numbered):
        outputs = OUTPUTS if numbered[0] % 3 == 0 else ["x_t", "target"]
        return {"images": numbered[1], "outputs": outputs}

    before = host.metric("model_samples_total")
    stream = ahead.prepare_each(
        enumerate(items(48)), arguments=arguments, seed=seed, source="ahead"
    )
    found = list(stream)
    assert seats(found[::3]) == [(16, row) for row in range(16)]
    assert len(list(drawn(ahead, batch_size=2, seed=seed, steps=9, outputs=["x_t"]))) == 9
    assert len(ahead.prepare(pixels(2, 3, 4, 4), seed=seed, source="ahead", outputs="target")) == 2
    assert host.metric("model_samples_total") - before == 16


@pytest.mark.parametrize(("prefetch", "ahead_by", "block"), [(None, 31, 16), (4, 4, 4), (1, 1, 1)])
def test_prefetch_grows_to_suit_unless_it_is_given(ahead, seed, prefetch, ahead_by, block):
    pulled = []
    endless = (pulled.append(k) or pixels(1, 3, 4, 4) for k in itertools.count())
    with ahead.prepare_each(endless, seed=seed, prefetch=prefetch, **SETTINGS) as stream:
        for batch in itertools.islice(stream, 20):
            assert pulled[-1] == batch.step + ahead_by
            assert seats([batch])[0][0] == block


def test_a_bad_item_spoils_no_other_step_of_its_block(ahead, seed):
    loader = [normal(1, 3, 4, 4, seed=k) for k in range(20)]
    expected = bits(ahead.prepare_each(loader, seed=seed, **SETTINGS))
    loader[5] = loader[5] * np.nan
    loop = iter(ahead.prepare_each(loader, seed=seed, **SETTINGS))
    found = list(itertools.islice(loop, 5))
    with pytest.raises(InvalidInput, match="images has nan in sample 0"):
        next(loop)
    assert bits([*found, *loop]) == expected[:5] + expected[6:]


class Unreadable:
    shape = 1, 3, 4, 4

    def __array__(self, *_, **__):
        raise OSError("the file is torn")


def test_an_array_that_fails_when_it_is_read_is_its_own_items_error(ahead, seed):
    loop = iter(ahead.prepare_each([*items(3), Unreadable(), *items(2)], seed=seed, **SETTINGS))
    assert len(list(itertools.islice(loop, 3))) == 3
    with pytest.raises(OSError, match="torn"):
        next(loop)
    assert [batch.step for batch in loop] == [4, 5]


def test_a_step_that_lacks_memory_holds_up_no_earlier_step_of_its_block(ahead):
    loader = [{"images": pixels(1, 3, 4, 4), "timesteps": t} for t in (1, 15)]
    loop = iter(ahead.prepare_each(loader, arguments=dict, seed=0, source="awkward_ahead"))
    assert next(loop).step == 0
    with pytest.raises(Busy, match="out of memory"):
        next(loop)


def test_a_download_that_fails_in_the_client_is_tried_again(host, ahead, seed, monkeypatch):
    def no_memory(*_):
        raise MemoryError

    stream = drawn(ahead, batch_size=1, seed=seed, steps=2)
    with monkeypatch.context() as patch:
        patch.setattr(Recycler, "empty", no_memory)
        patch.setattr(Recycler, "take", no_memory)
        with pytest.raises(MemoryError):
            next(stream)
        wait_until(lambda: host.metric("model_calls_waiting") == 0)
    assert bits(stream) == bits(drawn(ahead, batch_size=1, seed=seed, steps=2))


def test_an_overflow_is_refused_on_either_route(ahead, seed):
    call = {"timesteps": 999, "conditions": {"shift": 1e37}, "seed": seed, "source": "ahead"}
    with pytest.raises(InvalidInput, match="source_x0_hat overflows float32"):
        next(iter(ahead.prepare_each(items(1), **call)))


@pytest.mark.extended
def test_a_pass_that_the_limits_cut_has_one_size_on_either_route_and_after_a_resume():
    def run(shares, start_step):
        with server.client(shared_memory=shares) as client:
            photos, steps = client.upload(pixels(2, 3, 256, 256)), {"start_step": start_step}
            return seats(client.batches(photos, batch_size=1, seed=0, steps=16, **steps | SETTINGS))

    model = "--model=ahead=tests.support.factories:seated,look_ahead=16"
    with Server(model, "--device=cpu", "--max-bytes-in-flight=64MiB") as server:
        whole = run(True, 0)
        assert 1 < whole[0][0] < 16
        assert run(False, 0) == whole
        assert run(True, 13) == run(False, 13) == whole[13:]


def test_writing_into_a_batch_changes_no_other_step_of_its_block(ahead, seed):
    expected = bits(drawn(ahead, batch_size=1, seed=seed, steps=16))
    for batch in drawn(ahead, batch_size=1, seed=seed, steps=16):
        assert bits([batch]) == [expected[batch.step]]
        for name in OUTPUTS:
            getattr(batch, name)[...] = 0


@pytest.mark.parametrize("family", ["sd", "sdxl", "flux"])
def test_a_pipeline_gives_the_same_latents_and_embeddings_in_blocks(cpu_studio, seed, family):
    def run(client, source):
        captions = [f"picture {k % 5}" for k in range(12)]
        loader = [
            {"images": x, "prompts": c} for x, c in zip(items(12, (16,)), captions, strict=True)
        ]
        settings = {"seed": seed, "source": source, "source_prompts": "a photo"}
        return list(client.prepare_each(loader, arguments=dict, **settings))

    with cpu_studio.client() as client:
        before = cpu_studio.metric("model_seconds_count", part="denoiser")
        found = run(client, f"{family}_ahead")
        assert cpu_studio.metric("model_seconds_count", part="denoiser") - before == 2
        for batch, alone in zip(found, run(client, family), strict=True):
            assert np.array_equal(batch.x_t, alone.x_t)
            assert batch.conditions.keys() == alone.conditions.keys()
            for name, rows in batch.conditions.items():
                assert np.array_equal(rows, alone.conditions[name])
            np.testing.assert_allclose(batch.source_x0_hat, alone.source_x0_hat, 1e-3, 1e-3)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"positions": [3]}, "positions has 1 entries for 2 samples"),
        ({"positions": [3, 3]}, "positions must rise"),
        ({"positions": [3, 2**63]}, r"must stay below 2\*\*63"),
        ({"model": {"name": "ahead", "padding_after": 2**32 - 1}}, "max_piece_samples"),
    ],
)
def test_a_bad_block_from_a_stock_stub_is_refused(host, fields, message):
    request = {"images": tensor(pixels(2, 3, 4, 4)), "seed": 0, "model": {"name": "ahead"}}
    with pytest.raises(grpc.RpcError, match=message):
        host.stub().Prepare(prep_pb2.PrepareRequest(**request | fields))
