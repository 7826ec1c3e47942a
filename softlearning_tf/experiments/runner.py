"""The trainable of the built-in examples. TensorFlow is imported only once one is set up."""

import contextlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dreamer_tf.engine import export
from dreamer_tf.engine.device import DeviceOptions
from dreamer_tf.engine.export import Exportable
from dreamer_tf.engine.options import require_choice
from dreamer_tf.engine.stored_run import Checkpoint
from dreamer_tf.engine.trainer import Environments
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.numerics import runtime
from dreamer_tf.runs import checkpoints
from softlearning_tf.algorithms.config import TemperedConfig, is_bytes
from softlearning_tf.algorithms.pool import PoolArchive
from softlearning_tf.experiments import folders
from softlearning_tf.experiments.environments import spec_of, start_environment
from softlearning_tf.experiments.folders import TrialSession
from softlearning_tf.experiments.variant import UNUSED_KEYS, Variant, View

if TYPE_CHECKING:
    from dreamer_tf.deploy.serving import Serving
    from dreamer_tf.engine.driver import Driver


class ExperimentRunner:
    """Trains a variant, one epoch for each `step`. Its methods are those of a Tune `Trainable`.

    Args:
        config: The resolved variant.

    Attributes:
        logdir: The trial's folder.
    """

    def __init__(self, config: Mapping[str, Any], _session: TrialSession | None = None) -> None:
        self.config, self._session = config, _session or TrialSession(Path())
        self.logdir = self._session.folder.path
        self._driver: Driver | None = None
        with contextlib.ExitStack() as self._open:
            self.setup(config)
            self._open = self._open.pop_all()

    @runtime.settings_restored()
    def setup(self, config: Mapping[str, Any]) -> None:
        variant, session = Variant.from_values(config), self._session
        run = variant.run_params
        envs, spec = self._environments(variant)  # Before TensorFlow, to refuse a bad one at once.
        session.options = DeviceOptions(
            precision=run.precision, deterministic=run.deterministic, tf32=run.tf32
        )
        device = session.start_device(variant.agent.workload(bool(spec.images)))
        from softlearning_tf.experiments.trainer import TrialTrainer

        self._trainer = TrialTrainer(variant, spec, envs, session, xla=device.gpu)
        self._archive = PoolArchive(self._trainer.pool)
        self._check_settings(variant, spec)

    @runtime.settings_restored()
    def step(self) -> dict[str, Any]:
        """Returns the epoch's results. `done` is true in the last."""
        trainer, session = self._trainer, self._session
        if not self._driver:
            trainer.guard.start()
            session.console.start_progress(trainer.step, trainer.end)
            self._driver = session.driver(trainer)
        with session.naming_lack_of_memory():
            while not trainer.rows:
                self._driver.advance()
        return trainer.rows.pop()

    def save_checkpoint(self, directory: str | Path) -> None:
        """Saves the training state, and the replay pool if it is asked for or needed to resume."""
        folder, is_extra = Path(directory), self._session.saves_extra
        own: dict[str, Any] = {"pool": None, "replay": None}
        if self._trainer.variant.run_params.checkpoint_replay_pool and not is_extra:
            *earlier, _ = self._archive.save(folder.parent, folder / folders.POOL)
            own["pool"] = [Path(name).parent.name for name in earlier]
        elif is_extra or self._archive.has_chunks:
            own["replay"] = self._archive.save(folder.parent)
        checkpoints.write(folder / folders.STATE, self._trainer.state() | own)

    def load_checkpoint(self, directory: str | Path) -> None:
        folder, trainer, console = Path(directory), self._trainer, self._session.console
        checkpoint = folders.read_checkpoint(folder)
        if not (state := checkpoint.state):
            return self._load_original(folder)
        checkpoint.require_spec(trainer.spec)
        checkpoint.require_weights_of(trainer.learner)
        names = [optimizer.name for optimizer in trainer.programs.agent.optimizers]
        if list(state["learner"]["optimizers"]) != names:
            raise UsageError(f"target_entropy must be null in both runs or in neither: {folder}.")
        files = state["replay"]
        if state["pool"] is not None:
            files = [f"{name}/{folders.POOL}" for name in (*state["pool"], folder.name)]
        elif files and not any((folder.parent / name).exists() for name in files):
            files = None  # A finished trial has removed its chunks.
        why, fresh = "The checkpoint has no replay pool", []
        if files is not None and self._drops_pool_of(folder):
            files, why = None, "The checkpoint's replay pool is left out"
            fresh = ["bounds", "return_scale"]
        if files is None:
            fresh.append("sampler")
            console.say(f"{why}, so the warm-up runs again.")
        for problem in self._archive.load(folder.parent, files or []):
            console.warn(problem)
        trainer.restore(state, fresh)

    @runtime.settings_restored()
    def export(self, directory: str | Path) -> None:
        """Writes the present policy as a SavedModel."""
        export.write(self._exportable(), Path(directory))

    def cleanup(self) -> None:
        self._open.close()

    def _exportable(self) -> Exportable:
        trainer = self._trainer
        return exportable(Checkpoint(self.logdir, trainer.state()), trainer.variant, trainer.spec)

    def _load_original(self, folder: Path) -> None:
        from softlearning_tf.experiments.export import original_weights

        trainer = self._trainer
        weights = original_weights(folder, trainer.learner.weights)
        trainer.learner.load_some_weights(weights)
        trainer.programs.agent.reset_targets()
        trainer.has_loaded_weights = True
        names = ", ".join(dict.fromkeys(name.partition("/")[0] for name in weights))
        self._session.console.say(f"Loaded the weights of {names}. All else starts from scratch.")

    def _drops_pool_of(self, checkpoint: Path) -> bool:
        """Refuses a pool from another environment, unless the user has said what to do with it."""
        if not (checkpoint / folders.PARAMS).is_file():  # The user's own program has saved it.
            return False
        variants = folders.params_of(checkpoint), folders.as_stored(self.config)
        old, new = (each["environment_params"]["training"].get("kwargs") or {} for each in variants)
        changes = [f"--env_kwargs '{json.dumps(old)}'"] * (old != new)
        # A trial that goes on in place would write over the files of the pool.
        is_in_place, choice = checkpoint.parent == self.logdir, self._session.old_episodes
        fork = f"--restore {checkpoint} --old_episodes drop to learn without them in a new folder"
        require_choice(choice, checkpoint, changes, fork if is_in_place and changes else None)
        return choice == "drop" and not is_in_place

    def _environments(self, variant: Variant) -> tuple[Environments, Spec]:
        run, algorithm = variant.run_params, variant.algorithm_params.config
        length, warn = variant.sampler_params.config.max_path_length, self._session.console.warn

        def opened(role: str, view: View | None = None) -> EnvironmentPool:
            config = variant.environment_params.of(role)
            pool = start_environment(config, role, length, run, warn, view)
            return self._open.enter_context(contextlib.closing(pool))

        envs = Environments(training := opened("training"))
        spec = spec_of(training)
        if algorithm.eval_n_episodes:
            view = algorithm.eval_render_kwargs.model_copy(update={"mode": None})
            pool = opened("evaluation", view if algorithm.video_save_frequency else None)
            spec.require_compatible(spec_of(pool), "in evaluation it has")
            envs = envs._replace(evaluation=pool)
        if variant.hindsight:
            envs = envs.with_goals(opened("hindsight"), run.seed)
        return envs, spec

    def _check_settings(self, variant: Variant, spec: Spec) -> None:
        config, warn = variant.algorithm_params.config, self._session.console.warn
        is_shifted = config.image_shift and "image_shift" in config.model_fields_set
        if is_shifted and not self._trainer.programs.agent.image_layouts:
            raise UsageError("image_shift has no effect, since no network reads an image.")
        for part in (config, variant.sampler_params.config):
            for key in part.model_dump(include=UNUSED_KEYS, exclude_defaults=True):
                warn(f"{key} is accepted, and has no effect here.")
        most = spec.actions.size * math.log(2)
        target = config.target_entropy if isinstance(config, TemperedConfig) else None
        if isinstance(target, float) and target >= most and variant.policy_params.config.squash:
            warn(
                f"No policy reaches the target_entropy {target:g}: the most is {most:.3g}. The "
                "temperature will rise to its bound."
            )
        if config.min_pool_size > (steps := config.num_warmup_samples + config.steps):
            warn("The run ends before the pool reaches min_pool_size, so nothing is learnt.")
        observed = spec.observations.values()
        row = sum(math.prod(each.shape) * (1 if is_bytes(each) else 4) for each in observed)
        self._trainer.pool.require_memory(row, steps, "replay_pool_params.config.max_size")


def exportable(checkpoint: Checkpoint, variant: Variant, spec: Spec) -> Exportable:
    """Returns a checkpoint's policy for export. TensorFlow is imported only once it is built."""

    def build() -> tuple["Serving", dict[str, Any]]:
        from softlearning_tf.experiments.export import serving

        return serving(checkpoint, variant, spec)

    return Exportable("the policy", checkpoint.has_learnt, build)
