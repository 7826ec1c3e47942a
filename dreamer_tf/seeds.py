"""Every random number of a run follows from its seed, a purpose and a counter.

So a checkpoint's counters are its whole random state, and no stream depends on how much another
one has been used.
"""

import hashlib
import zlib

import numpy as np

_LOW_BITS = np.array(2**62 - 1)


def generator(seed: int, purpose: str, *counters: int) -> np.random.Generator:
    """Returns an independent generator for each combination of the arguments."""
    key = (zlib.crc32(purpose.encode()), *counters)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def integer(seed: int, purpose: str, *counters: int) -> int:
    """Returns a seed below 2³¹, for a library that takes one number."""
    return int(generator(seed, purpose, *counters).integers(2**31))


def draws(count: int, seed: int, purpose: str, *counters: int) -> np.ndarray:
    """Returns random int64 `[count]` below 2⁶². It is much faster than making a generator."""
    stream = hashlib.shake_128(" ".join(map(str, (seed, purpose, *counters))).encode())
    return np.frombuffer(stream.digest(8 * count), "<i8") & _LOW_BITS


def key(seed: int, purpose: str, *counters: int) -> np.ndarray:
    """Returns the key of a `Noise`: int64 `[2]`."""
    return draws(2, seed, purpose, *counters)
