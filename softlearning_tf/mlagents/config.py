"""The trainer's YAML as typed settings, with the original's defaults. Imports no TensorFlow."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic

from dreamer_tf.settings.schema import Amount, Count, Positive, Settings, Share, Size, UserPath

AGENT = "mlagents"

Pairing = Literal["realigned", "aligned", "original"]
ImageOrder = Literal["channels_last", "channels_first"]
_Int32 = Annotated[int, pydantic.Field(ge=-1, lt=2**31)]
_Natural = Annotated[Count, pydantic.Field(lt=2**31)]
_Number = Annotated[float, pydantic.Field(ge=-3e38, le=3e38, allow_inf_nan=False)]


def _absent(what: str) -> Any:
    """A key that may only be null."""

    def refuse(value: Any) -> None:
        if value is not None:
            raise ValueError(f"{what} not supported")

    return pydantic.BeforeValidator(refuse)


class Block(Settings):
    """A block that is left empty has its defaults."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_null(cls, values: Any) -> Any:
        return {} if values is None else values


class Hyperparameters(Block):
    learning_rate: Amount = 3e-4
    learning_rate_schedule: Literal["constant", "linear"] = "constant"
    batch_size: Size = 128
    buffer_size: Size = 50000
    buffer_init_steps: Count = 0
    tau: Share = 0.005
    steps_per_update: Positive = 1
    reward_signal_steps_per_update: Positive | None = None
    init_entcoef: Annotated[Amount, pydantic.Field(ge=1e-8, le=1e3)] = 1.0
    save_replay_buffer: bool = False

    @pydantic.model_validator(mode="after")
    def _holds_a_batch(self) -> Self:
        if self.buffer_size < self.batch_size:
            raise ValueError("buffer_size is below batch_size, so nothing would be learnt")
        return self


class Network(Block):
    normalize: bool = False
    hidden_units: Size = 128
    num_layers: Size = 2
    vis_encode_type: Literal["simple", "nature_cnn", "match3", "fully_connected", "resnet"] = (
        "simple"
    )
    deterministic: bool = False
    goal_conditioning_type: Literal["hyper", "none"] = "hyper"
    memory: Annotated[None, _absent("memory (an LSTM) is")] = None


class Signal(Block):
    gamma: Share = 0.99
    strength: _Number = 1.0
    network_settings: Network = Network()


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


