"""Draws the next batch, and sends it to the devices, while the present one is learnt from."""

import concurrent.futures
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.agents.episodes import EpisodeStore
from dreamer_tf.agents.method import Batch, Replay
from dreamer_tf.engine.driver import Work
from dreamer_tf.guard.learner import Learner


def run_updates(
    replay: Replay,
    store: EpisodeStore,
    learner: Learner,
    seed: int,
    count: int,
    update: Callable[[Batch], Mapping[str, Any]],
    marks_of: Callable[[int], Iterable[str]] = lambda _: (),
) -> Work[Batch]:
    """Calls `update` for the learner's next `count` batches, and returns the last.

    Replay gets each update's results once the next batch is drawn, however the threads are timed.
    """

    def draw(number: int) -> Batch:
        batch = replay.sample(seeds.generator(seed, "replay", number))
        marks = {mark: np.ones(len(batch["reward"]), bool) for mark in marks_of(number)}
        return learner.upload(batch | marks)

    first = learner.updates
    batch = draw(first)
    with concurrent.futures.ThreadPoolExecutor(1, "replay") as thread:
        for following in range(first + 1, first + count + 1):
            store.rotate(batch["reward"].size)
            coming = thread.submit(draw, following) if following < first + count else None
            results = update(batch)
            batch = coming.result() if coming else batch
            replay.refresh(results)
            if coming:
                yield f"{first + count - following} updates to go"
    return batch
