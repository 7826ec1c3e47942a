"""When Dreamer trains: `pretrain` updates, then `train_steps` every `train_every` steps."""

from collections.abc import Mapping
from typing import Any

from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.runs.every import Every


class Rounds:
    """Rounds that passed after a checkpoint, but whose episodes were stored, are made up."""

    has_rounds = True

    def __init__(self, config: DreamerConfig) -> None:
        self.owed, self.end = 0, config.steps
        self._config = config
        self._rounds = Every(config.train_every)

    def advance(self, step: int) -> None:
        size = self._config.pretrain if self._rounds.last is None else self._config.train_steps
        self.owed += size * self._rounds.take(step)

    def rewind(self, step: int) -> None:
        self._rounds.rewind(step)

    def updates_in(self, steps: int) -> int:
        return steps // self._config.train_every * self._config.train_steps

    def inherit(self, step: int) -> None:
        """Continues from the original's checkpoint as the original would: with one round."""
        self._rounds.last, self.owed = step, self._config.train_steps

    def state(self) -> dict[str, Any]:
        return {"owed": self.owed, "rounds": self._rounds.state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.owed = state["owed"]
        self._rounds.restore(state["rounds"])
