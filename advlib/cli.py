"""The `advlib` command. Commands import what they need, so that --help answers at once."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from advlib.errors import InputError


def _run(arguments: argparse.Namespace) -> None:
    from advlib import runner

    steps = runner.plan(arguments.notebooks, arguments.profile, arguments.set)
    if arguments.dry_run:
        runner.dry_run(steps)
    else:
        out = arguments.out or Path("papermill_runs", Path(arguments.profile).stem)
        runner.run(steps, arguments.profile, arguments.set, out.expanduser())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="advlib", description="Bugs, features and attackability of images.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="run notebooks, and collect their tables, figures and verdicts")
    run.set_defaults(command=_run)
    run.add_argument("notebooks", nargs="*", metavar="NOTEBOOK", help="a name or a number (default: all)")
    run.add_argument("--profile", default="demo", metavar="NAME|FILE", help="demo (default), laptop, paper, or YAML")
    run.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change a setting, e.g. seed=1")
    run.add_argument("--out", type=Path, metavar="DIR", help="default: papermill_runs/<profile>")
    run.add_argument("--dry-run", action="store_true", help="list the jobs and stop")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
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
