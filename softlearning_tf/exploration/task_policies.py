"""Exports or plays a task's policy, from its stored weights."""

import itertools
from typing import Any

from dreamer_tf import seeds
from dreamer_tf.deploy.serving import Deterministic, Input, Serving
from dreamer_tf.engine.collector import ArenaCollector
from dreamer_tf.engine.driver import finished
from dreamer_tf.engine.evaluation import Film, Scored, play
from dreamer_tf.engine.options import EvaluationOptions
from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.acting import PolicyRunner
from dreamer_tf.guard.update.watched import weights_of
from dreamer_tf.numerics import runtime
from dreamer_tf.replay.bounds import OutlierBounds
from softlearning_tf.exploration.buffer import STATE, Arrays
from softlearning_tf.exploration.config import AGENT, MaxConfig
from softlearning_tf.exploration.ensemble import Normalizer
from softlearning_tf.exploration.environments import MaxEnvironment
from softlearning_tf.exploration.objectives import Objective
from softlearning_tf.exploration.sac import SAC, PlannerPolicy

POLICY_MODULES = ("normalizer", "policy")


def serving(
    config: MaxConfig, task: str, weights: Arrays, spec: Spec, bounds: OutlierBounds
) -> tuple[Serving, dict[str, Any]]:
    """Returns what the policy's export computes, and the values for its description."""
    policy = PlannerPolicy(_agent(config, spec, weights), config.squash_actions)
    state = Input(STATE, STATE, spec.observations[STATE])
    details = {"action_repeat": 1, "agent": AGENT, "task": task, "settings": config.stored()}
    return Serving(policy, [state], spec.actions, limits=bounds.limits), details


def play_task(
    task: Objective,
    weights: Arrays,
    config: MaxConfig,
    bounds: OutlierBounds,
    env: MaxEnvironment,
    seed: int,
    options: EvaluationOptions,
) -> Scored:
    """Plays the policy for `evaluate`, with the task's rewards."""
    policy, env.task = PlannerPolicy(_agent(config, env.spec, weights)), task.score
    runner = PolicyRunner(policy if options.policy == "sample" else Deterministic(policy), 1)
    film, starts, times = Film(env), itertools.count(), itertools.count()
    collector = ArenaCollector(
        env,
        bounds.before(runner),
        lambda _: seeds.integer(seed, "episode", next(starts)),
        lambda: seeds.key(seed, "action", next(times)),
        convert=film if options.video else None,
    )
    episodes = finished(play(collector, options.episodes))
    return Scored(task.name, episodes, film.frames, env.metadata.get("render_fps"))


def _agent(config: MaxConfig, spec: Spec, weights: Arrays) -> SAC:
    """Builds the agent in float32, from the weights of `POLICY_MODULES`."""
    with runtime.in_float32():
        agent = SAC(config, Normalizer(spec), spec)
    for name, weight in weights_of([agent.normalizer, agent.actor]).items():
        weight.assign(weights[name])
    return agent
