"""Signs that a run may not be learning although all its numbers are finite."""

from typing import NamedTuple


class Symptom(NamedTuple):
    """A finding of `dreamer status`: what was seen, and one thing to try."""

    evidence: str
    advice: str


# By a name such as `constant_reward`. None rules a symptom out; an absent name leaves it open.
Symptoms = dict[str, Symptom | None]
