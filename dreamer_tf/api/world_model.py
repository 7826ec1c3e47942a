"""An agent's world model, on NumPy arrays in the environment's own units."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf import seeds
from dreamer_tf.api import arrays
from dreamer_tf.deploy.serving import Serving, WorldModelServing
from dreamer_tf.errors import UsageError


class Graphs:
    """The graphs of one world model. Each is traced at its first use, and takes any shapes."""

    def __init__(self, serving: Serving) -> None:
        self.serving, self.model = serving, WorldModelServing(serving)
        self._traced: dict[tuple[Any, ...], Any] = {}

    def __call__(
        self, name: str, arguments: list[Any], seed: int | None, **options: bool
    ) -> dict[str, np.ndarray]:
        """Calls the method of `WorldModelServing` that has this `name`."""
        model, kind = self.model, (name, seed is None, *options.values())
        if kind not in self._traced:
            specs = {
                "observe": [model.observations, model.actions, model.latents],
                "imagine": [model.latents, model.actions, tf.TensorSpec([], tf.int32)],
            }[name] + ([] if seed is None else [tf.TensorSpec([], tf.int64)])
            method = functools.partial(getattr(model, name), **options)
            function = tf.function(lambda *given: method(*given), autograph=False)
            self._traced[kind] = function.get_concrete_function(*specs)
        key = [] if seed is None else [seeds.key(seed, name)[0]]
        results = self._traced[kind](*tf.nest.map_structure(tf.constant, [*arguments, *key]))
        return {key: values.numpy() for key, values in results.items()}


class WorldModel:
    """An agent's world model, always with its current weights. A latent state is a float32 vector.

    Without a `seed`, results are deterministic. With one, states and actions are sampled.
    """

    def __init__(
        self,
        using: Callable[[], contextlib.AbstractContextManager[Graphs]],
        models: Callable[[], Mapping[str, keras.Model]],
    ) -> None:
        self._using, self._models = using, models

    @property
    def models(self) -> Mapping[str, keras.Model]:
        """The agent's Keras models by name, such as `rssm` and `reward`."""
        return self._models()

    def observe(
        self,
        observations: Any,
        actions: Any,
        start: Any = None,
        *,
        action_masks: Any = None,
        seed: int | None = None,
    ) -> np.ndarray:
        """Filters sequences `[B, T, ...]`, and returns the latent states `[B, F]` at their end.

        Args:
            actions: `actions[:, t]` led to `observations[:, t]`. Without `start`, the first is not
                read.
            start: What an earlier call has returned, if these sequences follow its own.
            action_masks: `[B, T, choices]`, if the environment gives them beside its observations.
        """
        with self._using() as graphs:
            inputs = graphs.serving.inputs
            raw, leading = arrays.observed(observations, action_masks, graphs.serving, ranks=(2,))
            actions = arrays.columns_of(actions, graphs.serving.actions)
            if start is None:
                start = np.zeros((leading[0], graphs.model.latents.shape[1]))
            start = _latents(start, graphs)
            if actions.shape[:2] != leading or len(start) != leading[0]:
                raise UsageError(
                    f"The observations are {list(leading)} in batch and time, but the actions "
                    f"{list(actions.shape[:2])}, and start has {len(start)} rows."
                )
            results = graphs("observe", [raw, actions, start], seed)
        given = arrays.by_label(inputs, raw) | {"an action": actions, "start": start}
        arrays.require_valid(results["valid"], "observe", given)
        return results["latent"]

    def imagine(
        self,
        start: Any,
        actions: Any = None,
        horizon: int | None = None,
        *,
        decode: bool = False,
        seed: int | None = None,
    ) -> dict[str, Any]:
        """Predicts the `horizon` steps that follow the latent states `start` `[B, F]`.

        Args:
            start: A single row serves all rows of `actions`.
            actions: `[B, H, ...]`. Where they end, or without them, the policy acts.
            horizon: Unset: as many steps as there are actions, or else 15.

        Returns:
            `reward`, `continue` and `value` as `[B, H]`, with `latent` and `action`. Row t holds
            what action t led to. With `decode`, `observation` holds each key's `[B, H, ...]`. With
            a mask, `action_mask` holds the predicted one.
        """
        with self._using() as graphs:
            start, space = _latents(start, graphs), graphs.serving.actions
            if actions is None:
                actions = np.zeros((len(start), 0, *space.shape), space.dtype)
            else:
                actions = arrays.columns_of(actions, space)
            if len(start) not in (1, len(actions)):
                raise UsageError(f"start has {len(start)} rows, but the actions {len(actions)}.")
            start = np.repeat(start, len(actions) // len(start), axis=0)
            horizon = actions.shape[1] or 15 if horizon is None else horizon
            if not isinstance(horizon, int | np.integer) or horizon < 1:
                raise UsageError(f"horizon cannot be {horizon!r}: it should be 1 or more.")
            arguments = [start, actions, np.int32(horizon)]
            results: dict[str, Any] = graphs("imagine", arguments, seed, decode=bool(decode))
            if decode:
                inputs = graphs.serving.inputs
                results["observation"] = {i.key: results.pop(f"decoded/{i.field}") for i in inputs}
        given = {"start": start, "an action": actions}
        arrays.require_valid(results.pop("valid"), "imagine", given)
        if space.parts:
            nested = space.in_units(space.as_vectors(results["action"]))
            results["action"] = tf.nest.map_structure(
                lambda rows: rows.reshape(-1, horizon, *rows.shape[1:]), nested
            )
        return results


def _latents(given: Any, graphs: Graphs) -> np.ndarray:
    return arrays.checked("start", given, graphs.model.latents.shape[1:], "float32", (1,))[0]
