"""Whole pipelines through the service, against diffusers' own pipeline code."""

import functools
import json
import warnings

import diffusers
import grpc
import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

from ddpm_prep import InvalidInput, MissingOutput, Schedule, TooLarge
from ddpm_prep.v1 import prep_pb2
from tests.support import models, pipelines, seed_reference
from tests.support.harness import ROOT, array, normal, pixels, run, run_cli, tensor
from tests.support.models import relative_error

PROMPTS = ["a photo of a dog", "", "two cats"]
SOURCE_PROMPTS = ["a house", "a boat", "a house"]
TEXT = [family for family in pipelines.FAMILIES if family != "dit"]
twin = functools.cache(pipelines.build)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def studio(request):
    server = request.getfixturevalue(f"{request.param}_studio")
    with server.client() as connected:
        yield connected


@pytest.fixture
def client(cpu_studio):
    with cpu_studio.client() as connected:
        yield connected


def photos_for(client, family, count=3, seed=0):
    side = 8 * client.info().models[family].pixels_per_latent
    return torch.from_numpy(pixels(count, 3, side, side, seed=seed))


def branches_of(family):
    """The arguments that tell the two branches apart, and what each sample of each is given."""
    if family == "dit":
        mine, theirs = [0, 9, 3], [1, 1, 2]
        call = {"conditions": {"class_labels": mine}, "source_conditions": {"class_labels": theirs}}
        return call, mine, theirs
    return {"prompts": PROMPTS, "source_prompts": SOURCE_PROMPTS}, PROMPTS, SOURCE_PROMPTS


def assert_agrees(batch, family, mine, theirs):
    pipeline = twin(family)
    adapted = batch.reconstruct(batch.predict(pipelines.denoiser_of(pipeline)))
    assert adapted.requires_grad
    for found, given in (batch.source_x0_hat, theirs), (adapted, mine):
        samples = zip(batch.x_t, batch.timesteps, given, strict=True)
        expected = torch.stack([pipelines.x0_hat(pipeline, *sample) for sample in samples])
        assert relative_error(found, expected) < 1e-3
    assert relative_error(adapted, batch.source_x0_hat) > 1e-3  # So the comparison can tell.


@pytest.mark.parametrize("family", pipelines.FAMILIES)
def test_both_branches_agree_with_the_pipeline(studio, family):
    call, mine, theirs = branches_of(family)
    photos = photos_for(studio, family)
    batch = studio.prepare(photos, seed=0, timesteps=[300, 600, 900], source=family, **call)
    assert_agrees(batch, family, mine, theirs)
    assert torch.equal(batch.pixels, photos / 127.5 - 1)

    again = studio.reconstruct(batch.x_t, timesteps=batch.timesteps, source=family, **call)
    assert relative_error(again.source_x0_hat, batch.source_x0_hat) < 1e-5
    noised = studio.prepare(batch.images, seed=0, timesteps=batch.timesteps, source=family, **call)
    assert torch.equal(noised.x_t, batch.x_t)  # The latents are the x0, and get the same noise.
    with pytest.raises(MissingOutput, match="made from latents"):
        _ = noised.pixels


@pytest.mark.parametrize("family", pipelines.FAMILIES)
@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_stream_agrees_too(cpu_studio, family, shared_memory):
    call, mine, theirs = branches_of(family)
    with cpu_studio.client(shared_memory=shared_memory) as client:
        photos = client.upload(photos_for(client, family), **call)
        settings = {"batch_size": 2, "seed": 1, "flip": True, "timestep_range": (300, 1000)}
        batch = next(client.batches(photos, source=family, **settings))
    rows = batch.image_indices.tolist()
    assert_agrees(batch, family, [mine[row] for row in rows], [theirs[row] for row in rows])
    assert relative_error(batch.reconstruct(batch.target), batch.images) < 1e-4


@pytest.mark.parametrize("family", pipelines.FAMILIES)
def test_source_pixels_are_what_the_trainers_vae_decodes(studio, family):
    call, vae = branches_of(family)[0], twin(family).vae
    photos, outputs = photos_for(studio, family), ["source_x0_hat", "source_pixels"]
    batch = studio.prepare(photos, seed=0, timesteps=50, source=family, outputs=outputs, **call)
    latents = batch.source_x0_hat.clone().requires_grad_()
    decoded = batch.decode(latents, vae)
    assert decoded.shape == photos.shape
    assert relative_error(batch.source_pixels, decoded) < 1e-4
    decoded.sum().backward()
    assert latents.grad.any()


