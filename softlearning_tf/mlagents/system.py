"""Trains, opens and plays the runs of ML-Agents. TensorFlow is imported only after the checks."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dreamer_tf import consent, seeds
from dreamer_tf.engine.device import DeviceOptions, Workload
from dreamer_tf.engine.evaluation import Scored, describe_returns
from dreamer_tf.engine.export import Exportable
from dreamer_tf.engine.options import EvaluationOptions
from dreamer_tf.engine.session import Session
from dreamer_tf.engine.stored_run import Checkpoint, Rebuilt, SmokeTest, SmokeTests, StoredRun
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.images import viewable
from dreamer_tf.envs.spec import Spec
from dreamer_tf.envs.steps import Steps, Trajectory
from dreamer_tf.errors import UsageError
from dreamer_tf.numerics import runtime
from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.runs.console import Console
from softlearning_tf.algorithms.pool import NEXT_OBSERVATIONS, OBSERVATIONS
from softlearning_tf.mlagents import demos, document
from softlearning_tf.mlagents.arena import GameArena
from softlearning_tf.mlagents.config import AGENT, BehaviorConfig, flag_name
from softlearning_tf.mlagents.games import FRAME, has_entities, sensor, spec_of
from softlearning_tf.mlagents.results import Results, file_name, shared_state
from softlearning_tf.mlagents.rows import RATE
from softlearning_tf.mlagents.run import Options, Run, code_of
from softlearning_tf.mlagents.unity.connection import free_port

if TYPE_CHECKING:
    from dreamer_tf.deploy.serving import Serving

_MOST_PASSED = 1000  # Later episodes that may end while one is awaited. Some agents never end.


def train(run: Run) -> None:
    """Trains, or with --inference plays. The games start first, since they decide the threads."""
    results, options = run.results, run.options
    device_options = DeviceOptions(options.devices, options.precision, tf32=options.tf32)
    advice = "Lower batch_size, buffer_size or hidden_units."
    with Session(results, device_options, memory_advice=advice) as session:
        session.resume_advice = "Nothing was changed."
        if not run.is_inference:
            session.lock()
            session.resume_advice = "Add --resume to continue."
        console, logs = session.console, None if run.is_inference else results.logs
        start, shared = _resumed(run)
        games = session.enter_context(run.games(console, logs, start, shared["curriculum"]))
        faults = None if options.check_numerics == "off" else options.max_env_faults
        arena = GameArena(games, console.warn, faults, session.check_stop)
        arena.receive()
        device = session.start_device(_workload(run, arena), f"seed {run.seed}")
        options = options.model_copy(update={"precision": session.options.precision})
        from softlearning_tf.mlagents.coordinator import Coordinator

        run = dataclasses.replace(run, options=options)
        coordinator = Coordinator(run, arena, console, device.gpu, shared)
        session.driver(coordinator).run()
        coordinator.finish(is_complete=True)
        session.policies = lambda: [
            policy._replace(beside=None)  # The last checkpoint has written the file for Unity.
            for policy in UnityRun({"logdir": results.path}).policies()
        ]


def _workload(run: Run, arena: GameArena) -> Workload:
    """Returns the size of the behaviours' largest update. With none yet, it assumes images."""
    configs = [document.behavior_config(run.document, name) for name in arena.behaviors]
    return Workload(
        max((config.hyperparameters.batch_size for config in configs), default=0),
        max((config.network_settings.hidden_units for config in configs), default=0),
        not configs or any(behavior.spec.images for behavior in arena.behaviors.values()),
    )


def _resumed(run: Run) -> tuple[int, Mapping[str, Any]]:
    """Returns what `Run.games` needs from a resumed run: its `start`, and the `shared_state`.

    `start` counts faults too, so that the episode in which a run died is not repeated.
    """
    names = run.results.behaviors() if run.document.checkpoint_settings.resume else []
    found = (run.results.files(name).newest(lambda _: None) for name in names)
    states = list(filter(None, found))
    starts = (state["counters"]["step"] + (state["env_faults"] << 64) for state in states)
    return max(starts, default=0), shared_state(states)


