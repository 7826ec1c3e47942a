"""Trains one behaviour: takes its experience, runs the updates that are due, and saves."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import yaml

from dreamer_tf import seeds
from dreamer_tf.engine.collector import Actor, Trajectory
from dreamer_tf.engine.driver import Work
from dreamer_tf.envs.arena import AgentId
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.recover.recovery import Guard
from dreamer_tf.guard.recover.report import GuardContext
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.guard.update.program import Refused
from dreamer_tf.numerics import kernels, runtime
from dreamer_tf.replay.bounds import REWARD, OutlierBounds
from dreamer_tf.runs import checkpoints, storage
from dreamer_tf.runs.board import Board
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.metrics import MetricsFile
from softlearning_tf.mlagents import export
from softlearning_tf.mlagents.acting import Acting
from softlearning_tf.mlagents.agent import Agent
from softlearning_tf.mlagents.behavior import Behavior, Entry
from softlearning_tf.mlagents.config import AGENT, BehaviorConfig, spell
from softlearning_tf.mlagents.curriculum import Curriculum
from softlearning_tf.mlagents.policy import Policy
from softlearning_tf.mlagents.ppo.schedule import Rollouts
from softlearning_tf.mlagents.results import has_learnt
from softlearning_tf.mlagents.rows import ENTROPIES
from softlearning_tf.mlagents.run import Run
from softlearning_tf.mlagents.sac.schedule import Replay
from softlearning_tf.mlagents.self_play import League, SelfPlay
from softlearning_tf.mlagents.summaries import ELO, BehaviorLogger, Summaries
from softlearning_tf.mlagents.updates import Schedule, Updates
from softlearning_tf.mlagents.values import ValueEstimator


@dataclasses.dataclass
class Shared:
    """What belongs to a whole run. Each behaviour's checkpoint holds it, and the newest counts."""

    curriculum: Curriculum
    league: League
    game_steps: int = 0

    def state(self) -> dict[str, Any]:
        parts = {"curriculum": self.curriculum.state(), "league": self.league.state()}
        return parts | {"game_steps": self.game_steps}


