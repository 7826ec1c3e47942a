"""The fake player, in its own process, with a scripted controller in place of a trainer."""

import contextlib
import json
import os
import socket

import numpy as np
import pytest
from learning_mlagents import free_port, write_player

from dreamer_tf.engine.collector import Collector
from dreamer_tf.envs.steps import Steps
from dreamer_tf.errors import SimulatorError, Unrecoverable, UsageError
from softlearning_tf.mlagents.arena import Behavior, GameArena
from softlearning_tf.mlagents.config import Document
from softlearning_tf.mlagents.games import sensor
from softlearning_tf.mlagents.unity import connection
from softlearning_tf.mlagents.unity.player import Player, onnx_warning, uses_barracuda
from tests.mlagents.support import described


class Scripted:
    """Takes random actions among those that are allowed."""

    def __init__(self, spec):
        self.actions, self.rng = spec.actions, np.random.default_rng(0)
        self.taken, self.forgotten = [], []
        self.take = self.taken.append
        self.collector = Collector(self.act, forget=self.forgotten.append, horizon=5)

    def act(self, steps):
        assert all(np.isfinite(x).all() for x in steps.observation.values())
        return self.actions.random(len(steps), self.rng, steps.extras["action_masks"])


def start(folder, arguments, index=0, warn=pytest.fail, engine=None, **settings):
    own = {"env_path": write_player(folder).with_suffix(""), "env_args": arguments.split()}
    own |= {"base_port": free_port() - index, "seed": 5}
    document = Document(env_settings=own | settings, engine_settings=engine)
    return contextlib.closing(Player(document, index, folder, warn))


def collecting(players, warn=pytest.fail):
    arena, controllers = GameArena(players, warn, 2), {}

    def controller_for(name):
        return controllers.setdefault(name, Scripted(arena.behaviors[name].spec))

    return lambda: arena.step(controller_for), arena, controllers


def play(players, steps, warn=pytest.fail):
    step, arena, controllers = collecting(players, warn)
    return controllers, [step() or arena.statistics for _ in range(steps)]


def assert_follows(trajectory):
    """By the game's own rules, each report is what the stored action led to."""
    steps, (places, offsets) = trajectory.steps, trajectory.steps.observation.values()
    assert np.allclose(places[1:], (places[:-1] + 0.25 * steps.action[1:]).clip(-1, 1), atol=1e-6)
    paid = np.maximum(0, 1 - np.linalg.norm(offsets[1:], axis=1))
    assert steps.reward[1:] == pytest.approx(paid, abs=1e-5)


def test_staggered_agents_of_several_behaviours_and_players(tmp_path):
    games, engine = "--games Follow Grid Camera --agents 3 --stagger", {"no_graphics_monitor": True}
    with (
        start(tmp_path, games, 0, engine=engine) as first,
        start(tmp_path, games, 1, engine=engine) as second,
    ):
        controllers, statistics = play([first, second], 64)
    assert statistics[9] == [("Game/Tick", 9, "latest")]
    follow, grid, camera = (controllers[name].taken for name in ("Follow", "Grid", "Camera"))
    assert {len(part.steps) - 1 for part in follow} == {5}
    for trajectory in follow:
        assert_follows(trajectory)
    ends = [part for part in follow if part.steps.is_last[-1]]
    assert [(part.length, part.steps.is_terminal[-1]) for part in ends] == [(20, False)] * 10
    parts = (part.steps for part in follow if part.episode == ends[0].episode)
    assert ends[0].score == pytest.approx(sum(steps.reward[1:].sum() for steps in parts))
    for steps in (part.steps for part in grid):
        assert np.array_equal(steps.extras["action_masks"][:, [0, 3]], steps.observation["0"] > -1)
    before, after = camera[0].steps.observation["0"][:2]
    assert after.shape == (50, 50, 12)
    assert (after[..., :9] == before[..., 3:]).all()
    assert after[..., 9].sum() == 36 * 255
    logs = [json.loads((tmp_path / f"Player-{index}.log").read_text()) for index in (0, 1)]
    assert [(log["seed"], "-nographics" in log["arguments"]) for log in logs] == [
        (5, False),
        (6, True),
    ]
    assert all(log["side_channel"].startswith("2c3451e9") for log in logs)


def test_a_nan_cuts_one_episode_of_one_agent(tmp_path):
    warnings = []
    with start(tmp_path, "--agents 2 --nan-at 7 8") as player:
        [controller] = play([player], 41, warnings.append)[0].values()
    [warning] = warnings
    assert "agent 0 of Follow?team=0" in warning
    assert "observation 1 is not finite" in warning
    assert sum(len(part.steps) - 1 for part in controller.taken) == 80 - 14
    for trajectory in controller.taken:
        assert_follows(trajectory)
    endless = pytest.raises(Unrecoverable, match="3 episodes in a row")
    with start(tmp_path, "--agents 1 --nan-at 1 21 41") as player, endless:
        play([player], 50, warnings.append)


