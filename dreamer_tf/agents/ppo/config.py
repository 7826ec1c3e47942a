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
    """Environments to run in parallel. A factory of a vector environment gets it as num_envs."""
    eval_every: Size = 25_000
    """Steps between evaluations, rounded up to the end of a rollout."""
    eval_episodes: Count | None = 10
    """Episodes in an evaluation; 0 turns evaluation off."""
    log_every: Size = 10_000
    """Steps between lines of training metrics, rounded up to the end of a rollout."""
    precision: Precision | None = "32"
    """Loss-scaled float16, bfloat16 or float32."""

    rollout: Size | None = None
    """Actions in a rollout, over all environments. Unset: 2048, but at least 32 for each."""
    epochs: Size = 8
    """Passes over each rollout."""
    batch_size: Size = 256
    """Transitions in a batch."""
    learning_rate: Amount | None = None
    """Adam's learning rate. Unset: 0.001, or 0.0003 with images."""
    grad_clip: Amount = 0.5
    """The largest norm of the gradient; 0 for no limit."""
    discount: Share = 0.995
    """Discount of future rewards, for each action."""
    gae_lambda: Share = 0.95
    """λ of generalised advantage estimation."""
    clip_range: Positive = 0.2
    """The probability ratio is clipped to 1 ± this."""
    entropy_weight: Amount = 0.0
    """Weight of the entropy bonus."""
    value_weight: Amount = 0.5
    """Weight of the critic's squared error."""
    initial_std: Annotated[Positive, Tag.START] = 0.5
    """Initial standard deviation of continuous actions, scaled to bounds of ±1."""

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
        """The number of actions that each environment takes in a rollout."""
        return math.ceil((self.rollout or max(_ROLLOUT, _LEAST_EACH * self.envs)) / self.envs)

    def fitted_to(self, spaces: Spec) -> Self:
        usual = 3e-4 if spaces.images else 1e-3
        rate = usual if self.learning_rate is None else self.learning_rate
        return super().fitted_to(spaces).model_copy(update={"learning_rate": rate})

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
        seen = self.frames_of(spaces).widened(spaces).observations.values()
        row = sum(each.prepared_bytes for each in seen)
        return self.rollout_length * self.envs * row + 32 * self.mlp_layers * self.num_units**2
