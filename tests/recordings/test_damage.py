"""A damaged or crafted recording gives an error that names the cause, and never a wrong batch."""

import os
import random
import tracemalloc

import pytest

from ddpm_prep import InvalidInput, record, replay
from tests.support.recordings import assert_same, edit_first_part, edit_manifest

FILES = ["recording.json", "parts/000000004-*", "shared/*"]


@pytest.fixture
def recording(drawn, folder, short_parts):
    record(drawn(steps=10), folder)
    return folder


def flip(path, position, bit=0):
    content = bytearray(path.read_bytes())
    content[position] ^= 1 << bit
    path.write_bytes(content)


def test_a_flipped_bit_anywhere_is_found(recording):
    draw = random.Random(0)
    for path in sorted(path for path in recording.rglob("*.*") if path.suffix != ".lock"):
        size = path.stat().st_size
        positions = range(size) if path.suffix == ".json" else draw.sample(range(size), 3)
        for position in 0, 9, size - 1, *positions:
            flip(path, position, bit := draw.randrange(8))
            with pytest.raises(InvalidInput, match=f"damaged: {path} |{path} has format_version"):
                list(replay(recording))
            flip(path, position, bit)
    assert len(list(replay(recording))) == 10


@pytest.mark.parametrize("pattern", FILES)
@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (os.unlink, "is missing"),
        (lambda path: os.truncate(path, 50), "has 50 bytes, not|does not (match|follow)"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "is not a regular file"),
    ],
    ids=["missing", "cut", "a pipe"],
)
def test_a_missing_or_cut_file_is_named(recording, pattern, harm, message):
    harm(path := min(recording.glob(pattern)))
    with pytest.raises(InvalidInput, match=f"the recording is damaged: {path} ({message})"):
        list(replay(recording))


def test_a_missing_part_shows_before_training_starts(recording):
    max(recording.glob("parts/*")).unlink()
    with pytest.raises(InvalidInput, match="is missing"):
        replay(recording)


@pytest.mark.parametrize("pattern", FILES[1:])
@pytest.mark.parametrize("harm", [os.unlink, lambda path: flip(path, -1)], ids=["gone", "flipped"])
def test_recording_again_repairs_it(drawn, recording, pattern, harm):
    harm(min(recording.glob(pattern)))
    record(drawn(steps=10), recording)
    assert_same(replay(recording), drawn(steps=10))


def test_a_replay_tries_the_same_step_again_after_an_error(drawn, recording):
    flip(path := min(recording.glob(FILES[1])), -1)
    stream, batches = replay(recording), []
    for _ in range(2):
        with pytest.raises(InvalidInput, match="does not match its checksum"):
            batches.extend(stream)
    assert len(batches) == 4
    flip(path, -1)
    assert_same([*batches, *stream], drawn(steps=10))


def test_a_later_format_is_refused_by_replay_and_record(drawn, recording):
    edit_manifest(recording, lambda manifest: manifest.update(format_version=2))
    for call in lambda: replay(recording), lambda: record(drawn(steps=10), recording):
        with pytest.raises(InvalidInput, match="format_version 2, but this release reads up to 1"):
            call()


def test_a_folder_that_is_no_recording_is_named(tmp_path):
    for folder in tmp_path, tmp_path / "absent":
        with pytest.raises(InvalidInput, match=r"is not a recording: it has no recording\.json"):
            replay(folder)


def refused_in_little_memory(folder, message):
    tracemalloc.start()
    try:
        with pytest.raises(InvalidInput, match=f"the recording is damaged: .*{message}"):
            list(replay(folder))
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["../{}", "{outside}/{}", "parts/../../{}", "{}\n"])
def test_a_manifest_cannot_name_a_file_outside_its_folder(recording, name):
    def edit(manifest):
        part = manifest["parts"][0]
        (outside := recording.parent / part["file"]).parent.mkdir()
        (recording / part["file"]).rename(outside)
        part["file"] = name.format(part["file"], outside=recording.parent)

    edit_manifest(recording, edit)
    refused_in_little_memory(recording, "is not the next part's name")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(steps=10**15), "steps is 1000000000000000; .* from 1 to 10"),
        (lambda m: m.update(parts=[]), "steps is 10"),
        (lambda m: m.update(parts=7), "does not follow the format"),
        (lambda m: m.pop("run"), "KeyError"),
        (lambda m: m["parts"][0].update(bytes=10**15), "bytes, not 1000000000000000"),
        (lambda m: m["parts"][0].update(bytes=-1), "bytes is -1"),
        (lambda m: m["parts"][-1].update(steps=10**15), "not those that the manifest lists"),
        (lambda m: m["parts"][0].update(smallest_batch=3), "not those that the manifest lists"),
        (lambda m: m["parts"].reverse(), "is not the next part's name"),
    ],
)
def test_a_manifests_sizes_are_checked(recording, edit, message):
    edit_manifest(recording, edit)
    refused_in_little_memory(recording, message)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda h, s: h["0.target"].update(shape=[2, 3, 10**6, 10**6]), "cannot reshape"),
        (lambda h, s: h["0.target"].update(shape=[-1]), "a size is -1"),
        (lambda h, s: h["0.target"].update(dtype="I32"), "target is int32"),
        (lambda h, s: h.update(again=h["0.target"]), "do not add up"),
        (lambda h, s: s[0].update(shape=[10**12, 3, 20, 20]), "does not fit a batch of shape"),
        (lambda h, s: s[0].update(derived=["betas"]), "does not follow the format"),
        (lambda h, s: s[0].update(outputs=7), "does not follow the format"),
        (lambda h, s: s[0].update(item={"mask": {"kind": "tensor"}}), "item's 'mask'"),
        (lambda h, s: s[0]["tensors"].update(images=["../../outside"] * 2), "is no SHA-256"),
        (lambda h, s: s[3]["tensors"].update(betas=s[3]["tensors"]["betas"] * 5000), "rows"),
        (lambda h, s: s[3]["tensors"].update(images=s[3]["tensors"]["images"] * 5000), "rows"),
    ],
)
def test_a_parts_sizes_and_names_are_checked(recording, edit, message):
    edit_first_part(recording, edit)
    refused_in_little_memory(recording, message)
