"""Tensors through shared memory: the same bits as on the wire, and no harm to anyone else."""

import contextlib
import fcntl
import gc
import mmap
import os
import queue
import subprocess
import sys
import threading
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest

from ddpm_prep import Schedule
from ddpm_prep._transport import regions
from ddpm_prep.v1 import prep_pb2
from tests.support.harness import ROOT, Server, normal, pixels, run, run_cli, run_python, wait_until

pytestmark = pytest.mark.shares_memory

LINEAR = Schedule.linear()
IMAGES, NOISE = normal(2, 4, 3, 64, 64)
CALL = {"noise": NOISE, "alpha_bar_t": 0.64}
X_T = np.float32(0.8) * IMAGES + np.float32(0.6) * NOISE


def mapped(pid):
    return Path(f"/proc/{pid}/maps").read_text().count("memfd:ddpm-prep-")


def bits(array):
    return array.dtype, array.tobytes()


@pytest.mark.parametrize("dtype", [None, "bfloat16", "float64"])
@pytest.mark.parametrize("shape", [(5, 3, 97, 131), (5000, 1, 4, 4), (24, 3, 256, 256)])
def test_both_paths_give_the_same_bits_and_say_which_is_in_use(server, shape, dtype):
    images, source = pixels(*shape), normal(*shape).astype(np.float16)
    call = {"seed": 0, "schedule": LINEAR, "source": source, "dtype": dtype}
    results = []
    for shares in True, False:
        with server.client(shared_memory=shares) as client:
            assert client.info().shared_memory is shares
            before = server.metric("shared_bytes_total"), server.metric("sent_bytes_total")
            batch = client.prepare(images, **call)
            again = client.reconstruct(batch.x_t, source=source, timesteps=5, schedule=LINEAR)
            shared = server.metric("shared_bytes_total") - before[0]
            sent = server.metric("sent_bytes_total") - before[1]
        assert (shared > sent) if shares else (shared == 0)
        names = "x_t", "target", "source_x0_hat", "images", "timesteps"
        results.append([bits(getattr(batch, name)) for name in names] + [bits(again.source_x0_hat)])
    assert results[0] == results[1]


def test_the_command_shows_the_path(server):
    assert "shared_memory: True" in run_cli("info", "--address", server.address).stdout


def test_batches_outlive_the_client_and_the_server_and_thousands_cost_only_memory():
    me, images = psutil.Process(), IMAGES[:2]
    with Server() as server, server.client() as client:
        descriptors = me.num_fds()
        kept = [client.prepare(images, seed=seed, alpha_bar_t=0.64) for seed in range(2000)]
        assert server.metric("shared_bytes_total") > 2000 * images.nbytes
        assert me.num_fds() - descriptors < 100
        assert mapped(me.pid) < 100
    assert len({batch.target[0, 0, 0, :4].tobytes() for batch in kept}) == 2000
    for batch in kept:
        assert np.array_equal(batch.x_t, np.float32(0.8) * images + np.float32(0.6) * batch.target)
    assert np.array_equal(kept[0].images, images)


def test_an_idle_pair_holds_nothing_and_goes_on(server):
    gc.collect()
    with server.client() as client:
        client.prepare(IMAGES, **CALL)
        assert server.metric("shared_memory_bytes") > 0
        with_spare = mapped(os.getpid())
        wait_until(lambda: server.metric("shared_memory_bytes") == 0, 10)
        wait_until(lambda: mapped(os.getpid()) < with_spare, 5)
        assert np.array_equal(client.prepare(IMAGES, **CALL).x_t, X_T)


def test_a_forked_child_keeps_its_batch_while_the_parent_goes_on(server):
    code = """
import os, sys, numpy as np, ddpm_prep
client, images = ddpm_prep.Client(sys.argv[1]), np.zeros((4, 3, 64, 64), np.float32)
batch = client.prepare(images, seed=0, alpha_bar_t=0.5)
before, (ready, go) = batch.x_t.copy(), os.pipe()
if not (child := os.fork()):
    os.read(ready, 1)
    os._exit(int(not np.array_equal(batch.x_t, before)))
for seed in range(1, 5):
    batch = client.prepare(images, seed=seed, alpha_bar_t=0.5)
os.write(go, b".")
print(os.waitpid(child, 0)[1], client.info().shared_memory)
"""
    assert run_python(code, server.address).stdout.split() == ["0", "True"]


