"""Saving and loading the state of prepare_each."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from ddpm_prep import InvalidInput, Schedule
from tests.support.harness import pixels
from tests.support.loaders import (
    ITEMS,
    SETTINGS,
    Numbered,
    ids,
    noises,
    shuffled,
    split,
    stored,
    trace,
    train,
)


@pytest.mark.parametrize("stop", [1, 4, 6])
@pytest.mark.parametrize(("world_size", "batch_size"), [(2, 3), (3, 2), (1, 3), (2, 1)])
def test_three_epochs_on_two_ranks_with_a_resume(numbered, stop, world_size, batch_size):
    def ranks(world_size, batch_size):
        return [
            numbered(split(14, r, world_size, batch_size), rank=r, world_size=world_size)
            for r in range(world_size)
        ]

    first, second = ranks(2, 3), ranks(world_size, batch_size)
    before = [train(stream, stop=stop) for stream in first]
    for stream in second:
        stream.load_state_dict(stored(first[0]))
    after = [train(stream) for stream in second]

    batches = list(itertools.chain(*before, *after))
    assert len(set(noises(batches))) == len(ids(batches))
    expected = list(range(14)) * 3
    if world_size == 3:  # DistributedSampler pads each epoch to 15 with its first image.
        for epoch in range(stop // 3, 3):
            sampler = DistributedSampler(Numbered(14), 1, 0)
            sampler.set_epoch(epoch)
            expected.append(next(iter(sampler)))
    assert sorted(ids(batches)) == sorted(expected)
    if (world_size, batch_size) == (2, 3):
        for rank, stream in enumerate(ranks(2, 3)):
            assert trace(before[rank] + after[rank]) == trace(train(stream))


def test_ranks_with_items_of_different_sizes_resume_from_one_state(each):
    items = [pixels(size, 3, 4, 4) for size in (1, 1, 4, 2)]
    leader, peer = each(items[::-1], rank=0, world_size=2), each(items, rank=1, world_size=2)
    train(leader, stop=2)
    peer.load_state_dict(stored(leader))
    assert [len(batch) for batch in peer] == [4, 2]


def test_a_rank_that_consumes_more_refuses_another_ranks_state(each):
    leader, peer = each(ITEMS[:3], rank=0, world_size=2), each(ITEMS[:4], rank=1, world_size=2)
    list(leader), list(peer)
    with pytest.raises(InvalidInput, match=r"from rank 0.*a state on each rank"):
        peer.load_state_dict(stored(leader))


class Buckets:
    """A batch sampler that shuffles with whatever it is given."""

    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        order = list(range(10))
        self.generator.shuffle(order)
        return iter([order[:4], order[4:6], order[6:9], order[9:]])


LOADERS = {
    "shuffle": shuffled,
    "generator": lambda: shuffled(generator=torch.Generator().manual_seed(random.getrandbits(9))),
    "workers": lambda: shuffled(num_workers=1),
    "persistent": lambda: shuffled(num_workers=1, persistent_workers=True),
    "python": lambda: DataLoader(Numbered(10), batch_sampler=Buckets(random)),
    "numpy": lambda: DataLoader(Numbered(10), batch_sampler=Buckets(np.random)),
    "own python": lambda: DataLoader(Numbered(10), batch_sampler=Buckets(random.Random())),
    "own numpy": lambda: DataLoader(Numbered(10), batch_sampler=Buckets(np.random.default_rng())),
    "torchdata": lambda: shuffled(StatefulDataLoader),
    "torchdata workers": lambda: shuffled(StatefulDataLoader, num_workers=1),
}


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("stop", [1, 6])
def test_a_shuffled_epoch_resumes_in_its_order(numbered, name, stop):
    first = numbered(LOADERS[name]())
    for _ in range(stop // 4):
        list(first)
    loop = iter(first)
    head = list(itertools.islice(loop, stop % 4))
    state, rest = first.state_dict(), list(loop)
    assert sorted(ids(head + rest)) == list(range(10))
    for resumed in numbered(LOADERS[name]()), first:
        resumed.load_state_dict(state)
        assert trace(resumed) == trace(rest)


@pytest.mark.parametrize("name", ["generator", "own numpy", "torchdata"])
@pytest.mark.parametrize("loop_has_ended", [False, True])
def test_a_resume_at_the_end_of_an_epoch_neither_skips_nor_repeats_one(
    numbered, name, loop_has_ended
):
    first, resumed = numbered(LOADERS[name]()), numbered(LOADERS[name]())
    loop = iter(first)
    list(itertools.islice(loop, 4 + loop_has_ended))
    resumed.load_state_dict(first.state_dict())
    assert resumed.epoch == loop_has_ended
    assert list(loop) == list(loop) == []
    assert trace(train(resumed)) == trace(train(first))


def test_a_stateful_loader_resumes_without_reading_what_was_consumed(numbered):
    first, dataset = numbered(StatefulDataLoader(Numbered(10), 2)), Numbered(10)
    train(first, stop=2)
    resumed = numbered(StatefulDataLoader(dataset, 2))
    resumed.load_state_dict(first.state_dict())
    assert ids(resumed) == dataset.read == [4, 5, 6, 7, 8, 9]


def test_an_iterator_loses_nothing_to_break_and_resumes_when_made_anew(each):
    stream, resumed = each(iter(ITEMS)), each(iter(ITEMS))
    head = train(stream, stop=3)
    with pytest.raises(InvalidInput, match="iterator that has been advanced"):
        stream.load_state_dict(stored(stream))
    resumed.load_state_dict(stored(stream))
    expected = [batch.x_t.tobytes() for batch in each(ITEMS)]
    for rest in stream, resumed:
        assert [batch.x_t.tobytes() for batch in [*head, *rest]] == expected


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"batch_size": 8},
        {"schedule": Schedule.linear(num_timesteps=500)},
        {"timestep_weights": np.arange(1000)},
    ],
)
def test_a_state_of_another_stream_is_refused(each, change):
    with pytest.raises(InvalidInput, match=f"this stream has {next(iter(change))}="):
        each(ITEMS, **change).load_state_dict(stored(each(ITEMS)))


def test_each_kind_of_stream_refuses_the_others_state(client, each):
    streams = each(ITEMS), client.batches(client.upload(ITEMS[0]), batch_size=1, **SETTINGS)
    for one, other in itertools.permutations(streams):
        with pytest.raises(InvalidInput, match=r"the state is from '\w+', this stream is from"):
            one.load_state_dict(other.state_dict())


def test_a_loader_that_ends_before_the_saved_place_is_refused(each):
    first, shorter = each(iter(ITEMS)), each(iter(ITEMS[:2]))
    train(first, stop=4)
    shorter.load_state_dict(stored(first))
    with pytest.raises(InvalidInput, match=r"4 items into its epoch.*ended after 2"):
        next(iter(shorter))
