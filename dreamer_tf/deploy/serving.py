"""A policy and its world model in the environment's own units, with a check on each row."""

import dataclasses
import inspect
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from dreamer_tf.envs.actions import ActionPart, Actions
from dreamer_tf.envs.spec import MASK, ObservationSpec
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.update.acting import Policy
from dreamer_tf.guard.update.checks import Checks, Site
from dreamer_tf.guard.update.watched import reporting_to
from dreamer_tf.numerics import kernels
from dreamer_tf.numerics.distributions import one_hot_argmax
from dreamer_tf.numerics.layers import swap_batch_and_time
from dreamer_tf.numerics.noise import Noise, ZeroNoise
from dreamer_tf.replay.bounds import Limit


@dataclasses.dataclass(frozen=True)
class Input:
    """One observation, as the environment gives it.

    Attributes:
        field: The policy's name for it.
        prepare: Converts a raw batch to what the policy reads. By default, `spec` does.
    """

    key: str
    field: str
    spec: ObservationSpec
    prepare: Callable[[tf.Tensor], tf.Tensor] | None = None

    def are_categories(self, raw: tf.Tensor) -> tf.Tensor:
        """Whether each row's entries are valid categories. Others would be encoded as zeros."""
        values = tf.reshape(tf.cast(raw, tf.int64), [-1, len(self.spec.counts)])
        stops = np.add(self.spec.starts, self.spec.counts)
        return tf.reduce_all((values >= self.spec.starts) & (values < stops), axis=1)


class Dynamics(Protocol):
    """A world model, one step at a time. Latents are float32 `[N, latent_size]`; 0 at a start."""

    latent_size: int
    mask_size: int  # 0 without masks.

    def filter(
        self,
        latents: tf.Tensor,
        actions: tf.Tensor,
        observation: Mapping[str, tf.Tensor],
        noise: Noise,
    ) -> tf.Tensor:
        """Returns the latents after `actions`, given the prepared observation that followed."""

    def advance(self, latents: tf.Tensor, actions: tf.Tensor, noise: Noise) -> tf.Tensor:
        """Predicts the latents after `actions`, without an observation."""

    def allowed(self, latents: tf.Tensor, observed: tf.Tensor | None = None) -> tf.Tensor | None:
        """Returns the `observed` or else the predicted mask, never empty; None without masks."""

    def choose(self, latents: tf.Tensor, mask: tf.Tensor | None, noise: Noise) -> tf.Tensor:
        """Samples the actor's actions."""

    def outcomes(self, latents: tf.Tensor) -> dict[str, tf.Tensor]:
        """Predicts `reward`, `continue` and `value`, each `[N]`."""

    def decode(self, latents: tf.Tensor) -> dict[str, tf.Tensor]:
        """Reconstructs the prepared observations, by field."""


