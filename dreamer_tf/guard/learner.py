"""Compiles an agent's update and runs it, refusing any that is not finite."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from dreamer_tf import seeds
from dreamer_tf.errors import NumericalFault
from dreamer_tf.guard.step import Step
from dreamer_tf.guard.watched import Checks, Watched, weights_of
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.numerics.optimizer import Optimizer

Tensors = dict[str, tf.Tensor]


class Agent(Protocol):
    """What a `Learner` trains."""

    @property
    def modules(self) -> Sequence[Watched]: ...

    @property
    def optimizers(self) -> Sequence[Optimizer]: ...

    def update(self, step: Step, batch: Tensors) -> Tensors:
        """Stages one update on `step`, and returns its metrics."""


class Learner:
    """Owns an agent's learning state: weights, optimisers and the count of updates.

    Args:
        xla: Whether to compile the update with XLA, which pays on a GPU but slows convolutions
            on a CPU.
        noise: Makes an update's random numbers from its key.
    """

    def __init__(
        self,
        agent: Agent,
        seed: int,
        *,
        xla: bool = False,
        noise: Callable[[tf.Tensor], Noise] = Noise,
    ) -> None:
        self.agent = agent
        self.updates = 0
        self.weights = weights_of(agent.modules)
        self._seed, self._noise = seed, noise
        self._checks = Checks()
        self._metric_names: list[str] = []
        self.compiled = tf.function(self._trace, autograph=False, jit_compile=xla)

    def update(self, batch: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """Trains on one batch and returns the metrics.

        An optimiser whose float16 gradient overflowed is skipped, and its norm is not finite.

        Raises:
            NumericalFault: Some other value was not finite. No variable has changed.
        """
        metrics, flags = self.compiled(batch, seeds.key(self._seed, "update", self.updates))
        if failure := self._checks.first_failure(flags.numpy()):
            raise NumericalFault(f"Refused update {self.updates + 1}: {failure} is not finite.")
        self.updates += 1
        return {
            name: value.numpy() for name, value in zip(self._metric_names, metrics, strict=True)
        }

    def scaling_metrics(self) -> dict[str, float]:
        """In float16, each optimiser's loss scale and the updates that it has skipped so far."""
        metrics = {}
        for optimizer in self.agent.optimizers:
            if optimizer.loss_scale.dynamic:
                metrics[f"{optimizer.name}_loss_scale"] = float(optimizer.loss_scale.scale)
                metrics[f"{optimizer.name}_overflows"] = int(optimizer.loss_scale.overflows)
        return metrics

    def state(self) -> dict[str, Any]:
        return {
            "updates": self.updates,
            "weights": {name: weight.numpy() for name, weight in self.weights.items()},
            "optimizers": {
                optimizer.name: optimizer.state() for optimizer in self.agent.optimizers
            },
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.updates = state["updates"]
        self.load_weights(state["weights"])
        for optimizer in self.agent.optimizers:
            optimizer.restore(state["optimizers"][optimizer.name])

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        for name, weight in self.weights.items():
            weight.assign(weights[name])

    def _trace(self, batch: Tensors, key: tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
        self._checks = checks = Checks()
        for name, values in batch.items():
            checks.require_finite(f"the batch's {name}", values)
        step = Step(self._noise(key), checks)
        with checks.watching():
            metrics = self.agent.update(step, batch)
        step.commit()
        norms = {f"{o.name}_grad_norm": proposal.norm for o, proposal in step.proposals.items()}
        metrics = norms | metrics
        self._metric_names = list(metrics)  # tf.function would return a dictionary sorted.
        return list(metrics.values()), checks.flags()
