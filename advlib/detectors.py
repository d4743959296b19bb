"""Paper B's detectors of attackable and robust images: the deep one, and confidence and margin as its baselines."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from scipy.optimize import minimize_scalar
from torch import Tensor, nn

from advlib._engine.ensembles import check_members, ensemble_logits, mean_softmax
from advlib._engine.inference import features
from advlib._engine.seeds import mix_seeds, seeded, seeded_order
from advlib.attacks.losses import margin
from advlib.checks import as_tensor, check_images
from advlib.errors import InputError
from advlib.training import Recipe, run_epochs

PAPER_RECIPE = Recipe(
    epochs=200, batch_size=64, learning_rate=1e-3, weight_decay=1e-4, schedule="steps", milestones=(100, 150)
)
RATES = (0.1, 0.01, 0.001)  # among which a tuned detector chooses
PATIENCE = 20  # epochs without a lower held-out loss, after which a rate is given up
MAX_ALPHA = 20


def confidence(models: Sequence[nn.Module], images: Tensor) -> Tensor:
    """The top entry of the `models`' mean softmax on `images`: conf-u for the seen models, conf-s for the target."""
    return mean_softmax(ensemble_logits(check_members(models, "models"), images)).amax(1)


def mean_margin(outputs: Sequence[Tensor]) -> Tensor:
    """The lead of the top logit, averaged over the models' `outputs`: a free baseline that the paper lacks."""
    return torch.stack([margin(output, output.argmax(1)) for output in outputs]).mean(0)


