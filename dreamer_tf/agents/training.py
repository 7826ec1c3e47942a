"""Sets a run up, or resumes it, and hands it to the loop."""

import contextlib
import dataclasses
import shlex
import sys

import tensorflow as tf

from dreamer_tf import hardware, signals
from dreamer_tf.agents import pools
from dreamer_tf.agents.config import LoopConfig
from dreamer_tf.agents.episode_files import EpisodeFiles, field
from dreamer_tf.agents.episodes import EpisodeStore
from dreamer_tf.agents.journal import Journal
from dreamer_tf.agents.loop import Loop
from dreamer_tf.agents.method import Build, Config
from dreamer_tf.agents.saved import Saved, require_same
from dreamer_tf.envs.config import is_users
from dreamer_tf.envs.spaces import Spaces
from dreamer_tf.envs.tasks import Task
from dreamer_tf.errors import RunError, UsageError
from dreamer_tf.guard.learner import Learner
from dreamer_tf.guard.recovery import Guard, Setting
from dreamer_tf.numerics import runtime
from dreamer_tf.numerics.devices import parse_devices
from dreamer_tf.numerics.replicas import Replicas
from dreamer_tf.runs import storage
from dreamer_tf.runs.checkpoints import Checkpoints
from dreamer_tf.runs.checkpoints import read as read_checkpoint
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.runs.sweeps import Link

_LIBRARY_BYTES = 1.1e9  # About what a run with a very small model takes.
# Returns compare only under the same values of these.
_SCORE_SETTINGS = (
    "task", "action_repeat", "camera", "time_limit", "keep_shorter_limit", "env_kwargs",
    "eval_env_kwargs",
)  # fmt: skip


def train(
    config: Config,
    task: Task,
    build: Build[Config],
    device: runtime.Device,
    link: Link | None = None,
) -> None:
    """Trains the agent that `build` makes on `task`, in `config.logdir`, perhaps for a sweep."""
    with contextlib.ExitStack() as stack:
        link = link or Link(lambda _: None, stack.enter_context(signals.deferred()))
        check_stop = link.check_stop
        console = stack.enter_context(contextlib.closing(Console()))
        replicas = _replicas(config, device)
        copies = f" × {replicas.count} replicas" if replicas.count > 1 else ""
        named = dataclasses.replace(device, name=device.name + copies)
        renderer = f"renderer {task.renderer or 'none'}"
        precision = console.settle_precision(named, config.precision, renderer)
        config = config.model_copy(update={"precision": precision})
        training_envs = pools.start(task, "training", config.envs, config, console, check_stop)
        stack.callback(training_envs.close)
        spaces, evaluation_envs = pools.spaces_of(training_envs, task, config, console.say), None
        if size := min(config.envs, config.evaluation_episodes):
            other = task.for_evaluation()
            evaluation_envs = pools.start(other, "evaluation", size, config, console, check_stop)
            stack.callback(evaluation_envs.close)
            spaces.require_like(
                pools.spaces_like(spaces, evaluation_envs, other), "in evaluation it has"
            )
        if is_users(config.task):
            seen = ", ".join(f"{key} as {sensor}" for key, sensor in spaces.sensors.items())
            console.say(f"Observing {seen}.")
        if not device.gpu:
            _check_memory(config, spaces, link.share, console)
            runtime.reserve_memory(config.update_memory(spaces))
        if spaces.actions.discrete:
            config = config.for_discrete_actions()

        folder = RunFolder(config.logdir)
        stack.enter_context(folder.writing())
        console.say(f"Logdir {config.logdir}")
        if any(folder.episodes.glob("*.npz")):
            what = f"episodes in {config.logdir}"
            require_same(config, folder.saved_settings(), config.EPISODE_SETTINGS, what)
        files = EpisodeFiles(folder.episodes, folder.episode_index, console.warn)
        stack.callback(files.close)
        recorded = Spaces.of(
            training_envs.observation_spaces, spaces.actions, None, spaces.image_sides
        ).sensors
        files.require(
            {field(k): s.prepared_shape for k, s in recorded.items()}, spaces.actions.size
        )
        try:
            with replicas.scope():
                method = build(config, spaces)
            learner = Learner(
                method.agent,
                config.seed,
                mode=config.check_numerics,
                xla=device.gpu,
                replicas=replicas,
            )
            recipe = {"agent": config.agent, "settings": config.stored(), "spaces": spaces.stored()}
            setting = Setting(
                folder.incidents, folder.snapshots, recipe, _diagnose_command(), console.warn
            )
            loop = Loop(
                config=config,
                spaces=spaces,
                method=method,
                guard=Guard(learner, config, setting),
                store=_store(
                    files, config, spaces, _replay_bytes(config, spaces, link.share, device)
                ),
                training_envs=training_envs,
                evaluation_envs=evaluation_envs,
                checkpoints=Checkpoints(folder.checkpoints),
                console=console,
                check_stop=check_stop,
                report=link.report,
                on_gpu=device.gpu,
            )
            _resume(loop, folder)
            if _retire_best(loop.checkpoints, config, console):
                loop.evaluated = None  # So that even a finished run chooses another.
            folder.save_settings(config.agent, config.stored())
            image = next(map(field, spaces.images), None)
            journal = Journal(folder, console, config.action_repeat, image)
            with contextlib.closing(journal):
                loop.run(journal)
        except (tf.errors.ResourceExhaustedError, MemoryError):
            raise RunError(
                f"Out of memory on the {device.name}. Lower --batch_size from {config.batch_size}."
            ) from None


