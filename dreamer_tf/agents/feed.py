"""Draws the next batch, and sends it to the devices, while the present one is learnt from."""

import concurrent.futures
from collections.abc import Generator

from dreamer_tf import seeds
from dreamer_tf.agents.episodes import EpisodeStore
from dreamer_tf.agents.method import Batch, Replay
from dreamer_tf.guard.learner import Learner


def batches(
    replay: Replay, store: EpisodeStore, learner: Learner, seed: int, count: int
) -> Generator[Batch, None, None]:
    """For the learner's next `count` updates, during which no episode may be added.

    They are those that drawing one at a time would give, so a checkpoint between two is exact.
    """

    def draw(update: int) -> Batch:
        return learner.upload(replay.sample(seeds.generator(seed, "replay", update)))

    first, coming = learner.updates, None
    with concurrent.futures.ThreadPoolExecutor(1, "replay") as thread:
        for update in range(first, first + count):
            batch = coming.result() if coming else draw(update)
            store.rotate(batch["reward"].size)
            if update + 1 < first + count:
                coming = thread.submit(draw, update + 1)
            yield batch
