"""`evaluate --record`: played episodes as the plain `.npz` files that `--dataset` reads."""

import concurrent.futures
import contextlib
import itertools
import re
import zipfile
from pathlib import Path

from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.steps import Steps, Trajectory
from dreamer_tf.errors import UsageError
from dreamer_tf.replay import episode_files
from dreamer_tf.replay.datasets.sources import npz_files, run_of
from dreamer_tf.runs import storage


class Recording:
    """Adds episode files to a folder. A thread writes them, so that a robot never waits.

    Attributes:
        earlier: 0 for an empty folder, and larger after each recording, so that it can seed the
            next.
        copies: The number of episodes that were skipped because the folder already held them. Equal
            episodes within one recording are all kept, since their frequency is part of the data.
    """

    def __init__(self, directory: Path, action_repeat: int) -> None:
        if run := run_of(directory.resolve()):
            raise UsageError(f"--record needs a folder of its own, and not that of {run.path}.")
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot write to --record {directory}: {error.strerror}.") from None
        self._header = {"version": episode_files.VERSION, "action_repeat": action_repeat}
        files = npz_files(directory)
        numbered = filter(None, (re.fullmatch(r"episode-(\d+)", path.stem) for path in files))
        self.earlier, self.copies = max([len(files), *(int(found[1]) for found in numbered)]), 0
        self._held = set(map(_checksums, files))
        numbers = itertools.count(self.earlier + 1)
        paths = (directory / f"episode-{number:06d}.npz" for number in numbers)
        self._paths = (path for path in paths if not path.exists())
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "recording")
        self._writes: list[concurrent.futures.Future[None]] = []

    @staticmethod
    def keep_raw(steps: Steps) -> Steps:
        """A collector's `convert` that keeps the raw observations in `extras`, for `add`."""
        return steps.replace(extras=steps.observation)

    def add(self, trajectory: Trajectory, actions: Actions) -> None:
        """Writes an episode up to any non-finite reading, and frees its raw observations."""
        steps = trajectory.steps
        raw = {episode_files.field(key): x for key, x in steps.extras.items()}
        steps.extras = {}
        if len(sound := steps.replace(observation=raw)[steps.is_flawed.cumsum() == 0]) > 1:
            self._writes.append(self._writer.submit(self._write, sound, actions))

    def close(self) -> None:
        """Waits until the files are written, and raises any error from writing them."""
        self._writer.shutdown()
        for write in self._writes:
            write.result()

    def _write(self, steps: Steps, actions: Actions) -> None:
        arrays = episode_files.episode_of(steps)
        arrays["action"] = actions.columns(arrays["action"])
        arrays["action"][0] = 0
        path = next(self._paths)
        draft = path.with_name(f".{path.name}")
        storage.write_arrays(draft, self._header, arrays, compress=True)
        if _checksums(draft) in self._held:
            draft.unlink()
            self.copies += 1
        else:
            draft.rename(path)


def _checksums(path: Path) -> frozenset[tuple[str, int, int]]:
    """Returns the name, size and checksum of each array in a file, without unpacking it."""
    with contextlib.suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(path) as archive:
        return frozenset((each.filename, each.file_size, each.CRC) for each in archive.infolist())
    return frozenset()
