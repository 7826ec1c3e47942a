"""Runs every example of the manual in this process, at tiny sizes.

A page's blocks run in order, in an empty folder. A block that starts with a file name is saved
under it. With `--full-size`, the pages in `SCORES` run as printed, and must reach what they claim.
"""

import importlib
import importlib.metadata
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import flag_tables
import pytest

from dreamer_tf import cli as dreamer
from dreamer_tf import doctor
from dreamer_tf.runs import ray_tune
from softlearning_tf import cli as softlearning
from softlearning_tf.exploration import environments
from softlearning_tf.exploration.config import CAR, CHEETAH
from softlearning_tf.mlagents import system as mlagents
from tests.support import ROOT, as_arguments

PAGES = {
    str(path.relative_to(ROOT)).removeprefix("docs/").removesuffix(".md"): path
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
}
SURFACE = json.loads((ROOT / "tests/data/surface.json").read_text())
LAUNCHERS = {"scripts/run": "dreamer", "python dreamer.py": "dreamer"}

# Each training command of `dreamer` gets those of these flags that its agent has.
TINY = {
    "batch_size": 4, "batch_length": 6, "horizon": 2, "deter_size": 8, "stoch_size": 2,
    "num_units": 8, "policy_units": 8, "mlp_layers": 1, "cnn_depth": 2, "pretrain": 1,
    "train_steps": 1, "updates_per_action": 0.4, "update_burst": 1, "rollout": 16, "epochs": 1,
    "eval_episodes": 1, "log_images": False, "log_every": 10, "imag_starts": 2,
}  # fmt: skip
TINY_ONLINE = TINY | {"steps": 24, "prefill": 12, "time_limit": 12}
TINY_OFFLINE = TINY | {"updates": 2}
TINY_SAC = (  # For the trials of a sweep.
    "--steps 20 --prefill 10 --time_limit 10 --eval_episodes 1 --update_burst 1 "
    "--updates_per_action 0.2"
)
# What else shrinks each page's examples.
SMALLER = {
    "environments": {"--episodes 100": "--episodes 1"},
    "experiments": {
        "0-2": "0",
        "--steps 6000 --eval_every 1000": TINY_SAC,
        "cpu --eval_every 1000": f"cpu {TINY_SAC}",
        "--trials 20": "--trials 1",
        "6000,": "20,",
        "1000,": "10,",
    },
    "own-code": {
        '"eval_episodes": 8': '"eval_episodes": 1, "prefill": 100',
        "steps=1500": "steps=110",
        "steps=200_000": "steps=130",
    },
    "python": {
        '"discount": 0.98': '"envs": 2, "rollout": 16, "epochs": 1, "eval_episodes": 1',
        "20_000": "16",
        '"eval_every": 1000': '"eval_every": 10, "time_limit": 10, "prefill": 10, "log_every": 10',
        '"track"': '"updates_per_action": 0.2, "eval_episodes": 1, "track"',
        "event.score < -400": "event.step < 20",
    },
    "robots": {"period=0.05": "period=0.005"},
    "troubleshooting": {
        "0.2 --pretrain 400": "1e3 --pretrain 2 --steps 200 --observation state --horizon 2 "
        "--max_skips 0 --eval_episodes 0"
    },
    "unity": {"max_steps: 300": "max_steps: 200", "batch_size: 32": "batch_size: 128"},
    "world-model": {
        "range(200)": "range(2)",
        "--video": "--episodes 1 --video",
    },
    # The extra `robotics` is not installed for the tests.
    "reference/agents": {
        "gym_gymnasium_robotics:PointMaze_UMaze-v3": "py_tests.softlearning.test_hindsight:Slide"
    },
    "reference/max": {
        "debug": "debug n_warm_up_steps=18 n_exploration_steps=20 policy_exploit_episodes=1 "
        "policy_exploit_reactive_updates=1",
        "40.buffer": "20.buffer",
        "--episodes 2": "--episodes 1",
    },
    "reference/softlearning": {
        "my-run": "my-run --local-dir trials --total-steps 1 --set sampler_params.config."
        "max_path_length=5 --set algorithm_params.config.num_warmup_samples=5"
    },
}
# Commands in tables and in output: how to find them, and the whole command for each.
IN_TEXT = {
    "README": (r"\| `((?:dreamer|softlearning) .*)` \|", "{}"),
    "troubleshooting": (r"Replay: (.*)", "{}"),
    "reference/max": (
        r"^\| `((?:\w+_explore|exploit)\b[^`]*)` \|",
        "softlearning max with {} debug --logdir logs/{number}",
    ),
    # The packages of the other rows are not installed for the tests.
    "reference/environments": (
        r"^\| `dm_control` \| `(.*)` \|",
        "dreamer --logdir logdir/arm --agent ppo --envs 1 {}",
    ),
}
# Pages whose commands get no tiny flags, since they must learn, or meet their fault.
AS_PRINTED = {"tutorial", "troubleshooting"}

