"""What `--search` may try for each flag, as Optuna's distributions."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pydantic

from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.errors import UsageError
from dreamer_tf.runs.plots.logs import number
from dreamer_tf.sweep.config import assignments, listed

_FORM = "'KEY=loguniform(A,B)', 'KEY=uniform(A,B)' or 'KEY=[A,B]'"


class Range(NamedTuple):
    """`kind` is `choice`, with its `values`; or `uniform` or `loguniform`, with the two ends."""

    kind: str
    values: list[Any]

    def distribution(self) -> Any:
        """A choice is drawn by its index, since its values may be of any type."""
        from optuna import distributions

        if self.kind == "choice":
            return distributions.CategoricalDistribution(range(len(self.values)))
        is_whole = isinstance(self.values[0], int)
        kind = distributions.IntDistribution if is_whole else distributions.FloatDistribution
        return kind(self.values[0], self.values[1], log=self.kind == "loguniform")

    def value_of(self, drawn: Any) -> Any:
        """Four digits keep a preset readable."""
        if self.kind == "choice":
            return self.values[drawn]
        low, high = self.values
        return drawn if isinstance(drawn, int) else min(max(float(f"{drawn:.4g}"), low), high)


def settings_of(space: Mapping[str, Range], drawn: Mapping[str, Any]) -> dict[str, Any]:
    """The flags' values for what Optuna has drawn."""
    return {key: space[key].value_of(value) for key, value in drawn.items()}


def texts_of(words: Sequence[str]) -> dict[str, str]:
    return dict(assignments("search", words, _FORM))


def space_of(texts: Mapping[str, str], settings: type[LoopConfig]) -> dict[str, Range]:
    """A flag that takes whole numbers gets whole numbers."""
    return {key: _range_of(key, text, settings) for key, text in sorted(texts.items())}


def _range_of(key: str, text: str, settings: type[LoopConfig]) -> Range:
    if text.startswith("["):
        return Range("choice", listed("search", key, text))
    found = re.fullmatch(r"((?:log)?uniform)\s*\(([^,]*),([^,]*)\)", text)
    if not found:
        raise UsageError(f"--search {key} cannot be {text!r}: it should be written {_FORM}.")
    kind, low, high = found[1], number(found[2]), number(found[3])
    if not (0 if kind == "loguniform" else -math.inf) < low < high:
        first = "above 0 and " * (kind == "loguniform")
        raise UsageError(f"--search {key} needs two numbers, the first {first}below the second.")
    annotation: Any = settings.model_fields[key].annotation
    if '"integer"' not in json.dumps(pydantic.TypeAdapter(annotation).json_schema()):
        return Range(kind, [low, high])
    if not (low.is_integer() and high.is_integer()):
        raise UsageError(f"--search {key} needs whole numbers, as that flag does.")
    return Range(kind, [int(low), int(high)])