def test_latents_are_the_posteriors_mean_or_its_specified_draw(client):
    photos, vae = photos_for(client, "sd3"), twin("sd3").vae
    with torch.no_grad():
        posterior = vae.encode(photos / 127.5 - 1).latent_dist
    call = {"timesteps": 1, "source": "sd3", "prompts": ""}
    unseeded = client.prepare(photos / 127.5 - 1, noise=normal(3, 4, 8, 8), **call)
    seeded = client.prepare(photos, seed=5, step=2, **call)
    draws = torch.tensor([seed_reference.noise(5, 6 + i, 256, purpose=7) for i in range(3)])
    for batch, noise in (unseeded, 0), (seeded, draws.view(3, 4, 8, 8)):
        z = posterior.mean + posterior.std * noise
        expected = (z - vae.config.shift_factor) * vae.config.scaling_factor
        assert relative_error(batch.images, expected) < 1e-5


@pytest.mark.parametrize("family", ["sd", "sd2", "sdxl"])
def test_a_samplers_scheduler_gives_the_training_betas_and_no_input_scaling(client, family):
    scheduler = diffusers.DDPMScheduler.from_config(twin(family).scheduler.config)
    call = {"source": family, "prompts": "", "outputs": ["x_t", "noise"]}
    batch = client.prepare(photos_for(client, family), seed=0, **call)
    expected = scheduler.add_noise(batch.images, batch.noise, batch.timesteps)
    assert relative_error(batch.x_t, expected) < 2e-5


def test_any_size_that_divides_and_defaults_that_conditions_override(client):
    photos, unet = torch.from_numpy(pixels(1, 3, 24, 16)), twin("sdxl").unet
    call = {"seed": 0, "timesteps": 500, "prompts": "a"}
    batch = client.prepare(photos, source="sdxl", **call)
    assert batch.conditions["time_ids"].tolist() == [[24, 16, 0, 0, 24, 16]]
    expected = pipelines.x0_hat(twin("sdxl"), batch.x_t, 500, "a")
    assert relative_error(batch.source_x0_hat, expected) < 1e-3

    ids = {"time_ids": [[99.0, 50, 3, 4, 24, 16]]}
    cropped = client.prepare(photos, source="sdxl", conditions=ids, **call)
    assert not torch.allclose(cropped.source_x0_hat, batch.source_x0_hat, atol=1e-4)
    assert relative_error(cropped.reconstruct(cropped.predict(unet)), cropped.source_x0_hat) < 1e-4

    guided = client.prepare(photos, source="flux", conditions={"guidance": [3.5]}, **call)
    expected = pipelines.x0_hat(twin("flux"), guided.x_t, 500, "a", guidance_scale=3.5)
    assert relative_error(guided.source_x0_hat, expected) < 1e-3


def test_latents_with_ready_embeddings_need_no_prompt(client):
    batch = client.prepare(photos_for(client, "sd"), seed=0, source="sd", prompts=PROMPTS)
    ready = client.prepare(batch.images, seed=0, source="sd", conditions=batch.conditions)
    assert relative_error(ready.source_x0_hat, batch.source_x0_hat) < 1e-5
    mixed = {"conditions": batch.conditions, "source_prompts": "a house"}
    other = client.prepare(batch.images, seed=0, source="sd", **mixed)
    assert relative_error(other.source_x0_hat, batch.source_x0_hat) > 1e-3


def test_the_sources_own_embeddings_take_the_place_of_the_trainers_prompts(client):
    photos, call = photos_for(client, "sd"), {"seed": 0, "source": "sd"}
    house = client.prepare(photos, prompts="a house", **call)
    mixed = {"prompts": PROMPTS, "source_conditions": house.conditions}
    batch = client.prepare(photos, **mixed, **call)
    assert relative_error(batch.source_x0_hat, house.source_x0_hat) < 1e-5
    drawn = next(client.batches(client.upload(photos, **mixed), batch_size=3, **call))
    again = client.reconstruct(drawn.x_t, timesteps=drawn.timesteps, source="sd", prompts="a house")
    assert relative_error(drawn.source_x0_hat, again.source_x0_hat) < 1e-5
    with pytest.raises(InvalidInput, match="which source_prompts gives too"):
        client.prepare(photos, source_prompts="a boat", **mixed, **call)


