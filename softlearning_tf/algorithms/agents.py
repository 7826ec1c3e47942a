"""Builds the agent that a variant describes, ready to train and to act."""

import dataclasses

from dreamer_tf.guard.acting import PolicyRunner
from dreamer_tf.guard.learner import Learner
from dreamer_tf.numerics import runtime
from softlearning_tf.algorithms.actor_critic import Acting, ActorCritic, Spaces
from softlearning_tf.algorithms.config import AGENT, SACConfig, Variant
from softlearning_tf.algorithms.sac import SAC
from softlearning_tf.algorithms.sql import SQL


class Agent:
    """An algorithm with its compiled update and policies.

    Attributes:
        recipe: JSON values from which `diagnose` builds it again.
    """

    def __init__(self, variant: Variant, spaces: Spaces, xla: bool = False) -> None:
        run, config = variant.run_params, variant.algorithm_params.config
        runtime.set_precision(run.precision)
        self.networks = ActorCritic(variant, spaces)
        self.algorithm: SAC | SQL
        if isinstance(config, SACConfig):
            self.algorithm = SAC(config, self.networks, spaces.action_size)
        else:
            self.algorithm = SQL(config, self.networks, spaces.action_size)
        mode, eager = run.check_numerics, bool(run.run_eagerly)
        self.learner = Learner(self.algorithm, run.seed, mode=mode, xla=xla, eager=eager)
        # On one row, a small policy spends its time between operations, which XLA fuses.
        fused = variant.workload(bool(spaces.images)).is_small and run.precision == "32"
        self.sampling, self.deterministic = (
            PolicyRunner(Acting(self.networks.policy, fixed), 1, name, mode, eager, fused)
            for name, fixed in (("training policy", False), ("evaluation policy", True))
        )
        without_options = {"environment_params": {"training": {"kwargs"}, "evaluation": {"kwargs"}}}
        self.recipe = {
            "agent": AGENT,
            "variant": variant.model_dump(mode="json", exclude=without_options),
            "spaces": dataclasses.asdict(spaces),
        }
