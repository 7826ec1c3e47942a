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
    """The flag that says what happens to a run's old episodes. No run stores it."""

    old_episodes: Annotated[Literal["keep", "drop"] | None, Tag.COMMAND] = None
    """Whether earlier episodes stay in replay when you resume with another environment or other
    env_kwargs. drop moves their files aside."""

    @classmethod
    def choice_in(cls, values: dict[str, Any]) -> str | None:
        """Removes the flag from `values`, and returns it."""
        return cls.from_values(cls.pop_fields(values)).old_episodes


def require_choice(
    choice: str | None, run: Path, changes: Sequence[str], in_place_of_dropping: str | None = None
) -> None:
    """Refuses to mix the episodes of two environments in one replay, unless the user asks to.

    Args:
        changes: The earlier settings that differ from the present ones, in words.
        in_place_of_dropping: What to advise in a run that cannot drop its episodes.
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
    """latest, best (highest evaluation return), or a path."""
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
    """mode acts as in evaluations during training; deterministic uses no noise, like an export;
    sample draws from the policy."""
    video: Video | None = None
    """An .mp4 file for the first episode."""
    record: UserPath | None = None
    """A folder in which to save the episodes, for use with --dataset."""


class ExportOptions(CheckpointChoice):
    export_dir: UserPath | None = None
    """A new folder, or an earlier export to replace. Unset: export/ in the run folder."""
    format: Annotated[tuple[Literal["savedmodel", "onnx", "litert"], ...], Listed] = ()
    """onnx adds policy.onnx beside the SavedModel, and litert policy.tflite. Separate by commas."""
    world_model: bool = False
    """Add the signatures observe and imagine of a Dreamer's world model."""

    @property
    def is_chosen(self) -> bool:
        """Whether the user gave any option. A finished run never replaces such an export."""
        return bool(self.model_dump(exclude={"example"}, exclude_defaults=True))


with warnings.catch_warnings(action="ignore"):  # pydantic has a deprecated method named `json`.

    class StatusOptions(Settings):
        logdir: UserPath = Path()
        """The run folder. You can also give it without the flag."""
        json: bool = False  # type: ignore[assignment]
        """Print the status as one JSON object."""


class RunFlags(Consent):
    """The flags that find and open a run, and that every system takes."""

    logdir: UserPath = Path()
    """The run folder. You can also give it without the flag."""
    seed: Count = 0
    """Seed of an evaluation. Unset: the run's seed if dreamer trained it, or else 0."""
