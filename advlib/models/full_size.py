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


def vgg19(channels: int) -> tuple[nn.Module, int]:
    from torchvision.models.vgg import cfgs, make_layers

    body = make_layers(cfgs["E"], batch_norm=True)
    for index, layer in enumerate(body):
        if isinstance(layer, nn.Conv2d):
            body[index] = _conv(layer.in_channels if index else channels, layer.out_channels)
    return body, 512


def resnext29(channels: int) -> tuple[nn.Module, int]:
    """ResNeXt-29, 8×64d."""
    from torchvision.models.resnet import Bottleneck

    layers, before = _stem(channels), 64
    for planes, stride in ((64, 1), (128, 2), (256, 2)):
        after = planes * Bottleneck.expansion
        shortcut = nn.Sequential(_conv(before, after, 1, stride), nn.BatchNorm2d(after))
        layers.append(Bottleneck(before, planes, stride, shortcut, groups=8))
        layers += [Bottleneck(after, planes, groups=8) for _ in range(2)]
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


def densenet190(channels: int) -> tuple[nn.Module, int]:
    """DenseNet-BC with 190 layers and growth rate 40."""
    from torchvision.models import DenseNet

    net = DenseNet(growth_rate=40, block_config=(31, 31, 31), num_init_features=80)
    return nn.Sequential(_conv(channels, 80), net.features[4:], nn.ReLU()), net.classifier.in_features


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


def wrn28(channels: int) -> tuple[nn.Module, int]:
    """WRN-28-10 with dropout 0.3."""
    layers: list[nn.Module] = [_conv(channels, 16)]
    for before, after, stride in ((16, 160, 1), (160, 320, 2), (320, 640, 2)):
        layers += [_WideBlock(before, after, stride), *(_WideBlock(after, after, 1) for _ in range(3))]
    return nn.Sequential(*layers, nn.BatchNorm2d(640), nn.ReLU()), 640
