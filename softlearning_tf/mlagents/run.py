"""A run as the YAML and the flags describe it, and its games. Imports no TensorFlow."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pydantic

from dreamer_tf import seeds
from dreamer_tf.consent import Code
from dreamer_tf.envs import rendering, simulators
from dreamer_tf.envs.config import Keys, Keywords, ObservationKind, TaskConfig
from dreamer_tf.envs.tasks import Task, find_task
from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.guard.config import GuardConfig
from dreamer_tf.runs.console import Console
from dreamer_tf.settings.schema import Precision
from softlearning_tf.mlagents.config import Document
from softlearning_tf.mlagents.curriculum import Curriculum
from softlearning_tf.mlagents.games import Game
from softlearning_tf.mlagents.gym_game import GymGame
from softlearning_tf.mlagents.results import Results
from softlearning_tf.mlagents.unity.player import EDITOR_PORT, Player


class Options(GuardConfig):
    """The flags that the YAML has no key for."""

    task: str | None = None
    """Train without Unity, on gym_<id>, gym_<module>:<id>, py_<module>:<function>,
    dmc_<domain>_<task> or atari_<game>."""
    env_kwargs: Keywords = pydantic.Field(default_factory=dict)
    """The keyword arguments of --task, as JSON."""
    observation: ObservationKind | None = None
    """Which observations of --task to learn from. Unset: all, or for dmc_ the state."""
    observation_keys: Keys | None = None
    """Learn from these keys of --task alone, separated by commas."""
    find_images: bool = True
    """Give every image of --task to the visual encoder, and not only uint8 [H, W, C]."""
    behavior: str | None = None
    """The behaviour that --task trains or record plays, if there are several."""
    deterministic: bool = False
    """Always take the policy's likeliest action."""
    precision: Precision | None = None
    """16 is loss-scaled float16. Unset: 16 on a GPU, and otherwise 32."""
    tf32: bool = False
    """Let a GPU multiply float32 numbers faster, with 10 bits of mantissa."""
    devices: str = "auto"
    """cpu, or the number of a GPU. auto is the first GPU, if there is one."""


def code_of(stored: Mapping[str, Any]) -> Code:
    """Describes the code that a run's `stored` settings would run: a task, or else a player."""
    if task := stored["options"].get("task"):
        kwargs = stored["options"].get("env_kwargs")
        return Code.of_task(str(task), {"task": task, "env_kwargs": kwargs})
    settings = stored["document"].get("env_settings") or {}
    player = settings.get("env_path") and os.path.abspath(os.path.expanduser(settings["env_path"]))
    return Code({"env_path": player, "env_args": settings.get("env_args")}, is_built_in=not player)


@dataclasses.dataclass(frozen=True)
class Run:
    """A run's settings, with its seed chosen. If it `records_video`, its task must render."""

    document: Document
    options: Options
    results: Results
    records_video: bool = False

    @property
    def seed(self) -> int:
        return self.document.env_settings.seed

    @property
    def is_inference(self) -> bool:
        return self.document.checkpoint_settings.inference

    def stored(self) -> dict[str, Any]:
        """Returns the settings that a resumed run takes over: all but `checkpoint_settings`."""
        document = self.document.model_dump(mode="json", exclude={"checkpoint_settings"})
        return {"document": document, "options": self.options.model_dump(exclude={"devices"})}

    @contextlib.contextmanager
    def games(
        self, console: Console, logs: Path | None, start: int, lessons: Mapping[str, Any]
    ) -> Iterator[list[Game]]:
        """Starts the games, in the `lessons` of a curriculum's state.

        Args:
            start: Shifts a task's seeds, so that a resumed run does not repeat its episodes.
        """
        parameters = Curriculum(self.document, lessons).values
        settings, options = self.document.env_settings, self.options
        task = self._task(options.task) if options.task else None
        with contextlib.ExitStack() as stack:
            games: list[Game] = []
            for index in range(settings.num_envs):
                if task:
                    seed = seeds.integer(self.seed, "start", start)
                    name, find_images = self.task_behavior(), options.find_images
                    game = GymGame(task, name, index, seed, options, console.warn, find_images)
                    games.append(game)
                else:
                    games.append(Player(self.document, index, logs, console.warn))
                stack.callback(games[-1].close)
                games[-1].change(parameters, reset=False)
            if task:
                console.say(f"[INFO] {game.reading}")
            if not (task or settings.env_path):
                console.say(f"[INFO] Listening on port {EDITOR_PORT}. Press Play in the Editor.")
            yield games

    def _task(self, name: str) -> Task:
        options = self.options
        is_open = options.observation_keys or not name.startswith("dmc_")
        config = TaskConfig(
            task=name,
            env_kwargs=options.env_kwargs,
            observation=options.observation or (None if is_open else "state"),
            observation_keys=options.observation_keys,
            action_repeat=1,
            time_limit=None,
        )
        return find_task(config, self.seed, records_video=self.records_video)

    def task_behavior(self) -> str:
        """Returns the name of the behaviour that --task trains."""
        name, listed = self.options.behavior, list(self.document.behaviors)
        task = self.options.task or ""
        simulators.find_simulator(task, self.seed, rendering.View())  # Refuses one that is unknown.
        own = task.rpartition(":")[2]
        if task.startswith("gym_"):
            own = simulators.registered_id(task.removeprefix("gym_"))
        if name and name not in listed and self.document.default_settings is None:
            raise UsageError(f"The YAML has no behaviour {name}.{suggestion(name, listed)}")
        if not name and listed[1:]:
            raise UsageError(f"Choose one of {', '.join(listed)} with --behavior.")
        return name or next(iter(listed), own)
