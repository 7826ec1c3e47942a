"""Networks that report what goes in and out of them.

Checking only losses is not enough: a tanh, ReLU or argmax downstream can hide an infinity.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import keras

from dreamer_tf.guard.checks import Checks, Site

_Method = TypeVar("_Method", bound=Callable[..., Any])
_active: contextvars.ContextVar[Checks | None] = contextvars.ContextVar("checks", default=None)


@contextlib.contextmanager
def reporting_to(checks: Checks | None) -> Iterator[None]:
    """Within this block and thread, every `Watched` network reports to `checks`."""
    token = _active.set(checks)
    try:
        yield
    finally:
        _active.reset(token)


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

    @watch
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs)


def present(*modules: Watched | None) -> list[Watched]:
    return [module for module in modules if module]


def weights_of(modules: Sequence[Watched]) -> dict[str, keras.Variable]:
    """By `<module>/<layer>/<weight>`, the names under which they are stored."""
    return {
        f"{module.name}/{layer.name}/{weight.name}": weight
        for module in modules
        for layer in module.layers
        for weight in layer.trainable_weights
    }
