"""softlearning's schedule: a warm-up, then epochs that each end with an evaluation."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from dreamer_tf import registry, seeds
from dreamer_tf.engine.collector import Act
from dreamer_tf.engine.driver import Work, finished
from dreamer_tf.engine.evaluation import Scored
from dreamer_tf.engine.trainer import Environments, Trainer
from dreamer_tf.engine.updates import Batch, run_updates
from dreamer_tf.envs.goals import INFO, Goals, Scores, encoded_info
from dreamer_tf.envs.spec import Spec
from dreamer_tf.envs.steps import Steps, Trajectory
from dreamer_tf.guard.config import GuardContext
from dreamer_tf.guard.recover.recovery import Guard
from dreamer_tf.guard.update.acting import PolicyRunner
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.numerics import runtime
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.replay.bounds import REWARD, OutlierBounds
from dreamer_tf.runs.video import write_video
from softlearning_tf.algorithms.actor_critic import TAU
from softlearning_tf.algorithms.config import XQCConfig
from softlearning_tf.algorithms.hindsight import ACHIEVED, DESIRED, Hindsight, require_goals
from softlearning_tf.algorithms.method import build_algorithm
from softlearning_tf.algorithms.pool import OBSERVATIONS, part_of
from softlearning_tf.algorithms.replay import Transitions
from softlearning_tf.algorithms.sql import SQL
from softlearning_tf.experiments import episodes
from softlearning_tf.experiments.folders import TrialSession
from softlearning_tf.experiments.variant import Variant, flag_name

_MEANS = ("Q_value", "Q_loss", "policy_loss", "alpha_loss")  # Their columns end in "-mean".
# The original's columns. There are no hooks here, so theirs stay 0.
_TIMES = (
    "epoch_before_hook",
    "timestep_before_hook",
    "sample",
    "train",
    "timestep_after_hook",
    "training_paths",
    "evaluation_paths",
    "training_metrics",
    "evaluation_metrics",
    "epoch_after_hook",
)


@dataclasses.dataclass
class Counters:
    """A trial's progress. All its random numbers follow from these counters and the seed.

    Attributes:
        steps: Environment steps since the warm-up.
        samples: Steps tried, the warm-up included.
        paths: Summaries of the episodes that have ended in this epoch.
    """

    epoch: int = 0
    steps: int = 0
    steps_before_epoch: int = 0
    samples: int = 0
    episodes: int = 0
    best_return: float | None = None
    last_return: float | None = None
    paths: list[dict[str, float]] = dataclasses.field(default_factory=list)


class Programs:
    """A variant's algorithm, with its compiled update and policies."""

    def __init__(self, variant: Variant, spec: Spec, xla: bool = False) -> None:
        run = variant.run_params
        runtime.set_precision(run.precision)
        self.agent = agent = build_algorithm(variant.agent, spec)
        mode, eager = run.check_numerics, bool(run.run_eagerly)
        self.learner = Learner(
            agent, run.seed, mode=mode, xla=xla, eager=eager, together=xla and not spec.images
        )
        fused = variant.agent.workload(bool(spec.images)).compiles_policy(run.precision)
        self.sampling, self.deterministic = (
            PolicyRunner(agent.as_policy(deterministic), 1, f"{role} policy", mode, eager, fused)
            for role, deterministic in (("training", False), ("evaluation", True))
        )


