"""Replays an incident of a world-model agent, on one device and with no simulator."""

from collections.abc import Mapping
from typing import Any

from dreamer_tf.agents.method import Build, Config
from dreamer_tf.envs.spaces import Spaces
from dreamer_tf.guard.acting import PolicyRunner
from dreamer_tf.guard.learner import Learner
from dreamer_tf.guard.program import Program
from dreamer_tf.guard.replay_command import replay_incident
from dreamer_tf.numerics import runtime


def diagnose(incident: Mapping[str, Any], config: Config, build: Build[Config]) -> str:
    runtime.set_precision(config.precision or "32")
    method = build(config, Spaces.from_stored(incident["recipe"]["spaces"]))
    method.explore(incident["step"])
    learner = Learner(method.agent, config.seed)
    programs: list[Program] = [
        learner,
        PolicyRunner(method.training_policy, config.envs, "training policy"),
        PolicyRunner(
            method.evaluation_policy,
            min(config.envs, config.evaluation_episodes),
            "evaluation policy",
        ),
    ]
    [program] = (program for program in programs if program.name == incident["program"])
    return replay_incident(incident, learner, program)
