"""The options that change a pipeline's schedule, its prompts and where its parts are."""

import shutil

import diffusers
import pytest
import torch

from ddpm_prep import InvalidInput
from ddpm_prep_server.models import loading
from tests.support import models, pipelines
from tests.support.harness import normal
from tests.support.hosting import Hosted, assert_computes_as

TINY = "tests.support.factories:tiny"
EXACT = {"rtol": 0, "atol": 0}


def test_schedule_options_give_the_scheduler_that_diffusers_makes(saved):
    hosted = Hosted(f"{saved('sd')},prediction_type=v_prediction,zero_terminal_snr=true")
    theirs = diffusers.DDIMScheduler.from_pretrained(
        saved("sd") / "scheduler", prediction_type="v_prediction", rescale_betas_zero_snr=True
    )
    assert hosted.info.schedule.prediction_type == "v_prediction"
    assert hosted.info.schedule.alpha_bar == pytest.approx(theirs.alphas_cumprod.numpy(), abs=1e-6)
    assert hosted.info.schedule.alpha_bar[-1] == 0


@pytest.mark.parametrize(
    ("family", "option", "value"),
    [
        ("sd", "clip_skip", 1),
        ("sdxl", "clip_skip", 1),
        ("sd3", "clip_skip", 1),
        ("sd3", "max_sequence_length", 77),
        ("flux", "max_sequence_length", 20),
    ],
)
def test_a_prompt_option_is_the_pipelines(whole, saved, family, option, value):
    hosted, pipeline = Hosted(f"{saved(family)},{option}={value}"), pipelines.build(family)
    if not hasattr(clip := pipeline.text_encoder, "text_model"):
        vars(clip)["text_model"] = clip  # which diffusers expects, and transformers has dropped
    assert_computes_as(hosted, pipeline, **{option: value})
    assert hosted.info.full_fingerprint != whole(family).info.full_fingerprint
    with pytest.raises(AssertionError):
        assert_computes_as(whole(family), pipeline, **{option: value})


@pytest.mark.parametrize(
    ("family", "option", "changes"),
    [
        ("sd", "prediction_type=sample", True),
        ("sd2", "zero_terminal_snr=true", True),
        ("sd", "denoiser=false", True),
        ("sd", "prediction_type=epsilon,zero_terminal_snr=false,offload=true,look_ahead=3", False),
        ("flux", "max_sequence_length=512", False),
    ],
)
def test_the_full_fingerprint_changes_with_what_is_computed(whole, saved, family, option, changes):
    found = Hosted(f"{saved(family)},{option}").info.full_fingerprint
    assert (found != whole(family).info.full_fingerprint) == changes


def test_flux_without_guidance_pads_prompts_to_256(tmp_path):
    pipeline = pipelines.build("flux")
    config = {**pipeline.transformer.config, "guidance_embeds": False}
    pipeline.transformer = diffusers.FluxTransformer2DModel.from_config(config)
    pipeline.save_pretrained(tmp_path)
    hosted = Hosted(tmp_path)
    assert_computes_as(hosted, pipeline, max_sequence_length=256)
    assert hosted.embed(["a"])["encoder_hidden_states"].shape[1] == 256
    assert [hosted.model.is_cut("x" * length) for length in (254, 255)] == [False, True]


@pytest.mark.parametrize("family", pipelines.FAMILIES)
def test_without_its_denoiser_a_pipeline_gives_the_same_latents_and_embeddings(
    whole, copied, family
):
    folder, full = copied(family), whole(family)
    [weights] = (folder / full.info.parts[-1]).glob("*.safetensors")
    weights.unlink()
    hosted, photos = Hosted(f"{folder},denoiser=false"), normal(1, 3, 16, 16)
    assert (hosted.info.lacks_denoiser, hosted.model.predict) == (True, None)
    assert hosted.info.parts == full.info.parts[:-1]
    for same in "schedule", "channels", "size", "size_multiple", "required_conditions":
        assert getattr(hosted.info, same) == getattr(full.info, same)
    torch.testing.assert_close(hosted.run("encode", photos), full.run("encode", photos), **EXACT)
    if full.info.takes_prompts:
        torch.testing.assert_close(hosted.embed(["a cat"]), full.embed(["a cat"]), **EXACT)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["sdxl", "sd3", "flux"])
def test_offloading_changes_no_output(saved, family, device):
    x_t, results = normal(1, 4, 8, 8), []
    for option in "false", "true":
        hosted = Hosted(f"{saved(family)},offload={option}", device)
        for _ in range(2):  # The first pass finds the order of the blocks.
            conditions = hosted.embed(["a cat"]) | hosted.info.default_conditions(x_t.shape)
            results.append(hosted.run("predict", x_t, [500], **conditions))
    assert hasattr(hosted.model.module, "_diffusers_hook")
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], **EXACT)


@pytest.mark.gpu
def test_an_offloaded_model_holds_a_small_part_of_its_weights_on_the_gpu(tmp_path):
    pipeline = pipelines.build("flux")
    shape = {"num_layers": 12, "num_single_layers": 24, "num_attention_heads": 64}
    config = {**pipeline.transformer.config, **shape}
    pipeline.transformer = diffusers.FluxTransformer2DModel.from_config(config)
    pipeline.save_pretrained(tmp_path)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    hosted = Hosted(f"{tmp_path},offload=true", "cuda")
    hosted.run("predict", normal(1, 4, 8, 8), [500], **hosted.embed(["a cat"]))
    weights = sum(weight.nbytes for weight in hosted.model.module.parameters())
    assert torch.cuda.max_memory_allocated() - before < weights / 3
    assert not any(weight.is_pinned() for weight in hosted.model.module.parameters())


def test_a_full_gpu_at_start_up_names_offloading(saved, monkeypatch):
    def fill(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(loading.Placer, "place", fill)
    with pytest.raises(InvalidInput, match="ran out of memory; add the option offload=true"):
        Hosted(saved("sd"))


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("flux", "clip_skip=1", "FluxPipeline takes no clip_skip"),
        ("sd", "max_sequence_length=9", "takes no max_sequence_length"),
        ("dit", "clip_skip=1", "DiTPipeline takes no clip_skip"),
        ("dit", "offload=true", "does not support group offloading"),
        ("sd", "clip_skip=2", "has only 2 layers"),
        ("sd3", "prediction_type=epsilon", "it is a flow"),
        ("sd", "encoders=false,denoiser=false", "needs what encoders=false leaves out"),
        ("sd", "config=a/b", "is for a single"),
        ("sd", "lora_scale=2", "lora_scale but no lora"),
        ("sd", "lora=a,lora=b", "only one LoRA"),
        ("sd", "lora=./absent.safetensors", "there is no file"),
        ("sd", "compile=true,offload=true", "both compile and offload"),
        ("sd", "variant=absent", "none of its parts has the variant absent"),
        (None, "prediction_type=sample", "not for a factory"),
    ],
)
def test_no_option_is_ignored(saved, family, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        Hosted(f"{saved(family) if family else TINY},{options}")


def test_an_option_for_pipelines_is_refused_where_the_denoiser_would_stand_alone(copied, tmp_path):
    shutil.rmtree((folder := copied("sd")) / "text_encoder")
    with pytest.raises(InvalidInput, match="clip_skip needs a pipeline, but it lacks its text_enc"):
        Hosted(f"{folder},clip_skip=1")
    with pytest.raises(InvalidInput, match="denoiser needs a pipeline, but it has no model_index"):
        Hosted(f"{models.save(tmp_path / 'unet', models.small_unet())},denoiser=false")
