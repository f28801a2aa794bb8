"""A resumed loader gives the samples that were not seen, however it shuffles, with new noise."""

import itertools
import random
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from ddpm_prep import InvalidInput
from tests.support.loaders import (
    ITEMS,
    Numbered,
    Reshuffled,
    Streamed,
    counted,
    ids,
    noises,
    seed_everything,
    split,
    stored,
    trace,
    train,
)

# A resume that is not exact says so, and a test that expects one catches the warning.
pytestmark = pytest.mark.filterwarnings("error:ddpm-prep cannot resume")

Crop = namedtuple("Crop", "index size")


class Shuffler:
    """A sampler with the order that `draw(count, how many epochs it has begun)` gives."""

    def __init__(self, count, draw):
        self.count, self.draw, self.epochs = count, draw, 0

    def __len__(self):
        return self.count

    def __iter__(self):
        self.epochs += 1
        return iter(self.draw(self.count, self.epochs))


class ByTuple(Numbered):
    def __getitem__(self, index):
        assert isinstance(index, tuple)
        return super().__getitem__(index[0])


def lazily(count, _):
    """It draws each index when asked, from the generator that the trainer also uses."""
    left = list(range(count))
    while left:
        yield left.pop(random.randrange(len(left)))


def from_the_system(count, _):
    return random.SystemRandom().sample(range(count), count)


def sampled(draw, dataset=Numbered, kind=DataLoader):
    return lambda n, size: kind(dataset(n), size, sampler=Shuffler(n, draw))


def reshuffled(kind=DataLoader, **options):
    return lambda n, size: kind(Numbered(n), batch_sampler=Reshuffled(n, size), **options)


def whole_batches(n, size):
    class ByList(Numbered):
        def __getitem__(self, indices):
            return data.default_collate([Numbered(n)[index] for index in indices])

    return DataLoader(ByList(n), None, sampler=Reshuffled(n, size))


EXACT = {
    "in order": lambda n, size: DataLoader(Numbered(n), size),
    "shuffle": lambda n, size: DataLoader(Numbered(n), size, shuffle=True),
    "weighted": lambda n, size: DataLoader(
        Numbered(n), size, sampler=data.WeightedRandomSampler(range(1, n + 1), n, False)
    ),
    "set_epoch": lambda n, size: split(n, 0, 1, size),
    "numpy's": sampled(lambda n, _: np.random.permutation(n)),
    "torch's, at once": sampled(lambda n, _: torch.randperm(n).tolist()),
    "own count of epochs": sampled(lambda n, epoch: random.Random(epoch).sample(range(n), n)),
    "the system's": sampled(from_the_system),
    "lazy": sampled(lazily),
    "tuples": sampled(lambda n, _: [(i, 64) for i in from_the_system(n, _)], ByTuple),
    "objects": sampled(lambda n, _: [Crop(i, 64) for i in random.sample(range(n), n)], ByTuple),
    "reshuffled": reshuffled(),
    "whole batches": whole_batches,
    "workers": reshuffled(num_workers=2, in_order=False),
    "persistent workers": reshuffled(num_workers=1, persistent_workers=True),
    "torchdata": lambda n, size: StatefulDataLoader(Numbered(n), size, shuffle=True),
    "torchdata, counted": lambda n, _: counted(n),
    "torchdata, reshuffled": reshuffled(StatefulDataLoader),
    "torchdata, own sampler": sampled(from_the_system, kind=StatefulDataLoader),
    "iterable": lambda n, size: DataLoader(Streamed(n), size),
    "iterable in workers": lambda n, size: DataLoader(Streamed(n), size, num_workers=2),
    "list": lambda n, size: list(DataLoader(Numbered(n), size)),
}


class Unrepeatable:
    def __init__(self, count, size):
        self.loader = sampled(from_the_system)(count, size)

    def __iter__(self):
        return iter(self.loader)


INEXACT = {
    "iterable in persistent workers": lambda n, size: DataLoader(
        Streamed(n), size, num_workers=1, persistent_workers=True
    ),
    "unrepeatable iterable": Unrepeatable,
}


def run_with_resumes(numbered, make, draws, epochs=3):
    """The batches of each epoch, in a run that is stopped at random and made anew each time."""
    by_epoch, state = [[] for _ in range(epochs)], None
    while True:
        seed_everything(draws.randrange(2**32))
        stream, items_left = numbered(make()), draws.randint(1, 6)
        if state:
            stream.load_state_dict(state)
        for epoch in range(stream.epoch, epochs):
            if hasattr(getattr(stream, "sampler", None), "set_epoch"):
                stream.sampler.set_epoch(epoch)
            for batch in stream:
                by_epoch[epoch].append(batch)
                random.random(), np.random.rand(), torch.rand(1)  # as a training step may
                if not (items_left := items_left - 1):
                    break
            if not items_left or draws.random() < 0.3:
                break
        else:
            return by_epoch
        state = stream.state_dict() if stream.state_dict()["loader"] else stored(stream)
        stream.close()


