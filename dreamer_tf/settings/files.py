"""Reads the text files that users write: JSON, YAML and flag files."""

import collections
import contextlib
import functools
import gzip
import io
import json
import math
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from dreamer_tf.errors import UsageError

MOST_BYTES = 2**20
MOST_LEVELS = 20
_LIMIT = f"the limit of {MOST_BYTES / 2**20:g} MiB"
_MOST_VALUES = 20_000  # With aliases expanded.
_MOST_NESTED_FILES = 10
_MOST_READS = 1000
_FLAGFILE = re.compile(r"--?flagfile(=(.*))?", re.DOTALL)
# No possessive quantifiers: Python 3.11.2, which Debian 12 has, matches them wrongly.
# Each pattern can divide a text in one way only, which keeps a failed match linear.
_FLAG = r"--?[A-Za-z][\w-]*"
# shlex cannot say where a word lies, and would misread `run#2` and `l'été`.
_APOSTROPHE = r"(?<=\w)'(?=\w)"
_QUOTED = re.compile(
    rf"""{_APOSTROPHE}|'(?P<single>[^']*)'|"(?P<double>(?:\\.|[^"\\])*)"|"""
    r"""\\(?![ \t]*\n)(?P<one>.)"""
)
_PIECE = re.compile(
    rf"""^[ \t]*//.*|#.*|(?P<word>(?:{_QUOTED.pattern}|[^\s'"\\])+)|(?P<open>['"])|(?P<end>\n)""",
    re.MULTILINE,
)
_BARE_VALUE = re.compile(
    rf"""({_FLAG})(?:\s*=\s*(?!\s)|\s+(?=[{{]))"""
    rf"""((?:[^'"\\{{\[]|{_APOSTROPHE}|\\[^ '"])*(?:[{{\[].*)?)"""
)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to read `path` as text, within the block, into a `UsageError`."""
    try:
        yield
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read {path}: {reason}.") from None


def read_text(path: Path, most_bytes: float = MOST_BYTES) -> str:
    """Reads a file, pipe or device as UTF-8 with or without a byte-order mark.

    A file whose name ends in `.gz` is unpacked.
    """
    with reading(path):
        if path.is_fifo():
            return _text_of_pipe(path, path.stat().st_ino, most_bytes)
        return _text(path, most_bytes)


@functools.cache
def _text_of_pipe(path: Path, inode: int, most_bytes: float) -> str:
    """Reads a pipe and keeps its text, since some commands parse their arguments twice."""
    return _text(path, most_bytes)


def _text(path: Path, most_bytes: float) -> str:
    content = io.BytesIO()
    # Pipes and devices state no size, so count what comes.
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        while block := file.read(MOST_BYTES):
            if content.tell() + len(block) > most_bytes:
                raise UsageError(f"{path} is larger than the limit of {most_bytes / 2**20:g} MiB.")
            content.write(block)
    content.seek(0)
    return io.TextIOWrapper(content, encoding="utf-8-sig").read()


def parse_json(
    text: str, most_levels: int = MOST_LEVELS, compact: Callable[[dict[str, Any]], Any] = dict
) -> Any:
    """Parses JSON. A `ValueError` names what is wrong, such as deep nesting or a repeated key.

    Args:
        compact: Replaces each object as soon as it is read, to save memory.
    """
    try:
        document = json.loads(text, object_pairs_hook=lambda pairs: compact(_json_object(pairs)))
        level = [document]
        for _ in range(most_levels + 1):
            nested = (node for node in level if isinstance(node, dict | list))
            groups = (node.values() if isinstance(node, dict) else node for node in nested)
            if not (level := [child for children in groups for child in children]):
                return document
    except RecursionError:
        pass
    raise ValueError(f"it is nested more than {most_levels} levels deep")


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) < len(pairs):
        [(name, _)] = collections.Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"{name} is set twice")
    return values


def read_yaml(path: Path, text_levels: float = math.inf) -> Any:
    """Reads a file with `parse_yaml`."""
    return parse_yaml(read_text(path), path, text_levels)


def parse_yaml(text: str, path: Path | str, text_levels: float = math.inf) -> Any:
    """Parses YAML within the limits, and refuses a repeated key. An empty text gives None.

    Args:
        path: The name of the text in error messages.
        text_levels: Scalars down to this level stay text, like flags, for settings to convert.
            YAML's own types would make the name `010` eight.
    """
    try:
        document = yaml.compose(text, _Loader)
        pending, count, characters = [(document, 0)], 0, 0
        while pending:
            (node, level), count = pending.pop(), count + 1
            if level > MOST_LEVELS or count > _MOST_VALUES:
                raise RecursionError
            pending += [(child, level + 1) for child in _children(path, node)]
            if (characters := characters + _own_characters(node)) > MOST_BYTES:
                raise UsageError(f"{path} exceeds {_LIMIT} once its aliases are expanded.")
        return _values(document, text_levels)
    except yaml.YAMLError as error:
        problem = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise UsageError(f"{path} is not valid YAML: {problem}") from None
    except RecursionError:
        raise UsageError(
            f"{path} exceeds the limits of {MOST_LEVELS} levels and {_MOST_VALUES:,} values."
        ) from None


def _values(node: yaml.Node | None, text_levels: float) -> Any:
    if node is None or node.tag.endswith(":null"):
        return None
    if isinstance(node, yaml.ScalarNode):
        return node.value if text_levels >= 0 else _typed(node)
    if isinstance(node, yaml.SequenceNode):
        return [_values(child, text_levels - 1) for child in node.value]
    own = {k.value: _values(v, text_levels - (k.value != "<<")) for k, v in node.value}
    shared = own.pop("<<", [])
    for block in shared if isinstance(shared, list) else [shared]:
        own = (block if isinstance(block, dict) else {"<<": block}) | own
    return own


def _typed(node: yaml.ScalarNode) -> Any:
    """Converts a scalar. A leading zero makes no number octal, and dates and times stay text."""
    if node.tag.endswith(":bool"):
        return _Loader.bool_values.get(node.value.lower(), node.value)
    if node.tag.endswith((":int", ":float")):
        for kind in (int, float, lambda text: int(text, 0)):
            with contextlib.suppress(ValueError):
                return kind(node.value.lower().replace(".inf", "inf").replace(".nan", "nan"))
    return node.value


def _children(path: Path | str, node: yaml.Node | None) -> list[yaml.Node]:
    if node and node.tag not in _Loader.yaml_constructors:
        raise UsageError(f"{path}, line {node.start_mark.line + 1}: unknown tag {node.tag}.")
    if not isinstance(node, yaml.MappingNode):
        return node.value if isinstance(node, yaml.SequenceNode) else []
    names = set()
    for key, _ in node.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise UsageError(f"{place}: expected a name and its value, as in `seed: 1`.")
        if key.value in names:
            raise UsageError(f"{place}: {key.value} is set twice.")
        names.add(key.value)
    return [value for _, value in node.value]


def _own_characters(node: yaml.Node | None) -> int:
    """Returns the length of a scalar, or of a mapping's keys."""
    if isinstance(node, yaml.MappingNode):
        return sum(len(key.value) for key, _ in node.value)
    return len(node.value) if isinstance(node, yaml.ScalarNode) else 0


