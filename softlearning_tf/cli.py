"""The `softlearning` command. Help and bad flags are answered before TensorFlow is imported."""

import functools
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence

import pydantic

from dreamer_tf.consent import Consent
from dreamer_tf.engine.evaluation import describe_return, describe_returns
from dreamer_tf.errors import UsageError, exit_status, suggestion
from dreamer_tf.numerics import runtime
from dreamer_tf.runs.video import write_video
from dreamer_tf.settings.flags import HELP_FLAGS, CommandLine
from dreamer_tf.settings.schema import Count, Size, UserPath
from dreamer_tf.verbs import VERBS
from softlearning_tf.experiments import examples, plan
from softlearning_tf.experiments.flags import get_parser
from softlearning_tf.experiments.system import VIDEO_VIEW, TrialRun
from softlearning_tf.experiments.variant import View
from softlearning_tf.exploration import command as max_command
from softlearning_tf.mlagents import command as mlagents_command

_USAGE = """\
Trains SAC, SQL or XQC, explores with MAX, or trains Unity ML-Agents behaviours.
usage: softlearning COMMAND [flags]

  run_example_local EXAMPLE    Train SAC, SQL or XQC, on Ray Tune if need be
  run_example_debug EXAMPLE    Train eagerly, and stop at the first error
  run_example_dry EXAMPLE      Print the settings and the number of trials
  run_example_cluster EXAMPLE  Train on a running Ray cluster
  simulate_policy CHECKPOINT   Print a policy's returns, and save videos
  max with max_explore ...     Explore with MAX
  mlagents CONFIG.yaml ...     Train like mlagents-learn, or record a .demo
  evaluate RUN                 Score a trained agent
  export RUN                   Save its policy to deploy
  status RUN                   Show progress and problems
  diagnose DIR                 Find what caused a NaN
  doctor                       Check this machine
  --version                    Print the version

EXAMPLE is examples.development, examples.multi_goal or a module of your own:
  softlearning run_example_local examples.development --algorithm SAC \\
    --domain Pendulum --task v0

RUN is the folder of a run, a trial or a checkpoint.
For all flags of a command, give COMMAND --help."""

_SIMULATE_USAGE = """\
Prints a policy's returns, and saves videos.

usage: softlearning simulate_policy CHECKPOINT [flags]
"""


class _SimulateFlags(Consent):
    max_path_length: Size | None = None
    """The most steps in a rollout. Unset: the environment's limit, at most 1000."""
    num_rollouts: Size = 10
    """Rollouts to play."""
    render_kwargs: pydantic.Json[View] = pydantic.Field(
        default_factory=View, validate_default=False
    )
    """How to render, as JSON with the keys mode, width, height and camera_id."""
    video_save_path: UserPath | None = None
    """A folder for one video of each rollout."""
    deterministic: bool = False
    """Take the policy's median action, and not a sample."""
    seed: Count = 0
    """Seeds the environment and the actions."""
    example: str | None = None
    """The module that registers the environment."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    runtime.claim_process()
    try:
        return exit_status(lambda: _run(words))
    except SystemExit as end:  # argparse has printed the help.
        return int(end.code or 0)


def _run(words: Sequence[str]) -> None:
    if not words or words[0] in HELP_FLAGS:
        print(_USAGE)
        return
    name = words[0] if words[0] in _COMMANDS else words[0].replace("-", "_")
    if name not in _COMMANDS:
        raise UsageError(f"Unknown command {words[0]}.{suggestion(name, _COMMANDS)}")
    _COMMANDS[name](words[1:])


def _run_example(mode: str, words: Sequence[str]) -> None:
    words = ["--help" if word in HELP_FLAGS else word for word in words]
    if words[:1] == ["--help"]:
        words = ["examples.development", "--help"]
    if not words or words[0].startswith("-"):
        raise UsageError("Name an example first, such as examples.development.")
    example = examples.load(words[0])
    # An example's parser need not be ours, but the launcher needs all of our flags.
    defaults = vars(get_parser().parse_args([]))
    args = Namespace(**defaults | vars(example.get_parser().parse_args(words[1:])))
    args.mode = "debug" if mode == "cluster" and args.mode == "debug" else mode
    if args.mode == "debug" and args.run_eagerly is None:
        args.run_eagerly = True
    say_once = functools.cache(functools.partial(print, flush=True))
    experiment = plan.make_plan(words[0], example, args, say_once)
    while mode != "dry" and not plan.claim(experiment, args):
        experiment = plan.make_plan(words[0], example, args, say_once)
    if mode == "dry":
        print(plan.describe(experiment, args))
    else:
        plan.launch(experiment, args, say_once)


def _launch_in_cloud(words: Sequence[str]) -> None:
    raise UsageError(
        "Start a cluster with Ray's own `ray up CONFIG.yaml`, then run "
        "`ray job submit -- softlearning run_example_cluster EXAMPLE [flags]`."
    )


def _simulate_policy(words: Sequence[str]) -> None:
    short = {"l": "max_path_length", "n": "num_rollouts", "r": "render_kwargs"}
    abbreviated = [*_SimulateFlags.model_fields, "help"]
    line = CommandLine([_SimulateFlags], None, abbreviated, aliases=short, dashed=True)
    flags, paths = line.parse_with_words(words)
    if line.shows_help(flags, _SIMULATE_USAGE):
        return
    if len(paths) != 1:
        raise UsageError("simulate_policy takes one checkpoint folder.")
    args = _SimulateFlags.from_values(flags)
    videos, view = args.video_save_path, args.render_kwargs
    if view.mode == "human" and videos:
        raise UsageError("Videos need the mode rgb_array, not human.")
    has_display = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ)
    if view.mode == "human" and not has_display:
        print("There is no display, so nothing is shown. --video-save-path saves videos.")
    shown = videos or (view.mode == "human" and has_display)
    seen = VIDEO_VIEW.model_copy(update=view.model_dump(exclude_unset=True)) if shown else None
    if args.example:
        examples.load(args.example)
    run = TrialRun({"logdir": paths[0], "seed": args.seed, "allow_code": args.allow_code})
    count, returns = args.num_rollouts, []
    filmed = count if videos else 0
    rollouts = run.rollouts(count, args.deterministic, args.max_path_length, seen, filmed)
    for number, (_, [episode], frames, rate) in enumerate(rollouts):
        returns.append(episode.score)
        print(f"Rollout {number}: {describe_return(episode.score)} in {episode.length} steps.")
        if videos:
            write_video(videos / f"episode_{number}.mp4", frames, rate)
    print(describe_returns(returns))


_COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    **{
        f"{verb}_example_{mode}": functools.partial(_run_example, mode)
        for verb in ("run", "launch")
        for mode in ("local", "debug", "dry")
    },
    "run_example_cluster": functools.partial(_run_example, "cluster"),
    **{f"launch_example_{cloud}": _launch_in_cloud for cloud in ("cluster", "gce", "ec2")},
    "simulate_policy": _simulate_policy,
    "max": max_command.main,
    "mlagents": mlagents_command.main,
    **VERBS,
}
