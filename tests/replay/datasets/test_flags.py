"""The `--dataset_*` flags."""

import pytest

from dreamer_tf import cli
from dreamer_tf.errors import UsageError
from tests.replay.datasets.support import column, log, opened


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--offline --dataset {}", "--offline needs a --dataset, and a number of --updates"),
        ("--updates 5", "--updates is for a run with --offline"),
        ("--offline --updates 5 --dataset {}/gone", "There is no --dataset"),
        ("--offline --updates 5 --dataset {}", "holds no .npz, .csv"),
        ("--offline --updates 5 --dataset minari:none/such-v0", "There is no minari:none/such-v0"),
        ("--dataset_done timeout", "needs a --dataset"),
        ("--dataset_share 0.9", "needs a --dataset"),
        ("--offline --updates 5 --dataset {} --agent sac --hindsight 1", "needs a --task"),
        ("--updates_when concurrent --envs 2", "--updates_when concurrent needs --envs 1"),
        ("--task gym_Pendulum-v1 --action_bounds [-3,1]", "takes only -2 to 2"),
        ("--task gym_CartPole-v1 --action_bounds [0,1]", "actions, which are discrete"),
        ("--action_bounds 1,2,3", "it should be [lowest, highest]"),
    ],
)
def test_flags_that_cannot_work_get_one_line(flags, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    assert cli.main([f"--logdir={tmp_path / 'run'}", *flags.format(tmp_path).split()]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()


def test_several_columns_may_name_an_episode(tmp_path):
    rows = ["robot,trial,x,action,reward", "a,1,1,.5,0", "a,1,2,.6,0", "b,1,3,.7,0", "b,1,4,.5,0"]
    dataset, *_ = opened(log(tmp_path, *rows), dataset_keys="episode=robot,trial")
    assert column(dataset, "x") == [[1, 2], [3, 4]]
    assert "No column marks episodes" in opened(tmp_path)[2]


def test_a_pattern_takes_the_same_columns_of_each_file_and_none_that_followed(tmp_path):
    (tmp_path / "a.csv").write_text("q_a,q_b,q_a_next,q_b_next,action,reward\n1,2,3,4,.5,0")
    (tmp_path / "b.csv").write_text("q_b,q_a,q_a_next,q_b_next,action,reward,n\n6,5,7,8,.6,0,1")
    dataset, *_ = opened(tmp_path, dataset_keys="state=q_*")
    assert column(dataset, "state") == [[1, 2, 3, 4], [5, 6, 7, 8]]


def test_actions_a_little_outside_their_bounds_are_clipped_only_if_asked(tmp_path):
    path = log(tmp_path, "x,action,reward", "1,2.1,0", "2,-2.3,0", "3,1,0", "4,9999,0")
    for clip, value in ((0, r"2\.1"), (0.05, r"-2\.3")):
        with pytest.raises(UsageError, match=f"action has {value} in line .* --dataset_clip 0.1 "):
            opened(path, action_bounds="[-2, 2]", dataset_clip=clip)
    dataset, _, said = opened(path, action_bounds="[-2, 2]", dataset_clip=0.1)
    assert (column(dataset, "action"), "Clipped 2 actions" in said) == ([[0, 1, -1, 0.5]], True)


def progress(observation, action, next_observation):
    return 10 * (next_observation["x"] - observation["x"]) + action


def test_a_function_gives_each_step_its_reward(tmp_path):
    path = log(tmp_path, "x,action,reward", "1,0.5,", "2,-1.5,", "5,1,")
    dataset, *_ = opened(path, dataset_reward=f"{__name__}:progress")
    assert column(dataset, "reward") == [[0, 10.5, 28.5]]
    path = log(tmp_path, "x1,x2,action", "1,1,0.5", "2,2,-1.5")
    with pytest.raises(UsageError, match=r"returns array.* for step 1 of .*log\.csv, which is not"):
        opened(path, dataset_reward=f"{__name__}:progress")


def progress_or_prize(observation, action, next_observation):
    return progress(observation, action, next_observation) if next_observation else 100


def test_a_reward_function_never_gets_a_made_up_last_observation(tmp_path):
    rows = "x,action,terminated", "1,0.5,0", "2,-1.5,1", "5,1,0", "7,1,1"
    path = log(tmp_path, *rows, "9,,")  # Only the second episode has its last observation.
    with pytest.raises(UsageError, match=r"last step of .* from line 2\. .* next_observation"):
        opened(path, dataset_reward=f"{__name__}:progress")
    dataset, *_ = opened(path, dataset_reward=f"{__name__}:progress_or_prize")
    assert column(dataset, "reward") == [[0, 10.5, 100], [0, 21, 21]]
