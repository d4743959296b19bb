"""Training: recipes, augmentation, and one loop for plain SGD, SAM and adversarial training."""

from advlib.training.augmentation import Augmentation, augment
from advlib.training.loop import run_epochs, train
from advlib.training.recipe import Adversary, Recipe

__all__ = ["Adversary", "Augmentation", "Recipe", "augment", "run_epochs", "train"]
