"""Writes a `Serving` as an ONNX or LiteRT file, and checks that file against it."""

import contextlib
import dataclasses
import io
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from dreamer_tf.deploy.folder import FILES
from dreamer_tf.deploy.serving import Input, Serving, Signature, function_of
from dreamer_tf.errors import RunError
from dreamer_tf.numerics import runtime

Arrays = dict[str, np.ndarray]
Runner = Callable[[Arrays], Mapping[str, np.ndarray]]

_OPSET = 17
_TOLERANCE = 1e-4  # Rounding stays near 1e-6, and a wrong operator gives far more.
_STEPS = 3


def write(serving: Serving, kind: str, directory: Path) -> None:
    """Writes the file of that `kind`. Raises a `RunError` if that fails or its results differ."""
    reference = Signature(serving)
    signature = Signature(_in_float32(serving)) if kind == "litert" else reference
    function = function_of(lambda given: _renamed(signature(given)), signature.specs)
    try:
        with runtime.quiet_stderr(), contextlib.redirect_stdout(io.StringIO()):
            content, run = {"onnx": _onnx, "litert": _litert}[kind](function, signature)
            flaw = _difference(run, reference, signature.specs)
    except Exception as error:
        reason = " ".join(str(error).split())
        raise RunError(f"Cannot convert this policy to {kind}: {reason:.400}") from error
    if flaw:
        raise RunError(f"Refused to export to {kind}, since {flaw}.")
    (directory / FILES[kind]).write_bytes(content)


def _renamed(results: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """Calls the new state `next_state`, since ONNX lets no input and output share a name."""
    return {"next_state" if name == "state" else name: x for name, x in results.items()}


def _in_float32(serving: Serving) -> Serving:
    """Replaces float64 by float32 in `serving`, since LiteRT has no float64."""

    def narrow(part: Any) -> Any:
        return dataclasses.replace(part, dtype=part.dtype.replace("float64", "float32"))

    inputs = [dataclasses.replace(i, spec=narrow(i.spec)) for i in serving.inputs]
    parts = tuple(map(narrow, serving.actions.parts))
    actions = dataclasses.replace(narrow(serving.actions), parts=parts)
    return dataclasses.replace(serving, inputs=inputs, actions=actions, widest=tf.float32)


def _onnx(function: Any, signature: Signature) -> tuple[bytes, Runner]:
    import onnxruntime
    import tf2onnx

    def select(graph: Any, node: Any, *_: Any) -> None:
        node.type = "Where"  # tf2onnx would multiply, and NaN × 0 is NaN.

    def log1p(graph: Any, node: Any, *_: Any) -> None:
        one = graph.make_const(f"{node.name}_one", np.float32(1)).output[0]
        node.type = "Log"
        graph.replace_inputs(node, graph.make_node("Add", [node.input[0], one]).output)

    def erfc(graph: Any, node: Any, *_: Any) -> None:
        one = graph.make_const(f"{node.name}_one", np.float32(1)).output[0]
        node.type = "Sub"
        graph.replace_inputs(node, [one, *graph.make_node("Erf", node.input[:1]).output])

    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    handlers: dict[str, Any] = {"SelectV2": (select, []), "Log1p": (log1p, []), "Erfc": (erfc, [])}
    specs = list(signature.specs.values())
    model, _ = tf2onnx.convert.from_function(function, specs, _OPSET, custom_op_handlers=handlers)
    # With any handler, it also declares a domain of its own, which no operator here is from.
    standard = [opset for opset in model.opset_import if not opset.domain]
    del model.opset_import[:]
    model.opset_import.extend(standard)
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return content, lambda given: dict(zip(names, session.run(names, given), strict=True))


def _litert(function: Any, signature: Signature) -> tuple[bytes, Runner]:
    from ai_edge_litert.interpreter import Interpreter

    graph, owner = function.get_concrete_function(), tf.Module()
    owner.weights = list(graph.variables)
    content = tf.lite.TFLiteConverter.from_concrete_functions([graph], owner).convert()
    run = Interpreter(model_content=content).get_signature_runner("serving_default")
    return content, lambda given: run(**given)


def _difference(
    run: Runner, reference: Signature, specs: Mapping[str, tf.TensorSpec]
) -> str | None:
    """Compares a few steps on random observations, then with a NaN in each input in turn."""
    rng, expect = np.random.default_rng(0), function_of(reference, reference.specs)
    given: Arrays = {}
    if "state" in specs:
        given["state"] = reference.serving.policy.initial_state(2).numpy()
    floats = [name for name, spec in specs.items() if spec.dtype.is_floating]
    for spoiled in (*[None] * _STEPS, *floats):
        given |= {name: _example(i, reference.serving, rng) for name, i in reference.inputs.items()}
        fed = {name: values.copy() for name, values in given.items()}
        if spoiled:
            fed[spoiled].flat[0] = np.nan
        expected = _renamed(expect(**fed))
        if not (spoiled or np.all(expected["valid"])):
            return "the agent's own result is not finite on random observations"
        actual = run({name: x.astype(specs[name].dtype.name) for name, x in fed.items()})
        for name, values in expected.items():
            ours, theirs = (np.asarray(x, float) for x in (actual[name], values))
            if not np.allclose(ours, theirs, _TOLERANCE, _TOLERANCE, equal_nan=True):
                case = f" with a NaN in {spoiled}" if spoiled else ""
                return f"its {name} differs from the agent's{case}"
        if "state" in given and not spoiled:
            given["state"] = expected["next_state"].numpy()
    return None


def _example(given: Input, serving: Serving, rng: np.random.Generator) -> np.ndarray:
    """Returns two random observations that the environment could have given."""
    spec, actions = given.spec, serving.actions
    if given is serving.mask:  # Each branch allows one choice or two.
        values = np.maximum(actions.random(2, rng), actions.random(2, rng))[:, actions.continuous :]
    elif spec.counts:
        values = spec.starts + np.stack([rng.choice(count, 2) for count in spec.counts], axis=1)
    else:
        values = rng.random((2, *spec.shape)) * (1 if spec.dtype.startswith("float") else 127)
    return values.reshape(2, *spec.shape).astype(spec.dtype)
