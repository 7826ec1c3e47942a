import json
import os
import pickle

import numpy as np
import pytest

from dreamer_tf.agents.dreamer.v1 import legacy
from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.errors import NumericalFault, UsageError
from tests.support import LEGACY, LEGACY_FLAGS


def recorded(run):
    """The original's values by name, from the layout that was noted down beside them."""
    names = [e["name"] for e in json.loads((LEGACY / run / "variables_layout.json").read_text())]
    with (LEGACY / run / "variables.pkl").open("rb") as file:
        return dict(zip(names, legacy._NumpyUnpickler(file).load(), strict=True))


def read(path, run="plain", **flags):
    shapes = {name: value.shape for name, value in recorded(run).items() if value.ndim}
    return legacy.read_variables(path, DreamerConfig(**LEGACY_FLAGS[run] | flags), shapes)


def pickled(directory, values):
    (directory / "variables.pkl").write_bytes(pickle.dumps(tuple(values), protocol=4))
    return directory / "variables.pkl"


@pytest.mark.parametrize("run", ["plain", "pcont"])
def test_weights_load_whichever_metrics_were_logged(tmp_path, run):
    kept = {k: v for k, v in recorded(run).items() if "metrics/" not in k or "expl_amount" in k}
    step, weights = read(pickled(tmp_path, kept.values()), run)
    assert step == 160
    np.testing.assert_equal(weights, {name: value for name, value in kept.items() if value.ndim})


@pytest.mark.parametrize(
    "flag",
    [{"deter_size": 8}, {"stoch_size": 8}, {"num_units": 8}, {"cnn_depth": 8}, {"pcont": True}],
)
def test_a_contradicting_flag_is_named_with_the_right_value(flag):
    [(name, value)] = flag.items()
    right = LEGACY_FLAGS["plain"].get(name, False)
    with pytest.raises(UsageError, match=f"--{name} {value} contradicts .* --{name} {right}"):
        read(LEGACY / "plain/variables.pkl", **flag)


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(UsageError, match="not NumPy data"):
        read(pickled(tmp_path, [MakesAFolder()]))
    assert not (tmp_path / "made").exists()


def test_nan_weights_are_refused_by_name(tmp_path):
    values = recorded("plain")
    values["rssm/img2/bias"][3] = np.nan
    with pytest.raises(NumericalFault, match="rssm/img2/bias is not finite"):
        read(pickled(tmp_path, values.values()))


def test_a_truncated_file_is_named(tmp_path):
    (tmp_path / "variables.pkl").write_bytes((LEGACY / "plain/variables.pkl").read_bytes()[:999])
    with pytest.raises(UsageError, match=r"Cannot read .*variables\.pkl"):
        read(tmp_path / "variables.pkl")
