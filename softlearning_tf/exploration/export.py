"""A task's policy as a SavedModel."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dreamer_tf.deploy.serving import Input, Serving
from dreamer_tf.envs.actions import Actions
from dreamer_tf.guard.update.watched import weights_of
from dreamer_tf.numerics import runtime
from dreamer_tf.replay.bounds import OutlierBounds
from softlearning_tf.exploration.config import AGENT, MaxConfig
from softlearning_tf.exploration.ensemble import Normalizer
from softlearning_tf.exploration.environments import STATE
from softlearning_tf.exploration.sac import SAC, Acting

POLICY_MODULES = ("normalizer", "policy")


def agent_from(config: MaxConfig, weights: Mapping[str, np.ndarray]) -> SAC:
    """The agent in float32, from the weights of `POLICY_MODULES`."""
    states, actions = (len(weights[f"normalizer/{part}/mean"]) for part in ("states", "actions"))
    with runtime.in_float32():
        agent = SAC(config, Normalizer(states, actions), (states, actions))
    for name, weight in weights_of([agent.normalizer, agent.actor]).items():
        weight.assign(weights[name])
    return agent


def serving(
    config: MaxConfig,
    task: str,
    weights: Mapping[str, np.ndarray],
    actions: Actions,
    bounds: OutlierBounds,
) -> tuple[Serving, dict[str, Any]]:
    policy = Acting(agent_from(config, weights), config.squash_actions)
    state = Input(STATE, STATE, weights["normalizer/states/mean"].shape, "float32", lambda x: x)
    details = {"action_repeat": 1, "agent": AGENT, "task": task, "settings": config.stored()}
    return Serving(policy, [state], actions, limits=bounds.limits), details
