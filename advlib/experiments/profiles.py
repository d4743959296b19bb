"""What a profile can set. The defaults are the papers' own values for CIFAR-10."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from advlib.data import DATASETS
from advlib.detectors import PAPER_RECIPE
from advlib.errors import InputError, unknown
from advlib.models import ARCHITECTURES
from advlib.settings import LIST, Budget, Count, Natural, NonNegative, Positive, Proportion, Settings, surviving
from advlib.training import Adversary, Recipe


def _one_of(kind: str, valid: Collection[str]) -> AfterValidator:
    def check(name: str) -> str:
        if name not in valid:
            raise unknown(kind, name, valid)
        return name

    return AfterValidator(check)


def _over(default: Recipe) -> BeforeValidator:
    return BeforeValidator(
        lambda given: surviving(default.model_dump(), given) | given if isinstance(given, dict) else given
    )


ASCENDING = AfterValidator(lambda values: tuple(sorted(set(values))))
Dataset = Annotated[
    str, BeforeValidator(lambda name: str(name).lower().replace("-", "")), _one_of("data set", DATASETS)
]
Architecture = Annotated[str, _one_of("architecture", ARCHITECTURES)]
Budgets = Annotated[tuple[Budget, ...], Field(min_length=1, max_length=20), LIST, ASCENDING]
Limit = Annotated[Count, Field(ge=10)] | None  # a number of images; null is all of them


def _pixels(*steps: int) -> tuple[float, ...]:
    return tuple(step / 255 for step in steps)


class BudgetsByRecipe(Settings):
    standard: Budgets = _pixels(1, 3, 5, 8)
    adversarial: Budgets = _pixels(5, 8, 16, 32)
    sam: Budgets = _pixels(1, 3, 5, 8)
    robust: Budgets = _pixels(3, 5, 8)
    comparison: Budgets = _pixels(3, 8, 16)  # Table 7

    @model_validator(mode="after")
    def _overlap(self) -> Self:
        for name in ("adversarial", "sam"):
            if not set(self.standard) & set(getattr(self, name)):
                raise InputError(f"standard and {name} share no budget to be compared at; give them one in common.")
        return self


class Matching(Settings):
    """Eq 3."""

    steps: Count = 1000
    step_size: Positive = 0.1


class Relabelling(Settings):
    """D_rand and D_det, by L2 PGD."""

    eps: Positive = 0.5
    steps: Count = 100
    step_size: Positive = 0.1
    rand_learning_rate: Positive = 0.01
    det_learning_rate: Positive = 0.1


class PaperA(Settings):
    architecture: Architecture
    training: Recipe
    sam_radius: Positive = 0.3
    adversary: Adversary = Adversary()
    train_images: Limit = None
    test_images: Limit = None
    attacked_seeds: Annotated[Count, Field(le=5)] = 1
    steps: Count = 100
    relative_step: Positive = 0.1
    untargeted_steps: Count = 100
    budgets: BudgetsByRecipe = BudgetsByRecipe()
    invariance_eps: Budget = 16 / 255
    sharpness_eps: Budget = 3 / 255
    sharpness_radius: Budget | None = None
    draws: Count = 10
    fmn_steps: Count = 100
    fmn_images: Limit = None
    derived_images: Limit = None
    derived_epochs: Count | None = None
    resemblance_images: Count = 1000
    matching: Matching = Matching()
    relabelling: Relabelling = Relabelling()


class Quantiles(Settings):
    attackable: Proportion = 0.5
    robust: Proportion = 0.9


class Thresholds(Settings):
    attackable: Budget
    robust: Budget


class Penalty(Settings):
    steps: Count
    searches: Count


FINE_TUNING = Recipe(epochs=2, batch_size=64, learning_rate=1e-4, weight_decay=1e-4, schedule="steps")


class Active(Settings):
    """Figure 3."""

    eps: Budget = 1.54 / 255
    fractions: Annotated[tuple[Annotated[NonNegative, Field(gt=0, lt=1)], ...], Field(min_length=1), LIST, ASCENDING]
    seeds: Annotated[Count, Field(le=100)] = 5
    test_images: Limit = None
    training: Annotated[Recipe, _over(FINE_TUNING)] = FINE_TUNING


class PaperB(Settings):
    seen: Annotated[tuple[Architecture, ...], Field(min_length=1), LIST]
    target: Architecture
    training: Recipe
    training_of: dict[Architecture, dict[str, Any]] = Field(default_factory=dict)  # changes to `training`
    pretrained: Annotated[tuple[Literal["densenet121"], ...], LIST] = ()
    train_images: Limit = None
    validation_images: Limit = None
    test_images: Limit = None
    comparison_images: Limit = None
    ceiling: Budget = 64 / 255
    steps: Count = 8
    quantiles: Quantiles = Quantiles()
    fgsm_thresholds: Thresholds | None = None  # in place of the quantiles
    pgd_thresholds: Thresholds | None = None
    detector: Annotated[Recipe, _over(PAPER_RECIPE)] = PAPER_RECIPE
    carlini_wagner: Penalty = Penalty(steps=100, searches=5)
    lbfgs: Penalty = Penalty(steps=20, searches=8)
    jsma_fraction: Annotated[Positive, Field(le=1)] = 0.1
    active: Active

    def recipe(self, architecture: str) -> Recipe:
        """`training`, with the changes for this `architecture`."""
        return self.training.changed(**self.training_of.get(architecture, {}))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len({*self.seen, self.target}) <= len(self.seen):
            raise InputError("seen and target name one architecture twice; the target must stay unseen.")
        for pair in (self.quantiles, self.fgsm_thresholds, self.pgd_thresholds):
            if pair and pair.attackable > pair.robust:
                raise InputError("the attackable threshold is above the robust one; swap them.")
        for pair in (self.fgsm_thresholds, self.pgd_thresholds):
            if pair and pair.robust > self.ceiling:
                raise InputError("a threshold is above the ceiling, where the search stops; raise the ceiling.")
        for architecture in self.training_of:
            self.recipe(architecture)
        return self


class Profile(Settings):
    """The settings of one notebook's run on one `dataset`: its `seed`, `device` and figures' `dpi`.

    Each paper's own are in `a` and `b`. docs/profiles.md says what they mean.
    """

    dataset: Dataset
    seed: Annotated[Natural, Field(lt=2**24)] = 0
    device: str = "auto"
    dpi: Annotated[Count, Field(ge=40, le=600)] = 150
    a: PaperA
    b: PaperB
