"""What a profile can set. The defaults are the papers' own values for CIFAR-10."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from advlib._engine.user_code import load_function
from advlib.data import DATASETS
from advlib.detectors import PAPER_RECIPE
from advlib.errors import InputError, unknown
from advlib.models import ARCHITECTURES
from advlib.models.own import ModelName, short_names
from advlib.settings import LIST, Budget, Count, Natural, NonNegative, Positive, Proportion, Settings, surviving
from advlib.training import Adversary, Recipe
from advlib.training.recipe import Function


def built_in_spelling(name: object) -> str:
    return str(name).lower().replace("-", "")


def _dataset(name: object) -> str:
    """A built-in name, or a path that has been made absolute."""
    if Path(str(name)).is_absolute():
        if not Path(str(name)).exists():
            raise InputError(f"There is no data at {name}; give a folder of class folders, or an .npz file.")
        return str(name)
    if built_in_spelling(name) not in DATASETS:
        raise unknown("data set", built_in_spelling(name), DATASETS)
    return built_in_spelling(name)


def _network(text: str) -> str:
    ModelName.parse(text).loaded_design()
    return text


def _trained(text: str) -> str:
    if not ModelName.parse(text).is_trained:
        raise InputError(f"{text} has no weights; write it as {ModelName.parse(text).short}@weights.pt, with its file.")
    return text


def _attack(text: str) -> str:
    if ":" in text:
        load_function(text)
    elif text not in B_ATTACKS:
        raise unknown("attack", text, B_ATTACKS)
    return text


def _over(default: Recipe) -> BeforeValidator:
    return BeforeValidator(lambda given: surviving(dict(default), given) | given if isinstance(given, dict) else given)


ASCENDING = AfterValidator(lambda values: tuple(sorted(set(values))))
B_ATTACKS = ("pgd", "bim", "carlini_wagner", "lbfgs", "jsma")
RECIPES = ("standard", "sam", "adversarial")
Dataset = Annotated[str, BeforeValidator(_dataset)]
Architecture = Annotated[str, AfterValidator(_network)]
Siblings = Annotated[tuple[Annotated[Architecture, AfterValidator(_trained)], ...], Field(min_length=2), LIST]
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
    images: Limit = None  # if fewer than `derived_images`
    epochs: Count | None = None  # of training on them, if not `derived_epochs`


class Relabelling(Settings):
    """D_rand and D_det, by L2 PGD."""

    eps: Positive = 0.5
    steps: Count = 100
    step_size: Positive = 0.1
    rand_learning_rate: Positive = 0.01
    det_learning_rate: Positive = 0.1


class PaperA(Settings):
    architecture: Architecture | None = None
    training: Recipe = Recipe()
    recipes: dict[str, dict[str, Any]] = Field(default_factory=dict)  # changes to `training`, by a name of the user's
    networks: dict[str, Siblings] = Field(default_factory=dict)  # by recipe; with any, nothing is fitted
    ensemble_size: Annotated[Count, Field(le=20)] | None = None  # four, or all the other given networks
    attack: Function | None = None  # in place of PGD
    bug_below: Positive = 0.1
    sam_radius: Positive = 0.3
    adversary: Adversary = Adversary()
    train_images: Limit = None
    test_images: Limit = None
    attacked_seeds: Annotated[Count, Field(le=21)] = 1
    steps: Count = 100
    relative_step: Positive = 0.1
    untargeted_steps: Count = 100  # of the PGD that is shown beside `robust_accuracy`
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

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.architecture and not self.networks:
            raise InputError("there are no networks; give an architecture to train, or trained networks.")
        if self.architecture and ModelName.parse(self.architecture).weights and not self.networks:
            raise InputError("one trained network has no siblings; list it with them under networks.standard.")
        if self.networks and "standard" not in self.networks:
            raise InputError("networks has no standard ones to compare with; list them under networks.standard.")
        for recipe, names in self.networks.items():
            if len(set(names)) < len(names):
                raise InputError(f"networks.{recipe} names one network twice; give each once.")
            if len(names) <= (self.ensemble_size or 0):
                raise InputError(f"networks.{recipe} has {len(names)} networks; lower ensemble_size to one fewer.")
        for name, changes in self.recipes.items():
            if name in RECIPES:
                raise InputError(f"the recipe {name} is the paper's own; give yours another name.")
            self.training.changed(**changes)
        return self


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
    attacks: Annotated[tuple[Annotated[str, AfterValidator(_attack)], ...], Field(min_length=1), LIST] = B_ATTACKS
    training: Recipe = Recipe()
    training_of: dict[str, dict[str, Any]] = Field(default_factory=dict)  # changes to `training`
    pretrained: Annotated[tuple[Literal["densenet121"], ...], LIST] = ()
    train_images: Limit = None
    validation_images: Limit = None
    test_images: Limit = None
    comparison_images: Limit = None
    strong_images: Limit = None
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

    @property
    def names(self) -> list[str]:
        """What tables call the seen networks, and then the target."""
        return short_names([*self.seen, self.target])

    def recipe(self, name: str) -> Recipe:
        """`training`, with the changes for the network of this `name`."""
        return self.training.changed(**self.training_of.get(name, {}))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(set(self.names)) <= len(self.seen):
            raise InputError("seen and target name one network twice; the target must stay unseen.")
        for pair in (self.quantiles, self.fgsm_thresholds, self.pgd_thresholds):
            if pair and pair.attackable > pair.robust:
                raise InputError("the attackable threshold is above the robust one; swap them.")
        for pair in (self.fgsm_thresholds, self.pgd_thresholds):
            if pair and pair.robust > self.ceiling:
                raise InputError("a threshold is above the ceiling, where the search stops; raise the ceiling.")
        for name in self.training_of:
            if name not in (*ARCHITECTURES, *self.names):
                raise unknown("architecture", name, [*self.names, *ARCHITECTURES])
            self.recipe(name)
        return self


class Profile(Settings):
    """The settings of one notebook's run on one `dataset`: its `seed`, `device` and figures' `dpi`.

    `image_size` and `image_channels` convert a folder's images. Each paper's own are in `a` and `b`.
    docs/profiles.md says what they mean.
    """

    dataset: Dataset
    seed: Annotated[Natural, Field(lt=2**24)] = 0
    device: str = "auto"
    dpi: Annotated[Count, Field(ge=40, le=600)] = 150
    image_size: Annotated[Count, Field(le=1024)] | None = None  # for a folder; by default, its most common size
    image_channels: Annotated[Literal[1, 3], BeforeValidator(int)] | None = None  # by default, 1 if every file is grey
    a: PaperA
    b: PaperB

    @property
    def dataset_name(self) -> str:
        """What tables and folders call the data set. A user's own never passes for a built-in one."""
        if self.dataset in DATASETS:
            return self.dataset
        path = Path(self.dataset)
        name = path.name.removesuffix(".npz")
        return f"own_{name}" if name in DATASETS else name

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        if self.dataset in DATASETS and (self.image_size or self.image_channels):
            raise InputError(f"image_size and image_channels apply to a folder of images, not to {self.dataset}.")
        return self
