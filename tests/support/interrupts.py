"""Presses Ctrl-C on a loop, as in a notebook: python -m ... ADDRESS LOOP COUNT [SOURCE].

Another process sends each SIGINT at a random moment. This exits with 1 if one is swallowed, turns
into another error or hangs the loop, or if a batch is lost, repeated or wrong.
"""

import faulthandler
import itertools
import os
import signal
import subprocess
import sys
from operator import attrgetter

import numpy as np

import ddpm_prep

PRESSER = """
import os, random, signal, time
random.seed(0)
while os.read(0, 1):
    time.sleep(random.uniform(0, 0.006))
    os.kill(os.getppid(), signal.SIGINT)
"""
# Each is large enough for shared memory.
ITEMS = [np.full((2, 3, 48, 48), value, np.uint8) for value in range(7)]


def prepare_loop(client, settings):
    steps = itertools.count()

    def run():
        for step in steps:
            batch = client.prepare(ITEMS[step % 7], step=step, **settings)
            assert np.allclose(batch.reconstruct(batch.target), batch.images, atol=1e-3)

    def check():
        assert len(client.prepare(ITEMS[0], **settings)) == 2

    return run, check


def stream_loop(stream, items=None):
    seen = []

    def run():
        while True:
            # This takes a batch and notes it without running any Python of ours in between.
            seen.extend(map(attrgetter("step", "item"), stream))

    def check():
        seen.extend(map(attrgetter("step", "item"), itertools.islice(stream, 1)))
        assert [step for step, _ in seen] == list(range(len(seen)))
        assert not items or all(item is items[step % len(items)] for step, item in seen)
        print(len(seen), "batches")

    return run, check


def main(address, loop, count, source=None):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # It may be inherited as ignored.
    client = ddpm_prep.Client(address)
    settings = {"seed": 0, "source": source, "schedule": ddpm_prep.Schedule.linear()}
    if loop == "prepare":
        run, check = prepare_loop(client, settings)
    elif loop == "batches":
        run, check = stream_loop(client.batches(client.upload(ITEMS[1]), batch_size=2, **settings))
    else:
        run, check = stream_loop(client.prepare_each(ITEMS, **settings), ITEMS)
    with subprocess.Popen([sys.executable, "-c", PRESSER], stdin=subprocess.PIPE) as presser:
        for _ in range(int(count)):
            faulthandler.dump_traceback_later(30, exit=True)
            try:
                os.write(presser.stdin.fileno(), b".")
                run()
            except KeyboardInterrupt:
                pass
    check()


if __name__ == "__main__":
    main(*sys.argv[1:])