def test_a_long_prompt_is_cut_as_the_pipeline_cuts_it_with_one_warning(cpu_studio, client):
    prompt, photos = "zebra " * 40, photos_for(client, "sd", 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        client.prepare(photos, seed=0, source="sd", prompts="short")
        assert not caught
        for _ in range(2):
            batch = client.prepare(photos, seed=0, timesteps=500, source="sd", prompts=prompt)
    assert ["cut off" in str(warning.message) for warning in caught] == [True]
    expected = pipelines.x0_hat(twin("sd"), batch.x_t, 500, prompt)
    assert relative_error(batch.source_x0_hat, expected) < 1e-3
    with pytest.raises(grpc.RpcError, match="8400 bytes"):
        cpu_studio.stub().Embed(prep_pb2.EmbedRequest(model={"name": "sd"}, prompts=[prompt * 35]))
    assert "zebra" not in "".join(cpu_studio.lines)


SMALL = pixels(2, 3, 16, 16)
REFUSALS = [
    ("sd", {"images": pixels(2, 3, 16, 15)}, "16x15 but model 'sd' takes only multiples of 2"),
    ("flux", {"images": pixels(2, 3, 18, 16)}, "18x16 .* only multiples of 4"),
    ("sd3", {"images": normal(2, 4, 7, 8)}, "7x8 .* only multiples of 2"),
    ("sd", {"images": pixels(2, 1, 16, 16)}, "1 channels of pixels .* takes 3"),
    ("sd", {"images": pixels(2, 4, 16, 16)}, "4 channels of pixels"),
    ("sd", {"images": SMALL.astype(np.float32)}, r"takes -1\.\.1"),
    ("sd", {"images": normal(2, 3, 16, 16) * np.nan}, "images has nan"),
    ("sd", {"seed": None, "noise": SMALL, "timesteps": 1}, r"latents has \[2, 4, 8, 8\]"),
    ("sd", {"prompts": None}, "lacks 'encoder_hidden_states'"),
    ("sd", {"prompts": ["a", "b", "c"]}, "3 entries for 2 samples"),
    ("sd", {"prompts": ["a", None]}, r"prompts\[1\] is a NoneType"),
    ("sd", {"source_prompts": b"a"}, "source_prompts is a bytes"),
    ("sd", {"prompts": "\ud800"}, "lone surrogate"),
    ("sd", {"conditions": {"encoder_hidden_states": normal(2, 5, 8)}}, "prompts gives too"),
    ("dit", {}, "model 'dit' has no text encoder"),
    ("sd_alone", {"images": normal(2, 4, 8, 8)}, "model 'sd_alone' has no text encoder"),
    (None, {"schedule": Schedule.linear()}, "prompts need a hosted source"),
]


@pytest.mark.parametrize(("source", "change", "message"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_what_does_not_fit_is_refused_with_the_cause(client, source, change, message):
    call = {"images": SMALL, "seed": 0, "prompts": "a"} | change
    with pytest.raises(InvalidInput, match=message):
        client.prepare(call.pop("images"), source=source, **call)


def test_a_stream_refuses_them_at_once(client):
    with pytest.raises(TooLarge, match=r"prompts\[0\] has 8193 bytes; the most is 8192"):
        client.upload(SMALL, prompts="x" * 8193)
    with pytest.raises(InvalidInput, match="has no text encoder"):
        client.batches(client.upload(SMALL, prompts="a"), batch_size=1, seed=0, source="dit")
    with pytest.raises(InvalidInput, match="multiples of 4"):
        client.batches(client.upload(pixels(1, 3, 18, 16)), batch_size=1, seed=0, source="flux")


@pytest.mark.extended
def test_a_long_stream_encodes_each_picture_and_prompt_once(cpu_studio, client):
    def counts():
        ran = [
            cpu_studio.metric("model_samples_total", part=p) for p in ("encoder", "text encoder")
        ]
        return np.array([*ran, cpu_studio.metric("cache_hits_total", part="text encoder")])

    captions = [f"thing {number % 7}" for number in range(10)]
    photos = client.upload(
        pixels(10, 3, 4, 4, seed=13), prompts=captions, source_prompts="any thing"
    )
    before = counts()
    stream = client.batches(photos, batch_size=1, seed=0, source="sd", flip=True, steps=1000)
    embeddings = {}
    for batch in stream:
        embedding = batch.conditions["encoder_hidden_states"].tobytes()
        assert embeddings.setdefault(captions[batch.image_indices[0]], embedding) == embedding
    encoded, embedded, reused = counts() - before
    assert (encoded, embedded, len(set(embeddings.values()))) == (20, 7 + 1, 7)
    assert reused == 1000 - 1  # All by the source, so no caption was asked for a second time.


def test_a_stock_stub_sends_pixels_and_a_prompt(cpu_studio, client):
    stub, expected = cpu_studio.stub(), client.prepare(SMALL, seed=0, source="sd", prompts="a dog")
    named = {"model": {"name": "sd"}, "prompts": ["a dog"]}
    batch = stub.Prepare(prep_pb2.PrepareRequest(images=tensor(SMALL), seed=0, **named)).batch
    assert np.array_equal(array(batch.latents), expected.images)
    np.testing.assert_allclose(array(batch.source_x0_hat), expected.source_x0_hat, 1e-4, 1e-4)
    [(name, rows)] = stub.Embed(prep_pb2.EmbedRequest(**named)).conditions.items()
    assert np.array_equal(array(rows), expected.conditions[name][:1])


def test_the_node_example_sends_a_prompt(cpu_studio, client):
    if not (ROOT / "examples/node/node_modules").exists():
        pytest.skip("the Node.js example is not installed")
    command = ["node", "examples/node/prompt.js", "--model", "sd", "--side", "16", "a dog"]
    result = run(command, {"DDPM_PREP_ADDRESS": cpu_studio.address})
    assert result.returncode == 0, result.stderr
    ramp = (np.arange(3 * 16 * 16) % 251).astype(np.uint8).reshape(1, 3, 16, 16)
    expected = client.prepare(ramp, seed=0, source="sd", prompts="a dog").source_x0_hat
    np.testing.assert_allclose(
        json.loads(result.stdout)["source_x0_hat"], expected.ravel(), 1e-4, 1e-4
    )


def test_info_and_preview_know_a_pipeline(cpu_studio, client, tmp_path):
    shown = json.loads(run_cli("info", "--json", "--address", cpu_studio.address).stdout)
    assert shown["models"]["flux"]["family"] == "flux"
    assert set(shown["models"]["sd"]["parts"]) == {"vae", "text_encoder", "unet"}

    Image.new("RGB", (40, 30), (10, 200, 30)).save(tmp_path / "green.png")
    options = [
        "--source",
        "flux",
        "--size",
        16,
        "--timestep",
        500.5,
        "--address",
        cpu_studio.address,
    ]
    result = run_cli("preview", tmp_path, *options, "--prompt", "a", "-o", tmp_path / ".grid.png")
    assert result.returncode == 0, result.stderr
    green = np.uint8([10, 200, 30]).reshape(1, 3, 1, 1).repeat(16, 2).repeat(16, 3)
    call = {"timesteps": 500.5, "prompts": "a", "outputs": "source_pixels"}
    decoded = client.prepare(green, seed=0, source="flux", **call).source_pixels[0, :, 0, 0]
    with Image.open(tmp_path / ".grid.png") as grid:
        assert grid.getpixel((113, 27)) == (10, 200, 30)
        assert grid.getpixel((213, 27)) == pytest.approx((decoded.clip(-1, 1) + 1) * 127.5, abs=1)


@pytest.fixture(scope="module")
def real_vae():
    return diffusers.AutoencoderKL.from_pretrained(models.VAE).requires_grad_(False)


@pytest.mark.extended
def test_a_real_vae_gives_its_posterior_for_the_flipped_photo_and_the_photo_back(client, real_vae):
    photo = models.photographs(64)[:1]
    photos = client.upload(photo, prompts="")
    batch = next(client.batches(photos, batch_size=16, seed=0, source="real_vae", flip=True))
    is_flipped = (batch.pixels != photo / 127.5 - 1).flatten(1).any(1)
    assert 0 < is_flipped.sum() < 16
    both = torch.cat([photo, photo.flip(3)]) / 127.5 - 1
    assert torch.equal(batch.pixels, both[is_flipped.long()])

    posterior = real_vae.encode(both).latent_dist
    mean, std = posterior.mean[is_flipped.long()], posterior.std[is_flipped.long()]
    standardised = (batch.images / real_vae.config.scaling_factor - mean) / std
    resolved = std > 1e-4  # Below this, float32's rounding of the mean is a part of it.
    assert resolved.sum() > 500
    assert stats.kstest(standardised[resolved], "norm").pvalue > 0.001

    ours = (batch.decode(batch.images[:1], real_vae) - batch.pixels[:1]).square().mean()
    theirs = (real_vae.decode(mean[:1]).sample - batch.pixels[:1]).square().mean()
    assert ours < 1.01 * theirs < 0.2 * batch.pixels.var()
