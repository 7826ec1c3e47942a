"""Running and opening the runs of MAX. Each imports TensorFlow only after its checks."""

import contextlib
import functools
import itertools
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pydantic

from dreamer_tf import consent, seeds, signals
from dreamer_tf.engine.diagnosis import Rebuilt, SmokeTest, SmokeTests
from dreamer_tf.engine.driver import Driver, finished, naming_lack_of_memory
from dreamer_tf.engine.evaluation import Scored, play
from dreamer_tf.engine.export import Exportable, export_finished_run
from dreamer_tf.engine.options import EvaluationOptions, RunFlags
from dreamer_tf.engine.start import DeviceOptions, start
from dreamer_tf.envs import rendering
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.errors import Interrupted, UsageError
from dreamer_tf.numerics import runtime
from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.runs.checkpoints import Checkpoints
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.runs.status import ending_with_remedies
from softlearning_tf.exploration.buffer import Buffer
from softlearning_tf.exploration.config import AGENT, LOCAL_KEYS, MODES, MaxConfig, spell
from softlearning_tf.exploration.environments import STATE, code_of, start_environment

if TYPE_CHECKING:
    from dreamer_tf.deploy.serving import Serving
    from softlearning_tf.exploration.objectives import Objective

_Stored = tuple[MaxConfig, dict[str, Any]]
_TOO_LARGE = (
    "Lower policy_replay_size or the batch sizes, or start anew with a smaller ensemble_size or "
    "n_hidden."
)


def train(config: MaxConfig) -> None:
    """Runs or resumes the run in `config.logdir`, then exports its task policies."""
    assert config.logdir
    with ending_with_remedies(config.logdir):
        _train(config, RunFolder(config.logdir))


def _train(config: MaxConfig, folder: RunFolder) -> None:
    rendering.draw_on(config.devices)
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
        wishes = DeviceOptions(
            config.devices,
            config.precision,
            config.deterministic,
            threads=config.omp_num_threads,
            tf32=config.tf32,
        )
        device, precision = start(wishes, config.workload, console)
        config = config.model_copy(update={"precision": precision})
        is_scored = (
            config.mode == "exploitation" and state and state["progress"]["best"] is not None
        )
        if state and is_scored and state["settings"] != config.stored():
            raise UsageError(f"{folder.path} holds a finished exploit. Give another --logdir.")

        from softlearning_tf.exploration.planner import Planner, Watcher
        from softlearning_tf.exploration.report import Report
        from softlearning_tf.exploration.trainer import Trainer

        check_stop = stack.enter_context(signals.deferred())
        stack.enter_context(folder.writing())
        folder.save_settings(AGENT, config.stored())
        report = stack.enter_context(contextlib.closing(Report(config, folder, console)))
        stack.enter_context(naming_lack_of_memory(_TOO_LARGE))
        watcher = Watcher(lambda level, line: report.say("plan", line, level), console.warn)
        xla = uses_xla(config, device)
        planner = Planner(config, sizes, buffer.capacity, folder.incidents, watcher, xla)
        trainer = Trainer(
            config, planner, buffer, exploring, evaluating, folder, checkpoints, report
        )
        if state:
            trainer.restore(state)
            report.say("resume", f"from step {trainer.step}")
        console.start_progress(trainer.step, config.n_exploration_steps)
        try:
            Driver(trainer, console, check_stop, folder.path).run()
        except Interrupted as stop:
            local = config.model_dump(include=set(LOCAL_KEYS), exclude_defaults=True)
            command = shlex.join(["softlearning", "max", *(f"--{k}={v}" for k, v in local.items())])
            raise Interrupted(stop.received, f"Resume with: {command}") from None
        result = "none" if trainer.progress.best is None else f"{trainer.progress.best:.4g}"
        report.say("main", f"result {result}, in {folder.path}")
    if trainer.progress.policies:
        export_finished_run(policies({"logdir": folder.path}, "latest"), folder.export)


def uses_xla(config: MaxConfig, device: runtime.Device) -> bool:
    """Small layers spend their time between operations, which XLA fuses."""
    return device.gpu or (config.has_small_layers and config.precision == "32")


def policies(
    flags: Mapping[str, Any], checkpoint: str, stored: _Stored | None = None
) -> list[Exportable]:
    """Each task's. It opens an environment only if the checkpoint does not describe it."""
    run = RunFlags.alone(flags)
    config, state = stored or read(flags, checkpoint)
    if "actions" in state:
        actions = pydantic.TypeAdapter(Actions).validate_python(state["actions"])
    else:
        with contextlib.closing(_open(config, run)) as env:
            actions = env.actions

    def build(task: str) -> tuple["Serving", dict[str, Any]]:
        from softlearning_tf.exploration.export import serving

        bounds = OutlierBounds.from_state(state["bounds"])
        return serving(config, task, state["progress"]["policies"][task], actions, bounds)

    return [
        Exportable(
            f"the policy for {task}",
            config.trains_tasks,
            functools.partial(build, task),
            task,
            name=task,
        )
        for task in state["progress"]["policies"]
    ]


