"""The original's flags, defined in absl and parsed the way argparse does. No TensorFlow."""

import argparse
import ast
import itertools
import json
import sys
from collections.abc import Sequence
from typing import Any, Literal, NoReturn

import pydantic
from absl import flags
from absl.flags import argparse_flags

from dreamer_tf.envs.config import Keywords
from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.guard.config import Mode
from dreamer_tf.settings import flag_files
from dreamer_tf.settings.flags import BOOLEANS
from dreamer_tf.settings.schema import Amount, Count, Precision, Size, reason_of
from softlearning_tf.algorithms.config import NOT_PORTED, not_ported

_Resources = pydantic.Json[dict[str, Amount]]
_MOST_BRACKETS = 150  # So that no parser runs out of stack.


class _Typed(flags.ArgumentParser):
    """Reads a flag as pydantic reads text. Its booleans are the original's: y, yes, t, on, 1, …"""

    def __init__(self, name: str, kind: Any) -> None:
        self._name, self._adapter = name, pydantic.TypeAdapter(kind)

    def parse(self, text: Any) -> Any:
        if text in NOT_PORTED:
            raise not_ported(text)
        try:
            return self._adapter.validate_python(text)
        except pydantic.ValidationError as error:
            reason = reason_of(error.errors()[0])
            raise UsageError(f"--{self._name} cannot be {text!r}: {reason}.") from None


class Parser(argparse_flags.ArgumentParser):
    """An argparse parser whose own flags are absl's. The namespace holds them with underscores.

    Args:
        table: Each flag's names, type, default and help.
    """

    def __init__(self, table: Sequence[tuple[str, Any, Any, str]], **options: Any) -> None:
        self._values = flags.FlagValues()
        for names, kind, default, text in table:
            name, _, short = names.partition(" ")
            text += "" if default is None else f" (Default: {default})"
            parser = _Typed(name, kind)
            flags.DEFINE(
                parser,
                name,
                default,
                text,
                self._values,
                short_name=short or None,
                module_name=sys.argv[0],
            )
        super().__init__(inherited_absl_flags=self._values, **options)
        self._booleans = booleans = {f"--{names}" for names, kind, _, _ in table if kind is bool}
        self._negations = {f"--no{flag[2:]}": f"{flag}=false" for flag in booleans}
        for action in self._actions:
            if booleans & set(action.option_strings):
                action.nargs, action.const = "?", "true"
            if "--helpfull" in action.option_strings:
                action.help = argparse.SUPPRESS
        self.add_argument("--flagfile", help="Insert the flags in this file.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._values.unparse_flags()
        words = list(flag_files.expanded(sys.argv[1:] if args is None else args))
        words = [self._negations.get(word.replace("_", "-"), word) for word in words]
        for index, (word, following) in enumerate(itertools.pairwise(words)):
            is_apart = not following.startswith("-") and following.lower() not in BOOLEANS
            if (
                is_apart
                and self._get_positional_actions()
                and word.replace("_", "-") in self._booleans
            ):
                words[index] += "=true"  # What follows is a folder, and not the flag's value.
        namespace, rest = super().parse_known_args(words, namespace)
        if namespace.flagfile:
            raise UsageError("Write --flagfile in full.")
        for flag in (self._values[name] for name in self._values):
            name = flag.name.replace("-", "_")
            if flag.present or not hasattr(namespace, name):  # `set_defaults` has put it there.
                setattr(namespace, name, flag.value)
        return namespace, rest

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        namespace, rest = self.parse_known_args(args, namespace)
        if rest and rest[0].startswith("-"):
            name = rest[0].partition("=")[0]
            raise UsageError(f"Unknown flag {name}.{suggestion(name, self._option_string_actions)}")
        if rest:
            raise UsageError(f"Unexpected argument {rest[0]!r}. Flags are written --name value.")
        return namespace

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}.")

    def _get_option_tuples(self, option_string: str) -> Any:
        """A flag's words may be joined by either hyphens or underscores."""
        name, equals, value = option_string.partition("=")
        spellings = (name, name.replace("_", "-"), "--" + name[2:].replace("-", "_"))
        found = (super(Parser, self)._get_option_tuples(s + equals + value) for s in spellings)
        return next(filter(None, found), [])


