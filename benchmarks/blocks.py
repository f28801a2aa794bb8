"""What look_ahead gains at batch 1, on a model whose pass takes 30 ms at any size.

That is how a GPU behaves until a block fills it. Each stream has a seed of its own, so nothing is
cached.
"""

import itertools
import time

from benchmarks.timing import table
from tests.support.harness import Server, pixels

MODEL = "tests.support.factories:slow_seated"
PHOTOS = pixels(10, 3, 64, 64)
SEEDS = itertools.count()


def drawn(client, steps, **settings):
    return client.batches(client.upload(PHOTOS), batch_size=1, steps=steps, **settings)


def loaded(client, steps, sides=(64,), **settings):
    sizes = zip(range(steps), itertools.cycle(sides))
    return client.prepare_each((PHOTOS[k % 10, None, :, :side] for k, side in sizes), **settings)


STREAMS = {
    "batches": drawn,
    "batches, rank 1 of 4": lambda *a, **k: drawn(*a, rank=1, world_size=4, **k),
    "prepare_each": loaded,
    "prepare_each, rank 1 of 4": lambda *a, **k: loaded(*a, rank=1, world_size=4, **k),
    "prepare_each, three buckets": lambda *a, **k: loaded(*a, sides=(64, 56, 48), **k),
}


def measure(server, stream_of, source, steps):
    """Samples a second, and samples a pass."""
    passes = server.metric("model_seconds_count")
    with server.client() as client:
        stream = stream_of(client, steps, seed=next(SEEDS), source=source)
        began = time.perf_counter()
        assert [batch.step for batch in stream] == list(range(steps))
        seconds = time.perf_counter() - began
    return steps / seconds, steps / (server.metric("model_seconds_count") - passes)


def rows(server):
    for name, stream_of in STREAMS.items():
        alone, _ = measure(server, stream_of, "alone", 64)
        ahead, per_pass = measure(server, stream_of, "ahead", 736)
        yield name, f"{alone:.0f}", f"{ahead:.0f}", f"{ahead / alone:.1f}x", f"{per_pass:.1f}"


def main():
    models = f"--model=alone={MODEL}", f"--model=ahead={MODEL},look_ahead=16"
    with Server(*models, "--device=cpu") as server:
        header = ["Stream", "Without", "look_ahead=16", "Ratio", "Samples a pass"]
        table("Samples a second", header, rows(server))


if __name__ == "__main__":
    main()
