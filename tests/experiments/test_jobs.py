"""Every kind of job, on networks and points whose answers can be worked out by hand."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from released import KINDS
from scipy.spatial.distance import jensenshannon
from scipy.special import expit
from sklearn.datasets import make_moons
from torch import nn

import advlib
from advlib import Augmentation, InputError, Recipe
from advlib.experiments import SetupA, jobs
from advlib.experiments.profile_files import load_profiles
from advlib.store import Store


@dataclass(frozen=True)
class Points(jobs.Data):
    """Images of two pixels, x and y."""

    points: tuple
    labels: tuple

    def compute(self, work):
        classes = [str(label) for label in range(max(*self.labels, 1) + 1)]
        return {
            "images": torch.tensor(self.points).view(-1, 1, 1, 2),
            "labels": np.array(self.labels),
            "classes": classes,
        }


@dataclass(frozen=True)
class Line(jobs.Network):
    """Class 0 has the logit 0, and each other class ax + by + c. Its features are the pixels."""

    rows: tuple = ((10, -10, 0),)

    def compute(self, work):
        return {"rows": torch.tensor([(0, 0, 0), *self.rows]).float()}

    def open(self, result, work):
        model = nn.Sequential(nn.Flatten(), nn.Linear(2, len(result["rows"])))
        model[1].load_state_dict({"weight": result["rows"][:, :2], "bias": result["rows"][:, 2]})
        return model


LINE, ONLY_X = Line(), Line(((10, 0, -5),))
# x − y is 0.1, 0.4, −0.1 and −0.3, so LINE answers 1, 1, 0, 0. The last label is wrong for it.
XY = np.array([(0.55, 0.45), (0.7, 0.3), (0.45, 0.55), (0.35, 0.65)])
DATA = Points(tuple(map(tuple, XY.tolist())), (1, 1, 0, 1))
GAP = XY[:, 0] - XY[:, 1]
ATTACK = jobs.Attack(LINE, DATA, "other class", eps=0.08, steps=10, step_size=0.04, seed=0)
MOVED = XY + 0.08 * np.sign(GAP)[:, None] * [-1, 1]  # towards the boundary; the first and the third cross it
DISTANCES = jobs.Distances(LINE, DATA, "fgsm", {})


@pytest.fixture
def get(tmp_path):
    return Store(tmp_path).get


def close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(np.asarray(actual).squeeze(), expected, atol=tolerance)


def test_every_kind_has_a_test_here():
    assert [kind.__name__ for kind in KINDS if f"test_{kind.__name__.lower()}" not in globals()] == []


def test_images(get):
    images, labels = advlib.load_dataset("digits", "train")
    order = torch.randperm(1297, generator=torch.Generator().manual_seed(0))
    for part, limit, rows in [("train", 7, order[:7]), ("validation", None, order[:259]), ("fit", None, order[259:])]:
        split = get(jobs.Images("digits", part, limit))
        assert torch.equal(split.images, images[rows])
        assert torch.equal(split.labels, labels[rows])
    assert torch.equal(get(jobs.Images("digits", "train from the end", 2)).images, images[order[[-1, -2]]])
    assert len(get(jobs.Images("digits", "test")).labels) == 500


def test_moons(get):
    points, labels = make_moons(30, noise=0.3, random_state=4)
    moons = get(jobs.Moons(30, seed=4))
    close(moons.images, ((points - [0.5, 0.25]) / [4.4, 3.2] + 0.5).clip(0, 1))
    assert moons.labels.tolist() == labels.tolist()


def test_fit(get):
    data = jobs.Images("digits", "train")
    images, labels, _ = get(data)
    fitted = get(jobs.Fit(data, "tiny_plain", Recipe(epochs=4), seed=3))
    by_hand = advlib.train(advlib.build_model("tiny_plain", channels=1, seed=3), images, labels, epochs=4, seed=3)
    assert torch.equal(fitted(images), by_hand(images))
    assert (fitted(images).argmax(1) == labels).float().mean() > 0.9


def test_predictions(get):
    table, p = get(jobs.Predictions(LINE, DATA)), expit(10 * np.abs(GAP))
    assert (table.label.tolist(), table.prediction.tolist()) == ([1, 1, 0, 1], [1, 1, 0, 0])
    close(table.confidence, p)
    close(table.entropy, -p * np.log(p) - (1 - p) * np.log(1 - p))


def test_attack(get):
    result = get(ATTACK)
    close(result["images"], MOVED)
    assert [result[name].tolist() for name in ("source", "target", "prediction")] == [
        [1, 1, 0, 0],
        [0, 0, 1, 1],
        [0, 1, 1, 0],
    ]
    untargeted = get(replace(ATTACK, goal="untargeted"))
    close(untargeted["images"], [*MOVED[:3], XY[3] + [-0.08, 0.08]])  # away from the label, where the model is wrong
    assert "images" not in get(replace(ATTACK, keep_images=False))
    close(get(replace(ATTACK, norm="l2", steps=40))["images"], XY + (MOVED - XY) / math.sqrt(2), 1e-4)


def test_attack_goals(get):
    three, data = Line(((10, -10, 0), (1, 1, -9))), Points(((0.7, 0.3),) * 300, (0, 1, 2) * 100)
    targets = {
        goal: get(replace(ATTACK, model=three, data=data, goal=goal))["target"]
        for goal in ("next class", "other class", "any class")
    }
    assert targets["next class"].tolist() == [1, 2, 0] * 100
    assert targets["other class"].unique().tolist() == [0, 2]
    assert targets["any class"].unique().tolist() == [0, 1, 2]


def test_attack_with_an_ensemble_uses_what_the_ensemble_does_not_see(get):
    steep = Line(((400, 0, -220),))  # undecided at the first image, so x cannot fall without losing it
    found = get(replace(ATTACK, ensemble=[steep], steps=100, step_size=0.002))["images"].squeeze()
    close(found[0, 1], MOVED[0, 1])
    assert found[0, 0] > XY[0, 0]


def test_attack_scaled_to_change_a_share(get):
    data = Points(tuple((0.5 + gap / 2, 0.5 - gap / 2) for gap in np.linspace(0.002, 0.4, 200)), (1,) * 200)
    result = get(replace(ATTACK, data=data, eps=0.2, step_size=0.1, changing=0.25))
    close(result["budget"][0], 0.05, 0.004)
    close((result["prediction"] == 0).double().mean(), 0.25, 0.015)


def test_attack_by_a_users_function_is_checked_and_judged_afresh(get):
    def shifted(model, images, labels, *, eps, targets, scale=1):
        labels += 1  # which must reach nothing
        return images + scale * eps * torch.tensor([-1, 1])

    result = get(replace(ATTACK, function=shifted))
    assert result["prediction"].tolist() == [0, 1, 0, 0]
    assert result["source"].tolist() == [1, 1, 0, 0]
    close(get(replace(ATTACK, function=advlib.fgsm))["images"], MOVED)
    for scale, message in ((1.01, "beyond its budget of 0.08"), (9, r"not within \[0, 1\]")):
        with pytest.raises(InputError, match=message):
            get(replace(ATTACK, function=lambda *given, eps, targets, k=scale: shifted(*given, eps=k * eps, targets=0)))
    with pytest.raises(InputError, match="shifted takes no norm="):
        replace(ATTACK, function=shifted, norm="l2")


def test_outcome(get):
    expected = {"label": [1, 1, 0, 1], "source": [1, 1, 0, 0], "target": [0, 0, 1, 1], "prediction": [0, 1, 1, 0]}
    assert get(jobs.Outcome(ATTACK)).to_dict("list") == expected


@pytest.mark.parametrize(
    ("eps", "norm", "expected"),
    [(0.04, "linf", [1, 1, 0, 0]), (0.06, "linf", [0, 1, 1, 0]), (0.06, "l2", [1, 1, 0, 0]), (0.3, "l2", [0, 0, 1, 0])],
)
def test_robustness(get, eps, norm, expected):
    """The boundary is half of |x − y| away in L∞, and 1/√2 of it in L2."""
    table = get(jobs.Robustness(LINE, DATA, eps, norm, seed=0))
    assert table.to_dict("list") == {"label": [1, 1, 0, 1], "prediction": expected, "gradient_free": [False] * 4}


def test_calibration(get):
    """A logit gap of 2 everywhere, and right three times in four: the gap should be ln 3."""
    result = get(jobs.Calibration([Line(((0, 0, 2),))], DATA))
    expected = {"temperature": 2 / math.log(3), "accuracy": 75, "confidence_before": 100 * expit(2)}
    assert result == pytest.approx(expected | {"confidence_after": 75}, rel=1e-4)


@pytest.mark.parametrize(("wanted", "temperature"), [(0.9, 2 / math.log(9)), (0.3, math.exp(3))])
def test_calibration_to_a_confidence_or_as_near_as_it_gets(get, wanted, temperature):
    assert get(jobs.Calibration([Line(((0, 0, 2),))], DATA, wanted))["temperature"] == pytest.approx(temperature)


def test_controls(get):
    """The judge sees x alone, which the attack and the noise each move by 0.08."""
    composition, matched = jobs.Composition(ATTACK, [ONLY_X], DATA), jobs.Calibration([Line(((0, 0, 2),))], DATA, 0.9)
    table = get(jobs.Controls(composition, matched, temperatures=[1, 3]))
    assert table.index.tolist() == [0, 1, 2, 3] * 3
    close(table.temperature[0], [1, 3, 2 / math.log(9)])
    close(table.js_delta[:4], get(composition).js_delta)
    close(table.js_delta[table.matched], get(replace(composition, calibration=matched)).js_delta)

    def moved(change):
        p, q = expit((10 * XY[:, 0] - 5) / 3), expit((10 * (XY[:, 0] + change) - 5) / 3)
        return jensenshannon([p, 1 - p], [q, 1 - q])

    soft = table[table.temperature == 3]
    close(soft.confidence, expit(np.abs(10 * XY[:, 0] - 5) / 3))
    close(soft.moved, moved(MOVED[:, 0] - XY[:, 0]))
    close(np.abs(soft.moved_by_noise.to_numpy() - [moved(0.08), moved(-0.08)]).min(0), 0)
    assert soft.kept.tolist() == [False, True, False, True]


def test_controls_leave_out_the_images_past_the_end_of_a_part(get):
    model, judge = (jobs.Fit(jobs.Moons(20, 0), "toy", Recipe(epochs=1), seed) for seed in range(2))
    attack = jobs.Attack(model, jobs.Moons(20, 1), "other class", 0.3, 3, 0.1, 0)
    every = jobs.Controls(jobs.Composition(attack, [judge], attack.data), jobs.Calibration([judge], attack.data, 0.9))
    whole, part = get(every), get(replace(every, within=jobs.Moons(7, 1)))
    assert part.index.tolist() == list(range(7)) * 6
    close(part.moved, whole.moved[whole.index < 7])
    assert get(replace(every, within=jobs.Moons(30, 1))).equals(whole)


@pytest.mark.parametrize("calibrated", [False, True])
def test_composition(get, calibrated):
    calibration = jobs.Calibration([Line(((0, 0, 2),))], DATA) if calibrated else None
    temperature = 2 / math.log(3) if calibrated else 1

    def distance(first, second):
        p, q = (expit((10 * x - 5) / temperature) for x in (first, second))
        return jensenshannon([p, 1 - p], [q, 1 - q])

    rho = np.mean([distance(x, XY[2, 0]) for x in XY[[0, 1, 3], 0]])
    table = get(jobs.Composition(ATTACK, [ONLY_X], DATA, calibration))
    close(table.js_delta, [distance(0.55, 0.47) / rho, np.nan, distance(0.45, 0.53) / rho, np.nan], 1e-4)
    assert table.ensemble_prediction.tolist() == [0, 1, 1, 0]


def test_invariance(get):
    """A flip swaps x and y, and ONLY_X answers by the first of them."""
    data = Points(((0.55, 0.2), (0.55, 0.8), (0.9, 0.2)), (1, 1, 0))  # the last label is not its answer
    table = get(jobs.Invariance(replace(ATTACK, model=ONLY_X, data=data), Augmentation(flip=True), draws=400))
    assert (table.target.tolist(), table.source.tolist()) == ([1, 1, 0], [0, 0, 0])
    close(table.augmented_target, [1, 0.5, 0.5], 0.08)
    close(table.augmented_source, [0, 0.5, 0.5], 0.08)
    close(table.clean_augmented_source, [0.5, 1, 0.5], 0.08)


class Ridge(Line):
    """Class 1 has the logit 2 − 10 |x − 0.5|."""

    def open(self, result, work):
        class Model(nn.Module):
            def forward(self, images):
                x = images.flatten(1)[:, :1]
                return torch.cat([0 * x, 2 - 10 * (x - 0.5).abs()], 1)

        return Model()


def test_sharpness(get):
    """On the ridge, the margin drops by 10 r E|α₁ + α₂| = 10 r · 2/3. On a straight slope it does not, on average."""
    attack = jobs.Attack(Ridge(), Points(((0.5, 0.5),), (1,)), "other class", 0.3, 20, 0.1, seed=0)
    row = get(jobs.Sharpness(attack, radius=0.03, draws=600)).iloc[0]
    close([row.clean_margin, row.margin], [2, 1])
    close([row.clean_margin_drop, row.margin_drop], [0.2, 0], 0.025)
    close(row.clean_loss_rise, 0.2 * expit(-1.85), 0.004)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_featuredistance(get, norm):
    """The ensemble moves x alone, so x has to cover the whole gap."""
    table = get(jobs.FeatureDistance(LINE, [Line(((10, 0, -4.2),))], DATA, norm, steps=200))
    assert table.correct.tolist() == [True, True, True, False]
    close(table.distance, [0.1, 0.4, 0.1, 0], 0.006)


def test_relabelled(get):
    images, labels, classes = get(jobs.Relabelled(ATTACK))
    close(images, MOVED)
    assert (labels.tolist(), classes) == ([0, 0, 1, 1], ["0", "1"])


MATCHED = jobs.Matched(LINE, DATA, steps=300, step_size=0.002, seed=0)


def test_matched(get):
    images, labels, _ = get(replace(MATCHED, limit=3))
    close(images, XY[:3], 0.002)
    assert labels.tolist() == [1, 1, 0]


def test_resemblance(get):
    """Ten steps go 0.02 of the way along the line from the source to the target."""
    table = get(jobs.Resemblance(replace(MATCHED, steps=10), limit=3))
    assert (table.source_row != [0, 1, 2]).all()
    apart = np.linalg.norm(XY[table.source_row] - XY[:3], axis=1)
    close(table[["to_source", "to_target"]].T, [[0.02] * 3, apart - 0.02])
    close(table[["feature_gap_before", "feature_gap_after"]].T, [apart, apart - 0.02])


@pytest.mark.parametrize(
    ("method", "options", "expected"),
    [
        ("fgsm", {"max_eps": 0.17}, [0.05, np.inf, 0.05, 0.15]),
        ("auto", {}, np.abs(GAP) / 2),
        ("pgd", {"seed": 1}, np.abs(GAP) / 2),
        ("carlini_wagner", {}, np.abs(GAP) / math.sqrt(2)),
        ("lbfgs", {}, np.abs(GAP) / math.sqrt(2)),
    ],
)
def test_distances(get, method, options, expected):
    close(get(jobs.Distances(LINE, DATA, method, options)).distance, expected, 0.002)


def test_threshold(get):
    assert get(jobs.Threshold(eps=0.3)) == 0.3
    close(get(jobs.Threshold(quantile=2 / 3, distances=[DISTANCES])), 0.15, 0.001)
    close(get(jobs.Threshold(quantile=0.9, distances=[DISTANCES], ceiling=0.1)), 0.1)


RAMP = Points(tuple((0.5 + gap / 2, 0.5 - gap / 2) for gap in np.linspace(0.01, 0.99, 50)), (1,) * 50)


def detector(kind):
    """Its recipe's own rate is too low to learn anything."""
    distances, recipe = jobs.Distances(LINE, RAMP, "fgsm", {}), Recipe(epochs=150, learning_rate=1e-9, weight_decay=0)
    return jobs.FitDetector([distances], kind, jobs.Threshold(eps=0.25), recipe, seed=0)


