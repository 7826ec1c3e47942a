"""Small configs, buffers and planners."""

import numpy as np

from dreamer_tf.envs.actions import Actions
from softlearning_tf.exploration.buffer import Buffer, epoch, state_spec
from softlearning_tf.exploration.command import read_config
from softlearning_tf.exploration.config import CAR
from softlearning_tf.exploration.planner import Planner

SPEC = state_spec(2, Actions.from_sizes(1))  # The mountain car's.


def batches_of(*arguments):
    count, draw = epoch(*arguments)
    return list(map(draw, range(count)))


def make_config(*named, **keys):
    words = [f"{key}={value}" for key, value in ({"env_name": CAR, "seed": 0} | keys).items()]
    return read_config(["with", "max_explore", "debug", *named, *words])


def make_buffer(count=30, sizes=(2, 1), seed=0):
    rng, buffer = np.random.default_rng(seed), Buffer(count, *sizes)
    for _ in range(count):
        state = rng.normal(-1, 0.3, sizes[0])
        buffer.add(state, rng.uniform(-1, 1, sizes[1]), rng.normal(state + 0.01, 0.05))
    return buffer


def make_planner(incidents, xla=False, warn=print, **keys):
    return Planner(make_config(**keys), SPEC, 30, incidents, warn=warn, xla=xla)
