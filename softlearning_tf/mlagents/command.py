"""`softlearning mlagents`: reads the flags and the YAML of `mlagents-learn` into a `Run`."""

import json
import os
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dreamer_tf import consent
from dreamer_tf.engine.options import Resuming, require_choice
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.config import GuardConfig
from dreamer_tf.numerics.runtime import parse_devices
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.settings.files import read_yaml
from dreamer_tf.settings.flags import CommandLine
from dreamer_tf.settings.schema import Settings, Size, UserPath
from softlearning_tf.mlagents import demos, document, system
from softlearning_tf.mlagents.config import AGENT, CheckpointSettings, Document, EnvSettings
from softlearning_tf.mlagents.parameters import lessons_of
from softlearning_tf.mlagents.results import Results
from softlearning_tf.mlagents.run import Options, Run, code_of
from softlearning_tf.mlagents.unity.connection import find_executable

_USAGE = """\
Trains Unity ML-Agents behaviours with PPO, SAC or POCA, or records a demonstration from one.

usage: softlearning mlagents CONFIG.yaml --run-id NAME [--env PLAYER | --task TASK] [flags]
       softlearning mlagents record --run-id NAME --demo OUT.demo [--episodes 10] [flags]

With neither --env nor --task it waits for the Editor. Flags override the YAML. Without a YAML,
--resume, --inference and record use the run's own settings.
"""
_BLOCKS: dict[str, Any] = {  # Those of the YAML whose keys are flags too.
    name: Document.model_fields[name].annotation
    for name in ("env_settings", "engine_settings", "checkpoint_settings")
}
_RENAMED = {"env": "env_path", "load": "resume"}
_TASK_OPTIONS = ("task", "behavior", "env_kwargs", "observation", "observation_keys")
# `record` plays in float32, and has no guard but that of its games.
_TRAINING_FLAGS = GuardConfig.model_fields.keys() - {"max_env_faults", "env_timeout"}
_TRAINING_FLAGS |= {"precision", "tf32", "old_episodes", "initialize_from"}


class _Others(Settings):
    env: str | None = None
    """The path of a Unity player."""
    debug: bool = False
    """Accepted; it has no effect."""
    load: bool = False
    """Obsolete name for --resume."""
    train: bool = False
    """Obsolete; it has no effect."""
    torch: bool = False
    """Obsolete; it has no effect."""
    tensorflow: bool = False
    """Obsolete; it has no effect."""
    torch_device: str | None = None
    """Accepted; it has no effect. See --devices."""


class _Recording(Settings):
    demo: UserPath | None = None
    """The .demo file that record writes."""
    episodes: Size = 10
    """The number of episodes that record plays."""


# The original's flags, for which its parser takes a unique prefix.
_ABBREVIATED = {
    *(name for kind in _BLOCKS.values() for name in kind.model_fields),
    *_Others.model_fields,
    *("deterministic", "help"),
} - {"env_path", "load_model", "train_model"}


def main(words: Sequence[str]) -> None:
    is_recording = "record" in words[:1]
    kinds: list[type[Settings]] = [*_BLOCKS.values(), Options, consent.Consent, _Others, _Recording]
    line = CommandLine([*kinds, Resuming], None, _ABBREVIATED, rest="env_args", dashed=True)
    flags, paths = line.parse_with_words(words[is_recording:] or ["--help"])
    if flags.pop("help", False):
        return print(_USAGE, line.help(), sep="\n")
    recording = _Recording.pop_fields(flags)
    if not is_recording:
        if recording:
            raise UsageError(f"--{min(recording)} is for `softlearning mlagents record`.")
        return system.train(read_run(flags, paths))
    if unused := _TRAINING_FLAGS & flags.keys():
        raise UsageError(f"--{min(unused)} has no effect on record. Leave it out.")
    wanted = _Recording.from_values(recording)
    if not wanted.demo or wanted.demo.suffix != ".demo":
        raise UsageError("record needs --demo, with a file name that ends in .demo.")
    if not flags.pop("force", False) and wanted.demo.exists():
        raise UsageError(f"{wanted.demo} exists. Give another name, or --force.")
    system.record(read_run(flags | {"inference": True}, paths), wanted.demo, wanted.episodes)


