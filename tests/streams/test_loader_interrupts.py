"""A loop over prepare_each that meets Ctrl-C, dead workers, dead iterators and other threads."""

import itertools
import multiprocessing
import os
import signal
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import ddpm_prep
from ddpm_prep import Busy, Error, ModelMismatch
from tests.support.harness import pixels
from tests.support.loaders import ITEMS, SETTINGS, Numbered, counted, ids, images_of, stored, trace


def interrupt_workers(others):
    """What Ctrl-C in a terminal does to them."""
    for worker in set(multiprocessing.active_children()) - others:
        os.kill(worker.pid, signal.SIGINT)


class Slow(Numbered):
    def __getitem__(self, index):
        time.sleep(0.002)
        return super().__getitem__(index)


def hear_ctrl_c(_):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.


@pytest.mark.parametrize("persistent", [False, True])
def test_ctrl_c_that_ends_the_workers_costs_no_item(each, persistent):
    others, pulled = set(multiprocessing.active_children()), itertools.count()

    def arguments(item):
        if next(pulled) == 6:
            interrupt_workers(others)
            raise KeyboardInterrupt
        return images_of(item)

    options = {"num_workers": 2, "persistent_workers": persistent, "worker_init_fn": hear_ctrl_c}
    with each(DataLoader(Slow(30), 1, shuffle=True, **options), arguments=arguments) as stream:
        batches = []
        with pytest.raises(KeyboardInterrupt):
            batches.extend(stream)
        batches.extend(stream)
        assert sorted(ids(batches)) == sorted(ids(stream)) == list(range(30))


@pytest.mark.slow  # torch takes five seconds to notice
@pytest.mark.parametrize("new_loop", [False, True])
def test_workers_that_die_during_a_training_step_are_replaced(numbered, new_loop):
    others = set(multiprocessing.active_children())
    options = {"num_workers": 2, "persistent_workers": True, "worker_init_fn": hear_ctrl_c}
    with numbered(DataLoader(Slow(30), 1, shuffle=True, **options)) as stream:
        loop = iter(stream)
        batches = list(itertools.islice(loop, 4))
        interrupt_workers(others)
        assert sorted(ids(stream if new_loop else [*batches, *loop])) == list(range(30))


def interrupted_at(moment, work):
    """Raise KeyboardInterrupt at the n-th entry of a function, or return from one in C."""
    moments = itertools.count()

    def profile(frame, event, _):
        module = frame.f_globals["__name__"]
        is_ours = module.startswith(("ddpm_prep._streams", "tests.support"))
        is_loop = is_ours and not module.endswith(("prefetch", "checksums", "random_states"))
        is_generator = frame.f_code.co_name == "<genexpr>"  # whose closing counts as an entry
        may_raise = is_loop and not is_generator and event in ("call", "c_return")
        if may_raise and next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert next(moments) <= moment, "the interrupt was swallowed"
    return False


def two_items():
    return list(DataLoader(Numbered(4), 2))


STREAMS = {
    "map-style": lambda: DataLoader(Numbered(4), 2),
    "list": two_items,
    "iterator": lambda: iter(two_items()),
    "torchdata": lambda: counted(4),
    "image set": None,
}


@pytest.mark.extended
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("map-style", "image set") else pytest.mark.slow)
        for name in STREAMS
    ],
)
def test_ctrl_c_at_any_moment_loses_and_repeats_no_batch(client, numbered, name):
    photos = client.upload(torch.from_numpy(ITEMS[0]))

    def make():
        if name == "image set":
            return client.batches(photos, batch_size=1, steps=2, **SETTINGS)
        return numbered(STREAMS[name]())

    expected = trace(make())
    for moment in itertools.count():
        with make() as stream:
            batches = []
            if not interrupted_at(moment, lambda: batches.extend(iter(stream))):  # noqa: B023
                break
            assert stream.state_dict()["step"] == len(batches), moment
            assert getattr(stream, "epoch", 0) == 0, moment
            assert trace([*batches, *stream]) == expected, moment
    assert moment > 50


