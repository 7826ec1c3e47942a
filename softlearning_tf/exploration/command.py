"""`softlearning max`: reads Sacred's `with key=value` arguments and flags into a config."""

import json
import os
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dreamer_tf import consent
from dreamer_tf.engine.options import Resuming, require_choice
from dreamer_tf.errors import UsageError
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.settings import presets
from dreamer_tf.settings.flags import CommandLine
from dreamer_tf.settings.schema import Tag
from softlearning_tf.exploration import system
from softlearning_tf.exploration.config import AGENT, MODES, MaxConfig
from softlearning_tf.exploration.environments import code_of

_USAGE = """\
Explores with MAX, or resumes the run in --logdir.

usage: softlearning max with NAMED_CONFIG ... key=value ... [--flag value ...]
       softlearning max print_config with ...

Name a mode: max_explore, random_explore or exploit. Add cpu for sizes that suit two cores, debug to
check an installation, paper for the paper's extra tanh, or a YAML file of keys. Every key is also a
flag. Keys and flags override named configs, which override a resumed run's settings.
"""


def main(words: Sequence[str]) -> None:
    only_print = "print_config" in words[:1]
    if config := read_config(words[only_print:], will_run=not only_print):
        print("Configuration:")
        for key, value in sorted(config.model_dump(mode="json").items()):
            print(f"  {key} = {value!r}")
        if not only_print:
            system.train(config)


def read_config(words: Sequence[str], will_run: bool = True) -> MaxConfig | None:
    """Resolves the settings, or prints the help and returns None. Writes no file of the run."""
    kinds = MaxConfig, Resuming, consent.Consent
    line = CommandLine(kinds, presets.names(AGENT), aliases={"dump_dir": "logdir"})
    given, names = line.parse_sacred(words or ["--help"])
    if line.shows_help(given, _USAGE):
        return None
    chosen = line.unaliased(presets.load(AGENT, names)) | given
    allowed = consent.Consent.taken_from(chosen)
    config = _resolved(chosen, Resuming.choice_in(chosen))
    if will_run:
        saved = RunFolder(config.logdir).saved_settings(AGENT) if config.logdir else {}
        stored = code_of(str(saved.get("env_name")), saved.get("env_kwargs")) if saved else None
        code = code_of(config.env_name, config.env_kwargs)
        consent.require(code, config.logdir or Path(), allowed, chosen, stored)
    return config


def _resolved(chosen: dict[str, Any], old_episodes: str | None) -> MaxConfig:
    """Merges `chosen` into a resumed run's settings, and picks a folder and a seed if unset."""
    logdir = Path(os.path.expanduser(str(chosen["logdir"]))) if chosen.get("logdir") else None
    saved = RunFolder(logdir).saved_settings(AGENT) if logdir else {}
    no_mode = dict.fromkeys(MODES, False) if chosen.keys() & MODES else {}
    config = MaxConfig.from_values(saved | no_mode | chosen)
    if saved and logdir and any(RunFolder(logdir).checkpoints.glob("*.npz")):
        before = MaxConfig.from_values(saved)
        for key in ("mode", *config.tagged(Tag.EPISODES), *config.tagged(Tag.WEIGHTS)):
            if getattr(before, key) != getattr(config, key):
                raise UsageError(
                    f"{logdir} was trained with {key}={getattr(before, key)}, so it cannot resume "
                    f"with {getattr(config, key)}. Give another --logdir."
                )
        keys = config.tagged(Tag.ENVIRONMENT)
        other = [key for key in keys if getattr(before, key) != getattr(config, key)]
        changes = [f"{key}={json.dumps(getattr(before, key))}" for key in other]
        require_choice(old_episodes, logdir, changes, "another --logdir to start a new run")
    name = f"{time.strftime('%Y%m%d%H%M%S')}_{os.getpid()}"
    drawn = {
        "logdir": logdir or (config.self_dir or Path()) / "logs" / name,
        "seed": secrets.randbelow(10**9) if config.seed is None else config.seed,
    }
    return config.model_copy(update=drawn)
