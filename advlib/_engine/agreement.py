"""Showing that a fast path computes the same function as the plain one, on this device and this torch."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor, nn

from advlib._engine.devices import without_tf32
from advlib._engine.outputs import same_logits
from advlib._engine.seeds import generator, seeded

# How far the logits and the gradients may differ. Rounding flips a few ReLUs, while a faulty kernel changes everything.
IN_FLOAT32, IN_HALF_PRECISION = (1e-4, 0.05), (0.1, 0.3)

Answer = tuple[Tensor, Tensor]  # logits, and all the gradients in one vector


def answer_of(forward: Callable[[Tensor], Tensor], images: Tensor, weights: Sequence[Tensor] = ()) -> Answer:
    """The logits, and the gradients of a mix of them by the `weights` and, if they require it, by the `images`."""
    x = images.detach().requires_grad_(images.requires_grad)
    leaves = [each for each in (x, *weights) if each.requires_grad]
    with seeded(0, images.device):
        logits = forward(x.clone())
    gradients = [torch.zeros(1, device=images.device)]
    if logits.requires_grad and leaves:
        mix = torch.randn(logits.shape, generator=generator(0)).to(logits)
        gradients += torch.autograd.grad(logits, leaves, mix, materialize_grads=True)
    return logits.detach().float(), torch.cat([each.detach().flatten().float() for each in gradients])


def agree(plain: Answer, fast: Answer, tolerances: tuple[float, float] = IN_FLOAT32) -> bool:
    gap = torch.linalg.vector_norm(fast[1] - plain[1])
    return same_logits(plain[0], fast[0], tolerances[0]) and bool(gap <= tolerances[1] * plain[1].norm())


@cache
def fastest_layout(device: torch.device) -> torch.memory_format:
    """Channels-last, unless that changes the gradients of the layers that advlib's networks have, as it has on GPUs."""
    with seeded(0), torch.inference_mode(False), torch.enable_grad(), without_tf32(device):
        layers = [nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, 1, 1, groups=8), nn.MaxPool2d(2)]
        layers += [nn.AvgPool2d(3, 1, 1), nn.Conv2d(8, 8, 1), nn.AvgPool2d(2), nn.Flatten()]
        model, images = nn.Sequential(*layers).to(device), torch.rand(4, 3, 16, 16).to(device)

        def in_layout(layout: torch.memory_format) -> Answer:
            model.to(memory_format=layout)
            x = images.contiguous(memory_format=layout).detach().requires_grad_()
            return answer_of(partial(_in_both_modes, model), x, list(model.parameters()))

        try:
            is_sound = agree(in_layout(torch.contiguous_format), in_layout(torch.channels_last))
        except RuntimeError:
            is_sound = False
    return torch.channels_last if is_sound else torch.contiguous_format


def _in_both_modes(model: nn.Sequential, images: Tensor) -> Tensor:
    model[1].reset_running_stats()  # type: ignore[operator]
    return torch.cat([model.train()(images), model.eval()(images)])