@pytest.mark.parametrize(("kind", "ends"), [("attackable", [1, 0]), ("robust", [0, 1])])
def test_fitdetector(get, kind, ends):
    scores = get(detector(kind)).score(get(RAMP).images)
    close([scores[:20].mean(), scores[-20:].mean()], ends, 0.15)


@pytest.mark.parametrize(("kind", "sign"), [("attackable", -1), ("robust", 1)])
def test_scores(get, kind, sign):
    table = get(jobs.Scores(detector(kind), ONLY_X, RAMP, fixed=replace(detector(kind), tune=False)))
    gaps = np.linspace(0.01, 0.99, 50)
    close(table.margin, sign * 10 * gaps)
    assert np.ptp(table["deep-fixed"]) < 0.1
    close(table["conf-u"], sign * expit(10 * gaps))
    close(table["conf-s"], sign * expit(5 * gaps))
    close(sign * (table.deep.iloc[-1] - table.deep.iloc[0]), 1, 0.15)


def test_ranking(get):
    data = Points(((0.9, 0.1), (0.55, 0.45), (0.7, 0.3)), (1, 1, 1))
    predictions = jobs.Predictions(LINE, data)
    assert get(jobs.Ranking("entropy", predictions))["rows"].tolist() == [1, 2, 0]
    assert get(jobs.Ranking("detector", predictions, detector("robust")))["rows"].tolist() == [0, 2, 1]
    shuffled = get(jobs.Ranking("random", jobs.Predictions(LINE, RAMP), seed=5))["rows"]
    assert torch.equal(shuffled, torch.randperm(50, generator=torch.Generator().manual_seed(5)))


