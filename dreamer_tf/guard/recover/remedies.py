"""Remedies: changes to a run's settings that cure a fault which keeps returning."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from dreamer_tf.guard.config import FlagNamer
from dreamer_tf.guard.diagnose.advice import Cure
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.guard.update.program import forget_graphs
from dreamer_tf.guard.update.watched import widen

_DIVISOR = 10
_MOST_DIVISIONS = 3  # Of one learning rate.
_HIGH_RATE = 3e-3  # No preset's is above it.


@dataclasses.dataclass(frozen=True)
class Remedy:
    """Lowers the learning `rates`, stored as the user set them. Without any, it selects float32."""

    step: int
    change: str
    rates: Mapping[str, float]

    def __str__(self) -> str:
        return f"{self.change} from step {self.step}"


class Remedies:
    """A learner's remedies. A rollback leaves them in force.

    Attributes:
        history: Every remedy that the run has had.
        in_force: The remedies that apply now. One lapses when the user sets another learning rate.
    """

    def __init__(self, learner: Learner, flag_name: FlagNamer) -> None:
        self._learner, self._flag_name = learner, flag_name
        self._optimizers = {optimizer.name: optimizer for optimizer in learner.agent.optimizers}
        self.history: list[Remedy] = []
        self.in_force: list[Remedy] = []

    def propose(self, cure: Cure | None, optimizer: str | None, step: int) -> Remedy | None:
        """Returns a remedy of the kind `cure`, unless that kind is used up."""
        if cure == "precision":
            return Remedy(step, "float32 in place of float16", {})
        if cure != "rate":
            return None
        settings = {name: self._flag_name(f"{name}_lr") for name in self._optimizers}
        # Optimisers that share a setting slow down together, so that a user can set the same.
        names = [n for n in settings if not optimizer or settings[n] == settings[optimizer]]
        return self._slower(names, step)

    def for_high_rates(self, step: int) -> Remedy | None:
        """Returns a remedy that lowers every unusually high learning rate, if there is one."""
        optimizers = self._optimizers.values()
        high = (o for o in optimizers if round(o.rate_share * o.learning_rate, 9) > _HIGH_RATE)
        return self._slower([optimizer.name for optimizer in high], step)

    def apply(self, remedy: Remedy) -> None:
        self.history.append(remedy)
        self._enforce(remedy)

    def restore(self, stored: Sequence[Mapping[str, Any]], enforce: bool = True) -> None:
        """Restores the history from dictionaries and, with `enforce`, applies the remedies."""
        self.history, self.in_force = [Remedy(**values) for values in stored], []
        rates = {name: optimizer.learning_rate for name, optimizer in self._optimizers.items()}
        for optimizer in self._optimizers.values():
            optimizer.rate_share = 1.0
        for remedy in self.history:
            if enforce and remedy.rates.items() <= rates.items():
                self._enforce(remedy)

    def _slower(self, names: Sequence[str], step: int) -> Remedy | None:
        divisions = (sum(name in remedy.rates for remedy in self.in_force) for name in names)
        if not names or max(divisions) >= _MOST_DIVISIONS:
            return None
        changed = " and ".join(dict.fromkeys(self._flag_name(f"{name}_lr") for name in names))
        rates = {name: self._optimizers[name].learning_rate for name in names}
        return Remedy(step, f"{changed} divided by {_DIVISOR}", rates)

    def _enforce(self, remedy: Remedy) -> None:
        self.in_force.append(remedy)
        for name in remedy.rates:
            self._optimizers[name].rate_share /= _DIVISOR
        if not remedy.rates:
            widen(self._learner.agent.modules)
            for optimizer in self._optimizers.values():
                optimizer.loss_scale.dynamic = False
        forget_graphs()