def test_a_player_that_dies_costs_only_its_open_episodes(tmp_path):
    warnings = []
    dying = start(tmp_path, "--agents 1 --fail-at 13", 1, warnings.append)
    with start(tmp_path, "--agents 1") as healthy, dying as mortal:
        step, arena, controllers = collecting([healthy, mortal])
        for _ in range(26):
            step()
        with pytest.raises(SimulatorError, match=r"status 3.*--restarts-rate-limit-n 1"):
            step()
    assert warnings == [
        "Player 1 exited with status 3. Its open episodes are dropped, and it may start again."
    ]
    [controller] = controllers.values()
    assert (controller.forgotten, arena.faults) == ([1], 2)
    assert [part.length for part in controller.taken if part.steps.is_last[-1]] == [20]
    for trajectory in controller.taken:
        assert_follows(trajectory)


def test_an_agent_that_asks_twice_in_one_step_is_refused(tmp_path, monkeypatch):
    read = Player._steps_of
    monkeypatch.setattr(Player, "_steps_of", lambda p, name, infos: read(p, name, [*infos] * 2))
    with start(tmp_path, "--agents 1") as player, pytest.raises(UsageError, match="two actions"):
        play([player], 1)


def test_an_image_that_is_not_finite_leaves_the_others_bytes():
    behavior, flaws = Behavior(described([sensor((2, 2, 1), "uint8")], 1, ()), False), {0: []}
    behavior.teams[0], images = "A", np.float32([np.nan, 7]).repeat(4).reshape(2, 2, 2, 1)
    steps = behavior.check(behavior.read([(0, 0, "A", Steps.of([4, 5], {"0": images}))]), flaws)
    assert (steps.is_lost.tolist(), flaws[0][0][:2]) == ([True, False], ("agent 4 of A", 0))
    assert (steps.observation["0"].dtype, steps.observation["0"][1].max()) == (np.uint8, 7)


def test_a_second_launch_leaves_alone_the_script_that_the_first_is_reading(tmp_path):
    with write_player(tmp_path).open() as first:
        assert not os.path.samestat(os.fstat(first.fileno()), write_player(tmp_path).stat())


def test_a_player_that_hangs_is_killed(tmp_path):
    with start(tmp_path, "--fail-at 2 --hang 600", max_lifetime_restarts=0) as player:
        play([player], 1)
        player._connection._timeout = 1
        with pytest.raises(SimulatorError, match=r"within 1 s.*--max-lifetime-restarts 0"):
            play([player], 5)
        assert player._connection._process.returncode == -9


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ("--fail-at 0", SimulatorError, "status 3. On a server, try --no-graphics. Its log is"),
        ("--version 2.0.0", UsageError, "speaks version '2.0.0'"),
        ("--games Camera --agents 30", UsageError, "the limit is 9,999"),
    ],
)
def test_bad_starts(arguments, error, message, tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "MOST_BYTES", 9999)
    with start(tmp_path, arguments) as player, pytest.raises(error, match=message):
        play([player], 1)


def test_it_listens_on_loopback_alone_and_names_a_port_in_use(monkeypatch):
    import grpc

    kind = type(grpc.server(None))
    addresses, add = [], kind.add_insecure_port
    monkeypatch.setattr(kind, "add_insecure_port", lambda s, a: addresses.append(a) or add(s, a))
    connection.Connection(port := free_port(), None, 1).close()
    assert addresses == [f"127.0.0.1:{port}"]
    with socket.create_server(("127.0.0.1", port)), pytest.raises(UsageError, match="in use"):
        connection.Connection(port, None, 1)


@pytest.mark.parametrize(
    ("given", "found"),
    [
        ("Game", "Game.x86_64"),
        ("Game", "Game.exe"),
        ("Game", "Game/Title.exe"),
        ("Game.app", "Game.app/Contents/MacOS/Title"),
        ("Game", "Game.app/Contents/MacOS/Title"),
    ],
)
def test_players_are_found(given, found, tmp_path):
    (path := tmp_path / found).parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with pytest.raises(UsageError, match="chmod"):
        connection.find_executable(tmp_path / given)
    path.chmod(0o755)
    assert connection.find_executable(tmp_path / given) == path


@pytest.mark.exports
def test_a_player_of_package_2_gets_its_own_order_of_entities_and_is_told(tmp_path):
    warnings = []
    arguments = "--games Swarm Follow --agents 1 --package 2.0.1"
    with start(tmp_path, arguments, warn=warnings.append) as player:
        play([player], 3)
    assert player.barracuda
    [warning] = warnings
    assert warning.startswith("Swarm runs on Unity's package '2.0.1'")
    assert "scrambled entities: after such an upgrade, --resume" in warning

    swarm, follow = (player.specs[f"{name}?team=0"] for name in ("Swarm", "Follow"))
    assert "only package 2 or later" in onnx_warning("1.9.1-preview", "A", follow)
    for version in ("3.0.0-exp.1", "10.0.0"):
        assert not uses_barracuda(version)
        assert onnx_warning(version, "A", swarm) is None


@pytest.mark.parametrize(("package", "order"), [("4.0.0", "hwc"), ("4.0.1", "chw")])
def test_an_uncompressed_image_is_the_one_that_a_png_shows(package, order, tmp_path):
    def first_image(arguments):
        with start(tmp_path, f"--games Camera --agents 1 {arguments}") as player:
            return player.receive(lambda: None).steps["Camera?team=0"].observation["0"][0]

    expected = first_image("") / 255
    assert expected.any()
    assert np.array_equal(first_image(f"--package {package} --uncompressed {order}"), expected)
