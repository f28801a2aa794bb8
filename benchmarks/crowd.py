"""Trainers that share a model so slow that a round takes 0.7 of their timeout. Exits 1 on a fault.

The model sleeps, and the server has its default limits. Each trainer is a thread with a client and
a seed of its own. They share one interpreter, so a larger crowd gets a longer timeout, and a longer
round with it. An argument leaves out the crowds that are larger than it.
"""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from benchmarks.timing import table
from ddpm_prep import Error
from tests.support.harness import Server, pixels, wait_until

MODELS = (
    "--model=sleeper=tests.support.factories:sleeper,micro_batch=8",
    "--model=sleeper_ahead=tests.support.factories:sleeper,look_ahead=8",
)
BATCH_SIZE = 4
STEPS_IN_A_BLOCK = 2
MAX_LAG, MAX_WASTE = 2, 0.05


@dataclass(frozen=True)
class Crowd:
    trainers: int
    loop: str = "batches"  # or "prepare", or "blocks" for batches from a model with look_ahead
    sleeps: str = "per_pass"  # or "per_sample"
    timeout: float = 5.0
    steps: int = 4
    load: float = 0.7  # the share of the timeout that the model sleeps in a round


@dataclass(frozen=True)
class Outcome:
    errors: list[Error]
    lag: int  # the most turns (steps, or else blocks) that any trainer ever was behind another
    waste: float  # the share of the model's samples that no trainer got
    longest_wait: float
    seconds: float
    log: list[str]

    def faults(self):
        found = [repr(error) for error in self.errors[:3]]
        if self.lag > MAX_LAG:
            found.append(f"a trainer was {self.lag} turns behind")
        if self.waste > MAX_WASTE:
            found.append(f"{self.waste:.0%} of the model's work was wasted")
        if len(self.log) > 1 + self.seconds // 60:  # A busy server says so once a minute.
            found.append(f"the log has {len(self.log)} lines, such as {self.log[-1]}")
        return found


CROWDS = [
    Crowd(trainers, loop, sleeps, timeout=max(5, trainers // 3), steps=steps)
    for loop, steps in (("batches", 4), ("prepare", 4), ("blocks", 4 * STEPS_IN_A_BLOCK))
    for trainers, sleeps in [(1, "per_sample"), *((n, "per_pass") for n in (1, 8, 40, 120, 300))]
]


def run(server, crowd):
    seconds = crowd.load * crowd.timeout / crowd.trainers
    steps_a_turn = STEPS_IN_A_BLOCK if crowd.loop == "blocks" else 1
    seconds /= steps_a_turn * BATCH_SIZE if crowd.sleeps == "per_sample" else 1
    conditions = {crowd.sleeps: np.full(BATCH_SIZE, seconds)}
    images = pixels(BATCH_SIZE, 3, 8, 8, seed=time.time_ns())  # which no cache knows
    ready, arrivals = threading.Barrier(crowd.trainers, timeout=120), []
    connecting = threading.Semaphore(8)

    def train(seed):
        with server.client(timeout=crowd.timeout) as client:
            with connecting:
                batches = _batches(client, crowd, images, conditions, seed)
            ready.wait()
            try:
                asked = time.monotonic()
                for _ in batches:
                    arrivals.append((seed, time.monotonic() - asked))
                    asked = time.monotonic()
            except Error as error:
                return error

    lines, samples, began = len(server.lines), server.metric("model_samples_total"), time.time()
    with ThreadPoolExecutor(crowd.trainers) as pool:
        errors = list(filter(None, pool.map(train, range(crowd.trainers))))
    wait_until(lambda: server.metric("bytes_in_flight") == 0)
    samples = server.metric("model_samples_total") - samples
    steps, lag = np.zeros(crowd.trainers, int), 0
    for seed, _ in arrivals:
        steps[seed] += 1
        lag = max(lag, int(np.ptp(-(-steps // steps_a_turn))))
    waste = 1 - len(arrivals) * BATCH_SIZE / max(samples, 1)
    longest_wait = max((waited for _, waited in arrivals), default=np.inf)
    return Outcome(errors, lag, waste, longest_wait, time.time() - began, server.lines[lines:])


def _batches(client, crowd, images, conditions, seed):
    settings = {"seed": seed, "source": "sleeper_ahead" if crowd.loop == "blocks" else "sleeper"}
    if crowd.loop != "prepare":
        photos = client.upload(images, conditions=conditions)
        return client.batches(photos, batch_size=BATCH_SIZE, steps=crowd.steps, **settings)
    client.info()  # connects
    return (
        client.prepare(images, step=step, conditions=conditions, **settings)
        for step in range(crowd.steps)
    )


def main():
    faults, most = [], int(sys.argv[1]) if sys.argv[1:] else 300

    def rows(server):
        for crowd in (crowd for crowd in CROWDS if crowd.trainers <= most):
            outcome = run(server, crowd)
            faults.extend(f"{crowd}: {fault}" for fault in outcome.faults())
            yield (
                *(crowd.trainers, crowd.loop, crowd.sleeps.replace("_", " ")),
                f"{outcome.longest_wait:.1f} of {crowd.timeout:g}",
                *(len(outcome.errors), outcome.lag, f"{outcome.waste:.1%}", len(outcome.log)),
            )

    header = ["Trainers", "Loop", "Sleeps", "Longest wait, s"]
    header += ["Errors", "Turns behind", "Wasted", "Log lines"]
    with Server(*MODELS, "--device=cpu") as server:
        table("Four turns each", header, rows(server))
    print(*faults, sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