def read_run(flags: Mapping[str, Any], paths: Sequence[str]) -> Run:
    """Resolves the settings, and refuses what cannot work. Writes no file of the run."""
    flags, warn = dict(flags), Console().warn
    old_episodes = Resuming.choice_in(flags)
    if paths[1:]:
        raise UsageError(f"Unexpected argument {paths[1]!r}. Give one YAML file.")
    others, allowed = _Others.pop_fields(flags), consent.Consent.taken_from(flags)
    flags |= {new: others.pop(old) for old, new in _RENAMED.items() if old in others}
    given = {block: kind.pop_fields(flags) for block, kind in _BLOCKS.items()}
    for block, kind in _BLOCKS.items():
        kind.from_values(given[block])  # So that an error names the flag.
    source = Path(os.path.expanduser(paths[0])) if paths else "The run's settings"
    values = document.read(source, warn) if isinstance(source, Path) else {}
    chosen = document.validated(document.merged(values, given), source)
    start = _start(chosen.checkpoint_settings, given["checkpoint_settings"])
    results = Results(start.results_dir / start.run_id)
    saved = results.stored() if start.resume else {}
    if not (paths or saved):
        raise UsageError("Name a trainer configuration first, such as config.yaml.")
    if not paths:
        chosen = document.validated(document.merged(saved["document"], given), source)
    if not chosen.behaviors and chosen.default_settings is None:
        raise UsageError("The YAML needs `behaviors:`, with a block for each.")
    settings, before = chosen.env_settings, saved["options"] if saved else {}
    if (seed := settings.seed) < 0:
        seed = saved["document"]["env_settings"]["seed"] if saved else secrets.randbelow(10000)
    earlier = before | {"deterministic": False}
    if "env_path" in given["env_settings"] or settings.env_path:
        earlier = {key: value for key, value in earlier.items() if key not in _TASK_OPTIONS}
    options = Options.from_values(earlier | flags)
    _require_one_device(options.devices)
    if saved and not start.inference:
        _require_same_task(results, Options.from_values(before), options, old_episodes)
    player = None if options.task else settings.env_path and settings.env_path.absolute()
    settings = settings.model_copy(update={"seed": seed, "env_path": player})
    chosen = chosen.model_copy(update={"checkpoint_settings": start, "env_settings": settings})
    for notice in _notices(chosen, others):
        warn(notice)
    run = Run(chosen, options, results)
    named = {*flags, *(EnvSettings.model_fields if paths else given["env_settings"])}
    stored = code_of(saved) if saved else None
    consent.require(code_of(run.stored()), results.path, allowed, named, stored)
    _check(run, "env_path" in given["env_settings"])
    return run


def _start(settings: CheckpointSettings, given: Mapping[str, Any]) -> CheckpointSettings:
    """Decides whether the run resumes, starts from another's weights, or starts from scratch."""
    for name in filter(None, (settings.run_id, settings.initialize_from)):
        if Path(name).is_absolute() or not Path(name).parts or ".." in Path(name).parts:
            raise UsageError(f"The run id {name} must name a folder within --results-dir.")
    path, source = settings.results_dir / settings.run_id, settings.initialize_from
    resume = settings.resume or settings.load_model or (settings.inference and not source)
    if resume and source and "initialize_from" in given and "resume" not in given:
        resume = False
    RunFolder(path).saved_settings(AGENT)  # Not even --force takes another system's folder.
    exists = Results(path).holds_a_run
    if resume and not exists:
        raise UsageError(f"There is no run in {path.absolute()}. Check --run-id and --results-dir.")
    if exists and not (resume or settings.force or settings.inference):
        raise UsageError(f"{path} holds a run. Add --resume or --force, or give another --run-id.")
    if source and not resume:
        if not Results(settings.results_dir / source).holds_a_run:
            raise UsageError(f"There is no run {source} in {settings.results_dir} to start from.")
        if Path(source) == Path(settings.run_id) and not settings.inference:
            raise UsageError("--initialize-from names the run that --force would overwrite.")
    if resume:
        source = _same_source(Results(path), source, "initialize_from" in given)
    return settings.model_copy(update={"resume": resume, "initialize_from": source})


