"""The guard's settings, and what it needs from the run. Imports no TensorFlow."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pydantic

from dreamer_tf.settings.schema import Amount, Count, Positive, Settings, Share, Size, Tag

Mode = Literal["guard", "strict", "off"]
# Maps a setting's name, such as `precision` or `<optimiser>_lr`, to the flag that sets it.
FlagNamer = Callable[[str], str]
as_flag: FlagNamer = "--{}".format


def in_words(setting: str) -> str:
    """Names a setting that no flag sets, such as `learning rate of actor`."""
    optimizer = setting.removesuffix("_lr")
    return setting if optimizer == setting else f"learning rate of {optimizer}"


class GuardContext(NamedTuple):
    """What the guard needs from the run that it protects.

    Attributes:
        incidents, snapshots: The guard's folders. Without `snapshots`, rollbacks go to the start.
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
    """guard skips updates with a NaN or infinity, and recovers. strict also checks each module's
    inputs, outputs and gradients, without XLA. off checks only actions."""
    max_skips: Annotated[Count, Tag.NUMERICS] = 3
    """Bad updates in a row to skip before rolling back."""
    max_skip_rate: Annotated[Share, Tag.NUMERICS] = 0.01
    """Fraction of the last 1000 updates to skip before rolling back."""
    max_rollbacks: Annotated[Count, Tag.NUMERICS] = 3
    """Rollbacks before the run stops. The count resets after 20 snapshots without a fault."""
    remedies: Annotated[bool, Tag.NUMERICS] = True
    """If a fault returns after a rollback, switch to float32 or lower the learning rate."""
    outlier_factor: Annotated[Amount, pydantic.Field(le=1e15), Tag.NUMERICS, Tag.PLAYBACK] = 1e4
    """For learning, clip rewards and observations above the square root of this times their usual
    size. Recurring rewards may reach the full factor. 0 turns clipping off."""
    max_env_faults: Annotated[Count, Tag.NUMERICS, Tag.PLAYBACK] = 10
    """Episodes in a row that may end in a NaN or a crash before the run stops."""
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
    """A gradient norm this many times its usual size for 50 updates is a fault."""

    @property
    def pool_options(self) -> dict[str, Any]:
        """The arguments of an `EnvironmentPool` that these settings decide."""
        checked = self.check_numerics != "off"
        return {"timeout": self.env_timeout, "max_faults": self.max_env_faults, "checked": checked}
