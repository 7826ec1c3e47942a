"""Other programs' logs: which files make a run, their rows, and what their columns mean."""

import collections
import dataclasses
import heapq
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dreamer_tf.errors import UsageError
from dreamer_tf.runs import storage
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.plots.logs import (
    BEHAVIOR_RETURN,
    EPISODES,
    SB3_STEP,
    Aliases,
    Log,
    Row,
    number,
    table_rows,
)
from dreamer_tf.settings.files import MOST_BYTES, reading
from dreamer_tf.settings.tables import csv_rows

Source = Callable[[], Log]

ANY_SEED = "seed0"  # Ends the `place` of a run whose seed is not in its path.
_ENDED, _IN_ALL = "the sum of l", "the sum of l times the number of monitors"
_MONITOR = ("step", _ENDED), ("step", _IN_ALL), ("train/return", "r"), ("train/length", "l")
_EVALUATIONS = (
    ("step", "timesteps"),
    ("test/return", "results"),
    ("test/length", "ep_lengths"),
    ("test/success", "successes"),
)
_ONE_OF_SEVERAL = re.compile(r"\d+\.monitor\.csv")  # The monitors of a VecEnv, by their rank.
_PEEK = 1000  # Scalars, among which a behaviour's first return is looked for.
_CLEANRL_FOLDER = re.compile(r"(?P<task>.+?)__(?P<method>.+)__\d+__\d+")

# A plain table's columns, by their words in lower case with a space after each.
_ANY_RETURN = r"((mean|avg|average|total|ep|episod(e|ic)) )*(return|reward|score|value)s? (mean )?"
_HEADINGS = {
    "step": r"((env|environment|total|global|num) )*((time ?)?step|frame)s? ",
    "test/return": rf"(mean )?(test|eval|evaluation) {_ANY_RETURN}",
    "train/return": rf"(mean )?train(ing)? {_ANY_RETURN}",
    "task": r"(task|env|environment|game) ((id|name) )?",
    "method": r"(method|algorithm|algo|agent) (name )?",
    "seed": r"(seed|run|trial) ((id|name) )?",
}

_ACTIONS = "actions in all its environments"
_STEPS = {  # What a step means, by a column that shows the program.
    _ENDED: "steps of the monitored environments, in episodes that have ended",
    _IN_ALL: "steps of all the monitored environments",
    "ep_lengths": _ACTIONS,
    "eval/mean_reward": _ACTIONS,
    "time/fps": _ACTIONS,
    "charts/episodic_return": _ACTIONS,
    BEHAVIOR_RETURN: "decisions of all the behaviour's agents",
    "offline": "updates",
}
_RETURNS = {
    "test/return": "evaluations",
    "train/return": "training episodes",
    "rollout/ep_rew_mean": "running means of training episodes, by default of the last 100",
    BEHAVIOR_RETURN: "means of the training episodes since the point before",
}


class Columns(NamedTuple):
    """The columns that are drawn, and the names that the user says a log has for them."""

    axes: Sequence[str] = ()
    aliases: Aliases = ()

    def source(self, path: Path, rows: Iterable[Row] | None, aliases: Aliases = ()) -> Source:
        """Returns a function that reads the log, once. `rows` is a generator not yet started."""
        return lambda: Log(path, self.axes, rows=rows, aliases=(*self.aliases, *aliases))


@dataclasses.dataclass
class Run:
    """A run's logs, with the task and the method under which it is shown.

    Attributes:
        log: Its first file.
        folder: Its name in messages. For a file, or a seed within one, it is not a real folder.
        sources: Functions that each read a log. A column is taken from the first that has it.
        settings: The settings that may tell it from other runs of its method; None if unknown.
        rules: The settings that change what its returns mean, such as the time limit.
        place: For another program, the path that names its task and method if its logs do not.
    """

    log: Path
    folder: Path
    task: str = ""
    method: str = ""
    settings: Mapping[str, str] | None = None
    rules: Mapping[str, str] | None = None
    sources: Sequence[Source] = ()
    place: Path | None = None
    is_task_assumed: bool = False

    @property
    def is_foreign(self) -> bool:
        return self.place is not None

    @property
    def action_repeat(self) -> int:
        return int((self.rules or {}).get("action_repeat", 1))


def is_sb3_progress(path: Path) -> bool:
    return path.name == "progress.csv" and SB3_STEP in next(csv_rows(path), (0, []))[1]


