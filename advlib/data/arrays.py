"""Users' images in an .npz file. Only the rows that are asked for come into memory."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from advlib.checks import as_tensor, check_images
from advlib.errors import InputError

IMAGE_NAMES, LABEL_NAMES = ("images", "x"), ("labels", "y")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # zip, zlib and NumPy each have their own errors for a damaged file
        raise InputError(f"{path} is not an .npz file of numbers; write it with numpy.savez(images=...).") from error


def _header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    formats = np.lib.format
    read = formats.read_array_header_1_0 if formats.read_magic(member) == (1, 0) else formats.read_array_header_2_0
    return read(member)


@dataclass(frozen=True)
class ImageArray:
    """One array of images in the file: bytes or floats in [0, 1], as NCHW, NHWC or NHW."""

    path: Path
    name: str
    stored_shape: tuple[int, ...]

    @classmethod
    def of(cls, path: Path, name: str) -> "ImageArray":
        with _reading(path), zipfile.ZipFile(path) as file, file.open(f"{name}.npy") as member:
            shape, _, _ = _header(member)
        if len(shape) not in (3, 4):
            raise InputError(f"{name} in {path} has shape {shape}; reshape it to (images, channels, height, width).")
        return cls(path, name, shape)

    def __len__(self) -> int:
        return self.stored_shape[0]

    def _channels_first(self, images: Tensor) -> Tensor:
        """The channels are on the shorter of the two axes that they could be on."""
        if images.ndim == 3:
            return images[:, None]
        return images.permute(0, 3, 1, 2) if images.shape[3] < images.shape[1] else images

    @property
    def image_shape(self) -> tuple[int, ...]:
        return tuple(self._channels_first(torch.empty(0, *self.stored_shape[1:])).shape[1:])

    def read(self, rows: Tensor) -> Tensor:
        """NCHW, and still bytes if the file has bytes. It goes through the file once, which may be compressed."""
        with _reading(self.path), zipfile.ZipFile(self.path) as file, file.open(f"{self.name}.npy") as member:
            shape, is_fortran, dtype = _header(member)
            if is_fortran:  # its rows are scattered
                member.seek(0)
                pixels = np.lib.format.read_array(member)[rows.numpy()]
            else:
                pixels = np.empty((len(rows), *shape[1:]), dtype)
                start, size = member.tell(), math.prod(shape[1:]) * dtype.itemsize
                for row, place in sorted(zip(rows.tolist(), range(len(rows)), strict=True)):
                    member.seek(start + row * size)
                    pixels[place] = np.frombuffer(member.read(size), dtype).reshape(shape[1:])
        if pixels.dtype == np.uint8:
            return self._channels_first(torch.from_numpy(pixels)).contiguous()
        return check_images(self._channels_first(as_tensor(pixels, "images")).contiguous()).float()


def open_npz(path: Path, split: str = "", labelled: bool = True) -> tuple[ImageArray, Tensor | None]:
    """`images` and optionally `labels`, or `x` and `y`. A split's are named as in `train_images` or `x_train`."""
    with _reading(path), np.load(path) as file:
        names = {name.lower(): name for name in file if name.lower() != "classes"}

        def find(choices: tuple[str, str]) -> str | None:
            spellings = (
                [each for name in choices for each in (f"{split}_{name}", f"{name}_{split}")] if split else choices
            )
            return next((names[each] for each in spellings if each in names), None)

        images_name, labels_name = find(IMAGE_NAMES), find(LABEL_NAMES) if labelled else None
        if images_name is None or (labelled and labels_name is None and len(names) > 1):
            wanted = f"{split}_images and {split}_labels" if split else "images and labels"
            raise InputError(f"{path} holds the arrays {', '.join(names)}; name them {wanted}.")
        labels = file[labels_name] if labels_name else None
    images = ImageArray.of(path, images_name)
    if labels is None:
        return images, None
    labels = as_tensor(labels[:, 0] if labels.shape[1:] == (1,) else labels, "labels")
    if labels.shape != (len(images),):
        raise InputError(f"{path} has labels of shape {tuple(labels.shape)}; give one class index per image.")
    return images, labels


def has_splits(path: Path) -> bool:
    with _reading(path), np.load(path) as file:
        return any("train" in name.lower() for name in file)


def class_names_in(path: Path) -> list[str] | None:
    with _reading(path), np.load(path) as file:
        return file["classes"].astype(str).tolist() if "classes" in file else None
