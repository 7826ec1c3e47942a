"""The `Method` of `--agent ppo`."""

from collections.abc import Callable

import numpy as np

from dreamer_tf.agents.ppo.agent import OBSERVATION, PPO, PPOPolicy
from dreamer_tf.agents.ppo.config import PPOConfig
from dreamer_tf.agents.ppo.trainer import PPOTrainer
from dreamer_tf.agents.stacked_policy import StackedPolicy
from dreamer_tf.deploy.serving import Deterministic
from dreamer_tf.engine.loop.method import Batch, Method
from dreamer_tf.envs.spec import Spec


class PPOMethod(Method):
    agent: PPO
    trainer = PPOTrainer

    def __init__(self, config: PPOConfig, spec: Spec) -> None:
        self._size, self.agent = config.batch_size, (agent := PPO(config, spec))
        self.training_policy = StackedPolicy(PPOPolicy(agent, is_training=True), agent.frames)
        self.sampling_policy = StackedPolicy(PPOPolicy(agent, is_training=False), agent.frames)
        self.evaluation_policy = Deterministic(self.sampling_policy)

    def batch_of(self, steps: Callable[..., Batch]) -> Batch:
        rows = steps(self._size)
        batch = {"action": rows.pop("action"), "reward": (rewards := rows.pop("reward"))}
        batch |= {"return": rewards, "advantage": rewards - 0.5, "log_prob": np.log(rewards) - 8}
        rows |= {
            name: np.tile(rows[name], self.agent.frames.count) for name in self.agent.frames.shapes
        }
        return batch | {OBSERVATION + name: values for name, values in rows.items()}
