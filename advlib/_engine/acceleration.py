"""The tuned path for a GPU: mixed precision, and compilation where it will pay.

ADVLIB_TUNED=0 turns it off. ADVLIB_TUNED=1 turns it on for any device, which is how the tests reach it on a CPU.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from advlib._engine.agreement import IN_FLOAT32, IN_HALF_PRECISION, agree, answer_of
from advlib._engine.devices import has_bfloat16, without_tf32
from advlib._engine.failures import explained
from advlib._engine.state import left_as_it_was

# Off until the GPU tests have shown that attacks lose no strength by it. Training uses it regardless.
MIXED_PRECISION_ATTACKS = False
COMPILE_AFTER = 500_000  # passes of one image; compiling takes about as long as they do

Call = Callable[[nn.Module, Tensor], Tensor]


def is_tuned(device: torch.device) -> bool:
    return os.environ.get("ADVLIB_TUNED", "1" if device.type == "cuda" else "0") == "1"


def uncompiled(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile(model)`, which can be folded and takes any batch without compiling again."""
    return getattr(model, "_orig_mod", model)


def eagerly() -> AbstractContextManager[Any]:
    """Runs a model's compiled parts as they were written, since a compiled graph allows only one backward pass."""
    if "torch._dynamo" not in sys.modules:  # nothing is compiled, and the import takes a second
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


@dataclass
class TunedPath:
    """Runs a model for a loop that differentiates it once per step.

    The model is compiled once this loop has made, or expects to make, COMPILE_AFTER passes of one image.
    Searches drop finished images. Padding to a power of two, at most `pad_to`, leaves few shapes to compile.
    With `cpu_too`, a CPU that computes in bfloat16 natively gets the mixed precision, but is still not compiled.
    """

    model: nn.Module
    pad_to: int = 0
    passes_expected: int = 0
    cpu_too: bool = False
    passes_made: int = 0
    sound: dict[Any, bool] = field(default_factory=dict)  # whether each compiled form agrees with the plain one

    def __call__(self, call: Call, images: Tensor, *, mixed_precision: bool) -> Tensor:
        if not is_tuned(images.device):
            with explained(images):
                if self.cpu_too and images.is_cpu and has_bfloat16(images.device):
                    return _in_mixed_precision(call, self.model, images).to(images.dtype)
                return call(self.model, images)
        count, run = len(images), _in_mixed_precision if mixed_precision else _as_it_is
        self.passes_made += count
        with explained(images):
            if max(self.passes_made, self.passes_expected) <= COMPILE_AFTER or not _can_compile(images.device):
                return run(call, self.model, images).to(images.dtype)
            padding = max(min(max(1 << (count - 1).bit_length(), 128), self.pad_to) - count, 0)
            batch = torch.cat([images, images.new_zeros(padding, *images.shape[1:])]) if padding else images
            # A compiled graph computes every gradient that could be asked for, and an attack needs only the images'.
            with _frozen(self.model) if images.requires_grad else nullcontext():
                if self._is_sound(run, call, batch):
                    return run(_compiled(call), self.model, batch)[:count].to(images.dtype)
            return run(call, self.model, images).to(images.dtype)

    def _is_sound(self, run: Callable[..., Tensor], call: Call, batch: Tensor) -> bool:
        form = run, call, self.model.training, batch.requires_grad
        if form not in self.sound:
            answers = []
            for each in (call, _compiled(call)):
                with left_as_it_was(self.model):
                    answers.append(answer_of(partial(run, each, self.model), batch, list(self.model.parameters())))
            is_rounded = run is _in_mixed_precision or batch.is_cuda  # where TF32 may be on
            self.sound[form] = agree(answers[0], answers[1], IN_HALF_PRECISION if is_rounded else IN_FLOAT32)
        return self.sound[form]


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in trainable:
        weight.requires_grad = False
    try:
        yield
    finally:
        for weight in trainable:
            weight.requires_grad = True


def _as_it_is(call: Call, model: nn.Module, images: Tensor) -> Tensor:
    return call(model, images)


def _in_mixed_precision(call: Call, model: nn.Module, images: Tensor) -> Tensor:
    """bfloat16 would move a pixel by up to 0.45/255, so the first layer's output is that of float32."""
    first = next((module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)), None)
    emulated = images.is_cuda and not has_bfloat16(images.device)
    if type(first) is not nn.Conv2d or images.dtype != torch.float32 or emulated:
        return call(model, images)
    with (
        first.register_forward_hook(_again_in_float32, prepend=True),
        torch.autocast(images.device.type, torch.bfloat16),
        without_tf32(images.device),
    ):
        return call(model, images)


def _again_in_float32(layer: nn.Module, inputs: tuple[Tensor, ...], _: Tensor) -> Tensor:
    with torch.autocast(inputs[0].device.type, enabled=False):
        return layer.forward(inputs[0].float())


@cache
def _can_compile(device: torch.device) -> bool:
    """Not without a compiler, as on most Windows machines. Torch would find that out again for every function."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(2, device=device))
    except Exception:
        return False
    return True


@cache
def _compiled(call: Call) -> Call:
    """A model that cannot be compiled runs as it is. Graphs are shared between models of one architecture."""
    compiled = torch.compile(call, dynamic=False, options={"fallback_random": True})  # so that dropout can be compared
    return torch._dynamo.config.patch(suppress_errors=True, recompile_limit=64)(compiled)
