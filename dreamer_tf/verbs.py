"""`evaluate`, `export`, `status`, `diagnose` and `doctor`. Both commands have them."""

import importlib.metadata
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
from dreamer_tf.settings.flags import CommandLine

_Options = TypeVar("_Options", bound=CheckpointChoice)

_EVALUATE_USAGE = """\
Prints a trained agent's returns. It changes nothing in the run folder.

usage: evaluate [--logdir] RUN [--flag value ...]
       evaluate SAVED.npz [--flag value ...]

For a run that dreamer trained, flags that shape the episodes, such as --envs and --env_kwargs, beat
the saved settings. Those for training are refused. A folder of the original Dreamer needs the flags
of its run.
"""
_EXPORT_USAGE = """\
Writes a trained agent's policy as a SavedModel, and if asked for ONNX or LiteRT.

usage: export [--logdir] RUN [--flag value ...]

A folder of the original Dreamer also needs the flags of its run.
"""
_STATUS_USAGE = """\
Says how far a run is, how it scores, what the guard has done, and why it may not be learning.

usage: status [--logdir] RUN [--json]

The run may be live. A folder of several runs gives a row for each.
"""
_DIAGNOSE_USAGE = """\
Replays a recorded fault, and names the module that broke first. It needs only that folder.

usage: diagnose RUN/incidents/NAME [--allow_code]"""
_DOCTOR_USAGE = """\
Checks that every agent can train on this machine. Its output is fit for a bug report.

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
    given, words = CommandLine([Consent]).parse_with_words(words)
    if given.pop("help", False):
        print(_DIAGNOSE_USAGE)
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
    if {"-h", "--help"} & set(words):
        print(_DOCTOR_USAGE)
    elif words:
        raise UsageError("doctor takes no arguments. CUDA_VISIBLE_DEVICES chooses its GPU.")
    else:
        doctor.examine(Console().say)


def _version(_: Sequence[str]) -> None:
    print(f"dreamer-tf {importlib.metadata.version('dreamer-tf')}")


def _read(
    kind: type[_Options], usage: str, words: Sequence[str]
) -> tuple[type[StoredRun], dict[str, Any], _Options] | None:
    """Returns the run's system, the other flags and the verb's own, or None after the help."""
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
    "--version": _version,
}
