import copy

import pytest
import torch
from helpers import Wrapped, grey_images, linear, linear_distance
from torch import nn

import advlib
from advlib import InputError
from advlib.attacks import gradient_free
from advlib.attacks.descent import length
from advlib.intervals import percent

NORMS = ["linf", "l2"]


def assert_verified(curve, model, images, labels):
    """Whatever the table counts as broken is a valid image within the budget that the model gets wrong."""
    found = curve.result.images
    assert found.dtype == torch.float32
    assert 0 <= found.min() <= found.max() <= 1
    wrong, sizes = model(found).argmax(1) != labels, length(found.double() - images, curve.norm)
    for row in curve.table.itertuples():
        assert row.accuracy == pytest.approx(100 * (~(wrong & (sizes <= row.eps))).double().mean().item())


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("classes", [2, 10, 1000])
def test_a_linear_model_gives_the_exact_curve(norm, classes):
    model, images = linear(classes, seed=1), grey_images(40)
    labels, exact = model(images).argmax(1), linear_distance(model, images, norm).sort().values
    budgets = [((exact[rank - 1] + exact[rank]) / 2).item() for rank in (30, 10, 20)]
    curve = advlib.robust_accuracy(model, images, labels, eps=budgets, norm=norm)
    assert curve.table.columns.tolist() == ["eps", "accuracy", "accuracy_low", "accuracy_high", "n"]
    assert (curve.table.eps.tolist(), curve.table.accuracy.tolist()) == (sorted(budgets), [75, 50, 25])
    assert curve.table.iloc[0, 1:].tolist() == pytest.approx(percent([True] * 30 + [False] * 10))
    assert not curve.gradient_free.any()
    assert_verified(curve, model, images, labels)


def test_no_budget_is_the_clean_accuracy_and_no_image_has_none():
    model, images = linear(), grey_images()
    labels = model(images).argmax(1)
    labels[:3] = 1 - labels[:3]
    for eps, expected in ((0, [75]), ([0, 1], [75, 0])):
        assert advlib.robust_accuracy(model, images, labels, eps=eps).table.accuracy.tolist() == expected
    assert advlib.robust_accuracy(model, images[:0], eps=0.1).table.accuracy.isna().all()


@pytest.mark.parametrize(("norm", "budgets"), [("linf", [0.04, 0.07, 0.1]), ("l2", [0.5, 0.8, 1.1])])
def test_on_a_cnn_it_is_as_strong_as_pgd_and_the_batch_size_is_a_limit(digit_models, digits, norm, budgets):
    model, (images, labels), sizes = copy.deepcopy(digit_models[0]), (each[:60] for each in digits), []
    curve = advlib.robust_accuracy(model, images, labels, eps=budgets, norm=norm)
    assert_verified(curve, model, images, labels)
    assert not curve.gradient_free.any()
    for eps in budgets:  # an image on the very edge may fall to either, by the CPU's rounding
        fooled = advlib.pgd(model, images, labels, eps=eps / 1.01, norm=norm, steps=30).success
        assert (curve.result.distance[fooled] <= eps).all()

    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    batched = advlib.robust_accuracy(model, images, labels, eps=budgets, norm=norm, batch_size=25)
    assert batched.table.accuracy.tolist() == pytest.approx(curve.table.accuracy.tolist(), abs=101 / 60)
    assert max(sizes) == 25


class Valley(nn.Module):
    """The first pixel starts at 0, where it seems to help. Raised beyond 0.01 it only hinders."""

    def forward(self, images):
        first, second = images.flatten(1).T
        lead = second - 0.6 - (first - 0.01).abs()
        return torch.stack([torch.zeros_like(lead), lead], 1)


@pytest.mark.parametrize("flipped", [False, True])
def test_a_pixel_that_has_left_the_end_of_its_range_can_come_back(flipped):
    model, image = Valley(), torch.tensor([0, 0.5]).view(1, 1, 1, 2)
    if flipped:
        model, image = Wrapped(model, before=lambda x: 1 - x), 1 - image
    assert advlib.robust_accuracy(model, image, eps=0.12).table.accuracy.tolist() == [0]
    assert advlib.min_perturbation(model, image).distance.item() < 0.12


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo().min, -torch.inf])
def test_a_class_that_is_masked_out_changes_nothing(fill):
    plain, images = linear(10, seed=1), grey_images(40)
    model, exact = (
        Wrapped(plain, after=lambda z: nn.functional.pad(z, (0, 1), value=fill)),
        linear_distance(plain, images, "linf"),
    )
    assert advlib.robust_accuracy(model, images, eps=exact.quantile(0.5).item()).table.accuracy.tolist() == [50]
    for attack in (advlib.min_perturbation, advlib.fmn):
        assert (attack(model, images).distance / exact).median() == pytest.approx(1, abs=0.01)
    assert advlib.audit(model, images, ensemble=[Wrapped(linear(10, seed=2), after=model.after)]).settings["siblings"]
    with pytest.raises(InputError, match="different logits"):
        advlib.logits(Wrapped(model, before=lambda x: x + 0.1 * torch.rand_like(x)), images)


