"""Rolls out imagined episodes in one compiled call each, into a replay buffer on the device."""

import functools
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.checks import Site, Taps
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.program import Compiled, Probe, Refused
from dreamer_tf.guard.update.watched import reporting_to
from dreamer_tf.numerics.noise import Noise
from softlearning_tf.exploration.buffer import Buffer
from softlearning_tf.exploration.ensemble import EnsembleDynamics, data_range
from softlearning_tf.exploration.objectives import Objective, Transitions
from softlearning_tf.exploration.sac import SAC

_RUNAWAY = 1e6  # Deviations beyond the data. Without a bound, a state so far out is a fault.
_SITE = Site("ensemble", "norm", "the state that the ensemble imagines")


class ReplayRows(NamedTuple):
    """Transitions `[..., N]`, whose rewards are 0 where they are not `valid`.

    A row holds the normalised state, the action, the next state, the reward and whether it ends.
    """

    rows: tf.Tensor
    valid: tf.Tensor
    rewards: tf.Tensor


class Imagination:
    """Rolls the agent out in the ensemble. It is the guard's `Program` for one step of that.

    A state that leaves the bounds, or is not finite, ends its rollout and is never `valid`.
    """

    name, consequence = "imagination", "Sent no action"

    def __init__(self, dynamics: EnsembleDynamics, agent: SAC, xla: bool) -> None:
        self._dynamics, self._agent, self._config = dynamics, agent, dynamics.config
        self._bounds = np.zeros((2, *dynamics.normalizer.states.mean.shape), np.float32)
        self._compiled = functools.cache(
            lambda method, *constants: Compiled(functools.partial(method, *constants), xla=xla)
        )
        self.probe = Probe(self._trace_taps)

    def stay_near(self, buffer: Buffer) -> None:
        low, high, deviation = data_range(buffer)
        margin = (self._config.imagination_bound or _RUNAWAY) * deviation
        largest = np.finfo(np.float32).max
        self._bounds = np.clip([low - margin, high + margin], -largest, largest).astype(np.float32)

    def episode(
        self, objective: Objective, horizon: int, start: np.ndarray, uniform: bool, key: np.ndarray
    ) -> tuple[ReplayRows, float]:
        """Rolls out from the raw state `start`, with `uniform` actions or else the agent's.

        Returns:
            The transitions `[horizon, actors]`, and the share of rollouts that were cut.

        Raises:
            Refused: There is no bound, and a rollout ran away.
        """
        keys = key + np.arange(horizon)[:, None] * [1, 0]
        roll_out = self._compiled(self._trace_episode, objective, horizon)
        *scored, strayed, states, actions = roll_out(start, np.array(uniform), keys, self._bounds)
        rows, strayed = ReplayRows(*scored), strayed.numpy()
        if self._config.imagination_bound:
            return rows, float(strayed.any(axis=0).mean())
        if not strayed.any() or self._config.check_numerics == "off":
            return rows, 0.0
        t, rewards = int(strayed.any(axis=1).argmax()), np.abs(rows.rewards)
        inputs = {"states": states[t], "actions": actions[t], "key": keys[t]}
        refused = Refused(self, _SITE, [], inputs | {"bounds": self._bounds})
        largest = rewards.max(initial=0, where=np.isfinite(rewards))
        refused.advice = (
            f"Imagined rewards reached {largest:.3g}, far from any data. Set imagination_bound, "
            "which ends such rollouts; its default is 20."
        )
        raise refused

    def score(self, objective: Objective, *real: np.ndarray) -> ReplayRows:
        """Computes the rewards of `real`: states, actions, next states and `valid`, `[N, ...]`."""
        return ReplayRows(*self._compiled(self._trace_score, objective)(*real))

    def _advance(
        self, states: tf.Tensor, actions: tf.Tensor, key: tf.Tensor
    ) -> tuple[Any, tf.Tensor]:
        """Returns the prediction, and next states that are each drawn from a random member."""
        noise, prediction = Noise(key), self._dynamics.predict(states, actions)
        members = noise.integers(states.shape[:1], self._config.ensemble_size)
        places = tf.stack([members, tf.range(states.shape[0])], axis=1)
        mean, log_variance = (tf.gather_nd(part, places) for part in prediction)
        deltas = mean + tf.exp(0.5 * log_variance) * noise.normal(states.shape)
        return prediction, states + self._dynamics.normalizer.raw_deltas(deltas)

    def _scored(self, objective: Objective, steps: Transitions) -> ReplayRows:
        rewards = tf.where(steps.valid, objective.reward(steps), 0.0)
        before, after = (
            self._dynamics.normalizer.apply("states", x) for x in (steps.states, steps.following)
        )
        scalars = tf.stack([rewards, tf.cast(objective.ends(steps), tf.float32)], axis=1)
        rows = tf.concat([before, steps.actions, after, scalars], axis=1)
        return ReplayRows(rows, steps.valid, rewards)

    def _trace_score(self, objective: Objective, *real: tf.Tensor) -> ReplayRows:
        return self._scored(objective, Transitions(*real, self._dynamics.predict(*real[:2])))  # type: ignore[call-arg]

    def _trace_episode(
        self,
        objective: Objective,
        horizon: int,
        start: tf.Tensor,
        uniform: tf.Tensor,
        keys: tf.Tensor,
        bounds: tf.Tensor,
    ) -> tuple[tf.Tensor, ...]:
        actors, bounded = self._config.policy_actors, bool(self._config.imagination_bound)

        def advance(carry: Any, key: tf.Tensor) -> tuple[Any, Any]:
            (states, running), noise = carry, Noise(tf.reverse(key, [0]))
            chosen = self._agent.policy(self._dynamics.normalizer.apply("states", states))
            actions = chosen.sample(noise)
            actions = tf.where(uniform, 2 * noise.uniform(actions.shape) - 1, actions)
            prediction, following = self._advance(states, actions, key)
            near = _within(following, bounds)
            counts = running & near if bounded else running
            steps = Transitions(states, actions, following, counts, prediction)
            rows, valid, rewards = self._scored(objective, steps)
            usable = near & tf.math.is_finite(rewards)
            if bounded:
                valid, rewards = valid & usable, tf.where(usable, rewards, 0.0)
            carry = tf.where(valid[:, None], following, states), valid & ~objective.ends(steps)
            return carry, (rows, valid, rewards, running & ~usable, states, actions)

        first = tf.tile(start[None], [actors, 1]), tf.ones([actors], tf.bool)
        blank = tf.nest.map_structure(tf.zeros_like, advance(first, keys[0])[1])
        return tf.scan(lambda last, key: advance(last[0], key), keys, (first, blank))[1]

    def _trace_taps(
        self, states: tf.Tensor, actions: tf.Tensor, key: tf.Tensor, bounds: tf.Tensor
    ) -> list[Taps]:
        taps = Taps()
        with reporting_to(taps):
            _, following = self._advance(states, actions, key)
        taps.require(_SITE, tf.reduce_all(_within(following, bounds)))
        return [taps]


