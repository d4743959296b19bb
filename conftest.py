"""Every test run, notebooks included, starts from an empty store on the CPU and makes no request."""

import os
import tempfile


def pytest_configure(config):
    scratch = tempfile.TemporaryDirectory(prefix="advlib-tests-")
    config.add_cleanup(scratch.cleanup)
    os.environ.update(
        ADVLIB_CACHE=f"{scratch.name}/store",
        ADVLIB_DATA=f"{scratch.name}/data",
        ADVLIB_DEVICE="cpu",
        HF_HUB_CACHE=f"{scratch.name}/hub",
        HF_HUB_OFFLINE="1",
    )
