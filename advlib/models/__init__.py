"""Classifiers that take images in [0, 1] and return logits."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from advlib._engine.agreement import fastest_layout
from advlib._engine.devices import pick_device
from advlib._engine.outputs import WithFeatures
from advlib._engine.seeds import seeded
from advlib.errors import unknown
from advlib.models import full_size, medium, small

# Each builder takes the number of input channels and returns a body and the number of its output channels.
ARCHITECTURES: dict[str, Callable[[int], tuple[nn.Module, int]]] = {
    **{
        f"{size}_{design.__name__}": partial(design, width=width)
        for size, width in (("tiny", 16), ("small", 32))
        for design in (small.plain, small.pooled, small.residual, small.separable)
    },
    **{
        f"whitened_{design.__name__}": partial(small.whitened, design=design, width=width)
        for design, width in ((small.plain, 32), (small.pooled, 48), (small.residual, 32), (small.separable, 48))
    },
    **{f"medium_{each.__name__}": each for each in (medium.pooled, medium.residual, medium.dense, medium.inverted)},
    "toy": small.toy,
    "resnet18": partial(full_size.resnet, depth=18),
    "resnet50": partial(full_size.resnet, depth=50),
    "vgg19": full_size.vgg19,
    "resnext29": full_size.resnext29,
    "densenet121": full_size.densenet121,
    "densenet190": partial(full_size.densenet_bc, depth=190, growth=40),
    "wrn28": full_size.wrn28,
    "narrow_vgg19": partial(full_size.vgg19, width=32),
    "narrow_resnext29": partial(full_size.resnext29, groups=2, width=32),
    "narrow_densenet": partial(full_size.densenet_bc, depth=40, growth=24),
    "narrow_wrn28": partial(full_size.wrn28, factor=2),
}


class Classifier(WithFeatures):
    """Normalisation, a convolutional body, average pooling and one linear layer."""

    mean: Tensor
    std: Tensor
    channels_last = True

    def __init__(self, body: nn.Module, head: nn.Linear, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))
        self.body, self.head = body, head

    def features(self, images: Tensor) -> Tensor:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        normalised = ((images - self.mean) / self.std).contiguous(memory_format=layout)
        return self.body(normalised).permute(0, 2, 3, 1).mean((1, 2))  # so that the gradient is channels-last too

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))


def build_model(
    architecture: str, *, channels: int = 3, classes: int = 10, seed: int = 0, device: str | torch.device | None = None
) -> Classifier:
    """An untrained classifier from images of `channels` channels to `classes` logits, on `device`.

    `architecture` is one of ARCHITECTURES, and `seed` fixes its first weights. Colour models normalise as
    torchvision's pretrained ones do.
    """
    if architecture not in ARCHITECTURES:
        raise unknown("architecture", architecture, ARCHITECTURES)
    mean, std = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]) if channels == 3 else ([0.5], [0.25])
    with seeded(seed):
        body, width = ARCHITECTURES[architecture](channels)
        model = Classifier(body, nn.Linear(width, classes), mean, std)
    device = pick_device(device)
    model.channels_last = fastest_layout(device) == torch.channels_last
    return model.to(device, memory_format=fastest_layout(device))  # type: ignore[call-overload]
