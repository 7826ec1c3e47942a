"""The online schedule: a prefill, then evaluation and collection, with updates as they fall due."""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np

from dreamer_tf import events, seeds
from dreamer_tf.engine.collector import Act, ArenaCollector
from dreamer_tf.engine.driver import Work
from dreamer_tf.engine.loop.experience import Mixture
from dreamer_tf.engine.loop.trainer import AgentTrainer, stored_observations
from dreamer_tf.engine.updates import Batches
from dreamer_tf.envs.spec import MASK
from dreamer_tf.envs.steps import Steps, Trajectory
from dreamer_tf.envs.tasks import DEFAULT_TIME_LIMIT
from dreamer_tf.guard.update.acting import PolicyRunner
from dreamer_tf.replay.episode_files import EpisodeFiles, episode_of, field
from dreamer_tf.replay.episodes import EpisodeCache
from dreamer_tf.runs import checkpoints, storage


class Collected(NamedTuple):
    """The results of one step of the training environments.

    Attributes:
        steps, state: For `Replay.add`.
        open_actions: The number of actions in the episodes that are under way.
        timings: Further metrics of an episode that has ended.
    """

    steps: list[Steps]
    state: Any
    ended: list[Trajectory]
    open_actions: int
    timings: dict[str, float]


class OnlineTrainer(AgentTrainer):
    """Learns from the episodes that it collects, and perhaps from a dataset.

    There are two counts of steps. Stored steps are those of finished episodes: they decide when to
    evaluate and stop. The live `step` includes open episodes, and drives updates and exploration.
    """

    _is_prefilled = _is_announced = False

    @property
    def is_done(self) -> bool:
        is_over = self._stored_steps >= self.config.steps
        return self._is_prefilled and (is_over or self.config.is_reached_by(self._last_score))

    def collect(self) -> None:
        if self._policy:
            self.means.add(self.method.explore(self.step))
        self._absorb(self._collected(self._collector.step()))

    def due(self) -> Work[None]:
        """Ends the prefill, updates and evaluates. A run ends with an evaluation and a save."""
        if not self._is_prefilled:
            if self._stored_steps < self._least_steps:
                return
            self._end_prefill()
        if self.is_done:
            if self.evaluated != [self._stored_steps, self.learner.updates]:
                yield from self._learn_and_evaluate()
            return
        if self._evaluations.is_due(self._stored_steps):
            yield from self._learn_and_evaluate()
            self._is_announced = False
            if self.is_done:
                return
        if not self._is_announced:
            self.console.say("Start collection.")
            self._is_announced = True
        yield from self._catch_up()

    def save(self, cause: Exception | None = None) -> None:
        """Saves. During the prefill that is only the episodes, and the fault count for seeds."""
        self.store.files.flush()
        if self._is_prefilled:
            super().save(cause)
        elif self.env_faults:
            self.checkpoints.directory.mkdir(exist_ok=True)
            checkpoints.write(self.checkpoints.prefill, {"env_faults": self.env_faults})

    @property
    def _dropped(self) -> int:
        return self._counted["dropped_steps"]

    @property
    def _stored_steps(self) -> int:
        return self._dropped + self.store.transitions * self.config.action_repeat

    @property
    def _least_steps(self) -> int:
        prefill = 0 if self.dataset else max(self.config.prefill, self.config.LEAST_PREFILL)
        return self._dropped + prefill

    def _open_replay(self) -> Batches:
        config = self.config
        self._data: EpisodeCache | None = None
        if self.dataset:  # Whatever its share of a batch, both kinds of episode need some memory.
            self._fit_bounds_to(self.dataset)
            share = min(max(config.dataset_share, 0.1), 0.9)
            self._data = self.budget.cache_of(self.dataset, share)
        self.store = self.budget.store_of(self._episode_files())
        if not self.checkpoints.paths():  # Otherwise the newest one has counted most episodes.
            self._count_stored_episodes()
        self._replay = self.method.replay(self.store, self._score_goals)
        self.parts |= {
            "schedule": self.method.schedule,
            "evaluations": self._evaluations,
            "log_lines": self._log_lines,
            "store": self.store,
            "replay": self._replay,
        }
        if not self._data:
            return self._replay
        recorded = self.method.recorded(self._data, self._score_goals)
        self.parts |= {"dataset": self._data, "dataset_replay": recorded}
        return Mixture(self._replay, recorded, config.batch_size, config.dataset_share)

    def _episode_files(self) -> EpisodeFiles:
        folder = self.session.folder
        files = EpisodeFiles(folder.episodes, folder.episode_index, self.console.warn)
        stored = stored_observations(self._pool, self.spaces).items()
        files.require({field(key): x.prepared_shape for key, x in stored}, self.spaces.actions.size)
        return files

    def _count_stored_episodes(self) -> None:
        """Adds to the bounds the episodes that they have not seen, as after a kill."""
        files = self.store.files
        for entry in files.entries[self._counted["episodes"] :]:
            self.bounds.add(files.read(entry, self._bounded_keys) or {})
        self._counted["episodes"] = len(files.entries)

    def _begin(self) -> None:
        pool, config = self._pool, self.config
        self.session.opened(self.store.files)
        self.method.schedule.end, self._is_prefilled = config.steps, False
        self._count_stored_episodes()
        with contextlib.suppress(FileNotFoundError, storage.DamagedFile):
            faults = checkpoints.read(self.checkpoints.prefill)["env_faults"]
            self.earlier_env_faults = max(self.earlier_env_faults, faults)
        self._allow_for_missing_episodes()
        self.step = self._stored_steps  # Episodes that were open at the last stop start again.
        prefilled = self._dropped + config.prefill_steps
        if not (self._is_introduced or self.dataset):
            self.console.say(f"Prefill dataset with {max(0, prefilled - self.step)} steps.")
        self.console.start_progress(self.step, prefilled)
        self._policy: PolicyRunner | None = None  # None while actions are random.
        if (self.has_loaded_weights or self.learner.updates) and self.step < self._least_steps:
            self.guard.start()
            self._policy = self._training_runner()

        def act_at_random(seen: Any, is_first: np.ndarray, key: np.ndarray) -> np.ndarray:
            return pool.actions.random(len(is_first), np.random.default_rng(key), seen.get(MASK))

        seed = seeds.integer(config.seed, "prefill")
        self._collector = self._training_collector(self._policy or act_at_random, seed)

    def _training_runner(self) -> PolicyRunner:
        return self._runner(self.method.training_policy, self._pool)

    def _training_collector(self, act: Act, seed: int) -> ArenaCollector:
        return self._collector_of(self._pool, act, seed, lambda _: (self.step,))

    def _collected(self, steps: Steps | None) -> Collected:
        collector, state = self._collector, self._policy and self._policy.state
        rows = list(filter(None, (collector.began, steps)))
        return Collected(rows, state, collector.ended, collector.open_actions, {})

    def _absorb(self, collected: Collected) -> None:
        """Stores and logs the results of one step."""
        stored, told = [], []
        for steps in collected.steps:
            self._replay.add(steps, collected.state)
        for trajectory in collected.ended:
            name = self.store.add(episode := episode_of(trajectory.steps))
            stored.append((trajectory.id, name, episode))
            with self._updating:
                self.bounds.add({k: episode[k] for k in self._bounded_keys}, f"the episode {name}")
                self._counted["episodes"] += 1
            kind = "cut" if trajectory.is_cut else "train"
            info = trajectory.info | collected.timings
            self._logger.episode(kind, trajectory, info, self._stored_steps, self.store.count)
            if trajectory.has_score:
                told.append(
                    events.Episode(self._stored_steps, trajectory.score, trajectory.length, info)
                )
        for each in stored:  # Once the bounds have seen them all.
            self._replay.add_episode(*each)
        self.step = self._stored_steps + collected.open_actions * self.config.action_repeat
        for event in told:
            self._callbacks.tell(event)

    def _allow_for_missing_episodes(self) -> None:
        """Rewinds the schedule if episodes were removed. Otherwise updates would pause."""
        config, stored = self.config, self._stored_steps
        limit = self._pool.metadata["time_limit"] or DEFAULT_TIME_LIMIT
        in_open_episodes = config.envs * (limit + config.action_repeat)
        if self.step > stored + in_open_episodes:
            self.console.warn(
                f"The checkpoint is from step {self.step}, but the episodes hold {stored} steps. "
                f"The step count continues from {stored}."
            )
            for counter in (self.method.schedule, self._evaluations, self._log_lines):
                counter.rewind(max(stored, config.prefill_steps))

    def _end_prefill(self) -> None:
        self.step = self._stored_steps
        if not self.method.schedule.has_rounds:  # The steps of lost episodes count again.
            self._log_lines.rewind(self.step)
        self._start_learning(self._data or self.store)
        self._policy, self._is_prefilled = self._training_runner(), True
        self._collector = self._training_collector(self._policy, self.config.seed)

    def _learn_and_evaluate(self) -> Work[None]:
        if self.envs.evaluation:
            self.console.say("Start evaluation.")
        yield from self._learn()
        yield from self._evaluate(self._stored_steps, self.store.count)

    def _catch_up(self) -> Work[None]:
        """Runs the updates that must be done before collecting goes on."""
        return self._learn()

    def _learn(self, most: float = math.inf) -> Work[None]:
        """Runs the updates that are due."""
        schedule = self.method.schedule
        schedule.advance(self.step)
        if (count := int(min(schedule.owed, most))) <= 0:
            return
        yield f"{count} updates to go"
        if schedule.has_rounds:
            self.console.say(f"Training for {count} steps.")
        batch = yield from self._run_updates(count)
        if self._log_lines.take(self.step):
            self._log(batch)

    def _count_updates(self, count: int) -> None:
        self.method.schedule.owed -= count

    def _updates_left(self) -> int:
        schedule = self.method.schedule
        return schedule.owed + schedule.updates_in(max(0, self.config.steps - self.step))