def test_attackedonce(get):
    images, labels, _ = get(jobs.AttackedOnce(LINE, DATA, eps=0.08, steps=8, seed=0))
    close(images, [*MOVED[:3], XY[3] + [-0.08, 0.08]])
    assert labels.tolist() == [1, 1, 0, 1]


def test_activetraining(get):
    """The least sure image alone is of class 0, so hard training on it alone makes the model answer 0 everywhere."""
    data = Points(((0.9, 0.1), (0.49, 0.51), (0.8, 0.2), (0.7, 0.3)), (1, 0, 1, 1))
    samples = jobs.AttackedOnce(LINE, data, eps=0.08, steps=8, seed=0)
    ranking, recipe = jobs.Ranking("entropy", jobs.Predictions(LINE, data)), Recipe(learning_rate=100, weight_decay=0)
    untouched = get(jobs.ActiveTraining(samples, 0, None, recipe, DATA))
    assert untouched.to_dict("list") == {"correct": [True, True, True, False], "fooled": [True, False, True, False]}
    tuned = get(jobs.ActiveTraining(samples, 0.25, ranking, recipe, DATA))
    assert tuned.to_dict("list") == {"correct": [False, False, True, False], "fooled": [False] * 4}


def test_chosenrecipe(get):
    """The model's boundary lies within the budget of class 1, and there is room to move it towards class 0."""
    samples = jobs.AttackedOnce(LINE, Points(((0.55, 0.45), (0.1, 0.9)) * 100, (1, 0) * 100), 0.08, steps=8, seed=0)
    helpful = Recipe(epochs=30, learning_rate=0.5, weight_decay=0)
    kept = get(jobs.ChosenRecipe(samples, helpful))
    assert (kept["recipe"], len(kept["trials"])) == (helpful, 1)

    choice = jobs.ChosenRecipe(samples, helpful.changed(learning_rate=1e-9))
    trials = get(choice)["trials"].set_index("learning_rate")
    close(trials["gain %"][["1e-09", "0.0001"]], 0)
    assert get(choice)["recipe"].learning_rate >= 0.01
    assert not get(jobs.ActiveTraining(samples, 1, None, choice, samples.data)).fooled.any()


