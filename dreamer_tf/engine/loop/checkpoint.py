"""A checkpoint of `--agent`, ours or the original's, and the settings that its weights fit."""

import json
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.engine.stored_run import Checkpoint
from dreamer_tf.envs.config import NO_TASK
from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.registry import AGENT_SYSTEM, is_users
from dreamer_tf.runs import checkpoints
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.settings.schema import Tag

if TYPE_CHECKING:
    from dreamer_tf.engine.loop.method import Method

_OF_THE_TASK = ("task", "camera", "render_quality")  # A run with no task may take one up.


def require_same(
    config: LoopConfig, saved: Mapping[str, Any], names: Collection[str], what: str
) -> None:
    """Refuses other values of the settings `names` than those that `what` was made with."""
    given, free = config.stored(), [*_OF_THE_TASK] if saved.get("task") == NO_TASK else []
    if is_users(config.agent):  # A user's class may move. Its weights must still fit.
        free.append("agent")
    for name in names:
        if name in saved and name not in free and saved[name] != given[name]:
            raise UsageError(
                f"--{name} {given[name]} contradicts the {what}, which were made with "
                f"--{name} {saved[name]}. Give that value, or use another run. If a preset sets "
                "it, leave out --configs."
            )


class AgentCheckpoint(Checkpoint):
    @classmethod
    def find(cls, logdir: Path, choice: str, warn: Callable[[str], None]) -> "AgentCheckpoint":
        """Reads `choice`: `latest`, `best`, or the path of a checkpoint or another run."""

        def read(path: Path) -> "AgentCheckpoint":
            return cls(path, {}) if path.suffix == ".pkl" else cls.read(path, AGENT_SYSTEM)

        if choice not in ("latest", "best"):
            path = Path(os.path.expanduser(choice))
            return (
                cls.find(path, "latest", warn) if path.is_dir() else checkpoints.named(path, read)
            )
        folder = RunFolder(logdir)
        series = checkpoints.Checkpoints(folder.checkpoints)
        if choice == "best":
            if series.best.is_file():
                return checkpoints.named(series.best, read)
            raise UsageError(f"{logdir} has no best checkpoint, which only an evaluation leaves.")
        if newest := series.newest(warn, read):
            return newest
        if folder.original_weights.is_file():
            return read(folder.original_weights)
        raise UsageError(f"There is no sound checkpoint in {logdir.absolute()}.")

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.state["settings"] if self.state else {}

    @property
    def title(self) -> str:
        if self.settings.get("offline"):
            return f"the policy of update {self.state['learner']['updates']}"
        return f"the policy of step {self.state['step']}" if self.state else "the original's policy"

    def require_settings(self, config: LoopConfig, tag: Tag) -> None:
        """Refuses other values of the settings with `tag`."""
        require_same(config, self.settings, config.tagged(tag), f"weights in {self.path}")

    def weights_for(
        self, config: LoopConfig, spec: Spec, method: "Method"
    ) -> tuple[int, Mapping[str, np.ndarray]]:
        """Returns the step and the weights. Raises a `UsageError` unless they fit `method`."""
        from dreamer_tf.guard.update.watched import weights_of

        if not self.state:
            return method.original_weights(self.path)
        self.require_spec(spec)
        self.require_settings(config, Tag.WEIGHTS)
        own, bounds = self.spec and self.spec.actions.bounds, spec.actions.bounds
        is_given = config.action_bounds or self.settings.get("action_bounds")
        # Under other bounds, the policy's actions would mean something else.
        if is_given and own and not (bounds and np.allclose(own, bounds)):
            raise UsageError(
                f"The weights in {self.path} are for other bounds of the actions. Give "
                f"--action_bounds '{json.dumps(own)}'."
            )
        shapes = {name: tuple(w.shape) for name, w in weights_of(method.agent.modules).items()}
        checkpoints.require_same_weights(self.weights, shapes, self.path)
        return self.state["step"], self.weights
