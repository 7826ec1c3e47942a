"""Training and opening the runs of ML-Agents. Each imports TensorFlow only after its checks."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dreamer_tf import consent, signals
from dreamer_tf.engine.diagnosis import Rebuilt, SmokeTest, SmokeTests
from dreamer_tf.engine.driver import Driver, naming_lack_of_memory
from dreamer_tf.engine.evaluation import Scored, describe_returns
from dreamer_tf.engine.export import Exportable, export_finished_run
from dreamer_tf.engine.options import EvaluationOptions, RunFlags
from dreamer_tf.engine.start import DeviceOptions, Workload, start
from dreamer_tf.envs import rendering
from dreamer_tf.envs.sensors import viewable
from dreamer_tf.errors import Interrupted, UsageError
from dreamer_tf.numerics import runtime
from dreamer_tf.runs import checkpoints
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import locked
from dreamer_tf.runs.status import ending_with_remedies
from softlearning_tf.algorithms.parts.pool import NEXT_OBSERVATIONS, OBSERVATIONS
from softlearning_tf.mlagents import demos, document
from softlearning_tf.mlagents.arena import GameArena
from softlearning_tf.mlagents.behavior import FRAME, Behavior, Entry, ObservationSpec
from softlearning_tf.mlagents.config import BehaviorConfig, spell
from softlearning_tf.mlagents.results import Results, file_name, has_learnt, shared_state
from softlearning_tf.mlagents.rows import RATE
from softlearning_tf.mlagents.run import Options, Run, code_of
from softlearning_tf.mlagents.unity.connection import free_port

if TYPE_CHECKING:
    from dreamer_tf.deploy.serving import Serving
    from dreamer_tf.engine.collector import Trajectory

_States = Mapping[str, Mapping[str, Any]]  # A checkpoint for each behaviour.


def train(run: Run) -> None:
    with ending_with_remedies(run.results.path):
        _train(run)


def _train(run: Run) -> None:
    """The games start first, since what they show decides the threads."""
    results, options = run.results, run.options
    with contextlib.ExitStack() as stack:
        console = stack.enter_context(contextlib.closing(Console()))
        check_stop = stack.enter_context(signals.deferred())
        if not run.is_inference:
            stack.enter_context(locked(results.path, "--results-dir"))
            results.logs.mkdir(exist_ok=True)
        stack.enter_context(naming_lack_of_memory("Lower batch_size, buffer_size or hidden_units."))
        try:
            rendering.draw_on(options.devices)
            logs = None if run.is_inference else results.logs
            resumed = _resumed(run)
            games = stack.enter_context(run.games(console, logs, _start_of(resumed), resumed))
            faults = None if options.check_numerics == "off" else options.max_env_faults
            arena = GameArena(games, console.warn, faults, check_stop)
            arena.look_ahead()
            wishes = DeviceOptions(options.devices, options.precision, tf32=options.tf32)
            device, precision = start(wishes, workload_of(run, arena), console, f"seed {run.seed}")
            run = dataclasses.replace(
                run, options=options.model_copy(update={"precision": precision})
            )
            from softlearning_tf.mlagents.coordinator import Coordinator

            coordinator = Coordinator(run, arena, console, device.gpu, shared_state(resumed))
            Driver(coordinator, console, check_stop, results.path).run()
        except Interrupted as stop:
            advice = "Nothing was changed." if run.is_inference else "Add --resume to go on."
            raise Interrupted(stop.received, advice) from None
        coordinator.finish(is_complete=True)
    export_finished_run(
        _exportable(results, _checkpoints(results), with_onnx=False), results.export
    )


def workload_of(run: Run, arena: GameArena) -> Workload:
    """The largest among the behaviours that have reported. While none has, any may have images."""
    configs = [document.behavior_config(run.document, name) for name in arena.behaviors]
    return Workload(
        max((config.hyperparameters.batch_size for config in configs), default=0),
        max((config.network_settings.hidden_units for config in configs), default=0),
        not configs or any(s.is_image for each in arena.behaviors.values() for s in each.sensors),
    )


def _resumed(run: Run) -> list[dict[str, Any]]:
    """What the games must know, before they start, of each behaviour's newest checkpoint."""
    results, needed = run.results, {"counters", "env_faults", "run"}
    names = results.behaviors() if run.document.checkpoint_settings.resume else []
    states = filter(None, (results.files(name).newest(lambda _: None) for name in names))
    return [{key: state[key] for key in needed & state.keys()} for state in states]


