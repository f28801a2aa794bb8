"""`full_fingerprint` changes when what a model computes does, and only then."""

import functools
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from ddpm_prep import Schedule
from ddpm_prep_server.models.fingerprints import fingerprint
from tests.support import models, pipelines
from tests.support.hosting import Hosted, edit_json


@pytest.mark.parametrize(
    ("family", "file", "change"),
    [
        ("sd", "unet/config.json", {"norm_eps": 1e-3}),
        ("sd", "vae/config.json", {"scaling_factor": 0.2}),
        ("sd", "text_encoder/config.json", {"hidden_act": "gelu"}),
        ("sd", "text_encoder/config.json", {"eos_token_id": 7}),
        ("sd", "tokenizer/tokenizer_config.json", {"pad_token": "!"}),
        ("sd", "tokenizer/tokenizer_config.json", {"model_max_length": 20}),
        ("flux", "text_encoder_2/config.json", {"layer_norm_epsilon": 1e-3}),
        ("dit", "transformer/config.json", {"norm_eps": 1e-3}),
    ],
)
def test_a_setting_of_any_part_counts(whole, copied, family, file, change):
    edit_json((folder := copied(family)) / file, **change)
    info = Hosted(folder).info
    assert info.fingerprint == whole(family).info.fingerprint
    assert info.full_fingerprint != whole(family).info.full_fingerprint


@pytest.mark.parametrize("part", ["vae", "text_encoder", "unet"])
def test_a_weight_of_any_part_counts(whole, copied, part):
    [file] = (copied("sd") / part).glob("*.safetensors")
    tensors = safetensors.torch.load(file.read_bytes())
    tensors[max(tensors)].view(-1)[0] += 1e-3
    safetensors.torch.save_file(tensors, file)
    info = Hosted(file.parents[1]).info
    assert info.full_fingerprint != whole("sd").info.full_fingerprint
    assert (info.fingerprint != whole("sd").info.fingerprint) == (part == "unet")


def test_a_tokenizers_merges_count(whole, copied):
    file = copied("sd") / "tokenizer/tokenizer.json"
    edit_json(file, model=json.loads(file.read_text())["model"] | {"merges": [["p", "h"]]})
    assert Hosted(file.parents[1]).info.full_fingerprint != whole("sd").info.full_fingerprint


@pytest.mark.parametrize("family", ["sd", "flux"])
def test_a_move_other_releases_and_options_change_nothing(whole, copied, family):
    folder = copied(family)
    # An older release lacked these keys, and a newer one has a key that this one does not know.
    for file in folder.glob("*/config.json"):
        config = json.loads(file.read_text())
        for key in "mid_block_add_attention", "conv_in_kernel", "patch_size", "layer_norm_eps":
            config.pop(key, None)
        version = "_diffusers_version" if "_class_name" in config else "transformers_version"
        file.write_text(json.dumps(config | {version: "99.0.0", "new_setting": False}))
    info = Hosted(f"{folder},micro_batch=3,autocast=bfloat16").info
    assert info.full_fingerprint == whole(family).info.full_fingerprint
    assert info.fingerprint == fingerprint(pipelines.denoiser_of(pipelines.build(family)))


class Plain(nn.Module):
    def __init__(self, eps=1e-5, act=nn.SiLU, last=torch.tanh, gain=1.0, mean=0.5, path="a.pt"):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4, eps), act())
        self.last, self.gain, self.path, self.origin = last, gain, path, Path(path)
        self.register_buffer("mean", torch.full((3,), mean), persistent=False)
        for weight in self.parameters():
            weight.data = torch.arange(weight.numel()).view(weight.shape) / 8


@pytest.fixture
def names(monkeypatch):
    """Gives both fingerprints of a module that a factory returns."""

    def of(module):
        monkeypatch.setitem(globals(), "factory", lambda: (module, Schedule.linear()))
        info = Hosted(f"{__name__}:factory").info
        return info.fingerprint, info.full_fingerprint

    return of


@pytest.mark.parametrize(
    "change",
    [
        {"eps": 1e-6},
        {"act": nn.GELU},
        {"last": torch.sigmoid},
        {"last": functools.partial(torch.clamp, min=0)},
        {"gain": 2},
        {"mean": 0.45},
    ],
    ids=lambda change: next(iter(change)),
)
def test_the_settings_of_a_plain_module_count(names, change):
    ours, other = names(Plain()), names(Plain(**change))
    assert ours[0] == other[0]
    assert ours[1] != other[1]


def test_a_layer_that_a_factory_changed_inside_a_unet_counts(names, tmp_path):
    unet = models.small_unet()
    assert names(unet)[1] == Hosted(models.save(tmp_path, unet)).info.full_fingerprint
    unet.conv_in.padding_mode = "circular"
    assert names(unet)[1] != names(models.small_unet())[1]


def test_how_a_plain_module_is_kept_and_run_changes_nothing(names):
    other = Plain(gain=1, path="elsewhere.pt", act=functools.partial(nn.SiLU, inplace=True))
    other.device = "cuda:1"
    other.layers[0].attribute_of_a_newer_torch = True
    other.layers = torch.compile(other.layers)
    other = torch.compile(other.double().to(memory_format=torch.channels_last))
    assert names(other)[1] == names(Plain())[1]


def test_the_values_that_saved_states_hold_stay(names):
    assert names(Plain()) == (
        "db192a07b90d9b39daff55853a9e3f5189bf5d834307ebf28f997004b020848d",
        "dffa60022113e07940d70d705a51abfe4d148367a546e12585cd6eb175963a30",
    )


def test_the_value_for_a_pipeline_stays(tmp_path):
    pipeline = pipelines.build("flux")
    for part in pipeline.components.values():
        for weight in part.parameters() if isinstance(part, nn.Module) else ():
            weight.data.fill_(1 / 64)  # Random weights would depend on torch's release.
    pipeline.save_pretrained(tmp_path)
    pinned = "ab5f08c5fca898af33220a6c879fbf63771c0a9c50a25037f5d00af044a306fa"
    assert Hosted(tmp_path).info.full_fingerprint == pinned
