"""Scores the collected data: by tasks that are solved from them alone, or else by coverage."""

import dataclasses
import statistics
from pathlib import Path

from dreamer_tf import seeds
from dreamer_tf.envs.pool import EnvironmentPool
from softlearning_tf.exploration.buffer import Arrays, Buffer
from softlearning_tf.exploration.config import MaxConfig
from softlearning_tf.exploration.coverage import coverage
from softlearning_tf.exploration.environments import STATE
from softlearning_tf.exploration.episodes import Episode
from softlearning_tf.exploration.export import POLICY_MODULES, export
from softlearning_tf.exploration.journal import Journal
from softlearning_tf.exploration.objectives import Objective
from softlearning_tf.exploration.planner import Planner


@dataclasses.dataclass
class Result:
    """`policies` holds, for each task, the weights that did best."""

    score: float
    metrics: dict[str, float]
    policies: dict[str, Arrays] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """One evaluation. It leaves the planner with other weights, and the buffer as it was."""

    config: MaxConfig
    planner: Planner
    buffer: Buffer
    env: EnvironmentPool
    journal: Journal
    logdir: Path
    step: int

    def run(self) -> Result:
        if self.config.benchmark_utility:
            utility = statistics.fmean(map(self._utility, range(self.config.n_eval_episodes)))
            return Result(utility, {"average_utility": utility})
        space, states = self.env.observation_spaces[STATE], self.buffer.transitions()["states"]
        cells = coverage(self.config.env_name, space, states)
        result = Result(cells, {"coverage": cells})
        if tasks := self.planner.tasks:
            epochs = self.config.evaluation_model_epochs
            result.metrics["exploit_loss"] = self.planner.fit(
                self.buffer, epochs, self._seed("fit")
            )
            result.score = statistics.fmean(self._solve(task, result) for task in tasks)
            result.metrics["average_return"] = result.score
        return result

    def _solve(self, task: Objective, result: Result) -> float:
        """Adds to `result`, and returns the task's mean return."""
        numbers = range(1, self.config.n_eval_episodes + 1)
        *columns, policies = zip(*(self._attempt(task, n) for n in numbers), strict=True)
        for name, values in zip(("return", "episode_novelty", "ended_early"), columns, strict=True):
            result.metrics[f"task_{task.name}_{name}"] = statistics.fmean(values)
        result.policies[task.name] = policies[columns[0].index(max(columns[0]))]
        return statistics.fmean(columns[0])

    def _attempt(self, task: Objective, number: int) -> tuple[float, float, float, Arrays]:
        """One plan, and one real episode."""
        planner, seed = self.planner, self._seed(task.name, number)
        episode = Episode(self.env, seed, self.config.record)
        plan = planner.plan(task, self.buffer, episode.state, seed)
        self.journal.explain(self.step, task.name, plan)
        total, novelties, done = 0.0, [], False
        while not (done or episode.is_over):
            if transition := episode.step(planner.act(episode.state)):
                reward, done = planner.score(task, *transition)
                total += reward
                novelties.append(planner.score(planner.novelty, *transition)[0])
        self.journal.say("evaluate_task", f"{task.name}, episode {number}: return {total:.2f}")
        stem, weights = (
            f"evaluation_{self.step}_{task.name}_{number}",
            planner.weights(*POLICY_MODULES),
        )
        episode.save_video(self.logdir / f"{stem}.mp4")
        if self.config.save_eval_agents:
            export(self.config, task.name, weights, self.env.actions, self.logdir / f"{stem}_agent")
        return total, statistics.fmean(novelties or [0]), plan.ended_early, weights

    def _utility(self, number: int) -> float:
        """The summed novelty of one exploring episode, from which nothing is learnt."""
        config, planner, total = self.config, self.planner, 0.0
        episode = Episode(self.env, self._seed("utility", number), filmed=False)
        while not episode.is_over:
            t = len(episode.actions)
            if t == 0 or (config.model_train_freq and t % config.model_train_freq == 0):
                seed = self._seed("utility", number, t)
                planner.fit(self.buffer, config.exploring_model_epochs, seed)
                planner.plan(planner.exploring, self.buffer, episode.state, seed)
            if transition := episode.step(planner.act(episode.state)):
                total += planner.score(planner.novelty, *transition)[0]
        self.journal.say("evaluate_utility", f"episode {number + 1}: utility {total:.3f}")
        return total

    def _seed(self, purpose: str, *counters: int) -> int:
        return seeds.integer(self.config.seed or 0, f"evaluation {purpose}", self.step, *counters)
