"""Training throughput: against a float32 torchvision loop, or for each of the papers' architectures."""

import argparse
import os
from functools import partial

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms import v2

import advlib
from advlib._engine import acceleration
from advlib.training import Recipe
from benchmarks.common import DEVICE, race, record, timed

AUGMENTATION = {"shift": 4, "flip": True, "degrees": 2, "jitter": 0.25}
KINDS = {"plain": {}, "SAM": {"sam_radius": 0.3}, "adversarial": {"adversary": {"steps": 7}}}
PAPER_ARCHITECTURES = ["resnet18", "resnet50", "vgg19", "resnext29", "densenet121", "densenet190", "wrn28"]


class Augmented(torch.utils.data.TensorDataset):
    transform = v2.Compose(
        [v2.RandomCrop(32, 4), v2.RandomHorizontalFlip(), v2.RandomRotation(2), v2.ColorJitter(0.25, 0.25, 0.25)]
    )

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        image, label = super().__getitem__(row)
        return self.transform(image), label


def textbook_loop(model: nn.Module, images: Tensor, labels: Tensor, **settings: object) -> nn.Module:
    """The same recipe as people usually write it."""
    recipe, model = Recipe.parse(settings), model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    loader = torch.utils.data.DataLoader(
        Augmented(images.cpu(), labels.cpu()), recipe.batch_size, shuffle=True, num_workers=os.cpu_count() or 1,
        persistent_workers=True, pin_memory=DEVICE.type == "cuda",
    )  # fmt: skip
    optimiser = torch.optim.SGD(model.parameters(), 0.1, recipe.momentum, weight_decay=recipe.weight_decay)
    for epoch in range(recipe.epochs):
        for index, batch in enumerate(loader):
            x, y = (each.to(DEVICE, non_blocking=True) for each in batch)
            optimiser.param_groups[0]["lr"] = recipe.rate(epoch + (index + 0.5) / len(loader))
            if adversary := recipe.adversary:
                model.eval()
                clean, x = x, (x + torch.empty_like(x).uniform_(-adversary.eps, adversary.eps)).clamp(0, 1)
                for _ in range(adversary.steps):
                    (gradient,) = torch.autograd.grad(F.cross_entropy(model(x.requires_grad_()), y), x)
                    x = x.detach() + adversary.eps * adversary.relative_step * gradient.sign()
                    x = x.clamp(clean - adversary.eps, clean + adversary.eps).clamp(0, 1)
            model.train().zero_grad()
            F.cross_entropy(model(x), y).backward()
            if recipe.sam_radius:
                scale = recipe.sam_radius / nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
                climbs = [(weight, weight.grad * scale) for weight in model.parameters()]
                for weight, climb in climbs:
                    weight.data += climb
                model.zero_grad()
                F.cross_entropy(model(x), y).backward()
                for weight, climb in climbs:
                    weight.data -= climb
            optimiser.step()
    return model


def fit(loop: object, architecture: str, images: Tensor, labels: Tensor, **recipe: object) -> nn.Module:
    return loop(advlib.build_model(architecture), images, labels, augmentation=AUGMENTATION, **recipe)  # type: ignore[operator]


if __name__ == "__main__":
    on_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--throughput", action="store_true", help="time the papers' architectures instead")
    parser.add_argument("--architecture", default="resnet18" if on_gpu else "small_plain")
    parser.add_argument("--images", type=int, default=25_600 if on_gpu else 6400)
    arguments = parser.parse_args()
    data = [each[: arguments.images] for each in advlib.load_dataset("cifar10", "train")]
    test_images, test_labels = advlib.load_dataset("cifar10", "test")
    acceleration.COMPILE_AFTER = 0  # as in a long run; the first of the timed runs pays for it

    rows = []
    if arguments.throughput:
        data = [each[: 5120 if on_gpu else 16] for each in data]
        for name in PAPER_ARCHITECTURES:
            seconds = timed(partial(fit, advlib.train, name, *data, epochs=1))
            rows.append({"architecture": name, "images_per_second": len(data[0]) / seconds})
        record("throughput", pd.DataFrame(rows))
    else:
        for kind, recipe in KINDS.items():
            loops = {"advlib": advlib.train, "torchvision": textbook_loop}
            given = arguments.architecture, *data
            field = {name: partial(fit, loop, *given, epochs=2, **recipe) for name, loop in loops.items()}
            for name, (seconds, model) in race(field).items():
                accuracy = (advlib.logits(model, test_images).argmax(1) == test_labels).float().mean().item()
                rows.append({"training": kind, "loop": name, "seconds": seconds, "accuracy": 100 * accuracy})
        record("training", pd.DataFrame(rows))
