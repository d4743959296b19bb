"""Jobs that show how far JS_Δ depends on the ensemble's confidence, which paper A does not examine."""

from dataclasses import dataclass
from typing import Annotated

import pandas as pd
import torch
from pydantic import Field

from advlib._engine.ensembles import ensemble_logits, mean_softmax
from advlib._engine.seeds import generator, mix_seeds
from advlib.attacks.descent import length, per_image, steepest
from advlib.experiments.jobs.common import Data, Table, passes
from advlib.experiments.jobs.composition import Calibration, Composition
from advlib.experiments.jobs.costs import FORWARD
from advlib.js_delta import ClassDistances, js_distance, rows_by_class
from advlib.settings import Positive
from advlib.store import Cost, Result, Work

TEMPERATURES = (1 / 4, 1 / 2, 1.0, 2.0, 4.0)


@dataclass(frozen=True)
class Controls(Table):
    """The samples of a `composition`, judged at each of the `temperatures` and at that of the `matched` calibration.

    Each image has a row for each "temperature", and "matched" marks the last. Beside "js_delta" stand its numerator,
    "moved", and the same under random noise as large as the sample's perturbation, "moved_by_noise". "confidence" is
    the ensemble's on the clean image, and "kept" says whether it answers the source class for the sample.

    `within` is a part of the data that starts with the attacked images. Those past its end are left out.
    """

    composition: Composition
    matched: Calibration
    temperatures: Annotated[tuple[Positive, ...], Field(min_length=1)] = TEMPERATURES
    within: Data | None = None

    def compute(self, work: Work) -> Result:
        made, members = self.composition.attack, [work.get(each) for each in self.composition.ensemble]
        count = len(work.get(self.within).labels) if self.within else None
        attack = {name: column[:count] for name, column in work.get(made).items()}
        clean = work.get(made.data).images[:count].cpu()
        source, changed = attack["source"], attack["source"] != attack["prediction"]
        direction = steepest(torch.randn(clean.shape, generator=generator(mix_seeds(made.seed, 1))), made.norm)
        noisy = (clean + per_image(length(attack["images"] - clean, made.norm)) * direction).clamp(0, 1)

        outputs = [ensemble_logits(members, images) for images in (clean, attack["images"], noisy)]
        images, labels, _ = work.get(self.composition.reference)
        by_class = {label: ensemble_logits(members, images[rows]) for label, rows in rows_by_class(labels).items()}

        parts = []
        for index, temperature in enumerate([*self.temperatures, work.get(self.matched)["temperature"]]):
            before, after, under_noise = (mean_softmax(each, temperature) for each in outputs)
            distances = ClassDistances({label: mean_softmax(each, temperature) for label, each in by_class.items()})
            rho = torch.full(changed.shape, torch.nan, dtype=torch.float64)
            rho[changed] = distances.between(source[changed], attack["prediction"][changed])
            moved = js_distance(before, after)
            parts.append(
                {
                    "row": torch.arange(len(clean)),
                    "temperature": torch.full_like(rho, temperature),
                    "matched": torch.full_like(changed, index == len(self.temperatures)),
                    "confidence": before.amax(1),
                    "js_delta": moved / rho,
                    "kept": after.argmax(1) == source,
                    "moved": moved,
                    "moved_by_noise": js_distance(before, under_noise),
                }
            )
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def open(self, result: Result, work: Work) -> pd.DataFrame:
        return (
            super().open(result, work).set_index("row").rename_axis("image").assign(norm=self.composition.attack.norm)
        )

    def in_words(self) -> str:
        return f"controls for {self.composition.in_words()}"

    def estimate_cost(self, device: torch.device) -> Cost | None:
        attack = self.composition.attack
        return passes(attack.model, attack.data, 6 * FORWARD * len(self.composition.ensemble), device)