def _same_source(results: Results, source: str | None, is_a_flag: bool) -> str | None:
    """Returns `source` if the run was initialised from it, as when --resume joins its command.

    Any other source is refused as a flag. In a YAML file it is ignored, as in the original.
    """
    path = results.path / "configuration.yaml"
    last = read_yaml(path) if source and path.is_file() else {}
    if not source or last.get("checkpoint_settings", {}).get("initialize_from") == source:
        return source
    problem = f"{source} only applies to a new run, but {results.path} is resumed."
    if is_a_flag:
        raise UsageError(f"--initialize-from {problem} Leave it out, or give another --run-id.")
    Console().warn(f"initialize_from: {problem}")
    return None


def _require_same_task(
    results: Results, before: Options, options: Options, old_episodes: str | None
) -> None:
    """Refuses another task, and other `env_kwargs` unless `--old_episodes keep` is given."""
    if before.task and options.task not in (None, before.task):
        raise UsageError(
            f"{results.path} was trained on {before.task}, so it cannot resume on {options.task}. "
            "To start from its weights, give another --run-id and --initialize-from."
        )
    kwargs = before.env_kwargs
    changes = [f"--env-kwargs '{json.dumps(kwargs)}'"] * (kwargs != options.env_kwargs)
    instead = "another --run-id with --initialize-from to take the weights alone"
    require_choice(old_episodes, results.path, changes, instead)


def _require_one_device(devices: str) -> None:
    advice = "Give auto, cpu, or the number of one GPU."
    try:
        kind, indices = parse_devices(devices)
    except ValueError:
        raise UsageError(f"--devices {devices} is not understood. {advice}") from None
    if kind == "all" or indices[1:]:
        raise UsageError(f"--devices {devices}: this trainer can use only one device. {advice}")


def _notices(chosen: Document, others: Mapping[str, Any]) -> list[str]:
    idle = [f"--{name.replace('_', '-')}" for name in others]
    idle += ["debug"] * chosen.debug
    idle += ["torch_settings"] * bool(chosen.torch_settings.device)
    idle += ["train_model"] * chosen.checkpoint_settings.train_model
    configs = chosen.behaviors.values() or [document.behavior_config(chosen, "any behaviour")]
    idle += ["threaded"] * any(config.threaded for config in configs)
    notices = [f"{name} is accepted, and has no effect here." for name in idle]
    signals = [s for config in configs for s in config.reward_signals.on.values()]
    if any(signal.network_settings.memory for signal in signals):
        notices.append("A reward signal has no memory, so that block of its settings is ignored.")
    pocas = [config for config in configs if config.trainer_type == "poca"]
    if any(config.reward_signals.on.keys() - {"extrinsic"} for config in pocas):
        notices.append("Under POCA, signals other than extrinsic are not shared within a group.")
    on_policy = [config for config in configs if config.trainer_type != "sac"]
    if any(config.max_steps <= config.hyperparameters.buffer_size for config in on_policy):
        notices.append("max_steps is not above buffer_size, so a behaviour will make no update.")
    for name, parameter in (chosen.environment_parameters or {}).items():
        if lessons_of(parameter)[-1].completion_criteria:
            notices.append(f"The last lesson of {name} has completion_criteria, which are ignored.")
    if any(getattr(signal, "encoding_size", None) for signal in signals):
        notices.append("encoding_size is deprecated. A signal's own network_settings override it.")
    return notices


def _check(run: Run, has_env_flag: bool) -> None:
    chosen, settings = run.document, run.document.env_settings
    if run.options.task:
        if has_env_flag:
            raise UsageError("Give --env or --task, not both.")
        document.behavior_config(chosen, run.task_behavior())
        if chosen.environment_parameters:
            Console().warn("environment_parameters have no effect on a Gymnasium task.")
    elif run.options.env_kwargs or run.options.observation or run.options.observation_keys:
        raise UsageError("--env-kwargs, --observation and --observation-keys are for --task.")
    elif run.options.behavior and not run.is_inference:
        raise UsageError("--behavior is for --task or record. A game trains all its behaviours.")
    elif settings.env_path:
        find_executable(settings.env_path)
    elif settings.num_envs > 1:
        raise UsageError("--num-envs above 1 needs --env, since there is only one Editor.")
    for name, config in chosen.behaviors.items():
        if not run.is_inference and (not run.options.task or name == run.task_behavior()):
            for block in filter(None, (config.reward_signals.gail, config.behavioral_cloning)):
                demos.files_in(block.demo_path)
