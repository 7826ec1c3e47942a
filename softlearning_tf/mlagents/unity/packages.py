"""What the version of Unity's package, which a player's handshake names, means for ONNX files."""

import re

from dreamer_tf.envs.spec import Spec

_REMEDY = "--resume with the new player to write the file again."


def release_of(package_version: str) -> tuple[int, ...]:
    """Returns `(3, 0, 0)` for `3.0.0-exp.1`. A text with no number counts as the oldest."""
    return tuple(map(int, re.findall(r"\d{1,9}", package_version.partition("-")[0])))


def uses_barracuda(package_version: str) -> bool:
    return release_of(package_version) < (3,)


def onnx_warning(package_version: str, name: str, spec: Spec) -> str | None:
    """Says where the ONNX file of the behaviour `name` would fail, given its player's package."""
    opening = f"{name} runs on Unity's package {package_version!r}"
    if release_of(package_version) < (2,):
        return (
            f"{opening}. It can be trained, but only package 2 or later can use its ONNX file. "
            f"Upgrade the package, then {_REMEDY}"
        )
    has_entities = any(len(each.shape) == 2 for each in spec.observations.values())
    if uses_barracuda(package_version) and has_entities:
        return (
            f"{opening}, so its ONNX file reads a buffer sensor in that package's order. Package 3 "
            f"or later would give that file scrambled entities: after such an upgrade, {_REMEDY}"
        )
    return None
