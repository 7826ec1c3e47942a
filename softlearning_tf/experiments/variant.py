"""softlearning's variants as typed, validated settings. Imports no TensorFlow."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic

from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.guard.config import GuardConfig
from dreamer_tf.settings.schema import Count, Positive, Precision, Settings, Share, Size, reason_of
from softlearning_tf.algorithms.config import (
    AgentConfig,
    Keys,
    NetworkConfig,
    Part,
    PolicyConfig,
    SACConfig,
    SQLConfig,
    XQCConfig,
    decay_span,
)
from softlearning_tf.algorithms.hindsight import Strategy

LONGEST_PATH = 1000  # The original's length of an episode, wherever it names no other.
# Keys of the original that are accepted with a warning, and have no effect.
UNUSED_KEYS = {
    "max_train_repeat_per_timestep", "save_full_state", "store_last_n_paths", "train_policy",
    "use_saved_Q", "use_saved_policy",
}  # fmt: skip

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
    return UsageError(f"{name} is not part of this port; see docs/reference/softlearning.md.")


class PolicyParams(PolicyConfig):
    smoothing_coefficient: Annotated[float, pydantic.Field(ge=0, le=0)] | None = None


class QParams(NetworkConfig):
    N: Size | None = None

    @pydantic.field_validator("preprocessors", mode="before")
    @classmethod
    def _without_that_of_the_action(cls, value: Any) -> Any:
        return value[0] if isinstance(value, list) and value[1:] == [None] else value


class View(Settings):
    """The size, camera and render mode of frames."""

    mode: Literal["rgb_array", "human"] | None = None
    width: Size = 100
    height: Size = 100
    camera_id: int | str | None = None


class PixelConfig(Settings):
    pixels_only: bool = True
    render_kwargs: View = View(width=84, height=84)


class EnvironmentOptions(Settings):
    """An environment's `kwargs`. Any key that is not listed goes to the environment itself."""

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


class EnvironmentParams(Settings):
    training: EnvironmentConfig
    evaluation: EnvironmentConfig | None = None

    def of(self, role: str) -> EnvironmentConfig:
        return (role == "evaluation" and self.evaluation) or self.training


class Schedule(Settings):
    """The keys of `algorithm_params.config` that say when to collect, update and evaluate."""

    n_epochs: Size = 1000
    epoch_length: Size = 1000
    total_steps: Size | None = None
    min_pool_size: Count = 1
    num_warmup_samples: Count = 0
    train_every_n_steps: Size = 1
    n_train_repeat: Count = 1
    eval_n_episodes: Count = 10
    eval_render_kwargs: View = View()
    video_save_frequency: Count = 0
    target_update_interval: Size = 1
    max_train_repeat_per_timestep: Count = 5
    save_full_state: bool = False

    @property
    def steps(self) -> int:
        """The steps of the whole run, without the warm-up."""
        whole_epochs = self.n_epochs * self.epoch_length
        return min(whole_epochs, self.total_steps or whole_epochs)


class SACParams(SACConfig, Schedule):
    pass


class XQCParams(XQCConfig, Schedule):
    pass


class SQLParams(SQLConfig, Schedule):
    train_policy: bool = True
    use_saved_Q: bool = False
    use_saved_policy: bool = False


class HERStrategy(Settings):
    type: Strategy = "future"
    resampling_probability: Share = 0.8


class PoolConfig(Settings):
    max_size: Size = 1_000_000
    her_strategy: HERStrategy = HERStrategy()


class SamplerConfig(Settings):
    max_path_length: Size | None = None  # Unset: the environment's limit, at most LONGEST_PATH.
    store_last_n_paths: Count = 10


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

    environment_params: EnvironmentParams
    policy_params: Part[Literal["FeedforwardGaussianPolicy"], PolicyParams]
    Q_params: Part[
        Literal[
            "feedforward_Q_function",
            "double_feedforward_Q_function",
            "ensemble_feedforward_Q_function",
        ],
        QParams,
    ]
    algorithm_params: Annotated[
        Part[Literal["SAC"], SACParams]
        | Part[Literal["SQL"], SQLParams]
        | Part[Literal["XQC"], XQCParams],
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

    @property
    def agent(self) -> AgentConfig:
        algorithm = self.algorithm_params.config
        span = decay_span(algorithm.steps, algorithm.n_train_repeat / algorithm.train_every_n_steps)
        networks = self.policy_params.config, self.Q_params.config
        return AgentConfig(algorithm, *networks, self.critics, self.run_params.seed, span)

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
            name = given["class_name"]
            return f"{key}.class_name cannot be {name!r}: it should be SAC, SQL or XQC."
        if error["type"] == "extra_forbidden":
            known = _keys_below(Settings)
            return f"Unknown key {key}.{suggestion(parts[-1], known - {parts[-1]})}"
        if error["type"] == "missing":
            return f"The variant lacks {key}."
        if isinstance(given, str) and given in NOT_PORTED:
            return str(not_ported(given))
        if isinstance(given, Mapping) and error["type"] == "value_error":
            return f"{key}: {reason_of(error)}." if key else f"{reason_of(error)}."
        return f"{key} cannot be {given!r}: {reason_of(error)}."


def _keys_below(base: type[Settings]) -> set[str]:
    """Returns the keys of a variant's parts, among the descendants of `base`."""
    own = base.model_fields if base.__module__ in (__name__, Part.__module__) else ()
    return set(own).union(*map(_keys_below, base.__subclasses__()))


def flag_name(setting: str) -> str:
    """Returns the flag or variant key for a setting that the guard's advice names."""
    if setting in ("precision", "check_numerics"):
        return f"--{setting}"
    if setting == "normalize_observations":
        return "environment_params.training.kwargs.rescale_observation_range"
    if setting.endswith("_lr"):
        return f"algorithm_params.config.{'Q_lr' if setting.startswith('Q_') else setting}"
    return f"run_params.{setting}"
