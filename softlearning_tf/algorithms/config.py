"""A variant as typed, validated settings. Imports no TensorFlow."""

from collections.abc import Mapping
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

import pydantic

from dreamer_tf.engine.start import Workload
from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.guard.config import GuardConfig
from dreamer_tf.settings.schema import (
    Amount,
    Count,
    Positive,
    Precision,
    Settings,
    Share,
    Size,
    reason_of,
)
from softlearning_tf.algorithms.hindsight import Strategy

AGENT = "softlearning"
LONGEST_PATH = 1000  # The original's length of an episode, wherever it names no other.

VALUE_BOUND = 5  # XQC's values lie within ± this.
TRAINS_ACTOR = "trains_actor"  # A key of the batches from which XQC's actor learns too.

Activation = Literal["relu", "elu", "tanh", "swish", "leaky_relu", "linear"]
Keys = list[str] | None
Lookahead = Annotated[Size, pydantic.Field(le=100)]
_Name = TypeVar("_Name")
_Config = TypeVar("_Config")

# Parts of the original that were broken, or need other software.
NOT_PORTED = (
    "RealNVPPolicy",
    "GoalReplayPool",
    "UnionPool",
    "DummySampler",
    "GoalSampler",
    "RemoteSampler",
    "Pusher2d",
    "robosuite",
)


def not_ported(name: str) -> UsageError:
    return UsageError(f"{name} is not part of this port; see docs/softlearning.md.")


class Part(Settings, Generic[_Name, _Config]):
    class_name: _Name
    config: _Config = pydantic.Field(default_factory=dict)  # type: ignore[assignment]


class ConvnetConfig(Settings):
    conv_filters: tuple[Size, ...] = (64, 64, 64)
    conv_kernel_sizes: tuple[Size, ...] = (3, 3, 3)
    conv_strides: tuple[Size, ...] = (2, 2, 2)
    normalization_type: Literal["layer", "group", "instance"] | None = None
    downsampling_type: Literal["conv", "pool"] = "conv"

    @pydantic.model_validator(mode="after")
    def _one_entry_for_each_block(self) -> Self:
        if not 0 < len(self.conv_filters) == len(self.conv_kernel_sizes) == len(self.conv_strides):
            raise ValueError("conv_filters, conv_kernel_sizes and conv_strides need equal lengths")
        return self


class NetworkConfig(Settings):
    hidden_layer_sizes: tuple[Size, ...] = (256, 256)
    activation: Activation = "relu"
    output_activation: Activation = "linear"
    observation_keys: Keys = None
    preprocessors: dict[str, Part[Literal["convnet_preprocessor"], ConvnetConfig] | None] | None = (
        None
    )


class PolicyConfig(NetworkConfig):
    squash: bool = True
    smoothing_coefficient: Annotated[float, pydantic.Field(ge=0, le=0)] | None = None


class QConfig(NetworkConfig):
    N: Size | None = None

    @pydantic.field_validator("preprocessors", mode="before")
    @classmethod
    def _without_that_of_the_action(cls, value: Any) -> Any:
        return value[0] if isinstance(value, list) and value[1:] == [None] else value


class View(Settings):
    """How frames are drawn. Every mode but None means frames in memory."""

    mode: Literal["rgb_array", "human"] | None = None
    width: Size = 100
    height: Size = 100
    camera_id: int | str | None = None


class PixelConfig(Settings):
    pixels_only: bool = True
    render_kwargs: View = View(width=84, height=84)


class EnvironmentOptions(Settings):
    """Any other key goes to the environment itself."""

    model_config = pydantic.ConfigDict(extra="allow")

    env: Any = None
    rescale_action_range: tuple[Literal[-1], Literal[1]] | None = (-1, 1)
    rescale_observation_range: tuple[float, float] | None = None
    observation_clip: Positive | None = None
    observation_keys: Keys = None
    goal_keys: Keys = None
    unwrap_time_limit: bool = True
    pixel_wrapper_kwargs: PixelConfig | None = None


class EnvironmentConfig(Settings):
    universe: Literal["gym", "dm_control", "py"] = "gym"
    domain: str
    task: str = ""
    kwargs: EnvironmentOptions = EnvironmentOptions()


class Environments(Settings):
    training: EnvironmentConfig
    evaluation: EnvironmentConfig | None = None


