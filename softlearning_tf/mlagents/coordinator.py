"""A run's behaviours together: each gets a trainer when it first reports."""

import contextlib
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from dreamer_tf.engine.collector import Actor, Collector
from dreamer_tf.engine.driver import Work
from dreamer_tf.engine.status import Overview
from dreamer_tf.errors import RunError, UsageError
from dreamer_tf.runs import checkpoints, storage
from dreamer_tf.runs.console import Console
from dreamer_tf.symptoms import Symptoms
from softlearning_tf.mlagents import document, export
from softlearning_tf.mlagents.arena import GameArena
from softlearning_tf.mlagents.behavior import Behavior, Entry
from softlearning_tf.mlagents.config import AGENT, BehaviorConfig
from softlearning_tf.mlagents.curriculum import Curriculum
from softlearning_tf.mlagents.results import Results
from softlearning_tf.mlagents.run import Run
from softlearning_tf.mlagents.self_play import League
from softlearning_tf.mlagents.trainer import Shared, Trainer

_PATIENCE = 1000  # Game steps in which a behaviour is expected to appear.


def uses_xla(run: Run, config: BehaviorConfig, behavior: Behavior, on_gpu: bool) -> bool:
    """Small dense layers spend their time between operations, which XLA fuses."""
    is_plain = all(len(sensor.shape) == 1 and not sensor.is_goal for sensor in behavior.sensors)
    is_small = config.network_settings.hidden_units <= 128 and is_plain
    return on_gpu or (is_small and run.options.precision == "32")


