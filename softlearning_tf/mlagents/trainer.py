"""Trains one behaviour: takes its experience, runs the updates that are due, and saves."""

import abc
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.engine.collector import Collector
from dreamer_tf.engine.driver import Work, finished
from dreamer_tf.engine.stored_run import Checkpoint
from dreamer_tf.engine.trainer import TrainingState
from dreamer_tf.engine.updates import run_updates
from dreamer_tf.envs.steps import Steps, Trajectory, grown
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.config import GuardContext
from dreamer_tf.guard.recover.recovery import Guard
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.guard.update.program import Refused
from dreamer_tf.numerics import kernels, runtime
from dreamer_tf.replay.bounds import REWARD, OutlierBounds
from dreamer_tf.runs import checkpoints, storage
from dreamer_tf.runs.console import Console
from softlearning_tf.algorithms.pool import Arrays
from softlearning_tf.mlagents import export
from softlearning_tf.mlagents.agent import BehaviorAgent, Evaluated, ValueEstimator
from softlearning_tf.mlagents.arena import GameArena
from softlearning_tf.mlagents.config import AGENT, BehaviorConfig, flag_name
from softlearning_tf.mlagents.curriculum import Curriculum
from softlearning_tf.mlagents.demos import Demonstrations
from softlearning_tf.mlagents.policy import BatchedPolicy, Policy
from softlearning_tf.mlagents.rows import CLONING_RATE, ENTROPIES, MASKS, RATE, bounded
from softlearning_tf.mlagents.run import Run
from softlearning_tf.mlagents.self_play import OPPONENT, League, SelfPlay
from softlearning_tf.mlagents.summaries import ELO, BehaviorLogger

DECISION = "decision"  # Among the `extras` of steps: a row of `BatchedPolicy.decide`.
_LAST_RATE = 1e-10


@dataclasses.dataclass
class Counters:
    """`step` counts the decisions that have reached the trainer. SAC's two counts start at 1."""

    step: int = 0
    decisions: int = 0
    sac_updates: int = 1
    signal_updates: int = 1
    summarized_at: int = 0
    saved_at: int = 0
    has_met_mask: bool = False  # Whether the game has ever forbidden a choice.


@dataclasses.dataclass
class Shared:
    """The state that all behaviours share. Each checkpoint holds it, and the newest is used."""

    curriculum: Curriculum
    league: League
    game_steps: int = 0

    def state(self) -> dict[str, Any]:
        parts = {"curriculum": self.curriculum.state(), "league": self.league.state()}
        return parts | {"game_steps": self.game_steps}