class AlgorithmConfig(Settings):
    n_epochs: Size = 1000
    epoch_length: Size = 1000
    total_steps: Size | None = None
    batch_size: Size = 1
    min_pool_size: Count = 1
    num_warmup_samples: Count = 0
    train_every_n_steps: Size = 1
    n_train_repeat: Count = 1
    eval_n_episodes: Count = 10
    eval_render_kwargs: View = View()
    video_save_frequency: Count = 0
    discount: Share = 0.99
    tau: Share = 0.005
    target_update_interval: Size = 1
    reward_scale: Amount = 1.0
    policy_lr: Amount = 3e-4
    Q_lr: Amount = 3e-4
    n_step: Lookahead = 1
    image_shift: Count = 0
    # The original accepts these, and they change nothing.
    max_train_repeat_per_timestep: Count = 5
    save_full_state: bool = False

    @property
    def steps(self) -> int:
        """The steps of the whole run, without the warm-up."""
        whole_epochs = self.n_epochs * self.epoch_length
        return min(whole_epochs, self.total_steps or whole_epochs)

    def marks_of(self, update: int) -> tuple[str, ...]:
        """Keys for the batch of that update, which choose its kind."""
        return ()


class TemperedConfig(AlgorithmConfig):
    alpha_lr: Amount = 3e-4
    target_entropy: (
        Annotated[float, pydantic.Field(allow_inf_nan=False)] | Literal["auto"] | None
    ) = "auto"


class SACConfig(TemperedConfig):
    actor_Q: Literal["mean", "min"] = "mean"
    alpha_policy: Literal["new", "old"] = "new"


class XQCConfig(TemperedConfig):
    image_shift: Count = 4
    initial_alpha: Annotated[float, pydantic.Field(ge=1e-8, le=1e3)] = 0.01
    policy_delay: Lookahead = 3
    lr_decay_updates: Count | None = None

    @property
    def decay_updates(self) -> int:
        if self.lr_decay_updates is None:
            return decay_span(self.steps, self.n_train_repeat / self.train_every_n_steps)
        return self.lr_decay_updates

    def marks_of(self, update: int) -> tuple[str, ...]:
        return actor_marks(update, self.policy_delay)


def decay_span(steps: int, updates_per_step: float) -> int:
    """The updates over which XQC's rates fall: those of the whole run, as in the published code.

    A run of less than the published million steps is the start of one that long, so that it learns
    the same whether it is trained at once or extended piece by piece.
    """
    return round(max(steps, 1_000_000) * updates_per_step)


def actor_marks(update: int, delay: int) -> tuple[str, ...]:
    return () if update % delay else (TRAINS_ACTOR,)


class SQLConfig(AlgorithmConfig):
    value_n_particles: Size = 16
    kernel_n_particles: Size = 16
    kernel_update_ratio: Share = 0.5
    train_Q: bool = True
    # Likewise without effect.
    train_policy: bool = True
    use_saved_Q: bool = False
    use_saved_policy: bool = False

    @property
    def moved_particles(self) -> int:
        return int(self.kernel_n_particles * self.kernel_update_ratio)

    @pydantic.model_validator(mode="after")
    def _has_both_kinds_of_particle(self) -> Self:
        if not 1 <= self.moved_particles <= self.kernel_n_particles - 2:
            raise ValueError("kernel_update_ratio must leave two fixed particles, and move one")
        return self


class HERStrategy(Settings):
    type: Strategy = "future"
    resampling_probability: Share = 0.8


class PoolConfig(Settings):
    max_size: Size = 1_000_000
    her_strategy: HERStrategy = HERStrategy()


class SamplerConfig(Settings):
    max_path_length: Size | None = None  # Unset: the environment's limit, at most LONGEST_PATH.
    store_last_n_paths: Count = 10  # Without effect: every episode of an epoch is reported.


class RunParams(GuardConfig):
    model_config = pydantic.ConfigDict(extra="ignore")  # An example may keep its own here.

    seed: Count = 0
    precision: Precision = "32"
    deterministic: bool = False
    tf32: bool = False
    snapshot_every: Size = 1000
    checkpoint_at_end: bool = True
    checkpoint_frequency: Count = 0
    checkpoint_replay_pool: bool = False
    run_eagerly: bool | None = None
    find_images: bool = True  # Whether an image that `preprocessors` does not name gets a convnet.


