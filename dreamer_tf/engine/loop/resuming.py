"""Loads what a run folder holds, or the weights that a new run starts with, into a trainer."""

from typing import TYPE_CHECKING

from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.engine.loop.saved import Saved, require_same
from dreamer_tf.runs import storage
from dreamer_tf.runs.checkpoints import Checkpoints
from dreamer_tf.runs.checkpoints import read as read_checkpoint
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder

if TYPE_CHECKING:
    from dreamer_tf.engine.loop.trainer import AgentTrainer

# Returns compare only under the same values of these.
_SCORE_SETTINGS = (
    "task", "action_repeat", "camera", "time_limit", "keep_shorter_limit", "env_kwargs",
    "eval_env_kwargs",
)  # fmt: skip


def resume(trainer: "AgentTrainer", folder: RunFolder, has_other_factory: bool) -> None:
    _load(trainer, folder)
    if _retire_best(trainer.checkpoints, trainer.config, trainer.console, has_other_factory):
        trainer.evaluated = None  # So that even a finished run chooses another.


def _retire_best(
    series: Checkpoints, config: LoopConfig, console: Console, has_other_factory: bool
) -> bool:
    """Sets the best checkpoint aside if it is damaged, or is from another form of the task."""
    try:
        best = read_checkpoint(series.best)
    except FileNotFoundError:
        return False
    except storage.DamagedFile as error:
        kept = storage.set_aside(series.best)
        console.warn(f"The best checkpoint is damaged ({error}), and is now {kept}.")
        return True
    before, now = best["settings"], config.stored()
    changed = [f"--{name}" for name in _SCORE_SETTINGS if before.get(name) != now.get(name)]
    if changed := changed + ["factory"] * has_other_factory:
        kept = storage.set_aside(series.best, f"best-step{best['step']}", ".npz")
        console.warn(
            f"With another {' and '.join(changed)}, returns do not compare, so the best checkpoint "
            f"is chosen anew. The earlier one is now {kept}."
        )
    return bool(changed)


def _load(trainer: "AgentTrainer", folder: RunFolder) -> None:
    """Loads our newest sound checkpoint, or else the original's, or else that of `init_from`."""
    config, console = trainer.config, trainer.console
    fitting = config, trainer.spaces, trainer.method
    if state := trainer.checkpoints.to_resume(console.warn):
        what = f"weights in {config.logdir}"
        require_same(config, state["settings"], config.EPISODE_SETTINGS, what)
        (saved := Saved(config.logdir, state)).weights(*fitting)
        trainer.has_loaded_weights = saved.has_loaded_weights
        trainer.restore(state)
        console.say(f"Load checkpoint after {trainer.learner.updates} updates.")
    elif folder.original_weights.exists():
        trainer.step, weights = trainer.method.original_weights(folder.original_weights)
        trainer.method.schedule.inherit(trainer.step)
        trainer.learner.load_weights(weights)
        trainer.has_loaded_weights = True
        console.say("Load checkpoint of the original program.")
    elif config.init_from:
        source = Saved.find(folder.path, str(config.init_from.absolute()), console.warn)
        trainer.learner.load_weights(source.weights(*fitting)[1])
        trainer.has_loaded_weights = source.has_learnt
        console.say(f"Start with the weights of {config.init_from}.")
    else:
        return
    trainer.is_new = False
