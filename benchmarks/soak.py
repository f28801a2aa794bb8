"""20,000 mixed calls from 8 clients, a tenth cancelled and a tenth invalid. Exits 1 on a fault.

With the argument `wire`, the clients share no memory.
"""

import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import numpy as np
import torch

from benchmarks.peers import numpy_job
from benchmarks.timing import table
from ddpm_prep import InvalidInput, Schedule
from ddpm_prep.v1 import prep_pb2
from tests.support.factories import Tiny
from tests.support.harness import Server, normal, pixels, tensor, wait_until

CLIENTS, CALLS, STAGES = 8, 20_000, 10
SHAPES = [(1, 3, 8, 8), (8, 3, 32, 32), (5, 3, 97, 131), (40, 3, 16, 16), (6, 3, 200, 200)]
LINEAR, MODEL = Schedule.linear(), Tiny().eval().requires_grad_(False)
INPUTS = [normal(3, *shape) for shape in SHAPES]


class Caller:
    """Each public method makes one kind of call, and says whether the outcome was right."""

    def __init__(self, server, seed, shared_memory):
        self.client = server.client(shared_memory=shared_memory)
        self.stub, self.random = server.stub(), random.Random(seed)

    def run(self, count):
        kinds = [self.prepare] * 3 + [self.reconstruct, self.hosted, self.hosted]
        kinds += [self.stream, self.stream, self.cancelled, self.invalid]
        return Counter(
            (call.__name__, bool(call())) for call in self.random.choices(kinds, k=count)
        )

    def prepare(self):
        images, noise, source = self.random.choice(INPUTS)
        alpha_bar_t = np.full(len(images), self.random.uniform(0.01, 1))
        batch = self.client.prepare(images, noise=noise, source=source, alpha_bar_t=alpha_bar_t)
        expected = numpy_job.prepare(alpha_bar_t, images, noise, source)
        return np.array_equal([batch.x_t, batch.source_x0_hat], expected)

    def reconstruct(self):
        x_t, adapted, _ = self.random.choice(INPUTS)
        batch = self.client.reconstruct(x_t, adapted=adapted, timesteps=500, schedule=LINEAR)
        return np.array_equal(batch.adapted_x0_hat, batch.reconstruct(adapted))

    def hosted(self):
        images = torch.from_numpy(self.random.choice(INPUTS[:2])[0])
        return self._is_right(
            self.client.prepare(images, seed=self.random.getrandbits(64), source="m")
        )

    def stream(self):
        photos = self.client.upload(pixels(10, 3, 32, 32, seed=self.random.randrange(500)))
        step = self.random.randrange(4)
        settings = {"start_step": step, "steps": step + 1, "flip": True, "device": "cpu"}
        [batch] = self.client.batches(photos, batch_size=4, seed=0, source="m", **settings)
        return self._is_right(batch)

    def cancelled(self):
        images = tensor(self.random.choice(INPUTS[1:4])[0])
        request = prep_pb2.PrepareRequest(images=images, seed=0, model={"name": "m"})
        call = self.stub.Prepare.future(request, 60)
        time.sleep(self.random.uniform(0, 0.01))
        call.cancel()
        return call.code() in (grpc.StatusCode.CANCELLED, grpc.StatusCode.OK)

    def invalid(self):
        images = self.random.choice(INPUTS)[0].copy()
        images.flat[self.random.randrange(images.size)] = np.nan
        with suppress(InvalidInput):
            return not self.client.prepare(images, seed=0, alpha_bar_t=0.5)
        return True

    def _is_right(self, batch):
        expected = batch.reconstruct(MODEL(batch.x_t, batch.timesteps))
        return torch.allclose(batch.source_x0_hat, expected, 1e-4, 1e-3) and torch.allclose(
            batch.reconstruct(batch.target), batch.images, atol=1e-3
        )


def main(shared_memory):
    torch.set_num_threads(1)
    outcomes, levels = Counter(), []
    # Small budgets, so that both stores are full and evicting early in the run.
    options = [
        "--model=m=tests.support.factories:tiny",
        "--max-image-set-bytes=4MiB",
        "--max-cache-bytes=16MiB",
    ]
    with Server(*options) as server, ThreadPoolExecutor(CLIENTS) as pool:
        callers, process = (
            [Caller(server, seed, shared_memory) for seed in range(CLIENTS)],
            server.process,
        )

        def stages():
            for stage in range(1, STAGES + 1):
                for counts in pool.map(lambda c: c.run(CALLS // STAGES // CLIENTS), callers):
                    outcomes.update(counts)
                regions = server.metric("shared_memory_bytes")
                for held in "bytes_in_flight", "shared_memory_bytes":
                    wait_until(lambda held=held: server.metric(held) == 0)
                levels.append(
                    (process.memory_info().rss >> 20, process.num_threads(), process.num_fds())
                )
                yield stage * CALLS // STAGES, int(regions) >> 20, *levels[-1]

        header = ["Calls", "Regions under load, MiB", "Memory, MiB", "Threads", "Descriptors"]
        table("The server, once it is at rest", header, stages())
        faults = {code: server.metric("calls_total", code=code) for code in ("INTERNAL", "UNKNOWN")}
        print(
            f"\nThe server saw {server.metric('calls_total', code='CANCELLED'):.0f} cancellations."
        )
    faults["wrong outcomes"] = sum(n for (_, right), n in outcomes.items() if not right)
    early, late = np.max(levels[: STAGES // 2], axis=0), np.max(levels[STAGES // 2 :], axis=0)
    faults["resources still growing"] = int((late > early + np.array([64, 8, 2])).sum())
    print({kind: n for (kind, right), n in outcomes.items() if right}, faults, sep="\n")
    sys.exit(any(faults.values()))


if __name__ == "__main__":
    main(shared_memory=sys.argv[1:] != ["wire"])
