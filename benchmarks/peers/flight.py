"""Arrow Flight: one DoExchange kept open for each shape, and DoGet for streams. Zero-copy."""

import json
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
from pyarrow import flight

from benchmarks.peers import child_server, numpy_job


def to_batch(arrays):
    return pa.record_batch([a.ravel() for a in arrays], [str(n) for n in range(len(arrays))])


def from_batch(batch, shape):
    return [column.to_numpy().reshape(shape) for column in batch.columns]


class Server(flight.FlightServerBase):
    def do_exchange(self, context, descriptor, reader, writer):
        shape = json.loads(descriptor.command)
        for number, chunk in enumerate(reader):
            alpha_bar_t = np.frombuffer(chunk.app_metadata)
            batch = to_batch(numpy_job.prepare(alpha_bar_t, *from_batch(chunk.data, shape)))
            if number == 0:
                writer.begin(batch.schema)
            writer.write_batch(batch)

    def do_get(self, context, ticket):
        from benchmarks.peers import in_process

        shape, steps = json.loads(ticket.ticket)
        draw = in_process.drawer(shape)
        batches = (to_batch([tensor.numpy() for tensor in draw()]) for _ in range(steps))
        schema = pa.schema([("0", pa.float32()), ("1", pa.float32())])
        return flight.GeneratorStream(schema, batches)


def serve():
    server = Server("grpc://127.0.0.1:0")
    print(server.port, flush=True)
    server.serve()


@contextmanager
def client():
    with child_server(__name__) as port:
        yield flight.connect(f"grpc://127.0.0.1:{port}")


@contextmanager
def connect():
    exchanges = {}
    with client() as connection:

        def prepare(alpha_bar_t, *tensors):
            shape, batch = tensors[0].shape, to_batch(tensors)
            if (shape, len(tensors)) not in exchanges:
                descriptor = flight.FlightDescriptor.for_command(json.dumps(shape))
                exchanges[shape, len(tensors)] = connection.do_exchange(descriptor)
                exchanges[shape, len(tensors)][0].begin(batch.schema)
            writer, reader = exchanges[shape, len(tensors)]
            writer.write_with_metadata(batch, alpha_bar_t.tobytes())
            return from_batch(reader.read_chunk().data, shape)

        yield prepare
        for writer, _ in exchanges.values():
            writer.close()


def stream(connection, shape, steps):
    """[x_t, noise] for each step, made by torch and diffusers."""
    for chunk in connection.do_get(flight.Ticket(json.dumps([shape, steps]))):
        yield from_batch(chunk.data, shape)
