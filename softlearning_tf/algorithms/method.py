"""The one wiring of SAC, SQL and XQC, and the `Method`s that train them or a user's agent."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from dreamer_tf import own_code, seeds
from dreamer_tf.agents.features import Fields
from dreamer_tf.deploy.serving import Deterministic, one_hots
from dreamer_tf.engine.loop.method import Method, Schedule
from dreamer_tf.engine.updates import Batch
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.goals import ScoreGoals
from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.algorithm import Algorithm, Parts
from dreamer_tf.guard.update.acting import Policy
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.own import as_given, seeding
from dreamer_tf.guard.update.step import Step
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.replay.episode_files import field
from dreamer_tf.replay.episodes import EpisodeCache
from softlearning_tf.algorithms.actor_critic import Acting, Blueprint
from softlearning_tf.algorithms.config import AgentConfig, SACConfig, XQCConfig
from softlearning_tf.algorithms.flags import OwnFlags, SoftFlags, TransitionFlags
from softlearning_tf.algorithms.hindsight import ACHIEVED, DESIRED
from softlearning_tf.algorithms.pool import DISCOUNTS, NEXT_OBSERVATIONS, OBSERVATIONS, part_of
from softlearning_tf.algorithms.replay import RecordedTransitions, ReturnScale, TransitionReplay
from softlearning_tf.algorithms.sac import SAC
from softlearning_tf.algorithms.sql import SQL
from softlearning_tf.algorithms.xqc import XQC

_CALIBRATION_EPISODES = 200


def algorithm_of(config: AgentConfig) -> type[SAC | SQL | XQC]:
    if isinstance(config.algorithm, SACConfig):
        return SAC
    return XQC if isinstance(config.algorithm, XQCConfig) else SQL


class SoftMethod:
    """SAC, SQL or XQC with its policies, in the current precision. It learns from `Transitions`.

    `dreamer --agent` and softlearning's trials both train it, each by its own schedule.

    Args:
        spec: As `Blueprint` takes it.
    """

    def __init__(self, config: AgentConfig, spec: Spec) -> None:
        self.agent = agent = algorithm_of(config)(Blueprint(config, spec))
        self.sampling_policy: Policy = Acting(agent.policy, False, agent.inputs)
        self.training_policy: Policy = self.sampling_policy
        self.evaluation_policy: Policy = Acting(agent.policy, True, agent.inputs)


class PerAction(Schedule):
    """Schedules `updates_per_action` updates for each action from `prefill` to `steps`.

    A step earns them once, however often a run resumes. So episodes that were stored after the
    last checkpoint are made up for, and the steps of a lost episode earn none a second time.

    Args:
        can_sample: Whether replay holds a transition. Until it does, updates are put off.
    """

    def __init__(self, config: TransitionFlags, can_sample: Callable[[], bool]) -> None:
        self.owed, self.end = 0, config.steps
        self._config, self._can_sample = config, can_sample
        self._counted = config.prefill_steps  # The last step that has earned its updates.
        self._credit = 0.0  # Updates that are earned but not yet owed, times the action repeat.

    def advance(self, step: int) -> None:
        config = self._config
        new = max(0, min(step, self.end) - self._counted)
        self._counted += new
        self._credit += self.owed * config.action_repeat + new * config.updates_per_action
        due = int(self._credit // config.action_repeat) if self._can_sample() else 0
        self.owed = due if due >= config.update_burst or step >= self.end else 0
        self._credit -= self.owed * config.action_repeat

    def rewind(self, step: int) -> None:
        self._counted = min(self._counted, step)

    def updates_in(self, steps: int) -> int:
        return int(steps / self._config.action_repeat * self._config.updates_per_action)

    def state(self) -> dict[str, Any]:
        return {"owed": self.owed, "counted": self._counted, "credit": self._credit}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.owed, self._counted, self._credit = state["owed"], state["counted"], state["credit"]


class TransitionMethod(Method):
    """The schedule and replay of `--agent`, for every agent that learns from transitions."""

    def __init__(self, config: TransitionFlags) -> None:
        self._config = config
        self.schedule = PerAction(config, lambda: bool(config.dataset) or self._replay.can_sample)
        self._scales: list[ReturnScale] = []

    def replay(self, store: EpisodeCache, score: ScoreGoals | None = None) -> TransitionReplay:
        self._replay = TransitionReplay(store, self._config, score, self._scales)
        return self._replay

    def recorded(
        self, store: EpisodeCache, score: ScoreGoals | None = None, is_held_out: bool = False
    ) -> TransitionReplay:
        return RecordedTransitions(store, self._config, score, self._scales, is_held_out)

    def batch_of(self, steps: Callable[..., Batch]) -> Batch:
        size = self._config.batch_size
        now, following = steps(size), steps(size)
        batch = {"action": now.pop("action"), "reward": now.pop("reward")}
        for key, values in now.items():
            batch |= {OBSERVATIONS + key: values, NEXT_OBSERVATIONS + key: following[key]}
        batch[DISCOUNTS] = np.full(size, self._config.discount, np.float32)
        flags = dict.fromkeys(self._config.update_flags(0), np.ones(size, bool))
        return batch | flags | {"is_terminal": np.zeros(size, bool)}


class FlagMethod(SoftMethod, TransitionMethod):
    """The `Method` of `--agent sac`, `sql` and `xqc`."""

    agent: SAC | SQL | XQC

    def __init__(self, config: SoftFlags, spec: Spec) -> None:
        stored = {
            field(key): dataclasses.replace(
                each,
                shape=each.prepared_shape,
                dtype="uint8" if each.is_image else "float32",
                height_axis=0,
            )
            for key, each in spec.observations.items()
        }
        SoftMethod.__init__(self, config.agent_config, Spec(stored, spec.actions))
        TransitionMethod.__init__(self, config)

    def calibrate(self, store: EpisodeCache) -> None:
        """Fits the scaler to the store's files, since the pool has taken the store's memory."""
        if not (scaler := self.agent.scaler):
            return
        files, vectors = store.files, self.agent.vectors
        order = seeds.generator(self._config.seed, "calibration").permutation(len(files.entries))
        episodes = (files.read(files.entries[i], [*vectors]) for i in order[:_CALIBRATION_EPISODES])
        # Hindsight puts achieved goals in the place of desired ones, which may never vary.
        goals = [k for k in (ACHIEVED, DESIRED) if k in vectors and vectors[k].kind == "numbers"]
        is_pair = len({vectors[name].size for name in goals}) == 1
        bounded = map(store.bounds.apply, filter(None, episodes))
        scaler.calibrate(bounded, goals if is_pair else ())


class OwnMethod(TransitionMethod):
    """The `Method` of `--agent <module>:<class>`."""

    def __init__(self, config: OwnFlags, spec: Spec) -> None:
        super().__init__(config)
        fields, actions = Fields(spec), spec.actions
        with seeding(seeds.generator(config.seed, "weights")):
            algorithm = _made(config, _observation_space(fields), _action_space(actions))
        self.agent = _Agent(Parts.of(algorithm), fields, actions)
        self._steps = steps = tf.Variable(0.0, trainable=False)
        self.training_policy = _Policy(
            lambda seen, noise: algorithm.explore(seen, noise, steps.read_value()), fields, actions
        )
        self.sampling_policy = _Policy(algorithm.act, fields, actions)
        self.evaluation_policy = Deterministic(self.sampling_policy)

    def explore(self, step: int) -> Mapping[str, float]:
        self._steps.assign(step, read_value=False)
        return {}


class _Agent:
    """Gives the algorithm the batches of `TransitionReplay`, under the documented keys."""

    def __init__(self, parts: Parts, fields: Fields, actions: Actions) -> None:
        self.modules, self.optimizers = parts.modules, parts.optimizers
        self._parts, self._fields, self._actions = parts, fields, actions

    def update(self, step: Step, batch: Tensors) -> Tensors:
        action, counts = batch["action"], self._actions.counts
        if counts:
            chosen = [tf.argmax(x, 1, tf.int32) for x in tf.split(action, counts, axis=1)]
            action = tf.stack(chosen, axis=1) if self._actions.shape else chosen[0]
        given = {
            "observation": as_given(self._fields.joined(part_of(batch, OBSERVATIONS))),
            "action": action,
            "reward": batch["reward"],
            "discount": tf.where(batch["is_terminal"], 0.0, batch[DISCOUNTS]),
            "next_observation": as_given(self._fields.joined(part_of(batch, NEXT_OBSERVATIONS))),
        }
        return self._parts.update(step, given)


class _Policy:
    """The algorithm's `act` or `explore` as the guard's `Policy`, which needs no state."""

    def __init__(
        self, act: Callable[[Any, Noise], tf.Tensor], fields: Fields, actions: Actions
    ) -> None:
        self.inputs, self._act, self._fields, self._actions = fields.names, act, fields, actions

    def initial_state(self, batch_size: int) -> tf.Tensor:
        return tf.zeros([batch_size, 0])

    def __call__(
        self, observation: Mapping[str, tf.Tensor], state: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, tf.Tensor]:
        action = self._act(as_given(self._fields.joined(observation)), noise)
        space, counts = _action_space(self._actions), self._actions.counts
        shape = [state.shape[0], *(space.shape or ())]
        if not (tf.is_tensor(action) and action.shape.is_compatible_with(shape)):
            raise UsageError(
                f"The agent's actions should be a tensor of the shape {shape} for {space}, but "
                f"are {getattr(action, 'shape', action)}."
            )
        if counts:
            return one_hots(tf.reshape(action, [-1, len(counts)]), counts), state
        action = tf.cast(action, tf.float32)  # A clip alone would hide an infinity.
        return tf.where(tf.math.is_finite(action), tf.clip_by_value(action, -1, 1), action), state


def _made(config: OwnFlags, *spaces: gym_spaces.Space[Any]) -> Algorithm:
    kind = own_code.load("agent", config.agent)
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise UsageError(f"--agent {config.agent} should be a subclass of dreamer_tf.Algorithm.")
    for method in ("act", "update"):
        if getattr(kind, method) is getattr(Algorithm, method):
            raise UsageError(f"--agent {config.agent} needs a method `{method}`.")
    described = "observation_space", "action_space"
    own_code.require_callable("agent", config.agent, kind, described, **config.agent_kwargs)
    return kind(*spaces, **config.agent_kwargs)


def _observation_space(fields: Fields) -> gym_spaces.Space[Any]:
    bounds = {"image": (0, 1), "state": (-np.inf, np.inf)}
    parts = as_given({k: gym_spaces.Box(*bounds[k], shape) for k, shape in fields.shapes.items()})
    return gym_spaces.Dict(parts) if isinstance(parts, dict) else parts


def _action_space(actions: Actions) -> gym_spaces.Space[Any]:
    if not actions.discrete:
        return gym_spaces.Box(-1, 1, (actions.size,))
    if actions.shape:
        return gym_spaces.MultiDiscrete(list(actions.counts))
    return gym_spaces.Discrete(actions.counts[0])
