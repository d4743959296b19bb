"""Where work runs: the device, its batch size and its memory."""

import os

import torch

from advlib.errors import InputError


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, else ADVLIB_DEVICE, else the first of CUDA, MPS and the CPU that exists."""
    if name in (None, "auto"):
        name = os.environ.get("ADVLIB_DEVICE") or "auto"
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError):  # which one depends on how torch was built
        raise InputError(f"Device {str(name)!r} is not available here; use 'auto' or 'cpu'.") from None


def default_batch_size(values_per_image: int, device: torch.device) -> int:
    """A CPU is fastest while each layer's output fits its cache; an accelerator needs larger batches."""
    values = 2**21 if device.type == "cpu" else 2**22
    return min(max(values // values_per_image, 8), 1024)


def is_out_of_memory(error: RuntimeError) -> bool:
    """CUDA has a class for it; MPS and the CPU only say so."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error) or "allocate memory" in str(error)


def keep_freed_memory() -> None:
    """Speeds up CPU attacks by up to a quarter.

    glibc returns large blocks to the system at every step and faults them in again, until it has seen a larger block
    freed (mallopt(3), M_MMAP_THRESHOLD). This shows it one, which is never touched.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
