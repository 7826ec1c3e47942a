"""The settings that name a dataset, and say how to read it and train on it."""

import os
import re
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic

from dreamer_tf.envs.config import TaskConfig
from dreamer_tf.settings.schema import Amount, Repeated, Share, Size, Tag

MINARI = "minari:"  # Begins the name of a source that is no path.
NO_REWARD = "none"

Layout = Literal["same_row", "next_row"]


def _located(name: Any) -> Any:
    """Makes a path absolute, so that a resumed run finds its data from any folder."""
    if not isinstance(name, str | os.PathLike) or str(name).startswith(MINARI):
        return name
    return os.path.abspath(os.path.expanduser(name))


def _patterns(value: Any) -> Any:
    """Parses `state=x,y,action=cmd_*`, or a dictionary of such columns."""
    if isinstance(value, str):
        start, *parts = re.split(r"(?:^|,)\s*([^,=]+?)\s*=", value)
        if start or len(value := dict(zip(parts[::2], parts[1::2], strict=True))) < len(parts) / 2:
            raise ValueError("it should name each key once, as in state=joint_*,action=left,right")
    if not isinstance(value, dict):
        return value
    split = re.compile(r"\s*,\s*").split
    return {key: split(x.strip()) if isinstance(x, str) else x for key, x in value.items()}


def _names_a_function(name: str) -> str:
    if name != NO_REWARD and not all(name.rpartition(":")):
        raise ValueError("it should be <module>:<function>, or none")
    return name


_Source = Annotated[str, pydantic.BeforeValidator(_located)]
_Patterns = Annotated[dict[str, tuple[str, ...]], pydantic.BeforeValidator(_patterns)]


class DatasetConfig(TaskConfig):
    CLONING: ClassVar[float] = 0.4  # TD3+BC's, whose α is 2.5.

    dataset: Annotated[tuple[_Source, ...], Repeated] = ()
    """Recorded episodes: .npz, CSV or HDF5 files or a folder of them, a LeRobot folder, another
    run's folder, or minari:<id>. Repeat the flag for more. They replace the random prefill."""
    dataset_keys: _Patterns = pydantic.Field(default_factory=dict)
    """Names a dataset's columns, as in state=joint_*,action=cmd_*,episode=run_id."""
    dataset_layout: Layout | None = None
    """same_row: a row holds an observation and the action taken from it. next_row: it holds the
    action that led to it. Unset: next_row for .npz, and same_row for tables."""
    dataset_done: Literal["terminal", "timeout"] | None = None
    """Whether a dataset's done column means terminated (terminal) or truncated (timeout)."""
    dataset_reward: Annotated[str, pydantic.AfterValidator(_names_a_function)] | None = None
    """<module>:<function> that computes a dataset's rewards from (observation, action,
    next_observation). With none, the policy only imitates the data."""
    dataset_clip: Amount = 0
    """Clip recorded actions that exceed their bounds by up to this share of the range."""
    dataset_share: Share = 0.5
    """Share of each batch that comes from the dataset, when not offline."""
    offline: bool = False
    """Train on the dataset alone. It needs no --task."""
    updates: Annotated[Size | None, Tag.CIRCUMSTANCE] = None
    """The number of gradient updates in an offline run."""
    cloning: Amount | None = None
    """The weight of the behaviour cloning loss in an offline run; 0 turns it off. Unset: 0.4."""

    @pydantic.model_validator(mode="after")
    def _fits_its_data(self) -> Self:
        if self.offline and not (self.dataset and self.updates):
            raise ValueError("--offline needs a --dataset, and a number of --updates")
        for name in () if self.offline else ("updates", "cloning"):
            if getattr(self, name) is not None:
                raise ValueError(f"--{name} is for a run with --offline")
        return self

    @property
    def cloning_weight(self) -> float:
        return self.offline * (self.CLONING if self.cloning is None else self.cloning)

    @property
    def imitates(self) -> bool:
        """Whether there are no rewards, so that the cloning term is all of the policy's loss."""
        return bool(self.dataset) and self.dataset_reward == NO_REWARD
