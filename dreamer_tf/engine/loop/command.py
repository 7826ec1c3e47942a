"""From flags, presets and a run's saved settings to a validated config. Imports no TensorFlow."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dreamer_tf import consent, own_code, registry
from dreamer_tf.engine.loop import agents, fine_tuning
from dreamer_tf.engine.loop.checkpoint import AgentCheckpoint
from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.envs.config import NO_TASK, is_users, overlaid
from dreamer_tf.envs.tasks import Factory, task_name_of
from dreamer_tf.errors import UsageError
from dreamer_tf.runs import migrations
from dreamer_tf.runs.checkpoints import Checkpoints
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.settings import presets
from dreamer_tf.settings.schema import Tag

_NEVER_STORED = LoopConfig.tagged(Tag.COMMAND)


def with_presets(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the given values over those of the presets that `configs` names."""
    given = {**_implied_by_relabel(with_own_files(given)), **given}
    values, names = {k: v for k, v in given.items() if k != "configs"}, _presets_in(given)
    # Named presets differ by agent, which a user's file or a resumed run may decide.
    own = with_own_files(given)
    agent = agents.named_in(base_settings(own) | own if names else {})
    saved = saved_settings(own) if names else {}
    names = [migrations.preset_of(saved, name, own) for name in presets.listed(names)]
    preset = presets.load(agent, names, overlaid)
    if is_true(values.get("offline")) and "task" not in preset | values:
        preset.pop("action_repeat", None)  # The data has its own, which a preset cannot know.
    return overlaid(preset, values)


