"""Writes `docs/flags.md` from the settings themselves. A test holds the page to this output."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dreamer_tf.agents.dreamer.forecasts import ImagineOptions
from dreamer_tf.consent import Consent
from dreamer_tf.engine.loop import agents
from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.engine.options import EvaluationOptions, ExportOptions, RunFlags, StatusOptions
from dreamer_tf.envs.config import TaskConfig
from dreamer_tf.guard.config import GuardConfig
from dreamer_tf.registry import AGENTS, DEFAULT_AGENT
from dreamer_tf.runs.plots.config import PlotConfig
from dreamer_tf.settings.flags import choices_of
from dreamer_tf.settings.schema import Settings
from dreamer_tf.sweep.config import SweepConfig
from softlearning_tf.exploration.config import MaxConfig
from softlearning_tf.mlagents.config import CheckpointSettings, EngineSettings, EnvSettings
from softlearning_tf.mlagents.run import Options

PAGE = Path(__file__).parents[2] / "docs/flags.md"
_HEAD = """\
<!-- Written by `scripts/parts/flag_tables.py`. Edit the settings' docstrings. -->

# Flags

Each flag is shown with its default; one without is off or unset. An agent's section lists only what
it adds or changes. `dreamer --agent NAME --help` prints all of one agent's flags.
"""


class Flag(NamedTuple):
    default: str
    choices: list[str]
    sentences: list[str]


Flags = dict[str, Flag]


def flags_of(*kinds: type[Settings]) -> Flags:
    return {
        name: Flag(
            "" if field.is_required() else _shown(field.get_default(call_default_factory=True)),
            choices_of(field.annotation),
            re.split(r"(?<=\w\.) ", " ".join((field.description or "").split())),
        )
        for kind in kinds
        for name, field in kind.model_fields.items()
        if name != "agent"
    }


def _shown(default: Any) -> str:
    if default is None or default is False or default in ((), {}, []):
        return ""
    if isinstance(default, float):
        return f"{default:g}"
    if isinstance(default, tuple):
        return " ".join(map(str, default))
    return json.dumps(default) if isinstance(default, dict) else str(default)


def _written(name: str, default: str, dashes: str = "--") -> str:
    joint = " " if " " in default else "="
    return f"`{dashes}{name}{joint}{default}`" if default else f"`{dashes}{name}`"


def _names(title: str, words: Iterable[str]) -> str:
    listed = ", ".join(words)
    return listed and f"{title} {listed}."


def _defaults(title: str, flags: Flags, dashes: str = "--") -> str:
    return _names(title, (_written(name, flag.default, dashes) for name, flag in flags.items()))


def _lacking(flags: Flags, others: Flags) -> str:
    return _names("It lacks", (f"`--{name}`" for name in sorted(others.keys() - flags.keys())))


def section(title: str, flags: Flags, known: Flags | None = None, note: str = "") -> str:
    """Lists the flags, without the sentences and defaults that `known` has already given."""
    lines, other_defaults = [], []
    for name, flag in flags.items():
        before = (known or {}).get(name, Flag("", [], []))
        if sentences := [each for each in flag.sentences if each not in before.sentences]:
            choices = [f"`{each}`" for each in flag.choices if each != flag.default]
            others = f" ({'or ' * bool(flag.default)}{', '.join(choices)})"
            is_new = choices and flag.choices != before.choices
            meaning = re.sub(r"([<*])", r"\\\1", " ".join(sentences))
            lines.append(f"- {_written(name, flag.default)}{others if is_new else ''}: {meaning}")
        elif flag.default != before.default:
            other_defaults.append(_written(name, flag.default))
    note = " ".join(filter(None, (note, _names("Other defaults:", other_defaults))))
    return "\n\n".join(filter(None, (f"## {title}", note, "\n".join(lines)))) + "\n"


def sections() -> Iterator[str]:
    task, guard, shared = flags_of(TaskConfig), flags_of(GuardConfig), flags_of(LoopConfig, Consent)
    v1, v3, ppo, sac, xqc, sql = (
        flags_of(agents.settings_of(name), Consent)
        for name in ("v1", "v3", "ppo", "sac", "xqc", "sql")
    )
    names = ", ".join(f"`{name}`" for name in AGENTS if name != DEFAULT_AGENT)
    note = (
        f"`--agent` is `{DEFAULT_AGENT}` (the default), {names} or your own `<module>:<class>`. "
        "`--configs` applies presets or YAML files, and `--flagfile` reads flags from a file."
    )
    yield section("Every agent", shared, task | guard, note)
    yield section("Environments", task)
    yield section("The guard", guard, note="ML-Agents and MAX have these too.")
    both = {k: x for k, x in v1.items() if k in v3 and x.sentences == v3[k].sentences}
    yield section("Both Dreamers", both, shared)
    yield section("Dreamer", v1, shared | both)
    yield section("DreamerV3", v3, shared | both)
    yield section("PPO", ppo, shared, _lacking(ppo, shared))
    yield section("SAC", sac, shared)
    for title, flags in (("XQC", xqc), ("SQL", sql)):
        yield section(title, flags, sac, f"It has SAC's flags. {_lacking(flags, sac)}")

    evaluate = flags_of(RunFlags, EvaluationOptions)
    yield section("evaluate", evaluate)
    for title, flags in (
        ("export", flags_of(RunFlags, ExportOptions)),
        ("imagine", flags_of(RunFlags, ImagineOptions)),
        ("status", flags_of(StatusOptions)),
    ):
        same = (f"`--{name}`" for name, flag in flags.items() if flag == evaluate.get(name))
        yield section(title, flags, evaluate, _names("As for `evaluate`:", same))
    yield section("sweep", flags_of(SweepConfig), note="Training flags apply to every run.")
    yield section("plot", flags_of(PlotConfig), note="Lists are separated by spaces.")

    unity = flags_of(EnvSettings, EngineSettings, CheckpointSettings)
    note = _defaults("`softlearning mlagents --help` explains those of `mlagents-learn`:", unity)
    yield section("ML-Agents", flags_of(Options), guard, f"{note} These are added:")
    keys = {name: flag for name, flag in flags_of(MaxConfig).items() if name not in guard}
    note = "Give these as `with key=value`. `softlearning max --help` explains each:"
    yield section("MAX", {}, note=_defaults(note, keys, dashes=""))


def page() -> str:
    return "\n".join([_HEAD, *sections()])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
