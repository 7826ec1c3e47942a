"""Training, evaluating and exporting, for the command and the API alike.

Each settles what can be refused at once, and imports TensorFlow only after that.
"""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dreamer_tf import consent
from dreamer_tf.agents import versions
from dreamer_tf.agents.config import EvaluationConfig, LoopConfig
from dreamer_tf.agents.saved import Saved, require_same
from dreamer_tf.deploy import folder as export_folder
from dreamer_tf.envs.config import is_users, overlaid
from dreamer_tf.envs.tasks import Factory, find_task, task_name_of
from dreamer_tf.errors import UsageError
from dreamer_tf.numerics import runtime
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.runs.sweeps import Link
from dreamer_tf.settings import presets


def with_presets(given: Mapping[str, Any]) -> dict[str, Any]:
    """`configs` names presets, which the other values beat."""
    values = dict(given)
    names = values.pop("configs", [])
    names = [names] if isinstance(names, str) else names
    # Named presets differ by agent, which a user's file or a resumed run may decide.
    own = presets.load(versions.DEFAULT, presets.own_files(names)) | values
    agent = versions.named_in(saved_settings(own) | own if names else {})
    return overlaid(presets.load(agent, names, overlaid), values)


def training_config(chosen: Mapping[str, Any], factory: Factory | None = None) -> LoopConfig:
    """`chosen` beats the settings that its `logdir` holds. Refuses code that only those name."""
    config = resumed_config(saved := saved_settings(chosen), chosen)
    require_consent(config, chosen, saved, config.logdir, factory)
    return config


def train(config: LoopConfig, factory: Factory | None = None, link: Link | None = None) -> None:
    """Trains up to `config.steps`, then exports into the run folder."""
    task = find_task(config, config.seed, factory)
    device = runtime.start(config.gpu_growth, config.deterministic, config.devices)

    from dreamer_tf.agents import training

    training.train(config, task, versions.build, device, link)
    with export_folder.at_the_end_of_a_run():
        export({"logdir": config.logdir, "devices": config.devices}, "latest", None, automatic=True)


def evaluate(
    chosen: Mapping[str, Any], options: EvaluationConfig, factory: Factory | None = None
) -> list[float]:
    saved, config = _open(chosen, options.checkpoint)
    require_consent(config, chosen, _settings_of(saved, chosen), saved.path, factory)
    task = find_task(config, config.seed, factory, filmed=options.video is not None)
    runtime.start(config.gpu_growth, config.deterministic, _devices(chosen, config))

    from dreamer_tf.agents import trained

    return trained.evaluate(saved, config, versions.build, task, options)


def export(
    chosen: Mapping[str, Any],
    checkpoint: str,
    directory: Path | None,
    factory: Factory | None = None,
    automatic: bool = False,
) -> None:
    """Opens an environment only if the checkpoint does not describe it."""
    saved, config = _open(chosen, checkpoint)
    require_same(config, saved.settings, config.EPISODE_SETTINGS, f"weights in {saved.path}")
    is_chosen = checkpoint != "latest" or directory is not None
    directory = directory or RunFolder(config.logdir).export
    export_folder.prepare(directory, has_learnt=saved.has_learnt, automatic=automatic)
    if not (spaces := saved.spaces):
        from dreamer_tf.agents import pools

        require_consent(config, chosen, _settings_of(saved, chosen), saved.path, factory)
        task = find_task(config, config.seed, factory)
        with contextlib.closing(pools.start(task, "training", 1, config, Console())) as pool:
            spaces = pools.spaces_of(pool, task, config)
    runtime.start(config.gpu_growth, config.deterministic, _devices(chosen, config))

    from dreamer_tf.agents import trained

    trained.export(saved, config, versions.build, spaces, directory, is_chosen)


def _open(chosen: Mapping[str, Any], checkpoint: str) -> tuple[Saved, LoopConfig]:
    saved_settings(chosen)  # Another system's folder is named as that.
    saved = Saved.find(_logdir(chosen), checkpoint, Console().warn)
    return saved, resumed_config(_settings_of(saved, chosen), chosen)


def _settings_of(saved: Saved, chosen: Mapping[str, Any]) -> Mapping[str, Any]:
    """A checkpoint brings its own settings. The original's has none, so those of the folder do."""
    return saved.settings or saved_settings(chosen)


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
    consent.require(code, source, consent.Consent.taken_from(dict(chosen)), named, stored)


def _code_of(settings: Mapping[str, Any], factory: Factory | None = None) -> consent.Code:
    """A `factory` runs in place of the task, so it is what goes on record."""
    task = task_name_of(factory) if factory else str(settings.get("task"))
    parts = {"task": task} | {key: settings.get(key) for key in ("env_kwargs", "eval_env_kwargs")}
    kind, _, name = task.partition("_")
    if kind == "gym":
        return consent.Code.of_gym_id(name, parts)
    return consent.Code(parts, name.rpartition(":")[0], is_built_in=kind != "py")


def resumed_config(saved: Mapping[str, Any], chosen: Mapping[str, Any]) -> LoopConfig:
    before, now = versions.named_in(saved), versions.named_in({**saved, **chosen})
    if saved and before != now:
        raise UsageError(
            f"--agent {now} contradicts the run, which was made with --agent {before}. "
            "Give that value, or use another run."
        )
    settings = {name: value for name, value in chosen.items() if name != "allow_code"}
    # A run has no say in where anything is written.
    stored = {**versions.with_switches(saved), "logdir": "."}
    config = versions.config_from(stored | settings)
    if saved.get("task") != config.task:
        return config
    kept: dict[str, Any] = {}
    if config.keep_shorter_limit and config.time_limit == saved.get("time_limit"):
        kept["keep_shorter_limit"] = stored["keep_shorter_limit"]  # The limit stays as it began.
    if not is_users(config.task):  # Its options may be a preset's, such as Atari's rules.
        merged = overlaid(saved, settings)
        kept |= {name: merged[name] for name in ("env_kwargs", "eval_env_kwargs") if name in merged}
    return versions.config_from(stored | settings | kept)


def _devices(chosen: Mapping[str, Any], config: LoopConfig) -> str:
    """Those that trained it may be of another machine."""
    return config.devices if "devices" in chosen else "all"


def saved_settings(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the run in the chosen `logdir`. Refuses a folder of softlearning's."""
    return RunFolder(_logdir(chosen)).saved_settings(*versions.CONFIGS)


def _logdir(chosen: Mapping[str, Any]) -> Path:
    return versions.config_from({"logdir": chosen.get("logdir", ".")}).logdir
