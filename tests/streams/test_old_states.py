"""States of format 2, as e768c67 wrote them. Users have stored such states, so they must load.

format_2_states.json.gz holds each state, and the batches that came after it in that release. It
must never be written again by a later one. States of format 1 are in test_streams.py.
"""

import gzip
import hashlib
import json
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.support.harness import pixels
from tests.support.loaders import (
    SETTINGS,
    Numbered,
    Reshuffled,
    Streamed,
    counted,
    ids,
    seed_everything,
    shuffled,
    split,
    stored,
    train,
)

STATES = Path(__file__).with_name("format_2_states.json.gz")

# Each loader, with the step at which it was saved and the epochs over which it is then compared.
LOADERS = {
    "shuffle": (shuffled, 6, 2),
    "generator": (lambda: shuffled(generator=torch.Generator().manual_seed(5)), 6, 3),
    "last item": (lambda: shuffled(generator=torch.Generator().manual_seed(5)), 4, 3),
    "persistent workers": (lambda: shuffled(num_workers=1, persistent_workers=True), 6, 2),
    "set_epoch": (lambda: split(10, 0, 1, 3), 5, 3),
    "iterable": (lambda: DataLoader(Streamed(11), 2), 8, 2),
    "torchdata": (counted, 5, 3),
    "torchdata, last item": (counted, 4, 3),
    "torchdata, own sampler": (
        lambda: StatefulDataLoader(Numbered(6), batch_sampler=[[4, 1], [0, 5], [2, 3]]),
        4,
        3,
    ),
}


def digests(batches):
    return [[batch.step, hashlib.sha256(batch.x_t.numpy()).hexdigest()] for batch in batches]


@pytest.fixture(scope="module")
def old():
    saved = json.loads(gzip.decompress(STATES.read_bytes()))
    assert {each["state"]["format_version"] for each in saved.values()} == {2}
    return saved


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_goes_on_as_it_did_in_that_release(numbered, old, name):
    make, stop, epochs = LOADERS[name]
    seed_everything(99)
    first, second, third = (numbered(make()) for _ in range(3))
    first.load_state_dict(old[name]["state"])
    second.load_state_dict(stored(first))  # saved again before any batch,
    batches = train(second, epochs, stop=stop + 1)
    third.load_state_dict(stored(second))  # and again after one
    assert stored(first)["format_version"] == 3
    assert digests(batches + train(third, epochs)) == old[name]["rest"]


def test_an_image_set_goes_on_as_it_did_in_that_release(client, old):
    photos = client.upload(torch.from_numpy(pixels(5, 3, 4, 4)))
    stream = client.batches(photos, batch_size=2, steps=6, flip=True, **SETTINGS)
    stream.load_state_dict(old["batches"]["state"])
    assert digests(stream) == old["batches"]["rest"]


@pytest.mark.parametrize("world_size", [1, 4])
def test_a_state_of_two_ranks_loads_on_another_number(numbered, old, world_size):
    seen = old["two ranks"]["seen"]
    for rank in range(world_size):
        stream = numbered(split(16, rank, world_size, 3), rank=rank, world_size=world_size)
        stream.load_state_dict(old["two ranks"]["state"])
        seen = seen + ids(stream)
    assert sorted(seen) == list(range(16))


def test_an_order_that_cannot_be_found_again_loses_no_sample(numbered, old):
    stream = numbered(DataLoader(Numbered(12), batch_sampler=Reshuffled(12)))
    stream.load_state_dict(old["reshuffled"]["state"])
    with pytest.warns(UserWarning, match="cannot resume epoch 1 exactly.*0 of the 2 items"):
        batches = list(stream)
    assert sorted(ids(batches)) == list(range(12))
    assert batches[0].step == 8
