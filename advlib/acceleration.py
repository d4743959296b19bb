"""The tuned path for a GPU: mixed precision, and compilation once it has been earned.

ADVLIB_TUNED=0 turns it off. ADVLIB_TUNED=1 turns it on for any device, which is how the tests reach it on a CPU.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache

import torch
from torch import Tensor, nn

# Off until tests/test_gpu.py has shown on a GPU that attacks lose no strength by it. Training uses it regardless.
MIXED_PRECISION_ATTACKS = False
COMPILE_AFTER = 500_000  # images through one architecture; compiling takes about as long as they do

Call = Callable[[nn.Module, Tensor], Tensor]
_images_seen: Counter[tuple[type, int]] = Counter()


def is_tuned(device: torch.device) -> bool:
    return os.environ.get("ADVLIB_TUNED", "1" if device.type == "cuda" else "0") == "1"


class _Float32Conv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float())


@contextmanager
def _mixed_precision(model: nn.Module, images: Tensor) -> Iterator[None]:
    """bfloat16 would move a pixel by up to 0.45/255, so the first layer stays in float32."""
    first = next((module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)), None)
    emulated = images.is_cuda and not torch.cuda.is_bf16_supported(including_emulation=False)
    if type(first) is not nn.Conv2d or images.dtype != torch.float32 or emulated:
        yield
        return
    first.__class__ = _Float32Conv2d
    try:
        with torch.autocast(images.device.type, torch.bfloat16):
            yield
    finally:
        first.__class__ = nn.Conv2d


@cache
def _compiled(call: Call) -> Call:
    """A model that cannot be compiled runs as it is. Graphs are shared between models of one architecture."""
    compiled = torch.compile(call, dynamic=False)
    return torch._dynamo.config.patch(suppress_errors=True, recompile_limit=64)(compiled)


def accelerated(call: Call, model: nn.Module, images: Tensor, *, mixed_precision: bool, pad_to: int = 0) -> Tensor:
    """`call(model, images)` for a loop that differentiates it once per step.

    Searches drop finished images. Padding to a power of two, at most `pad_to`, leaves few shapes to compile.
    """
    if not is_tuned(images.device):
        return call(model, images)
    architecture, count = (type(model), sum(weight.numel() for weight in model.parameters())), len(images)
    _images_seen[architecture] += count
    batch = images
    if _images_seen[architecture] > COMPILE_AFTER:
        call = _compiled(call)
        if (padding := min(max(1 << (count - 1).bit_length(), 128), pad_to) - count) > 0:
            batch = torch.cat([images, images.new_zeros(padding, *images.shape[1:])])
    with _mixed_precision(model, images) if mixed_precision else nullcontext():
        return call(model, batch)[:count].to(images.dtype)
