"""The YAML and the flags. No network is built here."""

import re
import time

import pytest
import yaml

from softlearning_tf import cli
from softlearning_tf.mlagents import document, system
from softlearning_tf.mlagents.results import Results, file_name
from tests.mlagents.support import command, write_config

SAC = "behaviors:\n  A:\n    trainer_type: sac\n"
POCA = SAC.replace("sac", "poca")
LESSONS = (
    SAC + "environment_parameters:\n"
    "  p: {curriculum: [{name: one, value: 1, %s}, {name: two, value: 2}]}"
)


@pytest.fixture
def resolve(tmp_path, monkeypatch):
    """Returns the `Run` that a YAML text and flags would train."""
    runs = []
    monkeypatch.setattr(system, "train", runs.append)

    def resolved(text, *flags):
        (tmp_path / "a b.yaml").write_bytes(text.encode())
        assert command(tmp_path, *flags, tmp_path / "a b.yaml") == 0
        return runs.pop()

    return resolved


def test_defaults_are_merged_and_old_keys_are_read(resolve, capsys):
    text = """\ufeffdefault_settings:
  max_steps: 5.0e5  # A comment.
  threaded: True
  hyperparameters: &shared {learning_rate: 1e-5, tau: 0.1}
behaviors:
  No:
    trainer_type: sac
    framework: pytorch
    network_settings:
    hyperparameters: {<<: *shared, tau: .2}
    reward_signals:
      curiosity: {encoding_size: 64}
      rnd:
checkpoint_settings: {run_id: 010}
engine_settings: {width: 10, height: 20}
torch_settings: {device: cuda}
""".replace("\n", "\r\n")
    run = resolve(text, "--width", "30", "--seed", "-1", "--train", "--no-graphics")
    config, engine = run.document.behaviors["No"], run.document.engine_settings
    assert (config.max_steps, config.hyperparameters.tau) == (500_000, 0.2)
    assert config.hyperparameters.learning_rate == 1e-5
    assert list(config.reward_signals.on) == ["extrinsic", "curiosity", "rnd"]
    assert config.reward_signals.curiosity.network_settings.hidden_units == 64
    assert config.reward_signals.rnd.learning_rate == 1e-4
    assert (engine.width, engine.height, engine.no_graphics) == (30, 20, True)
    assert (run.results.path.name, 0 <= run.seed < 10000) == ("010", True)
    notices = capsys.readouterr().err
    assert all(
        x in notices for x in ("framework", "threaded", "torch_settings", "--train", "encoding")
    )
    again = resolve(yaml.safe_dump(run.document.model_dump(mode="json")))
    assert again.document.model_dump() == run.document.model_dump()


def test_extrinsic_can_be_left_out_and_defaults_serve_the_unlisted(resolve):
    run = resolve(f"{SAC}    reward_signals: {{rnd: {{}}}}")
    assert list(run.document.behaviors["A"].reward_signals.on) == ["rnd"]
    run = resolve("default_settings: {trainer_type: sac, max_steps: 7}")
    assert document.behavior_config(run.document, "Any").max_steps == 7
    defaults = "default_settings: {self_play: {}, network_settings: {memory: {}}}"
    run = resolve(f"{SAC}    self_play: null\n    network_settings: {{memory: null}}\n{defaults}")
    [own] = run.document.behaviors.values()
    assert (own.self_play, own.network_settings.memory) == (None, None)
    cloning = "default_settings: {trainer_type: ppo, behavioral_cloning: {demo_path: a}}"
    run = resolve(f"{SAC}    behavioral_cloning: null\n{cloning}")
    assert run.document.behaviors["A"].behavioral_cloning is None
    run = resolve(SAC + "env_settings: {env_path: game}", "--task=gym_CartPole-v1")
    assert run.stored()["document"]["env_settings"]["env_path"] is None


