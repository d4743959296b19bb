"""Paper B's jobs: minimum distances, and the thresholds and detectors that are made from them."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import BeforeValidator, Field

from advlib._engine.ensembles import ensemble_logits, mean_softmax
from advlib._engine.seeds import mix_seeds
from advlib._engine.user_code import accepted
from advlib.attackability import flags, quantile_threshold
from advlib.attacks.min_perturbation import min_perturbation
from advlib.attacks.penalty import carlini_wagner, lbfgs
from advlib.attacks.saliency import jsma
from advlib.detectors import Detector, confidence, mean_margin
from advlib.errors import InputError
from advlib.experiments.jobs.common import Data, Network, Table, passes
from advlib.experiments.jobs.costs import FORWARD, GRADIENT, SEARCH_GRADIENTS, TRIFLE
from advlib.settings import Positive, Proportion
from advlib.store import Cost, Job, Result, Work
from advlib.training import Recipe

OWN_NORM_ATTACKS: dict[str, Any] = {"carlini_wagner": carlini_wagner, "lbfgs": lbfgs, "jsma": jsma}
Method = Literal["auto", "fgsm", "pgd", "bim", "carlini_wagner", "lbfgs", "jsma"]
Options = Annotated[
    tuple[tuple[str, Any], ...],
    BeforeValidator(lambda given: tuple(given.items()) if isinstance(given, dict) else given),
]


@dataclass(frozen=True)
class Distances(Table):
    """The "distance" at which the `model`'s prediction changes for each image of `data` (Eq 5), or infinity.

    `method` is one of `min_perturbation`'s, or the name of another attack. `options` are its keywords, as a dict.
    """

    model: Network
    data: Data
    method: Method
    options: Options

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, _ in self.options:
            if not accepted(self._attack, [name]):
                raise InputError(f"The attack {self.method} has no option {name!r}; docs/api.md lists those it has.")

    @property
    def _attack(self) -> Any:
        return OWN_NORM_ATTACKS.get(self.method, partial(min_perturbation, method=self.method))

    def compute(self, work: Work) -> Result:
        model, images, options = work.get(self.model), work.get(self.data).images, dict(self.options)

        def search(span: slice) -> Result:
            seed = {"seed": mix_seeds(int(options["seed"]), span.start)} if "seed" in options else {}
            return {"distance": self._attack(model, images[span], **options | seed).distance}

        return work.in_chunks(len(images), search)

    def key_fields(self) -> dict[str, Any]:
        """Only "auto" has changed its results since the first release, so it has a version of its own in each norm."""
        if self.method != "auto":
            return super().key_fields()
        return super().key_fields() | {"search": 5 if dict(self.options).get("norm") == "l2" else 4}

    def in_words(self) -> str:
        return f"{self.method} distances of {self.data.in_words()} for {self.model.in_words()}"

    def estimate_cost(self, device: torch.device) -> Cost | None:
        options = dict(self.options)
        gradients = SEARCH_GRADIENTS.get(self.method) or options.get("steps", 50) * options.get("searches", 5)
        return passes(self.model, self.data, GRADIENT * gradients, device)


def _stacked(work: Work, distances: tuple[Distances, ...]) -> torch.Tensor:
    return torch.stack([torch.tensor(work.get(each).distance.to_numpy()) for each in distances])


@dataclass(frozen=True)
class Threshold(Job):
    """ε_a or ε_r, as a number: a fixed `eps`, or else a `quantile` of the pooled `distances`, up to the `ceiling`."""

    eps: Positive | None = None
    quantile: Proportion = 0.5
    distances: tuple[Distances, ...] = ()
    ceiling: Positive = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.eps is None) == (not self.distances):
            raise InputError("A Threshold is a fixed eps or a quantile of distances; give exactly one of the two.")

    def compute(self, work: Work) -> Result:
        return {"eps": self.eps or quantile_threshold(_stacked(work, self.distances), self.quantile, self.ceiling)}

    def open(self, result: Result, work: Work) -> float:
        return result["eps"]

    def in_words(self) -> str:
        if self.eps:
            return f"a threshold of {self.eps:.4g}"
        return f"the {self.quantile:.0%} point of {len(self.distances)} networks' {self.distances[0].method} distances"

    def estimate_cost(self, device: torch.device) -> Cost | None:
        return TRIFLE


@dataclass(frozen=True)
class FitDetector(Job):
    """A `Detector` of images of one `kind`, trained by `recipe` from `seed`.

    It reads the networks behind the `distances`, and learns from their images, labelled at the `threshold`.
    With `tune`, held-out images choose its rate and its epoch, as in `Detector.fit`.
    """

    distances: Annotated[tuple[Distances, ...], Field(min_length=1)]
    kind: Literal["attackable", "robust"]
    threshold: Threshold
    recipe: Recipe
    seed: int
    tune: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(each.data != self.distances[0].data for each in self.distances):
            raise InputError("A detector's distances are of different images; measure the same ones on every network.")

    def compute(self, work: Work) -> Result:
        labels = flags(_stacked(work, self.distances), self.kind, work.get(self.threshold))
        detector = Detector([work.get(each.model) for each in self.distances])
        images = work.get(self.distances[0].data).images
        recipe = dict(self.recipe)
        if self.tune:
            del recipe["learning_rate"]
        return detector.fit(images, labels, seed=self.seed, tune=self.tune, **recipe).state()

    def open(self, result: Result, work: Work) -> Detector:
        return Detector.from_state(result, [work.get(each.model) for each in self.distances])

    def in_words(self) -> str:
        labels = f"{len(self.distances)} networks' {self.distances[0].method} labels"
        return f"a {'tuned' if self.tune else 'fixed-recipe'} detector of {self.kind} images, from {labels}"

    def estimate_cost(self, device: torch.device) -> Cost | None:
        shape = self.distances[0].data.estimate_shape()
        if shape is None:
            return None
        steps = len(self.distances) * self.recipe.epochs * shape.images / self.recipe.batch_size
        return Cost(3e-4 * steps, 2**20)


@dataclass(frozen=True)
class Scores(Table):
    """Scores for `data`: "deep" from the `detector`, "conf-u" and "margin" from its networks, and "conf-s" from the
    `target`. A second detector, trained by the `fixed` recipe, gives "deep-fixed".

    Higher means more likely to be of the detector's kind.
    """

    detector: FitDetector
    target: Network
    data: Data
    fixed: FitDetector | None = None
    version: ClassVar[int] = 2

    def compute(self, work: Work) -> Result:
        detector, images = work.get(self.detector), work.get(self.data).images
        sign = -1 if self.detector.kind == "attackable" else 1
        outputs = ensemble_logits(detector.models, images)
        scores = {
            "conf-s": sign * confidence([work.get(self.target)], images),
            "conf-u": sign * mean_softmax(outputs).amax(1),
            "margin": sign * mean_margin(outputs),
            "deep": detector.score(images),
        }
        if self.fixed:
            scores["deep-fixed"] = work.get(self.fixed).score(images)
        return scores

    def in_words(self) -> str:
        return f"scores of {self.data.in_words()} by {self.detector.in_words()}"

    def estimate_cost(self, device: torch.device) -> Cost | None:
        return passes(self.target, self.data, FORWARD * (1 + 3 * len(self.detector.distances)), device)
