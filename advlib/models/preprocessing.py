"""A hub model's own preprocessing, split in two.

Resizing and cropping happen before an attack, and give pixels in [0, 1]. The change of values happens inside the model.
Processors describe that change in many ways, so it is measured on plain colours and not read from their settings.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from advlib.errors import InputError

Transform = Callable[[Image.Image], Tensor]  # from a picture to the network's input, of shape (C, H, W)


class Normalised(nn.Module):
    """A model that expects normalised input, made into one that takes pixels in [0, 1].

    `order` says which of the image's channels each of the model's is. It applies before `mean` and `std`.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, model: nn.Module, mean: Sequence[float], std: Sequence[float], order: Sequence[int] | None = None
    ) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))
        self.model = model
        self.order = None if order is None or list(order) == sorted(order) else list(order)

    def forward(self, images: Tensor) -> Any:
        if self.order:
            images = images[:, self.order]
        return self.model((images - self.mean) / self.std)


@dataclass(frozen=True)
class Preprocessing:
    """Called on a picture, it gives the picture resized and cropped by `transform`."""

    transform: Transform
    mean: list[float]
    std: list[float]
    order: list[int]

    def levels(self, image: Image.Image) -> np.ndarray:
        """The transform's result with the change of values undone: (H, W, C), from 0 to 255."""
        values = self.transform(image.convert("L" if len(self.order) == 1 else "RGB")).permute(1, 2, 0).numpy()
        return 255 * (values * self.std + self.mean)[..., np.argsort(self.order)]

    def __call__(self, image: Image.Image) -> Image.Image:
        return _picture(self.levels(image).round().clip(0, 255))


def _picture(levels: np.ndarray) -> Image.Image:
    return Image.fromarray((levels[..., 0] if levels.shape[2] == 1 else levels).astype(np.uint8))


def _plain(colour: np.ndarray) -> Image.Image:
    return _picture(np.tile(colour, (64, 64, 1)))


def _centre(values: np.ndarray) -> np.ndarray:
    return values[len(values) // 2, values.shape[1] // 2]  # the edges may be padding


def _refusal(name: str, cause: str) -> InputError:
    return InputError(
        f"The preprocessing of {name} {cause}, which cannot be matched; "
        "wrap the model in a module that takes pixels in [0, 1], and name it as file.py:factory."
    )


def measure(name: str, transform: Transform, channels: int, mean: Any, std: Any) -> Preprocessing:
    """Split `transform`, or refuse it. The stated `mean` and `std` are kept where they prove right, being exact."""
    colours = 255 * np.vstack([np.zeros(channels), np.eye(channels)])
    if transform(_plain(colours[0])).shape[:-2] != (channels,):
        raise _refusal(name, "gives patches or tokens in place of an image")
    black, *primaries = (_centre(transform(_plain(colour)).permute(1, 2, 0).double().numpy()) for colour in colours)
    gains = np.array(primaries) - black  # from each of the image's channels to each of the network's
    order = np.abs(gains).argmax(0).tolist()
    if sorted(order) != list(range(channels)) or not np.isfinite(gains).all() or not gains.any():
        raise _refusal(name, "does not scale each colour channel on its own")
    scale = gains[order, range(channels)]
    measured = np.array([-black / scale, 1 / scale])
    if np.shape(mean) == np.shape(std) == (channels,) and np.allclose([mean, std], measured, rtol=1e-5, atol=1e-6):
        measured = np.array([mean, std], float)
    found = Preprocessing(transform, measured[0].tolist(), measured[1].tolist(), order)

    random = np.random.default_rng(0)
    for colour in random.integers(0, 256, (4, channels)):
        if not np.allclose(_centre(found.levels(_plain(colour))), colour, atol=0.02):
            raise _refusal(name, "does more to a pixel than shift and scale it")
    noise = _picture(random.integers(60, 200, (90, 120, channels)))
    if not np.allclose(found.levels(noise), np.atleast_3d(np.asarray(found(noise))), atol=0.02):
        raise _refusal(name, "is random, or gives values that no 8-bit image has")
    return found


def output_size(name: str, preprocessing: Preprocessing) -> tuple[int, int] | None:
    """The width and height that every picture gets, or None if pictures keep their own."""
    given = [(120, 90), (70, 100)]
    sizes = [preprocessing(Image.new("RGB", size)).size for size in given]
    if sizes == given:
        return None
    if sizes[0] != sizes[1]:
        raise _refusal(name, "gives images of different sizes")
    return sizes[0]
