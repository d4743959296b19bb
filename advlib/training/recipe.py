"""How a network is trained."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PlainSerializer, ValidationError, WrapValidator, model_validator

from advlib._engine.user_code import load_function, name_of
from advlib.attacks.descent import cosine
from advlib.errors import InputError
from advlib.settings import LIST, Budget, Count, NonNegative, Positive, Proportion, Settings
from advlib.training.augmentation import Augmentation

WARM_UP = 0.15  # the share of the "cosine" schedule over which the rate rises

Function = Annotated[
    Callable[..., Any],
    BeforeValidator(lambda given: load_function(given) if isinstance(given, str) else given),
    PlainSerializer(lambda function: getattr(function, "reference", None) or name_of(function), when_used="json"),
]


def _precision(given: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(given)
    except ValidationError:
        raise ValueError("write true, false or cpu too") from None


class Adversary(Settings):
    """Untargeted L∞ PGD from a random start, on every training batch: `steps` steps of `relative_step` × `eps`."""

    eps: Budget = 8 / 255
    steps: Count = 7
    relative_step: Positive = 0.2


class Recipe(Settings):
    """The settings of training, which is by SGD with momentum.

    Args:
        epochs: How many passes over the images.
        batch_size: The most images in a step.
        learning_rate: The highest rate.
        momentum: SGD's momentum.
        weight_decay: SGD's L2 penalty.
        muon_rate: The highest rate of Muon, which then trains the convolutions while Nesterov's SGD trains the rest.
            It suits CNNs with BatchNorm. 0 leaves everything to plain SGD.
        schedule: "cosine" warms up and then decays to 0; "linear" falls straight to 0; "steps" follows `milestones`.
        milestones: The epochs after which "steps" multiplies the rate by `decay`.
        decay: That factor.
        augmentation: An `Augmentation`, or its fields as a mapping.
        sam_radius: SAM's ρ; 0 is plain SGD.
        adversary: An `Adversary`, or its fields, for adversarial training.
        label_smoothing: The share of each label that is spread over all classes.
        loss: In place of cross-entropy, `loss(model, images, labels)`, as a function or as file.py:function.
        freeze_batchnorm: Whether BatchNorm keeps the statistics that it has, for fine-tuning.
        mixed_precision: Whether a GPU trains in bfloat16. With "cpu too", so does a CPU that has instructions for it.
    """

    epochs: Count = 10
    batch_size: Count = 128
    learning_rate: Positive = 0.1
    momentum: Proportion = 0.9
    weight_decay: NonNegative = 5e-4
    muon_rate: NonNegative = 0
    schedule: Literal["cosine", "linear", "steps"] = "cosine"
    milestones: Annotated[tuple[Count, ...], LIST] = ()
    decay: Proportion = 0.1
    augmentation: Augmentation = Augmentation()
    sam_radius: NonNegative = 0
    adversary: Adversary | None = None
    label_smoothing: Proportion = 0
    loss: Function | None = None
    freeze_batchnorm: bool = False
    mixed_precision: Annotated[bool | Literal["cpu too"], WrapValidator(_precision)] = True

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        if self.schedule != "steps" and (self.milestones or self.decay != type(self).model_fields["decay"].default):
            raise InputError(
                f"milestones and decay have no effect under the {self.schedule} schedule; set it to steps."
            )
        if self.loss and self.label_smoothing:
            raise InputError("label_smoothing has no effect on a loss of your own; smooth the labels inside it.")
        return self

    def rate(self, epoch: float) -> float:
        """The learning rate at a fractional `epoch`."""
        if self.schedule == "steps":
            return self.learning_rate * self.decay ** sum(epoch >= milestone for milestone in self.milestones)
        done = epoch / self.epochs
        if self.schedule == "linear":
            return self.learning_rate * (1 - done)
        return cosine(self.learning_rate * min(done / WARM_UP, 1), 0, max(done - WARM_UP, 0) / (1 - WARM_UP))
