import diffusers
import grpc
import numpy as np
import pytest
import torch

from ddpm_prep import Client, InvalidInput, Schedule, TooLarge
from ddpm_prep.v1 import prep_pb2
from ddpm_prep_server.models.fingerprints import fingerprint
from ddpm_prep_server.models.spec import parse
from ddpm_prep_server.runtime.server import running
from ddpm_prep_server.runtime.settings import Settings
from tests.support import factories, models
from tests.support.harness import normal, tensor
from tests.support.models import CIFAR, relative_error

IMAGES = torch.from_numpy(normal(5, 3, 16, 16))
TEXT = {"encoder_hidden_states": torch.from_numpy(normal(5, 7, 12))}
ADDED = {"text_embeds": torch.from_numpy(normal(5, 5)), "time_ids": torch.ones(5, 6)}


def sdxl(x_t, timesteps, encoder_hidden_states, **added):
    unet = models.small_unet(**models.SDXL)
    return unet(x_t, timesteps, encoder_hidden_states, added_cond_kwargs=added)


# For each hosted model: its twin for this process, and its conditions.
TWINS = {
    "tiny": (lambda: factories.tiny()[0], {}),
    "learned_variance": (lambda: factories.learned_variance()[0], {"y": [0, 9, 3, 3, 1]}),
    "velocity": (lambda: factories.velocity()[0], {}),
    "unet": (lambda: models.small_unet(dropout=0.5), {}),
    "labelled": (lambda: models.small_unet(**models.LABELLED), {"class_labels": range(5)}),
    "text": (lambda: models.small_unet(**models.TEXT), TEXT),
    "sdxl": (lambda: sdxl, TEXT | ADDED),
}


@pytest.mark.parametrize("name", TWINS)
def test_hosted_model_agrees_with_its_twin(hosted, name):
    make, conditions = TWINS[name]
    call = {"timesteps": [0, 10, 500, 900, 999], "conditions": conditions}
    batch = hosted.prepare(IMAGES, seed=0, source=name, **call)
    twin = hosted.prepare(IMAGES, seed=0, source=make(), schedule=batch.schedule, **call)
    assert batch.prediction_type == ("v_prediction" if name in ("velocity", "text") else "epsilon")
    assert torch.equal(batch.x_t, twin.x_t)
    assert torch.equal(batch.target, twin.target)
    assert relative_error(batch.source_x0_hat, twin.source_x0_hat) < 1e-4
    again = hosted.reconstruct(batch.x_t, source=name, **call)
    assert relative_error(again.source_x0_hat, batch.source_x0_hat) < 1e-6


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("name", ["tiny", "velocity"])
def test_the_device_gives_the_bits_of_the_cpu_kernels(hosted, name, dtype):
    pixels = (IMAGES * 60 + 128).byte()
    outputs = ["x_t", "noise", "source_prediction", "source_x0_hat"]
    batch = hosted.prepare(pixels, seed=0, source=name, outputs=outputs, dtype=dtype)
    call = {"seed": 0, "schedule": batch.schedule, "outputs": outputs, "dtype": dtype}
    kernels = hosted.prepare(pixels, source=batch.source_prediction, **call)
    assert torch.equal(batch.x_t, kernels.x_t)
    assert torch.equal(batch.noise, kernels.noise)
    assert torch.equal(batch.source_x0_hat, kernels.source_x0_hat)
    assert torch.equal(batch.source_x0_hat, batch.reconstruct(batch.source_prediction))
    settings = {"batch_size": 4, "seed": 0, "source": name, "outputs": outputs, "dtype": dtype}
    for _ in "computed", "cached":
        drawn = next(hosted.batches(hosted.upload(pixels), steps=1, **settings))
        assert torch.equal(drawn.source_x0_hat, drawn.reconstruct(drawn.source_prediction))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.extended
def test_pretrained_model_agrees_and_stays_frozen(device, tmp_path):
    location = CIFAR if device == "cpu" else models.save(tmp_path, models.cifar_shaped(), flat=True)
    unet, photos = diffusers.UNet2DModel.from_pretrained(location), models.photographs()
    specs = parse(f"cifar10={location},tf32=false"), parse("tiny=tests.support.factories:tiny")
    with (
        running(Settings(listen="127.0.0.1:0", models=specs, device=device)) as server,
        Client(server.address) as client,
    ):
        batch = client.prepare(photos, seed=0, timesteps=[5, 300, 700, 999], source="cifar10")
        for step in range(20):
            for name in "cifar10", "tiny":
                client.prepare(photos[:1], seed=1, step=step, source=name)
        announced = client.info().models
        for name, original in ("cifar10", unet), ("tiny", factories.Tiny()):
            now = fingerprint(server.models.models[name].module)
            assert now == announced[name].fingerprint == fingerprint(original)
    assert batch.schedule == Schedule.linear()
    scheduler = diffusers.DDPMScheduler.from_pretrained(location, clip_sample=False)
    with torch.no_grad():
        prediction = unet(batch.x_t, batch.timesteps).sample
    assert relative_error(batch.source_x0_hat, batch.reconstruct(prediction)) < 1e-4
    theirs = models.diffusers_x0_hat(scheduler, prediction, batch.timesteps, batch.x_t)
    assert relative_error(batch.source_x0_hat, theirs) < 1e-4