def calibration_split(count: int, seed: int) -> tuple[Tensor, Tensor]:
    """The rows that train a detector, and the fifth that is kept to tune it and to fit α."""
    order = seeded_order(count, seed)
    return order[count // 5 :], order[: count // 5]


class _Head(nn.Sequential):
    """Eq 9. Its logit is paired with a zero, so cross-entropy on the pair is the binary one."""

    def __init__(self, width: int) -> None:
        super().__init__(nn.Linear(width, width), nn.Sigmoid(), nn.Linear(width, 1))

    def forward(self, encodings: Tensor) -> Tensor:
        return F.pad(super().forward(encodings), (1, 0))


def _tuned(start: _Head, encodings: Tensor, labels: Tensor, recipes: Sequence[Recipe], seed: int) -> _Head:
    """Train copies of `start` on standardised features, and keep the epoch and recipe of the least held-out loss."""
    training, held_out = calibration_split(len(labels), seed)
    spread, centre = torch.std_mean(encodings[training], 0)
    spread = spread.clamp_min(spread.mean() / 10 + 1e-12)  # a feature that hardly ever varies is not blown up
    inputs, labels = (encodings - centre) / spread, labels.to(encodings.device)

    best, least = start, torch.inf
    for recipe in recipes:
        head, losses = copy.deepcopy(start), []
        for _ in run_epochs(head, inputs[training], labels[training], recipe, seed):
            losses.append(F.cross_entropy(head(inputs[held_out]), labels[held_out]).item())
            if losses[-1] < least:
                best, least = copy.deepcopy(head), losses[-1]
            if min(losses) < min(losses[-PATIENCE:]):
                break

    weight, bias = best[0].parameters()
    with torch.no_grad():  # the first layer takes over the standardising, so the head reads raw features as in Eq 9
        weight.div_(spread)
        bias.sub_(weight @ centre)
    return best


class Detector:
    """A small network on the features of each of the seen `models`, averaged (Eq 10) and raised to α (Eq 11)."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self.models = check_members(models, "models")
        self.heads = nn.ModuleList()
        self.alpha = 1.0

    @torch.inference_mode(False)
    def fit(self, images: Tensor, flags: Tensor, *, seed: int = 0, tune: bool = True, **recipe: Any) -> Self:
        """Learn from `images`, where `flags[k, n]` says whether image n is attackable (or robust) for model k.

        `seed` fixes the split and the training, and other keywords change the paper's `Recipe`. That recipe underfits,
        so with `tune` the features are standardised, and a held-out fifth of the images chooses the epoch and, unless
        `learning_rate` is given, the rate. `tune=False` follows the recipe as it is.
        """
        settings = PAPER_RECIPE.changed(**recipe)
        tried = [settings] if "learning_rate" in recipe else [settings.changed(learning_rate=rate) for rate in RATES]
        images, flags = check_images(images), as_tensor(flags, "flags").cpu()
        if flags.shape != (len(self.models), len(images)) or not ((flags == 0) | (flags == 1)).all():
            raise InputError(
                f"flags must be booleans of shape ({len(self.models)}, {len(images)}), one row per model, "
                f"not {flags.dtype} of shape {tuple(flags.shape)}; pass, for example, distances < threshold."
            )
        if len(images) < 5:
            raise InputError(f"A detector cannot learn from {len(images)} images; pass at least 5.")
        training, held_out = calibration_split(len(images), seed)
        heads = nn.ModuleList()
        for index, (model, labels) in enumerate(zip(self.models, flags.long(), strict=True)):
            encodings = features(model, images).float()
            with seeded(mix_seeds(seed, index)):
                head = _Head(encodings.shape[1]).to(encodings.device)
            if tune:
                head = _tuned(head, encodings, labels, tried, seed)
            else:
                for _ in run_epochs(head, encodings[training], labels[training], settings, seed):
                    pass
            heads.append(head)
        self.heads = heads.cpu()
        self.alpha = _fit_alpha(self.mean_probability(images[held_out]), flags.bool().all(0)[held_out])
        return self

    def _fitted_heads(self) -> nn.ModuleList:
        if not self.heads:
            raise InputError("This detector has not been fitted; call fit first.")
        return self.heads

    @torch.no_grad()
    def mean_probability(self, images: Tensor) -> Tensor:
        """Eq 10, in float64 on the CPU."""
        pairs = zip(self.models, self._fitted_heads(), strict=True)
        outputs = [head(features(model, images).cpu().float())[:, 1] for model, head in pairs]
        return torch.stack(outputs).double().sigmoid().mean(0)

    def score(self, images: Tensor) -> Tensor:
        """Eq 11: the probability that each image is flagged for every model. It needs no attack and no target."""
        return self.mean_probability(images) ** self.alpha

    def state(self) -> dict[str, Tensor]:
        """The fitted weights and α."""
        alpha = torch.tensor(self.alpha, dtype=torch.float64)
        return {**self._fitted_heads().state_dict(), "alpha": alpha}

    @classmethod
    def from_state(cls, state: dict[str, Tensor], models: Sequence[nn.Module]) -> Self:
        """The detector with this `state` on these `models`."""
        detector = cls(models)
        detector.alpha = state["alpha"].item()
        with torch.device("meta"):
            detector.heads.extend(_Head(len(state[f"{index}.0.bias"])) for index in range(len(detector.models)))
        detector.heads.load_state_dict({name: state[name] for name in detector.heads.state_dict()}, assign=True)
        return detector

    def save(self, path: str | Path) -> None:
        """Write a safetensors file. The seen models are not in it: `load` takes them and checks that they match."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        save_file({**self.state(), "models": _fingerprints(self.models)}, path)

    @classmethod
    def load(cls, path: str | Path, models: Sequence[nn.Module]) -> Self:
        """Read what `save` wrote to `path`. `models` are the same seen models, in the same order."""
        try:
            state, actual = load_file(path), _fingerprints(check_members(models, "models"))
            if state["models"].shape != actual.shape or not torch.allclose(state["models"], actual, rtol=1e-7):
                raise InputError("The detector was fitted on other models; pass the same ones, in the same order.")
            return cls.from_state(state, models)
        except (OSError, SafetensorError, KeyError) as error:
            raise InputError(f"{path} holds no detector ({error}); pass a file that Detector.save wrote.") from error


def _fingerprints(models: Sequence[nn.Module]) -> Tensor:
    """The summed norms of each model's weights and statistics, which survive a change of device or layout."""
    states = ([each for each in model.state_dict().values() if each.is_floating_point()] for model in models)
    return torch.stack(
        [torch.stack([each.cpu().double().nan_to_num(0, 0, 0).norm() for each in state]).sum() for state in states]
    )


def _fit_alpha(probabilities: Tensor, universal: Tensor) -> float:
    """The α ≥ 1 under which the seen models' universal labels are most likely."""
    labels = universal.double()

    def loss(alpha: float) -> float:
        return F.binary_cross_entropy(probabilities**alpha, labels).item()

    return float(minimize_scalar(loss, bounds=(1, MAX_ALPHA), method="bounded").x)
