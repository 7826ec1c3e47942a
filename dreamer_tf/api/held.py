"""A run of `--agent` in memory: its trainer between pieces, and its model in float32."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dreamer_tf.engine.callbacks import Callback, Callbacks, Halted
from dreamer_tf.engine.evaluation import Scored
from dreamer_tf.engine.export import Exportable, export_finished_run
from dreamer_tf.engine.loop import assembly, command, system
from dreamer_tf.engine.loop.saved import Saved
from dreamer_tf.engine.options import EvaluationOptions
from dreamer_tf.envs import factories, rendering
from dreamer_tf.envs.tasks import Factory
from dreamer_tf.errors import Interrupted, UsageError
from dreamer_tf.replay.bounds import REWARD
from dreamer_tf.runs.checkpoints import Checkpoints
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.runs.status import ending_with_remedies

if TYPE_CHECKING:
    from dreamer_tf.deploy.serving import Serving
    from dreamer_tf.engine.loop.built import Built
    from dreamer_tf.engine.loop.playback import Player
    from dreamer_tf.engine.loop.trainer import AgentTrainer


class Held:
    """The checkpoint `latest` stands for the weights in memory. Only `train` looks for newer ones.

    Args:
        flags: What the user has chosen, with an absolute `logdir`.
    """

    def __init__(self, flags: Mapping[str, Any], factory: Factory | None) -> None:
        self._flags, self._factory, self._folder = flags, factory, RunFolder(flags["logdir"])
        self._piece, self._is_training = assembly.Piece(), False
        # Taken before it runs, since it may change its own variables, as a counter does.
        self._fingerprint = factories.fingerprint(factory) if factory else None
        self._stamp: object = None
        self._saved: Saved | None = None  # What the player was loaded from, if not the trainer.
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
        config, history = command.training_config(flags, self._factory), list[dict[str, float]]()
        if self._stamp != self._present_stamp():  # Another program has trained in the folder.
            self._forget()
        trainer, built = self._piece.trainer, self._piece.built
        loaded = self.player().weights if self._saved and not self._trainer else {}
        weights = {name: weight.numpy() for name, weight in loaded.items()}
        self._piece = assembly.Piece(
            Callbacks(callbacks), history, trainer, weights, built, self._fingerprint
        )
        self._is_training, self._copied = True, None
        try:
            rendering.draw_on(config.devices)
            task = assembly.task_of(config, self._factory)
            with ending_with_remedies(config.logdir), contextlib.suppress(Halted):
                assembly.train(config, task, None, False, self._piece)
        except Interrupted as stop:
            stop.args = (str(stop).replace("Run the same command", "Call train again"),)
            raise
        except BaseException:
            if self._piece.built and self._piece.built.has_trained:
                self._forget()  # What is on disk is known to be whole.
            raise
        finally:
            self._is_training, self._stamp = False, self._present_stamp()
            self._piece = assembly.Piece(trainer=self._piece.trainer, built=self._piece.built)
        if exports and steps in (None, self._end) and self._trainer:
            export_finished_run(self.policies("latest"), self._folder.export)
        return history

    def player(self) -> "Player":
        """It has the models that train if they are float32, and otherwise copies of them."""
        trainer, built = self._trainer, self._piece.built
        if not (trainer or self._player):
            self._stamp = self._present_stamp()
            saved, config = system.opened(self._flags, self._source())
            spaces = system.spaces_of(saved, config, self._flags, self._factory)
            system.start(self._flags, config)
        from dreamer_tf.engine.loop.playback import Player

        if trainer and built and (self._saved or not self._player or built is not self._followed):
            config, spaces, self._saved, self._copied = trainer.config, trainer.spaces, None, None
            shared = Player(built.method, config, spaces, 0) if built.is_plain else None
            self._player, self._followed = shared or Player.new(config, spaces), built
        elif not self._player:
            self._saved, self._player = saved, Player.restored(saved, config, spaces)
        player, followed = self._player, self._followed
        counts = trainer and (trainer.learner.updates, trainer.guard.faults, trainer.is_new)
        if followed and not followed.is_plain and (self._copied != counts or self._is_lent):
            for name, weight in player.weights.items():
                weight.assign(followed.weights[name].numpy())
        if trainer:
            player.step, player.config, self._copied = trainer.step, trainer.config, counts
            player.bounds = trainer.bounds
        return player

    def models(self) -> dict[str, Any]:
        """The models that train, or will. The caller may change their weights, or freeze them."""
        if not self._trainer and not self._followed:
            self._lend(self.player())
        assert self._piece.built
        self._is_lent = True
        return {module.name: module for module in self._piece.built.method.agent.modules}

    def _lend(self, loaded: "Player") -> None:
        """Gives the loaded weights to models that are built as `train` would build them."""
        from dreamer_tf.engine.loop.built import Built
        from dreamer_tf.engine.loop.playback import Player

        saved, spaces = command.saved_settings(self._flags), loaded.spaces
        config = command.resumed_config(saved, self._flags, to_train=False)
        device = system.start(self._flags, config)
        device = dataclasses.replace(device, replicas=device.replicas[: config.batch_size])
        precision = config.precision or device.default_precision(config.PREFERS_BFLOAT16)
        config = config.model_copy(update={"precision": precision}).fitted_to(spaces)
        built = Built(config, spaces, device, self._piece.built)
        assert self._saved
        self._saved.weights(config, spaces, built.method)  # Refuses settings that do not fit them.
        for name, weight in built.weights.items():
            weight.assign(loaded.weights[name].numpy())
        if built.is_plain:
            self._player = Player(built.method, loaded.config, spaces, loaded.step)
            self._player.bounds = loaded.bounds
        self._piece.built = self._followed = built

    def serving_source(self) -> object:
        """Changes whenever `serving` would return other models, or other limits."""
        limits = (player := self.player()).bounds.limits
        return player, {key: np.stack(limits[key]).tobytes() for key in limits.keys() - {REWARD}}

    def serving(self) -> tuple["Serving", dict[str, Any]]:
        return self.player().serving()

    def evaluate(self, options: EvaluationOptions) -> Scored:
        saved = self.saved(options.checkpoint)
        player = self.player() if options.checkpoint == "latest" else None
        return system.played(self._flags, options, saved, self._factory, player)[1]

    def policies(self, checkpoint: str) -> Sequence[Exportable]:
        if checkpoint != "latest":
            opened = system.opened(self._flags, checkpoint)
            return [system.exportable(*opened, self._flags, self._factory)]
        saved = self.saved(checkpoint)
        return [Exportable(saved.title, saved.has_learnt, self.serving)]

    def saved(self, checkpoint: str) -> Saved:
        if checkpoint != "latest":
            return Saved.find(self._folder.path, checkpoint, Console().warn)
        if trainer := self._trainer:
            return Saved(self._folder.checkpoints, trainer.state())
        weights = {name: weight.numpy() for name, weight in self.player().weights.items()}
        assert self._saved
        if not (state := self._saved.state):
            return self._saved
        return Saved(
            self._saved.path, {**state, "learner": state["learner"] | {"weights": weights}}
        )

    @property
    def _unit(self) -> str:
        """The setting that says where the run ends."""
        return "updates" if command.is_true(self._flags.get("offline")) else "steps"

    @property
    def _end(self) -> float | None:
        """The end that the user has chosen, if any."""
        return float(self._flags[self._unit]) if self._unit in self._flags else None

    @property
    def _trainer(self) -> "AgentTrainer | None":
        """None if it stopped before its weights were fitted to the data, or loaded."""
        trainer = self._piece.trainer
        return trainer if trainer and (self._is_training or not trainer.is_new) else None

    def _forget(self) -> None:
        self._piece.trainer = self._player = self._saved = self._followed = None

    def _present_stamp(self) -> object:
        episodes, paths = self._folder.episodes, Checkpoints(self._folder.checkpoints).paths()
        return [
            (path, path.stat().st_mtime_ns) for path in (episodes, *paths[-1:]) if path.exists()
        ]

    def _source(self) -> str:
        """Until it has trained, an agent is what it started from."""
        start: Path | None = self._flags.get("init_from")
        is_untrained = not Checkpoints(self._folder.checkpoints).paths()
        return os.fspath(start) if start and is_untrained else "latest"
