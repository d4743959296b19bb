"""Paper A's jobs that disturb the samples: by augmentation (Table 1), and by noise (Figure 4)."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from advlib._engine.inference import logits
from advlib._engine.seeds import seeded
from advlib.experiments.jobs.attack import Attack, check_has_images, check_targeted
from advlib.experiments.jobs.common import Table, passes
from advlib.experiments.jobs.costs import FORWARD
from advlib.settings import Count, NonNegative
from advlib.sharpness import sharpness
from advlib.store import Cost, Result, Work
from advlib.training import Augmentation, augment


@dataclass(frozen=True)
class Invariance(Table):
    """How often an `attack`'s samples get their target, or their source's true label, under `augmentation` (Table 1).

    The columns named "augmented" are means over `draws` of it.
    """

    attack: Attack
    augmentation: Augmentation
    draws: Count
    version: ClassVar[int] = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_has_images(self.attack, self)
        check_targeted(self.attack, self)

    def compute(self, work: Work) -> Result:
        model, attack = work.get(self.attack.model), work.get(self.attack)
        sources = work.get(self.attack.data).images.cpu()

        def answers(images: torch.Tensor) -> torch.Tensor:
            return torch.stack([logits(model, augment(images, self.augmentation)).argmax(1) for _ in range(self.draws)])

        with seeded(self.attack.seed):
            adversarial = answers(attack["images"])
            clean = answers(sources)
        return {
            "target": (attack["prediction"] == attack["target"]).double(),
            "source": (attack["prediction"] == attack["label"]).double(),
            "augmented_target": (adversarial == attack["target"]).double().mean(0),
            "augmented_source": (adversarial == attack["label"]).double().mean(0),
            "clean_augmented_source": (clean == attack["label"]).double().mean(0),
        }

    def in_words(self) -> str:
        return f"invariance of {self.attack.in_words()}"

    def estimate_cost(self, device: torch.device) -> Cost | None:
        return passes(self.attack.model, self.attack.data, 2 * FORWARD * self.draws, device)


@dataclass(frozen=True)
class Sharpness(Table):
    """The loss around each sample of an `attack` (of its new class) and each clean image (of its true class).

    Its rise, and the drop of the margin, are means over `draws` random points within twice the `radius`.
    """

    attack: Attack
    radius: NonNegative
    draws: Count

    def __post_init__(self) -> None:
        super().__post_init__()
        check_has_images(self.attack, self)

    def compute(self, work: Work) -> Result:
        model, attack, clean = work.get(self.attack.model), work.get(self.attack), work.get(self.attack.data)
        settings = self.radius, self.draws, self.attack.seed
        around_clean = sharpness(model, clean.images, clean.labels, *settings)
        around_adversarial = sharpness(model, attack["images"], attack["prediction"], *settings)
        return around_adversarial | {f"clean_{name}": column for name, column in around_clean.items()}

    def in_words(self) -> str:
        return f"sharpness around {self.attack.in_words()}"

    def estimate_cost(self, device: torch.device) -> Cost | None:
        return passes(self.attack.model, self.attack.data, 2 * FORWARD * self.draws, device)
