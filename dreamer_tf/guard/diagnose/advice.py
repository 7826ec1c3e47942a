"""Puts a fault's root cause into words: what happened, and what to try."""

from typing import Literal, NamedTuple

from dreamer_tf.guard.config import FlagNamer
from dreamer_tf.guard.diagnose.diagnosis import HUGE, RootCause
from dreamer_tf.guard.update.learner import BATCH

Cure = Literal["precision", "rate"]

NOT_RECURRED = "The fault did not recur on replay."
BAD_DATA = "The replay data are bad, not the agent. Check the code that wrote them."
_FLOAT16_MAX = 65504


class Suggestion(NamedTuple):
    """What to try, and the kind of remedy that lets the guard try it automatically."""

    text: str
    cure: Cure | None = None


def headline(cause: RootCause) -> str:
    """Describes a fault in one clause, such as `the output of decoder is not finite`."""
    problem = "has diverged" if cause.kind == "divergence" else "is not finite"
    scale = " even at the smallest loss scale" if cause.kind == "overflow" else ""
    where = f" on replica {', '.join(map(str, cause.replicas))}" if cause.replicas else ""
    return f"{cause.label} {problem}{scale}{where}"


def evidence(cause: RootCause) -> str:
    """Says what broke first, and how large it and its inputs were."""
    if not cause.recurred:
        why = NOT_RECURRED if cause.recurred is False else "The replay ran out of memory."
        return f"{why} This is the check that failed; the cause may lie before it."
    reading, sentences = cause.reading, [f"{cause.culprit} broke first."]
    if cause.tensor == "input":
        sentences = [f"It broke on the way to {cause.culprit}, outside any module."]
    if cause.healthy_size is not None:
        sentences.append(
            f"It reaches {reading['size']:.3g}, against {cause.healthy_size:.3g} at the last "
            "healthy snapshot."
        )
    elif reading["entries"] == 1:
        sentences.append(f"Its one entry is {'NaN' if reading['nans'] else 'infinite'}.")
    elif reading["entries"]:
        sentences.append(
            f"Of {reading['entries']:,} entries, {reading['nans']:,} are NaN and "
            f"{reading['infinities']:,} infinite."
        )
    if cause.went_in:
        label, size = max(cause.went_in.items(), key=lambda item: item[1])
        sentences.append(f"What went in reaches {size:.3g} ({label}).")
        if cause.first_huge not in (None, label):
            sentences.append(f"Huge values began in {cause.first_huge}.")
    return " ".join(sentences)


def suggestion(cause: RootCause, float16: bool, flag_name: FlagNamer) -> Suggestion:
    """Returns the advice for a fault of that cause."""
    rate = flag_name(f"{cause.optimizer}_lr") if cause.optimizer else "the learning rates"
    wider = f"{flag_name('precision')} bf16 or 32"
    went_in = max(cause.went_in.values(), default=0)
    if cause.recurred is None:
        return Suggestion("Replay it on a machine with more memory.")
    if not cause.recurred or (cause.kind == "state" and cause.replicas):
        device = "the device of that replica" if cause.replicas else "the hardware"
        return Suggestion(
            f"The same numbers gave two results, so suspect {device}, its driver or XLA. "
            f"{flag_name('check_numerics')} strict runs without XLA, and checks every module."
        )
    scale_down = Suggestion(
        "Scale the environment's observations and rewards down. If only a few are huge, set "
        f"{flag_name('outlier_factor')} to 1e4 or less, but not 0."
    )
    match cause.kind:
        case "data":
            return Suggestion(BAD_DATA)
        case "state":
            return Suggestion(
                "No checked update writes such a value. Look for other code that changes the "
                "weights, or for faulty memory."
            )
        case "overflow":
            return Suggestion(
                f"Lower {rate} if the loss has grown. If not, float16 is too narrow: use {wider}.",
                "precision",
            )
        case "divergence" if cause.tensor == "data":
            return scale_down
        case "divergence":
            return Suggestion(
                f"Lower {rate}. If the rewards are very large, scale them down.", "rate"
            )
        case "step":
            return Suggestion(
                f"The gradient was finite, but the step that it led to is not. Lower {rate}.",
                "rate",
            )
        case _ if float16 and went_in > _FLOAT16_MAX:
            return Suggestion(
                f"float16 ends at {_FLOAT16_MAX}. Scale what goes in down, or use {wider}.",
                "precision",
            )
        case _ if went_in > HUGE and (cause.first_huge or "").startswith(BATCH):
            return scale_down
        case _ if went_in > HUGE:
            return Suggestion(f"What went in was already huge. Lower {rate}.", "rate")
        case "backward":
            return Suggestion(
                f"{cause.culprit} has finite values but no finite slope there. Look in it for a "
                "root, logarithm or division at 0."
            )
        case _ if cause.tensor == "input":
            return Suggestion(f"Check the arithmetic that makes {cause.label} from what went in.")
        case _ if float16:
            return Suggestion(
                f"A value may have passed float16's {_FLOAT16_MAX}. Lower {rate}, or use {wider}.",
                "precision",
            )
    return Suggestion(
        f"Lower {rate} if the plot shows growth. If not, check the arithmetic of {cause.culprit}."
    )
