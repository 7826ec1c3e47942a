import pytest

from dreamer_tf.runs.plots import figure
from dreamer_tf.runs.plots.command import main


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def plot(monkeypatch):
    """Runs the command, and returns the figure instead of saving it."""
    figures = []
    monkeypatch.setattr(figure, "save", lambda drawn, _: figures.append(drawn) or ("", ""))

    def run(words, *more):
        main([*words.split(), *map(str, more)])
        return figures.pop()

    return run
