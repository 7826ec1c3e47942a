"""Settings of the loop that all world-model agents share."""

import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic

from dreamer_tf.guard.config import GuardConfig
from dreamer_tf.numerics.devices import parse_devices
from dreamer_tf.settings.schema import Count, Positive, Precision, Size


class LoopConfig(GuardConfig):
    """An agent's settings extend these."""

    AGENT: ClassVar[str]
    # A run folder's episodes and weights only make sense under the values that made them.
    EPISODE_SETTINGS: ClassVar[tuple[str, ...]] = ("task", "action_repeat")
    WEIGHT_SETTINGS: ClassVar[tuple[str, ...]] = ()

    logdir: Path = Path()
    """The run folder. If it holds a run, that run is resumed."""
    seed: Count = 0
    """Seeds weights, environments, actions and replay."""
    steps: Count = 5_000_000
    """Environment steps to collect, action repeat included."""
    eval_every: Size = 10_000
    """Steps between evaluations."""
    log_every: Size = 1000
    """Steps between lines of training metrics."""
    log_scalars: bool = True
    """Log losses, entropies and gradient norms."""
    log_images: bool = True
    """Log a GIF of the model's predictions."""
    gpu_growth: bool = True
    """Take GPU memory as needed, instead of all at once."""
    precision: Precision | None = None
    """Loss-scaled float16, bfloat16 or float32. Unset: 16 on a GPU, 32 on a CPU."""
    devices: str = "all"
    """Those that share each batch: all (every GPU, or else the CPU), cpu, or a list such as 0,1 for
    GPUs or cpu:0,cpu:1 for logical CPUs."""
    deterministic: bool = False
    """Use only repeatable GPU kernels. On a CPU, runs always repeat."""

    task: str = "dmc_walker_walk"
    """A Control Suite task, as dmc_<domain>_<task>."""
    envs: Size = 1
    """Environments that collect side by side; as many again evaluate."""
    parallel: Literal["none", "thread", "process"] = "none"
    """Where environments run: in the trainer's thread, or each in a thread or process."""
    env_timeout: Annotated[Positive, pydantic.Field(le=1e6)] = 300.0
    """Seconds to wait for an environment's thread or process."""
    action_repeat: Size = 2
    """Steps for which each action is held."""
    time_limit: Size = 1000
    """Steps after which an episode is cut off."""
    prefill: Count = 5000
    """Steps of random actions before training starts; at least one episode."""
    batch_size: Size = 50
    """Sequences in a batch."""
    replay_memory: Positive | None = None
    """GB of episodes to keep in memory; others are read from disk. Unset: half of the memory."""

    @pydantic.field_validator("logdir", mode="before")
    @classmethod
    def _expand_home(cls, value: Any) -> Any:
        if value == "":
            raise ValueError("it should name a folder")
        return Path(os.path.expanduser(value)) if isinstance(value, str | Path) else value

    @pydantic.field_validator("devices")
    @classmethod
    def _names_devices(cls, value: str) -> str:
        parse_devices(value)
        return value

    def stored(self) -> dict[str, Any]:
        """As JSON values, without `logdir`, so that a run folder can be moved."""
        return self.model_dump(mode="json", exclude={"logdir"})

    def for_discrete_actions(self) -> Self:
        """These settings, fitted to an environment that takes one-hot actions."""
        return self

    def least_memory(self) -> int:
        """A lower bound on the bytes that one update needs."""
        return 0
