"""The trainable of the built-in examples. TensorFlow is imported only once one is set up."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.errors import UsageError
from dreamer_tf.numerics import runtime
from dreamer_tf.runs import checkpoints
from dreamer_tf.runs.console import Console
from softlearning_tf.algorithms import saving
from softlearning_tf.algorithms.config import SACConfig, Variant, spell
from softlearning_tf.algorithms.environments import start_environment
from softlearning_tf.algorithms.interface import Interface
from softlearning_tf.algorithms.sampler import Sampler

if TYPE_CHECKING:
    from softlearning_tf.algorithms.trainer import Trainer


@dataclasses.dataclass
class Surroundings:
    """What a trial and its runner tell each other.

    Attributes:
        stopping: Set by the trial when it is cut off.
        finished: Set by the runner when a checkpoint leaves it nothing to do.
    """

    logdir: Path = Path()
    console: Console = dataclasses.field(default_factory=Console)
    check_stop: Callable[[], None] = lambda: None
    stopping: bool = False
    finished: bool = False


class ExperimentRunner:
    """Trains SAC or SQL, one epoch for each `step`. Its methods are those of a Tune `Trainable`.

    Args:
        config: The resolved variant.

    Attributes:
        logdir: The trial's folder.
    """

    def __init__(
        self, config: Mapping[str, Any], _surroundings: Surroundings | None = None
    ) -> None:
        self.config = config
        self._surroundings = _surroundings or Surroundings()
        self.logdir = self._surroundings.logdir
        self._started = self._has_loaded_weights = False
        with contextlib.ExitStack() as self._open:
            self.setup(config)
            self._open = self._open.pop_all()

    def setup(self, config: Mapping[str, Any]) -> None:
        self._variant = Variant.from_values(config)
        self._trainer = self._build(self._variant)
        self._archive = saving.PoolArchive(self._trainer.pool)
        self._warn_of_settings(self._variant)

    @property
    def has_learnt(self) -> bool:
        """Whether the weights have been updated, or came from a checkpoint of the original."""
        return self._has_loaded_weights or self._trainer.agent.learner.updates > 0

    def step(self) -> dict[str, Any]:
        """Returns the epoch's results. `done` is true in the last."""
        trainer = self._trainer
        if not self._started:
            trainer.guard.start()
            trainer.console.start_progress(trainer.counters.steps, trainer.config.steps)
            self._started = True
        return trainer.run_epoch()

    def save_checkpoint(self, directory: str | Path) -> None:
        """With the pool if `checkpoint_replay_pool` is set, or if the run was cut off."""
        folder, trainer = Path(directory), self._trainer
        with_pool = self._variant.run_params.checkpoint_replay_pool or self._surroundings.stopping
        pool = self._archive.save(folder) if with_pool else None
        own = {"pool": pool, "spaces": self._interface.stored(), "loaded": self._has_loaded_weights}
        checkpoints.write(folder / saving.STATE, trainer.state() | own)

    def load_checkpoint(self, directory: str | Path) -> None:
        from softlearning_tf.algorithms import legacy

        folder, trainer = Path(directory), self._trainer
        learner = trainer.agent.learner
        shapes = {name: tuple(weight.shape) for name, weight in learner.weights.items()}
        if legacy.is_legacy(folder):
            weights = legacy.read_weights(folder, shapes)
            learner.load_some_weights(weights)
            trainer.agent.networks.reset_targets()
            self._has_loaded_weights = True
            modules = ", ".join(dict.fromkeys(name.partition("/")[0] for name in weights))
            trainer.console.say(f"Took the original's weights of {modules}. All else starts anew.")
            return
        state = checkpoints.read(folder / saving.STATE)
        checkpoints.require_same_weights(state["learner"]["weights"], shapes, folder)
        if list(state["learner"]["optimizers"]) != [o.name for o in learner.agent.optimizers]:
            raise UsageError(f"target_entropy must be null in both runs or in neither: {folder}.")
        if state["pool"] is None:
            state["sampler"] = {}
            trainer.console.say("The checkpoint has no replay pool, so the warm-up runs again.")
        else:
            for problem in self._archive.load(folder, state["pool"]):
                trainer.console.warn(
                    f"{problem}. The pool keeps its other {trainer.pool.size} rows."
                )
        trainer.restore(state)
        self._has_loaded_weights = state.get("loaded", False)
        self._surroundings.finished = trainer.is_done

    def export(self, directory: str | Path) -> None:
        """Writes the present policy as a SavedModel."""
        from softlearning_tf.algorithms.export import export, policy_from

        weights = self._trainer.agent.learner.state()["weights"]
        policy = policy_from(weights, self._variant, self._interface)
        export(policy, self._variant, self._interface, Path(directory), chosen=False)

    def cleanup(self) -> None:
        self._open.close()

    def _build(self, variant: Variant) -> "Trainer":
        run, algorithm = variant.run_params, variant.algorithm_params.config
        console, environments = self._surroundings.console, variant.environment_params
        length = variant.sampler_params.config.max_path_length
        # Before TensorFlow, so that a bad environment is refused at once.
        training = start_environment(environments.training, "training", length, run, console.warn)
        self._open.callback(training.close)
        evaluation = None
        if algorithm.eval_n_episodes:
            config, view = environments.evaluation or environments.training, None
            if algorithm.video_save_frequency:
                view = algorithm.eval_render_kwargs.model_copy(update={"mode": None})
            evaluation = start_environment(config, "evaluation", length, run, console.warn, view)
            self._open.callback(evaluation.close)
            if _outline(evaluation) != _outline(training):
                raise UsageError("The training and evaluation environments differ in their spaces.")

        if variant.has_small_layers:  # Threads then do better with an operation each.
            runtime.set_threads_per_operation(1)
        device = runtime.start(deterministic=run.deterministic)
        console.settle_precision(device, run.precision)

        from dreamer_tf.guard.recovery import Guard, Setting
        from softlearning_tf.algorithms.actor_critic import Spaces
        from softlearning_tf.algorithms.agents import Agent
        from softlearning_tf.algorithms.trainer import Trainer

        self._interface = Interface.of(training, variant)
        agent = Agent(variant, Spaces.of(self._interface), xla=device.gpu)
        folders = self.logdir / "incidents", self.logdir / "healthy"
        setting = Setting(*folders, agent.recipe, "softlearning diagnose", console.warn, spell)
        return Trainer(
            variant,
            agent,
            Guard(agent.learner, run, setting),
            Sampler(training),
            Sampler(evaluation) if evaluation else None,
            self.logdir / "videos",
            console,
            self._surroundings.check_stop,
        )

    def _warn_of_settings(self, variant: Variant) -> None:
        config, env = variant.algorithm_params.config, self._trainer.training.env
        warn, most = self._surroundings.console.warn, env.actions.size * math.log(2)
        target = config.target_entropy if isinstance(config, SACConfig) else None
        if isinstance(target, float) and target >= most and variant.policy_params.config.squash:
            warn(
                f"No policy reaches the target_entropy {target:g}: the most is {most:.3g}. The "
                "temperature will rise to its bound."
            )
        if config.min_pool_size > config.num_warmup_samples + config.steps:
            warn("The run ends before the pool reaches min_pool_size, so nothing is learnt.")
        row = sum(
            math.prod(part.shape) * part.dtype.itemsize for part in env.observation_spaces.values()
        )
        self._trainer.pool.warn_of_memory(row, "replay_pool_params.config.max_size", warn)


def _outline(env: EnvironmentPool) -> tuple[dict[str, Any], int]:
    return {key: part.shape for key, part in env.observation_spaces.items()}, env.actions.size
