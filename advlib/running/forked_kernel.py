"""A Jupyter kernel that is a fork of the process which has imported the libraries."""

import atexit
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from advlib.running.processes import CONTEXT, Parent


class ForkedKernel:
    """As much of `subprocess.Popen` as jupyter_client uses."""

    stdin = stdout = stderr = None

    def __init__(self, arguments: list[str], folder: Path, threads: int | None, parent: Parent) -> None:
        self._process = CONTEXT.Process(target=_serve, args=(arguments, folder, threads, parent))
        self._process.start()

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self) -> int | None:
        self._process.join()
        return self.poll()

    def send_signal(self, number: int) -> None:
        """To the kernel and all that it has started."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


def _serve(arguments: list[str], folder: Path, threads: int | None, parent: Parent) -> None:
    import matplotlib
    import torch
    from ipykernel.kernelapp import IPKernelApp
    from threadpoolctl import threadpool_limits

    os.setsid()  # so that Ctrl-C reaches the run alone
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    parent.follow()
    os.chdir(folder)
    # The libraries read these from the environment, but have been imported already.
    matplotlib.rcParams["backend"] = "module://matplotlib_inline.backend_inline"
    if threads:
        threadpool_limits(threads)
        torch.set_num_threads(threads)
    sys.argv = ["ipykernel_launcher", *arguments]
    IPKernelApp.launch_instance(arguments)
    atexit._run_exitfuncs()  # a fork skips them, and the files that a notebook left open would lose their ends
