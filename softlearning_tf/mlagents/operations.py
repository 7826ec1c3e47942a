"""Training, recording, evaluating, exporting and diagnosing. TensorFlow comes after the checks."""

import contextlib
import dataclasses
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dreamer_tf import consent, signals
from dreamer_tf.deploy import folder as export_folder
from dreamer_tf.errors import Interrupted, UsageError
from dreamer_tf.numerics import runtime
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import locked
from dreamer_tf.runs.metrics import describe_returns
from softlearning_tf.mlagents import demos, document
from softlearning_tf.mlagents.behavior import Behavior
from softlearning_tf.mlagents.config import BehaviorConfig, spell
from softlearning_tf.mlagents.results import Results, file_name, has_learnt
from softlearning_tf.mlagents.run import Options, Run, code_of
from softlearning_tf.mlagents.unity.connection import free_port


def train(run: Run) -> None:
    results, configs = run.results, run.document.behaviors.values()
    if all(config.network_settings.hidden_units <= 256 for config in configs):
        runtime.set_threads_per_operation(1)  # Threads then do better with an operation each.
    device = runtime.start(devices=run.options.devices)
    precision = Console().settle_precision(device, run.options.precision, f"seed {run.seed}")
    run = dataclasses.replace(run, options=run.options.model_copy(update={"precision": precision}))
    from softlearning_tf.mlagents.session import Session

    with contextlib.ExitStack() as stack:
        console = stack.enter_context(contextlib.closing(Console()))
        check_stop = stack.enter_context(signals.deferred())
        if not run.is_inference:
            stack.enter_context(locked(results.path, "--results-dir"))
            results.logs.mkdir(exist_ok=True)
        steps = (step for name in results.behaviors() for step in results.files(name).steps())
        start = max(steps, default=0) if run.document.checkpoint_settings.resume else 0
        games = stack.enter_context(
            run.games(console, None if run.is_inference else results.logs, start)
        )
        try:
            Session(run, console, device.gpu).train(games, check_stop)
        except Interrupted as stop:
            advice = "Nothing was changed." if run.is_inference else "Add --resume to go on."
            raise Interrupted(stop.received, advice) from None
    for name, state in _checkpoints(results).items():  # The trainer has written the ONNX files.
        with export_folder.at_the_end_of_a_run():
            directory = results.export / file_name(name)
            export_folder.prepare(directory, has_learnt=has_learnt(state), automatic=True)
            _write_saved_model(name, state, directory, chosen=False)


def record(run: Run, path: Path, episodes: int) -> None:
    known, name = run.results.behaviors(), run.options.behavior
    if name not in known and (name or len(known) != 1):
        raise UsageError(f"Choose one of {', '.join(known) or 'no behaviours'} with --behavior.")
    name = name or known[0]
    path.parent.mkdir(parents=True, exist_ok=True)
    runtime.start(devices=run.options.devices)
    from softlearning_tf.mlagents.playback import play

    playback = play(run, episodes, [name])[name]
    records = [
        record
        for episode in playback.episodes
        for record in zip(episode.entries, [None, *episode.actions], strict=True)
    ]
    demos.write(path, f"{name}?team=0", playback.behavior, records)
    mean = statistics.fmean(episode.score for episode in playback.episodes)
    print(f"Recorded {episodes} episodes with the mean return {mean:.3f} to {path}")


def evaluate(path: Path, episodes: int, seed: int, allow_code: bool = False) -> dict[str, float]:
    """Prints and returns each behaviour's mean return, in the game that it was trained on."""
    saved = Results(path).stored()
    beside = {"seed": seed % 2**30, "num_envs": 1, "base_port": free_port()}  # A run may be live.
    values = document.merged(saved["document"], {"env_settings": beside})
    options = Options.from_values(saved["options"] | {"deterministic": True})
    run = Run(document.validated(values, path), options, Results(path))
    names = list(_checkpoints(run.results))
    consent.require(code_of(run.stored()), path, allow_code)
    runtime.start()
    from softlearning_tf.mlagents.playback import play

    means = {}
    for name, playback in play(run, episodes, names).items():
        returns = [episode.score for episode in playback.episodes]
        means[name] = statistics.fmean(returns)
        print(f"{name}: {describe_returns(returns)}")
    return means


def export(path: Path, directory: Path | None, allow_code: bool = False) -> None:
    """Writes each behaviour's SavedModel and ONNX file. It opens no game, so needs no consent."""
    results = Results(path)
    states, folder = _checkpoints(results), directory or results.export
    for name, state in states.items():
        export_folder.prepare(
            folder / file_name(name), has_learnt=has_learnt(state), automatic=False
        )
    runtime.start()
    from softlearning_tf.mlagents import export as writer

    for name, state in states.items():
        _write_saved_model(name, state, folder / file_name(name), chosen=directory is not None)
        if writer.has_onnx():
            model = (directory or path) / results.files(name).onnx.name
            writer.write_onnx(state, model)
            print(f"Exported {model}")
    if not writer.has_onnx():
        Console().warn(writer.NEEDS_EXTRA)


def _write_saved_model(name: str, state: Mapping[str, Any], directory: Path, chosen: bool) -> None:
    from softlearning_tf.mlagents.export import write_saved_model

    write_saved_model(state, directory, chosen)
    print(f"Exported the policy of {name} to {directory}")


def diagnose(incident: Mapping[str, Any]) -> str:
    """Replays an incident, with no game."""
    recipe = incident["recipe"]
    runtime.start()
    runtime.set_precision(recipe["precision"])
    from dreamer_tf.guard.learner import Learner
    from dreamer_tf.guard.replay_command import replay_incident
    from softlearning_tf.mlagents.acting import Acting
    from softlearning_tf.mlagents.agent import Agent

    config = BehaviorConfig.model_validate(recipe["config"])
    agent = Agent(config, Behavior.from_stored(recipe["behavior"]), 0)
    learner = Learner(agent, 0)
    if incident["program"] == learner.name:
        return replay_incident(incident, learner, learner, spell)
    size = len(incident["inputs"]["is_first"])
    runner = Acting(agent.policy, recipe["deterministic"]).runner_for(size)
    return replay_incident(incident, learner, runner, spell)


def _checkpoints(results: Results) -> dict[str, dict[str, Any]]:
    found = ((name, results.files(name).newest(Console().warn)) for name in results.behaviors())
    if states := {name: state for name, state in found if state}:
        return states
    raise UsageError(f"There is no checkpoint in {results.path}.")
