"""Finds where a fault began, by replaying it."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from dreamer_tf.guard.update.checks import Site
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.guard.update.program import Program, Reading, Refused, measure

GROWTH = 100  # In a divergence, the first tensor this far above its healthy size is blamed.
HUGE = 1e6  # Failing that, the first above this size.
_NO_MEMORY = (tf.errors.ResourceExhaustedError, MemoryError)
_KINDS = {
    "data": "data",
    "weight": "state",
    "moment": "state",
    "input": "forward",
    "output": "forward",
    "loss": "forward",
    "gradient": "backward",
    "norm": "divergence",
    "step": "step",
}


@dataclasses.dataclass(frozen=True)
class RootCause:
    """Where a fault began.

    Attributes:
        kind: `data`, `state`, `forward`, `backward`, `overflow`, `divergence` or `step`.
        culprit, tensor, label: As in `Site`.
        recurred: False if the replay was clean, and None if memory did not suffice for it. The site
            is then that of the check that failed.
        replicas: The replicas that were hit, unless all were.
        optimizer: The optimiser that trains the culprit or minimises it, if any.
        reading: The tensor's statistics: `size`, `entries`, `nans` and `infinities`.
        went_in: The size of each tensor from which it was computed.
        first_huge: The label of the first tensor that was finite but huge, if one came before.
        healthy_size: In a divergence, its size under the weights of the last healthy snapshot.
    """

    kind: str
    culprit: str
    tensor: str
    label: str
    recurred: bool | None = True
    replicas: Sequence[int] = ()
    optimizer: str | None = None
    reading: Mapping[str, float] = dataclasses.field(default_factory=dict)
    went_in: Mapping[str, float] = dataclasses.field(default_factory=dict)
    first_huge: str | None = None
    healthy_size: float | None = None


class Rerun:
    """Runs an update or a policy again on the refused inputs, with the learner's present state.

    Attributes:
        sizes: The largest finite magnitude at each site, by label.
    """

    def __init__(self, learner: Learner, program: Program, inputs: Mapping[str, Any]) -> None:
        self._learner, self._program = learner, program
        # Stored weights come first, since oneDNN's ReLU turns a NaN into 0 and would hide them.
        self._stored = list(_stored_readings(learner))
        self._readings = [*self._stored, *program.probe(inputs)]
        self._first = next((i for i, r in enumerate(self._readings) if r.failed), None)
        self.sizes = _largest(self._readings)

    @property
    def diverged(self) -> bool:
        """Whether the first thing to fail was the limit on a gradient norm."""
        return self._first is not None and self._readings[self._first].site.tensor == "norm"

    def cause(self, healthy_sizes: Mapping[str, float]) -> RootCause | None:
        """Returns the first fault, if any. Only a divergence needs a healthy rerun's `sizes`."""
        if self._first is None:
            return None
        failure = self._readings[self._first]
        kind, index = _KINDS[failure.site.tensor], self._first
        if self.diverged:
            index = self._first_grown(healthy_sizes, self._first)
        elif kind == "backward":
            index = self._loss_term_behind(index)
            optimizers = self._learner.agent.optimizers
            if any(o.name == failure.optimizer and o.loss_scale.dynamic for o in optimizers):
                kind = "overflow"
        reading = self._readings[index]
        hit = failure.failed
        huge = (r.site for r in self._readings[:index] if r.size > HUGE)
        return RootCause(
            kind,
            *reading.site,
            replicas=hit if len(hit) < self._learner.replicas.count else (),
            optimizer=reading.optimizer or self._optimizer_of(index),
            reading={k: getattr(reading, k) for k in ("size", "entries", "nans", "infinities")},
            went_in=_largest(self._sources(index)),
            first_huge=next((site.label for site in huge if site.tensor != "moment"), None),
            healthy_size=healthy_sizes.get(reading.site.label) if self.diverged else None,
        )

    def _loss_term_behind(self, failure: int) -> int:
        """Finds a term of the same loss whose own gradient is not finite, or else `failure`."""
        optimizer = self._readings[failure].optimizer
        terms = ((i, r) for i, r in enumerate(self._readings[:failure]) if r.hint)
        broken = (i for i, r in terms if r.optimizer == optimizer and r.nans + r.infinities)
        return next(broken, failure)

    def _first_grown(self, healthy: Mapping[str, float], failure: int) -> int:
        # Moments only reflect earlier gradients.
        earlier = [x for x in enumerate(self._readings[:failure]) if x[1].site.tensor != "moment"]
        grown = [i for i, r in earlier if r.size > GROWTH * max(1, healthy.get(r.site.label, 0))]
        return next(iter(grown or [i for i, r in earlier if r.size > HUGE]), failure)

    def _sources(self, index: int) -> list[Reading]:
        offset = len(self._stored)
        if index < offset:
            return []
        return [self._readings[offset + i] for i in self._program.probe.sources(index - offset)]

    def _optimizer_of(self, index: int) -> str | None:
        """Names the culprit's own optimiser, or else the next one to take gradients."""
        own = self._learner.optimizer_of(self._readings[index].site.culprit)
        return own or next((r.optimizer for r in self._readings[index:] if r.optimizer), None)


def diagnose(
    learner: Learner, refused: Refused, newest_healthy: Callable[[], Mapping[str, Any] | None]
) -> tuple[RootCause, dict[str, float], dict[str, float]]:
    """Replays the fault. `newest_healthy` reads the snapshot to compare a divergence with.

    Returns:
        The root cause, and the size of every tensor: now and, in a divergence, when healthy.
    """
    hit = refused.replicas if len(refused.replicas) < learner.replicas.count else ()
    kind = _KINDS[refused.site.tensor]
    unconfirmed = RootCause(kind, *refused.site, recurred=False, replicas=hit)
    healthy_sizes = {}
    try:
        rerun = Rerun(learner, refused.program, refused.inputs)
        if rerun.diverged and (healthy := newest_healthy()):
            with learner.rolled_back_to(healthy["learner"]):
                healthy_sizes = Rerun(learner, refused.program, refused.inputs).sizes
    except _NO_MEMORY:
        return dataclasses.replace(unconfirmed, recurred=None), {}, {}
    return rerun.cause(healthy_sizes) or unconfirmed, rerun.sizes, healthy_sizes


def _stored_readings(learner: Learner) -> Iterator[Reading]:
    """Measures every replica's copy of each weight and moment."""
    for name, weight in learner.weights.items():
        site = Site(name.partition("/")[0], "weight", f"the weight {name}")
        yield measure(site, learner.replicas.copies(weight.value))
    trained: set[str] = set()
    for optimizer in learner.agent.optimizers:
        is_second = not trained.isdisjoint(optimizer.weights)  # Then blame the optimiser.
        trained |= optimizer.weights.keys()
        for moment in optimizer.moments:
            copies = [optimizer.by_weight(c.numpy()) for c in learner.replicas.copies(moment)]
            for name in optimizer.weights:
                culprit = optimizer.name if is_second else name.partition("/")[0]
                site = Site(culprit, "moment", f"an optimiser moment of {name}")
                yield measure(site, [copy[name] for copy in copies])


def _largest(readings: Sequence[Reading]) -> dict[str, float]:
    sizes: dict[str, float] = {}
    for reading in readings:
        if reading.entries:
            sizes[reading.site.label] = max(sizes.get(reading.site.label, 0), reading.size)
    return sizes
