"""Each family's stages and `families.predict`, against diffusers' own pipelines."""

import functools
import logging
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import peft
import pytest
import torch

from ddpm_prep import InvalidInput
from ddpm_prep._core import families
from tests.support import pipelines
from tests.support.harness import normal
from tests.support.hosting import Hosted
from tests.support.models import relative_error
from tests.support.pipelines import CLIP_TOKENS, FAMILIES, FLOW, denoiser_of

TEXT_FAMILIES = [family for family in FAMILIES if family != "dit"]
PROMPTS = ["a photo of a cat", "", "a house, " * 8]
LABELS = [3, 0, 10]
built = functools.cache(pipelines.build)


def inputs(family, hosted):
    """Latents that are not square where they may be, their timesteps, and their conditions."""
    x_t = torch.from_numpy(normal(3, 4, 8, 8 if family == "dit" else 12))
    timesteps = torch.tensor([20.5, 500, 1000] if family in FLOW else [20, 500, 999])
    if family == "dit":
        return x_t, timesteps, {"class_labels": torch.tensor(LABELS)}
    conditions = hosted.embed(PROMPTS)
    if family == "sdxl":
        conditions["time_ids"] = torch.tensor([[16.0, 24, 0, 0, 16, 24]] * 3)
    return x_t, timesteps, conditions


def implied_x0(schedule, x_t, timesteps, prediction):
    if schedule.prediction_type == "flow_prediction":
        return x_t - timesteps.view(-1, 1, 1, 1) / 1000 * prediction
    alpha_bar = torch.tensor(schedule.alpha_bar)[timesteps].view(-1, 1, 1, 1)
    if schedule.prediction_type == "v_prediction":
        return alpha_bar.sqrt() * x_t - (1 - alpha_bar).sqrt() * prediction
    return (x_t - (1 - alpha_bar).sqrt() * prediction) / alpha_bar.sqrt()


@pytest.mark.parametrize("family", FAMILIES)
def test_both_branches_land_where_the_pipeline_does(whole, family):
    hosted, pipeline = whole(family), built(family)
    x_t, timesteps, conditions = inputs(family, hosted)
    hosted.model.fit.check("m", x_t.shape, {n: rows.numpy() for n, rows in conditions.items()})
    samples = zip(x_t, timesteps, LABELS if family == "dit" else PROMPTS, strict=True)
    theirs = torch.stack([pipelines.x0_hat(pipeline, *sample) for sample in samples])
    source = hosted.run("predict", x_t, timesteps, **conditions)["prediction"]
    adapted = families.predict(denoiser_of(pipeline), x_t, timesteps, conditions)
    assert adapted.requires_grad
    for prediction in source, adapted.detach():
        ours = implied_x0(hosted.info.schedule, x_t, timesteps, prediction)
        assert relative_error(ours, theirs) < 1e-4

    # The bound is tight enough to tell one sample's conditions from another's.
    swapped = {name: rows.roll(1, 0) for name, rows in conditions.items()}
    wrong = hosted.run("predict", x_t, timesteps, **swapped)["prediction"]
    assert relative_error(implied_x0(hosted.info.schedule, x_t, timesteps, wrong), theirs) > 1e-3


def test_flux_takes_another_guidance(whole):
    x_t, timesteps, conditions = inputs("flux", hosted := whole("flux"))
    guided = hosted.run("predict", x_t, timesteps, guidance=[3.5] * 3, **conditions)["prediction"]
    ours = implied_x0(hosted.info.schedule, x_t, timesteps, guided)[1:2]
    sample = built("flux"), x_t[1:2], timesteps[1], PROMPTS[1]
    assert relative_error(ours, pipelines.x0_hat(*sample, guidance_scale=3.5)) < 1e-4
    assert relative_error(ours, pipelines.x0_hat(*sample)) > 1e-3


