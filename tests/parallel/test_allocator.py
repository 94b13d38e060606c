"""The heap's settings, in a process of their own."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests import support

SCRIPT = """
import resource, sys
from t5jax.parallel import allocator

if sys.argv[1] == "limited":
    resource.setrlimit(resource.RLIMIT_AS, (1 << 45, 1 << 45))
allocator.tune_heap()
print(open("/proc/self/smaps").read())
"""


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages"
)
@pytest.mark.parametrize("limit", ["unlimited", "limited"])
def test_heap_has_huge_pages_unless_address_space_is_limited(limit):
    command = [sys.executable, "-c", SCRIPT, limit]
    mappings = subprocess.check_output(command, cwd=support.ROOT, text=True, timeout=120)
    heap_fields = [part.split("VmFlags:") for part in mappings.split("[heap]")[1:]]
    has_huge_pages = any("hg" in flags.splitlines()[0].split() for _, flags, *_ in heap_fields)
    assert has_huge_pages == (limit == "unlimited")
    assert sum(int(fields.split("Rss:")[1].split()[0]) for fields, *_ in heap_fields) < 500_000
