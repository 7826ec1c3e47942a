"""What a new run takes from the one that `--init_from` names: its settings, and its weights."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from dreamer_tf.engine.loop import agents
from dreamer_tf.engine.loop.checkpoint import AgentCheckpoint, require_same
from dreamer_tf.envs.config import NO_TASK, TaskConfig
from dreamer_tf.errors import UsageError
from dreamer_tf.replay.datasets.config import DatasetConfig
from dreamer_tf.settings.schema import Tag

if TYPE_CHECKING:
    from dreamer_tf.engine.loop.trainer import AgentTrainer

Arrays = Mapping[str, np.ndarray]

_OF_ONE_RUN = ("devices", "init_from", "relabel")
_OF_ONE_TASK = (
    "task", "env_kwargs", "eval_env_kwargs", "observation_keys", "camera", "time_limit",
    "keep_shorter_limit", "stop_at_return",
)  # fmt: skip
_OF_ITS_DATA = DatasetConfig.model_fields.keys() - TaskConfig.model_fields.keys()
_OF_ONE_SUITE = ("observation", "action_repeat", "render_quality")
_FITTED = ("action_dist", "expl", "frame_stack", "learning_rate")  # Unset, they follow the spaces.


def inherited(source: AgentCheckpoint, task: object, is_relabelled: bool) -> dict[str, Any]:
    """Returns the settings of `source` that hold for a new run on `task`, or on its own."""
    if not source.settings:  # The original has stored none.
        return {}
    before, left = source.settings["task"], {*_OF_ONE_RUN, *_followed_spaces(source)}
    if task not in (None, before) and before != NO_TASK:
        left |= {*_OF_ONE_TASK}
        if task != NO_TASK:
            is_related = str(task).split("_")[0] == before.split("_")[0]
            left |= {*_OF_ITS_DATA, *(() if is_related else _OF_ONE_SUITE)}
    if is_relabelled:  # Its data is the source's own episodes, as those were recorded.
        left = (left | _OF_ITS_DATA) - {"observation", "action_repeat"}
    settings = {name: value for name, value in source.settings.items() if name not in left}
    # Under other bounds, the policy's actions would mean something else.
    if source.spec and ((task or before) == NO_TASK or settings["action_bounds"]):
        settings["action_bounds"] = source.spec.actions.bounds
    return settings


def _followed_spaces(source: AgentCheckpoint) -> list[str]:
    """Names the settings that are as the spaces of `source` would choose. New ones choose anew."""
    stored = source.settings
    if not source.spec:
        return []
    unset = agents.config_from({name: x for name, x in stored.items() if name not in _FITTED})
    usual = unset.fitted_to(source.spec).stored()
    return [name for name in _FITTED if name in stored and stored[name] == usual[name]]


def fitting(weights: Arrays, wanted: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Returns the `weights` of each layer that has the shapes of the `wanted` one throughout."""
    shapes = {name: values.shape for name, values in weights.items()}
    misfits = {_layer(name) for name, x in wanted.items() if shapes.get(name) != tuple(x.shape)}
    return {name: weights[name] for name in wanted if _layer(name) not in misfits}


def load(source: AgentCheckpoint, trainer: "AgentTrainer", say: Callable[[str], None]) -> None:
    """Gives a new trainer the weights of `source`; with other spaces or sizes, those that fit."""
    config, spec, learner = trainer.config, trainer.spaces, trainer.learner
    for name in config.changed_since(source.settings, Tag.START):
        if name.startswith("initial_"):
            raise UsageError(f"--{name} only applies to new weights, not those of {source.path}.")
    kept = fitting(source.weights, learner.weights) if source.state else {}
    kept = {name: x for name, x in kept.items() if name.split("/")[0] not in config.new_modules}
    is_alike = not source.spec or source.spec.outline == spec.outline
    if not source.state or (is_alike and len(kept) == len(learner.weights) == len(source.weights)):
        learner.load_weights(source.weights_for(config, spec, trainer.method)[1])
        trainer.has_loaded_weights, trainer.is_new = source.has_learnt, False
        return say(f"Start with the weights of {source.path}.")

    # Another size shows in the shapes. Any other setting would change what a weight means.
    others = [k for k in config.tagged(Tag.WEIGHTS) if type(getattr(config, k)) is not int]
    others = [name for name in others if name != "expl_behavior"]  # It only adds networks.
    if source.spec and source.spec.actions.discrete != spec.actions.discrete:
        others = [name for name in others if name not in _FITTED]
    require_same(config, source.settings, others, f"weights in {source.path}")
    if not kept:
        raise UsageError(f"None of the weights in {source.path} fit this run's spaces and sizes.")
    learner.load_some_weights(kept)
    # Statistics of the observations stay only if those are the same.
    has_other_stack = source.settings.get("frame_stack") != getattr(config, "frame_stack", None)
    is_same = source.spec and source.spec.observations == spec.observations
    trainer.is_new = has_other_stack or not is_same
    anew = dict.fromkeys(_layer(name) for name in learner.weights if name not in kept)
    theirs = "" if is_alike or not source.spec else f", which are for {source.spec.outline}"
    rest = f" These layers start anew: {', '.join(anew)}." if anew else ""
    say(f"Start with {len(kept)} of the weights of {source.path}{theirs}.{rest}")


def _layer(weight: str) -> str:
    return weight.rpartition("/")[0]
