"""Builds the agent that a variant describes, ready to train and to act."""

import dataclasses

from dreamer_tf import seeds
from dreamer_tf.guard.update.acting import PolicyRunner
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.numerics import runtime
from softlearning_tf.algorithms.actor_critic import Acting, Actor, GaussianPolicy, Spaces
from softlearning_tf.algorithms.config import AGENT, SACConfig, Variant, XQCConfig
from softlearning_tf.algorithms.sac import SAC
from softlearning_tf.algorithms.sql import SQL
from softlearning_tf.algorithms.xqc import XQC, NormedPolicy


def algorithm_of(variant: Variant, spaces: Spaces) -> SAC | SQL | XQC:
    """With new networks, in the current precision."""
    config = variant.algorithm_params.config
    if isinstance(config, XQCConfig):
        return XQC(config, variant, spaces)
    if isinstance(config, SACConfig):
        return SAC(config, variant, spaces)
    return SQL(config, variant, spaces)


def policy_of(variant: Variant, spaces: Spaces) -> Actor:
    """The policy of that algorithm alone, for stored weights."""
    kind = NormedPolicy if variant.algorithm_params.class_name == "XQC" else GaussianPolicy
    return kind(variant, spaces, seeds.generator(0, ""))


class Agent:
    """An algorithm with its compiled update and policies.

    Attributes:
        recipe: JSON values from which `diagnose` builds it again.
    """

    def __init__(self, variant: Variant, spaces: Spaces, xla: bool = False) -> None:
        run = variant.run_params
        runtime.set_precision(run.precision)
        self.algorithm = algorithm_of(variant, spaces)
        self.networks = self.algorithm.networks
        mode, eager = run.check_numerics, bool(run.run_eagerly)
        together = xla and not spaces.images
        self.learner = Learner(
            self.algorithm, run.seed, mode=mode, xla=xla, eager=eager, together=together
        )
        fused = variant.workload(bool(spaces.images)).compiles_policy(run.precision)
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
