"""The `dreamer` command. Help and bad flags are answered before TensorFlow is imported."""

import sys
from collections.abc import Callable, Sequence

from dreamer_tf.agents.dreamer import forecasts
from dreamer_tf.consent import Consent
from dreamer_tf.engine.loop import agents, command, data, session
from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.engine.options import RunFlags
from dreamer_tf.errors import UsageError, exit_status, suggestion
from dreamer_tf.numerics import runtime
from dreamer_tf.registry import AGENTS, DEFAULT_AGENT
from dreamer_tf.settings import presets
from dreamer_tf.settings.flags import CommandLine
from dreamer_tf.sweep import command as sweep
from dreamer_tf.sweep.config import SweepConfig
from dreamer_tf.verbs import VERBS

_USAGE = f"""\
Trains an agent, or resumes the run in --logdir. --agent is {DEFAULT_AGENT} unless it is given, and
may be {", ".join(AGENTS)} or <module>:<class>. With --help, it chooses whose flags are listed.

usage: dreamer --logdir DIR --task dmc_walker_walk [--configs cpu] [--flag value ...]
       dreamer evaluate --logdir DIR --episodes 10
       dreamer export --logdir DIR --export_dir OUT
       dreamer imagine DIR --video OUT.mp4
       dreamer status DIR
       dreamer data PATH
       dreamer sweep --logdir DIR --tasks A,B --seeds 0-4
       dreamer plot --indir DIR --outdir OUT
       dreamer diagnose DIR/incidents/NAME
       dreamer doctor
       dreamer --version

Flags beat presets, presets beat a resumed run's saved settings, and those beat the defaults.
"""
_IMAGINE_USAGE = """\
Plays episodes with a trained Dreamer, and compares what its world model predicts with the truth.

usage: dreamer imagine RUN [--video OUT.mp4] [--flag value ...]
"""
_SWEEP_USAGE = """\
Trains each task, method and seed, into DIR/<task>/<method>/<seed>. Repeat the command to go on.

usage: dreamer sweep --logdir DIR --tasks A,B --agents X,Y --seeds 0-4 [--grid 'KEY=[A,B]']
       dreamer sweep --logdir DIR --task A --search 'KEY=loguniform(A,B)' --trials 20

The trainer's flags, such as --configs and --steps, go to every trial.
"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    runtime.claim_process()
    return exit_status(lambda: _run(words))


def _run(words: Sequence[str]) -> None:
    if words and words[0] in _COMMANDS:
        _COMMANDS[words[0]](words[1:])
    elif words and not words[0].startswith("-"):
        hint = suggestion(words[0], _COMMANDS) or " Flags are written --name value."
        raise UsageError(f"Unexpected argument {words[0]!r}.{hint}")
    elif config := read_config(words):
        session.train(config)


def read_config(arguments: Sequence[str]) -> LoopConfig | None:
    """Resolves the settings, or prints the help and returns None. Writes no file of the run."""
    given = CommandLine([*agents.all_configs(), Consent], ()).parse(arguments)
    if given.pop("help", False):
        agent = agents.named_in(given)
        line = CommandLine([agents.settings_of(agent), Consent], presets.names(agent))
        print(_USAGE, line.help(), sep="\n")
        return None
    return command.training_config(command.with_presets(given))


def _sweep(arguments: Sequence[str]) -> None:
    line = CommandLine([*agents.all_configs(), SweepConfig, Consent], ())
    # Only a first word can be its folder, or the `1` of `--seeds 0 1` would become that.
    begins_with_folder = arguments and not arguments[0].startswith("-")
    given = line.parse_with_folder(arguments) if begins_with_folder else line.parse(arguments)
    if not CommandLine([SweepConfig, Consent]).shows_help(given, _SWEEP_USAGE):
        options = SweepConfig.from_values(SweepConfig.pop_fields(given))
        sweep.run(given, options)


def _imagine(arguments: Sequence[str]) -> None:
    line = CommandLine([RunFlags, kind := forecasts.ImagineOptions])
    if not line.shows_help(flags := line.parse_with_folder(arguments), _IMAGINE_USAGE):
        options = kind.from_values(kind.pop_fields(flags))
        forecasts.show(flags, options)


def _plot(arguments: Sequence[str]) -> None:
    from dreamer_tf.runs.plots.command import main as plot

    plot(arguments)


_COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    **VERBS,
    "data": data.main,
    "imagine": _imagine,
    "sweep": _sweep,
    "plot": _plot,
}
