"""Users' own images: a folder of class folders, or an .npz file."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from advlib.checks import as_tensor, check_images
from advlib.errors import InputError

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"}
MAX_SIDE = 1024


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Could not read the image {path} ({error}); repair or remove it.") from error


def _upright_size(path: Path) -> tuple[int, int]:
    with _opened(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        return (image.height, image.width) if turned else image.size


def _fit(image: Image.Image, size: tuple[int, int], crop: float = 1) -> Image.Image:
    """The central `crop` of the image, scaled to cover `size`. An image of that size already is left alone."""
    return image if image.size == size else ImageOps.fit(image, size, Image.Resampling.BICUBIC, bleed=(1 - crop) / 2)


@dataclass(frozen=True)
class ImageFiles:
    """Reads like a tensor of images, but decodes only the rows that are asked for."""

    paths: Sequence[Path]
    size: tuple[int, int]  # width, height
    channels: int = 3
    crop: float = 1

    @classmethod
    def of(cls, paths: Sequence[Path], side: int | None = None, crop: float = 1) -> "ImageFiles":
        """Without `side`, all images take the most common size. Every header is read, so a bad file fails now."""
        common = Counter(map(_upright_size, paths)).most_common(1)[0][0]
        size = (side, side) if side else common
        if max(size) > MAX_SIDE:
            raise InputError(f"Images of {size[0]}×{size[1]} exceed {MAX_SIDE} a side; give the model's input --size.")
        return cls(paths, size, crop=crop)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        paths = self.paths[rows] if isinstance(rows, slice) else [self.paths[row] for row in rows.tolist()]
        pixels = np.array([self._read(path) for path in paths], np.uint8).reshape(-1, *self.size[::-1], self.channels)
        return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255

    def _read(self, path: Path) -> np.ndarray:
        with _opened(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode == "F":
                raise ValueError("floating-point pixels have no fixed range")
            if image.mode.startswith("I"):  # 16 bits, which `convert` would clip instead of scaling
                image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return np.asarray(_fit(image.convert("L" if self.channels == 1 else "RGB"), self.size, self.crop))


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Follows links, but not back into a folder that it is already in."""
    if (real := folder.resolve()) not in above:
        for path in folder.iterdir():
            yield from _walk(path, above | {real}) if path.is_dir() else [path]


def find_images(folder: Path) -> tuple[list[Path], list[str] | None, int]:
    """The image files, each one's class folder if there are such, and how many other files were passed over."""
    relative = sorted(path.relative_to(folder) for path in _walk(folder, frozenset()))
    visible = [path for path in relative if not any(part.startswith((".", "__MACOSX")) for part in path.parts)]
    found = [path for path in visible if path.suffix.lower() in SUFFIXES]
    if not found:
        raise InputError(f"{folder} holds no images; put files such as .png or .jpg there, in one folder per class.")
    loose = [path for path in found if len(path.parts) == 1]
    if 0 < len(loose) < len(found):
        raise InputError(f"{folder / loose[0]} lies outside the class folders; move it into one, or remove it.")
    return (
        [folder / path for path in found],
        None if loose else [path.parts[0] for path in found],
        len(visible) - len(found),
    )


def read_npz(path: Path, labelled: bool = True) -> tuple[Tensor, Tensor | None]:
    """Arrays `images` and optionally `labels` (or `x` and `y`): bytes or floats in [0, 1], NCHW, NHWC or NHW."""
    try:
        with np.load(path) as file:
            names = {name.lower(): name for name in file}
            wanted = ("images", "x"), ("labels", "y") if labelled else ()
            pixels, labels = (next((file[names[n]] for n in either if n in names), None) for either in wanted)
    except Exception as error:  # zip, zlib and NumPy each have their own errors for a damaged file
        raise InputError(f"{path} is not an .npz file of numbers; write it with numpy.savez(images=...).") from error
    if pixels is None or (labelled and labels is None and len(names) > 1):
        raise InputError(f"{path} holds the arrays {', '.join(names)}; name them images and labels.")
    images = as_tensor(pixels, "images")
    if images.ndim == 3:
        images = images[:, None]
    elif images.ndim == 4 and images.shape[1] > 4:
        images = images.permute(0, 3, 1, 2).contiguous()
    images = check_images(images / 255 if images.dtype == torch.uint8 else images)
    return images, None if labels is None else as_tensor(labels[:, 0] if labels.shape[1:] == (1,) else labels, "labels")
