"""`dreamer sweep`, and the manual's SLURM script."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from dreamer_tf.engine.loop import session
from dreamer_tf.errors import UsageError
from dreamer_tf.runs import ray_tune, status
from tests.deploy.support import SMALL, dreamer, files_of
from tests.support import ROOT, as_arguments, ended, read_metrics

BRIEF = "gym_tests.own_envs:Brief-v0"
NO_UPDATES = SMALL | {"pretrain": 0, "train_steps": 0}

# Notes its node. The first trial is killed after its first checkpoint.
MORTAL = """
import os, pathlib, ray
from tests.own_envs import Drawn

class Mortal(Drawn):
    steps = 0

    def step(self, action):
        pathlib.Path("node " + ray.get_runtime_context().get_node_id()).touch()
        self.steps += 1
        if self.steps == 32 and not os.path.exists("killed"):
            os.mkdir("killed")
            os.kill(os.getpid(), 9)
        return super().step(action)

def make():
    return Mortal("Brief")
"""


@pytest.mark.slow
def test_two_nodes_finish_and_plot_although_a_trial_is_killed(tmp_path, two_nodes, capsys):
    (tmp_path / "mortal.py").write_text(MORTAL)
    flags = NO_UPDATES | {"logdir": "out", "tasks": "py_mortal:make", "seeds": "0,1"}
    words = [sys.executable, ROOT / "dreamer.py", "sweep", "--cluster", *as_arguments(flags)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with ended(subprocess.Popen(words, cwd=tmp_path, **pipes)) as process:
        output, _ = process.communicate(timeout=400)
    assert process.returncode == 0, output
    assert "is retried, after: Its process or node died" in output
    assert "[py_mortal_make/dreamer/1] Step 42 of 40: return" in output
    assert len(list(tmp_path.glob("node *"))) == 2
    runs = sorted(tmp_path.glob("out/py_mortal_make/dreamer/*"))
    assert [len(list(run.glob("episodes/*.npz"))) for run in runs] == [14, 14]
    assert any("Load checkpoint" in (run / "console.txt").read_text() for run in runs)

    assert dreamer("plot", "--table", indir=tmp_path / "out", outdir=tmp_path) == 0
    assert re.search(r"\| py_mortal\Smake \| dreamer +\|.* 2 \|", capsys.readouterr().out)
    assert (tmp_path / "out/curves.png").is_file()


ENDLESS = """
import pathlib, sys, time
from dreamer_tf.runs import ray_tune, sweeps

def job(link):
    link.report("begun")
    time.sleep(600)

with ray_tune.started(ray_tune.Totals(cpus=1, temp_dir=sys.argv[1])):
    rules, folder = sweeps.Rules(0, False), pathlib.Path(sys.argv[1])
    ray_tune.run({"a": job}, rules, {"cpu": 1, "gpu": 0}, folder, False)
