"""The flags of `--agent <module>:<class>`. Reading them imports none of that agent's code."""

from typing import Annotated

import pydantic

from dreamer_tf.engine.start import Workload
from dreamer_tf.envs.config import Keywords, ObservationKind
from dreamer_tf.envs.spec import Spec
from dreamer_tf.settings.schema import Count, Size
from softlearning_tf.algorithms.plain.config import TransitionConfig

_WIDTH = 1024  # The true one is unknown. This leaves the threads alone, and XLA off on a CPU.


class OwnConfig(TransitionConfig):
    agent: str
    """<module>:<class> of a dreamer_tf.Algorithm, or the name of its entry point."""
    agent_kwargs: Keywords = pydantic.Field(default_factory=dict)
    """Further keyword arguments of that class, as JSON."""
    observation: ObservationKind | None = None
    """What to learn from. Unset: image for dmc_ and atari_, and otherwise all that is given."""
    prefill: Count = 1000
    """Steps of random actions before training starts; at least one episode."""
    batch_size: Size = 64
    """Transitions in a batch."""
    cloning: Annotated[float, pydantic.Field(ge=0, le=0)] | None = None
    """Cannot be set, since your agent's losses are its own."""

    @property
    def wanted_observation(self) -> ObservationKind | None:
        return super(TransitionConfig, self).wanted_observation

    def spell(self, setting: str) -> str:
        """No flag sets the rate of a user's optimiser."""
        from dreamer_tf.guard.diagnose import advice

        return advice.in_words(setting) if setting.endswith("_lr") else super().spell(setting)

    def workload(self, spaces: Spec) -> Workload:
        return Workload(_WIDTH, _WIDTH, bool(spaces.images))
