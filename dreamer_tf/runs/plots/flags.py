"""Reads `plot`'s command line, whose lists are separated by spaces, through absl."""

import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from absl import flags

from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.runs.plots.config import LISTS, PlotConfig
from dreamer_tf.settings.files import read_text

_USAGE = """\
Draws the runs in metrics.jsonl and progress.csv files: a panel for each task, with the mean and
deviation over seeds for each method.

usage: dreamer plot --indir DIR [DIR ...] [--bins 3e4] [--scores PATH] [--flag value ...]
       dreamer plot --indir DIR --table [--window FROM TO]
"""


def read_config(arguments: Sequence[str]) -> PlotConfig | None:
    """Returns the settings, or prints the help and returns None."""
    known = _define()
    if {"-h", "--help"} & set(arguments):
        print(_USAGE, known.get_help(include_special_flags=False).split("\n", 2)[-1], sep="\n")
        return None
    try:
        known(["", *_for_absl(_grouped(arguments, ()), known)])
    except flags.Error as error:
        raise UsageError(f"{error}.") from None
    return PlotConfig.from_values(
        {name: known[name].value for name in known if known[name].present}
    )


def _define() -> flags.FlagValues:
    """Values stay text, for `PlotConfig` to convert and check."""
    known = flags.FlagValues()
    for name, field in PlotConfig.model_fields.items():
        text = " ".join((field.description or "").split())
        if field.annotation is bool:
            flags.DEFINE_boolean(name, field.default, text, flag_values=known)
        elif name in LISTS:
            text += f" (default: {' '.join(map(str, field.default))})" if field.default else ""
            flags.DEFINE_multi_string(name, None, text, flag_values=known)
            known[name].help = text  # Without absl's advice to repeat the flag for each value.
        else:
            default = None if field.default is None else str(field.default)
            flags.DEFINE_string(name, default, text, flag_values=known)
    flags.DEFINE_string("flagfile", None, "Insert the flags in this file.", flag_values=known)
    return known


def _grouped(arguments: Sequence[str], open_files: tuple[Path, ...]) -> dict[str, list[str]]:
    """The words after each flag, with flag files expanded. The last mention wins.

    Only two dashes start a flag. argparse would take the `-1e3` of `--ylim -1e3 0` for one.
    """
    mentions: list[tuple[str, list[str]]] = []
    for word in arguments:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            mentions.append((name.replace("-", "_"), [value] if equals else []))
        elif mentions:
            mentions[-1][1].append(word)
        else:
            raise UsageError(f"Unexpected argument {word!r}. Folders go after --indir.")
    groups: dict[str, list[str]] = {}
    for name, words in mentions:
        if name == "flagfile" and len(words) == 1:
            path = Path(os.path.realpath(os.path.expanduser(words[0])))
            if path in open_files:
                raise UsageError(f"The flag file {words[0]} includes itself.")
            groups |= _grouped(_words_in(path), (*open_files, path))
        elif name in ("nosubdir", "notable") and not words:
            groups[name[2:]] = ["False"]
        else:
            groups[name] = words
    return groups


def _words_in(path: Path) -> list[str]:
    try:
        return shlex.split(read_text(path).replace("\\\n", " "), comments=True)
    except ValueError as error:
        raise UsageError(f"Cannot read the flag file {path}: {error}.") from None


def _for_absl(groups: dict[str, list[str]], known: flags.FlagValues) -> Iterator[str]:
    """Yields `--name=value` for each word."""
    for name, words in groups.items():
        if name not in known:
            names = (f"--{flag}" for flag in known)
            raise UsageError(f"Unknown flag --{name}.{suggestion(f'--{name}', names)}")
        if len(words) > 1 and name not in LISTS:
            raise UsageError(f"--{name} takes one value, but got {shlex.join(words)}.")
        if not (words or known[name].boolean):
            raise UsageError(f"--{name} needs a value.")
        if known[name].boolean and words:
            try:
                known[name].parser.parse(words[0])
            except ValueError:
                problem = f"--{name} cannot be {words[0]!r}: it should be True or False."
                raise UsageError(problem) from None
        yield from (f"--{name}={word}" for word in words or ["True"])
