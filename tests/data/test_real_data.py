"""Real CIFAR images and two ResNets that someone else trained."""

import pytest
import torch

import advlib
from advlib.data import read_split

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("depth", "correct"), [(20, 9173), (32, 9263)])
def test_the_reference_resnets_score_as_published(depth, correct, reference_resnet, cifar10):
    images, labels = cifar10
    assert (advlib.logits(reference_resnet(depth), images).argmax(1) == labels).sum() == correct


def test_cifar100_has_its_class_names(real_data):
    _, labels, classes = read_split("cifar100", "test", real_data)
    assert (len(labels.unique()), classes[0], classes[-1]) == (100, "apple", "worm")


@pytest.mark.parametrize("method", ["auto", "fgsm", "pgd"])
def test_minimal_samples_stay_adversarial_alone_and_in_other_batches(method, reference_resnet, cifar10):
    model, images = reference_resnet(20), cifar10[0][:40]
    result = advlib.min_perturbation(model, images, method=method)
    assert result.success.float().mean() > 0.9
    for size in (1, 7):
        changed = advlib.logits(model, result.images, batch_size=size).argmax(1) != model(images).argmax(1)
        assert torch.equal(changed, result.success)


def test_another_batch_size_is_as_strong(reference_resnet, cifar10):
    model, images = reference_resnet(20), cifar10[0][:64]
    first, second = (advlib.pgd(model, images, eps=0.5 / 255, steps=10, batch_size=size) for size in (9, 64))
    assert (first.success != second.success).sum() <= 2
