"""Every flag of every verb has an effect on a stored run or is refused, and no file changes."""

import contextlib
import functools
import io
import itertools
import os
import shlex
import shutil
import threading
import time

import gymnasium as gym
import numpy as np
import pytest

from dreamer_tf import Agent, cli, verbs
from dreamer_tf.deploy import saved_model
from dreamer_tf.engine.loop import agents
from dreamer_tf.envs import rendering
from dreamer_tf.envs.wrappers import PlainSteps
from dreamer_tf.guard.config import GuardConfig
from dreamer_tf.guard.diagnose import incidents
from dreamer_tf.numerics import runtime
from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.runs import checkpoints, migrations, trees
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.runs.migrations import INCIDENT
from softlearning_tf import cli as softlearning
from softlearning_tf.exploration import environments
from softlearning_tf.exploration.config import CAR
from tests.support import snapshot
from tests.test_consent import edit
from tests.test_release import LATER, STORED, TRIAL
from tests.test_surface import flags_of

pytestmark = [pytest.mark.slow, pytest.mark.no_xla]
OWN, OTHERS = ("xqc", "v1", "v3"), ("trial", "max", "mlagents")
ODD = f"--task py_{__name__}:Odd"
FAULTY = f"""evaluate xqc --episodes 1 {ODD} --env_kwargs '{{"fault": "%s"}}'"""
OUT = "--export_dir out"

# The verb, the run and further words; then each flag that must change what that command does.
EFFECTS = {
    "evaluate xqc --episodes 1": [
        "--logdir v1", "--seed 1", "--episodes 2", "--policy sample", "--video a.mp4",
        "--record new", "--checkpoint v1", f"--example {__name__}", "--flagfile seed.flags",
        "--configs seed.yaml", ODD, """--env_kwargs '{"g": 1}'""",
        """--eval_env_kwargs '{"g": 1}'""", "--render_quality draft",
        "--action_repeat 2", "--time_limit 5", "--parallel thread", "--devices cpu",
        "--updates_when between_episodes", "--gpu_growth false", "--deterministic", "--tf32",
    ],
    "evaluate xqc --episodes 2": ["--envs 2"],
    "evaluate xqc --episodes 1 --time_limit 201": ["--keep_shorter_limit"],
    FAULTY % "nan": ["--max_env_faults 0", "--check_numerics off"],
    FAULTY % "wild": ["--outlier_factor 0"],
    FAULTY % "slow": ["--env_timeout 0.1"],
    FAULTY % "extra": ["--observation_keys state"],
    FAULTY % "image" + " --observation both": ["--observation state"],
    "evaluate v1 --episodes 1": ["--eval_noise 1"],
    "evaluate v1 --episodes 1 --eval_noise 0.01": ["--expl completely_random"],
    "evaluate theirs --episodes 1": ["--allow_code"],
    "evaluate trial --episodes 1": ["--seed 1", "--episodes 2", "--policy sample"],
    "evaluate max --episodes 1": ["--seed 1", "--episodes 2", "--policy sample"],
    "evaluate mlagents --episodes 1": ["--seed 1", "--episodes 2", "--policy sample"],
    f"export xqc {OUT}": [
        "--logdir v1", "--checkpoint v1", f"--example {__name__}", "--export_dir other",
        "--format litert", "--world_model", "--devices cpu", "--flagfile cpu.flags",
        "--configs cpu.yaml",
    ],
    f"export theirs {OUT}": ["--allow_code"],
    **{f"export {run} {OUT}": ["--export_dir other", "--format litert"] for run in OTHERS},
    "imagine v1 --episodes 1": [
        "--logdir v3", "--seed 1", "--episodes 2", "--context 2", "--horizon 1", "--video a.mp4",
        "--checkpoint v3", "--flagfile seed.flags",
    ],
    "imagine theirs --episodes 1": ["--allow_code"],
    "status xqc": ["--logdir v1", "--json", "--flagfile json.flags"],
    "diagnose incident": ["--allow_code", "--flagfile allow.flags"],
    "simulate_policy trial/checkpoint_1 -n 1 -l 3": [
        "--seed 1", "--num-rollouts 2", "--max-path-length 2", "--deterministic",
        "--video-save-path videos", f"--example {__name__}", "--flagfile seed.flags",
    ],
    "simulate_policy trial/checkpoint_1 -n 1 -l 3 --video-save-path videos": [
        """--render-kwargs '{"width": 64}'""",
    ],
    "simulate_policy their_trial/checkpoint_1 -n 1 -l 3": ["--allow-code"],
}  # fmt: skip

