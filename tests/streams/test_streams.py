import hashlib
import json
import threading
import time

import jax
import numpy as np
import pytest
import torch

from ddpm_prep import Error, InvalidInput, Schedule, TooLarge
from ddpm_prep.v1 import prep_pb2
from tests.support import factories
from tests.support.harness import Server, normal, pixels, wait_until
from tests.support.models import relative_error

LINEAR = Schedule.linear()
PIXELS = pixels(10, 3, 4, 6)


@pytest.fixture
def stream(client):
    """client.batches on ten images, with defaults."""
    photos = client.upload(PIXELS)

    def make(image_set=photos, **settings):
        return client.batches(
            image_set, **{"batch_size": 6, "seed": 0, "schedule": LINEAR} | settings
        )

    return make


def stacked(batches, name="x_t"):
    return np.stack([getattr(batch, name) for batch in batches])


def test_ranks_split_one_global_batch(stream):
    whole = list(stream(steps=3, flip=True))
    halves = [list(stream(steps=3, flip=True, batch_size=3, rank=r, world_size=2)) for r in (0, 1)]
    for name in "x_t", "target", "images", "timesteps", "image_indices":
        joined = np.concatenate([stacked(half, name) for half in halves], axis=1)
        assert np.array_equal(joined, stacked(whole, name))
    assert len(np.unique(stacked(whole, "target").reshape(18, -1), axis=0)) == 18


def test_a_batch_larger_than_the_set_is_full_and_even(stream):
    indices = stacked(stream(batch_size=24, steps=5), "image_indices")
    assert indices.shape == (5, 24)
    assert np.bincount(indices.ravel()).tolist() == [12] * 10
    assert len(np.unique(indices.reshape(12, 10), axis=0)) == 12  # Each pass is a fresh shuffle.


@pytest.mark.parametrize("batch_size", [3, 8, 10])
def test_a_smaller_batch_repeats_no_image_and_favours_none(stream, batch_size):
    indices = stacked(stream(batch_size=batch_size, steps=300), "image_indices")
    assert all(len(set(row)) == batch_size for row in indices.tolist())
    np.testing.assert_allclose(np.bincount(indices.ravel()), 30 * batch_size, rtol=0.11)


@pytest.mark.parametrize("keep", [lambda x: x[1:].T, torch.from_numpy, memoryview, jax.device_put])
def test_a_kept_view_outlives_its_batch_unchanged(stream, keep):
    expected = [keep(batch.x_t.copy()) for batch in stream(steps=40)]
    kept = [keep(batch.x_t) for batch in stream(steps=40)]
    assert all(map(np.array_equal, kept, expected))


def test_two_sets_with_one_seed_get_different_noise(client, stream):
    other = PIXELS.copy()
    other[-1, -1, -1, -1] ^= 1
    assert not np.isin(next(stream()).target, next(stream(client.upload(other))).target).any()


def test_x_t_is_the_flipped_image_noised_and_conditions_are_not_flipped(client, stream):
    masks = normal(10, 1, 4, 6)
    batch = next(
        stream(client.upload(PIXELS, conditions={"mask": masks}), flip=True, batch_size=40)
    )
    originals = PIXELS[batch.image_indices] / np.float32(127.5) - 1
    same = (batch.images == originals).all(axis=(1, 2, 3))
    assert 10 < same.sum() < 30
    assert np.array_equal(batch.images[~same], originals[~same][..., ::-1])
    assert np.array_equal(batch.conditions["mask"], masks[batch.image_indices])
    again = client.prepare(batch.images, noise=batch.target, alpha_bar_t=batch.alpha_bar_t)
    assert np.array_equal(again.x_t, batch.x_t)


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_target_of_latents_reconstructs_them(client, stream, prediction_type, dtype):
    latents = normal(10, 4, 8, 8, dtype=dtype)
    batch = next(
        stream(client.upload(latents), schedule=Schedule.linear(prediction_type=prediction_type))
    )
    assert batch.x_t.dtype == np.promote_types(dtype, np.float32)
    np.testing.assert_allclose(
        batch.reconstruct(batch.target), latents[batch.image_indices], atol=1e-4
    )


