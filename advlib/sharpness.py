"""The loss around an image, in a plane of two random sign directions (paper A, Figure 4)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advlib._engine.inference import logits
from advlib._engine.seeds import generator
from advlib.attacks.descent import per_image
from advlib.attacks.losses import margin


def _signs(shape: torch.Size, random: torch.Generator) -> Tensor:
    return torch.randint(2, (2, *shape), generator=random) * 2.0 - 1


def _loss_and_margin(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    output, labels = logits(model, images.clamp(0, 1)).cpu().double(), labels.cpu()
    return torch.stack([F.cross_entropy(output, labels, reduction="none"), margin(output, labels)])


def loss_surface(model: nn.Module, image: Tensor, label: int, radius: float, points: int = 25, seed: int = 0) -> Tensor:
    """Cross-entropy at image + radius·(α₁d₁ + α₂d₂), on a grid of α in [-1, 1]²."""
    directions = _signs(image.shape, generator(seed))
    alphas = torch.cartesian_prod(*[torch.linspace(-1, 1, points)] * 2)
    grid = image.cpu() + radius * torch.tensordot(alphas, directions, dims=1)
    return _loss_and_margin(model, grid, torch.full((len(grid),), label))[0].view(points, points)


def sharpness(
    model: nn.Module, images: Tensor, labels: Tensor, radius: float, draws: int, seed: int = 0
) -> dict[str, Tensor]:
    """Each image's margin, and its mean loss rise and margin drop over `draws` random points of such planes."""
    random, images = generator(seed), images.cpu()
    centre = _loss_and_margin(model, images, labels)
    change = torch.zeros_like(centre)
    for _ in range(draws):
        first, second = _signs(images.shape, random)
        a, b = (torch.rand(2, len(images), generator=random) * 2 - 1) * radius
        change += _loss_and_margin(model, images + per_image(a) * first + per_image(b) * second, labels) - centre
    return {"margin": centre[1], "loss_rise": change[0] / draws, "margin_drop": -change[1] / draws}
