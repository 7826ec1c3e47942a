"""The flags of `dreamer --agent sac`, `sql`, `xqc` and `<module>:<class>`.

Most defaults are the originals'. Reading them imports neither TensorFlow nor a user's agent.
"""

import math
import re
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic

from dreamer_tf.agents.frames import FrameConfig
from dreamer_tf.engine.device import Workload
from dreamer_tf.envs.config import NO_TASK, Keywords, ObservationKind
from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.config import in_words
from dreamer_tf.settings.schema import (
    Amount,
    Count,
    ObjectName,
    Positive,
    Precision,
    Share,
    Size,
    Tag,
)
from softlearning_tf.algorithms.config import (
    TRAINS_ACTOR,
    AgentConfig,
    Alpha,
    Atoms,
    Lookahead,
    PolicyConfig,
    SACConfig,
    SQLConfig,
    XQCConfig,
    decay_span,
)

_SAC, _SQL, _XQC = SACConfig(), SQLConfig(), XQCConfig()
_MOST_CHOICES = 512  # XQC's policy values each of them in every state of a batch.
_UNKNOWN_WIDTH = 1024  # Of a user's networks. It leaves the threads alone, and XLA off on a CPU.


class TransitionFlags(FrameConfig):
    """The flags of every agent that learns from single transitions."""

    observation: ObservationKind | None = None
    """Which observations to learn from. Unset: state, or those in observation_keys."""
    action_repeat: Size = 1
    """Steps for which each action is held."""
    steps: Count = 1_000_000
    """Environment steps to collect, action repeat included."""
    log_images: bool = False
    """Has no effect, since this agent predicts no images."""
    precision: Precision | None = "32"
    """Loss-scaled float16, bfloat16 or float32."""
    prefill: Count = 10_000
    """Steps of random actions before training starts; at least one episode."""
    batch_size: Size = 256
    """Transitions in a batch."""
    updates_per_action: Annotated[Amount, pydantic.Field(le=1e6)] = 1.0
    """Gradient updates per action after the prefill. It may be a fraction."""
    update_burst: Size = 1
    """Run updates in groups of at least this many, which is faster."""
    replay_capacity: Size = 1_000_000
    """Size of the replay buffer in transitions. replay_memory limits it too."""
    replay_when_full: Literal["newest"] = "newest"
    """A full replay buffer drops its oldest transitions. Their files are kept."""
    discount: Share = _SAC.discount
    """Discount of future rewards, for each action."""
    n_step: Lookahead = _SAC.n_step
    """Length of the n-step returns, in actions."""
    hindsight: Share = 0.0
    """Share of each batch that hindsight experience replay relabels. Try 0.8."""
    reward_scale: Positive = _SAC.reward_scale
    """Multiplies the rewards for learning. Reported returns are not scaled."""

    @property
    def wanted_observation(self) -> ObservationKind | None:
        return self.observation or (None if self.observation_keys else "state")

    @pydantic.model_validator(mode="after")
    def _relabels_single_steps(self) -> Self:
        if self.hindsight and (self.n_step > 1 or self.action_repeat > 1):
            raise ValueError("--hindsight needs --n_step 1 and --action_repeat 1")
        return self

    @property
    def replay_asks_environment(self) -> bool:
        return self.hindsight > 0

    def fitted_to(self, spaces: Spec) -> Self:
        if spaces.actions.counts and spaces.actions.continuous:
            raise UsageError(
                f"--agent {self.agent} cannot mix continuous and discrete actions, as "
                f"{self.task} does. Use --agent ppo or v3."
            )
        return super().fitted_to(spaces)

    def shares_encoder(self, spec: Spec) -> bool:
        """Whether one encoder reads the images for all networks, and learns a latent model."""
        return False

    def updates_are_small(self, spec: Spec) -> bool:
        return not spec.images

    def replay_rows(self, memory: float, row_bytes: int) -> tuple[float, bool]:
        return min(memory // row_bytes, self.replay_capacity), True


class SoftFlags(TransitionFlags):
    """The flags that the SAC family shares."""

    ALGORITHM: ClassVar[SACConfig | SQLConfig | XQCConfig]  # Its keys take the flags of their name.

    critics: Annotated[Size, pydantic.Field(le=100), Tag.WEIGHTS] = 2
    """Number of Q-functions. Targets use their minimum, or their mean for discrete actions."""
    num_units: Annotated[Size, Tag.WEIGHTS] = 256
    """Width of the hidden layers of the policy and of the Q-functions."""
    mlp_layers: Annotated[Size, pydantic.Field(le=100), Tag.WEIGHTS] = 2
    """Hidden layers of the policy and of each Q-function."""
    cnn_depth: Annotated[Size, Tag.WEIGHTS] = 64
    """Filters in each of the three convolutions that encode an image."""
    feature_extractor: ObjectName | None = None
    """<module>:<function> that returns a Keras model to encode the observations."""

    image_shift: Count = _SAC.image_shift
    """Largest random shift of training images, in pixels."""
    tau: Share = _SAC.tau
    """Soft update coefficient of the target Q-functions."""
    policy_lr: Amount = _SAC.policy_lr
    """Learning rate of the policy."""
    Q_lr: Amount = _SAC.Q_lr
    """Learning rate of the Q-functions."""

    @property
    def agent_config(self) -> AgentConfig:
        """The flags as an `AgentConfig`. Its `reward_scale` is 1, since replay applies that."""
        names = type(self.ALGORITHM).model_fields.keys() - {"reward_scale"}
        policy, critic = (
            PolicyConfig(hidden_layer_sizes=(units,) * self.mlp_layers)
            for units in (getattr(self, "policy_units", self.num_units), self.num_units)
        )
        online = decay_span(self.steps, self.updates_per_action / self.action_repeat)
        return AgentConfig(
            self.ALGORITHM.model_copy(update=self.model_dump(include=names, exclude_none=True)),
            policy,
            critic,
            self.critics,
            self.seed,
            decay_span=max(online, self.updates or 0),
            image_depth=self.cnn_depth,
            normalize_observations=getattr(self, "normalize_observations", False),
            feature_extractor=self.feature_extractor,
            cloning=self.cloning_weight,
            imitates=self.imitates,
        )

    def for_discrete_actions(self) -> Self:
        if self.task == NO_TASK:
            raise UsageError(
                f"--agent {self.agent} needs continuous actions, but the dataset's are integers. "
                "Give --action_bounds to treat them as continuous, or use --agent xqc."
            )
        raise UsageError(
            f"--agent {self.agent} needs continuous actions, but those of {self.task} are "
            "discrete. Use --agent ppo or xqc."
        )

    def require_used(self, spaces: Spec) -> None:
        if self.image_shift and not spaces.images:
            self._require_default("image_shift", "images")

    def _require_default(self, name: str, needs: str) -> None:
        if (given := getattr(self, name)) != (default := type(self).model_fields[name].default):
            raise UsageError(
                f"--{name} {given:g} has no effect without {needs}. Give --{name} {default:g}."
            )

    def flag_name(self, setting: str) -> str:
        """Names a setting's flag. The optimisers `Q_0`, `Q_1` and `encoder` share `--Q_lr`."""
        return super().flag_name(re.sub(r"^(Q_\d+|encoder)_", "Q_", setting))

    def workload(self, spec: Spec) -> Workload:
        return self.agent_config.workload(bool(spec.images))

    def least_memory(self, spec: Spec) -> int:
        """Counts the hidden weights with their gradients and moments, and large activations."""
        weights = (1 + self.critics) * (self.mlp_layers - 1) * self.num_units**2
        first_maps = len(spec.images) * self.cnn_depth * math.prod(spec.image_sides) // 4
        activations = 2 * self.batch_size * (self.mlp_layers * self.num_units + first_maps)
        return 16 * weights + activations * (4 if self.precision == "32" else 2)


class _NormalizingFlags(SoftFlags):
    """The flags of SAC and SQL. XQC needs no normaliser besides its batch norm."""

    normalize_observations: Annotated[bool, Tag.WEIGHTS] = True
    """Normalise and clip all observations but images, with statistics of the prefill or dataset."""


_Entropy = Annotated[float, pydantic.Field(ge=-1e6, le=1e6)]


class SACFlags(_NormalizingFlags):
    ALGORITHM = _SAC

    agent: Literal["sac"] = "sac"
    """sac is Soft Actor-Critic."""
    alpha_lr: Amount = _SAC.alpha_lr
    """Learning rate of the temperature, which starts at 1."""
    target_entropy: _Entropy | None = None
    """Target entropy for tuning the temperature. Unset: minus the number of action dimensions."""
    actor_Q: Literal["mean", "min"] = _SAC.actor_Q
    """The policy maximises the mean of the Q-functions, as softlearning does, or their minimum."""
    alpha_policy: Literal["new", "old"] = _SAC.alpha_policy
    """Tune the temperature on the policy after its update (new, as in softlearning), or before it
    (old, which is faster)."""


class XQCFlags(SoftFlags):
    ALGORITHM = _XQC
    PLAIN_UPDATES: ClassVar[int] = 4000  # XLA saves about 1 ms an update, and takes 8 s to compile.

    agent: Literal["xqc"] = "xqc"
    """xqc is SAC with batch norm, weight normalisation and distributional Q-functions."""
    action_repeat: Size = 1
    """Steps for which each action is held. For dmc_ tasks the default is 2."""
    prefill: Count = 5000
    """Steps of random actions before training starts. For dmc_ tasks the default is 10000."""
    updates_per_action: Annotated[Amount, pydantic.Field(le=1e6)] = 2.0
    """Gradient updates per action after the prefill. It may be a fraction."""
    num_units: Size = 512
    """Width of the hidden layers of the Q-functions."""
    atoms: Annotated[Atoms, Tag.WEIGHTS] = _XQC.atoms
    """Atoms of each Q-function's distribution, which spans -5 to 5."""
    policy_units: Annotated[Size, Tag.WEIGHTS] = 256
    """Width of the hidden layers of the policy."""
    mlp_layers: Annotated[Size, pydantic.Field(le=100)] = 4
    """Hidden layers of the policy and of each Q-function."""
    discount: Share = 0.995
    """Discount of future rewards, for each action. For dmc_ tasks the default is 0.99."""
    image_shift: Count = _XQC.image_shift
    """Largest random shift of training images, in pixels."""
    shared_encoder: Annotated[bool, Tag.WEIGHTS] = True
    """Encode images with one shared convnet, trained by the Q-functions and a latent model. When
    off, or with a feature_extractor, each network has its own."""
    cnn_depth: Size = 64
    """Filters in the first convolution of an image. The shared encoder's others have twice that."""
    latent_size: Annotated[Size, Tag.WEIGHTS] = 128
    """Size of the shared encoder's output."""
    latent_scale: Amount = 1.0
    """Weight of the latent model's loss in training the shared encoder."""
    alpha_lr: Amount = _XQC.alpha_lr
    """Learning rate of the temperature."""
    initial_alpha: Annotated[Alpha, Tag.START] = _XQC.initial_alpha
    """The temperature at the start."""
    target_entropy: _Entropy | None = None
    """Target entropy for tuning the temperature. Unset: minus half the number of action
    dimensions, or for discrete actions half the entropy of a uniform policy."""
    policy_delay: Lookahead = _XQC.policy_delay
    """Updates of the Q-functions for each update of the policy and the temperature."""
    lr_decay_updates: Count | None = None
    """Optimiser steps over which each learning rate decays to a tenth; 0 keeps them constant.
    Unset: the updates of the whole run, or of a million steps if the run is shorter."""

    @classmethod
    def defaults_for(cls, task: str) -> dict[str, Any]:
        suite = {"action_repeat": 2, "prefill": 10_000, "discount": 0.99}
        return suite if task.startswith("dmc_") else super().defaults_for(task)

    def fitted_to(self, spaces: Spec) -> Self:
        if (choices := sum(spaces.actions.counts)) > _MOST_CHOICES:
            raise UsageError(
                f"--agent xqc takes at most {_MOST_CHOICES} discrete choices, and there are "
                f"{choices}. Use --agent ppo."
            )
        return super().fitted_to(spaces)

    def require_used(self, spaces: Spec) -> None:
        super().require_used(spaces)
        for name in () if self.shares_encoder(spaces) else ("latent_size", "latent_scale"):
            self._require_default(name, "the shared encoder" if spaces.images else "images")

    def for_discrete_actions(self) -> Self:
        if self.target_entropy is not None and self.target_entropy <= 0:
            raise UsageError("With discrete actions, --target_entropy must be above 0.")
        return self

    def compiles_updates(self, spaces: Spec) -> bool:
        is_ours = not self.feature_extractor
        return is_ours and self.workload(spaces).is_small and not self.is_real_time

    def shares_encoder(self, spec: Spec) -> bool:
        return self.shared_encoder and bool(spec.images) and not self.feature_extractor

    def update_flags(self, update: int) -> tuple[str, ...]:
        return () if update % self.policy_delay else (TRAINS_ACTOR,)


class SQLFlags(_NormalizingFlags):
    ALGORITHM = _SQL

    agent: Literal["sql"] = "sql"
    """sql is Soft Q-Learning. Its temperature is 1, so reward_scale sets how much it explores."""
    value_n_particles: Size = _SQL.value_n_particles
    """Number of uniform actions that estimate the next observation's soft value."""
    kernel_n_particles: Annotated[Count, pydantic.Field(ge=3)] = _SQL.kernel_n_particles
    """Actions that the policy samples for each observation in its Stein update."""


class OwnFlags(TransitionFlags):
    """The flags of a user's `Algorithm`."""

    agent: str
    """<module>:<class> of a dreamer_tf.Algorithm, or the name of its entry point."""
    agent_kwargs: Keywords = pydantic.Field(default_factory=dict)
    """Further keyword arguments of that class, as JSON."""
    observation: ObservationKind | None = None
    """Which observations to learn from. Unset: image for dmc_ and atari_, and otherwise all."""
    prefill: Count = 1000
    """Steps of random actions before training starts; at least one episode."""
    batch_size: Size = 64
    """Transitions in a batch."""
    cloning: Annotated[float, pydantic.Field(ge=0, le=0)] | None = None
    """Cannot be set, since your agent defines its own losses."""

    @property
    def wanted_observation(self) -> ObservationKind | None:
        return super(TransitionFlags, self).wanted_observation

    def flag_name(self, setting: str) -> str:
        """Names a setting's flag. The learning rate of a user's optimiser has no flag."""
        return in_words(setting) if setting.endswith("_lr") else super().flag_name(setting)

    def workload(self, spec: Spec) -> Workload:
        return Workload(_UNKNOWN_WIDTH, _UNKNOWN_WIDTH, bool(spec.images))
