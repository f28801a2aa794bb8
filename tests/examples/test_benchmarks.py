"""The benchmarks that train run to their end at their smallest size. No timing is judged."""

import sys

import pytest
from PIL import Image

from tests.support import models
from tests.support.harness import run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def printed_by(name, *arguments):
    result = run([sys.executable, "-m", f"benchmarks.{name}", *map(str, arguments)], timeout=880)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("family", "parts", "comparisons"), [("sd", ["set"], 2), ("sdxl", ["server", "crops"], 1)]
)
def test_pipeline(family, parts, comparisons):
    printed = printed_by("pipeline", "small", "--rounds=1", "--family", family, "--only", *parts)
    assert printed.count("| DDPM-PA from a recording |") == comparisons
    assert printed.count("The whole cost") == comparisons
    assert ("A stream with no trainer" in printed) == ("server" in parts)


def test_step():
    printed = printed_by("step", "--small", "--rounds=1")
    assert printed.count("| DDPM-PA in-process |") == 2
    assert "The whole cost" in printed


def test_a_long_adaptation(tmp_path):
    model = models.save(tmp_path / "model", models.small_unet(sample_size=32), flat=True)
    briefly = "--steps=2", "--samples=2", "--sampling-steps=2", "--sets=sepia", "--seeds=0"
    printed = printed_by("adaptation", "long", *briefly, "--model", model, "--out", tmp_path)
    assert "| sepia | 0 | ddpm-pa | 0% |" in printed
    assert "| sepia | 0 | plain | 0% |" in printed
    with Image.open(tmp_path / "long/sepia.png") as grid:
        assert grid.height == 4 * 100
