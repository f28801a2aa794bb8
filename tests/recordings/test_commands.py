"""`ddpm-prep record`, `ddpm-prep info` on a recording, and the manual's code."""

import json
import shutil

import numpy as np
import pytest

from ddpm_prep import load_captions, load_images, record, replay
from tests.examples.test_docs import snippets
from tests.support.harness import run_cli
from tests.support.models import photo_files
from tests.support.recordings import assert_same, edit_manifest


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for photo in photo_files()[:3]:
        shutil.copy(photo, folder)
        (folder / photo.name).with_suffix(".txt").write_text(f"a {photo.stem}\n")
    return folder


def test_the_command_records_what_the_stream_gives(cpu_studio, photos, folder):
    command = ["record", photos, "-o", folder, "--address", cpu_studio.address, "--source", "sd"]
    command += ["--steps=3", "--batch-size=2", "--size=16", "--flip", "--source-prompt=a house"]
    result = run_cli(*command, env={"RANK": "1", "WORLD_SIZE": "2"})
    assert result.returncode == 0, result.stderr
    assert "Making the first batch from" in result.stderr
    assert "for 3 steps" in result.stderr
    assert "3/3 [" in result.stderr
    with cpu_studio.client() as client:
        told = {"prompts": load_captions(photos), "source_prompts": "a house"}
        images = client.upload(load_images(photos, size=16, channels=3), **told)
        live = client.batches(images, batch_size=2, seed=0, source="sd", flip=True, steps=3)
        assert_same(replay(folder), live)

    min(photos.glob("*.txt")).write_text("another caption")
    result = run_cli(*command)
    assert result.returncode == 2
    assert "another run: the recording has image_set=" in result.stderr


@pytest.mark.slow
def test_the_command_starts_a_server_of_its_own(photos, folder):
    model = "tests.support.factories:tiny,micro_batch=2"
    result = run_cli("record", photos, "-o", folder, "--model", model, "--size=16", "--steps=2")
    assert result.returncode == 0, result.stderr
    assert [batch.source_x0_hat.shape for batch in replay(folder)] == [(4, 3, 16, 16)] * 2


@pytest.mark.parametrize("options", [[], ["--model=a", "--address=127.0.0.1:1"]], ids=str)
def test_the_command_needs_one_source(photos, folder, options):
    result = run_cli("record", photos, "-o", folder, *options)
    assert result.returncode == 2
    assert "give either --model SPEC, or --address and --source" in result.stderr


def test_info_says_what_it_is_of_and_whether_it_is_whole(drawn, folder, short_parts):
    record(drawn(seed=7), folder, steps=6)
    edit_manifest(folder, lambda manifest: manifest["run"].update(family="\x1b[2J"))
    result = run_cli("info", folder)
    assert result.returncode == 0, result.stderr
    lines = {"status: whole", "steps: 6", "samples: 12", "  seed: 7", "  shape: 2, 3, 20, 20"}
    assert lines | {r"  family: \x1b[2J"} <= set(result.stdout.splitlines())

    (cut := max(folder.glob("parts/*"))).write_bytes(bytes(cut.stat().st_size))
    result = run_cli("info", folder, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["status"]) == (1, "damaged")
    assert f"{cut} does not match its checksum" in report["fault"]

    edit_manifest(folder, lambda manifest: manifest.update(steps=None, parts=[]))
    result = run_cli("info", folder)
    assert result.returncode == 1
    assert result.stdout.startswith("status: unfinished\nsteps: 4\n")


def test_the_manuals_code_runs(cpu_studio, pipeline_folders, photos, monkeypatch):
    """As it is, but for a small pipeline on a server that is running already."""
    code = snippets("docs/recordings.md").replace("size=512", "size=16").replace('"cuda"', '"cpu"')
    code = code.replace("stable-diffusion-v1-5/stable-diffusion-v1-5", str(pipeline_folders["sd"]))
    code = code.replace('ddpm_prep_server.embedded(models={"sd": model})', "studio.client()")
    monkeypatch.chdir(photos.parent)
    exec(code.replace("steps=2000", "steps=2"), names := {"studio": cpu_studio})
    batch = next(replay("runs/frozen"))
    assert np.array_equal(names["x_t"], batch.x_t)
    for name, rows in batch.conditions.items():
        assert np.array_equal(names["first"][f"conditions.{name}"], rows)