@pytest.mark.parametrize(
    ("sign", "squash"), [(1, torch.tanh), (1, lambda z: z.tanh()[:, [1, 0]]), (-1, lambda z: (-z).tanh())]
)
def test_logits_that_are_squashed_one_by_one_do_not_lead_it_astray(sign, squash):
    """The boundary is 2/11 away if the first pixel falls. The label's tanh is flat, so the gradient raises it."""
    head = nn.Linear(2, 2)
    head.load_state_dict({"weight": sign * torch.tensor([[10.0, 0], [4, 5]]), "bias": sign * torch.tensor([-2, -3.5])})
    model = Wrapped(nn.Sequential(nn.Flatten(), head), after=squash)
    curve = advlib.robust_accuracy(model, torch.full((1, 1, 1, 2), 0.5), eps=[0.17, 0.2])
    assert curve.table.accuracy.tolist() == [100, 0]
    assert not curve.gradient_free.any()


@pytest.mark.parametrize("squash", [torch.tanh, lambda z: z.clamp_(-1, 1)])
def test_logits_that_are_squashed_flat_are_attacked_through_their_linear_layer(squash, monkeypatch):
    """Both logits start at their ceiling, where a tie goes to class 0 and there is no gradient."""
    monkeypatch.setattr(gradient_free, "QUERIES", 0)
    head = nn.Linear(2, 2)
    head.load_state_dict({"weight": torch.tensor([[-200.0, 0], [0, 10]]), "bias": torch.tensor([130.0, 20])})
    model = Wrapped(nn.Sequential(nn.Flatten(), head), after=squash)
    curve = advlib.robust_accuracy(model, torch.full((1, 1, 1, 2), 0.5), eps=[0.08, 0.16])
    assert curve.table.accuracy.tolist() == [100, 0]  # class 0's logit falls to 1 at 0.145


@pytest.mark.parametrize("squash", [torch.tanh, lambda z: z.clamp(-1, 1)])
def test_a_tie_that_the_label_loses_is_a_wrong_answer(squash, monkeypatch):
    """Class 0 can reach the ceiling, where class 1 sits, although it never leads before the squashing."""
    monkeypatch.setattr(gradient_free, "QUERIES", 0)
    head = nn.Linear(2, 2)
    head.load_state_dict({"weight": torch.tensor([[200.0, 0], [0, 1]]), "bias": torch.tensor([-100.0, 40])})
    model = Wrapped(nn.Sequential(nn.Flatten(), head), after=squash)
    curve = advlib.robust_accuracy(model, torch.full((1, 1, 1, 2), 0.5), eps=[0.004, 0.1])
    assert curve.table.accuracy.tolist() == [100, 0]


def test_the_search_without_gradients_goes_beyond_half_of_the_pixel_range():
    def brightness(x):
        return nn.functional.pad(rounded(x, 1 / 255).mean((1, 2, 3))[:, None] - 0.6, (1, 0))

    curve = advlib.robust_accuracy(Wrapped(nn.Identity(), after=brightness), torch.zeros(2, 1, 4, 4), eps=[0.5, 0.7])
    assert curve.table.accuracy.tolist() == [100, 0]


def rounded(values, step):
    return (values / step).round() * step


def quantised(model):
    """Every ReLU's output is rounded to sixteenths."""
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, nn.ReLU):
            layer.register_forward_hook(lambda _, __, output: rounded(output, 1 / 16))
    return model


def saturated(model):
    return Wrapped(model, after=lambda z: (40 * (z - z.amax(1, keepdim=True))).exp() * 9)


def without_a_linear_layer(model):
    """The same function, with no layer to read the logits from."""
    twin = copy.deepcopy(model)
    twin.head = Wrapped(nn.Identity(), after=lambda x: nn.functional.linear(x, model.head.weight, model.head.bias))
    return twin


MASKS = {
    "quantised": quantised,
    "rounded inputs": lambda model: Wrapped(model, before=lambda x: rounded(x, 1 / 255)),
    "saturated": saturated,
    "saturated out of sight": lambda model: saturated(without_a_linear_layer(model)),
    "shattered": lambda model: Wrapped(model, before=lambda x: x + 1e-3 * (1e5 * x).sin()),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.18), ("l2", 2.2)])
def test_masked_gradients_do_not_pass_for_robustness(digit_models, digits, mask, norm, eps, monkeypatch):
    """None of these makes the network any more robust, and without them it has no accuracy at this budget."""
    monkeypatch.setattr(gradient_free, "QUERIES", 1000)
    images, labels = (each[:12] for each in digits)
    assert advlib.robust_accuracy(digit_models[0], images, labels, eps=eps / 1.3, norm=norm).table.accuracy[0] < 20
    model = MASKS[mask](digit_models[0])
    curve = advlib.robust_accuracy(model, images, labels, eps=eps, norm=norm)
    assert curve.table.accuracy[0] < 20
    if mask not in ("saturated", "shattered"):  # whose gradients may still get there
        assert f"so {int(curve.gradient_free.sum())} images were searched without" in repr(curve)
    assert_verified(curve, model, images, labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 8}, "did you mean 8/255"),
        ({"eps": [0.1, -1]}, "negative"),
        ({"eps": []}, "eps is empty"),
        ({"eps": "8/255"}, "must be a tensor or an array of numbers"),
        ({"eps": 0.1, "norm": "Linf"}, "did you mean 'linf'"),
        ({"eps": 0.1, "labels": [0]}, "one class index for each"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(InputError, match=message):
        advlib.robust_accuracy(linear(), grey_images(), **options)
