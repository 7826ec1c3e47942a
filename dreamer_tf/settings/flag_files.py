"""Replaces each `--flagfile` on a command line with the words in that file."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from dreamer_tf.errors import UsageError
from dreamer_tf.settings.files import read_text

_MOST_LEVELS = 10
_FLAG = re.compile(r"--?flagfile(=(.*))?", re.DOTALL)
_NEXT_FLAG = re.compile(r"\s+(?=--[A-Za-z])")
_NAME_AND_VALUE = re.compile(r"(--?[A-Za-z][\w-]*)(?:\s*=\s*|\s+)(.*)")
_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|(?:^|\s)#.*|^//.*""")


def one_value_each(text: str) -> list[str]:
    """Reads absl's format, and also flags as they are pasted from a shell command."""
    arguments = []
    for line in text.splitlines():
        line = _COMMENT.sub(lambda match: match[1] or "", line.strip()).removesuffix("\\").strip()
        for piece in filter(None, _NEXT_FLAG.split(line)):
            match = _NAME_AND_VALUE.fullmatch(piece)
            arguments.append(f"{match[1]}={_unquoted(match[2])}" if match else _unquoted(piece))
    return arguments


def expanded(
    arguments: Sequence[str],
    split: Callable[[str], list[str]] = one_value_each,
    open_files: tuple[Path, ...] = (),
) -> Iterator[str]:
    """`split` cuts a file's text into words, or raises a ValueError."""
    words = iter(arguments)
    for word in words:
        if not (flag := _FLAG.fullmatch(word)):
            yield word
            continue
        name = flag[2] if flag[1] else next(words, "")
        if not name or name.startswith("--"):
            raise UsageError("--flagfile needs a value.")
        path = Path(os.path.realpath(os.path.expanduser(name)))
        if path in open_files:
            raise UsageError(f"The flag file {name} includes itself.")
        if len(open_files) == _MOST_LEVELS:
            raise UsageError(f"Flag files nest at most {_MOST_LEVELS} deep, and {name} is deeper.")
        try:
            inner = split(read_text(path))
        except ValueError as error:
            raise UsageError(f"Cannot read the flag file {path}: {error}.") from None
        yield from expanded(inner, split, (*open_files, path))


def _unquoted(value: str) -> str:
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", value)
