from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import Wrapped, grey_images, linear, linear_distance

import advlib
from advlib import InputError
from advlib._engine.ensembles import ensemble_logits, log_mean_softmax, mean_softmax
from advlib._engine.seeds import generator
from advlib.attacks.descent import length, unit_noise
from advlib.attacks.losses import ensemble_adjusted, log_odds_against
from advlib.attacks.task import random_other_classes


def test_fgsm_is_the_sign_of_the_cross_entropy_gradient():
    model, images = linear(5), grey_images().requires_grad_()
    labels = model(images).argmax(1)
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(images).double(), labels), images)
    result = advlib.fgsm(model, images, eps=0.03)
    torch.testing.assert_close(result.images, images + 0.03 * gradient.sign())
    assert torch.equal(result.images, advlib.bim(model, images, eps=0.03, steps=1, step_size=0.03).images)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("attack", [advlib.fgsm, advlib.bim, advlib.pgd])
def test_per_image_budgets_succeed_exactly_beyond_the_linear_distance(attack, norm):
    model, images = linear(), grey_images()
    exact = linear_distance(model, images, norm)
    assert attack(model, images, eps=exact * 1.03, norm=norm).success.all()
    assert not attack(model, images, eps=exact * 0.99, norm=norm).success.any()


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_results_stay_inside_the_budget_and_the_pixel_range(norm, seed):
    random = generator(seed)
    images = (torch.rand(8, 3, 6, 6, generator=random) * 1.4 - 0.2).clamp(0, 1)
    images[0], images[1] = 0, 1
    eps = torch.rand(8, generator=random) * 0.5
    eps[2] = 0
    step = torch.rand(1, generator=random).item() * 3
    result = advlib.pgd(linear(4, seed), images, eps=eps, steps=3, step_size=step, norm=norm, seed=seed)
    assert (length(result.images - images, norm) <= eps).all()
    assert 0 <= result.images.min() <= result.images.max() <= 1
    assert torch.equal(result.images[2], images[2])


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_each_image_has_its_own_random_start(norm):
    def start(**options):
        return advlib.pgd(linear(), grey_images(), eps=0.1, steps=1, step_size=0, norm=norm, **options).images

    assert torch.equal(start(batch_size=5), start())
    assert not torch.equal(start(seed=1), start())
    noise = unit_noise(grey_images(200), torch.arange(200), norm, 0)
    assert 0.99 < length(noise, norm).max() <= 1
    assert noise.mean().abs() < 0.02


def test_restarts_keep_successes_and_add_more():
    options = {"eps": 0.1, "steps": 1, "step_size": 0}
    once, often = (advlib.pgd(linear(), grey_images(60), restarts=n, **options) for n in (1, 8))
    assert torch.equal(once.images[once.success], often.images[once.success])
    assert often.success.sum() > once.success.sum()


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("attack", [advlib.bim, partial(advlib.pgd, restarts=2)])
def test_stopping_early_takes_the_same_path_and_leaves_it_at_the_first_check_that_succeeds(attack, norm):
    model, images = linear(), grey_images(40)
    eps = linear_distance(model, images, norm).median()
    options = {"eps": eps, "step_size": eps / 12, "norm": norm, "batch_size": 15}
    early, full = (attack(model, images, steps=30, stop_early=stop, **options) for stop in (True, False))
    assert torch.equal(early.success, full.success)
    torch.testing.assert_close(early.images[~full.success], full.images[~full.success])
    first = getattr(attack, "func", attack)(model, images, steps=8, **options)
    assert 0 < first.success.sum() < full.success.sum() < 40
    torch.testing.assert_close(early.images[first.success], first.images[first.success])


def test_a_failure_returns_the_last_iterate():
    model = Wrapped(linear(), after=lambda z: z + torch.tensor([1e3, 0]))
    result = advlib.pgd(model, grey_images(), eps=0.1, steps=10)
    torch.testing.assert_close((result.images - grey_images()).abs(), torch.full_like(result.images, 0.1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"eps": 8}, "8/255"),
        ({"eps": -0.1}, "negative"),
        ({"eps": "8/255"}, "numbers"),
        ({"eps": [0.1, 0.1]}, "each of 12 images"),
        ({"eps": 0.1, "norm": "Linf"}, "did you mean 'linf'"),
        ({"eps": 0.1, "steps": 0}, "steps is 0"),
        ({"eps": 0.1, "ensemble": [linear()]}, "pass targets"),
    ],
)
def test_bad_settings_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        advlib.pgd(linear(), grey_images(), **arguments)


def test_the_loss_keeps_its_gradient_at_huge_margins():
    logits = torch.tensor([[500.0, 1.0, 0.0]], requires_grad=True)
    log_odds_against(logits, torch.tensor([0])).backward()
    torch.testing.assert_close(logits.grad[0], torch.tensor([-1, 0.731059, 0.268941]))


@pytest.mark.parametrize("scale", [1, 8])
def test_eq6_has_the_direction_of_the_two_cross_entropies(scale):
    logits = (torch.randn(3, 20, 4, generator=generator(0)) * scale).requires_grad_()
    targets, sources = torch.zeros(20, dtype=torch.long), torch.ones(20, dtype=torch.long)
    exact = logits.double()
    plain = F.cross_entropy(exact[0], targets, reduction="sum") - exact[1:].softmax(2).mean(0)[:, 1].log().sum()
    ours = ensemble_adjusted(logits[0], targets, log_mean_softmax(list(logits[1:])), sources).sum()
    a, b = (torch.autograd.grad(loss, logits)[0].transpose(0, 1).flatten(1) for loss in (plain, ours))
    torch.testing.assert_close(F.normalize(a, eps=0), F.normalize(b, eps=0), atol=1e-4, rtol=0)


def test_eq6_fools_the_model_while_the_ensemble_keeps_its_answer(digit_models, digits):
    (model, *members), (images, labels) = digit_models, (each[:40] for each in digits)
    options = {"eps": 0.25, "steps": 40, "targets": (labels + 1) % 10}
    plain, adjusted = (advlib.pgd(model, images, labels, ensemble=each, **options) for each in (None, members))
    answers = [mean_softmax(ensemble_logits(members, r.images)).argmax(1) for r in (plain, adjusted)]
    kept = [(each == labels).float().mean() for each in answers]
    assert adjusted.success.float().mean() > 0.8
    assert kept[0] < 0.9 < kept[1]


def test_the_attacked_model_cannot_be_in_its_ensemble():
    model = linear()
    with pytest.raises(InputError, match="one of the ensemble's members"):
        advlib.fmn(model, grey_images(), gradients_from=[linear(seed=1), model])


def test_random_targets_are_uniform_over_the_other_classes():
    counts = random_other_classes(torch.full((9000,), 3), 10, seed=0).bincount()
    assert counts[3] == 0
    assert ((counts[counts > 0] - 1000).abs() < 120).sum() == 9
