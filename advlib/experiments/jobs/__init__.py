"""The kinds of job that the papers need. `help` on each one gives its fields and its result."""

from advlib.experiments.jobs.active_training import ActiveTraining, AttackedOnce, ChosenRecipe, Ranking
from advlib.experiments.jobs.attack import Attack, Outcome
from advlib.experiments.jobs.common import Data, Network, Table
from advlib.experiments.jobs.composition import Calibration, Composition, FeatureDistance
from advlib.experiments.jobs.confidence import Controls
from advlib.experiments.jobs.derived_sets import Matched, Relabelled, Resemblance
from advlib.experiments.jobs.detection import Distances, FitDetector, Scores, Threshold
from advlib.experiments.jobs.images import Images, Moons
from advlib.experiments.jobs.networks import Fit, Predictions
from advlib.experiments.jobs.own import FitOwn, Given, OwnDistances, OwnImages
from advlib.experiments.jobs.robustness import Robustness
from advlib.experiments.jobs.stability import Invariance, Sharpness

__all__ = [
    "ActiveTraining",
    "Attack",
    "AttackedOnce",
    "Calibration",
    "ChosenRecipe",
    "Composition",
    "Controls",
    "Data",
    "Distances",
    "FeatureDistance",
    "Fit",
    "FitDetector",
    "FitOwn",
    "Given",
    "Images",
    "Invariance",
    "Matched",
    "Moons",
    "Network",
    "Outcome",
    "OwnDistances",
    "OwnImages",
    "Predictions",
    "Ranking",
    "Relabelled",
    "Resemblance",
    "Robustness",
    "Scores",
    "Sharpness",
    "Table",
    "Threshold",
]
