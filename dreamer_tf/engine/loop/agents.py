"""The agents that `--agent` chooses among. TensorFlow is imported only to build one."""

import pkgutil
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.registry import AGENTS, DEFAULT_AGENT, USERS_AGENT, is_users

if TYPE_CHECKING:
    from dreamer_tf.engine.loop.method import Method


class _Configs(Mapping[str, type[LoopConfig]]):
    """Each agent's settings, which are imported when asked for. It lists only our own agents."""

    def __getitem__(self, agent: str) -> type[LoopConfig]:
        return pkgutil.resolve_name(AGENTS.get(agent, USERS_AGENT).config)

    def __iter__(self) -> Iterator[str]:
        return iter(AGENTS)

    def __len__(self) -> int:
        return len(AGENTS)


CONFIGS = _Configs()


def all_configs() -> list[type[LoopConfig]]:
    return [*CONFIGS.values(), pkgutil.resolve_name(USERS_AGENT.config)]


def named_in(values: Mapping[str, Any], flag: str = "--agent") -> str:
    agent = values.get("agent", DEFAULT_AGENT)
    if not (is_users(agent) or (isinstance(agent, str) and agent in AGENTS)):
        raise UsageError(
            f"{flag} cannot be {agent!r}: it should be {', '.join(AGENTS)} or <module>:<class>."
        )
    return agent


def config_from(values: Mapping[str, Any]) -> LoopConfig:
    kind = CONFIGS[agent := named_in(values)]
    for name in (name for name in values if name not in kind.model_fields):
        for other, settings in CONFIGS.items():
            if name in settings.model_fields:
                raise UsageError(
                    f"--{name} is a flag of --agent {other}, which {agent} does not use."
                )
    return kind.from_values(values)


def build(config: LoopConfig, spaces: Spec) -> "Method":
    return pkgutil.resolve_name(AGENTS.get(config.agent, USERS_AGENT).method)(config, spaces)
