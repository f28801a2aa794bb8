"""A replay is a stream like the other two: its state, its ranks and its frameworks."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from ddpm_prep import Error, InvalidInput, concatenate, record, replay
from tests.streams.test_frameworks import Module, fit
from tests.support.harness import ROOT, pixels, run, run_python, torchrun, wait_until
from tests.support.loaders import ITEMS, SETTINGS, stored, trace
from tests.support.recordings import assert_same

PHOTOS = torch.from_numpy(pixels(5, 3, 20, 20))


@pytest.fixture
def recording(drawn, folder, short_parts):
    record(drawn(PHOTOS, batch_size=4, steps=8), folder)
    return folder


def test_it_has_a_length_stats_and_a_state(recording):
    stream = replay(recording)
    whole = [next(stream) for _ in range(5)]
    assert (len(stream), stream.stats.batches) == (3, 5)
    assert 0 < stream.stats.seconds_waiting < stream.stats.seconds_in_next
    (resumed := replay(recording)).load_state_dict(stored(stream))
    assert_same(resumed, rest := list(stream))
    assert [batch.step for batch in whole + rest] == list(range(8))
    assert (len(stream), list(stream)) == (0, [])


def test_a_state_fits_the_same_run_recorded_again_and_no_other(drawn, recording, tmp_path):
    state = replay(recording).state_dict()
    for seed in 0, 1:
        record(drawn(PHOTOS, batch_size=4, steps=8, seed=seed), tmp_path / str(seed))
    replay(tmp_path / "0").load_state_dict(state)
    with pytest.raises(InvalidInput, match="the state has recording="):
        replay(tmp_path / "1").load_state_dict(state)
    with pytest.raises(InvalidInput, match="the state is from 'replay'"):
        drawn().load_state_dict(state)


def test_ranks_get_the_rows_that_live_ranks_get(drawn, recording, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        assert_same(replay(recording), drawn(PHOTOS, batch_size=2, steps=8))
    thirds = [replay(recording, rank=rank, world_size=3) for rank in range(3)]
    assert_same(map(concatenate, zip(*thirds, strict=True)), replay(recording, world_size=1))


def test_a_split_that_would_lose_or_lack_rows_is_refused(client, drawn, tmp_path):
    record(client.prepare_each([ITEMS[0], ITEMS[1][:1]], **SETTINGS), tmp_path / "short")
    with pytest.raises(InvalidInput, match="a batch of 1 samples, which 2 ranks cannot split"):
        next(replay(tmp_path / "short", rank=0, world_size=2))
    record(drawn(rank=1, world_size=2, steps=2), tmp_path / "share")
    with pytest.raises(InvalidInput, match="only the share of rank 1 of 2"):
        next(replay(tmp_path / "share", rank=1, world_size=2))
    assert_same(replay(tmp_path / "share"), drawn(rank=1, world_size=2, steps=2))


def test_a_replay_made_before_the_ranks_exist_is_refused(recording, monkeypatch):
    stream = replay(recording)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(Error, match="before the 2 ranks existed"):
        next(stream)


def test_threads_share_it_and_closing_or_dropping_it_ends_its_thread(recording):
    before = set(threading.enumerate())
    dropped, closed = replay(recording), replay(recording)
    with ThreadPoolExecutor(3) as pool:
        taken = pool.map(list, [dropped] * 3)
        assert sorted(batch.step for batches in taken for batch in batches) == list(range(8))
    next(closed)
    readers = [t for t in set(threading.enumerate()) - before if t.name == "ddpm-prep replay"]
    assert len(readers) == 2
    closed.close()
    del dropped
    wait_until(lambda: not any(thread.is_alive() for thread in readers))
    with pytest.raises(Error, match="the stream is closed"):
        next(closed)


def test_it_needs_only_the_base_install(recording):
    code = """
import sys
sys.modules |= dict.fromkeys(["torch", "numba", "diffusers", "cachetools", "PIL", "fcntl"])
import ddpm_prep
print([type(batch.reconstruct(batch.target)).__name__ for batch in ddpm_prep.replay(sys.argv[1])])
"""
    result = run_python(code, recording)
    assert result.stdout.strip() == str(["ndarray"] * 8), result.stderr


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_trains_from_it_and_resumes_at_the_next_batch(recording, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    expected = trace(fit(replay(recording), callbacks=[saver], max_epochs=1).model.seen)
    assert expected == trace(replay(recording))
    for step in 1, 5:
        resumed = fit(replay(recording), tmp_path / f"step={step}.ckpt", max_epochs=1)
        assert trace(resumed.model.seen) == expected[step:]


def test_a_new_replay_for_each_of_lightnings_epochs_goes_on(recording):
    class Reloading(Module):
        def train_dataloader(self):
            return replay(recording)

    limits = {"max_epochs": 3, "limit_train_batches": 2, "reload_dataloaders_every_n_epochs": 1}
    assert trace(fit(None, module=Reloading, **limits).model.seen) == trace(replay(recording))[:6]


@pytest.mark.slow
def test_two_accelerate_ranks_under_torchrun_resume_from_one_checkpoint(recording, tmp_path):
    code = """
import json, sys
from accelerate import Accelerator
import ddpm_prep

recording, folder, seen = sys.argv[1], sys.argv[2], []
for resumes in False, True:
    accelerator = Accelerator(cpu=True)
    stream = accelerator.prepare(ddpm_prep.replay(recording, device=accelerator.device))
    accelerator.register_for_checkpointing(stream)
    if resumes:
        accelerator.load_state(folder)
    for batch in stream:
        seen.append(batch.timesteps.tolist())
        if batch.step == 2:
            accelerator.save_state(folder)
            accelerator.wait_for_everyone()
            break
with open(f"{folder}/{accelerator.process_index}.json", "w") as file:
    json.dump(seen, file)
accelerator.end_training()
"""
    (tmp_path / "train.py").write_text(code)
    result = run([*torchrun(), tmp_path / "train.py", recording, tmp_path], cwd=ROOT)
    assert result.returncode == 0, result.stderr
    left, right = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    joined = [first + second for first, second in zip(left, right, strict=True)]
    assert joined == [batch.timesteps.tolist() for batch in replay(recording)]