@pytest.mark.parametrize(
    ("family", "name", "parts", "factor", "multiple"),
    [
        ("sd", "stable-diffusion", "vae text_encoder unet", 2, 1),
        ("sd2", "stable-diffusion", "vae text_encoder unet", 4, 1),
        ("sdxl", "sdxl", "vae text_encoder text_encoder_2 unet", 2, 1),
        ("sd3", "sd3", "vae text_encoder text_encoder_2 text_encoder_3 transformer", 2, 2),
        ("flux", "flux", "vae text_encoder text_encoder_2 transformer", 2, 2),
        ("dit", "dit", "vae transformer", 2, 2),
    ],
)
def test_info_describes_the_pipeline(whole, family, name, parts, factor, multiple):
    info = whole(family).info
    assert (info.family, info.parts) == (name, tuple(parts.split()))
    assert (info.pixel_channels, info.pixels_per_latent) == (3, factor)
    assert (info.channels, info.size_multiple) == (4, multiple)
    assert (info.size, info.takes_prompts) == (((8, 8), False) if family == "dit" else (None, True))


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_decoding_is_the_pipelines_and_encoding_is_its_inverse(whole, family):
    hosted, pipeline = whole(family), built(family)
    sample = pipeline, torch.from_numpy(normal(1, 4, 8, 8)), 500, "a cat"
    latents, theirs = pipelines.x0_hat(*sample), pipelines.picture(*sample)
    for pixels in hosted.run("decode", latents)["pixels"], families.decode(latents, pipeline.vae):
        assert relative_error((pixels / 2 + 0.5).clamp(0, 1), theirs) < 1e-4

    pixels, noise = 2 * theirs - 1, torch.from_numpy(normal(1, 4, 8, 8))
    ours, posterior = hosted.run("encode", pixels), pipeline.vae.encode(pixels).latent_dist
    again = hosted.run("decode", ours["mean"] + ours["std"] * noise)["pixels"]
    expected = pipeline.vae.decode(posterior.mean + posterior.std * noise).sample
    assert relative_error(again, expected) < 1e-4


@pytest.mark.parametrize("half", ["weights", "autocast"])
def test_a_vae_that_overflows_float16_decodes_and_is_left_as_it_was(half):
    vae, latents = pipelines.build("sdxl").vae.half().float(), torch.from_numpy(normal(2, 4, 4, 4))
    vae.decoder.conv_in.weight.data *= 2**17
    latents = (10 * latents).requires_grad_()
    expected = families.decode(latents, vae)
    dtype = torch.float16 if half == "weights" else torch.float32
    vae = torch.nn.Module.to(vae, dtype)
    with torch.autocast("cpu", torch.float16, enabled=half == "autocast"):
        assert not vae.decode(latents.to(dtype)).sample.isfinite().all()
        pixels = families.decode(latents, vae)
    assert relative_error(pixels, expected) < 1e-5
    pixels.sum().backward()
    assert latents.grad.isfinite().all()
    assert latents.grad.any()
    assert vae.decoder.conv_out.weight.grad.any()
    assert {weight.dtype for weight in vae.parameters()} == {dtype}


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_the_short_trial_at_start_up_learns_an_embeddings_shapes(whole, family):
    hosted = whole(family)
    real = hosted.embed(["a cat"])
    assert {n: a.shape for n, a in hosted.model.embedding.items()} == {
        n: t.shape for n, t in real.items()
    }
    assert hosted.info.embedding_bytes == sum(tensor.nbytes for tensor in real.values())


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_an_embedding_does_not_depend_on_its_neighbours(whole, family):
    together = whole(family).embed(PROMPTS)
    for row, prompt in enumerate(PROMPTS):
        for name, alone in whole(family).embed([prompt]).items():
            assert alone.dtype == torch.float32
            assert relative_error(alone, together[name][row : row + 1]) < 1e-5


@pytest.mark.parametrize(
    ("family", "longest"),
    [("sd", CLIP_TOKENS - 2), ("sdxl", CLIP_TOKENS - 2), ("sd3", 254), ("flux", 510)],
)
def test_a_prompt_is_cut_exactly_when_its_end_stops_mattering(whole, family, longest):
    hosted = whole(family)
    for length, is_cut in (longest, False), (longest + 1, True):
        prompts = [letter.rjust(length, "x") for letter in "ab"]
        first, second = (hosted.embed([prompt])["encoder_hidden_states"] for prompt in prompts)
        assert torch.equal(first, second) == is_cut == hosted.model.is_cut(prompts[0])


