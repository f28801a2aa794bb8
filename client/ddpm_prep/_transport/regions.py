"""Maps the memory that a server on this host offers to share."""

import mmap
import os
import sys
import weakref

from ddpm_prep._transport.recycling import Block
from ddpm_prep._wire.channel import REGION_PREFIX
from ddpm_prep.v1 import prep_pb2

# Each holds two descriptors, of which a process has few. Past this, results are copied out.
_MAX_MAPPED = 32
_mapped: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


def attach(region: prep_pb2.Region, server_id: str = "") -> Block | None:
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
            is_sealed = fcntl.fcntl(file, fcntl.F_GET_SEALS) == needed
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
    _mapped.add(memory)
    block = Block(memory, server_id, region.name, to_server)
    return block if refresh(block) else None


def refresh(block: Block) -> bool:
    """Drop the trainer's own copies of pages, so that its view shows the region again.

    False if it has locked them. Locking, as by mlockall, copies them for good.
    """
    try:
        block.memory.madvise(mmap.MADV_DONTNEED)
    except OSError:
        return False
    return True


def are_scarce() -> bool:
    return len(_mapped) > _MAX_MAPPED
