"""Read YAML as people write it, or say which line to change.

Any Unicode encoding and line ending will do. Keys and module paths stay text, so that `1.10` is never
1.1 and `no` is never False. `1e-3` is a number and `010` is ten.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from runner.errors import RunnerError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000  # after aliases are expanded
TEXT_FIELDS = ("target", "exclude", "slot", "type", "op")
SUFFIXES = (".yaml", ".yml")

_TAG = "tag:yaml.org,2002:"
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,200}")
_FLOAT = re.compile(r"[-+]?([0-9][0-9_]*\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_Loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def find(folder: Path, name: str) -> Path | None:
    """The file `name` in `folder`, with either suffix."""
    stem = name.removesuffix(".yaml").removesuffix(".yml")
    found = [path for suffix in SUFFIXES if (path := folder / f"{stem}{suffix}").is_file()]
    if len(found) > 1:
        raise RunnerError(f"{found[0]} and {found[1]} have the same name. Keep one of them.")
    return found[0] if found else None


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RunnerError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise RunnerError(f"{path} is over the limit of 1 MB. Match modules by pattern, not one by one.")
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RunnerError(f"{path}, line {line}: this is not Unicode text. Save the file as UTF-8.") from None
    return re.sub(r"\r\n?", "\n", text.lstrip("\ufeff"))


def parse(text: str, path: Path, *, specs: bool) -> Any:
    """Plain lists and dicts. With `specs` the whole file holds hook specs; without, only its `hooks` key."""
    try:
        _check_depth(text, path)
        documents = [node for node in yaml.compose_all(text, _Loader) if node.value != ""]
    except yaml.YAMLError as error:
        raise RunnerError(_explain(error, text, path)) from None
    if len(documents) > 1:
        raise RunnerError(f"{path} holds several YAML documents. Remove the '---' between them.")
    return _Builder(path).build(documents[0], 0, specs, False) if documents else None


def _encoding(data: bytes) -> str:
    if data[:4] in (b"\xff\xfe\0\0", b"\0\0\xfe\xff"):
        return "utf-32"
    if data[:2] in (b"\xff\xfe", b"\xfe\xff"):
        return "utf-16"
    if b"\0" in data[:2]:  # UTF-16 without its mark
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8"


def _check_depth(text: str, path: Path) -> None:
    """Count on the flat stream of events, before anything recurses."""
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise RunnerError(f"{path} is nested more than {MAX_DEPTH} deep, which is the limit. Flatten it.")


def _explain(error: yaml.YAMLError, text: str, path: Path) -> str:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return f"{path} is not YAML text: {str(error).splitlines()[0]}. Save it as plain UTF-8."
    line = "".join(text.split("\n")[mark.line : mark.line + 1])
    problem, fix = getattr(error, "problem", ""), "Check the indentation, quotes and brackets."
    if "nesting depth" in problem:  # libyaml looks ahead, and may meet its own limit first
        fix = f"The limit is {MAX_DEPTH} levels. Flatten it."
    elif "\t" in line:
        fix = "Indent with spaces, not tabs."
    elif re.search(r"[:\[,-]\s*\*", line):
        fix = 'Put quotes around a pattern that starts with *, as in target: "**".'
    return f"{path}, line {mark.line + 1}: {problem} in '{line.strip()[:100]}'. {fix}"


class _Builder:
    """Turns YAML nodes into values, and counts them so that aliases cannot expand without bound."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = 0

    def fail(self, node: yaml.Node, message: str) -> RunnerError:
        return RunnerError(f"{self.path}, line {node.start_mark.line + 1}: {message}")

    def build(self, node: yaml.Node, depth: int, specs: bool, as_text: bool) -> Any:
        self.count += 1
        if self.count > MAX_VALUES:
            raise self.fail(node, f"over the limit of {MAX_VALUES:,} values, aliases expanded. Use fewer.")
        if depth > MAX_DEPTH:
            raise self.fail(node, f"aliases nest more than {MAX_DEPTH} deep, which is the limit. Use fewer.")
        if not node.tag.startswith(_TAG) or "python" in node.tag:
            raise self.fail(node, f"the tag '{node.tag}' is not supported. Remove it, or quote the value.")
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1, specs, as_text) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return dict(self.items(node, depth + 1, specs))
        return _scalar(node, as_text)

    def items(self, node: yaml.MappingNode, depth: int, specs: bool) -> Iterator[tuple[str, Any]]:
        seen: dict[str, int] = {}
        merges_first = sorted(node.value, key=lambda pair: pair[0].tag != f"{_TAG}merge")
        for key, value in merges_first:
            if not isinstance(key, yaml.ScalarNode):
                raise self.fail(key, "a key must be plain text. Remove the brackets around it.")
            name = key.value
            built = self.build(value, depth, specs or name == "hooks", specs and name.lower() in TEXT_FIELDS)
            if key.tag == f"{_TAG}merge":
                for base in reversed(built if isinstance(built, list) else [built]):
                    if not isinstance(base, dict):
                        raise self.fail(key, "'<<' merges mappings only. Point it at one.")
                    yield from base.items()
                continue
            if name in seen:
                raise self.fail(key, f"duplicate key '{name}' (see line {seen[name]}). Rename or remove one.")
            seen[name] = key.start_mark.line + 1
            yield name, built


def _scalar(node: Any, as_text: bool) -> Any:
    text: str = node.value
    if node.style:  # quoted
        return text
    if node.tag == f"{_TAG}null":
        return None
    if as_text:
        return text
    if node.tag == f"{_TAG}bool":
        return text.lower() in ("true", "yes", "on")
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    if _FLOAT.fullmatch(text):
        return float(text.replace("_", ""))
    if re.fullmatch(r"[-+]?\.(inf|nan)", text.lower()):
        return float(text.replace(".", ""))
    return text
