"""A faster input gradient, on a CPU, for a strided convolution that reads the image.

A CPU's vectors run across channels, and an image has too few to fill them. Each of the stride² pixels of a cell has its
own taps of the kernel, so the same gradient is an unstrided convolution with stride² times as many channels.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def is_stem(layer: nn.Conv2d) -> bool:
    plain = layer.groups == 1 and layer.dilation == (1, 1) and layer.padding_mode == "zeros"
    return plain and layer.weight.is_cpu and layer.in_channels <= 4 and layer.stride[0] == layer.stride[1] > 1


class Stem(nn.Module):
    """Wraps a layer that `is_stem`, whose weights are frozen."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.layer = layer
        stride, (height, width) = layer.stride[0], layer.kernel_size
        taps = F.pixel_unshuffle(F.pad(layer.weight, (0, -width % stride, 0, -height % stride)), stride)
        taps = taps.flip(2, 3).unflatten(1, (layer.in_channels, -1)).permute(2, 1, 0, 3, 4).flatten(0, 1)
        self.cell_weight = taps.contiguous(memory_format=torch.channels_last)

    def forward(self, input: Tensor) -> Tensor:
        return _ByCells.apply(input, self)


class _ByCells(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, stem: Stem) -> Tensor:
        ctx.stem, ctx.size = stem, images.shape[2:]
        return stem.layer(images.detach())  # or autocast, in torch 2.9, would cache a copy with no gradient

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        layer, (height, width) = ctx.stem.layer, ctx.size
        weight = ctx.stem.cell_weight  # the gradient has another type if the model uses autocast
        cells = F.conv2d(gradient.to(weight.dtype), weight, padding=[n - 1 for n in weight.shape[2:]])
        by_row = cells.permute(0, 2, 3, 1).unflatten(3, (layer.stride[0], -1)).transpose(2, 3)
        padded = by_row.flatten(1, 2).flatten(2).unflatten(2, (-1, layer.in_channels)).permute(0, 3, 1, 2)
        top, left = (0, 0) if layer.padding == "valid" else layer.padding
        cropped = F.pad(padded, (-left, left + width - padded.shape[3], -top, top + height - padded.shape[2]))
        return cropped.contiguous(), None  # arithmetic on so few channels is slow while they come last