class Coordinator:
    """The driver's `Trainer`. It is done once every behaviour is past its `max_steps`."""

    def __init__(
        self, run: Run, arena: GameArena, console: Console, on_gpu: bool, stored: Mapping[str, Any]
    ) -> None:
        """`stored` is the `shared_state` that a resumed run starts from."""
        self._run, self._arena, self._console, self._on_gpu = run, arena, console, on_gpu
        league, curriculum = League(arena.teams.__getitem__), Curriculum(run.document)
        checkpoints.restore_parts({"league": league, "curriculum": curriculum}, stored)
        self._shared = Shared(curriculum, league, stored.get("game_steps", 0))
        for name in curriculum.taught:
            console.say(f"[INFO] {curriculum.describe(name)}")
        self.trainers: dict[str, Trainer] = {}
        self._collector = Collector(arena, self._actor_for)
        self._seconds: dict[str, tuple[float, int]] = {}
        self._start = time.monotonic()

    @property
    def step(self) -> int:
        return self._steps()[0]

    @property
    def is_done(self) -> bool:
        is_training = any(trainer.is_training for trainer in self.trainers.values())
        return bool(self.trainers) and not (self._run.is_inference or is_training)

    def collect(self) -> None:
        with self._timed("env_step"):
            self._collector.step()
        self._shared.game_steps += 1
        for trainer in self._counted():
            for statistic in self._arena.statistics:
                trainer.summaries.note(statistic)

    def due(self) -> Work[None]:
        with self._timed("trainer_advance"):
            for trainer in self.trainers.values():
                yield from trainer.due()
            self._change_games()
            for trainer in self.trainers.values():
                trainer.save_if_due()

    def save(self, cause: Exception | None) -> None:
        if cause:
            self.finish(is_complete=False)
        elif not self._run.is_inference:
            for trainer in self._counted():
                trainer.save_extra()

    def overview(self, is_final: bool) -> Overview | None:
        if self._run.is_inference or not self.trainers:
            return None
        symptoms: Symptoms = {}
        for name, trainer in self.trainers.items():
            for key, symptom in self._arena.monotonies[name].symptoms(is_final).items():
                if key != "constant_reward" or list(trainer.config.reward_signals.on) == [
                    "extrinsic"
                ]:
                    named = symptom and symptom._replace(evidence=f"{name}: {symptom.evidence}")
                    symptoms[key] = symptoms.get(key) or named
        guards = {name: trainer.guard for name, trainer in self.trainers.items()}
        faults = max(trainer.env_faults for trainer in self._counted())
        return Overview(self._steps()[1], guards, symptoms, faults, self._arena.streaks.latest)

    def finish(self, is_complete: bool) -> None:
        """Saves each behaviour, even if another cannot be saved."""
        self._console.close()
        failures = []
        for trainer in self._counted():
            trainer.close()
            try:
                if not self._run.is_inference:
                    trainer.save(final=True, with_replay=not is_complete)
            except (RunError, OSError) as error:
                failures.append(error)
        if failures:
            raise failures[0]
        if self.trainers and not self._run.is_inference:
            self._run.results.save_timers(self._seconds, time.monotonic() - self._start)

    def _change_games(self) -> None:
        """Moves on to the lessons and the team whose time has come."""
        curriculum, trainers = self._shared.curriculum, self.trainers
        moved = curriculum.advance(
            {k: t.counters.step / t.config.max_steps for k, t in trainers.items()}
        )
        for name in moved:
            self._console.say(f"[INFO] {curriculum.describe(name)}")
        needs_reset = self._shared.league.advance() or any(moved.values())
        if moved or needs_reset:
            self._arena.change({name: curriculum.values[name] for name in moved}, needs_reset)
        if self._collector.count == _PATIENCE:
            for name in sorted(curriculum.awaited - trainers.keys()):
                self._console.warn(f"A lesson waits for {name}, which the game has not shown yet.")

    def _counted(self) -> Collection[Trainer]:
        """The trainers, with the games' faults brought up to date."""
        for trainer in self.trainers.values():
            trainer.env_faults = trainer.earlier_env_faults + self._arena.faults
        return self.trainers.values()

    def _actor_for(self, name: str) -> Actor[Entry]:
        behavior = self._arena.behaviors[name]
        run, config = self._run, document.behavior_config(self._run.document, name)
        start = run.document.checkpoint_settings
        if run.is_inference:  # It needs no demonstrations.
            plain = BehaviorConfig().reward_signals
            config = config.model_copy(update={"reward_signals": plain, "behavioral_cloning": None})
        xla = uses_xla(run, config, behavior, self._on_gpu)
        trainer = Trainer(
            run, name, config, behavior, xla, self._console, self._arena.spaces, self._shared
        )
        if start.resume and (state := trainer.files.to_resume(self._console.warn)):
            trainer.restore(require_fit(state, behavior, run.results.path))
            self._console.say(f"[INFO] {name}. Resuming from step {trainer.counters.step}.")
        elif source := self._first_weights(name, config):
            trainer.initialize(require_fit(source[1], behavior, source[0]), source[0])
            self._console.say(f"[INFO] {name}. Starting with the weights of {source[0]}.")
        elif run.is_inference:
            raise UsageError(f"{run.results.path} has no checkpoint of {name}.")
        elif start.resume:
            self._console.warn(f"The run has no checkpoint of {name}, so that starts anew.")
        if not (self.trainers or run.is_inference):
            self._begin_writing()
        trainer.start()
        self.trainers[name] = trainer
        self._console.start_progress(*self._steps())
        return trainer.actor(self._arena.note_sound)

    def _first_weights(self, name: str, config: BehaviorConfig) -> tuple[Any, Any] | None:
        """Where they come from, and the checkpoint."""
        start = self._run.document.checkpoint_settings
        files = Results(start.results_dir / (start.initialize_from or "")).files(name)
        if path := config.init_path:
            path = files.path / path if start.initialize_from and not path.exists() else path
            try:
                if "behavior" in (state := checkpoints.read(path)):
                    return path, state
            except (storage.DamagedFile, FileNotFoundError):
                pass
            raise UsageError(f"The init_path {path} is no sound .npz checkpoint of this trainer.")
        if not start.initialize_from:
            return None
        if found := files.to_resume(self._console.warn):
            return files.path, found
        raise UsageError(f"The run {start.initialize_from} has no checkpoint of {name}.")

    def _begin_writing(self) -> None:
        """Writes the run's first files. It comes late, so a start that fails overwrites nothing."""
        run = self._run
        if not run.document.checkpoint_settings.resume:
            run.results.clear()
        run.results.save_settings(AGENT, run.stored())
        run.results.save_configuration(run.document.model_dump(mode="json"))
        if not (export.has_onnx() or run.options.task):
            self._console.warn(f"{export.NEEDS_EXTRA} `softlearning export` can write it later.")

    def _steps(self) -> tuple[int, int]:
        """The steps so far and in all, summed over the behaviours."""
        pairs = [(t.counters.step, t.config.max_steps) for t in self.trainers.values()]
        return sum(min(pair) for pair in pairs), sum(total for _, total in pairs)

    @contextlib.contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        total, count = self._seconds.get(name, (0, 0))
        self._seconds[name] = total + time.monotonic() - start, count + 1


def require_fit(state: Mapping[str, Any], behavior: Behavior, source: Any) -> Mapping[str, Any]:
    if (theirs := Behavior.from_stored(state["behavior"]).outline) != behavior.outline:
        raise UsageError(f"The game has {behavior.outline}, but {source} was trained on {theirs}.")
    return state
