"""Hand freed memory back to the system."""

import ctypes
import gc
import sys


def free_memory() -> None:
    """Collect garbage, and make the C library give up the pages that it would keep for reuse."""
    gc.collect()
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # only glibc has it