def _implied_by_relabel(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what `--relabel` stands for in a new run, where it is not given otherwise."""
    if not (run := given.get("relabel")) or (saved := saved_settings(given)).get("relabel"):
        return {}
    if saved:
        raise UsageError(f"--relabel starts a new run, but {logdir_in(given)} holds one.")
    if not (source := RunFolder(logdir_in({"logdir": run}))).episodes.is_dir():
        raise UsageError(f"--relabel needs the folder of a run that has collected, not {run}.")
    agent = agents.named_in({**source.saved_settings(), **given})
    if not agents.settings_of(agent).HAS_WORLD_MODEL:
        raise UsageError("--relabel needs an agent with a world model.")
    is_complete = given.get("dataset_reward") and given.get("updates")
    if not is_complete or given.keys() & {"init_from", "dataset"}:
        raise UsageError(
            "--relabel needs --dataset_reward and --updates, and takes no --init_from or --dataset."
        )
    implied = {"init_from": run, "dataset": [run], "offline": True, "cloning": 0}
    return {name: value for name, value in implied.items() if name not in given}


def with_own_files(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the given values over those of the user's own files among the presets."""
    return presets.load(registry.DEFAULT_AGENT, presets.own_files(_presets_in(given))) | dict(given)


def _presets_in(given: Mapping[str, Any]) -> Sequence[str]:
    names = given.get("configs", [])
    return [names] if isinstance(names, str) else names


def is_true(flag: object) -> bool:
    return str(flag).lower() == "true"


def training_config(chosen: Mapping[str, Any], factory: Factory | None = None) -> LoopConfig:
    """Resolves `chosen` over its `base_settings`, and refuses code that only those name."""
    config = resumed_config(saved := base_settings(chosen), chosen)
    source = config.init_from if config.init_from and not saved_settings(chosen) else config.logdir
    require_consent(config, chosen, saved, source, factory)
    require_same_start(config, saved)
    has_robot = saved.get("updates_when", "due") != "due" and not saved.get("offline")
    is_asked = factory or "task" in chosen
    if has_robot and config.offline and config.evaluation_episodes and not is_asked:
        raise UsageError(
            f"{config.logdir} has driven a robot, and an offline run would evaluate on it. Give "
            f"--task {config.task} to allow that, or --eval_episodes 0."
        )
    for name in ("keys", "layout", "done", "reward", "clip", "share"):
        default = LoopConfig.model_fields[key := f"dataset_{name}"].get_default(
            call_default_factory=True
        )
        if key in chosen and getattr(config, key) != default and not config.dataset:
            raise UsageError(f"--dataset_{name} needs a --dataset.")
    return config


def require_same_start(config: LoopConfig, saved: Mapping[str, Any]) -> None:
    """Refuses settings that only apply to a new run, if they differ from those it began with."""
    folder, now = RunFolder(config.logdir), config.stored()
    if not (Checkpoints(folder.checkpoints).paths() or folder.original_weights.exists()):
        return
    for name in config.spent_at_the_start(saved):
        old, new = saved.get(name), now.get(name)
        if name in ("init_from", "relabel") and old and new:
            old, new = map(os.path.realpath, (old, new))
        if new is not None and old != new and (name in saved or name == "init_from"):
            raise UsageError(
                f"--{name} {now[name]} only applies to a new run, but {config.logdir} has "
                "weights of its own. Leave it out, or give another --logdir."
            )


def require_consent(
    config: LoopConfig,
    chosen: Mapping[str, Any],
    saved: Mapping[str, Any],
    source: Path,
    factory: Factory | None = None,
) -> None:
    """Refuses a task or arguments that come from `saved` alone, unless they are on record."""
    named = {*chosen, "task"} if factory or "task" not in saved else {*chosen}
    code, stored = _code_of(config.stored(), factory), _code_of(saved)
    # Options that the given ones have beaten are gone, and what is left needs no new consent.
    whole = (
        code
        if "eval_env_kwargs" in chosen
        else _code_of(config.stored() | {"eval_env_kwargs": saved.get("eval_env_kwargs")}, factory)
    )
    consent.require(whole, source, consent.Consent.taken_from(dict(chosen)), named, stored)
    if code != whole and not code.is_built_in:
        consent.remember(code)


def _code_of(settings: Mapping[str, Any], factory: Factory | None = None) -> consent.Code:
    """Describes the code that the settings name, or the `factory` that runs in its place."""
    task = task_name_of(factory) if factory else str(settings.get("task"))
    parts = {"task": task} | {key: settings.get(key) for key in ("env_kwargs", "eval_env_kwargs")}
    return consent.Code.of_task(task, parts)


def resumed_config(
    saved: Mapping[str, Any], chosen: Mapping[str, Any], *, to_train: bool = True
) -> LoopConfig:
    """Resolves `chosen` over the `saved` settings. Only `to_train` must an offline run end."""
    before, now = agents.named_in(saved), agents.named_in({**saved, **chosen})
    # A user's class may move, as from a notebook into a module. Its weights must still fit.
    if saved and before != now and not (registry.is_users(before) and registry.is_users(now)):
        raise UsageError(
            f"--agent {now} contradicts the run, which was made with --agent {before}. "
            "Give that value, or use another run."
        )
    settings = {name: value for name, value in chosen.items() if name != "allow_code"}
    # A run has no say in where anything is written or sent.
    stored = {name: saved[name] for name in saved if name not in _NEVER_STORED}
    if stored.get("devices") == "all":  # See `EVERY_GPU`.
        del stored["devices"]
    if _leaves_offline(stored, chosen):
        stored |= {"offline": False, "updates": None, "cloning": None}
    if settings.get("updates_when", "due") != "due":
        stored.pop("envs", None)
    if is_true(settings.get("offline")) and "offline" in agents.settings_of(now).model_fields:
        stored.setdefault("task", NO_TASK)
        stored["updates"] = stored.get("updates") or (None if to_train else 1)
    config = agents.config_from(stored | settings)
    parsed = config.stored()
    if "env_kwargs" in chosen and "eval_env_kwargs" not in chosen and saved:
        stored["eval_env_kwargs"] = _unbeaten(config, saved if to_train else {})
        config = agents.config_from(stored | settings)
    named = {name: parsed.get(name, value) for name, value in chosen.items()}
    own_code.admit(saved, named, config.logdir)
    if saved.get("task") != config.task:
        return config
    kept: dict[str, Any] = {}
    is_repeated = "time_limit" in chosen and config.time_limit == saved.get("time_limit")
    if config.keep_shorter_limit and is_repeated:
        kept["keep_shorter_limit"] = saved["keep_shorter_limit"]  # It stays as it began.
    if not is_users(config.task):  # Its options may be a preset's, such as Atari's rules.
        merged = overlaid(stored, settings)
        kept |= {name: merged[name] for name in ("env_kwargs", "eval_env_kwargs") if name in merged}
    return agents.config_from(stored | settings | kept)


def _unbeaten(config: LoopConfig, repeated: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the stored `eval_env_kwargs` that the given `env_kwargs` do not beat.

    Args:
        repeated: The run's settings, if it trains on. To repeat an option then changes nothing.
    """
    before = repeated.get("env_kwargs", {}).items()
    new = {item[0] for item in config.env_kwargs.items() if item not in before}
    return {key: value for key, value in config.eval_env_kwargs.items() if key not in new}


def _leaves_offline(stored: Mapping[str, Any], chosen: Mapping[str, Any]) -> bool:
    """Whether an offline run goes online: never by `--logdir` alone, lest a robot move."""
    if not stored.get("offline") or "updates" in chosen:
        return False
    if "offline" in chosen:
        return not is_true(chosen["offline"])
    return bool({"task", "steps"} & chosen.keys())


def saved_settings(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings of the run in the chosen `logdir`. Refuses another system's."""
    agent, settings = (folder := RunFolder(logdir_in(chosen))).saved()
    if not registry.is_users(agent):
        folder.require_agent(agent, *registry.AGENTS)
    return settings


def base_settings(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings under the chosen ones: the run's own, or those of its `init_from`."""
    if (saved := saved_settings(chosen)) or not chosen.get("init_from"):
        return saved
    path = agents.config_from({"init_from": chosen["init_from"]}).init_from or Path()
    return inherited_by(chosen, AgentCheckpoint.find(path, str(path.absolute()), lambda _: None))


def inherited_by(chosen: Mapping[str, Any], source: AgentCheckpoint) -> dict[str, Any]:
    """Returns what a new run takes from `source`. Offline, that is no task, lest a robot move."""
    is_offline = is_true(chosen.get("offline"))
    task = chosen.get("task", NO_TASK if is_offline else None)
    settings = fine_tuning.inherited(source, task, bool(chosen.get("relabel")))
    kind = agents.settings_of(agents.named_in(settings))
    unwanted = kind.not_inherited({**settings, **chosen}, is_offline)
    return {name: value for name, value in settings.items() if name not in unwanted}


def logdir_in(chosen: Mapping[str, Any]) -> Path:
    return agents.config_from({"logdir": chosen.get("logdir", ".")}).logdir
