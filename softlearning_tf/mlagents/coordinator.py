"""Trains a run's behaviours together. Each gets its trainer when it first reports."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

from dreamer_tf.engine.driver import Work
from dreamer_tf.engine.stored_run import Checkpoint
from dreamer_tf.engine.trainer import Trainer
from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import RunError, UsageError
from dreamer_tf.runs import storage
from dreamer_tf.runs.console import Console
from softlearning_tf.mlagents import document, export
from softlearning_tf.mlagents.arena import GameArena
from softlearning_tf.mlagents.config import AGENT, BehaviorConfig
from softlearning_tf.mlagents.curriculum import Curriculum
from softlearning_tf.mlagents.ppo.trainer import OnPolicyTrainer
from softlearning_tf.mlagents.results import Results
from softlearning_tf.mlagents.run import Run
from softlearning_tf.mlagents.sac.trainer import SACTrainer
from softlearning_tf.mlagents.self_play import League
from softlearning_tf.mlagents.trainer import BehaviorTrainer, Shared

_STEPS_TO_APPEAR = 1000  # Game steps in which a behaviour is expected to appear.


def uses_xla(run: Run, config: BehaviorConfig, spec: Spec, on_gpu: bool) -> bool:
    """Whether to compile updates. XLA fuses small dense layers, whose time goes between them."""
    is_plain = all(len(x.shape) == 1 and not x.is_goal for x in spec.observations.values())
    is_small = config.network_settings.hidden_units <= 128 and is_plain
    return on_gpu or (is_small and run.options.precision == "32")


class Coordinator(Trainer):
    """Advances all behaviours, until each is past its `max_steps`. Their steps are summed.

    Args:
        stored: The `shared_state` that the run starts from.
    """

    def __init__(
        self, run: Run, arena: GameArena, console: Console, on_gpu: bool, stored: Mapping[str, Any]
    ) -> None:
        super().__init__(AGENT, {}, arena)
        self._run, self._arena, self._console, self._on_gpu = run, arena, console, on_gpu
        league = League(lambda name: arena.behaviors[name].teams, stored["league"]["teams"])
        curriculum = Curriculum(run.document, stored["curriculum"])
        self._shared = Shared(curriculum, league, stored["game_steps"])
        for name in curriculum.taught:
            console.say(f"[INFO] {curriculum.describe(name)}")
        self.trainers: dict[str, BehaviorTrainer] = {}
        self.may_write = False
        self._seconds: dict[str, tuple[float, int]] = {}
        self._start = time.monotonic()

    @property
    def step(self) -> int:
        return sum(min(each.step, each.config.max_steps) for each in self.trainers.values())

    @property
    def end(self) -> int:
        return sum(each.config.max_steps for each in self.trainers.values())

    @property
    def is_done(self) -> bool:
        return self.may_write and self.step >= self.end

    def collect(self) -> None:
        with self._timed("env_step"):
            self._arena.step(lambda name: self.trainers.get(name) or self._add(name))
        self._shared.game_steps += 1
        for trainer in self.trainers.values():
            for statistic in self._arena.statistics:
                trainer.log.note(statistic)

    def due(self) -> Work[None]:
        with self._timed("trainer_advance"):
            for trainer in self.trainers.values():
                yield from trainer.due()
            self._change_games()
            for trainer in self.trainers.values():
                trainer.save_if_due()

    def save(self, cause: Exception | None = None) -> None:
        if cause:
            self.finish(is_complete=False)
        elif self.may_write:
            for trainer in self.trainers.values():
                trainer.save_extra()

    def finish(self, is_complete: bool) -> None:
        """Saves each behaviour, even if another cannot be saved."""
        self._console.close()
        if not self.may_write:
            return
        failures = []
        for trainer in self.trainers.values():
            trainer.log.close()
            try:
                trainer.save(final=True, with_replay=not is_complete)
            except (RunError, OSError) as error:
                failures.append(error)
        if failures:
            raise failures[0]
        self._run.results.save_timers(self._seconds, time.monotonic() - self._start)

    def _change_games(self) -> None:
        """Advances the curriculum and self-play, and sends the changes to the games."""
        curriculum, trainers = self._shared.curriculum, self.trainers
        moved = curriculum.advance({k: t.step / t.config.max_steps for k, t in trainers.items()})
        for name in moved:
            self._console.say(f"[INFO] {curriculum.describe(name)}")
        needs_reset = self._shared.league.advance() or any(moved.values())
        for game in self._arena.games if moved or needs_reset else ():
            game.change({name: curriculum.values[name] for name in moved}, needs_reset)
        if self._arena.count == _STEPS_TO_APPEAR:
            for name in sorted(curriculum.awaited - trainers.keys()):
                self._console.warn(f"A lesson waits for {name}, which the game has not shown yet.")

    def _add(self, name: str) -> BehaviorTrainer:
        """Builds, restores and starts the trainer of a behaviour that has just appeared."""
        run, console, behavior = self._run, self._console, self._arena.behaviors[name]
        config = document.behavior_config(run.document, name)
        resumes = run.document.checkpoint_settings.resume
        if run.is_inference:  # It needs no demonstrations.
            plain = BehaviorConfig().reward_signals
            config = config.model_copy(update={"reward_signals": plain, "behavioral_cloning": None})
        behavior.needs_rewards = list(config.reward_signals.on) == ["extrinsic"]
        kind = SACTrainer if config.trainer_type == "sac" else OnPolicyTrainer
        xla = uses_xla(run, config, behavior.spec, self._on_gpu)
        trainer = kind(run, name, config, self._arena, xla, console, self._shared)
        if resumes and (own := Checkpoint.to_resume(trainer.files, AGENT, console.warn)):
            trainer.resume(own)
            trainer.log.say(f"Resuming from step {trainer.step}.")
        elif source := self._first_weights(name, config):
            trainer.initialize(source)
            trainer.log.say(f"Starting with the weights of {source.path}.")
        elif run.is_inference:
            raise UsageError(f"{run.results.path} has no checkpoint of {name}.")
        elif resumes:
            console.warn(f"The run has no checkpoint of {name}, so it starts from scratch.")
        if not (self.trainers or run.is_inference):
            self._begin_writing()
        trainer.start()
        self.trainers[name], self.guards = trainer, {**self.guards, name: trainer.guard}
        self.earlier_env_faults = max(self.earlier_env_faults, trainer.earlier_env_faults)
        self.may_write = not run.is_inference
        console.start_progress(self.step, self.end)
        return trainer

    def _first_weights(self, name: str, config: BehaviorConfig) -> Checkpoint | None:
        """Reads the checkpoint that `init_path` or --initialize-from names for a behaviour."""
        start = self._run.document.checkpoint_settings
        files = Results(start.results_dir / (start.initialize_from or "")).files(name)
        if path := config.init_path:
            path = files.path / path if start.initialize_from and not path.exists() else path
            with contextlib.suppress(storage.DamagedFile, FileNotFoundError):
                return Checkpoint.read(path, AGENT)
            raise UsageError(
                f"The init_path {path} is not a valid .npz checkpoint of this trainer."
            )
        if not start.initialize_from:
            return None
        if found := Checkpoint.to_resume(files, AGENT, self._console.warn):
            return found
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

    @contextlib.contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        total, count = self._seconds.get(name, (0, 0))
        self._seconds[name] = total + time.monotonic() - start, count + 1
