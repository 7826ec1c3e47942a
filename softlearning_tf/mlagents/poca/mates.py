"""An agent's mates as columns of its trajectory. Imports no TensorFlow."""

from collections.abc import Sequence

import numpy as np

from softlearning_tf.algorithms.parts.pool import Arrays
from softlearning_tf.mlagents.behavior import Behavior, Entry

MATES = "mates/"  # Before each of these keys, and before a sensor's index. All are `[N, K, ...]`.
MATE_ACTIONS, PRESENT = f"{MATES}actions", f"{MATES}present"


def mate_columns(reports: Sequence[Entry], behavior: Behavior, places: int) -> Arrays:
    """A row for the decision that led to each of `reports`, and one for what followed the last.

    Args:
        places: `K`. Those that no mate takes are zeros.
    """
    shape, rows = (len(reports) + 1, places), [report.mates for report in reports]
    rows.append(tuple(mate._replace(observations=mate.following) for mate in rows[-1]))
    seen = [np.zeros((*shape, *sensor.shape), sensor.dtype) for sensor in behavior.sensors]
    actions, present = np.zeros((*shape, behavior.action_size), "f"), np.zeros(shape, "f")
    for row, mates in enumerate(rows):
        for place, mate in enumerate(mates):
            actions[row, place], present[row, place] = mate.action, 1
            for column, values in zip(seen, mate.observations, strict=True):
                column[row, place] = values
    columns = {f"{MATES}{index}": column for index, column in enumerate(seen)}
    return columns | {MATE_ACTIONS: actions, PRESENT: present}


def with_equal_places(parts: Sequence[Arrays]) -> list[Arrays]:
    """Gives every part as many places for mates as the widest has."""
    places = max(part[PRESENT].shape[1] if PRESENT in part else 0 for part in parts)

    def padded(key: str, values: np.ndarray) -> np.ndarray:
        if not key.startswith(MATES) or values.shape[1] == places:
            return values
        return np.pad(
            values, [(0, 0), (0, places - values.shape[1]), *[(0, 0)] * (values.ndim - 2)]
        )

    return [{key: padded(key, values) for key, values in part.items()} for part in parts]
