"""The settings from which SAC, SQL or XQC is built. Imports no TensorFlow.

The flags of `dreamer --agent` and softlearning's variants are both turned into an `AgentConfig`.
"""

import dataclasses
from typing import Annotated, Generic, Literal, Self, TypeVar

import pydantic

from dreamer_tf.engine.device import Workload
from dreamer_tf.envs.spec import ObservationSpec
from dreamer_tf.settings.schema import Amount, Count, Settings, Share, Size

VALUE_BOUND = 5  # XQC's values lie within ± this.
TRAINS_ACTOR = "trains_actor"  # A key of the batches from which XQC's actor learns too.

Activation = Literal["relu", "elu", "tanh", "swish", "leaky_relu", "linear"]
Keys = list[str] | None
Lookahead = Annotated[Size, pydantic.Field(le=100)]
Alpha = Annotated[float, pydantic.Field(ge=1e-8, le=1e3)]
Atoms = Annotated[int, pydantic.Field(ge=2, le=1001)]
_Name = TypeVar("_Name")
_Config = TypeVar("_Config")


class Part(Settings, Generic[_Name, _Config]):
    """A class name with its arguments, as softlearning's variants write them."""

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


class AlgorithmConfig(Settings):
    batch_size: Size = 1
    discount: Share = 0.99
    tau: Share = 0.005
    reward_scale: Amount = 1.0
    policy_lr: Amount = 3e-4
    Q_lr: Amount = 3e-4
    n_step: Lookahead = 1
    image_shift: Count = 0

    def update_flags(self, update: int) -> tuple[str, ...]:
        """Returns the keys that are added to that update's batch, to select which losses run."""
        return ()


class TemperedConfig(AlgorithmConfig):
    """The settings of a temperature. With no `target_entropy`, it is not learnt."""

    alpha_lr: Amount = 3e-4
    target_entropy: pydantic.FiniteFloat | Literal["auto"] | None = "auto"


class SACConfig(TemperedConfig):
    actor_Q: Literal["mean", "min"] = "mean"
    alpha_policy: Literal["new", "old"] = "new"


class XQCConfig(TemperedConfig):
    image_shift: Count = 4
    atoms: Atoms = 101
    initial_alpha: Alpha = 0.01
    policy_delay: Lookahead = 3
    lr_decay_updates: Count | None = None

    def update_flags(self, update: int) -> tuple[str, ...]:
        return () if update % self.policy_delay else (TRAINS_ACTOR,)


class SQLConfig(AlgorithmConfig):
    value_n_particles: Size = 16
    kernel_n_particles: Size = 16
    kernel_update_ratio: Share = 0.5
    train_Q: bool = True

    @property
    def moved_particles(self) -> int:
        return int(self.kernel_n_particles * self.kernel_update_ratio)

    @pydantic.model_validator(mode="after")
    def _has_both_kinds_of_particle(self) -> Self:
        if not 1 <= self.moved_particles <= self.kernel_n_particles - 2:
            raise ValueError("kernel_update_ratio must leave two fixed particles, and move one")
        return self


@dataclasses.dataclass(frozen=True)
class AgentConfig:
    """An algorithm with its networks.

    Attributes:
        decay_span: The updates over which XQC's rates fall if `lr_decay_updates` is unset.
        image_depth: The filters of the convnet for an image that `preprocessors` does not name.
        feature_extractor: `module:function` of a user's network, which reads all observations.
        cloning: The weight of the term that keeps actions near those of recorded data.
        imitates: Whether there are no rewards, so that the policy learns from that term alone.
    """

    algorithm: SACConfig | SQLConfig | XQCConfig
    policy: PolicyConfig
    critic: NetworkConfig
    critics: int
    seed: int
    decay_span: int
    image_depth: int = 64
    normalize_observations: bool = False
    feature_extractor: str | None = None
    cloning: float = 0.0
    imitates: bool = False

    def workload(self, has_images: bool) -> Workload:
        """Returns the size of an update, from which the number of threads is chosen."""
        networks, rows = (self.policy, self.critic), self.algorithm.batch_size
        width = max((size for net in networks for size in net.hidden_layer_sizes), default=1)
        rows *= self.algorithm.kernel_n_particles if isinstance(self.algorithm, SQLConfig) else 1
        rows *= 2 if isinstance(self.algorithm, XQCConfig) else 1
        return Workload(rows, width, has_images or any(net.preprocessors for net in networks))


def decay_span(steps: int, updates_per_step: float) -> int:
    """Returns the number of updates over which XQC's learning rates decay: the whole run's.

    A run of less than the published million steps is the start of one that long, so that it learns
    the same whether it is trained at once or extended piece by piece.
    """
    return round(max(steps, 1_000_000) * updates_per_step)


def is_bytes(spec: ObservationSpec) -> bool:
    """Whether the observation is uint8 `[H, W, C]`, which stays so on its way to the networks."""
    return spec.dtype == "uint8" and len(spec.shape) == 3
