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
from dreamer_tf.registry import AGENTS, DEFAULT_AGENT, FAMILIES
from dreamer_tf.settings import presets
from dreamer_tf.settings.flags import CommandLine
from dreamer_tf.sweep import command as sweep
from dreamer_tf.sweep.config import SweepConfig
from dreamer_tf.verbs import VERBS

_USAGE = f"""\
Trains a reinforcement learning agent. The same command resumes a stopped run.
usage: dreamer --logdir DIR --task dmc_walker_walk --configs cpu_quick_state

  --logdir DIR     The folder for the run's checkpoints and logs
  --task NAME      dmc_<domain>_<task>, gym_<id>, atari_<game>, py_<module>:<fn>
  --agent NAME     {", ".join(AGENTS)}, or your own <module>:<class>.
                   {" and ".join(FAMILIES)} are versions of Dreamer. The default is {DEFAULT_AGENT}
  --configs A,B    Presets or YAML files. debug makes a tiny trial run
  --observation O  What the agent sees: image, state or both
  --steps N        Environment steps to train for, such as 1e6
  --envs N         Environments to run in parallel
  --seed N         The random seed
  --dataset PATH   Recorded episodes to learn from
  --init_from RUN  Start from the weights of another run

Other commands, as in `dreamer evaluate RUN`. Each has its own --help.
  evaluate RUN  Score a trained agent        sweep      Train many runs
  export RUN    Save its policy to deploy    plot       Draw learning curves
  status RUN    Show progress and problems   data PATH  Check a dataset
  imagine RUN   Test a world model           doctor     Check this machine
  diagnose DIR  Find what caused a NaN       --version  Print the version

For all flags, give --helpfull, or for another agent's, --agent NAME --help."""
_FULL_USAGE = """\
Trains an agent, or resumes the run in --logdir. These are all the flags of --agent {}.

Flags override presets, which override a resumed run's saved settings, which override the defaults.
"""
_IMAGINE_USAGE = """\
Plays episodes with a trained Dreamer, and compares its world model's predictions with the truth.

usage: dreamer imagine RUN [--video OUT.mp4] [--flag value ...]
"""
_SWEEP_USAGE = """\
Trains each task, method and seed, in DIR/<task>/<method>/<seed>. The same command resumes.

usage: dreamer sweep --logdir DIR --tasks A,B --agents X,Y --seeds 0-4 [--grid 'KEY=[A,B]']
       dreamer sweep --logdir DIR --task A --search 'KEY=loguniform(A,B)' --trials 20

Training flags, such as --configs and --steps, apply to every run.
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
    if not given.pop("help", False):
        return command.training_config(command.with_presets(given))
    if "agent" in given or "--helpfull" in arguments:
        agent = agents.named_in(given)
        line = CommandLine([agents.settings_of(agent), Consent], presets.names(agent))
        print(_FULL_USAGE.format(agent), line.help(), sep="\n")
    else:
        print(_USAGE)
    return None


def _sweep(arguments: Sequence[str]) -> None:
    line = CommandLine([*agents.all_configs(), SweepConfig, Consent], ())
    # The folder must come first, or `--seeds 0 1` would train in a folder named 1.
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
