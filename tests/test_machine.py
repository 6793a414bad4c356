import os
import subprocess
import sys

import pytest

from atprompt import machine

MIB = 2**20


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 64 * MIB}),
        ("0::/", {"memory.max": 64 * MIB}),
        ("5:cpu:/other\n4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": 64 * MIB, "memory.max": "max"}),
        ("4:memory:/docker/hidden", {"memory/memory.limit_in_bytes": 64 * MIB}),
    ],
)
def test_memory_follows_cgroups(tmp_path, monkeypatch, membership, limits):
    for name, text in (limits | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    assert machine.host_memory.__wrapped__() == 64 * MIB


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_ulimit_and_affinity_are_followed():
    program = f"""
import os, resource
from atprompt import machine
resource.setrlimit(resource.RLIMIT_AS, ({256 * MIB}, {256 * MIB}))
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(machine.host_memory(), machine.usable_cores())
"""
    memory, cores = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert 128 * MIB < memory < 256 * MIB and cores == 1