class BehaviorTrainer(TrainingState):
    """Trains one behaviour. A subclass keeps the experience, and decides when to learn from it.

    It writes nothing until `start`; with --inference, only incidents.
    """

    def __init__(
        self,
        run: Run,
        name: str,
        config: BehaviorConfig,
        arena: GameArena,
        xla: bool,
        console: Console,
        shared: Shared,
    ) -> None:
        self.name, self.config, self.spec = name, config, arena.behaviors[name].spec
        self._run, self._shared, self._game = run, shared, arena.games[0]
        self.files, self.counters = run.results.files(name), Counters()
        self.seed = seed = seeds.integer(run.seed, f"behaviour {name}")
        self.log = log = BehaviorLogger(name, config, console)
        self.agent, mode = BehaviorAgent(config, self.spec, seed), run.options.check_numerics
        together = kernels.on_gpu() and not self.spec.images
        self.learner = Learner(self.agent, seed, mode=mode, xla=xla, together=together)
        self.bounds = bounds = OutlierBounds(run.options.outlier_factor, self._game.boxes, log.warn)
        deterministic = config.network_settings.deterministic or run.options.deterministic
        acting = functools.partial(
            BatchedPolicy, deterministic=deterministic, mode=mode, bounds=bounds
        )
        self._acting = acting(self.agent.policy)
        self._estimator = ValueEstimator(self.agent, bounds, mode, xla)
        recipe = self._identity() | {"agent": AGENT, "deterministic": deterministic}
        recipe["precision"] = run.options.precision
        where = self.files.incidents, None if run.is_inference else self.files.snapshots
        context = GuardContext(*where, recipe, "softlearning diagnose", log.warn, flag_name)
        self.guard = Guard(self.learner, run.options, context)
        super().__init__(AGENT, {"": self.guard}, arena, bounds=bounds)
        self.demos = Demonstrations(config, self.spec, seed, self._game.image_order)
        self.collector = Collector(
            self.act, self.recover, self._with_latest, self._forget, config.time_horizon
        )
        self._latest: Arrays = {DECISION: np.zeros((0, self._acting.width), "f")}  # By id.
        self._has_dropped_one = False

        def new_ghost() -> BatchedPolicy:
            with runtime.in_float32():  # A remedy for float16 would not reach it.
                return acting(Policy(config, self.spec, np.random.default_rng(0)))

        self.self_play = None
        if settings := config.self_play:
            self._latest[OPPONENT] = np.zeros(0, object)
            self.parts["self_play"] = self.self_play = SelfPlay(
                name, settings, shared.league, self._acting, new_ghost, lambda: self.step, seed
            )

    @abc.abstractmethod
    def add(self, evaluated: Evaluated, extras: Arrays) -> None:
        """Keeps a trajectory's experience. `extras` are those of its decisions."""

    @abc.abstractmethod
    def due_updates(self) -> Work[None]:
        """Runs the updates that are due, or skips them unless `is_training`."""

    @abc.abstractmethod
    def experience(self, is_needed: bool, is_complete: bool = False) -> dict[str, Any]:
        """Returns the buffer's part of a checkpoint. It `is_needed` for an exact resume."""

    @abc.abstractmethod
    def restore_experience(self, state: Mapping[str, Any], is_usable: bool) -> None:
        """Restores the buffer from a whole checkpoint, after the counters."""

    @property
    def step(self) -> int:
        return self.counters.step

    @property
    def is_training(self) -> bool:
        return not self._run.is_inference and self.step < self.config.max_steps

    @property
    def is_cloning(self) -> bool:
        cloning = self.config.behavioral_cloning
        return bool(cloning and not 0 < cloning.steps <= self.step)

    def start(self) -> None:
        """Begins to write. Call it once any stored state is loaded."""
        if not self._run.is_inference:
            self.files.path.mkdir(exist_ok=True)
            storage.remove_unfinished(self.files.path)
            self.files.set_damaged_aside()
            self.log.open(self.files.path)
        if self.self_play:
            self.self_play.start()
        self.guard.start()

    def act(self, steps: Steps) -> np.ndarray:
        """Returns the actions, and keeps each decision's log-probabilities and other extras."""
        self.counters.decisions += 1
        self.counters.has_met_mask |= not steps.extras[MASKS].all()
        key = seeds.key(self.seed, "action", self.counters.decisions)
        if self.self_play:
            self._latest[OPPONENT][steps.id] = self._shared.league.opposing()
        decisions = (self.self_play or self._acting).decide(steps, key)
        self._latest[DECISION][steps.id] = decisions
        return decisions[:, : self.spec.actions.size]

    def take(self, trajectory: Trajectory) -> None:
        if not self.self_play or self.self_play.is_learnt_from(trajectory):
            self._learn_from(trajectory)
        if trajectory.is_cut or trajectory.steps.is_last[-1]:
            self._forget(trajectory.episode)

    def due(self) -> Work[None]:
        """Does the updates and the summary that have fallen due."""
        config, counters = self.config, self.counters
        yield from self.due_updates()
        if (due := self.step - self.step % config.summary_freq) > counters.summarized_at:
            counters.summarized_at, lessons = due, self._shared.curriculum.numbers
            more = {f"Environment/Lesson Number/{name}": n for name, n in lessons.items()}
            more |= {f"Guard/{key}": count for key, count in self.fault_counts().items()}
            self.log.write(due, not self._run.is_inference and due <= config.max_steps, more)

    def update(self, batches: Sequence[Mapping[str, np.ndarray]]) -> list[dict[str, Any]]:
        return super().update([bounded(batch, self.bounds) for batch in batches])

    def rewards_of(self, batch: Mapping[str, np.ndarray]) -> np.ndarray:
        extrinsic = self.config.reward_signals.extrinsic
        return batch.get("rewards", np.zeros(1)) * (extrinsic.strength if extrinsic else 0)

    def note_metrics(self, metrics: Mapping[str, Any]) -> None:
        self.log.means.add({k if "/" in k else f"Guard/{k}": v for k, v in metrics.items()})

    def scheduled(self, first: float, last: float, end: int) -> np.ndarray:
        """Interpolates from `first` to `last` at step `end`. With 0, it stays at `first`."""
        share = min(self.step / end, 1) if end else 0
        return np.array(first + share * (last - first), np.float32)

    def rate(self) -> Arrays:
        settings = self.config.hyperparameters
        end = self.config.end_of(settings.learning_rate_schedule)
        first = settings.learning_rate
        return {RATE: self.scheduled(first, min(first, _LAST_RATE), end)}

    def clone(self) -> None:
        """Runs all passes of behavioural cloning over the demonstrations."""
        cloning, learner = self.config.behavioral_cloning, self.learner
        assert cloning
        first = cloning.strength * self.config.hyperparameters.learning_rate
        rate = {CLONING_RATE: self.scheduled(first, min(first, _LAST_RATE), cloning.steps)}
        for _ in range(cloning.num_epoch or 3):
            count, draw = self.demos.cloning_pass(learner.updates, rate)
            finished(run_updates(learner, count, draw, self.update))

    def state(self) -> dict[str, Any]:
        own = {"counters": dataclasses.asdict(self.counters), "run": self._shared.state()}
        return super().state() | self._identity() | own | {"barracuda": self._game.barracuda}

    def resume(self, checkpoint: Checkpoint) -> None:
        """Resumes from its own checkpoint. With --inference, it only takes the weights."""
        checkpoint.require_spec(self.spec)
        state, before = checkpoint.state, BehaviorConfig.model_validate(checkpoint.state["config"])
        self.counters = Counters(**state["counters"])
        if before.trainer_type != self.config.trainer_type:
            raise UsageError(
                f"{self.files.path} was trained with trainer_type {before.trainer_type}, so it "
                f"cannot resume with {self.config.trainer_type}."
            )
        if self._run.is_inference:
            if self.self_play and before.self_play:
                self.self_play.rating.elo = state["self_play"]["elo"]
            return self.initialize(checkpoint)
        checkpoint.require_weights_of(self.learner)
        # Cloning may have been switched on or off, which changes no weight.
        fresh, stored = self.learner.state()["optimizers"], state["learner"]["optimizers"]
        parts = {"learner": state["learner"] | {"optimizers": fresh | stored}}
        if fresh.keys() != stored.keys():
            parts["guard"] = state["guard"] | {"health": self.guard.health.state()}
        self.restore({**state, **parts}, fresh=() if before.self_play else ["self_play"])
        length = self.config.network_settings.sequence_length
        if not (fits := before.network_settings.sequence_length == length):
            self.log.warn("sequence_length has changed, so the buffer starts empty.")
        self.restore_experience(state, is_usable=fits)

    def initialize(self, checkpoint: Checkpoint) -> None:
        """Takes the policy's weights, which must fit, and those of other modules that do."""
        checkpoint.require_spec(self.spec)
        stored, mine, source = checkpoint.weights, self.learner.state()["weights"], checkpoint.path

        def shapes(weights: Mapping[str, np.ndarray], *modules: str) -> dict[str, Any]:
            return {k: v.shape for k, v in weights.items() if k.partition("/")[0] in modules}

        theirs, needed = (shapes(weights, "policy", "normalizer") for weights in (stored, mine))
        checkpoints.require_same_weights({key: stored[key] for key in theirs}, needed, source)
        for module in self.agent.modules:
            if (theirs := shapes(stored, module.name)) == shapes(mine, module.name):
                mine |= {key: stored[key] for key in theirs}
            elif not self._run.is_inference:
                self.log.warn(f"{source} has no matching {module.name}, so it starts from scratch.")
        self.learner.load_weights(mine)
        if self._run.is_inference:
            self.bounds.restore(checkpoint.state["bounds"])
        self.has_loaded_weights = checkpoint.has_learnt

    def save_if_due(self) -> None:
        interval = self.config.steps_between_checkpoints
        if self.is_training and self.step // interval > self.counters.saved_at // interval:
            self.save(final=False)

    def save_extra(self) -> None:
        """Writes `checkpoint.npz` with the replay, and keeps the one before in case of damage."""
        if self.files.checkpoint.exists():
            with storage.atomic(self.files.previous) as file:
                file.write(self.files.checkpoint.read_bytes())
        checkpoints.write(self.files.checkpoint, self.state() | self.experience(True))

    def save(self, final: bool, with_replay: bool = False) -> None:
        """Writes a numbered checkpoint too. A `final` one with no replay ends a complete run."""
        files, step = self.files, self.step
        self.counters.saved_at = step
        state = self.state() | self.experience(with_replay, final and not with_replay)
        for path in (files.at(step), files.checkpoint):
            checkpoints.write(path, state)
        files.previous.unlink(missing_ok=True)
        files.prune(self.config.keep_checkpoints, step)
        if not with_replay:
            self.after_checkpoint(final)
        if export.has_onnx() and Checkpoint(files.checkpoint, state).has_learnt:
            models = [files.at(step, ".onnx"), *[files.onnx] * final]
            export.write_onnx(state, *models)
            self.log.console.say(f"[INFO] Exported {models[-1]}")
        lessons = self._shared.curriculum.numbers
        more: dict[str, Any] = {name: {"lesson_num": number} for name, number in lessons.items()}
        if self.self_play:
            more[self.name] = {"elo": self.self_play.rating.elo}
        self._run.results.record_checkpoint(self.name, step, self.log.reward, final, more)

    def after_checkpoint(self, final: bool) -> None:
        """Follows a scheduled checkpoint, or the `final` one of a complete run."""

    def _with_latest(self, steps: Steps) -> Steps:
        """Adds to each row the extras of the decision that led to it."""
        size = max(steps.id.tolist()) + 1
        self._latest = {key: grown(table, size) for key, table in self._latest.items()}
        steps.extras |= {key: table[steps.id] for key, table in self._latest.items()}
        return steps

    def _learn_from(self, trajectory: Trajectory) -> None:
        steps, learns = trajectory.steps, self.is_training
        self.counters.step += len(steps) - 1
        self.log.score(trajectory)
        if steps.is_last[-1]:
            self._shared.curriculum.note(self.name, trajectory.score)
        if learns:
            seen = {key: x for key, x in steps.observation.items() if key not in self.spec.images}
            paid = np.append(0, steps.reward[1:]).astype(np.float32)
            self.bounds.add(seen | {REWARD: paid}, f"the trajectory that ends at step {self.step}")
            if normalizer := self.agent.policy.normalizer:
                vectors = [x[:-1] for x in self.bounds.apply(seen).values() if x.ndim == 2]
                normalizer.absorb(np.hstack(vectors))
        try:
            evaluated = self._estimator.evaluate(trajectory)
        except Refused as refused:
            self._has_dropped_one = True
            return self.recover(refused)
        if self._has_dropped_one:
            self._has_dropped_one = False
            self.guard.end_streak()
        extras = {key: steps.extras[DECISION][1:, at] for key, at in self._acting.extras.items()}
        if learns:
            self.add(evaluated, extras)
        self.log.add(trajectory, evaluated, float(extras[ENTROPIES].mean()))
        if self.self_play:
            self.log.means.add({ELO: self.self_play.rating.elo})

    def _forget(self, episode: int) -> None:
        for part in (self._estimator, self.log, self.self_play):
            if part:
                part.forget(episode)

    def _identity(self) -> dict[str, Any]:
        return {"config": self.config.model_dump(mode="json"), "spaces": self.spec.to_json()}
