"""Draws batches from demonstrations, for GAIL and for behavioural cloning."""

import functools

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.engine.updates import Draw
from dreamer_tf.envs.spec import Spec
from softlearning_tf.algorithms.pool import NEXT_OBSERVATIONS, OBSERVATIONS, Arrays
from softlearning_tf.mlagents import demos
from softlearning_tf.mlagents.config import BehaviorConfig
from softlearning_tf.mlagents.rows import DEMO, VALID, cut, without_filler


class Demonstrations:
    """The transitions of GAIL's `experts`, and those that are `cloned`. Either may be empty."""

    def __init__(self, config: BehaviorConfig, spec: Spec, seed: int) -> None:
        self._config, self._seed = config, seed
        load = functools.cache(functools.partial(demos.load, spec=spec))  # Both may name one file.
        self.experts, self.cloned = (
            load(x.demo_path, x.demo_pairing, order=x.demo_image_order) if x else {}
            for x in (config.reward_signals.gail, config.behavioral_cloning)
        )

    def for_modules(self, batch: Arrays, number: int) -> Arrays:
        """The reward modules' update `number`: the real rows of `batch`, and as many of experts."""
        read = OBSERVATIONS, NEXT_OBSERVATIONS, "actions", "dones", "rewards", VALID
        batch = without_filler({key: rows for key, rows in batch.items() if key.startswith(read)})
        if not self.experts:
            return batch
        draws = seeds.draws(len(batch["dones"]), self._seed, "expert", number)
        return batch | _taken(self.experts, draws % len(self.experts["dones"]))

    def cloning_pass(self, first: int, rate: Arrays) -> tuple[int, Draw]:
        """Returns how many updates a pass has, and draws their batches from number `first` on."""
        cloning, is_first = self._config.behavioral_cloning, self.cloned["is_first"]
        assert cloning
        length = self._config.network_settings.sequence_length
        rows, valid = cut(np.flatnonzero(is_first), len(is_first), length)
        wanted = cloning.batch_size or self._config.hyperparameters.batch_size
        count, size = len(rows), min(max(1, wanted // length), len(rows))
        order = seeds.generator(self._seed, "cloning", first).permutation(count)

        def draw(number: int) -> Arrays:
            chosen = order[(number - first) * size :][:size]
            filler = {VALID: valid[chosen].ravel()} if length > 1 else {}
            return _taken(self.cloned, rows[chosen].ravel()) | filler | rate

        return min(count // size, cloning.samples_per_update // (size * length) or count), draw


def _taken(transitions: Arrays, rows: np.ndarray) -> Arrays:
    unused = "rewards", "is_first"
    return {DEMO + key: values[rows] for key, values in transitions.items() if key not in unused}
