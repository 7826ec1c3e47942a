"""Scores the collected data: by tasks that are solved from them alone, or else by coverage."""

import dataclasses
import functools
import math
import statistics
from pathlib import Path

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.engine import export
from dreamer_tf.engine.driver import Work
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.runs.video import write_video
from softlearning_tf.exploration.buffer import Arrays, Buffer
from softlearning_tf.exploration.config import MaxConfig
from softlearning_tf.exploration.coverage import coverage
from softlearning_tf.exploration.environments import STATE
from softlearning_tf.exploration.episodes import collector_of, last_transition, state_of
from softlearning_tf.exploration.export import POLICY_MODULES, serving
from softlearning_tf.exploration.objectives import Objective
from softlearning_tf.exploration.planner import Planner
from softlearning_tf.exploration.report import Report


@dataclasses.dataclass
class Result:
    """`policies` holds, for each task, the weights that did best."""

    score: float
    metrics: dict[str, float]
    policies: dict[str, Arrays] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """One evaluation. It leaves the planner with other weights, and the buffer as it was.

    Attributes:
        env_faults: The run's count. It moves the episodes' seeds, so one that hung is not repeated.
    """

    config: MaxConfig
    planner: Planner
    buffer: Buffer
    env: EnvironmentPool
    report: Report
    logdir: Path
    step: int
    env_faults: int = 0

    def run(self) -> Work[Result]:
        scores = []
        if self.config.benchmark_utility:
            for number in range(self.config.n_eval_episodes):
                scores.append((yield from self._utility(number)))
            return Result(utility := statistics.fmean(scores), {"average_utility": utility})
        space, states = self.env.observation_spaces[STATE], self.buffer.transitions()["states"]
        cells = coverage(self.config.env_name, space, states)
        result = Result(cells, {"coverage": cells})
        if tasks := self.planner.tasks:
            epochs, seed = self.config.evaluation_model_epochs, self._seed("fit")
            result.metrics["exploit_loss"] = yield from self.planner.fit(self.buffer, epochs, seed)
            for task in tasks:
                scores.append((yield from self._solve(task, result)))
            result.metrics["average_return"] = result.score = statistics.fmean(scores)
        return result

    def _solve(self, task: Objective, result: Result) -> Work[float]:
        """Adds to `result`, and returns the task's mean return."""
        attempts = []
        for number in range(1, self.config.n_eval_episodes + 1):
            attempts.append((yield from self._attempt(task, number)))
        scored = [attempt for attempt in attempts if math.isfinite(attempt[0])]
        if unscored := len(attempts) - len(scored):
            result.metrics["unscored"] = result.metrics.get("unscored", 0) + unscored
        *columns, policies = zip(*scored or attempts, strict=True)
        for name, values in zip(("return", "episode_novelty", "ended_early"), columns, strict=True):
            result.metrics[f"task_{task.name}_{name}"] = statistics.fmean(values)
        result.policies[task.name] = policies[np.argmax(columns[0])]
        return statistics.fmean(columns[0])

    def _attempt(self, task: Objective, number: int) -> Work[tuple[float, float, float, Arrays]]:
        """One plan, and one real episode."""
        config, planner, seed = self.config, self.planner, self._seed(task.name, number)
        frames: list[np.ndarray] | None = [] if config.record else None
        collector = collector_of(
            self.env, planner.act, lambda: seed + self.env_faults, frames, task.score
        )
        plan = yield from planner.plan(task, self.buffer, state_of(collector), seed)
        self.report.explain(self.step, task.name, plan)
        total, novelties = math.nan, []
        while collector.first:
            yield "evaluating"
            collector.step()
            for episode in collector.moved:
                total = episode.score if episode.steps[-1].is_last else math.nan
                novelties.append(planner.novelty_of(*last_transition(episode)))
        outcome = f"return {total:.2f}" if math.isfinite(total) else "no score"
        self.report.say("evaluate_task", f"{task.name}, episode {number}: {outcome}")
        stem, weights = (
            f"evaluation_{self.step}_{task.name}_{number}",
            planner.weights(*POLICY_MODULES),
        )
        if frames:
            write_video(self.logdir / f"{stem}.mp4", frames, self.env.metadata.get("render_fps"))
        if config.save_eval_agents:
            build = functools.partial(
                serving, config, task.name, weights, self.env.actions, planner.bounds
            )
            export.write(export.Exportable(stem, True, build), self.logdir / f"{stem}_agent")
        return total, statistics.fmean(novelties or [0]), plan.ended_early, weights

    def _utility(self, number: int) -> Work[float]:
        """The summed novelty of one exploring episode, from which nothing is learnt."""
        config, planner, total = self.config, self.planner, 0.0
        start = self._seed("utility", number) + self.env_faults
        collector = collector_of(self.env, planner.act, lambda: start)
        collector.receive()
        while collector.first:
            t = collector.count
            if t == 0 or (config.model_train_freq and t % config.model_train_freq == 0):
                seed = self._seed("utility", number, t)
                yield from planner.fit(self.buffer, config.exploring_model_epochs, seed)
                yield from planner.plan(planner.exploring, self.buffer, state_of(collector), seed)
            collector.step()
            for episode in collector.moved:
                total += planner.novelty_of(*last_transition(episode))
        self.report.say("evaluate_utility", f"episode {number + 1}: utility {total:.3f}")
        return total

    def _seed(self, purpose: str, *counters: int) -> int:
        return seeds.integer(self.config.seed or 0, f"evaluation {purpose}", self.step, *counters)