def _replicas(config: LoopConfig, device: runtime.Device) -> Replicas:
    if len(device.replicas) > config.batch_size and parse_devices(config.devices)[0] != "all":
        raise UsageError(
            f"{len(device.replicas)} --devices cannot share --batch_size {config.batch_size}."
        )
    return Replicas(device.replicas[: config.batch_size])


def _replay_bytes(
    config: LoopConfig, spaces: Spaces, share: float, device: runtime.Device
) -> float:
    """By default, half of what the rest of the run leaves of its `share` of the machine."""
    if config.replay_memory:
        return 1e9 * config.replay_memory
    available = share * hardware.memory_bytes()
    rest = _LIBRARY_BYTES + (0 if device.gpu else config.update_memory(spaces))
    return max(available - rest, available / 10) / 2


def _store(files: EpisodeFiles, config: LoopConfig, spaces: Spaces, memory: float) -> EpisodeStore:
    row = sum(s.prepared_bytes for s in spaces.sensors.values()) + 4 * (spaces.actions.size + 2)
    rows, newest = config.replay_rows(memory, row)
    return EpisodeStore(files, list(map(field, spaces.sensors)), rows, config.seed, newest)


def _diagnose_command() -> str:
    """As the user would type it."""
    launcher = sys.argv[0]
    return (
        f"python {shlex.quote(launcher)} diagnose"
        if launcher.endswith("dreamer.py")
        else "dreamer diagnose"
    )


def _check_memory(config: LoopConfig, spaces: Spaces, share: float, console: Console) -> None:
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


def _retire_best(series: Checkpoints, config: LoopConfig, console: Console) -> bool:
    """Sets the best checkpoint aside if it is damaged, or is from another form of the task."""
    try:
        best = read_checkpoint(series.best)
    except FileNotFoundError:
        return False
    except storage.DamagedFile as error:
        kept = storage.set_aside(series.best)
        console.warn(f"The best checkpoint is damaged ({error}), and is now {kept}.")
        return True
    before, now = best["settings"], config.stored()
    if changed := [f"--{name}" for name in _SCORE_SETTINGS if before.get(name) != now.get(name)]:
        kept = storage.set_aside(series.best, f"best-step{best['step']}", ".npz")
        console.warn(
            f"With another {' and '.join(changed)}, returns do not compare, so the best checkpoint "
            f"is chosen anew. The earlier one is now {kept}."
        )
    return bool(changed)


def _resume(loop: Loop, folder: RunFolder) -> None:
    """Loads our newest sound checkpoint, or else the original's, or else that of `init_from`."""
    config, console = loop.config, loop.console
    fitting = config, loop.spaces, loop.method
    if state := loop.checkpoints.to_resume(console.warn):
        what = f"weights in {config.logdir}"
        require_same(config, state["settings"], config.EPISODE_SETTINGS, what)
        (saved := Saved(config.logdir, state)).weights(*fitting)
        loop.has_loaded_weights = saved.has_loaded_weights
        loop.restore(state)
        console.say(f"Load checkpoint after {loop.learner.updates} updates.")
    elif folder.original_weights.exists():
        loop.step, weights = loop.method.original_weights(folder.original_weights)
        loop.method.schedule.inherit(loop.step)
        loop.learner.load_weights(weights)
        loop.has_loaded_weights = True
        console.say("Load checkpoint of the original program.")
    elif config.init_from:
        source = Saved.find(folder.path, str(config.init_from.absolute()), console.warn)
        loop.learner.load_weights(source.weights(*fitting)[1])
        loop.has_loaded_weights = source.has_learnt
        console.say(f"Start with the weights of {config.init_from}.")
    else:
        return
    loop.is_new = False
