"""The manual's examples, as they are printed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import flag_tables
import imageio.v2 as imageio
import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def run_examples(page, folder):
    """A block that starts with a file name is saved. Every other block is run."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shown = ""
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.S):
        if name := re.match(r"# (\w+\.(py|yaml))", code):
            (folder / name[1]).write_text(code)
            continue
        result = subprocess.run(
            [*{"sh": ["bash", "-e"], "python": [sys.executable]}[language], "-c", code],
            cwd=folder,
            env=os.environ | {"PATH": path},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        shown += result.stderr + result.stdout
    return shown


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "last_line", "made"),
    [
        ("tutorial", r"Arrived after \d+ steps\.", "plots/reach/curves.png"),
        ("export", r"Return \d+\.0", "pole.mp4"),
        ("robots", r"The cart is 0\.0\d m from its goal\.", "policy/policy.onnx"),
        ("dreamer-v3", "Mean return .* 10 episodes.", "logdir/check3/export"),
        ("max", "flipping: Mean return .* 2 episodes.", "logs/check/export/running"),
        ("mlagents", "Pole: Mean return .* 10 episodes.", "pole.demo"),
    ],
)
def test_examples_run(page, last_line, made, tmp_path):
    assert re.fullmatch(last_line, run_examples(f"docs/{page}.md", tmp_path).splitlines()[-1])
    assert (tmp_path / made).exists()


@pytest.mark.slow
def test_the_control_loop_runs_and_a_tracked_run_stops_early(tmp_path):
    shown = run_examples("docs/api.md", tmp_path)
    assert re.search(r"^Return -\d+.*\nExported the policy of step 400 to pendulum$", shown, re.M)
    *earlier, last = map(float, re.findall(r"^Step \d+ scores (\S+)", shown, re.M))
    assert max(earlier) < -400 <= last
    assert int(shown.split()[-1]) < 10_000
    [record] = tmp_path.glob("logdir/early/wandb/offline-run-*/*.wandb")
    assert all(name in record.read_bytes() for name in (b"test/return", b"Q_loss", b"num_units"))


@pytest.mark.slow
def test_planning_in_the_model_beats_random_actions(tmp_path):
    shown = run_examples("docs/world-model.md", tmp_path)
    [(random, planned)] = re.findall(r"Random actions score (\S+), and planned ones (\S+)", shown)
    assert float(random) < -900 < -600 < float(planned)
    [(model, still)] = re.findall(r"^5 .* (\S+) \((\S+)\)$", shown, re.M)
    assert float(model) < 0.7 * float(still)  # The errors of the reward.
    assert len(imageio.mimread(tmp_path / "pendulum.mp4", memtest=False)) == 30


@pytest.mark.slow
def test_a_users_dqn_recovers_from_a_nan_and_solves_cartpole(tmp_path):
    shown = run_examples("docs/own-code.md", tmp_path)
    assert "extra_loss" in shown
    assert len((tmp_path / "dqn.py").read_text().splitlines()) < 80
    assert re.search(r"Fault at .*the weight q/.*kernel is not finite.*\n.*\n.*Rolled back", shown)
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
