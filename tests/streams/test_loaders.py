"""prepare_each on plain iterables, torch's DataLoader and torchdata's."""

import itertools
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

from ddpm_prep import Error, InvalidInput, Unavailable
from tests.support.harness import Server, free_port, normal, pixels
from tests.support.loaders import (
    ITEMS,
    SETTINGS,
    Numbered,
    ids,
    images_of,
    noises,
    shuffled,
    stored,
    trace,
    train,
)


@pytest.mark.parametrize(("rank", "batch_size"), [(0, None), (2, None), (1, 5)])
def test_batches_have_the_bits_of_the_documented_prepare_calls(client, each, rank, batch_size):
    items = [pixels(*shape) for shape in [(4, 3, 8, 8), (1, 3, 4, 12), (5, 1, 6, 6)]]
    stream = each(items, rank=rank, world_size=3, batch_size=batch_size)
    for k, (batch, item) in enumerate(zip([*stream, *stream], items * 2, strict=True)):
        position = {"step": rank * 2**31 + k, "batch_size": batch_size or 65536, "world_size": 1}
        expected = client.prepare(item, **SETTINGS, **position)
        assert batch.step == k
        assert batch.item is item
        for name in "x_t", "target", "timesteps", "images":
            assert getattr(batch, name).tobytes() == getattr(expected, name).tobytes()


def test_items_with_their_own_noise_need_no_seed_and_may_refill_one_buffer(hosted):
    def fresh(k):
        noise, labels = normal(2, 3, 4, 4, seed=k), {"y": np.array([k, 9])}
        times = np.array([k, 500.0])
        return {"images": ITEMS[k][:2], "noise": noise, "timesteps": times, "conditions": labels}

    def refilled():
        buffer = fresh(0) | {"images": np.empty((2, 3, 4, 4), np.uint8)}
        for k in range(6):
            for name in "images", "noise", "timesteps":
                buffer[name][:] = fresh(k)[name]
            buffer["conditions"]["y"][0] = k
            yield buffer

    batches = list(hosted.prepare_each(refilled(), arguments=dict, source="learned_variance"))
    assert [batch.step for batch in batches] == list(range(6))
    for k, batch in enumerate(batches):
        expected = hosted.prepare(**fresh(k), source="learned_variance")
        for name in "x_t", "images", "noise", "timesteps":
            assert np.array_equal(getattr(batch, name), getattr(expected, name))
        assert batch.conditions["y"].tolist() == [k, 9]
        np.testing.assert_allclose(batch.source_x0_hat, expected.source_x0_hat, atol=1e-4)


def test_the_loader_is_exactly_prefetch_ahead_and_only_in_our_thread(each):
    threads, alive = [], weakref.WeakValueDictionary()

    def endless():
        for k in itertools.count():
            threads.append(threading.current_thread())
            alive[k] = item = ITEMS[0].copy()
            yield item

    loop = iter(each(endless(), prefetch=3))
    assert threads == []
    for k in range(20):
        next(loop)
        assert len(threads) == k + 1 + 3
    assert set(threads) == {threading.current_thread()}
    assert len(alive) <= 1 + 3


def test_the_trainers_random_state_is_as_without_us(numbered):
    torch.manual_seed(0)
    loader = shuffled()
    expected = [item["id"].tolist() for _ in range(2) for item in loader], torch.rand(1)
    torch.manual_seed(0)
    stream = numbered(loader)
    found = [batch.item["id"].tolist() for batch in train(stream, 2)], torch.rand(1)
    assert found == expected

    next(iter(stream))
    stream.load_state_dict(stored(stream))
    torch.manual_seed(1)
    before = torch.get_rng_state()
    assert len(list(stream)) == 3
    assert torch.equal(torch.get_rng_state(), before)


def test_break_starts_a_new_epoch_with_new_noise(numbered):
    stream = numbered(DataLoader(Numbered(10), 2))
    batches = train(stream, stop=2) + list(stream)
    assert ids(batches) == [0, 1, 2, 3, *range(10)]
    assert [batch.step for batch in batches] == list(range(7))
    assert len(set(noises(batches))) == 14


class Faulty(Numbered):
    def __init__(self, fault, times=99):
        super().__init__(6)
        self.fault, self.times = fault, times

    def __getitem__(self, index):
        if index != 3 or not self.times:
            return super().__getitem__(index)
        self.times -= 1
        if isinstance(self.fault, BaseException):
            raise self.fault
        return super().__getitem__(index) | self.fault


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (OSError("a torn file"), OSError, "a torn file"),
        ({"pixels": "text"}, InvalidInput, "images holds"),
        ({"pixels": torch.full((3, 4, 4), torch.nan)}, InvalidInput, "images has nan"),
        ({"id": -1}, LookupError, "no such caption"),
    ],
)
def test_an_items_error_arrives_in_its_turn_and_next_goes_past_it(each, fault, error, message):
    def make(dataset):
        def arguments(item):
            if item["id"] < 0:
                raise LookupError("no such caption")
            return images_of(item)

        return each(DataLoader(dataset, 1), arguments=arguments)

    stream = make(Faulty(fault))
    loop = iter(stream)
    assert ids(itertools.islice(loop, 3)) == [0, 1, 2]
    with pytest.raises(error, match=message):
        next(loop)
    at_the_error, fourth = stored(stream), next(loop)
    past_it = stored(stream)
    assert ids([fourth, *loop]) == [4, 5]
    for dataset, state, rest in (
        (Numbered(6), at_the_error, [3, 4, 5]),
        (Faulty(fault), past_it, [5]),
    ):
        resumed = make(dataset)
        resumed.load_state_dict(state)
        assert ids(resumed) == rest


