"""An optimiser that proposes new weights and leaves the writing to its caller.

Keras' `LossScaleOptimizer` will not do: its scale has no floor, it skips in silence, and it checks
nothing in float32 or bfloat16.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf.numerics import rules
from dreamer_tf.numerics.replicas import WHOLE, Shard
from dreamer_tf.numerics.rules import flatten

Write = tuple[keras.Variable | tf.Variable, tf.Tensor]

_FIRST_SCALE = 2.0**15
# Without a floor, endless overflow would halve the scale to 0 and turn the weights into NaN.
LEAST_SCALE = 2.0**-10
_MOST_SCALE = 2.0**24
_GROWTH_INTERVAL = 2000


class LossScale:
    """A dynamic factor on the loss, which keeps float16 gradients from underflowing.

    It halves on overflow, and doubles after 2000 updates without one.

    Args:
        dynamic: Whether the networks compute in float16. Otherwise the loss is not scaled, and no
            non-finite gradient counts as overflow.
    """

    def __init__(self, dynamic: bool) -> None:
        self.dynamic = dynamic
        self.scale = tf.Variable(_FIRST_SCALE, trainable=False)
        self.clean_updates = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.overflows = tf.Variable(0, dtype=tf.int64, trainable=False)

    def variables(self) -> dict[str, tf.Variable]:
        """The scale's variables, by the names under which they are stored."""
        return {name: getattr(self, name) for name in ("scale", "clean_updates", "overflows")}

    def factor(self) -> tf.Tensor:
        return self.scale.read_value() if self.dynamic else tf.constant(1.0)

    def can_shrink(self) -> tf.Tensor:
        """Whether a non-finite gradient is routine overflow rather than a fault."""
        return self.scale > LEAST_SCALE if self.dynamic else tf.constant(False)

    def adjusted(self, gradient_finite: tf.Tensor) -> list[Write]:
        """Returns each of its variables with its next value."""
        if not self.dynamic:
            return []
        clean = tf.where(gradient_finite, self.clean_updates + 1, 0)
        change = tf.where(gradient_finite, tf.where(clean >= _GROWTH_INTERVAL, 2.0, 1.0), 0.5)
        return [
            (self.scale, tf.clip_by_value(self.scale * change, LEAST_SCALE, _MOST_SCALE)),
            (self.clean_updates, clean % _GROWTH_INTERVAL),
            (self.overflows, self.overflows + tf.cast(~gradient_finite, tf.int64)),
        ]


@dataclasses.dataclass(frozen=True)
class Proposal:
    """One optimiser's candidate update. Weights and moments are flat vectors.

    Attributes:
        gradients: This replica's, by weight name; unscaled, and not yet clipped.
        scale: The loss scale under which they were taken.
        norm: The global norm of their sum over the replicas.
        gradient_finite: If false under loss scaling, the proposal is to change nothing.
    """

    gradients: dict[str, tf.Tensor]
    scale: tf.Tensor
    norm: tf.Tensor
    gradient_finite: tf.Tensor
    weights: tf.Tensor
    moments: list[tf.Tensor]
    count: tf.Tensor


