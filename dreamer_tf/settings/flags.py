"""Turns a command line into values for a `Settings` class, through absl.

absl matches names and reads booleans. Values stay text, and the settings class converts and checks
them, so that a flag and a preset accept the same spellings.
"""

import os
import re
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.settings.files import read_text
from dreamer_tf.settings.schema import Settings

_BOOLEANS = ("true", "t", "1", "false", "f", "0")  # Those that absl reads.
_NEXT_FLAG = re.compile(r"\s+(?=--[A-Za-z])")
_NAME_AND_VALUE = re.compile(r"(--?[A-Za-z][\w-]*)(?:\s*=\s*|\s+)(.*)")
_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|(?:^|\s)#.*|^//.*""")


class CommandLine:
    """One command's flags: a flag for each setting, `--configs`, `--flagfile` and `--help`."""

    def __init__(self, settings: Sequence[type[Settings]], presets: Sequence[str] | None) -> None:
        self._flags = flags.FlagValues()
        own: dict[str, Any] = {"flag_values": self._flags}
        for name, field in (item for kind in settings for item in kind.model_fields.items()):
            if name in self._flags:
                continue
            text = field.description or ""
            if field.annotation is bool:
                flags.DEFINE_boolean(name, field.default, text, **own)
                continue
            if choices := _choices(field.annotation):
                text = f"<{'|'.join(choices)}>: {text}"
            default = field.get_default(call_default_factory=True)
            flags.DEFINE_string(name, None if default is None else str(default), text, **own)
        if presets is not None:
            text = f"Presets to apply in order ({', '.join(presets)}), or YAML files. Flags win"
            flags.DEFINE_multi_string("configs", None, text, **own)
        flags.DEFINE_string("flagfile", None, "Insert the flags in this file.", **own)
        flags.DEFINE_boolean("help", False, "Show this help.", short_name="h", **own)

    def help(self) -> str:
        return self._flags.get_help(include_special_flags=False).split("\n", 2)[-1]

    def parse(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Returns the flags that were given, by name. The last mention wins; `configs` add up."""
        given, stray = self._parse(arguments, has_words=False)
        if stray:
            raise UsageError(f"Unexpected argument {stray[0]!r}. Flags are written --name value.")
        return given

    def parse_with_words(self, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        """Also returns the words that belong to no flag."""
        return self._parse(arguments, has_words=True)

    def _parse(self, arguments: Sequence[str], has_words: bool) -> tuple[dict[str, Any], list[str]]:
        self._has_words = has_words
        self._flags.unparse_flags()
        try:
            stray = self._flags(["", *self._joined(arguments, ())])[1:]
        except flags.Error as error:
            raise UsageError(f"{error}.") from None
        given = (self._flags[name] for name in self._flags)
        return {flag.name: flag.value for flag in given if flag.present}, stray

    def _joined(self, arguments: Sequence[str], open_files: tuple[Path, ...]) -> Iterator[str]:
        """Yields `--name=value` for each flag, with flag files expanded.

        Left to itself, absl reads `--pcont False` as true and a stray word, and takes the next flag
        for the value of one that has none.
        """
        pending = list(arguments)
        while pending:
            argument = pending.pop(0)
            if not argument.startswith("-"):
                yield argument
                continue
            name, equals, value = argument.lstrip("-").partition("=")
            name = name.replace("-", "_")
            if name not in self._flags:
                if not (name.startswith("no") and name[2:] in self._flags and not equals):
                    known = (f"--{flag}" for flag in self._flags)
                    raise UsageError(f"Unknown flag --{name}.{suggestion(f'--{name}', known)}")
                yield f"--{name}"
                continue
            if not equals:
                boolean, word = self._flags[name].boolean, pending[0] if pending else "--"
                is_apart = boolean and self._has_words and word.lower() not in _BOOLEANS
                if not (is_apart or word.startswith("-" if boolean else "--")):
                    value = pending.pop(0)
                elif boolean:
                    value = "true"
                else:
                    raise UsageError(f"--{name} needs a value.")
            if name == "flagfile":
                path = Path(os.path.expanduser(value)).resolve()
                if path in open_files:
                    raise UsageError(f"The flag file {value} includes itself.")
                yield from self._joined(flag_file_arguments(path), (*open_files, path))
            elif self._flags[name].boolean and value.lower() not in _BOOLEANS:
                raise UsageError(f"--{name} cannot be {value!r}: it should be True or False.")
            else:
                yield f"--{name}={value}"


def flag_file_arguments(path: Path) -> list[str]:
    """Reads absl's format, and also flags as they are pasted from a shell command."""
    arguments = []
    for line in read_text(path).splitlines():
        line = _COMMENT.sub(lambda match: match[1] or "", line.strip()).removesuffix("\\").strip()
        for piece in filter(None, _NEXT_FLAG.split(line)):
            match = _NAME_AND_VALUE.fullmatch(piece)
            arguments.append(f"{match[1]}={_unquoted(match[2])}" if match else _unquoted(piece))
    return arguments


def _unquoted(value: str) -> str:
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", value)


def _choices(annotation: Any) -> list[str]:
    """The values of a `Literal`, also inside a union."""
    if isinstance(annotation, str):
        return [annotation]
    return [choice for argument in typing.get_args(annotation) for choice in _choices(argument)]
