"""The settings that all agents of `--agent` share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic

from dreamer_tf.engine.device import DeviceOptions, Workload
from dreamer_tf.engine.options import Resuming
from dreamer_tf.envs.config import NO_TASK, Keywords
from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.config import GuardConfig
from dreamer_tf.numerics.runtime import AUTO, EVERY_GPU, parse_devices
from dreamer_tf.replay.datasets.config import DatasetConfig
from dreamer_tf.settings.schema import (
    Count,
    Listed,
    ObjectName,
    Positive,
    Precision,
    Size,
    Tag,
    UserPath,
)


class LoopConfig(Resuming, DatasetConfig, GuardConfig):
    """An agent's settings extend these."""

    LEAST_PREFILL: ClassVar[int] = 1  # Stored steps, so one episode.
    PLAIN_UPDATES: ClassVar[int] = 0  # On a CPU, those before `compiles_updates` holds.
    PREFERS_BFLOAT16: ClassVar[bool] = False
    HAS_WORLD_MODEL: ClassVar[bool] = False
    METRIC_FORMAT: ClassVar[str] = ".4g"  # On the console.

    agent: Annotated[str, Tag.WEIGHTS]
    logdir: Annotated[UserPath, Tag.COMMAND] = Path()
    """The run folder. If it holds a run, that run is resumed."""
    init_from: Annotated[UserPath | None, Tag.START] = None
    """Another run's folder or checkpoint. A new run starts with its weights, and with its agent,
    task and other settings unless they are given."""
    dmc_defaults: Annotated[Keywords, Tag.COMMAND] = pydantic.Field(default_factory=dict)
    """For presets: other defaults of any settings, which hold only for a dmc_ task."""
    seed: Annotated[Count, Tag.PLAYBACK] = 0
    """Seeds weights, environments, actions and replay."""
    steps: Annotated[Count, Tag.CIRCUMSTANCE] = 5_000_000
    """Environment steps to collect, action repeat included."""
    stop_at_return: Annotated[pydantic.FiniteFloat | None, Tag.CIRCUMSTANCE] = None
    """End the run after an evaluation whose mean return is at least this."""
    eval_every: Annotated[Size, Tag.CIRCUMSTANCE] = 10_000
    """Steps between evaluations; offline, updates."""
    eval_episodes: Annotated[Count | None, Tag.CIRCUMSTANCE] = None
    """Episodes in an evaluation; 0 opens no simulator for it. Unset: as many as envs."""
    log_every: Annotated[Size, Tag.CIRCUMSTANCE] = 1000
    """Steps between lines of training metrics; offline, updates."""
    log_scalars: Annotated[bool, Tag.CIRCUMSTANCE] = True
    """Log losses, entropies and gradient norms."""
    log_images: Annotated[bool, Tag.CIRCUMSTANCE] = True
    """Log a GIF of the model's predictions."""
    track: Annotated[tuple[Literal["wandb", "mlflow"], ...], Listed, Tag.COMMAND] = ()
    """Also send settings, metrics and videos to these, separated by commas. No run stores it."""
    gpu_growth: Annotated[bool, Tag.CIRCUMSTANCE, Tag.PLAYBACK] = True
    """Take GPU memory as needed, instead of all at once."""
    precision: Annotated[Precision | None, Tag.NUMERICS] = None
    """Loss-scaled float16, bfloat16 or float32. Unset: 32 on a CPU and 16 on a GPU."""
    tf32: Annotated[bool, Tag.NUMERICS, Tag.PLAYBACK] = False
    """Let a GPU multiply float32 numbers faster, with 10 bits of mantissa."""
    devices: Annotated[str, Tag.CIRCUMSTANCE] = AUTO
    """auto (the first GPU, or else the CPU) or cpu; or those that share each batch: all GPUs, or a
    list such as 0,1 for GPUs or cpu:0,cpu:1 for logical CPUs."""
    deterministic: Annotated[bool, Tag.PLAYBACK] = False
    """Use only repeatable GPU kernels. A CPU does not need it."""

    envs: Annotated[Size, Tag.PLAYBACK] = 1
    """Environments that collect side by side; up to as many again evaluate. A factory that returns
    a batch gets this as num_envs, or else brings its own number."""
    parallel: Annotated[Literal["none", "thread", "process"], Tag.CIRCUMSTANCE, Tag.PLAYBACK] = (
        "none"
    )
    """Where environments run: in the trainer's thread, or each in a thread or process."""
    prefill: Count = 5000
    """Steps of random actions before training starts; at least one episode."""
    batch_size: Size = 50
    """Sequences in a batch."""
    lr_schedule: ObjectName | None = None
    """<module>:<function> from an optimiser's count of updates to a factor on its learning rate."""
    replay_memory: Annotated[Positive | None, Tag.CIRCUMSTANCE] = None
    """GB of episodes to keep in memory. Unset: half of what the job's limit leaves."""
    replay_when_full: Literal["rotate", "newest"] = "rotate"
    """Beyond that, rotate through all episodes on disk, or learn from the newest alone."""
    updates_when: Annotated[Literal["due", "between_episodes", "concurrent"], Tag.PLAYBACK] = "due"
    """When updates run: between steps (due), between episodes, or in a second thread (concurrent).
    The last two are for robots, and use one environment, for evaluation too."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _with_one_robot(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        return values if values.get("updates_when", "due") == "due" else {"envs": 1, **values}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _with_dmc_defaults(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        task = values.get("task", cls.model_fields["task"].default)
        if not ((given := values.get("dmc_defaults")) and str(task).startswith("dmc_")):
            return values
        return {**pydantic.TypeAdapter(Keywords).validate_python(given), **values}

    @pydantic.model_validator(mode="after")
    def _fits_its_kind_of_run(self) -> Self:
        if self.offline and self.old_episodes:
            raise ValueError("--old_episodes is for a run that collects, not one with --offline")
        if self.is_real_time and self.envs > 1:
            raise ValueError(f"--updates_when {self.updates_when} needs --envs 1")
        if self.replay_asks_environment and self.updates_when == "concurrent":
            raise ValueError("--hindsight needs --updates_when due or between_episodes")
        if self.offline and self.task == NO_TASK:
            if self.replay_asks_environment:
                raise ValueError("--hindsight needs a --task, which computes the rewards")
            if self.stop_at_return is not None:
                raise ValueError("--stop_at_return needs a --task to evaluate on")
        if self.stop_at_return is not None and self.eval_episodes == 0:
            raise ValueError("--stop_at_return needs evaluations, but --eval_episodes is 0")
        return self

    @pydantic.field_validator("devices")
    @classmethod
    def _names_devices(cls, value: str) -> str:
        return EVERY_GPU if parse_devices(value)[0] == "all" else value

    def is_reached_by(self, score: float | None) -> bool:
        """Whether an evaluation with that mean return ends the run."""
        return (
            score is not None and self.stop_at_return is not None and score >= self.stop_at_return
        )

    @property
    def device_options(self) -> DeviceOptions:
        given = self.model_dump(
            include={"devices", "precision", "deterministic", "gpu_growth", "tf32"}
        )
        return DeviceOptions(
            **given, prefers_bfloat16=self.PREFERS_BFLOAT16, most_replicas=self.batch_size
        )

    @property
    def is_real_time(self) -> bool:
        return self.updates_when != "due"

    @property
    def prefill_steps(self) -> int:
        """The steps of random actions before training starts."""
        return 0 if self.dataset else self.prefill

    @property
    def evaluation_episodes(self) -> int:
        return self.envs if self.eval_episodes is None else self.eval_episodes

    @property
    def replay_asks_environment(self) -> bool:
        """Whether drawing a batch calls a simulator, so that no other thread may draw one."""
        return False

    @classmethod
    def not_inherited(cls, settings: Mapping[str, Any], is_offline: bool) -> tuple[str, ...]:
        """The settings of `init_from` that a new run has no use for, given all that it has."""
        return ()

    @property
    def needs_rewards(self) -> bool:
        """Whether a task that never pays is a finding."""
        return True

    @property
    def new_modules(self) -> tuple[str, ...]:
        """The networks that take no weights from `init_from`."""
        return ()

    def used_in_evaluation(self, policy: str) -> list[str]:
        """Names the settings that have an effect on an evaluation with that `--policy`."""
        return self.tagged(Tag.PLAYBACK)

    @classmethod
    def spent_at_the_start(cls, saved: Mapping[str, Any]) -> list[str]:
        """Names the settings that have no more effect on a run with weights and those settings."""
        return cls.tagged(Tag.START)

    def require_used(self, spaces: Spec) -> None:
        """Refuses to train with a setting that has no effect on these spaces."""

    def fitted_to(self, spaces: Spec) -> Self:
        return self.for_discrete_actions() if spaces.actions.discrete else self

    def for_discrete_actions(self) -> Self:
        """These settings, fitted to an environment that takes one-hot actions.

        Raises:
            UsageError: The agent has no discrete actions.
        """
        return self

    def flag_name(self, setting: str) -> str:
        """Returns the flag for a setting in the guard's advice, such as `<optimiser>_lr`."""
        return f"--{setting}"

    def replay_rows(self, memory: float, row_bytes: int) -> tuple[float, bool]:
        """How many rows replay holds in so many bytes, and whether they are the newest."""
        return memory // row_bytes, self.replay_when_full == "newest"

    def update_flags(self, update: int) -> tuple[str, ...]:
        """Keys for the batch of that update, by which the agent chooses a kind of update."""
        return ()

    def updates_are_small(self, spaces: Spec) -> bool:
        """Whether all updates that are due may share a call. No batch may then depend on one."""
        return False

    def compiles_updates(self, spaces: Spec) -> bool:
        """Whether updates are so small that even a CPU runs them faster under XLA."""
        return False

    def workload(self, spaces: Spec) -> Workload:
        """The size of an update, by which the threads are chosen."""
        raise NotImplementedError

    def least_memory(self, spaces: Spec) -> int:
        """A lower bound on the bytes that one update needs."""
        return 0

    def update_memory(self, spaces: Spec) -> int:
        """The bytes that an update is likely to need, with gradients and scratch space."""
        return 2 * self.least_memory(spaces)