def test_ctrl_c_inside_the_loader_costs_no_item(numbered):
    stream, batches = numbered(DataLoader(Faulty(KeyboardInterrupt(), 1), 1, shuffle=True)), []
    with pytest.raises(KeyboardInterrupt):
        batches.extend(stream)
    batches.extend(stream)
    assert sorted(ids(batches)) == list(range(6))


@pytest.mark.extended
def test_a_server_killed_mid_epoch_changes_nothing(numbered):
    loader, address = DataLoader(Numbered(23), 2), f"127.0.0.1:{free_port()}"
    with Server(listen=address) as first, first.client(timeout=2) as client:
        stream = client.prepare_each(loader, arguments=images_of, **SETTINGS)
        loop = iter(stream)
        found = [next(loop) for _ in range(3)]
        first.kill()
        with pytest.raises(Unavailable):
            found.extend(loop)
        with Server(listen=address):
            found += train(stream, 2)
    assert trace(found) == trace(train(numbered(loader), 2))


def test_an_adapted_model_runs_when_its_batch_is_taken(each):
    weight = torch.zeros((), requires_grad=True)
    for batch in each(ITEMS, adapted=lambda x_t, _: weight.expand_as(x_t) + 0, device="cpu"):
        assert (batch.adapted_prediction == batch.step).all()
        weight.data += 1


LEARNED = {"y": torch.zeros(3, 2, requires_grad=True)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"step": 3}, "given step, which the stream counts"),
        ({"flip": True}, "given 'flip', which is no keyword"),
        ({"x_t": ITEMS[0]}, "given 'x_t', which is no keyword"),
        ({"conditions": LEARNED}, r"conditions\['y'\] has a gradient.*batch.item"),
        ({"arguments": {}}, "arguments is a dict"),
        ({"batch_size": 65537}, "batch_size is 65537"),
        ({"prefetch": 0}, "prefetch is 0"),
        ({"seed": -1}, "seed is -1"),
        ({"source": "nobody"}, "source is 'nobody'"),
        ({"timestep_weights": [1]}, "timestep_weights has shape"),
        ({"items": 5}, "items is a int"),
    ],
)
def test_bad_settings_are_refused_at_once(each, settings, message):
    with pytest.raises(InvalidInput, match=message):
        each(**{"items": ITEMS} | settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"arguments": lambda x: {"images": x, "step": 1}}, "returned step"),
        ({"arguments": lambda x: {"images": x, "seed": 1}}, "returned seed, which cannot vary"),
        ({"arguments": lambda x: {"image": x}}, "returned 'image', which is no keyword"),
        ({"arguments": lambda x: {"images": x, "conditions": LEARNED}}, "has a gradient"),
        ({"arguments": lambda x: {}}, "must give images"),
        ({"arguments": lambda x: x}, "returned a ndarray"),
        ({"arguments": lambda x: next(iter(()))}, "raised StopIteration"),
        ({"items": [[ITEMS[0], [1, 2, 3]]]}, "the item is a list.*arguments="),
        ({"items": [{"pixels": ITEMS[0]}]}, "the item is a dict.*arguments="),
        ({"batch_size": 2}, "batch_size is 2"),
    ],
)
def test_a_bad_item_is_refused_by_name(each, settings, message):
    with pytest.raises(InvalidInput, match=message):
        next(iter(each(**{"items": ITEMS} | settings)))


def test_closing_the_client_closes_the_stream_and_keeps_its_state(server):
    with server.client() as client:
        stream = client.prepare_each(ITEMS, **SETTINGS)
        loop = iter(stream)
        next(loop)
    with pytest.raises(Error, match="closed"):
        next(loop)
    assert stream.state_dict()["step"] == 1


def test_tqdm_finds_a_total_where_there_is_one(client, each):
    drawn = client.batches(client.upload(ITEMS[0]), batch_size=1, steps=5, **SETTINGS)
    for stream, total, count in (each(ITEMS), 8, 8), (each(iter(ITEMS)), None, 8), (drawn, 5, 5):
        bar = tqdm(stream)
        assert (bar.total, sum(1 for _ in bar)) == (total, count)


def test_stats_tell_the_servers_time_from_the_loaders(host):
    def slow():
        time.sleep(0.2)
        yield pixels(2, 3, 4, 4, seed=77)

    with host.client() as client:
        settings = {"seed": 77, "source": "slow_witness"}
        loaded = client.prepare_each(slow(), **settings)
        drawn = client.batches(client.upload(ITEMS[0]), batch_size=1, steps=2, **settings)
        for stream, count in (loaded, 1), (drawn, 2):
            assert len(list(stream)) == stream.stats.batches == count
            assert 0 < stream.stats.seconds_waiting < stream.stats.seconds_in_next
    assert loaded.stats.seconds_in_next - loaded.stats.seconds_waiting >= 0.2
