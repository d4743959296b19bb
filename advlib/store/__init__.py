"""The store: every costly result is computed once, from a job, and kept as one safetensors file.

Names load on first use, so that `advlib cache` starts without torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