# The trainer's flags that `evaluate` and `export` refuse, each with a value that no run here has.
# Only MuJoCo has a camera.
REFUSED = """
max_skips=7 max_skip_rate=.5 max_rollbacks=7 remedies=false max_incidents=7 snapshot_every=7
divergence_norm=7 divergence_factor=7 action_bounds=[-1,1] old_episodes=keep agent=sql
init_from=v1 steps=7 stop_at_return=7 eval_every=7 eval_episodes=7 log_every=7 log_scalars=false
log_images=true track=wandb precision=16 prefill=7 batch_size=7 replay_memory=7 dataset=data
replay_when_full=newest dataset_share=.1 dataset_done=timeout offline=true updates=7 cloning=7
dataset_keys=a=b dataset_layout=same_row dataset_reward=none dataset_clip=7
clip_rewards=tanh deter_size=16 stoch_size=7 stoch_classes=7 gru_norm=true num_units=7
dense_act=relu cnn_act=elu cnn_depth=4 encoder=a:b extra_loss=a:b pcont=false free_nats=7
kl_scale=7 kl_balance=.5 reward_loss_scale=7 pcont_scale=7 weight_decay=.5 weight_decay_pattern=a
batch_length=7 train_every=7 train_steps=7 pretrain=7 model_lr=7 value_lr=7 actor_lr=7 grad_clip=7
dataset_balance=true discount=.5 disclam=.5 horizon=7 slow_value=true action_dist=trunc_normal
action_init_std=7 expl_amount=7 expl_decay=7 expl_min=7 full_atari=true train_ratio=7
replay_capacity=7 blocks=2 hidden_size=7 classes=7 mlp_layers=7 bins=7 unimix=.5 rec_scale=7
rec_entries=7 dyn_scale=7 rep_scale=7 repval_scale=7 discount_horizon=7 actent=7 warmup=7 agc=7
updates_per_action=7 update_burst=7 n_step=7 hindsight=.5 reward_scale=7 critics=7 image_shift=7
feature_extractor=a:b tau=.5 policy_lr=7 Q_lr=7 alpha_lr=7 target_entropy=7 actor_Q=min
alpha_policy=old value_n_particles=7 kernel_n_particles=7 policy_units=7 initial_alpha=7
policy_delay=7 lr_decay_updates=7 agent_kwargs={"a":7} camera=7 normalize_observations=false
rollout=7 epochs=7 learning_rate=7 gae_lambda=.5 clip_range=7 entropy_weight=7 value_weight=7
initial_std=7 frame_stack=7 image_size=9 shared_encoder=true latent_size=7 latent_scale=7 atoms=7
lr_schedule=a:b reconstruction_loss=a:b actor_loss=a:b reward_bonus=a:b reward_grad=false relabel=v1
expl_behavior=plan2explore expl_until=7 expl_intr_scale=7 expl_extr_scale=7 disag_models=7
bonus_lr=7 imag_starts=2 dmc_defaults={"seed":7}
"""
# Those that shape episodes, so that only `export` and the other systems refuse them.
FOR_EPISODES = """
check_numerics=off outlier_factor=7 max_env_faults=7 env_timeout=7 task=gym_Acrobot-v1 seed=7
env_kwargs={"g":7} eval_env_kwargs={"g":7} observation=state observation_keys=state
render_quality=draft action_repeat=7 time_limit=7 keep_shorter_limit=true gpu_growth=false
tf32=true deterministic=true envs=7 parallel=thread updates_when=concurrent eval_noise=7
expl=completely_random
"""
TRAINING, EPISODES = (
    dict(x.split("=", 1) for x in text.split()) for text in (REFUSED, FOR_EPISODES)
)
# Commands that only some runs refuse, with the word that the refusal names.
ALSO_REFUSED = {
    "evaluate v1 --policy sample --eval_noise 1": "eval_noise",
    "evaluate v1 --expl completely_random": "expl",
    "imagine v1 --model_lr 1": "model_lr",
    **{
        f"mlagents record --results-dir . --run-id mlagents --demo a.demo --{name} {value}": name
        for name, value in (TRAINING | EPISODES).items()
        if name
        in {*GuardConfig.model_fields, "precision", "tf32", "old_episodes"}
        - {"max_env_faults", "env_timeout"}
    },
    **{f"evaluate {run} --record new": "record" for run in OTHERS},
    **{f"evaluate {run} --configs debug": "configs" for run in OTHERS},
    **{f"evaluate {run} --checkpoint best": "best" for run in OTHERS},
    **{f"export {run} {OUT} --devices cpu": "devices" for run in OTHERS},
}
READ_ONLY = [
    *(f"status {run}" for run in (*OWN, *OTHERS, ".")),
    "plot --indir v1 --table --outdir out",
    "mlagents record --results-dir . --run-id mlagents --demo a.demo --episodes 1",
    # What the run was trained with is accepted, and so is its preset.
    "evaluate v1 --episodes 1 --configs debug --deter_size 8 --num_units 4 --stoch_size 2",
    f"export xqc {OUT} --steps 30 --seed 0 --task gym_Pendulum-v1 --Q_lr 3e-4",
]

