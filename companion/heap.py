"""Hand freed memory back to the system."""

import ctypes
import gc
import sys


def free_memory() -> None:
    """Collect garbage, and make the C library give up the pages that it would keep for reuse."""
    gc.collect()
    trim()


def trim() -> None:
    """The second half of `free_memory`, which is quick enough to call inside a loop."""
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # only glibc has it