def test_threads_may_ask_what_is_cut_while_prompts_are_embedded(whole):
    hosted, prompts = whole("sd"), ["x" * 99, "x"] * 200
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(hosted.model.is_cut, prompts)
        for _ in range(5):
            hosted.embed(prompts[:2])
    assert list(answers) == [True, False] * 200


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_a_prompt_reaches_no_log_and_no_error(whole, family, caplog, monkeypatch):
    hosted = whole(family)
    for library in "diffusers", "transformers":
        monkeypatch.setattr(logging.getLogger(library), "propagate", True)
    caplog.clear()
    assert hosted.model.is_cut("secret " * 200)
    hosted.embed(["secret " * 200])
    assert not caplog.records
    for call in hosted.model.is_cut, lambda prompt: hosted.embed([prompt]):
        with pytest.raises(InvalidInput, match="cannot read a prompt") as raised:
            call("secret \ud800")
        assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("family", "size", "change", "message"),
    [
        ("sd3", (8, 34), {}, "sides of at most 32"),
        ("sd3", (8, 7), {}, "multiples of 2"),
        ("flux", (7, 8), {}, "multiples of 2"),
        ("flux", (8, 8), {"guidance": np.ones((3, 2))}, r"'guidance'.* takes \[batch\]"),
        ("sdxl", (8, 8), {"time_ids": np.ones((3, 5))}, r"'time_ids'.* takes \[batch, 6\]"),
        ("dit", (8, 8), {"class_labels": np.array([0, 11, 0])}, "has 11 .* from 0 to 10"),
        ("dit", (4, 4), {}, "takes 8x8"),
    ],
)
def test_what_the_denoiser_cannot_take_is_refused_by_name(whole, family, size, change, message):
    conditions = {name: rows.numpy() for name, rows in inputs(family, whole(family))[2].items()}
    with pytest.raises(InvalidInput, match=message):
        whole(family).model.fit.check("m", (3, 4, *size), conditions | change)


@pytest.mark.parametrize("family", FAMILIES)
def test_half_precision_weights_serve_and_train(whole, saved, family):
    full, half = whole(family), Hosted(f"{saved(family)},weights=bfloat16")
    assert (half.info.precision, half.model.module.dtype) == ("bfloat16 weights", torch.bfloat16)
    x_t, timesteps, conditions = inputs(family, half)
    source = half.run("predict", x_t, timesteps, **conditions)["prediction"]
    exact = full.run("predict", x_t, timesteps, **inputs(family, full)[2])["prediction"]
    assert 1e-4 < relative_error(source, exact) < 0.2
    adapted = families.predict(half.model.module, x_t, timesteps, conditions)
    assert adapted.dtype == torch.float32
    assert relative_error(adapted, source) < 1e-6
    assert torch.equal(half.run("decode", x_t)["pixels"], full.run("decode", x_t)["pixels"])


@pytest.fixture(scope="module")
def process_group():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield
    torch.distributed.destroy_process_group()


WRAP = {
    "peft": lambda model: peft.get_peft_model(model, peft.LoraConfig(target_modules=["to_v"])),
    "ddp": torch.nn.parallel.DistributedDataParallel,
    "compile": torch.compile,
}


@pytest.mark.parametrize("nesting", ["peft ddp compile", "peft compile ddp", "ddp peft"])
@pytest.mark.parametrize("family", ["sdxl", "flux"])
def test_predict_looks_through_wrappers_and_calls_the_outermost(
    whole, process_group, family, nesting
):
    arguments = inputs(family, whole(family))
    model = bare = denoiser_of(pipelines.build(family))
    expected = families.predict(bare, *arguments)
    for name in nesting.split():
        model = WRAP[name](model)
    calls = []
    model.register_forward_hook(lambda module, *_: calls.append(module))
    with torch.compiler.set_stance("force_eager"):
        prediction = families.predict(model, *arguments)
    assert families.unwrap_model(model) is bare
    assert calls == [model]
    assert relative_error(prediction, expected) < 1e-6
    prediction.sum().backward()
    assert any(w.grad.any() for name, w in bare.named_parameters() if "lora_B" in name)


def test_predict_knows_a_subclass_and_names_a_missing_condition(whole):
    class Mine(diffusers.UNet2DConditionModel):
        pass

    x_t, timesteps, conditions = inputs("sdxl", whole("sdxl"))
    unet = Mine.from_config(built("sdxl").unet.config)
    assert families.predict(unet, x_t, timesteps, conditions).shape == x_t.shape
    del conditions["time_ids"]
    with pytest.raises(InvalidInput, match="lacks 'time_ids'"):
        families.predict(unet, x_t, timesteps, conditions)


def test_predict_calls_any_other_callable_with_keywords():
    def model(x, t, y):
        return np.concatenate([x * t * y, x], axis=1)

    x_t = normal(1, 3, 4, 4)
    assert np.array_equal(families.predict(model, x_t, 2, {"y": 4}), 8 * x_t)
