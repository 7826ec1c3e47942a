"""Dreamer's settings, with the names and defaults of the original's flags."""

import re
from collections.abc import Mapping, Set
from typing import Annotated, Any, Literal, Self

import pydantic

from dreamer_tf.agents.dreamer.config import HOOKS, WorldModelConfig
from dreamer_tf.engine.device import Workload
from dreamer_tf.envs.config import is_users
from dreamer_tf.envs.images import IMAGE_SIDE, Sides
from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.settings.schema import Amount, Count, Positive, Share, Size, Tag

ActivationName = Literal["elu", "relu", "swish", "leaky_relu"]
ActorKind = Literal["tanh_normal", "trunc_normal", "onehot", "auto"]
_Side = Annotated[Size, pydantic.Field(le=IMAGE_SIDE, multiple_of=8)]


class DreamerConfig(WorldModelConfig):
    PLAIN_UPDATES = 3000  # They lose about as much time as compiling takes.
    METRIC_FORMAT = ".1f"  # As in the original.

    agent: Literal["v1"] = "v1"
    """v1 is Dreamer."""
    eval_noise: Amount = 0.0
    """Exploration noise during evaluation."""
    clip_rewards: Literal["none", "tanh"] = "none"
    """Squashes the rewards that are learnt from."""

    deter_size: Annotated[Size, Tag.WEIGHTS] = 200
    """Size of the recurrent state."""
    stoch_size: Annotated[Size, Tag.WEIGHTS] = 30
    """Size of the stochastic state."""
    stoch_classes: Annotated[Count, pydantic.Field(le=2048), Tag.WEIGHTS] = 0
    """Makes the stochastic state categorical variables with so many classes; 0 is Gaussian."""
    gru_norm: Annotated[bool, Tag.WEIGHTS] = False
    """Use DreamerV2's GRU, whose gates are layer-normalised."""
    num_units: Annotated[Size, Tag.WEIGHTS] = 400
    """Width of the actor and of the reward, value and pcont heads."""
    mlp_layers: Annotated[Size | None, Tag.WEIGHTS] = None
    """Hidden layers of the actor, and of the value and pcont heads. Unset: 4 and 3."""
    dense_act: Annotated[Literal[ActivationName, "norm_swish"], Tag.WEIGHTS] = "elu"
    """Activation of the actor and the heads. norm_swish is DreamerV3's, after an RMSNorm."""
    cnn_act: Annotated[ActivationName, Tag.WEIGHTS] = "relu"
    """Activation of the encoder and the decoder."""
    cnn_depth: Annotated[Size, Tag.WEIGHTS] = 32
    """Filters in the encoder's first layer."""
    image_size: Annotated[_Side, Tag.WEIGHTS, Tag.EPISODES] = IMAGE_SIDE
    """Height and width to which images are resized. Below 64, cheaper networks read them."""
    pcont: Annotated[bool, Tag.WEIGHTS] = False
    """Learn the probability that an episode continues, and discount by it. For gym_ and py_ tasks
    the default is true."""
    free_nats: Amount = 3.0
    """Floor on the mean KL divergence."""
    kl_scale: Amount = 1.0
    """Weight of the KL divergence."""
    kl_balance: Share | None = None
    """Share of the KL divergence that trains the prior; the rest trains the posterior. DreamerV2
    has 0.8. Unset: all of it trains both."""
    reward_loss_scale: Amount = 1.0
    """Weight of the reward head's loss."""
    pcont_scale: Amount = 10.0
    """Weight of the pcont loss."""
    weight_decay: Annotated[Amount, pydantic.Field(lt=1)] = 0.0
    """Share by which weights shrink in each update."""
    weight_decay_pattern: str = ".*"
    """Regular expression that picks the weights to decay, such as model/encoder/h1/kernel."""

    batch_length: Size = 50
    """Rows in a sequence."""
    train_every: Size = 1000
    """Steps between rounds of updates."""
    train_steps: Count = 100
    """Updates in a round."""
    pretrain: Annotated[Count, Tag.START] = 100
    """Updates in the first round."""
    model_lr: Amount = 6e-4
    """Learning rate of the world model."""
    value_lr: Amount = 8e-5
    """Learning rate of the value head."""
    actor_lr: Amount = 8e-5
    """Learning rate of the actor."""
    grad_clip: Amount = 100.0
    """Largest global gradient norm of each optimiser; 0 turns clipping off."""
    dataset_balance: bool = False
    """Sample the ends of episodes more often."""

    discount: Share = 0.99
    """Discount for each action."""
    disclam: Share = 0.95
    """The lambda of the lambda-return."""
    horizon: Annotated[Count, pydantic.Field(ge=2)] = 15
    """Imagined steps."""
    imag_starts: Size | None = None
    """Rows of each sequence from which imagination starts. Unset: all."""
    actent: Amount = 0.0
    """Weight of the actor's entropy, in units of the returns' deviation if that is above 1."""
    slow_value: Annotated[bool, Tag.WEIGHTS] = False
    """Bootstrap from a copy of the value head, which is renewed every 100 updates."""
    action_dist: Annotated[ActorKind, Tag.WEIGHTS] = "tanh_normal"
    """The actor's distribution. trunc_normal is DreamerV2's, whose mean and deviation are
    bounded. auto is that, or onehot for discrete actions."""
    action_init_std: Annotated[Positive, Tag.WEIGHTS] = 5.0
    """The actor's initial deviation, before the tanh."""
    expl: Literal["additive_gaussian", "completely_random", "epsilon_greedy"] = "additive_gaussian"
    """Kind of exploration noise."""
    expl_amount: Amount = 0.3
    """Deviation of the noise, or probability of a random action."""
    expl_decay: Amount = 0.0
    """Steps in which the noise halves; 0 keeps it constant."""
    expl_min: Amount = 0.0
    """Floor on the noise."""

    @classmethod
    def defaults_for(cls, task: str) -> dict[str, Any]:
        return super().defaults_for(task) | ({"pcont": True} if is_users(task) else {})

    @pydantic.field_validator("weight_decay_pattern")
    @classmethod
    def _is_regular_expression(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"it should be a regular expression ({error})") from None
        return pattern

    @pydantic.model_validator(mode="after")
    def _has_rollout_starts(self) -> Self:
        for name in ("pcont", "offline"):
            if getattr(self, name) and self.batch_length < 2:
                raise ValueError(f"--{name} needs a --batch_length of at least 2")
        if self.has_bonus and self.batch_length < 2:
            raise ValueError("A bonus needs a --batch_length of at least 2")
        if (self.imag_starts or 0) > (rows := self.batch_length - self.pcont):
            raise ValueError(f"--imag_starts can be at most {rows} with this --batch_length")
        return self

    @pydantic.field_validator("stoch_classes")
    @classmethod
    def _leaves_a_choice(cls, classes: int) -> int:
        if classes == 1:
            raise ValueError("it should be at least 2, or 0 for a Gaussian state")
        return classes

    def image_sides(self, given: Set[Sides]) -> tuple[Sides, str | None]:
        return (self.image_size, self.image_size), None

    def used_in_evaluation(self, policy: str) -> list[str]:
        noise = ["eval_noise", "expl"] if self.eval_noise else ["eval_noise"]
        return super().used_in_evaluation(policy) + (noise if policy == "mode" else [])

    @classmethod
    def spent_at_the_start(cls, saved: Mapping[str, Any]) -> list[str]:
        """A run that has only learnt offline has its first round of updates still to come."""
        names = super().spent_at_the_start(saved)
        return [name for name in names if name != "pretrain" or not saved.get("offline")]

    def fitted_to(self, spaces: Spec) -> Self:
        if spaces.actions.continuous and spaces.actions.counts:
            raise UsageError(
                "--agent v1 cannot learn actions that mix continuous and discrete parts. Use "
                "--agent ppo or v3."
            )
        if self.has_patches and not spaces.images:
            raise UsageError(
                f"--image_size {self.image_size} needs an image. Give --observation image, or "
                f"--image_size {IMAGE_SIDE}."
            )
        return super().fitted_to(spaces)

    def for_discrete_actions(self) -> Self:
        """The settings with a one-hot actor and ε-greedy exploration, unless they were set."""
        fitting = {"action_dist": "onehot", "expl": "epsilon_greedy"}
        config = self.from_values(fitting | self.model_dump(exclude_unset=True))
        if config.action_dist not in ("onehot", "auto") or config.expl == "additive_gaussian":
            raise UsageError(
                f"{self.task} has discrete actions, which need --action_dist onehot "
                "and rule out --expl additive_gaussian."
            )
        return config

    @property
    def has_patches(self) -> bool:
        return self.image_size < IMAGE_SIDE

    def compiles_updates(self, spaces: Spec) -> bool:
        is_ours = not any(getattr(self, name) for name in HOOKS)  # XLA lacks some operations.
        return is_ours and self.workload(spaces).is_small and not self.is_real_time

    def workload(self, spec: Spec) -> Workload:
        convolves = bool(spec.images) and not self.has_patches
        starts = self.batch_size * (self.imag_starts or self.batch_length)
        rows = starts * self.horizon  # The heads see them all.
        return Workload(rows, max(self.num_units, self.deter_size), convolves)

    def least_memory(self, spec: Spec) -> int:
        """Counts only activations that the backward pass of the larger stage must keep."""
        # Values for each frame and unit of depth, in the hidden layers of encoder and decoder.
        convolutions = (2 * 14**2 + 4 * 6**2) + (4 * 5**2 + 2 * 13**2 + 30**2)
        channels = sum(each.size for each in spec.images.values())
        model = 3 * self.image_size**2 * channels
        if channels and not self.has_patches:
            model += self.cnn_depth * convolutions
        layers = 9 + self.has_explorer * (9 + self.disag_models * (self.mlp_layers or 4))
        behaviour = self.horizon * (layers * self.num_units + 6 * self.deter_size)
        behaviour = behaviour * (self.imag_starts or self.batch_length) // self.batch_length
        value_bytes = 4 if self.precision == "32" else 2
        return self.batch_size * self.batch_length * max(model, behaviour) * value_bytes