class Deterministic:
    """A `Policy` that acts as `policy` does with all noise at zero."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.inputs, self.initial_state = policy.inputs, policy.initial_state

    def __call__(
        self, observation: Mapping[str, tf.Tensor], state: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return self._policy(observation, state, ZeroNoise())


@dataclasses.dataclass(frozen=True)
class Serving:
    """What an export computes: a policy from raw observations to the environment's actions.

    Attributes:
        rescaled: Whether [-1, 1] maps to the action's bounds. Otherwise it is only clipped to them.
        widest: The type in which actions are rescaled.
        limits: The run's outlier bounds, by field.
        mask_key: The key of the input that is the action mask, if there is one.
        needs_mask: Whether `predict` refuses to act without it. Otherwise it then allows all.
    """

    policy: Policy
    inputs: Sequence[Input]
    actions: Actions
    rescaled: bool = True
    dynamics: Dynamics | None = None
    widest: tf.DType = tf.float64
    limits: Mapping[str, Limit] = dataclasses.field(default_factory=dict)
    mask_key: str = MASK
    needs_mask: bool = True

    @property
    def mask(self) -> Input | None:
        """The input that says which choices are allowed."""
        masks = (i for i in self.inputs if i.key == self.mask_key)
        return next(masks, None) if self.actions.counts else None

    def __call__(
        self, raw: Sequence[tf.Tensor], state: tf.Tensor, noise: Noise
    ) -> dict[str, tf.Tensor]:
        """Acts on `raw` observations, which follow the order of `inputs`."""
        checks = RowFlags()
        checks.note(state)
        observation = self.prepared(raw, checks)
        with reporting_to(checks):
            action, following = self.policy(observation, state, noise)
        checks.note([action, following])

        safe, counts = np.zeros(self.actions.size, np.float32), self.actions.counts
        safe[np.cumsum([self.actions.continuous, *counts])[:-1]] = 1
        if mask := self.mask:
            is_allowed = observation[mask.field] > 0
            chosen = one_hot_argmax(action[:, self.actions.continuous :], counts)
            # An empty mask fails this too, since something is always chosen.
            checks.rows.append(tf.reduce_all(is_allowed | (chosen < 1), axis=1))
            first = one_hot_argmax(tf.cast(is_allowed, tf.float32), counts)
            safe = tf.pad(first, [[0, 0], [self.actions.continuous, 0]])
        valid = checks.valid()
        action = tf.where(valid[:, None], action, safe)
        if self.rescaled:
            action = tf.clip_by_value(action, -1, 1)
        return {
            "action": action,
            "env_action": self.for_environment(action),
            "valid": valid,
            "state": tf.where(valid[:, None], following, state),
        }

    def prepared(self, raw: Sequence[tf.Tensor], checks: "RowFlags") -> dict[str, tf.Tensor]:
        """Prepares observations, and checks them before clipping or resizing can hide anything."""
        checks.note([tf.cast(x, tf.float32) for x in raw if x.dtype.is_floating])
        pairs = list(zip(self.inputs, raw, strict=True))
        checks.rows += [i.are_categories(x) for i, x in pairs if i.spec.counts]
        xp = tf.experimental.numpy
        given = {i.field: i.prepare(x) if i.prepare else i.spec.prepared(x, xp) for i, x in pairs}
        bounded = given.keys() & self.limits.keys()
        return given | {k: self.limits[k](given[k], xp) for k in bounded}

    def from_environment(self, values: tf.Tensor) -> tf.Tensor:
        """Inverts `for_environment`. Values that are no valid action become NaN."""
        centre, radius, *_ = self.actions.scaling()
        values = tf.cast(tf.reshape(values, [-1, len(centre)]), tf.float64)
        columns, counts = (values - centre) / np.where(radius, radius, 1), self.actions.counts
        plain, chosen = tf.split(columns, [self.actions.continuous, len(counts)], axis=1)
        clipped = tf.cast(tf.clip_by_value(plain, -1, 1), tf.float32)
        plain = tf.where(tf.math.is_finite(plain), clipped, np.nan)
        return tf.concat([plain, one_hots(chosen, counts)], axis=1) if counts else plain

    def for_environment(self, action: tf.Tensor) -> tf.Tensor:
        """Maps vectors `[N, A]` to the environment's actions, as `Actions.columns` does."""
        actions = self.actions
        centre, radius, low, high = actions.scaling()
        columns = [action]
        if actions.counts:
            plain, *branches = tf.split(action, [actions.continuous, *actions.counts], axis=1)
            columns = [plain, tf.stack([tf.argmax(each, axis=1) for each in branches], axis=1)]
        values = tf.concat([tf.cast(part, self.widest) for part in columns], axis=1)
        if self.rescaled or actions.counts:
            values = values * radius + centre
        return _as_array(tf.minimum(tf.maximum(values, low), high), actions)


def _as_array(columns: tf.Tensor, like: Actions | ActionPart) -> tf.Tensor:
    values = columns if like.dtype.startswith("float") else tf.round(columns)
    return tf.reshape(tf.cast(values, like.dtype), [-1, *like.shape])


