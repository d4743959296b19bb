import os
import runpy
from pathlib import Path

import pytest

import advlib


@pytest.fixture(scope="session")
def digits():
    return advlib.load_dataset("digits", "test")


@pytest.fixture(scope="session")
def digit_models():
    images, labels = advlib.load_dataset("digits", "train")
    models = [advlib.build_model("tiny_plain", channels=1, seed=seed) for seed in range(3)]
    return [advlib.train(model, images, labels, epochs=4, seed=seed) for seed, model in enumerate(models)]


def folder_from(variable, holding):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to a folder with {holding}")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def real_data():
    return folder_from("ADVLIB_TEST_DATA", "cifar10/ and cifar100/ as parquet")


@pytest.fixture(scope="session")
def cifar10(real_data):
    return advlib.load_dataset("cifar10", "test", real_data)


@pytest.fixture(scope="session")
def reference_resnet():
    folder = folder_from("ADVLIB_TEST_REFERENCE", "resnets.py and the published ResNet-20 and ResNet-32")
    return runpy.run_path(str(folder / "resnets.py"))["load"]
