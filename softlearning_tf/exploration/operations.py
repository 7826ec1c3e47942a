"""Exploring, evaluating, exporting and diagnosing. Each imports TensorFlow after its checks."""

import contextlib
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from dreamer_tf import consent, seeds, signals
from dreamer_tf.deploy import folder as export_folder
from dreamer_tf.envs.actions import Actions
from dreamer_tf.errors import Interrupted, RunError, UsageError
from dreamer_tf.numerics import runtime
from dreamer_tf.runs.checkpoints import Checkpoints
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.runs.metrics import describe_returns
from softlearning_tf.exploration.buffer import Buffer
from softlearning_tf.exploration.config import AGENT, LOCAL_KEYS, MaxConfig, spell
from softlearning_tf.exploration.environments import STATE, code_of, start_environment
from softlearning_tf.exploration.episodes import Episode


def train(config: MaxConfig) -> None:
    """Runs or resumes the run in `config.logdir`, then exports its task policies."""
    assert config.logdir
    folder = RunFolder(config.logdir)
    with contextlib.ExitStack() as stack:
        console = stack.enter_context(contextlib.closing(Console()))
        exploring, evaluating = (
            stack.enter_context(contextlib.closing(start_environment(config, role, console.warn)))
            for role in ("exploration", "evaluation")
        )
        sizes = exploring.observation_spaces[STATE].shape[0], exploring.actions.size
        checkpoints = Checkpoints(folder.checkpoints)
        state = checkpoints.to_resume(console.warn)
        buffer = _buffer(config, sizes, state)
        if threads := config.omp_num_threads or config.has_small_layers:
            runtime.set_threads_per_operation(int(threads))
        device = runtime.start(deterministic=config.deterministic, devices=config.devices)
        precision = console.settle_precision(device, config.precision)
        config = config.model_copy(update={"precision": precision})
        is_scored = (
            config.mode == "exploitation" and state and state["progress"]["best"] is not None
        )
        if state and is_scored and state["settings"] != config.stored():
            raise UsageError(f"{folder.path} holds a finished exploit. Give another --logdir.")

        import tensorflow as tf

        from softlearning_tf.exploration.journal import Journal
        from softlearning_tf.exploration.loop import Loop
        from softlearning_tf.exploration.planner import Planner, Watcher

        check_stop = stack.enter_context(signals.deferred())
        stack.enter_context(folder.writing())
        folder.save_settings(AGENT, config.stored())
        journal = stack.enter_context(contextlib.closing(Journal(config, folder, console)))

        def tick(activity: str) -> None:
            console.progress(planner.step, activity)
            check_stop()

        watcher = Watcher(tick, lambda level, line: journal.say("plan", line, level), console.warn)
        try:
            xla = uses_xla(config, device)
            planner = Planner(config, sizes, buffer.capacity, folder.incidents, watcher, xla)
            loop = Loop(
                config, planner, buffer, exploring, evaluating, folder, checkpoints, journal, tick
            )
            if state:
                loop.restore(state)
                journal.say("resume", f"from step {loop.progress.step}")
            console.start_progress(loop.progress.step, config.n_exploration_steps)
            loop.run()
        except (tf.errors.ResourceExhaustedError, MemoryError):
            raise RunError(
                f"Out of memory on the {device.name}. Lower policy_replay_size or the batch sizes, "
                "or start anew with a smaller ensemble_size or n_hidden."
            ) from None
        except Interrupted as stop:
            local = config.model_dump(include=set(LOCAL_KEYS), exclude_defaults=True)
            command = shlex.join(["softlearning", "max", *(f"--{k}={v}" for k, v in local.items())])
            raise Interrupted(stop.received, f"Resume with: {command}") from None
        result = "none" if loop.progress.best is None else f"{loop.progress.best:.4g}"
        journal.say("main", f"result {result}, in {folder.path}")
    if loop.progress.policies:
        with export_folder.at_the_end_of_a_run():
            export(folder.path, None, automatic=True)


def uses_xla(config: MaxConfig, device: runtime.Device) -> bool:
    """Small layers spend their time between operations, which XLA fuses."""
    return device.gpu or (config.has_small_layers and config.precision == "32")


