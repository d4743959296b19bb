"""Where work runs: the device, its precision, its batch size and its memory."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from advlib.errors import InputError

# CUDA has a class for it; cuBLAS, cuDNN, MPS and the CPU only say so.
OUT_OF_MEMORY = re.compile("out of memory|allocate memory|not enough memory|ALLOC_FAILED|ALLOCATION_FAILED")


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, else ADVLIB_DEVICE, else the first of CUDA, MPS and the CPU that works."""
    if name in (None, "auto"):
        name = os.environ.get("ADVLIB_DEVICE") or "auto"
    if name == "auto":
        name = _best_device()
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError):  # which one depends on how torch was built
        raise InputError(f"Device {str(name)!r} is not available here; use 'auto' or 'cpu'.") from None


@cache
def _best_device() -> str:
    """A GPU counts as available even if this build of torch has no kernels for it, so each has to run one."""
    for name in ("cuda", "mps"):
        try:
            if getattr(torch, name).is_available() and _runs_a_kernel(name):
                return name
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            warnings.warn(f"The {name} device cannot be used ({cause}), so advlib passes it over.", stacklevel=3)
    return "cpu"


def _runs_a_kernel(name: str) -> bool:
    return torch.ones(2, device=name).sum().item() == 2


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """TF32 rounds float32 to 10 bits, which would make a verdict depend on its batch. cuDNN uses it by default."""
    if device.type != "cuda":
        yield
        return
    cudnn: Any = torch.backends.cudnn
    matmul: Any = torch.backends.cuda.matmul
    switches = cudnn.conv, cudnn.rnn, matmul
    before = [each.fp32_precision for each in switches]
    # Torch refuses to read its old switches once the new ones disagree with them, so both are set.
    old = [
        each for each, precision in ((cudnn, before[0]), (matmul, before[2])) if precision == "tf32" and _is_on(each)
    ]
    for each in old:
        each.allow_tf32 = False
    for each in switches:
        each.fp32_precision = "ieee"
    try:
        yield
    finally:
        for each in old:
            each.allow_tf32 = True
        for each, precision in zip(switches, before, strict=True):
            each.fp32_precision = precision


def _is_on(old_switch: Any) -> bool:
    try:
        return old_switch.allow_tf32
    except RuntimeError:  # the user has set a new one
        return False


def has_bfloat16(device: torch.device) -> bool:
    """Whether it has instructions for that type. Torch emulates it elsewhere, many times more slowly than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def values_at_once(device: torch.device) -> int:
    """A CPU is fastest while each layer's output fits its cache; an accelerator needs larger batches."""
    return 2**21 if device.type == "cpu" else 2**24


def default_batch_size(values_per_image: int, device: torch.device) -> int:
    return min(max(values_at_once(device) // values_per_image, 8), 1024)


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(OUT_OF_MEMORY.search(str(error)))


def keep_freed_memory() -> None:
    """Speeds up CPU attacks by up to a quarter.

    glibc returns large blocks to the system at every step and faults them in again, until it has seen a larger block
    freed (mallopt(3), M_MMAP_THRESHOLD). This shows it one, which is never touched.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
