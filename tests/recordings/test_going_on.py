"""`record` goes on with a recording of the same run, and refuses any other."""

import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from ddpm_prep import Error, InvalidInput, Schedule, record, replay
from tests.support.harness import ROOT, pixels, wait_until
from tests.support.loaders import ITEMS, SETTINGS, Numbered, ids, images_of, split, train
from tests.support.recordings import assert_same, edit_manifest, snapshot

pytestmark = pytest.mark.usefixtures("short_parts")


def parts_of(folder):
    return snapshot(folder / "parts")


def wait_for_parts(folder, count):
    wait_until(lambda: len(list(folder.glob("parts/*"))) >= count)


def interrupted(stream, folder, at, steps):
    """Record with a `keep` that presses Ctrl-C at a step."""

    def keep(batch):
        if batch.step == at:
            raise KeyboardInterrupt
        return ids_of(batch)

    with pytest.raises(KeyboardInterrupt):
        record(stream, folder, steps=steps, keep=keep)


def ids_of(batch):
    return {"id": batch.item["id"]} if isinstance(batch.item, dict) else {}


@contextmanager
def files_up_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


RECORDER = """
import sys
import numpy as np
import ddpm_prep
from ddpm_prep._recordings import writing

writing._PART_STEPS = 4
address, kind, folder, steps = sys.argv[1:]
images = np.random.default_rng(0).integers(0, 256, (5, 3, 20, 20), np.uint8)
client, settings = ddpm_prep.Client(address), {"seed": 0, "schedule": ddpm_prep.Schedule.linear()}
if kind == "batches":
    stream = client.batches(client.upload(images), batch_size=2, flip=True, **settings)
else:
    stream = client.prepare_each([images[:2], images[2:], images[1:4]], **settings)
ddpm_prep.record(stream, folder, steps=int(steps))
"""


