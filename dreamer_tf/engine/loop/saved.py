"""Finds a trained agent on disk, ours or the original's. It changes no file, and takes no lock."""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dreamer_tf.engine.loop import versions
from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.envs.config import NO_TASK, Bounds
from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.runs import checkpoints
from dreamer_tf.runs.folder import RunFolder

if TYPE_CHECKING:
    from dreamer_tf.engine.loop.method import Method


@dataclasses.dataclass(frozen=True)
class Saved:
    """A checkpoint and its `state`, which is empty for that of the original program."""

    path: Path
    state: Mapping[str, Any]

    @classmethod
    def find(cls, logdir: Path, choice: str, warn: Callable[[str], None]) -> "Saved":
        """`choice` is `latest`, `best`, or the path of a checkpoint or of another run folder."""
        if choice not in ("latest", "best"):
            path = Path(os.path.expanduser(choice))
            return cls.find(path, "latest", warn) if path.is_dir() else cls._read(path)
        folder = RunFolder(logdir)
        series = checkpoints.Checkpoints(folder.checkpoints)
        if choice == "best":
            if series.best.is_file():
                return cls._read(series.best)
            raise UsageError(f"{logdir} has no best checkpoint, which only an evaluation leaves.")
        if state := series.newest(warn):
            return cls(folder.checkpoints, state)
        if folder.original_weights.is_file():
            return cls._read(folder.original_weights)
        raise UsageError(f"There is no sound checkpoint in {logdir.absolute()}.")

    @classmethod
    def _read(cls, path: Path) -> "Saved":
        if path.suffix == ".pkl" and path.is_file():
            return cls(path, {})
        state = checkpoints.named(path)
        if not {"settings", "step"} <= state.keys():
            raise UsageError(
                f"{path} is no checkpoint that dreamer has written: it lacks settings or a step."
            )
        return cls(path, state)

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.state.get("settings", {})

    @property
    def title(self) -> str:
        if self.settings.get("offline"):
            return f"the policy of update {self.state['learner']['updates']}"
        return f"the policy of step {self.state['step']}" if self.state else "the original's policy"

    @property
    def spaces(self) -> Spec | None:
        return Spec.from_stored(self.state["spaces"]) if "spaces" in self.state else None

    @property
    def has_loaded_weights(self) -> bool:
        """Whether its run began with weights that another had learnt."""
        return bool(self.state.get("loaded", self.settings.get("init_from")))

    @property
    def has_learnt(self) -> bool:
        return not self.state or self.state["learner"]["updates"] > 0 or self.has_loaded_weights

    def require_made_for(self, spaces: Spec) -> None:
        if self.spaces:
            spaces.require_like(self.spaces, f"the weights in {self.path} are for")

    def weights(
        self, config: LoopConfig, spaces: Spec, method: "Method"
    ) -> tuple[int, Mapping[str, np.ndarray]]:
        """Returns the step too. Raises a `UsageError` unless they fit `method`."""
        from dreamer_tf.guard.update.watched import weights_of

        if not self.state:
            return method.original_weights(self.path)
        self.require_made_for(spaces)
        require_same(config, self.settings, config.WEIGHT_SETTINGS, f"weights in {self.path}")
        if config.action_bounds or self.settings.get("action_bounds"):
            self._require_bounds(spaces.actions.bounds)
        weights = self.state["learner"]["weights"]
        shapes = {name: tuple(w.shape) for name, w in weights_of(method.agent.modules).items()}
        checkpoints.require_same_weights(weights, shapes, self.path)
        return self.state["step"], weights

    def _require_bounds(self, bounds: Bounds | None) -> None:
        """Under others, the policy's actions would mean something else."""
        own = self.spaces and self.spaces.actions.bounds
        if own and not (bounds and np.allclose(own, bounds)):
            raise UsageError(
                f"The weights in {self.path} are for other bounds of the actions. Give "
                f"--action_bounds '{json.dumps(own)}'."
            )


def require_same(
    config: LoopConfig, saved: Mapping[str, Any], names: Sequence[str], what: str
) -> None:
    given, saved = map(versions.with_switches, (config.stored(), saved))
    of_the_task = ("task", "camera", "render_quality") if saved.get("task") == NO_TASK else ()
    for name in (name for name in names if name not in of_the_task):
        if name in saved and saved[name] != given[name]:
            raise UsageError(
                f"--{name} {given[name]} contradicts the {what}, which were made with "
                f"--{name} {saved[name]}. Give that value, or use another run. If a preset sets "
                "it, leave out --configs."
            )