class TrialTrainer(Trainer):
    """Trains a variant. It can stop, and be restored, between any two steps.

    Its state holds all but the pool.

    Attributes:
        rows: The results of an epoch that has ended, until they are taken.
        evaluation_paths: The episodes of the last evaluation.
    """

    def __init__(
        self, variant: Variant, spec: Spec, envs: Environments, session: TrialSession, xla: bool
    ) -> None:
        run, folder, warn = variant.run_params, session.folder.path, session.console.warn
        self.variant, self.spec, self.envs, self._session = variant, spec, envs, session
        self.config, self._seed = variant.algorithm_params.config, run.seed
        self.programs = Programs(variant, spec, xla)
        self.learner = self.programs.learner
        options = {"environment_params": {"training": {"kwargs"}, "evaluation": {"kwargs"}}}
        recipe = {
            "agent": registry.TRIALS,
            "variant": variant.model_dump(mode="json", exclude=options),
            "spaces": spec.to_json(),
        }
        places = folder / "incidents", folder / "healthy"
        context = GuardContext(*places, recipe, "softlearning diagnose", warn, flag_name)
        self.guard = Guard(self.learner, run, context)
        super().__init__(registry.TRIALS, {"": self.guard}, envs)

        assert envs.training
        observed, hindsight = envs.training.observation_spaces, None
        if (her := variant.hindsight) and envs.goals:
            advice = "Name it in environment_params.training.kwargs.observation_keys."
            require_goals(observed, advice)
            hindsight = Hindsight(her.type, her.resampling_probability, self._score_goals)
        self.bounds = OutlierBounds(run.outlier_factor, observed, warn)
        size = variant.replay_pool_params.config.max_size
        is_xqc = isinstance(self.config, XQCConfig)
        self._replay = Transitions(
            size, self.bounds, self.config.discount, self.config.n_step, hindsight, is_xqc
        )
        self.pool, self.counters = self._replay.pool, Counters()
        self._collector = episodes.collector_of(
            envs.training,
            self._act,
            lambda: seeds.key(self._seed, "sample", self.counters.samples),
            recover=self.recover,
            keep_info=_for_hindsight if hindsight else episodes.numbers_in,
        )
        self.parts |= {"means": self.means, "bounds": self.bounds, "sampler": self._collector}
        if self._replay.return_scale:
            self.parts["return_scale"] = self._replay.return_scale
        self.rows: list[dict[str, Any]] = []
        self.evaluation_paths: list[Trajectory] = []
        self._times, self._step_counts = dict.fromkeys(_TIMES, 0.0), False

    @property
    def step(self) -> int:
        return self.counters.steps

    @property
    def end(self) -> int:
        return self.config.steps

    @property
    def is_done(self) -> bool:
        """Whether the last epoch has been reported."""
        return self.counters.steps_before_epoch >= self.end

    def state(self) -> dict[str, Any]:
        return super().state() | {
            "counters": dataclasses.asdict(self.counters),
            "spaces": self.spec.to_json(),
            "finds_images": self.variant.run_params.find_images,
        }

    def restore(self, state: Mapping[str, Any], fresh: Collection[str] = ()) -> None:
        self.counters = Counters(**state["counters"])
        super().restore(state, fresh)
        if self.bounds.is_empty and self.pool.size:
            rows = self.pool.since(0)["columns"]
            self.bounds.add({**part_of(rows, OBSERVATIONS), REWARD: rows["reward"]})

    def save(self, cause: Exception | None = None) -> None:
        self._session.save_extra(cause)

    def rewards_of(self, batch: Mapping[str, np.ndarray]) -> np.ndarray:
        return self.config.reward_scale * batch["reward"]

    def collect(self) -> None:
        counters = self.counters
        counters.samples += 1
        self._step_counts = not self._is_warming_up
        with self._timed("sample" if self._step_counts else None):
            self._collector.step()
            for episode in self._collector.ended:
                self._store(episode.steps)
        for episode in self._collector.ended:
            with self._timed("training_paths"):
                summary = episodes.summary_of(episode)
            if self._step_counts:
                counters.paths.append(summary)
            if episode.has_score:
                best = episode.score if counters.best_return is None else counters.best_return
                counters.last_return, counters.best_return = episode.score, max(best, episode.score)

    def due(self) -> Work[None]:
        """Runs the last step's updates, and at the end of an epoch evaluates and reports it."""
        config, counters = self.config, self.counters
        if self._step_counts:
            self._step_counts = False
            if self.pool.size >= max(1, config.min_pool_size):
                with self._timed("train"):
                    self._learn()
            counters.steps += 1
        end = min(counters.steps_before_epoch + config.epoch_length, config.steps)
        if counters.steps >= end and not self._is_warming_up:
            with self._timed("evaluation_paths"):
                yield from self._evaluate()
            self.rows.append(self._row())
            counters.epoch, counters.steps_before_epoch = counters.epoch + 1, counters.steps
            counters.paths, self._times = [], dict.fromkeys(_TIMES, 0.0)

    def rollout(self, act: Act, purpose: str, number: int, has_video: bool = False) -> Work[Scored]:
        """Plays one episode in the evaluation environment."""
        assert self.envs.evaluation
        # With the faults, or a resumed run would repeat an episode that had hung.
        epoch = self.counters.epoch + (self.env_faults << 64)
        key_at = functools.partial(seeds.key, self._seed, purpose, epoch, number)
        bounded = self.bounds.before(act)
        return episodes.rollout(self.envs.evaluation, bounded, key_at, self.recover, has_video)

    @property
    def _is_warming_up(self) -> bool:
        """Whether the pool still needs uniform actions. A restored run may need them again."""
        return self.pool.size < min(self.config.num_warmup_samples, self.pool.max_size)

    def _act(
        self, seen: Mapping[str, np.ndarray], is_first: np.ndarray, key: np.ndarray
    ) -> np.ndarray:
        if self._step_counts:
            return self.programs.sampling(self.bounds.apply(seen), is_first, key)
        return self.spec.actions.random(1, np.random.default_rng(key))

    def _score_goals(self, goals: Goals) -> Scores:
        """Scores goals in the environment's own shapes. The pool holds them flat."""
        assert self.envs.goals
        achieved, desired = (
            rows.reshape(-1, *self.spec.observations[key].shape)
            for key, rows in ((ACHIEVED, goals.achieved), (DESIRED, goals.desired))
        )
        return self.envs.goals.score_goals(Goals(achieved, desired, goals.infos))

    def _store(self, steps: Steps) -> None:
        rewards = steps.reward.astype(np.float32)
        discounts = np.where(steps.is_terminal, 0, steps.discount).astype(np.float32)
        columns = {"action": steps.action[1:], "reward": rewards[1:], "discount": discounts[1:]}
        if self.variant.hindsight:
            columns[INFO] = np.array([info[INFO] for info in steps.info[1:]])
        self._replay.add_episode(steps.observation, columns)
        self.counters.episodes += 1
        self.bounds.add(steps.observation | {REWARD: rewards}, f"episode {self.counters.episodes}")
        self._replay.count_returns(rewards[1:])

    def _learn(self) -> None:
        config, step = self.config, self.counters.steps
        if step % config.train_every_n_steps:
            return
        tau = np.array(0 if step % config.target_update_interval else config.tau, np.float32)

        def draw(number: int) -> Batch:
            draws = seeds.draws(config.batch_size, self._seed, "replay", number)
            batch = self._replay.sample(draws)
            if scale := self._replay.return_scale:
                batch["reward"] /= scale.divisor
            return batch | {TAU: tau} | dict.fromkeys(config.update_flags(number), np.array(True))

        # No checkpoint holds a count of owed updates, so a step's are never interrupted.
        finished(run_updates(self.learner, config.n_train_repeat, draw, self.update))

    def _evaluate(self) -> Work[None]:
        epoch, every = self.counters.epoch, self.config.video_save_frequency
        has_video = every > 0 and (epoch == 0 or (epoch + 1) % every == 0)
        self.evaluation_paths = []
        for number in range(self.config.eval_n_episodes):
            act = self.programs.deterministic
            _, played, frames, rate = yield from self.rollout(act, "evaluation", number, has_video)
            self.evaluation_paths += played
            if frames:
                name = f"videos/evaluation_path_{epoch}_{number}.mp4"
                write_video(self._session.folder.path / name, frames, rate)

    def _row(self) -> dict[str, Any]:
        counters, agent = self.counters, self.programs.agent
        row: dict[str, Any] = {}
        update: dict[str, float | None] = dict.fromkeys(("Q_value", "Q_loss", "policy_loss"))
        if not isinstance(agent, SQL):
            update |= dict.fromkeys(("alpha", "alpha_loss"))
            row["alpha"] = float(agent.temperature.value())
        update |= self.means.take()
        with self._timed("training_metrics"):
            training = episodes.epoch_statistics(counters.paths)
        with self._timed("evaluation_metrics"):
            summaries = list(map(episodes.summary_of, self.evaluation_paths))
            evaluation = episodes.epoch_statistics(summaries)
        return row | {
            "epoch": counters.epoch,
            "timestep": counters.steps - counters.steps_before_epoch,
            "total_timestep": counters.steps,
            "num_train_steps": self.learner.updates,
            "done": counters.steps >= self.config.steps,
            "policy": self._policy_statistics(),
            "evaluation": evaluation,
            "training": training,
            "update": {name + "-mean" * (name in _MEANS): x for name, x in update.items()},
            "times": self._times,
            "sampler": {
                "pool-size": self.pool.size,
                "max-path-return": counters.best_return,
                "last-path-return": counters.last_return,
                "episodes": counters.episodes,
                "total-samples": counters.samples,
            },
            "guard": self.fault_counts() | self.learner.scaling_metrics(),
        }

    def _policy_statistics(self) -> dict[str, float | None]:
        drawn: Any = np.zeros((4, 0))
        if self.pool.size:
            rng = seeds.generator(self._seed, "statistics", self.counters.epoch)
            batch = self.pool.sample(rng.integers(2**62, size=self.config.batch_size))
            seen = self.bounds.apply(part_of(batch, OBSERVATIONS))
            choices = self.programs.agent.policy(tf.nest.map_structure(tf.constant, seen))
            noise = Noise(rng.integers(2**62, size=2))
            drawn = choices.loc, choices.scale, *choices.sample_with_log_prob(noise)
        loc, scale, actions, log_probs = map(np.asarray, drawn)
        return {
            **episodes.statistics("shifts", loc, ("mean", "std", "max", "min")),
            **episodes.statistics("scales", scale, ("mean", "std", "max", "min")),
            **episodes.statistics("entropy", -log_probs, ("mean", "std")),
            **episodes.statistics("actions", actions, ("mean", "std", "min", "max")),
        }

    @contextlib.contextmanager
    def _timed(self, name: str | None) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if name:
            self._times[name] += time.perf_counter() - start


def _for_hindsight(info: Mapping[str, Any]) -> dict[str, Any]:
    return episodes.numbers_in(info) | {INFO: encoded_info(info)}
