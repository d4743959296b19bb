"""Users' image files: finding them in a folder, and decoding them as they are needed."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from advlib.errors import InputError

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"}
MAX_SIDE = 1024
MAX_PIXELS = 8192**2  # in one file, which is decoded whole
MAX_ASPECT = 100  # a resize of the shorter side would make a thinner image huge

Resize = Callable[[Image.Image], Image.Image]


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = InputError(f"The image {path} has more than {MAX_PIXELS:,} pixels; scale it down or remove it.")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"Could not read the image {path} ({error}); repair or remove it.") from error


def _upright_size(path: Path) -> tuple[int, int]:
    with _opened(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        return (image.height, image.width) if turned else image.size


def _check_depth(paths: Sequence[Path]) -> None:
    """Scanners put 8 to 14 bits into 16-bit files, which would read as nearly black. One dark image proves nothing."""
    ranges = []
    for path in paths:
        with _opened(path) as image:
            if image.mode.startswith("I"):
                values = np.asarray(image)
            elif re.search(";16[BLN]", str(getattr(image, "tile", ""))):  # in colour, Pillow keeps the upper byte
                values = np.asarray(image.convert("RGB")).astype(np.uint16) << 8
            else:
                continue
        if values.max() >= 2**14:
            return
        ranges.append((values.min(), values.max(), path))
    if ranges:
        low, high = min(each[0] for each in ranges), max(each[1] for each in ranges)
        raise InputError(
            f"The 16-bit images, such as {ranges[0][2]}, only run from {low} to {high} of 65535, so look black; "
            "scale them as the model's training did, and save them with 8 bits or pass an .npz of floats in [0, 1]."
        )


@dataclass(frozen=True)
class ImageFiles:
    """Reads like a tensor of images, but decodes only the rows that are asked for."""

    paths: Sequence[Path]
    size: tuple[int, int]  # width, height
    channels: int = 3
    resize: Resize | None = None  # a model's own; without it, an image of another size is scaled and centre-cropped

    @classmethod
    def of(cls, paths: Sequence[Path], side: int | None = None, resize: Resize | None = None) -> "ImageFiles":
        """The size is what `resize` gives, else `side`, else the most common one. A bad header fails now."""
        common = Counter(map(_upright_size, paths)).most_common(1)[0][0]
        size = (side, side) if side else common
        if resize:
            size = resize(Image.new("RGB", (64, 64))).size
        if max(size) > MAX_SIDE:
            raise InputError(
                f"Images of {size[0]}×{size[1]} exceed {MAX_SIDE} a side; give --size, or image_size in a profile."
            )
        _check_depth(paths)
        return cls(paths, size, resize=resize)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        paths = self.paths[rows] if isinstance(rows, slice) else [self.paths[row] for row in rows.tolist()]
        pixels = np.array([self._read(path) for path in paths], np.uint8).reshape(-1, *self.size[::-1], self.channels)
        return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255

    def _read(self, path: Path) -> np.ndarray:
        mode = "L" if self.channels == 1 else "RGB"
        with _opened(path) as image:
            ImageOps.exif_transpose(image, in_place=True)
            image = _opaque_bytes(image).convert(mode)
            if self.resize and max(image.size) > MAX_ASPECT * min(image.size):
                raise ValueError(f"one side is over {MAX_ASPECT} times the other")
        if self.resize:
            image = self.resize(image).convert(mode)
        elif image.size != self.size:
            image = ImageOps.fit(image, self.size, Image.Resampling.BICUBIC)
        return np.asarray(image)


def _opaque_bytes(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range")
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip instead of scaling
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 65535:
            raise ValueError(f"its values run from {values.min()} to {values.max()}, not within 0 to 65535")
        image = Image.fromarray((values / np.float32(257)).round().astype(np.uint8))
    if image.has_transparency_data:
        colour = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), colour)
    return image


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Follows links, but not back into a folder that it is already in."""
    if (real := folder.resolve()) not in above:
        for path in folder.iterdir():
            yield from _walk(path, above | {real}) if path.is_dir() else [path]


def find_images(folder: Path, by_class: bool = True) -> tuple[list[Path], list[str] | None, int]:
    """The image files, each one's class folder if there are such, and how many other files were passed over.

    Unless they are sorted `by_class`, images may lie both in subfolders and beside them.
    """
    relative = sorted(path.relative_to(folder) for path in _walk(folder, frozenset()))
    visible = [path for path in relative if not any(part.startswith((".", "__MACOSX")) for part in path.parts)]
    found = [path for path in visible if path.suffix.lower() in SUFFIXES]
    if not found:
        raise InputError(f"{folder} holds no images; put files such as .png or .jpg there, in one folder per class.")
    loose = [path for path in found if len(path.parts) == 1]
    if by_class and 0 < len(loose) < len(found):
        raise InputError(f"{folder / loose[0]} lies outside the class folders; move it into one, or remove it.")
    return (
        [folder / path for path in found],
        None if loose else [path.parts[0] for path in found],
        len(visible) - len(found),
    )
