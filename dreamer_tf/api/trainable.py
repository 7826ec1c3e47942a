"""The run behind an `Agent` that can train: a run of `--agent`, kept in memory between calls."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dreamer_tf.engine.evaluation import Scored
from dreamer_tf.engine.export import Exportable, export_finished_run
from dreamer_tf.engine.loop import command
from dreamer_tf.engine.loop.checkpoint import AgentCheckpoint
from dreamer_tf.engine.loop.session import AgentSession, LiveAgent
from dreamer_tf.engine.loop.stored_run import AgentRun
from dreamer_tf.engine.options import EvaluationOptions
from dreamer_tf.envs import factories
from dreamer_tf.envs.tasks import Factory
from dreamer_tf.errors import Interrupted, UsageError
from dreamer_tf.events import Callback, Callbacks, Halted
from dreamer_tf.replay.bounds import REWARD
from dreamer_tf.runs.checkpoints import Checkpoints
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder

if TYPE_CHECKING:
    from dreamer_tf.deploy.serving import Serving
    from dreamer_tf.engine.loop.built import Built
    from dreamer_tf.engine.loop.playback import Player
    from dreamer_tf.engine.loop.trainer import AgentTrainer


class TrainableRun:
    """A run that a program trains in sessions, and acts with between them.

    The checkpoint `latest` means the weights in memory. Only `train` looks for newer ones on disk.

    Args:
        flags: The user's settings, with an absolute `logdir`.
    """

    def __init__(self, flags: Mapping[str, Any], factory: Factory | None) -> None:
        self._flags, self._folder, self._is_training = flags, RunFolder(flags["logdir"]), False
        # The fingerprint comes first, since the function may change its own variables as it runs.
        self._live = LiveAgent(factory, factories.fingerprint(factory) if factory else None)
        self._stamp: object = None
        self._loaded: AgentRun | None = None  # What the player was loaded from, if not the trainer.
        self._player: Player | None = None
        self._followed: Built | None = None  # The models whose weights the player has.
        self._copied: object = None  # The trainer's counts when its weights were copied.
        self._is_lent = False  # Whether the program has the models, and may change them any time.

    def train(
        self, steps: float | None, callbacks: Sequence[Callback], exports: bool
    ) -> list[dict[str, float]]:
        if self._is_training:
            raise UsageError("A callback cannot train the agent that calls it.")
        flags = self._flags if steps is None else {**self._flags, self._unit: steps}
        live, history = self._live, list[dict[str, float]]()
        config = command.training_config(flags, live.factory)
        if self._stamp != self._present_stamp():  # Another program has trained in the folder.
            self._forget()
        loaded = self.player().weights if self._loaded and not self._trainer else {}
        live.weights = {name: weight.numpy() for name, weight in loaded.items()}
        live.callbacks, live.history = Callbacks(callbacks), history
        self._is_training, self._copied = True, None
        try:
            with AgentSession(config) as session, contextlib.suppress(Halted):
                session.resume_advice = "Call train again to resume."
                session.train(live)
        except BaseException as error:
            if live.built and live.built.has_trained and not isinstance(error, Interrupted):
                self._forget()  # The state in memory may be broken, unlike that on disk.
            raise
        finally:
            self._is_training, self._stamp, live.weights = False, self._present_stamp(), {}
        if steps and not history and self._trainer and self._trainer.step >= steps:
            done, unit = self._trainer.step, self._unit
            Console().warn(
                f"The run already has {done} {unit}, and train takes their total. For {steps:.0f} "
                f"more, call train({done + steps:.0f})."
            )
        if exports and steps in (None, self._end) and self._trainer:
            export_finished_run(self.policies("latest"), self._folder.export)
        return history

    def player(self) -> "Player":
        """Returns the agent in float32: the models that train, or else up-to-date copies."""
        trainer, built = self._trainer, self._live.built
        if not (trainer or self._player):
            self._stamp = self._present_stamp()
            run = self._opened(source := self._source())
            # The weights of `init_from` may be from another task.
            spec = (source != "latest" and run.checkpoint.spec) or run.spec()
            run.start()
            self._loaded, self._player = run, run.player(spec)
        from dreamer_tf.engine.loop.playback import Player

        if trainer and built and (self._loaded or not self._player or built is not self._followed):
            config, spaces, self._loaded, self._copied = trainer.config, trainer.spaces, None, None
            shared = Player(built.method, config, spaces, 0) if built.is_plain else None
            self._player, self._followed = shared or Player.new(config, spaces), built
        player, followed = self._player, self._followed
        assert player
        counts = trainer and (trainer.learner.updates, trainer.guard.faults, trainer.is_new)
        if followed and not followed.is_plain and (self._copied != counts or self._is_lent):
            for name, weight in player.weights.items():
                weight.assign(followed.weights[name].numpy())
        if trainer:
            player.step, player.config, self._copied = trainer.step, trainer.config, counts
            player.bounds = trainer.bounds
        return player

    def models(self) -> dict[str, Any]:
        """Returns the models that train. The caller may change their weights, or freeze them."""
        if not self._trainer and not self._followed:
            self._lend(self.player())
        assert self._live.built
        self._is_lent = True
        return {module.name: module for module in self._live.built.method.agent.modules}

    def _lend(self, loaded: "Player") -> None:
        """Builds the models as `train` would, and gives them the loaded weights."""
        from dreamer_tf.engine.loop.built import Built
        from dreamer_tf.engine.loop.playback import Player

        assert self._loaded
        saved, spaces = command.base_settings(self._flags), loaded.spaces
        config = command.resumed_config(saved, self._flags, to_train=False)
        device = self._loaded.start(config)
        precision = config.device_options.precision_on(device)
        config = config.model_copy(update={"precision": precision}).fitted_to(spaces)
        built = Built(config, spaces, device, self._live.built)
        self._loaded.checkpoint.weights_for(config, spaces, built.method)  # Refuses a misfit.
        for name, weight in built.weights.items():
            weight.assign(loaded.weights[name].numpy())
        if built.is_plain:
            self._player = Player(built.method, loaded.config, spaces, loaded.step)
            self._player.bounds = loaded.bounds
        self._live.built = self._followed = built

    def serving_source(self) -> object:
        """Returns a value that changes whenever `serving` would give other models or limits."""
        limits = (player := self.player()).bounds.limits
        return player, {key: np.stack(limits[key]).tobytes() for key in limits.keys() - {REWARD}}

    def serving(self) -> tuple["Serving", dict[str, Any]]:
        return self.player().serving()

    def evaluate(self, options: EvaluationOptions) -> Scored:
        run = self._opened(self.checkpoint(options.checkpoint))
        return run.played(options, self.player() if options.checkpoint == "latest" else None)[1]

    def policies(self, choice: str) -> Sequence[Exportable]:
        if choice != "latest":
            return [self._opened(choice).policy()]
        checkpoint = self.checkpoint(choice)
        return [Exportable(checkpoint.title, checkpoint.has_learnt, self.serving)]

    def checkpoint(self, choice: str) -> AgentCheckpoint:
        if choice != "latest":
            return AgentCheckpoint.find(self._folder.path, choice, Console().warn)
        if trainer := self._trainer:
            return AgentCheckpoint(self._folder.checkpoints, trainer.state())
        weights = {name: weight.numpy() for name, weight in self.player().weights.items()}
        assert self._loaded
        if not (state := (loaded := self._loaded.checkpoint).state):
            return loaded
        learner = state["learner"] | {"weights": weights}
        return AgentCheckpoint(loaded.path, {**state, "learner": learner})

    def _opened(self, checkpoint: str | AgentCheckpoint) -> AgentRun:
        return AgentRun(self._flags, checkpoint, self._live.factory)

    @property
    def _unit(self) -> str:
        """The setting that says where the run ends."""
        return "updates" if command.is_true(self._flags.get("offline")) else "steps"

    @property
    def _end(self) -> float | None:
        """The value of that setting, if the user has given one."""
        return float(self._flags[self._unit]) if self._unit in self._flags else None

    @property
    def _trainer(self) -> "AgentTrainer | None":
        """The trainer, unless it stopped before its weights were calibrated or loaded."""
        trainer = self._live.trainer
        return trainer if trainer and (self._is_training or not trainer.is_new) else None

    def _forget(self) -> None:
        self._live.trainer = self._player = self._loaded = self._followed = None

    def _present_stamp(self) -> object:
        episodes, paths = self._folder.episodes, Checkpoints(self._folder.checkpoints).paths()
        return [
            (path, path.stat().st_mtime_ns) for path in (episodes, *paths[-1:]) if path.exists()
        ]

    def _source(self) -> str:
        """Returns the checkpoint to load: that of `init_from`, until the run has its own."""
        start: Path | None = self._flags.get("init_from")
        is_untrained = not Checkpoints(self._folder.checkpoints).paths()
        if is_untrained and not (start or self._folder.original_weights.exists()):
            raise UsageError("This agent has no weights yet. Call train first, or use Agent.load.")
        return os.fspath(start) if start and is_untrained else "latest"