"""


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_rays_processes_end_when_the_sweep_is_killed(scratch):
    words = [sys.executable, "-c", ENDLESS, scratch]
    with ended(subprocess.Popen(words, cwd=ROOT, stdout=subprocess.PIPE, text=True)) as sweep:
        assert "[a] begun\n" in sweep.stdout
        left = psutil.Process(sweep.pid).children(recursive=True)
        assert len(left) > 5
        sweep.kill()
    deadline = time.monotonic() + 30  # By themselves, Ray's agents stay for a minute.
    while (left := list(filter(is_alive, left))) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not left


@pytest.mark.slow
@pytest.mark.eager
def test_without_ray_the_same_command_continues_what_is_unfinished(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    flags = NO_UPDATES | {"logdir": tmp_path, "tasks": BRIEF}
    assert dreamer("sweep", seeds="3", **flags) == 0
    [first] = tmp_path.glob("*/dreamer/3")
    before = files_of(first)
    assert dreamer("sweep", seeds="3, 4", logdir=tmp_path, tasks=BRIEF) == 0
    out = capsys.readouterr().out
    assert ("1 of 2 trials are left" in out, out.count("Step 42 of 40")) == (True, 2)
    assert read_metrics(first.with_name("4")) != read_metrics(first)

    for seed in (3, 5):
        assert dreamer("sweep", seeds=seed, **flags | {"model_lr": 0.1}) == 2
        assert "--model_lr 0.0006, not 0.1. Give that" in capsys.readouterr().err
    assert files_of(first) == before
    assert dreamer("sweep", seeds="3", **flags | {"steps": 60}) == 0
    assert read_metrics(first)[-1]["step"] == 60


def test_agents_and_grids_name_their_methods_and_status_lists_them(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(session, "train", lambda config, link: configs.append(config))
    configs, grids = [], ["--grid", "batch_size=[2, 3]", "--grid", "horizon=[4]"]
    flags = {"logdir": tmp_path, "task": "gym_Pendulum-v1", "configs": "debug", "Q_lr": 0.5}
    assert dreamer("sweep", *grids, agents="v3,sac", seeds="0-1, 7", **flags) == 0
    names = [str(config.logdir.relative_to(tmp_path / "gym_Pendulum-v1")) for config in configs]
    methods = [f"dreamer_v3 batch_size={n} horizon=4" for n in (2, 3)]
    methods += [f"sac batch_size={n}" for n in (2, 3)]
    assert names == [f"{method}/{seed}" for seed in (0, 1, 7) for method in methods]
    assert (configs[1].batch_size, configs[1].horizon, configs[2].Q_lr) == (3, 4, 0.5)
    capsys.readouterr()
    assert dreamer("status", tmp_path) == 0
    assert (
        len(re.findall(r"^\| gym_Pendulum-v1/.*/\d +\| not begun ", capsys.readouterr().out, re.M))
        == 12
    )


def test_a_grid_over_presets_takes_the_agent_that_each_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(session, "train", lambda config, link: configs.append(config))
    configs, grids = [], ["--grid", "Q_lr=[0.5]", "--grid", "configs=[a.yaml, b.yaml]"]
    Path("a.yaml").write_text("agent: sac")
    Path("b.yaml").write_text("agent: v3")
    assert dreamer("sweep", *grids, logdir="out", task="gym_Pendulum-v1", horizon=4) == 0
    assert [(config.agent, config.logdir.parent.name) for config in configs] == [
        ("sac", "sac Q_lr=0.5 configs=a.yaml"),
        ("v3", "dreamer configs=b.yaml"),
    ]
    assert (configs[0].Q_lr, configs[1].horizon) == (0.5, 4)


def test_status_names_the_cause_of_a_trial_that_could_not_start(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    flags = {"task": "gym_Pendulum-v1", "env_kwargs": {"gravty": 1}, "max_failures": 0}
    assert dreamer("sweep", logdir=tmp_path, seeds="0,1", **flags) != 0
    capsys.readouterr()
    assert dreamer("status", tmp_path) == 0
    shown = capsys.readouterr().out
    assert (shown.count("| stopped"), shown.count("gravty") >= 2) == (2, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--tasks dmc_walker_walk,dmc_cheetah_rnu", "Did you mean dmc_cheetah_run?"),
        ("--seeds 0,x", "--seeds"),
        ("--seeds ,", "--seeds"),
        ("--seeds 0,1 --seed 2", "not both"),
        ("--method ../up", "--method"),
        ("--cluster --cpus 2", "for a local Ray"),
        ("--batch_size 0", "--batch_size"),
        ("--seeds 4-2", "should go upwards"),
        ("--agents v3,sca", "--agents cannot be 'sca'"),
        ("--agents v3,sca --grid horizon=[3]", "--agents cannot be 'sca'"),
        ("--agents v3,sac --agent v1", "not both"),
        ("--agents sac,xqc --horizon 3", "--horizon is a flag of --agent v1"),
        ("--grid horizon", "should be written 'KEY=[A,B]'"),
        ("--grid horizon=3,4", "should be a list in quotes"),
        ("--grid horizon=[3,4", "--grid horizon is not valid YAML"),
        ("--grid horizon=[3,x]", "--horizon cannot be 'x'"),
        ("--grid horizn=[3]", "Did you mean horizon?"),
        ("--grid seed=[3]", "Use --seeds"),
        ("--grid horizon=[3] --horizon 4", "not both"),
        ("--search horizon=[3]", "need each other"),
        ("--trials 2 --search horizon=normal(2,3)", "should be written"),
        ("--trials 2 --search model_lr=loguniform(0,1)", "the first above 0"),
        ("--trials 2 --search horizon=uniform(2,3.5)", "whole numbers"),
        ("--trials 2 --search discount=uniform(0.9,2)", "--discount cannot be 2"),
        ("--trials 2 --search horizon=[3] --stop_at_return 9", "runs of equal length"),
        ("--trials 2 --search horizon=[3] --offline --updates 1 --dataset a", "needs a --task"),
        ("--trials 2 --search horizon=[3] --eval_episodes 0", "needs evaluations"),
    ],
)
def test_a_mistake_is_named_before_any_trial_starts(words, message, tmp_path, capsys):
    assert dreamer("sweep", *words.split(), logdir=tmp_path / "out") == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("nodes", "given", "expected"),
    [
        ([{"CPU": 8}], {}, (8, 0)),
        ([{"CPU": 64}, {"CPU": 16, "GPU": 4}], {}, (4, 1)),
        ([{"CPU": 16, "GPU": 4}], {"gpu": 0.5}, (2, 0.5)),
        ([{"CPU": 64}, {"CPU": 16, "GPU": 4}], {"gpu": 0}, (16, 0)),
        ([{"CPU": 2, "GPU": 4}], {}, (1, 1)),
        ([{"CPU": 16, "GPU": 4}], {"cpu": 3}, (3, 1)),
    ],
)
def test_by_default_each_gpu_gets_a_trial_and_its_share_of_cores(
    nodes, given, expected, monkeypatch
):
    offers = [{"Alive": True, "Resources": node} for node in nodes]
    monkeypatch.setitem(sys.modules, "ray", type("Ray", (), {"nodes": lambda: offers}))
    resources = ray_tune._with_defaults({"cpu": None, "gpu": None} | given)
    assert (resources["cpu"], resources["gpu"]) == expected


def test_a_trial_that_no_one_node_can_hold_is_named(monkeypatch):
    offers = [{"Alive": True, "Resources": {"CPU": 8}}] * 2
    monkeypatch.setitem(sys.modules, "ray", type("Ray", (), {"nodes": lambda: offers}))
    with pytest.raises(UsageError, match="12 CPUs, but Ray has 8 on a node"):
        ray_tune._require_room([{"CPU": 12, "GPU": 0}], "--trial_{}s", None)


@pytest.mark.slow
def test_the_slurm_script_requeues_itself_and_then_finishes(tmp_path):
    [script] = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/experiments.md").read_text(), re.S)
    stand_ins = """
        scontrol() { echo "$@" >> requests; }
        srun() {
          if [[ -e requests ]]; then "$@" > output; return; fi
          "$@" --steps 1000000 > output &  # Only the signal ends it.
          until [[ $(find . -name '0*-step*.npz') ]] || ! kill -0 $!; do sleep 0.05; done
          kill -USR1 $!
          wait $!
        }
    """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "SLURM_ARRAY_TASK_ID": "5", "SLURM_ARRAY_JOB_ID": "77"}
    small = {"agent": "sac", "configs": "debug", "prefill": 20, "steps": 200, "time_limit": 20}
    flags = as_arguments(small | {"eval_every": 100, "eval_episodes": 1, "updates_per_action": 0})
    command = ["bash", "-c", stand_ins + script, "job", *flags]
    assert [subprocess.call(command, cwd=tmp_path, env=env) for _ in range(2)] == [138, 0]
    assert (tmp_path / "requests").read_text() == "requeue 77_5\n"
    assert "Load checkpoint" in (tmp_path / "output").read_text()
    assert status.read(tmp_path / "logdir/table/dmc_cheetah_run/dreamer/2").outcome == "finished"
