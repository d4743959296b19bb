"""How long a job should take on this device, and how much of the disk. Rough: expect to be within a factor of two."""

import time
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch

from advlib.experiments.jobs import paper_a as a
from advlib.experiments.jobs import paper_b as b
from advlib.experiments.jobs.common import Data, Fit, Images, Moons, Predictions
from advlib.models import build_model
from advlib.store import Job
from advlib.training import Recipe, run_epochs

SIZES = {"digits": (1297, 500), "cifar10": (50_000, 10_000), "cifar100": (50_000, 10_000), "svhn": (73_257, 26_032)}
# What each kind of pass over an image costs, in training steps.
GRADIENT, FORWARD = 0.7, 0.35
# About how many gradients a search takes per image, where its options do not say.
SEARCH_GRADIENTS = {"auto": 20, "fgsm": 6, "pgd": 50, "bim": 50, "jsma": 40}


class Cost(NamedTuple):
    seconds: float
    bytes: float


def _shape(data: Data) -> tuple[int, int, int, int]:
    """From the data sets' official sizes, so that nothing has to be downloaded."""
    match data:
        case Images():
            train, test = SIZES[data.dataset]
            count = {"train": train, "fit": train - train // 5, "validation": train // 5, "test": test}[data.part]
            return min(count, data.limit or count), *((1, 16, 16) if data.dataset == "digits" else (3, 32, 32))
        case Moons():
            return data.count, 1, 1, 2
        case a.Relabelled():
            return _shape(data.attack.data)
    count, *image = _shape(next(each for each in data.inputs() if isinstance(each, Data)))
    return min(count, getattr(data, "limit", None) or count), *image  # type: ignore[return-value]


@cache
def measure(architecture: str, image: tuple[int, ...], device: torch.device) -> Cost:
    """The time that training takes per image, and the size of the weights."""
    model = build_model(architecture, channels=image[0], device=device)
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    count = 128 if device.type != "cpu" or size < 2**22 else 4
    images, labels = torch.zeros(count, *image), torch.zeros(count, dtype=torch.long)
    recipe = Recipe(epochs=12 if size < 2**22 else 3, learning_rate=1e-9)  # the best of many outlasts a busy moment
    times = [time.perf_counter() for _ in run_epochs(model, images, labels, recipe, 0)]
    return Cost(min(after - before for before, after in pairwise(times)) / count, size)


def estimate(job: Job, device: torch.device) -> Cost:
    def passes(model: Fit, data: Data, per_image: float, keeps_images: bool = False) -> Cost:
        count, *image = shape = _shape(data)
        seconds = count * per_image * measure(model.architecture, tuple(image), device).seconds
        return Cost(seconds, 4 * torch.Size(shape).numel() if keeps_images else 50 * count)

    match job:
        case Fit(recipe=recipe):
            per_epoch = 1 + bool(recipe.sam_radius) + (GRADIENT * recipe.adversary.steps if recipe.adversary else 0)
            weights = measure(job.architecture, _shape(job.data)[1:], device).bytes
            return Cost(passes(job, job.data, recipe.epochs * per_epoch).seconds, weights)
        case Predictions():
            return passes(job.model, job.data, FORWARD)
        case a.Attack():
            return passes(
                job.model,
                job.data,
                GRADIENT * job.steps * (1 + len(job.ensemble)) * (5 if job.changing else 1),
                job.goal != "untargeted",
            )
        case a.Composition():
            return passes(job.attack.model, job.attack.data, 4 * FORWARD * len(job.ensemble))
        case a.Invariance() | a.Sharpness():
            return passes(job.attack.model, job.attack.data, 2 * FORWARD * job.draws)
        case a.FeatureDistance():
            return passes(job.model, job.data, job.steps * (FORWARD + GRADIENT * len(job.ensemble)))
        case a.Matched() | b.AttackedOnce():
            return passes(job.model, job, GRADIENT * job.steps, keeps_images=True)
        case b.Distances():
            options = dict(job.options)
            gradients = SEARCH_GRADIENTS.get(job.method) or options["steps"] * options["searches"]
            return passes(job.model, job.data, GRADIENT * gradients)
        case b.FitDetector(recipe=recipe):
            steps = len(job.distances) * recipe.epochs * _shape(job.distances[0].data)[0] / recipe.batch_size
            return Cost(3e-4 * steps, 2**20)
        case b.ActiveTraining(samples=samples):
            tuning = passes(samples.model, samples, job.fraction * job.recipe.epochs).seconds
            return Cost(tuning + passes(samples.model, job.test, GRADIENT * samples.steps).seconds, 2**15)
        case Data():
            return Cost(0.5, torch.Size(_shape(job)).numel() * (1 if isinstance(job, Images) else 4))
    return Cost(0.05, 2**15)