def export(
    logdir: Path, directory: Path | None, allow_code: bool = False, automatic: bool = False
) -> None:
    """Writes each task's policy into a folder of that name."""
    config, state = _with_policies(logdir)
    policies = state["progress"]["policies"]
    chosen, directory = directory is not None, directory or RunFolder(logdir).export
    for task in policies:
        export_folder.prepare(directory / task, has_learnt=config.trains_tasks, automatic=automatic)
    if "actions" in state:
        actions = pydantic.TypeAdapter(Actions).validate_python(state["actions"])
    else:
        consent.require(code_of(config.env_name, config.env_kwargs), logdir, allow_code)
        with contextlib.closing(start_environment(config, "evaluation", Console().warn)) as env:
            actions = env.actions
    runtime.start()
    from softlearning_tf.exploration import export as writer

    for task, weights in policies.items():
        writer.export(config, task, weights, actions, directory / task, chosen)
        print(f"Exported the policy for {task} to {directory / task}")


def evaluate(logdir: Path, episodes: int, seed: int, allow_code: bool = False) -> None:
    """Prints the returns of each task's policy."""
    config, state = _with_policies(logdir)
    policies = state["progress"]["policies"]
    consent.require(code_of(config.env_name, config.env_kwargs), logdir, allow_code)
    runtime.start()
    import tensorflow as tf

    from dreamer_tf.deploy.serving import Deterministic
    from dreamer_tf.guard.acting import PolicyRunner
    from softlearning_tf.exploration import objectives
    from softlearning_tf.exploration.export import agent_from
    from softlearning_tf.exploration.sac import Acting

    def score(task: objectives.Objective, act: PolicyRunner, episode: Episode) -> float:
        total, done, first = 0.0, False, np.ones(1, bool)
        while not (done or episode.is_over):
            action = act({STATE: episode.state[None]}, first, seeds.key(seed, "action"))[0]
            if transition := episode.step(action):
                move = objectives.Move(*(tf.constant(x[None]) for x in (*transition, first[0])))
                total, done = total + float(task.reward(move)[0]), bool(task.ends(move)[0])
        return total

    with contextlib.closing(start_environment(config, "evaluation", Console().warn)) as env:
        for task in objectives.tasks(config.env_name):
            act = PolicyRunner(Deterministic(Acting(agent_from(config, policies[task.name]))), 1)
            starts = (
                Episode(env, seeds.integer(seed, "episode", n), False) for n in range(episodes)
            )
            returns = [score(task, act, episode) for episode in starts]
            print(f"{task.name}: {describe_returns(returns)}")


def diagnose(incident: Mapping[str, Any]) -> str:
    """Replays an incident, with no simulator."""
    recipe = incident["recipe"]
    config = MaxConfig.from_values(recipe["settings"] | {"policy_replay_size": 1})
    runtime.start()
    runtime.set_precision(config.precision or "32")
    from dreamer_tf.guard.replay_command import replay_incident
    from softlearning_tf.exploration.planner import Planner, Watcher

    planner = Planner(config, tuple(recipe["sizes"]), 1, Path(), Watcher())
    learner = planner.guards[recipe["part"]].learner
    programs: list[Any] = [learner, planner.policy, planner.imagination]
    [program] = (program for program in programs if program.name == incident["program"])
    return replay_incident(incident, learner, program, spell)


def _buffer(config: MaxConfig, sizes: tuple[int, int], state: Mapping[str, Any] | None) -> Buffer:
    held = len(state["buffer"]["states"]) if state else 0
    if config.buffer_file and not state:
        buffer = Buffer.load(config.buffer_file, config.origin)
        if buffer.sizes != sizes:
            raise UsageError(
                f"{config.buffer_file} has other sizes than {config.env_name} has now."
            )
        return buffer
    return Buffer(config.data_buffer_size or max(held, config.n_exploration_steps), *sizes)


def _with_policies(logdir: Path) -> tuple[MaxConfig, dict[str, Any]]:
    """The settings and the state of the newest checkpoint, which must hold task policies."""
    state = Checkpoints(RunFolder(logdir).checkpoints).to_resume(Console().warn)
    if not (state and state["progress"]["policies"]):
        raise UsageError(
            f"{logdir} has no task policy. Only the cheetah and the mountain car have tasks, and "
            "their policies come with the first checkpoint after an evaluation."
        )
    return MaxConfig.from_values(state["settings"] | {"record": False}), state
