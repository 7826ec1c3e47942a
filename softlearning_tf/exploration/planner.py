"""Fits a new ensemble, and trains a new agent inside it. Both reuse their variables and graphs."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dreamer_tf import seeds
from dreamer_tf.deploy.serving import Deterministic
from dreamer_tf.engine.driver import Work
from dreamer_tf.engine.updates import run_updates
from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.config import GuardContext
from dreamer_tf.guard.recover.recovery import Guard
from dreamer_tf.guard.update.acting import PolicyRunner
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.guard.update.program import Compiled, Refused
from dreamer_tf.guard.update.watched import weights_of
from dreamer_tf.replay.bounds import OutlierBounds
from softlearning_tf.exploration import objectives
from softlearning_tf.exploration.buffer import STATE, Arrays, Buffer, epoch
from softlearning_tf.exploration.config import AGENT, MaxConfig, flag_name
from softlearning_tf.exploration.ensemble import EnsembleDynamics
from softlearning_tf.exploration.imagination import DeviceReplay, Imagination, ReplayRows
from softlearning_tf.exploration.objectives import Objective
from softlearning_tf.exploration.sac import SAC

_CHUNK = 1024  # Real transitions that are scored together.
_FREE_UPDATES = 100  # On real steps: the original's number, too few for errors to compound.
_NO_REWARDS = np.zeros(1)


class Plan(NamedTuple):
    """A plan's imagined episodes: each one's return, and the share of rollouts that were cut."""

    returns: list[float]
    ended_early: float


class _PlanSettings(NamedTuple):
    horizon: int
    episodes: int
    alpha: float
    reactive_updates: int


class Planner:
    """Holds one ensemble and one agent, in the current Keras precision.

    Args:
        capacity: The most transitions in a buffer.
        log: Gets a line of detail, and the verbosity that it needs.

    Attributes:
        step: The run's step, for the guard's reports.
        bounds: Outlier bounds for real states and their changes, which the trainer sets and fills.
    """

    def __init__(
        self,
        config: MaxConfig,
        spec: Spec,
        capacity: int,
        incidents: Path,
        log: Callable[[str, int], None] = lambda line, verbosity: None,
        warn: Callable[[str], None] = print,
        xla: bool = False,
    ) -> None:
        self._config, self._log, self.step = config, log, 0
        self.bounds = OutlierBounds(0)
        self.dynamics = EnsembleDynamics(config, spec)
        self.agent = SAC(config, self.dynamics.normalizer, spec)
        self.tasks, self.novelty = objectives.tasks(config.env_name), objectives.novelty(config)
        utility = objectives.utility(config, self.dynamics.normalizer)
        self.exploring = self.novelty if config.benchmark_utility else utility
        self.imagination = Imagination(self.dynamics, self.agent, xla)
        mode = config.check_numerics
        recipe = {"agent": AGENT, "settings": config.stored(), "spaces": spec.to_json()}

        def guard(part: str, agent: EnsembleDynamics | SAC) -> Guard:
            own = recipe | {"part": part}
            context = GuardContext(incidents, None, own, "softlearning diagnose", warn, flag_name)
            return Guard(Learner(agent, 0, mode=mode, xla=xla), config, context)

        self.guards = {"model": guard("model", self.dynamics), "agent": guard("agent", self.agent)}
        self.policy = PolicyRunner(Deterministic(self.agent.as_policy()), 1, mode=mode)
        plans = map(self._settings_for, [self.exploring, *self.tasks])
        rows = capacity + config.policy_actors * max(s.horizon * s.episodes for s in plans)
        rows = min(rows, config.policy_replay_size)
        self.replay = DeviceReplay(rows, spec, config.policy_batch_size)
        self._value = Compiled(lambda x: self.agent.value(self.agent.normalizer.apply("states", x)))
        self._weights = weights_of([*self.dynamics.modules, *self.agent.modules])

    def fit(self, buffer: Buffer, epochs: int, seed: int) -> Work[float]:
        """Trains a new ensemble. Returns the mean loss of its last epoch."""
        buffer = buffer.bounded(self.bounds)
        config, guard, transitions = self._config, self.guards["model"], buffer.transitions()
        results: list[dict[str, Any]] = []  # Of the epoch's updates. A refused one has no metrics.

        def update(batches: Sequence[Arrays]) -> list[dict[str, Any]]:
            results.extend(tried := guard.update_all(batches, self.step, [_NO_REWARDS]))
            return tried

        def loss() -> float:
            losses = [float(metrics["loss"]) for metrics in results if metrics]
            return statistics.fmean(losses or [np.nan])

        def work() -> Iterator[str]:
            number, learner, sizes = 0, guard.learner, (config.ensemble_size, config.batch_size)
            while number < epochs or not results[-1]:  # One that ends on a fault is not finished.
                number, rng = number + 1, seeds.generator(seed, "epoch", learner.updates)
                results.clear()
                count, draw = epoch(transitions, *sizes, rng, first=learner.updates)
                activity = f"fitting, epoch {number} of {epochs}"
                yield from (activity for _ in run_updates(learner, count, draw, update))
                yield activity
                self._log(f"epoch {number}: loss {loss():.3f}", 2)

        weights = self.dynamics.new_weights(buffer, seeds.generator(seed, "weights"))
        yield from self._train(guard, seed, weights, work)
        return loss()

    def plan(
        self, objective: Objective, buffer: Buffer, start: np.ndarray, seed: int
    ) -> Work[Plan]:
        """Trains a new agent to maximise `objective`, in rollouts from the real state `start`."""
        buffer = buffer.bounded(self.bounds)
        config, guard, settings = self._config, self.guards["agent"], self._settings_for(objective)
        returns: list[float] = []
        cuts: list[float] = []
        best: Arrays = {}

        def work() -> Iterator[str]:
            del returns[:], cuts[:]
            largest = self._replace_replay(real)
            self.replay.alpha.assign(settings.alpha)
            if config.buffer_reuse:
                free = min(settings.reactive_updates, _FREE_UPDATES)
                yield from self._learn(free, largest, "real steps")
                if more := settings.reactive_updates - free:
                    self._replace_replay(_ending_with_the_data(real, buffer))
                    yield from self._learn(more, largest, "real steps", in_sample=True)
                    self._replace_replay(real)
            if objective is self.exploring:  # Only a task's plan goes on with the real steps.
                self.replay.clear()
            for number in range(settings.episodes):
                uniform = number < config.policy_warm_up_episodes
                key = seeds.key(seed, "imagination", number, guard.learner.updates)
                scored, cut = self._imagine(objective, settings.horizon, start, uniform, key)
                largest, rewards = self._remember(scored), np.mean(scored.rewards, axis=1)
                returns.append(float(rewards.sum()))
                cuts.append(cut)
                for t, reward in enumerate(rewards, start=1):
                    self._log(f"imagined step {t}: mean reward {reward:.4g}", 3)
                outcome = f"return {rewards.sum():.4g}, {cut:.0%} ended early"
                self._log(f"imagined episode {number + 1}: {outcome}", 1)
                updates = 0 if uniform else config.policy_active_updates * settings.horizon
                activity = f"episode {number + 1}/{settings.episodes}"
                yield from self._learn(updates, largest, activity)
                if config.use_best_policy and returns[-1] == max(returns):
                    best.update(self.weights("policy", "value"))

        self.imagination.stay_near(buffer)
        real = list(self._scored(objective, buffer)) if config.buffer_reuse else []
        if not all(np.isfinite(scored.rewards).all() for scored in real):
            # The steps are finite, so the ensemble is at fault, and its guard can answer that.
            yield from self.fit(buffer, config.exploring_model_epochs, seed)
            real = list(self._scored(objective, buffer))
        weights = self.agent.new_weights(seeds.generator(seed, "weights"))
        yield from self._train(guard, seed, weights, work)
        self.load_weights(best)
        return Plan(returns, statistics.fmean(cuts or [0]))

    def act(self, state: np.ndarray) -> np.ndarray | None:
        """Returns the agent's action, or None if the guard has refused it."""
        try:
            seen = self.bounds.apply({STATE: state[None]})
            return self.policy(seen, np.ones(1, bool), np.zeros(2, np.int64))[0]
        except Refused as refused:
            self.guards["agent"].recover(refused, self.step)
            return None

    def value(self, state: np.ndarray) -> float:
        return self._value(self.bounds.bounded(STATE, state[None]))[0].numpy().item()

    def novelty_of(self, state: np.ndarray, action: np.ndarray, following: np.ndarray) -> float:
        state, following = (self.bounds.bounded(STATE, x) for x in (state, following))
        rows = (x[None] for x in (state, action, following))
        return float(self.imagination.score(self.novelty, *rows, np.ones(1, bool)).rows[0, -2])

    def weights(self, *modules: str) -> Arrays:
        """Returns the weights of the named modules, or else of all."""
        chosen = (n for n in self._weights if not modules or n.partition("/")[0] in modules)
        return {name: self._weights[name].numpy() for name in chosen}

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        for name, values in weights.items():
            self._weights[name].assign(values)

    def _settings_for(self, objective: Objective) -> _PlanSettings:
        c = self._config
        if objective is self.exploring:
            episodes = c.policy_explore_episodes if c.exploration_mode == "active" else 0
            horizon, alpha = c.policy_explore_horizon, c.policy_explore_alpha
            return _PlanSettings(horizon, episodes, alpha, c.policy_reactive_updates)
        horizon, alpha = c.policy_exploit_horizon, c.policy_exploit_alpha
        return _PlanSettings(horizon, c.policy_exploit_episodes, alpha, c.task_reactive_updates)

    def _train(
        self, guard: Guard, seed: int, weights: Arrays, work: Callable[[], Iterator[str]]
    ) -> Work[None]:
        """Does `work` on new `weights`. A rollback returns to them, so the work begins again."""
        guard.restart(seed, weights)
        while True:
            rollbacks = guard.rollbacks
            for activity in work():
                yield activity
                if guard.rollbacks != rollbacks:
                    break
            else:
                return

    def _learn(
        self, updates: int, largest_reward: float, activity: str, in_sample: bool = False
    ) -> Iterator[str]:
        self.replay.in_sample.assign(in_sample)
        for done in range(0, max(updates, 1), most := self.replay.most_updates):
            if self.replay.added:
                count, rewards = min(most, updates - done), np.array([largest_reward])
                self.guards["agent"].repeat(self.replay, count, self.step, rewards)
            yield f"planning, {activity}"

    def _scored(self, objective: Objective, buffer: Buffer) -> Iterator[ReplayRows]:
        """Yields the real transitions with their rewards, in chunks of one size."""
        states, actions, deltas = buffer.transitions().values()
        for start in range(0, buffer.size, _CHUNK):
            rows = np.arange(start, start + _CHUNK)
            real = (x.take(rows, axis=0, mode="clip") for x in (states, actions, states + deltas))
            yield self.imagination.score(objective, *real, rows < buffer.size)

    def _imagine(self, *arguments: Any) -> tuple[ReplayRows, float]:
        try:
            return self.imagination.episode(*arguments)
        except Refused as refused:
            self.guards["model"].recover(refused, self.step)  # It has advice, so this raises.
            raise

    def _remember(self, scored: ReplayRows) -> float:
        """Adds the rows to the replay, and returns the largest magnitude of their rewards."""
        self.replay.add(scored.rows, scored.valid)
        largest = float(tf.reduce_max(tf.abs(scored.rewards)))
        self.replay.largest_reward.assign(max(float(self.replay.largest_reward), largest))
        return largest

    def _replace_replay(self, chunks: Iterable[ReplayRows]) -> float:
        self.replay.clear()
        return max(map(self._remember, chunks), default=0.0)


def _ending_with_the_data(real: Iterable[ReplayRows], buffer: Buffer) -> Iterator[ReplayRows]:
    """Makes each step terminal that no other continues, since nothing corrects the value there."""
    loose = buffer.loose_ends()
    for number, scored in enumerate(real):
        rows = np.array(scored.rows)
        rows[loose.take(number * _CHUNK + np.arange(_CHUNK), mode="clip"), -1] = 1
        yield scored._replace(rows=tf.constant(rows))
