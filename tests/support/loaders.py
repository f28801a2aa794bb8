"""A dataset whose samples can be told apart, and what to compare of its batches."""

import json
import random

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler

from ddpm_prep import Schedule
from tests.support.harness import pixels

SETTINGS = {"seed": 0, "schedule": Schedule.linear()}
ITEMS = [pixels(3, 3, 4, 4, seed=seed) for seed in range(8)]


class Numbered(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count, self.read = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.read.append(index)
        return {"id": index, "pixels": torch.full((3, 4, 4), index, dtype=torch.uint8)}


def images_of(item):
    return {"images": item["pixels"]}


def ids(batches):
    return [index for batch in batches for index in batch.item["id"].tolist()]


def noises(batches):
    return [sample.numpy().tobytes() for batch in batches for sample in batch.target]


def stored(stream):
    return json.loads(json.dumps(stream.state_dict()))


def trace(batches):
    return [(batch.step, batch.x_t.numpy().tobytes()) for batch in batches]


def train(stream, epochs=3, stop=None):
    batches = []
    for epoch in range(stream.epoch, epochs):
        if hasattr(getattr(stream, "sampler", None), "set_epoch"):
            stream.sampler.set_epoch(epoch)
        for batch in stream:
            batches.append(batch)
            if batch.step + 1 == stop:
                return batches
    return batches


def shuffled(kind=DataLoader, **options):
    return kind(Numbered(10), 3, shuffle=True, **options)


def split(count, rank, world_size, batch_size, **options):
    sampler = DistributedSampler(Numbered(count), world_size, rank)
    return DataLoader(Numbered(count), batch_size, sampler=sampler, **options)


class Reshuffled:
    """A bucket sampler that reshuffles its own lists, so each order depends on all earlier ones."""

    def __init__(self, count, batch_size=2):
        self.buckets = [list(range(0, count, 2)), list(range(1, count, 2))]
        self.batch_size = batch_size

    def __len__(self):
        return sum(-(-len(bucket) // self.batch_size) for bucket in self.buckets)

    def __iter__(self):
        size, batches = self.batch_size, []
        for bucket in self.buckets:
            random.shuffle(bucket)
            batches += [bucket[start : start + size] for start in range(0, len(bucket), size)]
        random.shuffle(batches)
        return iter(batches)


class Streamed(torch.utils.data.IterableDataset):
    """Each worker shuffles its own part, with Python's global generator."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        part = list(range(self.count))
        part = part[worker.id :: worker.num_workers] if worker else part
        random.shuffle(part)
        return (Numbered(self.count)[index] for index in part)


def counted(count=8, **options):
    """torchdata's loader, with the sampler that saves a count."""
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    sampler = StatefulDistributedSampler(Numbered(count), 1, 0)
    return StatefulDataLoader(Numbered(count), 2, sampler=sampler, **options)


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