def _select(condition: tf.Tensor | None, new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
    """`new`, unless there is a `condition` and it is false."""
    return new if condition is None else tf.where(condition, new, old)


def _with_unit_columns(name: str, values: tf.Tensor) -> tf.Tensor:
    """Rescales each output's share of a kernel to length 1. Other weights stay as they are."""
    if not name.endswith("/kernel"):
        return values
    return tf.math.l2_normalize(values, axis=list(range(values.shape.rank - 1)))


def _trainable(weights: Mapping[str, keras.Variable]) -> dict[str, keras.Variable]:
    """The trainable `weights`. One that has several names keeps the first."""
    names: dict[int, str] = {}
    for name, weight in weights.items():
        if weight.trainable:
            names.setdefault(id(weight), name)
    return {name: weights[name] for name in names.values()}


class Optimizer:
    """A `rule` with loss scaling, a global-norm clip and decoupled weight decay.

    It works on all its weights as one flat vector, so its cost in operations does not grow with
    their number.

    Args:
        name: Its name in metrics and checkpoints, such as `model`.
        weights: By name, such as `encoder/h1/kernel`. It takes the trainable ones, each once.
        clip: The largest global norm; 0 turns clipping off.
        decay: Before each step, weights are multiplied by 1 - `decay`, if `decay_pattern` is found
            in `<name>/<weight's name>`.
        bounds: The lowest and the highest value that a step may give a weight.
        unit_kernels: Whether each unit's incoming weights have length 1, from now on.
        float16: Whether the networks compute in float16, so that the loss must be scaled.
        fused: Whether XLA compiles the step, even in a plain graph. That pays with many weights
            and small batches, where most of the time goes on moving numbers.

    Attributes:
        rate_share: Multiplies the learning rate, in graphs that are traced from now on.
        schedule: From the count of steps to a further factor.
    """

    def __init__(
        self,
        name: str,
        weights: Mapping[str, keras.Variable],
        learning_rate: float,
        *,
        rule: rules.Rule = rules.adam,
        clip: float = 0.0,
        decay: float = 0.0,
        decay_pattern: str = ".*",
        bounds: tuple[float, float] | None = None,
        unit_kernels: bool = False,
        float16: bool = False,
        fused: bool = False,
    ) -> None:
        self.name, self._rule, self._fused = name, rule, fused
        self.weights = _trainable(weights)
        self.loss_scale = LossScale(dynamic=float16)
        self.learning_rate, self.rate_share = learning_rate, 1.0
        self.schedule: Callable[[tf.Tensor], tf.Tensor] | None = None
        self._clip, self._bounds = clip, bounds
        self._retained = [
            1 - decay if re.search(decay_pattern, f"{name}/{key}") else 1 for key in self.weights
        ]
        self.decays = any(share != 1 for share in self._retained)
        self._sizes = [math.prod(weight.shape) for weight in self.weights.values()]
        self.size = sum(self._sizes)
        self.moments = [tf.Variable(tf.zeros([self.size]), trainable=False) for _ in range(2)]
        self._count = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._unit_kernels = unit_kernels
        for key, weight in self.weights.items() if unit_kernels else ():
            weight.assign(_with_unit_columns(key, weight.value))

    @property
    def count(self) -> tf.Tensor:
        """The number of steps that the optimiser has taken."""
        return self._count.read_value()

    @property
    def has_stepped(self) -> tf.Tensor:
        return self._count > 0

    def propose(
        self,
        loss: tf.Tensor,
        shard: Shard = WHOLE,
        tape: tf.GradientTape | None = None,
        rate: tf.Tensor | None = None,
    ) -> Proposal:
        """Differentiates the float32 scalar `loss`. Changes nothing.

        Args:
            tape: Outside a `tf.function`, a persistent one that is recording.
            rate: In place of the learning rate.
        """
        variables = [weight.value for weight in self.weights.values()]
        scale = self.loss_scale.factor()
        if tape is None:
            scaled = tf.gradients(loss, variables, scale, unconnected_gradients="zero")
        else:
            with tape.stop_recording():
                scaled = tape.gradient(loss, variables, scale, unconnected_gradients="zero")
        old = self._count.read_value(), [moment.read_value() for moment in self.moments]
        rate = self.rate_share * (self.learning_rate if rate is None else rate)
        rate = rate * self.schedule(old[0]) if self.schedule else rate
        stepped = functools.partial(self._stepped, shard, rate)
        if self._fused and shard.is_whole and tape is None:
            stepped = tf.function(stepped, autograph=False, jit_compile=True)
            variables = [tf.convert_to_tensor(variable) for variable in variables]
        gradients = {key: g / scale for key, g in zip(self.weights, scaled, strict=True)}
        return Proposal(gradients, scale, *stepped(scaled, scale, variables, *old))

    def no_proposal(self) -> Proposal:
        """Returns one whose numbers are all a scalar 0, for a trace that writes nothing."""
        zero = tf.zeros([])
        gradients = dict.fromkeys(self.weights, zero)
        return Proposal(gradients, zero, zero, tf.constant(True), zero, [], zero)

    def _stepped(
        self,
        shard: Shard,
        rate: tf.Tensor | float,
        scaled: list[tf.Tensor],
        scale: tf.Tensor,
        variables: list[tf.Tensor],
        count: tf.Tensor,
        old_moments: list[tf.Tensor],
    ) -> tuple[Any, ...]:
        """Computes the fields of a `Proposal` from `norm` on."""
        gradient = flatten(scaled) / scale if self.loss_scale.dynamic else flatten(scaled)
        clipped, norm = rules.clip_by_norm(shard.total(gradient), self._clip)
        finite = tf.math.is_finite(norm)  # Its sum of squares hides neither NaN nor infinity.
        step, moments = self._rule(clipped, old_moments, count + 1, rate, variables)
        before = decayed = flatten(variables)
        if self.decays:
            decayed = flatten(v * share for v, share in zip(variables, self._retained, strict=True))
        after = tf.clip_by_value(decayed - step, *self._bounds) if self._bounds else decayed - step
        if self._unit_kernels:
            parts = zip(self.weights.items(), tf.split(after, self._sizes), strict=True)
            after = flatten(_with_unit_columns(k, tf.reshape(v, w.shape)) for (k, w), v in parts)
        fits = finite if self.loss_scale.dynamic else None
        moments = [_select(fits, *pair) for pair in zip(moments, old_moments, strict=True)]
        return norm, finite, _select(fits, after, before), moments, _select(fits, count + 1, count)

    def weight_writes(self, proposal: Proposal) -> list[Write]:
        """Pairs each weight with its next value, unless it has been frozen since."""
        pairs = zip(self.weights.values(), tf.split(proposal.weights, self._sizes), strict=True)
        return [
            (weight, tf.reshape(part, weight.shape)) for weight, part in pairs if weight.trainable
        ]

    def state_writes(self, proposal: Proposal) -> list[Write]:
        """Pairs each of the optimiser's own variables with its next value."""
        return [
            *zip(self.moments, proposal.moments, strict=True),
            (self._count, proposal.count),
            *self.loss_scale.adjusted(proposal.gradient_finite),
        ]

    def by_weight(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        """Cuts a flat vector into the names and shapes of the weights."""
        parts = zip(self.weights.items(), np.split(flat, np.cumsum(self._sizes)[:-1]), strict=True)
        return {key: part.reshape(weight.shape) for (key, weight), part in parts}

    def reset(self) -> None:
        """Forgets every step. The loss scale stays, since finding it again would cost updates."""
        for variable in (*self.moments, self._count):
            variable.assign(tf.zeros_like(variable))

    def state(self) -> dict[str, Any]:
        """Returns counters, and the moments by weight name, so no file depends on their order."""
        state = {key: variable.numpy() for key, variable in self._scalars().items()}
        for number, moment in enumerate(self.moments, start=1):
            state |= {f"moment{number}/{k}": v for k, v in self.by_weight(moment.numpy()).items()}
        return state

    def restore(self, state: Mapping[str, Any]) -> None:
        for key, variable in self._scalars().items():
            variable.assign(state[key])
        for number, moment in enumerate(self.moments, start=1):
            parts = [np.ravel(state[f"moment{number}/{key}"]) for key in self.weights]
            moment.assign(np.concatenate(parts))

    def _scalars(self) -> dict[str, tf.Variable]:
        scaling = self.loss_scale.variables()
        return {"count": self._count, "loss_scale": scaling.pop("scale"), **scaling}
