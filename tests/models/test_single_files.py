"""Single-file checkpoints and other VAEs, against diffusers reading the same files."""

import shutil

import diffusers
import pytest
import torch

from ddpm_prep import InvalidInput, Schedule
from tests.support import original_layouts, pipelines
from tests.support.harness import normal
from tests.support.hosting import Hosted, assert_computes_as, edit_json
from tests.support.models import relative_error


def configs_only(pipeline, folder):
    pipeline.save_pretrained(folder)
    for weights in folder.rglob("*.safetensors"):
        weights.unlink()
    return folder


@pytest.fixture(scope="module")
def sd_configs(tmp_path_factory):
    return configs_only(pipelines.build("sd"), tmp_path_factory.mktemp("configs"))


@pytest.fixture
def sd_tensors():
    return original_layouts.tensors_of(pipelines.build("sd"))


@pytest.fixture
def write(tmp_path):
    return lambda tensors: original_layouts.save(tensors, tmp_path / "model.safetensors")


@pytest.mark.parametrize("family", ["sd", "sdxl", pytest.param("flux", marks=pytest.mark.slow)])
def test_a_single_file_is_the_pipeline_that_diffusers_reads_from_it(tmp_path, write, family):
    pipeline = pipelines.build_for_single_file(family)
    file = write(original_layouts.tensors_of(pipeline))
    configs = configs_only(pipeline, tmp_path / "configs")
    hosted = Hosted(f"{file},config={configs}")
    assert_computes_as(hosted, pipeline)
    theirs = type(pipeline).from_single_file(str(file), config=str(configs))
    if family == "flux":
        theirs.text_encoder_2.eval()  # diffusers leaves T5's dropout on.
    assert_computes_as(hosted, theirs)


def test_a_single_file_has_the_fingerprints_of_its_folder(whole, write, sd_tensors, sd_configs):
    assert Hosted(f"{write(sd_tensors)},config={sd_configs}").info == whole("sd").info


def test_the_default_config_is_the_one_that_diffusers_infers(
    monkeypatch, write, sd_tensors, sd_configs, tmp_path
):
    monkeypatch.chdir(tmp_path)  # A folder of the hub id's name stands in for the hub.
    shutil.copytree(sd_configs, "stable-diffusion-v1-5/stable-diffusion-v1-5")
    assert Hosted(write(sd_tensors)).info.family == "stable-diffusion"


def test_stable_diffusion_2_must_be_told_what_it_predicts(write):
    key = "model.diffusion_model.input_blocks.2.1.transformer_blocks.0.attn2.to_k.weight"
    with pytest.raises(InvalidInput, match="add prediction_type=epsilon"):
        Hosted(write({key: torch.zeros(1, 1024)}))


def test_parts_that_a_file_lacks_come_from_its_config(whole, saved, write, sd_tensors, sd_configs):
    file = write({key: t for key, t in sd_tensors.items() if key.startswith("model.")})
    assert Hosted(f"{file},config={saved('sd')}").info == whole("sd").info
    with pytest.raises(InvalidInput, match="has no weights for its vae"):
        Hosted(f"{file},config={sd_configs}")


@pytest.mark.parametrize(
    ("key", "part"),
    [
        ("model.diffusion_model.out.2.bias", "unet"),
        ("first_stage_model.decoder.conv_in.weight", "vae"),
        ("cond_stage_model.transformer.text_model.final_layer_norm.bias", "text_encoder"),
        (
            "cond_stage_model.transformer.text_model.embeddings.position_embedding.weight",
            "text_encoder",
        ),
    ],
)
def test_a_missing_weight_is_not_filled_in(saved, write, sd_tensors, key, part):
    del sd_tensors[key]
    with pytest.raises(InvalidInput, match=f"(lacks weights of|mend) its {part}"):
        Hosted(f"{write(sd_tensors)},config={saved('sd')}")


def test_a_config_cannot_name_a_kernel_to_download(copied, write, sd_tensors):
    edit_json((folder := copied("sd")) / "text_encoder/config.json", attn_implementation="a/b")
    with pytest.raises(InvalidInput, match="attn_implementation='a/b', which may download code"):
        Hosted(f"{write(sd_tensors)},config={folder}")


def test_pickles_and_quantized_files_are_refused(tmp_path, write, sd_tensors, sd_configs):
    torch.save(sd_tensors, tmp_path / "model.ckpt")
    with pytest.raises(InvalidInput, match=r"only a \.safetensors file can be read"):
        Hosted(tmp_path / "model.ckpt")
    file = write(sd_tensors | {"model.diffusion_model.out.2.scale_weight": torch.ones(1)})
    with pytest.raises(InvalidInput, match="is quantized"):
        Hosted(f"{file},config={sd_configs}")


def test_markers_set_the_schedule_and_options_overrule_them(whole, write, sd_tensors, sd_configs):
    file = write(sd_tensors | {"v_pred": torch.empty(0), "ztsnr": torch.empty(0)})
    marked = Hosted(f"{file},config={sd_configs}").info
    assert marked.schedule == Schedule.scaled_linear(
        prediction_type="v_prediction", zero_terminal_snr=True
    )
    assert marked.full_fingerprint != whole("sd").info.full_fingerprint
    options = "prediction_type=epsilon,zero_terminal_snr=false"
    assert Hosted(f"{file},config={sd_configs},{options}").info == whole("sd").info


@pytest.mark.parametrize("form", ["folder", "pipeline", "file", "diffusers file"])
def test_another_vae_takes_the_place_of_the_pipelines(whole, saved, tmp_path, write, form):
    vae = pipelines.build("dit").vae
    vae.save_pretrained(tmp_path / "vae")
    location = {
        "folder": tmp_path / "vae",
        "pipeline": saved("dit"),
        "file": write(original_layouts.vae(vae)),
        "diffusers file": tmp_path / "vae/diffusion_pytorch_model.safetensors",
    }[form]
    hosted, photo = Hosted(f"{saved('sd')},vae={location}"), torch.from_numpy(normal(1, 3, 16, 16))
    expected = vae.encode(photo).latent_dist.mean * vae.config.scaling_factor
    assert relative_error(hosted.run("encode", photo)["mean"], expected) < 1e-5
    assert relative_error(whole("sd").run("encode", photo)["mean"], expected) > 0.1
    assert hosted.info.fingerprint == whole("sd").info.fingerprint


def test_a_vae_that_does_not_fit_stops_start_up(saved, tmp_path, write):
    vae = diffusers.AutoencoderKL.from_config(pipelines.build("sd").vae.config, latent_channels=16)
    vae.save_pretrained(tmp_path / "wide")
    for location, cause in [
        (tmp_path / "wide", "latents of 16 channels but its denoiser takes 4"),
        (write(original_layouts.vae(vae)), "cannot use vae=.* expected shape"),
        (saved("sdxl"), "scaling_factor 0.5 but .* 0.18215, so it is for another model"),
        (saved("sd") / "unet", "is a UNet2DConditionModel, not a AutoencoderKL"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            Hosted(f"{saved('sd')},vae={location}")
