"""A limit, not a peer: the same bytes over TCP into reused buffers, with no compute."""

import socket
import struct
from contextlib import contextmanager

import numpy as np

from benchmarks.peers import child_server

HEADER = struct.Struct("<QQ")
LARGEST = 512 << 20


def serve():
    buffer = memoryview(np.empty(LARGEST, np.uint8))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(listener.getsockname()[1], flush=True)
        connection, _ = listener.accept()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while header := connection.recv(HEADER.size, socket.MSG_WAITALL):
        up, down = HEADER.unpack(header)
        connection.recv_into(buffer, up, socket.MSG_WAITALL)
        connection.sendall(buffer[:down])


@contextmanager
def connect():
    """Its replies are its request's tensors, all but the last."""
    buffer = np.empty(LARGEST, np.uint8)
    with child_server(__name__) as port, socket.create_connection(("127.0.0.1", port)) as peer:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def prepare(_, *tensors):
            size, count = tensors[0].nbytes, len(tensors)
            peer.sendall(HEADER.pack(size * count, size * (count - 1)))
            for tensor in tensors:
                peer.sendall(tensor)
            received = peer.recv_into(buffer, size * (count - 1), socket.MSG_WAITALL)
            return buffer[:received].view(np.float32).reshape(count - 1, *tensors[0].shape)

        yield prepare
