"""The command as users run it: on the real simulator, under signals, and from a wheel."""

import contextlib
import fcntl
import io
import itertools
import os
import pty
import re
import shutil
import signal
import struct
import subprocess
import sys
import termios
import time
import zipfile

import psutil
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import dreamer_tf
from dreamer_tf import cli, signals
from dreamer_tf.runs import checkpoints
from tests.support import LEGACY, LEGACY_FLAGS, ROOT, as_arguments, read_metrics

SHORT = ["--configs", "debug", "--time_limit", "20", "--prefill", "40", "--train_every", "20"]
WITH_WORKERS = [*SHORT, "--task=py_tests.toy:Aim", "--horizon=2", "--parallel=process"]


def command(logdir, *flags):
    return [sys.executable, str(ROOT / "dreamer.py"), "--logdir", str(logdir), *flags]


@contextlib.contextmanager
def running_until(text, logdir, *flags):
    """A trainer in a process group of its own, once it has printed `text`."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT}
    with subprocess.Popen(command(logdir, *flags), start_new_session=True, **pipes) as process:
        try:
            assert any(text in line for line in process.stdout), process.stderr.read()
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def updates(logdir):
    newest = checkpoints.Checkpoints(logdir / "checkpoints").newest(pytest.fail)
    return newest["learner"]["updates"]


def without_numbers(lines):
    return [re.sub(r"-?\d+\.\d", "#", line) for line in lines]


def test_help_and_bad_flags_need_no_tensorflow():
    program = """