class Variant(Settings):
    model_config = pydantic.ConfigDict(extra="ignore")

    environment_params: Environments
    policy_params: Part[Literal["FeedforwardGaussianPolicy"], PolicyConfig]
    Q_params: Part[
        Literal[
            "feedforward_Q_function",
            "double_feedforward_Q_function",
            "ensemble_feedforward_Q_function",
        ],
        QConfig,
    ]
    algorithm_params: Annotated[
        Part[Literal["SAC"], SACConfig]
        | Part[Literal["SQL"], SQLConfig]
        | Part[Literal["XQC"], XQCConfig],
        pydantic.Field(discriminator="class_name"),
    ]
    replay_pool_params: Part[
        Literal["SimpleReplayPool", "HindsightExperienceReplayPool"], PoolConfig
    ]
    sampler_params: Part[Literal["SimpleSampler"], SamplerConfig]
    run_params: RunParams

    @property
    def critics(self) -> int:
        kind = self.Q_params.class_name.partition("_")[0]
        return {"feedforward": 1, "double": 2}.get(kind) or self.Q_params.config.N or 2

    @property
    def hindsight(self) -> HERStrategy | None:
        pool = self.replay_pool_params
        return None if pool.class_name == "SimpleReplayPool" else pool.config.her_strategy

    def workload(self, has_images: bool) -> Workload:
        networks = self.policy_params.config, self.Q_params.config
        algorithm = self.algorithm_params
        width = max(
            (size for network in networks for size in network.hidden_layer_sizes), default=1
        )
        rows = algorithm.config.batch_size * getattr(algorithm.config, "kernel_n_particles", 1)
        rows *= 2 if algorithm.class_name == "XQC" else 1
        return Workload(rows, width, has_images or any(net.preprocessors for net in networks))

    @pydantic.model_validator(mode="after")
    def _parts_fit_together(self) -> Self:
        algorithm = self.algorithm_params.config
        name, networks = self.algorithm_params.class_name, (self.policy_params, self.Q_params)
        if name != "SAC" and not self.policy_params.config.squash:
            raise ValueError(f"{name} needs policy_params.config.squash")
        if name == "XQC" and any(net.config.output_activation != "linear" for net in networks):
            raise ValueError("XQC needs a linear output_activation")
        if self.Q_params.config.N not in (None, self.critics):
            raise ValueError("Q_params.config.N needs the class ensemble_feedforward_Q_function")
        if algorithm.min_pool_size > self.replay_pool_params.config.max_size:
            raise ValueError(
                "The pool's max_size is below min_pool_size, so nothing would be learnt"
            )
        if self.hindsight and algorithm.n_step > 1:
            raise ValueError("HindsightExperienceReplayPool needs an n_step of 1")
        options = self.environment_params.training.kwargs
        if self.hindsight and (options.rescale_observation_range or options.observation_clip):
            raise ValueError(
                "HindsightExperienceReplayPool needs goals that are not rescaled or clipped"
            )
        if not self.hindsight and self.replay_pool_params.config.her_strategy != HERStrategy():
            raise ValueError("her_strategy needs the class HindsightExperienceReplayPool")
        if algorithm.video_save_frequency and not algorithm.eval_n_episodes:
            raise ValueError("Videos show evaluation episodes, but eval_n_episodes is 0")
        return self

    @classmethod
    def _describe(cls, error: Mapping[str, Any], values: Mapping[str, Any]) -> str:
        # pydantic also lists the branch of a union that it took.
        parts = [str(p) for p in error["loc"] if p not in ("SAC", "SQL", "XQC", "float")]
        key, given = ".".join(parts), error["input"]
        if error["type"] == "union_tag_invalid":
            return (
                f"{key}.class_name cannot be {given['class_name']!r}: it should be SAC, SQL or XQC."
            )
        if error["type"] == "extra_forbidden":
            known = {name for model in _models(Settings) for name in model.model_fields}
            return f"Unknown key {key}.{suggestion(parts[-1], known - {parts[-1]})}"
        if error["type"] == "missing":
            return f"The variant lacks {key}."
        if isinstance(given, str) and given in NOT_PORTED:
            return str(not_ported(given))
        if isinstance(given, Mapping) and error["type"] == "value_error":
            return f"{key}: {reason_of(error)}." if key else f"{reason_of(error)}."
        return f"{key} cannot be {given!r}: {reason_of(error)}."


def _models(base: type[Settings]) -> list[type[Settings]]:
    """The classes of this module."""
    found = [model for child in base.__subclasses__() for model in (child, *_models(child))]
    return [model for model in found if model.__module__ == __name__]


def spell(setting: str) -> str:
    """How a user sets one of the guard's settings."""
    if setting in ("precision", "check_numerics"):
        return f"--{setting}"
    if setting == "normalize_observations":
        return "environment_params.training.kwargs.rescale_observation_range"
    if setting.endswith("_lr"):
        return f"algorithm_params.config.{'Q_lr' if setting.startswith('Q_') else setting}"
    return f"run_params.{setting}"
