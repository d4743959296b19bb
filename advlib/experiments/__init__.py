"""What a notebook builds its experiment from: profiles, jobs, claims and the published numbers.

Names load on first use, so that `advlib init` starts without torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
