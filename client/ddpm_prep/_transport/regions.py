"""Maps the memory that a server on this host offers to share."""

import mmap
import os
import sys
import weakref

from ddpm_prep._transport.recycling import Buffer
from ddpm_prep._wire.channel import REGION_PREFIX
from ddpm_prep.v1 import prep_pb2

# Each mapped region holds file descriptors, of which a process has few. Past this many, batches get
# a copy of their tensors, so that their region is freed at once.
_MAX_MAPPED = 32
# Not a WeakSet, whose callback would run in the user's thread and could swallow a Ctrl-C.
_mapped: "set[weakref.ref[mmap.mmap]]" = set()


def attach(region: prep_pb2.Region, server_id: str = "") -> Buffer | None:
    """None if the region is on another host, or another container's or user's.

    The server chooses only two numbers, and whatever they lead to is opened only if it is a memfd
    with the region's random name. Its seals mean that no access to it can ever fault.
    """
    if sys.platform != "linux" or not region.size:
        return None
    import fcntl

    try:
        handle = os.open(f"/proc/{region.pid}/fd/{region.fd}", os.O_PATH)
    except OSError:
        return None
    try:
        path = f"/proc/self/fd/{handle}"
        if os.readlink(path) != f"/memfd:{REGION_PREFIX}{region.name} (deleted)":
            return None
        with open(path, "r+b", buffering=0) as file:
            needed = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
            seals = fcntl.fcntl(file, fcntl.F_GET_SEALS)  # A kernel may add F_SEAL_EXEC.
            is_sealed = seals & needed == needed
            status = os.fstat(file.fileno())
            if not is_sealed or (status.st_uid, status.st_size) != (os.geteuid(), region.size):
                return None
            to_server = mmap.mmap(file.fileno(), region.size)
            # The trainer's view is copy-on-write, so what it or a forked worker writes into a batch
            # reaches no other process.
            memory = mmap.mmap(file.fileno(), region.size, access=mmap.ACCESS_COPY)
    except OSError:
        return None
    finally:
        os.close(handle)
    _mapped.difference_update([each for each in _mapped.copy() if each() is None])
    _mapped.add(weakref.ref(memory))
    buffer = Buffer(memory, server_id, region.name, to_server)
    return buffer if refresh(buffer) else None


def refresh(buffer: Buffer) -> bool:
    """Drop the pages that the trainer wrote to, so that its view shows the region again.

    False if the process has locked its memory, as by mlockall. Its view is then a private copy for
    good, which would never show what the server writes.
    """
    try:
        buffer.memory.madvise(mmap.MADV_DONTNEED)
    except OSError:
        return False
    return True


def too_many_mapped() -> bool:
    return sum(each() is not None for each in _mapped.copy()) > _MAX_MAPPED
