"""Yerlan Idelbayev's trained CIFAR-10 ResNets (github.com/akamaster/pytorch_resnet_cifar10), after He et al., 2016."""

import hashlib
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advlib.data import data_root
from advlib.errors import InputError

REVISION = "d5489e8995e81e91ce6b1d69dcc98ad579b0b153"
ADDRESS = f"https://github.com/akamaster/pytorch_resnet_cifar10/raw/{REVISION}/pretrained_models"
# Each file's name ends in the first digits of its SHA-256.
PUBLISHED = {
    "published/resnet20": "resnet20-12fca82f.th",
    "published/resnet32": "resnet32-d509ac18.th",
    "published/resnet44": "resnet44-014dd654.th",
    "published/resnet56": "resnet56-4bfd9763.th",
}


class _Block(nn.Module):
    """Where it halves the image, its shortcut takes every other pixel and is filled up with channels of zeros."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.stride, self.zeros = after // before, (after - before) // 2
        self.conv1 = nn.Conv2d(before, after, 3, self.stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(after)
        self.conv2 = nn.Conv2d(after, after, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(after)

    def forward(self, images: Tensor) -> Tensor:
        shortcut = images
        if self.zeros:
            shortcut = F.pad(images[..., :: self.stride, :: self.stride], [0, 0, 0, 0, self.zeros, self.zeros])
        hidden = self.bn1(self.conv1(images)).relu()
        return (self.bn2(self.conv2(hidden)) + shortcut).relu()


def _stage(before: int, after: int, blocks: int) -> nn.Sequential:
    return nn.Sequential(*(_Block(after if index else before, after) for index in range(blocks)))


class PublishedResNet(nn.Module):
    """The untrained network that a `name` in PUBLISHED stands for. Its layers are named as in the checkpoints."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        blocks = (int(name.removeprefix("published/resnet")) - 2) // 6
        # They were trained with ImageNet's statistics, which the checkpoints do not hold.
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406])[:, None, None], persistent=False)
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225])[:, None, None], persistent=False)
        self.conv1 = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = _stage(16, 16, blocks)
        self.layer2 = _stage(16, 32, blocks)
        self.layer3 = _stage(32, 64, blocks)
        self.linear = nn.Linear(64, 10)

    def forward(self, images: Tensor) -> Tensor:
        hidden = self.bn1(self.conv1((images - self.mean) / self.std)).relu()
        for stage in (self.layer1, self.layer2, self.layer3):
            hidden = stage(hidden)
        return self.linear(hidden.mean(dim=(2, 3)))


def checkpoint_of(name: str) -> Path:
    """From <ADVLIB_DATA>/checkpoints if it is there, and otherwise from its author, into torch.hub's folder."""
    file = PUBLISHED[name]
    digits, local = Path(file).stem.partition("-")[2], data_root() / "checkpoints" / file
    path = local if local.exists() else Path(torch.hub.get_dir(), "checkpoints", file)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(f"{ADDRESS}/{file}", str(path), hash_prefix=digits, progress=False)
        except (OSError, RuntimeError) as error:
            raise InputError(f"Could not download {ADDRESS}/{file} ({error}); put it in {local.parent}.") from error
    if not hashlib.sha256(path.read_bytes()).hexdigest().startswith(digits):
        raise InputError(f"{path} is not the published file, since its SHA-256 differs; replace or delete it.")
    return path