def test_keys_that_the_original_ignores_are_named_and_change_nothing(tmp_path):
    """These are the blocks in which the parser of ML-Agents 1.1.0 lets an unknown key pass."""
    text = """
default_settings:
  network_settings: {hidden_units: 8, [use_recurrent: true, memory_size: 4]}
behaviors:
  memory:
    max_steps: 20000
    network_settings: {memory: {[use_lstm: true]}}
    self_play: {window: 3, [play_against_current_self_ratio: 0.1]}
    reward_signals: {rnd: {network_settings: {[activation: swish]}}}
    behavioral_cloning: {demo_path: a, [max_steps: 1]}
torch_settings: {[threads: 2]}
environment_parameters:
  p: {sampler_type: uniform, [seed: 1]}
  q:
    curriculum:
      - {name: one, value: 1, completion_criteria: {behavior: memory, [note: {a: b}]}}
      - {name: two, value: 2}
"""
    (tmp_path / "clean").write_text(re.sub(r"\[.*\]", "", text))
    (tmp_path / "stray").write_text(re.sub(r"[][]", "", text))
    notices = []

    values = document.read(tmp_path / "stray", notices.append)

    assert values == document.read(tmp_path / "clean", pytest.fail)
    assert document.validated(values, "").behaviors["memory"].self_play.window == 3
    assert re.findall(r"(\w+\.\w+) is not a known key", " ".join(notices)) == [
        "network_settings.use_recurrent",
        "network_settings.memory_size",
        "memory.use_lstm",
        "self_play.play_against_current_self_ratio",
        "network_settings.activation",
        "behavioral_cloning.max_steps",
        "torch_settings.threads",
        "p.seed",
        "completion_criteria.note",
    ]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(9))


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("behaviors: {A: {hyperparameters: {tau: 1}}}", "", "tau is for trainer_type sac, and"),
        (SAC + "    hyperparameters: {beta: 1}", "", "beta is for trainer_type ppo, and"),
        ("behaviors: {A: {hyperparameters: {lambda: 1}}}", "", "Did you mean lambd?"),
        (POCA + "    hyperparameters: {shared_critic: true}", "", "and this one is poca"),
        (POCA + "    network_settings: {hidden_units: 6}", "", "a multiple of 4"),
        ("behaviors: {A: {trainer_type: SAC}}", "", "cannot be 'SAC': it should be 'ppo', 'sac'"),
        (SAC + "    self_play: {windo: 1}", "", "self_play.windo. Did you mean window?"),
        (SAC + "    network_settings: {Hidden_Size: 1}", "", "Did you mean hidden_units?"),
        (SAC + "    network_settings: {normalise: true}", "", "Did you mean normalize?"),
        (SAC + "    use_recurrent: true", "", "unknown key behaviors.A.use_recurrent"),
        (SAC + "    network_settings: {memory: {memory_size: 7}}", "", "a multiple of 2"),
        (SAC + "    network_settings: {memory: {sequence_length: 129}}", "", "above batch_size"),
        (LESSONS % "", "", "one needs completion_criteria"),
        (LESSONS % "completion_criteria: {behavior: a}", "", "a, which is not listed"),
        (LESSONS % "completion_criteria: {behavior: A, treshold: 1}", "", "mean threshold?"),
        (
            LESSONS % "completion_criteria: {behavior: A, measure: progress, threshold: 2}",
            "",
            "p.curriculum.0.completion_criteria: a threshold of progress must lie",
        ),
        (SAC + "environment_parameters: {p: {sampler_typ: 1}}", "", "Did you mean sampler_type?"),
        (SAC + "curriculum: {}", "", "belong under environment_parameters"),
        (SAC, "--res", "could be --restarts-rate-limit-n or"),
        ("default: {trainer: sac}", "", "flat format"),
        (
            SAC + "    reward_signals: {rnd: {network_settings: {hiden_units: 1}}}",
            "",
            "A.reward_signals.rnd.network_settings.hiden_units. Did you mean hidden_units?",
        ),
        (SAC + "    behavioral_cloning: {demo_pth: a}", "", "Did you mean demo_path?"),
        (SAC + "default_settings: {max_step: 1}", "", "default_settings.max_step. Did you mean"),
        (SAC + "    reward_signals: {gail: }", "", "gail.demo_path is required"),
        (SAC + "    reward_signals: {gail: {demo_path: absent.demo}}", "", "There is no demo_path"),
        (SAC + "    hyperparameters: {tau: '0,5'}", "", "hyperparameters.tau cannot be '0,5'"),
        (SAC + "    hyperparameters: {learning_rate: .nan}", "", "learning_rate cannot be"),
        (SAC + "    hyperparameters: 3", "", "should be an indented block"),
        (SAC + "    trainer_type: sac", "", "line 4: trainer_type is set twice"),
        ("", "", "should hold a block"),
        pytest.param("#" * 2**21, "", "larger than the limit", id="large"),
        pytest.param("[" * 10**4, "", "the limits of", id="deep"),
        pytest.param(BOMB, "", "the limits of", id="aliases"),
        (SAC, "--num-envs 2", "needs --env"),
        (SAC, "--devices all", "can use only one device"),
        (SAC, "--devices 0,1", "can use only one device"),
        (SAC, "--devices cpu:0,cpu:1", "can use only one device"),
        (SAC, "--devices cuda", "--devices cuda is not understood"),
        (SAC, "--num-envs 0", "cannot be '0'"),
        (SAC, "--run-di a", "Did you mean --run-id"),
        (SAC, "--run-id ../a", "must name a folder within"),
        (SAC, "--resume", "There is no run in"),
        (SAC, "--initialize-from b", "There is no run b"),
        (SAC, "--env absent", "There is no player"),
        (SAC, "--task CartPole-v1", "Did you mean gym_CartPole-v1?"),
        (SAC + "  B: {trainer_type: sac}", "--task gym_CartPole-v1", "one of A, B with --behavior"),
    ],
)
def test_refusals_are_one_quick_line(text, flags, message, tmp_path, capsys):
    (tmp_path / "a.yaml").write_text(text)
    start = time.process_time()
    assert command(tmp_path, tmp_path / "a.yaml", *flags.split()) == 2
    assert time.process_time() - start < 10
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "ppo").exists()


