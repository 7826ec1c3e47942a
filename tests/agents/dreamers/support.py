"""Either Dreamer at a tiny size, on a state, with the same batch."""

import numpy as np
import pytest

from dreamer_tf import own_code
from dreamer_tf.engine.loop import agents
from dreamer_tf.guard.update.learner import Learner
from tests.agents.v1 import test_agent as v1
from tests.agents.v3 import support as v3
from tests.support import ConstantNoise

both = pytest.mark.parametrize("agent", ["v1", "v3"])
_SIZES = {
    "v1": v1.TINY | {"horizon": 3, "action_dist": "auto", "mlp_layers": 1, "grad_clip": 0},
    "v3": v3.TINY,
}


def method_for(agent, spec=v3.STATE, **settings):
    objects = own_code.objects_in(settings)
    names = {setting: own_code.name_of(thing) for setting, thing in objects.items()}
    config = agents.config_from({"agent": agent} | _SIZES[agent] | settings | names)
    with own_code.providing(objects):
        return agents.build(config, spec)


def learner_for(agent, eager=True, **settings):
    """V3's heads start at zero, and would pass no gradient back."""
    learner = Learner(method_for(agent, **settings).agent, 0, eager=eager, noise=ConstantNoise)
    for name in ("reward/hout/kernel", "value/hout/kernel") if agent == "v3" else ():
        kernel = np.zeros(learner.weights[name].shape)
        kernel[0, 125:130] = range(5)
        learner.weights[name].assign(kernel)
        learner.weights[name.replace("kernel", "bias")].assign(-np.abs(np.arange(-127.0, 128)))
    return learner


def batch_for(spec=v3.STATE):
    """Two sequences of four rows. No step leads to row 2."""
    batch = v3.batch_for(spec)
    flags = {"valid": ~batch["is_first"], "is_terminal": batch["discount"] == 0}
    return batch | flags | {"action": batch["action"].clip(-1, 1)}


def after_update(learner, batch=None):
    """The metrics, and each weight's gradient as the optimisers have kept it."""
    metrics, gradients = learner.update(batch or batch_for()), {}
    for optimizer in learner.agent.optimizers:
        gradients |= optimizer.by_weight(optimizer.moments[0].numpy())
    return metrics, gradients


def differing(first, second):
    """The modules in which two sets of gradients differ, of those that both have."""
    shared = first.keys() & second.keys()
    unequal = (k for k in shared if not np.allclose(first[k], second[k], rtol=1e-3, atol=1e-7))
    return {name.partition("/")[0] for name in unequal}