class Trainer:
    """Trains one behaviour. It writes nothing until `start`; with --inference, only incidents."""

    def __init__(
        self,
        run: Run,
        name: str,
        config: BehaviorConfig,
        behavior: Behavior,
        xla: bool,
        console: Console,
        spaces: Mapping[str, Any],
        shared: Shared,
    ) -> None:
        self.name, self.config, self.behavior, self._run = name, config, behavior, run
        self._voice, self.files, self._shared = (
            BehaviorLogger(name, console),
            run.results.files(name),
            shared,
        )
        self._seed = seed = seeds.integer(run.seed, f"behaviour {name}")
        self.agent, mode = Agent(config, behavior, seed), run.options.check_numerics
        together = kernels.on_gpu() and not any(sensor.is_image for sensor in behavior.sensors)
        self.learner = Learner(self.agent, seed, mode=mode, xla=xla, together=together)
        deterministic = config.network_settings.deterministic or run.options.deterministic
        self.bounds = bounds = OutlierBounds(run.options.outlier_factor, spaces, self._voice.warn)
        self._acting = Acting(self.agent.policy, deterministic, mode, bounds)
        self._appraise = ValueEstimator(self.agent, mode, xla, bounds)
        recipe = {
            "agent": AGENT,
            "precision": run.options.precision,
            "deterministic": deterministic,
        }
        where = self.files.incidents, None if run.is_inference else self.files.snapshots
        setting = GuardContext(
            *where, recipe | self._identity(), "softlearning diagnose", self._voice.warn, spell
        )
        self.guard = Guard(self.learner, run.options, setting)
        signals, kind = list(config.reward_signals.on), config.trainer_type
        self.summaries = Summaries(self._voice, signals, has_groups=kind == "poca")
        self.updates = Updates(config, behavior, self.guard, seed, self.summaries.means, bounds)
        self.counters = self.updates.counters
        self.schedule: Schedule = (
            Replay(self.updates, self.files, self._voice)
            if kind == "sac"
            else Rollouts(self.updates)
        )
        self._logs: tuple[Board, MetricsFile] | None = None
        self._has_loaded_weights = self._has_dropped_one = False
        self.earlier_env_faults = self.env_faults = 0
        self._parts: dict[str, checkpoints.Stateful] = {"bounds": bounds}

        def new_ghost() -> Acting:
            with runtime.in_float32():  # A remedy for float16 would not reach it.
                return Acting(
                    Policy(config, behavior, np.random.default_rng(0)), deterministic, mode, bounds
                )

        self.self_play = None
        if config.self_play:
            self._parts["self_play"] = self.self_play = SelfPlay(
                name,
                config.self_play,
                shared.league,
                self._acting,
                new_ghost,
                lambda: self.counters.step,
                seed,
            )

    @property
    def is_training(self) -> bool:
        return not self._run.is_inference and self.counters.step < self.config.max_steps

    def start(self) -> None:
        """Call it once any stored state is loaded."""
        if not self._run.is_inference:
            self.files.path.mkdir(exist_ok=True)
            storage.remove_unfinished(self.files.path)
            self.files.set_damaged_aside()
            self._logs = Board(self.files.path), MetricsFile(self.files.path / "metrics.jsonl")
            text = yaml.safe_dump(self._identity()["config"], sort_keys=False)
            self._logs[0].text(0, "Hyperparameters", f"```\n{text}```")
            self.schedule.start()
        if self.self_play:
            self.self_play.start()
        self.guard.start()

    def actor(self, on_experience: Callable[[AgentId], None]) -> Actor[Entry]:
        """How the collector reaches it. `on_experience` hears of each sound trajectory."""

        def take(trajectory: Trajectory[Entry]) -> None:
            self.take(trajectory)
            if not trajectory.is_cut:
                on_experience(trajectory.seat)

        return Actor(self.act, take, self._recover, self._forget, self.config.time_horizon)

    def act(self, trajectories: Sequence[Trajectory[Entry]]) -> np.ndarray:
        self.counters.decisions += 1
        key = seeds.key(self._seed, "action", self.counters.decisions)
        return (self.self_play.act if self.self_play else self._acting)(trajectories, key)

    def take(self, trajectory: Trajectory[Entry]) -> None:
        if not self.self_play or self.self_play.is_learnt_from(trajectory):
            self._learn_from(trajectory)
        if trajectory.is_cut or trajectory.steps[-1].done:
            self._forget(trajectory.episode)

    def due(self) -> Work[None]:
        """Does the updates and the summary that have fallen due."""
        config, counters = self.config, self.counters
        yield from self.schedule.due(self.is_training)
        if (due := counters.step - counters.step % config.summary_freq) > counters.summarized_at:
            counters.summarized_at, lessons = due, self._shared.curriculum.numbers
            more = {f"Environment/Lesson Number/{name}": n for name, n in lessons.items()}
            counts = self.guard.counts() | {"env_faults": self.env_faults}
            more |= {f"Guard/{key}": count for key, count in counts.items()}
            training = not self._run.is_inference and due <= config.max_steps
            self.summaries.write(due, training, more, self._logs)

    def save_if_due(self) -> None:
        counters, interval = self.counters, self.config.steps_between_checkpoints
        if self.is_training and counters.step // interval > counters.saved_at // interval:
            self.save(final=False)

    def state(self) -> dict[str, Any]:
        return self._identity() | {
            "counters": dataclasses.asdict(self.counters),
            "learner": self.learner.state(),
            "guard": self.guard.state(),
            "loaded": self._has_loaded_weights,
            "env_faults": self.env_faults,
            "run": self._shared.state(),
            **{name: part.state() for name, part in self._parts.items()},
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        vars(self.counters).update(state["counters"])
        if (kind := state["config"]["trainer_type"]) != self.config.trainer_type:
            raise UsageError(
                f"{self.files.path} was trained with trainer_type {kind}, so it cannot go on with "
                f"{self.config.trainer_type}."
            )
        if self._run.is_inference:
            if self.self_play and "self_play" in state:
                self.self_play.rating.elo = state["self_play"]["elo"]
            return self.initialize(state, self.files.path)
        shapes = {name: tuple(weight.shape) for name, weight in self.learner.weights.items()}
        checkpoints.require_same_weights(state["learner"]["weights"], shapes, self.files.path)
        # Cloning may have been switched on or off, which changes no weight.
        fresh = self.learner.state()["optimizers"]
        self.learner.restore(
            state["learner"] | {"optimizers": fresh | state["learner"]["optimizers"]}
        )
        is_same = fresh.keys() == state["learner"]["optimizers"].keys()
        self.guard.restore(
            state["guard"] | ({} if is_same else {"health": self.guard.health.state()})
        )
        before = BehaviorConfig.model_validate(state["config"]).network_settings
        if not (fits := before.sequence_length == self.config.network_settings.sequence_length):
            self._voice.warn("sequence_length has changed, so the buffer fills anew.")
        self.schedule.restore(state, with_experience=fits)
        checkpoints.restore_parts(self._parts, state)
        self.earlier_env_faults = self.env_faults = state.get("env_faults", 0)
        self._has_loaded_weights = state.get("loaded", False)

    def initialize(self, state: Mapping[str, Any], source: Any) -> None:
        """Takes the policy's weights, which must fit, and those of other modules that do."""
        stored, mine = state["learner"]["weights"], self.learner.state()["weights"]

        def of_modules(weights: Mapping[str, np.ndarray], *modules: str) -> dict[str, Any]:
            return {k: v for k, v in weights.items() if k.partition("/")[0] in modules}

        needed = {k: v.shape for k, v in of_modules(mine, "policy", "normalizer").items()}
        checkpoints.require_same_weights(of_modules(stored, "policy", "normalizer"), needed, source)
        for module in self.agent.modules:
            theirs, ours = (
                {k: v.shape for k, v in of_modules(x, module.name).items()} for x in (stored, mine)
            )
            if theirs == ours:
                mine |= of_modules(stored, module.name)
            elif not self._run.is_inference:
                self._voice.warn(f"{source} has no {module.name} that fits, so that starts anew.")
        self.learner.load_weights(mine)
        if self._run.is_inference:
            self.bounds.restore(state["bounds"])
        self._has_loaded_weights = has_learnt(state)

    def save_extra(self) -> None:
        """Writes `checkpoint.npz` with the replay, and keeps the one before in case of damage."""
        if self.files.checkpoint.exists():
            with storage.atomic(self.files.previous) as file:
                file.write(self.files.checkpoint.read_bytes())
        checkpoints.write(self.files.checkpoint, self.state() | self.schedule.experience(True))

    def save(self, final: bool, with_replay: bool = False) -> None:
        """Writes a numbered checkpoint too. A `final` one with no replay ends a complete run."""
        files, step = self.files, self.counters.step
        self.counters.saved_at = step
        is_complete = final and not with_replay
        state = self.state() | ({} if is_complete else self.schedule.experience(with_replay))
        for path in (files.at(step), files.checkpoint):
            checkpoints.write(path, state)
        files.previous.unlink(missing_ok=True)
        files.prune(self.config.keep_checkpoints, step)
        if not with_replay:
            self.schedule.after_checkpoint(final)
        if export.has_onnx() and has_learnt(state):
            export.write_onnx(state, files.at(step, ".onnx"), *([files.onnx] if final else []))
            shown = files.onnx if final else files.at(step, ".onnx")
            self._voice.console.say(f"[INFO] Exported {shown}")
        more: dict[str, dict[str, float]] = {
            name: {"lesson_num": number} for name, number in self._shared.curriculum.numbers.items()
        }
        if self.self_play:
            more[self.name] = {"elo": self.self_play.rating.elo}
        self._run.results.record_checkpoint(self.name, step, self.summaries.reward, final, more)

    def close(self) -> None:
        if self._logs:
            self._logs[0].close()

    def _learn_from(self, trajectory: Trajectory[Entry]) -> None:
        learns, normalizer = self.is_training, self.agent.policy.normalizer
        self.counters.step += len(trajectory.actions)
        self.summaries.score(trajectory)
        if trajectory.steps[-1].done:
            self._shared.curriculum.note(self.name, trajectory.score)
        if learns:
            steps, indices = trajectory.steps, enumerate(self.behavior.sensors)
            seen = {
                str(i): np.array([s.observations[i] for s in steps])
                for i, x in indices
                if not x.is_image
            }
            paid = np.array([0, *(step.reward for step in steps[1:])], np.float32)
            source = f"the trajectory that ends at step {self.counters.step}"
            self.bounds.add(seen | {REWARD: paid}, source)
            if normalizer:
                vectors = (x[:-1] for x in self.bounds.apply(seen).values() if x.ndim == 2)
                normalizer.absorb(np.hstack(list(vectors)))
        try:
            appraised = self._appraise(trajectory)
        except Refused as refused:
            self._has_dropped_one = True
            return self._recover(refused)
        if self._has_dropped_one:
            self._has_dropped_one = False
            self.guard.end_streak()
        extras = self._acting.extras_of(trajectory)
        if learns:
            self.schedule.add(appraised, extras)
        self.summaries.add(trajectory, appraised, float(extras[ENTROPIES].mean()))
        if self.self_play:
            self.summaries.means.add({ELO: self.self_play.rating.elo})

    def _recover(self, refused: Refused) -> None:
        self.guard.recover(refused, self.counters.step)

    def _forget(self, episode: int) -> None:
        for part in (self._acting, self._appraise, self.summaries, self.self_play):
            if part:
                part.forget(episode)

    def _identity(self) -> dict[str, Any]:
        return {"config": self.config.model_dump(mode="json"), "behavior": self.behavior.stored()}
