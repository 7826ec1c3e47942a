"""Fingerprints a function that makes environments, so that a resumed run can detect a change."""

import ast
import contextlib
import dis
import enum
import functools
import hashlib
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from dreamer_tf.registry import PACKAGES

CODE = f"code in Python {sys.version_info.major}.{sys.version_info.minor}"  # Bytecode varies.
_MOST_LEVELS = 12
_PLAIN = (type(None), type(...), int, float, complex, str, bytes, range, os.PathLike, enum.Enum)
_INSTALLED = {"site-packages", "dist-packages"}
# A module's hash is kept on its spec: an edit takes effect only in a new import, with a new spec.
_DIGEST = "dreamer_tf_digest"

Fingerprint = Mapping[str, str | None]


class _Opaque(Exception):
    """A value holds more than data and code, as a lock or a connection does."""


def fingerprint(factory: Callable[..., Any]) -> Fingerprint:
    """Returns hashes of the factory's code and of each outside value that it uses, by name.

    A function that can be imported is identified by its `name` alone, as a `py_` task is. A value
    that cannot be compared gets None.
    """
    if name := _imported_name(factory):
        return {"name": f"py_{name}"}
    digests: dict[str, str | None] = {}
    for key, value in _parts(factory).items():
        digests[key] = None
        with contextlib.suppress(_Opaque):
            digests[key] = hashlib.sha256(repr(_described(value, (factory,))).encode()).hexdigest()
    return digests


def compare(before: Fingerprint, now: Fingerprint) -> tuple[list[str], list[str]]:
    """Returns the parts that differ, and those that cannot be compared."""
    if "name" in before.keys() | now.keys():
        return ["name"] * (before != now), []
    keys = sorted(key for key in before.keys() | now.keys() if key == CODE or "Python " not in key)
    unknown = [key for key in keys if None in (before.get(key, ""), now.get(key, ""))]
    unknown += [CODE] * (CODE not in before)
    return [k for k in keys if k not in unknown and before.get(k) != now.get(k)], unknown


def sources(modules: Iterable[str]) -> dict[str, str]:
    """Returns a hash of each of these imported modules that is the user's own, by name."""
    digests = {}
    for name in modules:
        spec = getattr(sys.modules.get(name), "__spec__", None)
        is_ours = name.partition(".")[0] in ("__main__", *PACKAGES)
        if is_ours or not (spec and str(spec.origin).endswith(".py")):
            continue
        if not (_INSTALLED & {*Path(spec.origin).parts} or hasattr(spec, _DIGEST)):
            with contextlib.suppress(OSError, SyntaxError):  # The file has changed since.
                code = ast.unparse(ast.parse(Path(spec.origin).read_bytes()))  # With no comments.
                setattr(spec, _DIGEST, hashlib.sha256(code.encode()).hexdigest())
        if hasattr(spec, _DIGEST):
            digests[name] = getattr(spec, _DIGEST)
    return digests


def _imported_name(thing: Any) -> str | None:
    """Returns `module:name` if `thing` can be imported under that name, except from `__main__`."""
    module, name = getattr(thing, "__module__", None), getattr(thing, "__qualname__", "")
    is_held = getattr(sys.modules.get(module or ""), name, None) is thing
    return f"{module}:{name}" if is_held and module != "__main__" else None


def _parts(thing: Any) -> dict[str, Any]:
    """Returns a callable's code, and the values that it uses."""
    if isinstance(thing, functools.partial):
        named = {f"argument {key}": value for key, value in thing.keywords.items()}
        return {CODE: thing.func, "arguments": thing.args, **named}
    if isinstance(thing, types.MethodType):
        return {CODE: thing.__func__, "object": thing.__self__}
    if isinstance(thing, type):
        own = {k: v for k, v in vars(thing).items() if k[0] != "_" or callable(v)}
        return {CODE: thing.__bases__, **{f"attribute {key}": value for key, value in own.items()}}
    if not isinstance(thing, types.FunctionType):
        return {CODE: type(thing), "object": thing}
    code, outer = thing.__code__, thing.__globals__
    values = {name: outer[name] for name in _globals_of(code) if name in outer}
    for name, cell in zip(code.co_freevars, thing.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is yet to be assigned.
            values[name] = cell.cell_contents
    named = {f"variable {name}": value for name, value in values.items()}
    return {CODE: code, "defaults": (thing.__defaults__, thing.__kwdefaults__), **named}


def _globals_of(code: types.CodeType) -> Iterator[str]:
    steps = dis.get_instructions(code)
    yield from (step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _globals_of(inner)


def _described(value: Any, outer: tuple[Any, ...]) -> Any:
    """Describes a value as lists with the same `repr` in every process. `outer` contain it."""
    if isinstance(value, (*_PLAIN, np.generic, gym.Space, types.ModuleType)):
        return value.__name__ if isinstance(value, types.ModuleType) else repr(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if name := _imported_name(value):
        return name
    is_code = isinstance(value, type | types.FunctionType | types.MethodType | functools.partial)
    if is_code and any(value is each for each in outer):
        return "itself"
    if len(outer) > _MOST_LEVELS:
        raise _Opaque
    inner = functools.partial(_described, outer=(*outer, value))
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, inner(value.co_consts)]
    if isinstance(value, list | tuple):
        return list(map(inner, value))
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=repr)
    if is_code or isinstance(value, Mapping):
        items = (_parts(value) if is_code else value).items()
        return sorted(([inner(key), inner(item)] for key, item in items), key=repr)
    if isinstance(value, property | staticmethod | classmethod):
        return inner(value.fget if isinstance(value, property) else value.__func__)
    if not getattr(value, "__dict__", None):
        raise _Opaque
    return [type(value).__qualname__, inner(vars(value))]
