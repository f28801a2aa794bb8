"""Makes the calls that run.py asks for, through the generated Python stub alone."""

import os
import sys

import grpc
from google.protobuf import json_format

from ddpm_prep.v1 import prep_pb2, prep_pb2_grpc


def main() -> None:
    address = os.environ.get("DDPM_PREP_ADDRESS", "127.0.0.1:50051")
    token = os.environ.get("DDPM_PREP_TOKEN")
    metadata = [("authorization", f"Bearer {token}")] if token else []
    stub = prep_pb2_grpc.PrepServiceStub(grpc.insecure_channel(address))
    for line in sys.stdin:
        method, *messages = line.split("\t")
        request_type = getattr(prep_pb2, f"{method}Request")
        requests = [json_format.Parse(message, request_type()) for message in messages]
        body = iter(requests) if method == "UploadPieces" else requests[0]
        try:
            response = getattr(stub, method)(body, timeout=60, metadata=metadata)
            print(0, json_format.MessageToJson(response, indent=None), sep="\t")
        except grpc.RpcError as error:
            print(error.code().value[0], "{}", sep="\t")


if __name__ == "__main__":
    main()
