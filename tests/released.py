"""What advlib/store/released.json should hold for the code as it is. `make confirm` writes it."""

import json
from dataclasses import MISSING, fields

from advlib.data import DATASETS, SOURCES
from advlib.experiments import jobs
from advlib.models import ARCHITECTURES
from advlib.store import keys
from advlib.store.fingerprint import fingerprint, methods_fingerprint
from advlib.training import Adversary, Augmentation, Recipe

KINDS = [kind for kind in map(vars(jobs).get, jobs.__all__) if "__dataclass_fields__" in vars(kind)]
SETTINGS = [Recipe, Adversary, Augmentation]


def code_digests():
    tables = {jobs.Images: [SOURCES], jobs.Fit: [ARCHITECTURES]}
    digests = {kind.__name__: methods_fingerprint(kind, [keys.CHUNK], tables.get(kind, [])) for kind in KINDS}
    digests |= {kind.__name__: methods_fingerprint(kind) for kind in SETTINGS}
    digests |= {name: fingerprint(SOURCES.get(name)) for name in DATASETS}
    return digests | {name: fingerprint(builder) for name, builder in ARCHITECTURES.items()}


def optional_settings():
    names = {kind.__name__: [field.name for field in fields(kind) if field.default is not MISSING] for kind in KINDS}
    return names | {kind.__name__: list(kind.model_fields) for kind in SETTINGS}


if __name__ == "__main__":
    keys.RELEASED.write_text(json.dumps(keys.released() | {"code": code_digests()}, indent=2) + "\n")