def test_timestep_range_and_shared_timesteps(stream):
    each = stacked(stream(steps=20, timestep_range=(5, 8)), "timesteps")
    assert set(each.ravel()) == {5, 6, 7}
    shared = [
        stacked(stream(steps=20, shared_timestep=True, rank=rank, world_size=2), "timesteps")
        for rank in (0, 1)
    ]
    assert (shared[0] == shared[1][:, :1]).all()
    assert len(np.unique(shared[0])) > 15


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_device_yields_torch_tensors_there(stream, device):
    batch, plain = next(stream(device=device)), next(stream())
    for name in "x_t", "target", "images", "timesteps", "alpha_bar_t", "snr", "image_indices":
        assert getattr(batch, name).device.type == device
        assert np.array_equal(getattr(batch, name).cpu(), getattr(plain, name))
    assert np.array_equal(batch.reconstruct(batch.x_t).cpu(), plain.reconstruct(plain.x_t))


@pytest.mark.gpu
def test_taking_and_reconstructing_a_batch_never_waits_for_the_gpu(stream):
    batches = stream(device="cuda")
    next(batches)
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch = next(batches)
        x0_hat = batch.reconstruct(batch.target) - batch.images
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x0_hat.abs().max() < 1e-3


def test_a_hosted_source_gets_each_images_conditions(hosted):
    labels = (3 * torch.arange(10) + 1) % 10  # No image has its own index.
    photos = hosted.upload(torch.from_numpy(PIXELS), conditions={"y": labels})
    model = factories.learned_variance()[0].eval()
    first, second = hosted.batches(
        photos, batch_size=20, seed=0, steps=2, source="learned_variance"
    )
    for batch in first, second:
        assert torch.equal(batch.conditions["y"], labels[batch.image_indices])
        expected = batch.reconstruct(model(batch.x_t, batch.timesteps, **batch.conditions))
        assert relative_error(batch.source_x0_hat, expected) < 1e-4


def test_the_image_set_keeps_its_own_copy(client, stream):
    mine = PIXELS.copy()
    photos = client.upload(mine)
    mine[:] = 0
    assert np.array_equal(next(stream(photos)).images, next(stream()).images)
    with pytest.raises(ValueError, match="read-only"):
        photos.images[0] = 0


def test_conditions_that_no_model_takes_cost_the_server_no_memory(server, client):
    photos = client.upload(normal(2, 4, 32, 32), conditions={"text": normal(2, 512, 4096)})
    draw = {"image_set_id": photos.id, "global_batch_size": 200, "schedule": {"preset": 1}}
    request = prep_pb2.DrawRequest(count=200, reply={"outputs": ["OUTPUT_X_T"]}, **draw)
    assert len(server.stub().Draw(request).batch.timesteps) == 200


def test_fifty_thousand_images(client, stream):
    images, labels = pixels(50_000, 3, 32, 32), np.arange(50_000)
    photos = client.upload(images, conditions={"y": labels})
    batches = list(stream(photos, batch_size=500, steps=4))
    assert len(np.unique(stacked(batches, "image_indices"))) == 2000
    last = batches[-1]
    x0 = images[last.conditions["y"]] / 127.5 - 1
    np.testing.assert_allclose(last.reconstruct(last.target), x0, atol=1e-3)


def test_a_state_loads_on_another_split(stream):
    first = stream(batch_size=3, rank=0, world_size=2)
    next(first), next(first)
    state = json.loads(json.dumps(first.state_dict()))
    thirds = [stream(batch_size=2, rank=rank, world_size=3, steps=5) for rank in range(3)]
    for third in thirds:
        next(third)  # What it has prefetched must be thrown away.
        third.load_state_dict(state)
    assert len(thirds[0]) == 3
    resumed = np.concatenate([stacked(third) for third in thirds], axis=1)
    assert np.array_equal(resumed, stacked(stream(start_step=2, steps=5)))


