"""`dreamer data`: says how a source will be read, and lists every flaw. Imports no TensorFlow."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from dreamer_tf.consent import Consent
from dreamer_tf.engine.evaluation import describe_returns
from dreamer_tf.engine.loop import agents, command, pools
from dreamer_tf.engine.loop.session import task_of
from dreamer_tf.errors import UsageError
from dreamer_tf.replay.bounds import REWARD, OutlierBounds
from dreamer_tf.replay.datasets.config import DatasetConfig
from dreamer_tf.replay.datasets.dataset import Dataset
from dreamer_tf.replay.datasets.keys import NEXT, Keys, role_of
from dreamer_tf.replay.datasets.loading import Loader
from dreamer_tf.replay.episode_files import TRANSITION_KEYS, field, key_of
from dreamer_tf.runs.console import Console, markdown
from dreamer_tf.settings.flags import CommandLine

_USAGE = """\
Says how --dataset will read a source: its episodes, keys, ranges and returns, and every flaw.

usage: dreamer data PATH [PATH ...] [--flag value ...]

It takes the trainer's flags. --agent and --task decide what is observed, and a task the bounds.
"""
_ROLES = {
    "first": "first row",
    "last": "last row",
    "done": "last row",
    "terminal": "terminated",
    "timeout": "truncated",
    "episode": "episode",
    "time": "clock",
}


def main(arguments: Sequence[str]) -> None:
    given, paths = CommandLine([*agents.all_configs(), Consent], ()).parse_with_words(arguments)
    if CommandLine([DatasetConfig]).shows_help(given, _USAGE):
        return
    if not (paths := [*paths, *given.get("dataset", ())]):
        raise UsageError("data takes the path of a dataset, as in: dreamer data log.csv")
    chosen = command.with_presets({"cloning": 1} | given | {"dataset": paths, "offline": True})
    config, console = command.resumed_config({}, chosen, to_train=False), Console()
    flaws, spec, boxes = list[str](), None, None
    if task := task_of(config):
        with contextlib.closing(pools.start(task, "evaluation", 1, config, console)) as pool:
            spec, boxes = pools.spaces_of(pool, task, config, console.say), pool.observation_spaces
    loader = Loader(config, spec, console.say, flaws.append)
    try:
        dataset = loader.load()
    except UsageError as error:
        flaws.append(str(error))
    else:
        header = "Key", "Role", "Columns", "Shape", "Lowest", "Highest"
        table = _table(dataset, next(iter(loader.keys.values())))
        console.say(f"\n{markdown([header, *table], 4)}\n")
        lengths = [(entry.rows - 1) * loader.config.action_repeat for entry in dataset.entries]
        console.say(f"Episodes have {min(lengths)} to {max(lengths)} steps.")
        if not loader.config.imitates:
            console.say(describe_returns(loader.returns))
        numbers = [field(k) for k, x in dataset.spec.observations.items() if x.kind == "numbers"]
        declared = {field(key): box for key, box in (boxes or dataset.declared).items()}
        bounds = OutlierBounds(config.outlier_factor, declared, console.warn)
        dataset.fit(bounds, [*numbers, REWARD])
    for flaw in flaws:
        console.say(flaw)
    if flaws:
        raise UsageError(f"The data has {len(flaws)} flaw{'s' * (len(flaws) > 1)}, listed above.")
    console.say("The data has no flaw.")


def _table(dataset: Dataset, keys: Keys) -> Iterator[Sequence[str]]:
    """Yields a table row for each column of the first file, with the range of its values."""
    spec = dataset.spec
    shapes = {field(key): x.prepared_shape for key, x in spec.observations.items()}
    shapes |= {"action": spec.actions.shape, "reward": ()}
    ranges = _ranges(dataset, [x for x in shapes if x not in map(field, spec.images)])
    for name, columns in keys.used.items():
        role = name if name in TRANSITION_KEYS else "observation"
        role = _ROLES[str(role_of(name))] if name in keys.marks else role
        role = "next observation" if name.startswith(NEXT) else role
        extremes, shape = ranges.get(name, np.zeros((0, len(columns)))), str(shapes.get(name, ""))
        if extremes.shape[1] != len(columns):
            extremes = np.array([[extremes[0].min()], [extremes[1].max()]])
            columns = [", ".join(columns)]
        for column, numbers in zip(columns, extremes.T, strict=True):
            cells = [f"{number:.6g}" for number in numbers] or ["", ""]
            yield key_of(name.removeprefix(NEXT)), role, column, shape, *cells
    for name, columns in keys.unused.items():
        yield name, "not read", ", ".join(columns), "", "", ""


def _ranges(dataset: Dataset, keys: Sequence[str]) -> dict[str, np.ndarray]:
    """Returns the minimum and maximum of each entry, as `[2, entries]` for each key."""
    ranges: dict[str, np.ndarray] = {}
    for _, rows, starts in dataset.blocks(keys):
        rows["action"] = dataset.spec.actions.columns(rows["action"])
        for key, values in rows.items():
            values = np.delete(values, starts, axis=0) if key in TRANSITION_KEYS else values
            values = np.vstack([values.reshape(len(values), -1), *ranges.get(key, ())])
            ranges[key] = np.array([np.fmin.reduce(values), np.fmax.reduce(values)])
    return ranges