def one_hots(indices: tf.Tensor, counts: Sequence[int]) -> tf.Tensor:
    """Encodes `[N, parts]` as `[N, sum(counts)]`. An index out of range becomes NaNs."""
    parts = []
    for column, count in zip(tf.unstack(indices, len(counts), axis=1), counts, strict=True):
        is_chosen = tf.cast(column[:, None], tf.float32) == np.arange(count, dtype=np.float32)
        is_known = tf.reduce_any(is_chosen, axis=1, keepdims=True)
        parts.append(tf.where(is_known, tf.cast(is_chosen, tf.float32), np.nan))
    return tf.concat(parts, axis=1)


class RowFlags(Checks):
    """Notes which rows of each module's output are finite: a tanh or an argmax would hide it."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[tf.Tensor] = []

    def require_finite(self, site: Site, values: Any) -> None:
        self.note(values)

    def valid(self) -> tf.Tensor:
        return tf.reduce_all(tf.stack(self.rows), axis=0)

    def note(self, values: Any) -> None:
        for tensor in tf.nest.flatten(values):
            if 0 not in tensor.shape[1:]:
                # A comparison, since converters would turn `is_finite` into arithmetic.
                flags, axes = tf.abs(tensor) <= tensor.dtype.max, list(range(1, tensor.shape.rank))
                self.rows.append(tf.reduce_all(flags, axis=axes) if axes else flags)


class Signature:
    """A `Serving` as a function of the named tensors of `specs`. With a `seed`, it samples.

    Attributes:
        inputs: The observations, by their tensors' names.
        parts: Likewise, the arrays of a `Dict` or `Tuple` action.
    """

    def __init__(self, serving: Serving) -> None:
        self.serving, parts = serving, serving.actions.parts
        names = _names("obs", [i.key for i in serving.inputs])
        self.inputs = dict(zip(names, serving.inputs, strict=True))
        names = _names("env_action", ["/".join(map(str, part.path)) for part in parts])
        self.parts = dict(zip(names, parts, strict=True))
        self.state_size = serving.policy.initial_state(1).shape[1]
        forms = {name: (i.spec.shape, i.spec.dtype) for name, i in self.inputs.items()}
        forms |= {"state": ((self.state_size,), "float32")} if self.state_size else {}
        self.specs = {
            k: tf.TensorSpec([None, *shape], dtype, k) for k, (shape, dtype) in forms.items()
        }

    def __call__(self, given: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        raw = [given[name] for name in self.inputs]
        state = given["state"] if self.state_size else tf.zeros([tf.shape(raw[0])[0], 0])
        # A `Noise` counts its draws in the key's second half.
        noise = Noise(tf.stack([given["seed"], 0])) if "seed" in given else ZeroNoise()
        with kernels.portable():
            results = self.serving(raw, state, noise)
        for name, part in self.parts.items():
            results[name] = _as_array(results["env_action"][:, part.columns], part)
        return {name: x for name, x in results.items() if self.state_size or name != "state"}


def _names(prefix: str, keys: Sequence[str]) -> list[str]:
    """Names each key `<prefix>_<key>`, with `_` for odd characters and a number for a clash."""
    stems, names = [re.sub(r"\W", "_", key, flags=re.ASCII) for key in keys], [""] * len(keys)
    for index in sorted(range(len(keys)), key=lambda index: stems[index] != keys[index]):
        suffixes = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
        candidates = (f"{prefix}_{stems[index]}{suffix}" for suffix in suffixes)
        names[index] = next(name for name in candidates if name not in names)
    return names


def function_of(
    body: Callable[[dict[str, tf.Tensor]], Any], specs: Mapping[str, tf.TensorSpec]
) -> Any:
    """Returns a `tf.function` with one named parameter for each of `specs`."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in specs])

    def function(*args: tf.Tensor, **kwargs: tf.Tensor) -> Any:
        return body(signature.bind(*args, **kwargs).arguments)

    function.__signature__ = signature  # type: ignore[attr-defined]
    return tf.function(function, input_signature=list(specs.values()), autograph=False)


