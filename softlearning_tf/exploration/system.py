"""Trains and opens the runs of MAX. TensorFlow is imported only after the checks."""

import contextlib
import functools
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dreamer_tf import consent
from dreamer_tf.engine.device import DeviceOptions
from dreamer_tf.engine.evaluation import Scored
from dreamer_tf.engine.export import Exportable
from dreamer_tf.engine.options import EvaluationOptions
from dreamer_tf.engine.session import Session
from dreamer_tf.engine.stored_run import Checkpoint, Rebuilt, SmokeTest, SmokeTests, StoredRun
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.numerics import runtime
from dreamer_tf.runs.checkpoints import Checkpoints
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder
from softlearning_tf.exploration.buffer import Buffer, state_spec
from softlearning_tf.exploration.config import AGENT, MODES, MaxConfig, flag_name
from softlearning_tf.exploration.environments import MaxEnvironment, code_of

_TOO_LARGE = (
    "Lower policy_replay_size or the batch sizes, or start again with a smaller ensemble_size or "
    "n_hidden."
)


def train(config: MaxConfig) -> None:
    """Runs or resumes the run in `config.logdir`, then exports its task policies."""
    assert config.logdir
    threads = config.omp_num_threads
    options = DeviceOptions(
        config.devices, config.precision, config.deterministic, threads=threads, tf32=config.tf32
    )
    with Session(folder := RunFolder(config.logdir), options, memory_advice=_TOO_LARGE) as session:
        warn, series = session.console.warn, Checkpoints(folder.checkpoints)
        exploring = session.opened(MaxEnvironment(config, "exploration", warn))
        evaluating = session.opened(MaxEnvironment(config, "evaluation", warn))
        checkpoint = Checkpoint.to_resume(series, AGENT, warn)
        state = checkpoint.state if checkpoint else {}
        buffer = _buffer(config, exploring.spec, state)
        device = session.start_device(config.workload)
        config = config.model_copy(update={"precision": session.options.precision})
        is_scored = state and state["progress"]["best"] is not None
        if is_scored and config.mode == "exploitation" and state["settings"] != config.stored():
            raise UsageError(f"{folder.path} holds a finished evaluation. Give another --logdir.")

        from softlearning_tf.exploration.report import MaxLogger
        from softlearning_tf.exploration.trainer import MaxTrainer

        session.lock()
        report = session.opened(MaxLogger(config, folder, session.console))
        # XLA pays for small layers, which spend their time between the operations that it fuses.
        xla = device.gpu or (config.has_small_layers and config.precision == "32")
        trainer = MaxTrainer(config, buffer, exploring, evaluating, series, report, xla)
        if state:
            trainer.restore(state)
            report.say("resume", f"from step {trainer.step}")
        folder.save_settings(AGENT, config.stored())
        local = config.model_dump(include=config.local_keys(), exclude_defaults=True)
        command = shlex.join(["softlearning", "max", *(f"--{k}={v}" for k, v in local.items())])
        session.resume_advice = f"Resume with: {command}"
        session.console.start_progress(trainer.step, config.n_exploration_steps)
        session.driver(trainer).run()
        result = "none" if trainer.progress.best is None else f"{trainer.progress.best:.4g}"
        report.say("main", f"result {result}, in {folder.path}")
        if trainer.progress.policies:
            session.policies = MaxRun({"logdir": folder.path}).policies


def _buffer(config: MaxConfig, spec: Spec, state: Mapping[str, Any]) -> Buffer:
    """Loads `buffer_file`, or else makes a buffer with room for the checkpoint's transitions."""
    sizes, held = (spec.state_size, spec.actions.size), 0
    if state:
        held, states = state["buffer"]["states"].shape
        if (states, actions := state["buffer"]["actions"].shape[1]) != sizes:
            raise UsageError(
                f"The task has {sizes[0]} state entries and {sizes[1]} actions, but "
                f"{config.logdir} was trained on {states} and {actions}."
            )
    elif path := config.buffer_file:
        if (buffer := Buffer.load(path, config.origin)).sizes != sizes:
            raise UsageError(f"The states or actions in {path} do not fit {config.env_name}.")
        return buffer
    return Buffer(config.data_buffer_size or max(held, config.n_exploration_steps), *sizes)