@pytest.mark.parametrize("shares_the_loop", [True, False])
def test_threads_get_each_item_of_an_epoch_once(numbered, shares_the_loop):
    stream = numbered(DataLoader(Slow(10), 1))
    loop = iter(stream)
    with ThreadPoolExecutor(4) as pool:
        loops = [loop] * 4 if shares_the_loop else [loop, *pool.map(iter, [stream] * 3)]
        parts = list(pool.map(list, loops))
    assert sorted(ids(itertools.chain(*parts))) == list(range(10))
    assert stream.epoch == 1


class Torn(Numbered):
    def __getitem__(self, index):
        if index == 4:
            raise OSError("a torn file")
        return super().__getitem__(index)


def test_a_loader_that_accelerate_prepared_goes_on_after_an_unreadable_file(numbered, prepared):
    loop = iter(numbered(prepared(DataLoader(Torn(20), 1))))
    assert ids(itertools.islice(loop, 4)) == [0, 1, 2, 3]
    with pytest.raises(OSError, match="torn"):
        next(loop)
    assert ids(loop) == list(range(5, 20))


class TornStream(IterableDataset):
    def __iter__(self):
        return (Torn(8)[index] for index in range(8))


@pytest.mark.parametrize("kind", ["generator", "iterable", "accelerate"])
def test_a_dead_iterator_is_not_taken_for_the_end_of_the_epoch(numbered, prepared, kind):
    loader = DataLoader(TornStream(), 1)
    wrap = {"generator": lambda x: (item for item in x), "iterable": lambda x: x}
    stream = numbered(wrap.get(kind, prepared)(loader))
    loop = iter(stream)
    with pytest.raises(OSError, match="torn"):
        list(loop)
    for _ in range(2):
        with pytest.raises(Error, match="because of an earlier OSError"):
            next(loop)
    assert stream.epoch == 0
    if kind != "generator":
        assert ids([next(iter(stream))]) == [0]


@pytest.mark.parametrize("error", [Busy, ModelMismatch])
@pytest.mark.parametrize("source", ["loader", "arguments"])
def test_a_fault_of_the_server_inside_the_users_code_uses_up_no_item(each, error, source):
    faults = [error("the server's fault")]

    def fail_once(where, index):
        if where == source and index == 3 and faults:
            raise faults.pop()

    class Embedding(Numbered):
        def __getitem__(self, index):
            fail_once("loader", index)
            return super().__getitem__(index)

    def arguments(item):
        fail_once("arguments", item["id"])
        return images_of(item)

    stream, batches = each(DataLoader(Embedding(6), 1), arguments=arguments), []
    with pytest.raises(error):
        batches.extend(stream)
    assert ids([*batches, *stream]) == list(range(6))


@pytest.mark.parametrize("kind", ["batches", "prepare_each"])
def test_a_stream_made_before_the_ranks_exist_is_an_error(client, each, monkeypatch, kind):
    def make(**ranks):
        if kind == "prepare_each":
            return each(ITEMS, **ranks)
        return client.batches(client.upload(ITEMS[0]), batch_size=1, **SETTINGS, **ranks)

    early, alone = make(), make(world_size=1)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(Error, match="before the 2 ranks existed"):
        next(iter(early))
    assert stored(early)["step"] == next(iter(alone)).step == next(iter(make())).step == 0


@pytest.mark.parametrize("consumer", ["trainer", "list", "record"])
@pytest.mark.extended
def test_a_trainer_that_mostly_waits_for_the_server_is_warned_once(host, tmp_path, consumer):
    with host.client() as client, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        photos = client.upload(pixels(8, 3, 4, 4), conditions={"per_pass": np.full(8, 0.12)})
        seed = 300 + len(consumer)
        stream = client.batches(photos, batch_size=8, seed=seed, source="sleeper", steps=16)
        if consumer == "record":
            ddpm_prep.record(stream, tmp_path, keep=lambda _: time.sleep(0.003) or {})
        for _ in list(stream) if consumer == "list" else stream:
            time.sleep(0.003)
    found = [each for each in caught if "waiting for the ddpm-prep server" in str(each.message)]
    assert [each.filename for each in found] == [__file__] * (consumer == "trainer")
