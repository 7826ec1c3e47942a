"""CSV logs, as loggers, pandas and spreadsheets write them."""

import numpy as np
import pytest

from dreamer_tf.errors import UsageError
from tests.replay.datasets.support import column, log, opened


def test_a_clock_that_starts_anew_ends_an_episode_and_only_numbers_are_observed(tmp_path):
    rows = [
        "0,0.0,1,.5,1,ok,",
        "1,0.1,2,.7,2,ok,",
        "2,0.0,3,.6,3,3,",
        "3,0.1,4,.5,4,late,",
        "Total,,9",
    ]
    dataset, spec, said = opened(log(tmp_path, ",Time (s),x,action,reward,note,spare", *rows))
    assert (list(spec.observations), column(dataset, "x")) == (["x"], [[1, 2], [3, 4]])
    assert "Read as CSV, with each action in the row of the observation that it was taken" in said
    assert "Not used as observations: note, spare." in said


@pytest.mark.parametrize(
    ("lines", "flags", "message"),
    [
        ("x,cmd,reward 1,.5,0 2,.6,0", {}, "lacks the key action.* --dataset_keys"),
        ("x,action 1,.5 2,.6", {}, "--dataset_reward, or imitate with --offline --cloning 1"),
        ("x,action 1,.5 2,.6", {"dataset_reward": "none", "cloning": 0}, "only be imitated"),
        ("x,action,reward 1,0,5,0 2,0,6,0", {}, "in lines 2, 3. If its decimal mark is a comma"),
        ("x,x,action,reward 1,1,.5,0", {}, "two columns named x"),
        ("x,action,reward", {}, "has no row of numbers"),
        ("x,action,reward 1,.5,0", {}, "has no step"),
        ("x,action,reward 1,,0 2,.6,0 3,.7,0", {}, "action has nan or nothing in line 2 which"),
        ("x1,x2,action,reward 1,1,.5,0 2,n/a,.6,0", {}, "x2 has 'n/a' in line 3 which is not a"),
        ("x,u,reward 1,.5,0", {"dataset_keys": "action=v*"}, r"no column v\* for --dataset_keys"),
        ("x,xu,reward 1,.5,0", {"dataset_keys": "state=x*,action=xu"}, "xu to state and action"),
        ("episode,t,x,action,reward 0,2,1,.5,0 0,1,2,.6,0 0,0,3,.7,0", {}, "line 3 which decr"),
        (
            "time,x,action,reward " + " ".join(f"2024-03-05T10:00:0{n}Z,1,.5,0" for n in "321"),
            {},
            "not in the order of time",
        ),
        (
            "episode,x,action,reward,terminated " + "0,1,.5,0,0 1,2,.6,0,0 " * 11 + "0,3,.7,0,1",
            {},
            "sort the rows by episode",
        ),
        ("x,u", {"dataset_keys": "x,action=u"}, "it should name each key once"),
    ],
)
def test_a_log_that_cannot_be_read_gets_its_cause(lines, flags, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        opened(log(tmp_path, *lines.split()), **flags)


@pytest.mark.parametrize(("second", "states"), [(4, [[1, 2], [4, 6]]), (5, [[1, 1, 2], [4, 5, 6]])])
def test_rows_that_only_note_each_reset_are_no_steps(second, states, tmp_path):
    rows = f"0,1,0,0 0,1,.5,1 0,2,.6,1 1,4,0,0 1,{second},.7,1 1,6,.8,1".split()
    dataset, _, said = opened(log(tmp_path, "episode,x,action,reward", *rows))
    assert (column(dataset, "x"), "records the reset" in said) == (states, second == 4)


@pytest.mark.parametrize("has_ids", [False, True])
def test_an_end_may_be_marked_in_the_row_before_the_last_observation(has_ids, tmp_path):
    rows = ["x,action,reward,terminated,truncated", "1,.5,1,1,0", "2,,,,", "3,.6,2,0,1", "4,,,,"]
    ids = "episode", 0, 0, 1, 1
    rows = [f"{row},{n}" for row, n in zip(rows, ids, strict=True)] if has_ids else rows
    dataset, *_ = opened(log(tmp_path, *rows))
    assert column(dataset, "x") == [[1, 2], [3, 4]]
    assert column(dataset, "discount") == [[1, 0], [1, 1]]


def test_arrays_as_pandas_saves_them_are_read_without_its_index(tmp_path):
    rows = '7,"[ 1.\n -2.]","[0.5, 1e-01]",1', '8,[3. 4.],"[-0.5, 0.0]",2', "9,[5. 6.],,"
    dataset, spec, _ = opened(log(tmp_path, "Unnamed: 0,state,action,reward", *rows))
    assert (list(spec.observations), column(dataset, "state")) == (["state"], [[1, -2, 3, 4, 5, 6]])
    np.testing.assert_allclose(column(dataset, "action"), [[0, 0, 1, 1, -1, -1]], atol=1e-6)


@pytest.mark.parametrize(
    ("lines", "notice"),
    [
        ("episode,x,action,reward 0,1,.5,0 0,2,.6,0 1,3,.7,0", "is left out: line 4."),
        ("x,action,reward 1,0,0 2,.6,1 3,.7,1", "give --dataset_layout next_row"),
        ("x,action0,action1,reward 1,.5,0,0 2,.6,2,0 3,.7,1,0", "only whole numbers in column 1"),
    ],
)
def test_what_may_be_misread_is_said(lines, notice, tmp_path):
    assert notice in opened(log(tmp_path, *lines.split()))[2]
