"""The buffer of PPO and POCA, and the round of updates that empties it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.agents.ppo.losses import lambda_returns
from dreamer_tf.engine.driver import Work
from dreamer_tf.engine.updates import run_updates
from dreamer_tf.runs.trees import first_non_finite
from softlearning_tf.algorithms.pool import NEXT_OBSERVATIONS, Arrays
from softlearning_tf.mlagents.agent import Evaluated
from softlearning_tf.mlagents.config import OnPolicySettings
from softlearning_tf.mlagents.groups import with_equal_places
from softlearning_tf.mlagents.rows import ENTROPIES, VALID, cut
from softlearning_tf.mlagents.trainer import BehaviorTrainer

_LAST_EPSILON, _LAST_BETA = 0.1, 1e-5


class OnPolicyTrainer(BehaviorTrainer):
    """Trains PPO or POCA. With memory, the buffer holds whole sequences, padding included."""

    buffer: list[Arrays]  # The rows of each trajectory. A round joins them into one part.
    _tried: int  # Updates of the round under way.

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        settings = self.config.hyperparameters
        assert isinstance(settings, OnPolicySettings)
        self._settings, self._length = settings, self.config.network_settings.sequence_length
        self._empty()

    def add(self, evaluated: Evaluated, extras: Arrays) -> None:
        if self._is_stale:
            self._empty()
        (rows, rewards, estimates, has_ended), signals = evaluated, self.config.reward_signals
        values = estimates["Value Estimate"].astype(float)
        if has_ended:
            values[-1] *= signals.endless
        returns = lambda_returns(rewards, values, np.array(signals.gammas), self._settings.lambd)
        baselines = estimates.get("Baseline Estimate", values)[:-1]
        targets = {"returns": returns, "advantages": (returns - baselines).mean(axis=1)}
        targets |= {"signal_rewards": rewards, "baselines": baselines}
        with np.errstate(over="ignore"):  # The guard names what float32 cannot hold.
            columns = rows | extras | {key: x.astype(np.float32) for key, x in targets.items()}
        unused = (ENTROPIES,) if signals.curiosity else (ENTROPIES, NEXT_OBSERVATIONS)
        chosen, valid = map(np.ravel, cut(np.zeros(1, int), len(rewards), self._length))
        part = {key: x[chosen] for key, x in columns.items() if not key.startswith(unused)}
        self.buffer.append(part | {VALID: valid})
        self._size += len(valid)

    def due_updates(self) -> Work[None]:
        if not self.is_training or self._is_stale or self._size <= self._settings.buffer_size:
            return
        buffer, advantages, minibatches = self.joined(), self._advantages(), self._minibatches()
        scalars, kinds = self.scalars(), 1 + bool(self.agent.signals.learnt)
        first = self.learner.updates - self._tried

        def draw(number: int) -> Arrays:
            index, is_for_modules = divmod(number - first, kinds)
            rows = {key: values[minibatches[index]] for key, values in buffer.items()}
            if is_for_modules:
                return self.demos.for_modules(rows, number)
            return rows | scalars | {"advantages": advantages[minibatches[index]]}

        yield "updating"
        left = kinds * len(minibatches) - self._tried
        for activity in run_updates(self.learner, left, draw, self.update):
            if self._is_stale:
                break
            self._tried = self.learner.updates - first
            yield activity
        if self.is_cloning:
            self.clone()
        self._empty()

    def experience(self, is_needed: bool, is_complete: bool = False) -> dict[str, Any]:
        if not (is_needed and self.buffer) or self._is_stale or first_non_finite(self.joined()):
            return {"rollouts": None}
        return {"rollouts": {"rows": self.joined(), "tried": self._tried}}

    def restore_experience(self, state: Mapping[str, Any], is_usable: bool) -> None:
        self._empty()
        if is_usable and (stored := state["rollouts"]):
            rows = {key: np.array(values) for key, values in stored["rows"].items()}
            self.buffer, self._size = [rows], len(rows[VALID])
            self._tried = stored["tried"] * (self._size > self._settings.buffer_size)

    def joined(self) -> Arrays:
        """Returns the buffer, as one part."""
        if self.buffer[1:]:
            parts = with_equal_places(self.buffer)
            self.buffer = [{key: np.concatenate([part[key] for part in parts]) for key in parts[0]}]
        return self.buffer[0]

    def scalars(self) -> Arrays:
        """Returns the present learning rate, epsilon and beta, as a batch holds them."""
        settings, end_of = self._settings, self.config.end_of
        epsilon = self.scheduled(settings.epsilon, _LAST_EPSILON, end_of(settings.epsilon_schedule))
        beta = self.scheduled(settings.beta, _LAST_BETA, end_of(settings.beta_schedule))
        return self.rate() | {"epsilon": epsilon, "beta": beta}

    @property
    def _is_stale(self) -> bool:
        """Whether a rollback has undone the policy from which the buffer comes."""
        return self._rollbacks != self.guard.rollbacks

    def _empty(self) -> None:
        self.buffer, self._size, self._tried, self._rollbacks = [], 0, 0, self.guard.rollbacks

    def _advantages(self) -> np.ndarray:
        """Returns the advantages, standardised over the buffer's real rows."""
        buffer = self.joined()
        values = buffer["advantages"].astype(float)
        counted = buffer[VALID] & np.isfinite(values)
        real = values[counted] if counted.any() else np.zeros(1)
        return ((values - real.mean()) / (real.std() + 1e-10)).astype(np.float32)

    def _minibatches(self) -> np.ndarray:
        """Returns the rows of each minibatch of all epochs. An incomplete one is dropped."""
        count, size = self._size // self._length, self._settings.batch_size // self._length
        rng = seeds.generator(self.seed, "round", self.step)
        orders = [
            rng.permutation(count)[: count - count % size] for _ in range(self._settings.num_epoch)
        ]
        rows = np.concatenate(orders)[:, None] * self._length + np.arange(self._length)
        return rows.reshape(-1, size * self._length)
