"""Tune how memory is allocated, and hand freed memory back to the system."""

import ctypes
import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_M_ARENA_MAX = -8  # from malloc.h


def free_memory() -> None:
    """Collect garbage, and make the C library give up the pages that it would keep for reuse."""
    gc.collect()
    trim()


def trim() -> None:
    """The second half of `free_memory`, which is quick enough to call inside a loop."""
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # only glibc has it


def share_one_heap() -> None:
    """Stop glibc from giving each new thread a heap of its own, whose end `trim` cannot free."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "mallopt"):
        library.mallopt(_M_ARENA_MAX, 1)


def use_huge_pages() -> None:
    """Have PyTorch keep large tensors in huge pages, which cause fewer page faults.

    PyTorch reads the setting only once, so this must be called before it is imported.
    """
    if "torch" not in sys.modules and Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@contextmanager
def trimming(seconds: float = 1) -> Iterator[None]:
    """Call `trim` at this interval, while native code that frees much memory is running."""
    done = threading.Event()

    def keep_trimming() -> None:
        while not done.wait(seconds):
            trim()

    (thread := threading.Thread(target=keep_trimming, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
