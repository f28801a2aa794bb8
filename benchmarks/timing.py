"""Times contenders in alternation, and prints Markdown tables."""

import platform
import statistics
import time
from importlib.metadata import version
from pathlib import Path

import psutil

SHAPES = {
    "tiny": (1, 3, 8, 8),
    "S": (8, 4, 64, 64),
    "M": (128, 3, 32, 32),
    "L": (24, 3, 256, 256),
    "XL": (32, 3, 512, 512),
}


def race(contenders, seconds=1.0, rounds=5, warm_up=1):
    """Each contender's median seconds. They take turns, so drift in the machine hits all alike."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            for _ in range(warm_up):
                run()
            stop = time.perf_counter() + seconds / rounds
            while (began := time.perf_counter()) < stop:
                run()
                times[name].append(time.perf_counter() - began)
    return {name: statistics.median(values) for name, values in times.items()}


def ms(seconds):
    return f"{seconds * 1e3:.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2}f}"


def table(title, header, rows):
    """Print `rows` as they come, since each may take a while."""
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def describe_machine(*packages):
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0]
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    cores = len(psutil.Process().cpu_affinity())
    print(
        f"{cpu.partition(': ')[2]}, {cores} cores, Python {platform.python_version()}, {versions}"
    )
