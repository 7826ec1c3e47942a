import collections
import compileall
import ctypes
import functools
import gc
import importlib
import os
import secrets
import subprocess
import sys
import tempfile

import hypothesis
import pytest

from dreamer_tf.engine import export
from dreamer_tf.numerics import runtime

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Tests pin the CPU, in subprocesses too.
# The same XLA programs, as machine code that is slower to run and much quicker to make.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
)
if "PYTEST_XDIST_WORKER" not in os.environ:  # Workers inherit the folder of `support.once`.
    SHARED_RUNS = tempfile.TemporaryDirectory()
    os.environ["DREAMER_TEST_RUNS"] = SHARED_RUNS.name
    STATE_FOLDER = tempfile.TemporaryDirectory()  # The record of the code that those runs may use.
    os.environ["XDG_STATE_HOME"] = STATE_FOLDER.name
    for package in ("dreamer_tf", "softlearning_tf"):  # Or each subprocess may compile them again.
        compileall.compile_dir(os.path.join(os.path.dirname(__file__), "..", package), quiet=2)
runtime.start(devices="cpu:0,cpu:1,cpu:2,cpu:3")
gc.set_threshold(50_000)  # Tracing makes many objects that stay, and tests trace all the time.

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")


MARKERS = {
    "grappler": "optimises graphs, as a user's run does",
    "no_xla": "runs as plain graphs what XLA would compile",
    "eager": "like no_xla, and traces no update: quicker for fewer than about eight of them",
}


def pytest_addoption(parser):
    parser.addoption(
        "--full-size", action="store_true", help="run the docs' examples as printed, for scores"
    )


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_collection_modifyitems(items):
    """Files with many slow tests go first, so that the processes end together."""
    slow = collections.Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: -slow[item.path])


unity_export = importlib.import_module("softlearning_tf.mlagents.export")  # After the start.
support = importlib.import_module("tests.support")
_EXPORT, _WRITE_ONNX = export.export, unity_export.write_onnx


def _under_markers(module, name, markers, **forced):
    """Makes a class take `forced` in place of its arguments, in tests with one of `markers`."""
    kind = getattr(importlib.import_module(module), name)
    initialise = kind.__init__

    @functools.wraps(initialise)
    def changed(self, *arguments, **given):
        initialise(self, *arguments, **given | (forced if markers & {*support.MARKERS} else {}))

    kind.__init__ = changed


_under_markers("dreamer_tf.guard.update.program", "Compiled", {"no_xla", "eager"}, xla=False)
_under_markers("dreamer_tf.guard.update.learner", "Learner", {"eager"}, eager=True)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Leaves out exports and Grappler, which outlast a tiny run, unless a marker asks for them.

    It is a hook, since wider fixtures train too.
    """
    import tensorflow as tf

    support.MARKERS[:] = filter(item.get_closest_marker, ("exports", *MARKERS))
    if item.config.getoption("--full-size"):
        support.MARKERS[:] = "exports", "grappler"
    options = {"disable_meta_optimizer": "grappler" not in support.MARKERS}
    tf.config.optimizer.set_experimental_options(options)

    def only_on_request(policies, directory, options):
        if options is not export.AUTOMATIC:
            _EXPORT(policies, directory, options)

    is_wanted = "exports" in support.MARKERS
    export.export = _EXPORT if is_wanted else only_on_request
    unity_export.write_onnx = _WRITE_ONNX if is_wanted else lambda *_: None


@pytest.fixture(autouse=True)
def _float32_by_default():
    """Resets after a test too, since the next one's wider fixtures are built before this."""
    runtime.set_precision("32")
    yield
    runtime.set_precision("32")


@pytest.fixture(scope="module", autouse=True)
def _memory_returned():
    """Frees the previous file's graphs and compiled programs, which would otherwise pile up."""
    from tensorflow.python.eager import context
    from tensorflow.python.framework import ops
    from tensorflow_probability.python.bijectors import bijector

    # Both of these tables are global, and hold on to every graph that has used them.
    bijector.Bijector._cache.clear()
    gradients = ops._gradient_registry._registry
    for name in [x for x in gradients if x.startswith(("CustomGradient", "PartitionedCall-"))]:
        del gradients[name]
    gc.collect()
    gc.freeze()  # What is left stays, so later collections need not look at it.
    context.context().clear_kernel_cache()
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)


# Every Ray in the tests is our own, on loopback, with its reporting and cloud detection off.
CLUSTER = """
import sys
from dreamer_tf.runs import ray_tune

with ray_tune.started(ray_tune.Totals(cpus=1, temp_dir=sys.argv[1])):
    import ray
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    address = ray.get_runtime_context().gcs_address
    second = Node(RayParams(gcs_address=address, num_cpus=1, temp_dir=sys.argv[1]), head=False)
    print(address, flush=True)
    sys.stdin.read()
    second.kill_all_processes(check_alive=False)
"""


@pytest.fixture
def scratch():
    with tempfile.TemporaryDirectory() as folder:  # Short, since it holds Ray's sockets.
        yield folder


@pytest.fixture
def two_nodes(scratch, monkeypatch):
    """A cluster with one core on each, at `RAY_ADDRESS`."""
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER, scratch], **pipes) as cluster:
        address = cluster.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        monkeypatch.setenv("RAY_ADDRESS", address)
        yield
