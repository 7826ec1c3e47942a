"""Training and opening the runs of `dreamer`. Each imports TensorFlow only after its checks."""

import contextlib
import functools
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Box

from dreamer_tf import own_code
from dreamer_tf.engine.diagnosis import Rebuilt, SmokeTest, SmokeTests
from dreamer_tf.engine.evaluation import Scored
from dreamer_tf.engine.export import Exportable, export_finished_run
from dreamer_tf.engine.loop import assembly, changes, command, pools, versions
from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.engine.loop.saved import Saved, require_same
from dreamer_tf.engine.options import EvaluationOptions
from dreamer_tf.envs import rendering
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spec import Spec
from dreamer_tf.envs.tasks import Factory, find_task
from dreamer_tf.numerics import runtime
from dreamer_tf.numerics.devices import AUTO
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.runs.status import ending_with_remedies
from dreamer_tf.runs.sweeps import Link

if TYPE_CHECKING:
    from dreamer_tf.deploy.serving import Serving
    from dreamer_tf.engine.loop.method import Batch
    from dreamer_tf.engine.loop.playback import Player


def train(config: LoopConfig, link: Link | None = None) -> None:
    """Trains up to `config.steps`, then exports into the run folder."""
    rendering.draw_on(config.devices)
    with ending_with_remedies(config.logdir):
        assembly.train(config, assembly.task_of(config), link, owns_process=True)
        # Its own code is named again, in case the consent could not be recorded.
        own = config.model_dump(include={*own_code.SETTINGS, "agent_kwargs"})
        flags = own | {"logdir": config.logdir}
        policy = exportable(*opened(flags, "latest"), flags)
        export_finished_run([policy], RunFolder(config.logdir).export)


def evaluate(flags: Mapping[str, Any], options: EvaluationOptions) -> list[Scored]:
    """`flags` may name presets."""
    saved, config = opened(command.with_presets(flags), options.checkpoint)
    used = changes.in_evaluation(saved.settings, config, options.policy)
    return [played(_in_use(flags, saved, config, used, "evaluate"), options, saved)[1]]


def policies(flags: Mapping[str, Any], checkpoint: str) -> list[Exportable]:
    """`flags` may name presets."""
    saved, config = opened(chosen := command.with_presets(flags), checkpoint)
    require_same(config, saved.settings, config.EPISODE_SETTINGS, f"weights in {saved.path}")
    if saved.spaces:  # Or else the flags choose the environment that describes them.
        chosen = _in_use(flags, saved, config, changes.in_export(saved.settings), "export")
    return [exportable(saved, _config_of(saved, chosen), chosen)]


def _in_use(
    flags: Mapping[str, Any], saved: Saved, config: LoopConfig, used: Collection[str], verb: str
) -> dict[str, Any]:
    """The flags and presets' values that are `used`. Any other flag must be as the run has it."""
    chosen = command.with_presets(flags)
    if not saved.settings:  # The original has stored none.
        return chosen
    require_same(config, saved.settings, config.WEIGHT_SETTINGS, f"weights in {saved.path}")
    idle = [name for name in flags if name not in (*used, "configs")]
    changes.require_stored(config, idle, (saved.settings, command.saved_settings(chosen)), verb)
    return {name: value for name, value in chosen.items() if name in used}


def played(
    flags: Mapping[str, Any],
    options: EvaluationOptions,
    saved: Saved,
    factory: Factory | None = None,
    player: "Player | None" = None,
) -> tuple["Player", Scored]:
    """Evaluates the weights of `saved`, or the `player` that already holds them."""
    config = _config_of(saved, flags)
    command.require_consent(config, flags, _settings_of(saved, flags), saved.path, factory)
    task = find_task(config, config.seed, factory, filmed=options.video is not None)
    start(flags, config)
    from dreamer_tf.engine.loop.playback import Player

    size = min(config.envs, options.episodes)
    pool = pools.start(task.for_evaluation(), "evaluation", size, config, Console())
    with contextlib.closing(pool):
        spaces = pools.spaces_like(saved.spaces or pools.spaces_of(pool, task, config), pool, task)
        saved.require_made_for(spaces)
        player = player or Player.restored(saved, config, spaces)
        return player, player.evaluate(pool, options)


