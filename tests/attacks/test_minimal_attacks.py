from functools import partial
from itertools import combinations

import pytest
import torch
from helpers import Wrapped, grey_images, linear, linear_distance
from torch import nn

import advlib
from advlib._engine.seeds import generator
from advlib.attacks.bracket import Bracket
from advlib.attacks.saliency import most_salient_pair

NORMS = ["linf", "l2"]


def assert_within_one_percent(result, exact):
    assert (result.distance >= exact).all()
    assert (result.distance <= 1.01 * exact + 1e-6).all()  # a sample also clears the boundary by float32's rounding


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("method", ["fgsm", "pgd", "bim"])
def test_budget_searches_find_the_two_class_closed_form(method, norm):
    model, images = linear(), grey_images(30)
    result = advlib.min_perturbation(model, images, norm=norm, method=method)
    assert_within_one_percent(result, linear_distance(model, images, norm))


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize(
    ("attack", "norm"),
    [
        *((partial(attack, norm=norm), norm) for attack in (advlib.min_perturbation, advlib.fmn) for norm in NORMS),
        (advlib.carlini_wagner, "l2"),
        (advlib.lbfgs, "l2"),
    ],
)
def test_minimum_norm_attacks_find_the_nearest_class(attack, norm, classes):
    model, images = linear(classes, seed=1), grey_images(30)
    assert_within_one_percent(attack(model, images), linear_distance(model, images, norm))


@pytest.mark.parametrize("method", ["auto", "fgsm", "pgd"])
def test_the_ceiling_turns_larger_distances_into_failures(method):
    model, images = linear(), grey_images(31)
    exact = linear_distance(model, images, "linf")
    ceiling = exact.sort().values[15:17].mean().item()
    assert torch.equal(advlib.min_perturbation(model, images, method=method, max_eps=ceiling).success, exact < ceiling)


def test_fgsm_takes_the_first_of_several_crossings():
    def bump(x):
        """Class 1 wins between 0.1 and 0.15 above black, and again beyond 0.6."""
        level = x.mean(1)
        return torch.stack([0 * level, (level - 0.1) * (level - 0.15) * (level - 0.6)], 1)

    result = advlib.min_perturbation(Wrapped(nn.Flatten(), after=bump), torch.zeros(1, 1, 2, 2), method="fgsm")
    assert result.distance.item() == pytest.approx(0.1, rel=0.01)


def test_fgsm_fails_only_after_a_fine_scan():
    def spike(x):
        """Class 1 wins only between 0.035 and 0.055 above grey, of which the slope at grey gives no hint."""
        rise = x.mean(1) - 0.5
        return torch.stack([0 * rise, rise - 1 + 3 * (1 - (rise - 0.045).abs() / 0.015).relu()], 1)

    result = advlib.min_perturbation(Wrapped(nn.Flatten(), after=spike), torch.full((1, 1, 2, 2), 0.5), method="fgsm")
    assert result.distance.item() == pytest.approx(7 / 201, rel=0.004)


@pytest.mark.parametrize("method", ["auto", "fgsm", "bim"])
def test_a_ceiling_too_small_for_float32_ends_in_failure(method):
    assert not advlib.min_perturbation(linear(), grey_images(), method=method, max_eps=1e-45).success.any()


@pytest.mark.parametrize(
    ("lead", "most_probes"),
    [
        (lambda excess: 3 * excess, 2),
        (lambda excess: excess.exp() - 1, 6),
        (lambda excess: excess.sign(), 12),
        (lambda excess: torch.where(excess > 0, 1e-9, -1), 16),
        (lambda excess: torch.where(excess > 0, torch.inf, torch.nan), 12),
    ],
)
def test_a_bracket_closes_on_the_crossing_whatever_the_shape_of_the_lead(lead, most_probes):
    crossings, probes = 0.2 + 0.79 * torch.rand(200, generator=generator(0)), []

    def offer(sizes, which):
        probes.append(which)
        return lead(sizes - crossings[which])

    bracket = Bracket(lambda _, sizes: sizes, offer, torch.zeros(200), lead(-crossings))
    bracket.test(crossings > 0, torch.ones(200))
    bracket.close()
    assert ((bracket.low <= crossings) & (crossings < bracket.high)).all()
    assert (bracket.high - bracket.low <= 0.004 * bracket.high).all()
    assert len(probes) - 1 <= most_probes


@pytest.mark.parametrize("seed", range(3))
def test_fgsm_strides_over_no_crossing_that_a_fine_scan_finds(digit_models, digits, seed):
    model, images = digit_models[seed], digits[0][:40]
    found = advlib.min_perturbation(model, images, method="fgsm")
    shares = torch.linspace(0.02, 1 / 2**0.25, 25).repeat_interleave(len(images))
    closer = advlib.fgsm(model, images.repeat(25, 1, 1, 1), eps=shares * found.distance.clamp_max(1).repeat(25))
    assert found.success.sum() > 35
    assert not closer.success.any()


class NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise AssertionError("the attacked model's gradient was used")


@pytest.mark.parametrize("norm", NORMS)
def test_eps_f_takes_no_gradient_from_the_attacked_model(norm):
    """Along the member's direction d, the model flips after its margin over its slope along d."""
    model, member, images = linear(), linear(), grey_images()
    member[1].weight.data += 0.5 * linear(seed=1)[1].weight.data
    member[1].bias.data += 0.5 * linear(seed=1)[1].bias.data
    ours, theirs = (each[1].weight.detach().diff(dim=0)[0] for each in (model, member))
    direction = theirs.sign() if norm == "linf" else theirs / theirs.norm()
    exact = model(images).detach().diff()[:, 0].abs() / (ours @ direction)

    result = advlib.fmn(Wrapped(model, after=NoBackward.apply), images, norm=norm, gradients_from=[member])
    torch.testing.assert_close(result.distance, exact, rtol=0.02, atol=0)


@pytest.mark.parametrize("seed", range(10))
def test_the_pruned_pair_search_matches_trying_every_pair(seed):
    a, b = torch.randn(2, 6, 25, generator=generator(seed)).round(decimals=1) - 0.3 * (seed % 7)
    allowed = torch.rand(6, 25, generator=generator(seed)) < torch.tensor([0, 0.05, 0.2, 0.5, 1, 1])[:, None]
    pairs, found = most_salient_pair(a, b, allowed)
    for row in range(6):

        def saliency(pair, row=row):
            return (a[row, list(pair)].sum().relu() * b[row, list(pair)].sum().relu()).item()

        best = max(map(saliency, combinations(allowed[row].nonzero()[:, 0].tolist(), 2)), default=0)
        assert found[row] == (best > 0)
        if best:
            assert saliency(pairs[row].tolist()) == best
            assert allowed[row, pairs[row]].all()
            assert pairs[row, 0] != pairs[row, 1]


def test_jsma_turns_up_the_most_salient_values_in_pairs():
    model = nn.Sequential(nn.Flatten(), nn.Linear(8, 2))
    weight = torch.tensor([1.0, 8, 2, 7, 3, 6, 4, 5])
    model[1].load_state_dict({"weight": torch.stack([-weight, weight]), "bias": torch.tensor([40.0, 0])})
    result = advlib.jsma(model, torch.zeros(1, 1, 2, 4), max_fraction=1)
    assert result.images.flatten().tolist() == [0, 1, 0, 1, 0, 1, 0, 1]  # 8 + 7 falls short of 20; with 6 + 5 it wins
    assert result.distance.item() == 4
    assert not advlib.jsma(model, torch.zeros(1, 1, 2, 4), max_fraction=0.25).success.any()