def record(run: Run, path: Path, episodes: int) -> None:
    """Writes a `.demo` file of a behaviour's stored policy."""
    known, name = run.results.behaviors(), run.options.behavior
    if name not in known and (name or len(known) != 1):
        raise UsageError(f"Choose one of {', '.join(known) or 'no behaviours'} with --behavior.")
    name = name or known[0]
    path.parent.mkdir(parents=True, exist_ok=True)
    runtime.start(devices=run.options.devices)
    stored = UnityRun({"logdir": run.results.path})
    playback = _played(run, stored.checkpoints, episodes, [name])[name]
    parts = [_finite_part(episode.steps) for episode in playback.episodes]
    demos.write(path, f"{name}?team=0", playback.spec, Steps.concatenate(parts))
    print(f"Recorded {episodes} episodes to {path}")
    print(describe_returns([episode.score for episode in playback.episodes]))


def _finite_part(steps: Steps) -> Steps:
    """Cuts an episode before its first non-finite reading. With no action left, it is empty."""
    count = int(np.argmax(np.append(steps.is_flawed, True)))
    return steps.replace(is_last=np.arange(len(steps)) == count - 1)[: count if count > 1 else 0]


class UnityRun(StoredRun):
    """A stored run of ML-Agents, with its `checkpoints` by behaviour."""

    def read(self, folder: Path, choice: str) -> None:
        """Loads each behaviour's newest checkpoint. A file replaces that of its own behaviour."""
        results, is_a_file = Results(folder), choice not in ("latest", "best")
        if not (names := results.behaviors()):
            raise UsageError(f"There is no checkpoint in {folder}.")
        owners = [x for x in names if not names[1:] or file_name(x) == Path(choice).parent.name]
        if is_a_file and not owners:
            raise UsageError(f"{choice} is not a checkpoint of {' or '.join(names)}.")
        self.checkpoints = {
            name: Checkpoint.chosen(
                results.files(name), "latest" if is_a_file and name not in owners else choice, AGENT
            )
            for name in names
        }

    def play(self, options: EvaluationOptions) -> list[Scored]:
        results, checkpoints = Results(self.folder.path), self.checkpoints
        saved = results.stored()
        # The run may be live, and have its ports.
        beside = {"seed": self.flags.seed % 2**30, "num_envs": 1, "base_port": free_port()}
        values = document.merged(saved["document"], {"env_settings": beside})
        own = Options.from_values(saved["options"] | {"deterministic": options.policy != "sample"})
        run = Run(document.validated(values, results.path), own, results, bool(options.video))
        consent.require(code_of(run.stored()), results.path, self.flags.allow_code)
        sees_images = all(each.spec and each.spec.images for each in checkpoints.values())
        if run.records_video and not (own.task or sees_images):
            raise UsageError(
                "--video shows what a player's agents see, and not all of them see an image."
            )
        runtime.start()
        return [
            Scored(name, each.episodes, _frames(each.episodes[0].steps) if options.video else ())
            for name, each in _played(run, checkpoints, options.episodes, checkpoints).items()
        ]

    def policies(self) -> list[Exportable]:
        """Returns each behaviour's policy, with the ONNX file for Unity beside it."""
        return [
            Exportable(
                f"the policy of {name}",
                checkpoint.has_learnt,
                functools.partial(self._serving, name),
                file_name(name),
                functools.partial(self._write_onnx, name),
                name,
            )
            for name, checkpoint in self.checkpoints.items()
        ]

    @staticmethod
    def rebuild(incident: Mapping[str, Any]) -> Rebuilt:
        recipe = incident["recipe"]
        runtime.set_precision(recipe["precision"])
        from dreamer_tf.guard.update.learner import Learner
        from softlearning_tf.mlagents.agent import BehaviorAgent, ValueEstimator
        from softlearning_tf.mlagents.policy import BatchedPolicy

        config = BehaviorConfig.model_validate(recipe["config"])
        agent = BehaviorAgent(config, Spec.from_json(recipe["spaces"]), 0)
        learner = Learner(agent, 0)
        if incident["program"] == learner.name:
            return Rebuilt(learner, [], flag_name)
        size, bounds = len(incident["inputs"]["is_first"]), OutlierBounds(0)
        runner = BatchedPolicy(agent.policy, recipe["deterministic"], bounds).runner_for(size)
        return Rebuilt(learner, [runner, ValueEstimator(agent, bounds).runner], flag_name)

    @staticmethod
    def smoke_tests() -> SmokeTests:
        from softlearning_tf.mlagents.agent import BehaviorAgent

        rows = np.random.default_rng(0).random((4, 8, 3), np.float32)
        batch = {f"{OBSERVATIONS}0": rows[0], f"{NEXT_OBSERVATIONS}0": rows[1], "actions": rows[2]}
        batch |= {"rewards": rows[3, :, 0], "dones": np.zeros(8, bool), RATE: np.array(1e-3, "f")}
        spec = spec_of([sensor((3,))], Actions.from_sizes(3))
        return {
            AGENT: lambda: SmokeTest(
                BehaviorAgent(BehaviorConfig(trainer_type="sac"), spec, 0), batch
            )
        }

    def _serving(self, name: str) -> tuple["Serving", dict[str, Any]]:
        from softlearning_tf.mlagents import export

        return export.serving(self.checkpoints[name].state)

    def _write_onnx(self, name: str, folder: Path) -> None:
        from softlearning_tf.mlagents import export

        if not export.has_onnx():
            return Console().warn(export.NEEDS_EXTRA)
        state = self.checkpoints[name].state
        if state["barracuda"] is None and has_entities(Spec.from_json(state["spaces"])):
            return Console().warn(
                f"No ONNX file was written for {name}: its checkpoint does not say which Unity "
                "package orders its buffer sensor. --resume with the player writes the file."
            )
        model = Results(self.folder.path).files(name).onnx
        model = model if folder == self.folder.export else folder / model.name
        export.write_onnx(state, model)
        print(f"Exported {model}")


