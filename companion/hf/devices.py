"""The device for a model that we load, and what that device can do."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from companion.errors import CompanionError

# transformers loads weights in several threads, and converting them on MPS can then crash Python.
LOAD_IN_ONE_THREAD = "HF_DEACTIVATE_ASYNC_LOAD", "1"


def best_device() -> torch.device:
    """A CUDA GPU, or else Apple's, or else the CPU. COMPANION_DEVICE=cpu keeps to the CPU."""
    if kept_to_cpu():
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def kept_to_cpu() -> bool:
    wish = os.environ.get("COMPANION_DEVICE", "").strip()
    if wish.lower() not in ("", "cpu"):
        raise CompanionError(
            f'COMPANION_DEVICE is {wish!r}, but it can only be "cpu". Unset it to use a GPU, and '
            "choose among several with CUDA_VISIBLE_DEVICES."
        )
    return bool(wish)


def has_native_bfloat16(device: torch.device) -> bool:
    """True for GPUs from Ampere on, and for CPUs from Zen 4 and Sapphire Rapids on.

    `torch.cuda.is_bf16_supported()` also says yes on a T4, which only emulates it.
    """
    if device.type == "cpu":
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def total_memory(device: torch.device) -> int:
    """The bytes of a CUDA GPU, or else of the machine, within any limit that a container sets."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    sizes = [psutil.virtual_memory().total]
    for name in "memory.max", "memory/memory.limit_in_bytes":  # cgroup v2, v1
        with suppress(OSError, ValueError):  # With no limit, the file is absent or says "max".
            sizes.append(int(Path("/sys/fs/cgroup", name).read_text(encoding="ascii")))
    return min(sizes)


def is_out_of_gpu_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)


@contextmanager
def within_gpu_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_gpu_memory(error):
            raise
        raise CompanionError(
            "The GPU ran out of memory. Unless it has bfloat16 of its own, a model in half "
            "precision takes twice its size for this work. To use the CPU, set the environment "
            "variable COMPANION_DEVICE to cpu, or pass a model that is on the CPU."
        ) from None