@contextmanager
def recorder(server, kind, folder, steps):
    command = [sys.executable, "-c", RECORDER, server.address, kind, folder, str(steps)]
    process = subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize("kills", [3, pytest.param(30, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["batches", "prepare_each"])
@pytest.mark.extended
def test_sigkill_loses_nothing_that_was_written(server, client, drawn, folder, kind, kills):
    def stream():
        if kind == "batches":
            return drawn()
        images = pixels(5, 3, 20, 20)
        return client.prepare_each([images[:2], images[2:], images[1:4]], **SETTINGS)

    moments, written = random.Random(0), {}
    for _ in range(kills):
        before = written
        with recorder(server, kind, folder, 10**4) as process:
            wait_for_parts(folder, len(before) + 10)
            time.sleep(moments.uniform(0, 0.02))
        assert process.returncode == -signal.SIGKILL
        written = parts_of(folder)
        assert before.items() < written.items()
        with pytest.raises(InvalidInput, match="is unfinished"):
            replay(folder)
    steps = 4 * len(written) + 5
    record(last := stream(), folder, steps=steps)
    assert written.items() < parts_of(folder).items()
    assert last.stats.batches < 45  # It did not begin again.
    live = stream()
    endless = (batch for _ in range(steps) for batch in live)
    assert_same(replay(folder), (next(endless) for _ in range(steps)))


def test_a_full_disk_keeps_what_was_written_and_the_same_stream_goes_on(client, folder):
    items = [*ITEMS, pixels(2, 3, 200, 200), *ITEMS]
    stream = client.prepare_each(items, **SETTINGS)
    with files_up_to(200_000), pytest.raises(Error, match=r"cannot write .* File too large\. What"):
        record(stream, folder)
    written = parts_of(folder)
    assert len(written) == 2
    assert not (folder / "recorder.tmp").exists()
    record(stream, folder)
    assert written.items() < parts_of(folder).items()
    assert_same(replay(folder), client.prepare_each(items, **SETTINGS))


def test_a_recording_that_cannot_fit_stops_at_once(drawn, folder):
    steps = shutil.disk_usage(folder.parent).free  # more than a byte each
    with pytest.raises(Error, match=rf"needs .*B for {steps} steps.* but .* has .*B free"):
        record(stream := drawn(), folder, steps=steps)
    assert stream.stats.batches == 1
    record(drawn(seed=1), folder, steps=1)


def test_it_says_how_large_it_will_be_and_shows_the_time_left(drawn, folder, capsys):
    record(drawn(), folder, steps=100)
    said = capsys.readouterr().err
    assert "about 965kB for 100 steps, and each distinct picture" in said
    assert "100/100 [" in said
    assert "<00:00" in said


def shuffled(client, kind=DataLoader, count=20):
    return client.prepare_each(
        kind(Numbered(count), 3, shuffle=True), arguments=images_of, **SETTINGS
    )


@pytest.mark.parametrize("at", [2, 20, 37, 42, 53])
def test_a_shuffled_loader_goes_on_after_ctrl_c_with_no_seed_of_its_own(client, tmp_path, at):
    torch.manual_seed(0)
    record(shuffled(client), tmp_path / "whole", steps=56, keep=ids_of)
    torch.manual_seed(0)
    interrupted(shuffled(client), tmp_path / "cut", at, 63)
    own = torch.manual_seed(1).get_state()
    record(stream := shuffled(client), tmp_path / "cut", steps=56, keep=ids_of)
    assert torch.equal(torch.get_rng_state(), own)
    assert_same(replay(tmp_path / "cut"), replay(tmp_path / "whole"))
    assert (stream.stats.batches < 56) == (at >= 37)


@pytest.mark.parametrize("kind", ["torchdata", "generator", "iterable"])
def test_what_cannot_skip_ahead_goes_on_too(client, tmp_path, kind):
    def stream():
        torch.manual_seed(0)
        if kind == "torchdata":
            return shuffled(client, StatefulDataLoader, 200)
        each = client.prepare_each((ITEMS[step % 8] for step in range(50)), **SETTINGS)
        return each if kind == "generator" else (batch for batch in each)

    record(stream(), tmp_path / "whole", steps=50, keep=ids_of)
    interrupted(stream(), tmp_path / "cut", 45, 50)
    record(stream(), tmp_path / "cut", steps=50, keep=ids_of)
    assert_same(replay(tmp_path / "cut"), replay(tmp_path / "whole"))


def test_a_finished_recording_of_a_set_is_left_as_it_is(drawn, folder):
    record(drawn(), folder, steps=10)
    before = snapshot(folder)
    record(stream := drawn(steps=10), folder)
    assert (snapshot(folder), stream.stats.batches) == (before, 1)


def test_a_recording_grows_and_shrinks_and_loses_no_part(drawn, folder):
    record(drawn(start_step=5), folder, steps=10)
    state = replay(folder).state_dict()
    for steps in 3, 17, 9, 17:
        written = parts_of(folder)
        record(drawn(start_step=5), folder, steps=steps)
        assert written.items() <= parts_of(folder).items()
        (stream := replay(folder)).load_state_dict(state)
        assert_same(stream, drawn(start_step=5, steps=5 + steps))


@pytest.mark.parametrize("finished", [True, False], ids=["finished", "unfinished"])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"images": pixels(5, 3, 20, 20, seed=1)}, "has image_set='[0-9a-f]+', this stream has"),
        ({"seed": 1}, "the recording has seed=0, this stream has seed=1"),
        ({"batch_size": 3}, r"this stream has global_batch_size=3\n"),
        ({"schedule": Schedule.cosine()}, "has schedule="),
        ({"start_step": 2}, "it starts at step 0, this stream at step 2"),
        ({"dtype": "float16"}, "dtype='float32', this stream has dtype='float16'"),
        ({"outputs": ["x_t"]}, r"outputs=\['target', 'x_t'\], this stream has outputs=\['x_t'\]"),
        ({"batch_size": 1, "rank": 1, "world_size": 2}, "rank=0, this stream has rank=1"),
    ],
)
def test_another_stream_is_refused_with_what_differs(drawn, folder, finished, other, message):
    record(drawn(), folder, steps=6)
    if not finished:
        edit_manifest(folder, lambda manifest: manifest.update(steps=None, parts=[]))
    before = snapshot(folder)
    with pytest.raises(InvalidInput, match=f"holds a recording of another run: .*{message}"):
        record(drawn(**other), folder, steps=8)
    assert snapshot(folder) == before


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("constant", "source_fingerprint="),
        ("tiny_bf16", "this stream has precision='[^']*bfloat16"),
    ],
)
def test_another_model_or_precision_is_refused(host, folder, model, message):
    with host.client() as client:
        photos = client.upload(pixels(5, 3, 16, 16))
        record(client.batches(photos, batch_size=2, seed=0, source="tiny"), folder, steps=2)
        with pytest.raises(InvalidInput, match=f"another run: .*{message}"):
            record(client.batches(photos, batch_size=2, seed=0, source=model), folder, steps=2)


