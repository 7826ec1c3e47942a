"""The subcommands that both commands share, such as `evaluate` and `export`."""

import os
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from dreamer_tf import doctor, own_code, registry
from dreamer_tf.consent import Consent
from dreamer_tf.engine import evaluation, export
from dreamer_tf.engine.loop import agents, command
from dreamer_tf.engine.loop.stored_run import AgentRun
from dreamer_tf.engine.options import (
    CheckpointChoice,
    EvaluationOptions,
    ExportOptions,
    RunFlags,
    StatusOptions,
)
from dreamer_tf.engine.stored_run import StoredRun, system_in, system_of
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.diagnose import incidents
from dreamer_tf.numerics import runtime
from dreamer_tf.runs import summary
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.settings.flags import HELP_FLAGS, CommandLine
from dreamer_tf.version import __version__

_Options = TypeVar("_Options", bound=CheckpointChoice)

_EVALUATE_USAGE = """\
Plays episodes with a trained agent, and prints their returns. The run folder stays unchanged.

usage: evaluate [--logdir] RUN [--flag value ...]
       evaluate SAVED.npz [--flag value ...]

For a run of the dreamer command, environment flags such as --envs and --env_kwargs override the
saved settings. A run of the original Dreamer needs the flags that it was trained with.
"""
_EXPORT_USAGE = """\
Saves a trained agent's policy as a SavedModel, and with --format also as ONNX or LiteRT.

usage: export [--logdir] RUN [--flag value ...]

A run of the original Dreamer needs the flags that it was trained with.
"""
_STATUS_USAGE = """\
Shows a run's progress, returns and faults, and likely reasons if it is not learning.

usage: status [--logdir] RUN [--json]

The run may still be training. A folder of several runs gives a row for each.
"""
_DIAGNOSE_USAGE = """\
Repeats the computation that gave a NaN or an infinity, and names the module that failed first.

usage: diagnose RUN/incidents/NAME [--allow_code]
"""
_DOCTOR_USAGE = """\
Checks that every agent can train on this machine. You can paste the output into a bug report.

usage: doctor"""


def _evaluate(words: Sequence[str]) -> None:
    if found := _read(EvaluationOptions, _EVALUATE_USAGE, words):
        system, flags, options = found
        evaluation.report(
            system(flags, options.checkpoint).evaluate(options), options.video, Console().say
        )
        if options.record:
            Console().say(f"Recorded the episodes in {options.record}")


def _export(words: Sequence[str]) -> None:
    if found := _read(ExportOptions, _EXPORT_USAGE, words):
        system, flags, options = found
        if "seed" in flags and system is not AgentRun:
            raise UsageError("--seed has no effect on export. Leave it out.")
        directory = options.export_dir or RunFolder(_logdir(flags)).export
        export.export(system(flags, options.checkpoint).policies(), directory, options)


def _status(words: Sequence[str]) -> None:
    line = CommandLine([StatusOptions])
    if line.shows_help(flags := line.parse_with_folder(words), _STATUS_USAGE):
        return
    options = StatusOptions.from_values(flags)
    runs = [summary.summary(folder) for folder in summary.runs_below(options.logdir)]
    if options.json:
        print(summary.as_json(runs))
    else:
        print(summary.as_table(runs, options.logdir) if runs[1:] else summary.in_words(runs[0]))


def _diagnose(words: Sequence[str]) -> None:
    line = CommandLine([Consent])
    given, words = line.parse_with_words(words)
    if line.shows_help(given, _DIAGNOSE_USAGE):
        return
    if len(words) != 1:
        raise UsageError("diagnose takes one incident folder, such as DIR/incidents/0001-step5000.")
    incident = incidents.read(folder := Path(os.path.expanduser(words[0])))
    own_code.admit(incident["recipe"].get("settings", {}), given, folder)
    system = system_of(incident["recipe"]["agent"])
    runtime.start()
    from dreamer_tf.guard.recover.recovery import reproduce

    print(reproduce(incident, *system.rebuild(incident)))


def _doctor(words: Sequence[str]) -> None:
    if HELP_FLAGS & set(words):
        print(_DOCTOR_USAGE)
    elif words:
        raise UsageError("doctor takes no arguments. CUDA_VISIBLE_DEVICES chooses its GPU.")
    else:
        doctor.examine(Console().say)


def _read(
    kind: type[_Options], usage: str, words: Sequence[str]
) -> tuple[type[StoredRun], dict[str, Any], _Options] | None:
    """Returns the run's class, its flags and the subcommand's options, or None after the help."""
    abbreviated = [*kind.model_fields, *RunFlags.model_fields]
    line = CommandLine([kind, RunFlags, *agents.all_configs()], (), abbreviated)
    flags = line.parse_with_folder(words)
    if CommandLine([RunFlags, kind]).shows_help(flags, usage):
        return None
    options = kind.from_values(kind.pop_fields(flags))
    if "logdir" in (own := command.with_own_files(flags)):
        flags["logdir"] = own["logdir"]
    if (path := _logdir(flags)).is_file() and "checkpoint" not in options.model_fields_set:
        flags["logdir"], options = path.parent, options.model_copy(update={"checkpoint": str(path)})
    system = system_in(_logdir(flags), Path(os.path.expanduser(options.checkpoint)))
    if options.example:
        pkgutil.resolve_name(registry.LOAD_EXAMPLE)(options.example)
    return system, flags, options


def _logdir(flags: Mapping[str, Any]) -> Path:
    return RunFlags.from_values({"logdir": flags.get("logdir", ".")}).logdir


VERBS: dict[str, Callable[[Sequence[str]], None]] = {
    "evaluate": _evaluate,
    "export": _export,
    "status": _status,
    "diagnose": _diagnose,
    "doctor": _doctor,
    "--version": lambda _: print(f"dreamer-tf {__version__}"),
}
