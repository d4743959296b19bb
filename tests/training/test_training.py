import copy
import math

import numpy as np
import pytest
import torch
from helpers import grey_images, linear
from torch import nn
from torchvision.transforms.v2 import functional as reference

import advlib
from advlib import Augmentation, InputError, augment
from advlib._engine.folding import folded
from advlib._engine.seeds import seeded
from advlib._engine.stem import Stem
from advlib.sharpness import loss_surface, sharpness
from advlib.training import Recipe, run_epochs
from advlib.training.optimisers import Optimiser

ONE_STEP = {"epochs": 1, "schedule": "steps", "learning_rate": 1, "weight_decay": 0}


def tiny():
    return advlib.build_model("tiny_plain", channels=1)


def test_a_sam_step_worked_by_hand():
    """From w = 0 with x = 1 and label 0 the gradient is (-½, ½). SAM climbs ρ along it, to a logit gap of ρ√2."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(1, 2, bias=False))
    nn.init.zeros_(model[1].weight)
    advlib.train(model, torch.ones(1, 1, 1, 1), [0], sam_radius=0.3, **ONE_STEP)
    slope = 1 / (1 + math.exp(-0.3 * math.sqrt(2)))
    assert model[1].weight.flatten().tolist() == pytest.approx([slope, -slope])


def test_sam_updates_batchnorm_once_and_vanishes_with_its_radius(digits):
    batch = [each[:32] for each in digits]
    plain, sam, nearly = (advlib.train(tiny(), *batch, sam_radius=rho, **ONE_STEP) for rho in (0, 0.3, 1e-9))
    torch.testing.assert_close(dict(sam.named_buffers()), dict(plain.named_buffers()), rtol=0, atol=0)
    assert not torch.allclose(sam.head.weight, plain.head.weight)
    torch.testing.assert_close(nearly.state_dict(), plain.state_dict())


def test_adversarial_training_attacks_in_eval_mode_and_updates_in_train_mode():
    model, images, calls = linear(), grey_images(1), []
    model.register_forward_pre_hook(lambda module, x: calls.append((module.training, x[0].detach())))
    worst = advlib.fgsm(linear(), images, [0], eps=0.05).images
    advlib.train(model, images, [0], adversary={"eps": 0.05, "steps": 3, "relative_step": 1}, **ONE_STEP)
    assert [mode for mode, _ in calls[-4:]] == [False, False, False, True]
    torch.testing.assert_close(calls[-1][1], worst)


@pytest.mark.parametrize(("architecture", "muon_rate"), [("tiny_plain", 0), ("whitened_separable", 0.1)])
def test_training_repeats_and_resumes_bit_for_bit(digits, architecture, muon_rate):
    hard = {"sam_radius": 0.1, "augmentation": {"shift": 1, "jitter": 0.1}, "adversary": {"steps": 1}}
    recipe, before = Recipe(epochs=3, muon_rate=muon_rate, **hard), torch.get_rng_state()
    whole, resumed = (advlib.build_model(architecture, channels=1) for _ in range(2))
    states = [copy.deepcopy(state) for state in run_epochs(whole, *digits, recipe, 0)]
    assert len(list(run_epochs(resumed, *digits, recipe, 0, resume=states[0]))) == 2
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("setting", "is_native", "dtype"),
    [("cpu too", True, torch.bfloat16), ("cpu too", False, torch.float32), (True, True, torch.float32)],
)
def test_a_cpu_trains_in_bfloat16_only_if_asked_and_able(setting, is_native, dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_native)
    model, seen = advlib.build_model("medium_residual", device="cpu"), {}
    for name in ("body.0", "head"):
        model.get_submodule(name).register_forward_hook(lambda _, __, y, name=name: seen.update({name: y.dtype}))
    images = grey_images(4).repeat(1, 1, 2, 2)
    advlib.train(model, images, torch.arange(4), epochs=1, muon_rate=0.1, mixed_precision=setting)
    assert seen == {"body.0": torch.float32, "head": dtype}
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert not model.body[0][0].bias.any()  # it is frozen


def test_divergence_stops_training_and_gives_the_weights_back(digits):
    model = tiny()
    with pytest.raises(InputError, match="NaN in epoch 1"):
        advlib.train(model, *digits, epochs=2, learning_rate=1e30)
    torch.testing.assert_close(model.state_dict(), tiny().state_dict())


def test_schedules():
    steps = Recipe(epochs=200, schedule="steps", milestones=(50, 100))
    assert [steps.rate(epoch) for epoch in (49.9, 50, 150)] == pytest.approx([0.1, 0.01, 0.001])
    assert [Recipe(epochs=100).rate(epoch) for epoch in (7.5, 15, 57.5, 100)] == pytest.approx([0.05, 0.1, 0.05, 0])


def test_the_linear_schedule():
    assert [Recipe(epochs=4, schedule="linear").rate(epoch) for epoch in (0, 1, 4)] == pytest.approx([0.1, 0.075, 0])
    assert Recipe(schedule="steps", milestones=[1]).changed(schedule="linear").milestones == ()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("is_native", "tolerance"), [(True, 0.01), (False, 1e-5)])
def test_a_muon_step_worked_by_hand(layout, is_native, tolerance, monkeypatch):
    """Three Newton-Schulz steps apply one polynomial to each singular value of the gradient, scaled to norm 1."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_native)
    with seeded(0):
        layer, gradient = nn.Conv2d(3, 4, 2, bias=False).to(memory_format=layout), torch.randn(4, 3, 2, 2)
    before = layer.weight.detach().clone()
    layer.weight.grad = torch.empty_like(before).copy_(gradient)
    Optimiser(layer, Recipe(muon_rate=0.5, schedule="linear", epochs=2)).step(epoch=1)
    left, values, right = torch.linalg.svd(gradient.flatten(1) / gradient.norm(), full_matrices=False)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = 2 * before / before.norm() - 0.25 * (left * values @ right).reshape(before.shape)
    torch.testing.assert_close(layer.weight.detach(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_in_bfloat16_muon_is_torchs_bit_for_bit(shape, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    with seeded(0):
        layer, gradients = nn.Conv2d(shape[1], shape[0], 1, bias=False), torch.randn(3, *shape)
    matrix = layer.weight.detach().flatten(1).clone()
    ours = Optimiser(layer, Recipe(muon_rate=0.5, learning_rate=0.5, schedule="steps"))
    theirs = torch.optim.Muon([matrix], lr=0.5, weight_decay=0, momentum=0.6, ns_steps=3)
    for gradient in gradients:
        matrix *= len(matrix) ** 0.5 / matrix.norm()
        matrix.grad, layer.weight.grad = gradient, gradient[:, :, None, None]
        ours.step(epoch=0)
        theirs.step()
    assert torch.equal(layer.weight.flatten(1), matrix)


def test_muon_needs_a_convolution():
    with pytest.raises(InputError, match="set muon_rate to 0"):
        advlib.train(linear(), grey_images(), torch.arange(12) % 2, muon_rate=0.1)


@pytest.mark.parametrize("channels", [1, 3])
def test_whitening_is_fitted_once_and_then_frozen(channels):
    with seeded(0):
        images = nn.functional.avg_pool2d(torch.rand(64, channels, 17, 17), 2, stride=1)
    model, labels = advlib.build_model("whitened_plain", channels=channels), torch.arange(64) % 10
    weight = advlib.train(model, images, labels, epochs=1, muon_rate=0.1).body[0][0].weight.clone()
    outputs = nn.functional.conv2d((images - model.mean) / model.std, weight, stride=2, padding=weight.shape[2] // 2)
    expected = torch.kron(torch.tensor([[1.0, -1], [-1, 1]]), torch.eye(16))
    torch.testing.assert_close(outputs.transpose(0, 1).flatten(1).cov(), expected, atol=0.01, rtol=0)
    assert torch.equal(advlib.train(model, images**2, labels, epochs=1).body[0][0].weight, weight)

    fast = folded(model, images[:2])
    assert type(fast.body[0][0]) is Stem
    gradients = [torch.autograd.grad(each(images.requires_grad_()).sum(), images)[0] for each in (fast, model)]
    assert (gradients[0] - gradients[1]).norm() < 0.01 * gradients[1].norm()


def test_frozen_batchnorm_keeps_its_statistics_and_still_learns(digits):
    model = advlib.train(tiny(), *digits, epochs=1, freeze_batchnorm=True)
    torch.testing.assert_close(dict(model.named_buffers()), dict(tiny().named_buffers()), rtol=0, atol=0)
    assert not torch.equal(model.body[0][1].weight, tiny().body[0][1].weight)


def test_a_misspelt_keyword_is_named(digits):
    with pytest.raises(InputError, match="did you mean 'epochs'"):
        advlib.train(tiny(), *digits, epoch=1)


def test_crops_and_flips_are_exact_and_drawn_per_image():
    image = grey_images(1)[..., :5]
    padded = nn.functional.pad(image[0], (1, 1, 1, 1))
    crops = [padded[:, top : top + 6, left : left + 5] for top in range(3) for left in range(3)]
    with seeded(0):
        drawn = augment(image.expand(300, -1, -1, -1), Augmentation(shift=1, flip=True))
    assert torch.equal(drawn.unique(dim=0), torch.stack(crops + [crop.flip(2) for crop in crops]).unique(dim=0))


def test_rotation_and_jitter_agree_with_torchvision(monkeypatch):
    monkeypatch.setattr(
        "advlib.training.augmentation._around_zero", lambda images, top: torch.full((len(images), 1, 1), top)
    )
    images = grey_images()
    assert torch.equal(augment(images, Augmentation(degrees=20)), reference.rotate(images, 20))
    expected = images
    for adjust in (reference.adjust_brightness, reference.adjust_contrast, reference.adjust_saturation):
        expected = adjust(expected, 1.25)
    torch.testing.assert_close(augment(images, Augmentation(jitter=0.25)), expected, atol=1e-3, rtol=0)


def test_eq3_lowers_the_feature_distance_and_gives_the_targets_class(digit_models, digits):
    model, sources, targets = digit_models[0], digits[0][:20], digits[0][20:40]
    matched = advlib.match_features(model, sources, targets, steps=100)
    before, after = ((advlib.features(model, x) - model.features(targets)).norm(dim=1) for x in (sources, matched))
    assert (after < before / 2).all()
    assert torch.equal(model(matched).argmax(1), model(targets).argmax(1))
    assert 0 <= matched.min() <= matched.max() <= 1


def test_sharpness_on_a_linear_model():
    """Random directions leave a linear margin unchanged on average, and raise the convex loss."""
    model, images = linear(), grey_images()
    labels = model(images).argmax(1)
    result = sharpness(model, images, labels, radius=0.05, draws=400)
    assert result["margin_drop"].abs().max() < 0.1
    assert result["loss_rise"].mean() > 0
    surface = loss_surface(model, images[0], int(labels[0]), radius=0.05, points=5)
    assert surface[2, 2] == pytest.approx(nn.functional.cross_entropy(model(images[:1]), labels[:1]).item(), abs=1e-5)


def test_an_infinite_mask_is_no_divergence():
    model, labels = linear(), linear()(grey_images()).argmin(1)
    model.register_buffer("mask", torch.tensor(-torch.inf))
    with torch.inference_mode():
        advlib.train(model, grey_images(), labels, epochs=100, learning_rate=0.3)
    assert torch.equal(model(grey_images()).argmax(1), labels)


@pytest.mark.parametrize(
    ("recipe", "target"),
    [({"label_smoothing": 0.2}, 0.9), ({"loss": lambda model, x, y: (model(x).diff() - 1).square().mean()}, 0.7311)],
)
def test_smoothing_and_a_users_loss_settle_where_their_minimum_is(recipe, target):
    model, images = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(1, 2)), torch.zeros(4, 1, 1, 1)
    advlib.train(model, images, torch.ones(4).long(), epochs=200, weight_decay=0, **recipe)
    assert model(images).softmax(1)[0, 1].item() == pytest.approx(target, abs=2e-3)


def test_a_users_loss_may_draw_from_numpy_and_still_repeats():
    def noisy(model, images, labels):
        return np.random.rand() * torch.nn.functional.cross_entropy(model(images), labels)

    first, second = (advlib.train(linear(), grey_images(), torch.arange(12) % 2, loss=noisy) for _ in range(2))
    assert torch.equal(first[1].weight, second[1].weight)


def test_a_callers_autocast_does_not_change_training(digits):
    with torch.autocast("cpu", torch.bfloat16):
        inside = advlib.train(tiny(), *digits, epochs=1)
    outside = advlib.train(tiny(), *digits, epochs=1)
    torch.testing.assert_close(inside.state_dict(), outside.state_dict(), rtol=0, atol=0)
