"""A LoRA that the server merges, against diffusers' `load_lora_weights`."""

import pytest
import torch
from torch import nn

from ddpm_prep import Client, InvalidInput
from ddpm_prep_server.models.spec import parse
from ddpm_prep_server.runtime.server import running
from ddpm_prep_server.runtime.settings import Settings
from tests.support import original_layouts, pipelines
from tests.support.harness import pixels
from tests.support.hosting import Hosted, assert_computes_as
from tests.support.models import relative_error

RANK = 4


def matrices(inputs, outputs):
    generator = torch.Generator().manual_seed(100 * inputs + outputs)
    shapes = (RANK, inputs), (outputs, RANK)
    return [torch.randn(shape, generator=generator) / 4 for shape in shapes]


def layers_of(pipeline):
    """Some attention layers of the denoiser and of each CLIP, by part and by name."""
    for part, module in pipeline.components.items():
        for name, layer in module.named_modules() if isinstance(module, nn.Module) else ():
            if part != "vae" and name.endswith(("to_v", "v_proj", "out_proj")):
                is_text = part.startswith("text")
                name = f"text_model.{name.removeprefix('text_model.')}" if is_text else name
                yield part, name, layer


def diffusers_lora(pipeline):
    tensors = {}
    for part, name, layer in layers_of(pipeline):
        down, up = matrices(layer.in_features, layer.out_features)
        tensors |= {f"{part}.{name}.lora_A.weight": down, f"{part}.{name}.lora_B.weight": up}
    return tensors


def kohya_layer(name, inputs, outputs):
    down, up = matrices(inputs, outputs)
    alpha = torch.tensor(RANK / 2)
    return {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up, f"{name}.alpha": alpha}


def kohya_lora(pipeline):
    if "transformer" in pipeline.components:  # Flux's keys are those of its original code.
        return kohya_layer("lora_unet_double_blocks_0_img_attn_qkv", 24, 3 * 24)
    first = "lora_te1" if "text_encoder_2" in pipeline.components else "lora_te"
    prefixes, tensors = {"unet": "lora_unet", "text_encoder": first}, {}
    for part, name, layer in layers_of(pipeline):
        key = f"{prefixes.get(part, 'lora_te2')}_{name.replace('.', '_')}"
        tensors |= kohya_layer(key, layer.in_features, layer.out_features)
    return tensors


@pytest.fixture
def write(tmp_path):
    return lambda tensors: original_layouts.save(tensors, tmp_path / "lora.safetensors")


@pytest.mark.parametrize(
    ("family", "make"),
    [(family, diffusers_lora) for family in ("sd", "sdxl", "sd3", "flux")]
    + [(family, kohya_lora) for family in ("sd", "sdxl", "flux")],
)
def test_a_merged_lora_computes_what_diffusers_does(whole, saved, write, family, make):
    pipeline = pipelines.build(family)
    file = write(make(pipeline))
    hosted = Hosted(f"{saved(family)},lora={file},lora_scale=0.7")
    pipeline.load_lora_weights(str(file), adapter_name="mine")
    pipeline.set_adapters("mine", 0.7)
    assert_computes_as(hosted, pipeline)
    with pytest.raises(AssertionError):
        assert_computes_as(whole(family), pipeline)


def test_the_alpha_that_diffusers_keeps_in_a_folders_metadata_counts(saved, tmp_path):
    pipeline = pipelines.build("sd")
    layers = {k[5:]: t for k, t in diffusers_lora(pipeline).items() if k.startswith("unet.")}
    metadata = {"r": RANK, "lora_alpha": 3 * RANK, "target_modules": ["to_v"]}
    pipeline.save_lora_weights(tmp_path, layers, unet_lora_adapter_metadata=metadata)
    pipeline.load_lora_weights(tmp_path)
    assert_computes_as(Hosted(f"{saved('sd')},lora={tmp_path}"), pipeline)


def test_without_the_denoiser_a_lora_still_reaches_the_text_encoder(whole, saved, write):
    spec = f"{saved('sd')},lora={write(kohya_lora(pipelines.build('sd')))}"
    hosts = Hosted(f"{spec},denoiser=false"), Hosted(spec), whole("sd")
    alone, merged, plain = (each.embed(["a cat"])["encoder_hidden_states"] for each in hosts)
    assert torch.equal(alone, merged)
    assert relative_error(alone, plain) > 0.01


def stray(name):
    down, up = matrices(9, 9)
    return {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}


@pytest.mark.parametrize(
    ("family", "make", "more", "cause"),
    [
        ("sd", diffusers_lora, stray("unet.down_blocks.7.attn.to_q"), "no layer.*down_blocks.7"),
        ("sd", diffusers_lora, stray("text_encoder_2.fc1"), "no layer.*text_encoder_2"),
        ("sd", lambda _: {}, stray("base_model.model.conv_in"), "no layer.*base_model"),
        ("sd", kohya_lora, kohya_layer("lora_unet_absent_to_q", 9, 9), "no layer.*absent"),
        (
            "sd",
            kohya_lora,
            kohya_layer("lora_te_text_model_encoder_layers_9_mlp_fc1", 9, 9),
            "no layer.*layers_9",
        ),
        ("flux", diffusers_lora, stray("text_encoder_2.block.0.q"), "no layer.*text_encoder_2"),
        ("flux", kohya_lora, kohya_layer("lora_te3_block_0_q", 9, 9), "match no layer"),
        ("sd", diffusers_lora, stray("unet.time_embedding.linear_1"), "does not fit.*size mism"),
        ("sd", kohya_lora, {"lora_unet_conv_in.dora_scale": torch.ones(1)}, "dora_scale; only"),
        ("sd", kohya_lora, {"lora_unet_conv_in.lora_up.weight": torch.ones(1, 1)}, "down and"),
        ("dit", diffusers_lora, {}, "DiTPipeline takes no lora"),
    ],
)
def test_a_lora_that_cannot_be_merged_whole_stops_start_up(saved, write, family, make, more, cause):
    file = write(make(pipelines.build(family)) | more)
    with pytest.raises(InvalidInput, match=cause):
        Hosted(f"{saved(family)},lora={file}")


def test_a_state_is_refused_with_a_lora_another_scale_or_another_vae(saved, write):
    lora = f",lora={write(kohya_lora(pipelines.build('sd')))}"
    options = {"plain": "", "lora": lora, "weaker": f"{lora},lora_scale=0.5"}
    options["vae"] = f",vae={saved('dit')}"
    specs = tuple(parse(f"{name}={saved('sd')}{each}") for name, each in options.items())
    with (
        running(Settings(listen="127.0.0.1:0", models=specs, device="cpu")) as server,
        Client(server.address) as client,
    ):
        photos = client.upload(pixels(2, 3, 16, 16), prompts="a")
        streams = {n: client.batches(photos, batch_size=1, seed=0, source=n) for n in options}
        by_denoiser = client.info().models["plain"].fingerprint
        old = streams["plain"].state_dict() | {"format_version": 1}
        old["source_fingerprint"] = by_denoiser
        streams["plain"].load_state_dict(old)
        for state, name in [
            (streams["plain"].state_dict(), "lora"),
            (streams["plain"].state_dict(), "vae"),
            (streams["lora"].state_dict(), "weaker"),
            (old, "lora"),
        ]:
            with pytest.raises(InvalidInput, match="source_fingerprint"):
                streams[name].load_state_dict(state)
