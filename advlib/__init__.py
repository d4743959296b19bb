"""Bugs, features and attackability of adversarial samples.

The public names are listed in `__init__.pyi`. They load on first use, so that the command line starts without torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
