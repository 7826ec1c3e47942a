"""The manual's examples, as they are printed."""

import os
import re
import subprocess
import sys
from pathlib import Path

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
        shown += result.stdout
    return shown


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "last_line", "made"),
    [
        ("environments", r"Mean return .* 10 episodes\. Mean is_success .*", "logdir/reach/export"),
        ("export", r"Return \d+\.0", "pole.mp4"),
        ("dreamer-v3", "Mean return .* 10 episodes.", "logdir/check3/export"),
        ("max", "flipping: Mean return .* 2 episodes.", "logs/check/export/running"),
        ("mlagents", "Pole: Mean return .* 10 episodes.", "pole.demo"),
        ("api", "Exported the policy of step 400 to pendulum", "pendulum/saved_model.pb"),
    ],
)
def test_examples_run(page, last_line, made, tmp_path):
    assert re.fullmatch(last_line, run_examples(f"docs/{page}.md", tmp_path).splitlines()[-1])
    assert (tmp_path / made).exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
