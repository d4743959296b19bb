"""YAML as people type it, read strictly: nothing is dropped in silence, and nothing can make it hang."""

from typing import Any

import yaml

from advlib.errors import InputError

MAX_BYTES = 100_000
MAX_DEPTH = 20
MAX_VALUES = 10_000  # with every alias written out


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self.depth = 0
        self.extents: dict[int, tuple[int, int]] = {}  # the values in each finished node, and its levels

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event = self.peek_event()
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise _problem(f"it is nested more than {MAX_DEPTH} deep", event)
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(event, yaml.AliasEvent):
            if id(node) not in self.extents:
                raise _problem(f"{event.anchor} contains itself", event)
            return node
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            children = [each for pair in node.value for each in pair]
        values = 1 + sum(self.extents[id(child)][0] for child in children)
        levels = 1 + max((self.extents[id(child)][1] for child in children), default=0)
        if values > MAX_VALUES or levels > MAX_DEPTH:
            raise _problem(f"it stands for more than {MAX_VALUES} values or {MAX_DEPTH} levels", event)
        self.extents[id(node)] = values, levels
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """PyYAML would let the second of two equal keys replace the first, with all that is under it."""
        names = set()
        for key, value in node.value:
            if value.value == "":  # a forgotten value would be null, which means all images
                raise _problem(f"{key.value} has no value", key)
            if str(key.value) in names:
                raise _problem(f"{key.value} is given twice", key)
            names.add(str(key.value))
        return super().construct_mapping(node, deep)


# Whole numbers are left for pydantic to read, so that 010 is ten and not octal. No setting is a date.
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _problem(problem: str, place: Any) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)


def parse_yaml(text: str | bytes, origin: object) -> Any:
    if len(text) > MAX_BYTES:
        raise InputError(f"{origin} is longer than {MAX_BYTES} bytes; check that it is a profile.")
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"line {mark.line + 1}" if mark else "its text"
        cause = getattr(error, "problem", "it is not UTF-8")
        if "\N{NO-BREAK SPACE}" in (text if isinstance(text, str) else text.decode(errors="ignore")):
            cause += ", and it has a no-break space, which YAML takes for a letter"
        raise InputError(f"{origin} is not valid YAML ({cause}); correct {where}, indenting with spaces.") from None
