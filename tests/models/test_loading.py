"""Users' weights, class names and image files."""

import numpy as np
import pytest
import torch
from helpers import linear
from PIL import ExifTags, Image
from safetensors.torch import save_file

import advlib
from advlib import InputError
from advlib.data.image_files import ImageFiles, find_images, read_npz
from advlib.models.loading import match_classes

STATE = linear(seed=1).state_dict()


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
@pytest.mark.parametrize("wrap", [lambda s: s, lambda s: {"state_dict": s, "epoch": 3}])
def test_checkpoints_load_with_prefixes_and_wrappers(prefix, wrap, tmp_path):
    torch.save(wrap({prefix + name: value for name, value in STATE.items()}), tmp_path / "w.pt")
    torch.testing.assert_close(advlib.load_weights(linear(), tmp_path / "w.pt").state_dict(), STATE)


def test_safetensors_load(tmp_path):
    save_file(STATE, tmp_path / "w.safetensors")
    torch.testing.assert_close(advlib.load_weights(linear(), tmp_path / "w.safetensors").state_dict(), STATE)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "no weights file"),
        (lambda path: path.write_text("<!doctype html>"), "a web page"),
        (lambda path: path.write_bytes(b"PK\x03\x04 cut short"), "damaged"),
        (lambda path: torch.save(linear(), path), "pickled code"),
        (lambda path: torch.save({"1.weight": STATE["1.weight"]}, path), "it lacks 1.bias"),
        (lambda path: torch.save(STATE | {"1.bias": torch.zeros(3)}, path), "1.bias has another shape"),
    ],
)
def test_bad_weights_are_named_and_change_nothing(write, cause, tmp_path):
    model = linear()
    write(path := tmp_path / "w.pt")
    with pytest.raises(InputError, match=cause) as error:
        advlib.load_weights(model, path)
    assert str(path) in str(error.value)
    torch.testing.assert_close(model.state_dict(), linear().state_dict())


NAMES = ["tabby, tabby cat, n021", "crane", "crane, derrick", "golden retriever"]


def test_folders_match_by_any_name_or_by_index():
    found = match_classes(["Golden_Retriever", "n021", "derrick", "01"], NAMES, 4)
    assert list(found.values()) == [3, 0, 2, 1]
    assert match_classes(["1"], ["1", "2", "3"], 3) == {"1": 0}


@pytest.mark.parametrize(
    ("name", "names"), [("dog", NAMES), ("crane", NAMES), ("4", NAMES), ("cat", None), ("0", "1234")]
)
def test_a_folder_that_fits_no_class_or_two_is_an_error(name, names):
    with pytest.raises(InputError, match=f"The class '{name}'"):
        match_classes([name], names, 4)


GREY = np.random.default_rng(0).integers(0, 256, (6, 8), np.uint8)


def save_turned(path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(GREY)).save(path, exif=exif)


@pytest.mark.parametrize(
    "save",
    [
        *(lambda path, mode=mode: Image.fromarray(GREY).convert(mode).save(path) for mode in ("L", "RGB", "RGBA", "P")),
        lambda path: Image.fromarray(GREY.astype(np.uint16) * 257).save(path),
        save_turned,
    ],
    ids=["grey", "colour", "alpha", "palette", "16-bit", "EXIF"],
)
def test_one_picture_reads_the_same_however_it_was_saved(save, tmp_path):
    save(tmp_path / "a.PNG")
    assert torch.equal(ImageFiles.of([tmp_path / "a.PNG"])[:], torch.tensor(GREY).expand(1, 3, 6, 8) / 255)


def test_an_ordinary_folder(tmp_path):
    for name, size in {"cat/1.JPG": (8, 8), "cat/more/2.png": (8, 8), "dog/3.webp": (30, 20)}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size, "white").save(tmp_path / name)
    Image.new("RGBA", (8, 8), (0, 0, 0, 0)).save(tmp_path / "dog/clear.png")
    for stray in ("notes.txt", "cat/Thumbs.db", "cat/._1.JPG", ".DS_Store"):
        (tmp_path / stray).write_text("no image")
    (tmp_path / "cat/again").symlink_to(tmp_path)
    paths, folders, skipped = find_images(tmp_path)
    assert (folders, skipped) == (["cat", "cat", "dog", "dog"], 2)
    assert torch.equal(ImageFiles.of(paths)[:], torch.ones(4, 3, 8, 8))

    (tmp_path / "dog/broken.png").write_text("no image")
    with pytest.raises(InputError, match=r"broken\.png"):
        ImageFiles.of(find_images(tmp_path)[0])
    (tmp_path / "dog/broken.png").rename(tmp_path / "loose.png")
    with pytest.raises(InputError, match="outside the class folders"):
        find_images(tmp_path)


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": GREY[None], "labels": [2]},
        {"X": GREY[None, :, :, None], "y": [[2]]},
        {"images": GREY[None, None].astype(np.float32) / 255, "labels": [2]},
    ],
)
def test_npz_layouts(arrays, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    images, labels = read_npz(tmp_path / "a.npz")
    assert torch.equal(images, torch.tensor(GREY)[None, None] / 255)
    assert labels.tolist() == [2]


def test_npz_labels_under_another_name_are_not_ignored(tmp_path):
    np.savez(tmp_path / "a.npz", images=GREY[None], targets=[2])
    with pytest.raises(InputError, match="name them images and labels"):
        read_npz(tmp_path / "a.npz")
    assert read_npz(tmp_path / "a.npz", labelled=False)[1] is None
