"""A faster input gradient, on a CPU, for a strided convolution that reads the image.

A CPU's vectors run across channels, and an image has too few to fill them. Each of the stride² pixels of a cell has its
own taps of the kernel, so the same gradient is an unstrided convolution with stride² times as many channels.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Stem(nn.Conv2d):
    """For frozen weights only."""

    cell_weight: Tensor

    @staticmethod
    def speed_up(layer: nn.Conv2d) -> None:
        """Turn the layer into a `Stem` if it is one."""
        stride, plain = layer.stride[0], (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        if layer.weight.is_cpu and layer.in_channels <= 4 and layer.stride[1] == stride > 1 and plain:
            height, width = layer.kernel_size
            taps = F.pixel_unshuffle(F.pad(layer.weight, (0, -width % stride, 0, -height % stride)), stride)
            taps = taps.flip(2, 3).unflatten(1, (layer.in_channels, -1)).permute(2, 1, 0, 3, 4).flatten(0, 1)
            layer.__class__, layer.cell_weight = Stem, taps.contiguous(memory_format=torch.channels_last)

    def forward(self, input: Tensor) -> Tensor:
        return _ByCells.apply(input, self)


class _ByCells(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, layer: Stem) -> Tensor:
        ctx.layer, ctx.size = layer, images.shape[2:]
        return nn.Conv2d.forward(layer, images)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        layer, (height, width) = ctx.layer, ctx.size
        weight = layer.cell_weight  # the gradient has another type if the model uses autocast
        cells = F.conv2d(gradient.to(weight.dtype), weight, padding=[n - 1 for n in weight.shape[2:]])
        by_row = cells.permute(0, 2, 3, 1).unflatten(3, (layer.stride[0], -1)).transpose(2, 3)
        padded = by_row.flatten(1, 2).flatten(2).unflatten(2, (-1, layer.in_channels)).permute(0, 3, 1, 2)
        top, left = (0, 0) if layer.padding == "valid" else layer.padding
        return F.pad(padded, (-left, left + width - padded.shape[3], -top, top + height - padded.shape[2])), None
