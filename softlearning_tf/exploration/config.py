"""MAX's settings, under the original's keys and with its defaults. Imports no TensorFlow."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic

from dreamer_tf.engine.device import Workload
from dreamer_tf.envs.config import Keys, Keywords
from dreamer_tf.guard.config import GuardConfig
from dreamer_tf.settings.schema import (
    Amount,
    Count,
    Positive,
    Precision,
    Share,
    Size,
    Tag,
    UserPath,
)

AGENT = "max"
CHEETAH, ANT, CAR = "MagellanHalfCheetah-v2", "MagellanAnt-v2", "MagellanSparseMountainCar-v0"
MODES = ("max_exploration", "random_exploration", "exploitation")  # By precedence.

_INFINITY = re.compile(r"""(np\.|math\.)?inf(inity)?|float\(["']?inf["']?\)|none""", re.IGNORECASE)


def _none_if_infinite(value: Any) -> Any:
    is_infinite = _INFINITY.fullmatch(value) if isinstance(value, str) else value == math.inf
    return None if is_infinite else value


_OrInfinite = pydantic.BeforeValidator(_none_if_infinite)
_OrEmpty = pydantic.BeforeValidator(lambda value: value or None)
_Activation = Literal["swish", "leaky_relu", "tanh", "linear"]
_Device = Annotated[str, pydantic.Field(pattern=r"^(cpu|cuda(:\d\d?)?)$")]


class MaxConfig(GuardConfig):
    max_exploration: bool = False
    """Explore by planning. The named config max_explore sets it."""
    random_exploration: bool = False
    """Explore with uniform actions. The named config random_explore sets it."""
    exploitation: bool = False
    """Only evaluate a buffer. The named config exploit sets it."""
    buffer_file: Annotated[UserPath | None, _OrEmpty, Tag.EPISODES] = None
    """The buffer that exploit evaluates. Unset: it collects n_exploration_steps random steps."""
    benchmark_utility: Annotated[bool, Tag.EPISODES] = False
    """For exploit: measure the novelty of exploring episodes, and not the tasks' returns."""
    ant_coverage: bool = False
    """Accepted for the ant, which is always scored by the maze cells that it has visited."""
    seed: Count | None = None
    """Random seed. Unset: a random one, which a resumed run keeps."""

    env_name: Annotated[str, Tag.EPISODES] = CHEETAH
    """MagellanHalfCheetah-v2, MagellanAnt-v2, MagellanSparseMountainCar-v0, a Gymnasium id,
    perhaps as module:id, or a task such as dmc_cartpole_swingup or py_<module>:<function>."""
    env_kwargs: Annotated[Keywords, Tag.ENVIRONMENT] = pydantic.Field(default_factory=dict)
    """The environment's keyword arguments, as JSON."""
    observation_keys: Annotated[Keys | None, Tag.EPISODES] = None
    """The observation keys that make up the state, separated by commas. Unset: all but images."""
    env_noise_stdev: Annotated[Amount, Tag.ENVIRONMENT] = 0.0
    """Standard deviation of Gaussian noise on every observation."""
    squash_actions: Annotated[bool, Tag.EPISODES] = False
    """An extra tanh on actions, in the model and the environment, as in the paper's runs."""
    n_warm_up_steps: Size = 256
    """Steps of uniform actions at the start."""
    n_exploration_steps: Annotated[Size, Tag.CIRCUMSTANCE] = 20000
    """Total environment steps, the warm-up included."""
    eval_freq: Annotated[Size, Tag.CIRCUMSTANCE] = 2000
    """Steps between evaluations."""
    n_eval_episodes: Annotated[Size, Tag.CIRCUMSTANCE] = 3
    """Evaluation episodes for each task. A new policy is trained for each."""
    data_buffer_size: Size | None = None
    """Size of the buffer of real transitions. Unset: large enough for all."""
    d_state: Size | None = None
    """The size of a state. If given, it must be the environment's."""
    d_action: Size | None = None
    """The size of an action. If given, it must be the environment's."""

    logdir: Annotated[UserPath | None, Tag.COMMAND] = None
    """The run folder, also called dump_dir. Giving it again resumes the run. Unset:
    <self_dir>/logs/<time>_<process id>."""
    self_dir: Annotated[UserPath | None, Tag.COMMAND] = None
    """The folder that holds logs/. Unset: the current folder."""
    verbosity: Annotated[Count, Tag.CIRCUMSTANCE] = 0
    """1 prints imagined episodes, 2 each epoch's loss too, and 3 each imagined step's reward."""
    render: Annotated[bool, Tag.COMMAND] = False
    """Show the environment on the screen while exploring."""
    record: Annotated[bool, Tag.CIRCUMSTANCE] = False
    """Save each real episode as an MP4."""
    save_eval_agents: Annotated[bool, Tag.CIRCUMSTANCE] = False
    """Save the policy of each evaluation episode as a SavedModel."""
    checkpoint_frequency: Annotated[Size, Tag.CIRCUMSTANCE] = 2000
    """Steps between checkpoints and buffer files."""
    disable_cuda: Annotated[bool, Tag.COMMAND] = False
    """Use the CPU."""
    device: Annotated[_Device | None, Tag.COMMAND] = None
    """cpu, cuda or cuda:1. Unset: the first GPU, if there is one."""
    omp_num_threads: Annotated[Size | None, Tag.COMMAND] = None
    """Threads for each operation on a CPU. Unset: chosen by the size of the layers."""
    precision: Annotated[Precision | None, Tag.NUMERICS] = None
    """16 is loss-scaled float16. Unset: 16 on a GPU, and otherwise 32."""
    deterministic: bool = False
    """Makes a GPU repeat its results, at some cost in speed."""
    tf32: Annotated[bool, Tag.NUMERICS] = False
    """Let a GPU multiply float32 numbers faster, with 10 bits of mantissa."""

    ensemble_size: Annotated[Size, Tag.WEIGHTS] = 32
    """Dynamics models in the ensemble."""
    n_hidden: Annotated[Size, Tag.WEIGHTS] = 512
    """Width of the dynamics models' layers."""
    n_layers: Annotated[Count, pydantic.Field(ge=2), Tag.WEIGHTS] = 4
    """Hidden layers of each dynamics model."""
    non_linearity: Annotated[_Activation, Tag.WEIGHTS] = "swish"
    """Activation of the dynamics models."""
    exploring_model_epochs: Size = 50
    """Epochs of each training of the ensemble while exploring."""
    evaluation_model_epochs: Size = 200
    """Epochs of the ensemble's training before an evaluation."""
    batch_size: Size = 256
    """Batch size of each dynamics model."""
    learning_rate: Amount = 1e-3
    """Learning rate of the ensemble."""
    normalize_data: bool = True
    """Standardise states, actions and changes of state."""
    weight_decay: Amount = 0.0
    """L2 penalty on the ensemble's weights."""
    training_noise_stdev: Amount = 0.0
    """Standard deviation of Gaussian noise on the ensemble's inputs and targets."""
    grad_clip: Positive = 5.0
    """Clip each entry of the ensemble's gradient to this size."""

    imagination_bound: Annotated[Positive | None, _OrInfinite] = 20.0
    """End an imagined rollout this many standard deviations outside the data. inf: never."""
    policy_actors: Size = 128
    """Number of parallel imagined rollouts."""
    policy_warm_up_episodes: Count = 3
    """Imagined episodes with uniform actions and no updates."""
    policy_replay_size: Size = 10_000_000
    """Size of the replay buffer of the planner, a SAC agent that learns in the ensemble."""
    policy_batch_size: Size = 4096
    """Batch size of the planner."""
    policy_reactive_updates: Count = 100
    """Updates on the real transitions, at the start of a plan."""
    policy_active_updates: Count = 1
    """Updates for each step of an imagined episode."""
    policy_n_hidden: Annotated[Size, Tag.WEIGHTS] = 256
    """Width of the planner's networks."""
    policy_lr: Amount = 1e-3
    """Learning rate of the policy and its critics."""
    policy_gamma: Share = 0.99
    """The discount."""
    policy_tau: Share = 0.005
    """Soft update coefficient of the target value network."""
    buffer_reuse: bool = True
    """Start each plan from the real transitions."""
    use_best_policy: bool = False
    """Keep the weights of a plan's best imagined episode, and not its last."""
    policy_explore_horizon: Size = 50
    """Steps of an imagined episode, when exploring."""
    policy_explore_episodes: Count = 50
    """Imagined episodes of a plan, when exploring."""
    policy_explore_alpha: Amount = 0.02
    """The temperature, when exploring."""
    policy_exploit_horizon: Size = 100
    """Steps of an imagined episode, for a task."""
    policy_exploit_episodes: Count = 250
    """Imagined episodes of a plan, for a task."""
    policy_exploit_reactive_updates: Count | None = None
    """Updates on real data for a task's policy. Unset: policy_reactive_updates. A rare reward needs
    many."""
    policy_exploit_alpha: Amount = 0.4
    """The temperature, for a task."""

    exploration_mode: Literal["active", "reactive"] = "active"
    """reactive learns from the real transitions alone."""
    model_train_freq: Annotated[Size | None, _OrInfinite] = 25
    """Steps between trainings of the ensemble. inf: at the end of each episode."""
    utility_measure: Literal["renyi_div", "cp_stdev", "traj_stdev", "pred_err"] = "renyi_div"
    """The intrinsic reward for exploring."""
    renyi_decay: Share = 0.1
    """How much of the predicted variances renyi_div uses."""
    utility_action_norm_penalty: Amount = 0.0
    """Weight of the action's squared norm, which is subtracted from the utility."""
    action_noise_stdev: Amount = 0.0
    """Standard deviation of Gaussian noise on exploring actions."""

    @pydantic.model_validator(mode="after")
    def _can_run(self) -> Self:
        if not any(getattr(self, mode) for mode in MODES):
            raise ValueError("Choose a mode: `with max_explore`, `random_explore` or `exploit`")
        if self.exploration_mode == "reactive" and not self.buffer_reuse:
            raise ValueError("exploration_mode=reactive has no data without buffer_reuse")
        if self.mode != "exploitation" and (self.buffer_file or self.benchmark_utility):
            raise ValueError("buffer_file and benchmark_utility are for `exploit` alone")
        if self.ant_coverage and self.env_name != ANT:
            raise ValueError(f"ant_coverage needs env_name={ANT}")
        if self.mode != "exploitation" and self.n_warm_up_steps > self.n_exploration_steps:
            raise ValueError(
                f"n_exploration_steps={self.n_exploration_steps} ends the run before the first "
                f"evaluation, at n_warm_up_steps={self.n_warm_up_steps}"
            )
        if self.utility_measure == "cp_stdev" and self.ensemble_size < 2:
            raise ValueError("utility_measure=cp_stdev needs an ensemble_size of at least 2")
        if self.utility_measure == "traj_stdev" and self.policy_actors < 2:
            raise ValueError("utility_measure=traj_stdev needs at least 2 policy_actors")
        if self.disable_cuda and self.device not in (None, "cpu"):
            raise ValueError(f"disable_cuda contradicts device={self.device}")
        return self

    @property
    def mode(self) -> str:
        return next(mode for mode in MODES if getattr(self, mode))

    @property
    def devices(self) -> str:
        """The devices, as `runtime.start` takes them."""
        if self.disable_cuda or self.device == "cpu":
            return "cpu"
        return (self.device.partition(":")[2] or "0") if self.device else "auto"

    @property
    def origin(self) -> dict[str, Any]:
        """The settings that a buffer's transitions depend on."""
        return {"env_name": self.env_name, "squash_actions": self.squash_actions}

    @property
    def task_reactive_updates(self) -> int:
        own = self.policy_exploit_reactive_updates
        return self.policy_reactive_updates if own is None else own

    @property
    def trains_tasks(self) -> bool:
        """Whether a plan for a task makes any update."""
        imagines = self.policy_exploit_episodes > self.policy_warm_up_episodes
        reacts = self.buffer_reuse and self.task_reactive_updates > 0
        return reacts or (imagines and self.policy_active_updates > 0)

    @property
    def workload(self) -> Workload:
        """The size of the larger of the two updates."""
        model = Workload(self.ensemble_size * self.batch_size, self.n_hidden)
        return Workload(self.policy_batch_size, self.policy_n_hidden) if model.is_small else model

    @property
    def has_small_layers(self) -> bool:
        return max(self.n_hidden, self.policy_n_hidden) <= 128

    @classmethod
    def local_keys(cls) -> set[str]:
        """Names the settings that apply to one command or machine, and are not stored."""
        return {*cls.tagged(Tag.COMMAND), "env_timeout"}

    def stored(self) -> dict[str, Any]:
        """Returns the settings as JSON values, without `local_keys` and empty options."""
        unused = {key for key in ("env_kwargs", "observation_keys") if not getattr(self, key)}
        return self.model_dump(mode="json", exclude=self.local_keys() | unused)

    @classmethod
    def _describe(cls, error: Mapping[str, Any], values: Mapping[str, Any]) -> str:
        return super()._describe(error, values).removeprefix("--")


def flag_name(setting: str) -> str:
    """Returns MAX's key for a setting that the guard's advice names."""
    return {"model_lr": "learning_rate", "critic_lr": "policy_lr"}.get(setting, setting)
