"""Trainers that take turns, each a process of its own, beside one server."""

import itertools
import math
import multiprocessing
import os
import time
from dataclasses import dataclass
from pathlib import Path

import torch

import ddpm_prep
from benchmarks.timing import ms, table
from tests.support.harness import Server, wait_until

PLAIN, IN_PROCESS = "plain fine-tuning", "DDPM-PA in-process"
REPLAYED = "DDPM-PA from a recording"
RUN_STEPS = 1000  # of the run whose whole cost is given
SWEEP = 4

# Streams with one seed would share their forward passes, so each takes a new one from here.
seeds = itertools.count()


@dataclass(frozen=True)
class Turns:
    rounds: int
    steps: int  # in a row
    warm_up: int = 1

    def in_whole_blocks(self, steps_a_block):
        """A turn then pays for as many of the server's passes as it uses."""
        block = max(1, steps_a_block)
        steps, warm_up = (block * math.ceil(n / block) for n in (self.steps, self.warm_up))
        return Turns(self.rounds, steps, warm_up)

    @property
    def timed_steps(self):
        return self.rounds * self.steps


def share_cores(device):
    """Pin this process and the trainers that it starts. Returns the prefix that pins a server.

    Beside a GPU nothing is pinned, as people run it.
    """
    if device == "cuda":
        return []
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[:1])
    torch.set_num_threads(1)
    return ["taskset", "-c", str(cores[1])]


class TimedServer(Server):
    def __init__(self, *arguments, prefix):
        began = time.perf_counter()
        super().__init__(*arguments, prefix=prefix, wait=False)
        self.await_serving(seconds=1800)
        self.seconds_to_start = time.perf_counter() - began

    def seconds_until_idle(self):
        def is_idle():
            return self.metric("bytes_in_flight") == 0

        began = time.perf_counter()
        if is_idle():
            return 0
        wait_until(is_idle, 300)
        return time.perf_counter() - began


def with_waits(stream):
    """Each batch and the seconds that it took, the loader and the client's own work included."""
    before = 0
    for batch in stream:
        waited, before = stream.stats.seconds_in_next - before, stream.stats.seconds_in_next
        yield batch, waited


def record(stream, folder, turns):
    """Record what a trainer will replay in these turns. Returns the seconds that a step took."""
    steps, began = turns.warm_up + turns.timed_steps, time.perf_counter()
    with stream:
        ddpm_prep.record(stream, folder, steps=steps)
        return (time.perf_counter() - began) / steps


def compare(title, trainers, device, server, turns):
    """Print a table of the trainers, with ratios to the first. Returns each one's seconds a step.

    `trainers` maps a name to a function and its arguments. The function returns a model, and an
    iterator of each step's loss and seconds of waiting for its batch, or None if it has no stream.

    A step's time is the total of all turns over their steps. A turn starts with an idle server, and
    lasts until the server is idle again. So it pays for the batches that it found ready.
    """
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    for name, (start, *arguments) in trainers.items():
        pipes[name], theirs = context.Pipe()
        given = start, arguments, device, theirs
        processes.append(context.Process(target=_train, args=given, daemon=True))
        processes[-1].start()
        theirs.close()  # so that a trainer's death is an error here, not a hang
    for pipe in pipes.values():
        pipe.recv()

    def ask(name, message):
        pipes[name].send(message)
        return pipes[name].recv()

    def take_turn(name, steps):
        seconds, waits = ask(name, steps)
        seconds += server.seconds_until_idle()
        return seconds, waits, ask(name, "rest")

    first_waits = {name: take_turn(name, turns.warm_up)[1][0] for name in pipes}
    totals, waits, peaks = dict.fromkeys(pipes, 0.0), {name: [] for name in pipes}, {}
    for _ in range(turns.rounds):
        for name in pipes:
            seconds, its_waits, peaks[name] = take_turn(name, turns.steps)
            totals[name] += seconds
            waits[name] += its_waits
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(None)
        process.join()
    means, first = {name: totals[name] / turns.timed_steps for name in pipes}, next(iter(pipes))

    def row(name):
        ratios = (f"{means[name] / means[other]:.2f}x" for other in (first, IN_PROCESS))
        waiting = "-", "-"
        if first_waits[name] is not None:
            waiting = f"{sum(waits[name]) / totals[name]:.2%}", f"{first_waits[name]:.1f}"
        memory = f"{peaks[name] / 1e6:.0f}", f"{peaks[name] / peaks[first]:.2f}x"
        return name, ms(means[name]), *ratios, *waiting, *memory

    title = (
        f"{title}: {turns.rounds} turns of {turns.steps} steps, after {turns.warm_up} to warm up"
    )
    header = ["Trainer", "Step, ms", "Over plain", "Over in-process", "Waiting for a batch"]
    table(title, [*header, "First batch, s", "Peak memory, MB", "Over plain"], map(row, pipes))
    return means


def print_whole_cost(means, recording_a_step, server):
    """Recording and training, beside in-process, at the rates that were measured."""

    def row(runs):
        recording = server.seconds_to_start + RUN_STEPS * recording_a_step
        training, theirs = (runs * RUN_STEPS * means[name] for name in (REPLAYED, IN_PROCESS))
        ours = recording + training
        return (
            runs,
            *(f"{s:.0f}" for s in (recording, training, ours, theirs)),
            f"{ours / theirs:.2f}x",
        )

    title = (
        f"The whole cost of runs of {RUN_STEPS} steps at those rates, in seconds. Recording takes "
        f"{server.seconds_to_start:.0f} s to start a server, and {ms(recording_a_step)} ms a step"
    )
    header = ["Runs", "Recording", "Training", "Both", "In-process", "Ratio"]
    table(title, header, map(row, (1, SWEEP)))


def _train(start, arguments, device, pipe):
    if device == "cpu":
        torch.set_num_threads(1)
    model, steps = start(*arguments)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 5e-5, fused=True)
    pipe.send("loaded")
    while count := pipe.recv():
        began, waits = time.perf_counter(), []
        for loss, waited in itertools.islice(steps, count):
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            loss.item()  # as for a log, which waits for the GPU
            waits.append(waited)
        assert len(waits) == count, "the trainer ran out of batches"
        pipe.send((time.perf_counter() - began, waits))

        pipe.recv()  # The server has finished too, and the next trainer needs the room.
        torch.cuda.empty_cache()
        pipe.send(torch.cuda.max_memory_allocated() if device == "cuda" else peak_resident_bytes())


def peak_resident_bytes(pid="self"):
    # getrusage would not do: a new process inherits its parent's peak.
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
