"""Reads `variables.pkl`, the checkpoint of the original program.

It is a pickled tuple of unnamed NumPy values: the step, then the weights of the actor, decoder,
RSSM and encoder, some scalar accumulators, and the weights of the reward, pcont and value heads.
Within a module, layers are in the order of their names.
"""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.errors import NumericalFault, UsageError

_MODULE_ORDER = ("actor", "decoder", "rssm", "encoder", "reward", "pcont", "value")
_ARRAYS_WITHOUT_PCONT, _ARRAYS_WITH_PCONT = 55, 63

# Taken from what NumPy itself pickles, since their module's name depends on its version.
_ARRAY_MAKERS = {"_reconstruct": np.zeros(0).__reduce__()[0], "scalar": np.int64().__reduce__()[0]}


class _NumpyUnpickler(pickle.Unpickler):
    """Admits arrays and scalars. Any other class or function could run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "numpy" and name in ("ndarray", "dtype"):
            return getattr(np, name)
        if module in ("numpy.core.multiarray", "numpy._core.multiarray") and name in _ARRAY_MAKERS:
            return _ARRAY_MAKERS[name]
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not NumPy data")


def read_variables(
    path: Path, config: DreamerConfig, shapes: Mapping[str, tuple[int, ...]]
) -> tuple[int, dict[str, np.ndarray]]:
    """Returns the step, and float32 weights with the names and shapes of `shapes`."""
    step, arrays = _unpickle(path)
    if not {name.partition("/")[0] for name in shapes} <= set(_MODULE_ORDER):
        raise UsageError(f"The weights in {path} learnt from images. Give --observation image.")
    for name, value in _sizes(arrays).items():
        if value != getattr(config, name):
            raise UsageError(
                f"--{name} {getattr(config, name)} contradicts {path}, which was made with "
                f"--{name} {value}. Give the flags of the original run."
            )
    names = sorted(shapes, key=lambda n: (_MODULE_ORDER.index(n.split("/")[0]), n.split("/")[1]))
    weights = dict(zip(names, arrays, strict=True))
    for name, array in weights.items():
        if array.shape != shapes[name]:
            raise UsageError(
                f"--task or --action_dist contradicts {path}: {name} has the shape {array.shape} "
                f"there and {shapes[name]} here. Give the flags of the original run."
            )
        if not np.isfinite(array).all():
            raise NumericalFault(
                f"Refused {path}: {name} is not finite. Move the file away to train new weights."
            )
    return step, weights


def _unpickle(path: Path) -> tuple[int, list[np.ndarray]]:
    with path.open("rb") as file:
        try:
            step, *values = _NumpyUnpickler(file).load()
            arrays = [np.asarray(value, np.float32) for value in values if np.ndim(value)]
            if len(arrays) not in (_ARRAYS_WITHOUT_PCONT, _ARRAYS_WITH_PCONT):
                raise ValueError(f"its {len(arrays)} arrays are not the weights of Dreamer")
            return int(step), arrays
        except Exception as error:  # A damaged pickle can raise almost anything.
            raise UsageError(f"Cannot read {path}: {error}.") from None


def _sizes(arrays: list[np.ndarray]) -> dict[str, int]:
    """The flags that the shapes give away."""
    actor_h0, decoder_h1, gru = arrays[0], arrays[10], arrays[20]
    return {
        "pcont": len(arrays) == _ARRAYS_WITH_PCONT,
        "num_units": actor_h0.shape[-1],
        "cnn_depth": decoder_h1.shape[-1] // 32,
        "deter_size": len(gru),
        "stoch_size": len(actor_h0) - len(gru),
    }
