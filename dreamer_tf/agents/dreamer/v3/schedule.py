"""When DreamerV3 trains: so often that `train_ratio` rows are replayed for each one collected."""

from collections.abc import Callable, Mapping
from typing import Any

from dreamer_tf.agents.dreamer.v3.config import DreamerV3Config


class Ratio:
    """The train ratio. Updates start once there is a window for each batch row, with no catching
    up; with a dataset, at once.

    Steps beyond the run's `steps`, which only finish its last episodes, earn nothing.

    Args:
        rows: Counts those that can be replayed, the first of each episode included.
    """

    has_rounds = False

    def __init__(self, config: DreamerV3Config, rows: Callable[[], int]) -> None:
        self.owed, self.end = 0, config.steps
        self._config, self._rows = config, rows
        self._batch = config.batch_size * config.batch_length
        self._counted: int | None = None
        self._earned = 0.0  # Rows to replay, short of a batch.
        self._may_be_behind = False

    def advance(self, step: int) -> None:
        config = self._config
        rows = self._rows() - max(0, step - self.end) // config.action_repeat
        first = 1 if config.dataset else self._batch + config.envs * config.batch_length
        if self._may_be_behind:  # Episodes that were stored after the checkpoint earn theirs.
            self._counted, self._may_be_behind = first - 1, False
        if rows < first:
            self.owed, self._counted = 0, None
            return
        new = 1 if self._counted is None else max(0, rows - self._counted)
        batches, self._earned = divmod(self._earned + new * config.train_ratio, self._batch)
        self.owed, self._counted = self.owed + int(batches), rows

    def rewind(self, step: int) -> None:
        """`advance` sees by itself that rows are gone."""

    def inherit(self, step: int) -> None:
        """No original's checkpoint is read."""

    def updates_in(self, steps: int) -> int:
        return int(steps / self._config.action_repeat * self._config.train_ratio / self._batch)

    def state(self) -> dict[str, Any]:
        return {"owed": self.owed, "counted": self._counted, "earned": self._earned}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.owed, self._counted, self._earned = state["owed"], state["counted"], state["earned"]
        self._may_be_behind = self._counted is None
