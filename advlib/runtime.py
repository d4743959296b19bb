"""Where and how work runs: the device, its batch size, seeds and progress bars."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from advlib.errors import InputError

# glibc returns large blocks to the system at every step and faults them in again, until it has seen a larger block
# freed (mallopt(3), M_MMAP_THRESHOLD). Showing it one, never touched, speeds up CPU attacks by up to a quarter.
torch.empty(31 << 20, dtype=torch.uint8)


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


def mix_seeds(*parts: int) -> int:
    """One seed from several numbers, so that (0, 1) and (1, 0) give unrelated streams."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0])


def generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(int(seed))


def seeded_order(count: int, seed: int) -> torch.Tensor:
    return torch.randperm(count, generator=generator(seed))


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generators inside the block, and put them back afterwards."""
    accelerators = [device] if device and device.type != "cpu" else []
    with torch.random.fork_rng(accelerators, device_type=accelerators[0].type if accelerators else "cuda"):
        torch.default_generator.manual_seed(int(seed))
        for accelerator in accelerators:
            state = torch.Generator(accelerator).manual_seed(seed).get_state()
            torch.get_device_module(accelerator).set_rng_state(state, accelerator)
        yield


def in_batch_notebook() -> bool:
    """Under papermill or nbval, where nobody sees a widget. Only a person's front end accepts input."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") and not shell.get_parent().get("content", {}).get("allow_stdin")  # type: ignore[union-attr]


def progress(items: Iterable[Any] | None, description: str | None, **options: Any) -> Any:
    """A bar that appears only in a terminal or a live notebook, and only once the work has taken a second."""
    hidden = not description or in_batch_notebook()
    return tqdm(items, desc=description, leave=False, delay=1, disable=hidden or None, **options)
