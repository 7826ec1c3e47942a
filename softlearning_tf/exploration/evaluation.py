"""Collects real episodes, and scores the data by tasks that are learnt from it, or by coverage.

A task's policy is also played and exported here, from its stored weights.
"""

import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from dreamer_tf import seeds
from dreamer_tf.deploy.serving import Deterministic, Input, Serving
from dreamer_tf.engine import export
from dreamer_tf.engine.collector import ArenaCollector
from dreamer_tf.engine.driver import Work, finished
from dreamer_tf.engine.evaluation import Scored, VideoRecorder, play
from dreamer_tf.engine.options import EvaluationOptions
from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.acting import PolicyRunner
from dreamer_tf.guard.update.watched import weights_of
from dreamer_tf.numerics import runtime
from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.runs import storage
from dreamer_tf.runs.video import write_video
from softlearning_tf.exploration.buffer import STATE, Arrays, Buffer
from softlearning_tf.exploration.config import AGENT, ANT, CAR, CHEETAH, MaxConfig
from softlearning_tf.exploration.ensemble import Normalizer
from softlearning_tf.exploration.environments import OPEN_CELLS, WALLS, MaxEnvironment
from softlearning_tf.exploration.objectives import Objective
from softlearning_tf.exploration.planner import Planner
from softlearning_tf.exploration.report import MaxLogger
from softlearning_tf.exploration.sac import SAC

GRID = 20
_POLICY_MODULES = ("normalizer", "policy")
_REACH = 5  # Of the grid along an unbounded dimension, after a signed logarithm: ±147.
_VIEWS = {
    CHEETAH: {0: "Forward velocity", 12: "Pitch rate"},
    ANT: {2: "x", 3: "y"},
    CAR: {0: "Position", 1: "Velocity"},
}


class TransitionCollector(ArenaCollector):
    """Steps the environment one transition at a time, and records a video if `record` is set.

    Args:
        act: From a state to an action, or to None, which ends the episode.
        seed: Returns the seed of the episode which begins now.
    """

    def __init__(
        self,
        env: MaxEnvironment,
        act: Callable[[np.ndarray], np.ndarray | None],
        seed: Callable[[], int],
        record: bool = False,
    ) -> None:
        self.recorder = VideoRecorder(env)
        super().__init__(
            env,
            lambda seen, *_: None if (action := act(seen[STATE][0])) is None else action[None],
            lambda _: seed(),
            lambda: np.zeros(2, np.int64),  # No action draws from the key.
            convert=self.recorder if record else None,
        )

    def current_state(self) -> np.ndarray:
        """Returns the state that awaits an action. It begins an episode if none is under way."""
        self.begin()
        assert self.waiting
        return self.waiting.observation[STATE][0]

    def transition(self) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """Steps, and returns the state, action and next state, unless a fault ends the episode."""
        state, steps = self.current_state(), self.step()
        return (state, steps.action[0], steps.observation[STATE][0]) if steps else None


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Scores the buffer once. This overwrites the planner's weights.

    Attributes:
        env_faults: The run's faults so far. They shift the seeds, so a hung episode is not redone.
        metrics, policies: Filled by `run`. The second holds each task's best weights.
    """

    config: MaxConfig
    planner: Planner
    buffer: Buffer
    env: MaxEnvironment
    report: MaxLogger
    step: int
    env_faults: int
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    policies: dict[str, Arrays] = dataclasses.field(default_factory=dict)

    def run(self) -> Work[float]:
        """Returns the score: the mean utility, the tasks' mean return, or else the coverage."""
        config, metrics, scores = self.config, self.metrics, []
        if config.benchmark_utility:
            for number in range(config.n_eval_episodes):
                scores.append((yield from self._utility(number)))
            return metrics.setdefault("average_utility", statistics.fmean(scores))
        states = self.buffer.transitions()["states"]
        metrics["coverage"] = coverage(config.env_name, self.env.state_space, states)
        if not self.planner.tasks:
            return metrics["coverage"]
        epochs, seed = config.evaluation_model_epochs, self._seed("fit")
        metrics["exploit_loss"] = yield from self.planner.fit(self.buffer, epochs, seed)
        for task in self.planner.tasks:
            scores.append((yield from self._solve(task)))
        return metrics.setdefault("average_return", statistics.fmean(scores))

    def _solve(self, task: Objective) -> Work[float]:
        """Records the task's metrics and best policy, and returns its mean return."""
        attempts = []
        for number in range(1, self.config.n_eval_episodes + 1):
            attempts.append((yield from self._attempt(task, number)))
        scored = [attempt for attempt in attempts if math.isfinite(attempt[0])]
        if unscored := len(attempts) - len(scored):
            self.metrics["unscored"] = self.metrics.get("unscored", 0) + unscored
        *columns, policies = zip(*scored or attempts, strict=True)
        for name, values in zip(("return", "episode_novelty", "ended_early"), columns, strict=True):
            self.metrics[f"task_{task.name}_{name}"] = statistics.fmean(values)
        self.policies[task.name] = policies[np.argmax(columns[0])]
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
        weights = planner.weights(*_POLICY_MODULES)
        if frames := collector.recorder.frames:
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