def test_writing_into_a_batch_reaches_no_other_process_and_no_later_batch(server):
    code = """
import atexit, os, sys, numpy as np, ddpm_prep
client, images = ddpm_prep.Client(sys.argv[1]), np.zeros((4, 3, 64, 64), np.float32)

@atexit.register
def read_it_at_exit():
    client.prepare(images, seed=1, alpha_bar_t=0.5)
    print(np.array_equal(batch.x_t, expected))

expected = client.prepare(images, seed=0, alpha_bar_t=0.5).x_t.copy()
client.prepare(images, seed=1, alpha_bar_t=0.5).x_t[:] = 7
batch = client.prepare(images, seed=0, alpha_bar_t=0.5)
if not (child := os.fork()):
    batch.x_t[:] = 9
    os._exit(0)
os.waitpid(child, 0)
print(np.array_equal(batch.x_t, expected))
batch = client.prepare(images, seed=0, alpha_bar_t=0.5)
"""
    assert run_python(code, server.address).stdout.split() == ["True", "True"]


def test_a_trainer_that_locks_its_memory_gets_right_batches(server):
    code = """
import ctypes, sys, numpy as np, ddpm_prep
libc, client = ctypes.CDLL(None), ddpm_prep.Client(sys.argv[1])
def prepare(value):
    return client.prepare(np.full((4, 3, 64, 64), value), seed=0, alpha_bar_t=1).x_t
x_t = prepare(1.0)
assert libc.mlock(ctypes.c_void_p(x_t.ctypes.data), 4096) == 0
del x_t
kept = [prepare(2.0)]
if libc.mlockall(2) == 0:  # MCL_FUTURE
    kept += prepare(3.0), prepare(4.0)
print(*(set(x_t.ravel().tolist()) for x_t in kept))
"""
    found = run_python(code, server.address).stdout.split()
    assert found == ["{2.0}", "{3.0}", "{4.0}"] or (found == ["{2.0}"] and os.geteuid() != 0)


@pytest.mark.extended
def test_refused_calls_and_closed_streams_leave_no_regions_without_a_collection():
    code = """
import contextlib, gc, sys, time, numpy as np, ddpm_prep
gc.disable()
client, images = ddpm_prep.Client(sys.argv[1]), np.ones((4, 3, 64, 64), np.float32)
mapped = lambda: open("/proc/self/maps").read().count("memfd:ddpm-prep")
for _ in range(50):
    with contextlib.suppress(ddpm_prep.InvalidInput):
        client.prepare(images * np.nan, seed=0, alpha_bar_t=0.5)
input()
photos, schedule = client.upload(images), ddpm_prep.Schedule.linear()
for seed in range(60):
    with client.batches(photos, batch_size=3, seed=seed, schedule=schedule) as stream:
        assert all(len(next(stream)) for _ in range(4))
del stream
time.sleep(3)
print(mapped())
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with Server() as server:
        command = [sys.executable, "-c", code, server.address]
        with subprocess.Popen(command, **pipes) as trainer:
            wait_until(lambda: server.metric("calls_total", code="INVALID_ARGUMENT") == 50)
            assert 0 < server.metric("shared_memory_bytes") < 3 * 3 * IMAGES.nbytes
            assert trainer.communicate(b"\n", 60)[0] == b"0\n"


@pytest.mark.extended
def test_a_killed_client_leaves_nothing_and_the_budget_falls_back_to_the_wire():
    code = """
import sys, numpy as np, ddpm_prep
client = ddpm_prep.Client(sys.argv[1])
while True:
    client.prepare(np.zeros((1, 3, 128, 128), np.float32), seed=0, alpha_bar_t=0.5)
