"""The agents that `--agent` chooses among. TensorFlow is imported only to build one."""

import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import UsageError, synonyms
from dreamer_tf.registry import AGENTS, DEFAULT_AGENT, USERS_AGENT, is_users

if TYPE_CHECKING:
    from dreamer_tf.engine.loop.method import Method


def settings_of(agent: str) -> type[LoopConfig]:
    """Imports the class of an agent's settings."""
    return pkgutil.resolve_name(AGENTS.get(agent, USERS_AGENT).config)


def all_configs() -> list[type[LoopConfig]]:
    return [*map(settings_of, AGENTS), pkgutil.resolve_name(USERS_AGENT.config)]


def named_in(values: Mapping[str, Any], flag: str = "--agent") -> str:
    agent = values.get("agent", DEFAULT_AGENT)
    if not (is_users(agent) or (isinstance(agent, str) and agent in AGENTS)):
        raise UsageError(
            f"{flag} cannot be {agent!r}: it should be {', '.join(AGENTS)} or <module>:<class>."
        )
    return agent


def config_from(values: Mapping[str, Any]) -> LoopConfig:
    kind = settings_of(agent := named_in(values))
    for name in (name for name in values if name not in kind.model_fields):
        for other in AGENTS:
            if name in settings_of(other).model_fields:
                raise UsageError(
                    f"--{name} is a flag of --agent {other}, which {agent} does not use."
                    + synonyms(name, map("--{}".format, kind.model_fields))
                )
    return kind.from_values(values)


def build(config: LoopConfig, spaces: Spec) -> "Method":
    method = pkgutil.resolve_name(AGENTS.get(config.agent, USERS_AGENT).method)(config, spaces)
    if config.lr_schedule:
        from dreamer_tf.guard.update.own import own_schedule

        schedule = own_schedule(config.lr_schedule)
        for optimizer in method.agent.optimizers:
            optimizer.schedule = schedule
    return method
