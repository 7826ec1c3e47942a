"""The policy, a Gaussian and a masked softmax for each branch, and how it acts for many agents."""

import functools
import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from dreamer_tf.envs.spec import Spec
from dreamer_tf.envs.steps import Steps, grown
from dreamer_tf.guard.config import Mode
from dreamer_tf.guard.update.acting import PolicyRunner
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.watched import present
from dreamer_tf.numerics.distributions import Normal, OneHot, TanhNormal
from dreamer_tf.numerics.noise import Noise, ZeroNoise
from dreamer_tf.replay.bounds import OutlierBounds
from softlearning_tf.mlagents.bodies import new_actor
from softlearning_tf.mlagents.config import BehaviorConfig
from softlearning_tf.mlagents.networks import Inputs, Memory, Normalizer
from softlearning_tf.mlagents.rows import DRAWS, ENTROPIES, LOG_PROBS, MASKS, MEMORIES, masks_of

SPAN = 3.0  # PPO and POCA send clip(draw, ±SPAN) / SPAN.
_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Choices:
    """The action distributions of `[N]` rows. A kind of action that is absent has None.

    Attributes:
        continuous: SAC's has a tanh. The draws of the others are yet to be brought `in_bounds`.
        log_probs: `[N, size]` for each branch.
        memory: After each row, if there is any.
    """

    def __init__(self, outputs: Tensors, spec: Spec, masks: tf.Tensor | None) -> None:
        self.continuous: TanhNormal | Normal | None = None
        self.discrete, self.log_probs, self._branches = None, [], spec.actions.counts
        self.memory = outputs.get("memory")
        if "gaussian" in outputs:
            # With stated sizes, since Unity's package 2 imports no `Split` that lacks them.
            loc, log_scale = tf.split(outputs["gaussian"], [spec.actions.continuous] * 2, axis=1)
            self.continuous = TanhNormal(loc, tf.exp(tf.clip_by_value(log_scale, -20, 2)))
        elif "mean" in outputs:
            self.continuous = Normal(outputs["mean"], outputs["scale"])
        if branches := spec.actions.counts:
            self.discrete = OneHot(outputs["logits"], branches, masks)
            logits = tf.split(self.discrete.logits, branches, axis=1)
            self.log_probs = [tf.nn.log_softmax(x) for x in logits]

    def draw(self, noise: Noise) -> tuple[tf.Tensor | None, tf.Tensor | None]:
        """Samples the continuous values, and the branches' one-hots."""
        values, chosen = (x.sample(noise) if x else None for x in (self.continuous, self.discrete))
        return values, chosen

    def action(self, values: tf.Tensor | None, chosen: tf.Tensor | None) -> tf.Tensor:
        """Joins the samples into the flat action that the game gets."""
        parts = [] if values is None else [self.in_bounds(values)]
        return tf.concat(parts if chosen is None else [*parts, chosen], axis=1)

    def in_bounds(self, values: tf.Tensor) -> tf.Tensor:
        is_squashed = isinstance(self.continuous, TanhNormal)
        return values if is_squashed else tf.clip_by_value(values, -SPAN, SPAN) / SPAN

    def separate_log_probs(self, values: tf.Tensor | None, chosen: tf.Tensor | None) -> tf.Tensor:
        """Returns log-probabilities `[N, continuous + branches]`, for a Gaussian with no tanh."""
        columns = []
        if gaussian := self.continuous:
            errors = (values - gaussian.loc) / gaussian.scale
            columns.append(-0.5 * tf.square(errors) - tf.math.log(gaussian.scale) - _HALF_LOG_2PI)
        if self._branches:
            pairs = zip(tf.split(chosen, self._branches, axis=1), self.log_probs, strict=True)
            columns += [tf.reduce_sum(one * logs, axis=1, keepdims=True) for one, logs in pairs]
        return tf.concat(columns, axis=1)

    def branch_entropies(self) -> list[tf.Tensor]:
        return [-tf.reduce_sum(tf.exp(logs) * logs, axis=1) for logs in self.log_probs]

    def entropy(self) -> tf.Tensor:
        """Returns the Gaussian's mean entropy per dimension, plus the entropy of each branch."""
        parts = self.branch_entropies()
        if self.continuous:
            log_scale = tf.reduce_mean(tf.math.log(self.continuous.scale), axis=1)
            parts.append(log_scale + _HALF_LOG_2PI + 0.5)
        return tf.reduce_sum(tf.stack(parts), axis=0)


