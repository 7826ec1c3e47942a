"""The schedule of all three modes: fits, plans, evaluations and saves, between real steps."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from dreamer_tf import seeds
from dreamer_tf.engine.driver import Work
from dreamer_tf.engine.trainer import Environments, Trainer
from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.runs.checkpoints import Checkpoints
from dreamer_tf.runs.video import write_video
from softlearning_tf.exploration.buffer import STATE, Arrays, Buffer
from softlearning_tf.exploration.config import AGENT, MaxConfig
from softlearning_tf.exploration.environments import MaxEnvironment
from softlearning_tf.exploration.evaluation import Evaluation, TransitionCollector, plot_states
from softlearning_tf.exploration.planner import Planner
from softlearning_tf.exploration.report import MaxLogger


@dataclasses.dataclass
class Progress:
    """The counters and the pending work of a run, which a checkpoint holds.

    Attributes:
        owed: The jobs that are due. Each is removed only when done, so a resumed run repeats it.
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


class MaxTrainer(Trainer):
    """Collects real steps into the buffer, and has the planner fit, plan and evaluate on it."""

    def __init__(
        self,
        config: MaxConfig,
        buffer: Buffer,
        exploring: MaxEnvironment,
        evaluating: MaxEnvironment,
        checkpoints: Checkpoints,
        report: MaxLogger,
        xla: bool,
    ) -> None:
        self.config, self.buffer, self.report, self.progress = config, buffer, report, Progress()
        self._env, self._evaluation_env, self._checkpoints = exploring, evaluating, checkpoints
        log, incidents = functools.partial(report.say, "plan"), report.folder.incidents
        planner = Planner(config, exploring.spec, buffer.capacity, incidents, log, report.warn, xla)
        space = exploring.state_space
        width = np.abs(space.high, dtype=float) + np.abs(space.low, dtype=float)
        spaces = {STATE: space, "deltas": Box(-width, width, dtype=np.float64)}
        planner.bounds = OutlierBounds(config.outlier_factor, spaces, report.warn)
        envs = Environments(exploring, evaluating)
        super().__init__(AGENT, planner.guards, envs, buffer=buffer, bounds=planner.bounds)
        self.planner, self._explores = planner, config.mode == "max_exploration"
        record = config.record and self._explores
        self._collector = TransitionCollector(exploring, self._act, self._next_seed, record)
        self._action_metrics: dict[str, float] = {}
        self._before_job: dict[str, Any] = {}  # The parts of `state` that the job under way moves.
        self._count_buffer()

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def end(self) -> int:
        return 0 if self.config.buffer_file else self.config.n_exploration_steps

    def collect(self) -> None:
        """Tries one real step."""
        progress, planner, collector = self.progress, self.planner, self._collector
        began_at = progress.step - collector.open_actions
        if transition := collector.transition():
            self.buffer.add(*transition)
            planner.step = progress.step = progress.step + 1
            state, _, following = (part[None] for part in transition)
            planner.bounds.add({"deltas": following - state})
            planner.bounds.add({STATE: following}, f"step {progress.step}")
            progress.owed = self._jobs(episode_ended=not collector.is_open[0])
            if metrics := self._action_metrics:
                metrics["experience_novelty"] = planner.novelty_of(*transition)
                self.report.metrics(progress.step, metrics)
        if not collector.is_open[0]:
            progress.has_agent, collector.recorder.is_recording = False, True
            if frames := collector.recorder.frames:
                path = self.report.folder.path / f"exploration_{began_at}.mp4"
                write_video(path, frames, self._env.metadata.get("render_fps"))

    def due(self) -> Work[None]:
        progress, owed = self.progress, self.progress.owed
        exploits = self.is_done and self.config.mode == "exploitation"
        if exploits and not owed and progress.evaluated_at != progress.step:
            owed += ["evaluate", "save"]
        while owed:
            if owed[0] == "save":
                self._save_data()
            else:
                yield from self._restartable(self._fit() if owed[0] == "fit" else self._evaluate())
            if owed.pop(0) == "save":
                self.save()
        if self._follows_a_plan and not (progress.has_agent or self.is_done):
            yield from self._restartable(self._plan())

    def save(self, cause: Exception | None = None) -> None:
        self._checkpoints.save(self.step, self.state())

    def state(self) -> dict[str, Any]:
        episode = self._collector.state()
        own = {
            "settings": self.config.stored(),
            "spaces": self._env.spec.to_json(),
            "progress": dataclasses.asdict(self.progress),
            "weights": self.planner.weights() if self._explores else {},
            "guards": {name: guard.state() for name, guard in self.guards.items()},
            "loss_scales": {name: x.numpy() for name, x in self._loss_scales().items()},
            "episode": episode | {"state": self._collector.current_state()} if episode else None,
        }
        return super().state() | own | self._before_job

    def restore(self, state: Mapping[str, Any], fresh: Collection[str] = ()) -> None:
        super().restore(state, fresh)
        self.progress = Progress(**state["progress"])
        self.planner.step = self.step
        self._count_buffer()
        self.planner.load_weights(state["weights"])
        for name, guard in self.guards.items():
            guard.restore(state["guards"][name])
        for name, variable in self._loss_scales().items():
            variable.assign(state["loss_scales"][name])
        collector, episode = self._collector, state["episode"]
        collector.restore(episode or {})
        if episode and not (
            collector.is_open[0] and np.array_equal(collector.current_state(), episode["state"])
        ):
            collector.abandon()
            collector.recorder.is_recording = True
            self.report.say("resume", "The environment does not repeat; a new episode starts")
        self.progress.has_agent &= bool(collector.is_open[0])

    @property
    def _follows_a_plan(self) -> bool:
        has_model = self._explores and self.progress.evaluated_at is not None
        return has_model and self.step >= self.config.n_warm_up_steps

    def _count_buffer(self) -> None:
        """Fits the outlier bounds to a buffer that was loaded without them."""
        if self.planner.bounds.is_empty and self.buffer.size:
            states, _, deltas = self.buffer.transitions().values()
            self.planner.bounds.add({"deltas": deltas})
            self.planner.bounds.add({STATE: states}, "the buffer")

    def _next_seed(self) -> int:
        self.progress.episodes += 1
        return self._seed("episode", self.progress.episodes)

    def _act(self, state: np.ndarray) -> np.ndarray | None:
        rng = np.random.default_rng(self._seed("action", self.step, self.progress.episodes))
        uniform, self._action_metrics = self._env.actions.random(1, rng)[0], {}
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
        progress, planner, start = self.progress, self.planner, self._collector.current_state()
        seed = self._seed("plan", progress.plans)
        plan = yield from planner.plan(planner.exploring, self.buffer, start, seed)
        self.report.exploring_plan(progress.step, progress.plans, plan)
        progress.plans, progress.has_agent = progress.plans + 1, True

    def _jobs(self, episode_ended: bool) -> list[str]:
        config, t = self.config, self.progress.step
        is_first = t == config.n_warm_up_steps or self.progress.evaluated_at is None
        is_last = t == config.n_exploration_steps
        if config.mode == "exploitation" or t < config.n_warm_up_steps:
            return []
        refits = t % config.model_train_freq == 0 if config.model_train_freq else episode_ended
        jobs = {
            "fit": self._explores and (is_first or refits),
            "evaluate": is_first or t % config.eval_freq == 0,
            "save": is_last or t % config.checkpoint_frequency == 0,
        }
        return [name for name, is_due in jobs.items() if is_due]

    def _restartable(self, work: Work[None]) -> Work[None]:
        """Does a job. Until it ends, checkpoints hold the loss scales that it must begin with."""
        self._before_job = {"loss_scales": {k: x.numpy() for k, x in self._loss_scales().items()}}
        yield from work
        self._before_job = {}

    def _fit(self) -> Work[None]:
        step, self.progress.has_agent = self.progress.step, False
        epochs = self.config.exploring_model_epochs
        loss = yield from self.planner.fit(self.buffer, epochs, self._seed("fit", step))
        self.report.metrics(step, {"explore_loss": loss})
        self.report.say("fit_model", f"step {step}: loss {loss:.2f} after {epochs} epochs")

    def _evaluate(self) -> Work[None]:
        config, progress, planner = self.config, self.progress, self.planner
        step = 0 if config.mode == "exploitation" else progress.step
        self._before_job["weights"] = exploring = planner.weights() if self._explores else {}
        where = self._evaluation_env, self.report, step, self.env_faults
        result = Evaluation(config, planner, self.buffer, *where)
        score = yield from result.run()
        planner.load_weights(exploring)
        if math.isfinite(score) and not result.metrics.get("unscored"):
            progress.best = max(score, -math.inf if progress.best is None else progress.best)
        progress.policies, progress.evaluated_at = result.policies, progress.step
        self.report.metrics(step, result.metrics | self.fault_counts())
        shown = (f"{k} {v:.4g}" for k, v in result.metrics.items() if not k.startswith("task_"))
        self.report.say("evaluate", f"step {step}: {', '.join(shown)}")

    def _save_data(self) -> None:
        config, path, buffer = self.config, self.report.folder.path, self.buffer
        if not config.buffer_file:
            buffer.save(path / f"{self.step}.buffer", config.origin)
        space, states = self._env.state_space, buffer.transitions()["states"]
        plot_states(path / "visited.png", config.env_name, space, states, buffer.added)

    def _loss_scales(self) -> dict[str, Any]:
        """Returns the loss scales' variables, the only optimiser state kept between trainings."""
        optimizers = [*self.planner.dynamics.optimizers, *self.planner.agent.optimizers]
        return {
            f"{optimizer.name}/{name}": variable
            for optimizer in optimizers
            for name, variable in optimizer.loss_scale.variables().items()
        }

    def _seed(self, purpose: str, *counters: int) -> int:
        return seeds.integer(self.config.seed or 0, purpose, *counters)
