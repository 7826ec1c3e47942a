"""Every random number of a run follows from its seed, a purpose and a counter.

So a checkpoint's counters are its whole random state, and no stream depends on how much another
one has been used.
"""

import hashlib
import zlib

import numpy as np

_LOW_BITS = np.array(2**62 - 1)


def generator(seed: int, purpose: str, *counters: int) -> np.random.Generator:
    """An independent generator for each combination of the arguments."""
    key = (zlib.crc32(purpose.encode()), *counters)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def integer(seed: int, purpose: str, *counters: int) -> int:
    """A seed for a library that wants one number, below 2³¹."""
    return int(generator(seed, purpose, *counters).integers(2**31))


def draws(count: int, seed: int, purpose: str, *counters: int) -> np.ndarray:
    """Random int64 `[count]` below 2⁶², for each step's needs: a generator is slow to make."""
    stream = hashlib.shake_128(" ".join(map(str, (seed, purpose, *counters))).encode())
    return np.frombuffer(stream.digest(8 * count), "<i8") & _LOW_BITS


def key(seed: int, purpose: str, *counters: int) -> np.ndarray:
    """The key of a `Noise`: int64 `[2]`."""
    return draws(2, seed, purpose, *counters)