def test_a_finished_loader_is_compared_to_its_last_batch(client, folder):
    items = ITEMS * 6
    record(client.prepare_each(items, **SETTINGS), folder)
    before = snapshot(folder)
    record(client.prepare_each(items, **SETTINGS), folder)
    with pytest.raises(InvalidInput, match="another run: batch 47 differs in images"):
        record(client.prepare_each([*items[:-1], ITEMS[0]], **SETTINGS), folder)
    with pytest.raises(InvalidInput, match="loader_length=48, this stream has loader_length=8"):
        record(client.prepare_each(ITEMS, **SETTINGS), folder)
    assert snapshot(folder) == before


def test_one_other_photo_is_found_in_an_unfinished_loader(client, folder):
    interrupted(client.prepare_each(ITEMS, **SETTINGS), folder, 50, 60)
    other = client.prepare_each([*ITEMS[:-1], ITEMS[0]], **SETTINGS)
    with pytest.raises(InvalidInput, match="another run: batch 7 differs in images"):
        record(other, folder, steps=60, keep=ids_of)


def test_another_keep_is_refused(drawn, folder):
    record(drawn(steps=6), folder, keep=lambda batch: {"weight": 1})
    with pytest.raises(InvalidInput, match="keep=True, this stream has keep=False"):
        record(drawn(steps=6), folder)
    with pytest.raises(InvalidInput, match="batch 5 differs in item"):
        record(drawn(steps=6), folder, keep=lambda batch: {"weight": 1 + batch.step // 5})


def test_a_second_recorder_is_refused_from_any_process_or_thread(server, drawn, tmp_path):
    with recorder(server, "batches", tmp_path / "theirs", 10**4) as process:
        wait_for_parts(tmp_path / "theirs", 1)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(Error, match="another recorder is writing to"):
            record(drawn(), tmp_path / "theirs", steps=1)

    def try_from_a_thread(batch):
        with ThreadPoolExecutor() as pool, pytest.raises(Error, match="another recorder"):
            pool.submit(record, drawn(), tmp_path / "mine", steps=1).result()
        return {}

    record(drawn(), tmp_path / "mine", steps=2, keep=try_from_a_thread)


def test_batches_that_end_early_leave_the_recording_unfinished(drawn, folder):
    with pytest.raises(InvalidInput, match="steps is 9, but the batches ended after 6"):
        record(drawn(steps=6), folder, steps=9)
    with pytest.raises(InvalidInput, match="unfinished"):
        replay(folder)
    record(drawn(steps=6), folder)
    assert_same(replay(folder), drawn(steps=6))


def test_bad_arguments_are_named_and_harm_nothing(client, drawn, folder, tmp_path):
    (photo := tmp_path / "a.png").write_bytes(b"mine")
    for batches, place, options, message in (
        (drawn(), folder, {}, "the stream is endless"),
        (drawn(), folder, {"steps": 0}, "steps is 0"),
        (drawn(), folder, {"steps": 1, "keep": ["id"]}, "keep is a list"),
        (next(drawn()), folder, {}, "batches is a Batch"),
        (ITEMS, folder, {}, "batch 0 is a ndarray; .* wrap a loader in client.prepare_each"),
        (client.prepare_each([], **SETTINGS), folder, {"steps": 3}, "no batch to record"),
        (drawn(steps=1), None, {}, "folder is None"),
        (drawn(steps=1), tmp_path, {}, "holds 'a.png' and no recording"),
        (drawn(steps=1), photo, {}, "cannot write to .*a.png: File exists"),
    ):
        with pytest.raises(Error, match=message):
            record(batches, place, **options)
    assert photo.read_bytes() == b"mine"


def test_another_photo_is_found_late_in_a_long_epoch(client, folder):
    items = ITEMS * 6
    interrupted(client.prepare_each(items, **SETTINGS), folder, 150, 160)
    other = client.prepare_each([*items[:-1], ITEMS[0]], **SETTINGS)
    with pytest.raises(InvalidInput, match="another run: batch 47 differs in images"):
        record(other, folder, steps=160, keep=ids_of)


class RandomCrops(Numbered):
    def __getitem__(self, index):
        return {"id": index, "pixels": torch.randint(256, (3, 4, 4), dtype=torch.uint8)}


@pytest.mark.parametrize(
    ("workers", "skips_ahead"),
    [({}, True), ({"num_workers": 1, "persistent_workers": True}, False)],
)
def test_random_crops_go_on_as_in_an_unbroken_run(client, tmp_path, workers, skips_ahead):
    def stream():
        torch.manual_seed(0)
        loader = DataLoader(RandomCrops(20), 3, shuffle=True, **workers)
        return client.prepare_each(loader, arguments=images_of, **SETTINGS)

    with stream() as whole:
        record(whole, tmp_path / "whole", steps=60, keep=ids_of)
    with stream() as cut:
        interrupted(cut, tmp_path / "cut", 52, 60)
    with stream() as again:
        record(again, tmp_path / "cut", steps=60, keep=ids_of)
    assert_same(replay(tmp_path / "cut"), replay(tmp_path / "whole"))
    assert (again.stats.batches < 60) == skips_ahead


@pytest.mark.parametrize("kind", ["batches", "prepare_each"])
def test_a_recording_cut_inside_a_block_goes_on_with_the_live_bits(host, folder, kind):
    """This model's output depends on the size of a sample's block, and on its row there."""
    photos = pixels(21, 3, 8, 8)
    with host.client() as client:

        def stream():
            settings = {"seed": 0, "source": "ahead"}
            if kind == "batches":
                return client.batches(client.upload(photos), batch_size=1, **settings)
            return client.prepare_each(list(photos[:, None]), **settings)

        cut = stream()
        fetch = cut._batch_at if kind == "batches" else cut._fetch

        def fetch_until_ctrl_c(*step):
            if cut.stats.batches == 69:
                raise KeyboardInterrupt
            return fetch(*step)

        cut._batch_at = cut._fetch = fetch_until_ctrl_c
        with pytest.raises(KeyboardInterrupt):
            record(cut, folder, steps=75)
        record(again := stream(), folder, steps=75)
        assert again.stats.batches < 75
        live = stream()
        endless = (batch for _ in range(4) for batch in live)
        assert_same(replay(folder), (next(endless) for _ in range(75)))


def test_a_sampler_is_told_each_epoch_also_after_skipping_ahead(client, folder):
    def stream():
        return client.prepare_each(split(6, 0, 1, 2), arguments=images_of, **SETTINGS)

    interrupted(stream(), folder, 40, 48)
    record(stream(), folder, steps=48, keep=ids_of)
    assert ids(replay(folder)) == ids(train(stream(), epochs=16))


def test_a_finished_loader_with_another_seed_of_its_own_is_refused(client, folder):
    def stream(seed):
        generator = torch.Generator().manual_seed(seed)
        loader = DataLoader(Numbered(20), 3, shuffle=True, generator=generator)
        return client.prepare_each(loader, arguments=images_of, **SETTINGS)

    record(first := stream(0), folder)
    record(first, folder)
    record(stream(0), folder)
    with pytest.raises(InvalidInput, match="another run: batch 0 differs in images"):
        record(stream(1), folder)
