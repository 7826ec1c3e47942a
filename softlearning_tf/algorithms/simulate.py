"""Runs a stored policy, ours or the original's, and prints its returns."""

import contextlib
import dataclasses
import itertools
import statistics
from collections.abc import Callable
from pathlib import Path

from dreamer_tf import seeds
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.errors import UsageError
from dreamer_tf.numerics import runtime
from dreamer_tf.runs import checkpoints, storage
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.video import write_video
from softlearning_tf.algorithms import sampler, saving
from softlearning_tf.algorithms.config import Variant, View
from softlearning_tf.algorithms.environments import start_environment
from softlearning_tf.algorithms.experiments import folders
from softlearning_tf.algorithms.simulators import check_name


@dataclasses.dataclass(frozen=True)
class Simulation:
    checkpoint: Path
    rollouts: int = 10
    max_path_length: int = 1000
    deterministic: bool = False
    seed: int = 0
    view: View | None = None
    videos: Path | None = None


def simulate(simulation: Simulation, say: Callable[[str], None] = print) -> list[sampler.Path]:
    variant = Variant.from_values(folders.variant_of(simulation.checkpoint))
    config = variant.environment_params.evaluation or variant.environment_params.training
    check_name(config, say)
    length, warn = simulation.max_path_length, Console().warn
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
    say(f"Mean return {statistics.mean(returns):.1f}, deviation {statistics.pstdev(returns):.1f}.")
    return paths


def load_policy(
    folder: Path, variant: Variant, env: EnvironmentPool, deterministic: bool
) -> sampler.Act:
    runtime.start()
    from dreamer_tf.guard.acting import PolicyRunner
    from dreamer_tf.guard.watched import weights_of
    from softlearning_tf.algorithms import legacy
    from softlearning_tf.algorithms.actor_critic import Acting, GaussianPolicy, Spaces

    runtime.set_precision(variant.run_params.precision)
    policy = GaussianPolicy(variant.policy_params.config, Spaces.of(env), seeds.generator(0, ""))
    weights = weights_of(policy.modules)
    shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
    if legacy.is_legacy(folder):
        stored = legacy.read_weights(folder, shapes)
    else:
        try:
            stored = checkpoints.read(folder / saving.STATE)["learner"]["weights"]
        except storage.DamagedFile as error:
            raise UsageError(f"The checkpoint {folder} is damaged ({error}).") from None
    stored = {name: array for name, array in stored.items() if name.startswith("policy")}
    saving.require_same_weights(stored, shapes, folder)
    for name, weight in weights.items():
        weight.assign(stored[name])
    return PolicyRunner(Acting(policy, deterministic), 1)
