import copy
import itertools
import re
import shutil
import sys

import diffusers
import numpy as np
import pytest
import torch
from diffusers.training_utils import compute_snr
from PIL import Image

from ddpm_prep import replay
from ddpm_prep_server import embedded
from examples import finetune, losses
from tests.support import models
from tests.support.harness import normal, run, torchrun


def loss_differences(client, source_name, unet, steps=20):
    """How far each step's losses through the service are from diffusers' in this process."""
    scheduler = diffusers.DDPMScheduler(clip_sample=False)
    source, served, local = (copy.deepcopy(unet) for _ in range(3))
    optimizers = [torch.optim.AdamW(model.parameters(), 5e-5) for model in (served, local)]
    photos = client.upload(finetune.load_photos(None, unet))
    settings = {"batch_size": 4, "seed": 0, "flip": True, "device": "cpu"}
    differences = []
    for batch in client.batches(photos, source=source_name, steps=steps, **settings):
        torch.manual_seed(batch.step)
        ours = finetune.batch_losses(served.train(), batch)
        finetune.descend(served, optimizers[0], ours["total"])

        x0, noise, t = batch.images, batch.target, batch.timesteps
        x_t = scheduler.add_noise(x0, noise, t)
        with torch.no_grad():
            source_x0_hat = models.diffusers_x0_hat(scheduler, source(x_t, t).sample, t, x_t)
        torch.manual_seed(batch.step)
        prediction = local.train()(x_t, t).sample
        x0_hat = models.diffusers_x0_hat(scheduler, prediction, t, x_t)
        snr = compute_snr(scheduler, t)
        theirs = losses.ddpm_pa(prediction, noise, x0_hat, source_x0_hat, x0, snr)
        finetune.descend(local, optimizers[1], theirs["total"])

        # The KL terms start at 0, where float32 leaves only an absolute accuracy.
        differences += [
            (abs(ours[name] - theirs[name]) / theirs[name].clamp(min=1e-3)).item()
            for name in theirs
        ]
    assert len(differences) == 5 * steps
    return differences


def test_losses_equal_those_of_diffusers_in_process(host):
    with host.client() as client:
        assert max(loss_differences(client, "unet", models.small_unet(dropout=0.5))) < 1e-3


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_losses_of_the_pretrained_model_equal_them_too():
    with embedded(models={"cifar10": models.CIFAR}) as client:
        worst = max(loss_differences(client, "cifar10", finetune.load_unet(models.CIFAR)))
    print(f"largest relative difference: {worst:.1e}")
    assert worst < 1e-3


@pytest.mark.parametrize("count", [3, 5])
def test_the_pairwise_loss_is_the_mean_of_the_authors_over_all_triples(count):
    adapted, source = torch.from_numpy(normal(2, count, 3, 8, 8)).double()

    def softmaxes(images):
        flat = images.flatten(1)
        rows = [torch.cosine_similarity(flat[[i]], flat[torch.arange(3) != i]) for i in range(3)]
        return torch.stack(rows).softmax(dim=1)

    divergences = [
        torch.nn.KLDivLoss(reduction="none")(softmaxes(adapted[t]).log(), softmaxes(source[t]))
        for t in map(list, itertools.combinations(range(count), 3))
    ]
    expected = torch.stack(divergences).mean()
    torch.testing.assert_close(losses.pairwise_kl(adapted, source), expected, rtol=1e-9, atol=0)


def test_a_pairwise_loss_of_two_samples_is_refused():
    with pytest.raises(ValueError, match=r"has 2 samples.* at least 3"):
        losses.pairwise_kl(*torch.ones(2, 2, 3, 8, 8))


@pytest.mark.parametrize("shape", [(3, 8, 8), (4, 7, 9)])
def test_high_frequencies_are_the_three_haar_details(shape):
    images, channels = torch.from_numpy(normal(2, *shape)).double(), shape[0]
    low, high = torch.tensor([[1.0, 1.0], [-1.0, 1.0]]).double() / 2**0.5
    kernel = low.outer(high) + high.outer(low) + high.outer(high)
    expected = torch.conv2d(images, kernel.expand(channels, 1, 2, 2), stride=2, groups=channels)
    torch.testing.assert_close(losses.high_frequencies(images), expected)


