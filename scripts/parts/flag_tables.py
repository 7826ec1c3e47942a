"""Writes `docs/flags.md` from the settings themselves. A test holds the page to this output."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from dreamer_tf.agents.dreamer.forecasts import ImagineOptions
from dreamer_tf.consent import Consent
from dreamer_tf.engine.loop import agents
from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.engine.options import EvaluationOptions, ExportOptions, RunFlags, StatusOptions
from dreamer_tf.envs.config import TaskConfig
from dreamer_tf.guard.config import GuardConfig
from dreamer_tf.registry import AGENTS
from dreamer_tf.runs.plots.config import PlotConfig
from dreamer_tf.settings.flags import choices_of
from dreamer_tf.settings.schema import Settings
from dreamer_tf.sweep.config import SweepConfig
from softlearning_tf.exploration.config import MaxConfig
from softlearning_tf.mlagents.config import CheckpointSettings, EngineSettings, EnvSettings
from softlearning_tf.mlagents.run import Options

PAGE = Path(__file__).parents[2] / "docs/flags.md"
_HEAD = """\
<!-- Written by `.venv/bin/python scripts/parts/flag_tables.py`. Edit the settings' docstrings. -->

# Flags

Each command's `--help` shows the same. A flag's words may be joined by `-` or `_`.
`--configs` applies [presets](training.md#presets), and `--flagfile` inserts
[a file of flags](commands.md#files-that-you-write).
softlearning's own `run_example_local` has [its page](softlearning.md).
"""
Row = tuple[str, str, str]  # The name, the default and the meaning.


def rows_of(*kinds: type[Settings], without: Collection[Row] = ()) -> list[Row]:
    rows = []
    for name, field in (item for kind in kinds for item in kind.model_fields.items()):
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        meaning = " ".join((field.description or "").split())
        if choices := [f"`{choice}`" for choice in choices_of(field.annotation)]:
            meaning += f" One of {', '.join(choices)}."
        rows.append((name, _shown(default), re.sub(r"([<|*])", r"\\\1", meaning.strip())))
    return [row for row in dict.fromkeys(rows) if row not in without and row[0] != "agent"]


def _shown(default: Any) -> str:
    if default is None or default in ((), {}, []):
        return ""
    if isinstance(default, float):
        return f"{default:g}"
    if isinstance(default, tuple):
        return " ".join(map(str, default))
    return json.dumps(default) if isinstance(default, dict) else str(default)


def sections() -> Iterator[tuple[str, str, list[Row]]]:
    task, guard, shared = rows_of(TaskConfig), rows_of(GuardConfig), rows_of(LoopConfig)
    by_agent = {name: rows_of(agents.settings_of(name), without=shared) for name in AGENTS}
    further = "These are its own, or differ from the above."
    like_sac = "It has SAC's flags, with these differences."
    yield (
        "Every agent",
        f"`--agent` is {', '.join(f'`{name}`' for name in by_agent)} or "
        "[`<module>:<class>`](own-code.md#a-whole-agent). The default is `v1`.",
        rows_of(LoopConfig, Consent, without=task + guard),
    )
    yield "Environments", "[Environments](environments.md) has the details.", task
    yield "The guard", "ML-Agents and MAX have these too.", guard
    yield "Dreamer", further, by_agent["v1"]
    yield "DreamerV3", further, by_agent["v3"]
    lacking = {row[0] for row in shared} - agents.settings_of("ppo").model_fields.keys()
    note = f" It lacks {', '.join(f'`--{flag}`' for flag in sorted(lacking))}."
    yield "PPO", further + note, by_agent["ppo"]
    yield "SAC", further, by_agent["sac"]
    for name in ("xqc", "sql"):
        lacking = {row[0] for row in by_agent["sac"]} - agents.settings_of(name).model_fields.keys()
        note = f" It lacks {', '.join(f'`--{flag}`' for flag in sorted(lacking))}."
        yield name.upper(), like_sac + note, [x for x in by_agent[name] if x not in by_agent["sac"]]
    yield "evaluate", "", rows_of(RunFlags, EvaluationOptions)
    yield "export", "", rows_of(RunFlags, ExportOptions)
    yield "imagine", "", rows_of(RunFlags, ImagineOptions)
    yield "status", "", rows_of(StatusOptions)
    yield "sweep", "The trainer's flags go to every trial.", rows_of(SweepConfig)
    yield "plot", "Lists are separated by spaces.", rows_of(PlotConfig)
    unity = EnvSettings, EngineSettings, CheckpointSettings, Options
    yield "ML-Agents", "Flags beat the YAML.", rows_of(*unity, without=guard)
    yield "MAX", "Give these as `with key=value`.", rows_of(MaxConfig, without=guard)


def page() -> str:
    parts = [_HEAD]
    for title, note, rows in sections():
        dashes = "" if title == "MAX" else "--"
        lines = [f"| `{dashes}{name}` | {default} | {meaning} |" for name, default, meaning in rows]
        table = "\n".join(["| Flag | Default | Meaning |", "|---|---|---|", *lines])
        parts.append("\n\n".join(filter(None, (f"## {title}", note, table))) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
