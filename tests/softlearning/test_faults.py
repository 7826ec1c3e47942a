import numpy as np
import pytest

from tests.faults import PLACES, Injector, check_matrix, diagnosed
from tests.softlearning.support import BOTH, STATE, make_agent, make_batch

pytestmark = pytest.mark.slow


def test_sac_names_every_module():
    injector = Injector(make_agent(spec=BOTH, critics=1).learner)
    networks = ["policy", "Q_0", "Q_0_target"]
    assert {*injector.names} == {*networks, *(f"{n}_encoder" for n in networks), "temperature"}
    assert check_matrix(injector, make_batch(BOTH)) == 2 * (5 * len(PLACES) + 2 * 3)


def test_sql_names_every_module():
    assert check_matrix(Injector(make_agent("SQL").learner), make_batch()) == 2 * (18 + 6)


def with_low_loss_scales(**options):
    injector = Injector(make_agent(critics=1, **options).learner)
    for optimizer in injector.learner.agent.optimizers:
        optimizer.loss_scale.scale.assign(8)
    return injector


@pytest.fixture(scope="module")
def in_float16():
    return with_low_loss_scales(xla=True, run={"precision": "16"})


def test_float16_under_xla_names_a_module_in_each_kind_of_place(in_float16):
    for module, place in (
        ("policy", "backward"),
        ("Q_0", "forward"),
        ("policy", "first weight"),
        ("temperature", "second moment"),
    ):
        assert check_matrix(in_float16, make_batch(), [module], [place]) == 2


@pytest.mark.parametrize(
    ("run", "module", "place"),
    [
        ({"precision": "bf16"}, "Q_0", "backward"),
        ({"check_numerics": "strict"}, "Q_0_target", "forward"),
    ],
)
def test_one_case_in_each_other_mode(run, module, place):
    assert check_matrix(with_low_loss_scales(run=run), make_batch(), [module], [place]) == 2


def test_observations_of_a_million_train_in_float32_and_are_refused_in_float16(in_float16):
    batch = make_batch(STATE)
    batch["next_observations/speed"][:] = 1e6
    metrics = make_agent(run={"run_eagerly": True}).learner.update(batch)
    assert np.isfinite(list(metrics.values())).all()
    in_float16.clear()
    finding = diagnosed(in_float16.learner, batch)
    assert (finding.kind, finding.culprit) == ("forward", "policy")
