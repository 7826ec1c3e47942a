"""The trainer's YAML as typed settings, with the original's defaults. Imports no TensorFlow."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic

from dreamer_tf.errors import suggestion
from dreamer_tf.settings.schema import Amount, Count, Positive, Settings, Share, Size, UserPath
from softlearning_tf.mlagents.parameters import Block, Int32, Number, Parameter, lessons_of

AGENT = "mlagents"
HEADS = 4  # Of every attention block.

Pairing = Literal["realigned", "aligned", "original"]
ImageOrder = Literal["channels_last", "channels_first"]
Schedule = Literal["constant", "linear"]
_Natural = Annotated[Count, pydantic.Field(lt=2**31)]


class Hyperparameters(Block):
    """The hyperparameters that the three trainers share."""

    learning_rate: Amount = 3e-4
    learning_rate_schedule: Schedule
    batch_size: Size
    buffer_size: Size

    @pydantic.model_validator(mode="after")
    def _holds_a_batch(self) -> Self:
        if self.buffer_size < self.batch_size:
            raise ValueError("buffer_size is below batch_size, so nothing would be learnt")
        return self


class SACSettings(Hyperparameters):
    learning_rate_schedule: Schedule = "constant"
    batch_size: Size = 128
    buffer_size: Size = 50000
    buffer_init_steps: Count = 0
    tau: Share = 0.005
    steps_per_update: Positive = 1
    reward_signal_steps_per_update: Positive | None = None
    init_entcoef: Annotated[Amount, pydantic.Field(ge=1e-8, le=1e3)] = 1.0
    save_replay_buffer: bool = False


class OnPolicySettings(Hyperparameters):
    """The hyperparameters of POCA, and all but one of PPO's."""

    learning_rate_schedule: Schedule = "linear"
    batch_size: Size = 1024
    buffer_size: Size = 10240
    beta: Amount = 5e-3
    epsilon: Amount = 0.2
    lambd: Share = 0.95
    num_epoch: Size = 3
    beta_schedule: Schedule = "linear"
    epsilon_schedule: Schedule = "linear"

    @pydantic.model_validator(mode="before")
    @classmethod
    def _following_the_rate(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and (schedule := values.get("learning_rate_schedule")):
            return {"beta_schedule": schedule, "epsilon_schedule": schedule, **values}
        return values


class PPOSettings(OnPolicySettings):
    shared_critic: bool = False


_HYPERPARAMETERS: dict[str, type[Hyperparameters]] = {
    "ppo": PPOSettings,
    "sac": SACSettings,
    "poca": OnPolicySettings,
}


class MemorySettings(Block):
    sequence_length: Size = 64
    memory_size: Annotated[Size, pydantic.Field(multiple_of=2)] = 128


class NetworkSettings(Block):
    normalize: bool = False
    hidden_units: Size = 128
    num_layers: Size = 2
    vis_encode_type: Literal["simple", "nature_cnn", "match3", "fully_connected", "resnet"] = (
        "simple"
    )
    deterministic: bool = False
    goal_conditioning_type: Literal["hyper", "none"] = "hyper"
    memory: MemorySettings | None = None

    @property
    def sequence_length(self) -> int:
        return self.memory.sequence_length if self.memory else 1

    @property
    def memory_size(self) -> int:
        return self.memory.memory_size if self.memory else 0


class Signal(Block):
    gamma: Share = 0.99
    strength: Number = 1.0
    network_settings: NetworkSettings = NetworkSettings()


class Learnt(Signal):
    learning_rate: Amount = 3e-4
    encoding_size: Size | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_old_key(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and values.get("encoding_size"):
            return {"network_settings": {"hidden_units": values["encoding_size"]}, **values}
        return values


class RND(Learnt):
    learning_rate: Amount = 1e-4


class Demonstrated(Block):
    demo_path: UserPath
    demo_pairing: Pairing = "realigned"
    demo_image_order: ImageOrder = "channels_last"


class GAIL(Learnt, Demonstrated):
    use_actions: bool = False
    use_vail: bool = False


class Cloning(Demonstrated):
    strength: Amount = 1.0
    steps: Count = 0
    samples_per_update: Count = 0
    batch_size: Size | None = None
    num_epoch: Size | None = None


class Signals(Settings):
    extrinsic: Signal | None = None
    curiosity: Learnt | None = None
    gail: GAIL | None = None
    rnd: RND | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _named_is_on(cls, values: Any) -> Any:
        if not values:
            raise ValueError("it needs a signal; for none, give extrinsic the strength 0")
        if isinstance(values, Mapping):
            return {name: {} if block is None else block for name, block in values.items()}
        return values

    @pydantic.model_serializer
    def _only_those_on(self) -> dict[str, Any]:
        return {name: signal.model_dump(mode="json") for name, signal in self.on.items()}

    @property
    def on(self) -> dict[str, Signal]:
        return {name: signal for name, signal in self if signal}

    @property
    def gammas(self) -> list[float]:
        return [signal.gamma for signal in self.on.values()]

    @property
    def endless(self) -> list[bool]:
        """For each signal, whether its returns run on across the end of an episode."""
        return [name in ("curiosity", "rnd") for name in self.on]


class SelfPlaySettings(Block):
    save_steps: Size = 20000
    team_change: Size | None = None
    swap_steps: Size = 2000
    window: Size = 10
    play_against_latest_model_ratio: Share = 0.5
    initial_elo: Number = 1200

    @property
    def steps_for_each_team(self) -> int:
        return self.team_change or 5 * self.save_steps


class BehaviorConfig(Block):
    trainer_type: Literal["ppo", "sac", "poca"] = "ppo"
    max_steps: Size = 500000
    time_horizon: Size = 64
    summary_freq: Size = 50000
    checkpoint_interval: Size = 500000
    keep_checkpoints: Count = 5
    even_checkpoints: bool = False
    threaded: bool = False
    init_path: UserPath | None = None
    self_play: SelfPlaySettings | None = None
    hyperparameters: pydantic.SerializeAsAny[Hyperparameters] = pydantic.Field(default={})  # type: ignore[assignment]
    network_settings: NetworkSettings = NetworkSettings()
    reward_signals: Signals = Signals(extrinsic=Signal())
    behavioral_cloning: Cloning | None = None

    @pydantic.field_validator(
        "hyperparameters", mode="plain", json_schema_input_type=PPOSettings | SACSettings
    )
    @classmethod
    def _of_its_trainer(cls, values: Any, info: pydantic.ValidationInfo) -> Hyperparameters:
        kind = info.data.get("trainer_type", "ppo")
        for key in values if isinstance(values, Mapping) else ():
            owners = [name for name, block in _HYPERPARAMETERS.items() if key in block.model_fields]
            if owners and kind not in owners:
                raise ValueError(f"{key} is for trainer_type {owners[0]}, and this one is {kind}")
        return _HYPERPARAMETERS[kind].model_validate(values)

    @pydantic.model_validator(mode="after")
    def _fits_its_networks(self) -> Self:
        if self.network_settings.sequence_length > self.hyperparameters.batch_size:
            raise ValueError("the memory's sequence_length is above batch_size")
        if self.trainer_type == "poca" and self.network_settings.hidden_units % HEADS:
            raise ValueError(f"POCA's attention needs hidden_units to be a multiple of {HEADS}")
        return self

    @property
    def steps_between_checkpoints(self) -> int:
        if self.even_checkpoints and self.keep_checkpoints:
            return max(1, self.max_steps // self.keep_checkpoints)
        return self.checkpoint_interval

    def end_of(self, schedule: Schedule) -> int:
        """Returns the step at which a setting reaches its last value, or 0 if it is constant."""
        return self.max_steps if schedule == "linear" else 0


class EnvSettings(Block):
    env_path: UserPath | None = None
    """The path of a Unity player, also given as --env. Unset: wait for Play in the Editor."""
    env_args: list[str] | None = None
    """Passes the rest of the command line to the player."""
    base_port: Annotated[Size, pydantic.Field(lt=2**16)] = 5005
    """The port of the first player. The Editor's is 5004."""
    num_envs: Annotated[Size, pydantic.Field(le=1024)] = 1
    """Number of players that run in parallel."""
    num_areas: Annotated[_Natural, pydantic.Field(ge=1)] = 1
    """Number of training areas in each player."""
    seed: Annotated[Int32, pydantic.Field(lt=2**30)] = -1
    """Random seed. -1 picks a random one."""
    timeout_wait: Positive = 60
    """Seconds to wait for a player."""
    max_lifetime_restarts: Int32 = 10
    """Restarts allowed for each player. -1: no limit."""
    restarts_rate_limit_n: Int32 = 1
    """Restarts allowed for each player in one period. -1: no limit."""
    restarts_rate_limit_period_s: Amount = 60
    """The period of the restart limit, in seconds."""


class EngineSettings(Block):
    width: _Natural = 84
    """Width of the player's window."""
    height: _Natural = 84
    """Height of the player's window."""
    quality_level: _Natural = 5
    """Unity's graphics quality level."""
    time_scale: Positive = 20
    """How much faster than real time the game runs."""
    target_frame_rate: Int32 = -1
    """Unity's Application.targetFrameRate. -1: no limit."""
    capture_frame_rate: _Natural = 60
    """Unity's Time.captureFramerate."""
    no_graphics: bool = False
    """Start players without graphics."""
    no_graphics_monitor: bool = False
    """Start all players but the first without graphics."""


class CheckpointSettings(Block):
    run_id: Annotated[str, pydantic.Field(min_length=1)] = "ppo"
    """The run's folder within --results-dir."""
    results_dir: UserPath = "results"  # type: ignore[assignment]
    """The folder that holds the runs."""
    initialize_from: str | None = None
    """Start at step 0 with the weights of this run id."""
    resume: bool = False
    """Resume the run."""
    force: bool = False
    """Overwrite the run."""
    inference: bool = False
    """Act with the run's weights until stopped, and learn nothing."""
    load_model: bool = False
    """Obsolete name for --resume, as is --load."""
    train_model: bool = False
    """Obsolete, as is --train. It has no effect."""


class TorchSettings(Block):
    device: str | None = None


class Document(Block):
    """A whole YAML file. `default_settings` is already merged under each of `behaviors`."""

    behaviors: dict[str, BehaviorConfig] = pydantic.Field(default={})
    default_settings: dict[str, Any] | None = None
    env_settings: EnvSettings = EnvSettings()
    engine_settings: EngineSettings = EngineSettings()
    checkpoint_settings: CheckpointSettings = CheckpointSettings()
    environment_parameters: dict[str, Parameter] | None = None
    torch_settings: TorchSettings = TorchSettings()
    debug: bool = False

    @pydantic.model_validator(mode="after")
    def _has_the_behaviors_of_its_lessons(self) -> Self:
        for name, parameter in (self.environment_parameters or {}).items():
            for criteria in (lesson.completion_criteria for lesson in lessons_of(parameter)[:-1]):
                assert criteria
                if criteria.behavior not in self.behaviors and self.default_settings is None:
                    hint = suggestion(criteria.behavior, self.behaviors).replace("Did", "(did")
                    raise ValueError(
                        f"a lesson of {name} waits for the behavior {criteria.behavior}, which "
                        f"is not listed{hint and f'{hint})'}"
                    )
        return self


def flag_name(setting: str) -> str:
    """Returns the flag or YAML key for a setting that the guard's advice names."""
    owner, _, rest = setting.rpartition("_")
    if rest != "lr":
        return f"--{setting.replace('_', '-')}"
    if owner == "cloning":
        return "behavioral_cloning.strength"
    block = f"reward_signals.{owner}" if owner in Signals.model_fields else "hyperparameters"
    return f"{block}.learning_rate"
