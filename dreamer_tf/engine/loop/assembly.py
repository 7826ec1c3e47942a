"""Assembles a new or resumed run: its environments, model, replay and trainer."""

import contextlib
import dataclasses
import shlex
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dreamer_tf import hardware, signals
from dreamer_tf.engine.callbacks import Callbacks, Halted
from dreamer_tf.engine.driver import naming_lack_of_memory
from dreamer_tf.engine.loop import pools, resuming
from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.engine.loop.old_episodes import OldEpisodes
from dreamer_tf.engine.loop.pools import Environments
from dreamer_tf.engine.start import DeviceOptions, start
from dreamer_tf.envs.config import NO_TASK
from dreamer_tf.envs.factories import Fingerprint
from dreamer_tf.envs.sensors import reading
from dreamer_tf.envs.spec import Spec
from dreamer_tf.envs.tasks import Factory, Task, find_task
from dreamer_tf.errors import Interrupted, UsageError
from dreamer_tf.numerics import runtime
from dreamer_tf.numerics.devices import parse_devices
from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.replay.datasets.dataset import Dataset
from dreamer_tf.replay.datasets.inference import inferred
from dreamer_tf.replay.datasets.sources import open_sources
from dreamer_tf.replay.episode_files import field
from dreamer_tf.runs import trackers
from dreamer_tf.runs.checkpoints import Checkpoints
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.runs.sweeps import Link

if TYPE_CHECKING:
    from dreamer_tf.engine.loop.built import Built
    from dreamer_tf.engine.loop.trainer import AgentTrainer

_LIBRARY_BYTES = 1.1e9  # About what a run with a very small model takes.


@dataclasses.dataclass
class Piece:
    """What a program adds to a stretch of training, and gets from it.

    Attributes:
        history: Gets the lines of `metrics.jsonl`.
        trainer: That of the piece before, if the folder has not changed since; later, its own.
        weights: Replace those that a new trainer loads.
        built: The models that the program may hold; later, those that have trained.
        factory: The fingerprint of the function that takes the task's place.
    """

    callbacks: Callbacks = dataclasses.field(default_factory=Callbacks)
    history: list[dict[str, float]] | None = None
    trainer: "AgentTrainer | None" = None
    weights: Mapping[str, np.ndarray] | None = None
    built: "Built | None" = None
    factory: Fingerprint | None = None


def task_of(config: LoopConfig, factory: Factory | None = None) -> Task | None:
    """None for an offline run that opens no simulator."""
    has_none = config.offline and config.task == NO_TASK
    return None if has_none else find_task(config, config.seed, factory)


def train(
    config: LoopConfig,
    task: Task | None,
    link: Link | None,
    owns_process: bool,
    piece: Piece | None = None,
) -> None:
    """Trains on `task`, if any, in `config.logdir`, perhaps for a sweep.

    Raises:
        Halted: A callback has stopped it, and it has saved.
    """
    _, indices = parse_devices(config.devices)
    if len(indices) > config.batch_size:
        raise UsageError(f"{len(indices)} --devices cannot share --batch_size {config.batch_size}.")
    trackers.require_installed(config.track)
    folder, piece = RunFolder(config.logdir), piece or Piece()
    with contextlib.ExitStack() as stack:
        link = link or Link(lambda _: None, stack.enter_context(signals.deferred()))
        console = stack.enter_context(contextlib.closing(Console()))
        if piece.trainer and piece.trainer.config.offline != config.offline:
            piece.trainer = None  # The other schedule starts from its checkpoint.
        old = None if piece.trainer else OldEpisodes(config, piece.factory, console)
        world = _world(config, task, link.check_stop, console, stack, bool(piece.trainer))
        stack.enter_context(naming_lack_of_memory(f"Lower --batch_size from {config.batch_size}."))
        if trainer := piece.trainer:
            world.spaces.require_like(trainer.spaces, "the agent is for")
            runtime.start(config.gpu_growth, config.deterministic, config.devices, config.tf32)
            stack.enter_context(folder.writing())
            trainer.reopen(config, world.envs, console)
        else:
            assert old
            config, device = _started(world, task, link.share, console, owns_process)
            stack.enter_context(folder.writing())
            console.say(f"Logdir {config.logdir}")
            with old.settled():
                trainer = _new_trainer(world._replace(config=config), device, link, console, piece)
                resuming.resume(trainer, folder, old.has_other_factory)
            trainer.learner.load_some_weights(piece.weights or {})
            piece.trainer = trainer
        assert piece.built
        piece.built.follow_freezing()
        folder.save_settings(config.agent, trainer.config.stored())
        _drive(trainer, piece, link.check_stop)


def _drive(trainer: "AgentTrainer", piece: Piece, check_stop: Callable[[], None]) -> None:
    from dreamer_tf.engine.loop.report import Report

    def check_both() -> None:
        check_stop()
        piece.callbacks.check_stop()

    config, console, folder = trainer.config, trainer.console, RunFolder(trainer.config.logdir)
    image = next(map(field, trainer.spaces.images), None)
    report = Report(folder, console, config, image, piece.history)
    try:
        trainer.run(report, piece.callbacks, check_both)
    finally:
        report.close(has_failed=not isinstance(sys.exception(), Halted | Interrupted | None))
    if trainer.step < trainer.end and config.stop_at_return is not None:
        console.say(
            f"Stopped, since the return has reached --stop_at_return {config.stop_at_return:g}."
        )


class _World(NamedTuple):
    """What a run learns from, with the settings as they fit it, and lines to print on it."""

    config: LoopConfig
    envs: Environments
    spaces: Spec
    dataset: Dataset | None
    notices: list[str]
    declared: Mapping[str, Any]  # The Gymnasium spaces of the observations, by field.


