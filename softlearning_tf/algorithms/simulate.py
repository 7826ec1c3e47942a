"""Uses a stored policy, ours or the original's: prints its returns, or exports it."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from dreamer_tf import consent, seeds
from dreamer_tf.deploy import folder as export_folder
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.numerics import runtime
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.metrics import describe_returns
from dreamer_tf.runs.video import write_video
from softlearning_tf.algorithms import examples, sampler, saving
from softlearning_tf.algorithms.config import EnvironmentConfig, Variant, View
from softlearning_tf.algorithms.environments import start_environment
from softlearning_tf.algorithms.experiments import folders
from softlearning_tf.algorithms.interface import Interface
from softlearning_tf.algorithms.simulators import check_name, code_of


@dataclasses.dataclass(frozen=True)
class Simulation:
    checkpoint: Path
    rollouts: int = 10
    max_path_length: int | Literal["as trained"] | None = "as trained"  # None: the environment's.
    deterministic: bool = False
    seed: int = 0
    view: View | None = None
    videos: Path | None = None
    allow_code: bool = False


def simulate(simulation: Simulation, say: Callable[[str], None] = print) -> list[sampler.Path]:
    variant = Variant.from_values(folders.variant_of(simulation.checkpoint))
    config = variant.environment_params.evaluation or variant.environment_params.training
    _admit(config, simulation.checkpoint, simulation.allow_code, say)
    length = simulation.max_path_length
    if length == "as trained":
        length = variant.sampler_params.config.max_path_length
    warn = Console().warn
    env = start_environment(config, "evaluation", length, variant.run_params, warn, simulation.view)
    paths = []
    with contextlib.closing(env):
        act = load_policy(simulation.checkpoint, variant, env, simulation.deterministic)
        episodes = sampler.Sampler(env)
        for number in range(simulation.rollouts):
            keys = (seeds.key(simulation.seed, "simulation", number, t) for t in itertools.count())
            path, frames = episodes.rollout(act, keys, filmed=simulation.videos is not None)
            paths.append(path)
            say(f"Rollout {number}: return {sum(path.rewards):.1f} in {len(path.rewards)} steps.")
            if simulation.videos:
                name = f"episode_{number}.mp4"
                write_video(simulation.videos / name, frames, env.metadata.get("render_fps"))
    returns = [sum(path.rewards) for path in paths]
    say(describe_returns(returns))
    return paths


def load_policy(
    folder: Path, variant: Variant, env: EnvironmentPool, deterministic: bool
) -> sampler.Act:
    runtime.start()
    from dreamer_tf.guard.acting import PolicyRunner
    from softlearning_tf.algorithms.actor_critic import Acting
    from softlearning_tf.algorithms.export import policy_from

    policy = policy_from(folder, variant, Interface.of(env, variant))
    return PolicyRunner(Acting(policy, deterministic), 1)


def export_checkpoint(checkpoint: Path, directory: Path, chosen: bool, allow_code: bool) -> None:
    """Opens an environment only if the checkpoint does not describe it."""
    variant = Variant.from_values(folders.variant_of(checkpoint))
    state = saving.read_state(checkpoint) if (checkpoint / folders.RECORD).is_file() else {}
    export_folder.prepare(directory, has_learnt=saving.has_learnt(state), automatic=False)
    if "spaces" in state:
        interface = Interface.from_stored(state["spaces"])
    else:
        _admit(config := variant.environment_params.training, checkpoint, allow_code, print)
        env = start_environment(config, "training", 1, variant.run_params, Console().warn)
        with contextlib.closing(env):
            interface = Interface.of(env, variant)
    runtime.start()
    from softlearning_tf.algorithms.export import export, policy_from

    export(policy_from(checkpoint, variant, interface), variant, interface, directory, chosen)
    print(f"Exported the policy to {directory}")


def _admit(
    config: EnvironmentConfig, checkpoint: Path, allow_code: bool, say: Callable[[str], None]
) -> None:
    """Refuses an environment that is unknown, or code that only the checkpoint names."""
    code = code_of(config)
    # Without a module, only one that the user has imported can have registered it.
    consent.require(code, checkpoint, allow_code, named=() if code.module else ["environment"])
    if code.module:
        examples.load("examples.development")  # An example's module imports the built-in ones.
    check_name(config, say)