@pytest.mark.parametrize("name", EXACT)
def test_a_run_stopped_at_random_sees_each_sample_once_an_epoch_and_no_noise_twice(numbered, name):
    draws = random.Random(name)
    for _ in range(1 if "workers" in name else 3):
        count, size = draws.randint(5, 13), draws.randint(1, 4)
        epochs = run_with_resumes(numbered, lambda: EXACT[name](count, size), draws)  # noqa: B023
        assert [sorted(ids(epoch)) for epoch in epochs] == [list(range(count))] * 3
        batches = list(itertools.chain(*epochs))
        assert [batch.step for batch in batches] == list(range(len(batches)))
        assert len(set(noises(batches))) == 3 * count


@pytest.mark.parametrize("name", INEXACT)
def test_an_order_that_cannot_be_repeated_loses_no_sample_and_repeats_no_noise(numbered, name):
    first, resumed = numbered(INEXACT[name](11, 2)), numbered(INEXACT[name](11, 2))
    before = train(first, stop=6 + 3)
    resumed.load_state_dict(stored(first))
    with pytest.warns(UserWarning, match="cannot resume epoch 1 exactly"):
        after = list(resumed)
    assert set(ids(before[6:] + after)) == set(range(11))
    assert len(set(noises(before + after))) == len(ids(before + after))


def test_a_sampler_that_reshuffles_its_own_list_resumes_in_the_same_order(numbered):
    first, resumed = numbered(reshuffled()(12, 2)), numbered(reshuffled()(12, 2))
    list(first)
    loop = iter(first)
    next(loop), next(loop)
    resumed.load_state_dict(stored(first))
    assert trace(resumed) == trace(loop)


def test_smaller_batches_after_a_resume_keep_to_their_buckets(numbered):
    first, resumed = numbered(reshuffled()(24, 4)), numbered(reshuffled()(24, 3))
    before = train(first, stop=6 + 2)[6:]
    resumed.load_state_dict(stored(first))
    after = list(resumed)
    assert sorted(ids(before + after)) == list(range(24))
    assert all(len(batch) <= 3 and len({i % 2 for i in ids([batch])}) == 1 for batch in after)


def test_an_endless_sampler_goes_on_where_it_was(numbered):
    class Endless:
        def __iter__(self):
            draws = random.Random(random.random())
            return (draws.randrange(9) for _ in itertools.count())

    first, resumed = (numbered(DataLoader(Numbered(9), 2, sampler=Endless())) for _ in range(2))
    loop = iter(first)
    list(itertools.islice(loop, 300))
    resumed.load_state_dict(stored(first))
    assert trace(itertools.islice(resumed, 5)) == trace(itertools.islice(loop, 5))


def test_a_generator_that_draws_its_crops_resumes_again_and_again(numbered):
    def crops():
        for index in range(9):
            yield {"id": torch.tensor([index]), "pixels": ITEMS[0] + random.randrange(256)}

    state, batches = None, []
    for stop in 2, 4, 7, None:
        stream = numbered(crops())
        if state:
            stream.load_state_dict(state)
        batches += train(stream, 1, stop)
        state = stored(stream)
    assert ids(batches) == list(range(9))


def test_what_workers_draw_for_a_sample_is_as_in_an_unbroken_run(numbered):
    class Cropped(Numbered):
        def __getitem__(self, index):
            return super().__getitem__(random.randrange(256))

    first, resumed = (numbered(DataLoader(Cropped(8), 2, num_workers=1)) for _ in range(2))
    loop = iter(first)
    next(loop)
    resumed.load_state_dict(stored(first))
    assert trace(resumed) == trace(loop)


def test_a_dataset_that_has_grown_loses_no_sample(numbered):
    first, resumed = (numbered(EXACT["shuffle"](count, 2)) for count in (8, 12))
    train(first, stop=2)
    resumed.load_state_dict(stored(first))
    with pytest.warns(UserWarning, match="the dataset changed"):
        assert sorted(ids(resumed)) == list(range(12))


