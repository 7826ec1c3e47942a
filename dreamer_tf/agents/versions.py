"""The agents that `--agent` chooses among. TensorFlow is imported only to build one."""

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dreamer_tf.agents.config import LoopConfig
from dreamer_tf.agents.v1.config import DreamerConfig
from dreamer_tf.agents.v3.config import DreamerV3Config
from dreamer_tf.envs.spaces import Spaces
from dreamer_tf.errors import UsageError

if TYPE_CHECKING:
    from dreamer_tf.agents.method import Method

DEFAULT = "v1"
CONFIGS: dict[str, type[LoopConfig]] = {"v1": DreamerConfig, "v3": DreamerV3Config}
_METHODS = {"v1": "DreamerMethod", "v3": "DreamerV3Method"}


def named_in(values: Mapping[str, Any]) -> str:
    agent = values.get("agent", DEFAULT)
    if not isinstance(agent, str) or agent not in CONFIGS:
        raise UsageError(f"--agent cannot be {agent!r}: it should be {' or '.join(CONFIGS)}.")
    return agent


def with_switches(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A run's stored settings, with the switches that they leave out because they are off."""
    return dict.fromkeys(CONFIGS[named_in(saved)].SWITCHES if saved else (), False) | dict(saved)


def config_from(values: Mapping[str, Any]) -> LoopConfig:
    kind = CONFIGS[agent := named_in(values)]
    for other, settings in CONFIGS.items():
        for name in values:
            if name in settings.model_fields and name not in kind.model_fields:
                raise UsageError(
                    f"--{name} is a flag of --agent {other}, which {agent} does not use."
                )
    return kind.from_values(values)


def build(config: LoopConfig, spaces: Spaces) -> "Method":
    module = importlib.import_module(f"dreamer_tf.agents.{config.agent}.method")
    return getattr(module, _METHODS[config.agent])(config, spaces)
