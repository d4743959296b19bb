"""What every attack owes its caller, whatever the model and the input."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ATTACKS, FIXED_BUDGET, Wrapped, grey_images, linear
from torch import nn

import advlib
from advlib import InputError
from advlib._engine.seeds import generator

pytestmark = pytest.mark.parametrize("attack", ATTACKS.values(), ids=ATTACKS)


def assert_same(first, second):
    assert torch.equal(first.success, second.success)
    assert torch.equal(first.images, second.images)


def test_success_is_what_a_fresh_prediction_shows(attack, digit_models, digits):
    model, (images, labels) = digit_models[0], (each[:24] for each in digits)
    result = attack(model, images, labels)
    alone = torch.cat([model(image[None]) for image in result.images]).argmax(1)
    assert result.success.any()
    assert torch.equal(alone, result.predictions)
    assert torch.equal(alone != labels, result.success)
    assert torch.equal(result.distance.isfinite(), result.success)
    assert 0 <= result.images.min() <= result.images.max() <= 1


def test_targets_are_reached(attack):
    model, images = linear(3), grey_images()
    targets = (model(images).argmax(1) + 1) % 3
    result = attack(model, images, targets=targets)
    assert result.success.float().mean() > 0.5
    assert torch.equal(result.success, model(result.images).argmax(1) == targets)


def test_a_model_that_cannot_be_fooled_gives_infinity(attack):
    model = Wrapped(linear(), after=lambda z: z + torch.tensor([1e4, 0]))
    result = attack(model, grey_images())
    assert result.distance.isinf().all()
    assert "0 succeeded, 12 failed" in repr(result)


@pytest.mark.parametrize("scale", [1000, 1e-3])
def test_the_scale_of_the_logits_does_not_matter(attack, scale):
    images = grey_images()
    plain, scaled = attack(linear(), images), attack(Wrapped(linear(), after=lambda z: z * scale), images)
    assert plain.success.all()
    torch.testing.assert_close(scaled.distance, plain.distance, rtol=0.01, atol=0)


@pytest.mark.parametrize("blind", [lambda x: (x * 255).round() / 255, torch.Tensor.detach])
def test_no_gradient_is_a_warning_with_the_count(attack, blind):
    with pytest.warns(UserWarning, match="zero for 12 of 12 images"):
        attack(Wrapped(linear(), before=blind), grey_images())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x * 20 - 10, "undo the normalisation"),
        (lambda x: x * 255, "divide them by 255"),
        (lambda x: (x * 255).byte(), "uint8"),
        (lambda x: x.where(x < 0.59, torch.nan), "NaN"),
        (lambda x: x.permute(0, 2, 3, 1), "channels-last"),
        (lambda x: x[0], r"image\[None\]"),
        (lambda x: x[..., :5], "failed on images of shape"),
    ],
)
def test_bad_images_are_named(attack, spoil, message):
    with pytest.raises(InputError, match=message):
        attack(linear(), spoil(grey_images()))


@pytest.mark.parametrize("count", [1, 12])
def test_probabilities_are_refused(attack, count):
    with pytest.raises(InputError, match="returns logits"):
        attack(nn.Sequential(linear(), nn.Softmax(1)), grey_images(count))


def test_logits_that_happen_to_sum_to_one_are_accepted(attack):
    model = Wrapped(nn.Flatten(), after=lambda x: torch.stack([x.mean(1), 1 - x.mean(1)], 1))
    assert len(attack(model, grey_images()).success) == 12


@pytest.mark.parametrize("wrap", [lambda z: {"logits": z}, lambda z: SimpleNamespace(logits=z), lambda z: (z, None)])
def test_wrapped_logits_give_the_same_result(attack, wrap):
    assert_same(attack(Wrapped(linear(), after=wrap), grey_images()), attack(linear(), grey_images()))


@pytest.mark.parametrize("count", [0, 1])
def test_one_image_or_none(attack, count):
    result = attack(linear(), grey_images(count))
    assert result.images.shape == (count, 3, 6, 6)
    assert result.success.tolist() == [True] * count


def test_the_callers_model_and_tensors_are_left_alone(attack, digit_models, digits):
    model = nn.Sequential(nn.Dropout(), copy.deepcopy(digit_models[0])).train()
    model[1].body[0].eval()
    images, before = digits[0][:6].clone().requires_grad_(), copy.deepcopy(model)
    states = torch.get_rng_state(), np.random.get_state()[1].copy()

    assert_same(attack(model, images), attack(copy.deepcopy(model).eval(), images))

    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())
    assert images.grad is None
    assert torch.equal(images, digits[0][:6])
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (np.random.get_state()[1] == states[1]).all()


def test_a_model_that_normalises_in_place(attack):
    in_place, copying = (Wrapped(linear(), before=f) for f in (lambda x: x.add_(0.01), lambda x: x + 0.01))
    assert_same(attack(in_place, grey_images()), attack(copying, grey_images()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_does_not_matter(attack, mode):
    expected = attack(linear(), grey_images())
    labels = linear()(grey_images()).argmax(1)
    with mode():
        assert_same(attack(linear(), grey_images(), labels.clone()), expected)


def test_the_batch_size_is_a_limit_and_changes_nothing(attack):
    sizes = []
    model = Wrapped(linear(), before=lambda x: sizes.append(len(x)) or x)
    small = attack(model, grey_images(), batch_size=5)
    assert max(sizes) == 5
    torch.testing.assert_close(small.distance, attack(model, grey_images()).distance, rtol=5e-3, atol=0)


@pytest.mark.parametrize(("dtype", "expected"), [(torch.float64, torch.float64), (torch.bfloat16, torch.float32)])
def test_precision_is_the_models_and_at_least_float32(attack, dtype, expected):
    model = linear().to(dtype)
    result = attack(model, grey_images().numpy())
    assert result.images.dtype == expected
    assert model[1].weight.dtype == dtype
    assert result.success.all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": torch.full((12,), 2)}, "labels run from 2 to 2"),
        ({"labels": torch.zeros(11, dtype=torch.long)}, "labels have shape"),
        ({"labels": torch.zeros(12)}, "whole class indices"),
        ({"targets": torch.full((12,), -1)}, "targets run from -1"),
        ({"labels": [0] * 12, "targets": [0] + [1] * 11}, "targets equal the labels for 1 of 12"),
        ({"batch_size": 0}, "batch_size is 0"),
    ],
)
def test_bad_arguments_are_named(attack, arguments, message):
    with pytest.raises(InputError, match=message):
        attack(linear(), grey_images(), **arguments)


def test_a_misclassified_image_needs_no_attack(attack):
    model, images = linear(), grey_images()
    result = attack(model, images, 1 - model(images).argmax(1))
    assert result.success.all()
    assert attack in FIXED_BUDGET.values() or (result.distance == 0).all()


def test_the_memory_layout_does_not_matter(attack):
    permuted = grey_images().contiguous(memory_format=torch.channels_last)
    assert_same(attack(linear(), permuted), attack(linear(), grey_images()))


def test_black_and_white_images_stay_valid(attack):
    images = torch.randint(2, (4, 3, 6, 6), generator=generator(0)).float()
    images[0], images[1] = 0, 1
    result = attack(linear(), images)
    assert 0 <= result.images.min() <= result.images.max() <= 1
    assert torch.equal(result.predictions, advlib.logits(linear(), result.images).argmax(1))


def test_a_model_that_is_random_in_eval_mode_is_refused(attack):
    with pytest.raises(InputError, match="different logits for the same image"):
        attack(Wrapped(linear(), before=nn.functional.dropout), grey_images())