def test_resuming_beats_initializing_unless_only_that_is_a_flag(resolve, tmp_path):
    for name in ("ppo", "other"):
        (tmp_path / name / "A").mkdir(parents=True)
    assert command(tmp_path, write_config(tmp_path)) == 2
    both = SAC + "checkpoint_settings: {resume: true, initialize_from: other}"
    start = resolve(both).document.checkpoint_settings
    assert (start.resume, start.initialize_from) == (True, None)
    start = resolve(both, "--initialize-from=other", "--force").document.checkpoint_settings
    assert (start.resume, start.initialize_from) == (False, "other")


@pytest.mark.exports
@pytest.mark.parametrize("name", ["../up", "/root", "a\\b", "..", "run_logs", "50%", "é x", ""])
def test_a_behaviours_name_stays_within_the_run(name, tmp_path):
    files = Results(tmp_path).files(name)
    assert files.path.resolve().parent == files.onnx.resolve().parent == tmp_path
    assert files.path != Results(tmp_path).logs
    files.path.mkdir()
    files.checkpoint.touch()
    assert Results(tmp_path).behaviors() == [name]
    assert file_name("3DBall") == "3DBall"


def test_ppo_is_the_default_and_its_schedules_follow_the_rates(resolve):
    text = """
default_settings: {hyperparameters: {beta_schedule: linear, batch_size: 64}}
behaviors:
  A: {hyperparameters: {learning_rate_schedule: constant}, self_play: {save_steps: 3}}
  B: {trainer_type: poca, network_settings: {memory: {}}}
environment_parameters:
  p:
    curriculum:
      - {name: one, value: 1, completion_criteria: {behavior: B}}
      - {name: two, value: {sampler_type: uniform}}
"""
    run = resolve(text)
    a, b = run.document.behaviors.values()
    courses = [
        (x.hyperparameters.beta_schedule, x.hyperparameters.epsilon_schedule) for x in (a, b)
    ]
    assert courses == [("linear", "constant"), ("linear", "linear")]
    assert (a.trainer_type, a.hyperparameters.buffer_size) == ("ppo", 10240)
    assert (a.self_play.steps_for_each_team, b.network_settings.memory_size) == (15, 128)
    again = resolve(yaml.safe_dump(run.document.model_dump(mode="json")))
    assert again.document.model_dump() == run.document.model_dump()


def test_a_unique_prefix_stands_for_a_flag_of_the_original(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "train", (runs := []).append)
    flags = ["--run=a", "--time-s", "3", "--det", "--se=4", "--num-a", "2", "--env-a", "--run=b"]
    assert cli.main(["mlagents", str(write_config(tmp_path)), f"--results={tmp_path}", *flags]) == 0
    [run] = runs
    assert (run.results.path, run.seed, run.options.deterministic) == (tmp_path / "a", 4, True)
    settings, engine = run.document.env_settings, run.document.engine_settings
    assert (settings.num_areas, settings.env_args, engine.time_scale) == (2, ["--run=b"], 3)


def test_a_resume_takes_only_the_source_that_the_run_began_with(resolve, tmp_path, capsys):
    (tmp_path / "ppo/A").mkdir(parents=True)
    Results(tmp_path / "ppo").save_configuration({"checkpoint_settings": {"initialize_from": "a"}})
    start = resolve(SAC, "--resume", "--initialize-from=a").document.checkpoint_settings
    assert (start.resume, start.initialize_from) == (True, "a")
    assert command(tmp_path, write_config(tmp_path), "--resume", "--initialize-from=b") == 2
    assert "--initialize-from b only applies to a new run" in capsys.readouterr().err
