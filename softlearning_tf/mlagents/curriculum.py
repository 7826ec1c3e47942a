"""Moves each environment parameter through its lessons. Imports no TensorFlow."""

import collections
import itertools
import statistics
from collections.abc import Mapping
from typing import Any

from softlearning_tf.mlagents.config import Document
from softlearning_tf.mlagents.parameters import Criteria, Lesson, Lessons, Sampler, lessons_of

_KEPT = 0.25  # Of the smoothed reward, at each episode.


class _Course:
    """One parameter's lessons, and the progress towards completing the present one."""

    def __init__(self, lessons: list[Lesson], capacities: Mapping[str, int]) -> None:
        self.lessons, self._capacities = lessons, capacities
        self.begin(0)

    @property
    def lesson(self) -> Lesson:
        return self.lessons[self.number]

    @property
    def criteria(self) -> Criteria | None:
        return self.lesson.completion_criteria if self.number + 1 < len(self.lessons) else None

    def begin(self, number: int) -> None:
        self.number = min(number, len(self.lessons) - 1)
        capacity = self._capacities[self.criteria.behavior] if self.criteria else 0
        self.returns = collections.deque[float](maxlen=capacity)
        self.measure: float | None = None

    def note(self, behavior: str, score: float) -> None:
        if (criteria := self.criteria) and criteria.behavior == behavior:
            self.returns.append(score)
            if len(self.returns) >= criteria.min_lesson_length:
                mean = statistics.fmean(self.returns)
                is_smoothed = criteria.signal_smoothing and self.measure is not None
                self.measure = mean + (_KEPT * ((self.measure or 0) - mean) if is_smoothed else 0)

    def is_passed(self, progress: Mapping[str, float]) -> bool:
        criteria = self.criteria
        if not criteria or len(self.returns) < criteria.min_lesson_length:
            return False
        measure = (
            progress.get(criteria.behavior) if criteria.measure == "progress" else self.measure
        )
        return measure is not None and measure > criteria.threshold


class Curriculum:
    """All of a run's parameters. Lessons without a seed count up from the run's, in file order.

    Args:
        stored: The `state` of a run that is resumed.
    """

    def __init__(self, document: Document, stored: Mapping[str, Any]) -> None:
        parameters = document.environment_parameters or {}
        seeds = itertools.count(document.env_settings.seed)
        capacities: dict[str, int] = {}
        for lesson in (x for parameter in parameters.values() for x in lessons_of(parameter)):
            if criteria := lesson.completion_criteria:
                known = capacities.get(criteria.behavior, 1)
                capacities[criteria.behavior] = max(known, criteria.min_lesson_length)

        def seeded(lesson: Lesson) -> Lesson:
            if (given := lesson.value.sampler_parameters).seed >= 0:
                return lesson
            own = {"sampler_parameters": given.model_copy(update={"seed": next(seeds)})}
            return lesson.model_copy(update={"value": lesson.value.model_copy(update=own)})

        self._courses = {
            name: _Course(list(map(seeded, lessons_of(parameter))), capacities)
            for name, parameter in parameters.items()
        }
        self.taught = [name for name, each in parameters.items() if isinstance(each, Lessons)]
        for name in self._courses.keys() & stored.keys():
            course = self._courses[name]
            course.begin(stored[name]["lesson"])
            course.returns.extend(stored[name]["returns"])
            course.measure = stored[name]["measure"]

    @property
    def numbers(self) -> dict[str, int]:
        return {name: course.number for name, course in self._courses.items()}

    @property
    def values(self) -> dict[str, Sampler]:
        return {name: course.lesson.value for name, course in self._courses.items()}

    @property
    def awaited(self) -> set[str]:
        """The behaviours on which the present lessons depend."""
        return {course.criteria.behavior for course in self._courses.values() if course.criteria}

    def describe(self, name: str) -> str:
        lesson = self._courses[name].lesson
        given = lesson.value.model_dump()["sampler_parameters"]
        value = ", ".join(f"{key} {number}" for key, number in given.items() if key != "seed")
        kind = lesson.value.sampler_type
        return f"Parameter {name} is in the lesson {lesson.name}: {kind}, {value}."

    def note(self, behavior: str, score: float) -> None:
        """Records the return of an episode."""
        for course in self._courses.values():
            course.note(behavior, score)

    def advance(self, progress: Mapping[str, float]) -> dict[str, bool]:
        """Returns the parameters that have moved on, with whether the games must be reset for it.

        Args:
            progress: The share of `max_steps`, for each behaviour that has appeared.
        """
        moved = {}
        for name, course in self._courses.items():
            if (criteria := course.criteria) and course.is_passed(progress):
                moved[name] = criteria.require_reset
                course.begin(course.number + 1)
        return moved

    def state(self) -> dict[str, Any]:
        return {
            name: {"lesson": each.number, "returns": list(each.returns), "measure": each.measure}
            for name, each in self._courses.items()
        }
