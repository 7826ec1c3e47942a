"""The settings that both Dreamers have."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic

from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.settings.schema import Amount, Count, ObjectName, Size, Tag, UserPath

_OF_THE_EXPLORER = ("expl_until", "expl_intr_scale", "expl_extr_scale", "disag_models")
HOOKS = ("encoder", "extra_loss", "reconstruction_loss", "actor_loss", "reward_bonus")

_Behavior = Annotated[
    Literal["greedy", "plan2explore"], pydantic.BeforeValidator(lambda name: str(name).lower())
]


class WorldModelConfig(LoopConfig):
    HAS_WORLD_MODEL = True

    rec_scale: Amount = 1.0
    """Weight of the reconstruction loss."""
    rec_entries: Count = 0
    """Scale each reconstruction loss as if the observation had this many values, so that one
    setting suits states and images. 0 sums over the actual values."""
    reward_grad: bool = True
    """Let rewards shape the latent state. Without it, they only train the heads."""
    relabel: Annotated[UserPath | None, Tag.START] = None
    """Another run's folder. A new run takes its world model and its episodes, and learns the task
    of --dataset_reward in --updates, with no simulator."""

    expl_behavior: Annotated[_Behavior, Tag.WEIGHTS] = "greedy"
    """With plan2explore, a second actor collects, and seeks what the model cannot yet predict."""
    expl_until: Count = 0
    """The step at which the task's actor takes over from the explorer; 0 is never."""
    expl_intr_scale: Amount = 1.0
    """Weight of the ensemble's disagreement in the explorer's reward."""
    expl_extr_scale: Amount = 0.0
    """Weight of the task's reward in the explorer's."""
    disag_models: Annotated[Size, pydantic.Field(ge=2), Tag.WEIGHTS] = 10
    """Networks in the explorer's ensemble."""
    bonus_lr: Amount = 3e-4
    """Learning rate of that ensemble, and of the weights of a --reward_bonus."""

    encoder: ObjectName | None = None
    """<module>:<function> that returns a Keras model, to take the place of the encoders."""
    extra_loss: ObjectName | None = None
    """<module>:<function or layer> for a further loss term, from the latents and their batch."""
    reconstruction_loss: ObjectName | None = None
    """<module>:<function or layer> that trains the latents in place of the decoders' loss."""
    actor_loss: ObjectName | None = None
    """<module>:<function> that takes the place of the actor's loss."""
    reward_bonus: ObjectName | None = None
    """<module>:<function or layer> whose bonus is added to imagined rewards."""

    @pydantic.model_validator(mode="after")
    def _uses_its_settings(self) -> Self:
        unused = () if self.has_explorer else _OF_THE_EXPLORER
        for name in (*unused, *(() if self.has_bonus else ["bonus_lr"])):
            if getattr(self, name) != type(self).model_fields[name].default:
                other = "--reward_bonus or " * (name == "bonus_lr")
                raise ValueError(f"--{name} needs {other}--expl_behavior plan2explore")
        if self.has_explorer and self.offline:
            raise ValueError("--expl_behavior plan2explore collects, so it rules out --offline")
        if 0 < self.expl_until <= self.prefill_steps:
            raise ValueError("--expl_until must be above --prefill, or the explorer never acts")
        if self.imitates and (self.actor_loss or self.reward_bonus):
            raise ValueError("--actor_loss and --reward_bonus need a dataset with rewards")
        return self

    @property
    def has_explorer(self) -> bool:
        return self.expl_behavior == "plan2explore"

    @property
    def has_bonus(self) -> bool:
        return self.has_explorer or bool(self.reward_bonus)

    @classmethod
    def not_inherited(cls, settings: Mapping[str, Any], is_offline: bool) -> tuple[str, ...]:
        if not is_offline and str(settings.get("expl_behavior")).lower() != "greedy":
            return ()
        # A new task's reward is the whole one.
        has_bonus = settings.get("reward_bonus") and not settings.get("relabel")
        bonus = () if has_bonus else ("reward_bonus", "bonus_lr")
        return "expl_behavior", *_OF_THE_EXPLORER, *bonus

    @property
    def needs_rewards(self) -> bool:
        return not self.has_explorer or bool(self.expl_until or self.expl_extr_scale)

    @property
    def new_modules(self) -> tuple[str, ...]:
        return ("reward", "actor", "value", "slow_value", "return_range") if self.relabel else ()

    def flag_name(self, setting: str) -> str:
        """The explorer's optimisers have the rates of the task's."""
        is_rate = setting.endswith("_lr")
        return super().flag_name(setting.removeprefix("expl_") if is_rate else setting)
