"""When SAC and SQL train: `updates_per_action` times for each action after the prefill."""

from collections.abc import Callable, Mapping
from typing import Any

from softlearning_tf.algorithms.plain.config import TransitionConfig


class PerAction:
    """Each step from `prefill` to `steps` earns its updates once, however often a run resumes.

    So episodes that were stored after the last checkpoint are made up for, and the steps of a lost
    episode do not earn updates a second time.

    Args:
        can_sample: Whether replay holds a transition. Until it does, updates are put off.
    """

    has_rounds = False

    def __init__(self, config: TransitionConfig, can_sample: Callable[[], bool]) -> None:
        self.owed, self.end = 0, config.steps
        self._config, self._can_sample = config, can_sample
        self._counted = config.prefill_steps  # The last step that has earned its updates.
        self._credit = 0.0  # Updates that are earned but not yet owed, times the action repeat.

    def advance(self, step: int) -> None:
        config = self._config
        new = max(0, min(step, self.end) - self._counted)
        self._counted += new
        self._credit += self.owed * config.action_repeat + new * config.updates_per_action
        due = int(self._credit // config.action_repeat) if self._can_sample() else 0
        self.owed = due if due >= config.update_burst or step >= self.end else 0
        self._credit -= self.owed * config.action_repeat

    def rewind(self, step: int) -> None:
        self._counted = min(self._counted, step)

    def inherit(self, step: int) -> None:
        """Does nothing, since no checkpoint of the original Dreamer is read."""

    def updates_in(self, steps: int) -> int:
        return int(steps / self._config.action_repeat * self._config.updates_per_action)

    def state(self) -> dict[str, Any]:
        return {"owed": self.owed, "counted": self._counted, "credit": self._credit}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.owed, self._counted, self._credit = state["owed"], state["counted"], state["credit"]
