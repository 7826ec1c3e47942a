"""The `dreamer` command. Help and bad flags are answered before TensorFlow is imported."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from dreamer_tf.agents.v1.config import DreamerConfig
from dreamer_tf.errors import UsageError, exit_status
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.settings import presets
from dreamer_tf.settings.flags import CommandLine

_USAGE = """\
Trains Dreamer, or resumes the run in --logdir.

usage: dreamer --logdir DIR --task dmc_walker_walk [--configs cpu] [--flag value ...]
       dreamer diagnose DIR/incidents/NAME

Flags beat presets, presets beat a resumed run's saved settings, and those beat the defaults.
"""
_DIAGNOSE_USAGE = """\
Replays a recorded fault, and names the module that broke first. It needs only that folder.

usage: dreamer diagnose DIR/incidents/NAME"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    return exit_status(lambda: _run(words))


def _run(words: Sequence[str]) -> None:
    if words[:1] == ["diagnose"]:
        _diagnose(words[1:])
    elif config := read_config(words):
        _train(config)


def read_config(arguments: Sequence[str]) -> DreamerConfig | None:
    """Resolves the settings, or prints the help and returns None. Writes no file."""
    command_line = CommandLine(DreamerConfig, presets.names(DreamerConfig.AGENT))
    given = command_line.parse(arguments)
    if given.pop("help", False):
        print(_USAGE, command_line.help(), sep="\n")
        return None
    chosen = presets.load(DreamerConfig.AGENT, given.pop("configs", [])) | given
    logdir = DreamerConfig.from_values({"logdir": chosen.get("logdir", ".")}).logdir
    return DreamerConfig.from_values(RunFolder(logdir).saved_settings() | chosen)


def _train(config: DreamerConfig) -> None:
    from dreamer_tf.envs.tasks import find_task
    from dreamer_tf.numerics import runtime

    task = find_task(config.task, config.seed, config.action_repeat, config.time_limit)
    device = runtime.start(config.gpu_growth, config.deterministic, config.devices)

    from dreamer_tf.agents.training import train
    from dreamer_tf.agents.v1.method import DreamerMethod

    train(config, task, DreamerMethod, device)


def _diagnose(arguments: Sequence[str]) -> None:
    from dreamer_tf.guard import incidents
    from dreamer_tf.numerics import runtime

    if {"-h", "--help"} & set(arguments):
        print(_DIAGNOSE_USAGE)
        return
    if len(arguments) != 1:
        raise UsageError("diagnose takes one incident folder, such as DIR/incidents/0001-step5000.")
    folder = Path(os.path.expanduser(arguments[0]))
    incident = incidents.read(folder, DreamerConfig.AGENT)
    config = DreamerConfig.from_values(incident["recipe"]["settings"])
    runtime.start()

    from dreamer_tf.agents.diagnose import diagnose
    from dreamer_tf.agents.v1.method import DreamerMethod

    print(diagnose(folder, incident, config, DreamerMethod))
