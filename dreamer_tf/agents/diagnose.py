"""Replays an incident of a world-model agent, on one device and with no simulator."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dreamer_tf.agents.episodes import EpisodeStore
from dreamer_tf.agents.method import Config, Method
from dreamer_tf.envs.pool import Actions
from dreamer_tf.guard.acting import PolicyRunner
from dreamer_tf.guard.learner import Learner
from dreamer_tf.guard.program import Program
from dreamer_tf.guard.replay_command import replay_incident
from dreamer_tf.numerics import runtime


def diagnose(
    folder: Path,
    incident: Mapping[str, Any],
    config: Config,
    build: Callable[[Config, Actions, EpisodeStore], Method],
) -> str:
    runtime.set_precision(config.precision or "32")
    actions = Actions(**incident["recipe"]["actions"])
    no_episodes = EpisodeStore(folder / "episodes", [], actions.size, 0, print)
    method = build(config, actions, no_episodes)
    method.explore(incident["step"])
    learner = Learner(method.agent, config.seed)
    programs: list[Program] = [
        learner,
        PolicyRunner(method.training_policy, config.envs, "training policy"),
        PolicyRunner(method.evaluation_policy, config.envs, "evaluation policy"),
    ]
    [program] = (program for program in programs if program.name == incident["program"])
    return replay_incident(incident, learner, program)
