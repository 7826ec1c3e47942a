"""The flags of `--agent ppo`. Reading them imports no TensorFlow."""
# mypy: disable-error-code="misc"

import math
from typing import Annotated, ClassVar, Literal, Self

import pydantic

from dreamer_tf.agents.frames import FrameConfig
from dreamer_tf.engine.device import Workload
from dreamer_tf.envs.config import ObservationKind
from dreamer_tf.envs.spec import Spec
from dreamer_tf.settings.schema import Amount, Count, Positive, Precision, Share, Size, Tag

_ROLLOUT, _LEAST_EACH = 2048, 32  # Actions of all environments, and of each.


class PPOConfig(FrameConfig):
    METRIC_FORMAT = ".4g"
    PLAIN_UPDATES = 3000  # They lose about as much time as compiling takes.

    # PPO has no replay, so these flags of the other agents are constants here, and are refused.
    old_episodes: ClassVar[None] = None
    prefill: ClassVar[int] = 0
    replay_memory: ClassVar[None] = None
    replay_when_full: ClassVar[Literal["newest"]] = "newest"
    updates_when: ClassVar[Literal["due"]] = "due"
    dataset: ClassVar[tuple[str, ...]] = ()
    dataset_share: ClassVar[float] = 0
    dataset_keys: ClassVar[dict[str, tuple[str, ...]]] = {}
    dataset_layout: ClassVar[None] = None
    dataset_done: ClassVar[None] = None
    dataset_reward: ClassVar[None] = None
    dataset_clip: ClassVar[float] = 0
    offline: ClassVar[bool] = False
    updates: ClassVar[None] = None
    cloning: ClassVar[None] = None
    log_images: ClassVar[bool] = False

    agent: Literal["ppo"] = "ppo"
    """ppo is Proximal Policy Optimization."""
    observation: ObservationKind | None = None
    """What to learn from. Unset: state for dmc_, image for atari_, and otherwise all given."""
    action_repeat: Size = 1
    """Steps for which each action is held."""
    steps: Count = 1_000_000
    """Environment steps to collect, action repeat included."""
    envs: Size = 16
    """Environments that collect side by side; up to as many again evaluate. A factory that returns
    a batch gets this as num_envs, or else brings its own number."""
    eval_every: Size = 25_000
    """Steps between evaluations. Each waits for the end of a rollout."""
    eval_episodes: Count | None = 10
    """Episodes in an evaluation; 0 opens no simulator for it."""
    log_every: Size = 10_000
    """Steps between lines of training metrics. Each waits for the end of a rollout."""
    precision: Precision | None = "32"
    """Loss-scaled float16, bfloat16 or float32."""

    rollout: Size | None = None
    """Actions of all environments together, from one round of updates to the next. Unset: 2048, or
    32 for each of more than 64 envs."""
    epochs: Size = 8
    """Passes over each rollout."""
    batch_size: Size = 256
    """Transitions in a batch."""
    learning_rate: Amount | None = None
    """Adam's rate. Unset: 0.001, or 0.0003 with images."""
    grad_clip: Amount = 0.5
    """The largest norm of the gradient; 0 for no limit."""
    discount: Share = 0.995
    """Discount of future rewards, for each action."""
    gae_lambda: Share = 0.95
    """λ of generalised advantage estimation."""
    clip_range: Positive = 0.2
    """The objective gains nothing from an action's probability changing by more than this share."""
    entropy_weight: Amount = 0.0
    """Weight of the bonus for the policy's entropy."""
    value_weight: Amount = 0.5
    """Weight of the critic's squared error."""
    initial_std: Annotated[Positive, Tag.START] = 0.5
    """Deviation of continuous actions at the start, where their bounds are ±1."""

    num_units: Annotated[Size, Tag.WEIGHTS] = 64
    """Width of the hidden layers of the actor and of the critic."""
    mlp_layers: Annotated[Size, pydantic.Field(le=100), Tag.WEIGHTS] = 2
    """Hidden layers of the actor and of the critic."""
    cnn_depth: Annotated[Size, Tag.WEIGHTS] = 16
    """Filters in the first of the three convolutions that encode images for both."""

    @property
    def wanted_observation(self) -> ObservationKind | None:
        if self.task.startswith("dmc_") and not (self.observation or self.observation_keys):
            return "state"
        return super().wanted_observation

    @property
    def rollout_length(self) -> int:
        """The actions of each environment in a rollout."""
        return math.ceil((self.rollout or max(_ROLLOUT, _LEAST_EACH * self.envs)) / self.envs)

    def fitted_to(self, spaces: Spec) -> Self:
        usual = {"learning_rate": 3e-4 if spaces.images else 1e-3}
        return (
            super().fitted_to(spaces).model_copy(update=usual if self.learning_rate is None else {})
        )

    def flag_name(self, setting: str) -> str:
        return "--learning_rate" if setting.endswith("_lr") else super().flag_name(setting)

    def updates_are_small(self, spaces: Spec) -> bool:
        return not spaces.images

    def compiles_updates(self, spaces: Spec) -> bool:
        return self.workload(spaces).is_small

    def workload(self, spaces: Spec) -> Workload:
        return Workload(self.batch_size, self.num_units, bool(spaces.images))

    def least_memory(self, spaces: Spec) -> int:
        """Counts a rollout's observations, and the hidden weights with gradients and moments."""
        row = sum(
            each.prepared_bytes
            for each in self.frames_of(spaces).widened(spaces).observations.values()
        )
        return self.rollout_length * self.envs * row + 32 * self.mlp_layers * self.num_units**2