_LOG = "state,action,reward\n" + "".join(f"{row % 3},{row / 10},1\n" for row in range(10))
_CURVE = "".join(json.dumps({"step": step, "test/return": 7}) + "\n" for step in (5e5, 1e6))
# Files that a page assumes the reader has.
GIVEN = {
    "README": {"log.csv": _LOG, "config.yaml": "behaviors: {Game: {}}"},
    "unity": {"builds/Duel": ""},
    "reference/plots": {
        "logdir/dmc_walker_walk/mine/0/metrics.jsonl": _CURVE,
        "scores/baselines.json": '{"dmc_walker_walk": {"dreamer": 900, "d4pg": 950}}',
    },
}
# What a page says its examples print, and the files that it says they write.
PRINTS = {
    "tutorial": [r"Mean is_success 1\.", r"Arrived after \d+ steps\.\n$"],
    "training": [r"Mean return \S+, deviation \S+, from \S+ to \S+ in 10 episodes\."],
    "environments": [r"(Won|Lost)\n$"],
    "python": [r"Return \d+", r"Stopped at step \d+\n$"],
    "robots": ["held_out/Q_loss", r"The cart is \d\.\d\d m from its goal\."],
    "experiments": [r"\| baseline +\|.*\| +2 \|", r"\| xqc +\|"],
    "exploration": ["disagreement"],
    "hooks": ["reward_bonus_loss"],
    "own-code": ["extra_loss", r"the weight q/.*kernel is not finite.*\n.*\n.*Rolled back"],
    "world-model": [r"Random actions score -\d+, and planned ones -\d+"],
    "troubleshooting": [r"Fault at step 200, .*\n  Found: .*\n  Done: .*\n  Try: .*\n  Replay: "],
    "unity": [r"Pole: Mean return .* 10 episodes\."],
    "reference/export": [r"Return \d+\.0\n$"],
    "reference/max": ["flipping: Mean return"],
}
WRITES = {
    "tutorial": ["plots/reach/curves.png"],
    "training": ["pole.mp4", "logdir/pole/checkpoints/best.npz", "logdir/heavy/checkpoints"],
    "environments": ["player/policy.json"],
    "python": ["logdir/early/wandb/offline-run-*/*.wandb"],
    "experiments": ["plots/table/curves.png", "table.csv", "logdir/tuned/checkpoints"],
    "world-model": ["pendulum.mp4"],
    "troubleshooting": ["logdir/hot/incidents/0001-step200/norms.png"],
    "unity": ["pole.demo"],
}
SCORES = {
    "tutorial": r"Mean is_success 1\.",
    "training": "reached --stop_at_return 475",
    "environments": r"Mean return 1\.000, deviation 0\.000,(.|\n)*Won",
    "python": r"Stopped at step \d{4}\n",
    "robots": r"The cart is 0\.0\d m",
    "own-code": "reached --stop_at_return 500",
    "world-model": r"Random actions score -(9\d\d|1\d{3}), and planned ones -[0-5]?\d?\d\n",
    "unity": "Pole: Mean return",
}


def blocks_of(page):
    """Each fenced block's language and text, and then each command of `IN_TEXT`."""
    text = PAGES[page].read_text()
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", text, re.S | re.M)
    pattern, command = IN_TEXT.get(page, ("(?!)", ""))
    others = [command.format(x, number=n) for n, x in enumerate(re.findall(pattern, text, re.M))]
    return [block for block in blocks if block[0] != "text"] + [("sh", x) for x in others]


def run_command(line, is_tiny):
    for launcher, program in LAUNCHERS.items():
        line = re.sub(f"^{launcher} ", f"{program} ", line)
    program, *words = shlex.split(line, comments=True)
    if program == "dreamer":
        if is_tiny and words[0].startswith("--"):
            config = dreamer.read_config(words)  # The flags as printed must be valid too.
            flags = TINY_OFFLINE if config.offline else TINY_ONLINE
            own = SURFACE.get(f"dreamer --agent={config.agent} flags", SURFACE["dreamer flags"])
            words += as_arguments({name: flags[name] for name in flags if name in own})
        assert dreamer.main(words) == 0, line
    elif program == "softlearning":
        assert softlearning.main(words) == 0, line
    elif program == "pip":  # It would change this environment.
        extras = importlib.metadata.metadata("dreamer-tf").get_all("Provides-Extra")
        assert words[0] == "install"
        assert {*re.findall(r"\w+", "".join(re.findall(r"\[.*\]", line)))} <= {*extras}
    elif program == "sudo":  # It needs root. These are the packages that the scripts install.
        assert all(word in (ROOT / "scripts/parts/setup.sh").read_text() for word in words)
    else:  # The suite itself, and the benchmarks, which take hours.
        assert program.startswith("scripts/"), f"Nothing runs this: {line}"
        assert shutil.which(ROOT / program), line