def test_a_state_of_format_1_opens(client, stream):
    """Users have stored states like this one. It must go on loading as it is."""
    state = {
        "format_version": 1,
        "step": 1000,
        "seed": 0,
        "image_set": "b59a46d863aee2c50fe1b596aaa688c66909c21d5a7bf4133ca21b72446ededb",
        "global_batch_size": 4,
        "schedule": "6b955f03479986bc",
        "prediction_type": "epsilon",
        "flip": True,
        "timestep_range": [0, 1000],
        "shared_timestep": False,
        "source_fingerprint": None,
    }
    photos = client.upload(np.arange(240, dtype=np.uint8).reshape(5, 3, 4, 4))
    batches = stream(photos, batch_size=4, flip=True)
    batches.load_state_dict(state)
    assert batches.state_dict().items() >= (state | {"format_version": 3}).items()
    assert next(batches).step == 1000


def test_a_state_of_format_1_with_a_hosted_source_opens_and_is_saved_as_format_3(host):
    state = {
        "format_version": 1,
        "step": 3,
        "seed": 7,
        "image_set": "b59a46d863aee2c50fe1b596aaa688c66909c21d5a7bf4133ca21b72446ededb",
        "global_batch_size": 4,
        "schedule": "6b955f03479986bc",
        "prediction_type": "epsilon",
        "flip": True,
        "timestep_range": [0, 1000],
        "shared_timestep": False,
        "source_fingerprint": "4ab09285bb0240522d278334a3b662425508dc6bea454a9abefac16e9dd71fb2",
    }
    with host.client() as client:
        photos = client.upload(np.arange(240, dtype=np.uint8).reshape(5, 3, 4, 4))
        first, second, other = (
            client.batches(photos, batch_size=4, seed=7, flip=True, source=source)
            for source in ("constant", "constant", "tiny")
        )
        first.load_state_dict(state)
        saved = json.loads(json.dumps(first.state_dict()))
        assert saved["format_version"] == 3
        assert saved["source_fingerprint"] == client.info().models["constant"].full_fingerprint
        second.load_state_dict(saved)
        for batch in next(first), next(second):  # as the release that wrote the state went on
            assert (batch.step, batch.timesteps.tolist()) == (3, [336, 673, 971, 113])
            assert hashlib.sha256(batch.x_t).hexdigest().startswith("12c9d30bf95e5653")
        for either in state, saved:
            with pytest.raises(InvalidInput, match="source_fingerprint"):
                other.load_state_dict(either)


@pytest.mark.parametrize(("batch_size", "start_step"), [(4, 8), (5, 6), (7, 5), (64, 1)])
def test_another_global_batch_size_is_given_a_way_on_that_repeats_no_noise(
    stream, batch_size, start_step
):
    before = stream(steps=5)
    used = stacked(before, "target")
    with pytest.raises(InvalidInput, match=rf"repeat no noise.*start_step={start_step}$"):
        stream(batch_size=batch_size).load_state_dict(before.state_dict())
    earlier, advised = stream(
        batch_size=batch_size, start_step=start_step - 1, steps=start_step + 1
    )
    assert np.isin(earlier.target[0], used).all()
    assert not np.isin(advised.target, used).all(axis=(1, 2, 3)).any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "the state has seed=0, this stream has seed=1"),
        ({"images": PIXELS[:9]}, r"image_set='\w{64}', this stream has image_set='\w{64}'"),
        ({"batch_size": 5}, "global_batch_size=6, this stream has global_batch_size=5"),
        ({"source": "learned_variance"}, r"schedule='\w+', this stream has schedule='\w+'"),
        ({"source": "unet"}, r"source_fingerprint='\w+', this stream has source_fingerprint='\w+'"),
        ({"flip": True}, "flip=False, this stream has flip=True"),
        ({"timestep_range": (0, 9)}, r"\[0, 1000\], this stream has timestep_range=\[0, 9\]"),
    ],
)
def test_a_state_of_another_stream_is_refused(host, change, message):
    def make(images=PIXELS, **settings):
        defaults = {"batch_size": 6, "seed": 0, "source": "tiny"}
        return client.batches(client.upload(images), **defaults | settings)

    with host.client() as client, pytest.raises(InvalidInput, match=message):
        make(**change).load_state_dict(make().state_dict())