def test_info_and_replies_name_the_weights_and_precision(host):
    info = host.client().info()
    assert info.device == host.events("device chosen")[0]["device"] == "cpu"
    assert info.models["tiny"].fingerprint != fingerprint(factories.Tiny(seed=1))
    assert info.models["text"].required_conditions == ("encoder_hidden_states",)
    assert (info.models["unet"].channels, info.models["unet"].size) == (3, (16, 16))
    for name, precision in ("tiny", "float32"), ("tiny_bf16", "bfloat16"):
        request = prep_pb2.PrepareRequest(
            images=tensor(IMAGES.numpy()), seed=0, model={"name": name}
        )
        reply = host.stub().Prepare(request).batch
        assert reply.model_fingerprint == fingerprint(factories.Tiny())
        assert reply.model_precision == info.models[name].precision == precision


def test_autocast_changes_the_prediction_slightly_and_x_t_not_at_all(hosted):
    full, half = (hosted.prepare(IMAGES, seed=0, source=name) for name in ("tiny", "tiny_bf16"))
    assert torch.equal(full.x_t, half.x_t)
    assert 1e-5 < relative_error(half.source_x0_hat, full.source_x0_hat) < 1e-2


def test_a_schedule_that_went_through_float32_is_accepted(hosted):
    ours = hosted.prepare(IMAGES, seed=0, source="tiny")
    schedule = Schedule.from_betas(diffusers.DDPMScheduler().betas)
    assert torch.equal(
        hosted.prepare(IMAGES, seed=0, source="tiny", schedule=schedule).x_t, ours.x_t
    )


MISFITS = [
    ("unet", {"images": IMAGES[:, :1]}, "1 channels but model 'unet' takes 3"),
    ("unet", {"images": IMAGES[..., :8]}, "size 16x8 but model 'unet' takes 16x16"),
    ("any_size", {"images": IMAGES[..., :7]}, "multiples of 2"),
    ("text", {}, "lacks 'encoder_hidden_states'"),
    ("text", {"conditions": {"encoder_hidden_states": IMAGES[:, 0]}}, r"takes \[batch, any, 12\]"),
    ("labelled", {"conditions": {"class_labels": [0, 0, 0, 10, 0]}}, "has 10 .* from 0 to 9"),
    ("learned_variance", {"conditions": {"y": [0.5] * 5}}, "has 0.5 .*integers"),
    ("unet", {"conditions": {"return_dict": [0] * 5}}, "has 'return_dict' but model 'unet' takes"),
    ("tiny", {"alpha_bar_t": 0.5}, "model 'tiny' needs timesteps"),
    ("tiny", {"schedule": Schedule.linear(beta_end=0.02001)}, "was trained on"),
    ("tiny", {"prediction_type": "sample"}, "predicts epsilon"),
    ("tiny", {"images": IMAGES * torch.nan}, "images has nan"),
    ("absent", {}, "source is 'absent' but the server hosts tiny, "),
]


@pytest.mark.parametrize(("name", "change", "message"), MISFITS, ids=[m[2] for m in MISFITS])
def test_a_batch_that_does_not_fit_is_refused_before_the_model_runs(host, name, change, message):
    arguments = {"images": IMAGES} | change
    ran = host.metric("model_samples_total")
    with host.client() as client, pytest.raises(InvalidInput, match=message):
        client.prepare(arguments.pop("images"), seed=0, source=name, **arguments)
    assert host.metric("model_samples_total") == ran


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"alpha_bar_t": [0.5]}, "needs timesteps"),
        ({"schedule": {"preset": "PRESET_COSINE"}}, "was trained on"),
        ({"source_prediction": tensor(IMAGES.numpy())}, "got both"),
        ({"model": {"name": CIFAR}}, "the server hosts tiny"),
    ],
)
def test_the_server_refuses_misfits_from_a_stock_stub_too(host, change, message):
    fields = {"images": tensor(IMAGES.numpy()), "seed": 0, "model": {"name": "tiny"}}
    with pytest.raises(grpc.RpcError, match=message):
        host.stub().Prepare(prep_pb2.PrepareRequest(**fields | change))


def test_running_out_of_memory_shrinks_the_micro_batch(hosted):
    images = normal(11, 3, 4, 4)  # The model cannot allocate for more than two samples.
    outputs = ["x_t", "source_prediction"]
    batch = hosted.prepare(images, seed=0, timesteps=1, source="awkward", outputs=outputs)
    assert np.array_equal(batch.x_t, hosted.prepare(images, seed=0, timesteps=1, source="tiny").x_t)
    assert np.array_equal(batch.source_prediction, 2 * batch.x_t)


@pytest.mark.parametrize(
    ("timestep", "error", "message"),
    [
        (13, InvalidInput, "source_prediction has nan in sample 1"),
        (14, InvalidInput, "failed on this batch: RuntimeError: cannot read <path> for <tensor> "),
        (15, TooLarge, "out of memory on one sample"),
    ],
)
def test_the_server_outlives_a_failing_model(hosted, timestep, error, message):
    with pytest.raises(error, match=message):
        hosted.prepare(IMAGES[:2], seed=0, timesteps=[1, timestep], source="awkward")
    assert hosted.prepare(IMAGES[:2], seed=0, timesteps=1, source="awkward").x_t.isfinite().all()
