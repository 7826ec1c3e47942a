"""One reader for each format of recorded data. A reader finds columns, and checks none of them."""

import contextlib
import functools
import io
import itertools
import json
import math
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import imageio_ffmpeg
import numpy as np
from PIL import Image

from dreamer_tf import hardware
from dreamer_tf.errors import UsageError, require_extra
from dreamer_tf.replay import episode_files
from dreamer_tf.replay.datasets.config import Layout
from dreamer_tf.runs import storage
from dreamer_tf.settings.files import parse_json, read_text
from dreamer_tf.settings.tables import csv_rows

BLOCK_BYTES = 2**21  # How much is processed at a time.
_MOST_CSV_BYTES = 2**30
_CHUNK = 4096  # Rows of a table.
_WORDS = {"": math.nan, "true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_LIST = re.compile(r"(?s)\[[-+\s[]*\d.*\]")  # As Python, NumPy and so pandas print an array.
_DAMAGE = (OSError, ValueError, LookupError, TypeError, ImportError, EOFError, RuntimeError)


class Format(NamedTuple):
    """What is known of a file before its columns are read.

    Attributes:
        origin: `plain` is a user's log, where only names tell what the columns are. `published` is
            a known format. `recorded` and `stored` are one episode with our own names, and in a
            run's `stored` episode, images are resized and actions are an agent's vectors.
        is_episode: Whether it is one episode, which no column splits.
        action_repeat: None if unknown.
    """

    name: str
    layout: Layout
    origin: Literal["plain", "published", "recorded", "stored"]
    is_episode: bool = False
    action_repeat: int | None = None

    @property
    def has_our_names(self) -> bool:
        return self.origin in ("recorded", "stored")


NPZ = Format(".npz", "next_row", "plain")
CSV, PARQUET, HDF5 = (Format(name, "same_row", "plain") for name in ("CSV", "Parquet", "HDF5"))
D4RL = Format("D4RL", "same_row", "published")
ROBOMIMIC = Format("robomimic", "same_row", "published", is_episode=True)
LEROBOT = Format("LeRobot", "same_row", "published", is_episode=True)


class File(NamedTuple):
    """A file, or one episode of it.

    Attributes:
        read: Returns a column as an array or as `Frames`, until the reader goes on to another.
        lines: Each row's line, in a text file.
    """

    name: str
    format: Format
    columns: Sequence[str]
    read: Callable[..., Any]
    lines: np.ndarray | None = None


class Frames:
    """A column of images that are decoded one at a time, since they are larger before resizing."""

    dtype = np.dtype(np.uint8)
    nbytes = BLOCK_BYTES  # So that it is joined to no other.

    def __init__(self, frames: Iterator[np.ndarray], count: int) -> None:
        self.frames, self._count = frames, count

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        self.frames = itertools.chain([first := next(self.frames)], self.frames)
        return self._count, *first.shape


def npz(path: str, stored: Format | None = None) -> Iterator[File]:
    """Reads an `.npz` file. `stored` is the format of the run in whose folder it lies."""
    with zipfile.ZipFile(path) as archive:
        form = stored or NPZ
        if archive.comment:
            header = dict(json.loads(archive.comment))
            storage.require_version(Path(path), header.get("version", 0), episode_files.VERSION)
            if not stored and "version" in header:
                form = form._replace(origin="stored" if "number" in header else "recorded")
            form = form._replace(action_repeat=header.get("action_repeat", form.action_repeat))

        def read(name: str) -> np.ndarray:
            member = archive.getinfo(f"{name}.npy")
            _require_room(name, member.file_size)
            start = (data := archive.read(member)).index(b"\n", 10) + 1
            shape, is_fortran, dtype = _npy_header(data[:start])
            values = np.frombuffer(data, dtype, offset=start)
            return values.reshape(shape, order="F" if is_fortran else "C")

        yield File(path, form, [name.removesuffix(".npy") for name in archive.namelist()], read)


@functools.lru_cache(1024)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Parses a header once. `np.load` spends most of a short episode's time on that."""
    np.lib.format.read_magic(file := io.BytesIO(header))
    return np.lib.format.read_array_header_1_0(file)


def csv(path: str, tick: Callable[[], None]) -> Iterator[File]:
    """Reads a CSV log. A column is float64, or if it holds any text, an array of objects."""
    if os.path.getsize(path) > _MOST_CSV_BYTES:
        raise UsageError(f"{path} is larger than the limit of 1 GiB for CSV. Split it.")
    rows = csv_rows(Path(path))
    _, names = next(rows, (0, []))
    if twice := [name for name in filter(None, names) if names.count(name) > 1]:
        raise UsageError(f"{path} has two columns named {twice[0]}.")
    rows = (row for row in rows if row[1][0].lower() not in ("total", "totals", "sum"))
    parts, lines, too_long = list[list[np.ndarray]](), list[np.ndarray](), list[int]()
    while chunk := list(itertools.islice(rows, _CHUNK)):
        tick()
        too_long += [line for line, cells in chunk if len(cells) > len(names)]
        lines.append(np.array([line for line, _ in chunk]))
        columns = itertools.zip_longest(names, *(cells for _, cells in chunk), fillvalue="")
        parts.append([_numbers(cells[1:]) for cells in columns])
    if too_long:
        raise UsageError(
            f"{path} has more cells than column names in {listed('line', too_long)}. If its "
            "decimal mark is a comma, separate cells by semicolons."
        )
    if not lines:
        raise UsageError(f"{path} has no row of numbers.")

    def read(name: str) -> np.ndarray:
        column = np.concatenate([part[names.index(name)] for part in parts])
        if not any(_LIST.fullmatch(str(cell)) for cell in column[:2]):
            return column[:, None]
        lists = (re.findall(r"[^][,\s]+", str(cell)) for cell in column)
        return np.stack(list(map(_numbers, itertools.zip_longest(*lists, fillvalue=""))), axis=1)

    yield File(path, CSV, list(filter(None, names)), read, np.concatenate(lines))


def _numbers(cells: Sequence[str]) -> np.ndarray:
    def parsed(cell: str) -> float | str:
        try:
            return float(cell)
        except ValueError:
            return _WORDS.get(cell.lower(), cell)

    values = list(map(parsed, cells))
    return np.array(values, object if str in map(type, values) else float)


def hdf5(path: str) -> Iterator[File]:
    """Reads robomimic's demonstrations, or else arrays that hold all episodes, as D4RL's do."""
    import h5py

    def file_of(name: str, form: Format, group: Any) -> File:
        def read(column: str) -> np.ndarray:  # A tenth of the time of `group[column][()]`.
            data = h5py.h5d.open(group, column.encode())
            data.read(h5py.h5s.ALL, h5py.h5s.ALL, array := _empty(column, data.shape, data.dtype))
            return array

        links: list[bytes] = []
        group.links.visit(links.append)
        groups = {link.rpartition(b"/")[0] for link in links}
        arrays = (x for x in links if x not in groups and not x.startswith(b"metadata/"))
        return File(name, form, [link.decode() for link in arrays], read)

    with h5py.File(path, "r") as file:
        cache = file.id.get_mdc_config()  # By default it grows to 100 MB over many groups.
        cache.min_size = cache.initial_size = cache.max_size = 2**19
        file.id.set_mdc_config(cache)
        if isinstance(demos := file.get("data"), h5py.Group):
            for name in sorted(demos, key=numbers_in):
                yield file_of(f"{path}, {name}", ROBOMIMIC, h5py.h5g.open(demos.id, name.encode()))
        else:
            is_d4rl = "observations" in file and "actions" in file
            yield file_of(path, D4RL if is_d4rl else HDF5, file["/"].id)


def parquet(path: str) -> Iterator[File]:
    """Reads a table whose cells are numbers, lists of numbers or encoded images.

    Its `read` also takes a stretch of rows, and decodes on from the end of the one before.
    """
    require_extra(path, "lerobot", "pyarrow")
    import pyarrow.parquet as pq

    cursors: dict[str, tuple[int, np.ndarray, Iterator[np.ndarray]]] = {}

    def read(name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        if name not in cursors or start < cursors[name][0]:
            batches = table.iter_batches(_CHUNK, columns=[name], use_threads=False)
            parts: Iterator[np.ndarray] = (_from_arrow(name, x.column(0)) for x in batches)
            cursors[name] = 0, next(parts, np.empty((0, 1))), parts
        (offset, part, parts), stop = cursors[name], stop or table.metadata.num_rows
        array = _empty(name, (stop - start, *part.shape[1:]), part.dtype)
        while True:
            rows = part[max(start - offset, 0) : stop - offset]
            np.copyto(array[max(offset - start, 0) :][: len(rows)], rows)
            if offset + len(part) >= stop:
                return array
            offset, part, parts = cursors[name] = offset + len(part), next(parts), parts

    with pq.ParquetFile(path, buffer_size=2**16, pre_buffer=False) as table:
        yield File(path, PARQUET, table.schema_arrow.names, read)


def _from_arrow(name: str, column: Any) -> np.ndarray:
    """Converts a column without `to_numpy`, which would import pandas."""
    from pyarrow import types

    shape = [len(column)]
    while hasattr(column.type, "value_field"):
        if len(lengths := column.value_lengths().unique().to_pylist()) > 1:
            raise ValueError(f"the rows of {name} differ in length")
        column, shape = column.flatten(), [*shape, *lengths]
    column = column.field("bytes") if types.is_struct(column.type) else column
    column = column.cast("int64") if types.is_timestamp(column.type) else column
    is_number = types.is_integer(column.type) or types.is_floating(column.type)
    if is_number and not column.null_count:
        values = np.from_dlpack(column)
    else:
        kind = float if is_number or types.is_boolean(column.type) else object
        values = np.array(column.to_pylist(), kind)
    return values.reshape(shape if shape[1:] else (-1, 1))


def lerobot(path: str) -> Iterator[File]:
    """Reads the episodes of a LeRobot folder of version 2 or 3, given its `meta/info.json`."""
    root, info = Path(path).parents[1], parse_json(read_text(Path(path)))
    if not re.match(r"v[23]\.", version := info["codebase_version"]):
        raise UsageError(f"{root} has LeRobot's format {version}. Only 2 and 3 can be read.")
    kinds = {name: feature["dtype"] for name, feature in info["features"].items()}
    cameras, places = [name for name in kinds if kinds[name] == "video"], dict[Any, Any]()
    # In version 3 episodes share a video, and a table says where each begins.
    for table in _tables(root, "meta/episodes") if cameras else ():
        keys = ("chunk_index", "file_index", "from_timestamp")
        for camera in cameras:
            names = ["episode_index", *(f"videos/{camera}/{key}" for key in keys)]
            for episode, *place in zip(*(table.read(x)[:, 0] for x in names), strict=True):
                places[camera, episode] = dict(zip(keys, place, strict=True))

    def read(table: File, start: int, stop: int, episode: int, frame: int, name: str) -> Any:
        if kinds.get(name) == "image":
            return Frames(_images(table, name, start, stop), stop - start)
        if name not in cameras:
            return table.read(name, start, stop)
        place = {"episode_index": episode, "episode_chunk": episode // info["chunks_size"]}
        place |= places.get((name, episode), {})
        video = root / info["video_path"].format(video_key=name, **place)
        seconds = place.get("from_timestamp", 0) + (frame - 0.5) / info["fps"]
        return Frames(_video(video, max(seconds, 0), stop - start), stop - start)

    for table in _tables(root, "data"):
        episodes, frames = (table.read(key)[:, 0] for key in ("episode_index", "frame_index"))
        starts = np.flatnonzero((np.diff(episodes) != 0) | (np.diff(frames) != 1)) + 1
        for start, stop in itertools.pairwise([0, *starts.tolist(), len(frames)]):
            stretch = functools.partial(read, table, start, stop, episodes[start], frames[start])
            name = f"{root}, episode {episodes[start]}"
            yield File(name, LEROBOT, [*table.columns, *cameras], stretch)


def _tables(root: Path, folder: str) -> Iterator[File]:
    for path in map(str, sorted(root.glob(f"{folder}/*/[!.]*.parquet"))):
        with naming_damage(path):
            yield from parquet(path)


def _images(table: File, name: str, start: int, stop: int) -> Iterator[np.ndarray]:
    with naming_damage(table.name):
        for data in table.read(name, start, stop)[:, 0]:
            yield np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def _video(path: Path, seconds: float, count: int) -> Iterator[np.ndarray]:
    """Yields `count` frames from that time on."""
    with naming_damage(str(path)):
        path.stat()
        options = {
            "input_params": ["-ss", f"{seconds:.6f}"],
            "output_params": ["-frames:v", str(count), "-fps_mode", "passthrough"],
        }
        width, height = next(frames := imageio_ffmpeg.read_frames(str(path), **options))["size"]
        for frame in frames:
            count -= 1
            yield np.frombuffer(frame, np.uint8).reshape(height, width, 3)
        if count:
            raise ValueError(f"it ends {count} frames before its episode")


def _empty(name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    _require_room(name, math.prod(shape) * dtype.itemsize)
    return np.empty(shape, dtype)


def _require_room(name: str, size: int) -> None:
    if size > BLOCK_BYTES and size > (limit := hardware.memory_bytes() / 4):
        raise ValueError(
            f"{name} takes {size / 1e9:.1f} GB, and the limit for one array is a quarter of the "
            f"memory, {limit / 1e9:.1f} GB. Split the file"
        )


def numbers_in(name: str) -> list[int]:
    """Returns a key that sorts `demo_2` before `demo_10`."""
    return list(map(int, re.findall("[0-9]+", name)))


def listed(noun: str, items: Sequence[object], most: int = 20) -> str:
    """Lists the first items, as in `rows 3, 8`, and counts the rest."""
    more = f" and {len(items) - most} more" * (len(items) > most)
    return f"{noun}{'s' * (len(items) > 1)} {', '.join(map(str, items[:most]))}{more}"


@contextlib.contextmanager
def naming_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise UsageError(
            f"Cannot read {name}: {reason.partition(chr(10))[0].rstrip('.')}."
        ) from None