"""
    with Server("--max-shared-bytes=4MiB") as server:
        before = server.process.num_fds(), mapped(server.process.pid)
        with subprocess.Popen([sys.executable, "-c", code, server.address], cwd=ROOT) as trainer:
            wait_until(lambda: server.metric("shared_bytes_total") > 1 << 22)
            trainer.kill()
        wait_until(lambda: server.metric("shared_memory_bytes") == 0, 10)
        wait_until(lambda: (server.process.num_fds(), mapped(server.process.pid)) <= before)
        with server.client() as client:
            kept = [client.prepare(IMAGES, **CALL) for _ in range(20)]
            assert 0 < server.metric("shared_memory_bytes") <= 4 << 20
    assert all(np.array_equal(batch.x_t, X_T) for batch in kept)


@pytest.mark.extended
def test_a_killed_server_leaves_nothing_in_its_client():
    code = """
import sys, time, numpy as np, psutil, ddpm_prep
client = ddpm_prep.Client(sys.argv[1], timeout=1)
try:
    while True:
        client.prepare(np.zeros((8, 3, 256, 256), np.float32), seed=0, alpha_bar_t=0.5)
except ddpm_prep.Unavailable:
    pass
time.sleep(2.5)
print(open("/proc/self/maps").read().count("memfd:ddpm-prep"))
"""
    with Server() as server:
        command = [sys.executable, "-c", code, server.address]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as trainer:
            wait_until(lambda: server.metric("shared_bytes_total") > 1 << 26)
            server.kill()
            assert trainer.communicate(timeout=60)[0] == b"0\n"


def test_a_server_behind_a_forwarded_port_is_reached_by_the_wire():
    """Its process ids mean nothing here, as with a container or the far end of a tunnel."""
    prefix = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"]
    if run([*prefix, "true"]).returncode:
        pytest.skip("this user may not make a PID namespace")
    with Server(prefix=prefix) as server, server.client() as client:
        assert not client.info().shared_memory
        assert np.array_equal(client.prepare(IMAGES, **CALL).x_t, X_T)
        assert server.metric("shared_bytes_total") == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_users_server_is_reached_by_the_wire(server):
    code = """
import os, sys, numpy as np, ddpm_prep
def use():
    client = ddpm_prep.Client(sys.argv[1])
    x_t = client.prepare(np.ones((4, 3, 64, 64)), seed=0, alpha_bar_t=1).x_t
    print(client.info().shared_memory, (x_t == 1).all())
use()
os.setuid(65534)
use()
"""
    assert run_python(code, server.address).stdout.split() == ["True", "True", "False", "True"]


def test_a_client_maps_nothing_but_a_sealed_region_of_the_name_given(tmp_path):
    def offer(descriptor, size=4096):
        return regions.attach(prep_pb2.Region(name="n", pid=os.getpid(), fd=descriptor, size=size))

    def memfd(name, seals):
        descriptor = os.memfd_create(name, os.MFD_ALLOW_SEALING)
        os.ftruncate(descriptor, 4096)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
        return descriptor

    sealed = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
    (tmp_path / "weights").write_bytes(bytes(4096))
    good, *bad = memfd("ddpm-prep-n", sealed), memfd("ddpm-prep-n", 0), memfd("other", sealed)
    bad += [os.open(tmp_path / "weights", os.O_RDWR), *os.pipe()]
    assert len(offer(good).memory) == 4096
    with contextlib.suppress(OSError):  # Linux before 6.3 has no F_SEAL_EXEC.
        no_exec = os.memfd_create("ddpm-prep-n", 8)  # MFD_NOEXEC_SEAL, as under vm.memfd_noexec
        os.ftruncate(no_exec, 4096)
        fcntl.fcntl(no_exec, fcntl.F_ADD_SEALS, sealed)
        assert len(offer(no_exec).memory) == 4096
        os.close(no_exec)
    assert [offer(good, 8192), offer(1 << 20), *map(offer, bad)] == [None] * 7
    for descriptor in good, *bad:
        os.close(descriptor)


class ByHand:
    """A stock stub's kept-open call, with a region."""

    def __init__(self, server, size=4096):
        self._outbox = queue.SimpleQueue()
        self._call = server.stub().KeepOpen(iter(self._outbox.get, None), 60)
        self.region = self.send(share={"size": size}).region
        self.file = os.open(f"/proc/{self.region.pid}/fd/{self.region.fd}", os.O_RDWR)
        self.floats = np.frombuffer(mmap.mmap(self.file, size), np.float32)

    def send(self, **fields):
        self._outbox.put(prep_pb2.KeepOpenRequest(**fields))
        return next(self._call)

    def close(self):
        self._outbox.put(None)
        os.close(self.file)


