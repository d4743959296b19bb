"""Errors from a user's model, put into one sentence with the fix."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from advlib.errors import InputError

ANY_BATCH = "make it take any number of images"

# What torch, timm, torchvision and transformers say, and the fix. \1 stands for the number that they name.
FIXES = {
    r"Can't call numpy\(\)": "write that step with torch operations, since no gradient passes through NumPy",
    r"use_reentrant|Checkpointing is not compatible": "pass use_reentrant=False to its checkpoint calls",
    r"modified by an inplace operation": "replace its in-place operations, such as += or inplace=True",
    r"derivative for \S+ is not implemented": "replace that operation with one that has a gradient",
    r"Guard failed: \S+\.size\(\)\[0\]|Expected input at \S+\.shape\[0\]": (
        f"{ANY_BATCH}, by exporting it with dynamic_shapes=[{{0: torch.export.Dim.AUTO}}]"
    ),
    r"(?:doesn't match model \(|Wrong image \w+! Expected )(\d+)": (
        r"resize the images to \1 pixels, which advlib audit does for a folder of image files with --size \1"
    ),
}


@contextmanager
def explained(images: Tensor, otherwise: str | None = None) -> Iterator[None]:
    """An error with a known fix becomes an InputError. Any other does so only if there is a fix for it, `otherwise`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the user's own code
        fixes = [found.expand(fix) for pattern, fix in FIXES.items() if (found := re.search(pattern, str(error)))]
        if not fixes and not otherwise:
            raise
        cause = ": ".join([type(error).__name__, *str(error).strip().splitlines()[-1:]])
        if fixes:  # torch's own advice, in its later sentences, would lose the gradient
            cause = cause.partition(". ")[0]
        fix = fixes[0] if fixes else otherwise
        raise InputError(f"The model failed on images of shape {tuple(images.shape)} ({cause}); {fix}.") from error
