"""The base of all typed settings, and the kinds of value that they hold."""

import decimal
import enum
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic

from dreamer_tf.errors import UsageError, suggestion


class Tag(enum.Enum):
    """Says when a setting may change, on its field: `num_units: Annotated[Size, Tag.WEIGHTS]`.

    A field may have several tags. One with none only affects training, and may always change.
    """

    WEIGHTS = "Cannot change once there are weights, since they depend on it."
    EPISODES = "Cannot change once there are episodes, since it decides what they hold."
    ENVIRONMENT = "Changes the environment, so a new value needs --old_episodes."
    SCORE = "Changes what a score means, so returns are only comparable under one value."
    START = "Only applies to a new run, so a resumed run refuses another value."
    PLAYBACK = "Affects the episodes that a saved policy plays, so `evaluate` accepts it."
    NUMERICS = "Only changes rounding or the handling of faults, and not the algorithm."
    CIRCUMSTANCE = "Says where a run takes place, how long it lasts or what it records."
    COMMAND = "Applies to one command, and is never saved."


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _scientific(value: Any) -> Any:
    """Reads `5e6` exactly. Other text, and numbers of over 20 digits, are left to pydantic."""
    try:
        number = decimal.Decimal(value) if isinstance(value, str) else None
    except decimal.InvalidOperation:
        return value
    return number if number is not None and abs(number.adjusted()) < 20 else _not_boolean(value)


def _expanded(value: Any) -> Any:
    if value == "":
        raise ValueError("it should be a path")
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value


UserPath = Annotated[Path, pydantic.BeforeValidator(_expanded)]
Count = Annotated[int, pydantic.Field(ge=0, lt=2**63), pydantic.BeforeValidator(_scientific)]
Size = Annotated[Count, pydantic.Field(ge=1)]
# The upper bound is float32's: a larger number would become infinite inside the update.
Amount = Annotated[
    float,
    pydantic.Field(ge=0, le=3e38, allow_inf_nan=False),
    pydantic.BeforeValidator(_not_boolean),
]
Positive = Annotated[Amount, pydantic.Field(gt=0)]
Share = Annotated[Amount, pydantic.Field(le=1)]


def _names_an_object(name: str) -> str:
    if not all(name.rpartition(":")):
        raise ValueError("it should be written <module>:<object>")
    return name


def _items(value: Any) -> Any:
    return re.findall(r"[^,\s]+", value) if isinstance(value, str) else value


ObjectName = Annotated[str, pydantic.AfterValidator(_names_an_object)]
Listed = pydantic.BeforeValidator(_items)  # For a tuple whose items are separated by commas.
# For a tuple whose flag is given once for each item. An empty one stands for none.
Repeated = pydantic.BeforeValidator(
    lambda value: list(filter(None, value if isinstance(value, list | tuple) else [value]))
)
Precision = Annotated[
    Literal["16", "bf16", "32"],
    pydantic.BeforeValidator(lambda value: str(value) if isinstance(value, int) else value),
]


def reason_of(error: Mapping[str, Any]) -> str:
    """Returns one of pydantic's errors as a clause, such as `it should be a valid integer`."""
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return reason.partition(", unable to parse string as a")[0]


class Settings(pydantic.BaseModel):
    """Immutable, validated settings. Each field is a flag, and its docstring is the flag's help."""

    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        validate_default=True,
        defer_build=True,  # A command reads the flags of many classes, and validates few.
    )

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Validates `values`, typed or as text. A `UsageError` names the first invalid one."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as invalid:
            raise UsageError(cls._describe(invalid.errors()[0], values)) from None

    @classmethod
    def pop_fields(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Removes this class's settings from `values`, and returns them."""
        return {name: values.pop(name) for name in cls.model_fields if name in values}

    @classmethod
    def tagged(cls, *tags: Tag) -> list[str]:
        """Names the settings with any of `tags`. A redefined field keeps its tags."""
        names = (
            name
            for base in reversed(cls.__mro__)
            if issubclass(base, Settings)
            for name, field in base.model_fields.items()
            if any(tag in field.metadata for tag in tags)
        )
        return list(dict.fromkeys(names))

    def stored(self) -> dict[str, Any]:
        """Returns the settings as JSON values, without those tagged `COMMAND`."""
        return self.model_dump(mode="json", exclude=set(self.tagged(Tag.COMMAND)))

    def changed_since(self, before: Mapping[str, Any], *tags: Tag) -> list[str]:
        """Names the settings with any of `tags` that have other values than the stored `before`."""
        now = self.stored()
        return [name for name in self.tagged(*tags) if name in before and before[name] != now[name]]

    @classmethod
    def _describe(cls, error: Mapping[str, Any], values: Mapping[str, Any]) -> str:
        reason = reason_of(error)
        if not error["loc"]:
            return f"{reason}."
        name = error["loc"][0]
        if name not in cls.model_fields:
            return f"Unknown setting {name}.{suggestion(str(name), cls.model_fields)}"
        return f"--{name} cannot be {values.get(name)!r}: {reason}."
