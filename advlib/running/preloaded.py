"""What workers and kernels would each spend seconds on importing. See `processes`."""

# ruff: noqa: E402, F401
import gc

gc.disable()  # there is no garbage to find among all the objects that follow

import ipykernel.kernelapp
import sklearn.datasets
import torch._dynamo  # every optimiser imports it

import advlib.display.explorers
import advlib.experiments.setup_a
import advlib.experiments.setup_b
import advlib.running.notebook
import advlib.store.workers
import advlib.tables

gc.freeze()  # or each fork's collector would copy all these pages
gc.enable()
