"""The YAML's `environment_parameters`: samplers, and curricula of them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic

from dreamer_tf.settings.schema import Amount, Count, Settings

Int32 = Annotated[int, pydantic.Field(ge=-1, lt=2**31)]
Number = Annotated[float, pydantic.Field(ge=-3e38, le=3e38, allow_inf_nan=False)]


class Block(Settings):
    """A block of the YAML, which has its defaults if it is left empty."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_null(cls, values: Any) -> Any:
        return {} if values is None else values


class SamplerParameters(Block):
    seed: Int32 = -1
    value: Number = 0
    min_value: Number = 0
    max_value: Number = 1
    mean: Number = 1
    st_dev: Amount = 1
    intervals: Annotated[list[tuple[Number, Number]], pydantic.Field(min_length=1)] = (
        pydantic.Field(default=[(0, 1)])
    )


_SAMPLER_KEYS = {
    "constant": {"value"},
    "uniform": {"min_value", "max_value"},
    "gaussian": {"mean", "st_dev"},
    "multirangeuniform": {"intervals"},
}


class Sampler(Settings):
    sampler_type: Literal["constant", "uniform", "gaussian", "multirangeuniform"]
    sampler_parameters: SamplerParameters = SamplerParameters()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_number(cls, values: Any) -> Any:
        if isinstance(values, Mapping | Sampler):
            return values
        return {"sampler_type": "constant", "sampler_parameters": {"value": values}}

    @pydantic.model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        given = self.sampler_parameters
        if extra := given.model_fields_set - _SAMPLER_KEYS[self.sampler_type] - {"seed"}:
            raise ValueError(f"a {self.sampler_type} sampler has no {min(extra)}")
        if any(low > high for low, high in [(given.min_value, given.max_value), *given.intervals]):
            raise ValueError("a minimum is above its maximum")
        return self

    @pydantic.field_serializer("sampler_parameters")
    def _only_its_own(self, given: SamplerParameters) -> dict[str, Any]:
        return given.model_dump(mode="json", include={"seed", *_SAMPLER_KEYS[self.sampler_type]})


class Criteria(Settings):
    behavior: str
    measure: Literal["reward", "progress"] = "reward"
    threshold: Number = 0
    min_lesson_length: Count = 0
    signal_smoothing: bool = True
    require_reset: bool = False

    @pydantic.model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.measure == "progress" and not 0 <= self.threshold <= 1:
            raise ValueError("a threshold of progress must lie between 0 and 1")
        return self


class Lesson(Settings):
    name: str
    value: Sampler
    completion_criteria: Criteria | None = None


class Lessons(Settings):
    curriculum: Annotated[list[Lesson], pydantic.Field(min_length=1)]

    @pydantic.model_validator(mode="after")
    def _each_can_end(self) -> Self:
        for lesson in self.curriculum[:-1]:
            if not lesson.completion_criteria:
                raise ValueError(f"{lesson.name} needs completion_criteria, as it is not the last")
        return self


def _parameter(values: Any) -> Sampler | Lessons:
    has_lessons = isinstance(values, Mapping) and "curriculum" in values
    return Lessons.model_validate(values) if has_lessons else Sampler.model_validate(values)


# A plain union would report the errors of both kinds.
Parameter = Annotated[
    Sampler | Lessons,
    pydantic.PlainValidator(_parameter, json_schema_input_type=Sampler | Lessons),
    pydantic.PlainSerializer(lambda parameter: parameter.model_dump(mode="json")),
]


def lessons_of(parameter: Parameter) -> list[Lesson]:
    """Returns a parameter's lessons. A sampler is a curriculum of one."""
    if isinstance(parameter, Lessons):
        return parameter.curriculum
    return [Lesson(name="", value=parameter)]