def _start_of(states: Sequence[Mapping[str, Any]]) -> int:
    """Tells a resumed run's episodes from those that it has had, and from one that it died in."""
    starts = (s["counters"]["step"] + (s.get("env_faults", 0) << 64) for s in states)
    return max(starts, default=0)


def record(run: Run, path: Path, episodes: int) -> None:
    known, name = run.results.behaviors(), run.options.behavior
    if name not in known and (name or len(known) != 1):
        raise UsageError(f"Choose one of {', '.join(known) or 'no behaviours'} with --behavior.")
    name = name or known[0]
    path.parent.mkdir(parents=True, exist_ok=True)
    runtime.start(devices=run.options.devices)
    from softlearning_tf.mlagents.playback import play

    playback = play(run, _checkpoints(run.results), episodes, [name])[name]
    records = [record for episode in playback.episodes for record in _records_of(episode)]
    demos.write(path, f"{name}?team=0", playback.behavior, records)
    print(f"Recorded {episodes} episodes to {path}")
    print(describe_returns([episode.score for episode in playback.episodes]))


def _records_of(episode: "Trajectory[Entry]") -> list[tuple[Entry, np.ndarray | None]]:
    """Its entries, each with the action that led to it, up to a reading that is not finite."""
    entries = list(itertools.takewhile(lambda entry: not entry.is_flawed, episode.steps))
    if len(entries) < len(episode.steps):
        entries[-1] = entries[-1]._replace(done=True, interrupted=True)
    return list(zip(entries, [None, *episode.actions], strict=False)) if entries[1:] else []


def read(flags: Mapping[str, Any], checkpoint: str) -> _States:
    """Each behaviour's checkpoint."""
    return _checkpoints(Results(RunFlags.alone(flags).logdir), checkpoint)


def evaluate(
    flags: Mapping[str, Any], options: EvaluationOptions, stored: _States | None = None
) -> list[Scored]:
    """Plays each behaviour, in the game that it was trained on."""
    options.require_no_recording()
    given = RunFlags.alone(flags)
    results = Results(given.logdir)
    saved, states = results.stored(), stored or read(flags, options.checkpoint)
    # The run may be live, and have its ports.
    beside = {"seed": given.seed % 2**30, "num_envs": 1, "base_port": free_port()}
    values = document.merged(saved["document"], {"env_settings": beside})
    own = Options.from_values(saved["options"] | {"deterministic": options.policy != "sample"})
    run = Run(document.validated(values, results.path), own, results, filmed=bool(options.video))
    consent.require(code_of(run.stored()), results.path, given.allow_code)
    behaviors = [Behavior.from_stored(state["behavior"]) for state in states.values()]
    if run.filmed and not (own.task or all(any(s.is_image for s in b.sensors) for b in behaviors)):
        raise UsageError(
            "--video shows what a player's agents see, and not all of them see an image."
        )
    runtime.start()
    from softlearning_tf.mlagents.playback import play

    return [
        Scored(name, played.episodes, _frames_of(played.episodes[0].steps) if run.filmed else ())
        for name, played in play(run, states, options.episodes, list(states)).items()
    ]


