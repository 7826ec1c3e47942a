"""Sets a run up, or resumes it, and hands it to the loop."""

import contextlib
import dataclasses
import functools
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from dreamer_tf import hardware, signals
from dreamer_tf.agents.config import LoopConfig
from dreamer_tf.agents.episodes import EpisodeStore
from dreamer_tf.agents.journal import Journal
from dreamer_tf.agents.loop import Loop
from dreamer_tf.agents.method import Config, Method
from dreamer_tf.envs.pool import Actions, EnvironmentPool
from dreamer_tf.envs.tasks import Task
from dreamer_tf.errors import RunError, UsageError
from dreamer_tf.guard.learner import Learner
from dreamer_tf.guard.recovery import Guard, Setting
from dreamer_tf.numerics import runtime
from dreamer_tf.numerics.devices import parse_devices
from dreamer_tf.numerics.replicas import Replicas
from dreamer_tf.runs.checkpoints import Checkpoints
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder

_LIBRARY_BYTES = 1.1e9  # About what a run with a very small model takes.


def train(
    config: Config,
    task: Task,
    build: Callable[[Config, Actions, EpisodeStore], Method],
    device: runtime.Device,
) -> None:
    """Trains the agent that `build` makes on `task`, in `config.logdir`."""
    precision = config.precision or device.default_precision
    config = config.model_copy(update={"precision": precision})
    runtime.set_precision(precision)

    with contextlib.ExitStack() as stack:
        check_stop = stack.enter_context(signals.deferred())
        console = stack.enter_context(contextlib.closing(Console()))
        replicas = _replicas(config, device)
        copies = f" × {replicas.count} replicas" if replicas.count > 1 else ""
        console.say(
            f"Device {device.name}{copies}, precision {runtime.PRECISION_NAMES[precision]}, "
            f"renderer {task.renderer or 'none'}."
        )
        if device.problem:
            console.warn(f"This machine has an NVIDIA GPU, but {device.problem}.")
        if not device.gpu:
            _check_memory(config, console)
        pool = functools.partial(
            EnvironmentPool,
            task.open,
            size=config.envs,
            parallel=config.parallel,
            timeout=config.env_timeout,
            warn=console.warn,
            check_stop=check_stop,
            max_faults=config.max_env_faults,
            checked=config.check_numerics != "off",
        )
        training_envs = stack.enter_context(contextlib.closing(pool("training")))
        evaluation_envs = stack.enter_context(contextlib.closing(pool("evaluation")))
        if training_envs.actions.discrete:
            config = config.for_discrete_actions()

        folder = RunFolder(config.logdir)
        stack.enter_context(folder.writing())
        console.say(f"Logdir {config.logdir}")
        if any(folder.episodes.glob("*.npz")):
            _require_same(config, folder.saved_settings(), config.EPISODE_SETTINGS, "episodes")
        memory = config.replay_memory * 1e9 if config.replay_memory else hardware.memory_bytes() / 2
        actions = training_envs.actions
        store = EpisodeStore(folder.episodes, ["image"], actions.size, memory, console.warn)
        store.require_observations(training_envs.observation_shapes)
        try:
            with replicas.scope():
                method = build(config, actions, store)
            learner = Learner(
                method.agent,
                config.seed,
                mode=config.check_numerics,
                xla=device.gpu,
                replicas=replicas,
            )
            recipe = {
                "agent": config.AGENT,
                "settings": config.stored(),
                "actions": dataclasses.asdict(actions),
            }
            setting = Setting(
                folder.incidents, folder.snapshots, recipe, _diagnose_command(), console.warn
            )
            loop = Loop(
                config=config,
                method=method,
                guard=Guard(learner, config, setting),
                store=store,
                training_envs=training_envs,
                evaluation_envs=evaluation_envs,
                checkpoints=Checkpoints(folder.checkpoints),
                console=console,
                check_stop=check_stop,
                on_gpu=device.gpu,
            )
            _resume(loop, folder)
            folder.save_settings(config.AGENT, config.stored())
            with contextlib.closing(Journal(folder, console, config.action_repeat)) as journal:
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


def _diagnose_command() -> str:
    """As the user would type it."""
    launcher = sys.argv[0]
    return (
        f"python {shlex.quote(launcher)} diagnose"
        if launcher.endswith("dreamer.py")
        else "dreamer diagnose"
    )


def _check_memory(config: LoopConfig, console: Console) -> None:
    """Linux grants more memory than it has, and later kills the process without a word."""
    least, available = config.least_memory(), hardware.memory_bytes()
    likely = 2 * least + _LIBRARY_BYTES  # Gradients and scratch space about double it.
    advice = (
        f"about {likely / 1e9:.1f} GB of memory, and there are {available / 1e9:.1f}. "
        f"Lower --batch_size from {config.batch_size}."
    )
    if least > available:
        raise UsageError(f"An update needs {advice}")
    if likely > available:
        console.warn(f"This run may be killed, since an update needs {advice}")


def _resume(loop: Loop, folder: RunFolder) -> None:
    """Loads our newest sound checkpoint, or else any weights of the original program."""
    config, console = loop.config, loop.console
    if state := loop.checkpoints.newest(console.warn):
        fixed = (*config.EPISODE_SETTINGS, *config.WEIGHT_SETTINGS)
        _require_same(config, state["settings"], fixed, "weights")
        loop.restore(state)
        console.say(f"Load checkpoint after {loop.learner.updates} updates.")
    elif loop.checkpoints.paths():
        raise RunError(
            f"Every checkpoint in {folder.checkpoints} is damaged. Move them away to go on "
            "without them."
        )
    elif inherited := loop.method.inherit(folder.path):
        loop.step, weights = inherited
        loop.learner.load_weights(weights)
        console.say("Load checkpoint of the original program.")


def _require_same(
    config: LoopConfig, saved: Mapping[str, Any], names: Sequence[str], what: str
) -> None:
    given = config.stored()
    for name in names:
        if name in saved and saved[name] != given[name]:
            raise UsageError(
                f"--{name} {given[name]} contradicts the {what} in {config.logdir}, which were "
                f"made with --{name} {saved[name]}. Give that value, or another --logdir."
            )
