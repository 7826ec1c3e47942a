"""Opens a trial's checkpoint, ours or the original's. Imports TensorFlow late."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dreamer_tf import consent, seeds
from dreamer_tf.engine.driver import finished
from dreamer_tf.engine.evaluation import Scored
from dreamer_tf.engine.export import Exportable
from dreamer_tf.engine.options import EvaluationOptions
from dreamer_tf.engine.stored_run import Rebuilt, StoredRun
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.envs.spec import Spec
from dreamer_tf.numerics import runtime
from dreamer_tf.runs import checkpoints
from dreamer_tf.runs.console import Console
from softlearning_tf.experiments import examples, folders
from softlearning_tf.experiments.environments import check_name, code_of, spec_of, start_environment
from softlearning_tf.experiments.runner import exportable
from softlearning_tf.experiments.variant import Variant, View, flag_name

VIDEO_VIEW = View(width=480, height=480)


class TrialRun(StoredRun):
    """A stored softlearning run: one checkpoint folder, or the newest in a trial's folder."""

    def read(self, folder: Path, choice: str) -> None:
        if choice not in ("latest", "best"):
            folder, choice = Path(os.path.expanduser(choice)), "latest"
        if (series := folders.TrialCheckpoints(folder)).paths() or choice == "best":
            self.checkpoint = series.chosen(choice, Console().warn, folders.read_checkpoint)
        else:
            folders.require_checkpoint(folder)
            self.checkpoint = checkpoints.named(folder, folders.read_checkpoint)
        self.variant = folders.stored_variant(self.checkpoint)

    def play(self, options: EvaluationOptions) -> list[Scored]:
        length = self.variant.sampler_params.config.max_path_length
        view, videos = (VIDEO_VIEW, 1) if options.video else (None, 0)
        deterministic = options.policy != "sample"
        each = list(self.rollouts(options.episodes, deterministic, length, view, videos))
        return [each[0]._replace(episodes=[rollout.episodes[0] for rollout in each])]

    def rollouts(
        self, count: int, deterministic: bool, length: int | None, view: View | None, videos: int
    ) -> Iterator[Scored]:
        """Yields episodes of the evaluation environment one by one, the first `videos` with frames.

        Args:
            length: The most steps in each. None keeps the environment's own limit.
            view: How the environment renders, or None for no rendering.
        """
        with contextlib.closing(self._opened("evaluation", length, view)) as pool:
            runtime.start()
            from dreamer_tf.guard.update.acting import PolicyRunner
            from softlearning_tf.experiments import episodes, export

            self.checkpoint.require_spec(spec := spec_of(pool))
            spec = self.checkpoint.spec or spec
            policy = export.policy_of(self.checkpoint, self.variant, spec, deterministic)
            act = self.checkpoint.bounds().before(PolicyRunner(policy, 1))
            for number in range(count):
                key_at = functools.partial(seeds.key, self.flags.seed, "simulation", number)
                yield finished(episodes.rollout(pool, act, key_at, has_video=number < videos))

    def policies(self) -> list[Exportable]:
        if not (spec := self.checkpoint.spec):
            with contextlib.closing(self._opened("training", length=1)) as pool:
                spec = spec_of(pool)
        return [exportable(self.checkpoint, self.variant, spec)]

    @staticmethod
    def rebuild(incident: Mapping[str, Any]) -> Rebuilt:
        from softlearning_tf.experiments.trainer import Programs

        variant = Variant.from_values(incident["recipe"]["variant"])
        programs = Programs(variant, Spec.from_json(incident["recipe"]["spaces"]))
        return Rebuilt(programs.learner, [programs.sampling, programs.deterministic], flag_name)

    def _opened(self, role: str, length: int | None, view: View | None = None) -> EnvironmentPool:
        """Opens the environment, unless it is unknown or runs code that was not allowed."""
        config = self.variant.environment_params.of(role)
        code = code_of(config)
        # Without a module, only one that the user has imported can have registered it.
        named = () if code.module else ["environment"]
        consent.require(code, self.checkpoint.path, self.flags.allow_code, named=named)
        if code.module:
            examples.load("examples.development")  # An example's module imports the built-in ones.
        check_name(config, print)
        run = self.variant.run_params
        return start_environment(config, role, length, run, Console().warn, view)
