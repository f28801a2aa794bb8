"""What a text-to-image trainer asks of the client, and the mistakes that it is stopped from."""

import diffusers
import grpc
import numpy as np
import pytest
import torch
from diffusers.training_utils import compute_density_for_timestep_sampling

from ddpm_prep import InvalidInput, Schedule
from ddpm_prep.v1 import prep_pb2
from tests.support import models, pipelines
from tests.support.harness import normal, pixels

PIXELS, LATENTS = pixels(2, 3, 16, 16), normal(2, 4, 8, 8)


@pytest.fixture(scope="module")
def studio(cpu_studio):
    with cpu_studio.client() as client:
        yield client


@pytest.mark.parametrize("family", ["sd", "sdxl", "sd3", "flux"])
def test_embed_gives_the_conditions_of_a_batch(studio, family):
    batch = studio.prepare(PIXELS, seed=0, source=family, prompts=["a cat", ""])
    found = studio.embed(iter(["a cat", ""]), source=family)
    assert found.keys() == batch.conditions.keys() - {"time_ids"}
    for name, rows in found.items():
        assert np.array_equal(rows, batch.conditions[name])
        rows[...] = 0  # It is the caller's own copy.
    for name, row in studio.embed("a cat", source=family, device="cpu").items():
        assert torch.equal(row, torch.from_numpy(batch.conditions[name][:1]))


@pytest.mark.parametrize(
    ("prompts", "source", "message"),
    [
        ([], "sd", "prompts is empty"),
        ([7], "sd", r"prompts\[0\] is a int"),
        ("a", "dit", "has no text encoder"),
        ("a", "nobody", "source is 'nobody'"),
    ],
)
def test_embed_refuses_by_name(studio, prompts, source, message):
    with pytest.raises(InvalidInput, match=message):
        studio.embed(prompts, source=source)


@pytest.mark.parametrize("value", [3.5, 3, np.float32(3.5)])
def test_a_number_is_a_condition_for_every_sample(studio, value):
    def prepare(guidance):
        call = {"seed": 0, "source": "flux", "prompts": "a"}
        return studio.prepare(PIXELS, conditions={"guidance": guidance}, **call)

    assert prepare(value).conditions["guidance"].tolist() == [value] * 2
    assert np.array_equal(prepare(value).source_x0_hat, prepare([value] * 2).source_x0_hat)
    assert not np.array_equal(prepare(value).source_x0_hat, prepare(1).source_x0_hat)


@pytest.mark.parametrize("way", ["prepare", "batches", "local"])
@pytest.mark.parametrize(
    ("family", "given"),
    [("sdxl", {"time_ids": [[64, 48, 5, 9, 16, 16]] * 2}), ("flux", {"guidance": 3.5})],
)
def test_a_source_with_its_own_embeddings_gets_the_trainers_size_and_guidance(
    studio, family, given, way
):
    denoiser = pipelines.denoiser_of(pipelines.build(family))
    embedded = studio.embed(["a cat"] * 2, source=family)
    told = {"conditions": given | embedded, "source_conditions": embedded}
    call = {"seed": 0, "source": family, "device": "cpu", "outputs": ["x_t", "source_prediction"]}
    if way == "local":
        call |= {"source": denoiser, "schedule": studio.info().models[family].schedule}
    if way == "batches":
        batch = next(studio.batches(studio.upload(LATENTS, **told), batch_size=2, steps=1, **call))
    else:
        batch = studio.prepare(LATENTS, **told, **call)
    assert models.relative_error(batch.source_prediction, batch.predict(denoiser)) < 1e-5


def test_latents_are_not_flipped(cpu_studio, studio):
    latents = studio.upload(LATENTS, prompts="a")
    with pytest.raises(InvalidInput, match="mirrored latents"):
        studio.batches(latents, batch_size=2, seed=0, source="sd", flip=True)
    draw = {"image_set_id": latents.id, "global_batch_size": 1, "count": 1, "model": {"name": "sd"}}
    with pytest.raises(grpc.RpcError, match="mirrored latents"):
        cpu_studio.stub().Draw(prep_pb2.DrawRequest(flip=True, **draw))


