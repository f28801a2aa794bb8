"""Recordings of format 1, which every release must open. Never write them again."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np

from ddpm_prep import Schedule, record, replay
from ddpm_prep._recordings.summary import summarise
from tests.support.recordings import assert_same, contents

KEPT = Path(__file__).parent / "version_1"


def image_set_stream(client):
    images = (np.arange(2 * 3 * 20 * 20) * 7 % 251).astype(np.uint8).reshape(2, 3, 20, 20)
    schedule = Schedule.linear(num_timesteps=200)
    return client.batches(client.upload(images), batch_size=1, seed=3, flip=True, schedule=schedule)


def digests(batch):
    """A short checksum of each tensor that the batch has."""
    tensors = {name: found for name, found in contents(batch).items() if name != "form"}
    return {
        name: hashlib.sha256(repr(found[1:]).encode()).hexdigest()[:12]
        for name, found in sorted(tensors.items())
        if isinstance(found, tuple)
    }


def test_every_kind_of_step_has_the_bits_that_were_live():
    """A pipeline's step, a flow in bfloat16, v-prediction in float64, and one with no schedule."""
    batches = list(replay(KEPT / "mixed"))
    assert list(map(digests, batches)) == json.loads((KEPT / "mixed.json").read_text())
    assert [batch.step for batch in batches] == [0, 1, 2, None]
    assert [batch.schedule for batch in batches[1:]] == [
        Schedule.flow(shift=3),
        Schedule.from_betas([0.125, 0.25, 0.5], prediction_type="v_prediction"),
        None,
    ]
    item = batches[0].item
    assert (item["names"], item["weight"], item["ids"].tolist()) == (["a", "é"], 0.5, [1, 2])
    assert summarise(KEPT / "mixed")["status"] == "whole"


def test_a_saved_state_of_a_replay_loads():
    stream = replay(KEPT / "image_set")
    stream.load_state_dict(json.loads((KEPT / "image_set.json").read_text()))
    assert [batch.step for batch in stream] == [2]


def test_todays_stream_goes_on_with_it(client, folder):
    record(image_set_stream(client), shutil.copytree(KEPT / "image_set", folder), steps=5)
    live = image_set_stream(client)
    assert_same(replay(folder), (next(live) for _ in range(5)))
    assert all((folder / "parts" / part.name).exists() for part in KEPT.glob("image_set/parts/*"))
