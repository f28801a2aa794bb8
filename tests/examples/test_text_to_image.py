import re
import shutil
import sys
import textwrap
from itertools import islice

import diffusers
import numpy as np
import psutil
import pytest
import torch
from accelerate.state import AcceleratorState
from safetensors.torch import load_file

from ddpm_prep import load_images, replay
from examples import text_to_image
from tests.support import models, pipelines
from tests.support.harness import run, torchrun

CAPTIONS = {"astronaut": "a pilot", "chelsea": "a cat", "coffee": "a cup", "rocket": "a rocket"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Four photos with captions, and two of them as priors."""
    photos, priors = map(tmp_path_factory.mktemp, ("photos", "priors"))
    for photo in models.photo_files():
        shutil.copy(photo, photos)
        (photos / f"{photo.stem}.txt").write_text(CAPTIONS[photo.stem])
    for photo in models.photo_files()[:2]:
        shutil.copy(photo, priors)
    return photos, priors


@pytest.fixture
def arguments(folders, pipeline_folders, cpu_studio, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "1")

    def make(family, *more, out="out", served=True):
        words = [*folders, "--model", pipeline_folders[family], "--out", tmp_path / out]
        words += ["--size", 16, "--steps", 1, "--lr", 1e-3, "--source", family]
        words += ["--mixed-precision=no"]
        words += ["--source-prompt=3", "--prompt=7"] if family == "dit" else ["--source-prompt=a"]
        words += ["--address", cpu_studio.address] if served else []
        return [str(word) for word in (*words, *more)]

    return make


def first_batches(args, server, count=1):
    with server.client() as client:
        stream = text_to_image.open_batches(args, client, "cpu")
        return list(islice(stream, count))


def weights_in(folder):
    [file] = folder.glob("*model.safetensors")
    return load_file(file)


def distance(some, others):
    assert some.keys() == others.keys()
    return max((some[name] - others[name]).abs().max().item() for name in some)


def how_far_the_picture_moved(printed):
    """Follow the closing lines, with and without the one that loads the result."""
    *start, load, draw = (line.strip() for line in printed.split("with it:\n")[1].splitlines())
    quickly = "num_inference_steps=2, guidance_scale=1, output_type='np'"
    draw = draw.replace(").images", f", {quickly}).images")
    names = {}

    def picture(*lines):
        exec("\n".join(lines), names)
        torch.manual_seed(0)
        exec(draw, names)
        return names["picture"]

    before = picture(*start)
    assert np.array_equal(picture(), before)
    return np.abs(picture(load) - before).max()


@pytest.fixture
def another_precision():
    """Accelerate keeps the first one of a process."""
    AcceleratorState._reset_state()
    yield
    AcceleratorState._reset_state()


@pytest.mark.extended
@pytest.mark.parametrize("family", pipelines.FAMILIES)
def test_it_trains_each_family_and_the_result_draws(
    arguments, pipeline_folders, tmp_path, capsys, family
):
    text_to_image.main(arguments(family))
    assert how_far_the_picture_moved(capsys.readouterr().out) > 1e-3
    part = "unet" if family in ("sd", "sd2", "sdxl") else "transformer"
    after, before = (
        diffusers.AutoModel.from_pretrained(str(folder), subfolder=part).state_dict()
        for folder in (tmp_path / "out", pipeline_folders[family])
    )
    assert all(weight.isfinite().all() for weight in after.values())
    assert distance(after, before) == pytest.approx(1e-3, rel=0.1)  # Adam's first step is its rate.


@pytest.mark.parametrize("family", ["sd", "flux"])
def test_photos_and_priors_share_a_timestep_and_only_photos_have_two_prompts(
    arguments, folders, cpu_studio, family
):
    args = text_to_image.parse_arguments(arguments(family, "--steps", 2))
    pipeline, steps = pipelines.build(family), first_batches(args, cpu_studio, 2)
    assert steps[0].timesteps[0] != steps[1].timesteps[0]
    # Two steps are one pass over the four photos, and over the two priors twice.
    assert sorted(index for batch in steps for index in batch.image_indices) == list(range(8))
    pictures = np.concatenate([load_images(f, size=16) for f in (*folders, folders[1])]) / 127.5 - 1
    prompts = [*CAPTIONS.values(), *["a"] * 4]
    for batch in steps:
        assert len(batch.timesteps.unique()) == 1
        x0_hat = batch.reconstruct(batch.predict(pipelines.denoiser_of(pipeline)))
        for row, index in enumerate(batch.image_indices.tolist()):
            assert batch.pixels[row].mean() == pytest.approx(pictures[index].mean(), abs=1e-5)
            sample, rows = (pipeline, batch.x_t[row], batch.timesteps[row]), slice(row, row + 1)
            mine = prompts[index]
            assert models.relative_error(x0_hat[rows], pipelines.x0_hat(*sample, mine)[None]) < 1e-4
            found = (batch.decode(batch.source_x0_hat[rows], pipeline.vae) / 2 + 0.5).clamp(0, 1)
            assert models.relative_error(found, pipelines.picture(*sample, "a")) < 1e-4


def test_the_decoded_comparisons_have_gradients(arguments, cpu_studio):
    args, pipeline = text_to_image.parse_arguments(arguments("sd")), pipelines.build("sd")
    [batch] = first_batches(args, cpu_studio)
    terms = text_to_image.batch_losses(pipeline.unet, pipeline.vae, batch)
    for name in "pairwise", "pairwise_hf", "hf_mse":
        [found] = torch.autograd.grad(terms[name], pipeline.unet.conv_out.weight, retain_graph=True)
        assert found.any()


@pytest.mark.parametrize("family", pipelines.FAMILIES)
@pytest.mark.extended
def test_lora_saves_the_adapter_alone_and_it_changes_the_picture(
    arguments, tmp_path, capsys, family
):
    text_to_image.main(arguments(family, "--lora", 2, "--lr", 0.03))
    assert all("lora_" in name for name in weights_in(tmp_path / "out/checkpoint-00000001"))
    assert how_far_the_picture_moved(capsys.readouterr().out) > 1e-3


def test_an_untrained_dit_agrees_with_its_source(arguments, cpu_studio):
    args = text_to_image.parse_arguments(arguments("dit", "--batch-size", 32, "--prompt=3"))
    [batch] = first_batches(args, cpu_studio)
    with cpu_studio.client() as client:
        denoiser, _ = text_to_image.load_models(args, client.info().models["dit"])
    x0_hat = batch.reconstruct(batch.predict(denoiser))
    assert models.relative_error(x0_hat, batch.source_x0_hat) < 1e-5


@pytest.mark.parametrize(
    ("family", "more", "frozen"),
    [
        ("flux", ["--lora", 2], {torch.bfloat16}),
        ("flux", ["--lora", 2, "--float8"], {torch.bfloat16, torch.float8_e4m3fn}),
        ("sdxl", [], set()),
    ],
)
@pytest.mark.usefixtures("another_precision")
@pytest.mark.extended
def test_mixed_precision_narrows_only_what_is_frozen(
    arguments, monkeypatch, capsys, family, more, frozen
):
    def watched(denoiser, vae, batch, batch_losses=text_to_image.batch_losses):
        trained.append(denoiser)
        return batch_losses(denoiser, vae, batch)

    trained = []
    monkeypatch.setattr(text_to_image, "batch_losses", watched)
    text_to_image.main(arguments(family, "--mixed-precision=bf16", "--lr", 0.03, *more))
    [denoiser] = trained
    assert denoiser.is_gradient_checkpointing
    assert {w.dtype for w in denoiser.parameters() if w.requires_grad} == {torch.float32}
    assert {w.dtype for w in denoiser.parameters() if not w.requires_grad} == frozen
    assert how_far_the_picture_moved(capsys.readouterr().out) > 1e-3


@pytest.mark.parametrize(
    ("first", "second", "run"),
    [([], ["--lora", 2], "without --lora"), (["--lora", 2], ["--lora", 4], "with --lora 2")],
)
def test_a_checkpoint_of_other_weights_is_named(arguments, first, second, run):
    text_to_image.main(arguments("sd", *first))
    with pytest.raises(SystemExit, match=f"checkpoint-00000001 is from a run {run}; use another"):
        text_to_image.main(arguments("sd", *second))


def test_a_checkpoint_of_another_model_is_named(arguments):
    text_to_image.main(arguments("sd"))
    with pytest.raises(SystemExit, match=r"source_fingerprint.*the checkpoint in .*out, so use"):
        text_to_image.main(arguments("sdxl"))


@pytest.mark.parametrize(
    ("family", "part", "more"), [("dit", "transformer", []), ("sd3", "lora", ["--lora", 2])]
)
@pytest.mark.extended
def test_a_resumed_run_ends_on_the_weights_of_an_unbroken_one(
    arguments, tmp_path, monkeypatch, family, part, more
):
    def train(out, steps):
        text_to_image.main(arguments(family, "--steps", steps, "--save-every", 2, *more, out=out))
        return weights_in(tmp_path / out / part)

    def counted(*given):
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return batch_losses(*given)

    unbroken, calls, batch_losses = train("unbroken", 5), [], text_to_image.batch_losses
    monkeypatch.setattr(text_to_image, "batch_losses", counted)
    with pytest.raises(KeyboardInterrupt):
        train("resumed", 5)
    assert distance(train("resumed", 4), unbroken) > 1e-4
    assert distance(train("resumed", 5), unbroken) < 1e-5  # A finished run can go further.
    assert distance(train("resumed", 5), unbroken) < 1e-5
    assert len(calls) == 4 + 2 + 1
    assert [path.name for path in (tmp_path / "resumed").glob("check*")] == ["checkpoint-00000005"]


@pytest.mark.parametrize(
    ("family", "more", "message"),
    [
        ("dit", ["--prompt", "a cat"], "must be a class number"),
        ("sd", ["--source", "sd_alone"], "no whole pipeline named 'sd_alone'"),
        ("sd", ["--size", 15], "multiple"),
        ("sd", ["--source", "sd2"], "has other weights than the model that the server hosts"),
        ("sd", ["--source", "typo"], "--source is 'typo', but the server hosts ['dit', "),
    ],
)
def test_a_mistake_ends_it_with_the_cause(arguments, family, more, message):
    with pytest.raises(SystemExit, match=re.escape(message)):
        text_to_image.main(arguments(family, *more))


@pytest.mark.parametrize(("family", "part"), [("sdxl", "unet"), ("flux", "transformer")])
@pytest.mark.extended
def test_a_run_from_a_recording_ends_on_the_weights_of_a_live_one(
    arguments, cpu_studio, tmp_path, family, part
):
    def train(out, steps, *more):
        text_to_image.main(arguments(family, "--steps", steps, *more, out=out))
        return weights_in(tmp_path / out / part)

    recording = "--recording", tmp_path / "recording"
    train("mixed", 1)
    live = train("live", 3)
    assert distance(train("replayed", 3, *recording), live) == 0
    assert distance(train("mixed", 3, *recording), live) == 0
    with pytest.raises(SystemExit, match=r"a recording of another run.*image_set"):
        train("other", 3, *recording, "--prompt", "another caption")


def test_a_checkpoint_of_the_first_release_resumes(arguments, tmp_path):
    text_to_image.main(arguments("sd"))
    its_state = {"format_version": 2, "kind": "prepare_each", "step": 1}
    torch.save(its_state, tmp_path / "out/checkpoint-00000001/custom_checkpoint_0.pkl")
    text_to_image.main(arguments("sd", "--steps", 2))
    text_to_image.main(arguments("sd", "--steps", 2, out="unbroken"))
    assert distance(*(weights_in(tmp_path / out / "unet") for out in ("out", "unbroken"))) == 0


@pytest.mark.extended
def test_by_default_it_records_in_blocks_and_ends_its_server_before_it_loads_the_model(
    arguments, tmp_path, monkeypatch
):
    def load_alone(args, info, load_models=text_to_image.load_models):
        assert info.look_ahead == 4
        assert set(psutil.Process().children()) <= children
        return load_models(args, info)

    text_to_image.main(arguments("sd", "--steps", 3, out="served"))
    children = set(psutil.Process().children())
    monkeypatch.setattr(text_to_image, "load_models", load_alone)
    text_to_image.main(arguments("sd", "--steps", 3, "--model-options=look_ahead=4", served=False))
    assert len(replay(tmp_path / "out/recording")) == 3
    assert distance(*(weights_in(tmp_path / out / "unet") for out in ("served", "out"))) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("sd", ["--mixed-precision=fp16"]),
        ("sdxl", ["--mixed-precision=bf16", "--lora=2"]),
        ("flux", ["--mixed-precision=bf16", "--lora=2", "--float8"]),
    ],
)
def test_on_one_gpu_it_records_trains_and_draws(arguments, family, more):
    words = arguments(family, "--steps", 3, *more, served=False)
    result = run([sys.executable, "examples/text_to_image.py", *words], {"ACCELERATE_USE_CPU": "0"})
    assert result.returncode == 0, result.stderr
    assert "cpu_offload" in result.stdout
    names = {}
    exec(textwrap.dedent(result.stdout.split("with it:\n")[1]), names)
    assert names["picture"].size == (16, 16)


@pytest.mark.slow
def test_two_ranks_resume_too(arguments, tmp_path):
    recording = "--recording", tmp_path / "recording"
    for out, *more in ("unbroken", 3), ("resumed", 2), ("resumed", 3, *recording):
        words = arguments("sd3", "--steps", *more, out=out)
        result = run(
            [*torchrun(), "examples/text_to_image.py", *words], {"ACCELERATE_USE_CPU": "1"}
        )
        assert result.returncode == 0, result.stderr
        assert result.stdout.count("wrote") == 1
    ends = (weights_in(tmp_path / out / "transformer") for out in ("unbroken", "resumed"))
    assert distance(*ends) < 1e-5
