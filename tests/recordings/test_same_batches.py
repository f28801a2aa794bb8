"""A replayed batch is the live one, to the bit."""

import copy
import pickle

import numpy as np
import pytest
import torch

from ddpm_prep import InvalidInput, MissingOutput, Schedule, concatenate, record, replay
from tests.support import pipelines
from tests.support.harness import normal, pixels
from tests.support.loaders import ITEMS, SETTINGS
from tests.support.recordings import assert_same, bits, bytes_in, contents

EVERYTHING = ["x_t", "noise", "target", "source_prediction", "source_x0_hat", "source_pixels"]
PROMPTS = ["a dog", "two cats", "a dog"]


@pytest.fixture(scope="module")
def studio(cpu_studio):
    with cpu_studio.client() as connected:
        yield connected


def stream_of(studio, family, kind, **settings):
    """Three steps. A loader's differ in their number of samples and, but for DiT, in size."""
    side = 8 * studio.info().models[family].pixels_per_latent
    photos = torch.from_numpy(pixels(3, 3, side, 2 * side))

    def told(count):
        if family == "dit":
            return {"conditions": {"class_labels": [0, 9, 3][:count]}}
        return {"prompts": PROMPTS[:count], "source_prompts": "a house"}

    settings |= {"seed": 0, "source": family}
    if kind == "batches":
        photos = studio.upload(photos[..., :side], **told(3))
        return studio.batches(photos, batch_size=2, flip=True, steps=3, **settings)
    items = [photos[:2, ..., :side], photos[..., : side if family == "dit" else None]]
    return studio.prepare_each(
        [*items, photos[2:, ..., side:]],
        arguments=lambda item: {"images": item, **told(len(item))},
        **settings,
    )


def weights_after(batches, family):
    denoiser = pipelines.denoiser_of(pipelines.build(family)).requires_grad_()
    optimizer = torch.optim.SGD(denoiser.parameters(), 1e-3)
    for batch in batches:
        prediction = batch.predict(denoiser)
        pairs = (prediction, batch.target), (batch.reconstruct(prediction), batch.source_x0_hat)
        sum((mine - theirs).square().mean() for mine, theirs in pairs).backward()
        optimizer.step()
        optimizer.zero_grad()
    return bits(torch.nn.utils.parameters_to_vector(denoiser.parameters()))


@pytest.mark.parametrize("kind", ["batches", "prepare_each"])
@pytest.mark.parametrize("family", pipelines.FAMILIES)
def test_every_family_replays_and_trains_to_the_same_weights(studio, folder, family, kind):
    live = list(stream_of(studio, family, kind, outputs=EVERYTHING))
    record(stream_of(studio, family, kind, outputs=EVERYTHING), folder)
    assert_same(replay(folder), live)
    trained = weights_after(replay(folder), family)
    assert trained == weights_after(live, family) != weights_after([], family)


@pytest.mark.parametrize("kind", ["batches", "prepare_each"])
@pytest.mark.parametrize(("family", "dtype"), [("sd", "float16"), ("flux", "bfloat16")])
def test_a_narrow_dtype_replays(studio, folder, family, dtype, kind):
    settings = {"outputs": [*EVERYTHING, "pixels"], "dtype": dtype}
    record(stream_of(studio, family, kind, **settings), folder)
    assert_same(replay(folder), stream_of(studio, family, kind, **settings))


def test_a_loaders_pixels_are_kept_only_if_asked_for(studio, tmp_path):
    record(stream_of(studio, "sd", "prepare_each"), tmp_path / "plain")
    assert_same(replay(tmp_path / "plain"), stream_of(studio, "sd", "prepare_each"), ["pixels"])
    with pytest.raises(MissingOutput, match=r"only if the stream has outputs=\[..., 'pixels'\]"):
        _ = next(replay(tmp_path / "plain")).pixels
    for kind, settings in ("prepare_each", {"outputs": ["x_t", "pixels"]}), ("batches", {}):
        record(stream_of(studio, "sd", kind, **settings), tmp_path / kind)
        assert_same(replay(tmp_path / kind), stream_of(studio, "sd", kind, **settings))


def test_a_replayed_batch_decodes_slices_joins_and_pickles(studio, folder):
    live = list(stream_of(studio, "sd", "batches"))
    record(live, folder)
    vae = pipelines.build("sd").vae
    found, expected = (
        [
            contents(concatenate([first[1:], pickle.loads(pickle.dumps(second)), third.to("cpu")])),
            bits(first.decode(first.source_x0_hat, vae)),
        ]
        for first, second, third in (replay(folder), live)
    )
    assert found == expected


CALLS = {
    "v": {
        "schedule": Schedule.cosine(prediction_type="v_prediction"),
        "source": normal(3, 3, 4, 4),
    },
    "sample": {"prediction_type": "sample", "outputs": ["x_t", "noise", "target"]},
    "flow": {"schedule": Schedule.flow(shift=3), "timesteps": [0.1, 333.3, 1000]},
    "float64": {"dtype": "float64", "adapted": normal(3, 3, 4, 4)},
    "no schedule": {
        "schedule": None,
        "seed": None,
        "noise": normal(3, 3, 4, 4),
        "alpha_bar_t": 0.3,
    },
    "local branch": {"source": lambda x_t, timesteps, y: -x_t, "conditions": {"y": [1, 2, 3]}},
}