def _world(
    config: LoopConfig,
    task: Task | None,
    check_stop: Callable[[], None],
    console: Console,
    stack: contextlib.ExitStack,
    has_data: bool,
) -> _World:
    """Opens the environments in `stack`, and checks the dataset unless the trainer `has_data`."""
    notices: list[str] = []
    sources, dataset = open_sources(config, notices.append), None
    if task:
        envs, spaces = pools.open_all(task, config, console, check_stop, notices.append, stack)
    else:
        envs, (config, spaces) = Environments(), inferred(config, sources, notices.append)
        notices.append(reading(spaces.sensors))
    if sources and not has_data:
        dataset = Dataset.of(sources, spaces, config.action_repeat, check_stop, notices.append)
        size = f"{dataset.steps} steps in {len(dataset.entries)} episodes"
        held = f", if each action was held for {config.action_repeat}" * (config.action_repeat > 1)
        notices.append(f"The dataset has {size}{held}.")
    boxes = [envs.pools[0].observation_spaces] if task else [each.declared for each in sources]
    declared = {field(key): space for each in boxes for key, space in each.items()}
    return _World(config, envs, spaces, dataset, notices, declared)


def _started(
    world: _World, task: Task | None, share: float, console: Console, owns_process: bool
) -> tuple[LoopConfig, runtime.Device]:
    """Starts TensorFlow, and returns the settings as they fit the device and the task."""
    config, spaces = world.config, world.spaces
    device, precision = start(
        DeviceOptions(
            config.devices,
            config.precision,
            config.deterministic,
            config.gpu_growth,
            tf32=config.tf32,
            prefers_bfloat16=config.PREFERS_BFLOAT16,
        ),
        config.workload(spaces) if owns_process else None,
        console,
        f"renderer {(task and task.renderer) or 'none'}",
        most_replicas=config.batch_size,
    )
    for notice in world.notices:
        console.say(notice)
    config = config.model_copy(update={"precision": precision})
    if not device.gpu:
        _check_memory(config, spaces, share, console)
        runtime.reserve_memory(config.update_memory(spaces))
    return config.fitted_to(spaces), device


def _new_trainer(
    world: _World, device: runtime.Device, link: Link, console: Console, piece: Piece
) -> "AgentTrainer":
    from dreamer_tf.engine.loop import offline, online, real_time
    from dreamer_tf.engine.loop.built import Built
    from dreamer_tf.engine.loop.experience import Budget
    from dreamer_tf.guard.recover.recovery import Guard
    from dreamer_tf.guard.recover.report import GuardContext
    from dreamer_tf.guard.update.learner import Learner

    config, spaces, folder = world.config, world.spaces, RunFolder(world.config.logdir)
    if not (piece.built and piece.built.suits(config, device)):
        piece.built = Built(config, spaces, device, piece.built)
    method, replicas, piece.built.has_trained = piece.built.method, piece.built.replicas, True
    learner = Learner(
        method.agent,
        config.seed,
        mode=config.check_numerics,
        xla=device.gpu,
        replicas=replicas,
        together=device.gpu and config.updates_are_small(spaces),
    )
    recipe = {"agent": config.agent, "settings": config.stored(), "spaces": spaces.stored()}
    setting = GuardContext(
        folder.incidents, folder.snapshots, recipe, _diagnose_command(), console.warn, config.spell
    )
    schedules: dict[str, type[AgentTrainer]] = {
        "due": online.OnlineTrainer,
        "between_episodes": real_time.BetweenEpisodesTrainer,
        "concurrent": real_time.ConcurrentTrainer,
    }
    bounds = OutlierBounds(config.outlier_factor, world.declared, console.warn)
    return (offline.OfflineTrainer if config.offline else schedules[config.updates_when])(
        config=config,
        spaces=spaces,
        method=method,
        guard=Guard(learner, config, setting),
        budget=Budget(config, spaces, _replay_bytes(config, spaces, link.share, device), bounds),
        dataset=world.dataset,
        envs=world.envs,
        checkpoints=Checkpoints(folder.checkpoints),
        console=console,
        tell=link.report,
        on_gpu=device.gpu,
    )


def _replay_bytes(config: LoopConfig, spaces: Spec, share: float, device: runtime.Device) -> float:
    """The replay's memory: by default, half of what the run leaves of its `share`."""
    if config.replay_memory:
        return 1e9 * config.replay_memory
    available = share * hardware.memory_bytes()
    rest = _LIBRARY_BYTES + (0 if device.gpu else config.update_memory(spaces))
    return max(available - rest, available / 10) / 2


def _diagnose_command() -> str:
    """The command that replays an incident, as the user would type it."""
    launcher = sys.argv[0]
    return (
        f"python {shlex.quote(launcher)} diagnose"
        if launcher.endswith("dreamer.py")
        else "dreamer diagnose"
    )


def _check_memory(config: LoopConfig, spaces: Spec, share: float, console: Console) -> None:
    """Linux grants more memory than it has, and later kills the process without a word."""
    least, available = config.least_memory(spaces), share * hardware.memory_bytes()
    likely = config.update_memory(spaces) + _LIBRARY_BYTES
    advice = (
        f"about {likely / 1e9:.1f} GB of memory, and this run has {available / 1e9:.1f}. "
        f"Lower --batch_size from {config.batch_size}."
    )
    if least > hardware.memory_bytes():
        raise UsageError(f"An update needs {advice}")
    if likely > available:
        console.warn(f"This run may be killed, since an update needs {advice}")