import sys
from dreamer_tf import cli
for flag in ("--helpfull", "--batch_size=0", "--task=x"):
    print(cli.main([flag]), "tensorflow" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert output.endswith("\n0 False\n2 False\n2 False\n")
    assert "--[no]pcont" in output


@pytest.mark.no_xla
@pytest.mark.slow
def test_output_has_the_form_of_the_originals(tmp_path, capfd):
    flags = as_arguments(LEGACY_FLAGS["plain"] | {"log_images": True, "horizon": 2})
    status, shown = cli.main([f"--logdir={tmp_path}", *flags]), capfd.readouterr()
    assert (status, shown.err) == (0, "")

    first, _, *lines = shown.out.splitlines()
    original = (LEGACY / "console.txt").read_text().splitlines()[1:]
    assert re.fullmatch(r"Device CPU, precision float32, renderer (egl|osmesa|glfw) on .+\.", first)
    assert without_numbers(lines[: len(original)]) == without_numbers(original)
    assert lines[-1].startswith("Test episode")

    ours, theirs = read_metrics(tmp_path), read_metrics(LEGACY / "plain")
    counts = ["overflows", "skips", "rollbacks", "remedies", "env_faults"]
    assert [(line["step"], *line) for line in ours[:6]] == [
        (line["step"], *line, *(counts if "model_loss" in line else ())) for line in theirs
    ]

    [events] = tmp_path.glob("events.out.tfevents.*")
    values = {v.tag: v for e in LegacyEventFileLoader(str(events)).Load() for v in e.summary.value}
    assert {"sim/train/return", "sim/test/length", "agent/model_loss", "agent/fps"} <= set(values)
    assert {f"agent/{name}" for name in counts} <= set(values)
    for tag, size in (("sim/test/video/gif", (64, 64)), ("agent/openl/gif", (4 * 64, 3 * 64))):
        gif = Image.open(io.BytesIO(values[tag].image.encoded_image_string))
        assert (gif.size, gif.n_frames > 5) == (size, True)


@pytest.mark.eager
@pytest.mark.slow
def test_a_folder_of_the_original_resumes_and_keeps_its_files(tmp_path, capfd):
    logdir = shutil.copytree(LEGACY / "pcont", tmp_path / "run")
    before = {path: path.read_bytes() for path in logdir.rglob("*") if path.is_file()}

    flags = as_arguments(LEGACY_FLAGS["pcont"] | {"steps": 200, "horizon": 2, "train_steps": 1})
    assert (cli.main([f"--logdir={logdir}", *flags]), capfd.readouterr().err) == (0, "")
    new = read_metrics(logdir)[6:]
    assert new[0]["image_loss"] < 11_450  # Untrained weights give over 11,700.
    assert [(line["step"], line["episodes"]) for line in new if "train/return" in line] == [
        (200, 5)
    ]
    assert (logdir / "metrics.jsonl").read_bytes().startswith(before.pop(logdir / "metrics.jsonl"))
    assert {path: path.read_bytes() for path in before} == before

    (logdir / "variables.pkl").write_bytes(b"not read again")
    assert cli.main(["--logdir", str(logdir)]) == 0
    assert "Load checkpoint after 2 updates." in capfd.readouterr().out


@pytest.mark.slow
def test_workers_ignore_signals_and_one_to_the_whole_group_saves_and_stops(tmp_path):
    with running_until("Training for", tmp_path, *WITH_WORKERS, "--pretrain=1e6") as process:
        children = psutil.Process(process.pid).children()
        workers = [child for child in children if "resource_tracker" not in str(child.cmdline())]
        for worker, number in itertools.product(workers, signals.STOP_SIGNALS):
            worker.send_signal(number)
        time.sleep(0.5)  # The first update is still being compiled.
        assert {worker.status() for worker in workers} in ({"sleeping"}, {"sleeping", "running"})
        os.killpg(process.pid, signal.SIGINT)
        _, errors = process.communicate(timeout=120)
    assert process.returncode == 128 + signal.SIGINT
    assert errors.startswith("Stopped by SIGINT.")
    assert len(errors.splitlines()) == 1
    assert updates(tmp_path) == 1


@pytest.mark.no_xla
@pytest.mark.slow
def test_a_live_trainer_keeps_others_out_and_a_killed_one_does_not(tmp_path, capsys):
    flags = [*WITH_WORKERS, "--eval_every", "1e6", "--steps", "1e6", "--envs", "2"]
    with running_until("Start collection.", tmp_path, *flags) as process:
        assert sum(1 for _ in zip(range(6), process.stdout, strict=False)) == 6
        process.send_signal(signal.SIGSTOP)
        assert cli.main([f"--logdir={tmp_path}", "--parallel=none", "--steps=40"]) == 2
        assert capsys.readouterr().err == f"Another trainer is running in {tmp_path}.\n"
        assert updates(tmp_path) == 5  # Readers are welcome.
        for reader in (
            ["evaluate", "--episodes=1", "--parallel=none", "--logdir"],
            ["export", "--checkpoint=best", "--logdir"],
            ["plot", "--table", "--indir"],
        ):
            assert cli.main([*reader, str(tmp_path)]) == 0
        process.kill()
        process.communicate(timeout=60)  # It waits for the workers too, which share the pipes.

    (tmp_path / "episodes/x.npz.unfinished").touch()
    stored = len(list(tmp_path.glob("episodes/*.npz")))
    assert cli.main([f"--logdir={tmp_path}", f"--steps={20 * stored + 40}", "--parallel=none"]) == 0
    assert len(list((tmp_path / "episodes").iterdir())) == stored + 2
    assert updates(tmp_path) == 5 + 5 * stored
    counts = [line["episodes"] for line in read_metrics(tmp_path) if "train/return" in line]
    assert (counts[0], counts[-1]) == (1, stored + 2)


@pytest.mark.slow
def test_a_wheel_trains_and_exports_outside_the_checkout_with_a_progress_bar(tmp_path):
    source, left_out = tmp_path / "source", (".*", "tests", "logdir", "build", "__pycache__")
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(*left_out))
    build = "import setuptools.build_meta as backend; backend.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    shutil.rmtree(source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    packed = {path.relative_to(tmp_path / "site") for path in tmp_path.glob("site/**/*.py")}
    assert packed >= {path.relative_to(ROOT) for path in ROOT.glob("*_tf/**/*.py")}
    for preset in ROOT.glob("configs/**/*.yaml"):
        assert (tmp_path / "site/dreamer_tf" / preset.relative_to(ROOT)).is_file()
    assert (tmp_path / f"site/dreamer_tf-{dreamer_tf.__version__}.dist-info").is_dir()
    program = """
import importlib.metadata, sys
sys.path.insert(0, "site")
commands = next(importlib.metadata.distributions(path=["site"])).entry_points
for name, *sys.argv[1:] in map(str.split, sys.argv[1:]):
    print((main := commands[name].load()).__code__.co_filename)
    assert main() == 0
"""
    train = "dreamer --logdir run --agent sac --configs debug --task gym_Pendulum-v1 --steps 120"
    plan = "softlearning run_example_dry examples.development --algorithm SAC"

    ours, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    arguments = [sys.executable, "-c", program, train, plan]
    with subprocess.Popen(arguments, cwd=tmp_path, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        with open(ours, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while chunk := screen.read(4096):
                shown += chunk
    path, first, *_ = shown.decode().splitlines()
    assert process.returncode == 0, shown
    assert path.endswith("site/dreamer_tf/cli.py")
    assert first.startswith("Device CPU")
    assert re.search(r"\d+/120 \[ *[\d.]+ steps/s, \d\d:\d\d left", shown.decode())
    assert (tmp_path / "run/export/saved_model.pb").is_file()
    assert re.search(r"Exported the policy of step \d+ to run/export\r\n", shown.decode())
    assert "site/softlearning_tf/cli.py" in shown.decode()
