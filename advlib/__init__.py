"""Bugs, features and attackability of adversarial samples.

Where the two papers are:

    js_delta.py        paper A's metric, JS_Δ (Eq 4)
    sharpness.py       its loss surfaces (Figure 4)
    attackability.py   paper B's labels (Eq 12 to 15)
    detectors.py       its detectors (Eq 9 to 11)
    attacks/           the attacks of both, with paper A's Eq 3 and 6 and paper B's Eq 5
    training/          standard training, SAM (paper A's Eq 5) and adversarial training

The experiments are in the notebooks. The public names are listed in `__init__.pyi`, and load on first use, so that the
command line starts without torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
