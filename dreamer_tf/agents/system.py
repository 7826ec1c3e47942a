"""Training and opening the runs of `dreamer`. Each imports TensorFlow only after its checks."""

import contextlib
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Box

from dreamer_tf import own_code
from dreamer_tf.agents import assembly, command, pools, versions
from dreamer_tf.agents.config import LoopConfig
from dreamer_tf.agents.saved import Saved, require_same
from dreamer_tf.engine.diagnosis import Rebuilt, Specimen, Specimens
from dreamer_tf.engine.evaluation import Scored
from dreamer_tf.engine.export import Exportable, export_finished_run
from dreamer_tf.engine.options import EvaluationOptions
from dreamer_tf.envs import rendering
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spaces import Spaces
from dreamer_tf.envs.tasks import Factory, find_task
from dreamer_tf.numerics import runtime
from dreamer_tf.numerics.devices import AUTO
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.runs.status import ending_with_remedies
from dreamer_tf.runs.sweeps import Link

if TYPE_CHECKING:
    from dreamer_tf.agents.method import Batch
    from dreamer_tf.agents.playback import Player
    from dreamer_tf.deploy.serving import Serving


def train(config: LoopConfig, link: Link | None = None) -> None:
    """Trains up to `config.steps`, then exports into the run folder."""
    rendering.draw_on(config.devices)
    with ending_with_remedies(config.logdir):
        assembly.train(config, assembly.task_of(config), link, owns_process=True)
        # Its own code is named again, in case the consent could not be recorded.
        own = config.model_dump(include={*own_code.SETTINGS, "agent_kwargs"})
        export_finished_run(
            policies(own | {"logdir": config.logdir}, "latest"), RunFolder(config.logdir).export
        )


def evaluate(flags: Mapping[str, Any], options: EvaluationOptions) -> list[Scored]:
    return [played(flags, options)[1]]


def played(
    flags: Mapping[str, Any],
    options: EvaluationOptions,
    factory: Factory | None = None,
    held: tuple[Saved, "Player"] | None = None,
) -> tuple["Player", Scored]:
    """`held` takes the place of the checkpoint that `options` name."""
    saved, config = _configured(held[0], flags) if held else opened(flags, options.checkpoint)
    command.require_consent(config, flags, _settings_of(saved, flags), saved.path, factory)
    task = find_task(config, config.seed, factory, filmed=options.video is not None)
    start(flags, config)
    from dreamer_tf.agents.playback import Player

    size = min(config.envs, options.episodes)
    pool = pools.start(task.for_evaluation(), "evaluation", size, config, Console())
    with contextlib.closing(pool):
        spaces = pools.spaces_like(saved.spaces or pools.spaces_of(pool, task, config), pool, task)
        saved.require_made_for(spaces)
        player = held[1] if held else Player.restored(saved, config, spaces)
        return player, player.evaluate(pool, options)


def policies(
    flags: Mapping[str, Any], checkpoint: str, factory: Factory | None = None
) -> list[Exportable]:
    saved, config = opened(flags, checkpoint)
    spaces = spaces_of(saved, config, flags, factory)
    if "devices" in flags:
        start(flags, config)

    def build() -> tuple["Serving", dict[str, Any]]:
        from dreamer_tf.agents.playback import Player

        return Player.restored(saved, config, spaces).serving()

    return [Exportable(saved.title, saved.has_learnt, build)]


def spaces_of(
    saved: Saved, config: LoopConfig, flags: Mapping[str, Any], factory: Factory | None
) -> Spaces:
    """Opens an environment only if the checkpoint does not describe it."""
    require_same(config, saved.settings, config.EPISODE_SETTINGS, f"weights in {saved.path}")
    if saved.spaces:
        return saved.spaces
    command.require_consent(config, flags, _settings_of(saved, flags), saved.path, factory)
    task = find_task(config, config.seed, factory)
    with contextlib.closing(pools.start(task, "training", 1, config, Console())) as pool:
        return pools.spaces_of(pool, task, config)


def rebuild(incident: Mapping[str, Any]) -> Rebuilt:
    from dreamer_tf.guard.acting import PolicyRunner
    from dreamer_tf.guard.learner import Learner

    config = versions.config_from(incident["recipe"]["settings"])
    runtime.set_precision(config.precision or "32")
    method = versions.build(config, Spaces.from_stored(incident["recipe"]["spaces"]))
    method.explore(incident["step"])
    evaluating = min(config.envs, config.evaluation_episodes)
    runners = [
        PolicyRunner(method.training_policy, config.envs, "training policy"),
        PolicyRunner(method.evaluation_policy, evaluating, "evaluation policy"),
    ]
    return Rebuilt(Learner(method.agent, config.seed), runners, config.spell)


def specimens() -> Specimens:
    small = {agent: {"agent": agent, "configs": "debug"} for agent in versions.CONFIGS}
    return {agent: functools.partial(specimen, flags) for agent, flags in small.items()}


def walker_spaces(config: LoopConfig) -> Spaces:
    """The walker's actions, and its image or, if the agent would take that, its state."""
    seen: dict[str, Any] = {"image": Box(0, 255, (64, 64, 3), np.uint8)}
    if config.wanted_observation == "state":
        seen = {"state": Box(-1, 1, (24,))}
    return Spaces.of(seen, Actions.of(Box(-1, 1, (6,))))


def specimen(flags: Mapping[str, Any]) -> Specimen:
    config = versions.config_from(command.with_presets(flags))
    seen = (spaces := walker_spaces(config)).sensors
    method, rng = versions.build(config, spaces), np.random.default_rng(0)

    def steps(*rows: int) -> "Batch":
        shapes = {key: space.shape for key, space in seen.items()} | {"action": (6,), "reward": ()}
        drawn = {key: rng.random((*rows, *shape), np.float32) for key, shape in shapes.items()}
        return {k: (256 * x).astype(np.uint8) if k == "image" else x for k, x in drawn.items()}

    return Specimen(method.agent, method.batch_of(steps))


def opened(flags: Mapping[str, Any], checkpoint: str) -> tuple[Saved, LoopConfig]:
    command.saved_settings(flags)  # Another system's folder is named as that.
    return _configured(Saved.find(command.logdir_in(flags), checkpoint, Console().warn), flags)


def _configured(saved: Saved, flags: Mapping[str, Any]) -> tuple[Saved, LoopConfig]:
    return saved, command.resumed_config(_settings_of(saved, flags), flags)


def _settings_of(saved: Saved, flags: Mapping[str, Any]) -> Mapping[str, Any]:
    """A checkpoint brings its own settings. The original's has none, so those of the folder do."""
    return saved.settings or command.saved_settings(flags)


def start(flags: Mapping[str, Any], config: LoopConfig) -> None:
    """The devices that trained it may be of another machine, so only given ones count."""
    devices = config.devices if "devices" in flags else AUTO
    runtime.start(config.gpu_growth, config.deterministic, devices, config.tf32)