def exportable(
    saved: Saved, config: LoopConfig, flags: Mapping[str, Any], factory: Factory | None = None
) -> Exportable:
    spaces = spaces_of(saved, config, flags, factory)
    if "devices" in flags:
        start(flags, config)

    def build() -> tuple["Serving", dict[str, Any]]:
        from dreamer_tf.engine.loop.playback import Player

        return Player.restored(saved, config, spaces).serving()

    return Exportable(saved.title, saved.has_learnt, build)


def spaces_of(
    saved: Saved, config: LoopConfig, flags: Mapping[str, Any], factory: Factory | None
) -> Spec:
    """Opens an environment only if the checkpoint does not describe it."""
    require_same(config, saved.settings, config.EPISODE_SETTINGS, f"weights in {saved.path}")
    if saved.spaces:
        return saved.spaces
    command.require_consent(config, flags, _settings_of(saved, flags), saved.path, factory)
    task = find_task(config, config.seed, factory)
    with contextlib.closing(pools.start(task, "training", 1, config, Console())) as pool:
        return pools.spaces_of(pool, task, config)


def rebuild(incident: Mapping[str, Any]) -> Rebuilt:
    from dreamer_tf.guard.update.acting import PolicyRunner
    from dreamer_tf.guard.update.learner import Learner

    config = versions.config_from(versions.with_switches(incident["recipe"]["settings"]))
    runtime.set_precision(config.precision or "32")
    method = versions.build(config, Spec.from_stored(incident["recipe"]["spaces"]))
    method.explore(incident["step"])
    evaluating = min(config.envs, config.evaluation_episodes)
    runners = [
        PolicyRunner(method.training_policy, config.envs, "training policy"),
        PolicyRunner(method.evaluation_policy, evaluating, "evaluation policy"),
    ]
    return Rebuilt(Learner(method.agent, config.seed), runners, config.spell)


def smoke_tests() -> SmokeTests:
    small = {agent: {"agent": agent, "configs": "debug"} for agent in versions.CONFIGS}
    return {agent: functools.partial(smoke_test, flags) for agent, flags in small.items()}


def walker_spaces(config: LoopConfig) -> Spec:
    """The walker's actions, and its image or, if the agent would take that, its state."""
    seen: dict[str, Any] = {"image": Box(0, 255, (64, 64, 3), np.uint8)}
    if config.wanted_observation == "state":
        seen = {"state": Box(-1, 1, (24,))}
    return Spec.of(seen, Actions.of(Box(-1, 1, (6,))))


def smoke_test(flags: Mapping[str, Any]) -> SmokeTest:
    config = versions.config_from(command.with_presets(flags))
    seen = (spaces := walker_spaces(config)).sensors
    method, rng = versions.build(config, spaces), np.random.default_rng(0)

    def steps(*rows: int) -> "Batch":
        shapes = {key: space.shape for key, space in seen.items()} | {"action": (6,), "reward": ()}
        drawn = {key: rng.random((*rows, *shape), np.float32) for key, shape in shapes.items()}
        return {k: (256 * x).astype(np.uint8) if k == "image" else x for k, x in drawn.items()}

    return SmokeTest(method.agent, method.batch_of(steps))


def opened(flags: Mapping[str, Any], checkpoint: str) -> tuple[Saved, LoopConfig]:
    command.saved_settings(flags)  # Another system's folder is named as that.
    saved = Saved.find(command.logdir_in(flags), checkpoint, Console().warn)
    return saved, _config_of(saved, flags)


def _config_of(saved: Saved, flags: Mapping[str, Any]) -> LoopConfig:
    return command.resumed_config(_settings_of(saved, flags), flags, to_train=False)


def _settings_of(saved: Saved, flags: Mapping[str, Any]) -> Mapping[str, Any]:
    """A checkpoint brings its own settings. The original's has none, so those of the folder do."""
    return saved.settings or command.saved_settings(flags)


def start(flags: Mapping[str, Any], config: LoopConfig) -> runtime.Device:
    """The devices that trained it may be of another machine, so only given ones count."""
    devices = config.devices if "devices" in flags else AUTO
    return runtime.start(config.gpu_growth, config.deterministic, devices, config.tf32)