def evaluate(
    flags: Mapping[str, Any], options: EvaluationOptions, stored: _Stored | None = None
) -> list[Scored]:
    """Plays each task's policy."""
    options.require_no_recording()
    run = RunFlags.alone(flags)
    config, state = stored or read(flags, options.checkpoint)
    config = config.model_copy(update={"record": options.video is not None})
    with contextlib.closing(_open(config, run)) as env:
        runtime.start()
        from softlearning_tf.exploration import objectives

        tasks = objectives.tasks(config.env_name)
        return [_played(config, task, state, env, run.seed, options) for task in tasks]


def _played(
    config: MaxConfig,
    task: "Objective",
    state: Mapping[str, Any],
    env: EnvironmentPool,
    seed: int,
    options: EvaluationOptions,
) -> Scored:
    from dreamer_tf.deploy.serving import Deterministic
    from dreamer_tf.engine.collector import PoolCollector
    from dreamer_tf.guard.update.acting import PolicyRunner
    from softlearning_tf.exploration.episodes import collector_of
    from softlearning_tf.exploration.export import agent_from
    from softlearning_tf.exploration.sac import Acting

    policy = Acting(agent_from(config, state["progress"]["policies"][task.name]))
    runner = PolicyRunner(policy if options.policy == "sample" else Deterministic(policy), 1)
    act = OutlierBounds.from_state(state["bounds"]).before(runner)
    frames: list[np.ndarray] = []
    starts, keys = itertools.count(), (seeds.key(seed, "action", t) for t in itertools.count())

    def collector(filmed: bool) -> PoolCollector:
        return collector_of(
            env,
            lambda seen: act({STATE: seen[None]}, np.ones(1, bool), next(keys))[0],
            lambda: seeds.integer(seed, "episode", next(starts)),
            frames if filmed else None,
            task.score,
        )

    plays = (play(collector(config.record and not number), 1) for number in range(options.episodes))
    episodes = [episode for work in plays for episode in finished(work)]
    return Scored(task.name, episodes, frames, env.metadata.get("render_fps"))


def rebuild(incident: Mapping[str, Any]) -> Rebuilt:
    recipe = incident["recipe"]
    config = MaxConfig.from_values(recipe["settings"] | {"policy_replay_size": 1})
    runtime.set_precision(config.precision or "32")
    from softlearning_tf.exploration.planner import Planner, Watcher

    planner = Planner(config, tuple(recipe["sizes"]), 1, Path(), Watcher())
    learner = planner.guards[recipe["part"]].learner
    return Rebuilt(learner, [planner.policy, planner.imagination], spell)


def smoke_tests() -> SmokeTests:
    from softlearning_tf.exploration.ensemble import Dynamics, Normalizer
    from softlearning_tf.exploration.sac import SAC

    sizes = {"ensemble_size": 2, "n_hidden": 16, "policy_n_hidden": 16}
    config = MaxConfig.from_values({MODES[0]: True, **sizes})
    states, actions, following = np.random.default_rng(0).random((3, 2, 8, 4), np.float32)
    fitted = {"states": states, "actions": actions, "deltas": following, "valid": np.ones(8, bool)}
    planned = {"states": states[0], "actions": actions[0], "following": following[0]}
    planned |= {"rewards": states[1, :, 0], "ends": np.zeros(8, bool), "alpha": states[1, 0, 1]}
    return {
        "max ensemble": lambda: SmokeTest(Dynamics(config, 4, 4), fitted),
        "max planner": lambda: SmokeTest(SAC(config, Normalizer(4, 4), (4, 4)), planned),
    }


def _open(config: MaxConfig, run: RunFlags) -> EnvironmentPool:
    consent.require(code_of(config.env_name, config.env_kwargs), run.logdir, run.allow_code)
    return start_environment(config, "evaluation", Console().warn)


def _buffer(config: MaxConfig, sizes: tuple[int, int], state: Mapping[str, Any] | None) -> Buffer:
    held = len(state["buffer"]["states"]) if state else 0
    if (
        state
        and (old := tuple(state["buffer"][k].shape[1] for k in ("states", "actions"))) != sizes
    ):
        raise UsageError(
            f"The task has {sizes[0]} state entries and {sizes[1]} actions, but {config.logdir} "
            f"was trained on {old[0]} and {old[1]}."
        )
    if config.buffer_file and not state:
        buffer = Buffer.load(config.buffer_file, config.origin)
        if buffer.sizes != sizes:
            raise UsageError(
                f"{config.buffer_file} has other sizes than {config.env_name} has now."
            )
        return buffer
    return Buffer(config.data_buffer_size or max(held, config.n_exploration_steps), *sizes)


def read(flags: Mapping[str, Any], checkpoint: str) -> _Stored:
    """The settings and the state of a checkpoint, which must hold task policies."""
    logdir = RunFlags.alone(flags).logdir
    state = Checkpoints(RunFolder(logdir).checkpoints).chosen(checkpoint, Console().warn)
    if not state.get("progress", {}).get("policies"):
        raise UsageError(
            f"{logdir} has no task policy. Only the cheetah and the mountain car have tasks, and "
            "their policies come with the first checkpoint after an evaluation."
        )
    return MaxConfig.from_values(state["settings"] | {"record": False}), state
