"""The jobs that paper A's notebooks share, with a profile's settings filled in. Nothing here computes."""

from collections.abc import Callable
from typing import Any

from advlib._engine.user_code import name_of, named_by
from advlib.errors import unknown
from advlib.experiments.jobs import (
    Attack,
    Calibration,
    Composition,
    Controls,
    Data,
    Images,
    Matched,
    Network,
    OwnImages,
    Robustness,
)
from advlib.experiments.profiles import Profile
from advlib.experiments.setups import NetworksLacking, Setup

SEEDS = 5  # the attacked network and the paper's ensemble of four
VALIDATION_IMAGES = 2000
MATCHED_CONFIDENCE = 0.9


class SetupA(Setup):
    """Paper A's images, networks and attack under a `profile`.

    `train` and `test` are the images that train and that are attacked. `originals` are those that derived sets start
    from, and `to_match` those of Eq 3. `held_out` is the whole test set, which gives ρ and the clean accuracy.
    `function` is the user's attack, or None for PGD.

    Whatever is chosen from data is chosen on `validation`: the last training images, which no network sees if
    `a.train_images` leaves them out. Given networks may have seen them all, so with those `validation` is one half of
    the test set and `test` the other.
    """

    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self.settings = a = profile.a
        self.train = self.images("train", a.train_images)
        self.originals = self.images("train", a.derived_images or a.train_images)
        self.to_match = self.images("train", a.matching.images) if a.matching.images else self.originals
        self.validation = self.images("first half" if a.networks else "train from the end", VALIDATION_IMAGES)
        self.test = self.test_images(a.test_images)
        self.function = a.attack
        given = min(map(len, a.networks.values()), default=SEEDS)
        self.size = a.ensemble_size + 1 if a.ensemble_size else given  # of a group of networks
        self.attacked = range(min(a.attacked_seeds, self.size))

    def test_images(self, limit: int | None) -> Data:
        """The first `limit` of the images that only score."""
        return self.images("second half" if self.settings.networks else "test", limit)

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
        if isinstance(data, Matched) and a.matching.epochs:
            changes = {"epochs": a.matching.epochs} | changes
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

    def untargeted(self, attack: Attack) -> Robustness:
        """What `robust_accuracy` leaves standing of an `attack`'s network and images, within the same budget."""
        return Robustness(attack.model, attack.data, attack.eps, attack.norm, attack.seed)

    def controls(self, composition: Composition) -> Controls:
        """The controls for a `composition`, whose ensemble is brought to 90% confidence on images that it never saw.

        Those are the validation images, unless networks train on them and so are surer there. Then the second half of
        the test set gives the temperature, and the controls judge only the first.
        """
        unseen, within = self.validation, None
        if self._trains_on_validation():
            unseen, within = self.images("second half", VALIDATION_IMAGES), self.images("first half")
        return Controls(composition, Calibration(composition.ensemble, unseen, MATCHED_CONFIDENCE), within=within)

    def _trains_on_validation(self) -> bool:
        if self.settings.networks:
            return False
        whole = self.images("train").estimate_shape()
        parts = [part.estimate_shape() for part in (self.train, self.originals, self.to_match)]
        return not whole or any(not part or part.images + VALIDATION_IMAGES > whole.images for part in parts)

    def matched(self, model: Network, limit: int | None = None) -> Matched:
        """The data set that Eq 3 distils from the `model`, or its first `limit` images."""
        matching = self.settings.matching
        return Matched(model, self.to_match, matching.steps, matching.step_size, seed=self._seed, limit=limit)