get_variant_spec = get_trainable_class = get_parser = None  # So that `--example` takes this module.


class Odd(gym.Env):
    """Has the spaces of the pendulum, unless its `fault` adds to them."""

    action_space = gym.spaces.Box(-2, 2, (1,))

    def __init__(self, fault=None):
        spaces = {"state": gym.spaces.Box(-np.inf, np.inf, (3,))}
        more = {
            "extra": gym.spaces.Box(0, 1, (1,)),
            "image": gym.spaces.Box(0, 255, (8, 8, 3), "B"),
        }
        self.observation_space = gym.spaces.Dict(
            spaces | {k: more[k] for k in more.keys() & {fault}}
        )
        self._fault, self._steps = fault, 0

    def reset(self, *, seed=None, options=None):
        seen = {
            key: np.ones(part.shape, part.dtype) for key, part in self.observation_space.items()
        }
        if self._fault == "nan":
            seen["state"][0], self._fault = np.nan, None
        return seen, {}

    def step(self, action):
        seen, self._steps = self.reset()[0], self._steps + 1
        if self._steps == 5:
            seen["state"] *= 1e15 if self._fault == "wild" else 1
            time.sleep(2 * (self._fault == "slow"))
        return seen, 1, False, False, {}


@pytest.fixture(autouse=True)
def _short_episodes_for_max(monkeypatch):
    monkeypatch.setitem(environments._BASES, CAR, (environments._BASES[CAR][0], 5))


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A folder with a stored run of each system, and some that name a stranger's code."""
    top, sources = tmp_path_factory.mktemp("verbs"), {"xqc": LATER / "xqc", "trial": STORED / TRIAL}
    sources |= {name: STORED / name for name in ("v1", "v3", "max", "mlagents")}
    sources |= {"theirs": STORED / "v1", "their_trial": STORED / TRIAL}
    for name, source in (sources | {"incident": STORED / "single/incident_v1"}).items():
        shutil.copytree(source, top / name)
    state = checkpoints.read(newest := top / "theirs/checkpoints/000002-step71.npz")
    state["spaces"] = None  # So that an export opens the task too.
    state["settings"]["task"] = "py_gymnasium.envs.classic_control:CartPoleEnv"
    checkpoints.write(newest, state)
    state = checkpoints.read(newest := top / "xqc/checkpoints/000002-step30.npz")
    (bounds := OutlierBounds(1e4)).add({"state": np.ones((9, 3))})  # That run has counted nothing.
    checkpoints.write(newest, state | {"bounds": bounds.state()})
    for role in ("training", "evaluation"):
        task = {"domain": "gymnasium:Pendulum"}
        edit(top / "their_trial/checkpoint_1/params.json", f"environment_params {role}", task)
    incident = incidents.read(top / "incident")
    incident["recipe"]["settings"]["encoder"] = "absent:Encoder"
    trees.write(top / "incident/replay.npz", migrations.version_of(INCIDENT), incident)
    files = {"seed.flags": "--seed 1", "cpu.flags": "--devices cpu", "json.flags": "--json"}
    files |= {"allow.flags": "--allow_code", "seed.yaml": "seed: 1", "cpu.yaml": "devices: cpu"}
    for name, text in files.items():
        (top / name).write_text(text)
    return top


@pytest.fixture(scope="module")
def outcome(work, tmp_path_factory):
    """Runs a command, checks that no run has changed, and returns all that it has done."""
    runs = [path for path in work.iterdir() if path.is_dir()]
    paths = [str(path) for run in runs for path in (run, *run.rglob("*"))]
    homes, numbers = tmp_path_factory.mktemp("state"), itertools.count()

    def stamps():
        """Any write, addition or deletion changes these, and they are quicker than a snapshot."""
        return [(each.st_ctime_ns, each.st_size) for each in map(os.lstat, paths)]

    before, start = stamps(), runtime.start

    @functools.cache
    def outcome(command):
        verb, run, *words = shlex.split(command)
        if verb in ("evaluate", "export", "imagine", "status"):
            run = f"--logdir={run}"
        noted, out, err, known = [], io.StringIO(), io.StringIO(), set(work.iterdir())

        def spy(owner, name, note, instead=None):
            real = instead or getattr(owner, name)
            patch.setattr(owner, name, lambda *a, **k: noted.append(note(*a, **k)) or real(*a, **k))

        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(work)
            patch.setenv("XDG_STATE_HOME", str(homes / str(next(numbers))))
            spy(PlainSteps, "reset", lambda _, **given: given.get("seed"))
            spy(PlainSteps, "step", lambda _, x: (str(x), threading.current_thread().name))
            spy(rendering, "with_view", lambda _, view, *__, **___: view)
            spy(softlearning.examples, "load", lambda name: name)
            # This process has its devices already, and other tests write and run real exports.
            spy(runtime, "start", lambda *given, **_: given, lambda *_, **__: start())
            spy(saved_model, "write", lambda _, *given: given, lambda *_: None)
            with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
                program = cli if verb in cli._COMMANDS else softlearning
                status = program.main([verb, run, *words])
        made = sorted(set(work.iterdir()) - known)
        for path in made:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        assert stamps() == before, f"{command} has changed a run."
        return status, err.getvalue(), out.getvalue(), noted, made

    return outcome


