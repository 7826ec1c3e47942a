"""The flags that open a stored run, which are the same for every system."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from dreamer_tf.consent import Consent
from dreamer_tf.errors import UsageError
from dreamer_tf.settings.schema import Count, Listed, Settings, Size, Tag, UserPath


class Resuming(Settings):
    """The flag that decides on a run's old episodes. It is no part of any run's settings."""

    old_episodes: Annotated[Literal["keep", "drop"] | None, Tag.COMMAND] = None
    """On resuming in another environment, as with other env_kwargs: whether the earlier episodes
    stay in replay. Dropping deletes no file. No run stores it."""

    @classmethod
    def choice_in(cls, values: dict[str, Any]) -> str | None:
        """Removes the flag from `values`, and returns it."""
        return cls.from_values(cls.pop_fields(values)).old_episodes


def require_choice(
    choice: str | None, run: Path, changes: Sequence[str], in_place_of_dropping: str | None = None
) -> None:
    """Refuses to mix the episodes of two environments in one replay unasked.

    Args:
        changes: What the run's episodes were collected with, where that differs now.
        in_place_of_dropping: What to do in a run that cannot drop them.
    """
    if choice == "drop" and in_place_of_dropping:
        raise UsageError(f"--old_episodes drop cannot work in {run}. Give {in_place_of_dropping}.")
    if changes and not choice:
        other = in_place_of_dropping or "--old_episodes drop to learn without them"
        raise UsageError(
            f"The episodes of {run} were collected with {' and '.join(changes)}. Give "
            f"--old_episodes keep to mix them with new ones, or {other}."
        )


class CheckpointChoice(Settings):
    checkpoint: str = "latest"
    """latest, best (the one with the highest evaluation), or a path."""
    example: str | None = None
    """A module of your own that registers the run's environment."""


def _is_mp4(path: Path) -> Path:
    if path.suffix.lower() != ".mp4":
        raise ValueError("it should name an .mp4 file")
    return path


Video = Annotated[UserPath, pydantic.AfterValidator(_is_mp4)]


class EvaluationOptions(CheckpointChoice):
    episodes: Size = 10
    """Episodes to run."""
    policy: Literal["mode", "sample", "deterministic"] = "mode"
    """mode acts as the evaluations of a run do, deterministic as an export does, and sample as an
    export's sample does."""
    video: Video | None = None
    """An .mp4 file for the first episode."""
    record: UserPath | None = None
    """A folder to which the episodes are added, as files for --dataset."""


class ExportOptions(CheckpointChoice):
    export_dir: UserPath | None = None
    """A new folder, or that of an earlier export. Unset: export in the run folder."""
    format: Annotated[tuple[Literal["savedmodel", "onnx", "litert"], ...], Listed] = ()
    """onnx adds policy.onnx beside the SavedModel, and litert policy.tflite. Separate by commas."""
    world_model: bool = False
    """Add the signatures observe and imagine of a Dreamer's world model."""

    @property
    def is_chosen(self) -> bool:
        """Whether it differs from what a run exports by itself, so that no run replaces it."""
        return bool(self.model_dump(exclude={"example"}, exclude_defaults=True))


with warnings.catch_warnings(action="ignore"):  # pydantic has a deprecated method named `json`.

    class StatusOptions(Settings):
        logdir: UserPath = Path()
        """The run's folder. It may also stand by itself, with no flag."""
        json: bool = False  # type: ignore[assignment]
        """Print the same as one JSON object."""


class RunFlags(Consent):
    """The flags that find and open a run, and that every system takes."""

    logdir: UserPath = Path()
    """The run's folder. It may also stand by itself, with no flag."""
    seed: Count = 0
    """Seeds the environment and the actions, so an export refuses it. Unset: the run's if dreamer
    trained it, or else 0."""
