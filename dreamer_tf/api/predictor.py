"""`Agent.predict`: what an export computes, in this process and on NumPy arrays."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from dreamer_tf import seeds
from dreamer_tf.api import arrays
from dreamer_tf.deploy.serving import Serving
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.update.program import Compiled
from dreamer_tf.numerics import kernels
from dreamer_tf.numerics.noise import Noise, ZeroNoise


class Predictor:
    """Implements `Agent.predict`. Each call that samples gets new noise."""

    def __init__(self, serving: Serving, seed: int) -> None:
        self._serving, self._compiled = serving, Compiled(self._trace, xla=kernels.on_gpu())
        self._first = serving.policy.initial_state(1).numpy()
        self._keys = (seeds.key(seed, "predict", number) for number in itertools.count())

    def __call__(
        self,
        observation: Any,
        state: Any,
        episode_start: Any,
        deterministic: bool,
        action_masks: Any = None,
    ) -> tuple[Any, np.ndarray | None]:
        inputs, actions = self._serving.inputs, self._serving.actions
        try:
            raw, leading = arrays.observed(observation, action_masks, self._serving, ranks=(0, 1))
        except UsageError:
            match observation:
                case tuple((_, Mapping())) if not any(i.key.startswith("1/") for i in inputs):
                    raise UsageError(
                        "env.reset() returns the observation and info. Write `observation, info = "
                        "env.reset()`, and give predict the observation alone."
                    ) from None
            raise
        raw = raw if leading else [array[None] for array in raw]
        state = self._state(state, episode_start, len(raw[0]))
        keys = [] if deterministic else [next(self._keys)]
        results = self._compiled(raw, state, keys, kind=bool(deterministic))
        vectors, action, following, valid = (result.numpy() for result in results)
        arrays.require_valid(valid, "act", arrays.by_label(inputs, raw) | {"the state": state})
        action = actions.in_units(vectors) if actions.parts else action
        action = action if leading else tf.nest.map_structure(lambda rows: rows[0], action)
        return action, following if following.shape[1] else None

    def _state(self, given: Any, episode_start: Any, rows: int) -> np.ndarray:
        """Returns the state to act from. `given` is `...` if the caller has left it out."""
        first = np.repeat(self._first, rows, axis=0)
        if not first.size:
            return first
        starts = np.ravel(given is None if episode_start is None else episode_start).astype(bool)
        if given is None or given is ...:
            if not starts.all():
                raise UsageError(
                    "This policy remembers earlier steps in its state. Call `action, state = "
                    "agent.predict(observation, state)`, with state=None at each episode's start."
                )
            return first
        given, _ = arrays.checked("The state", given, first.shape[1:], "float32", ranks=(1,))
        if len(given) != rows or len(starts) not in (1, rows):
            raise UsageError(
                f"There are {rows} observations, but {len(given)} states and {len(starts)} entries "
                "of episode_start."
            )
        return np.where(starts[:, None], first, given)

    def _trace(self, raw: list[tf.Tensor], state: tf.Tensor, keys: list[tf.Tensor]) -> Any:
        results = self._serving(raw, state, Noise(keys[0]) if keys else ZeroNoise())
        return results["action"], results["env_action"], results["state"], results["valid"]
