"""`batch.predict` and `batch.decode`, on models in the forms that trainers hold them."""

import functools

import accelerate
import diffusers
import lightning
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from ddpm_prep import InvalidInput
from tests.support import pipelines
from tests.support.harness import pixels
from tests.support.models import relative_error


@pytest.fixture(scope="module")
def batch_of(cpu_studio):
    with cpu_studio.client() as client:
        photos = torch.from_numpy(pixels(2, 3, 16, 16))
        yield functools.cache(lambda name: client.prepare(photos, seed=0, source=name, prompts="a"))


class Engine(nn.Module):
    """A wrapper that no list knows, built like DeepSpeed's, with a layer of its own."""

    def __init__(self, module):
        super().__init__()
        self.module, self.head = module, nn.Linear(1, 1)

    def forward(self, *inputs, **kwargs):
        return self.module(*inputs, **kwargs)


def with_converted_outputs(model):
    """As Accelerate leaves a model's `forward` under mixed precision."""
    model.forward = accelerate.utils.convert_outputs_to_fp32(model.forward)
    return model.forward


WRAP = {
    "engine": Engine,
    "fabric": lambda model: lightning.Fabric(accelerator="cpu").setup_module(model),
    "checkpoint": checkpoint_wrapper,
    "forward": lambda model: model.forward,
    "call": lambda model: model.__call__,
    "accelerate's forward": with_converted_outputs,
    "compiled forward": lambda model: torch.compile(model.forward),
    "nested": lambda model: Engine(torch.compile(checkpoint_wrapper(model))).forward,
}


@pytest.mark.parametrize("wrapper", WRAP)
@pytest.mark.parametrize("family", ["sdxl", "sd3", "flux"])
@pytest.mark.extended
def test_any_wrapper_gives_the_bare_models_prediction(batch_of, family, wrapper):
    batch, bare = batch_of(family), pipelines.denoiser_of(pipelines.build(family))
    expected = batch.predict(bare)
    with torch.compiler.set_stance("force_eager"):
        prediction = batch.predict(WRAP[wrapper](bare))
    assert prediction.requires_grad
    assert torch.equal(prediction, expected)


def test_a_module_or_method_that_names_its_arguments_gets_the_flat_conditions(batch_of):
    class Mine(nn.Module):
        def __init__(self):
            super().__init__()
            self.unet = pipelines.build("sdxl").unet

        def forward(self, x_t, timesteps, encoder_hidden_states, **added):
            return self.unet(x_t, timesteps, encoder_hidden_states, added_cond_kwargs=added)

    batch, mine = batch_of("sdxl"), Mine()
    for model in mine, mine.forward, Engine(mine):
        assert torch.equal(batch.predict(model), batch.predict(mine.unet))


@pytest.mark.parametrize("family", ["sdxl", "sd3", "flux"])
def test_float8_layers_get_the_inputs_of_the_autocast(batch_of, family):
    stored, widened = (pipelines.denoiser_of(pipelines.build(family)).bfloat16() for _ in range(2))
    for narrow, wide in zip(stored.modules(), widened.modules(), strict=True):
        if isinstance(narrow, nn.Linear | nn.Conv2d):
            wide.load_state_dict(narrow.to(torch.float8_e4m3fn).state_dict())
    assert stored.dtype == torch.float8_e4m3fn
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert torch.equal(batch_of(family).predict(stored), batch_of(family).predict(widened))


def test_a_vae_whose_scaling_is_not_in_its_config_is_refused(batch_of):
    batch, vae = batch_of("sd"), pipelines.build("sd").vae
    expected = batch.decode(batch.images, vae)
    assert relative_error(batch.decode(batch.images, Engine(vae)), expected) == 0
    shape = {key: vae.config[key] for key in ("down_block_types", "up_block_types")}
    normalises = diffusers.AutoencoderKLFlux2(
        **shape, block_out_channels=(8, 8), norm_num_groups=4, latent_channels=4
    )
    vae.register_buffer("_latents_std", torch.full((4,), 2.0))  # as AutoencoderRAE has
    for unknown in normalises, vae:
        with pytest.raises(InvalidInput, match="does not say how its latents are scaled"):
            batch.decode(batch.images, unknown)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_rounds_no_size_or_crop(batch_of, dtype):
    """The two branches may run in different types, and must be told of the same crop."""
    unet, seen = pipelines.denoiser_of(pipelines.build("sdxl")).to(dtype), []
    unet.add_time_proj.register_forward_pre_hook(lambda _, given: seen.extend(given[0].tolist()))
    time_ids = [3001.0, 4033.0, 341.0, 0.0, 1024.0, 1024.0]
    prediction = batch_of("sdxl").predict(unet, time_ids=torch.tensor([time_ids] * 2))
    assert seen == time_ids * 2
    assert prediction.isfinite().all()
