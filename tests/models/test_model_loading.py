import json
import os
import shutil

import diffusers
import pytest
import safetensors.torch
import torch
from PIL import Image

from ddpm_prep import InvalidInput, Schedule
from ddpm_prep_server import embedded
from ddpm_prep_server.models.host import ModelHost
from ddpm_prep_server.models.spec import parse
from tests.support import models, pipelines
from tests.support.harness import normal, run_cli
from tests.support.hosting import Hosted, edit_json
from tests.support.models import relative_error


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("google/ddpm-cifar10-32", "must be NAME=SPEC"),
        ("m=tests.support.factories:tiny,speed=9", "the options are autocast"),
        ("m=tests.support.factories:tiny,autocast=int8", "must be bfloat16 or float16"),
        ("m=tests.support.factories:tiny,micro_batch=0", "positive integer"),
        ("m=tests.support.factories:absent", "has no attribute 'absent'"),
        ("m=tests.absent:tiny", "No module named 'tests.absent'"),
        ("m=tests.support.factories:Tiny", r"must return \(torch.nn.Module, ddpm_prep.Schedule\)"),
        ("m=tests.support.factories:tiny,channels=4,size=8", "failed on this batch: RuntimeError"),
        ("m=tests.support.factories:tiny,weights=float16", "use autocast=float16"),
        ("m=./absent", "not a folder"),
        ("m=tests", "neither unet/config.json nor .* config.json"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(spec, message):
    with pytest.raises(InvalidInput, match=message):
        ModelHost([parse(spec)], "cpu")


def test_a_bad_spec_stops_start_up():
    result = run_cli(
        "serve", "--listen", "127.0.0.1:0", "--model", "m=tests.support.factories:absent"
    )
    assert result.returncode == 2
    assert "cannot load model 'm'" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_pickle_never_runs(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    models.save(tmp_path, models.small_unet(), safe_serialization=False)
    torch.save({"weight": MakesFolder()}, tmp_path / "unet/diffusion_pytorch_model.bin")
    with pytest.raises(InvalidInput, match="cannot load model"):
        ModelHost([parse(f"m={tmp_path}")], "cpu")
    assert not (tmp_path / "ran").exists()


def test_missing_weights_are_not_filled_in_at_random(tmp_path):
    weights = (
        models.save(tmp_path, models.small_unet()) / "unet/diffusion_pytorch_model.safetensors"
    )
    tensors = {name: t.clone() for name, t in safetensors.torch.load_file(weights).items()}
    del tensors["conv_out.bias"]
    safetensors.torch.save_file(tensors, weights)
    with pytest.raises(InvalidInput, match=r"conv_out\.bias"):
        ModelHost([parse(f"m={tmp_path}")], "cpu")


def test_a_model_without_betas_is_refused(tmp_path):
    config = models.save(tmp_path, models.small_unet()) / "scheduler/scheduler_config.json"
    config.write_text(json.dumps({"_class_name": "EDMEulerScheduler", "sigma_max": 80}))
    with pytest.raises(InvalidInput, match="no betas"):
        ModelHost([parse(f"m={tmp_path}")], "cpu")


@pytest.mark.parametrize("part", ["vae", "text_encoder"])
def test_no_part_of_a_pipeline_runs_a_pickle_or_is_filled_in(copied, tmp_path, part):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = copied("sd")
    [file] = (folder / part).glob("*.safetensors")
    tensors = safetensors.torch.load(file.read_bytes())
    del tensors[lost := max(tensors)]
    safetensors.torch.save_file(tensors, file)
    with pytest.raises(InvalidInput, match=f"{part} lack .*{lost}.*encoders=false"):
        Hosted(folder)

    file.unlink()
    name = "diffusion_pytorch_model.bin" if part == "vae" else "pytorch_model.bin"
    torch.save({"weight": MakesFolder()}, folder / part / name)
    with pytest.raises(InvalidInput, match="cannot load model"):
        Hosted(folder)
    assert not (tmp_path / "ran").exists()


def test_a_safety_checker_is_never_loaded(copied):
    checker = ["stable_diffusion", "StableDiffusionSafetyChecker"]
    edit_json((folder := copied("sd")) / "model_index.json", safety_checker=checker)
    assert Hosted(folder).info.parts == ("vae", "text_encoder", "unet")


@pytest.mark.parametrize(
    ("family", "name", "size"),
    [
        ("sdxl", "sdxl", (8, 8)),
        ("sd3", "sd3", None),
        ("flux", "flux", None),
        ("dit", "dit", (8, 8)),
    ],
)
def test_a_denoiser_can_be_hosted_alone(whole, saved, family, name, size):
    alone = Hosted(f"{saved(family)},encoders=false")
    assert (alone.model.encode, alone.model.decode, alone.model.embed) == (None, None, None)
    assert (alone.info.family, alone.info.size, len(alone.info.parts)) == (name, size, 1)
    assert (alone.info.takes_prompts, alone.info.pixel_channels) == (False, None)
    assert alone.info.fingerprint == whole(family).info.fingerprint


@pytest.mark.parametrize(
    "change",
    [
        {"_class_name": "StableDiffusionImg2ImgPipeline"},
        {"_class_name": ["my_pipeline", "MyPipeline"]},
        {"text_encoder": ["my_code", "MyEncoder"]},
        {},
    ],
    ids=str,
)
def test_a_unet_whose_pipeline_cannot_be_hosted_whole_is_served_alone(copied, change):
    edit_json((folder := copied("sd")) / "model_index.json", **change)
    if not change:
        shutil.rmtree(folder / "vae")
    info = Hosted(folder).info
    assert (info.parts, info.size, info.takes_prompts) == (("unet",), (8, 8), False)


@pytest.mark.parametrize(
    ("family", "file", "change", "message"),
    [
        (
            "flux",
            "model_index.json",
            {"_class_name": "FluxKontextPipeline"},
            "Kontext.*encoders=false",
        ),
        ("sd", "unet/config.json", {"in_channels": 9}, "9 channels to 4, as models for inpainting"),
        ("sd", "unet/config.json", {"_class_name": "UNet3DConditionModel"}, "is a UNet3D"),
        ("sd", "tokenizer/tokenizer_config.json", {"model_max_length": 99}, "has 32 positions"),
        ("sd", "tokenizer/tokenizer_config.json", {"pad_token": "<new>"}, "517 tokens but .* 516"),
    ],
)
def test_a_pipeline_that_cannot_be_served_is_refused(copied, family, file, change, message):
    edit_json((folder := copied(family)) / file, **change)
    with pytest.raises(InvalidInput, match=message):
        Hosted(folder)


def test_a_tokenizer_without_its_vocabulary_is_refused(copied):
    ((folder := copied("sd")) / "tokenizer/tokenizer.json").unlink()
    with pytest.raises(InvalidInput, match="tokenizer"):
        Hosted(folder)


@pytest.mark.parametrize("part", ["vae", "text_encoder", "unet"])
def test_a_part_that_gives_nan_is_refused(copied, part):
    [file] = (copied("sd") / part).glob("*.safetensors")
    tensors = safetensors.torch.load(file.read_bytes())
    safetensors.torch.save_file({name: t * torch.nan for name, t in tensors.items()}, file)
    stage = {"vae": "encoder", "text_encoder": "text encoder", "unet": "denoiser"}[part]
    with pytest.raises(InvalidInput, match=f"its {stage} gives values that are not finite"):
        Hosted(file.parents[1])


def test_sd3_works_without_its_t5(tmp_path):
    pipeline = pipelines.build("sd3")
    pipeline.register_modules(text_encoder_3=None, tokenizer_3=None)
    pipeline.save_pretrained(tmp_path)
    hosted, x_t = Hosted(tmp_path), torch.from_numpy(normal(1, 4, 8, 8))
    assert "text_encoder_3" not in hosted.info.parts
    assert hosted.model.is_cut("x" * pipelines.CLIP_TOKENS)
    prediction = hosted.run("predict", x_t, [500.0], **hosted.embed(["a cat"]))["prediction"]
    theirs = pipelines.x0_hat(pipeline, x_t, 500, "a cat")
    assert relative_error(x_t - prediction / 2, theirs) < 1e-4


def test_a_dit_saved_under_its_old_class_loads(whole, copied):
    folder = copied("dit")
    edit_json(folder / "transformer/config.json", _class_name="Transformer2DModel")
    edit_json(folder / "model_index.json", transformer=["diffusers", "Transformer2DModel"])
    assert Hosted(folder).info.full_fingerprint == whole("dit").info.full_fingerprint


def test_only_the_denoiser_needs_to_have_the_variant(whole, copied):
    [file] = (copied("sd") / "unet").glob("*.safetensors")
    file.rename(file.with_suffix(".ema.safetensors"))
    assert Hosted(f"{file.parents[1]},variant=ema").info == whole("sd").info


@pytest.mark.parametrize(
    ("parts", "option"), [("unet vae text_encoder", ""), ("vae text_encoder", ",variant=fp16")]
)
def test_each_part_loads_from_the_files_that_it_has(whole, copied, parts, option):
    folder = copied("sd")
    for part in parts.split():
        [file] = (folder / part).glob("*.safetensors")
        file.rename(file.with_suffix(".fp16.safetensors"))
    assert Hosted(f"{folder}{option}").info == whole("sd").info


def test_a_variant_that_may_be_another_model_must_be_asked_for(copied):
    [file] = (copied("sd") / "unet").glob("*.safetensors")
    file.rename(file.with_suffix(".non_ema.safetensors"))
    with pytest.raises(InvalidInput, match="only the variants non_ema; choose one with variant="):
        Hosted(file.parents[1])


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "bin"])
def test_shards_load(whole, copied, safe, variant):
    shutil.rmtree((folder := copied("sd")) / "unet")
    options = {"safe_serialization": safe, "variant": variant, "max_shard_size": "100KB"}
    pipelines.build("sd").unet.save_pretrained(folder / "unet", **options)
    assert len(list(folder.glob("unet/*-of-*"))) > 1
    assert Hosted(folder).info == whole("sd").info


