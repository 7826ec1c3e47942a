import numpy as np
import pytest

from tests.faults import PLACES, Injector, check_matrix, diagnosed
from tests.softlearning.support import BOTH, STATE, make_agent, make_batch

pytestmark = pytest.mark.slow


def test_sac_names_every_module():
    injector = Injector(make_agent(spec=BOTH).learner)
    trained = ["policy", "Q_0", "Q_1"]
    networks = [*trained, "Q_0_target", "Q_1_target"]
    assert {*injector.names} == {*networks, *(f"{n}_encoder" for n in networks), "temperature"}
    assert check_matrix(injector, make_batch(BOTH)) == 2 * (7 * len(PLACES) + 4 * 3)


def test_sql_names_every_module():
    assert check_matrix(Injector(make_agent("SQL").learner), make_batch()) == 2 * (18 + 6)


@pytest.mark.parametrize(
    ("run", "xla", "module", "place"),
    [
        ({"precision": "16"}, False, "policy", "backward"),
        ({"precision": "16"}, True, "Q_1", "forward"),
        ({"precision": "bf16"}, False, "Q_0", "backward"),
        ({"precision": "bf16"}, True, "policy", "first weight"),
        ({}, True, "temperature", "second moment"),
        ({"check_numerics": "strict"}, False, "Q_1_target", "forward"),
    ],
)
def test_one_case_in_each_other_mode(run, xla, module, place):
    injector = Injector(make_agent(xla=xla, run=run).learner)
    for optimizer in injector.learner.agent.optimizers:
        optimizer.loss_scale.scale.assign(8)
    assert check_matrix(injector, make_batch(), [module], [place]) == 2


def test_observations_of_a_million_train_in_float32_and_are_refused_in_float16():
    batch = make_batch(STATE)
    batch["next_observations/speed"][:] = 1e6
    assert np.isfinite(list(make_agent().learner.update(batch).values())).all()
    finding = diagnosed(make_agent(run={"precision": "16"}).learner, batch)
    assert (finding.kind, finding.culprit) == ("forward", "policy")
