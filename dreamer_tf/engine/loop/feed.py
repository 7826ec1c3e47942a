"""Draws the next batch, and sends it to the devices, while the present one is learnt from."""

import concurrent.futures
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.engine.driver import Work
from dreamer_tf.engine.loop.method import Batch, Batches
from dreamer_tf.guard.update.learner import Learner


def marked(batch: Batch, marks: Iterable[str]) -> Batch:
    """The batch with the keys by which an agent chooses a kind of update."""
    return batch | {mark: np.ones(len(batch["reward"]), bool) for mark in marks}


def run_updates(
    replay: Batches,
    learner: Learner,
    seed: int,
    count: int,
    update: Callable[[Sequence[Batch]], Sequence[Mapping[str, Any]]],
    marks_of: Callable[[int], Iterable[str]] = lambda _: (),
    ahead: bool = True,
) -> Work[Batch]:
    """Calls `update` for the learner's next `count` batches, and returns the last.

    Replay gets each update's results once the next batch is drawn, however the threads are timed.
    A learner that takes several batches in a call gets as many as it can, and replay no results.
    Nor does it if none may be drawn `ahead`.
    """

    def draw(number: int) -> Batch:
        return marked(replay.sample(seeds.generator(seed, "replay", number)), marks_of(number))

    end = learner.updates + count
    if learner.most_together > 1 or not ahead:
        while True:
            numbers = range(learner.updates, min(end, learner.updates + learner.most_together))
            batches = [draw(number) for number in numbers]
            replay.rotate(batches[0]["reward"].size * len(update(batches)))
            if learner.updates == end:
                return batches[-1]
            yield f"{end - learner.updates} updates to go"

    batch = learner.upload(draw(learner.updates))
    with concurrent.futures.ThreadPoolExecutor(1, "replay") as thread:
        for following in range(learner.updates + 1, end + 1):
            replay.rotate(batch["reward"].size)
            is_last = following == end
            coming = (
                None if is_last else thread.submit(lambda n: learner.upload(draw(n)), following)
            )
            [results] = update([batch])
            batch = coming.result() if coming else batch
            replay.refresh(results)
            if coming:
                try:
                    yield f"{end - following} updates to go"
                except GeneratorExit:
                    replay.refresh({})  # For the batch that was drawn in vain.
                    raise
    return batch
