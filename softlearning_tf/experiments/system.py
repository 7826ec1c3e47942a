"""Opens a stored policy of SAC or SQL, ours or the original's. Imports TensorFlow late."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from dreamer_tf import consent, seeds
from dreamer_tf.engine.diagnosis import Rebuilt, SmokeTests
from dreamer_tf.engine.driver import finished
from dreamer_tf.engine.evaluation import Scored
from dreamer_tf.engine.export import Exportable
from dreamer_tf.engine.options import EvaluationOptions, RunFlags
from dreamer_tf.numerics import runtime
from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.runs import checkpoints
from dreamer_tf.runs.console import Console
from softlearning_tf.algorithms.config import EnvironmentConfig, Variant, View, spell
from softlearning_tf.experiments import examples, folders
from softlearning_tf.experiments.environments import start_environment
from softlearning_tf.experiments.interface import Interface
from softlearning_tf.experiments.simulators import check_name, code_of

if TYPE_CHECKING:
    from dreamer_tf.deploy.serving import Serving

VIDEO_VIEW = View(width=480, height=480)


class _Stored(NamedTuple):
    """A checkpoint in memory. The original's has no `state`, and stays in its `folder`."""

    folder: Path
    variant: Variant
    state: Mapping[str, Any]

    @classmethod
    def of(cls, folder: Path) -> "_Stored":
        variant = Variant.from_values(folders.variant_of(folder))
        is_ours = (folder / folders.RECORD).is_file()
        return cls(folder, variant, checkpoints.named(folder / folders.STATE) if is_ours else {})

    @property
    def weights(self) -> Path | Mapping[str, np.ndarray]:
        return self.state["learner"]["weights"] if self.state else self.folder

    @property
    def bounds(self) -> OutlierBounds:
        return OutlierBounds.from_state(self.state["bounds"]) if self.state else OutlierBounds(0)


@dataclasses.dataclass(frozen=True)
class Simulation:
    """Rollouts of a checkpoint in its evaluation environment. With a `view`, that can render."""

    checkpoint: Path
    rollouts: int = 10
    max_path_length: int | Literal["as trained"] | None = "as trained"  # None: the environment's.
    deterministic: bool = False
    seed: int = 0
    view: View | None = None
    allow_code: bool = False


def simulate(
    simulation: Simulation,
    filmed: Callable[[int], bool] = lambda _: False,
    stored: _Stored | None = None,
) -> Iterator[Scored]:
    """Yields each rollout by itself, with its frames if its number is `filmed`."""
    stored = stored or _Stored.of(simulation.checkpoint)
    variant = stored.variant
    config = variant.environment_params.evaluation or variant.environment_params.training
    _admit(config, simulation.checkpoint, simulation.allow_code)
    length, warn = simulation.max_path_length, Console().warn
    if length == "as trained":
        length = variant.sampler_params.config.max_path_length
    env = start_environment(config, "evaluation", length, variant.run_params, warn, simulation.view)
    with contextlib.closing(env):
        runtime.start()
        from dreamer_tf.guard.update.acting import PolicyRunner
        from softlearning_tf.algorithms.actor_critic import Acting
        from softlearning_tf.experiments import sampler
        from softlearning_tf.experiments.export import policy_from

        policy = policy_from(stored.weights, variant, Interface.of(env, variant))
        act = stored.bounds.before(PolicyRunner(Acting(policy, simulation.deterministic), 1))
        for number in range(simulation.rollouts):
            key_at = functools.partial(seeds.key, simulation.seed, "simulation", number)
            frames: list[np.ndarray] | None = [] if filmed(number) else None
            episode = finished(sampler.rollout(env, act, key_at, frames=frames))
            yield Scored("", [episode], frames or (), env.metadata.get("render_fps"))


def read(flags: Mapping[str, Any], checkpoint: str) -> _Stored:
    return _Stored.of(_chosen(RunFlags.alone(flags).logdir, checkpoint))


def evaluate(
    flags: Mapping[str, Any], options: EvaluationOptions, stored: _Stored | None = None
) -> list[Scored]:
    options.require_no_recording()
    run, stored = RunFlags.alone(flags), stored or read(flags, options.checkpoint)
    simulation = Simulation(
        stored.folder,
        options.episodes,
        deterministic=options.policy != "sample",
        seed=run.seed,
        view=VIDEO_VIEW if options.video else None,
        allow_code=run.allow_code,
    )
    rollouts = list(simulate(simulation, lambda number: bool(options.video) and not number, stored))
    return [rollouts[0]._replace(episodes=[rollout.episodes[0] for rollout in rollouts])]


def policies(
    flags: Mapping[str, Any], checkpoint: str, stored: _Stored | None = None
) -> list[Exportable]:
    """Opens an environment only if the checkpoint does not describe it."""
    run, stored = RunFlags.alone(flags), stored or read(flags, checkpoint)
    folder, variant, state = stored
    if "spaces" in state:
        interface = Interface.from_stored(state["spaces"])
    else:
        _admit(config := variant.environment_params.training, folder, run.allow_code)
        env = start_environment(config, "training", 1, variant.run_params, Console().warn)
        with contextlib.closing(env):
            interface = Interface.of(env, variant)

    def build() -> tuple["Serving", dict[str, Any]]:
        from softlearning_tf.experiments.export import serving

        return serving(stored.weights, variant, interface, stored.bounds)

    has_learnt = not state or state["learner"]["updates"] > 0 or state.get("loaded", False)
    return [Exportable("the policy", has_learnt, build)]


def smoke_tests() -> SmokeTests:
    """None, since its agents are those of `dreamer --agent`."""
    return {}


def rebuild(incident: Mapping[str, Any]) -> Rebuilt:
    from softlearning_tf.algorithms.actor_critic import Spaces
    from softlearning_tf.algorithms.agents import Agent

    recipe = incident["recipe"]
    agent = Agent(Variant.from_values(recipe["variant"]), Spaces(**recipe["spaces"]))
    return Rebuilt(agent.learner, [agent.sampling, agent.deterministic], spell)


def _chosen(run: Path, choice: str) -> Path:
    """A checkpoint's folder. `run`, and a path given as `choice`, may be that or a trial's."""

    def sound(folder: Path) -> Path:
        checkpoints.read(folder / folders.STATE)
        return folder

    if choice not in ("latest", "best"):
        run, choice = Path(os.path.expanduser(choice)), "latest"
    series = folders.TrialCheckpoints(run)
    return (
        series.chosen(choice, Console().warn, sound) if series.paths() or choice == "best" else run
    )


def _admit(config: EnvironmentConfig, checkpoint: Path, allow_code: bool) -> None:
    """Refuses an environment that is unknown, or code that only the checkpoint names."""
    code = code_of(config)
    # Without a module, only one that the user has imported can have registered it.
    consent.require(code, checkpoint, allow_code, named=() if code.module else ["environment"])
    if code.module:
        examples.load("examples.development")  # An example's module imports the built-in ones.
    check_name(config, print)
