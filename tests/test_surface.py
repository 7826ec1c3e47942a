"""The public names, commands and flags, which every release keeps.

`python -m tests.test_surface` prints the present surface. Only additions may go into its file.
"""

import contextlib
import inspect
import io
import json
import re
import sys

import flag_tables
import imageio.v2 as imageio
import numpy as np
import pytest

import dreamer_tf
import softlearning_tf
from dreamer_tf import cli as dreamer
from dreamer_tf.api.world_model import WorldModel
from dreamer_tf.registry import AGENTS
from dreamer_tf.settings import presets
from softlearning_tf import cli as softlearning
from softlearning_tf.experiments.variant import Variant
from softlearning_tf.exploration import environments
from softlearning_tf.exploration.config import CAR
from softlearning_tf.mlagents.config import Document
from tests.support import ROOT
from tests.test_release import STORED, TRIAL

pytestmark = pytest.mark.no_xla
HELPS = {
    dreamer: [
        "",
        "--agent=v3",
        "--agent=ppo",
        "--agent=sac",
        "--agent=sql",
        "--agent=xqc",
        "evaluate",
        "export",
        "sweep",
        "plot",
        "status",
        "imagine",
        "--agent=own:Agent",
    ],
    softlearning: ["run_example_local", "simulate_policy", "max", "mlagents", "evaluate", "export"],
}


def flags_of(program, words):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        assert program.main([*words.split(), "--helpfull"]) == 0
    return re.findall(r"^  (?:-\w(?: \S+)?, ?)?--(?:\[no\])?([\w-]+)", text.getvalue(), re.M)


def signatures(package):
    for name in package.__all__:
        yield name
        yield from members_of(name, getattr(package, name))


def members_of(name, thing):
    for key, member in vars(thing).items() if inspect.isclass(thing) else [("", thing)]:
        function = getattr(member, "__func__", getattr(member, "fget", member))
        if inspect.isfunction(function) and (key == "__init__" or not key.startswith("_")):
            parameters = inspect.signature(function).parameters.values()
            plain = [p.replace(annotation=p.empty) for p in parameters if p.name[0] != "_"]
            yield f"{name}.{key}".rstrip(".") + str(inspect.Signature(plain))


def keys_of(model):
    schema = model.model_json_schema()
    return {
        key for part in (schema, *schema["$defs"].values()) for key in part.get("properties", ())
    }


def surface():
    names = {
        "dreamer_tf": signatures(dreamer_tf),
        "dreamer_tf.events": (
            f"{name}.{field}"
            for name in dreamer_tf.events.__all__
            for field in getattr(dreamer_tf.events, name).__dataclass_fields__
        ),
        "WorldModel": (x for x in members_of("WorldModel", WorldModel) if "__init__" not in x),
        "softlearning_tf": signatures(softlearning_tf),
        "dreamer commands": dreamer._COMMANDS,
        "softlearning commands": softlearning._COMMANDS,
        "variant keys": keys_of(Variant),
        "mlagents keys": keys_of(Document),
        **{
            f"{agent} presets": presets.names(agent)
            for agent in ("v1", "v3", "ppo", "sac", "sql", "xqc", "max")
        },
    }
    for program, commands in HELPS.items():
        title = program.__name__.partition("_")[0]
        names |= {f"{title} {words} flags": flags_of(program, words) for words in commands}
    return {" ".join(title.split()): sorted(set(listed)) for title, listed in names.items()}


def test_the_public_surface_is_the_pinned_one():
    assert surface() == json.loads((ROOT / "tests/data/surface.json").read_text())


def test_both_commands_give_the_version_with_which_the_changelog_begins(capsys):
    assert [program.main(["--version"]) for program in (dreamer, softlearning)] == [0, 0]
    version = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1]
    assert capsys.readouterr().out == 2 * f"dreamer-tf {version}\n"


@pytest.mark.parametrize("program", [dreamer, softlearning], ids=["dreamer", "softlearning"])
def test_the_help_fits_on_one_screen_and_names_every_command(program, capsys):
    assert program.main(["--help"]) == 0
    lines = (shown := capsys.readouterr().out).splitlines()
    assert (len(lines) <= 24, max(map(len, lines)) <= 80) == (True, True)
    words = set(re.findall(r"[\w-]+", shown))
    assert {name for name in program._COMMANDS if not name.startswith("launch_")} <= words
    if program is dreamer:
        flags = re.findall(r"^  --(\w+)", shown, re.M)
        assert (len(flags), {*flags} <= {*flags_of(dreamer, "")}) == (10, True)
        assert {*AGENTS, "--helpfull"} <= words


def test_the_page_of_flags_names_every_flag_of_the_agents_and_their_commands():
    named = set(re.findall(r"`(?:--)?(\w+)", flag_tables.page()))
    for words in {*HELPS[dreamer], "max"} - {"--agent=own:Agent"}:
        flags = flags_of(softlearning if words == "max" else dreamer, words)
        assert set(flags) - named <= {"help"}, words


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "checkpoint"),
    [
        (TRIAL, f"{TRIAL}/checkpoint_1"),
        ("max", "max/checkpoints/000001-step40.npz"),
        ("mlagents", "mlagents/Pole/Pole-67.npz"),
    ],
)
def test_every_system_takes_a_checkpoint_a_policy_and_a_video(
    run, checkpoint, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(STORED)
    monkeypatch.setitem(environments._BASES, CAR, (environments._BASES[CAR][0], 10))  # Steps.
    means = []
    for policy in ("mode", "sample"):
        video = tmp_path / f"{policy}.mp4"
        flags = [f"--checkpoint={checkpoint}", f"--policy={policy}", f"--video={video}"]
        assert dreamer.main(["evaluate", run, "--episodes=1", *flags]) == 0
        frames = imageio.mimread(video, memtest=False)
        assert len(frames) > 5
        means.append(np.mean(frames, axis=0))
    # The noise moves the body elsewhere, but the car by less than a pixel. test_verbs.py sees that.
    assert run == "max" or not np.array_equal(*means)


def test_spellings_that_no_help_lists_stay(capsys):
    assert softlearning.main(["max", "print_config", "with", "exploit", "--dump_dir=x"]) == 0
    assert "logdir = 'x'" in capsys.readouterr().out
    assert softlearning.main(["mlagents", "record"]) == 0
    assert softlearning.main(["simulate_policy", "-n1", "-l1", "-r{}", "absent"]) == 2
    assert "absent is not a checkpoint" in capsys.readouterr().err
    assert softlearning.main(["run_example_dry", "examples.development", "--algorithm=SAC"]) == 0
    for name in ("development.main", "development.variants", "multi_goal.main"):
        assert callable(sys.modules[f"examples.{name}"].get_variant_spec)
    assert sys.modules["examples.utils"].get_parser is softlearning_tf.get_parser


def test_only_evaluate_and_export_take_a_folder_after_their_flags(monkeypatch, capsys):
    monkeypatch.chdir(STORED)
    for words in ("--epi 1 mlagents", "mlagents --logdir absent --episodes 1"):
        assert dreamer.main(["evaluate", *words.split()]) == 0
        assert capsys.readouterr().out.endswith("in 1 episode.\n")
    assert dreamer.main(["sweep", "--seeds", "0", "1"]) == 2
    assert "Unexpected argument '1'" in capsys.readouterr().err


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
