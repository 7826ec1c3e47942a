"""Warns that a run will take days or weeks on this processor, and names a quicker command."""

import itertools
import json
import math
import os
import shlex
import time
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from dreamer_tf import registry
from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.engine.loop.method import Method, blank_steps
from dreamer_tf.envs.config import TaskConfig, is_users
from dreamer_tf.envs.spec import MASK, Spec
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.numerics import kernels

_DAY = 24 * 3600
LONG = 2 * _DAY
_SECONDS_PER_BYTE = 5e-9  # Of an update's memory: more than a world model takes on two cores.
_OF_PIXELS = "camera", "render_quality", "observation_keys"
_SIDE = 1536  # Of the matrices whose product is timed.


def is_worth_counting(config: LoopConfig, spec: Spec, updates: int) -> bool:
    """Whether a world model's run may be long. Other agents soon make an update to time."""
    seconds = updates * config.update_memory(spec) * _SECONDS_PER_BYTE
    return config.HAS_WORLD_MODEL and seconds >= LONG


def least_seconds(method: Method, learner: Learner, spec: Spec) -> float:
    """The time of an update's products alone, at the best rate that this processor shows."""
    batch = method.batch_of(lambda *rows: blank_steps(spec, *rows))
    matrix = tf.ones([_SIDE, _SIDE], keras.config.dtype_policy().compute_dtype)
    fastest = min(_seconds(lambda: kernels.matmul(matrix, matrix)) for _ in range(4))
    return multiplications(learner.graph_for(batch)) * fastest / _SIDE**3


def multiplications(graph: tf.Graph) -> int:
    """Counts those of the products and convolutions that the outputs need, outside of loops."""
    pending = [output.op for output in graph.outputs]
    seen, total = set(pending), 0
    while pending:
        inputs = (operation := pending.pop()).inputs
        pending += (new := {tensor.op for tensor in inputs} - seen)
        seen |= new
        if operation.type in ("MatMul", "Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter"):
            left, right, result = (x.shape for x in (inputs[-2], inputs[-1], *operation.outputs))
            if operation.type == "MatMul":
                rows, each = result, left[0 if operation.get_attr("transpose_a") else 1 :][:1]
            elif operation.type == "Conv2D":
                rows, each = result[:-1], right
            else:  # Its last input is the gradient of the convolution's result.
                rows, each = right[:-1], left if operation.type.endswith("Input") else result
            total += (rows + each).num_elements() or 0
    return total


def warning(config: LoopConfig, spec: Spec, given: Mapping[str, Any], time_taken: str) -> str:
    """Words the warning, with a quicker command if there is one.

    Args:
        given: The spaces of all that the environment gives, whether it is learnt from or not.
    """
    line = f"With no GPU, this run will take {time_taken} at the present speed."
    if not config.HAS_WORLD_MODEL or config.dataset or config.is_real_time:
        return line
    line += f" For this task, start with:\n  {_command(config, spec, bool(spec.images))}"
    has_state = any(len(space.shape) < 2 for key, space in given.items() if key != MASK)
    if spec.images and (has_state or config.task.startswith("dmc_")):
        line += "\nThe task offers state as well, from which learning is quicker still:"
        line += f"\n  {_command(config, spec, from_pixels=False)}"
    return line


def in_words(seconds: float) -> str:
    days = seconds / _DAY
    return f"{math.floor(days / 0.7) / 10} weeks" if days >= 14 else f"{math.floor(days)} days"


def _command(config: LoopConfig, spec: Spec, from_pixels: bool) -> str:
    """The quickest agent's command, with the flags that this run gives its task."""
    kind = "discrete" if spec.actions.counts else "continuous"
    if from_pixels and not (spec.actions.continuous and spec.actions.counts):
        kind = "pixels"  # Its agent cannot mix the two.
    fields, values = type(config).model_fields, config.stored()
    usual = {name: fields[name].get_default(call_default_factory=True) for name in fields}
    usual |= config.defaults_for(config.task)
    own = {k: values[k] for k in TaskConfig.model_fields if getattr(config, k) != usual[k]}
    if own.pop("keep_shorter_limit", False):  # That limit was a preset's.
        own.pop("time_limit", None)
    if from_pixels and is_users(config.task):  # A preset would have its own.
        own["action_repeat"] = config.action_repeat
    if from_pixels and any(not x.is_image for k, x in spec.observations.items() if k != MASK):
        own["observation"] = "both"
    elif spec.images and not from_pixels:
        own = {k: v for k, v in own.items() if k not in _OF_PIXELS} | {"observation": "state"}
    stem = f"{config.logdir.resolve()}-{'pixels' if from_pixels else 'state'}"
    names = (f"{stem}{number or ''}" for number in itertools.count())
    own = {"logdir": next(itertools.filterfalse(os.path.exists, names)), "task": config.task} | own
    words = (
        (f"--{name}", value if isinstance(value, str) else json.dumps(value))
        for name, value in own.items()
    )
    return f"dreamer {registry.QUICKEST[kind]} {shlex.join(itertools.chain(*words))}"


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
