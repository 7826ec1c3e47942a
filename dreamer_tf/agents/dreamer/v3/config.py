"""DreamerV3's settings. The defaults are those of the official code, at the size 200m."""

import math
from collections.abc import Set
from typing import Annotated, Any, Literal, Self

import pydantic

from dreamer_tf.agents.dreamer.config import WorldModelConfig
from dreamer_tf.engine.device import Workload
from dreamer_tf.envs.images import DEFAULT_SIDES, Sides
from dreamer_tf.envs.spec import Spec
from dreamer_tf.settings.schema import Amount, Count, Positive, Precision, Share, Size, Tag

IMAGE_BLOCKS = 8  # Of the decoder's first map, whatever `blocks` is.
IMAGE_STRIDE = 16  # Four halvings.
_ATARI_SIDES = (96, 96)


class DreamerV3Config(WorldModelConfig):
    LEAST_PREFILL = 0
    PREFERS_BFLOAT16 = True
    CLONING = 5.0

    agent: Literal["v3"] = "v3"
    """v3 is DreamerV3."""
    precision: Precision | None = None
    """Loss-scaled float16, bfloat16 or float32. Unset: 32 on a CPU, and on a GPU bf16 if it has
    that, or else 16."""
    cloning: Amount | None = None
    """Offline, the weight of the term that keeps actions near the data's; 0 drops it. Unset: 5."""
    action_repeat: Size = 1
    """Steps for which each action is held. For atari_ tasks the default is 4."""
    time_limit: Size | None = 1000
    """Steps after which an episode is cut off. For atari_ tasks the default is 108000, and for gym_
    and py_ tasks their own."""
    full_atari: bool = False
    """All 18 actions, lives ignored, and grey 96×96 frames: the default for atari_ tasks. Without
    it, the game's minimal actions, one life, and 64×64 colour."""
    envs: Size = 16
    """Environments that collect side by side; up to as many again evaluate."""
    prefill: Count = 0
    """Steps of random actions before the untrained actor takes over."""
    batch_size: Size = 16
    """Sequences in a batch."""
    batch_length: Annotated[Count, pydantic.Field(ge=2)] = 64
    """Rows in a sequence, after the one that gives its context."""
    train_ratio: Amount = 32.0
    """Rows that are replayed for each one that is collected."""
    replay_capacity: Size = 5_000_000
    """Only so many of the newest rows are replayed, if replay_memory holds them."""

    deter_size: Annotated[Size, Tag.WEIGHTS] = 8192
    """Size of the recurrent state."""
    blocks: Annotated[Size, Tag.WEIGHTS] = 8
    """Groups into which the recurrent state is cut."""
    hidden_size: Annotated[Size, Tag.WEIGHTS] = 1024
    """Width of the layers within the RSSM."""
    stoch_size: Annotated[Size, Tag.WEIGHTS] = 32
    """Categorical variables in the stochastic state."""
    classes: Annotated[Count, pydantic.Field(ge=2, le=2048), Tag.WEIGHTS] = 64
    """Classes of each categorical variable."""
    num_units: Annotated[Size, Tag.WEIGHTS] = 1024
    """Width of the heads, and of the encoder and decoder of a state."""
    mlp_layers: Annotated[Size, Tag.WEIGHTS] = 3
    """Hidden layers of the actor, the critic, and the encoder and decoder of a state."""
    cnn_depth: Annotated[Size, pydantic.Field(multiple_of=2), Tag.WEIGHTS] = 64
    """The convolutions have 2, 3, 4 and 4 times so many filters."""
    bins: Annotated[Count, pydantic.Field(ge=3), Tag.WEIGHTS] = 255
    """Two-hot bins of the reward head and the critic; an odd number."""
    unimix: Annotated[Positive, pydantic.Field(lt=1)] = 0.01
    """Uniform share in the distribution of the stochastic state."""

    free_nats: Amount = 1.0
    """Floor on each row's KL divergence."""
    dyn_scale: Amount = 1.0
    """Weight of the KL divergence that trains the prior."""
    rep_scale: Amount = 0.1
    """Weight of the KL divergence that trains the posterior."""
    repval_scale: Amount = 0.3
    """Weight of the critic's loss on replayed sequences."""
    horizon: Size = 15
    """Imagined steps."""
    discount_horizon: Annotated[Amount, pydantic.Field(ge=1)] = 333.0
    """The discount is 1 - 1 / this."""
    disclam: Share = 0.95
    """The lambda of the lambda-returns."""
    actent: Amount = 3e-4
    """Weight of the actor's entropy."""

    model_lr: Amount = 4e-5
    """Learning rate of the one optimiser, which also trains actor and critic."""
    warmup: Count = 1000
    """Updates over which the learning rate rises from 0."""
    agc: Annotated[Positive, pydantic.Field(le=100)] = 0.3
    """Largest norm of a weight's gradient, as a share of its own."""

    @pydantic.model_validator(mode="after")
    def _can_be_built(self) -> Self:
        if self.deter_size % math.lcm(self.blocks, IMAGE_BLOCKS):
            raise ValueError(f"--deter_size must be a multiple of {IMAGE_BLOCKS} and of --blocks")
        if self.bins % 2 == 0:
            raise ValueError("--bins must be odd, so that one is at 0")
        return self

    @classmethod
    def defaults_for(cls, task: str) -> dict[str, Any]:
        protocol = {"action_repeat": 4, "time_limit": 108_000, "full_atari": True}
        return protocol if task.startswith("atari_") else super().defaults_for(task)

    @property
    def _plays_full_atari(self) -> bool:
        return self.full_atari and self.task.startswith("atari_")

    @property
    def environment_options(self) -> dict[str, Any]:
        full = {"full_action_space": True, "one_life": False, "obs_type": "grayscale"}
        return full | self.env_kwargs if self._plays_full_atari else self.env_kwargs

    @property
    def discount(self) -> float:
        return 1 - 1 / self.discount_horizon

    def image_sides(self, given: Set[Sides]) -> tuple[Sides, str | None]:
        if self._plays_full_atari:
            return _ATARI_SIDES, None
        allowed = range(48, 257, IMAGE_STRIDE)
        if len(given) == 1 and all(side in allowed for side in min(given)):
            return min(given), None
        return DEFAULT_SIDES, (
            f"Images are resized to 64×64, since V3 needs all of one size, with sides that are "
            f"multiples of {IMAGE_STRIDE} from 48 to 256."
        )

    def flag_name(self, setting: str) -> str:
        return super().flag_name("model_lr" if setting == "explorer_lr" else setting)

    def replay_rows(self, memory: float, row_bytes: int) -> tuple[float, bool]:
        latent = 2 * (self.deter_size + self.stoch_size) + 250  # With Python's share.
        rows, newest = super().replay_rows(memory, row_bytes + latent)
        return (self.replay_capacity, True) if self.replay_capacity <= rows else (rows, newest)

    def workload(self, spec: Spec) -> Workload:
        rows = self.batch_size * self.batch_length * self.horizon  # The heads see them all.
        return Workload(rows, max(self.num_units, self.deter_size), bool(spec.images))

    def least_memory(self, spec: Spec) -> int:
        """Counts the recurrent weights with their gradients and moments, and large activations."""
        deter = self.deter_size
        weights = deter * (4 * deter // self.blocks + 6 * self.hidden_size + 4 * self.num_units)
        row = self.horizon * (deter + 4 * self.mlp_layers * self.num_units + 4 * self.bins)
        if spec.images:
            row += 5 * self.cnn_depth * math.prod(spec.image_sides)
        value_bytes = 4 if self.precision == "32" else 2
        return 16 * weights + self.batch_size * self.batch_length * row * value_bytes