class MaxRun(StoredRun):
    """A stored run of MAX, with the best policy of each task in its last evaluation."""

    def read(self, folder: Path, choice: str) -> None:
        series = Checkpoints(RunFolder(folder).checkpoints)
        self._checkpoint = Checkpoint.chosen(series, choice, AGENT)
        self._config = MaxConfig.from_values(self._checkpoint.state["settings"] | {"record": False})
        self._weights = self._checkpoint.state["progress"]["policies"]
        if not self._weights:
            raise UsageError(
                f"{folder} has no task policy. Only the cheetah and the mountain car have tasks, "
                "and their policies come with the first checkpoint after an evaluation."
            )

    def play(self, options: EvaluationOptions) -> list[Scored]:
        with self._environment(record=options.video is not None) as env:
            runtime.start()
            from softlearning_tf.exploration import evaluation, objectives

            common = self._config, self._checkpoint.bounds(), env, self.flags.seed, options
            tasks = objectives.tasks(self._config.env_name)
            return [evaluation.play_task(x, self._weights[x.name], *common) for x in tasks]

    def policies(self) -> list[Exportable]:
        if not (spec := self._checkpoint.spec):
            with self._environment() as env:
                spec = env.spec

        def build(task: str) -> Any:
            from softlearning_tf.exploration.evaluation import serving

            return serving(self._config, task, self._weights[task], spec, self._checkpoint.bounds())

        has_learnt = self._config.trains_tasks
        return [
            Exportable(f"the policy for {x}", has_learnt, functools.partial(build, x), x, name=x)
            for x in self._weights
        ]

    @staticmethod
    def rebuild(incident: Mapping[str, Any]) -> Rebuilt:
        recipe = incident["recipe"]
        config = MaxConfig.from_values(recipe["settings"] | {"policy_replay_size": 1})
        runtime.set_precision(config.precision or "32")
        from softlearning_tf.exploration.planner import Planner

        planner = Planner(config, Spec.from_json(recipe["spaces"]), 1, Path())
        learner = planner.guards[recipe["part"]].learner
        return Rebuilt(learner, [planner.policy, planner.imagination], flag_name)

    @staticmethod
    def smoke_tests() -> SmokeTests:
        from softlearning_tf.exploration.ensemble import EnsembleDynamics, Normalizer
        from softlearning_tf.exploration.sac import SAC

        sizes = {"ensemble_size": 2, "n_hidden": 16, "policy_n_hidden": 16}
        config = MaxConfig.from_values({MODES[0]: True, **sizes})
        spec, valid = state_spec(4, Actions.from_sizes(4)), np.ones(8, bool)
        states, actions, following = np.random.default_rng(0).random((3, 2, 8, 4), np.float32)
        fitted = {"states": states, "actions": actions, "deltas": following, "valid": valid}
        planned = {"states": states[0], "actions": actions[0], "following": following[0]}
        planned |= {"rewards": states[1, :, 0], "ends": ~valid, "alpha": states[1, 0, 1]}
        planned |= {"in_sample": ~valid}
        return {
            "max ensemble": lambda: SmokeTest(EnsembleDynamics(config, spec), fitted),
            "max planner": lambda: SmokeTest(SAC(config, Normalizer(spec), spec), planned),
        }

    def _environment(self, record: bool = False) -> contextlib.closing[MaxEnvironment]:
        config, flags = self._config.model_copy(update={"record": record}), self.flags
        consent.require(code_of(config.env_name, config.env_kwargs), flags.logdir, flags.allow_code)
        return contextlib.closing(MaxEnvironment(config, "evaluation", Console().warn))
