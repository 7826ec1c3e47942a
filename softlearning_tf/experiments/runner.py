"""The trainable of the built-in examples. TensorFlow is imported only once one is set up."""

import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dreamer_tf.engine import export
from dreamer_tf.engine.driver import Driver, naming_lack_of_memory
from dreamer_tf.engine.export import Exportable
from dreamer_tf.engine.options import require_choice
from dreamer_tf.engine.start import DeviceOptions, start
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.errors import UsageError
from dreamer_tf.numerics import runtime
from dreamer_tf.runs import checkpoints
from dreamer_tf.runs.console import Console
from softlearning_tf.algorithms import archive
from softlearning_tf.algorithms.config import TemperedConfig, Variant, spell
from softlearning_tf.experiments import folders
from softlearning_tf.experiments.environments import start_environment
from softlearning_tf.experiments.interface import Interface

if TYPE_CHECKING:
    from softlearning_tf.experiments.trainer import Trainer


@dataclasses.dataclass
class Surroundings:
    """What a trial and its runner tell each other.

    Attributes:
        save_extra: Has the trial write an extra checkpoint.
        saves_extra: Set by the trial while it does so.
        finished: Set by the runner when a checkpoint leaves it nothing to do.
        old_episodes: Whether a pool from another environment is kept or dropped.
    """

    logdir: Path = Path()
    console: Console = dataclasses.field(default_factory=Console)
    check_stop: Callable[[], None] = lambda: None
    save_extra: Callable[[Exception | None], None] = lambda _: None
    saves_extra: bool = False
    finished: bool = False
    old_episodes: str | None = None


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
        self._has_loaded_weights = False
        self._driver: Driver | None = None
        with contextlib.ExitStack() as self._open:
            self.setup(config)
            self._open = self._open.pop_all()

    @runtime.settings_restored()
    def setup(self, config: Mapping[str, Any]) -> None:
        self._variant = Variant.from_values(config)
        self._trainer = self._build(self._variant)
        self._archive = archive.PoolArchive(self._trainer.pool)
        self._warn_of_settings(self._variant)

    @property
    def _exportable(self) -> Exportable:
        """The present policy."""
        from softlearning_tf.experiments.export import serving

        learner = self._trainer.agent.learner
        build = functools.partial(
            serving,
            learner.state()["weights"],
            self._variant,
            self._interface,
            self._trainer.bounds,
        )
        return Exportable("the policy", self._has_loaded_weights or learner.updates > 0, build)

    @runtime.settings_restored()
    def step(self) -> dict[str, Any]:
        """Returns the epoch's results. `done` is true in the last."""
        trainer, around = self._trainer, self._surroundings
        if not self._driver:
            trainer.guard.start()
            around.console.start_progress(trainer.step, trainer.config.steps)
            self._driver = Driver(trainer, around.console, around.check_stop, self.logdir)
        with naming_lack_of_memory("Lower the batch_size, the networks' sizes or the pool's."):
            while not trainer.rows:
                self._driver.advance()
        return trainer.rows.pop()

    def save_checkpoint(self, directory: str | Path) -> None:
        """Saves the state, with the pool if that was asked for or extra checkpoints keep it."""
        folder, is_extra = Path(directory), self._surroundings.saves_extra
        own: dict[str, Any] = {
            "pool": None,
            "spaces": self._interface.stored(),
            "loaded": self._has_loaded_weights,
        }
        if self._variant.run_params.checkpoint_replay_pool and not is_extra:
            *earlier, _ = self._archive.save(folder.parent, folder / folders.POOL)
            own["pool"] = [Path(name).parent.name for name in earlier]
        elif is_extra or self._archive.has_chunks:
            own["replay"] = self._archive.save(folder.parent)
        checkpoints.write(folder / folders.STATE, self._trainer.state() | own)

    def load_checkpoint(self, directory: str | Path) -> None:
        from softlearning_tf.experiments import legacy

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
        state = checkpoints.read(folder / folders.STATE)
        if "spaces" in state:
            ours, theirs = self._interface.outline, Interface.from_stored(state["spaces"]).outline
            if ours != theirs:
                raise UsageError(f"The task has {ours}, but {folder} was trained on {theirs}.")
        checkpoints.require_same_weights(state["learner"]["weights"], shapes, folder)
        if list(state["learner"]["optimizers"]) != [o.name for o in learner.agent.optimizers]:
            raise UsageError(f"target_entropy must be null in both runs or in neither: {folder}.")
        files = state.get("replay")
        if state["pool"] is not None:
            files = [f"{name}/{folders.POOL}" for name in (*state["pool"], folder.name)]
        elif files and not any((folder.parent / name).exists() for name in files):
            files = None  # A finished trial has removed its chunks.
        why = "The checkpoint has no replay pool"
        if files is not None and self._drops_pool_of(folder):
            files, why = None, "The checkpoint's replay pool is left out"
            state = {k: v for k, v in state.items() if k not in ("bounds", "return_scale")}
        if files is None:
            state["sampler"] = {}
            trainer.console.say(f"{why}, so the warm-up runs again.")
        for problem in self._archive.load(folder.parent, files or []):
            trainer.console.warn(problem)
        trainer.restore(state)
        self._has_loaded_weights = state.get("loaded", False)
        self._surroundings.finished = trainer.is_done

    @runtime.settings_restored()
    def export(self, directory: str | Path) -> None:
        """Writes the present policy as a SavedModel."""
        export.write(self._exportable, Path(directory))

    def cleanup(self) -> None:
        self._open.close()

    def _drops_pool_of(self, checkpoint: Path) -> bool:
        """Refuses a pool from another environment, unless the user has said what to do with it."""
        if not (checkpoint / folders.PARAMS).is_file():  # The user's own program has saved it.
            return False
        old, new = (
            json.loads(json.dumps(each, default=repr))["environment_params"]["training"].get(
                "kwargs"
            )
            or {}
            for each in (folders.variant_of(checkpoint), self.config)
        )
        changes = [f"--env_kwargs '{json.dumps(old)}'"] * (old != new)
        # A trial that goes on in place would write over the files of the pool.
        is_in_place, choice = checkpoint.parent == self.logdir, self._surroundings.old_episodes
        anew = f"--restore {checkpoint} --old_episodes drop to learn without them in a new folder"
        require_choice(choice, checkpoint, changes, anew if is_in_place and changes else None)
        return choice == "drop" and not is_in_place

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

        goals = None
        if variant.hindsight:
            goals = start_environment(environments.training, "hindsight", length, run, console.warn)
            self._open.callback(goals.close)
            goals.reset({0: run.seed})

        self._interface = Interface.of(training, variant)
        wishes = DeviceOptions(
            precision=run.precision, deterministic=run.deterministic, tf32=run.tf32
        )
        device, _ = start(wishes, variant.workload(bool(self._interface.images)), console)

        from dreamer_tf.guard.recover.recovery import Guard
        from dreamer_tf.guard.recover.report import GuardContext
        from softlearning_tf.algorithms.actor_critic import Spaces
        from softlearning_tf.algorithms.agents import Agent
        from softlearning_tf.experiments.trainer import Trainer

        agent = Agent(variant, Spaces.of(self._interface), xla=device.gpu)
        own = self.logdir / "incidents", self.logdir / "healthy"
        setting = GuardContext(*own, agent.recipe, "softlearning diagnose", console.warn, spell)
        return Trainer(
            variant,
            agent,
            Guard(agent.learner, run, setting),
            training,
            evaluation,
            self.logdir / "videos",
            console,
            self._surroundings.save_extra,
            goals,
        )

    def _warn_of_settings(self, variant: Variant) -> None:
        config, env = variant.algorithm_params.config, self._trainer.training
        warn, most = self._surroundings.console.warn, env.actions.size * math.log(2)
        target = config.target_entropy if isinstance(config, TemperedConfig) else None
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