def runs_of_folder(folder: Path, names: Sequence[str], columns: Columns) -> Iterator[Run]:
    """Yields the run that the files `names` of a folder make up, if there is one."""
    found: dict[Path, Source] = {}
    task, method, place = "", "", folder
    if "evaluations.npz" in names:
        path = folder / "evaluations.npz"
        found[path] = columns.source(path, _evaluation_rows(path), _EVALUATIONS)
    paths = [folder / "monitor.csv"] * ("monitor.csv" in names)
    if any(map(_ONE_OF_SEVERAL.fullmatch, names)):
        paths = sorted(path for path in folder.iterdir() if _ONE_OF_SEVERAL.fullmatch(path.name))
    if paths:
        path, task = folder / "*.monitor.csv" if paths[1:] else paths[0], _env_id(paths[0])
        found[path] = columns.source(path, _monitor_rows(paths), _MONITOR)
    if "progress.csv" in names:
        found[folder / "progress.csv"] = columns.source(folder / "progress.csv", None)
    elif paths := sorted(folder / name for name in names if "tfevents" in name):
        path = folder / "*tfevents*"
        found[path] = columns.source(path, _event_rows(paths, Console().warn))
        first = itertools.islice(_event_rows(paths, lambda _: None), _PEEK)
        if named := _CLEANRL_FOLDER.fullmatch(folder.name):
            task, method, place = named["task"], named["method"], folder.parent / ANY_SEED
        elif any(BEHAVIOR_RETURN in row for row in first):
            task, place = folder.name, folder.parent
    if found:
        yield Run(next(iter(found)), folder, task, method, sources=[*found.values()], place=place)


def runs_of_file(path: Path, columns: Columns) -> list[Run]:
    """Returns the runs of a file that is not part of its folder's run.

    Raises:
        UsageError: It is a CSV file, but holds no learning curves.
    """
    if path.name in ("monitor.csv", "progress.csv") or _ONE_OF_SEVERAL.fullmatch(path.name):
        return []
    if path.name.endswith("monitor.csv"):
        source = columns.source(path, _monitor_rows([path]), _MONITOR)
        place = path.with_name(path.name.removesuffix("monitor.csv").rstrip("._-") or path.name)
        return [Run(path, path, _env_id(path), sources=[source], place=place)]
    return list(_runs_of_table(path, columns)) if path.suffix.lower() in (".csv", ".tsv") else []


def described(run: Run, log: Log, xaxis: str, yaxis: str, scale: float) -> str:
    """Says which columns a curve was taken from, and what they mean."""
    x, y = log.column(xaxis), log.column(yaxis)
    y_meaning = _RETURNS.get(y) or (log.is_ordered and _RETURNS.get(yaxis))
    if log.has(EPISODES) and y.startswith("train/"):
        y_meaning = "means of training episodes, weighted by their number"
    x_meaning = "the log does not say what it counts" if run.is_foreign else "environment steps"
    x_meaning += f", {run.action_repeat} for each action" * (run.action_repeat > 1)
    x_meaning = next((_STEPS[key] for key in _STEPS if key in log.columns), x_meaning)
    y += f" ({y_meaning})" if y_meaning else ""
    x += f" ({x_meaning})" * (x == log.column("step")) + f" times {scale:g}" * (scale != 1)
    assumed = f" It names no task, so it is shown with {run.task}." * run.is_task_assumed
    return f"{run.method}: {y} over {x}, from {log.path.name}.{assumed}"


def _evaluation_rows(path: Path) -> Iterator[Row]:
    """Yields a row for each episode and array. The arrays are `[evaluations, episodes]`."""
    try:
        with reading(path):
            arrays = storage.read_arrays(path, version=0)[1]
        steps = arrays.pop("timesteps").tolist()
        for name, array in arrays.items():
            for step, values in zip(steps, array, strict=True):
                yield from ({"timesteps": step, name: value} for value in np.ravel(values).tolist())
    except (storage.DamagedFile, KeyError, TypeError, ValueError):
        Console().warn(f"Left out {path}: it is damaged, or not as EvalCallback writes it.")


def _env_id(monitor: Path) -> str:
    with reading(monitor), monitor.open(encoding="utf-8-sig", errors="replace") as file:
        found = re.search(r'env_id"+: *"+([^"]+)', file.readline(MOST_BYTES))
    return found[1] if found and found[1] != "None" else ""


def _monitor_rows(paths: Sequence[Path]) -> Iterator[Row]:
    """Yields the episodes of a VecEnv's monitors in order. Its environments step together."""
    column = _IN_ALL if paths[1:] else _ENDED

    def counted(path: Path) -> Iterator[Row]:
        steps = 0.0
        for row in table_rows(path):
            steps += number(row.get("l")) * len(paths)
            yield row | {column: steps}

    return heapq.merge(*map(counted, paths), key=lambda row: row[column])


