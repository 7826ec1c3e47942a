"""`status`, a run that provokes each finding, and cures from end to end."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from dreamer_tf import cli
from dreamer_tf.runs import status
from dreamer_tf.runs.folder import locked
from tests.support import ROOT, read_metrics

pytestmark = pytest.mark.no_xla
AIM = "--task py_tests.toy:Aim --eval_episodes 0 --steps 340 --seed 0"
SAC = "--agent sac --prefill 40 --num_units 32 --batch_size 64 --critics 1"
PPO = "--agent ppo --envs 2 --rollout 100 --batch_size 25 --steps 800"
V1 = "--configs debug --prefill 40 --steps 60 --pretrain 300 --horizon 2 --batch_length 4"
LAMP = '--task py_tests.toy:Lamp --observation state --env_kwargs {"discrete":true,"length":20}'


def run(folder, flags, *words):
    assert cli.main([f"--logdir={folder}", *AIM.split(), *flags.split(), *words]) == 0


def told(folder, capsys, *words):
    capsys.readouterr()
    assert cli.main(["status", str(folder), *words]) == 0
    out = capsys.readouterr().out
    return json.loads(out) if words else out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "names"),
    [
        (
            f'{SAC} --updates_per_action 0 --env_kwargs {{"pay":0,"spread":0}}',
            "constant_reward constant_observation",
        ),
        (
            f"{SAC} --policy_lr 1 --Q_lr 1 --target_entropy 5 --alpha_lr 0.5",
            "dead_units temperature_at_bound",
        ),
        (
            f"{V1} --kl_scale 100 --free_nats 0 --model_lr 3e-3 --actor_lr 0.1",
            "collapsed_posterior saturated_actor",
        ),
        (f"{PPO} --learning_rate 1 {LAMP}", "collapsed_entropy"),
    ],
    ids=["constant", "dead", "posterior", "entropy"],
)
def test_each_finding_is_printed_once_and_kept(flags, names, tmp_path, capsys):
    run(tmp_path, flags, "--noremedies")
    printed = capsys.readouterr().err
    findings = {each["name"]: each for each in told(tmp_path, capsys, "--json")["findings"]}
    assert set(findings) >= set(names.split())
    for name, finding in findings.items():
        assert printed.count(f"may not be learning ({name})") == 1
        assert f"{finding['evidence']}\n    Try: {finding['advice']}" in told(tmp_path, capsys)


@pytest.mark.slow
def test_values_of_other_rewards_are_a_finding_until_they_are_unlearnt(tmp_path, capsys):
    rich = '--discount 0.5 --Q_lr 0.02 --policy_lr 1e-6 --env_kwargs {"pay":1000}'
    run(tmp_path / "rich", f"{SAC} {rich}")
    assert "may not be learning" not in capsys.readouterr().err  # That run is healthy.
    poor = f"--discount 0.5 --Q_lr 1e-6 --policy_lr 1e-6 --init_from {tmp_path / 'rich'}"
    run(tmp_path / "poor", f"{SAC} {poor}", '--env_kwargs={"pay":1}')
    [finding] = told(tmp_path, capsys, "--json")["findings"]
    assert (finding["run"], finding["name"]) == (str(tmp_path / "poor"), "values_beyond_rewards")
    run(tmp_path / "poor", "--steps 540 --Q_lr 0.02 --policy_lr 3e-3 --tau 0.5")
    assert "No longer found: values_beyond_rewards" in told(tmp_path / "poor", capsys)


@pytest.mark.slow
def test_a_reward_that_once_varied_is_no_finding_and_a_cut_episode_has_no_return(tmp_path, capsys):
    run(tmp_path, f'{SAC} --updates_per_action 0 --steps 60 --env_kwargs {{"spikes":[[25,1e300]]}}')
    lengths = [(k, v) for line in read_metrics(tmp_path) for k, v in line.items() if "length" in k]
    assert lengths[:3] == [("train/length", 20), ("cut/length", 4), ("train/length", 20)]
    assert [line["cut/unscored"] for line in read_metrics(tmp_path) if "cut/length" in line] == [1]
    run(tmp_path, '--env_kwargs {"pay":0} --old_episodes keep')
    assert told(tmp_path, capsys, "--json")["findings"] == []


@pytest.mark.slow
def test_a_collapse_under_a_high_rate_is_undone_and_marked_everywhere(tmp_path, capsys):
    run(tmp_path, f"{PPO} --learning_rate 0.1 --log_every 100")
    out, err = capsys.readouterr()
    step = re.search(r"Fault at step (\d+), .* learning has collapsed", err)[1]
    change = f"--learning_rate divided by 10 from step {step}"
    assert out.splitlines()[-1] == f"Remedies have changed this run: {change}."
    summary = told(tmp_path, capsys, "--json")
    assert (summary["remedies"], summary["incidents"][0]["kind"]) == ([change], "collapse")
    assert [line["remedies"] for line in read_metrics(tmp_path) if "remedies" in line][-1] == 1
    for _ in range(2):  # Then from the metrics alone.
        assert cli.main(["plot", f"--indir={tmp_path}", "--yaxis=train/return", "--table"]) == 0
        table = capsys.readouterr().out
        assert "ppo †" in table
        assert f"† Remedies changed the settings of {tmp_path}" in table
        (tmp_path / status.NAME).unlink(missing_ok=True)


def test_status_follows_a_run_from_live_to_killed(tmp_path, capsys):
    status.write(tmp_path, status.Status(step=250, total=1000, steps_per_second=5))
    rows = [{"step": 100 * k, "test/return": score} for k, score in enumerate([1, 9, 5])]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with locked(tmp_path, "--logdir"):
        first, scores, *_ = told(tmp_path, capsys).splitlines()
    assert "running at step 250 of 1000 (25%), about 0:02:30 left" in first
    assert scores == "test/return: 5 at step 200; recent mean 5, best 9, first 1."
    killed = told(tmp_path, capsys, "--json")
    assert (killed["state"], killed["seconds_left"], killed["findings"]) == ("killed", None, [])


def test_status_reads_every_run_of_the_release_without_tensorflow(tmp_path):
    shutil.copytree(ROOT / "tests/data/release", tmp_path, dirs_exist_ok=True)
    before = sorted(tmp_path.rglob("*"))
    code = (
        "import sys; from softlearning_tf import cli; "
        "sys.exit(cli.main(sys.argv[1:]) or 'tensorflow' in sys.modules)"
    )
    out = subprocess.check_output([sys.executable, "-c", code, "status", tmp_path, "--json"])
    runs = json.loads(out)["runs"]
    assert [run["step"] for run in runs] == [40, 50, 20, None, 71, 61]
    assert {run["state"] for run in runs} == {"not running"}
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("text", "words"), [(None, "holds no run"), ('{"version": 99}', "version 99")]
)
def test_status_refuses_in_one_line(text, words, tmp_path, capsys):
    if text:
        (tmp_path / status.NAME).write_text(text)
    assert cli.main(["status", str(tmp_path)]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert words in line
