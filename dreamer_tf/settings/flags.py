"""The one flag parser: turns a command line into values for `Settings` classes.

absl holds the flags, reads booleans and writes the help. Values stay text, and the settings class
converts and checks them, so that a flag and a preset accept the same spellings. What the originals'
parsers accept beyond absl is added here: prefixes, lists, `--flag False` and Sacred's `with`.
"""

import ast
import contextlib
import re
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from absl import flags

from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.settings import presets
from dreamer_tf.settings.files import with_flag_files
from dreamer_tf.settings.schema import Repeated, Settings

HELP_FLAGS = {"-h", "--help", "--helpfull"}
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), "true"),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), "false"),
}
_ADVICE = "Flags are written --name value."


class _Verbatim(flags.ArgumentParser):
    """Leaves a word, or a list of words, for the settings class to convert."""

    def parse(self, argument: Any) -> Any:
        return argument


class CommandLine:
    """One command's flags: a flag for each setting, `--configs`, `--flagfile` and `--help`.

    Args:
        preset_names: The presets that the help lists. None leaves out `--configs`.
        abbreviated: The flags that may be shortened to a unique prefix.
        aliases: Maps other names to settings. One letter makes a short flag, as in `-n10`.
        rest: The flag that takes the rest of the line as a list, with no flag file expanded.
        spaced: Whether a tuple's items are separate words, as in `--ylim -1e3 0`.
        dashed: Whether the help and messages join a flag's words with hyphens.
    """

    def __init__(
        self,
        settings: Sequence[type[Settings]],
        preset_names: Sequence[str] | None = None,
        abbreviated: Collection[str] = (),
        *,
        aliases: Mapping[str, str] | None = None,
        rest: str | None = None,
        spaced: bool = False,
        dashed: bool = False,
    ) -> None:
        self._flags = flags.FlagValues()
        self._abbreviated, self._aliases = abbreviated, {"helpfull": "help", **(aliases or {})}
        self._rest, self._is_dashed, self._lists = rest, dashed, set[str]()
        own: dict[str, Any] = {"flag_values": self._flags}
        for name, field in (item for kind in settings for item in kind.model_fields.items()):
            if name in self._flags:
                continue
            text = " ".join((field.description or "").split())
            default = field.get_default(call_default_factory=True)
            if choices := choices_of(field.annotation):
                text = f"<{'|'.join(choices)}>: {text}"
            if spaced and _holds_tuple(field.annotation):
                self._lists.add(name)
                default = " ".join(map(str, default or ())) or None
            short = next((a for a, to in self._aliases.items() if to == name and not a[1:]), None)
            if field.annotation in (bool, bool | None):
                flags.DEFINE_boolean(name, default, text, **own)
            elif Repeated in field.metadata:
                flags.DEFINE_multi_string(name, None, text, **own)
                self._flags[name].help = text  # Without absl's advice to repeat the flag.
            else:
                shown = None if default is None else str(default)
                flags.DEFINE(_Verbatim(), name, shown, text, short_name=short, **own)
        if preset_names is not None:
            listed = ", ".join(preset_names)
            text = f"Presets ({listed}) or YAML files, applied in order. Flags override them"
            flags.DEFINE_multi_string("configs", None, text, **own)
        flags.DEFINE_string("flagfile", None, "Read more flags from this file.", **own)
        flags.DEFINE_boolean("help", False, "Show this help.", short_name="h", **own)

    def help(self) -> str:
        text = self._flags.get_help(include_special_flags=False).split("\n", 2)[-1]
        return re.sub(r"--([\w\[\]]+)", lambda flag: self._written(flag[1]), text)

    def shows_help(self, given: dict[str, Any], usage: str) -> bool:
        """Removes `help` from the `given` flags, and if it was set prints `usage` and the flags."""
        if is_wanted := given.pop("help", False):
            print(usage, self.help(), sep="\n")
        return is_wanted

    def parse(self, arguments: Sequence[str], advice: str = _ADVICE) -> dict[str, Any]:
        """Returns the flags that were given, by name. The last mention wins; `configs` add up.

        Args:
            advice: Ends the error message about a stray word before the first flag.
        """
        tokens = list(self.tokens(arguments, has_words=False))
        for name, value in tokens:
            if not name:
                raise UsageError(f"Unexpected argument {value!r}. {advice}")
            advice = f"{self._written(name)} takes one value."
        return self._values(tokens)

    def parse_with_words(self, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        """Returns the flags, and the positional arguments."""
        tokens = list(self.tokens(arguments, has_words=True))
        return self._values(tokens), [word for name, word in tokens if not name]

    def parse_with_folder(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Returns the flags, with one positional argument as `logdir`."""
        if arguments and not arguments[0].startswith("-"):
            return self.parse(arguments[1:]) | {"logdir": arguments[0]}
        given, words = self.parse_with_words(arguments)
        if len(words) == 1 and "logdir" not in given:
            return given | {"logdir": words[0]}
        return self.parse(arguments)

    def parse_sacred(self, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        """Parses flags and `with PRESET key=value`. Returns the values, and the presets."""
        given, words = self.parse_with_words(arguments)
        if words and words[0] != "with" and not given.get("help"):
            raise UsageError(
                f"Unexpected argument {words[0]!r}. Named configs and keys follow `with`."
            )
        names = [word for word in words[1:] if "=" not in word or presets.is_file(word)]
        keys = dict(_sacred_key(word) for word in words[1:] if word not in names)
        names += given.pop("configs", [])
        return self.unaliased(keys) | given, names

    def unaliased(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `values` with each alias replaced by its setting's name."""
        return {self._aliases.get(name, name): value for name, value in values.items()}

    def tokens(
        self, arguments: Sequence[str], has_words: bool, foreign: Collection[str] | None = None
    ) -> Iterator[tuple[str, Any]]:
        """Yields each flag's full name and its value, and `("", word)` for any other word.

        Left to itself, absl reads `--pcont False` as true and a stray word, and takes the next flag
        for the value of one that has none.

        Args:
            has_words: Whether positional arguments are allowed, even after a boolean flag.
            foreign: The flags of another parser, with their dashes. If given, every flag that is
                not ours is yielded as a word, for that parser to read.
        """
        takes_rest = (
            word.startswith("--") and self._candidates(word[2:].replace("-", "_")) == [self._rest]
            for word in arguments
        )
        cut = next((index for index, found in enumerate(takes_rest) if found), len(arguments))
        pending = list(with_flag_files(arguments[:cut]))
        while pending:
            word = pending.pop(0)
            if word == "--" and has_words:
                yield from (("", x) for x in [word] * (foreign is not None) + pending)
                break
            if not word.startswith("-") or self._is_foreign(word, foreign):
                yield "", word
                continue
            name, value = self._flag_in(word)
            yield name, self._value_of(name, value, pending, has_words)
        if self._rest and arguments[cut:]:
            yield self._rest, list(arguments[cut + 1 :])

    def _values(self, tokens: Sequence[tuple[str, Any]]) -> dict[str, Any]:
        self._flags.unparse_flags()
        for name, value in (token for token in tokens if token[0]):
            self._flags[name].parse(value)
        known = (self._flags[name] for name in self._flags)
        return {flag.name: flag.value for flag in known if flag.present}

    def _written(self, name: str) -> str:
        return f"--{name.replace('_', '-') if self._is_dashed else name}"

    def _candidates(self, name: str) -> list[str]:
        """Lists the flags that `name` may stand for: itself, or those that it abbreviates."""
        name = self._aliases.get(name, name)
        if name in self._flags:
            return [self._flags[name].name]
        longer = (known for known in self._abbreviated if name and known.startswith(name))
        return sorted({self._aliases.get(known, known) for known in longer})

    def _negated(self, name: str) -> str | None:
        """Returns the boolean flag that `name` turns off, as `nopcont` does."""
        found = self._candidates(name[2:]) if name.startswith("no") else []
        return found[0] if len(found) == 1 and self._flags[found[0]].boolean else None

    def _is_foreign(self, word: str, foreign: Collection[str] | None) -> bool:
        if foreign is None:
            return False
        written = word.partition("=")[0]
        name = written.lstrip("-").replace("-", "_")
        if written in foreign or not word.startswith("--"):
            return True
        is_ours = self._candidates(name) or self._negated(name)
        is_shared = name not in self._flags and any(x.startswith(written) for x in foreign)
        return is_shared or not is_ours

    def _flag_in(self, word: str) -> tuple[str, str | None]:
        """Returns the full name of the flag in `word`, and the value if `word` holds that too."""
        name, equals, value = word.lstrip("-").partition("=")
        found = self._candidates(name := name.replace("-", "_"))
        if found[1:]:
            choices = " or ".join(map(self._written, found))
            raise UsageError(f"{self._written(name)} could be {choices}.")
        if found == ["flagfile"]:  # Those that are written in full have been expanded.
            raise UsageError("Write --flagfile in full.")
        if found:
            return found[0], value if equals else None
        if not equals and (negated := self._negated(name)):
            return negated, "false"
        if word[1:2] in self._aliases:
            return self._aliases[word[1]], word[2:]
        written = self._written(name)
        hint = suggestion(written, map(self._written, self._flags))
        raise UsageError(f"Unknown flag {written}.{hint}")

    def _value_of(self, name: str, value: str | None, pending: list[str], has_words: bool) -> Any:
        """Returns the flag's value, and removes from `pending` the words that make it up."""
        if self._flags[name].boolean:
            following = pending[0] if pending else "-"
            is_word = has_words and following.lower() not in _BOOLEANS
            if value is None:
                value = "true" if following.startswith("-") or is_word else pending.pop(0)
            if value.lower() not in _BOOLEANS:
                written = self._written(name)
                raise UsageError(f"{written} cannot be {value!r}: it should be True or False.")
            return _BOOLEANS[value.lower()]
        words, is_list = [] if value is None else [value], name in self._lists
        # Only two dashes end a value. argparse would take the `-1e3` of `--ylim -1e3 0` for a flag.
        while pending and not pending[0].startswith("--") and (is_list or not words):
            if is_list and pending[0] == "-h":
                break
            words.append(pending.pop(0))
        if not words:
            raise UsageError(f"{self._written(name)} needs a value.")
        return words if is_list or name == self._rest else words[0]


def _sacred_key(word: str) -> tuple[str, Any]:
    """Reads `key=value`. Numbers and booleans stay text; a dictionary may be written in Python."""
    key, _, text = (part.strip() for part in word.partition("="))
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        if isinstance(literal := ast.literal_eval(text), str | dict | None):
            return key, literal
    return key, text


def _holds_tuple(annotation: Any) -> bool:
    inner = typing.get_args(annotation)
    return typing.get_origin(annotation) is tuple or any(map(_holds_tuple, inner))


def choices_of(annotation: Any) -> list[str]:
    """Lists the values of a `Literal`, also inside a union."""
    if isinstance(annotation, str):
        return [annotation]
    return [choice for argument in typing.get_args(annotation) for choice in choices_of(argument)]
