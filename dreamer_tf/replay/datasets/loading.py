"""Reads and checks a run's sources."""

from collections.abc import Callable
from typing import TypeVar

from dreamer_tf.envs.spec import Spec, describe_observations
from dreamer_tf.replay.datasets.config import DatasetConfig
from dreamer_tf.replay.datasets.dataset import Dataset
from dreamer_tf.replay.datasets.inference import inferred
from dreamer_tf.replay.datasets.sources import open_source

Config = TypeVar("Config", bound=DatasetConfig)


def load(
    config: Config, spec: Spec | None, say: Callable[[str], None], check_stop: Callable[[], None]
) -> tuple[Config, Dataset]:
    """Returns the settings as the data completes them, and the data. `spec` is the task's."""
    sources = [open_source(name, config.dataset_done, say) for name in config.dataset]
    if not spec:
        config, spec = inferred(config, sources, say)
        say(describe_observations(spec.observations))
    data = Dataset.of(sources, spec, repeat := config.action_repeat, check_stop, say)
    held = f", if each action was held for {repeat}" * (repeat > 1)
    say(f"The dataset has {data.steps} steps in {len(data.entries)} episodes{held}.")
    return config, data
