"""`evaluate --record`: played episodes as the plain `.npz` files that `--dataset` reads."""

import concurrent.futures
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from dreamer_tf.agents import episode_files
from dreamer_tf.agents.data.sources import run_of
from dreamer_tf.engine.collector import Trajectory
from dreamer_tf.envs.actions import Actions
from dreamer_tf.errors import UsageError
from dreamer_tf.runs import storage


class Recording:
    """Adds files to a folder and replaces none. A thread writes them, so that no robot waits."""

    def __init__(self, directory: Path, action_repeat: int) -> None:
        if run := run_of(directory.resolve()):
            raise UsageError(f"--record needs a folder of its own, and not that of {run.path}.")
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot write to --record {directory}: {error.strerror}.") from None
        self._header = {"version": episode_files.VERSION, "action_repeat": action_repeat}
        paths = (directory / f"episode-{number:06d}.npz" for number in itertools.count(1))
        self._paths = (path for path in paths if not path.exists())
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "recording")
        self._writes: list[concurrent.futures.Future[None]] = []

    def add(self, trajectory: Trajectory[Any], actions: Actions) -> None:
        """Its rows must have kept their `raw` observations, which they then let go.

        As in replay, an episode is cut before a reading that is not finite.
        """
        rows = list(itertools.takewhile(lambda row: not row.is_flawed, trajectory.steps))
        if rows[1:]:
            self._writes.append(self._writer.submit(self._write, rows, actions))

    def close(self) -> None:
        """Waits for the files, and raises what went wrong."""
        self._writer.shutdown()
        for write in self._writes:
            write.result()

    def _write(self, rows: list[Any], actions: Actions) -> None:
        arrays = {
            episode_files.field(key): np.stack([row.raw[key] for row in rows])
            for key in rows[0].raw
        }
        arrays |= {k: np.stack([row[k] for row in rows]) for k in episode_files.TRANSITION_KEYS}
        arrays["action"] = actions.in_units(arrays["action"])
        arrays["action"][0] = 0
        storage.write_arrays(next(self._paths), self._header, arrays, compress=True)
        for row in rows:
            row.raw = {}
