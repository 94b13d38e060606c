"""Settings of glibc's allocator, which holds all arrays when JAX runs on a CPU."""

import ctypes
import mmap
import resource
from pathlib import Path

from t5jax.parallel.device_info import get_host_memory_bytes

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.
_OVERCOMMIT_MODE, _STRICT_OVERCOMMIT = Path("/proc/sys/vm/overcommit_memory"), "2"


def tune_heap() -> None:
    """Makes all threads allocate from one heap, which has huge pages and never shrinks.

    A step allocates the same large buffers every time. By default glibc returns them to the system,
    and the next step incurs a page fault on every page.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    libc.mallopt(_M_ARENA_MAX, 1)
    if not _is_address_space_limited():
        _request_huge_pages(libc, get_host_memory_bytes() // 2)


def _is_address_space_limited() -> bool:
    """Returns whether memory that is reserved but never touched counts against a limit."""
    limits = (resource.getrlimit(name)[0] for name in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return any(limit != resource.RLIM_INFINITY for limit in limits) or (
        _OVERCOMMIT_MODE.exists() and _OVERCOMMIT_MODE.read_text().strip() == _STRICT_OVERCOMMIT
    )


def _request_huge_pages(libc: ctypes.CDLL, size: int) -> None:
    """Extends the heap by `size` bytes of address space, which take memory only once they are used.

    glibc's own setting, `glibc.malloc.hugetlb`, is read before Python starts.
    """
    libc.malloc.restype = ctypes.c_void_p
    if address := libc.malloc(ctypes.c_size_t(size)):
        start = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        libc.madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))
