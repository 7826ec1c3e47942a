"""The `dreamer` command. Help and bad flags are answered before TensorFlow is imported."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from dreamer_tf import operations, sweep
from dreamer_tf.agents import versions
from dreamer_tf.agents.config import EvaluationConfig, ExportConfig, LoopConfig
from dreamer_tf.consent import Consent
from dreamer_tf.errors import UsageError, exit_status, suggestion
from dreamer_tf.settings import presets
from dreamer_tf.settings.flags import CommandLine
from dreamer_tf.settings.schema import Settings

_Options = TypeVar("_Options", bound=Settings)

_USAGE = """\
Trains Dreamer, or resumes the run in --logdir. For DreamerV3, give --agent v3, with --help too.

usage: dreamer --logdir DIR --task dmc_walker_walk [--configs cpu] [--flag value ...]
       dreamer evaluate --logdir DIR --episodes 10
       dreamer export --logdir DIR --export_dir OUT
       dreamer sweep --logdir DIR --tasks A,B --seeds 0,1,2
       dreamer plot --indir DIR --outdir OUT
       dreamer diagnose DIR/incidents/NAME

Flags beat presets, presets beat a resumed run's saved settings, and those beat the defaults.
"""
_EVALUATE_USAGE = """\
Prints a trained agent's returns. It changes nothing in the run folder.

usage: dreamer evaluate [--logdir] DIR [--flag value ...]

The trainer's flags, such as --seed, --envs and --eval_env_kwargs, beat the saved settings. A
folder of the original program needs the flags of its run.
"""
_EXPORT_USAGE = """\
Writes a trained agent's policy as a SavedModel.

usage: dreamer export [--logdir] DIR [--flag value ...]

A folder of the original program also needs the flags of its run.
"""
_SWEEP_USAGE = """\
Trains each task with each seed, into DIR/<task>/<method>/<seed>. Repeat the command to go on.

usage: dreamer sweep --logdir DIR --tasks A,B --seeds 0,1,2 [--flag value ...]

The trainer's flags, such as --configs and --steps, go to every trial.
"""
_DIAGNOSE_USAGE = """\
Replays a recorded fault, and names the module that broke first. It needs only that folder.

usage: dreamer diagnose DIR/incidents/NAME"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    return exit_status(lambda: _run(words))


def _run(words: Sequence[str]) -> None:
    if words and words[0] in _COMMANDS:
        _COMMANDS[words[0]](words[1:])
    elif words and not words[0].startswith("-"):
        hint = suggestion(words[0], _COMMANDS) or " Flags are written --name value."
        raise UsageError(f"Unexpected argument {words[0]!r}.{hint}")
    elif config := read_config(words):
        operations.train(config)


def read_config(arguments: Sequence[str]) -> LoopConfig | None:
    """Resolves the settings, or prints the help and returns None. Writes no file of the run."""
    given = CommandLine([*versions.CONFIGS.values(), Consent], ()).parse(arguments)
    if given.pop("help", False):
        agent = versions.named_in(given)
        line = CommandLine([versions.CONFIGS[agent], Consent], presets.names(agent))
        print(_USAGE, line.help(), sep="\n")
        return None
    return operations.training_config(operations.with_presets(given))


def _read_options(
    kind: type[_Options], usage: str, arguments: Sequence[str]
) -> tuple[dict[str, Any], _Options] | None:
    """The trainer's flags that were given and the command's own, or None after the help."""
    line = CommandLine([*versions.CONFIGS.values(), kind, Consent], ())
    if arguments and not arguments[0].startswith("-"):
        given = line.parse(arguments[1:]) | {"logdir": arguments[0]}
    else:
        given, words = line.parse_with_words(arguments)
        # In a sweep, the `1` of `--seeds 0 1` must not become its folder.
        if len(words) == 1 and "logdir" not in given and kind is not sweep.SweepConfig:
            given["logdir"] = words[0]
        else:
            given = line.parse(arguments)
    if given.pop("help", False):
        print(usage, CommandLine([kind, Consent], None).help(), sep="\n")
        return None
    own = {name: given.pop(name) for name in kind.model_fields if name in given}
    return operations.with_presets(given), kind.from_values(own)


def _evaluate(arguments: Sequence[str]) -> None:
    if found := _read_options(EvaluationConfig, _EVALUATE_USAGE, arguments):
        operations.evaluate(*found)


def _export(arguments: Sequence[str]) -> None:
    if found := _read_options(ExportConfig, _EXPORT_USAGE, arguments):
        chosen, options = found
        operations.export(chosen, options.checkpoint, options.export_dir)


def _sweep(arguments: Sequence[str]) -> None:
    if found := _read_options(sweep.SweepConfig, _SWEEP_USAGE, arguments):
        sweep.run(*found)


def _plot(arguments: Sequence[str]) -> None:
    from dreamer_tf.runs.plots import command

    command.main(arguments)


def _diagnose(arguments: Sequence[str]) -> None:
    from dreamer_tf.guard import incidents
    from dreamer_tf.numerics import runtime

    if {"-h", "--help"} & set(arguments):
        print(_DIAGNOSE_USAGE)
        return
    if len(arguments) != 1:
        raise UsageError("diagnose takes one incident folder, such as DIR/incidents/0001-step5000.")
    incident = incidents.read(Path(os.path.expanduser(arguments[0])), *versions.CONFIGS)
    config = versions.config_from(incident["recipe"]["settings"])
    runtime.start()

    from dreamer_tf.agents.diagnose import diagnose

    print(diagnose(incident, config, versions.build))


_COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    "evaluate": _evaluate,
    "export": _export,
    "sweep": _sweep,
    "plot": _plot,
    "diagnose": _diagnose,
}
