"""Replaces each `--flagfile` on a command line with the words in that file.

Words are split as a shell would. The exception is absl's own format: where `--name=value` has a
line to itself, the value needs no quotes.
"""

import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from dreamer_tf.errors import UsageError
from dreamer_tf.settings.files import MOST_BYTES, read_text

_MOST_LEVELS = 10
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


@dataclasses.dataclass
class _Reader:
    """Reads the flag files of one command line, within limits on all of them together.

    A limit on depth is not enough: files that each include the next several times multiply.
    """

    reads: int = 0
    size: int = 0

    def read(self, path: Path) -> str:
        self.reads += 1
        if self.reads > _MOST_READS:
            raise UsageError(
                f"With {path}, flag files are included more than {_MOST_READS:,} times."
            )
        text = read_text(path)
        self.size += len(text.encode())
        if self.size > MOST_BYTES:
            raise UsageError(
                f"With {path}, the flag files pass the limit of {MOST_BYTES / 2**20:g} MiB in all."
            )
        return text


def expanded(
    arguments: Sequence[str], open_files: tuple[Path, ...] = (), reader: _Reader | None = None
) -> Iterator[str]:
    """Yields the arguments, with each flag file's words in its place."""
    reader = reader or _Reader()
    words = iter(arguments)
    for word in words:
        if not (flag := _FLAGFILE.fullmatch(word)):
            yield word
            continue
        name = flag[2] if flag[1] else next(words, "")
        if not name or name.startswith("--"):
            raise UsageError("--flagfile needs a value.")
        path = Path(os.path.expanduser(name))
        identity = Path(os.path.realpath(path))  # That of a pipe cannot be opened.
        if identity in open_files:
            raise UsageError(f"The flag file {name} includes itself.")
        if len(open_files) == _MOST_LEVELS:
            raise UsageError(f"Flag files nest at most {_MOST_LEVELS} deep, and {name} is deeper.")
        included = list(_words_in(path, reader.read(path) + "\n"))
        yield from expanded(included, (*open_files, identity), reader)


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