def name_of(flag):
    return flag.split()[0].lstrip("-").replace("-", "_")


def test_the_tables_hold_every_flag_of_every_verb():
    trainers = {name for kind in agents.all_configs() for name in kind.model_fields} | {"configs"}
    refused = {"evaluate": {*TRAINING}, "export": {*TRAINING, *EPISODES}}
    for verb in {*verbs.VERBS, "imagine", "simulate_policy"} - {"doctor", "--version"}:
        listed = flags_of(cli if verb in cli._COMMANDS else softlearning, verb)
        flags = {name_of(flag) for flag in listed} - {"help"} | (
            trainers if verb in refused else set()
        )
        rows = (row for command, row in EFFECTS.items() if command.split()[0] == verb)
        shown = {name_of(flag) for row in rows for flag in row}
        assert flags - shown - refused.get(verb, set()) == set(), verb


@pytest.mark.parametrize(
    ("command", "flag"), [(command, flag) for command, flags in EFFECTS.items() for flag in flags]
)
def test_a_flag_has_an_effect(command, flag, outcome):
    plain, changed = outcome(command), outcome(f"{command} {flag}")
    assert changed != plain
    assert changed[0] != 2 or plain[0] == 2, changed[1]  # A refusal is no effect.


@pytest.mark.parametrize("run", ["xqc", *OTHERS])
def test_a_command_repeats_so_that_a_difference_is_the_flags(run, outcome):
    assert outcome(f"evaluate {run}  --episodes 1") == outcome(f"evaluate {run} --episodes 1")


@pytest.mark.parametrize("verb", ["evaluate", f"export {OUT}"])
def test_any_other_flag_is_refused_by_name(verb, outcome, work):
    verb, _, rest = verb.partition(" ")
    saved = {run: RunFolder(work / run).saved_settings() for run in OWN}
    for number, (name, value) in enumerate((TRAINING | EPISODES).items()):
        fitting = (r for r in OWN if name in agents.settings_of(r).model_fields)
        own = next((run for run in fitting if saved[run].get(name) != value), OWN[0])
        runs = [own] * (verb == "export" or name in TRAINING)
        runs += list(OTHERS) * (verb == "export") if name == "seed" else [OTHERS[number % 3]]
        for run in runs:
            status, error, *_ = outcome(f"{verb} {run} {rest} --{name} {shlex.quote(value)}")
            [line] = error.splitlines() or [""]
            assert (status, name in line, "cannot be" in line) == (2, True, False), (run, name)


@pytest.mark.parametrize(("command", "word"), ALSO_REFUSED.items())
def test_a_flag_is_refused_where_it_has_no_effect(command, word, outcome):
    status, error, *_ = outcome(command)
    assert (status, word in error) == (2, True), error


@pytest.mark.parametrize("command", READ_ONLY)
def test_reading_changes_no_run(command, outcome):
    assert outcome(command)[0] == 0


@pytest.mark.parametrize("run", ["xqc", *OTHERS])
def test_a_loaded_agent_keeps_its_weights_whatever_the_folder_gets(
    run, work, tmp_path, monkeypatch
):
    folder, actions, step = shutil.copytree(work / run, tmp_path / run), [], PlainSteps.step
    monkeypatch.setattr(PlainSteps, "step", lambda e, x: actions.append(str(x)) or step(e, x))
    before, agent = snapshot(folder), Agent.load(folder)
    seen = np.full({"max": 2, "mlagents": 4}.get(run, 3), 0.1, np.float32)

    def acts(agent):
        actions.clear()
        agent.evaluate(1, policy="deterministic")
        return actions.copy(), str(agent.predict(seen, deterministic=True)[0])

    first = acts(agent)
    assert snapshot(folder) == before
    for path in folder.rglob("*.npz"):
        with contextlib.suppress(Exception):  # Episodes and pools hold no weights.
            state = checkpoints.read(path)
            held = state["progress"]["policies"].values() if run == "max" else ()
            for weights in held or [state["learner"]["weights"]]:
                weights |= {k: -w for k, w in weights.items() if k.endswith("kernel")}
            checkpoints.write(path, state)
    assert acts(Agent.load(folder))[0] != first[0]
    assert acts(agent) == first
