import copy

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import average_precision_score, f1_score

import advlib
from advlib import InputError
from advlib.attackability import best_f1, quantile_threshold
from advlib.detectors import _fit_alpha
from advlib.tables import DETECTORS, average_precision, detection_table

INF = torch.inf


@pytest.mark.parametrize("seed", range(5))
def test_f1_and_average_precision_agree_with_scikit_learn(seed):
    random = np.random.default_rng(seed)
    labels = random.random(60) < 0.3
    scores = (labels + random.normal(size=60)).round(1)  # with ties
    assert best_f1(labels, scores) == pytest.approx(max(f1_score(labels, scores >= t) for t in set(scores)))
    assert average_precision(labels, scores) == pytest.approx(average_precision_score(labels, scores))


def test_the_table_gives_the_flag_all_score_and_none_without_positives():
    scores = pd.DataFrame(dict.fromkeys(DETECTORS, (4.0, 3.0, 2.0, 1.0)))
    table = detection_table({"some": np.array([True, False, False, False]), "none": np.zeros(4, bool)}, scores)
    assert table.loc[0, ["deep", "flag_all", "prevalence"]].tolist() == [1, 0.4, 25]
    assert table.loc[1, ["deep", "flag_all", "ap_deep"]].isna().all()


def test_the_four_settings_for_robust_images():
    seen, target = torch.tensor([[INF, 3, 1, 3, 3], [3, 1, 1, 3, 3]]), torch.tensor([INF, 3, 3, 1, 2])
    labels = advlib.setting_labels(seen, target, kind="robust", threshold=2)
    found = {name: column.nonzero()[:, 0].tolist() for name, column in labels.items()}
    assert found == {"all": [0, 1, 2], "uni": [0], "spec": [1, 2], "vspec": [2]}


def test_a_quantile_is_capped_at_the_ceiling():
    distances = torch.tensor([[0.125, 0.25], [INF, INF]])
    assert quantile_threshold(distances, 0.9, ceiling=0.5) == 0.5
    assert quantile_threshold(distances, 0.5, ceiling=0.5) == 0.375


def test_alpha_is_the_power_that_calibrates():
    half = torch.full((8,), 0.5).double()
    assert _fit_alpha(half, torch.arange(8) < 1) == pytest.approx(3, abs=1e-3)
    assert _fit_alpha(half, torch.arange(8) < 7) == pytest.approx(1, abs=1e-3)


@pytest.fixture(scope="module")
def detector(digit_models, digits):
    images, labels = (each[:300] for each in digits)
    return advlib.Detector(digit_models[:2]).fit(images, (labels < 3).expand(2, -1), epochs=30, learning_rate=0.05)


def test_the_detector_learns_and_averages_eq9(detector, digits):
    images, labels = (each[300:] for each in digits)
    assert best_f1((labels < 3).numpy(), detector.score(images).numpy()) > 0.9
    pairs = zip(detector.models, detector.heads, strict=True)
    by_hand = sum(head[2](head[0](model.features(images)).sigmoid()).sigmoid()[:, 0] for model, head in pairs) / 2
    torch.testing.assert_close(detector.score(images).float(), by_hand**detector.alpha)


def test_a_saved_detector_scores_the_same_and_knows_its_models(detector, digit_models, digits, tmp_path):
    detector.save(path := tmp_path / "detector.safetensors")
    assert torch.equal(advlib.Detector.load(path, digit_models[:2]).score(digits[0]), detector.score(digits[0]))
    shifted = copy.deepcopy(digit_models[:2])
    shifted[0].body[0][1].running_mean += 1
    for others in (digit_models[1:], shifted):
        with pytest.raises(InputError, match="other models"):
            advlib.Detector.load(path, others)
    path.write_text("<html>")
    with pytest.raises(InputError, match="holds no detector"):
        advlib.Detector.load(path, digit_models[:2])


def test_confidence_is_the_top_of_the_mean_softmax(digit_models, digits):
    expected = torch.stack([model(digits[0]).softmax(1) for model in digit_models]).mean(0).amax(1)
    torch.testing.assert_close(advlib.confidence(digit_models, digits[0]).float(), expected)


def test_the_default_detector_learns_whatever_the_scale_of_the_features(digit_models, digits):
    """Scaling the features by a power of two changes no digit of the standardised ones."""
    model = digit_models[0]
    shrunk = copy.deepcopy(model)
    shrunk.body.register_forward_hook(lambda _, __, output: output / 1024)
    images, labels = digits
    flags = (labels[:300] < 3)[None]
    scores = [
        advlib.Detector([each]).fit(images[:300], flags, epochs=30).score(images[300:]) for each in (model, shrunk)
    ]
    torch.testing.assert_close(*scores, atol=1e-4, rtol=0)
    fixed = advlib.Detector([shrunk]).fit(images[:300], flags, epochs=30, tune=False).score(images[300:])
    assert best_f1((labels[300:] < 3).numpy(), scores[1].numpy()) > 0.9
    assert fixed.std() < 0.01


def test_labels_that_are_noise_are_not_learnt_by_heart(digit_models, digits):
    flags = torch.rand(1, 500, generator=torch.Generator().manual_seed(0)) < 0.5
    assert advlib.Detector(digit_models[:1]).fit(digits[0], flags).mean_probability(digits[0]).std() < 0.1
