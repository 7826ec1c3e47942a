"""A world model between raw sequences and the environment's units, with a check on each row."""

from collections.abc import Sequence

import tensorflow as tf

from dreamer_tf.deploy.serving import RowFlags, Serving
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.update.watched import reporting_to
from dreamer_tf.numerics.layers import swap_batch_and_time
from dreamer_tf.numerics.noise import Noise, ZeroNoise


class WorldModelServing:
    """Serves `Dynamics` on sequences of any batch size and length. Without a `seed`, noise is zero.

    Attributes:
        observations, actions, latents: The specs of their arguments.
    """

    def __init__(self, serving: Serving) -> None:
        if not serving.dynamics:
            raise UsageError("This agent has no world model.")
        self._serving, self._dynamics, actions = serving, serving.dynamics, serving.actions
        specs = (i.spec for i in serving.inputs)
        self.observations = [tf.TensorSpec([None, None, *s.shape], s.dtype) for s in specs]
        self.actions = tf.TensorSpec([None, None, *actions.shape], actions.dtype, "actions")
        self.latents = tf.TensorSpec([None, serving.dynamics.latent_size], tf.float32, "start")

    def observe(
        self,
        raw: Sequence[tf.Tensor],
        actions: tf.Tensor,
        start: tf.Tensor,
        seed: tf.Tensor | None = None,
    ) -> dict[str, tf.Tensor]:
        """Returns the last row's `latent`, and `valid`. No action leads away from a zero start."""
        is_first = tf.reduce_all(start == 0, axis=1, keepdims=True)

        def advance(t: tf.Tensor, latents: tf.Tensor, valid: tf.Tensor) -> list[tf.Tensor]:
            checks, action = RowFlags(), self._serving.from_environment(actions[:, t])
            action = tf.where(is_first & (t == 0), 0.0, action)
            observation = self._serving.prepared([rows[:, t] for rows in raw], checks)
            checks.note([action, latents])
            with reporting_to(checks):
                after = self._dynamics.filter(latents, action, observation, _noise(seed, t))
            return [t + 1, _like(after, latents), _like(valid & checks.valid(), valid)]

        first = [tf.constant(0), start, tf.ones_like(is_first[:, 0])]
        _, latents, valid = tf.while_loop(lambda t, *_: t < tf.shape(actions)[1], advance, first)
        return {"latent": latents, "valid": valid}

    def imagine(
        self,
        start: tf.Tensor,
        actions: tf.Tensor,
        horizon: tf.Tensor,
        seed: tf.Tensor | None = None,
        decode: bool = False,
    ) -> dict[str, tf.Tensor]:
        """Follows `actions` as far as they go, and then the policy. Results are `[B, H, ...]`.

        Args:
            decode: Whether to add the observations, by their fields after `decoded/`.
        """
        serving, dynamics = self._serving, self._dynamics

        def chosen(latents: tf.Tensor, noise: Noise) -> tf.Tensor:
            with reporting_to(checks := RowFlags()):
                action = dynamics.choose(latents, noise)
            return tf.where(checks.valid()[:, None], action, float("nan"))

        def advance(t: tf.Tensor, latents: tf.Tensor, rows: tf.TensorArray) -> list[tf.Tensor]:
            noise = _noise(seed, t)
            action = tf.cond(
                t < tf.shape(actions)[1],
                lambda: serving.from_environment(actions[:, t]),
                lambda: chosen(latents, noise),
            )
            after = _like(dynamics.advance(latents, action, noise), latents)
            return [t + 1, after, rows.write(t, tf.concat([after, action], axis=1))]

        sizes, checks = [dynamics.latent_size, serving.actions.size], RowFlags()
        first = [tf.constant(0), start, tf.TensorArray(tf.float32, horizon)]
        history = tf.while_loop(lambda t, *_: t < horizon, advance, first)[-1].stack()
        rows = tf.reshape(swap_batch_and_time(history), [-1, sum(sizes)])
        latents, taken = tf.split(rows, sizes, axis=1)
        with reporting_to(checks):
            results = dynamics.outcomes(latents) | {"latent": latents}
            if decode:
                results |= {f"decoded/{k}": x for k, x in dynamics.decode(latents).items()}
        checks.note([taken, *(x for x in results.values() if x.dtype.is_floating)])
        results |= {"action": serving.for_environment(taken), "valid": checks.valid()}
        results = {k: tf.reshape(x, [-1, horizon, *x.shape[1:]]) for k, x in results.items()}
        is_sound = tf.reduce_all(tf.math.is_finite(start), axis=1)
        return results | {"valid": is_sound & tf.reduce_all(results["valid"], axis=1)}


def _noise(seed: tf.Tensor | None, t: tf.Tensor) -> Noise:
    """The noise of step `t`. It counts its draws in the low bits of its key's second half."""
    return ZeroNoise() if seed is None else Noise(tf.stack([seed, tf.cast(t, tf.int64) * 2**32]))


def _like(values: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(values, other.shape)
