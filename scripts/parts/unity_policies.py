"""Plays the games of `fake_games.py` with the ONNX file of any trainer, as Unity would."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from fake_games import Game

# From a game to its continuous values and its choices. It may remember an episode so far.
Player = Callable[[Game], tuple[np.ndarray, list[int]]]


def at_random(game: Game) -> tuple[np.ndarray, list[int]]:
    allowed = ~np.array(game.forbidden() or [False] * sum(game.branches), bool)
    masks = np.split(allowed, np.cumsum(game.branches, dtype=int))[:-1]
    choices = [int(game.rng.choice(np.flatnonzero(mask))) for mask in masks]
    return game.rng.uniform(-1, 1, game.continuous), choices


def from_onnx(path: Path, image_order: str = "chw") -> Player:
    """Its deterministic actions. `image_order` is how the values lie in the input `[C, H, W]`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    shapes = {each.name: each.shape[1:] for each in session.get_inputs()}
    names, memories = [each.name for each in session.get_outputs()], dict[Game, np.ndarray]()

    def act(game: Game) -> tuple[np.ndarray, list[int]]:
        given = {"action_masks": 1 - np.array(game.forbidden() or [False] * sum(game.branches))}
        for index, seen in enumerate(game.observations()):
            given[f"obs_{index}"] = (
                np.einsum(f"hwc->{image_order}", seen / 255) if seen.ndim == 3 else seen
            )
        if "recurrent_in" in shapes:
            given["recurrent_in"] = (
                memories[game] if game.time else np.zeros(shapes["recurrent_in"])
            )
        feed = {name: given[name].astype("f").reshape(1, *shape) for name, shape in shapes.items()}
        outputs = dict(zip(names, session.run(names, feed), strict=True))
        memories[game] = outputs.get("recurrent_out", np.zeros(0))
        values, choices = (
            np.ravel(outputs.get(f"deterministic_{kind}_actions", []))
            for kind in ("continuous", "discrete")
        )
        return values, choices.tolist()

    return act


def returns(kind: type[Game], players: Sequence[Player], episodes: int) -> np.ndarray:
    """Those of the first agent, with its group's rewards. The last player takes all other seats."""
    rng, scores = np.random.default_rng(0), np.zeros(episodes)
    for episode in range(episodes):
        area = kind.new_area(rng, {})
        while moving := [game for game in area if not game.is_over]:
            actions = [players[min(game.seat, len(players) - 1)](game) for game in moving]
            earned = {
                game: game.step(*action) for game, action in zip(moving, actions, strict=True)
            }
            for game in moving:
                game.time += 1
            scores[episode] += sum(kind.settle(earned).get(area[0], ()))
    return scores