def _event_rows(paths: Sequence[Path], warn: Callable[[str], None]) -> Iterator[Row]:
    """Yields a row for each scalar in TensorBoard's files."""
    from tensorboard.compat.proto import event_pb2, types_pb2
    from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow
    from tensorboard.util.tensor_util import make_ndarray

    for path in paths:
        try:
            with reading(path):  # TensorBoard's own loaders would import TensorFlow.
                reader = pywrap_tensorflow.PyRecordReader_New(str(path))
                while True:
                    reader.GetNext()
                    event = event_pb2.Event.FromString(reader.record())
                    for value in event.summary.value:
                        tensor = value.tensor  # TensorFlow 2 writes scalars so.
                        if value.HasField("simple_value"):
                            yield {"step": event.step, value.tag: value.simple_value}
                        elif tensor.dtype == types_pb2.DT_FLOAT and not tensor.tensor_shape.dim:
                            yield {"step": event.step, value.tag: make_ndarray(tensor).item()}
        except errors.OpError as error:
            # The end, or a record that is still being written.
            if not isinstance(error, errors.OutOfRangeError) and "truncated" not in error.message:
                warn(f"Left out the rest of {path}: {error.message.replace(str(path), 'it')}.")


def _runs_of_table(path: Path, columns: Columns) -> Iterator[Run]:
    """Yields a run for each task, method and seed of a plain table. Rows may be in any order."""
    if len(head := list(itertools.islice(csv_rows(path), 2))) < 2:
        raise UsageError(f"{path} has no rows.")
    _, header = head[0]
    aliases = [*columns.aliases, *_aliases_in(path, header, columns)]
    keys = {kind: _headed(header, _HEADINGS[kind]) for kind in ("task", "method", "seed")}
    names = list(itertools.chain(*keys.values()))

    def new_log(rows: Iterable[Row] = ()) -> Log:
        return Log(path, columns.axes, rows=rows, aliases=aliases, is_ordered=False)

    blank = new_log([dict.fromkeys(header)])
    if columns.axes and not blank.has(x := columns.axes[0]):
        raise UsageError(
            f"{path} has no column for {x} among: {', '.join(header)}. "
            f"Name one with --columns {x} COLUMN."
        )
    logs = collections.defaultdict[tuple[str, ...], Log](new_log)
    episode, step = _headed(header, "episodes? "), blank.column("step")
    is_doubted = episode and "step" in columns.axes and ("step", step) not in columns.aliases
    latest: dict[tuple[str, ...], tuple[float, float]] = {}
    for row in table_rows(path, may_be_cut=False):
        logs[values := tuple(row.get(name, "") for name in names)].add(row)
        if is_doubted:
            now = number(row.get(episode[0])), number(row.get(step))
            before, latest[values] = latest.get(values, now), now
            if now[0] > before[0] and now[1] < before[1]:
                raise UsageError(
                    f"In {path}, {step} falls at {episode[0]} {now[0]:g}, so it may count the "
                    f"steps of one episode. If it counts all, give --columns step {step}."
                )
    filled = {name for values in logs for name in itertools.compress(names, values)}
    for values, log in logs.items():
        cells = {name: value for name, value in zip(names, values, strict=True) if value}
        if lacking := filled - cells.keys():
            Console().warn(f"Left out the rows of {path} that have no {min(lacking)}.")
            continue
        task, method, seed = (" ".join(filter(None, map(cells.get, x))) for x in keys.values())
        folder = Path(" ".join([str(path), *(f"{name}={x}" for name, x in cells.items())]))
        place = path.with_suffix("") / (ANY_SEED if seed else "")
        yield Run(path, folder, task, method, sources=[lambda log=log: log], place=place)


def _aliases_in(path: Path, header: Sequence[str], columns: Columns) -> Iterator[tuple[str, str]]:
    """Yields a plain table's columns for steps and returns, where the user has named none."""
    named = {word for pair in columns.aliases if pair[1] in header for word in pair}
    free = [name for name in header if name not in named]
    for name in ("step", "test/return", "train/return"):
        # A return that does not say of which kind it is serves for both.
        found = _headed(free, _HEADINGS[name]) or _headed(free, _ANY_RETURN) * (name != "step")
        if found[1:] and name in columns.axes and name not in named:
            raise UsageError(
                f"In {path}, {name} could be {' or '.join(found)}. "
                f"Choose with --columns {name} COLUMN."
            )
        if len(found) == 1:
            yield name, found[0]


def _headed(header: Sequence[str], pattern: str) -> list[str]:
    """Lists the names whose words match, in any letter case and with anything between them."""

    def words(name: str) -> str:
        return "".join(f"{word.lower()} " for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", name))

    return [name for name in header if re.fullmatch(pattern, words(name))]
