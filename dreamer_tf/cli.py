"""The `dreamer` command. Help and bad flags are answered before TensorFlow is imported."""

import errno
import signal
import sys
from collections.abc import Sequence

from dreamer_tf.agents.v1.config import DreamerConfig
from dreamer_tf.errors import Interrupted, RunError
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.settings import presets
from dreamer_tf.settings.flags import CommandLine

_USAGE = """\
Trains Dreamer, or resumes the run in --logdir.

usage: dreamer --logdir DIR --task dmc_walker_walk [--configs cpu] [--flag value ...]

Flags beat presets, presets beat a resumed run's saved settings, and those beat the defaults.
"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    try:
        if config := read_config(sys.argv[1:] if arguments is None else arguments):
            _train(config)
        return 0
    except KeyboardInterrupt:  # During start-up, or pressed twice.
        failure: RunError = Interrupted(signal.SIGINT)
    except RunError as error:
        failure = error
    except OSError as error:
        advice = " Make room, and run the same command to resume."
        failure = RunError(
            f"{error}.{advice if error.errno in (errno.ENOSPC, errno.EDQUOT) else ''}"
        )
    print(failure, file=sys.stderr)
    return failure.exit_code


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
    device = runtime.start(config.gpu_growth, config.deterministic)

    from dreamer_tf.agents.training import train
    from dreamer_tf.agents.v1.method import DreamerMethod

    train(config, task, DreamerMethod, device)
