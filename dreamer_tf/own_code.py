"""The settings that name a user's own agent, network or loss, and the objects that they name."""

import contextlib
import contextvars
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dreamer_tf import consent
from dreamer_tf.envs import simulators
from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.registry import entry_point

SETTINGS = (
    "actor_loss", "agent", "dataset_reward", "encoder", "extra_loss", "feature_extractor",
    "lr_schedule", "reconstruction_loss", "reward_bonus",
)  # fmt: skip

Objects = Mapping[str, Callable[..., Any]]  # By setting.

_given: contextvars.ContextVar[Objects | None] = contextvars.ContextVar("given", default=None)


def objects_in(values: Mapping[str, Any]) -> Objects:
    """Returns the functions and classes that a program has given in place of their names."""
    objects = {setting: values[setting] for setting in SETTINGS if callable(values.get(setting))}
    for setting, thing in objects.items():
        if hasattr(thing, "weights") and not isinstance(thing, type):
            raise UsageError(
                f"{setting} should be a class, or a function that returns a new model: an export "
                "and a resumed run each need a copy of their own."
            )
    return objects


def name_of(thing: Callable[..., Any]) -> str:
    named = getattr(thing, "func", thing)  # That of a `functools.partial`, which it is not.
    name = getattr(named, "__qualname__", f"<{type(named).__name__}>")
    return f"{named.__module__}:{name if named is thing else f'<partial {name}>'}"


@contextlib.contextmanager
def providing(objects: Objects) -> Iterator[None]:
    """Within the block, `load` returns these and imports nothing for them."""
    token = _given.set(objects)
    try:
        yield
    finally:
        _given.reset(token)


def load(setting: str, name: str) -> Callable[..., Any]:
    """Imports what `module:object`, or an agent's entry point, names. `admit` it first."""
    if given := (_given.get() or {}).get(setting):
        return given
    if setting == "agent" and (installed := entry_point(name)):
        return installed.load()
    module_name, _, attribute = name.rpartition(":")
    main = sys.modules["__main__"] if module_name == "__main__" else None
    if not attribute.isidentifier() or (main and not hasattr(main, attribute)):
        raise UsageError(
            f"The {setting} {name} was part of the program that trained with it. Give it to "
            f"dreamer_tf.Agent again, or name one in a module with --{setting}."
        )
    module = main or simulators.import_module(module_name)
    if not callable(thing := getattr(module, attribute, None)):
        hint = suggestion(attribute, vars(module))
        raise UsageError(f"{module_name} has no class or function {attribute}.{hint}")
    return thing


def require_callable(
    setting: str, name: str, thing: Callable[..., Any], arguments: Sequence[str], /, **keywords: Any
) -> None:
    """Refuses what cannot take the `arguments` that are described, and those keywords."""
    try:
        inspect.signature(thing).bind(*arguments, **keywords)
    except TypeError as error:
        call = ", ".join([*arguments, *(f"{key}=…" for key in keywords)])
        raise UsageError(f"--{setting} {name} cannot be called with ({call}): {error}.") from None
    except ValueError:
        pass  # Native code may declare no signature.


def admit(saved: Mapping[str, Any], chosen: Mapping[str, Any], source: Path) -> None:
    """Refuses own code that only the stored settings name, unless it is allowed or on record."""
    allowed = consent.Consent.taken_from(dict(chosen))
    for setting in SETTINGS:
        code, stored = (_code_of(setting, values) for values in ({**saved, **chosen}, saved))
        if code.module:
            consent.require(code, source, allowed, chosen.keys(), stored)


def _code_of(setting: str, values: Mapping[str, Any]) -> consent.Code:
    name = values.get(setting)
    arguments = {"agent_kwargs": values.get("agent_kwargs")} if setting == "agent" else {}
    module = str(name).rpartition(":")[0]
    if arguments.get("agent_kwargs") and not module and (installed := entry_point(str(name))):
        module = installed.module
    return consent.Code({setting: name, **arguments}, module)