@pytest.mark.parametrize(
    ("method", "damped_terms"),
    [
        ("ddpm-pa", ["hf_mse"]),
        ("damped", ["pairwise", "pairwise_hf", "hf_mse"]),
        ("authors", []),
    ],
)
def test_damping_keeps_the_losses_and_scales_only_its_terms_gradients(method, damped_terms):
    prediction, target, x0_hat, source, x0 = torch.from_numpy(normal(5, 4, 3, 8, 8)).double()
    x0_hat.requires_grad_()

    def terms(snr):
        torch.manual_seed(0)
        return finetune.LOSSES[method](prediction, target, x0_hat, source, x0, snr)

    damped, whole = terms(torch.tensor([0, 0.25, 9, torch.inf])), terms(torch.ones(4))
    assert damped == whole
    for name in "pairwise", "pairwise_hf", "hf_mse":
        (found,), (full,) = (
            torch.autograd.grad(each[name], x0_hat, retain_graph=True) for each in (damped, whole)
        )
        scales = torch.tensor([0, 0.25, 1, 1] if name in damped_terms else [1, 1, 1, 1])
        torch.testing.assert_close(found, full * scales.view(4, 1, 1, 1), rtol=1e-6, atol=1e-15)


def test_a_new_colour_costs_nothing_but_under_the_authors_pairwise_loss():
    prediction, target, source, x0 = torch.from_numpy(normal(4, 4, 3, 8, 8)).double()
    given = prediction, target, source + 3, source, x0, torch.ones(4)
    assert abs(losses.ddpm_pa(*given)["pairwise"]) < 1e-12
    assert losses.authors(*given)["pairwise"] > 1e-5


def test_the_authors_losses_compare_one_random_triple():
    prediction, target, x0_hat, source, x0 = torch.from_numpy(normal(5, 4, 3, 8, 8)).double()
    torch.manual_seed(0)
    given = prediction, target, x0_hat, source, x0, torch.ones(4)
    drawn = {round(losses.authors(*given)["pairwise"].item(), 12) for _ in range(40)}
    triples = map(list, itertools.combinations(range(4), 3))
    assert drawn == {round(losses.pairwise_kl(x0_hat[t], source[t]).item(), 12) for t in triples}


def test_only_a_short_run_damps_the_pairwise_losses():
    assert finetune.parse_arguments([]).losses == "damped"
    assert finetune.parse_arguments(["--steps=1200"]).losses == "ddpm-pa"


def test_a_model_that_copies_fails_the_copy_measure_however_diverse():
    photos = finetune.bundled_photos(32, 3)
    targets = finetune.sketch(photos)
    grain = 10 * normal(*targets.shape)
    copies = (0.7 * targets[..., ::-1] + 30 + grain).clip(0, 255).astype(np.uint8)
    assert finetune.diversity(copies) > 0.9
    assert finetune.share_of_copies(copies, targets) == 1
    assert finetune.share_of_copies(targets[5:], targets[:5]) == 0
    assert "copies: 100%" in finetune.summary(targets, photos[None], copies[None])


