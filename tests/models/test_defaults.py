"""The defaults on a GPU: each part's precision, and look-ahead. Most are forced on the CPU here."""

import os

import diffusers
import numpy as np
import pytest
import torch
from torch import nn

from ddpm_prep import Client, InvalidInput
from ddpm_prep_server.models import precision
from ddpm_prep_server.models.spec import parse
from ddpm_prep_server.runtime.server import running
from ddpm_prep_server.runtime.settings import Settings
from tests.support import models, pipelines
from tests.support.harness import Server, normal, pixels
from tests.support.hosting import Hosted
from tests.support.models import relative_error

TINY = "tests.support.factories:tiny"


@pytest.fixture
def as_on_gpu(monkeypatch):
    monkeypatch.setattr(precision, "has_gpu_defaults", lambda device: True)


def types_of(hosted):
    modules = (part for part in hosted.model.parts.values() if isinstance(part, nn.Module))
    return " ".join(str(module.dtype).removeprefix("torch.") for module in modules)


@pytest.mark.parametrize(
    ("options", "name", "types"),  # of the VAE, the text encoder and the UNet
    [
        ("", "float16 weights", "float32 float16 float16"),
        (",autocast=bfloat16", "bfloat16", "float32 float16 float32"),
        (",weights=bfloat16", "bfloat16 weights", "float32 bfloat16 bfloat16"),
        (",tf32=true", "tf32", "float32 float16 float32"),
        (",tf32=false", "float32", "float32 float32 float32"),
    ],
)
@pytest.mark.extended
def test_an_option_replaces_the_default_precision(saved, as_on_gpu, options, name, types):
    hosted = Hosted(f"{saved('sd')}{options}")
    assert (hosted.info.precision, types_of(hosted)) == (name, types)


def test_a_pixel_unet_and_a_factory_stay_float32(as_on_gpu, tmp_path):
    for spec in models.save(tmp_path, models.small_unet()), TINY:
        hosted = Hosted(spec)
        assert hosted.info.precision == "tf32 convolutions"
        assert {weight.dtype for weight in hosted.model.module.parameters()} == {torch.float32}


@pytest.mark.parametrize("family", ["sd3", "dit"])
def test_the_default_computes_what_the_weights_option_does(saved, as_on_gpu, family):
    default, asked = Hosted(saved(family)), Hosted(f"{saved(family)},weights=float16")
    arguments, results = (normal(1, 4, 8, 8), [500]), []
    for hosted in default, asked:
        conditions = {"class_labels": [1]} if family == "dit" else hosted.embed(["a cat"])
        results.append(hosted.run("predict", *arguments, **conditions)["prediction"])
    assert torch.equal(*results)


def save_with_fixed_weights(family, dtype, folder):
    """Half precision rounds these weights, and they do not depend on torch's release."""
    pipeline = pipelines.build(family)
    for part in pipeline.components.values():
        for weight in part.state_dict().values() if isinstance(part, nn.Module) else ():
            weight.copy_((torch.arange(weight.numel()).view(weight.shape) * 37 % 101 - 50) / 499)
    pipeline.to(dtype).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "stored", "runs_in", "schedule", "fingerprint"),
    [
        (
            "sd",
            torch.float32,
            "float16 weights",
            "b2fdcbb252b39e52",
            "0000fe6fa069c6ae52f1cddcb539585acf40c340daa8bddac0c16dd7192d4e5c",
        ),
        (
            "sd3",
            torch.float16,
            "float16 weights",
            "058224894194f019",
            "91c48caf2be2f77eada0fb5dacc6b6575f54dd29c42a99cbccc0052d8a03b0b8",
        ),
        (
            "flux",
            torch.bfloat16,
            "bfloat16 weights",
            "2e5a51e1a9a69b4f",
            "b806f279a7fb7cda01b762ce7ef7248a3edd532c864a4629ebb7849aece29eee",
        ),
    ],
    ids=["sd", "sd3", "flux"],
)
def test_a_state_saved_in_float32_loads_under_the_half_default(
    as_on_gpu, tmp_path, family, stored, runs_in, schedule, fingerprint
):
    """A release that ran everything in float32 wrote these states. They must go on loading."""
    state = {
        "format_version": 2,
        "kind": "batches",
        "step": 1,
        "seed": 0,
        "image_set": "13765ff5f3e8bc905151be21c618dd6e36f83189674b2f945dee573eba8fa1de",
        "global_batch_size": 1,
        "schedule": schedule,
        "prediction_type": "epsilon" if family == "sd" else "flow_prediction",
        "flip": False,
        "timestep_range": [0, 1000],
        "shared_timestep": False,
        "timestep_weights": None,
        "source_fingerprint": fingerprint,
    }
    spec = parse(f"m={save_with_fixed_weights(family, stored, tmp_path)},look_ahead=2")
    with (
        running(Settings(listen="127.0.0.1:0", models=(spec,), device="cpu")) as server,
        Client(server.address) as client,
    ):
        assert client.info().models["m"].precision == runs_in
        photos = client.upload(np.arange(768).astype(np.uint8).reshape(1, 3, 16, 16), prompts="a")
        stream = client.batches(photos, batch_size=1, seed=0, source="m")
        stream.load_state_dict(state)
        assert next(stream).step == 1


def test_an_overflow_at_start_up_names_the_option(as_on_gpu, tmp_path):
    unet = models.small_unet(**models.TEXT)
    unet.conv_out.weight.data *= 1e7
    folder = models.save(tmp_path, unet)
    with pytest.raises(InvalidInput, match="overflow of float16, which weights=bfloat16 or tf32"):
        Hosted(folder)
    assert Hosted(f"{folder},weights=bfloat16").info.precision == "bfloat16 weights"