def _within(states: tf.Tensor, bounds: tf.Tensor) -> tf.Tensor:
    """Whether each row is within the bounds. A NaN is not."""
    return tf.reduce_all((states >= bounds[0]) & (states <= bounds[1]), axis=1)


class DeviceReplay:
    """A replay buffer on the device. A batch also holds the first three attributes.

    Attributes:
        alpha: The temperature.
        in_sample: Whether values may rest only on the stored actions.
        largest_reward: The largest magnitude of a reward since the replay was cleared.
        added: The rows since then, overwritten ones included.
    """

    most_updates = 100  # In one call, which no signal can interrupt.

    def __init__(self, capacity: int, spec: Spec, batch_size: int) -> None:
        self._batch_size, self._capacity = batch_size, capacity
        self._columns = [spec.state_size, spec.actions.size, spec.state_size, 1, 1]
        self._rows = tf.Variable(tf.zeros([capacity, sum(self._columns)]), trainable=False)
        self.added, self._size = 0, tf.Variable(0, dtype=tf.int64, trainable=False)
        self.alpha = tf.Variable(0.0, trainable=False)
        self.in_sample = tf.Variable(False, trainable=False)
        self.largest_reward = tf.Variable(0.0, trainable=False)
        self._add = Compiled(self._trace_add)

    def clear(self) -> None:
        self.added = 0
        self._size.assign(0)
        self.largest_reward.assign(0.0)

    def add(self, rows: tf.Tensor, valid: tf.Tensor) -> None:
        """Adds those of `rows` `[..., width]` that are `valid`."""
        [kept] = self._add(rows, valid, np.array(self.added % self._capacity, np.int32))
        self.added += kept.shape[0]
        self._size.assign(min(self.added, self._capacity))

    def draw(self, noise: Noise) -> Tensors:
        size = tf.cast(self._size, tf.int32)
        rows = self._rows.sparse_read(noise.integers([self._batch_size], size))
        states, actions, following, rewards, ends = tf.split(rows, self._columns, axis=1)
        return {
            "states": states,
            "actions": actions,
            "following": following,
            "rewards": rewards[:, 0],
            "ends": ends[:, 0] > 0,
            "alpha": self.alpha.read_value(),
            "in_sample": self.in_sample.read_value(),
            "largest_reward": self.largest_reward.read_value(),
        }

    def _trace_add(self, rows: tf.Tensor, valid: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
        rows = tf.boolean_mask(rows, valid)[-self._capacity :]
        count = tf.shape(rows)[0]
        room = tf.minimum(count, self._capacity - start)
        # By slices. With deterministic kernels, a scatter takes the whole ring through the host.
        self._rows[start : start + room].assign(rows[:room])
        self._rows[: count - room].assign(rows[room:])
        return rows
