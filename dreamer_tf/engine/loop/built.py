"""Builds an agent's Keras models for training. `Agent.models` may hand them out before that."""

from typing import Any

from dreamer_tf.engine.loop import agents
from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.program import forget_graphs
from dreamer_tf.guard.update.watched import weights_of
from dreamer_tf.numerics import runtime
from dreamer_tf.numerics.replicas import Replicas
from dreamer_tf.settings.schema import Tag


class Built:
    """An agent's `Method` in the precision of `config`, with a copy on each replica.

    Args:
        earlier: The models that it replaces. Their frozen layers stay frozen.

    Attributes:
        has_trained: Whether a trainer has used it.
        is_plain: Whether it computes in float32 on one device, as `predict` and exports do.
    """

    def __init__(
        self, config: LoopConfig, spaces: Spec, device: runtime.Device, earlier: "Built | None"
    ) -> None:
        self.replicas, self.has_trained = Replicas(device.replicas), False
        runtime.set_precision(config.precision or "32")
        with self.replicas.scope():
            self.method = agents.build(config, spaces)
        self.weights = weights_of(self.method.agent.modules)
        self._recipe = _recipe(config, spaces, device)
        self.is_plain = config.precision == "32" and self.replicas.count == 1
        self._traced = self._trainable()
        for old, new in zip(earlier._parts(), self._parts(), strict=False) if earlier else ():
            if new.trainable != old.trainable:
                new.trainable = old.trainable

    def suits(self, config: LoopConfig, spaces: Spec, device: runtime.Device) -> bool:
        """Whether a new trainer with these settings can use it."""
        return not self.has_trained and self._recipe == _recipe(config, spaces, device)

    def follow_freezing(self) -> None:
        """Drops the traced graphs if layers or weights were frozen or unfrozen since last time."""
        if self._traced != (trainable := self._trainable()):
            self._traced = trainable
            forget_graphs()

    def _trainable(self) -> list[bool]:
        return [part.trainable for part in self._parts()]

    def _parts(self) -> list[Any]:
        """Lists the layers, outer ones first since they set inner ones too; then the weights."""
        layers = (x for module in self.method.agent.modules for x in module._flatten_layers())
        return [*layers, *self.weights.values()]


def _recipe(config: LoopConfig, spaces: Spec, device: runtime.Device) -> object:
    """Returns the settings, spaces and devices that the models depend on."""
    unused = {*config.tagged(Tag.CIRCUMSTANCE), "logdir", "action_bounds"}  # The spaces hold those.
    settings = config.model_dump(exclude=unused)
    return settings, spaces.outline, device.replicas if device.replicas[1:] else ()