@pytest.mark.parametrize("change", [{"format_version": 4}, {"step": -1}, {"step": None}])
def test_a_damaged_state_is_refused_and_the_stream_goes_on(stream, change):
    batches = stream(start_step=3)
    with pytest.raises(InvalidInput, match=next(iter(change))):
        batches.load_state_dict(batches.state_dict() | change)
    assert next(batches).step == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_set": PIXELS}, "client.upload"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"schedule": None}, "need a schedule"),
        ({"timestep_range": (5, 1001)}, r"timestep_range is \(5, 1001\)"),
        ({"timestep_range": 5}, r"must be \(start, stop\)"),
        ({"prefetch": 0}, "prefetch is 0"),
        ({"source": len}, "name of a hosted model"),
        ({"device": "abacus"}, "device is 'abacus'"),
        ({"outputs": ["source_x0_hat"]}, "outputs has 'source_x0_hat'"),
    ],
)
def test_bad_settings_are_refused_at_once(stream, change, message):
    with pytest.raises(InvalidInput, match=message):
        stream(**change)


def test_an_upload_with_nan_is_refused(client):
    latents = normal(300, 4, 32, 32)
    latents[250, 0, 0, 0] = np.nan
    with pytest.raises(InvalidInput, match="images has nan in sample 250"):
        client.upload(latents)


def test_a_pause_longer_than_the_timeout_loses_nothing_and_costs_nothing(server, stream):
    with server.client(timeout=1) as client:
        before = server.metric("calls_total", method="Draw")
        batches = client.batches(
            client.upload(PIXELS), batch_size=6, seed=0, schedule=LINEAR, prefetch=3, steps=20
        )
        taken = [next(batches)]
        time.sleep(1.5)
        assert 4 <= server.metric("calls_total", method="Draw") - before <= 1 + 3 + 4
        assert server.metric("bytes_in_flight") == 0
        assert np.array_equal(stacked([*taken, *batches]), stacked(stream(steps=20)))


def test_break_stops_the_servers_work(host):
    def prefetching():
        return [thread for thread in threading.enumerate() if "ddpm-prep" in thread.name]

    with host.client() as client:
        photos = client.upload(PIXELS)
        others = prefetching()
        for _ in client.batches(photos, batch_size=8, seed=5, source="slow_witness", prefetch=50):
            passes = host.metric("model_seconds_count")
            break
        wait_until(lambda: host.metric("model_calls_waiting") == 0)
        assert host.metric("model_seconds_count") - passes <= 2
        wait_until(lambda: set(prefetching()) <= set(others), 2)


def test_a_closed_stream_says_so_and_keeps_its_state(stream):
    with stream() as batches:
        next(batches)
    assert batches.state_dict()["step"] == 1
    with pytest.raises(Error, match="closed"):
        next(batches)


def test_sets_that_exceed_the_budget_together_never_upload_endlessly():
    with Server("--max-image-set-bytes", "1MiB") as server, server.client() as client:
        with pytest.raises(TooLarge, match="takes 1228800 bytes; max_image_set_bytes is 1048576"):
            client.upload(pixels(400, 3, 32, 32))
        sets = [client.upload(pixels(200, 3, 32, 32, seed=seed)) for seed in (0, 1)]

        def both():
            return [
                client.batches(s, batch_size=2, seed=0, schedule=LINEAR, steps=100) for s in sets
            ]

        assert [len(list(batches)) for batches in both()] == [100, 100]  # One at a time is fine.
        with pytest.raises(TooLarge, match=r"evicted .*max_image_set_bytes"):
            list(zip(*both(), strict=True))
        assert server.metric("image_set_bytes") <= 1 << 20


def test_channels_last_images_are_not_flipped_into_other_colours(client, stream):
    with pytest.raises(InvalidInput, match=r"\[10, 32, 32, 3\], which has its channels last"):
        stream(client.upload(normal(10, 32, 32, 3)), flip=True)


@pytest.mark.parametrize("steps", [3, None])
def test_a_dataloader_is_told_to_leave_the_stream_alone(stream, steps):
    with pytest.raises((Error, TypeError), match="main process, with no DataLoader"):
        next(iter(torch.utils.data.DataLoader(stream(steps=steps), batch_size=None)))


def test_a_timeout_may_be_as_long_as_anyone_likes(server):
    with server.client(timeout=1e30) as patient:
        batches = patient.batches(patient.upload(PIXELS), batch_size=1, seed=0, schedule=LINEAR)
        assert next(batches).step == 0