def tf32_settings():
    operations = torch.backends.cudnn.conv, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    torch.get_float32_matmul_precision()  # torch.compile asks, and this fails if they disagree.
    return " ".join(operation.fp32_precision for operation in operations)


@pytest.mark.parametrize(
    ("options", "expected"),  # for convolutions, for matrix products, and on the CPU
    [("", "tf32 ieee ieee"), (",tf32=true", "tf32 tf32 ieee"), (",tf32=false", "ieee ieee ieee")],
)
@pytest.mark.extended
def test_tf32_reaches_every_part_whatever_was_set_before(saved, as_on_gpu, options, expected):
    hosted, seen = Hosted(f"{saved('sd')}{options}"), []
    parts = hosted.model.parts
    for module in parts["vae"].encoder, parts["vae"].decoder, parts["text_encoder"], parts["unet"]:
        module.register_forward_hook(lambda *_: seen.append(tf32_settings()))
    with torch.backends.flags(fp32_precision="tf32"):
        latents = hosted.run("encode", normal(1, 3, 16, 16))["mean"]
        hosted.run("decode", latents)
        hosted.run("predict", latents, [5], **hosted.embed(["a"]))
    assert seen == [expected] * 4


@pytest.mark.parametrize(
    ("family", "side", "samples"),
    [("sd", 64, 16), ("sd", 8, 64), ("sdxl", 128, 8), ("flux", 128, 2), ("flux", 256, 0)],
)
def test_a_block_fills_the_gpu_at_any_size(saved, as_on_gpu, family, side, samples):
    info = Hosted(f"{saved(family)},encoders=false").info
    assert info.samples_ahead((1, 4, side, side)) == samples


@pytest.mark.parametrize(
    ("on_gpu", "options", "at_32", "at_256"),
    [
        (False, "", 0, 0),
        (False, ",look_ahead=40", 40, 40),
        (False, ",look_ahead=40,micro_batch=4", 4, 4),
        (True, "", 64, 24),
        (True, ",micro_batch=32", 32, 24),
        (True, ",look_ahead=100", 100, 100),
        (True, ",look_ahead=0", 0, 0),
    ],
)
def test_look_ahead_follows_the_options(monkeypatch, on_gpu, options, at_32, at_256):
    monkeypatch.setattr(precision, "has_gpu_defaults", lambda device: on_gpu)
    info = Hosted(TINY + options).info
    assert [info.samples_ahead((1, 3, side, side)) for side in (32, 256)] == [at_32, at_256]


@pytest.mark.extended
def test_compiling_covers_the_vae_at_the_sizes_of_later_passes(saved, monkeypatch, tmp_path):
    seen, real_compile = [], torch.compile

    def backend(graph, inputs):
        seen.extend(tuple(x.shape) for x in inputs if type(x) is torch.Tensor and x.ndim == 4)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f: real_compile(f, backend=backend, dynamic=False))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")  # so that the test's end puts it back
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    Hosted(f"{saved('dit')},compile=true,look_ahead=20")
    assert {(1, 3, 16, 16), (1, 4, 8, 8), (20, 4, 8, 8)} <= set(seen)
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path / "ddpm-prep/compiled")


@pytest.mark.slow
def test_compiled_code_is_kept_for_the_next_start(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    spec, libraries = f"--model=m={TINY},compile=true,size=8,micro_batch=1", []
    for _ in range(2):
        with Server(spec, "--device=cpu", env={"XDG_CACHE_HOME": str(tmp_path)}):
            files = (tmp_path / "ddpm-prep/compiled").rglob("*.so")
            libraries.append({file: file.stat().st_mtime_ns for file in files})
    assert libraries[0]
    assert libraries[1] == libraries[0]


@pytest.mark.gpu
@pytest.mark.parametrize("family", pipelines.FAMILIES)
def test_on_a_gpu_a_pipeline_runs_in_half_precision_with_its_fingerprint(whole, saved, family):
    half, full = Hosted(saved(family), "cuda"), whole(family)
    assert (half.info.precision, half.info.look_ahead) == ("float16 weights", 64)
    assert half.info.full_fingerprint == full.info.full_fingerprint
    x_t, results = normal(1, 4, 8, 8), []
    for hosted in half, full:
        conditions = {"class_labels": [1]} if family == "dit" else hosted.embed(["a cat"])
        conditions |= hosted.info.default_conditions(x_t.shape)
        results.append(hosted.run("predict", x_t, [500], **conditions)["prediction"])
    assert 1e-5 < relative_error(*results) < 2e-2


def save_in_stable_diffusions_shapes(folder):
    """The published UNet and VAE with random weights, and a text encoder of the published width."""
    pipeline = pipelines.build("sd")
    config = pipeline.text_encoder.config
    config.hidden_size, config.intermediate_size, config.num_hidden_layers = 768, 3072, 12
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    unet = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    pipeline.register_modules(unet=unet, vae=vae, text_encoder=type(pipeline.text_encoder)(config))
    pipeline.save_pretrained(folder)
    return folder


@pytest.mark.gpu
def test_stable_diffusion_takes_under_ten_gigabytes_at_any_batch_size(tmp_path):
    folder, (free, _) = save_in_stable_diffusions_shapes(tmp_path), torch.cuda.mem_get_info()
    with Server(f"--model=m={folder}", "--device=cuda") as server, server.client() as client:
        photos = client.upload(pixels(40, 3, 512, 512), prompts="a")
        for seed, batch_size in enumerate([1, 4, 32]):
            settings = {"batch_size": batch_size, "seed": seed, "steps": 64 // batch_size}
            for batch in client.batches(photos, source="m", **settings):
                assert np.isfinite(batch.source_x0_hat).all()
        # torch keeps what it has once taken, so this is the peak.
        assert free - torch.cuda.mem_get_info()[0] < 10e9
