"""Reads `plot`'s command line, whose lists are separated by spaces, through absl."""

import shlex
from collections.abc import Iterable, Iterator, Sequence

from absl.flags import FlagValues

from dreamer_tf.errors import UsageError
from dreamer_tf.runs.plots.config import LISTS, PlotConfig
from dreamer_tf.settings import flag_files, flags

_USAGE = """\
Draws the runs in metrics.jsonl and progress.csv files: a panel for each task, with the mean and
deviation over seeds for each method.

usage: dreamer plot --indir DIR [DIR ...] [--bins 3e4] [--scores PATH] [--flag value ...]
       dreamer plot --indir DIR --table [--statistic iqm --overall] [--csv FILE]
"""


def read_config(arguments: Sequence[str]) -> PlotConfig | None:
    """Returns the settings, or prints the help and returns None."""
    known = flags.define([PlotConfig], LISTS)
    if {"-h", "--help"} & set(arguments):
        print(_USAGE, flags.help_of(known), sep="\n")
        return None
    groups = _grouped(flag_files.expanded(arguments))
    given, _ = flags.read(known, _for_absl(groups, known))
    return PlotConfig.from_values(given)


def _grouped(arguments: Iterable[str]) -> dict[str, list[str]]:
    """The words after each flag. The last mention wins.

    Only two dashes start a flag. argparse would take the `-1e3` of `--ylim -1e3 0` for one.
    """
    groups: dict[str, list[str]] = {}
    for word in arguments:
        if word in ("--nosubdir", "--notable", "--nooverall"):
            words = groups[word[4:]] = ["False"]
        elif word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            words = groups[name.replace("-", "_")] = [value] if equals else []
        elif groups:
            words.append(word)
        else:
            raise UsageError(f"Unexpected argument {word!r}. Folders go after --indir.")
    return groups


def _for_absl(groups: dict[str, list[str]], known: FlagValues) -> Iterator[str]:
    """Yields `--name=value` for each word."""
    for name, words in groups.items():
        if not (flags.named(known, name).boolean or words):
            raise UsageError(f"--{name} needs a value.")
        if len(words) > 1 and name not in LISTS:
            raise UsageError(f"--{name} takes one value, but got {shlex.join(words)}.")
        yield from (flags.assignment(known, name, word) for word in words or ["True"])
