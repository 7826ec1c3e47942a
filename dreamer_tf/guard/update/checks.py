"""The checks that a traced update or policy makes, in each mode of the guard."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from dreamer_tf.numerics.optimizer import Optimizer
from dreamer_tf.numerics.rules import all_finite, sum_is_finite

Block = contextlib.AbstractContextManager[None]
_LARGE = 4096  # Entries.


class Site(NamedTuple):
    """A place where a number can go wrong.

    Attributes:
        culprit: The module, loss term or optimiser that is to blame if it goes wrong here first.
        tensor: `data`, `input`, `output`, `loss`, `gradient`, `norm`, `weight`, `moment` or `step`.
        label: Its name in messages, such as `the output of encoder`.
    """

    culprit: str
    tensor: str
    label: str


class Checks:
    """Receives the tensors to check while tracing. This base class, the mode `off`, checks none."""

    def __init__(self) -> None:
        self.sites: list[Site] = []
        self._flags: list[tf.Tensor] = []

    def require(self, site: Site, flag: tf.Tensor) -> None:
        """Refuses the update unless the scalar `flag` is true."""

    def require_finite(self, site: Site, values: Any) -> None:
        """Refuses the update unless each float tensor in the structure `values` is finite."""

    def entering(self, module: str, inputs: Any) -> Any:
        """Returns what the module should be called with."""
        return inputs

    def leaving(self, site: Site, outputs: Any) -> Any:
        """Returns what should be used in place of a module's outputs, or of a loss term."""
        self.require_finite(site, outputs)
        return outputs

    def watching_layers(self) -> Block:
        """Returns the context for a whole dry run, in which the layers may be observed."""
        return contextlib.nullcontext()

    def differentiating(self, optimizer: Optimizer, terms: Mapping[str, tf.Tensor]) -> Block:
        """Returns the context in which `optimizer` takes the gradients of the sum of `terms`."""
        return contextlib.nullcontext()

    def weight_gradients(self, gradients: Mapping[str, tf.Tensor]) -> None:
        """Receives the unscaled gradients by weight name, at the end of that block."""

    def flags(self) -> tf.Tensor:
        """Returns whether each check has passed, as bool `[len(sites)]`."""
        return tf.stack(self._flags) if self._flags else tf.zeros([0], tf.bool)


class Flags(Checks):
    """The mode `guard`: one flag for each check, which is cheap and works under XLA."""

    def require(self, site: Site, flag: tf.Tensor) -> None:
        self.sites.append(site)
        self._flags.append(flag)

    def require_finite(self, site: Site, values: Any) -> None:
        for tensor in filter(_is_float, tf.nest.flatten(values)):
            is_large = tensor.dtype == tf.float32 and math.prod(filter(None, tensor.shape)) > _LARGE
            self.require(site, (sum_is_finite if is_large else all_finite)(tensor))


@dataclasses.dataclass(frozen=True)
class Tap:
    """A tensor that enters or leaves a module, forward or backward.

    Attributes:
        optimizer: The name of the optimiser whose backward pass this is, if any.
        excused: Whether a non-finite value here is routine float16 overflow.
        scale: The loss scale by which `values` are multiplied.
        hint: Whether it is computed only to explain another tensor's fault.
    """

    site: Site
    values: tf.Tensor
    optimizer: str | None = None
    excused: tf.Tensor | bool = False
    scale: tf.Tensor | float = 1.0
    hint: bool = False


class Taps(Flags):
    """Besides the flags, collects every tensor that crosses a boundary, forward and backward.

    Attributes:
        taps: In the order of computation. The values of a condition are a boolean.
    """

    def __init__(self) -> None:
        super().__init__()
        self.taps: list[Tap] = []
        self._optimizer: str | None = None

    def require(self, site: Site, flag: tf.Tensor) -> None:
        super().require(site, flag)
        self.taps.append(Tap(site, flag, self._optimizer))

    def require_finite(self, site: Site, values: Any) -> None:
        for tensor in filter(_is_float, tf.nest.flatten(values)):
            super().require(site, all_finite(tensor))
            self.taps.append(Tap(site, tensor))

    def entering(self, module: str, inputs: Any) -> Any:
        back = Site(module, "gradient", f"the gradient that {module} passes back")
        inputs = self._with_gradient_taps(back, inputs)
        self.require_finite(Site(module, "input", f"the input of {module}"), inputs)
        return inputs

    def leaving(self, site: Site, outputs: Any) -> Any:
        back = Site(site.culprit, "gradient", f"the gradient that reaches {site.culprit}")
        return super().leaving(site, self._with_gradient_taps(back, outputs))

    @contextlib.contextmanager
    def differentiating(
        self, optimizer: Optimizer, terms: Mapping[str, tf.Tensor]
    ) -> Iterator[None]:
        self._excused = optimizer.loss_scale.can_shrink()
        self._scale = optimizer.loss_scale.factor()
        self._add_hints(optimizer.name, terms)
        self._optimizer = optimizer.name
        yield
        self._optimizer = None

    def weight_gradients(self, gradients: Mapping[str, tf.Tensor]) -> None:
        for name, gradient in reversed(list(gradients.items())):
            site = Site(name.partition("/")[0], "gradient", f"the gradient of {name}")
            self.taps.append(Tap(site, gradient, self._optimizer, self._excused))

    def _add_hints(self, optimizer: str, terms: Mapping[str, tf.Tensor]) -> None:
        """Taps each loss term's gradient by itself, since a module receives only their sum."""
        outputs = [tap.values for tap in self.taps if tap.site.tensor == "output"]
        for name, term in terms.items():
            site = Site(name, "gradient", f"the gradient of the loss term {name}")
            for slope in tf.gradients(term, outputs, self._scale, stop_gradients=outputs):
                if slope is not None:
                    self.taps.append(Tap(site, slope, optimizer, True, self._scale, hint=True))

    def _with_gradient_taps(self, site: Site, values: Any) -> Any:
        def record(gradient: tf.Tensor) -> tf.Tensor:
            if self._optimizer:  # An update may take gradients for purposes of its own.
                gradient = tf.identity(gradient)  # So that no two taps share a tensor.
                self.taps.append(Tap(site, gradient, self._optimizer, self._excused, self._scale))
            return gradient

        @tf.custom_gradient
        def tapped(tensor: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            return tf.identity(tensor), record

        return tf.nest.map_structure(lambda v: tapped(v) if _is_float(v) else v, values)


class Strict(Taps):
    """The mode `strict`: `tf.debugging.check_numerics` on every tap, which XLA would ignore."""

    def flags(self) -> tf.Tensor:
        # On side branches, since the operation's own gradient would raise on routine overflow.
        checked = [
            tf.debugging.check_numerics(
                tf.where(tap.excused, 0.0, tf.cast(tap.values, tf.float32)),
                f"<<{'|'.join(tap.site)}>>",  # See `program.refusal`.
            )
            for tap in self.taps
            if _is_float(tap.values)
        ]
        with tf.control_dependencies(checked):
            return tf.identity(super().flags())

    def _add_hints(self, optimizer: str, terms: Mapping[str, tf.Tensor]) -> None:
        """Adds no hints, since only a diagnosis reads them."""


def _is_float(value: Any) -> bool:
    return bool(tf.is_tensor(value) and value.dtype.is_floating)


MODES: dict[str, type[Checks]] = {"guard": Flags, "strict": Strict, "off": Checks}