def _frames_of(entries: Sequence[Entry]) -> list[np.ndarray]:
    """The first image that an agent observed, or else the task's rendering."""
    frames = []
    for entry in entries:
        image = next((x for x in entry.observations if x.ndim == 3), entry.info.get(FRAME))
        assert image is not None
        as_bytes = image if image.dtype == np.uint8 else (255 * image.clip(0, 1)).astype(np.uint8)
        frames.append(viewable(np.atleast_3d(as_bytes)))
    return frames


def policies(
    flags: Mapping[str, Any], checkpoint: str, stored: _States | None = None
) -> list[Exportable]:
    """Each behaviour's, with the ONNX file for Unity."""
    results = Results(RunFlags.alone(flags).logdir)
    return _exportable(results, stored or read(flags, checkpoint), with_onnx=True)


def _exportable(results: Results, states: _States, with_onnx: bool) -> list[Exportable]:
    def build(name: str) -> tuple["Serving", dict[str, Any]]:
        from softlearning_tf.mlagents.export import serving

        return serving(states[name])

    def write_onnx(name: str, folder: Path) -> None:
        from softlearning_tf.mlagents import export

        if not export.has_onnx():
            return Console().warn(export.NEEDS_EXTRA)
        model = results.files(name).onnx
        model = model if folder == results.export else folder / model.name
        export.write_onnx(states[name], model)
        print(f"Exported {model}")

    return [
        Exportable(
            f"the policy of {name}",
            has_learnt(state),
            functools.partial(build, name),
            file_name(name),
            functools.partial(write_onnx, name) if with_onnx else None,
            name,
        )
        for name, state in states.items()
    ]


def rebuild(incident: Mapping[str, Any]) -> Rebuilt:
    recipe = incident["recipe"]
    runtime.set_precision(recipe["precision"])
    from dreamer_tf.guard.update.learner import Learner
    from softlearning_tf.mlagents.acting import Acting
    from softlearning_tf.mlagents.agent import Agent
    from softlearning_tf.mlagents.values import ValueEstimator

    config = BehaviorConfig.model_validate(recipe["config"])
    agent = Agent(config, Behavior.from_stored(recipe["behavior"]), 0)
    learner = Learner(agent, 0)
    if incident["program"] == learner.name:
        return Rebuilt(learner, [], spell)
    size = len(incident["inputs"]["is_first"])
    runner = Acting(agent.policy, recipe["deterministic"]).runner_for(size)
    return Rebuilt(learner, [runner, ValueEstimator(agent).runner], spell)


def smoke_tests() -> SmokeTests:
    from softlearning_tf.mlagents.agent import Agent

    rows = np.random.default_rng(0).random((4, 8, 3), np.float32)
    batch = {f"{OBSERVATIONS}0": rows[0], f"{NEXT_OBSERVATIONS}0": rows[1], "actions": rows[2]}
    batch |= {"rewards": rows[3, :, 0], "dones": np.zeros(8, bool), RATE: np.array(1e-3, "f")}
    config, behavior = BehaviorConfig(trainer_type="sac"), Behavior((ObservationSpec((3,)),), 3, ())
    return {"mlagents": lambda: SmokeTest(Agent(config, behavior, 0), batch)}


def _checkpoints(results: Results, choice: str = "latest") -> dict[str, dict[str, Any]]:
    """Each behaviour's checkpoint. A path replaces that of the one whose folder it is in."""
    names, path = results.behaviors(), Path(os.path.expanduser(choice))
    if not names:
        raise UsageError(f"There is no checkpoint in {results.path}.")
    if choice in ("latest", "best"):
        return {name: results.files(name).chosen(choice, Console().warn) for name in names}
    if path.is_dir():
        return _checkpoints(Results(path))
    state = checkpoints.named(path)
    owners = [name for name in names if len(names) == 1 or file_name(name) == path.parent.name]
    if not owners or "behavior" not in state:
        raise UsageError(f"{path} is no checkpoint of {' or '.join(names)}.")
    return _checkpoints(results) | {owners[0]: state}