def test_a_recipe_that_diverges_or_ruins_the_network_is_not_chosen(get):
    """Every image is within the budget of the boundary, so only a network that gives up one class gains."""
    samples = jobs.AttackedOnce(LINE, Points(((0.53, 0.47), (0.47, 0.53)) * 50, (1, 0) * 50), 0.08, steps=8, seed=0)

    def always_one(model, images, labels):
        return -model[1].bias.diff()[0]

    def diverging(model, images, labels):
        return torch.nan * model(images).sum()

    chosen = get(jobs.ChosenRecipe(samples, Recipe(learning_rate=9, weight_decay=0, loss=always_one)))
    assert chosen["trials"]["gain %"][0] > 20
    assert chosen["recipe"].learning_rate < 0.1
    assert get(jobs.ChosenRecipe(samples, Recipe(loss=diverging)))["trials"]["gain %"].isna().all()


def test_ownimages(get, tmp_path):
    pixels = np.arange(40, dtype=np.uint8).reshape(20, 1, 1, 2)
    np.savez(tmp_path / "a.npz", x_train=pixels[:12], y_train=[0, 1] * 6, x_test=pixels[12:], y_test=[1, 0] * 4)
    (profile,) = load_profiles("demo", [f"dataset={tmp_path / 'a.npz'}"])
    job = SetupA(profile).images("first half", 3)
    rows = torch.randperm(8, generator=torch.Generator().manual_seed(0))[:3]
    close(get(job).images * 255, pixels[12:][rows].squeeze())
    assert get(job).labels.tolist() == (1 - rows % 2).tolist()