def test_a_latent_model_is_known_as_one_without_its_autoencoder(saved, tmp_path):
    unet, vqvae = models.small_unet(), diffusers.VQModel()
    diffusers.LDMPipeline(vqvae, unet, diffusers.DDIMScheduler()).save_pretrained(tmp_path / "ldm")
    hosted = Hosted(tmp_path / "ldm")
    assert (hosted.info.takes_latents, hosted.info.parts) == (True, ("unet",))
    with pytest.raises(InvalidInput, match="takes 16x16; send latents of that size"):
        hosted.model.fit.check("m", (1, 3, 64, 64), {})
    assert Hosted(f"{saved('sd')},encoders=false").info.takes_latents
    assert not Hosted(models.save(tmp_path / "pixels", unet)).info.takes_latents


@pytest.mark.parametrize(
    ("made", "fault"),
    [
        (lambda: (pipelines.build("dit"), Schedule.linear()), "a DiTPipeline as its first value"),
        (lambda: (models.small_unet(), diffusers.DDPMScheduler()), "DDPMScheduler as its second"),
        (lambda: (1, 2, 3), "3 values"),
    ],
)
def test_a_factorys_wrong_value_is_named(monkeypatch, made, fault):
    monkeypatch.setitem(globals(), "factory", made)
    with pytest.raises(InvalidInput, match=fault):
        Hosted(f"{__name__}:factory")


