"""The loop of SAC and SQL: a warm-up, then epochs of steps and updates, each with an evaluation."""

import contextlib
import dataclasses
import itertools
import pathlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from dreamer_tf import seeds
from dreamer_tf.guard.program import Refused
from dreamer_tf.guard.recovery import Guard
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.metrics import Means
from dreamer_tf.runs.video import write_video
from softlearning_tf.algorithms import summaries
from softlearning_tf.algorithms.actor_critic import part_of
from softlearning_tf.algorithms.agents import Agent
from softlearning_tf.algorithms.config import Variant
from softlearning_tf.algorithms.sac import SAC
from softlearning_tf.algorithms.sampler import Act, Path, Sampler
from softlearning_tf.parts.pool import OBSERVATIONS, ReplayPool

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
    env_faults: int = 0
    paths: list[summaries.Summary] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Trainer:
    """It can stop, and be restored, between any two steps.

    Attributes:
        check_stop: Raises `Interrupted` if a signal has asked the run to stop.
        evaluation_paths: Those of the last epoch.
    """

    variant: Variant
    agent: Agent
    guard: Guard
    training: Sampler
    evaluation: Sampler | None
    videos: pathlib.Path
    console: Console
    check_stop: Callable[[], None]

    def __post_init__(self) -> None:
        self.config, self._seed = self.variant.algorithm_params.config, self.variant.run_params.seed
        self.pool = ReplayPool(self.variant.replay_pool_params.config.max_size)
        self.counters = Counters()
        self.evaluation_paths: list[Path] = []
        self._means = Means()
        self._times = dict.fromkeys(_TIMES, 0.0)

    @property
    def is_done(self) -> bool:
        """Whether the last epoch has been reported."""
        return self.counters.steps_before_epoch >= self.config.steps

    def state(self) -> dict[str, Any]:
        """All but the pool."""
        return {
            "counters": dataclasses.asdict(self.counters),
            **{name: part.state() for name, part in self._parts().items()},
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.counters = Counters(**state["counters"])
        for name, part in self._parts().items():
            part.restore(state[name])

    def run_epoch(self) -> dict[str, Any]:
        """Returns the epoch's row of results."""
        config, counters = self.config, self.counters
        self._warm_up()
        end = min(counters.steps_before_epoch + config.epoch_length, config.steps)
        while counters.steps < end:
            self.check_stop()
            with self._timed("sample"):
                path = self._sample(self.agent.sampling)
            if path:
                with self._timed("training_paths"):
                    counters.paths.append(summaries.of_path(path))
            if self.pool.size >= max(1, config.min_pool_size):
                with self._timed("train"):
                    self._learn()
            counters.steps += 1
            self.console.progress(counters.steps, f"epoch {counters.epoch}")
        with self._timed("evaluation_paths"):
            self._evaluate()
        row = self._row()
        counters.epoch, counters.steps_before_epoch = counters.epoch + 1, counters.steps
        counters.paths, self._times = [], dict.fromkeys(_TIMES, 0.0)
        return row

    def rollout(
        self, act: Act, purpose: str, number: int, filmed: bool = False
    ) -> tuple[Path, list[np.ndarray]]:
        """One episode in the evaluation environment, with its frames if it is `filmed`.

        Only an evaluation can be stopped. Anything after it would lose the epoch's row.
        """

        def keys() -> Iterator[np.ndarray]:
            for t in itertools.count():
                if purpose == "evaluation":
                    self.check_stop()
                yield seeds.key(self._seed, purpose, self.counters.epoch, number, t)

        assert self.evaluation
        stream = keys()
        while True:
            with self._guarded(self.evaluation):
                return self.evaluation.rollout(act, stream, filmed)

    def _parts(self) -> dict[str, Any]:
        learner = self.agent.learner
        return {
            "learner": learner,
            "guard": self.guard,
            "means": self._means,
            "sampler": self.training,
        }

    def _warm_up(self) -> None:
        """Uniform actions, until the pool is full enough. A restored run may need them again."""
        actions, wanted = self.training.env.actions, self.config.num_warmup_samples
        while self.pool.size < min(wanted, self.pool.max_size):
            self.check_stop()
            self._sample(lambda _, __, key: actions.random(1, np.random.default_rng(key)))
            self.console.progress(self.counters.steps, f"warm-up {self.pool.size}/{wanted}")

    def _sample(self, act: Act) -> Path | None:
        counters = self.counters
        counters.samples += 1
        path = None
        with self._guarded(self.training):
            path = self.training.step(act, seeds.key(self._seed, "sample", counters.samples))
        if path:
            self.pool.add_episode(*path.arrays())
            counters.episodes += 1
            if np.isfinite(score := float(np.sum(path.rewards))):
                best = counters.best_return
                counters.last_return, counters.best_return = (
                    score,
                    score if best is None else max(best, score),
                )
        return path

    @contextlib.contextmanager
    def _guarded(self, sampler: Sampler) -> Iterator[None]:
        """A refused action ends the block, and costs its episode."""
        faults = sampler.env.faults
        try:
            yield
        except Refused as refused:
            sampler.path = None
            self.guard.recover(refused, self.counters.steps)
        finally:
            self.counters.env_faults += sampler.env.faults - faults

    def _learn(self) -> None:
        config, step = self.config, self.counters.steps
        if step % config.train_every_n_steps:
            return
        tau = np.array(0 if step % config.target_update_interval else config.tau, np.float32)
        for _ in range(config.n_train_repeat):
            draws = seeds.draws(config.batch_size, self._seed, "replay", self.agent.learner.updates)
            batch = self.pool.sample(draws) | {"tau": tau}
            self._means.add(self.guard.update(batch, step, config.reward_scale * batch["rewards"]))

    def _evaluate(self) -> None:
        epoch, every = self.counters.epoch, self.config.video_save_frequency
        filmed = every > 0 and (epoch == 0 or (epoch + 1) % every == 0)
        self.console.progress(self.counters.steps, "evaluating")
        self.evaluation_paths = []
        for number in range(self.config.eval_n_episodes):
            path, frames = self.rollout(self.agent.deterministic, "evaluation", number, filmed)
            self.evaluation_paths.append(path)
            if frames and self.evaluation:
                name = f"evaluation_path_{epoch}_{number}.mp4"
                write_video(
                    self.videos / name, frames, self.evaluation.env.metadata.get("render_fps")
                )

    def _row(self) -> dict[str, Any]:
        counters, algorithm = self.counters, self.agent.algorithm
        names = ["Q_value-mean", "Q_loss-mean", "policy_loss-mean"]
        row: dict[str, Any] = {}
        if isinstance(algorithm, SAC):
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
                "env_faults": counters.env_faults,
                **self.agent.learner.scaling_metrics(),
            },
        }

    def _policy_statistics(self) -> dict[str, float | None]:
        if not self.pool.size:
            return summaries.of_policy(*np.zeros((4, 0)))
        rng = seeds.generator(self._seed, "statistics", self.counters.epoch)
        batch = self.pool.sample(rng.integers(2**62, size=self.config.batch_size))
        choices = self.agent.networks.policy(
            tf.nest.map_structure(tf.constant, part_of(batch, OBSERVATIONS))
        )
        drawn = choices.sample_with_log_prob(Noise(rng.integers(2**62, size=2)))
        return summaries.of_policy(*(t.numpy() for t in (choices.loc, choices.scale, *drawn)))

    @contextlib.contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._times[name] += time.perf_counter() - start
