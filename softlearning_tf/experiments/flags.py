"""The flags of an example, and the argparse adapter that `get_parser` returns. No TensorFlow."""

import argparse
import ast
import functools
import json
import sys
from typing import Any, Literal, NoReturn

import pydantic

from dreamer_tf.envs.config import Keywords
from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.guard.config import Mode
from dreamer_tf.settings.flags import CommandLine
from dreamer_tf.settings.schema import Amount, Count, Precision, Settings, Size
from softlearning_tf.experiments.variant import NOT_PORTED, not_ported

_Resources = pydantic.Json[dict[str, Amount]]
_MOST_BRACKETS = 150  # So that no parser runs out of stack.
_UNDERSCORED = ("env_kwargs", "check_numerics", "old_episodes")  # As `dreamer` writes them.


class ExampleFlags(Settings):
    """The flags of `run_example_local` and its siblings."""

    universe: Literal["gym", "dm_control"] = "gym"
    """gym or dm_control."""
    domain: str = "Pendulum"
    """The environment, such as HalfCheetah, my_module:MyEnv or walker."""
    task: str = "v0"
    """Its version or task, such as v3 or walk. A full name replaces universe and domain:
    dmc_<domain>_<task>, gym_<id>, gym_<module>:<id> or py_<module>:<function>."""
    env_kwargs: Keywords | None = None
    """The environment's keyword arguments, as JSON."""
    algorithm: Literal["SAC", "SQL", "XQC"] | None = None
    """SAC, SQL or XQC."""
    policy: Literal["gaussian"] = "gaussian"
    """The kind of policy. Only gaussian exists."""
    exp_name: str | None = None
    """The suffix of the experiment's folder name."""
    mode: str = "local"
    """Set by the command."""
    run_eagerly: bool | None = None
    """Run TensorFlow eagerly, for debugging."""
    local_dir: str = "~/ray_results"
    """The folder that holds the experiments."""
    seed: Count | None = None
    """The first trial's seed. Repeats count up from it. Unset: random."""
    total_steps: Size | None = None
    """Environment steps, without the warm-up."""
    precision: Precision | None = None
    """32 (default), 16 for loss-scaled float16, or bf16."""
    check_numerics: Mode | None = None
    """guard (default), strict or off."""
    video_save_frequency: Count | None = None
    """Epochs between evaluation videos."""
    checkpoint_frequency: Count | None = None
    """Epochs between checkpoints; 0 for none."""
    checkpoint_at_end: bool | None = None
    """Save a final checkpoint."""
    checkpoint_replay_pool: bool | None = None
    """Save the replay pool with each checkpoint."""
    restore: str | None = None
    """A checkpoint folder, or auto to resume the experiment --exp-name in its own folder."""
    old_episodes: Literal["keep", "drop"] | None = None
    """Whether to keep or drop a restored replay pool that was collected with other env_kwargs."""
    num_samples: Size = 1
    """Repeats of each variant."""
    max_failures: Count = 3
    """Retries of a trial, from its last checkpoint."""
    fail_fast: bool = False
    """End all trials at the first failure."""
    trial_name_template: str = "id={trial.trial_id}-seed={trial.config[run_params][seed]}"
    """The trials' names, as a Python format string."""
    cpus: Size | None = None
    """CPUs that Ray schedules."""
    gpus: Count | None = None
    """GPUs that Ray schedules."""
    resources: _Resources | None = None
    """Ray's other resources, as JSON."""
    trial_cpus: Size | None = None
    """CPUs for each trial. Unset: all, shared among the GPUs."""
    trial_gpus: Amount | None = None
    """GPUs for each trial; may be a fraction. Unset: 1 if Ray has any."""
    trial_extra_cpus: Count | None = None
    """CPUs for a trial's child processes."""
    trial_extra_gpus: Amount | None = None
    """GPUs for a trial's child processes."""
    resources_per_trial: _Resources = pydantic.Field(default_factory=dict, validate_default=False)
    """JSON with cpu, gpu, extra_cpu and extra_gpu."""
    upload_dir: str | None = None
    """An s3:// or gs:// folder that mirrors the trials."""
    include_dashboard: bool = False
    """Start Ray's dashboard."""
    temp_dir: str | None = None
    """Ray's scratch folder."""
    server_port: Count | None = None
    """Has no effect."""
    confirm_remote: bool = True
    """Has no effect."""


class _Adapter(argparse.ArgumentParser):
    """Lets `CommandLine` read `ExampleFlags`, and argparse the flags that an example adds."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        fields = ExampleFlags.model_fields
        self._line = CommandLine([ExampleFlags], None, [*fields, "flagfile"], dashed=True)
        for name, default in ExampleFlags():
            shown = "" if default is None else f" (Default: {default})"
            self.add_argument(
                _written(name),
                type=functools.partial(_converted, name),
                default=default,
                help=f"{fields[name].description}{shown}",
            )
        self.add_argument("--flagfile", help="Insert the flags in this file.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        ours = {*map(_written, ExampleFlags.model_fields), "--flagfile"}
        tokens = self._line.tokens(
            sys.argv[1:] if args is None else args,
            has_words=bool(self._get_positional_actions()),
            foreign=self._option_string_actions.keys() - ours,
        )
        words = [f"{_written(name)}={value}" if name else value for name, value in tokens]
        return super().parse_known_args(words, namespace)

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
        """Lets the words of an example's own flags be joined by hyphens or underscores too."""
        name, equals, value = option_string.partition("=")
        spellings = (name, name.replace("_", "-"), "--" + name[2:].replace("-", "_"))
        found = (super(_Adapter, self)._get_option_tuples(s + equals + value) for s in spellings)
        return next(filter(None, found), [])


def _written(name: str) -> str:
    return f"--{name if name in _UNDERSCORED else name.replace('_', '-')}"


def _converted(name: str, text: str) -> Any:
    if text in NOT_PORTED:
        raise not_ported(text)
    try:
        return getattr(ExampleFlags.from_values({name: text}), name)
    except UsageError as error:
        raise UsageError(str(error).replace(f"--{name}", _written(name), 1)) from None


def _setting(text: str) -> tuple[tuple[str, ...], Any]:
    """Reads `a.b=value`. The value is JSON or a Python literal, or else text."""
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


def get_parser(allow_policy_list: bool = False) -> argparse.ArgumentParser:
    """Returns a new parser with the flags of an example. Add your own with `add_argument`.

    Args:
        allow_policy_list: Has no effect, since there is one kind of policy.
    """
    parser = _Adapter(prog="softlearning run_example_local EXAMPLE", usage="%(prog)s [flags]")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument(
        "--set", type=_setting, metavar="KEY=VALUE", help="Any key of the variant.", **repeated
    )
    parser.add_argument(
        "--grid", type=_grid, metavar="KEY=[A,B]", help="A trial for each value.", **repeated
    )
    return parser
