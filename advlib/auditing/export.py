"""Adversarial images as 8-bit files that still fool the model."""

from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

from advlib._engine.inference import logits
from advlib.attacks.descent import length, per_image
from advlib.display import plots
from advlib.errors import InputError

STRETCHES = (1, 1.02, 1.05, 1.1, 1.2, 1.4, 1.7, 2, 3, 5, 10)  # of a perturbation, tried in turn


def as_picture(image: Tensor) -> Image.Image:
    pixels = plots.visible(image).mul(255).round().byte()
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())


def check_exportable(folder: Path, channels: int) -> None:
    if channels not in (1, 3):
        raise InputError(f"A PNG file cannot hold {channels} channels; export needs grey or colour images.")
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty, and an audit never overwrites; export to another folder.")


def round_to_bytes(
    model: nn.Module, sources: Tensor, found: Tensor, labels: Tensor, batch_size: int | None
) -> tuple[Tensor, Tensor]:
    """Round each `found` image to 8 bits, stretching its perturbation until it fools the model again.

    Returns those images, and each one's stretch: 1 if plain rounding is enough, and NaN if nothing is.
    """
    results, stretches = sources.clone(), torch.full((len(sources),), torch.nan)
    changes = found - sources
    # Rounding would remove all of a perturbation below half a step.
    at_least = per_image((0.5 / 255 / length(changes, "linf")).clamp_min(1))
    for stretch in STRETCHES:
        rows = stretches.isnan().nonzero()[:, 0]
        if not len(rows):
            break
        stretched = found[rows] if stretch == 1 else sources[rows] + stretch * at_least[rows] * changes[rows]
        tried = (stretched.clamp(0, 1) * 255).round().float() / 255
        fooled = logits(model, tried, batch_size=batch_size).argmax(1) != labels[rows]
        results[rows[fooled]], stretches[rows[fooled]] = tried[fooled].to(results), stretch
    return results, stretches