class WorldModelServing:
    """Serves `Dynamics` on sequences of any batch size and length. Without a `seed`, noise is zero.

    A latent here ends with its mask, if there is one. So the first imagined action obeys the mask
    that was last observed, and the others the predicted ones.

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
        size = serving.dynamics.latent_size + serving.dynamics.mask_size
        self.latents = tf.TensorSpec([None, size], tf.float32, "start")

    def observe(
        self,
        raw: Sequence[tf.Tensor],
        actions: tf.Tensor,
        start: tf.Tensor,
        seed: tf.Tensor | None = None,
    ) -> dict[str, tf.Tensor]:
        """Returns the last `latent`, and `valid`. After a zero start, the first action is zero."""
        is_first = tf.reduce_all(start == 0, axis=1, keepdims=True)

        def advance(t: tf.Tensor, latents: tf.Tensor, valid: tf.Tensor) -> list[tf.Tensor]:
            checks, action = RowFlags(), self._serving.from_environment(actions[:, t])
            action = tf.where(is_first & (t == 0), 0.0, action)
            observation = self._serving.prepared([rows[:, t] for rows in raw], checks)
            checks.note([action, latents])
            with reporting_to(checks):
                features = self._split(latents)[0]
                after = self._dynamics.filter(features, action, observation, _noise(seed, t))
                after = self._with_mask(after, observation.get(MASK))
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
                action = dynamics.choose(*self._split(latents), noise)
            return tf.where(checks.valid()[:, None], action, float("nan"))

        def advance(t: tf.Tensor, latents: tf.Tensor, rows: tf.TensorArray) -> list[tf.Tensor]:
            noise = _noise(seed, t)
            action = tf.cond(
                t < tf.shape(actions)[1],
                lambda: serving.from_environment(actions[:, t]),
                lambda: chosen(latents, noise),
            )
            after = dynamics.advance(self._split(latents)[0], action, noise)
            after = _like(self._with_mask(after), latents)
            return [t + 1, after, rows.write(t, tf.concat([after, action], axis=1))]

        sizes, checks = [self.latents.shape[1], serving.actions.size], RowFlags()
        first = [tf.constant(0), start, tf.TensorArray(tf.float32, horizon)]
        history = tf.while_loop(lambda t, *_: t < horizon, advance, first)[-1].stack()
        rows = tf.reshape(swap_batch_and_time(history), [-1, sum(sizes)])
        latents, taken = tf.split(rows, sizes, axis=1)
        with reporting_to(checks):
            features, mask = self._split(latents)
            # The loop's masks come out again, but this time the head's output is checked.
            masks = {MASK: dynamics.allowed(features, mask)} if dynamics.mask_size else {}
            results: dict[str, Any] = dynamics.outcomes(features) | masks | {"latent": latents}
            if decode:
                decoded = dynamics.decode(features) | masks
                results |= {f"decoded/{name}": x for name, x in decoded.items()}
        checks.note([taken, *(x for x in results.values() if x.dtype.is_floating)])
        results |= {"action": serving.for_environment(taken), "valid": checks.valid()}
        results = {k: tf.reshape(x, [-1, horizon, *x.shape[1:]]) for k, x in results.items()}
        is_sound = tf.reduce_all(tf.math.is_finite(start), axis=1)
        return results | {"valid": is_sound & tf.reduce_all(results["valid"], axis=1)}

    def _with_mask(self, features: tf.Tensor, observed: tf.Tensor | None = None) -> tf.Tensor:
        mask = self._dynamics.allowed(features, observed)
        return features if mask is None else tf.concat([features, mask], axis=1)

    def _split(self, latents: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        """The inverse of `_with_mask`."""
        size = self._dynamics.latent_size
        return latents[:, :size], latents[:, size:] if self._dynamics.mask_size else None


def _noise(seed: tf.Tensor | None, t: tf.Tensor) -> Noise:
    """Returns the noise of step `t`. A `Noise` counts its draws in the key's low bits."""
    return ZeroNoise() if seed is None else Noise(tf.stack([seed, tf.cast(t, tf.int64) * 2**32]))


def _like(values: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(values, other.shape)
