"""A dataset whose samples can be told apart, and what to compare of its batches."""

import json

import torch
from torch.utils.data import DataLoader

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
