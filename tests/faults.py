"""The fault matrix, for any agent. Faults are switched on at run time, so it compiles once."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from dreamer_tf.guard.diagnose.diagnosis import Rerun
from dreamer_tf.guard.update.program import Refused
from dreamer_tf.numerics.optimizer import LEAST_SCALE
from tests.support import flat

PLACES = ("forward", "backward", "first weight", "last weight", "first moment", "second moment")


class Injector:
    """Adds a chosen number to the output of each module's last layer, or to its gradient.

    Make it before the learner's first update.
    """

    def __init__(self, learner):
        self.learner = learner
        self.names = [module.name for module in learner.agent.modules]
        with learner.replicas.scope():
            self._amounts = tf.Variable(tf.zeros([len(self.names), 2]))
        for index, module in enumerate(learner.agent.modules):
            layer = (module.layers or [module])[-1]
            layer.call = self._spoiling(layer.call, index)
        self._healthy = learner.state()

    def _spoiling(self, call, index):
        def spoiled_call(*args, **kwargs):
            outputs = call(*args, **kwargs)
            forward, backward = tf.unstack(tf.cast(self._amounts[index], outputs.dtype))

            @tf.custom_gradient
            def spoiled(values):
                return values + forward, lambda upstream: upstream + backward

            return spoiled(outputs)

        return spoiled_call

    def clear(self):
        """Switches every fault off, and returns to the first weights."""
        self._amounts.assign(tf.zeros_like(self._amounts))
        self.learner.restore(self._healthy)

    def undo(self):
        """Takes the last fault back. After a refused update, that does what `clear` does."""
        variable, values = self._before
        variable.assign(values)
        self.learner.updates = self._healthy["updates"]

    def inject(self, module, place, value, replica=None):
        """Returns False if the module has no such place, as a target network has no moments."""
        learner = self.learner
        names = [name for name in learner.weights if name.startswith(f"{module}/")]
        owned = ((o, name) for o in learner.agent.optimizers for name in names if name in o.weights)
        owner, trained = next(owned, (None, None))
        if owner is None and (place == "backward" or "moment" in place):
            return False
        if "weight" in place:
            variable, entry = learner.weights[names[0 if "first" in place else -1]].value, 0
        elif "moment" in place:
            variable = owner.moments["second" in place]
            entry = owner.by_weight(np.arange(owner.size))[trained].flat[0]
        else:
            variable, entry = self._amounts, 2 * self.names.index(module) + (place == "backward")
        values = np.array(variable.numpy())
        self._before = variable, values.copy()
        values.flat[entry] = value
        (variable if replica is None else learner.replicas.copies(variable)[replica]).assign(values)
        return True


def stored(learner):
    """All that a refused update must leave as it is."""
    copies = {
        name: [copy.numpy().tobytes() for copy in learner.replicas.copies(weight.value)]
        for name, weight in learner.weights.items()
    }
    return flat(learner.state() | {"updates": None, "weights": copies})


def diagnosed(learner, batch, limits=None):
    """Requires that the next update is refused and changes nothing. Returns the cause."""
    before = stored(learner)
    with pytest.raises(Refused) as refusal:
        learner.update(batch, limits)
    assert stored(learner) == before
    return Rerun(learner, learner, refusal.value.inputs).cause({})


def check_matrix(injector, batch, modules=None, places=PLACES):
    """Every case is refused at once, and blamed on the right module. Returns their number."""
    learner, wrong, cases = injector.learner, {}, 0
    traces = learner.compiled.traces
    float16 = bool(learner.scaling_metrics())
    injector.clear()
    for module, place, value in itertools.product(
        modules or injector.names, places, (np.nan, np.inf)
    ):
        if not injector.inject(module, place, value):
            continue
        expected = {"forward": ("forward", "output"), "backward": ("backward", "gradient")}.get(
            place, ("state", place.split()[-1])
        )
        if float16 and place == "backward":
            learner.update(batch)  # Above the floor it is routine overflow.
            assert not np.isfinite(learner.norms_and_scales[0]).all()
            for optimizer in learner.agent.optimizers:
                optimizer.loss_scale.scale.assign(LEAST_SCALE)
            expected = ("overflow", "gradient")
        cause, cases = diagnosed(learner, batch), cases + 1
        if (cause.culprit, cause.kind, cause.tensor) != (module, *expected):
            wrong[module, place, value] = cause
        injector.clear() if expected[0] == "overflow" else injector.undo()
    assert wrong == {}
    injector.clear()
    learner.update(batch)
    assert learner.compiled.traces <= traces + 1
    return cases
