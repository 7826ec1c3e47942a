"""Runs the gradient updates that are due, for every system."""

import concurrent.futures
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from dreamer_tf.engine.driver import Work

if TYPE_CHECKING:
    from dreamer_tf.guard.update.learner import Learner

Batch = dict[str, np.ndarray]
Draw = Callable[[int], Batch]  # Returns the batch for the learner's update of that number.
# Trains on some batches, and returns the metrics of each that was tried: none for a refused one.
Update = Callable[[Sequence[Batch]], Sequence[Mapping[str, Any]]]


class Batches(Protocol):
    """A source of training batches."""

    def sample(self, rng: np.random.Generator) -> Batch:
        """Draws sequences `[B, T, ...]` or transitions `[B, ...]`, which include `reward`."""

    def rotate(self, sampled_rows: int) -> None:
        """Swaps episodes in and out if not all fit in memory. No draw may be under way."""

    def refresh(self, results: Mapping[str, Any]) -> None:
        """Receives each update's results, in the order of the batches; `{}` if it was refused."""


def run_updates(
    learner: "Learner",
    count: int,
    draw: Draw,
    update: Update,
    replay: Batches | None = None,
    prefetches: bool = False,
) -> Work[Batch]:
    """Tries the learner's next `count` updates, and returns the last batch, or {} if there is none.

    Each call of `update` gets as many batches as the learner takes at once. Those after a refused
    one are drawn again.

    Args:
        prefetches: Whether another thread may draw the next batch, if the learner takes one at a
            time. Only then does `replay` get the results, always after that draw.
    """
    if prefetches and replay and count and learner.most_together == 1:
        return (yield from _with_prefetch(learner, count, draw, update, replay))
    end, batches = learner.updates + count, [Batch()]
    while numbers := range(learner.updates, end)[: learner.most_together]:
        tried = len(update(batches := [draw(number) for number in numbers]))
        if replay:
            replay.rotate(batches[0]["reward"].size * tried)
        if learner.updates < end:
            yield f"{end - learner.updates} updates to go"
    return batches[-1]


def _with_prefetch(
    learner: "Learner", count: int, draw: Draw, update: Update, replay: Batches
) -> Work[Batch]:
    def uploaded(number: int) -> Batch:
        return learner.upload(draw(number))

    end, batch = learner.updates + count, uploaded(learner.updates)
    with concurrent.futures.ThreadPoolExecutor(1, "replay") as thread:
        for following in range(learner.updates + 1, end + 1):
            replay.rotate(batch["reward"].size)
            coming = thread.submit(uploaded, following) if following < end else None
            [results] = update([batch])
            batch = coming.result() if coming else batch
            replay.refresh(results)
            if coming:
                try:
                    yield f"{end - following} updates to go"
                except GeneratorExit:
                    replay.refresh({})  # For the batch that was drawn but not used.
                    raise
    return batch