class _Loader(yaml.SafeLoader):
    """Reads `1e-5` and `08` as numbers, as YAML 1.2 does, and gives up early on too many values."""

    _count = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self._count += 1
        if self._count > 2 * _MOST_VALUES:  # Keys count here.
            raise RecursionError
        return super().compose_node(parent, index)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?$"),
    "-+.0123456789",
)


def with_flag_files(arguments: Sequence[str]) -> Iterator[str]:
    """Yields the arguments, with each `--flagfile` replaced by the words in that file.

    Words are split as a shell would. The exception is absl's own format: where `--name=value` has a
    line to itself, the value needs no quotes.
    """
    return _expanded(arguments, [], [])


def _expanded(arguments: Sequence[str], open_files: list[str], sizes: list[int]) -> Iterator[str]:
    """Expands the flag files within limits on all of them together. `sizes` has one for each read.

    A limit on depth is not enough: files that each include the next several times multiply.
    """
    words = iter(arguments)
    for word in words:
        if not (flag := _FLAGFILE.fullmatch(word)):
            yield word
            continue
        name = flag[2] if flag[1] else next(words, "")
        if not name or name.startswith("--"):
            raise UsageError("--flagfile needs a value.")
        path = Path(os.path.expanduser(name))
        identity = os.path.realpath(path)  # A pipe's real path cannot be opened.
        if identity in open_files:
            raise UsageError(f"The flag file {name} includes itself.")
        if len(open_files) == _MOST_NESTED_FILES:
            raise UsageError(
                f"Flag files nest at most {_MOST_NESTED_FILES} deep, and {name} is deeper."
            )
        if len(sizes) == _MOST_READS:
            raise UsageError(
                f"With {path}, flag files are included more than {len(sizes):,} times."
            )
        text = read_text(path)
        sizes.append(len(text.encode()))
        if sum(sizes) > MOST_BYTES:
            raise UsageError(f"With {path}, the flag files exceed {_LIMIT} in all.")
        yield from _expanded(list(_words_in(path, text + "\n")), [*open_files, identity], sizes)


def _words_in(path: Path, text: str) -> Iterator[str]:
    line: list[re.Match[str]] = []
    for piece in _PIECE.finditer(text):
        if piece["open"]:
            number = text.count("\n", 0, piece.start()) + 1
            raise UsageError(f"{path}, line {number}: the quotation mark is not closed.")
        if piece["word"]:
            line.append(piece)
        elif piece["end"] and line:
            yield from _read_line(text[line[0].start() : line[-1].end()], [w[0] for w in line])
            line = []


def _read_line(text: str, words: list[str]) -> Iterator[str]:
    has_one_flag = not any(word.startswith("--") for word in words[1:])
    if has_one_flag and (bare := _BARE_VALUE.fullmatch(text)):
        yield f"{bare[1]}={bare[2]}"
        return
    joined: list[str] = []
    for word in words:  # Spaces beside a flag's `=` mean nothing.
        flag = re.fullmatch(f"{_FLAG}(=?)", joined[-1]) if joined else None
        if flag and word.startswith("=") != bool(flag[1]) and not word.startswith("--"):
            joined[-1] += word
        else:
            joined.append(word)
    yield from (_QUOTED.sub(_unquoted, word) for word in joined)


def _unquoted(part: re.Match[str]) -> str:
    if part.lastgroup == "double":
        return re.sub(r'\\(["\\$`])', r"\1", part["double"])
    return part[part.lastgroup or 0]
