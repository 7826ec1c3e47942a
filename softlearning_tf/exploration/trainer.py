"""The schedule of all three modes: fits, plans, evaluations and saves, between real steps."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from dreamer_tf import seeds
from dreamer_tf.engine.driver import Work
from dreamer_tf.engine.status import Overview
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.runs.checkpoints import Checkpoints
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.runs.video import write_video
from softlearning_tf.exploration import coverage
from softlearning_tf.exploration.buffer import Arrays, Buffer
from softlearning_tf.exploration.config import MaxConfig
from softlearning_tf.exploration.environments import STATE
from softlearning_tf.exploration.episodes import collector_of, last_transition, state_of
from softlearning_tf.exploration.evaluation import Evaluation
from softlearning_tf.exploration.planner import Planner
from softlearning_tf.exploration.report import Report


@dataclasses.dataclass
class Progress:
    """A duty leaves `owed` once it is done, so one that was interrupted is done again, alike.

    Attributes:
        policies: By task, the weights that did best in the last evaluation.
    """

    step: int = 0
    episodes: int = 0
    plans: int = 0
    has_agent: bool = False
    evaluated_at: int | None = None
    best: float | None = None
    owed: list[str] = dataclasses.field(default_factory=list)
    policies: dict[str, Arrays] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Trainer:
    """The driver's `Trainer`."""

    config: MaxConfig
    planner: Planner
    buffer: Buffer
    exploring_env: EnvironmentPool
    evaluation_env: EnvironmentPool
    folder: RunFolder
    checkpoints: Checkpoints
    report: Report
    progress: Progress = dataclasses.field(default_factory=Progress)

    def __post_init__(self) -> None:
        self._frames: list[np.ndarray] | None = (
            [] if self.config.record and self._explores else None
        )
        self._collector = collector_of(self.exploring_env, self._act, self._next_seed, self._frames)
        self._earlier_env_faults = 0
        space = self.exploring_env.observation_spaces[STATE]
        width = np.abs(space.high, dtype=float) + np.abs(space.low, dtype=float)
        spaces = {STATE: space, "deltas": Box(-width, width, dtype=np.float64)}
        self.planner.bounds = OutlierBounds(self.config.outlier_factor, spaces, self.report.warn)
        self._count_buffer()
        self._action_metrics: dict[str, float] = {}
        self._before_duty: dict[
            str, Any
        ] = {}  # Those parts of `state` that the work under way moves.

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def is_done(self) -> bool:
        return self.step >= self.config.n_exploration_steps or bool(self.config.buffer_file)

    def collect(self) -> None:
        """Tries one real step."""
        progress, planner, collector = self.progress, self.planner, self._collector
        collector.receive()
        episode = collector.first
        assert episode
        collector.step()
        if collector.moved:
            self.buffer.add(*(transition := last_transition(episode)))
            planner.step = progress.step = progress.step + 1
            state, following = transition.state[None], transition.following[None]
            planner.bounds.add({"deltas": following - state})
            planner.bounds.add({STATE: following}, f"step {progress.step}")
            progress.owed = self._duties(episode_ended=not collector.first)
            if metrics := self._action_metrics:
                metrics["experience_novelty"] = planner.novelty_of(*transition)
                self.report.metrics(progress.step, metrics)
        if not collector.first:
            progress.has_agent = False
            if self._frames:
                path = self.folder.path / f"exploration_{progress.step - episode.length}.mp4"
                write_video(path, self._frames, self.exploring_env.metadata.get("render_fps"))

    def due(self) -> Work[None]:
        progress, owed = self.progress, self.progress.owed
        exploits = self.is_done and self.config.mode == "exploitation"
        if exploits and not owed and progress.evaluated_at != progress.step:
            owed += ["evaluate", "save"]
        while owed:
            if owed[0] == "save":
                self._save_data()
            else:
                yield from self._as_a_whole(self._fit() if owed[0] == "fit" else self._evaluate())
            if owed.pop(0) == "save":
                self.save()
        if self._follows_a_plan and not (progress.has_agent or self.is_done):
            yield from self._as_a_whole(self._plan())

    def save(self, cause: Exception | None = None) -> None:
        self.checkpoints.save(self.progress.step, self.state())

    def overview(self, is_final: bool) -> Overview:
        total = 0 if self.config.buffer_file else self.config.n_exploration_steps
        pools, faults = (
            (self.exploring_env, self.evaluation_env),
            self._fault_counts()["env_faults"],
        )
        return Overview.of_pools(total, self.planner.guards, pools, faults, is_final)

    def state(self) -> dict[str, Any]:
        episode = self._collector.state()
        return {
            "settings": self.config.stored(),
            "actions": dataclasses.asdict(self.exploring_env.actions),
            "progress": dataclasses.asdict(self.progress),
            "buffer": self.buffer.state(),
            "weights": self.planner.weights() if self._explores else {},
            "guards": {name: guard.state() for name, guard in self.planner.guards.items()},
            "env_faults": self._fault_counts()["env_faults"],
            "bounds": self.planner.bounds.state(),
            "loss_scales": {name: x.numpy() for name, x in self._loss_scales().items()},
            "episode": episode | {"state": state_of(self._collector)} if episode else None,
        } | self._before_duty

    def restore(self, state: Mapping[str, Any]) -> None:
        self.progress = Progress(**state["progress"])
        self.planner.step = self.progress.step
        self._earlier_env_faults = state["env_faults"]
        self.buffer.restore(state["buffer"])
        self.planner.bounds.restore(state["bounds"])
        self._count_buffer()
        self.planner.load_weights(state["weights"])
        for name, guard in self.planner.guards.items():
            guard.restore(state["guards"][name])
        for name, variable in self._loss_scales().items():
            variable.assign(state["loss_scales"][name])
        collector, episode = self._collector, state["episode"]
        collector.restore(episode or {})
        if episode and not (
            collector.first and np.array_equal(state_of(collector), episode["state"])
        ):
            collector.abandon(list(collector.open))
            self.report.say("resume", "The environment does not repeat; a new episode starts")
        self.progress.has_agent &= bool(collector.first)

    @property
    def _explores(self) -> bool:
        return self.config.mode == "max_exploration"

    @property
    def _follows_a_plan(self) -> bool:
        has_model = self._explores and self.progress.evaluated_at is not None
        return has_model and self.step >= self.config.n_warm_up_steps

    def _count_buffer(self) -> None:
        """Fits the bounds to a buffer that has come without them."""
        if self.planner.bounds.is_empty and self.buffer.size:
            states, _, deltas = self.buffer.transitions().values()
            self.planner.bounds.add({"deltas": deltas})
            self.planner.bounds.add({STATE: states}, "the buffer")

    def _next_seed(self) -> int:
        self.progress.episodes += 1
        return self._seed("episode", self.progress.episodes)

    def _act(self, state: np.ndarray) -> np.ndarray | None:
        rng = np.random.default_rng(self._seed("action", self.step, self.progress.episodes))
        uniform, self._action_metrics = self.exploring_env.actions.random(1, rng)[0], {}
        if not self._follows_a_plan:
            return uniform
        if (action := self.planner.act(state)) is None:
            return None
        self._action_metrics = {
            "action_norm": float(np.square(action).sum()),
            "exploration_policy_value": self.planner.value(state),
        }
        return rng.normal(action, self.config.action_noise_stdev).clip(-1, 1).astype("float32")

    def _plan(self) -> Work[None]:
        progress, planner, seed = (
            self.progress,
            self.planner,
            self._seed("plan", self.progress.plans),
        )
        plan = yield from planner.plan(
            planner.exploring, self.buffer, state_of(self._collector), seed
        )
        self.report.exploring_plan(progress.step, progress.plans, plan)
        progress.plans, progress.has_agent = progress.plans + 1, True

    def _duties(self, episode_ended: bool) -> list[str]:
        config, t = self.config, self.progress.step
        is_first = t == config.n_warm_up_steps or self.progress.evaluated_at is None
        is_last = t == config.n_exploration_steps
        if config.mode == "exploitation" or t < config.n_warm_up_steps:
            return []
        refits = t % config.model_train_freq == 0 if config.model_train_freq else episode_ended
        duties = {
            "fit": self._explores and (is_first or refits),
            "evaluate": is_first or t % config.eval_freq == 0,
            "save": is_last or t % config.checkpoint_frequency == 0,
        }
        return [name for name, is_due in duties.items() if is_due]

    def _as_a_whole(self, work: Work[None]) -> Work[None]:
        """Work that is cut off is done again on resuming, so it must find the same loss scales."""
        self._before_duty = {"loss_scales": {k: x.numpy() for k, x in self._loss_scales().items()}}
        yield from work
        self._before_duty = {}

    def _fit(self) -> Work[None]:
        step, self.progress.has_agent = self.progress.step, False
        epochs = self.config.exploring_model_epochs
        loss = yield from self.planner.fit(self.buffer, epochs, self._seed("fit", step))
        self.report.metrics(step, {"explore_loss": loss})
        self.report.say("fit_model", f"step {step}: loss {loss:.2f} after {epochs} epochs")

    def _evaluate(self) -> Work[None]:
        config, progress, planner = self.config, self.progress, self.planner
        step = 0 if config.mode == "exploitation" else progress.step
        self._before_duty["weights"] = exploring = planner.weights() if self._explores else {}
        where = self.evaluation_env, self.report, self.folder.path, step
        faults = self._fault_counts()["env_faults"]
        result = yield from Evaluation(config, planner, self.buffer, *where, faults).run()
        planner.load_weights(exploring)
        if math.isfinite(result.score):
            progress.best = max(result.score, -math.inf if progress.best is None else progress.best)
        progress.policies, progress.evaluated_at = result.policies, progress.step
        self.report.metrics(step, result.metrics | self._fault_counts())
        shown = (f"{k} {v:.4g}" for k, v in result.metrics.items() if not k.startswith("task_"))
        self.report.say("evaluate", f"step {step}: {', '.join(shown)}")

    def _save_data(self) -> None:
        config, path = self.config, self.folder.path
        if not config.buffer_file:
            self.buffer.save(path / f"{self.progress.step}.buffer", config.origin)
        space, states = self.exploring_env.observation_spaces[STATE], self.buffer.transitions()
        where = path / "visited.png", config.env_name, space
        coverage.draw(*where, states["states"], self.buffer.added)

    def _fault_counts(self) -> dict[str, int]:
        model, agent = (guard.counts() for guard in self.planner.guards.values())
        env_faults = (
            self._earlier_env_faults + self.exploring_env.faults + self.evaluation_env.faults
        )
        return {key: model[key] + agent[key] for key in model} | {"env_faults": env_faults}

    def _loss_scales(self) -> dict[str, Any]:
        """All else of an optimiser ends with its fit or plan."""
        optimizers = [*self.planner.dynamics.optimizers, *self.planner.agent.optimizers]
        return {
            f"{optimizer.name}/{name}": variable
            for optimizer in optimizers
            for name, variable in optimizer.loss_scale.variables().items()
        }

    def _seed(self, purpose: str, *counters: int) -> int:
        return seeds.integer(self.config.seed or 0, purpose, *counters)
