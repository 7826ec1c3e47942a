"""The schedule of the SAC family: a warm-up, then epochs that each end with an evaluation."""

import contextlib
import dataclasses
import functools
import pathlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from dreamer_tf import seeds
from dreamer_tf.engine.collector import Act
from dreamer_tf.engine.driver import Work
from dreamer_tf.engine.status import Overview
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.guard.recover.recovery import Guard
from dreamer_tf.guard.update.program import Refused
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.replay.bounds import REWARD, OutlierBounds
from dreamer_tf.runs.checkpoints import Stateful, restore_parts
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.metrics import Means
from dreamer_tf.runs.video import write_video
from softlearning_tf.algorithms.actor_critic import part_of
from softlearning_tf.algorithms.agents import Agent
from softlearning_tf.algorithms.config import VALUE_BOUND, Variant, XQCConfig
from softlearning_tf.algorithms.hindsight import Hindsight, require_goals
from softlearning_tf.algorithms.pool import OBSERVATIONS, ReplayPool
from softlearning_tf.algorithms.return_scale import ReturnScale
from softlearning_tf.algorithms.sql import SQL
from softlearning_tf.algorithms.transitions import Transitions
from softlearning_tf.experiments import sampler, summaries

_BATCH_NAMES = {"action": "actions", "reward": "rewards", "is_terminal": "terminals"}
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
    """Where a run stands. All its random numbers follow from these.

    Attributes:
        steps: Since the warm-up.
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
    paths: list[summaries.Summary] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Trainer:
    """The driver's `Trainer`. It can stop, and be restored, between any two steps.

    Attributes:
        save: Writes an extra checkpoint.
        goals: Says what other goals would have paid, for hindsight.
        rows: The results of an epoch that has ended, until they are taken.
        evaluation_paths: Those of the last epoch.
    """

    variant: Variant
    agent: Agent
    guard: Guard
    training: EnvironmentPool
    evaluation: EnvironmentPool | None
    videos: pathlib.Path
    console: Console
    save: Callable[[Exception | None], None]
    goals: EnvironmentPool | None = None

    def __post_init__(self) -> None:
        self.config, self._seed = self.variant.algorithm_params.config, self.variant.run_params.seed
        self.pool = ReplayPool(self.variant.replay_pool_params.config.max_size)
        factor, hindsight = self.variant.run_params.outlier_factor, None
        self.bounds = OutlierBounds(factor, self.training.observation_spaces, self.console.warn)
        if (her := self.variant.hindsight) and self.goals:
            advice = "Name it in environment_params.training.kwargs.observation_keys."
            require_goals(self.training.observation_spaces, advice)
            hindsight = Hindsight(
                self.pool, her.type, her.resampling_probability, self.goals.score_goals
            )
        self._transitions = Transitions(
            self.pool, self.bounds, self.config.discount, self.config.n_step, hindsight
        )
        self.counters = Counters()
        self.rows: list[dict[str, Any]] = []
        self.evaluation_paths: list[sampler.Episode] = []
        self._means = Means()
        self._times = dict.fromkeys(_TIMES, 0.0)
        self._earlier_env_faults, self._step_counts = 0, False
        self._collector = sampler.collector_of(
            self.training,
            self._act,
            lambda: seeds.key(self._seed, "sample", self.counters.samples),
            self._recover,
            keeps_info=bool(hindsight),
        )
        self._parts: dict[str, Stateful] = {
            "learner": self.agent.learner,
            "guard": self.guard,
            "means": self._means,
            "bounds": self.bounds,
            "sampler": self._collector,
        }
        self._return_scale = None
        if isinstance(self.config, XQCConfig):
            self._return_scale = ReturnScale(self.config.discount, VALUE_BOUND)
            self._parts["return_scale"] = self._return_scale

    @property
    def step(self) -> int:
        return self.counters.steps

    @property
    def is_done(self) -> bool:
        """Whether the last epoch has been reported."""
        return self.counters.steps_before_epoch >= self.config.steps

    def state(self) -> dict[str, Any]:
        """All but the pool."""
        counters = dataclasses.asdict(self.counters) | {"env_faults": self._env_faults}
        return {"counters": counters, **{name: part.state() for name, part in self._parts.items()}}

    def restore(self, state: Mapping[str, Any]) -> None:
        counters = dict(state["counters"])
        self._earlier_env_faults, self.counters = counters.pop("env_faults"), Counters(**counters)
        restore_parts(self._parts, state)
        if self.bounds.is_empty and self.pool.size:
            rows = self.pool.since(0)["columns"]
            self.bounds.add({**part_of(rows, OBSERVATIONS), REWARD: rows["reward"]})

    def collect(self) -> None:
        counters = self.counters
        counters.samples += 1
        self._step_counts = not self._is_warming_up
        with self._timed("sample" if self._step_counts else None):
            self._collector.step()
            for episode in self._collector.ended:
                observations, transitions = sampler.arrays_of(episode)
                self._transitions.add_episode(observations, transitions)
                rewards = np.append(np.float32(0), transitions["reward"])  # As rows are numbered.
                counters.episodes += 1
                self.bounds.add(observations | {REWARD: rewards}, f"episode {counters.episodes}")
                if self._return_scale:
                    self._return_scale.add_episode(self.bounds.bounded(REWARD, rewards[1:]))
        for episode in self._collector.ended:
            with self._timed("training_paths"):
                summary = summaries.of_path(episode)
            if self._step_counts:
                counters.paths.append(summary)
            if (score := summary.get("reward")) is not None:
                best = score if counters.best_return is None else counters.best_return
                counters.last_return, counters.best_return = score, max(best, score)

    def due(self) -> Work[None]:
        """The updates of the last step, and at the end of an epoch its evaluation and its row."""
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

    def overview(self, is_final: bool) -> Overview:
        pools = self.training, self.evaluation
        return Overview.of_pools(
            self.config.steps, {"": self.guard}, pools, self._env_faults, is_final
        )

    def rollout(
        self, act: Act, purpose: str, number: int, frames: list[np.ndarray] | None = None
    ) -> Work[sampler.Episode]:
        """One episode in the evaluation environment."""
        assert self.evaluation
        # With the faults, or a resumed run would repeat an episode that had hung.
        epoch = self.counters.epoch + (self._env_faults << 64)
        key_at = functools.partial(seeds.key, self._seed, purpose, epoch, number)
        return sampler.rollout(
            self.evaluation, self.bounds.before(act), key_at, self._recover, frames
        )

    @property
    def _is_warming_up(self) -> bool:
        """Actions are uniform until the pool is full enough. A restored run may need them again."""
        return self.pool.size < min(self.config.num_warmup_samples, self.pool.max_size)

    @property
    def _env_faults(self) -> int:
        pools = filter(None, (self.training, self.evaluation))
        return self._earlier_env_faults + sum(pool.faults for pool in pools)

    def _act(
        self, seen: Mapping[str, np.ndarray], is_first: np.ndarray, key: np.ndarray
    ) -> np.ndarray:
        if self._step_counts:
            return self.agent.sampling(self.bounds.apply(seen), is_first, key)
        return self.training.actions.random(1, np.random.default_rng(key))

    def _recover(self, refused: Refused) -> None:
        self.guard.recover(refused, self.counters.steps)

    def _learn(self) -> None:
        config, step = self.config, self.counters.steps
        if step % config.train_every_n_steps:
            return
        tau = np.array(0 if step % config.target_update_interval else config.tau, np.float32)

        def draw(number: int) -> dict[str, np.ndarray]:
            draws = seeds.draws(config.batch_size, self._seed, "replay", number)
            rows = self._transitions.sample(draws)
            batch = {_BATCH_NAMES.get(key, key): x for key, x in rows.items()} | {"tau": tau}
            if self._return_scale:
                batch["rewards"] /= self._return_scale.divisor
            return batch | dict.fromkeys(config.marks_of(number), np.array(True))

        learner = self.agent.learner
        end = learner.updates + config.n_train_repeat
        while numbers := range(learner.updates, end)[: learner.most_together]:
            batches = [draw(number) for number in numbers]
            rewards = [config.reward_scale * batch["rewards"] for batch in batches]
            for metrics in self.guard.update_all(batches, step, rewards):
                self._means.add(metrics)

    def _evaluate(self) -> Work[None]:
        epoch, every = self.counters.epoch, self.config.video_save_frequency
        filmed = every > 0 and (epoch == 0 or (epoch + 1) % every == 0)
        self.evaluation_paths = []
        for number in range(self.config.eval_n_episodes):
            frames: list[np.ndarray] | None = [] if filmed else None
            path = yield from self.rollout(self.agent.deterministic, "evaluation", number, frames)
            self.evaluation_paths.append(path)
            if frames and self.evaluation:
                name = f"evaluation_path_{epoch}_{number}.mp4"
                write_video(self.videos / name, frames, self.evaluation.metadata.get("render_fps"))

    def _row(self) -> dict[str, Any]:
        counters, algorithm = self.counters, self.agent.algorithm
        names = ["Q_value-mean", "Q_loss-mean", "policy_loss-mean"]
        row: dict[str, Any] = {}
        if not isinstance(algorithm, SQL):
            names += ["alpha", "alpha_loss-mean"]
            row["alpha"] = float(algorithm.temperature.value())
        with self._timed("training_metrics"):
            training = summaries.of_paths(counters.paths)
        with self._timed("evaluation_metrics"):
            evaluation = summaries.of_paths([summaries.of_path(p) for p in self.evaluation_paths])
        return row | {
            "epoch": counters.epoch,
            "timestep": counters.steps - counters.steps_before_epoch,
            "total_timestep": counters.steps,
            "num_train_steps": self.agent.learner.updates,
            "done": counters.steps >= self.config.steps,
            "policy": self._policy_statistics(),
            "evaluation": evaluation,
            "training": training,
            "update": dict.fromkeys(names) | self._means.take(),
            "times": self._times,
            "sampler": {
                "pool-size": self.pool.size,
                "max-path-return": counters.best_return,
                "last-path-return": counters.last_return,
                "episodes": counters.episodes,
                "total-samples": counters.samples,
            },
            "guard": {
                **self.guard.counts(),
                "env_faults": self._env_faults,
                **self.agent.learner.scaling_metrics(),
            },
        }

    def _policy_statistics(self) -> dict[str, float | None]:
        if not self.pool.size:
            return summaries.of_policy(*np.zeros((4, 0)))
        rng = seeds.generator(self._seed, "statistics", self.counters.epoch)
        batch = self.pool.sample(rng.integers(2**62, size=self.config.batch_size))
        batch = self.bounds.apply(batch, OBSERVATIONS)
        choices = self.agent.networks.policy(
            tf.nest.map_structure(tf.constant, part_of(batch, OBSERVATIONS))
        )
        drawn = choices.sample_with_log_prob(Noise(rng.integers(2**62, size=2)))
        return summaries.of_policy(*(t.numpy() for t in (choices.loc, choices.scale, *drawn)))

    @contextlib.contextmanager
    def _timed(self, name: str | None) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if name:
            self._times[name] += time.perf_counter() - start
