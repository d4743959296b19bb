"""The jobs that paper A's notebooks share, with a profile's settings filled in. Nothing here computes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from advlib._engine.user_code import name_of, named_by
from advlib.errors import unknown
from advlib.experiments.jobs import (
    Attack,
    Data,
    Images,
    Matched,
    Network,
    OwnImages,
)
from advlib.experiments.profiles import Profile
from advlib.experiments.setups import NetworksLacking, Setup

SEEDS = 5  # the attacked network and the paper's ensemble of four


class SetupA(Setup):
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
