"""Reads each file of a run's sources once, checks it, and says how it was read."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np
from gymnasium.spaces import Box

from dreamer_tf import own_code
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spec import MASK, ObservationSpec, Spec, describe_observations
from dreamer_tf.errors import UsageError
from dreamer_tf.replay.datasets import checks, inference
from dreamer_tf.replay.datasets.config import NO_REWARD, DatasetConfig
from dreamer_tf.replay.datasets.dataset import Dataset, Table
from dreamer_tf.replay.datasets.formats import BLOCK_BYTES, NPZ, File, naming_damage
from dreamer_tf.replay.datasets.keys import Keys, is_mark
from dreamer_tf.replay.datasets.rows import Contents, Report, Rows, contents_of
from dreamer_tf.replay.datasets.sources import Source, open_source
from dreamer_tf.replay.episode_files import Entry, Episode, field
from dreamer_tf.runs.console import Console

Config = TypeVar("Config", bound=DatasetConfig)

_QUIET_SECONDS = 3.0
_LAYOUTS = {"same_row": "that it was taken from", "next_row": "that it led to"}


def load(
    config: Config, spec: Spec | None, say: Callable[[str], None], check_stop: Callable[[], None]
) -> tuple[Config, Dataset]:
    """Returns the settings as the data completes them, and the data. `spec` is the task's.

    Raises:
        UsageError: The first problem in the data.
    """
    if config.imitates and not config.cloning_weight:
        raise UsageError(
            "A dataset with no rewards (--dataset_reward none) can only be imitated, with "
            "--offline and --cloning. Give it a reward function, or drop it with --dataset ''."
        )
    dataset = (loader := Loader(config, spec, say, _refuse, check_stop)).load()
    return loader.config, dataset


def _refuse(flaw: str) -> None:
    raise UsageError(flaw) from None


class Loader(Generic[Config]):
    """Loads a dataset. It unpacks observations at once, and actions when their range is known.

    Attributes:
        config: The settings. With no task, loading fills in those that follow from the data.
        keys: For each set of columns that a file has had, how they were read.
        returns: The return of each episode.
    """

    def __init__(
        self,
        config: Config,
        spec: Spec | None,
        say: Callable[[str], None],
        report: Report,
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self.config, self.keys, self.returns = config, dict[object, Keys](), list[float]()
        self._task, self._say, self._report, self._check_stop = spec, say, report, check_stop
        self._observations = spec.observations if spec else {}
        self._table, self._size = Table(), 0
        self._places: dict[str, int] = {}  # Each column's position, so all files share one order.
        self._batches: list[tuple[Source, Rows, int]] = []  # Each with its first row in the table.
        self._entries, self._starts = list[Entry](), list[int]()
        self._images: dict[int, Callable[[], Episode]] = {}
        self._lacks_last: set[int] = set()  # Episodes with a made-up last observation.
        self._progress, self._due = "", time.monotonic() + _QUIET_SECONDS

    def load(self) -> Dataset:
        sources = [open_source(name, self._say, self._tick) for name in self.config.dataset]
        self._declared = next((source.spec for source in sources if source.spec), None)
        with np.errstate(invalid="ignore", over="ignore"):  # Such values are reported.
            for source, files in self._batches_of(sources):
                with self._reporting():
                    self._add_observations(source, Rows(files, self.config, self._report))
            if not self._entries:
                raise UsageError(f"No episode of {', '.join(self.config.dataset)} can be used.")
            self._describe()
            self._add_steps(spec := self._task or self._inferred())
        boxes = {key: box for source in sources for key, box in source.declared.items()}
        data = Dataset(self._entries, spec, boxes, self._table, self._starts, self._images)
        if self.config.dataset_reward not in (None, NO_REWARD):
            self._label(data, str(self.config.dataset_reward))
        count, repeat = len(data.entries), self.config.action_repeat
        held = f", if each action was held for {repeat}" * (repeat > 1)
        self._say(
            f"The dataset has {(data.rows - count) * repeat} steps in {count} episodes{held}."
        )
        return data

    def _batches_of(self, sources: Sequence[Source]) -> Iterator[tuple[Source, list[Contents]]]:
        """Yields files in batches of similar small ones, since each check has a fixed cost."""
        names = {key: (source, name) for source in sources for key, name in source.names.items()}
        batch, kind, size, owner = list[Contents](), None, 0, sources[0]
        for number, (source, name) in enumerate(names.values(), start=1):
            self._tick(progress := f"file {number} of {len(names)}")
            for file in self._contents(source, name):
                self._tick(f"{progress}, at {file.name}")
                arrays = file.arrays.values()
                shapes = [(array.dtype.char, array.shape[1:]) for array in arrays]
                if batch and (id(source), file.keys, shapes) != kind:
                    yield owner, batch
                    batch, size = [], 0
                batch.append(file)
                owner, kind = source, (id(source), file.keys, shapes)
                if (size := size + sum(array.nbytes for array in arrays)) >= BLOCK_BYTES:
                    yield owner, batch
                    batch, size = [], 0
        if batch:
            yield owner, batch

    def _contents(self, source: Source, name: str) -> Iterator[Contents]:
        with self._reporting(), naming_damage(name):
            for file in source.reader(name):
                with self._reporting(), naming_damage(file.name):
                    if not self._observations:  # Its arrays are read for their spaces too.
                        file = file._replace(read=functools.cache(file.read))
                    yield contents_of(file, self._keys_of(file))

    def _keys_of(self, file: File) -> Keys:
        """Decides how a file is read. The first file also decides the observations and rewards."""
        if (kind := (file.format, frozenset(file.columns))) not in self.keys:
            places, config = self._places, self.config
            columns = sorted(file.columns, key=lambda name: places.setdefault(name, len(places)))
            keys = Keys(file._replace(columns=columns), config)
            if config.cloning and not (
                self.keys or config.dataset_reward or "reward" in keys.present
            ):
                self.config = config.model_copy(update={"dataset_reward": NO_REWARD})
            self._observations = self._observations or inference.observations_in(
                file, keys, self._declared, config, self._say
            )
            keys.choose(self._observations, self.config)
            self.keys[kind] = keys
        return self.keys[kind]

    def _add_observations(self, source: Source, rows: Rows) -> None:
        episodes, start = rows.episodes(), self._size
        # Images are large, so they stay in a file that is one episode in replay's own layout.
        stay = not rows.is_same_row and rows.is_first.sum() == len(rows.names) == len(episodes)
        images = {key: each for key, each in self._observations.items() if stay and each.is_image}
        for key, observed in self._observations.items():
            blocks = checks.observations(rows, field(key), observed)
            for block in () if key in images else blocks:
                self._table.write(field(key), start, block)
                start += len(block)
                self._tick()
            start = self._size
        for key in rows.arrays.keys() - {"action", "reward", MASK}:
            del rows.arrays[key]
        self._batches.append((source, rows, start))
        self._size += rows.count + rows.is_same_row * int(rows.is_first.sum())
        for name, first, length, lacks_last in episodes:
            self._entries.append(Entry(number := len(self._entries) + 1, name, length))
            self._starts.append(start + first)
            if lacks_last:
                self._lacks_last.add(number)
            if images:
                again = source, name, rows.keys, images, self.config
                self._images[number] = functools.partial(_images_in, *again)

    def _add_steps(self, spec: Spec) -> None:
        config, clipped = self.config, 0
        while self._batches:
            source, rows, start = self._batches.pop(0)
            if (repeat := rows.format.action_repeat) not in (None, config.action_repeat):
                problem = f"with --action_repeat {repeat}, but this run has {config.action_repeat}"
                self._report(f"{rows.names[0]} was recorded {problem}.")
            theirs = (source.spec or spec).actions
            vectors, rewards = np.zeros((rows.count, spec.actions.size), "f4"), np.zeros(rows.count)
            with self._reporting():
                rewards = rows.shaped("reward", ()) if "reward" in rows.arrays else rewards
                vectors, count = checks.actions(rows, spec, theirs, config.dataset_clip)
                clipped += count
            self.returns += rows.returns(rewards)
            self._table.write("action", start, rows.stored(vectors))
            self._table.write("reward", start, rows.stored(rewards))
            self._table.write("discount", start, rows.stored(rows.discounts, 1))
        if config.dataset_clip:
            self._say(f"Clipped {clipped} action{'s' * (clipped != 1)} to the bounds.")

    def _inferred(self) -> Spec:
        """Infers the spec, and saves it in the settings so that a later task must match it."""
        config, seen, batches = self.config, self._observations, [x[1] for x in self._batches]
        if self._declared:
            actions = self._declared.actions
        elif config.action_bounds:
            actions = Actions.from_gym(Box(-np.inf, np.inf, batches[0].arrays["action"].shape[1:]))
        else:
            choices = seen[MASK].size if MASK in seen else 0
            actions = inference.actions_in(batches, choices, self._say, self._report)
        actions = actions.within(config.action_bounds) if config.action_bounds else actions
        repeats = filter(None, (rows.format.action_repeat for rows in batches))
        changes = {
            "observation_keys": tuple(seen),
            "action_bounds": config.action_bounds or actions.bounds,
            "action_repeat": next(repeats, 1)
            if config.action_repeat == 1
            else config.action_repeat,
        }
        self.config, keys = config.model_copy(update=changes), batches[0].keys
        names = ", ".join(sorted(keys.unused.keys() - {"reward"}))
        if names and not (config.observation_keys or keys.format.has_our_names):
            self._say(f"Not used as observations: {names}. --observation_keys can add them.")
        low, high = (_bounds(side) for side in (actions.low, actions.high))
        is_guessed = actions.discrete and not self._declared
        hint = " If they are amounts, not choices, give --action_bounds." * is_guessed
        self._say(f"The {'discrete ' * actions.discrete}actions go from {low} to {high}.{hint}")
        self._say(describe_observations(seen))
        return Spec(seen, actions, MASK in seen and bool(actions.counts))

    def _describe(self) -> None:
        """Says how layouts and episode ends were read, and refuses a setting that had no effect."""
        config, batches = self.config, [rows for _, rows, _ in self._batches]
        forms = dict.fromkeys(rows.format for rows in batches)
        if config.dataset_layout and all(form.layout != config.dataset_layout for form in forms):
            raise UsageError("--dataset_layout contradicts the layout that the data's format has.")
        if config.dataset_keys and all(form.has_our_names for form in forms):
            raise UsageError("--dataset_keys is for logs, and not for a run's episodes or Minari.")
        for form in (form for form in forms if form != NPZ and not form.has_our_names):
            flag = f" (--dataset_layout {form.layout})" * (form.origin == "plain")
            place = f"in the row of the observation {_LAYOUTS[form.layout]}"
            self._say(f"Read as {form.name}, with each action {place}{flag}.")
        if config.dataset_done and not any(rows.needs_done for rows in batches):
            self._say(
                "--dataset_done has no effect, since the data says how each of its episodes ends."
            )
        if marks := sorted({key for rows in batches for key in rows.marked_by}):
            real = sum(int((rows.is_step & (rows.discounts == 0)).sum()) for rows in batches)
            kinds = f"Terminated: {real}. Truncated: {len(self._entries) - real}."
            self._say(f"Episodes are split by {', '.join(marks)}. {kinds}")
        elif any(x.is_same_row and x.format.origin == "plain" and not x.has_next for x in batches):
            self._say(
                "No column marks episodes, so each file is one episode. If a column numbers them, "
                "name it with --dataset_keys episode=COLUMN."
            )
        for notice in {k: x for rows in batches[::-1] for k, x in rows.notices.items()}.values():
            self._say(notice)
        for key in () if all(x.has_our_names for x in forms) else self._observations:
            if is_mark(field(key)):
                self._say(f"{key} is an observation, so it does not end episodes.")
        if config.imitates:
            self._say(
                "There are no rewards, so the policy can only imitate (--offline --cloning 1)."
            )

    def _label(self, data: Dataset, name: str) -> None:
        """Gives each step the reward that the user's function returns for it."""
        function = own_code.load("dataset_reward", name)
        arguments = "observation", "action", "next_observation"
        own_code.require_callable("dataset_reward", name, function, arguments)
        self._say(f"The rewards are those of {name}.")
        keys = {key: field(key) for key in data.spec.observations}
        for entry in data.entries:
            self._tick(f"the rewards of episode {entry.number} of {len(data.entries)}")
            episode = data.read(entry, [*keys.values(), "action"])
            seen = [{key: episode[keys[key]][row] for key in keys} for row in range(entry.rows)]
            if entry.number in self._lacks_last:
                seen[-1] = {}
            rewards = np.zeros(entry.rows, np.float32)
            for row, action in enumerate(data.spec.actions.columns(episode["action"][1:]), start=1):
                try:
                    reward = function(seen[row - 1], action, seen[row])
                except Exception as error:
                    if seen[row]:
                        raise
                    raise UsageError(
                        f"--dataset_reward {name} raised {error!r:.60} at the last step of "
                        f"{entry.name}. The data lacks that step's next_observation, so it is "
                        "empty. Record it, or return the final reward when it is empty."
                    ) from None
                try:
                    rewards[row] = np.asarray(reward, np.float32).item()
                except (TypeError, ValueError):
                    rewards[row] = math.nan
                if not math.isfinite(rewards[row]):
                    place = f"for step {row} of {entry.name}, which is not one finite number"
                    raise UsageError(f"--dataset_reward {name} returns {reward!r:.40} {place}.")
            self._table.write("reward", self._starts[entry.number - 1], rewards)
            self.returns[entry.number - 1] = rewards.sum(dtype=float)

    def _tick(self, progress: str = "") -> None:
        """Checks for a stop signal, and prints the progress of a long load."""
        self._check_stop()
        self._progress = progress or self._progress
        if time.monotonic() > self._due:
            Console().say(f"Loading the dataset: {self._progress}.")
            self._due = time.monotonic() + _QUIET_SECONDS

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        """Reports a problem after which a file cannot be read further."""
        try:
            yield
        except UsageError as error:
            self._report(str(error))


def _images_in(
    source: Source, name: str, keys: Keys, images: dict[str, ObservationSpec], config: DatasetConfig
) -> Episode:
    with naming_damage(name):
        rows = Rows([contents_of(file, keys) for file in source.reader(name)], config, _refuse)
    blocks = {field(key): checks.observations(rows, field(key), x) for key, x in images.items()}
    return {key: np.concatenate(list(each)) for key, each in blocks.items()}


def _bounds(side: Sequence[float | None]) -> str:
    return f"[{', '.join('no bound' if bound is None else f'{bound:.6g}' for bound in side)}]"
