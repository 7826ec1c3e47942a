"""One behaviour's networks, its three kinds of update, and its rewards and value estimates."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from dreamer_tf import seeds
from dreamer_tf.envs.spec import Spec
from dreamer_tf.envs.steps import Steps, Trajectory
from dreamer_tf.guard.config import Mode
from dreamer_tf.guard.update.acting import PolicyRunner
from dreamer_tf.guard.update.checks import Site
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import Watched
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.replay.bounds import OutlierBounds
from softlearning_tf.algorithms.pool import NEXT_OBSERVATIONS, OBSERVATIONS, Arrays
from softlearning_tf.mlagents import groups, rows
from softlearning_tf.mlagents.config import BehaviorConfig
from softlearning_tf.mlagents.networks import Memory
from softlearning_tf.mlagents.policy import Policy
from softlearning_tf.mlagents.ppo.losses import POCA, PPO, OnPolicy
from softlearning_tf.mlagents.reward_modules import RewardSignals, Rows, new_optimizer
from softlearning_tf.mlagents.sac.losses import SAC

_CHUNK = 33  # Rows in a call, so that a horizon of 32 and its closing observation take one.
_NO_KEY = np.zeros(2, np.int64)


class BehaviorAgent:
    """A behaviour's networks and optimisers, in the current Keras precision.

    A batch's keys say whether an update is its trainer's, its reward signals' or one of cloning.
    """

    def __init__(self, config: BehaviorConfig, spec: Spec, seed: int) -> None:
        rng, self.config = seeds.generator(seed, "weights"), config
        self.policy = Policy(config, spec, rng)
        self.signals = RewardSignals(config.reward_signals, self.policy, rng)
        self.method: SAC | OnPolicy = (
            SAC(config, self.policy, self.signals, rng)
            if config.trainer_type == "sac"
            else {"ppo": PPO, "poca": POCA}[config.trainer_type](config, self.policy, rng)
        )
        self.modules: list[Watched] = [*self.policy.modules, *self.method.modules]
        self.optimizers = [*self.method.optimizers]
        for module in self.signals.learnt.values():
            self.modules += module.modules
            self.optimizers.append(module.optimizer)
        if config.behavioral_cloning:
            self._cloning = new_optimizer("cloning", [self.policy.actor], 0)
            self.optimizers.append(self._cloning)

    def update(self, step: Step, batch: Tensors) -> Tensors:
        if rows.CLONING_RATE in batch:
            return self._clone(step, batch)
        return (self.method if rows.RATE in batch else self.signals).update(step, batch)

    def _clone(self, step: Step, batch: Tensors) -> Tensors:
        """Stages a step of behavioural cloning. Each sequence starts with a zero memory."""
        policy, actions = self.policy, self.policy.spec.actions
        expert = Rows.of(batch, policy, rows.DEMO)
        length = self.config.network_settings.sequence_length
        memory = Memory(policy.initial_state(expert.actions.shape[0] // length), length)
        choices, loss = policy.choices(policy.normalized(expert.inputs), None, memory), 0.0
        values, chosen = tf.split(expert.actions, [actions.continuous, -1], axis=1)
        valid = batch[rows.VALID][:, None] if rows.VALID in batch else True
        if choices.continuous:
            sent = choices.in_bounds(choices.continuous.sample(step.noise))
            loss += step.mean(tf.square(sent - values), valid)
        if choices.discrete:
            log_probs = choices.discrete.log_prob(chosen)[:, None]
            loss -= step.mean(log_probs, valid) / len(actions.counts)
        loss = step.minimize(self._cloning, {"cloning": loss}, batch[rows.CLONING_RATE])
        return {"Losses/Pretraining Loss": loss}


class Evaluated(NamedTuple):
    """A trajectory of T decisions, with its rewards and values.

    Attributes:
        rows: `[T, ...]`, with the raw observations before and after each.
        rewards: `[T, signals]`, as learning reads them: bounded, and after their strengths.
        estimates: `[T + 1, signals]` for each of the method's.
        has_ended: Whether it is terminal: no time limit cut it, and its whole group is done.
    """

    rows: Arrays
    rewards: np.ndarray
    estimates: dict[str, np.ndarray]
    has_ended: bool


class _Runner(PolicyRunner):
    # The networks answer for their own outputs, which leaves the rewards.
    result = Site("batch", "data", "a reward times its strength")
    consequence = "Dropped the trajectory"


class ValueEstimator:
    """Evaluates trajectories, and carries the critic's memory from each to its episode's next.

    It is also a `Policy` that the guard can check and diagnose, whose rows are one sequence and
    whose state is that memory.
    """

    def __init__(
        self, agent: BehaviorAgent, bounds: OutlierBounds, mode: Mode = "guard", xla: bool = False
    ) -> None:
        self._agent, self._bounds = agent, bounds
        self._chunk = min(_CHUNK, agent.config.time_horizon + 1)
        keys = agent.policy.keys
        self.inputs = "actions", "dones", "rewards", *(OBSERVATIONS + key for key in keys)
        if "curiosity" in agent.signals.learnt:
            self.inputs += tuple(NEXT_OBSERVATIONS + key for key in keys)
        if isinstance(agent.method, POCA):
            self.inputs += groups.MATE_ACTIONS, groups.PRESENT, *(groups.MATE + key for key in keys)
        self.runner = _Runner(self, 1, "appraisal", mode, xla=xla)
        self._memories: dict[int, np.ndarray] = {}  # By episode.

    def evaluate(self, trajectory: Trajectory) -> Evaluated:
        """Returns its rows, rewards and estimates. Raises `Refused` if one is not finite."""
        method, signals = self._agent.method, len(self._agent.config.reward_signals.on)
        columns, count = self._columns(trajectory.steps), len(trajectory.steps) - 1
        start = self._memories.pop(trajectory.episode, np.zeros(method.memory_size, np.float32))
        self.runner.state, inputs = start[None], rows.bounded(columns, self._bounds)
        chunks = []
        for at in range(0, count + 1, self._chunk):
            taken = np.arange(at, at + self._chunk)
            chunk = {key: x.take(taken, 0, mode="clip") for key, x in inputs.items()}
            chunks.append(self.runner(chunk, np.zeros(1, bool), _NO_KEY))
        results = np.concatenate(chunks)[: count + 1]
        edges = signals * np.arange(1, len(method.estimates) + 2)
        rewards, *estimates, memories = np.split(results, edges, axis=1)
        kept = {key: values[:count] for key, values in columns.items()}
        if method.memory_size:
            kept[rows.CRITIC_MEMORIES] = np.vstack([start, memories[: count - 1]])
            self._memories[trajectory.episode] = memories[count - 1]
        group_plays_on = isinstance(method, POCA) and not groups.mates_are_done(trajectory.steps)
        has_ended = bool(kept["dones"][-1]) and not group_plays_on
        named = dict(zip(method.estimates, estimates, strict=True))
        return Evaluated(kept, rewards[:count], named, has_ended)

    def initial_state(self, batch_size: int) -> tf.Tensor:
        return tf.zeros([batch_size, self._agent.method.memory_size])

    def __call__(
        self, observation: Mapping[str, tf.Tensor], state: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each row's rewards, estimates, and the memory after it."""
        rewards = self._agent.signals.rewards(batch := dict(observation))
        found = self._agent.method.estimate(batch, Memory(state, rewards.shape[0]))
        if "memory" not in found:
            return tf.concat([rewards, found["values"]], axis=1), state
        return tf.concat([rewards, found["values"], found["memory"]], axis=1), found["memory"][-1:]

    def forget(self, episode: int) -> None:
        self._memories.pop(episode, None)

    def _columns(self, steps: Steps) -> Arrays:
        """Returns the steps as a batch. The critic's inputs have one more row, to bootstrap."""
        columns = rows.masks_of(steps) | {
            "actions": steps.action[1:],
            "rewards": steps.reward[1:].astype(np.float32),
            "dones": steps.is_terminal[1:],
        }
        for key, values in steps.observation.items():
            columns |= {OBSERVATIONS + key: values, NEXT_OBSERVATIONS + key: values[1:]}
        if isinstance(method := self._agent.method, POCA):
            mates = list(steps.extras[groups.MATES][1:])
            largest = method.note_group(1 + max(map(len, mates)))
            columns |= groups.mate_columns(mates, self._agent.policy.spec, max(1, largest - 1))
            columns["rewards"] += steps.extras[groups.MATES_REWARD][1:].astype(np.float32)
        return columns
