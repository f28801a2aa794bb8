"""Start-up time and peak host memory, against diffusers' `from_pretrained` and a read of the files.

The pipeline has Flux's shapes at a smaller depth, random bfloat16 weights, and about GIGABYTES of
files (default 3). Each contender is a new process, timed from its start, with the files cached.
Memory is the peak resident size, which counts the libraries and the pages of mapped files.

    python -m benchmarks.loading [GIGABYTES [DEVICE]]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import diffusers
import torch
import transformers

from benchmarks.timing import describe_machine, table
from tests.support import pipelines
from tests.support.harness import PeakMemory, Server, run_python

ROUNDS = 3
HEADER = ["Start-up", "Seconds", "Over diffusers", "Peak memory, GB", "Over the files"]
DIFFUSERS = """
import pathlib, sys, diffusers, torch
diffusers.FluxPipeline.from_pretrained(sys.argv[1], torch_dtype=torch.bfloat16).to(sys.argv[2])
for path in pathlib.Path(sys.argv[1]).rglob("*.safetensors"):
    with open(path, "rb") as file:
        while file.read(1 << 22):
            pass
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def save_pipeline(folder, gigabytes):
    """As in Flux, the transformer has about 70% of the weights and T5 the rest."""
    pipeline = pipelines.build("flux")
    text = transformers.T5Config(
        vocab_size=pipeline.text_encoder_2.config.vocab_size,
        d_model=1024,
        d_ff=4096,
        num_heads=16,
        num_layers=max(1, round(9 * gigabytes)),
        feed_forward_proj="gated-gelu",
    )
    pipeline.text_encoder_2 = transformers.T5EncoderModel(text).bfloat16()
    pipeline.transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=max(1, round(5 * gigabytes)),
        num_single_layers=max(1, round(11 * gigabytes)),
        num_attention_heads=8,
        joint_attention_dim=1024,
        pooled_projection_dim=8,
        guidance_embeds=True,
    )
    pipeline.to(torch.bfloat16).save_pretrained(folder)
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


def with_diffusers(folder, device):
    began = time.perf_counter()
    result = run_python(DIFFUSERS, folder, device)
    assert result.returncode == 0, result.stderr
    return time.perf_counter() - began, 1024 * int(result.stdout)


def with_server(folder, device):
    began = time.perf_counter()
    server = Server(f"--model=m={folder},weights=bfloat16", f"--device={device}", wait=False)
    with server, PeakMemory(server.process.pid) as memory:
        server.await_serving(seconds=1800)
        seconds = time.perf_counter() - began
    return seconds, memory.peak


def main(gigabytes=3, device="cpu"):
    describe_machine("torch", "diffusers", "transformers")
    contenders = {"from_pretrained and one read": with_diffusers, "ddpm-prep serve": with_server}
    results = {name: [] for name in contenders}
    with tempfile.TemporaryDirectory() as folder:
        size = save_pipeline(Path(folder), float(gigabytes))
        for _ in range(ROUNDS):
            for name, start in contenders.items():
                results[name].append(start(folder, device))
    medians = {n: list(map(statistics.median, zip(*r, strict=True))) for n, r in results.items()}
    theirs, _ = medians["from_pretrained and one read"]
    rows = [
        (name, f"{took:.1f}", f"{took / theirs:.2f}x", f"{peak / 1e9:.2f}", f"{peak / size:.2f}x")
        for name, (took, peak) in medians.items()
    ]
    table(f"{size / 1e9:.2f} GB of bfloat16 weights on {device}", HEADER, rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
