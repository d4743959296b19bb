"""The jobs that most notebooks of a paper share, with a profile's settings filled in. Nothing here computes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

from advlib._engine.seeds import mix_seeds
from advlib._engine.user_code import load_function, name_of, named_by
from advlib.attackability import KINDS
from advlib.data import DATASETS
from advlib.data.own import open_dataset
from advlib.errors import InputError, unknown
from advlib.experiments.grid import Grid
from advlib.experiments.jobs import (
    Attack,
    Data,
    Distances,
    Fit,
    FitDetector,
    FitOwn,
    Given,
    Images,
    Matched,
    Network,
    OwnDistances,
    OwnImages,
    Threshold,
)
from advlib.experiments.jobs.common import Part, split_of
from advlib.experiments.jobs.costs import Shape
from advlib.experiments.jobs.detection import Method
from advlib.experiments.jobs.own import CHECKED_IMAGES, content_digest
from advlib.experiments.profiles import Profile
from advlib.models import ARCHITECTURES
from advlib.models.own import ModelName
from advlib.training import Recipe

SEEDS = 5  # the attacked network and the paper's ensemble of four
FEWEST_TO_DETECT = 5  # images from which a detector learns


class NetworksLacking(InputError):
    """The profile has no such networks. `advlib run` skips the notebook that asks for them."""


def others(networks: Sequence[Network], index: int) -> tuple[Network, ...]:
    """All the `networks` but the one at `index`: its ensemble."""
    return tuple(network for position, network in enumerate(networks) if position != index)


class _Setup:
    def __init__(self, profile: Profile) -> None:
        self._profile, self._seed = profile, profile.seed
        self._own: dict[str, tuple[str, Shape]] = {}  # each split's digest and size, for a user's data set
        if profile.dataset not in DATASETS:
            dataset = open_dataset(Path(profile.dataset), profile.image_size, profile.image_channels)
            for name, split in {"train": dataset.train, "test": dataset.test}.items():
                shape = Shape(len(split.labels), split.image_shape, len(dataset.classes))
                self._own[name] = content_digest(dataset, name), shape
        self.held_out = self.images("test")

    def images(self, part: Part, limit: int | None = None) -> Data:
        """The first `limit` images of a `part` of the profile's data set, as in `Images`."""
        profile = self._profile
        if not self._own:
            return Images(profile.dataset, part, limit)
        content, whole = self._own[split_of(part)]
        return OwnImages(
            Path(profile.dataset),
            part,
            limit,
            side=profile.image_size,
            channels=profile.image_channels,
            content=content,
            whole=whole,
        )

    def _given(self, text: str) -> Given:
        name = ModelName.parse(text)
        return Given(name.loaded_design(), name.weights, self.images("train", CHECKED_IMAGES))

    def _fit(self, text: str, data: Data, recipe: Recipe, seed: int, pretrained: bool = False) -> Fit:
        if text in ARCHITECTURES:
            return Fit(data, text, recipe, seed, pretrained)
        return FitOwn(data, ModelName.parse(text).loaded_design(), recipe, seed)

    def attack_seed(self, index: int) -> int:
        """The seed of the targets and random starts of the attacked network, or the repeat, at `index`."""
        return mix_seeds(self._seed, index)


