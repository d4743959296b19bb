"""Users' weights, class names and image files."""

import os
import struct
import zlib
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import linear
from PIL import ExifTags, Image
from safetensors.torch import save_file

import advlib
from advlib import InputError
from advlib.data import as_floats
from advlib.data.arrays import open_npz
from advlib.data.image_files import ImageFiles, find_images
from advlib.models.class_names import match_classes, read_class_names

STATE = linear(seed=1).state_dict()


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "model.", "net._orig_mod."])
@pytest.mark.parametrize("wrap", [lambda s: s, lambda s: {"state_dict": s, "epoch": 3}])
def test_checkpoints_load_with_prefixes_and_wrappers(prefix, wrap, tmp_path):
    torch.save(wrap({prefix + name: value for name, value in STATE.items()}), tmp_path / "w.pt")
    torch.testing.assert_close(advlib.load_weights(linear(), tmp_path / "w.pt").state_dict(), STATE)


RAW = linear(seed=2).state_dict()


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


@pytest.mark.parametrize(
    "checkpoint",
    [
        {"state_dict": RAW, "state_dict_ema": STATE, "args": Namespace(lr=0.1, out=Path()), "metric": np.float64(1)},
        {"state_dict": STATE, "state_dict_ema": None, "ema": {"decay": 0.99}},
        {"model": RAW, "model_ema": prefixed("module.", STATE) | {"n_averaged": torch.tensor(3)}},
        {"model": RAW, "ema": {"module": STATE, "updates": 7}},
        {"state_dict": prefixed("model.", RAW) | prefixed("model_ema.module.", STATE)},
        {"state_dict": prefixed("model.", STATE) | {"criterion.weight": torch.ones(2)}, "hyper_parameters": {}},
    ],
    ids=["timm", "no average", "torchvision", "nested", "Lightning with an average", "Lightning"],
)
def test_training_checkpoints_give_their_averaged_weights_if_any(checkpoint, tmp_path):
    torch.save(checkpoint, tmp_path / "w.pt")
    torch.testing.assert_close(advlib.load_weights(linear(), tmp_path / "w.pt").state_dict(), STATE)
    assert Namespace not in torch.serialization.get_safe_globals()


def test_code_among_a_checkpoints_options_is_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": STATE, "args": Namespace(x=MakesFolder())}, tmp_path / "w.pt")
    with pytest.raises(InputError, match="pickled code"):
        advlib.load_weights(linear(), tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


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
        (lambda path: torch.save(prefixed("student.", RAW) | prefixed("teacher.", STATE), path), "several networks"),
        (lambda path: torch.save(prefixed("net.", STATE) | {"mean": torch.ones(3)}, path), "the model has no mean"),
        (lambda path: torch.save({"model": RAW, "ema": {"shadow": [*STATE.values()]}}, path), "averaged entry ema"),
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
    assert match_classes(["a", "Cafe\u0301"], ["A", "a", "caf\u00e9"], 3) == {"a": 1, "Cafe\u0301": 2}


CLASSES = ["café", "Pepper, bell", "7 up"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "café\nPepper, bell\n7 up",
        "\r\n café\xa0\r\n\r\nPepper, bell\t\r\n7 up\r\n\r\n",
        'Class name,\ncafé,\n"Pepper, bell",\n7 up,\n,\n',
        'sep=,\ncafé\n"Pepper, bell"\n7\xa0up\n',
        "# my classes\ncafé\nPepper, bell\n7 up\n",
        "0 café\n2 7 up\n1 Pepper, bell\n",
        'id,name\n0,café\n1,"Pepper, bell"\n2,7 up\n',
        "1. café\n2. Pepper, bell\n3. 7 up\n",
        '["café", "Pepper, bell", "7 up"]',
    ],
)
def test_a_classes_file_reads_the_same_however_it_was_saved(text, encoding, tmp_path):
    (tmp_path / "classes.txt").write_bytes(text.encode(encoding))
    assert read_class_names(tmp_path / "classes.txt", 3) == CLASSES


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("cat, dog", ["cat", "dog"]),
        ("#\nlabel", ["#", "label"]),
        (",\n;", [",", ";"]),
        ("1 euro\n2 euro", ["1 euro", "2 euro"]),
        ("n01440764 tench, Tinca\nn01443537 goldfish", ["tench, Tinca, n01440764", "goldfish, n01443537"]),
    ],
)
def test_other_classes_files(text, names, tmp_path):
    (tmp_path / "classes.txt").write_text(text)
    assert read_class_names(tmp_path / "classes.txt", 2) == names


@pytest.mark.parametrize(("text", "count"), [("", 0), ("cat\ndog\nbird", 3)])
def test_a_classes_file_of_another_length_is_an_error(text, count, tmp_path):
    (tmp_path / "classes.txt").write_text(text)
    with pytest.raises(InputError, match=f"has {count} class names"):
        read_class_names(tmp_path / "classes.txt", 2)


@pytest.mark.parametrize(
    ("name", "names"), [("dog", NAMES), ("Crane", NAMES), ("4", NAMES), ("cat", None), ("0", "1234")]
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


def test_12_bits_in_16_are_refused_but_one_dark_image_is_not(tmp_path):
    dark, bright = tmp_path / "dark.png", tmp_path / "bright.png"
    Image.fromarray(np.array([[3, 4095]], np.uint16)).save(dark)
    Image.fromarray(np.array([[0, 65535]], np.uint16)).save(bright)
    with pytest.raises(InputError, match=r"dark\.png, only run from 3 to 4095 of 65535"):
        ImageFiles.of([dark])
    assert (ImageFiles.of([dark, bright])[:][:, 0] * 255).flatten().tolist() == [0, 16, 0, 255]


def write_png(path, width, height, depth, colour_type, rows):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b""))


def test_12_bits_of_colour_in_16_are_refused(tmp_path):
    write_png(tmp_path / "a.png", 1, 1, 16, 2, struct.pack(">B3H", 0, 0, 100, 3840))
    with pytest.raises(InputError, match="from 0 to 3840"):
        ImageFiles.of([tmp_path / "a.png"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [12_000, 30_000])
def test_a_huge_image_is_refused_from_its_header(side, tmp_path):
    write_png(tmp_path / "a.png", side, side, 8, 6, b"")
    for read in (lambda paths: ImageFiles.of(paths, 32), lambda paths: ImageFiles(paths, (32, 32), 3)[:]):
        with pytest.raises(InputError, match=r"a\.png has more than 67,108,864 pixels"):
            read([tmp_path / "a.png"])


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
    array, labels = open_npz(tmp_path / "a.npz")
    images = as_floats(array.read(torch.tensor([0])), "cpu")
    assert torch.equal(images, torch.tensor(GREY)[None, None] / 255)
    assert labels.tolist() == [2]


def test_npz_labels_under_another_name_are_not_ignored(tmp_path):
    np.savez(tmp_path / "a.npz", images=GREY[None], targets=[2])
    with pytest.raises(InputError, match="name them images and labels"):
        open_npz(tmp_path / "a.npz")
    assert open_npz(tmp_path / "a.npz", labelled=False)[1] is None
