"""Randomness that can be repeated."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def mix_seeds(*parts: int) -> int:
    """One seed from several numbers, so that (0, 1) and (1, 0) give unrelated streams."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0])


def generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(int(seed))


def seeded_order(count: int, seed: int) -> torch.Tensor:
    return torch.randperm(count, generator=generator(seed))


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators inside the block, and put them back afterwards. A user's code may use any of them."""
    accelerators = [device] if device and device.type != "cpu" else []
    with torch.random.fork_rng(accelerators, device_type=accelerators[0].type if accelerators else "cuda"):
        torch.default_generator.manual_seed(int(seed))
        for accelerator in accelerators:
            state = torch.Generator(accelerator).manual_seed(seed).get_state()
            torch.get_device_module(accelerator).set_rng_state(state, accelerator)
        python_state, numpy_state = random.getstate(), np.random.get_state()
        random.seed(int(seed))
        np.random.seed(int(seed) % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
