"""Calls that could give a wrong result without a word. Each gives the right one, or an error."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
import torch
from PIL import Image

from ddpm_prep import Client, Error, ImageSet, InvalidInput, Schedule
from ddpm_prep.v1 import prep_pb2_grpc, tensor_pb2
from tests.support.harness import array, normal, pixels, tensor

LINEAR = Schedule.linear()
SEEDED = {"seed": 0, "schedule": LINEAR}


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("shape", [(2, 3, 4, 4), (8, 3, 64, 64), (32, 3, 64, 64)])
@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_batch_keeps_what_was_sent(server, shared_memory, shape, convert):
    sent = normal(3, *shape)
    images, noise, prediction = mine = convert(sent.copy())
    labels = convert(np.arange(shape[0]))
    call = {"alpha_bar_t": 0.5, "source": prediction, "conditions": {"y": labels}}
    with server.client(shared_memory=shared_memory) as client:
        batch = client.prepare(images, noise=noise, **call)
        client.prepare(noise, noise=images, **call)
    mine[:, -1, 1, 2, 3] += 1
    labels[0] = 9
    assert np.array_equal([batch.images, batch.noise, batch.source_prediction], sent)
    assert batch.conditions["y"][0] == 0
    batch.images[...] = 0
    assert np.array_equal(batch.noise, sent[1])


@pytest.mark.parametrize("way", ["adapted", "batch", "slice", "reconstruct"])
def test_the_gradient_reaches_what_made_the_conditions(client, way):
    embedding, images = torch.nn.Embedding(4, 3), torch.from_numpy(normal(2, 3, 4, 4))

    def denoise(x_t, timesteps, context):
        return context[:, :, None, None].expand_as(x_t)

    call = {"alpha_bar_t": 0.64, "conditions": {"context": embedding(torch.tensor([1, 3]))}}
    call |= {"source": denoise}  # which must add nothing to the gradient
    if way == "adapted":
        batch = client.prepare(images, seed=0, adapted=denoise, **call)
        x0_hat = batch.adapted_x0_hat + batch.source_x0_hat
    elif way == "reconstruct":
        x0_hat = client.reconstruct(images, adapted=denoise, **call).adapted_x0_hat
    else:
        batch = client.prepare(images, seed=0, **call)
        parts = [batch] if way == "batch" else [batch[:1], batch[1:]]
        x0_hat = torch.cat([b.reconstruct(denoise(b.x_t, None, **b.conditions)) for b in parts])
    x0_hat.sum().backward()
    expected = torch.tensor([0, 1, 0, 1])[:, None].expand(4, 3) * -0.75 * 16
    torch.testing.assert_close(embedding.weight.grad, expected)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_hosted_source_gets_the_values_of_conditions_that_keep_their_gradient(hosted, convert):
    scale = torch.zeros(2, requires_grad=True)
    call = {"seed": 0, "source": "sleeper", "conditions": {"per_pass": 3 * scale}}
    hosted.prepare(convert(normal(2, 3, 4, 4)), **call).conditions["per_pass"].sum().backward()
    assert scale.grad.tolist() == [3, 3]


def noise_of(client, size, step, **settings):
    return client.prepare(pixels(size, 3, 4, 4), step=step, **SEEDED | settings).noise


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_short_batch_takes_the_first_noise_of_its_step(client, world_size):
    share = {"rank": world_size - 1, "world_size": world_size, "outputs": ["noise"]}
    found = [
        noise_of(client, size, step, batch_size=4, **share) for step, size in enumerate([4, 2, 4])
    ]
    assert np.array_equal(found[1], noise_of(client, 4, 1, batch_size=4, **share)[:2])
    assert len(np.unique(np.concatenate(found), axis=0)) == 10


@pytest.mark.parametrize(
    "earlier", [[(4, {}), (4, {})], [(4, {}), (2, {"batch_size": 4})], [(4, {"batch_size": 4})]]
)
def test_a_short_batch_that_would_repeat_noise_is_refused(server, earlier):
    with server.client() as client:
        for step, (size, settings) in enumerate(earlier):
            noise_of(client, size, step, outputs=["noise"], **settings)
        for _ in range(2):  # The refused call is not remembered.
            with pytest.raises(InvalidInput, match=r"repeat earlier noise.*batch_size=4"):
                noise_of(client, 2, len(earlier), outputs=["noise"])
        assert len(noise_of(client, 2, len(earlier), outputs=["noise"], seed=1)) == 2


def test_a_batch_longer_than_batch_size_is_refused(client):
    with pytest.raises(InvalidInput, match=r"batch_size is 4.*at least 5"):
        noise_of(client, 5, 0, batch_size=4)


def test_an_image_set_neither_changes_nor_locks_the_callers_arrays():
    images, labels = pixels(3, 3, 4, 4), np.arange(3)
    conditions = {"y": labels}
    photos = ImageSet(images, conditions)
    images[0], labels[0], conditions["z"] = 0, 9, labels
    for image_set in photos, pickle.loads(pickle.dumps(photos)):
        with pytest.raises(TypeError):
            image_set.conditions["y"] = labels
        for name in "id", "images", "conditions":
            with pytest.raises(AttributeError):
                setattr(image_set, name, None)
        for held in image_set.images, image_set.conditions["y"]:
            with pytest.raises(ValueError, match="WRITEABLE"):
                held.flags.writeable = True
        assert np.array_equal(image_set.images, pixels(3, 3, 4, 4))
        assert {name: rows.tolist() for name, rows in image_set.conditions.items()} == {
            "y": [0, 1, 2]
        }
        assert image_set.id == ImageSet(pixels(3, 3, 4, 4), {"y": np.arange(3)}).id


@pytest.mark.parametrize("container", [list, tuple])
@pytest.mark.parametrize("channels", [1, 3])
def test_pillow_images_are_read_as_pictures(client, channels, container):
    images = pixels(2, channels, 3, 5)  # Their height would pass for channels.
    pictures = container(Image.fromarray(image.transpose(1, 2, 0).squeeze()) for image in images)
    assert np.array_equal(
        client.prepare(pictures, **SEEDED).x_t, client.prepare(images, **SEEDED).x_t
    )
    assert np.array_equal(client.upload(pictures).images, images)


def test_pillow_images_of_other_modes_give_their_colours(client):
    red = Image.new("RGB", (5, 3), (255, 0, 0))
    photos = client.upload([red.convert(mode) for mode in ("P", "RGBA", "CMYK")])
    assert photos.images[:, :, 0, 0].tolist() == [[255, 0, 0]] * 3


@pytest.mark.parametrize(
    ("other", "message"),
    [(Image.new("RGB", (4, 5)), "a batch has one size"), (pixels(4, 4, 3), r"images\[1\]")],
    ids=["size", "array"],
)
def test_a_picture_that_does_not_go_with_the_others_is_named(client, other, message):
    with pytest.raises(InvalidInput, match=message):
        client.upload([Image.new("RGB", (4, 4)), other])


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, list])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_pixels_with_their_channels_last_are_refused(client, channels, convert):
    images = convert(pixels(4, 32, 32, channels))
    for call in client.upload, lambda x: client.prepare(x, **SEEDED):
        with pytest.raises(InvalidInput, match=r"channels last.*transpose .*\(0, 3, 1, 2\)"):
            call(images)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32, np.int64])
def test_a_hosted_model_refuses_pixels_that_were_never_scaled(hosted, dtype):
    images, message = pixels(2, 3, 8, 8).astype(dtype), r"to 2\d\d in sample .*x / 127.5 - 1"
    with pytest.raises(InvalidInput, match=message):
        hosted.prepare(images, seed=0, source="tiny")
    with pytest.raises(InvalidInput, match=message):
        next(hosted.batches(hosted.upload(images), batch_size=2, seed=0, source="tiny"))


def test_a_hosted_model_takes_latents_with_wide_values(hosted):
    latents = 10 * normal(4, 3, 8, 8)
    assert np.array_equal(hosted.prepare(latents, seed=0, source="tiny").images, latents)


@contextmanager
def tampering(stub, change):
    """A client of a server that passes calls on, and changes the batch in each reply."""

    def changed(reply):
        if hasattr(reply, "batch") and reply.HasField("batch"):
            change(reply.batch)
        return reply

    def relay(method):
        if isinstance(method, grpc.StreamStreamMultiCallable):
            return lambda requests, _: map(changed, method(requests))
        return lambda request, _: changed(method(request))

    service = prep_pb2_grpc.PrepServiceServicer()
    for name, method in vars(stub).items():
        setattr(service, name, relay(method))
    server = grpc.server(ThreadPoolExecutor(16))
    prep_pb2_grpc.add_PrepServiceServicer_to_server(service, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with Client(f"127.0.0.1:{port}") as client:
            yield client
    finally:
        server.stop(None).wait()


def in_tensors(change):
    def damage(batch):
        for _, value in batch.ListFields():
            if isinstance(value, tensor_pb2.Tensor):
                value.CopyFrom(tensor(change(array(value))))

    return damage


DAMAGE = {
    "one sample": (in_tensors(lambda x: x[:1]), r"as float32\[1, 3, 4, 4\]"),
    "one channel": (in_tensors(lambda x: x[:, :1]), r"as float32\[2, 1, 4, 4\]"),
    "one row": (in_tensors(lambda x: x[0, 0, 0]), r"as float32\[4\]"),
    "narrower": (in_tensors(lambda x: x.astype(np.float16)), "as float16"),
    "one timestep": (lambda batch: batch.timesteps.pop(), "1 timesteps for 2 samples"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_reply_that_would_broadcast_is_an_error(stub, damage):
    (change, message), images = DAMAGE[damage], pixels(2, 3, 4, 4)
    with tampering(stub, change) as client:
        with pytest.raises(Error, match=message):
            client.prepare(images, **SEEDED)
        with pytest.raises(Error, match=message):
            next(client.batches(client.upload(images), batch_size=2, **SEEDED))
