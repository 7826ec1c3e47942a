"""`--old_episodes`: keeps the episodes of two environments out of one replay, unless asked."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dreamer_tf.engine.loop.checkpoint import require_same
from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.engine.options import require_choice
from dreamer_tf.envs import factories
from dreamer_tf.errors import UsageError
from dreamer_tf.replay.episode_files import EpisodeFiles
from dreamer_tf.runs import migrations, storage
from dreamer_tf.runs.checkpoints import Checkpoints
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.settings.schema import Tag

RECORD = "environment.json"
_DROPPED = "episodes-until-step"


def dropped_steps(logdir: Path) -> int:
    """Returns the step up to which episodes were dropped, as far as their folders still exist."""
    steps = (path.name.removeprefix(_DROPPED) for path in logdir.glob(f"{_DROPPED}*"))
    return max((int(step) for step in steps if step.isdecimal()), default=0)


class OldEpisodes:
    """Compares a run's environment with that of the last start which collected episodes.

    Args:
        factory: The fingerprint of the function that takes the task's place, if any.

    Attributes:
        has_other_factory: Whether its code has changed, so that returns are not comparable.

    Raises:
        UsageError: The environment differs, and `old_episodes` does not say what to do.
    """

    def __init__(
        self, config: LoopConfig, factory: factories.Fingerprint | None, console: Console
    ) -> None:
        self._config, self._console, self._folder = config, console, RunFolder(config.logdir)
        self._drops = self.has_other_factory = False
        self._record: dict[str, Any] = {
            "env_kwargs": config.stored()["env_kwargs"],
            "factory": factory or {"name": config.task},
            "has_dropped": config.old_episodes == "drop",
        }
        self._sources: Mapping[str, str] = {}  # Those of the last start.
        self._has_episodes = not config.offline and any(self._folder.episodes.glob("*.npz"))
        if self._has_episodes:
            self._compare(self._folder.saved_settings())
        elif (path := self._folder.path / RECORD).is_file():  # Its best score may be another's.
            self._sources = (before := _read(path))["sources"]
            differing, _ = factories.compare(before["factory"], self._record["factory"])
            self.has_other_factory = bool(differing) and not config.offline

    def compare_sources(self, sources: Mapping[str, str]) -> None:
        """Takes the hashes of the user's modules, which only an open environment can name."""
        config = self._config
        self._record |= {"sources": sources} if sources else {}
        edited = [name for name, old in self._sources.items() if old != sources.get(name, old)]
        self.has_other_factory |= bool(edited)
        if self._has_episodes:
            changes = [f"an earlier version of the module {name}" for name in edited]
            require_choice(config.old_episodes, config.logdir, changes)
            self._drops |= bool(edited) and config.old_episodes == "drop"
            if config.old_episodes == "drop" and not self._drops:
                self._console.say("The old episodes were already dropped, so the newer ones stay.")

    @contextlib.contextmanager
    def settled(self) -> Iterator[None]:
        """Moves dropped episodes aside while the run is loaded, and back if that fails."""
        episodes, aside = self._folder.episodes, None
        if self._drops:
            entries = EpisodeFiles(episodes, self._folder.episode_index, lambda _: None).entries
            held = sum(entry.rows - 1 for entry in entries) * self._config.action_repeat
            # The checkpoint has the count too, in case the user has deleted the earlier folders.
            newest = Checkpoints(self._folder.checkpoints).newest(lambda _: None)
            counted = newest["counted"]["dropped_steps"] if newest else 0
            name = f"{_DROPPED}{max(counted, dropped_steps(self._folder.path)) + held}"
            aside = storage.set_aside(episodes, name, "")
        try:
            yield
        except BaseException:
            if aside:
                aside.rename(episodes)
            raise
        if aside:
            self._console.say(f"Replay starts empty. The old episodes are now in {aside}.")
        if not self._config.offline:
            storage.write_json(self._folder.path / RECORD, migrations.ENVIRONMENT, self._record)

    def _compare(self, saved: Mapping[str, Any]) -> None:
        config, now, path = self._config, self._record, self._folder.path / RECORD
        require_same(config, saved, config.tagged(Tag.EPISODES), f"episodes in {config.logdir}")
        before = _read(path) if path.is_file() else _presumed(saved, now)
        differing, unknown = factories.compare(before["factory"] or now["factory"], now["factory"])
        self.has_other_factory, self._sources = bool(differing), before["sources"]
        changes = [f"another factory (its {differing[0]} differs)"] if differing else []
        if before["env_kwargs"] != now["env_kwargs"]:
            changes.append(f"--env_kwargs '{json.dumps(before['env_kwargs'])}'")
        require_choice(config.old_episodes, config.logdir, changes)
        # The same command, run again after a stop, must not drop what it has collected.
        self._drops = now["has_dropped"] and bool(changes or not before["has_dropped"])
        if not config.old_episodes and (unknown or not before["factory"]):
            why = f"its {unknown[0]} cannot be compared" if unknown else "the run has no record"
            self._console.say(
                f"It is unknown whether the factory is the same as before, since {why}. The old "
                "episodes stay; --old_episodes drop moves them aside."
            )


def _read(path: Path) -> Mapping[str, Any]:
    def parse(record: Mapping[str, Any]) -> dict[str, Any]:
        known = {key: dict(record[key]) for key in ("env_kwargs", "factory")}
        known["sources"] = dict(record.get("sources", {}))  # Only a user's own task has any.
        return known | {"has_dropped": record["has_dropped"]}

    try:
        return storage.read_json(path, migrations.ENVIRONMENT, parse)
    except storage.DamagedFile as error:
        raise UsageError(f"Cannot read {path}: {error}. Repair or delete it.") from None


def _presumed(saved: Mapping[str, Any], now: Mapping[str, Any]) -> Mapping[str, Any]:
    """Infers the record of a run that has none. Its task gives only the factory's name."""
    name = now["factory"].get("name")
    task = str(saved.get("task", name))
    is_told = name == task or (name and task.startswith("py_"))
    return {
        "env_kwargs": saved.get("env_kwargs", now["env_kwargs"]),
        "factory": {"name": task} if is_told else None,
        "sources": {},
        "has_dropped": False,
    }
