"""Four designs of CNN that train in seconds on a CPU, and a network for points in a plane."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from advlib.models.whitening import Whitening


def layer(before: int, after: int, stride: int = 1, size: int = 3, groups: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def plain(channels: int, width: int) -> tuple[nn.Module, int]:
    """Five convolutions, three of them strided."""
    a, b, c, d = width, width * 3 // 2, width * 2, width * 3
    return nn.Sequential(layer(channels, a, 2), layer(a, b, 2), layer(b, c), layer(c, d, 2), layer(d, d)), d


def pooled(channels: int, width: int) -> tuple[nn.Module, int]:
    """Convolutions and max-pooling, after VGG."""
    a, b, c = width, width * 2, width * 3
    layers = layer(channels, a, 2, size=5), nn.MaxPool2d(2), layer(a, b), nn.MaxPool2d(2), layer(b, c), layer(c, c)
    return nn.Sequential(*layers), c


def separable(channels: int, width: int) -> tuple[nn.Module, int]:
    """Depthwise and pointwise convolutions, after MobileNet."""
    layers, before = [layer(channels, width, 2)], width
    for after, stride in ((width * 2, 2), (width * 2, 1), (width * 4, 2), (width * 4, 1)):
        layers += [layer(before, before, stride, groups=before), layer(before, after, size=1)]
        before = after
    return nn.Sequential(*layers), before


def residual(channels: int, width: int) -> tuple[nn.Module, int]:
    """Two residual blocks, after ResNet."""
    a, b, c = width * 3 // 4, width * 3 // 2, width * 5 // 2
    first, second = (Residual(layer(n, n), layer(n, n)) for n in (b, c))
    return nn.Sequential(layer(channels, a, 2), layer(a, b, 2), first, layer(b, c, 2), second), c


def whitened(channels: int, design: Callable[[int, int], tuple[Any, int]], width: int) -> tuple[nn.Module, int]:
    """A `design` with a whitening layer in place of its first one."""
    body, outputs = design(channels, width)
    body[0] = Whitening(channels, body[0][0].out_channels)
    return body, outputs


def toy(channels: int) -> tuple[nn.Module, int]:
    """A perceptron with three hidden layers, for images of 1×2 pixels."""
    hidden = [each for before in (2 * channels, 48, 48) for each in (nn.Linear(before, 48), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Unflatten(1, (48, 1, 1))), 48
