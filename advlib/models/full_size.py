"""The papers' networks in their 32×32 forms. torchvision is slow to import, so each builder does it on use."""

import torch.nn.functional as F
from torch import Tensor, nn


def _conv(before: int, after: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    convolution = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return convolution


def _stem(channels: int) -> list[nn.Module]:
    return [_conv(channels, 64), nn.BatchNorm2d(64), nn.ReLU(inplace=True)]


def resnet(channels: int, depth: int) -> tuple[nn.Module, int]:
    from torchvision.models import get_model

    net = get_model(f"resnet{depth}")
    return nn.Sequential(*_stem(channels), net.layer1, net.layer2, net.layer3, net.layer4), net.fc.in_features


def vgg19(channels: int, width: int = 64) -> tuple[nn.Module, int]:
    from torchvision.models.vgg import cfgs, make_layers

    body = make_layers([n * width // 64 if isinstance(n, int) else n for n in cfgs["E"]], batch_norm=True)
    for index, layer in enumerate(body):
        if isinstance(layer, nn.Conv2d):
            body[index] = _conv(layer.in_channels if index else channels, layer.out_channels)
    return body, 8 * width


def resnext29(channels: int, groups: int = 8, width: int = 64) -> tuple[nn.Module, int]:
    """ResNeXt-29, 8×64d by default."""
    from torchvision.models.resnet import Bottleneck

    layers, before = _stem(channels), 64
    for planes, stride in ((64, 1), (128, 2), (256, 2)):
        after = planes * Bottleneck.expansion
        shortcut = nn.Sequential(_conv(before, after, 1, stride), nn.BatchNorm2d(after))
        layers.append(Bottleneck(before, planes, stride, shortcut, groups, width))
        layers += [Bottleneck(after, planes, 1, None, groups, width) for _ in range(2)]
        before = after
    return nn.Sequential(*layers), before


def densenet121(channels: int) -> tuple[nn.Module, int]:
    """The ImageNet network as it is, so that its weights fit."""
    from torchvision.models import get_model

    net = get_model("densenet121")
    if channels != 3:
        net.features.conv0 = _conv(channels, 64, 7, 2)
    return nn.Sequential(net.features, nn.ReLU()), net.classifier.in_features


def load_imagenet_weights(densenet121_body: nn.Module) -> None:
    from torchvision.models import get_model

    pretrained = get_model("densenet121", weights="IMAGENET1K_V1")
    densenet121_body.get_submodule("0").load_state_dict(pretrained.features.state_dict())


def densenet_bc(channels: int, depth: int, growth: int) -> tuple[nn.Module, int]:
    from torchvision.models import DenseNet

    net = DenseNet(growth_rate=growth, block_config=((depth - 4) // 6,) * 3, num_init_features=2 * growth)
    return nn.Sequential(_conv(channels, 2 * growth), net.features[4:], nn.ReLU()), net.classifier.in_features


class _WideBlock(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(before)
        self.branch = nn.Sequential(
            _conv(before, after, stride=stride), nn.BatchNorm2d(after), nn.ReLU(), nn.Dropout(0.3), _conv(after, after)
        )
        self.shortcut = _conv(before, after, 1, stride) if before != after else None

    def forward(self, x: Tensor) -> Tensor:
        activated = F.relu(self.norm(x))
        return self.branch(activated) + (x if self.shortcut is None else self.shortcut(activated))


def wrn28(channels: int, factor: int = 10) -> tuple[nn.Module, int]:
    """WRN-28-10 by default, with dropout 0.3."""
    a, b, c = 16 * factor, 32 * factor, 64 * factor
    layers: list[nn.Module] = [_conv(channels, 16)]
    for before, after, stride in ((16, a, 1), (a, b, 2), (b, c, 2)):
        layers += [_WideBlock(before, after, stride), *(_WideBlock(after, after, 1) for _ in range(3))]
    return nn.Sequential(*layers, nn.BatchNorm2d(c), nn.ReLU()), c