def test_a_latent_model_without_its_vae_takes_no_pixels(studio):
    with pytest.raises(InvalidInput, match=r"images is uint8.*takes latents"):
        studio.prepare(pixels(2, 4, 8, 8), seed=0, source="sd_alone")


def test_without_its_denoiser_a_pipeline_gives_the_same_x_t_and_no_source_output(studio):
    call = {"seed": 0, "prompts": "a cat", "source": "sd_without_denoiser"}
    found, whole = studio.prepare(PIXELS, **call), studio.prepare(PIXELS, **call | {"source": "sd"})
    assert np.array_equal(found.x_t, whole.x_t)
    assert np.array_equal(*(batch.conditions["encoder_hidden_states"] for batch in (found, whole)))
    assert not hasattr(found, "source_x0_hat")
    with pytest.raises(InvalidInput, match="hosted with denoiser=false"):
        studio.prepare(PIXELS, outputs=["source_x0_hat"], **call)


def test_pixels_give_the_same_latents_as_bytes_as_floats_and_alone(studio):
    call = {"noise": LATENTS, "timesteps": 5, "source": "sd", "outputs": ["x_t"]}
    expected = studio.prepare(PIXELS, **call).images
    assert np.array_equal(studio.prepare(PIXELS / np.float32(127.5) - 1, **call).images, expected)
    alone = studio.prepare(PIXELS[1:] / 127.5 - 1, **call | {"noise": LATENTS[1:]})
    np.testing.assert_allclose(alone.images, expected[1:], atol=1e-6)


@pytest.mark.parametrize("transparent_rows", [0, 15])
def test_an_rgba_picture_is_not_taken_for_latents(studio, transparent_rows):
    picture = pixels(1, 4, 16, 16) / np.float32(127.5) - 1
    picture[:, 3], picture[:, 3, :transparent_rows] = 1, -1
    with pytest.raises(InvalidInput, match="RGBA picture in sample 0"):
        studio.prepare(picture, seed=0, source="sd", prompts="a")


def test_timestep_range_limits_the_draws_of_prepare_and_prepare_each(client):
    call = {"seed": 0, "schedule": Schedule.linear(), "timestep_range": (3, 6)}
    images = pixels(64, 1, 1, 1)
    for batch in client.prepare(images, **call), *client.prepare_each([images], **call):
        assert set(batch.timesteps.tolist()) == {3, 4, 5}
    weighted = client.prepare(images, timestep_weights=np.arange(1000) % 2, **call)
    assert set(weighted.timesteps.tolist()) == {3, 5}
    whole = client.prepare(images, **call | {"timestep_range": range(1000)})
    assert np.array_equal(whole.x_t, client.prepare(images, **call | {"timestep_range": None}).x_t)
    with pytest.raises(InvalidInput, match="timestep_range was given, but no timestep is drawn"):
        client.prepare(images, timesteps=4, **call)
    with pytest.raises(InvalidInput, match=r"timestep_range is \(3, 1001\)"):
        client.prepare(images, **call | {"timestep_range": (3, 1001)})


@pytest.mark.parametrize(("mean", "std"), [(0, 1), (1, 0.5), (-0.7, 2)])
def test_logit_normal_weights_draw_as_diffusers_trainers_do(mean, std):
    scheduler, schedule = diffusers.FlowMatchEulerDiscreteScheduler(), Schedule.flow()
    torch.manual_seed(0)
    u = compute_density_for_timestep_sampling("logit_normal", 400_000, mean, std)
    theirs = scheduler.timesteps[(u * 1000).long().clamp(max=999)].numpy()
    their_shares = np.searchsorted(np.sort(theirs), schedule.times + 0.01) / len(theirs)
    assert np.abs(schedule.logit_normal_weights(mean, std).cumsum() - their_shares).max() < 0.003
    with pytest.raises(InvalidInput, match="std is 0"):
        schedule.logit_normal_weights(std=0)
