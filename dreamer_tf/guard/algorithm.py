"""The public base class of a user's own agent."""

import functools
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf.errors import UsageError
from dreamer_tf.guard.config import GuardConfig, GuardContext, in_words
from dreamer_tf.guard.recover.recovery import Guard
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.guard.update.own import Own
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import Watched, weights_of
from dreamer_tf.numerics import runtime
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.numerics.optimizer import Optimizer
from dreamer_tf.runs.console import Console


class Algorithm:
    """The base class of your own agent, made of Keras models. Subclasses write `act` and `update`.

    A run creates it as `cls(observation_space, action_space, **agent_kwargs)`. The constructor must
    pass each model through `watch`, and get its optimisers from `optimizer`.
    """

    def watch(self, name: str, model: keras.Layer) -> keras.Model:
        """Wraps `model` so that it is checked, saved and rolled back. Its outputs become float32.

        Call it, or give it a `keras.Input`, before making its optimiser.
        """
        if not name.isidentifier() or any(name == other.name for other in self._parts.modules):
            raise UsageError(f"A model cannot be named {name!r}: each needs a unique identifier.")
        self._parts.modules.append(watched := Own(name, model))
        return watched

    def optimizer(
        self, name: str, models: Sequence[keras.Model], learning_rate: float, *, clip: float = 0
    ) -> Optimizer:
        """Returns Adam for models that `watch` has returned, to be given to `step.minimize`.

        Args:
            clip: The largest global norm of a gradient; 0 turns clipping off.
        """
        if not all(isinstance(model, Watched) and model.trainable_weights for model in models):
            raise UsageError(
                f"The optimiser {name} needs models that `watch` has returned, and that have their "
                "weights: call each once, or give it a keras.Input."
            )
        if any(name == other.name for other in self._parts.optimizers):
            raise UsageError(f"Two optimisers are named {name}.")
        weights, float16 = weights_of(models), runtime.is_float16()
        made = Optimizer(name, weights, learning_rate, clip=clip, float16=float16)
        self._parts.optimizers.append(made)
        return made

    def act(self, observation: Any, noise: Noise) -> tf.Tensor:
        """Returns actions for a batch of observations. In evaluation, `noise` is not random.

        To obey action masks, add a parameter `mask`: bool `[N, choices]`, true where allowed.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method `act`.")

    def explore(
        self, observation: Any, noise: Noise, steps: tf.Tensor, mask: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Returns actions for collecting, given the `steps` so far. By default, it calls `act`."""
        return self.act(observation, noise, **({} if mask is None else {"mask": mask}))

    def update(self, step: Step, batch: Mapping[str, Any]) -> Mapping[str, tf.Tensor]:
        """Stages one update on `step`, and returns scalar metrics. It is traced once."""
        raise NotImplementedError(f"{type(self).__name__} needs a method `update`.")

    def learn(self, batch: Mapping[str, np.ndarray]) -> dict[str, float]:
        """Runs one guarded `update` in your own training loop. Returns `{}` if it was skipped."""
        arrays = {key: np.asarray(values) for key, values in batch.items()}
        with np.errstate(over="ignore"):  # The guard reports values too large for float32.
            batch = {k: x.astype(np.float32) if x.dtype == float else x for k, x in arrays.items()}
        with runtime.settings_restored():
            guard = self._parts.guard
            metrics = guard.update(batch, guard.learner.updates, batch.get("reward", np.zeros(1)))
        return {name: float(value) for name, value in metrics.items()}

    @functools.cached_property
    def _parts(self) -> "Parts":
        """The parts, made on first use so that a subclass need not call `super().__init__`."""
        return Parts(self)


class Parts:
    """An `Algorithm`'s modules, optimisers and update, as a `Trainable`."""

    def __init__(self, algorithm: Algorithm) -> None:
        self.modules: list[Watched] = []
        self.optimizers: list[Optimizer] = []
        self._algorithm = algorithm

    @staticmethod
    def of(algorithm: Algorithm) -> "Parts":
        """Returns the algorithm's parts. Refuses a variable that would not be checked and saved."""
        parts, name = algorithm._parts, type(algorithm).__name__
        known = {id(weight) for weight in weights_of(parts.modules).values()}
        for attribute, value in vars(algorithm).items():
            for part in tf.nest.flatten(value):
                is_bare = isinstance(part, keras.Variable | tf.Variable)
                weights = part.weights if isinstance(part, keras.Layer) else [part] * is_bare
                if any(id(weight) not in known for weight in weights):
                    advice = "Make it a layer's weight, and pass that" if is_bare else "Pass it"
                    raise UsageError(
                        f"{name}.{attribute} would not be saved. {advice} through `watch`."
                    )
        if not parts.optimizers:
            raise UsageError(f"{name} makes no optimiser. Call `self.optimizer` in its __init__.")
        return parts

    def update(self, step: Step, batch: dict[str, Any]) -> dict[str, tf.Tensor]:
        metrics = self._algorithm.update(step, batch) or {}
        if not step.proposals:
            raise UsageError(f"{type(self._algorithm).__name__}.update never calls step.minimize.")
        return {name: step.mean(tf.cast(value, tf.float32)) for name, value in metrics.items()}

    @functools.cached_property
    def guard(self) -> Guard:
        """The guard of `Algorithm.learn`. Its snapshots last as long as this object."""
        self._scratch = tempfile.TemporaryDirectory(prefix="dreamer-")
        folder = Path(self._scratch.name)
        places = folder / "incidents", folder / "snapshots"
        context = GuardContext(*places, {}, "", Console().warn, in_words)
        guard = Guard(Learner(Parts.of(self._algorithm), 0), GuardConfig(max_incidents=0), context)
        guard.start()
        return guard
