"""Training, evaluating and exporting, for the command and the API alike.

Each settles what can be refused at once, and imports TensorFlow only after that.
"""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dreamer_tf.agents.config import EvaluationConfig
from dreamer_tf.agents.saved import Saved, require_same
from dreamer_tf.agents.v1.config import DreamerConfig
from dreamer_tf.deploy import folder as export_folder
from dreamer_tf.envs.tasks import Factory, find_task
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
    return presets.load(DreamerConfig.AGENT, [names] if isinstance(names, str) else names) | values


def training_config(chosen: Mapping[str, Any]) -> DreamerConfig:
    """`chosen` beats the settings that its `logdir` holds. Writes no file."""
    return DreamerConfig.from_values(RunFolder(_logdir(chosen)).saved_settings() | dict(chosen))


def train(config: DreamerConfig, factory: Factory | None = None, link: Link | None = None) -> None:
    """Trains up to `config.steps`, then exports into the run folder."""
    task = find_task(config, config.seed, factory)
    device = runtime.start(config.gpu_growth, config.deterministic, config.devices)

    from dreamer_tf.agents import training
    from dreamer_tf.agents.v1.method import DreamerMethod

    training.train(config, task, DreamerMethod, device, link)
    try:
        export({"logdir": config.logdir, "devices": config.devices}, "latest", None, factory)
    except UsageError as error:
        Console().warn(f"The run is complete, but not exported: {error}")


def evaluate(
    chosen: Mapping[str, Any], options: EvaluationConfig, factory: Factory | None = None
) -> list[float]:
    saved, config = _open(chosen, options.checkpoint)
    task = find_task(config, config.seed, factory, filmed=options.video is not None)
    runtime.start(config.gpu_growth, config.deterministic, _devices(chosen, config))

    from dreamer_tf.agents import trained
    from dreamer_tf.agents.v1.method import DreamerMethod

    return trained.evaluate(saved, config, DreamerMethod, task, options)


def export(
    chosen: Mapping[str, Any],
    checkpoint: str,
    directory: Path | None,
    factory: Factory | None = None,
) -> None:
    """Opens an environment only if the checkpoint does not describe it."""
    saved, config = _open(chosen, checkpoint)
    require_same(config, saved.settings, config.EPISODE_SETTINGS, f"weights in {saved.path}")
    directory = directory or RunFolder(config.logdir).export
    export_folder.require_free(directory)
    if not (spaces := saved.spaces):
        from dreamer_tf.agents import pools

        task = find_task(config, config.seed, factory)
        with contextlib.closing(pools.start(task, "training", 1, config, Console())) as pool:
            spaces = pools.spaces_of(pool, task)
    runtime.start(config.gpu_growth, config.deterministic, _devices(chosen, config))

    from dreamer_tf.agents import trained
    from dreamer_tf.agents.v1.method import DreamerMethod

    trained.export(saved, config, DreamerMethod, spaces, directory)


def _open(chosen: Mapping[str, Any], checkpoint: str) -> tuple[Saved, DreamerConfig]:
    """A checkpoint brings its own settings. The original's has none, so those of the folder do."""
    saved = Saved.find(_logdir(chosen), checkpoint, Console().warn)
    if not saved.settings:
        return saved, training_config(chosen)
    return saved, DreamerConfig.from_values({**saved.settings, **chosen})


def _devices(chosen: Mapping[str, Any], config: DreamerConfig) -> str:
    """Those that trained it may be of another machine."""
    return config.devices if "devices" in chosen else "all"


def _logdir(chosen: Mapping[str, Any]) -> Path:
    return DreamerConfig.from_values({"logdir": chosen.get("logdir", ".")}).logdir
