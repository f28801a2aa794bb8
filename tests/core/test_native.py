"""When kernels are rebuilt, and how many threads the server uses."""

import os
import sys

import pytest

from tests.support.harness import Server, run

KERNEL = """
import formula
from ddpm_prep_server.compute import native

native.inlined(formula.scale)

def kernel(x):
    return formula.scale(x)

compiled = native.compiled(native.named_after(kernel, formula.scale), (native.numba.int64,))
print(compiled(1), "cached" if compiled.stats.cache_hits else "built")
"""
ONE_CORE = {
    "v1": "mkdir cpu && echo 50000 >cpu/cpu.cfs_quota_us && echo 50000 >cpu/cpu.cfs_period_us",
    "v2": "echo 100000 100000 >cpu.max",
}
REPORTER = """
import json, sys, torch
from ddpm_prep_server.compute import native
from tests.support.factories import tiny

threads = {"event": "threads", "kernels": native.CORES, "torch": torch.get_num_threads()}
print(json.dumps(threads), file=sys.stderr)
"""


@pytest.mark.extended
def test_a_cached_kernel_is_rebuilt_when_a_constant_changes(tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL)

    def outcome(constant, literal):
        source = f"FACTOR = {constant}\ndef scale(x):\n    return FACTOR * x + {literal}\n"
        (tmp_path / "formula.py").write_text(source)
        result = run([sys.executable, "-B", tmp_path / "kernel.py"])
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    assert outcome(2, 10) == "12 built"
    assert outcome(2, 10) == "12 cached"
    assert outcome(3, 10) == "13 built"
    assert outcome(3, 20) == "23 built"


def in_container(version):
    """A command prefix whose process sees a quota of one core, in a mount namespace of its own."""
    quota = f"mount -t tmpfs quota /sys/fs/cgroup && (cd /sys/fs/cgroup && {ONE_CORE[version]})"
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{quota} && exec "$@"', "-"]
    if len(os.sched_getaffinity(0)) < 2 or run([*prefix, "true"]).returncode:
        pytest.skip("this needs two cores, and the right to make a mount namespace")
    return prefix


def test_a_cpu_quota_limits_the_kernels_and_torch(tmp_path, monkeypatch):
    for name in "OMP_NUM_THREADS", "MKL_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "reporter.py").write_text(REPORTER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with Server("--model=m=reporter:tiny", "--device=cpu", prefix=in_container("v2")) as server:
        assert server.events("threads") == [{"event": "threads", "kernels": 1, "torch": 1}]


def test_an_older_quota_counts_too_and_the_operators_setting_stays():
    code = (
        "import os; from ddpm_prep_server.compute import native; native.limit_library_threads(); "
        "print(native.CORES, os.environ['OMP_NUM_THREADS'])"
    )
    result = run([*in_container("v1"), sys.executable, "-c", code], {"OMP_NUM_THREADS": "7"})
    assert result.stdout == "1 7\n", result.stderr
