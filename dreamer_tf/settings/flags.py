"""Turns a command line into values for a `Settings` class, through absl.

absl matches names and reads booleans. Values stay text, and the settings class converts and checks
them, so that a flag and a preset accept the same spellings.
"""

import typing
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from absl import flags

from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.settings import flag_files
from dreamer_tf.settings.schema import Repeated, Settings

BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), "true"),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), "false"),
}


class CommandLine:
    """One command's flags: a flag for each setting, `--configs`, `--flagfile` and `--help`.

    Args:
        abbreviated: The flags for which a unique prefix will do.
    """

    def __init__(
        self,
        settings: Sequence[type[Settings]],
        presets: Sequence[str] | None,
        abbreviated: Collection[str] = (),
    ) -> None:
        self._flags, self._abbreviated = define(settings), abbreviated
        own: dict[str, Any] = {"flag_values": self._flags}
        if presets is not None:
            text = f"Presets to apply in order ({', '.join(presets)}), or YAML files. Flags win"
            flags.DEFINE_multi_string("configs", None, text, **own)
        flags.DEFINE_boolean("help", False, "Show this help.", short_name="h", **own)

    def help(self) -> str:
        return help_of(self._flags)

    def parse(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Returns the flags that were given, by name. The last mention wins; `configs` add up."""
        given, stray = self._parse(arguments, has_words=False)
        if stray:
            raise UsageError(f"Unexpected argument {stray[0]!r}. Flags are written --name value.")
        return given

    def parse_with_words(self, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        """Parses the flags, and also returns the words that belong to none."""
        return self._parse(arguments, has_words=True)

    def parse_with_folder(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Takes one word that belongs to no flag as `logdir`."""
        if arguments and not arguments[0].startswith("-"):
            return self.parse(arguments[1:]) | {"logdir": arguments[0]}
        given, words = self.parse_with_words(arguments)
        if len(words) == 1 and "logdir" not in given:
            return given | {"logdir": words[0]}
        return self.parse(arguments)

    def _parse(self, arguments: Sequence[str], has_words: bool) -> tuple[dict[str, Any], list[str]]:
        words = list(flag_files.expanded(arguments))
        return read(self._flags, self._joined(words, has_words))

    def _joined(self, pending: list[str], has_words: bool) -> Iterator[str]:
        """Yields `--name=value` for each flag.

        Left to itself, absl reads `--pcont False` as true and a stray word, and takes the next flag
        for the value of one that has none.
        """
        while pending:
            argument = pending.pop(0)
            if not argument.startswith("-"):
                yield argument
                continue
            name, equals, value = argument.lstrip("-").partition("=")
            name = name.replace("-", "_")
            longer = sorted({known for known in self._abbreviated if known.startswith(name)})
            if name and longer and name not in self._flags:
                if longer[1:]:
                    raise UsageError(f"--{name} could be --{' or --'.join(longer)}.")
                name = longer[0]
            if (
                name not in self._flags
                and name[:2] == "no"
                and name[2:] in self._flags
                and not equals
            ):
                yield f"--{name}"
                continue
            if not equals:
                boolean, word = named(self._flags, name).boolean, pending[0] if pending else "--"
                is_apart = boolean and has_words and word.lower() not in BOOLEANS
                if not (is_apart or word.startswith("-" if boolean else "--")):
                    value = pending.pop(0)
                elif boolean:
                    value = "true"
                else:
                    raise UsageError(f"--{name} needs a value.")
            yield assignment(self._flags, name, value)


def define(settings: Sequence[type[Settings]], lists: Collection[str] = ()) -> flags.FlagValues:
    """A flag for each setting, and `--flagfile`. Those in `lists` collect their values."""
    known = flags.FlagValues()
    for name, field in (item for kind in settings for item in kind.model_fields.items()):
        if name in known:
            continue
        text = " ".join((field.description or "").split())
        default = field.get_default(call_default_factory=True)
        if field.annotation is bool:
            flags.DEFINE_boolean(name, default, text, flag_values=known)
        elif name in lists or Repeated in field.metadata:
            text += f" (default: {' '.join(map(str, default))})" if default else ""
            flags.DEFINE_multi_string(name, None, text, flag_values=known)
            known[name].help = text  # Without absl's advice to repeat the flag for each value.
        else:
            if choices := choices_of(field.annotation):
                text = f"<{'|'.join(choices)}>: {text}"
            shown = None if default is None else str(default)
            flags.DEFINE_string(name, shown, text, flag_values=known)
    flags.DEFINE_string("flagfile", None, "Insert the flags in this file.", flag_values=known)
    return known


def help_of(known: flags.FlagValues) -> str:
    return known.get_help(include_special_flags=False).split("\n", 2)[-1]


def named(known: flags.FlagValues, name: str) -> flags.Flag:
    if name not in known:
        names = (f"--{flag}" for flag in known)
        raise UsageError(f"Unknown flag --{name}.{suggestion(f'--{name}', names)}")
    return known[name]


def assignment(known: flags.FlagValues, name: str, value: str) -> str:
    """`--name=value`, in which absl will find no fault."""
    if not named(known, name).boolean:
        return f"--{name}={value}"
    if value.lower() not in BOOLEANS:
        raise UsageError(f"--{name} cannot be {value!r}: it should be True or False.")
    return f"--{name}={BOOLEANS[value.lower()]}"


def read(known: flags.FlagValues, words: Iterable[str]) -> tuple[dict[str, Any], list[str]]:
    """The flags that `words` give, by name, and the words that belong to none."""
    known.unparse_flags()
    try:
        stray = known(["", *words])[1:]
    except flags.Error as error:
        raise UsageError(f"{error}.") from None
    given = (known[name] for name in known)
    return {flag.name: flag.value for flag in given if flag.present}, stray


def choices_of(annotation: Any) -> list[str]:
    """The values of a `Literal`, also inside a union."""
    if isinstance(annotation, str):
        return [annotation]
    return [choice for argument in typing.get_args(annotation) for choice in choices_of(argument)]
