"""From the data set and the networks that a profile names to their jobs."""

from collections.abc import Sequence
from pathlib import Path

from advlib._engine.seeds import mix_seeds
from advlib.data import DATASETS
from advlib.errors import InputError
from advlib.experiments.jobs import (
    Data,
    Fit,
    FitOwn,
    Given,
    Images,
    Network,
    OwnImages,
)
from advlib.experiments.jobs.costs import Shape
from advlib.experiments.jobs.images import Part, split_of
from advlib.experiments.jobs.own import CHECKED_IMAGES, content_digest, open_for
from advlib.experiments.profiles import Profile
from advlib.models import ARCHITECTURES
from advlib.models.own import ModelName
from advlib.training import Recipe


class NetworksLacking(InputError):
    """The profile has no such networks. `advlib run` skips the notebook that asks for them."""


def others(networks: Sequence[Network], index: int) -> tuple[Network, ...]:
    """All the `networks` but the one at `index`: its ensemble."""
    return tuple(network for position, network in enumerate(networks) if position != index)


def _resizing_model(profile: Profile) -> str | None:
    """All the networks see the same images. The first hub model resizes a folder's, unless the profile gives a size."""
    if profile.image_size or not Path(profile.dataset).is_dir():
        return None
    a, b = profile.a, profile.b
    texts = [text for group in a.networks.values() for text in group] or [a.architecture or ""]
    names = map(ModelName.parse, [*texts, *b.seen, b.target])
    return next((name.design for name in names if name.is_on_a_hub), None)


class Setup:
    """What both papers take from a `profile`. `held_out` is the whole test set."""

    def __init__(self, profile: Profile) -> None:
        self._profile, self._seed = profile, profile.seed
        self._own: dict[str, tuple[str, Shape]] = {}  # each split's digest and size, for a user's data set
        if profile.dataset not in DATASETS:
            self._hub_model = _resizing_model(profile)
            dataset = open_for(Path(profile.dataset), profile.image_size, profile.image_channels, self._hub_model)
            for name, split in {"train": dataset.train, "test": dataset.test}.items():
                shape = Shape(len(split.labels), split.image_shape, len(dataset.classes))
                self._own[name] = content_digest(dataset, name), shape
        self.held_out = self.images("test")

    def images(self, part: Part, limit: int | None = None) -> Data:
        """The first `limit` images of a `part` of the profile's data set, as in `Images`."""
        profile = self._profile
        if not self._own:
            return Images(profile.dataset, part, limit)
        content, whole = self._own[split_of(part)]
        return OwnImages(
            Path(profile.dataset),
            part,
            limit,
            side=profile.image_size,
            channels=profile.image_channels,
            resized_for=self._hub_model,
            content=content,
            whole=whole,
        )

    def _given(self, text: str) -> Given:
        name = ModelName.parse(text)
        return Given(name.loaded_design(), name.weights, self.images("train", CHECKED_IMAGES))

    def _fit(self, text: str, data: Data, recipe: Recipe, seed: int, pretrained: bool = False) -> Fit:
        if text in ARCHITECTURES:
            return Fit(data, text, recipe, seed, pretrained)
        return FitOwn(data, ModelName.parse(text).loaded_design(), recipe, seed)

    def attack_seed(self, index: int) -> int:
        """The seed of the targets and random starts of the attacked network, or the repeat, at `index`."""
        return mix_seeds(self._seed, index)
