"""Compares batches to the bit, and edits a recording's files."""

import hashlib
import json

import numpy as np

from ddpm_prep import MissingOutput
from ddpm_prep._core.arrays import to_host

TENSORS = (
    *("x_t", "noise", "target", "images", "pixels", "source_pixels", "image_indices"),
    *("source_prediction", "source_x0_hat", "adapted_prediction", "adapted_x0_hat"),
    *("timesteps", "alpha_bar_t", "snr"),
)


def bits(tensor):
    if tensor is None:
        return None
    host = to_host("the tensor", tensor)
    return type(tensor), str(tensor.dtype), host.shape, hashlib.sha256(host.tobytes()).hexdigest()


def contents(batch, without=()):
    """All that a trainer can read of a batch, but for its item."""
    found = {name: bits(rows) for name, rows in batch.conditions.items()}
    for name in set(TENSORS) - set(without):
        try:
            found[name] = bits(getattr(batch, name))
        except MissingOutput:
            found[name] = "missing"
    form = batch.step, batch.shape, batch.schedule, batch.prediction_type
    return found | {"form": form, "reconstruction": bits(batch.reconstruct(batch.x_t))}


def assert_same(replayed, live, without=()):
    replayed, live = list(replayed), list(live)
    assert len(replayed) == len(live) > 0
    for found, expected in zip(replayed, live, strict=True):
        assert contents(found, without) == contents(expected, without)


def snapshot(folder):
    """Each file's content, and the time at which it was written."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def edit_manifest(folder, edit):
    """Change the manifest, and give it the checksum that docs/recordings.md specifies."""
    path = folder / "recording.json"
    fields = json.loads(path.read_text())
    del fields["sha256"]
    edit(fields)
    rest = '",' + json.dumps(fields)[1:]
    path.write_text('{"sha256":"' + hashlib.sha256(rest.encode()).hexdigest() + rest)


def edit_first_part(folder, edit):
    """Change a part's header and its steps, with all the checksums right."""

    def in_manifest(manifest):
        part = manifest["parts"][0]
        content = (folder / part["file"]).read_bytes()
        start = 8 + int(np.frombuffer(content[:8], "<u8")[0])
        header = json.loads(content[8:start])
        steps = json.loads(header["__metadata__"]["steps"])
        edit(header, steps)
        text = json.dumps(header | {"__metadata__": {"steps": json.dumps(steps)}}).encode()
        content = len(text).to_bytes(8, "little") + text + content[start:]
        part["file"] = f"parts/000000000-{hashlib.sha256(content).hexdigest()}.safetensors"
        part["bytes"] = len(content)
        (folder / part["file"]).write_bytes(content)

    edit_manifest(folder, in_manifest)
