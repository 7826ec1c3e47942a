"""The guard's settings, and what it must know of its program. Imports no TensorFlow."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pydantic

from dreamer_tf.settings.schema import Amount, Count, Positive, Settings, Share, Size, Tag

Mode = Literal["guard", "strict", "off"]
# From a setting's name, such as `precision` or `<optimiser>_lr`, to how a user sets it.
FlagNamer = Callable[[str], str]
as_flag: FlagNamer = "--{}".format


def in_words(setting: str) -> str:
    """Names a setting that no flag sets, such as `learning rate of actor`."""
    optimizer = setting.removesuffix("_lr")
    return setting if optimizer == setting else f"learning rate of {optimizer}"


class GuardContext(NamedTuple):
    """What the guard must know of the program that it serves.

    Attributes:
        incidents, snapshots: Folders of the guard's own. Without the second, every rollback
            returns to the start.
        recipe: JSON values from which the program's `diagnose` command builds the agent again.
        diagnose: That command, as a user types it.
    """

    incidents: Path
    snapshots: Path | None
    recipe: Mapping[str, Any]
    diagnose: str
    warn: Callable[[str], None]
    flag_name: FlagNamer = as_flag


class GuardConfig(Settings):
    check_numerics: Annotated[Mode, Tag.NUMERICS, Tag.PLAYBACK] = "guard"
    """guard refuses bad updates and recovers. strict also runs tf.debugging.check_numerics at
    every module boundary, without XLA. off keeps only loss scaling and the check on actions."""
    max_skips: Annotated[Count, Tag.NUMERICS] = 3
    """Faults in a row that are skipped; one more causes a rollback."""
    max_skip_rate: Annotated[Share, Tag.NUMERICS] = 0.01
    """Share of the last 1000 updates that may be skipped; one more causes a rollback."""
    max_rollbacks: Annotated[Count, Tag.NUMERICS] = 3
    """Rollbacks before the run stops. 20 clean snapshot intervals restore them."""
    remedies: Annotated[bool, Tag.NUMERICS] = True
    """Answer a fault that returns after a rollback with float32 or a lower learning rate."""
    outlier_factor: Annotated[Amount, pydantic.Field(le=1e15), Tag.NUMERICS, Tag.PLAYBACK] = 1e4
    """Learning reads no reward as more than this many times the ordinary ones, and bounds every
    reading beyond its square root. Replay and scores keep the real values. 0 bounds nothing."""
    max_env_faults: Annotated[Count, Tag.NUMERICS, Tag.PLAYBACK] = 10
    """Episodes in a row that an environment may spoil or crash in; one more stops the run."""
    env_timeout: Annotated[
        Positive, pydantic.Field(le=1e6), Tag.NUMERICS, Tag.PLAYBACK, Tag.CIRCUMSTANCE
    ] = 300.0
    """Seconds that an environment may take to open, reset or step, before the run stops."""
    max_incidents: Annotated[Count, Tag.NUMERICS] = 10
    """Incident folders to keep: the first, and the newest."""
    snapshot_every: Annotated[Size, Tag.NUMERICS] = 500
    """Updates between the snapshots to which a run can roll back."""
    divergence_norm: Annotated[Positive, Tag.NUMERICS] = 1e12
    """A gradient norm above this is a fault."""
    divergence_factor: Annotated[Positive, Tag.NUMERICS] = 1e4
    """A gradient norm that stays this far above its healthy size for 50 updates is a fault."""
