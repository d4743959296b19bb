"""Four designs of CNN that pass 87% on CIFAR-10 in minutes on one core. Each starts with a frozen whitening layer."""

import torch
from torch import Tensor, nn

from advlib.models.small import Residual, layer
from advlib.models.whitening import Whitening


def _whitening(channels: int) -> nn.Module:
    """Its bias is frozen too, which spares training the costliest backward pass."""
    return Whitening(channels, 32).requires_grad_(False)


def _pooling(before: int, after: int, size: int = 3) -> nn.Sequential:
    """Pooling comes before BatchNorm, which then has a quarter of the work."""
    return layer(before, after, size=size).insert(1, nn.MaxPool2d(2))


class _Dense(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, super().forward(x)], 1)


def pooled(channels: int) -> tuple[nn.Module, int]:
    """Convolutions and max-pooling, after VGG."""
    layers = _pooling(32, 64), layer(64, 64), _pooling(64, 160), layer(160, 160)
    return nn.Sequential(_whitening(channels), *layers), 160


def residual(channels: int) -> tuple[nn.Module, int]:
    """Two residual blocks, after ResNet."""
    layers = _pooling(32, 64), Residual(layer(64, 64)), _pooling(64, 128), Residual(layer(128, 128), layer(128, 128))
    return nn.Sequential(_whitening(channels), *layers), 128


def dense(channels: int) -> tuple[nn.Module, int]:
    """Layers that add their output to the channels, after DenseNet."""
    first = _pooling(32, 64), _Dense(layer(64, 48)), _Dense(layer(112, 48))
    second = _pooling(160, 128, size=1), _Dense(layer(128, 64)), _Dense(layer(192, 64)), layer(256, 128)
    return nn.Sequential(_whitening(channels), *first, *second), 128


def inverted(channels: int) -> tuple[nn.Module, int]:
    """Residual blocks that are wider inside, after EfficientNetV2."""
    first, second = (Residual(layer(n, 2 * n), layer(2 * n, n, size=1)) for n in (64, 128))
    layers = _pooling(32, 64), first, _pooling(64, 128), second, layer(128, 192, size=1)
    return nn.Sequential(_whitening(channels), *layers), 192