def run_block(language, code, is_tiny):
    if name := re.match(r"# (\w+\.(py|yaml))\n", code):
        Path(name[1]).write_text(code)
        importlib.invalidate_caches()
        if name[2] == "py":
            importlib.import_module(Path(name[1]).stem)
    elif language == "csv":
        Path("baseline.csv").write_text(code)
    elif language == "python":
        exec(code, {"__name__": "__main__"})
    elif language == "sh":
        for line in code.replace("\\\n", "").splitlines():
            run_command(line, is_tiny)
    else:  # A SLURM job, which `test_sweep.py` runs with stand-ins for SLURM's commands.
        assert (language, "#SBATCH" in code) == ("bash", True), f"Nothing runs this:\n{code}"
        subprocess.run(["bash", "-n"], input=code, text=True, check=True)


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    """The working folder. A command that needs a Unity player is only parsed, with its YAML."""
    train = mlagents.train
    monkeypatch.setattr(mlagents, "train", lambda run: run.options.task and train(run))
    monkeypatch.setattr(ray_tune, "is_installed", lambda: False)  # Trials then run in turn.
    monkeypatch.setattr(doctor, "examine", lambda say: None)  # `test_doctor.py` runs it.
    monkeypatch.setitem(environments._BASES, CHEETAH, ("HalfCheetah-v5", 10))  # Short episodes.
    monkeypatch.setitem(environments._BASES, CAR, ("MountainCarContinuous-v0", 10))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")  # As an example does, but only for this test.
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


def example_pages():
    for page in filter(blocks_of, PAGES):
        mode = pytest.mark.grappler if page == "tutorial" else pytest.mark.eager
        yield pytest.param(page, marks=[mode, pytest.mark.slow])


@pytest.mark.parametrize("page", list(example_pages()))
def test_examples_run(page, empty_folder, request, capsys):
    has_scores = request.config.getoption("--full-size") and page in SCORES
    blocks = blocks_of(page)
    for old, new in {} if has_scores else SMALLER.get(page, {}).items():
        assert any(old in code for _, code in blocks), old
        blocks = [(language, code.replace(old, new)) for language, code in blocks]
    for name, text in GIVEN.get(page, {}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
        Path(name).chmod(0o755)

    for language, code in blocks:
        run_block(language, code, is_tiny=not (has_scores or page in AS_PRINTED))

    out, err = capsys.readouterr()
    print(shown := err + out)
    assert "learnt nothing" not in shown
    for pattern in PRINTS.get(page, []) + ([SCORES[page]] if has_scores else []):
        assert re.search(pattern, shown), pattern
    for pattern in WRITES.get(page, []):
        assert list(empty_folder.glob(pattern)), pattern


@pytest.mark.parametrize("page", sorted(PAGES.keys() - {"architecture", "results", "flags"}))
def test_flags_in_the_text_exist(page):
    known = {x.replace("-", "_") for key in SURFACE if key.endswith(" flags") for x in SURFACE[key]}
    known |= {f"no{name}" for name in known} | {"helpfull", "xla_gpu_cuda_data_dir"}
    prose = re.sub(r"```.*?```", "", PAGES[page].read_text(), flags=re.S)
    flags = re.findall(r"[` ]--(\w[\w-]*)", prose)
    assert {flag.replace("-", "_") for flag in flags} <= known


def test_the_flag_tables_are_those_of_the_settings():
    assert flag_tables.PAGE.read_text(encoding="utf-8") == flag_tables.page()


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG"])
def test_links_lead_somewhere(page):
    path = PAGES.get(page, ROOT / "CHANGELOG.md")
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / (name or path.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_pages_that_the_source_names_exist():
    sources = [path for package in ROOT.glob("*_tf") for path in package.rglob("*.py")]
    for path in sources:
        for name in re.findall(r"docs/[\w/-]+\.md", path.read_text()):
            assert (ROOT / name).exists(), path
