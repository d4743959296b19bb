"""What the jobs' estimates rest on. They are rough: expect to be within a factor of two."""

import time
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from advlib._engine.inference import logits
from advlib._engine.seeds import generator
from advlib.store import Cost
from advlib.training import Recipe, run_epochs

# Training and test images, by the official sizes, so that nothing has to be downloaded.
SIZES = {"digits": (1297, 500), "cifar10": (50_000, 10_000), "cifar100": (50_000, 10_000), "svhn": (73_257, 26_032)}
# What each kind of pass over an image costs, in training steps.
GRADIENT, FORWARD = 0.7, 0.35
# About how many gradients a search takes per image, where its options do not say.
SEARCH_GRADIENTS = {"auto": 28, "fgsm": 6, "pgd": 50, "bim": 50, "jsma": 40}
TRIFLE = Cost(0.05, 2**15)


class Shape(NamedTuple):
    """Of a set of images: how many, the channels, height and width of one, and the number of classes."""

    images: int
    image: tuple[int, ...]
    classes: int

    def example(self, count: int = 4) -> tuple[Tensor, Tensor]:
        """Made-up images, which reach both ends of the pixel range, and labels."""
        noise = torch.rand(count, *self.image, generator=generator(0))
        return (1.2 * noise - 0.1).clamp(0, 1), torch.arange(count) % self.classes

    def limited(self, limit: int | None) -> "Shape":
        return self._replace(images=min(self.images, limit or self.images))

    @property
    def values(self) -> int:
        return self.images * torch.Size(self.image).numel()


def training_step(model: nn.Module, shape: Shape, device: torch.device, batch_size: int) -> Cost:
    """The time that training takes per image in batches of at most `batch_size`, and the size of the weights."""
    logits(model, shape.example()[0])  # which also gives a lazy layer its size
    model.requires_grad_(True)
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    count = min(batch_size, 128) if device.type != "cpu" or size < 2**22 else 4
    images, labels = shape.example(max(min(count, 2**19 // torch.Size(shape.image).numel()), 4))
    recipe = Recipe(epochs=12 if size < 2**22 else 3, learning_rate=1e-9)  # the best of many outlasts a busy moment
    times = [time.perf_counter() for _ in run_epochs(model, images, labels, recipe, 0)]
    return Cost(min(after - before for before, after in pairwise(times)) / len(images), size)
