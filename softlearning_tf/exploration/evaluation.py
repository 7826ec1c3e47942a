"""Scores the collected data: by tasks that are solved from them alone, or else by coverage."""

import dataclasses
import functools
import math
import statistics

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.engine import export
from dreamer_tf.engine.driver import Work
from dreamer_tf.runs.video import write_video
from softlearning_tf.exploration.buffer import Arrays, Buffer
from softlearning_tf.exploration.config import MaxConfig
from softlearning_tf.exploration.coverage import coverage
from softlearning_tf.exploration.environments import MaxEnvironment
from softlearning_tf.exploration.episodes import TransitionCollector
from softlearning_tf.exploration.objectives import Objective
from softlearning_tf.exploration.planner import Planner
from softlearning_tf.exploration.report import Report
from softlearning_tf.exploration.task_policies import POLICY_MODULES, serving


@dataclasses.dataclass
class Result:
    """An evaluation's score and metrics, and for each task the weights that did best."""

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
    env: MaxEnvironment
    report: Report
    step: int
    env_faults: int = 0

    def run(self) -> Work[Result]:
        scores = []
        if self.config.benchmark_utility:
            for number in range(self.config.n_eval_episodes):
                scores.append((yield from self._utility(number)))
            return Result(utility := statistics.fmean(scores), {"average_utility": utility})
        states = self.buffer.transitions()["states"]
        cells = coverage(self.config.env_name, self.env.state_space, states)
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
        """Plans and plays an episode. Returns its score, novelty, cut rollouts and weights."""
        config, planner, seed = self.config, self.planner, self._seed(task.name, number)
        env, start, self.env.task = self.env, seed + self.env_faults, task.score
        collector = TransitionCollector(env, planner.act, lambda: start, config.record)
        plan = yield from planner.plan(task, self.buffer, collector.current_state(), seed)
        self.report.explain(self.step, task.name, plan)
        novelties = []
        while collector.is_open[0]:  # The plan was for this start, so a lost episode is not redone.
            yield "evaluating"
            if transition := collector.transition():
                novelties.append(planner.novelty_of(*transition))
        total = next((episode.score for episode in collector.ended if episode.has_score), math.nan)
        outcome = f"return {total:.2f}" if math.isfinite(total) else "no score"
        self.report.say("evaluate_task", f"{task.name}, episode {number}: {outcome}")
        stem = self.report.folder.path / f"evaluation_{self.step}_{task.name}_{number}"
        weights = planner.weights(*POLICY_MODULES)
        if frames := collector.film.frames:
            write_video(stem.with_suffix(".mp4"), frames, env.metadata.get("render_fps"))
        if config.save_eval_agents:
            build = functools.partial(serving, config, task.name, weights, env.spec, planner.bounds)
            policy = export.Exportable(stem.name, True, build)
            export.write(policy, stem.with_name(f"{stem.name}_agent"))
        return total, statistics.fmean(novelties or [0]), plan.ended_early, weights

    def _utility(self, number: int) -> Work[float]:
        """Returns the summed novelty of one exploring episode, from which nothing is learnt."""
        config, planner, total = self.config, self.planner, 0.0
        start = self._seed("utility", number) + self.env_faults
        collector = TransitionCollector(self.env, planner.act, lambda: start)
        collector.begin()
        while collector.is_open[0]:
            t = collector.count
            if t == 0 or (config.model_train_freq and t % config.model_train_freq == 0):
                seed = self._seed("utility", number, t)
                yield from planner.fit(self.buffer, config.exploring_model_epochs, seed)
                state = collector.current_state()
                yield from planner.plan(planner.exploring, self.buffer, state, seed)
            if transition := collector.transition():
                total += planner.novelty_of(*transition)
        self.report.say("evaluate_utility", f"episode {number + 1}: utility {total:.3f}")
        return total

    def _seed(self, purpose: str, *counters: int) -> int:
        return seeds.integer(self.config.seed or 0, f"evaluation {purpose}", self.step, *counters)