class SetupA(_Setup):
    """Paper A's images, networks and attack under a `profile`.

    `train` and `test` are the images that train and that are attacked. `originals` are those that derived sets start
    from, and `held_out` is the whole test set, which gives ρ and the clean accuracy. `function` is the user's attack,
    or None for PGD.
    """

    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self.settings = a = profile.a
        self.train = self.images("train", a.train_images)
        self.originals = self.images("train", a.derived_images or a.train_images)
        self.test = self.images("test", a.test_images)
        self.function = a.attack
        given = min(map(len, a.networks.values()), default=SEEDS)
        self.size = a.ensemble_size + 1 if a.ensemble_size else given  # of a group of networks
        self.attacked = range(min(a.attacked_seeds, self.size))

    def has(self, recipe: str) -> bool:
        """Whether the profile has networks of this `recipe`, or can train them."""
        return not self.settings.networks or recipe in self.settings.networks

    def networks(self, recipe: str = "standard", data: Data | None = None, **changes: Any) -> tuple[Network, ...]:
        """Siblings of one `recipe`: "standard", "sam", "adversarial", or a name in the profile. By default, five.

        They train on the training images, or else on a derived set of `data`. Other keywords change the recipe.
        """
        a = self.settings
        if a.networks or not a.architecture:
            if recipe not in a.networks or data or changes:
                wanted = "that it trains itself" if data or changes else f"under a.networks.{recipe}"
                raise NetworksLacking(f"It needs networks {wanted}, and this profile trains none.")
            return tuple(self._given(text) for text in a.networks[recipe][: self.size])
        recipes: dict[str, dict[str, Any]] = {
            "standard": {},
            "sam": {"sam_radius": a.sam_radius},
            "adversarial": {"adversary": a.adversary},
            **a.recipes,
        }
        if recipe not in recipes:
            raise unknown("recipe", recipe, recipes)
        data = data or self.train
        if not isinstance(data, Images | OwnImages) and a.derived_epochs:
            changes = {"epochs": a.derived_epochs} | changes
        training = a.training.changed(**recipes[recipe] | changes)
        return tuple(self._fit(a.architecture, data, training, seed) for seed in self.network_seeds())

    def network_seeds(self) -> range:
        """One for each sibling. No other seed of the profile shares them."""
        first = self._seed * max(self.size, SEEDS)
        return range(first, first + self.size)

    def function_with(self, *keywords: str) -> Callable[..., Any] | None:
        """The user's attack if it names these `keywords`. Otherwise this says so, and gives None, which means PGD."""
        if self.function and named_by(self.function, keywords) != list(keywords):
            print(f"This experiment uses PGD, since {name_of(self.function)} takes no {' or '.join(keywords)}.")
            return None
        return self.function

    def attack(self, model: Network, eps: float, index: int = 0, **changes: Any) -> Attack:
        """The profile's attack within `eps` on the test images, towards random classes. Keywords change its fields.

        `index` says which of its siblings the `model` is.
        """
        values: dict[str, Any] = {
            "data": self.test,
            "goal": "other class",
            "steps": self.settings.steps,
            "step_size": eps * self.settings.relative_step,
            "seed": self.attack_seed(index),
            "function": self.function,
        }
        return Attack(model=model, eps=eps, **values | changes)

    def untargeted(self, attack: Attack) -> Attack:
        """The untargeted form of an `attack`, which only scores accuracy."""
        steps = self.settings.untargeted_steps
        step_size = attack.eps * max(self.settings.relative_step, 2.5 / steps)
        return replace(attack, goal="untargeted", steps=steps, step_size=step_size, ensemble=(), keep_images=False)

    def matched(self, model: Network, limit: int | None = None) -> Matched:
        """The data set that Eq 3 distils from the `model`, or its first `limit` images."""
        matching = self.settings.matching
        return Matched(model, self.originals, matching.steps, matching.step_size, seed=self._seed, limit=limit)


class SetupB(_Setup):
    """Paper B's images, networks and detectors under a `profile`.

    `networks` has a job for each name: those in `seen`, and then the `target`. Detectors train on the `validation`
    images and are scored on the `test` images. `compared` are the validation images that the costly attacks get.
    A network that is given may have trained on the whole training set, so then both are halves of the test set.
    """

    def __init__(self, profile: Profile) -> None:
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
        self.validation = self.images(learning, b.validation_images)
        self.compared = self.images(learning, b.comparison_images or b.validation_images)
        self.test = self.test_images(b.test_images)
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
        """A deep detector of each kind, trained on the `distances` at their thresholds."""
        pooled: tuple[Any, ...] = tuple(distances.jobs.values())
        thresholds, recipe = self.thresholds(distances), self.settings.detector
        kinds: tuple[Literal["attackable", "robust"], ...] = ("attackable", "robust")
        return {kind: FitDetector(pooled, kind, thresholds[kind], recipe, self._seed) for kind in kinds}
