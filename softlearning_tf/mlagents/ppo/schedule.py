"""The buffer of PPO and POCA, and the round of updates that empties it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.engine.driver import Work
from dreamer_tf.runs.trees import first_non_finite
from softlearning_tf.algorithms.parts.pool import NEXT_OBSERVATIONS, Arrays
from softlearning_tf.mlagents.config import OnPolicySettings
from softlearning_tf.mlagents.poca.mates import with_equal_places
from softlearning_tf.mlagents.rows import ENTROPIES, VALID, cut
from softlearning_tf.mlagents.updates import Updates
from softlearning_tf.mlagents.values import Appraised

_LAST_EPSILON, _LAST_BETA = 0.1, 1e-5


def lambda_returns(
    rewards: np.ndarray, values: np.ndarray, gammas: np.ndarray, lambd: float
) -> np.ndarray:
    """`[T, K]`, from `rewards` `[T, K]` and `values` `[T + 1, K]`. Less the values, this is GAE."""
    returns = np.vstack([rewards + gammas * (1 - lambd) * values[1:], values[-1:]], dtype=float)
    for row in reversed(range(len(rewards))):
        returns[row] += gammas * lambd * returns[row + 1]
    return returns[:-1]


class Rollouts:
    """A `Schedule`. With memory, the buffer holds whole sequences, filler included.

    Attributes:
        parts: The buffer, with the rows of each trajectory. A round joins them into one.
    """

    parts: list[Arrays]
    _size: int
    _tried: int  # Updates of the round under way.

    def __init__(self, updates: Updates) -> None:
        settings = updates.config.hyperparameters
        assert isinstance(settings, OnPolicySettings)
        self._updates, self._settings, self._signals = (
            updates,
            settings,
            updates.config.reward_signals,
        )
        self._length = updates.config.network_settings.sequence_length
        self._empty()

    def start(self) -> None:
        pass

    def add(self, appraised: Appraised, extras: Arrays) -> None:
        if self._is_stale:
            self._empty()
        rows, rewards, estimates, has_ended = appraised
        values = estimates["Value Estimate"].astype(float)
        if has_ended:
            values[-1] *= self._signals.endless
        returns = lambda_returns(
            rewards, values, np.array(self._signals.gammas), self._settings.lambd
        )
        baselines = estimates.get("Baseline Estimate", values)[:-1]
        targets = {"returns": returns, "advantages": (returns - baselines).mean(axis=1)}
        targets |= {"signal_rewards": rewards, "baselines": baselines}
        with np.errstate(over="ignore"):  # The guard names what float32 cannot hold.
            columns = rows | extras | {key: x.astype(np.float32) for key, x in targets.items()}
        unused = (ENTROPIES,) if self._signals.curiosity else (ENTROPIES, NEXT_OBSERVATIONS)
        chosen, valid = map(np.ravel, cut(np.zeros(1, int), len(rewards), self._length))
        part = {key: x[chosen] for key, x in columns.items() if not key.startswith(unused)}
        self.parts.append(part | {VALID: valid})
        self._size += len(valid)

    def due(self, learns: bool) -> Work[None]:
        if not learns or self._is_stale or self._size <= self._settings.buffer_size:
            return
        updates, guard, buffer = self._updates, self._updates.guard, self._joined()
        advantages, minibatches = self._advantages(), self._minibatches()
        scalars, kinds = self._scalars(), 1 + updates.has_modules

        def batch(ahead: int) -> Arrays:
            number, is_for_modules = divmod(self._tried + ahead, kinds)
            rows = {key: values[minibatches[number]] for key, values in buffer.items()}
            if is_for_modules:
                return updates.for_modules(rows, ahead)
            return rows | scalars | {"advantages": advantages[minibatches[number]]}

        while (left := kinds * len(minibatches) - self._tried) > 0 and not self._is_stale:
            yield "updating"
            count = min(left, guard.learner.most_together)
            self._tried += updates.run(list(map(batch, range(count))))
        if updates.is_cloning:
            updates.clone()
        self._empty()

    def experience(self, is_needed: bool) -> dict[str, Any]:
        if not (is_needed and self.parts) or self._is_stale or first_non_finite(self._joined()):
            return {}
        return {"rollouts": {"rows": self._joined(), "tried": self._tried}}

    def after_checkpoint(self, final: bool) -> None:
        pass

    def restore(self, state: Mapping[str, Any], with_experience: bool) -> None:
        self._empty()
        if with_experience and "rollouts" in state:
            rows = {key: np.array(values) for key, values in state["rollouts"]["rows"].items()}
            self.parts, self._size = [rows], len(rows[VALID])
            self._tried = state["rollouts"]["tried"] * (self._size > self._settings.buffer_size)

    @property
    def _is_stale(self) -> bool:
        """After a rollback, the buffer comes from a policy that is no more."""
        return self._rollbacks != self._updates.guard.rollbacks

    def _empty(self) -> None:
        self.parts, self._size, self._tried = [], 0, 0
        self._rollbacks = self._updates.guard.rollbacks

    def _joined(self) -> Arrays:
        if self.parts[1:]:
            parts = with_equal_places(self.parts)
            self.parts = [{key: np.concatenate([part[key] for part in parts]) for key in parts[0]}]
        return self.parts[0]

    def _advantages(self) -> np.ndarray:
        """Standardised over the buffer's real rows."""
        buffer = self._joined()
        values = buffer["advantages"].astype(float)
        counted = buffer[VALID] & np.isfinite(values)
        real = values[counted] if counted.any() else np.zeros(1)
        return ((values - real.mean()) / (real.std() + 1e-10)).astype(np.float32)

    def _minibatches(self) -> np.ndarray:
        """The rows of each, for all passes. The sequences that are left over sit a pass out."""
        count, size = self._size // self._length, self._settings.batch_size // self._length
        rng = seeds.generator(self._updates.seed, "round", self._updates.counters.step)
        orders = [
            rng.permutation(count)[: count - count % size] for _ in range(self._settings.num_epoch)
        ]
        rows = np.concatenate(orders)[:, None] * self._length + np.arange(self._length)
        return rows.reshape(-1, size * self._length)

    def _scalars(self) -> Arrays:
        settings, scheduled = self._settings, self._updates.scheduled
        return self._updates.rate() | {
            "epsilon": scheduled(settings.epsilon, _LAST_EPSILON, settings.epsilon_schedule),
            "beta": scheduled(settings.beta, _LAST_BETA, settings.beta_schedule),
        }
