"""The `advlib` command. Commands import what they need, so that --help answers at once."""

import argparse
import gc
import io
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from advlib.errors import InputError

MAX_WORKERS = 256


@contextmanager
def _first_imports() -> Iterator[None]:
    """The libraries make millions of objects that never die. Looking through them, then and at exit, takes seconds."""
    if "torch" in sys.modules:  # `main` was called by a program, whose garbage is its own
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _run(arguments: argparse.Namespace) -> None:
    for name in ("workers", "threads"):
        count = getattr(arguments, name)
        if count is not None and not 1 <= count <= MAX_WORKERS:
            raise InputError(f"--{name} is {count}; give a number from 1 to {MAX_WORKERS}.")
    if arguments.scheduler and (arguments.workers or arguments.slurm):
        raise InputError("--scheduler brings its own workers; leave out --workers and --slurm.")
    if not arguments.dry_run:
        from advlib.running.processes import start_importing

        start_importing()  # on another core, while this process does the same
    with _first_imports():
        from advlib.running.batch import Batch, working_in_other_folders
        from advlib.running.spread import Spread

    spread = Spread(arguments.workers, arguments.threads, arguments.scheduler, arguments.slurm)
    with working_in_other_folders():
        batch = Batch(arguments.notebooks, arguments.profile, arguments.set, spread)
        if arguments.dry_run:
            batch.dry_run()
        else:
            batch.run(arguments.out and arguments.out.expanduser())


def _audit(arguments: argparse.Namespace) -> None:
    with _first_imports():
        from advlib.auditing.command import run

    run(arguments)


def _cache(arguments: argparse.Namespace) -> None:
    from advlib.store import listing

    if arguments.older_than is not None and not arguments.older_than >= 0:
        raise InputError(f"--older-than is {arguments.older_than}; give 0 or more days.")
    if arguments.action == "prune":
        listing.prune(arguments.names, arguments.older_than, arguments.all)
    else:
        listing.show(arguments.names, arguments.older_than)


def _init(arguments: argparse.Namespace) -> None:
    from advlib.experiments.project import init

    init(arguments.folder.expanduser())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="advlib", description="Bugs, features and attackability of images.")
    parser.add_argument("--version", action="version", version=f"advlib {version('advlib')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Callable[[argparse.Namespace], None], summary: str) -> Callable[..., object]:
        subparser = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        subparser.set_defaults(command=action)
        return subparser.add_argument

    add = command("run", _run, "run notebooks, and collect their tables, figures and verdicts")
    add("notebooks", nargs="*", metavar="NOTEBOOK", help="a number, a name or a path (default: all)")
    add(
        "--profile",
        metavar="NAME|FILE",
        help="demo, laptop, overnight, pretrained, gpu, paper, or a YAML file (default: the notebook's)",
    )
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="change a setting, such as seed=1")
    add("--out", type=Path, metavar="DIR", help="default: papermill_runs/<profile>, or <profile>-2 for other settings")
    add("--dry-run", action="store_true", help="list the jobs with their time and disk, and stop")
    add(
        "--workers",
        type=int,
        metavar="N",
        help="processes side by side (default: one a core as memory allows, or one on a GPU)",
    )
    add(
        "--threads",
        type=int,
        default=1,
        metavar="N",
        help="for each process on a CPU; it changes the rounding (default: 1)",
    )
    add("--slurm", action="store_true", help="start the workers as SLURM jobs")
    add("--scheduler", metavar="ADDRESS", help="compute on an existing Dask cluster")

    add = command("audit", _audit, "find which images are fragile for your own model, and why")
    add("model", metavar="MODEL", help="module:factory, file.py:factory, timm/<name>, or a Hugging Face repository")
    add("data", metavar="DATA", help="digits, cifar10, cifar100, svhn, a folder of class folders, or an .npz file")
    add("--weights", metavar="FILE", help="a safetensors file or a checkpoint for MODEL")
    add("--sibling", action="append", default=[], help="other weights for MODEL, another model, or MODEL@WEIGHTS")
    add("--compare", action="append", default=[], help="a model to compare with MODEL, in any form of --sibling")
    add("--reference", metavar="DATA", help="the clean images that JS_Δ is scaled by (default: the audited ones)")
    add("--classes", type=Path, metavar="FILE", help="the model's class names, one per line, in order")
    add("--labels", type=Path, metavar="FILE", help="a CSV file of file names and labels, in place of class folders")
    add("--no-labels", action="store_true", help="measure changes of the model's own answer")
    add("--norm", default="linf", choices=["linf", "l2"])
    add("--eps", help="the budget for JS_Δ, such as 2/255 (default: 75th percentile of the distances)")
    add("--attackable", metavar="EPS", help="attackable below this distance (default in L∞: 1.54/255)")
    add("--robust", metavar="EPS", help="robust above this distance (default in L∞: 5.1/255)")
    add("--quantiles", action="store_true", help="by default, take the median and the 90th percentile for those two")
    add("--export", action="store_true", help="also write the adversarial images, as PNG files that fool the model")
    add("--limit", metavar="N", help="audit a random sample of N images")
    add("--size", metavar="PIXELS", help="scale and crop image files to this side")
    add("--batch-size", metavar="N")
    add("--seed", default=0, metavar="N")
    add("--device", help="default: CUDA, else MPS, else the CPU")
    add("--out", type=Path, metavar="DIR", help="default: audit, or audit-2 and so on if that exists")

    cache = commands.add_parser("cache", help="list or prune the store of computed results")
    cache.set_defaults(command=_cache, action="list", names=[], older_than=None)
    actions = cache.add_subparsers(dest="action", metavar="list|prune")
    for action in ("list", "prune"):
        add = actions.add_parser(action).add_argument
        add("names", nargs="*", metavar="KEY|KIND", help="only these, such as Attack")
        add("--older-than", type=float, metavar="DAYS", help="only entries computed more than DAYS ago")
    add("--all", action="store_true", help="prune everything")

    add = command("init", _init, "copy the notebooks and profiles into a folder, to edit them")
    add("folder", type=Path, metavar="DIR")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows writes to a file or a pipe in a code page without Greek
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = _parser().parse_args(argv)
    try:
        arguments.command(arguments)
    except InputError as error:
        print(f"advlib: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        return 0
    except OSError as error:
        cause = f"Cannot use {error.filename or 'a file'} ({error.strerror or error})"
        print(f"advlib: {cause}; check the path, its permissions and the free space.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("advlib: Stopped; finished work is stored, and the same command resumes.", file=sys.stderr)
        return 130
    return 0
