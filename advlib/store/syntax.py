"""What one function says, without its comments, its docstring and its place in the file."""

import ast
import dis
import hashlib
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType
from typing import Any

PACKAGE = Path(__file__).parent.parent
LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
WITHOUT_EFFECT = ("annotation", "returns", "type_comment", "ctx")


def digest(description: Any) -> str:
    return hashlib.sha256(ascii(description).encode()).hexdigest()[:20]


@cache
def body_digest(code: CodeType) -> str:
    """Always of the code that is running, even if its file has been edited since.

    advlib's own functions count by their syntax tree, which is the same in every version of Python. A user's may
    have no file, as in a notebook or on a worker, so they count by their instructions.
    """
    path = Path(code.co_filename)
    if path.is_relative_to(PACKAGE) and path.is_file():
        for written, trees in _functions_in(path.read_bytes()).get(code.co_qualname, []):
            if written == code or _instructions(written) == _instructions(code):
                return digest([_plain(tree) for tree in trees])
    return digest(_instructions(code))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@cache
def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _instructions(code: CodeType) -> list[Any]:
    def argument(step: dis.Instruction) -> Any:
        value = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
        if isinstance(value, CodeType):
            return _instructions(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)

    signature = code.co_argcount, code.co_kwonlyargcount, code.co_varnames
    return [signature, code.co_exceptiontable, [(step.opname, argument(step)) for step in _steps(code)]]


@cache
def _functions_in(source: bytes) -> dict[str, list[tuple[CodeType, list[ast.AST]]]]:
    """By qualified name, each compiled function with the definitions that start on its first line."""
    try:
        module = ast.parse(source)
    except SyntaxError:  # in the middle of an edit
        return {}
    by_line: dict[int, list[ast.AST]] = {}
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = [*getattr(node, "decorator_list", []), node][0]
            by_line.setdefault(first.lineno, []).append(node)
    functions: dict[str, list[tuple[CodeType, list[ast.AST]]]] = {}
    for code in _nested(compile(module, "", "exec", dont_inherit=True)):
        if code.co_firstlineno in by_line:
            functions.setdefault(code.co_qualname, []).append((code, by_line[code.co_firstlineno]))
    return functions


def _plain(node: Any) -> Any:
    """A tree as lists, without what cannot change a result. Empty fields differ between versions of Python."""
    match node:
        case ast.Raise():
            return "raise"
        case ast.Constant():
            return ascii(node.value)
        case ast.JoinedStr():
            return ["f", *(_plain(part) for part in node.values if getattr(part, "value", None) != "")]
        case ast.AST():
            parts = {name: _plain(value) for name, value in ast.iter_fields(node) if name not in WITHOUT_EFFECT}
            return [type(node).__name__, {name: part for name, part in parts.items() if part not in (None, [])}]
        case list():
            return [_plain(each) for each in node if not _is_docstring(each)]
    return node


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@cache
def names_read(code: CodeType) -> list[tuple[str, ...]]:
    """The names that the function takes from outside, each with the attributes that follow it: ("advlib", "pgd")."""
    found = set()
    for part in _nested(code):
        name: list[str] = []
        for step in _steps(part):
            if name and step.opname in ATTRIBUTES:
                name.append(step.argval)
                continue
            if name:
                found.add(tuple(name))
            is_local = step.opname == "LOAD_DEREF" and step.argval not in code.co_freevars
            name = [step.argval] if step.opname in LOADS and not is_local else []
    return sorted(found)


@cache
def imports_made(code: CodeType, package: str | None) -> list[tuple[str, ...]]:
    """What the function imports as it runs: ("helpers",) for a whole module, or ("helpers", "name")."""
    found: set[tuple[str, ...]] = set()
    for part in _nested(code):
        steps = _steps(part)
        for index, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                level, names = steps[index - 2].argval, steps[index - 1].argval
                module = resolve_name("." * level + step.argval, package)
                found.update([(module, name) for name in names] if names else [(module,)])
    return sorted(found)
