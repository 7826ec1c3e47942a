"""A run as the YAML and the flags describe it, and its games. Imports no TensorFlow."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dreamer_tf import seeds
from dreamer_tf.consent import Code
from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.guard.config import GuardConfig
from dreamer_tf.runs.console import Console
from dreamer_tf.settings.schema import Precision
from softlearning_tf.mlagents.behavior import Game
from softlearning_tf.mlagents.config import Document
from softlearning_tf.mlagents.gym_game import GymGame, environment_id
from softlearning_tf.mlagents.results import Results
from softlearning_tf.mlagents.unity.player import EDITOR_PORT, Player


class Options(GuardConfig):
    """The flags that the YAML has no key for."""

    task: str | None = None
    """gym_<id>: train on a Gymnasium environment, with no Unity."""
    behavior: str | None = None
    """Which of the YAML's behaviours --task is, if there are several."""
    deterministic: bool = False
    """Always take the policy's likeliest action."""
    precision: Precision | None = None
    """16 is loss-scaled float16. Unset: 16 on a GPU, and otherwise 32."""
    devices: str = "all"
    """cpu, or the number of a GPU. Unset: the first GPU, if there is one."""


def code_of(stored: Mapping[str, Any]) -> Code:
    """What the game of a run's `stored` settings would run: a Gymnasium task, or else a player."""
    if task := stored["options"].get("task"):
        return Code.of_gym_id(str(task).removeprefix("gym_"), {"task": task})
    settings = stored["document"].get("env_settings") or {}
    player = settings.get("env_path") and os.path.abspath(os.path.expanduser(settings["env_path"]))
    return Code({"env_path": player, "env_args": settings.get("env_args")}, is_built_in=not player)


@dataclasses.dataclass(frozen=True)
class Run:
    """The document's seed is settled."""

    document: Document
    options: Options
    results: Results

    @property
    def seed(self) -> int:
        return self.document.env_settings.seed

    @property
    def is_inference(self) -> bool:
        return self.document.checkpoint_settings.inference

    def stored(self) -> dict[str, Any]:
        """What a later start takes over. How this one began is left out."""
        document = self.document.model_dump(mode="json", exclude={"checkpoint_settings"})
        return {"document": document, "options": self.options.model_dump(exclude={"devices"})}

    @contextlib.contextmanager
    def games(self, console: Console, logs: Path | None, start: int = 0) -> Iterator[list[Game]]:
        """`start` tells a resumed run's Gymnasium episodes from those that it has had."""
        settings, task = self.document.env_settings, self.options.task
        with contextlib.ExitStack() as stack:
            games: list[Game] = []
            for index in range(settings.num_envs):
                if task:
                    seed = seeds.integer(self.seed, "start", start)
                    games.append(
                        GymGame(task, self.task_behavior(), index, seed, self.options, console.warn)
                    )
                else:
                    games.append(Player(self.document, index, logs, console.warn))
                stack.callback(games[-1].close)
            if not (task or settings.env_path):
                console.say(f"[INFO] Listening on port {EDITOR_PORT}. Press Play in the Editor.")
            yield games

    def task_behavior(self) -> str:
        """The behaviour that --task is."""
        name, listed = self.options.behavior, list(self.document.behaviors)
        own = environment_id(self.options.task or "")
        if name and name not in listed and self.document.default_settings is None:
            raise UsageError(f"The YAML has no behaviour {name}.{suggestion(name, listed)}")
        if not name and listed[1:]:
            raise UsageError(f"Choose one of {', '.join(listed)} with --behavior.")
        return name or next(iter(listed), own)
