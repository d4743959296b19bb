"""Users' own data sets."""

import tracemalloc

import numpy as np
import pytest
import torch
from helpers import write_class_folders

import advlib
from advlib import InputError
from advlib.data.arrays import open_npz
from advlib.data.own import open_dataset

PIXELS = np.random.default_rng(0).integers(0, 256, (36, 6, 8, 3), np.uint8)
LABELS = np.arange(36) % 3
NAMES = ["cat", "dog", "train"]


def as_set(images, labels):
    return {
        (label, image.mul(255).round().byte().numpy().tobytes())
        for image, label in zip(images, labels.tolist(), strict=True)
    }


def test_a_folder_without_splits_keeps_a_fifth_of_each_class_for_testing(tmp_path):
    write_class_folders(tmp_path, PIXELS, LABELS, NAMES)
    train, test = (advlib.load_dataset(tmp_path, split) for split in ("train", "test"))
    assert (train[1].bincount().tolist(), test[1].bincount().tolist()) == ([10] * 3, [2] * 3)
    assert as_set(*train) | as_set(*test) == as_set(torch.tensor(PIXELS).permute(0, 3, 1, 2) / 255, LABELS)
    assert open_dataset(tmp_path).classes == NAMES


@pytest.mark.parametrize("test_folder", ["test", "Val"])
def test_a_folder_with_splits(test_folder, tmp_path):
    write_class_folders(tmp_path / "train", PIXELS[:24, ..., 0], LABELS[:24], ["2", "10", "9"])
    write_class_folders(tmp_path / test_folder, PIXELS[24:, ..., 0], LABELS[24:], ["2", "10", "9"])
    images, labels = advlib.load_dataset(f"{tmp_path}/", "test")
    assert as_set(images, labels) == as_set(
        torch.tensor(PIXELS[24:, None, ..., 0]) / 255, np.array([0, 2, 1])[LABELS[24:]]
    )
    assert open_dataset(tmp_path, side=4, channels=3).test.read(torch.arange(2)).shape == (2, 3, 4, 4)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "stored", [lambda x: x, np.asfortranarray, lambda x: x.transpose(0, 2, 3, 1), lambda x: x / 255]
)
@pytest.mark.parametrize(
    "names", ["x_train y_train x_test y_test", "train_images train_labels test_images test_labels"]
)
def test_an_npz_file_with_five_channels_however_it_was_saved(save, stored, names, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (18, 5, 7, 6), np.uint8)
    arrays = stored(pixels[:12]), LABELS[:12], stored(pixels[12:]), LABELS[12:18, None]
    save(tmp_path / "a.npz", **dict(zip(names.split(), arrays, strict=True)), classes=NAMES)
    images, labels = advlib.load_dataset(tmp_path / "a.npz", "test")
    torch.testing.assert_close(images, torch.tensor(pixels[12:]) / 255)
    assert (labels.tolist(), open_dataset(tmp_path / "a.npz").classes) == (LABELS[12:18].tolist(), NAMES)


def test_a_few_rows_of_a_large_npz_file_take_little_memory(tmp_path):
    np.savez(tmp_path / "a.npz", images=np.arange(1000, dtype=np.uint8).repeat(100_000).reshape(1000, 250, 400))
    tracemalloc.start()
    rows = open_npz(tmp_path / "a.npz")[0].read(torch.tensor([999, 3]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert rows.flatten(1).unique(dim=1).tolist() == [[999 % 256], [3]]
    assert peak < 40e6  # of 100 MB; zipfile skips in steps of 16 MB


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "There is no data at"),
        (lambda path: write_class_folders(path, PIXELS[:11], LABELS[:11], NAMES), "3 images of the class 'train'"),
        (lambda path: write_class_folders(path, PIXELS, 0 * LABELS, NAMES), "only the class cat"),
        (lambda path: write_class_folders(path, PIXELS, LABELS, [""] * 3), "no class folders"),
        (
            lambda path: [
                write_class_folders(path / split, PIXELS, LABELS, names)
                for split, names in (("train", NAMES), ("test", "abc"))
            ],
            "0 training images of the class 'a'",
        ),
    ],
)
def test_a_mistake_in_a_folder_is_one_sentence(write, message, tmp_path):
    write(tmp_path / "photos")
    with pytest.raises(InputError, match=message):
        advlib.load_dataset(tmp_path / "photos", "train")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": PIXELS}, "no labels"),
        ({"images": PIXELS, "labels": LABELS + 1}, "0 images of the class '0'"),
        ({"images": PIXELS, "labels": LABELS * 10**9}, "number the classes from 0"),
        ({"images": PIXELS, "labels": LABELS[:5]}, "one class index per image"),
        ({"images": PIXELS.astype(float), "labels": LABELS}, "divide them by 255"),
        ({"images": PIXELS.reshape(36, -1), "labels": LABELS}, "reshape it"),
        ({"x_train": PIXELS, "y_train": LABELS}, "name them test_images and test_labels"),
    ],
)
def test_a_mistake_in_an_npz_file_is_one_sentence(arrays, message, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        advlib.load_dataset(tmp_path / "a.npz", "train")
