"""The manual's examples, in this process. With `--full-size`, all must also reach their scores."""

import importlib
import re
import shlex
import sys

import flag_tables
import imageio.v2 as imageio
import pytest

from dreamer_tf import cli as dreamer
from softlearning_tf import cli as softlearning
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PROGRAMS = {"dreamer": dreamer, "softlearning": softlearning}
ONE_UPDATE = "--steps 20 --prefill 20 --pretrain 1 --horizon 2 --log_images false"
# What stands for what in each page's examples, unless they run at full size.
SMALLER = {
    "export": {"--configs debug": f"--configs debug {ONE_UPDATE}", "--episodes 10": "--episodes 1"},
    "robots": {
        "--updates 1000": "--updates 2 --num_units 8 --policy_units 8 --mlp_layers 1",
        "period=0.05": "period=0.005",
        "--steps 60": "--steps 20 --updates_per_action 0.1 --update_burst 1",
    },
    "dreamer-v3": {"debug": "debug --steps 40 --envs 1 --batch_size 1 --train_ratio 2 --horizon 2"},
    "ppo": {"--stop_at_return 475": "--configs debug --steps 100"},
    "from-sb3": {"20_000": "32"},
    "max": {"debug": "debug n_exploration_steps=20", "--episodes 2": "--episodes 1"},
    "mlagents": {"max_steps: 300": "max_steps: 200", "batch_size: 32": "batch_size: 128"},
    "api": {
        '"seed": 1}': '"seed": 1, "prefill": 20, "time_limit": 20, "pretrain": 1, "horizon": 2}',
        "steps=400": "steps=20",
        '"eval_every": 1000': '"eval_every": 10, "time_limit": 10, "prefill": 10, "log_every": 10',
        '"track"': '"updates_per_action": 0.2, "eval_episodes": 1, "track"',
        "event.score < -400": "event.step < 20",
    },
    "world-model": {
        '"prefill": 4000, "pretrain": 700': '"prefill": 200, "pretrain": 1, "eval_episodes": 0',
        "steps=4000": "steps=200",
        "range(200)": "range(2)",
        "--video": "--episodes 1 --video",
    },
    "own-code": {
        "--configs debug": f"--configs debug {ONE_UPDATE} --time_limit 20 --steps 21 --log_every 1",
        '"eval_episodes": 8': '"eval_episodes": 1, "prefill": 100',
        "steps=1500": "steps=110",
        "steps=200_000": "steps=130",
    },
}


@pytest.fixture
def is_full_size(request):
    return request.config.getoption("--full-size")


@pytest.fixture
def run_examples(is_full_size, tmp_path, monkeypatch, capsys):
    """Runs a page's blocks, but saves those that start with a file name. Returns their output."""

    def run(page):
        blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)
        for old, new in {} if is_full_size else SMALLER.get(page, {}).items():
            assert any(old in code for _, code in blocks), old
            blocks = [(language, code.replace(old, new)) for language, code in blocks]
        for language, code in blocks:
            if name := re.match(r"# (\w+\.(py|yaml))", code):
                (tmp_path / name[1]).write_text(code)
                importlib.invalidate_caches()
            elif language == "sh":
                for program, *words in map(shlex.split, code.replace("\\\n", "").splitlines()):
                    assert PROGRAMS[program].main(words) == 0
            else:
                exec(code, {"__name__": "__main__"})
        shown = capsys.readouterr()
        return shown.err + shown.out

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")  # As an example does, but only for this test.
    yield run
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.mark.slow
@pytest.mark.grappler
def test_the_tutorial_learns_to_arrive(run_examples, tmp_path):
    assert re.fullmatch(r"Arrived after \d+ steps\.", run_examples("tutorial").splitlines()[-1])
    assert (tmp_path / "plots/reach/curves.png").exists()


@pytest.mark.slow
@pytest.mark.eager
@pytest.mark.parametrize(
    ("page", "last_line", "made"),
    [
        ("export", r"Return \d+\.0", "pole.mp4"),
        ("robots", r"The cart is \d\.\d\d m from its goal\.", "policy/policy.onnx"),
        ("dreamer-v3", "Mean return .* 10 episodes.", "logdir/check3/checkpoints"),
        ("ppo", "Mean return .* 10 episodes.", "logdir/pole/checkpoints"),
        ("from-sb3", "Mean return .* 10 episodes.", "pole.npz"),
        ("max", "flipping: Mean return .* episodes?.", "logs/check/checkpoints"),
        ("mlagents", "Pole: Mean return .* 10 episodes.", "pole.demo"),
    ],
)
def test_examples_run(page, last_line, made, run_examples, is_full_size, tmp_path):
    line = (shown := run_examples(page)).splitlines()[-1]
    assert re.fullmatch(last_line, line)
    assert "learnt nothing" not in shown
    assert (tmp_path / made).exists()
    if is_full_size and page == "robots":
        assert line.startswith("The cart is 0.0")


@pytest.mark.slow
@pytest.mark.eager
def test_the_control_loop_runs_and_a_tracked_run_stops_early(run_examples, is_full_size, tmp_path):
    shown = run_examples("api")
    assert re.search(r"^Return -\d+.*\nExported the policy of step \d+ to pendulum$", shown, re.M)
    *earlier, last = map(float, re.findall(r"^Step \d+ scores (\S+)", shown, re.M))
    assert int(shown.split()[-1]) <= (9999 if is_full_size else 20)
    [record] = tmp_path.glob("logdir/early/wandb/offline-run-*/*.wandb")
    assert all(name in record.read_bytes() for name in (b"test/return", b"Q_loss", b"num_units"))
    if is_full_size:
        assert max(earlier) < -400 <= last


@pytest.mark.slow
@pytest.mark.eager
def test_planning_in_the_model_beats_random_actions(run_examples, is_full_size, tmp_path):
    shown = run_examples("world-model")
    [(random, planned)] = re.findall(r"Random actions score (\S+), and planned ones (\S+)", shown)
    [(model, still)] = re.findall(r"^5 .* (\S+) \((\S+)\)$", shown, re.M)
    assert len(imageio.mimread(tmp_path / "pendulum.mp4", memtest=False)) == 30
    if is_full_size:
        assert float(random) < -900 < -600 < float(planned)
        assert float(model) < 0.7 * float(still)  # The errors of the reward.


@pytest.mark.slow
@pytest.mark.eager
def test_a_users_dqn_recovers_from_a_nan_and_solves_cartpole(run_examples, is_full_size, tmp_path):
    shown = run_examples("own-code")
    assert "extra_loss" in shown
    assert len((tmp_path / "dqn.py").read_text().splitlines()) < 80
    assert re.search(r"Fault at .*the weight q/.*kernel is not finite.*\n.*\n.*Rolled back", shown)
    if is_full_size:
        assert "reached --stop_at_return 500" in shown  # In eight episodes of eight.
        assert float(shown.split()[-1]) >= 300


def test_the_flag_tables_are_those_of_the_settings():
    assert flag_tables.PAGE.read_text(encoding="utf-8") == flag_tables.page()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