def test_the_summary_measures_the_way_moved_and_the_diversity():
    # Two patterns with no correlation, and no mean colour of their own.
    stripes = np.tile([-10, 10], (3, 4, 2))
    patterns = np.stack([stripes, stripes.swapaxes(1, 2)])
    targets = (200 + patterns).astype(np.uint8)
    # The twins count towards the colour, and not towards the diversity.
    before = np.uint8([90 + patterns, 110 - patterns])
    after = np.uint8([160 + patterns[[0, 0]], 190 + patterns])
    assert "moved 75% of the way" in finetune.summary(targets, before, after)
    assert "1.00 before, 0.00 after" in finetune.summary(targets, before, after)
    assert "moved -300% of the way" in finetune.summary(targets, after, before)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_default_run_moves_the_samples_at_least_half_of_the_way(tmp_path):
    result = run([sys.executable, "examples/finetune.py", "--out", tmp_path], timeout=1800)
    assert result.returncode == 0, result.stderr
    assert int(re.search(r"moved (-?\d+)%", result.stdout)[1]) >= 50


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = models.save(tmp_path_factory.mktemp("model"), models.small_unet(dropout=0.5))
    return ["examples/finetune.py", "--model", folder, "--sampling-steps", "2", "--device", "cpu"]


@pytest.mark.extended
def test_a_resumed_example_ends_on_the_weights_of_an_unbroken_one(
    example, host, tmp_path, monkeypatch
):
    def command(out, *more):
        return [*map(str, example), "--out", str(tmp_path / out), "--steps", "6", *more]

    def finish(out, *more):
        result = run([sys.executable, *command(out, *more)])
        assert result.returncode == 0, result.stderr
        return torch.load(tmp_path / out / "checkpoint.pt")["unet"]

    def interrupt_the_fourth_step(unet, batch, method, batch_losses=finetune.batch_losses):
        if batch.step == 3:
            raise KeyboardInterrupt
        return batch_losses(unet, batch, method)

    remote = "--address", host.address, "--source", "unet"
    unbroken = finish("unbroken")  # from a recording, made on an embedded server
    assert len(replay(tmp_path / "unbroken/recording")) == 6
    monkeypatch.setattr(finetune, "batch_losses", interrupt_the_fourth_step)
    monkeypatch.setattr(sys, "argv", command("resumed", "--save-every", "3", *remote))
    with pytest.raises(KeyboardInterrupt):
        finetune.main()
    halfway = torch.load(tmp_path / "resumed/checkpoint.pt")
    assert halfway["stream"]["step"] == 3
    assert halfway["optimizer"]["param_groups"][0]["lr"] == pytest.approx(1.5e-4 * 4 / 6)
    resumed = finish("resumed", *remote)
    torch.testing.assert_close(
        resumed["conv_out.weight"], unbroken["conv_out.weight"], rtol=0, atol=1e-6
    )
    with Image.open(tmp_path / "resumed/samples.png") as grid:
        assert grid.size == (1064, 300)


def test_a_sweep_trains_from_one_recording_to_the_weights_of_live_runs(example, host, tmp_path):
    def weights(out, *more):
        words = [*example[1:], "--address", host.address, "--source=unet", "--steps=4", *more]
        args = finetune.parse_arguments([*map(str, words), f"--out={tmp_path / out}"])
        return finetune.adapt(args)[0].state_dict()

    for method in "ddpm-pa", "authors":
        replayed = weights(f"replayed-{method}", "--losses", method, "--recording", tmp_path / "r")
        live = weights(f"live-{method}", "--losses", method)
        torch.testing.assert_close(replayed, live, rtol=0, atol=0)


def test_a_server_with_another_model_is_refused(example, host, tmp_path):
    words = [*example[1:], "--address", host.address, "--source=tiny", "--out", tmp_path]
    with pytest.raises(SystemExit, match="has other weights than the model that the server hosts"):
        finetune.adapt(finetune.parse_arguments(list(map(str, words))))


@pytest.mark.extended
def test_the_example_runs_under_torchrun_on_a_folder_of_photos(example, host, tmp_path):
    (tmp_path / "photos").mkdir()
    for photo in models.photo_files():
        shutil.copy(photo, tmp_path / "photos")
    options = ["--address", host.address, "--source", "unet", "--steps", "2", "--out", tmp_path]
    result = run([*torchrun(), *example, tmp_path / "photos", *options])
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("of the way") == 1
    state = torch.load(tmp_path / "checkpoint.pt")["stream"]
    assert (state["step"], state["global_batch_size"]) == (2, 8)
