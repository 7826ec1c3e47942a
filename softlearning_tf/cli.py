"""The `softlearning` command. Help and bad flags are answered before TensorFlow is imported."""

import functools
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import pydantic

from dreamer_tf.consent import Consent
from dreamer_tf.errors import UsageError, exit_status, suggestion
from dreamer_tf.guard import incidents
from dreamer_tf.numerics import runtime
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.settings.schema import Count, Size, UserPath
from softlearning_tf.algorithms import examples
from softlearning_tf.algorithms.config import AGENT, View
from softlearning_tf.algorithms.experiments import folders, launch, plan
from softlearning_tf.algorithms.flags import Parser, get_parser
from softlearning_tf.algorithms.simulate import Simulation, export_checkpoint, simulate
from softlearning_tf.exploration import command as max_command
from softlearning_tf.exploration import config as max_config
from softlearning_tf.exploration import operations as max_operations
from softlearning_tf.mlagents import command as mlagents_command
from softlearning_tf.mlagents import config as mlagents_config
from softlearning_tf.mlagents import operations as mlagents_operations

_USAGE = """\
Trains SAC or SQL, explores with MAX, or trains Unity ML-Agents behaviours.

usage: softlearning COMMAND EXAMPLE [flags]

  run_example_local EXAMPLE    Train; several trials run on Ray Tune.
  run_example_debug EXAMPLE    Train eagerly in this process, and stop at the first error.
  run_example_dry EXAMPLE      Print the variant and the number of trials.
  run_example_cluster EXAMPLE  Train on a running Ray cluster.
  simulate_policy CHECKPOINT   Print a policy's returns, and save videos.
  max with max_explore ...     Explore with MAX.
  mlagents CONFIG.yaml ...     Train like mlagents-learn, or record a .demo.
  evaluate RUN                 Print the returns of a run's policies.
  export RUN                   Write them as SavedModels.
  diagnose INCIDENT            Replay a recorded fault.

EXAMPLE is examples.development, examples.multi_goal or a module of your own. RUN is the folder of
a run, a trial or a checkpoint. Add --help for a command's flags. For instance:

  softlearning run_example_local examples.development --algorithm SAC --domain Pendulum --task v0"""

# By the name in their run folders and incidents: what can `evaluate`, `export` and `diagnose` them.
_SYSTEMS: dict[str | None, ModuleType] = {
    max_config.AGENT: max_operations,
    mlagents_config.AGENT: mlagents_operations,
}
_VIDEO_SIDE = 480
_CODE_FLAGS = (
    ("example", str, None, "The module that registers the environment."),
    ("allow-code", bool, False, Consent.model_fields["allow_code"].description or ""),
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        return exit_status(lambda: _run(words))
    except SystemExit as end:  # argparse has printed the help.
        return int(end.code or 0)


def _run(words: Sequence[str]) -> None:
    if not words or words[0] in ("-h", "--help"):
        print(_USAGE)
        return
    name = words[0].replace("-", "_")
    if name not in _COMMANDS:
        raise UsageError(f"Unknown command {words[0]}.{suggestion(name, _COMMANDS)}")
    _COMMANDS[name](words[1:])


def _run_example(mode: str, words: Sequence[str]) -> None:
    if words[:1] in (["-h"], ["--help"]):
        words = ["examples.development", "--help"]
    if not words or words[0].startswith("-"):
        raise UsageError("Name an example first, such as examples.development.")
    example = examples.load(words[0])
    # An example's parser need not be ours, but the launcher needs all of our flags.
    args = Namespace(
        **vars(get_parser().parse_args([])) | vars(example.get_parser().parse_args(words[1:]))
    )
    args.mode = "debug" if mode == "cluster" and args.mode == "debug" else mode
    if args.mode == "debug" and args.run_eagerly is None:
        args.run_eagerly = True
    say_once = functools.cache(functools.partial(print, flush=True))
    experiment = plan.make_plan(words[0], example, args, say_once)
    while mode != "dry" and not launch.claim(experiment, args):
        experiment = plan.make_plan(words[0], example, args, say_once)
    if mode == "dry":
        print(launch.describe(experiment, args))
    else:
        launch.launch(experiment, args, say_once)


def _launch_in_cloud(words: Sequence[str]) -> None:
    raise UsageError(
        "Start a cluster with Ray's own `ray up CONFIG.yaml`, then run "
        "`ray job submit -- softlearning run_example_cluster EXAMPLE [flags]`."
    )


def _simulate_policy(words: Sequence[str]) -> None:
    parser = Parser(
        [
            (
                "max-path-length l",
                Size,
                None,
                "Steps in a rollout. Unset: its own limit, at most 1000.",
            ),
            ("num-rollouts n", Size, 10, "Rollouts."),
            ("render-kwargs r", pydantic.Json[View], "{}", "JSON: mode, width, height, camera_id."),
            ("video-save-path", str, None, "A folder for one video of each rollout."),
            ("deterministic", bool, False, "Take the policy's median action, and not a sample."),
            ("seed", Count, 0, "Seeds the environment and the actions."),
            *_CODE_FLAGS,
        ],
        prog="softlearning simulate_policy",
    )
    parser.add_argument("checkpoint_path", type=_path)
    args = parser.parse_args(words)
    videos, view = args.video_save_path and _path(args.video_save_path), args.render_kwargs
    if view.mode == "human" and videos:
        raise UsageError("Videos need the mode rgb_array, not human.")
    has_display = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ)
    if view.mode == "human" and not has_display:
        print("There is no display, so nothing is shown. --video-save-path saves videos.")
    size = {"width": _VIDEO_SIDE, "height": _VIDEO_SIDE}
    shown = videos or (view.mode == "human" and has_display)
    view = View(**size | view.model_dump(exclude_unset=True)) if shown else None
    if args.example:
        examples.load(args.example)
    counts = args.num_rollouts, args.max_path_length
    options = {name: getattr(args, name) for name in ("deterministic", "seed", "allow_code")}
    simulate(Simulation(args.checkpoint_path, *counts, view=view, videos=videos, **options))


