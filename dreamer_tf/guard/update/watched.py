"""Networks that report what goes in and out of them.

Checking only losses is not enough: a tanh, ReLU or argmax downstream can hide an infinity.
"""

import collections
import contextvars
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import keras

from dreamer_tf.guard.update.checks import Block, Checks, Site
from dreamer_tf.numerics.runtime import scoped

_SEED_STATE = "seed_generator_state"  # Keras' name for that of every generator.
_Method = TypeVar("_Method", bound=Callable[..., Any])
_active: contextvars.ContextVar[Checks | None] = contextvars.ContextVar("checks", default=None)
_learning = contextvars.ContextVar("learning", default=False)


def reporting_to(checks: Checks | None) -> Block:
    """Makes every `Watched` network report to `checks`, within the block and its thread."""
    return scoped(_active, checks)


def learning() -> Block:
    """Marks the block in which an update is traced."""
    return scoped(_learning, True)


def is_learning() -> bool:
    """Whether an update is being traced. A network that policies share uses it as `training`."""
    return _learning.get()


def watch(method: _Method) -> _Method:
    """Makes a method of a `Watched` network report its positional arguments and its result.

    Whatever it calls counts as part of it, so it may hold a TensorFlow loop.
    """

    @functools.wraps(method)
    def reporting(self: "Watched", *args: Any, **kwargs: Any) -> Any:
        checks = _active.get()
        if checks is None:
            return method(self, *args, **kwargs)
        with reporting_to(None):
            outputs = method(self, *checks.entering(self.name, args), **kwargs)
        return checks.leaving(Site(self.name, "output", f"the output of {self.name}"), outputs)

    return cast(_Method, reporting)


class Watched(keras.Model):
    """A Keras model that reports under its `name`.

    Its inputs keep their dtype. The layers inside cast them as they need.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name=name, autocast=False)

    def build(self, input_shape: Any) -> None:
        """Leaves the layers to the first call. Keras would trace a call of its own before that."""

    @watch
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs)


def present(*modules: Watched | None) -> list[Watched]:
    """Returns the modules that are not None."""
    return [module for module in modules if module]


def widen(modules: Sequence[Watched]) -> None:
    """Makes every float16 layer compute in float32, in graphs that are traced from now on."""
    for module in modules:
        for layer in module._flatten_layers():
            if layer.compute_dtype == "float16":
                layer.dtype_policy = "float32"


def weights_of(modules: Sequence[Watched]) -> dict[str, keras.Variable]:
    """Returns every weight and seed generator's state, by the name under which it is stored.

    A name is `<module>/<layer>/…/<weight>`. Those that Keras made up, such as `dense_7`, count
    through the whole process, so they are numbered afresh within their parent. A weight that
    several modules share is listed under each.

    Raises:
        ValueError: Two weights have one name, or a frozen layer holds a trainable weight.
    """
    weights: dict[str, keras.Variable] = {}
    for module in modules:
        seen = set()
        for name, weight in _named_weights(module, module.name):
            if id(weight) not in seen and weights.setdefault(name, weight) is not weight:
                raise ValueError(
                    f"Two weights are named {name}, so only one could be stored. Give each "
                    "module, and each layer and weight within its parent, a name of its own."
                )
            seen.add(id(weight))
    return weights


def _named_weights(layer: keras.Layer, path: str) -> Iterator[tuple[str, keras.Variable]]:
    """Yields the layer's own variables by name, then those of each layer within it."""
    if not layer.trainable and any(weight.trainable for weight in layer.weights):
        raise ValueError(
            f"{path} is frozen, but holds weights that an optimiser would train. Make it without "
            "`trainable`, then set `trainable = False`, which also freezes the layers within."
        )
    # Only a model lists its layers in public.
    children = layer._flatten_layers(include_self=False, recursive=False)
    inner = {id(variable) for child in children for variable in child.variables}
    own = [variable for variable in layer.variables if id(variable) not in inner]
    for name, variable in zip(_stable_names(own), own, strict=True):
        yield f"{path}/{name}", variable
    for name, child in zip(_stable_names(children), children, strict=True):
        yield from _named_weights(child, f"{path}/{name}")


def _stable_names(siblings: Sequence[keras.Layer | keras.Variable]) -> Iterator[str]:
    """Yields the names, with those that Keras generated renumbered: `dense`, `dense_1`, …"""
    counts: collections.Counter[str] = collections.Counter()
    for sibling in siblings:
        stem = re.sub(r"_\d+$", "", sibling.name)
        # Keras names a thing after its class, and `Bidirectional` puts a direction before that.
        kind = type(sibling).__name__.replace("_", "").lower()
        made_up = stem.replace("_", "") in (kind, f"forward{kind}", f"backward{kind}")
        if made_up or stem == _SEED_STATE:
            yield f"{stem}_{counts[stem]}" if counts[stem] else stem
            counts[stem] += 1
        else:
            yield sibling.name
