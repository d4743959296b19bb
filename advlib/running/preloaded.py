"""What workers and kernels would each spend seconds on importing. See `processes`."""

import gc

import ipykernel.kernelapp  # noqa: F401
import sklearn.datasets  # noqa: F401
import torch._dynamo  # noqa: F401  (every optimiser imports it)

import advlib.display.explorers
import advlib.experiments.setup_a
import advlib.experiments.setup_b
import advlib.running.notebook
import advlib.store.workers
import advlib.tables  # noqa: F401

gc.freeze()  # or each fork's collector would copy all these pages
