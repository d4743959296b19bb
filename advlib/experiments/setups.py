"""The jobs that most notebooks of a paper share, with a profile's settings filled in. Nothing here computes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

from advlib._engine.seeds import mix_seeds
from advlib.attackability import KINDS
from advlib.errors import unknown
from advlib.experiments.grid import Grid
from advlib.experiments.jobs import Attack, Data, Distances, Fit, FitDetector, Images, Matched, Network, Threshold
from advlib.experiments.jobs.detection import Method
from advlib.experiments.profiles import Profile

SEEDS = 5  # the attacked network and its ensemble of four


def others(networks: Sequence[Network], index: int) -> tuple[Network, ...]:
    """All the `networks` but the one at `index`: its ensemble."""
    return tuple(network for position, network in enumerate(networks) if position != index)


class _Setup:
    def __init__(self, profile: Profile) -> None:
        self._seed = profile.seed

    def attack_seed(self, index: int) -> int:
        """The seed of the targets and random starts of the attacked network, or the repeat, at `index`."""
        return mix_seeds(self._seed, index)


class SetupA(_Setup):
    """Paper A's images, networks and attack under a `profile`.

    `train` and `test` are the images that train and that are attacked. `originals` are those that derived sets start
    from, and `held_out` is the whole test set, which gives ρ and the clean accuracy.
    """

    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self.settings = profile.a
        self.train = Images(profile.dataset, "train", profile.a.train_images)
        self.originals = Images(profile.dataset, "train", profile.a.derived_images or profile.a.train_images)
        self.test = Images(profile.dataset, "test", profile.a.test_images)
        self.held_out = Images(profile.dataset, "test")

    def networks(self, recipe: str = "standard", data: Data | None = None, **changes: Any) -> tuple[Fit, ...]:
        """Five seeds of one `recipe`: "standard", "sam" or "adversarial". Other keywords change its fields.

        They train on the training images, or else on a derived set of `data`.
        """
        recipes: dict[str, dict[str, Any]] = {
            "standard": {},
            "sam": {"sam_radius": self.settings.sam_radius},
            "adversarial": {"adversary": self.settings.adversary},
        }
        if recipe not in recipes:
            raise unknown("recipe", recipe, recipes)
        data = data or self.train
        if not isinstance(data, Images) and self.settings.derived_epochs:
            changes = {"epochs": self.settings.derived_epochs} | changes
        training = self.settings.training.changed(**recipes[recipe] | changes)
        return tuple(Fit(data, self.settings.architecture, training, seed) for seed in self.network_seeds())

    def network_seeds(self) -> range:
        """Five seeds that no other seed of the profile shares."""
        return range(self._seed * SEEDS, (self._seed + 1) * SEEDS)

    def attack(self, model: Network, eps: float, index: int = 0, **changes: Any) -> Attack:
        """The paper's PGD within `eps` on the test images, towards random classes. Keywords change its fields.

        `index` says which of the five networks the `model` is.
        """
        values: dict[str, Any] = {
            "data": self.test,
            "goal": "other class",
            "steps": self.settings.steps,
            "step_size": eps * self.settings.relative_step,
            "seed": self.attack_seed(index),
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
    """

    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self.settings = profile.b
        b, dataset = profile.b, profile.dataset
        self.validation = Images(dataset, "validation", b.validation_images)
        self.compared = Images(dataset, "validation", b.comparison_images or b.validation_images)
        self.test = Images(dataset, "test", b.test_images)
        self.seen, self.target = list(b.seen), b.target
        training = Images(dataset, "fit", b.train_images)
        self.networks: dict[str, Network] = {}
        for name in (*b.seen, b.target):
            self.networks[name] = Fit(training, name, b.recipe(name), profile.seed, pretrained=name in b.pretrained)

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
