"""Where both examples get their batches: from a server as they train, or from a recording.

Without --address, the server and the trainer would share a device. So the run's frozen work is
recorded first and the server is closed, which leaves the trainer all of the device and its memory.
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import ddpm_prep
import ddpm_prep_server
from ddpm_prep_server.models.fingerprints import fingerprint


def add_arguments(parser: argparse.ArgumentParser, source: str) -> None:
    group = parser.add_argument_group("the frozen work")
    add = group.add_argument
    add("--address", default=os.environ.get("DDPM_PREP_ADDRESS"), help="a server with --model")
    add("--source", default=source, help="its name on that server (%(default)s)")
    add("--tls-ca", help="use TLS, with these roots")
    add("--model-options", help="without --address, as for `ddpm-prep serve`: offload=true,...")
    add = group.add_mutually_exclusive_group().add_argument
    add(
        "--recording",
        type=Path,
        metavar="FOLDER",
        help="record the batches here unless they are, and train from that "
        "(OUT/recording, if there is no --address)",
    )
    add("--live", action="store_true", help="record nothing, and keep the server while training")


def recording_folder(args: argparse.Namespace) -> Path | None:
    """None for a live run. Each rank records its own share."""
    if args.live or (args.address and not args.recording):
        return None
    folder = args.recording or args.out / "recording"
    if torch.distributed.is_initialized():
        return folder / f"rank-{torch.distributed.get_rank()}"
    return folder


def connect(args: argparse.Namespace, device: Any) -> ddpm_prep.Client:
    if args.address:
        if args.model_options:
            sys.exit("error: with --address, the model's options are set where it is served")
        return ddpm_prep.Client(args.address, tls_ca=args.tls_ca)
    spec = f"{args.model},{args.model_options}" if args.model_options else args.model
    return ddpm_prep_server.embedded(models={args.source: spec}, device=device)


def hosted_model(args: argparse.Namespace, client: ddpm_prep.Client) -> ddpm_prep.ModelInfo:
    models = client.info().models
    if args.source not in models:
        sys.exit(f"error: --source is {args.source!r}, but the server hosts {sorted(models)}")
    return models[args.source]


def check_same_model(
    args: argparse.Namespace,
    info: ddpm_prep.ModelInfo,
    load: Callable[[torch.dtype], torch.nn.Module],
) -> None:
    """The losses compare a model with what it was, so the server must host that very model.

    A server's `weights=` rounds them, so each type is tried. The largest models are stored in
    bfloat16, which comes first.
    """
    if not (args.address or args.model_options):  # The server has just loaded --model as it is.
        return
    types = torch.bfloat16, torch.float16, torch.float32
    if not any(fingerprint(load(dtype)) == info.fingerprint for dtype in types):
        sys.exit(
            f"error: --model {args.model} has other weights than the model that the server hosts "
            f"as {args.source!r}; they must be the same model"
        )


class Batches:
    """The batches of `client.batches`, live or by way of a recording.

    The saved state is the live stream's either way, so a run that began one way resumes the other.
    """

    def __init__(self, open_stream: Callable[..., Any], recording: Path | None, device: Any):
        self._live = self._stream = open_stream(device=None if recording else device)
        if recording:
            # A recording that is there already is checked against the stream, and not made again.
            ddpm_prep.record(self._live, recording)
            self._stream = ddpm_prep.replay(recording, device=device, rank=0, world_size=1)

    def __iter__(self) -> Iterator[ddpm_prep.Batch]:
        return iter(self._stream)

    def state_dict(self) -> dict[str, Any]:
        return self._live.state_dict() | {"step": self._stream.state_dict()["step"]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The first text_to_image.py had a stream of another kind. Only its step carries over.
        if state.get("kind") != "prepare_each":
            self._live.load_state_dict(state)  # It refuses the state of another run.
        self._stream.load_state_dict(self._stream.state_dict() | {"step": state["step"]})
