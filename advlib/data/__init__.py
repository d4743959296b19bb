"""Images: the built-in data sets, and users' own files."""

from advlib.data.datasets import (
    DATASETS,
    SOURCES,
    Split,
    as_floats,
    check_dataset,
    data_root,
    load_dataset,
    locate,
    mended_names,
    read_split,
)

__all__ = [
    "DATASETS",
    "SOURCES",
    "Split",
    "as_floats",
    "check_dataset",
    "data_root",
    "load_dataset",
    "locate",
    "mended_names",
    "read_split",
]