@pytest.mark.parametrize(
    "options", [{}, {"use_stateful_dataloader": True}, {"split_batches": True}]
)
@pytest.mark.parametrize(("saved_on", "resumed_on"), [(2, 1), (1, 2), (2, 2)])
def test_accelerates_shuffle_resumes_on_any_number_of_ranks(
    numbered, prepared, saved_on, resumed_on, options
):
    def ranks(world_size, seed):
        for rank in range(world_size):
            torch.manual_seed(seed)
            loader = DataLoader(Numbered(12), 2, shuffle=True)
            loader = prepared(loader, rank, world_size, **options)
            yield numbered(loader, rank=rank, world_size=world_size)

    first, batches = [], []
    for stream in ranks(saved_on, seed=0):
        batches += train(stream, stop=2)
        first.append(stream)
    for stream in ranks(resumed_on, seed=1):
        stream.load_state_dict(stored(first[0]))
        batches += stream
    assert sorted(ids(batches)) == list(range(12))
    assert len(set(noises(batches))) == 12


def test_one_ranks_shuffle_resumes_twice_under_a_distributed_sampler(numbered):
    first = numbered(EXACT["shuffle"](20, 2))
    batches, state = train(first, stop=2), stored(first)
    for world_size, stop in (2, 3), (3, None):
        for rank in reversed(range(world_size)):
            stream = numbered(split(20, rank, world_size, 2), rank=rank, world_size=world_size)
            stream.load_state_dict(state)
            batches += train(stream, 1, stop)
        state = stored(stream)
    assert sorted(ids(batches)) == list(range(20))


def test_another_ranks_state_serves_a_sampler_only_if_it_repeats_its_order(numbered):
    def rank(number, draw):
        loader = sampled(lambda n, epoch: draw(2 * n, epoch)[number::2])(8, 2)
        return numbered(loader, rank=number, world_size=2)

    def steady(count, _):
        return random.Random(0).sample(range(count), count)

    leader, peer = rank(0, steady), rank(1, steady)
    train(leader, stop=1)
    peer.load_state_dict(stored(leader))
    assert ids(peer) == steady(16, 0)[1::2][2:]

    peer = rank(1, from_the_system)
    peer.load_state_dict(stored(leader))
    with pytest.warns(UserWarning, match="did not repeat its order"):
        assert len(list(peer)) == 4


@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize("is_seeded_alike", [False, True])
def test_a_rank_takes_over_only_the_generators_that_were_seeded_like_its_own(
    numbered, own_generator, is_seeded_alike
):
    def rank(number):
        seed = 0 if is_seeded_alike else number
        torch.manual_seed(0 if own_generator else seed)
        generator = torch.Generator().manual_seed(seed) if own_generator else None
        loader = DataLoader(Numbered(12), 2, shuffle=True, generator=generator)
        return numbered(loader, rank=number, world_size=2)

    leader = rank(0)
    loop = iter(leader)
    next(loop)
    state, rest, next_epoch = stored(leader), ids(loop), ids(leader)
    peer = rank(1)
    peer.load_state_dict(state)
    if is_seeded_alike:
        assert ids(peer) == rest
    else:
        with pytest.warns(UserWarning, match="cannot resume epoch 0 exactly"):
            assert sorted(ids(peer)) == list(range(12))
        assert ids(peer) != next_epoch


def test_a_rank_that_may_have_got_further_refuses_another_ranks_state(each):
    leader, peer = (each(iter(ITEMS), rank=rank, world_size=2) for rank in (0, 1))
    train(leader, stop=2)
    with pytest.raises(InvalidInput, match="a state on each rank"):
        peer.load_state_dict(stored(leader))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("moment", "lengths"), [("last item", [0, 4, 4]), ("loop ended", [4, 4]), ("break", [4, 4])]
)
def test_torchdatas_distributed_sampler_resumes_between_epochs(numbered, workers, moment, lengths):
    first, resumed = (numbered(counted(num_workers=workers)) for _ in range(2))
    list(itertools.islice(first, {"last item": 4, "loop ended": 5, "break": 1}[moment]))
    if moment == "break":
        iter(first)
    resumed.load_state_dict(first.state_dict())
    assert [len(list(resumed)) for _ in range(resumed.epoch, 3)] == lengths


@pytest.mark.parametrize("change", [{"stage": "soon"}, {"order": None}, {"items": -1}])
def test_a_damaged_position_is_refused_and_the_stream_goes_on(numbered, change):
    stream = numbered(EXACT["in order"](6, 2))
    loop = iter(stream)
    next(loop)
    with pytest.raises(InvalidInput, match=f"the state's {next(iter(change))}"):
        stream.load_state_dict(stored(stream) | change)
    assert ids(loop) == [2, 3, 4, 5]