class BehaviorConfig(Block):
    trainer_type: Literal["sac"]
    max_steps: Size = 500000
    time_horizon: Size = 64
    summary_freq: Size = 50000
    checkpoint_interval: Size = 500000
    keep_checkpoints: Count = 5
    even_checkpoints: bool = False
    threaded: bool = False
    init_path: UserPath | None = None
    self_play: Annotated[None, _absent("self-play is")] = None
    hyperparameters: Hyperparameters = Hyperparameters()
    network_settings: Network = Network()
    reward_signals: Signals = Signals(extrinsic=Signal())
    behavioral_cloning: Cloning | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _is_sac(cls, values: Any) -> Any:
        """First, or another trainer's keys would be reported as typos."""
        kind = (values or {}).get("trainer_type") if isinstance(values, Mapping | None) else "sac"
        if kind != "sac":
            names = {"ppo": "PPO", "poca": "POCA", "None": "PPO, the default trainer_type,"}
            which = names.get(str(kind), f"the spelling {kind!r}")
            raise ValueError(f"{which} is not supported; only `trainer_type: sac` is")
        return values

    @property
    def steps_between_checkpoints(self) -> int:
        if self.even_checkpoints and self.keep_checkpoints:
            return max(1, self.max_steps // self.keep_checkpoints)
        return self.checkpoint_interval


class EnvSettings(Block):
    env_path: UserPath | None = None
    """A Unity player; the flag is also --env. Unset: wait for Play in the Editor."""
    env_args: list[str] | None = None
    """The rest of the line goes to the player."""
    base_port: Annotated[Size, pydantic.Field(lt=2**16)] = 5005
    """The port of the first player. The Editor's is 5004."""
    num_envs: Annotated[Size, pydantic.Field(le=1024)] = 1
    """Players side by side."""
    num_areas: Annotated[_Natural, pydantic.Field(ge=1)] = 1
    """Training areas in each."""
    seed: Annotated[_Int32, pydantic.Field(lt=2**30)] = -1
    """Decides every random number. -1 draws one."""
    timeout_wait: Positive = 60
    """Seconds to wait for a player."""
    max_lifetime_restarts: _Int32 = 10
    """Restarts allowed for each player. -1: no limit."""
    restarts_rate_limit_n: _Int32 = 1
    """Restarts allowed for each player in one period. -1: no limit."""
    restarts_rate_limit_period_s: Amount = 60
    """The period of the restart limit, in seconds."""


class EngineSettings(Block):
    width: _Natural = 84
    """Width of the player's window."""
    height: _Natural = 84
    """Height of the player's window."""
    quality_level: _Natural = 5
    """Unity's."""
    time_scale: Positive = 20
    """How much faster than real time the game runs."""
    target_frame_rate: _Int32 = -1
    """Unity's."""
    capture_frame_rate: _Natural = 60
    """Unity's."""
    no_graphics: bool = False
    """Start players without graphics."""
    no_graphics_monitor: bool = False
    """All but the first."""


class CheckpointSettings(Block):
    run_id: Annotated[str, pydantic.Field(min_length=1)] = "ppo"
    """The run's folder within --results-dir."""
    results_dir: UserPath = "results"  # type: ignore[assignment]
    """Holds the runs."""
    initialize_from: str | None = None
    """Start at step 0 with the weights of this run id."""
    resume: bool = False
    """Go on with the run."""
    force: bool = False
    """Overwrite the run."""
    inference: bool = False
    """Act with the run's weights until stopped, and learn nothing."""
    load_model: bool = False
    """Obsolete, also as --load: --resume."""
    train_model: bool = False
    """Obsolete, also as --train: it has no effect."""


class TorchSettings(Block):
    device: str | None = None


class SamplerParameters(Block):
    seed: _Int32 = -1
    value: _Number = 0
    min_value: _Number = 0
    max_value: _Number = 1
    mean: _Number = 1
    st_dev: Amount = 1
    intervals: Annotated[list[tuple[_Number, _Number]], pydantic.Field(min_length=1)] = (
        pydantic.Field(default=[(0, 1)])
    )


_SAMPLER_KEYS = {
    "constant": {"value"},
    "uniform": {"min_value", "max_value"},
    "gaussian": {"mean", "st_dev"},
    "multirangeuniform": {"intervals"},
}


class Sampler(Settings):
    curriculum: Annotated[None, _absent("curricula are"), pydantic.Field(exclude=True)] = None
    sampler_type: Literal["constant", "uniform", "gaussian", "multirangeuniform"]
    sampler_parameters: SamplerParameters = SamplerParameters()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_number(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            return values
        return {"sampler_type": "constant", "sampler_parameters": {"value": values}}

    @pydantic.model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        given = self.sampler_parameters
        if extra := given.model_fields_set - _SAMPLER_KEYS[self.sampler_type] - {"seed"}:
            raise ValueError(f"a {self.sampler_type} sampler has no {min(extra)}")
        if any(low > high for low, high in [(given.min_value, given.max_value), *given.intervals]):
            raise ValueError("a minimum is above its maximum")
        return self

    @pydantic.field_serializer("sampler_parameters")
    def _only_its_own(self, given: SamplerParameters) -> dict[str, Any]:
        return given.model_dump(mode="json", include={"seed", *_SAMPLER_KEYS[self.sampler_type]})


class Document(Block):
    """A whole file. `default_settings` is already merged under each of `behaviors`."""

    behaviors: dict[str, BehaviorConfig] = pydantic.Field(default={})
    default_settings: dict[str, Any] | None = None
    env_settings: EnvSettings = EnvSettings()
    engine_settings: EngineSettings = EngineSettings()
    checkpoint_settings: CheckpointSettings = CheckpointSettings()
    environment_parameters: dict[str, Sampler] | None = None
    torch_settings: TorchSettings = TorchSettings()
    debug: bool = False


def spell(setting: str) -> str:
    """A setting as the guard's advice should spell it."""
    owner, _, rest = setting.rpartition("_")
    if rest != "lr":
        return f"--{setting.replace('_', '-')}"
    if owner == "cloning":
        return "behavioral_cloning.strength"
    block = f"reward_signals.{owner}" if owner in Signals.model_fields else "hyperparameters"
    return f"{block}.learning_rate"
