"""The real transitions, their statistics, and the files that hold them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spec import ObservationSpec, Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.runs import migrations, storage, trees
from dreamer_tf.runs.migrations import BUFFER

STATE = "state"  # The one key of an observation.
FIELDS = ("states", "actions", "deltas")

Arrays = dict[str, np.ndarray]


def state_spec(size: int, actions: Actions) -> Spec:
    """Describes an environment as MAX sees it: with one flat state."""
    return Spec({STATE: ObservationSpec("numbers", (size,))}, actions)


class Buffer:
    """A float32 ring buffer of states, actions and changes of state.

    Attributes:
        added: Transitions so far, overwritten ones included. The statistics cover them all.
    """

    def __init__(self, capacity: int, state_size: int, action_size: int) -> None:
        self.added = self.size = 0
        self.capacity, self.sizes = capacity, (state_size, action_size)
        width = 2 * state_size + action_size
        self._rows = np.zeros((capacity, width), np.float32)
        self._mean, self._squares = np.zeros((2, width))

    def add(self, state: np.ndarray, action: np.ndarray, following: np.ndarray) -> None:
        row = np.concatenate([state, action, following - state])
        self._rows[self.added % len(self._rows)] = row
        self.added, self.size = self.added + 1, min(self.size + 1, len(self._rows))
        change = row - self._mean  # Welford's method, in float64.
        self._mean += change / self.added
        self._squares += change * (row - self._mean)

    def transitions(self) -> Arrays:
        """Returns the transitions by field, oldest first."""
        return self._by_field(self._rows[self._slots()])

    def loose_ends(self) -> np.ndarray:
        """Flags each transition that the next one does not continue."""
        states, _, deltas = self.transitions().values()
        joins = np.isclose((states + deltas)[:-1], states[1:], rtol=1e-4, atol=1e-5).all(axis=1)
        return np.append(~joins, True)

    def bounded(self, bounds: OutlierBounds) -> "Buffer":
        """Returns the buffer as learning reads it: itself, or a copy with its outliers bounded."""
        raw = self.transitions()
        rows = bounds.apply(raw | {STATE: raw["states"]})
        if rows[STATE] is raw["states"] and rows["deltas"] is raw["deltas"]:
            return self
        copy = Buffer(self.capacity, *self.sizes)
        for state, action, delta in zip(rows[STATE], rows["actions"], rows["deltas"], strict=True):
            copy.add(state, action, state + delta)
        return copy

    def moments(self) -> tuple[Arrays, Arrays]:
        """Returns each dimension's mean and population standard deviation, by field."""
        return self._by_field(self._mean), self._by_field(np.sqrt(self._squares / self.added))

    def state(self) -> dict[str, Any]:
        totals = {"added": self.added, "mean": self._mean.copy(), "squares": self._squares.copy()}
        return self.transitions() | totals

    def restore(self, state: Mapping[str, Any]) -> None:
        """Restores the statistics, and as many of the newest transitions as fit."""
        rows = np.concatenate([state[field] for field in FIELDS], axis=1)[-len(self._rows) :]
        self.added, self.size = state["added"], len(rows)
        self._rows[self._slots()] = rows
        self._mean[:], self._squares[:] = state["mean"], state["squares"]

    def save(self, path: Path, origin: Mapping[str, Any]) -> None:
        """Writes a buffer file. `origin` holds the settings that its transitions depend on."""
        version = migrations.version_of(BUFFER)
        trees.write(path, version, self.state() | {"origin": origin}, compress=True)

    @classmethod
    def load(cls, path: Path, origin: Mapping[str, Any]) -> "Buffer":
        if not path.is_file():
            raise UsageError(f"There is no buffer_file {path}. Name a file such as 2000.buffer.")
        try:
            state = trees.read(path, BUFFER)
            count, state_size = state["states"].shape
            buffer = cls(count, state_size, state["actions"].shape[1])
            buffer.restore(state)
            made_with = state["origin"]
        except (storage.DamagedFile, KeyError, ValueError) as error:
            raise UsageError(
                f"{path} is damaged, or is not a buffer file ({error}). The original MAX writes "
                "pickles, which are not read."
            ) from None
        if name := trees.first_non_finite(state):
            raise UsageError(f"{path} is damaged: not all of its {name} are finite.")
        for key, value in made_with.items():
            if origin[key] != value:
                raise UsageError(f"{path} was collected with {key}={value}. Give the same.")
        return buffer

    def _slots(self) -> np.ndarray:
        return np.arange(self.added - self.size, self.added) % len(self._rows)

    def _by_field(self, rows: np.ndarray) -> Arrays:
        return dict(zip(FIELDS, np.split(rows, np.cumsum(self.sizes), axis=-1), strict=True))


def epoch(
    transitions: Arrays, members: int, batch_size: int, rng: np.random.Generator, first: int = 0
) -> tuple[int, Callable[[int], Arrays]]:
    """Returns the number of batches, and a function that gives each by its number from `first`.

    A batch is `[members, batch_size, ...]`, and `valid` is false where the only one is padded. Each
    member's rows mix all the permutations, so it sees repeats, as in a bootstrap.
    """
    count = len(transitions["states"])
    table = np.stack([rng.permutation(count) for _ in range(members)], axis=1)
    valid = np.arange(batch_size) < count

    def draw(number: int) -> Arrays:
        indices = table[(number - first) * batch_size :][:batch_size].reshape(members, -1)
        indices = np.pad(indices, [(0, 0), (0, batch_size - indices.shape[1])], "edge")
        return {field: rows[indices] for field, rows in transitions.items()} | {"valid": valid}

    return max(1, count // batch_size), draw