def spans(**places):
    return [{"tensor": name, "offset": at, "length": size} for name, (at, size) in places.items()]


PREPARE = {"images": {"dtype": 1, "shape": [1, 1, 2, 2]}, "seed": 0, "alpha_bar_t": [1]}
PREPARE |= {"reply": {"outputs": ["OUTPUT_X_T"]}}
GOOD = {"images": (0, 16), "x_t": (17, 16)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": (4090, 16)}, "ends at byte 4106 of only 4096"),
        ({"x_t": (2**64 - 1, 2**64 - 1)}, "ends at byte"),
        ({"images": (0, 12)}, "images has 12 bytes"),
        ({"x_t": (64, 20)}, "x_t has 20 bytes but the tensor needs 16"),
        ({"weights": (64, 16)}, "neither an input nor an output"),
    ],
)
def test_a_bad_span_fails_its_own_call(server, client, change, message):
    with contextlib.closing(ByHand(server)) as line:
        line.floats[:4] = 1, 2, 3, 4
        line.send(prepare=PREPARE, region=line.region.name, spans=spans(**GOOD))
        assert np.frombuffer(line.floats.tobytes()[17:33], np.float32).tolist() == [1, 2, 3, 4]
        with pytest.raises(grpc.RpcError, match=message) as caught:
            line.send(prepare=PREPARE, region=line.region.name, spans=spans(**GOOD | change))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert np.array_equal(client.prepare(IMAGES, **CALL).x_t, X_T)


def test_a_region_cannot_be_resized_guessed_or_made_huge(server):
    with contextlib.closing(ByHand(server)) as line:
        for size in 0, 8192:
            with pytest.raises(PermissionError):
                os.ftruncate(line.file, size)
        assert not line.send(share={"size": 2**64 - 1}).HasField("region")
        with pytest.raises(grpc.RpcError, match="region has expired"):
            line.send(prepare=PREPARE, region="0" * 32, spans=spans(**GOOD))


def test_a_client_that_scribbles_cannot_spoil_what_others_share(host):
    nbytes, stop = 3 * 64 * 64 * 4, threading.Event()
    with host.client() as client, contextlib.closing(ByHand(host, 3 * nbytes)) as line:
        photos = client.upload(pixels(3, 3, 64, 64, seed=14))
        draw = {"image_set_id": photos.id, "global_batch_size": 1, "count": 1}
        places = {
            "x_t": (0, nbytes),
            "target": (nbytes, nbytes),
            "source_x0_hat": (2 * nbytes, nbytes),
        }

        def scribble():
            while not stop.is_set():
                line.floats[:] = 7

        scribbler = threading.Thread(target=scribble)
        scribbler.start()
        try:
            for position in range(20):
                request = draw | {"first_position": position, "model": {"name": "tiny"}}
                line.send(draw=request, region=line.region.name, spans=spans(**places))
        finally:
            stop.set()
            scribbler.join()
        hits = host.metric("cache_hits_total")
        batches = list(client.batches(photos, batch_size=1, seed=0, source="tiny", steps=20))
        assert host.metric("cache_hits_total") - hits == 20
        for batch in batches:
            fresh = client.reconstruct(batch.x_t, timesteps=batch.timesteps, source="tiny")
            assert np.array_equal(batch.source_x0_hat, fresh.source_x0_hat)
