"""The outer loop of all three modes: act, then do what has fallen due."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.runs.checkpoints import Checkpoints
from dreamer_tf.runs.folder import RunFolder
from softlearning_tf.exploration import coverage
from softlearning_tf.exploration.buffer import Arrays, Buffer
from softlearning_tf.exploration.config import MaxConfig
from softlearning_tf.exploration.environments import STATE
from softlearning_tf.exploration.episodes import Episode
from softlearning_tf.exploration.evaluation import Evaluation
from softlearning_tf.exploration.journal import Journal
from softlearning_tf.exploration.planner import Planner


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
class Loop:
    """`tick` gets a few words on the work under way, and raises if the run should stop."""

    config: MaxConfig
    planner: Planner
    buffer: Buffer
    exploring_env: EnvironmentPool
    evaluation_env: EnvironmentPool
    folder: RunFolder
    checkpoints: Checkpoints
    journal: Journal
    tick: Callable[[str], None]
    progress: Progress = dataclasses.field(default_factory=Progress)
    episode: Episode | None = None

    def run(self) -> None:
        """To the end. An error or a stop signal leaves a checkpoint."""
        progress, config = self.progress, self.config
        try:
            self._pay()
            while progress.step < config.n_exploration_steps and not config.buffer_file:
                self.tick("exploring")
                self._advance()
                self._pay()
            if config.mode == "exploitation" and progress.evaluated_at != progress.step:
                progress.owed += ["evaluate", "save"]
                self._pay()
        except Exception:
            self._checkpoint()
            raise

    def state(self) -> dict[str, Any]:
        return {
            "settings": self.config.stored(),
            "actions": dataclasses.asdict(self.exploring_env.actions),
            "progress": dataclasses.asdict(self.progress),
            "buffer": self.buffer.state(),
            "weights": self.planner.weights() if self._explores else {},
            "guards": {name: guard.state() for name, guard in self.planner.guards.items()},
            "env_faults": self._fault_counts()["env_faults"],
            "loss_scales": {name: x.numpy() for name, x in self._loss_scales().items()},
            "episode": self.episode.stored() if self.episode else None,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.progress = Progress(**state["progress"])
        self.planner.step = self.progress.step
        self.exploring_env.faults = state["env_faults"]
        self.buffer.restore(state["buffer"])
        self.planner.load_weights(state["weights"])
        for name, guard in self.planner.guards.items():
            guard.restore(state["guards"][name])
        for name, variable in self._loss_scales().items():
            variable.assign(state["loss_scales"][name])
        if state["episode"]:
            self.episode = Episode.resumed(self.exploring_env, state["episode"], self._filmed)
            if not self.episode:
                self.progress.has_agent = False
                self.journal.say("resume", "The environment does not repeat; a new episode starts")

    @property
    def _explores(self) -> bool:
        return self.config.mode == "max_exploration"

    @property
    def _filmed(self) -> bool:
        return self.config.record and self._explores

    def _advance(self) -> None:
        """Tries one real step."""
        config, progress, planner = self.config, self.progress, self.planner
        if not self.episode:
            progress.episodes += 1
            seed = self._seed("episode", progress.episodes)
            self.episode = Episode(self.exploring_env, seed, self._filmed)
        episode, metrics = self.episode, dict[str, float]()
        rng = np.random.default_rng(self._seed("action", progress.step, progress.episodes))
        action: np.ndarray | None = self.exploring_env.actions.random(1, rng)[0]
        has_model = self._explores and progress.evaluated_at is not None
        if has_model and progress.step >= config.n_warm_up_steps:
            action = self._choose(episode.state)
            if action is not None:
                metrics["action_norm"] = float(np.square(action).sum())
                metrics["exploration_policy_value"] = planner.value(episode.state)
                action = rng.normal(action, config.action_noise_stdev).clip(-1, 1).astype("float32")
        if transition := episode.step(action):
            self.buffer.add(*transition)
            planner.step = progress.step = progress.step + 1
            progress.owed = self._due(episode.is_over)
            if metrics:
                metrics["experience_novelty"] = planner.score(planner.novelty, *transition)[0]
                self.journal.metrics(progress.step, metrics)
        if episode.is_over:
            first = progress.step - len(episode.actions)
            episode.save_video(self.folder.path / f"exploration_{first}.mp4")
            self.episode, progress.has_agent = None, False

    def _choose(self, state: np.ndarray) -> np.ndarray | None:
        progress, planner = self.progress, self.planner
        if not progress.has_agent:
            seed = self._seed("plan", progress.plans)
            with self._all_or_nothing():
                plan = planner.plan(planner.exploring, self.buffer, state, seed)
            self.journal.exploring_plan(progress.step, progress.plans, plan)
            progress.plans, progress.has_agent = progress.plans + 1, True
        return planner.act(state)

    def _due(self, episode_ended: bool) -> list[str]:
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

    def _pay(self) -> None:
        owed = self.progress.owed
        while owed:
            with self._all_or_nothing():
                {"fit": self._fit, "evaluate": self._evaluate, "save": self._save}[owed[0]]()
            if owed.pop(0) == "save":
                self._checkpoint()

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Work that is cut off is done again on resuming, so it must find the same loss scales."""
        before = [(variable, variable.numpy()) for variable in self._loss_scales().values()]
        try:
            yield
        except Exception:
            for variable, value in before:
                variable.assign(value)
            raise

    def _fit(self) -> None:
        step, self.progress.has_agent = self.progress.step, False
        epochs = self.config.exploring_model_epochs
        loss = self.planner.fit(self.buffer, epochs, self._seed("fit", step))
        self.journal.metrics(step, {"explore_loss": loss})
        self.journal.say("fit_model", f"step {step}: loss {loss:.2f} after {epochs} epochs")

    def _evaluate(self) -> None:
        config, progress, planner = self.config, self.progress, self.planner
        step = 0 if config.mode == "exploitation" else progress.step
        exploring = planner.weights() if self._explores else {}
        try:
            where = self.evaluation_env, self.journal, self.folder.path, step
            result = Evaluation(config, planner, self.buffer, *where).run()
        finally:
            planner.load_weights(exploring)
        progress.best = result.score if progress.best is None else max(progress.best, result.score)
        progress.policies, progress.evaluated_at = result.policies, progress.step
        self.journal.metrics(step, result.metrics | self._fault_counts())
        shown = (f"{k} {v:.4g}" for k, v in result.metrics.items() if not k.startswith("task_"))
        self.journal.say("evaluate", f"step {step}: {', '.join(shown)}")

    def _save(self) -> None:
        config, path = self.config, self.folder.path
        if not config.buffer_file:
            self.buffer.save(path / f"{self.progress.step}.buffer", config.origin)
        space, states = self.exploring_env.observation_spaces[STATE], self.buffer.transitions()
        where = path / "visited.png", config.env_name, space
        coverage.draw(*where, states["states"], self.buffer.added)

    def _checkpoint(self) -> None:
        self.checkpoints.save(self.progress.step, self.state())

    def _fault_counts(self) -> dict[str, int]:
        model, agent = (guard.counts() for guard in self.planner.guards.values())
        env_faults = self.exploring_env.faults + self.evaluation_env.faults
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
