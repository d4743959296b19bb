import os
import pickle

import numpy as np
import pytest
import scipy.io
import torch
from helpers import random_pixels, write_parquet

import advlib
from advlib import InputError
from advlib.data import read_split

PIXELS, LABELS = random_pixels(20)
NAMES = list("abcdefghij")


def assert_loads(name, root):
    images, labels = advlib.load_dataset(name, "test", root)
    assert torch.equal(images, torch.tensor(PIXELS).permute(0, 3, 1, 2) / 255)
    assert labels.tolist() == LABELS.tolist()


def test_digits_are_offline_and_the_splits_are_apart():
    (train, _), (test, labels) = (advlib.load_dataset("digits", split) for split in ("train", "test"))
    assert (train.shape, test.shape) == ((1297, 1, 16, 16), (500, 1, 16, 16))
    assert (test.min(), test.max(), len(labels.unique())) == (0, 1, 10)
    assert len(torch.cat([train, test]).unique(dim=0)) == 1797


@pytest.mark.parametrize(
    ("name", "columns"),
    [("cifar10", ("img", "label")), ("cifar100", ("img", "fine_label")), ("svhn", ("image", "label"))],
)
def test_parquet_shards_load_in_order_without_a_request(name, columns, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", pytest.fail)
    for shard, rows in enumerate((slice(12), slice(12, 20))):
        write_parquet(
            tmp_path / name / f"test-0000{shard}-of-00002.parquet", PIXELS[rows], LABELS[rows], *columns, NAMES
        )
    assert_loads(name, tmp_path)
    assert read_split(name, "test", tmp_path).classes == NAMES


@pytest.mark.parametrize(
    ("name", "batch", "meta", "column"),
    [
        ("cifar10", "cifar-10-batches-py/test_batch", "batches.meta", "label"),
        ("cifar100", "cifar100/cifar-100-python/test", "meta", "fine_label"),
    ],
)
def test_torchvisions_cifar_files(name, batch, meta, column, tmp_path):
    (path := tmp_path / batch).parent.mkdir(parents=True)
    rows = PIXELS.transpose(0, 3, 1, 2).reshape(20, -1)
    as_python2_wrote_it = pickle.dumps({"data": rows, f"{column}s": LABELS.tolist()}, 2).replace(b"._core", b".core")
    path.write_bytes(as_python2_wrote_it)
    path.with_name(meta).write_bytes(pickle.dumps({f"{column}_names": NAMES}))
    assert_loads(name, tmp_path)

    path.write_bytes(pickle.dumps(os.getcwd))
    with pytest.raises(InputError, match="not data"):
        advlib.load_dataset(name, "test", tmp_path)


def test_svhn_label_10_is_the_digit_0(tmp_path):
    stored = {"X": PIXELS.transpose(1, 2, 3, 0), "y": np.where(LABELS == 0, 10, LABELS)[:, None].astype(np.uint8)}
    scipy.io.savemat(tmp_path / "test_32x32.mat", stored)
    assert_loads("svhn", tmp_path)


def test_absent_data_is_downloaded_at_a_pinned_revision(tmp_path, monkeypatch):
    def download(repository, file, repo_type, revision):
        assert (repository, file) == ("uoft-cs/cifar10", "plain_text/test-00000-of-00001.parquet")
        assert (repo_type, len(revision)) == ("dataset", 40)
        write_parquet(tmp_path / "hub.parquet", PIXELS, LABELS)
        return tmp_path / "hub.parquet"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert_loads("cifar10", tmp_path / "empty")


def test_without_a_network_the_error_says_where_to_put_the_file(tmp_path):
    with pytest.raises(InputError, match=f"put that file in {tmp_path}/cifar10"):
        advlib.load_dataset("cifar10", "test", tmp_path)


def test_a_missing_shard_or_a_truncated_file_is_named(tmp_path):
    write_parquet(path := tmp_path / "cifar10" / "test-00000-of-00002.parquet", PIXELS, LABELS)
    with pytest.raises(InputError, match="1 test shards whose names promise 2"):
        advlib.load_dataset("cifar10", "test", tmp_path)
    path.with_name("test-00001-of-00002.parquet").write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"test-00001-of-00002.*put a complete copy there"):
        advlib.load_dataset("cifar10", "test", tmp_path)


def test_misspelt_names():
    with pytest.raises(InputError, match="did you mean 'cifar10'"):
        advlib.load_dataset("cifar-10", "test")
    with pytest.raises(InputError, match="train, test"):
        advlib.load_dataset("digits", "val")


def test_the_misspelt_class_of_hugging_faces_cifar100_is_a_crab(tmp_path):
    names = [str(number) for number in range(26)] + ["cra"] + [str(number) for number in range(27, 100)]
    write_parquet(tmp_path / "cifar100/test-0.parquet", *random_pixels(3), label_column="fine_label", names=names)
    assert read_split("cifar100", "test", tmp_path).classes[26] == "crab"
