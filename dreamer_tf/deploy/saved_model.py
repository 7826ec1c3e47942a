"""Writes a `Serving` as a SavedModel that needs nothing but TensorFlow."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from dreamer_tf.deploy import converted, folder
from dreamer_tf.deploy.serving import Input, Serving, Signature, WorldModelServing, function_of
from dreamer_tf.errors import NumericalFault, RunError
from dreamer_tf.numerics import kernels
from dreamer_tf.runs.migrations import EXPORT, version_of

# An export is handed on, so it leaves out the settings that may hold a password, a path or a host.
_PRIVATE = re.compile(r"\w*(kwargs|_path|_file|_from)|dataset|relabel|restore|logdir|host_name")


def write(
    serving: Serving,
    directory: Path,
    details: Mapping[str, Any],
    world_model: bool = False,
    formats: Sequence[str] = (),
) -> None:
    """Writes an export, with a file for each of `formats`, and `details` in its description.

    Raises:
        NumericalFault: A weight is not finite. Nothing is written.
    """
    act = Signature(serving)
    inputs, specs, state_size = act.inputs, act.specs, act.state_size
    model = tf.Module()
    model.serving_default = function_of(act, specs)
    model.sample = function_of(act, specs | {"seed": tf.TensorSpec([], tf.int64, "seed")})
    signatures = {"serving_default": model.serving_default, "sample": model.sample}
    if state_size:
        count = {"batch_size": tf.TensorSpec([], tf.int32, "batch_size")}
        first = serving.policy.initial_state
        model.initial_state = function_of(lambda given: first(given["batch_size"]), count)
        signatures["initial_state"] = function_of(
            lambda given: {"state": first(given["batch_size"])}, count
        )
    if world_model:
        signatures |= _world_model(served := WorldModelServing(serving), inputs)
        model.observe, model.imagine = signatures["observe"], signatures["imagine"]
        details = {**details, "latent_size": served.latents.shape[1]}
    used = (function.get_concrete_function().variables for function in signatures.values())
    model.weights = list({id(weight): weight for some in used for weight in some}.values())
    for weight in model.weights:
        if not np.isfinite(weight.numpy()).all():
            raise NumericalFault(f"Refused to export: the weight {weight.name} is not finite.")

    actions, files = serving.actions, {k: folder.FILES[k] for k in formats if k in folder.FILES}
    description = {
        "version": version_of(EXPORT),
        "inputs": {
            name: {"key": i.key, "shape": i.spec.shape, "dtype": i.spec.dtype}
            for name, i in inputs.items()
        },
        "state_size": state_size,
        "action_size": actions.size,
        "action_space": {k: v for k, v in dataclasses.asdict(actions).items() if v or k != "parts"},
        "action_outputs": {name: part.path for name, part in act.parts.items()},
        "files": list(files.values()),
        "chosen": False,
        **_shareable(details),
    }
    with folder.replacing(directory) as new:
        try:
            tf.saved_model.save(model, str(new), signatures)
        except tf.errors.OpError as error:
            raise RunError(f"Cannot write {directory}: {error.message.splitlines()[0]}") from None
        for kind in files:
            converted.write(serving, kind, new)
        text = json.dumps(description, indent=2, default=repr)
        (new / folder.DESCRIPTION).write_text(text + "\n", encoding="utf-8")


def _shareable(details: Mapping[str, Any]) -> dict[str, Any]:
    public = {key: x for key, x in details.items() if not _PRIVATE.fullmatch(key)}
    return {key: _shareable(x) if isinstance(x, Mapping) else x for key, x in public.items()}


def _world_model(served: WorldModelServing, inputs: Mapping[str, Input]) -> dict[str, Any]:
    """Builds the signatures `observe` and `imagine`."""
    names = {f"decoded/{i.field}": name for name, i in inputs.items()}

    @kernels.portable()
    def observe(given: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        start = tf.zeros([tf.shape(given["actions"])[0], served.latents.shape[1]])
        return served.observe([given[name] for name in inputs], given["actions"], start)

    @kernels.portable()
    def imagine(given: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        results = served.imagine(given["start"], given["actions"], given["horizon"], decode=True)
        return {names.get(key, key): values for key, values in results.items()}

    pairs = zip(inputs, served.observations, strict=True)
    seen = {name: tf.TensorSpec.from_spec(spec, name) for name, spec in pairs}
    actions, horizon = served.actions, tf.TensorSpec([], tf.int32, "horizon")
    return {
        "observe": function_of(observe, seen | {"actions": actions}),
        "imagine": function_of(
            imagine, {"start": served.latents, "actions": actions, "horizon": horizon}
        ),
    }