def _evaluate(words: Sequence[str]) -> None:
    flags = [
        ("episodes", Size, 10, "Episodes, with no noise on the actions."),
        ("seed", Count, 0, "Seeds the environment."),
    ]
    args, system = _open_run("evaluate", flags, words)
    if system:
        system.evaluate(args.run, args.episodes, args.seed, args.allow_code)
    else:
        options = {"deterministic": True, "seed": args.seed, "allow_code": args.allow_code}
        simulate(Simulation(args.run, args.episodes, **options))


def _export(words: Sequence[str]) -> None:
    text = "A new folder, or that of an earlier export. Unset: export in RUN."
    args, system = _open_run("export", [("export-dir", UserPath, None, text)], words)
    if system:
        system.export(args.run, args.export_dir, args.allow_code)
    else:
        directory = args.export_dir or args.given / "export"
        export_checkpoint(args.run, directory, bool(args.export_dir), args.allow_code)


def _open_run(
    command: str, flags: Sequence[Any], words: Sequence[str]
) -> tuple[Namespace, ModuleType | None]:
    """For SAC and SQL there is no system, and `run` is a checkpoint: of a trial, its newest."""
    logdir = ("logdir", UserPath, None, "Another way to give RUN.")
    parser = Parser([*flags, logdir, *_CODE_FLAGS], prog=f"softlearning {command}")
    parser.add_argument("run", metavar="RUN", nargs="?", type=_path)
    args = parser.parse_args(words)
    if bool(args.run) == bool(args.logdir):
        raise UsageError(f"Name one run folder, as in `softlearning {command} results/ppo`.")
    args.run = args.given = args.run or args.logdir
    agent, _ = RunFolder(args.run).saved()
    if agent in _SYSTEMS:
        return args, _SYSTEMS[agent]
    if agent:
        raise UsageError(f"{args.run} holds a run of {agent}. Use `dreamer {command}`.")
    if args.example:
        examples.load(args.example)
    args.run = [args.run, *folders.checkpoints_in(args.run)][-1]
    return args, None


def _diagnose(words: Sequence[str]) -> None:
    parser = Parser([], prog="softlearning diagnose", description="Replays a recorded fault.")
    parser.add_argument("incident", type=_path, help="A folder in a run's incidents/.")
    incident = incidents.read(parser.parse_args(words).incident, AGENT, *filter(None, _SYSTEMS))
    if system := _SYSTEMS.get(incident["recipe"]["agent"]):
        print(system.diagnose(incident))
        return
    runtime.start()
    from softlearning_tf.algorithms.agents import diagnose

    print(diagnose(incident))


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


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
    "evaluate": _evaluate,
    "export": _export,
    "diagnose": _diagnose,
}
