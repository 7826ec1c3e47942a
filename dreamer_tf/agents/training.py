"""Sets a run up, or resumes it, and hands it to the loop."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from dreamer_tf import hardware, signals
from dreamer_tf.agents.config import LoopConfig
from dreamer_tf.agents.episodes import EpisodeStore
from dreamer_tf.agents.journal import Journal
from dreamer_tf.agents.loop import Loop
from dreamer_tf.agents.method import Method
from dreamer_tf.envs.pool import Actions, EnvironmentPool
from dreamer_tf.envs.tasks import Task
from dreamer_tf.errors import RunError, UsageError
from dreamer_tf.guard.learner import Learner
from dreamer_tf.numerics import runtime
from dreamer_tf.runs.checkpoints import Checkpoints
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder

Config = TypeVar("Config", bound=LoopConfig)

_PRECISION_NAMES = {"16": "float16", "bf16": "bfloat16", "32": "float32"}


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
    if not device.gpu and config.least_memory() > hardware.memory_bytes():
        # Linux would grant the memory, and then kill the process without a word.
        raise UsageError(
            f"An update needs over {config.least_memory() / 1e9:.0f} GB, and this machine has "
            f"{hardware.memory_bytes() / 1e9:.0f}. Lower --batch_size from {config.batch_size}."
        )

    with contextlib.ExitStack() as stack:
        check_stop = stack.enter_context(signals.deferred())
        console = stack.enter_context(contextlib.closing(Console()))
        console.say(
            f"Device {device.name}, precision {_PRECISION_NAMES[precision]}, "
            f"renderer {task.renderer or 'none'}."
        )
        if device.problem:
            console.warn(f"This machine has an NVIDIA GPU, but {device.problem}.")
        training_envs, evaluation_envs = (
            stack.enter_context(contextlib.closing(_open_pool(config, task, role, console)))
            for role in ("training", "evaluation")
        )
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
        try:
            method = build(config, actions, store)
            loop = Loop(
                config=config,
                method=method,
                learner=Learner(method.agent, config.seed, xla=device.gpu),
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


def _open_pool(config: LoopConfig, task: Task, role: str, console: Console) -> EnvironmentPool:
    return EnvironmentPool(
        task.open,
        role,
        config.envs,
        parallel=config.parallel,
        timeout=config.env_timeout,
        warn=console.warn,
    )


def _resume(loop: Loop, folder: RunFolder) -> None:
    """Loads our newest sound checkpoint, or else any weights of the original program."""
    config, console = loop.config, loop.console
    if state := loop.checkpoints.newest(console.warn):
        fixed = (*config.EPISODE_SETTINGS, *config.WEIGHT_SETTINGS)
        _require_same(config, state["settings"], fixed, "weights")
        loop.restore(state)
        console.say(f"Load checkpoint after {loop.learner.updates} updates.")
    elif weights := loop.method.inherit(folder.path):
        loop.learner.load_weights(weights)
        console.say("Load checkpoint of the original program.")
    elif loop.checkpoints.paths():
        raise RunError(
            f"Every checkpoint in {folder.checkpoints} is damaged. Move them away to train new "
            "weights on the stored episodes."
        )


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
