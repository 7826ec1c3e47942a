"""The agents that `--agent` chooses among. TensorFlow is imported only to build one."""

import pkgutil
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from dreamer_tf import own_code
from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import UsageError

if TYPE_CHECKING:
    from dreamer_tf.engine.loop.method import Method


class _Entry(NamedTuple):
    """An agent's `LoopConfig` and its `Method`, each as `module:object`."""

    config: str
    method: str


_V1, _V3 = "dreamer_tf.agents.dreamer.v1", "dreamer_tf.agents.dreamer.v3"
_PLAIN = "softlearning_tf.algorithms.plain"
_AGENTS = {
    "v1": _Entry(f"{_V1}.config:DreamerConfig", f"{_V1}.method:DreamerMethod"),
    "v3": _Entry(f"{_V3}.config:DreamerV3Config", f"{_V3}.method:DreamerV3Method"),
    "sac": _Entry(f"{_PLAIN}.config:PlainSACConfig", f"{_PLAIN}.method:PlainMethod"),
    "sql": _Entry(f"{_PLAIN}.config:PlainSQLConfig", f"{_PLAIN}.method:PlainMethod"),
    "xqc": _Entry(f"{_PLAIN}.config:PlainXQCConfig", f"{_PLAIN}.method:PlainMethod"),
}
_OWN = _Entry(f"{_PLAIN}.own_config:OwnConfig", f"{_PLAIN}.own:OwnMethod")


class _Configs(Mapping[str, type[LoopConfig]]):
    """Each agent's settings, which are imported when asked for. It lists only our own agents."""

    def __getitem__(self, agent: str) -> type[LoopConfig]:
        return pkgutil.resolve_name(_AGENTS.get(agent, _OWN).config)

    def __iter__(self) -> Iterator[str]:
        return iter(_AGENTS)

    def __len__(self) -> int:
        return len(_AGENTS)


DEFAULT = "v1"
CONFIGS = _Configs()


def all_configs() -> list[type[LoopConfig]]:
    return [*CONFIGS.values(), pkgutil.resolve_name(_OWN.config)]


def is_users(agent: object) -> bool:
    """Whether it is a `module:class`, or the entry point of an installed package."""
    if not isinstance(agent, str) or agent in _AGENTS:
        return False
    return all(agent.rpartition(":")) or own_code.entry_point(agent) is not None


def named_in(values: Mapping[str, Any], flag: str = "--agent") -> str:
    agent = values.get("agent", DEFAULT)
    if not (is_users(agent) or (isinstance(agent, str) and agent in _AGENTS)):
        raise UsageError(
            f"{flag} cannot be {agent!r}: it should be {', '.join(_AGENTS)} or <module>:<class>."
        )
    return agent


def with_switches(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A run's stored settings, with the switches that they leave out because they are off."""
    return {**CONFIGS[named_in(saved)].SWITCHES, **saved} if saved else {}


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
    return pkgutil.resolve_name(_AGENTS.get(config.agent, _OWN).method)(config, spaces)
