"""Seeds `random` and `np.random`, from which many environments draw in spite of their own seed."""

import contextvars
import random

import numpy as np

from dreamer_tf import seeds

# How many environments the pool has opened before the one that is opening now.
COPY = contextvars.ContextVar("copy", default=0)


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


def seed_for_opening(seed: int) -> None:
    """Copies differ, since some environments draw the seed of all their episodes as they open."""
    seed_globals(seeds.integer(seed, "copy", copy) if (copy := COPY.get()) else seed)