@pytest.mark.parametrize("images", [ITEMS[0], normal(3, 3, 4, 4)], ids=["uint8", "floats"])
@pytest.mark.parametrize("name", CALLS)
def test_any_iterable_of_batches_replays(client, folder, name, images):
    def live():
        return (client.prepare(images, step=step, **SETTINGS | CALLS[name]) for step in range(2))

    record(live(), folder)
    assert_same(replay(folder), live())


def test_jax_arrays_replay_as_jax_arrays(client, folder):
    import jax.numpy as jnp

    live = [client.prepare(jnp.asarray(ITEMS[0]), **SETTINGS)]
    record(live, folder)
    assert_same(replay(folder), live)


@pytest.mark.gpu
def test_batches_on_a_gpu_replay_there(drawn, folder):
    record(drawn(steps=5, device="cuda"), folder)
    assert next(replay(folder, device="cuda")).x_t.is_cuda
    assert_same(replay(folder, device="cuda"), drawn(steps=5, device="cuda"))


def test_a_tensor_that_was_changed_is_stored_and_not_derived(client, folder):
    batch = client.prepare(ITEMS[0], **SETTINGS)
    batch.x_t, batch.images = batch.x_t + 1, batch.images[..., ::-1]
    record([batch], folder)
    assert_same(replay(folder), [batch])


def test_nothing_that_is_done_to_a_batch_reaches_another(client, folder):
    call = SETTINGS | {"conditions": {"y": np.ones((3, 300), np.float32)}}

    def spoil(batch):
        for tensor in batch.x_t, batch.target, batch.images, batch.conditions["y"]:
            tensor[...] = 0

    def spoiled_afterwards():
        for step in range(3):
            yield (batch := client.prepare(ITEMS[0], step=step, **call))
            spoil(batch)

    record(spoiled_afterwards(), folder)
    stream = replay(folder)
    start = stream.state_dict()
    for batch in stream:
        spoil(batch)
    stream.load_state_dict(start)
    assert_same(stream, (client.prepare(ITEMS[0], step=step, **call) for step in range(3)))


def test_what_keep_returns_comes_back_as_the_item(client, folder):
    kept = {
        "mask": torch.from_numpy(normal(3, 1, 20, 20)).bfloat16().transpose(2, 3),
        "tokens": np.arange(6, dtype=np.int32).reshape(3, 2),
        "scale": torch.tensor(0.5),
        "weight": 0.1,
        "count": np.int64(3),
        "names": ["a.png", "\x1b\udc80", "é"],
        "caption": "a house",
    }
    stream = client.prepare_each([torch.from_numpy(ITEMS[0])] * 2, **SETTINGS)
    record(stream, folder, keep=lambda batch: copy.copy(kept))
    for batch in replay(folder):
        assert list(batch.item) == list(kept)
        for name, value in kept.items():
            is_array = isinstance(value, torch.Tensor | np.ndarray)
            assert bits(batch.item[name]) == bits(value) if is_array else batch.item[name] == value
    half = next(replay(folder, rank=1, world_size=2)).item
    assert (half["names"], half["caption"]) == (kept["names"][1:], "a house")
    assert (half["tokens"].tolist(), half["scale"].item()) == ([[2, 3], [4, 5]], 0.5)


def test_the_item_is_none_without_keep(client, folder):
    record(client.prepare_each(ITEMS[:1], **SETTINGS), folder)
    assert next(replay(folder)).item is None


@pytest.mark.parametrize(
    ("kept", "message"),
    [
        ([1], "it must return a dict"),
        ({"a": object()}, "keep's 'a' has <object"),
        ({"a": float("nan")}, "a finite number"),
        ({"a": np.array(["text"])}, "keep's 'a' holds str128"),
    ],
)
def test_what_cannot_be_kept_is_named(drawn, folder, kept, message):
    with pytest.raises(InvalidInput, match=message):
        record(drawn(), folder, steps=1, keep=lambda batch: kept)


def test_a_loader_goes_on_over_epochs(client, folder):
    record(client.prepare_each(ITEMS[:3], **SETTINGS), folder, steps=7)
    stream = client.prepare_each(ITEMS[:3], **SETTINGS)
    assert_same(replay(folder), [batch for _ in range(3) for batch in stream][:7])


def test_large_rows_that_differ_in_one_value_are_told_apart(client, folder):
    rows = np.zeros((6, 20_000), np.float32)
    rows[3:, 1] = 1
    images = np.concatenate(ITEMS[:2])
    live = [client.prepare(images, conditions={"y": rows}, **SETTINGS)] * 2
    record(live, folder)
    assert_same(replay(folder), live)
    assert rows[:2].nbytes < bytes_in(folder) < rows[:3].nbytes


def test_what_repeats_is_stored_once_and_what_follows_is_left_out(client, folder):
    """At Stable Diffusion's shapes, where a sample has three tensors that follow from no other."""
    latents, embeddings = normal(24, 4, 64, 64), normal(2, 77, 768)

    def arguments(rows):
        conditions = {"encoder_hidden_states": embeddings}
        return {"images": latents[rows], "source": -latents[rows], "conditions": conditions}

    rows = [slice(start, start + 2) for start in range(0, 24, 2)]
    outputs = ["x_t", "target", "source_prediction", "source_x0_hat"]
    record(client.prepare_each(rows, arguments=arguments, outputs=outputs, **SETTINGS), folder)
    assert 24 * 196_608 < bytes_in(folder) - embeddings.nbytes < 24 * 200_000