def two_pixels(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(2, classes))


def test_fitown(get):
    sides = Points(DATA.points, (1, 1, 0, 0))
    fits = [get(jobs.FitOwn(sides, two_pixels, Recipe(epochs=100, learning_rate=1), seed)) for seed in (0, 1)]
    assert [model(get(sides).images).argmax(1).tolist() for model in fits] == [[1, 1, 0, 0]] * 2
    assert not torch.equal(fits[0][1].weight, fits[1][1].weight)


def test_given(get, tmp_path):
    """A network with three named classes serves data that has two of them, in the other order."""

    def named():
        model = two_pixels(3)
        model.class_names = ["other", "1", "0"]
        return model

    torch.save(get(Line(((10, -10, 0), (1, 2, 3)))).state_dict(), tmp_path / "weights.pt")
    model, images = get(jobs.Given(named, tmp_path / "weights.pt", DATA)), get(DATA).images
    close(advlib.logits(model, images).T, [XY @ [1, 2] + 3, 10 * GAP])
    close(advlib.features(model, images), XY)


def test_owndistances(get):
    def fixed_step(model, images, labels, norm="l2"):
        return images + 0.08 * (1 - 2 * labels).view(-1, 1, 1, 1) * torch.tensor([1, -1])

    step = 0.08 * math.sqrt(2)
    close(get(jobs.OwnDistances(LINE, DATA, fixed_step)).distance, [step, np.inf, step, np.inf])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: replace(ATTACK, goal="untargetted"), "did you mean 'untargeted'"),
        (lambda: replace(ATTACK, norm="Linf"), "did you mean 'linf'"),
        (lambda: replace(ATTACK, eps=8), "did you mean 8/255"),
        (lambda: replace(ATTACK, steps=0), "Attack's steps cannot be 0"),
        (lambda: replace(ATTACK, model=DATA, data=LINE), "model cannot be a Points"),
        (lambda: replace(ATTACK, ensemble=[ONLY_X, LINE]), "in its own ensemble"),
        (lambda: replace(ATTACK, ensemble=[ONLY_X], goal="untargeted"), "is targeted"),
        (lambda: jobs.Composition(ATTACK, [LINE], DATA), "in its own ensemble"),
        (lambda: jobs.Composition(ATTACK, [], DATA), "ensemble cannot be"),
        (lambda: jobs.Composition(replace(ATTACK, keep_images=False), [ONLY_X], DATA), "needs the attack's images"),
        (lambda: jobs.Relabelled(replace(ATTACK, goal="untargeted")), "needs the attack's targets"),
        (lambda: jobs.Images("digits", "valdation"), "did you mean 'validation'"),
        (lambda: jobs.Images("cifar1O", "test"), "did you mean 'cifar10'"),
        (lambda: jobs.Fit(DATA, "tiny_plane", Recipe(), 0), "did you mean 'tiny_plain'"),
        (lambda: jobs.Fit(DATA, "toy", Recipe(), 0, pretrained=True), "no pretrained weights"),
        (lambda: replace(DISTANCES, method="fsgm"), "did you mean 'fgsm'"),
        (lambda: replace(DISTANCES, options={"ceiling": 1}), "no option 'ceiling'"),
        (lambda: jobs.Threshold(eps=0.1, distances=[DISTANCES]), "exactly one"),
        (lambda: replace(detector("robust"), kind="robsut"), "did you mean 'robust'"),
        (lambda: jobs.Ranking("detector", jobs.Predictions(LINE, DATA)), "takes a detector"),
        (lambda: jobs.Ranking("entropy", jobs.Predictions(LINE, DATA), detector("robust")), "takes a detector"),
        (lambda: jobs.ActiveTraining(jobs.AttackedOnce(LINE, DATA, 0.1, 1, 0), 0.5, None, Recipe(), DATA), "a ranking"),
    ],
)
def test_a_slip_in_a_job_is_an_error_as_it_is_made(make, message):
    with pytest.raises(InputError, match=message):
        make()
