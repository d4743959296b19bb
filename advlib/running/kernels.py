"""Executing one notebook with papermill, in a kernel of its own."""

import logging
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client import AsyncKernelManager
from jupyter_client.provisioning import LocalProvisioner
from nbformat import NotebookNode
from traitlets.config import Config

from advlib.errors import InputError, in_brief
from advlib.running.forked_kernel import ForkedKernel
from advlib.running.notebook import EXPORT
from advlib.running.processes import CAN_FORK, Parent
from advlib.running.steps import Step


def execute(step: Step, folder: Path, threads: int | None, parent: Parent) -> tuple[NotebookNode, str | None]:
    """The notebook as executed in `folder` on so many `threads`, and what went wrong if anything did."""
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    limits = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(threads)) if threads else {}

    class Provisioner(LocalProvisioner):
        async def launch_kernel(self, cmd: list[str], **options: Any) -> Any:
            environment = options["env"] | limits | {EXPORT: "1"}
            if not CAN_FORK:
                options |= {"cwd": folder, "env": environment}
                await super().launch_kernel([sys.executable, *cmd[1:]], **options)
                parent.at_the_end(self.process.kill)  # type: ignore[union-attr]
                return self.connection_info
            arguments, origin = cmd[cmd.index("-f") :], replace(parent, environment=environment)
            self.process = ForkedKernel(arguments, folder, threads, origin)  # type: ignore[assignment]
            return self.connection_info

    class Manager(AsyncKernelManager):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options)
            self.provisioner = Provisioner(kernel_spec=self.kernel_spec, parent=self)

    failure = None
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "notebook.ipynb")
        nbformat.write(step.notebook, path)
        try:
            papermill.execute_notebook(
                path,
                path,
                kernel_name="python3",  # this environment, which also listed and computed the jobs
                kernel_manager_class=Manager,
                progress_bar=False,
                extra_arguments=["--log-level=CRITICAL"],  # or it reports the interrupt that begins its shutdown
                request_save_on_cell_execute=False,
                config=Config(KernelManager=Config(transport_encryption="auto")),
            )
        except papermill.PapermillExecutionError as error:
            failure = f"failed in cell [{error.exec_count}] ({in_brief(error.ename, error.evalue)})"
        except RuntimeError as error:  # what nbclient and jupyter_client raise for a kernel that is gone
            raise InputError(
                f"The kernel of {step.source.stem} stopped ({str(error).rstrip('.')}), perhaps for lack of memory; "
                "finished jobs are stored, and the same command resumes."
            ) from None
        notebook = nbformat.read(path, 4)
    for name in ("input_path", "output_path"):
        notebook.metadata.papermill.pop(name, None)
    return notebook, failure
