"""Atheris targets for the decoders. A target may raise ddpm_prep.Error, and nothing else.

Run them with scripts/fuzz.sh. The first byte of an input chooses among a target's entry points.
"""

import importlib
import io
import json
import sys
import tempfile
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import atheris
import numpy as np
import safetensors.numpy
from PIL import Image

from ddpm_prep import Error, Limits, Schedule, load_images
from ddpm_prep._files import limits
from ddpm_prep._transport import routes
from ddpm_prep._transport.shapes import MessageShapes
from ddpm_prep._wire import channel, codec, framing
from ddpm_prep.v1 import prep_pb2
from ddpm_prep_server.cli import step_files
from ddpm_prep_server.models import spec
from ddpm_prep_server.models.host import ModelHost
from ddpm_prep_server.rpc.gate import Incoming
from ddpm_prep_server.rpc.service import Service
from ddpm_prep_server.sharing.admission import Admission
from tests.support.harness import normal, pixels
from tests.support.messages import valid_requests
from tests.wire.test_malformed import assert_parses_as_stock

REQUESTS = valid_requests(side=2)
SERIALIZED = [request.SerializeToString() for request in REQUESTS.values()]
FOLDER = tempfile.TemporaryDirectory()


def framing_target():
    def parse_as(message_type):
        return lambda raw: assert_parses_as_stock(message_type, raw)

    reply = codec.serialize(prep_pb2.PrepareResponse(), {"x_t": normal(1, 1, 2, 2)}, "batch")
    types = [*map(type, REQUESTS.values()), prep_pb2.PrepareResponse]
    shapes = MessageShapes((), (("x_t", (1, 1, 2, 2), np.dtype("f4")),))
    read = partial(routes.read_reply, shapes)
    return [*zip(map(parse_as, types), [*SERIALIZED, reply], strict=True), (read, reply)]


def service_target():
    limits = Limits(max_message_bytes=1 << 20, max_image_set_bytes=1 << 24, max_timesteps=2000)
    service = Service(ModelHost([], "cpu"), None, limits, "fuzz")
    methods = service.unary_methods() | {"KeepOpen": service.keep_open}

    def call(name):
        def run(raw):
            incoming = Incoming(name, iter([raw]), str, Admission(limits))
            incoming.max_request_bytes = limits.max_message_bytes
            return methods[name](incoming)

        return run

    call("Upload")(REQUESTS["Upload"].SerializeToString())
    shared = prep_pb2.KeepOpenRequest(
        reconstruct={"x_t": {"dtype": 1, "shape": [1, 1, 2, 2]}, "alpha_bar_t": [0.5]},
        region=service.regions.create(4096).name,
        spans=[
            {"tensor": name, "offset": 16 * at, "length": 16}
            for at, name in enumerate(["x_t", "source_prediction", "source_x0_hat"])
        ],
    )
    shared.reconstruct.source_prediction.CopyFrom(shared.reconstruct.x_t)
    captioned = prep_pb2.UploadRequest(
        prompts=["a"], source_prompts=["b", "c"], source_conditions={}
    )
    captioned.MergeFrom(REQUESTS["Upload"])
    more = [(call("KeepOpen"), shared), (call("Upload"), captioned)]
    for run, request in more:
        run(request.SerializeToString())
    entries = zip(map(call, REQUESTS), SERIALIZED, strict=True)
    return [*entries, *((run, request.SerializeToString()) for run, request in more)]


def texts_target():
    def config(raw):
        try:
            parsed = json.loads(raw)
        except (ValueError, RecursionError):
            return
        Schedule.from_diffusers(parsed)

    def text(parse):
        return lambda raw: parse(raw.decode(errors="replace"))

    keys = {"beta_schedule": "linear", "beta_start": 0.1, "beta_end": 0.2, "snr_shift_scale": 3}
    keys |= {"num_train_timesteps": 9, "rescale_betas_zero_snr": 1, "prediction_type": "sample"}
    return [
        (config, json.dumps(keys).encode()),
        (config, b'{"trained_betas": [0.1, 0.2], "snr_shift_scale": 2, "_class_name": "DDPM"}'),
        (text(spec.parse), b"m=a/b,size=8x8,micro_batch=2,autocast=float16,compile=true"),
        (text(channel.is_local), b"ipv6:[::1]:1,127.0.0.1:2"),
    ]


def files_target():
    def file(suffix, read):
        def run(raw):
            path = Path(FOLDER.name, f"file{suffix}")
            path.write_bytes(raw)
            read(path)

        return run

    limits.MAX_PIXELS = 1 << 20
    entries = []
    for suffix, mode in (".png", "RGBA"), (".jpg", "RGB"), (".gif", "P"), (".tiff", "CMYK"):
        buffer = io.BytesIO()
        Image.fromarray(pixels(4, 4, 3)).convert(mode).save(
            buffer, Image.registered_extensions()[suffix]
        )
        entries.append((file(suffix, load_images), buffer.getvalue()))
    step, buffer = {"x_t": normal(1, 1, 2, 2)}, io.BytesIO()
    np.savez(buffer, schedule="linear", **step)
    entries.append((file(".npz", step_files.load), buffer.getvalue()))
    return [*entries, (file(".safetensors", step_files.load), safetensors.numpy.save(step))]


def instrument():
    """Add coverage feedback to our own functions, except those that kernels are made of."""
    importlib.import_module("ddpm_prep._files.image_files")
    for name, module in list(sys.modules.items()):
        if name.startswith("ddpm_prep") and not any(
            p in name for p in ("formulas", "compute", "v1")
        ):
            owned = [v for v in vars(module).values() if getattr(v, "__module__", None) == name]
            owned += [v for c in owned if isinstance(c, type) for v in vars(c).values()]
            for function in (getattr(value, "__wrapped__", value) for value in owned):
                if hasattr(function, "__code__") and "ddpm_prep" in function.__code__.co_filename:
                    atheris.instrument_func(function)


def main():
    warnings.simplefilter("ignore")
    framing.SMALL_BYTES = 0  # so that short inputs reach the in-place parser
    entries = globals()[f"{sys.argv.pop(1)}_target"]()
    for number, (_, example) in enumerate(entries):
        Path(sys.argv[1], f"example-{number}").write_bytes(bytes([number]) + example)

    def run(data):
        if data:
            with suppress(Error):
                entries[data[0] % len(entries)][0](data[1:])

    instrument()
    atheris.Setup(sys.argv, run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