@pytest.mark.extended
def test_start_up_logs_the_device_and_then_each_part(cpu_studio):
    entries = [json.loads(line) for line in cpu_studio.lines if line.startswith("{")]
    assert [entry.get("part", entry["event"]) for entry in entries[:6]] == [
        "device chosen",
        "model loading",
        "unet",
        "vae",
        "text_encoder",
        "model loaded",
    ]


KANDINSKY = {
    "cross_attention_dim": 12,
    "attention_head_dim": 2,
    "out_channels": 6,
    "encoder_hid_dim": 5,
    "down_block_types": ("ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D"),
    "up_block_types": ("SimpleCrossAttnUpBlock2D", "ResnetUpsampleBlock2D"),
}


@pytest.mark.parametrize(
    ("kind", "shapes"),
    [
        ("image", {"image_embeds": (5,)}),
        (
            "text_image",
            {"image_embeds": (12,), "text_embeds": (12,), "encoder_hidden_states": (7, 5)},
        ),
    ],
)
def test_kandinskys_unets_run(tmp_path, kind, shapes):
    types = {"addition_embed_type": kind, "encoder_hid_dim_type": f"{kind}_proj"}
    unet = models.small_unet(**KANDINSKY | types)
    hosted, x_t = Hosted(models.save(tmp_path, unet)), torch.from_numpy(normal(2, 3, 16, 16))
    assert (set(hosted.info.required_conditions), hosted.info.size_multiple) == (set(shapes), 2)
    added = {name: torch.from_numpy(normal(2, *shape)) for name, shape in shapes.items()}
    ours = hosted.run("predict", x_t, [5, 5], **added)["prediction"]
    theirs = unet(x_t, 5, added.pop("encoder_hidden_states", None), added_cond_kwargs=added).sample
    assert relative_error(ours, theirs[:, :3]) < 1e-4


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"time_embedding_type": "learned", "num_train_timesteps": 100}, "timestep 999.* 100 rows"),
        ({"time_embedding_type": "fourier"}, "timestep 0 .*not finite.*Fourier"),
        (
            KANDINSKY | {"addition_embed_type": "image_hint", "encoder_hid_dim_type": "image_proj"},
            "hint",
        ),
    ],
)
def test_a_unet_that_cannot_run_is_refused_at_start_up(tmp_path, config, message):
    with pytest.raises(InvalidInput, match=message):
        Hosted(f"{models.save(tmp_path, models.small_unet(**config))},size=any")


