"""The processes that a run starts on this machine. This module needs no torch, so it can start them early.

Importing the libraries takes longer than most notebooks do. So on Linux one process imports them, and every worker and
kernel is a fork of it. Elsewhere forking is unsafe, and each imports them anew.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, chdir, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import forkserver, resource_tracker
from pathlib import Path
from typing import Any

CAN_FORK = sys.platform == "linux"
CONTEXT: Any = multiprocessing.get_context("forkserver" if CAN_FORK else "spawn")


def start_importing() -> None:
    if CAN_FORK:
        CONTEXT.set_forkserver_preload(["advlib.running.preloaded"])
        # It imports from the current folder, which should have this advlib, and must not hear Ctrl-C meanwhile.
        resource_tracker.ensure_running()
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            with chdir(Path(__file__).parents[2]):
                forkserver.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


@dataclass(frozen=True)
class Parent:
    """What a new process takes over from the run. A fork would have its original's environment and random state."""

    line: Any  # one end of a pipe
    environment: dict[str, str]
    search_path: list[str]

    def follow(self) -> None:
        """The first thing that a new process does. It ends when the line is closed."""
        os.environ.clear()
        os.environ.update(self.environment)
        sys.path[:] = self.search_path
        multiprocessing.set_start_method(None, force=True)  # the usual one, for the user's own code
        import numpy as np
        import torch

        np.random.seed()
        torch.default_generator.seed()
        self.at_the_end(_die)

    def at_the_end(self, action: Callable[[], object]) -> None:
        """Take the `action`, in a thread of its own, once the line is closed."""

        def wait() -> None:
            with suppress(OSError):
                self.line.poll(None)
            action()

        threading.Thread(target=wait, daemon=True).start()


def _die() -> None:
    if CAN_FORK and os.getpgrp() == os.getpid():  # a kernel, which takes along what its notebook has started
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


@contextmanager
def as_parent() -> Iterator[Parent]:
    """The processes that follow it end when the block does, or when this process is killed."""
    start_importing()
    theirs, ours = CONTEXT.Pipe(duplex=False)
    with theirs, ours:
        yield Parent(theirs, dict(os.environ), [each for each in sys.path if each])


def _start_worker(parent: Parent, numbers: Any, gpus: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the run ends its workers
    parent.follow()
    if gpus > 1:
        os.environ["ADVLIB_DEVICE"] = f"cuda:{numbers.get() % gpus}"


@contextmanager
def local_pool(workers: int, gpus: int = 0) -> Iterator[ProcessPoolExecutor]:
    """Its workers talk over pipes, which no one else can reach. They take the `gpus` in turn as their "auto" device."""
    numbers = CONTEXT.SimpleQueue()
    for number in range(workers):
        numbers.put(number)
    with ExitStack() as later, as_parent() as parent:  # so the workers end first, and nothing waits for their jobs
        pool = ProcessPoolExecutor(workers, CONTEXT, _start_worker, (parent, numbers, gpus))
        later.callback(pool.shutdown, cancel_futures=True)
        yield pool
