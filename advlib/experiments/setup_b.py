"""The jobs that paper B's notebooks share, with a profile's settings filled in. Nothing here computes."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, get_args

from advlib._engine.user_code import load_function
from advlib.attackability import KINDS
from advlib.errors import InputError
from advlib.experiments.grid import Grid
from advlib.experiments.jobs import (
    Data,
    Distances,
    FitDetector,
    Given,
    Network,
    OwnDistances,
    Scores,
    Threshold,
)
from advlib.experiments.jobs.detection import Method
from advlib.experiments.jobs.images import Part
from advlib.experiments.profiles import Profile
from advlib.experiments.setups import Setup
from advlib.models.own import ModelName

FEWEST_TO_DETECT = 5  # images from which a detector learns


def fewest(*limits: int | None) -> int | None:
    """The strictest of the `limits` on a number of images, where None is no limit."""
    return min(filter(None, limits), default=None)


class SetupB(Setup):
    """Paper B's images, networks and detectors under a `profile`.

    `networks` has a job for each name: those in `seen`, and then the `target`. Detectors train on the `validation`
    images and are scored on the `test` images. `compared` are the validation images that the costly attacks get.
    A network that is given may have trained on the whole training set, so then both are halves of the test set.
    `at_most` is a further limit on the number of validation and test images.
    """

    def __init__(self, profile: Profile, at_most: int | None = None) -> None:
        super().__init__(profile)
        self.settings = profile.b
        b = profile.b
        self.seen, self.target = b.names[:-1], b.names[-1]
        self.networks: dict[str, Network] = {}
        for name, text in zip(b.names, (*b.seen, b.target), strict=True):
            if ModelName.parse(text).is_trained:
                self.networks[name] = self._given(text)
            else:
                training = self.images("fit", b.train_images)
                self.networks[name] = self._fit(text, training, b.recipe(name), profile.seed, text in b.pretrained)
        any_given = any(isinstance(network, Given) for network in self.networks.values())
        learning: Part = "first half" if any_given else "validation"
        self._scoring: Part = "second half" if any_given else "test"
        self.validation = self.images(learning, fewest(b.validation_images, at_most))
        self.compared = self.images(learning, b.comparison_images or b.validation_images)
        self.test = self.test_images(fewest(b.test_images, at_most))
        shape = self.validation.estimate_shape()
        if shape and shape.images < FEWEST_TO_DETECT:
            raise InputError(f"{profile.dataset} leaves only {shape.images} images for the detectors; add more.")

    def test_images(self, limit: int | None) -> Data:
        """The first `limit` of the images that only score."""
        return self.images(self._scoring, limit)

    def compared_attacks(self, model: Network) -> dict[str, Distances | OwnDistances]:
        """By name, the `model`'s distances on the `compared` images: under FGSM, PGD, and the profile's attacks."""
        searches: dict[str, Distances | OwnDistances] = {}
        attack: Any
        for attack in ("fgsm", "pgd", *self.settings.attacks):
            if ":" not in attack:
                searches[attack] = self.distances(model, self.compared, attack)
                continue
            function, name = load_function(attack), attack.rpartition(":")[2]
            while name in searches or name in get_args(Method):
                name = f"own {name}"
            searches[name] = OwnDistances(model, self.compared, function)
        return searches

    def distances(self, model: Network, data: Data, method: Method) -> Distances:
        """The `model`'s minimum distances on `data`, by `method` with the profile's options."""
        b = self.settings
        options: dict[str, dict[str, float]] = {
            "auto": {"max_eps": b.ceiling},
            "fgsm": {"max_eps": b.ceiling},
            "bim": {"max_eps": b.ceiling, "steps": b.steps},
            "pgd": {"max_eps": b.ceiling, "steps": b.steps, "seed": self._seed},
            "carlini_wagner": b.carlini_wagner.model_dump(),
            "lbfgs": b.lbfgs.model_dump(),
            "jsma": {"max_fraction": b.jsma_fraction},
        }
        return Distances(model, data, method, tuple(options.get(method, {}).items()))

    def distances_by_model(self, names: Iterable[str], data: Data, method: Method) -> Grid:
        """The same for each of the networks with these `names`, under the label "model"."""
        grid = Grid()
        for name in names:
            grid.add(self.distances(self.networks[name], data, method), model=name)
        return grid

    def thresholds(self, distances: Grid) -> dict[str, Threshold]:
        """ε_a and ε_r by kind: the profile's fixed ones for that attack, or else quantiles of the `distances`."""
        pooled: tuple[Any, ...] = tuple(distances.jobs.values())
        fixed = getattr(self.settings, f"{pooled[0].method}_thresholds", None)
        if fixed:
            return {kind: Threshold(eps=getattr(fixed, kind)) for kind in KINDS}
        quantiles, ceiling = dict(self.settings.quantiles), self.settings.ceiling
        return {kind: Threshold(quantile=quantiles[kind], distances=pooled, ceiling=ceiling) for kind in KINDS}

    def detectors(self, distances: Grid) -> dict[str, FitDetector]:
        """A tuned deep detector of each kind, trained on the `distances` at their thresholds."""
        pooled: tuple[Any, ...] = tuple(distances.jobs.values())
        thresholds, recipe = self.thresholds(distances), self.settings.detector
        kinds: tuple[Literal["attackable", "robust"], ...] = ("attackable", "robust")
        return {kind: FitDetector(pooled, kind, thresholds[kind], recipe, self._seed) for kind in kinds}

    def scorings(self, detectors: Mapping[str, FitDetector]) -> dict[str, Scores]:
        """By kind, the test images' scores from the `detectors`, their fixed-recipe twins and the baselines."""
        target = self.networks[self.target]
        return {kind: Scores(job, target, self.test, replace(job, tune=False)) for kind, job in detectors.items()}