def _frames(steps: Steps) -> list[np.ndarray]:
    """Returns an episode's video: the agent's first image sensor, or else the task's rendering."""
    images = next((x for x in steps.observation.values() if x.ndim == 4), None)
    if images is None:
        images = np.array([np.atleast_3d(info[FRAME]) for info in steps.info])
    as_bytes = images if images.dtype == np.uint8 else (255 * images.clip(0, 1)).astype(np.uint8)
    return list(viewable(as_bytes))


class Playback:
    """Acts for a behaviour, and keeps the first episodes to begin: the first to end are short."""

    def __init__(self, run: Run, checkpoint: Checkpoint, spec: Spec, wanted: int) -> None:
        from dreamer_tf.engine.collector import Collector
        from softlearning_tf.mlagents.export import policy_from
        from softlearning_tf.mlagents.policy import BatchedPolicy

        checkpoint.require_spec(spec)
        policy, settings = policy_from(checkpoint.state), checkpoint.state["config"]
        deterministic = run.options.deterministic or settings["network_settings"]["deterministic"]
        self._acting = BatchedPolicy(policy, deterministic, bounds=checkpoint.bounds())
        self.spec, self.collector = spec, Collector(self._act)
        self._seed, self._wanted = run.seed, wanted
        self.episodes: list[Trajectory] = []
        self._decisions = self._ended = 0

    @property
    def is_done(self) -> bool:
        if len(self.episodes) < self._wanted:
            return False
        oldest = min(self.collector.episodes[self.collector.is_open], default=math.inf)
        awaits = self.episodes and oldest < self.episodes[-1].episode
        return not awaits or self._ended > _MOST_PASSED + self._wanted

    def take(self, trajectory: Trajectory) -> None:
        self._ended += 1
        self.episodes = sorted([*self.episodes, trajectory], key=lambda x: x.episode)
        del self.episodes[self._wanted :]

    def _act(self, steps: Steps) -> np.ndarray:
        self._decisions += 1
        key = seeds.key(self._seed, "playback", self._decisions)
        return self._acting.decide(steps, key)[:, : self.spec.actions.size]


def _played(
    run: Run, checkpoints: Mapping[str, Checkpoint], episodes: int, names: Collection[str]
) -> dict[str, Playback]:
    """Plays until each of `names` that the game has shown has finished `episodes` episodes."""
    console, played = Console(), dict[str, Playback]()

    def controller_for(name: str) -> Playback:
        if name not in checkpoints:
            raise UsageError(f"{run.results.path} has no checkpoint of {name}.")
        if name not in played:
            wanted = episodes * (name in names)
            played[name] = Playback(run, checkpoints[name], arena.behaviors[name].spec, wanted)
        return played[name]

    shared = shared_state(checkpoint.state for checkpoint in checkpoints.values())
    with run.games(console, None, 2**32, shared["curriculum"]) as games:
        arena = GameArena(games, console.warn, run.options.max_env_faults, is_scored=True)
        while not (played.keys() & names and all(each.is_done for each in played.values())):
            arena.step(controller_for)
    return {name: playback for name, playback in played.items() if name in names}