def _setting(text: str) -> tuple[tuple[str, ...], Any]:
    """`a.b=value`. The value is JSON or a Python literal, or else text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals and value):
        raise UsageError(
            f"Expected KEY=VALUE, as in algorithm_params.config.tau=0.01, not {text!r}."
        )
    return tuple(key.split(".")), _value(value)


def _value(text: str) -> Any:
    if sum(map(text.count, "[{(")) > _MOST_BRACKETS:
        raise UsageError(f"A value may hold at most {_MOST_BRACKETS} brackets.")
    try:
        return json.loads(text)
    except ValueError:
        pass
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        pass
    if text[0] + text[-1] in ("[]", "()") or (text[0] + text[-1] != "{}" and "," in text):
        inside = text[1:-1] if text[0] in "[(" else text
        if not set("[]{}()") & set(inside):
            return [_value(part.strip()) for part in inside.split(",") if part.strip()]
    if set("[]{}") & set(text):
        raise UsageError(f"Cannot read the value {text}: write it as JSON, within shell quotes.")
    return text


def _grid(text: str) -> tuple[tuple[str, ...], list[Any]]:
    key, values = _setting(text)
    if not isinstance(values, list | tuple) or not values:
        raise UsageError(f"--grid needs a list of values, as in {'.'.join(key)}=[1,2].")
    return key, list(values)


_EXAMPLE_FLAGS: list[tuple[str, Any, Any, str]] = [
    ("universe", Literal["gym", "dm_control"], "gym", "gym or dm_control."),
    ("domain", str, "Pendulum", "Such as HalfCheetah, my_module:MyEnv or walker."),
    (
        "task",
        str,
        "v0",
        "Such as v3 or walk, or a whole name, which replaces universe and domain: "
        "dmc_<domain>_<task>, gym_<id>, gym_<module>:<id> or py_<module>:<function>.",
    ),
    ("env_kwargs", Keywords, None, "The environment's keyword arguments, as JSON."),
    ("algorithm", Literal["SAC", "SQL", "XQC"], None, "SAC, SQL or XQC."),
    ("policy", Literal["gaussian"], "gaussian", "The only choice."),
    ("exp-name", str, None, "Ends the name of the experiment's folder."),
    ("mode", str, "local", "Set by the command."),
    ("run-eagerly", bool, None, "Run updates line by line, for a debugger."),
    ("local-dir", str, "~/ray_results", "Where experiments go."),
    ("seed", Count, None, "Repeats get the seeds after it. Unset: random."),
    ("total-steps", Size, None, "Environment steps, without the warm-up."),
    ("precision", Precision, None, "32 (default), 16 for loss-scaled float16, or bf16."),
    ("check_numerics", Mode, None, "guard (default), strict or off."),
    ("video-save-frequency", Count, None, "Epochs between evaluation videos."),
    ("checkpoint-frequency", Count, None, "Epochs between checkpoints; 0 for none."),
    ("checkpoint-at-end", bool, None, "Save a final checkpoint."),
    ("checkpoint-replay-pool", bool, None, "Save new experience with each checkpoint."),
    ("restore", str, None, "A checkpoint folder, or auto to go on with --exp-name in place."),
    (
        "old_episodes",
        Literal["keep", "drop"],
        None,
        "keep or drop a restored pool from other env_kwargs.",
    ),
    ("num-samples", Size, 1, "Repeats of each variant."),
    ("max-failures", Count, 3, "Retries of a trial, from its last checkpoint."),
    ("fail-fast", bool, False, "End all trials at the first failure."),
    (
        "trial-name-template",
        str,
        "id={trial.trial_id}-seed={trial.config[run_params][seed]}",
        "A Python format string.",
    ),
    ("cpus", Size, None, "CPUs that Ray schedules."),
    ("gpus", Count, None, "GPUs that Ray schedules."),
    ("resources", _Resources, None, "Ray's other resources, as JSON."),
    ("trial-cpus", Size, None, "Reserved for each trial. Unset: all, so one runs at a time."),
    ("trial-gpus", Amount, None, "Reserved for each trial; may be a fraction."),
    ("trial-extra-cpus", Count, None, "Reserved for a trial's children."),
    ("trial-extra-gpus", Amount, None, "Reserved for a trial's children."),
    ("resources-per-trial", _Resources, "{}", "JSON with cpu, gpu, extra_cpu and extra_gpu."),
    ("upload-dir", str, None, "An s3:// or gs:// folder that mirrors the trials."),
    ("include-dashboard", bool, False, "Start Ray's dashboard."),
    ("temp-dir", str, None, "Ray's scratch folder."),
    ("server-port", Count, None, "Has no effect."),
    ("confirm-remote", bool, True, "Has no effect."),
]


def get_parser(allow_policy_list: bool = False) -> argparse.ArgumentParser:
    """A new parser with the flags of an example. Add your own with `add_argument`.

    Args:
        allow_policy_list: Has no effect, since there is one kind of policy.
    """
    parser = Parser(
        _EXAMPLE_FLAGS, prog="softlearning run_example_local EXAMPLE", usage="%(prog)s [flags]"
    )
    repeated: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument(
        "--set", type=_setting, metavar="KEY=VALUE", help="Any key of the variant.", **repeated
    )
    parser.add_argument(
        "--grid", type=_grid, metavar="KEY=[A,B]", help="A trial for each value.", **repeated
    )
    return parser
