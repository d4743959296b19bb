import math

import pytest
import torch
from helpers import Wrapped
from scipy.spatial.distance import jensenshannon
from torch import nn

import advlib
from advlib import InputError
from advlib._engine.seeds import generator
from advlib.js_delta import fit_temperature

# A model whose probabilities are its image's pixels.
ECHO = Wrapped(nn.Flatten(), after=lambda x: x.clamp_min(1e-30).log())
APART, HALFWAY = math.sqrt(math.log(2)), math.sqrt(0.75 * math.log(4 / 3))


def as_images(*rows):
    return torch.tensor(rows).view(len(rows), 1, 1, -1).float()


@pytest.mark.parametrize("seed", range(5))
def test_js_distance_agrees_with_scipy(seed):
    p, q = (torch.randn(2, 50, 7, generator=generator(seed)).double() * 4**seed / 4).softmax(-1)
    torch.testing.assert_close(advlib.js_distance(p, q), torch.tensor(jensenshannon(p, q, axis=1)).nan_to_num())
    assert torch.equal(advlib.js_distance(p, q), advlib.js_distance(q, p))


def test_exact_values_with_zeros():
    assert advlib.js_distance([1, 0], [0.5, 0.5]) == pytest.approx(0.464501, abs=1e-6)
    assert advlib.js_distance([1, 0, 0], [0, 1, 0]) == pytest.approx(APART)
    assert advlib.js_distance([1, 0], [1, 0]) == 0


@pytest.mark.parametrize("gap", [1e-7, 1e-10])
def test_nearly_equal_distributions_keep_their_digits(gap):
    distance = advlib.js_distance([0.5, 0.5], [0.5 + gap, 0.5 - gap])
    assert distance == pytest.approx(gap / math.sqrt(2), rel=1e-4)


@pytest.mark.parametrize("q", [[2.0, -1.0], [0.2, 0.2], [math.nan, 1], [0.5, 0.25, 0.25]])
def test_what_is_not_a_matching_distribution_is_refused(q):
    with pytest.raises(InputError):
        advlib.js_distance([0.5, 0.5], q)


@pytest.fixture
def metric():
    clean = as_images([1, 0, 0], [0.5, 0.5, 0], [0, 1, 0])
    return advlib.JSDelta([ECHO], clean, torch.tensor([0, 0, 1]))


def test_a_table_worked_by_hand(metric):
    rho = (APART + HALFWAY) / 2
    assert metric.rho[0, 1] == metric.rho[1, 0] == pytest.approx(rho)
    assert metric.rho[0, 0] == pytest.approx(HALFWAY)
    values = metric(as_images(*[[1, 0, 0]] * 3), [0, 0, 0], as_images([1, 0, 0], [0.5, 0.5, 0], [0, 1, 0]), [1, 1, 1])
    assert values.tolist() == pytest.approx([0, HALFWAY / rho, APART / rho])


def test_an_absent_class_is_nan_and_asking_for_it_names_it(metric):
    assert metric.rho[2].isnan().all()
    with pytest.raises(InputError, match="class 2"):
        metric(as_images([1, 0, 0]), [0], as_images([0, 0, 1]), [2])


def test_no_pairs_give_no_values(metric):
    assert metric(torch.empty(0, 1, 1, 3), [], torch.empty(0, 1, 1, 3), []).shape == (0,)


def test_the_ensemble_averages_probabilities_not_logits():
    mirrored = Wrapped(ECHO, after=lambda z: 2 * z.flip(1))
    metric = advlib.JSDelta([ECHO, mirrored], as_images([0.9, 0.1], [0.1, 0.9]), [0, 1])
    assert metric.probabilities(as_images([0.75, 0.25]))[0].tolist() == pytest.approx([0.425, 0.575])


def test_the_temperature_that_calibrates():
    """Three labels in four agree with a logit gap of 2 ln 3, which promises nine in ten."""
    logits = torch.tensor([[2 * math.log(3), 0]]).double().expand(4, 2)
    assert fit_temperature([logits], torch.tensor([0, 0, 0, 1])) == pytest.approx(2, rel=1e-4)
    metric = advlib.JSDelta([ECHO], as_images([0.9, 0.1]), [0], temperature=2)
    assert metric.probabilities(as_images([0.9, 0.1]))[0].tolist() == pytest.approx([0.75, 0.25])


def test_js_distance_broadcasts_however_large_the_input():
    p, q = torch.rand(2, 150, 10, generator=generator(0), dtype=torch.double).softmax(2)
    expected = jensenshannon(*torch.broadcast_tensors(p[:, None], q), axis=2)
    torch.testing.assert_close(advlib.js_distance(p[:, None], q), torch.from_numpy(expected))
    assert advlib.js_distance(p[:0], q[0]).shape == (0,)
