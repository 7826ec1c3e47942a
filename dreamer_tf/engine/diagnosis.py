"""Runs any system's agent with no simulator: to replay a recorded fault, or for the doctor."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from dreamer_tf.guard.update.learner import Learner, Trainable
    from dreamer_tf.guard.update.program import Program


class Rebuilt(NamedTuple):
    """An incident's agent, built anew.

    Attributes:
        programs: The other compiled functions in which the fault may lie, such as policies.
        flag_name: How the system's users write a setting. Unset: as a flag.
    """

    learner: "Learner"
    programs: Sequence["Program"]
    flag_name: Callable[[str], str] | None = None


class SmokeTest(NamedTuple):
    """An agent in the current Keras precision, and a random batch on which it can be updated."""

    agent: "Trainable"
    batch: Mapping[str, np.ndarray]


SmokeTests = Mapping[str, Callable[[], SmokeTest]]  # Small ones, by name.


def diagnose(incident: Mapping[str, Any], rebuilt: Rebuilt) -> str:
    """Replays what `incidents.read` returned, and says what it finds."""
    from dreamer_tf.guard.recover.recovery import reproduce

    return reproduce(incident, *rebuilt)