def serving(
    config: MaxConfig, task: str, weights: Arrays, spec: Spec, bounds: OutlierBounds
) -> tuple[Serving, dict[str, Any]]:
    """Returns what a task policy's export computes, and the values for its description."""
    policy = _agent(config, spec, weights).as_policy(config.squash_actions)
    state = Input(STATE, STATE, spec.observations[STATE])
    details = {"action_repeat": 1, "agent": AGENT, "task": task, "settings": config.stored()}
    return Serving(policy, [state], spec.actions, limits=bounds.limits), details


def play_task(
    task: Objective,
    weights: Arrays,
    config: MaxConfig,
    bounds: OutlierBounds,
    env: MaxEnvironment,
    seed: int,
    options: EvaluationOptions,
) -> Scored:
    """Plays a task's policy for `evaluate`, with the task's rewards."""
    policy, env.task = _agent(config, env.spec, weights).as_policy(), task.score
    runner = PolicyRunner(policy if options.policy == "sample" else Deterministic(policy), 1)
    recorder, starts, times = VideoRecorder(env), itertools.count(), itertools.count()
    collector = ArenaCollector(
        env,
        bounds.before(runner),
        lambda _: seeds.integer(seed, "episode", next(starts)),
        lambda: seeds.key(seed, "action", next(times)),
        convert=recorder if options.video else None,
    )
    episodes = finished(play(collector, options.episodes))
    return Scored(task.name, episodes, recorder.frames, env.metadata.get("render_fps"))


def _agent(config: MaxConfig, spec: Spec, weights: Arrays) -> SAC:
    """Builds the agent in float32, from the weights of `_POLICY_MODULES`."""
    with runtime.in_float32():
        agent = SAC(config, Normalizer(spec), spec)
    for name, weight in weights_of([agent.normalizer, agent.actor]).items():
        weight.assign(weights[name])
    return agent


def coverage(env_name: str, space: gym.spaces.Box, states: np.ndarray) -> float:
    """Counts the cells that hold a state: of the ant's maze, and otherwise of a 20×20 grid.

    With more than two dimensions it is the mean over the pairs (0, 1), (2, 3) and so on.
    """
    if env_name == ANT:
        cells = 2 * np.floor((states[:, 2:4] + 1) / 2)
        return len({*map(tuple, cells.tolist())} & {*OPEN_CELLS})
    bounded = (np.abs(space.low) < 1e30) & (np.abs(space.high) < 1e30) & (space.low < space.high)
    low, high = np.where(bounded, space.low, -_REACH), np.where(bounded, space.high, _REACH)
    values = np.where(bounded, states, np.sign(states) * np.log1p(np.abs(states)))
    cells = np.floor(GRID * (values - low) / (high - low)).clip(0, GRID - 1)
    pairs = (cells[:, first : first + 2] for first in range(0, cells.shape[1], 2))
    return float(np.mean([len(np.unique(pair, axis=0)) for pair in pairs]))


def plot_states(
    path: Path, env_name: str, space: gym.spaces.Box, states: np.ndarray, last: int
) -> None:
    """Plots two dimensions of the states, coloured by their step, of which `last` is the newest."""
    from matplotlib.figure import Figure  # It takes a second to import.
    from matplotlib.patches import Rectangle

    other = min(1, states.shape[1] - 1)
    view = _VIEWS.get(env_name)
    (x, x_name), (y, y_name) = view.items() if view else ((d, f"State {d}") for d in (0, other))
    figure = Figure(figsize=(5.6, 4.4), layout="constrained")
    axes = figure.subplots()
    steps = np.arange(last - len(states), last) + 1
    dots = axes.scatter(states[:, x], states[:, y], c=steps, s=4, linewidths=0)
    figure.colorbar(dots, label="Step")
    for wall in WALLS if env_name == ANT else ():
        axes.add_patch(Rectangle((wall[0] - 1, wall[1] - 1), 2, 2, color="0.8", zorder=0))
    bounds = np.array([space.low, space.high])[:, [x, y]]
    if (np.abs(bounds) < 1e30).all():
        axes.update_datalim(bounds)
    axes.autoscale_view()
    axes.locator_params(nbins=6)
    axes.set(xlabel=x_name, ylabel=y_name, aspect="equal" if env_name == ANT else "auto")
    axes.set_title(f"{env_name}: coverage {coverage(env_name, space, states):.3g}", size=10)
    with storage.atomic(path) as file:
        figure.savefig(file, format="png", dpi=110)
