"""The flags of `dreamer sweep`, beside the trainer's."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Self

import pydantic

from dreamer_tf.errors import UsageError
from dreamer_tf.settings.files import parse_yaml
from dreamer_tf.settings.schema import Amount, Count, Listed, Positive, Repeated, Settings, Size

_MOST_SEEDS = 10_000
_NOT_EMPTY = pydantic.Field(min_length=1)
_OWN_FLAGS = {"task": "--tasks", "seed": "--seeds", "agent": "--agents", "logdir": "--method"}


def _with_ranges(items: Any) -> Any:
    def expanded(item: Any) -> Sequence[Any]:
        if not (ends := re.fullmatch(r"(\d{1,18})-(\d{1,18})", str(item))):
            return [item]
        if not 0 < len(seeds := range(int(ends[1]), int(ends[2]) + 1)) <= _MOST_SEEDS:
            raise ValueError(f"a range should go upwards, over at most {_MOST_SEEDS:,} seeds")
        return seeds

    return [seed for item in items for seed in expanded(item)] if isinstance(items, list) else items


class SweepConfig(Settings):
    tasks: Annotated[tuple[str, ...], Listed, _NOT_EMPTY] | None = None
    """The tasks to run, separated by commas. Unset: --task."""
    seeds: (
        Annotated[tuple[Count, ...], pydantic.BeforeValidator(_with_ranges), Listed, _NOT_EMPTY]
        | None
    ) = None
    """The seeds to run, as in 0,1,2 or 0-4. Unset: --seed."""
    agents: Annotated[tuple[str, ...], Listed, _NOT_EMPTY] | None = None
    """The agents to run, separated by commas. Each gets the flags that it has. Unset: --agent."""
    grid: Annotated[tuple[str, ...], Repeated] = ()
    """KEY=[A,B] runs each of these values of a flag. Repeat it for all combinations."""
    method: Annotated[str, pydantic.Field(pattern=r"^\w[\w.=+ -]*$")] | None = None
    """The method's name in <task>/<method>/<seed>. With --agents, --grid or --search, it is a
    prefix. Unset: the agent's name, or dreamer for its versions."""
    search: Annotated[tuple[str, ...], Repeated] = ()
    """KEY=loguniform(A,B), KEY=uniform(A,B) or KEY=[A,B] tunes a flag. Repeat it for more."""
    trials: Annotated[Size, pydantic.Field(le=10_000)] | None = None
    """The number of settings that --search tries."""
    cluster: bool = False
    """Join the Ray cluster at RAY_ADDRESS, or the one on this node."""
    cpus: Size | None = None
    """Cores that a local Ray offers. Unset: all."""
    gpus: Count | None = None
    """GPUs that a local Ray offers. Unset: all."""
    trial_cpus: Positive | None = None
    """Cores for each trial. Unset: a node's, shared among its GPUs."""
    trial_gpus: Amount | None = None
    """GPUs for each trial. Unset: 1 if Ray has any."""
    max_failures: Count = 3
    """Retries of a trial that crashes or is killed."""
    fail_fast: bool = False
    """On the first failure, save and stop all trials, with no retries."""
    temp_dir: str | None = None
    """The folder for a local Ray's sockets and logs."""

    @pydantic.model_validator(mode="after")
    def _flags_fit_together(self) -> Self:
        if self.cluster and (self.cpus or self.gpus is not None or self.temp_dir):
            raise ValueError("--cpus, --gpus and --temp_dir are for a local Ray, not for --cluster")
        if bool(self.search) != bool(self.trials):
            raise ValueError("--search and --trials need each other")
        if self.search and (self.grid or self.agents):
            raise ValueError("--search tunes one method, so it takes no --grid or --agents")
        return self


def assignments(flag: str, words: Sequence[str], form: str) -> Iterator[tuple[str, str]]:
    """Yields the key and the text of each `KEY=…`. `form` shows a message what is expected."""
    seen = set()
    for word in words:
        key, equals, text = (part.strip() for part in word.partition("="))
        if not (equals and (key := key.lstrip("-").replace("-", "_"))):
            raise UsageError(f"--{flag} cannot be {word!r}: it should be written {form}.")
        if key in _OWN_FLAGS:
            raise UsageError(f"--{flag} cannot vary {key}. Use {_OWN_FLAGS[key]}.")
        if key in seen:
            raise UsageError(f"--{flag} has {key} twice.")
        seen.add(key)
        yield key, text


def listed(flag: str, key: str, text: str) -> list[Any]:
    """Reads `[A,B]`. Each value stays text, as a flag's would, unless it is a list or a map."""
    values = parse_yaml(text, f"--{flag} {key}", text_levels=1)
    if not (isinstance(values, list) and values):
        raise UsageError(f"--{flag} {key} should be a list in quotes, such as '{key}=[1,2]'.")
    return values
