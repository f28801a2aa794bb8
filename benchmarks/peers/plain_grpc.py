"""grpcio and NumPy with stock generated stubs, one message each way."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np

from benchmarks.peers import child_server, numpy_job
from ddpm_prep.v1 import prep_pb2, prep_pb2_grpc

OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
INPUTS = ["images", "noise", "source_prediction", "adapted_prediction"]
OUTPUTS = ["x_t", "source_x0_hat", "adapted_x0_hat"]


def write(message, names, arrays):
    for name, array in zip(names, arrays, strict=False):
        field = getattr(message, name)
        field.dtype, field.shape[:], field.data = 1, array.shape, array.tobytes()


def read(message, names):
    fields = [getattr(message, name) for name in names if message.HasField(name)]
    return [np.frombuffer(field.data, np.float32).reshape(field.shape) for field in fields]


class Service(prep_pb2_grpc.PrepServiceServicer):
    def Prepare(self, request, context):
        results = numpy_job.prepare(np.array(request.alpha_bar_t[:]), *read(request, INPUTS))
        response = prep_pb2.PrepareResponse()
        write(response.batch, OUTPUTS, results)
        return response


def serve():
    server = grpc.server(ThreadPoolExecutor(4), options=OPTIONS)
    prep_pb2_grpc.add_PrepServiceServicer_to_server(Service(), server)
    print(server.add_insecure_port("127.0.0.1:0"), flush=True)
    server.start()
    server.wait_for_termination()


@contextmanager
def stock_client(address):
    with grpc.insecure_channel(address, OPTIONS) as channel:
        stub = prep_pb2_grpc.PrepServiceStub(channel)

        def prepare(alpha_bar_t, *tensors):
            request = prep_pb2.PrepareRequest(alpha_bar_t=alpha_bar_t.tolist())
            write(request, INPUTS, tensors)
            return read(stub.Prepare(request, 120, wait_for_ready=True).batch, OUTPUTS)

        yield prepare


@contextmanager
def connect():
    with child_server(__name__) as port, stock_client(f"127.0.0.1:{port}") as prepare:
        yield prepare
