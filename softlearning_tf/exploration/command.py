"""`softlearning max`: Sacred's `with` grammar and absl flags, to a config."""

import ast
import contextlib
import json
import os
import re
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dreamer_tf import consent
from dreamer_tf.engine.options import Resuming, require_choice
from dreamer_tf.errors import UsageError
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.settings import flag_files, presets
from dreamer_tf.settings.flags import CommandLine
from softlearning_tf.exploration import system
from softlearning_tf.exploration.config import AGENT, MODES, MaxConfig
from softlearning_tf.exploration.environments import code_of

_USAGE = """\
Explores with MAX, or resumes the run in --logdir.

usage: softlearning max with NAMED_CONFIG ... key=value ... [--flag value ...]
       softlearning max print_config with ...

Begin with max_explore, random_explore or exploit. Then cpu fits two cores, debug checks an
installation, paper restores the paper's extra tanh, and a YAML file holds keys of your own.
Every key is also a flag. Keys and flags beat named configs, which beat a resumed run's settings.
"""
# What the stored transitions, and the stored weights, were made with.
_FIXED = (
    "env_name", "squash_actions", "buffer_file", "ensemble_size", "n_hidden", "n_layers",
    "non_linearity", "policy_n_hidden", "benchmark_utility", "observation_keys",
)  # fmt: skip
_ENVIRONMENT = ("env_kwargs", "env_noise_stdev")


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
    line = CommandLine([MaxConfig, Resuming, consent.Consent], presets.names(AGENT))
    words = [re.sub("^--dump[-_]dir", "--logdir", word) for word in flag_files.expanded(words)]
    flags, rest = line.parse_with_words(words or ["--help"])
    if flags.pop("help", False):
        print(_USAGE, line.help(), sep="\n")
        return None
    if rest and rest[0] != "with":
        raise UsageError(f"Unexpected argument {rest[0]!r}. Named configs and keys follow `with`.")
    settings = [word for word in rest[1:] if "=" in word and not presets.is_file(word)]
    names = [word for word in rest[1:] if "=" not in word or presets.is_file(word)]
    names += flags.pop("configs", [])
    keys = dict(map(_assignment, settings))
    chosen = _with_logdir(presets.load(AGENT, names)) | _with_logdir(keys) | flags
    allowed = consent.Consent.taken_from(chosen)
    config = _resolved(chosen, Resuming.choice_in(chosen))
    if will_run:
        saved = RunFolder(config.logdir).saved_settings(AGENT) if config.logdir else {}
        stored = code_of(str(saved.get("env_name")), saved.get("env_kwargs")) if saved else None
        code = code_of(config.env_name, config.env_kwargs)
        consent.require(code, config.logdir or Path(), allowed, chosen, stored)
    return config


def _assignment(word: str) -> tuple[str, Any]:
    """Reads `key=value`. Numbers and booleans stay text; a dictionary may be written in Python."""
    key, _, text = (part.strip() for part in word.partition("="))
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        if isinstance(literal := ast.literal_eval(text), str | dict | None):
            return key, literal
    return key, text


def _with_logdir(values: dict[str, Any]) -> dict[str, Any]:
    return {"logdir" if key == "dump_dir" else key: value for key, value in values.items()}


def _resolved(chosen: dict[str, Any], old_episodes: str | None) -> MaxConfig:
    logdir = Path(os.path.expanduser(str(chosen["logdir"]))) if chosen.get("logdir") else None
    saved = RunFolder(logdir).saved_settings(AGENT) if logdir else {}
    no_mode = dict.fromkeys(MODES, False) if chosen.keys() & MODES else {}
    config = MaxConfig.from_values(saved | no_mode | chosen)
    if saved and logdir and any(RunFolder(logdir).checkpoints.glob("*.npz")):
        before = MaxConfig.from_values(saved)
        for key in ("mode", *_FIXED):
            if getattr(before, key) != getattr(config, key):
                raise UsageError(
                    f"The run in {logdir} has the {key} {getattr(before, key)}, not "
                    f"{getattr(config, key)}. Give another --logdir."
                )
        other = [key for key in _ENVIRONMENT if getattr(before, key) != getattr(config, key)]
        changes = [f"{key}={json.dumps(getattr(before, key))}" for key in other]
        require_choice(old_episodes, logdir, changes, "another --logdir to explore anew")
    name = f"{time.strftime('%Y%m%d%H%M%S')}_{os.getpid()}"
    drawn = {
        "logdir": logdir or (config.self_dir or Path()) / "logs" / name,
        "seed": secrets.randbelow(10**9) if config.seed is None else config.seed,
    }
    return config.model_copy(update=drawn)