class Policy:
    """The actor with its normaliser. It is also the `Policy` that an export serves."""

    def __init__(self, config: BehaviorConfig, spec: Spec, rng: np.random.Generator):
        settings, size = config.network_settings, Inputs.blank(spec).vector.shape[1]
        self.spec, self.memory_size = spec, settings.memory_size
        self.is_sac = config.trainer_type == "sac"
        self.normalizer = Normalizer(size) if settings.normalize and size else None
        self.actor = new_actor(settings, spec, rng, self.is_sac)
        self.modules = present(self.normalizer, self.actor)
        self.keys = list(spec.observations)
        self.inputs = (*self.keys, *([MASKS] if spec.has_mask else []))

    def raw(self, batch: Mapping[str, tf.Tensor], prefix: str = "") -> Inputs:
        return Inputs.of([batch[prefix + key] for key in self.keys])

    def normalized(self, raw: Inputs) -> Inputs:
        return raw._replace(vector=self.normalizer(raw.vector)) if self.normalizer else raw

    def seen(self, batch: Mapping[str, tf.Tensor], prefix: str = "") -> Inputs:
        """Returns the normalised observations."""
        return self.normalized(self.raw(batch, prefix))

    def choices(
        self, inputs: Inputs, masks: tf.Tensor | None = None, memory: Memory | None = None
    ) -> Choices:
        """Returns the action distributions for normalised inputs."""
        return Choices(self.actor.of(inputs, memory), self.spec, masks)

    def initial_state(self, batch_size: int) -> tf.Tensor:
        return tf.zeros([batch_size, self.memory_size])

    def decide(
        self, observation: Mapping[str, tf.Tensor], state: tf.Tensor
    ) -> tuple[Choices, tf.Tensor]:
        """Returns the distributions for one step, and the next state."""
        choices = self.choices(self.seen(observation), observation.get(MASKS), Memory(state, 1))
        return choices, choices.memory if self.memory_size else state

    def __call__(
        self, observation: Mapping[str, tf.Tensor], state: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, tf.Tensor]:
        choices, state = self.decide(observation, state)
        return choices.action(*choices.draw(noise)), state


class BatchedPolicy:
    """Decides for any number of agents, padded to a power of two. Memories start from zeros.

    It is also the guard's `Policy`, whose output is the action followed by the `extras`.

    Attributes:
        extras: By name, the columns that follow the action in a decision of that `width`.
    """

    def __init__(
        self, policy: Policy, deterministic: bool, bounds: OutlierBounds, mode: Mode = "guard"
    ) -> None:
        self.policy, self._deterministic, self._bounds = policy, deterministic, bounds
        self.inputs, self.initial_state = policy.inputs, policy.initial_state
        self.runner_for = functools.cache(lambda size: PolicyRunner(self, size, mode=mode))
        self._memories = np.zeros((0, policy.memory_size), np.float32)  # By id.
        actions, widths = policy.spec.actions, {ENTROPIES: 1, MEMORIES: policy.memory_size}
        if not policy.is_sac:
            widths |= {DRAWS: actions.continuous, LOG_PROBS: len(actions.low)}
        ends = zip(widths.items(), actions.size + np.cumsum([*widths.values()]), strict=True)
        self.extras = {key: slice(end - width, end) for (key, width), end in ends if width}
        self.width = actions.size + sum(widths.values())

    def decide(self, steps: Steps, key: np.ndarray) -> np.ndarray:
        """Returns each row's action, followed by its `extras`.

        Raises:
            Refused: An action rests on a number that is not finite.
        """
        count, size = len(steps), 1 << (len(steps) - 1).bit_length()
        runner = self.runner_for(size)
        rows: slice | np.ndarray = slice(None)
        if count < size:
            rows = np.arange(size) * (np.arange(size) < count)
        seen = self._bounds.apply(steps.observation) | masks_of(steps)
        if self.policy.memory_size:
            self._memories = grown(self._memories, steps.id.max() + 1)
            runner.state = self._memories[steps.id[rows]]
        decisions = runner({k: x[rows] for k, x in seen.items()}, steps.is_first[rows], key)
        if self.policy.memory_size:
            self._memories[steps.id] = runner.state.numpy()[:count]
        return decisions[:count]

    def __call__(
        self, observation: Mapping[str, tf.Tensor], state: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, tf.Tensor]:
        choices, following = self.policy.decide(observation, state)
        drawn = choices.draw(ZeroNoise() if self._deterministic else noise)
        extras = {ENTROPIES: choices.entropy()[:, None], MEMORIES: state, DRAWS: drawn[0]}
        if LOG_PROBS in self.extras:
            extras[LOG_PROBS] = choices.separate_log_probs(*drawn)
        return tf.concat([choices.action(*drawn), *map(extras.get, self.extras)], 1), following