@pytest.mark.parametrize(
    "config",
    [
        {"time_embedding_type": "learned", "num_train_timesteps": 1000},
        models.TEXT | {"time_embedding_type": "fourier"},  # This one takes no logarithm.
        {"class_embed_type": "timestep"},
        {"class_embed_type": "identity"},
        models.TEXT
        | {"class_embed_type": "projection", "projection_class_embeddings_input_dim": 3},
        models.TEXT
        | {"encoder_hid_dim": 6, "addition_embed_type": "text", "addition_embed_type_num_heads": 2},
    ],
)
def test_the_trial_at_start_up_refuses_no_sound_unet(tmp_path, config):
    unet = models.small_unet(**config)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path)
    assert Hosted(tmp_path).info.family == "unet"


def test_an_absent_gpu_is_an_error():
    with pytest.raises(InvalidInput, match=r"--device is cuda:99 but torch .* finds \d+ CUDA"):
        ModelHost([], "cuda:99")
    with pytest.raises(InvalidInput, match="--device is 'gpu'"), embedded(device="gpu"):
        pass


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("auto", marks=pytest.mark.gpu)],
)
def test_a_compiled_model_agrees_with_the_eager_one(device):
    specs = {
        "eager": "tests.support.factories:tiny,tf32=false",
        "compiled": "tests.support.factories:tiny,tf32=false,compile=true,size=8",
    }
    images = torch.from_numpy(normal(19, 3, 8, 8))
    with embedded(models=specs, device=device, timeout=280) as client:
        assert client.info().device == ("cpu" if device == "cpu" else "cuda:0")
        eager, compiled = (client.prepare(images, seed=0, source=name) for name in specs)
    assert torch.equal(compiled.x_t, eager.x_t)
    assert relative_error(compiled.source_x0_hat, eager.source_x0_hat) < 1e-5


def test_preview_draws_the_photo_and_its_noised_forms(host, tmp_path):
    Image.new("RGB", (40, 30), (10, 200, 30)).save(tmp_path / "green.png")
    grid = tmp_path / "grid.png"
    options = ["--address", host.address, "--timestep", 0, "--timestep", 999]
    result = run_cli("preview", tmp_path, "--source", "unet", "-o", grid, *options)
    assert result.returncode == 0, result.stderr
    with Image.open(grid) as picture:
        assert picture.size == (112 + 3 * 100, 26 + 2 * 100)
        x0, early, late = (picture.getpixel((160 + 100 * column, 70)) for column in range(3))
    assert x0 == (10, 200, 30)
    assert early == pytest.approx(x0, abs=6)
    assert late != pytest.approx(x0, abs=6)
