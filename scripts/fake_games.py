"""The games of `fake_player.py`, each for one agent."""

import numpy as np


class Game:
    """An episode ends when it `is_won`, or by the time `limit`."""

    continuous, limit = 0, 20
    branches: tuple[int, ...] = ()

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.reset()

    def reset(self) -> None:
        self.time, self.is_won = 0, False
        self.place, self.goal = self.rng.uniform(-1, 1, (2, 2))

    def observations(self) -> list[np.ndarray]:
        return [self.place, self.goal - self.place]

    def forbidden(self) -> list[bool]:
        return []

    def step(self, values: np.ndarray, choices: list[int]) -> float:
        raise NotImplementedError

    def move(self, change: np.ndarray) -> float:
        """Pays up to 1 for being near the goal."""
        self.place = (self.place + change).clip(-1, 1)
        return max(0.0, 1 - float(np.linalg.norm(self.goal - self.place)))


class Follow(Game):
    """Continuous: go to a point, and stay. Random actions score 3.6."""

    continuous = 2

    def step(self, values: np.ndarray, choices: list[int]) -> float:
        return self.move(0.25 * values)


class Rook(Game):
    """Hybrid: as `Follow`, but along one axis at a time, which the branch chooses."""

    continuous, branches = 1, (2,)

    def step(self, values: np.ndarray, choices: list[int]) -> float:
        return self.move(0.5 * values * (np.arange(2) == choices[0]))


class Grid(Game):
    """Masked: each branch steps along one axis of a 5×5 board, and may not leave it.

    Each step that ends on the goal pays 1. Random actions score 0.5.
    """

    branches, limit = (3, 3), 12

    def reset(self) -> None:
        super().reset()
        self.place, self.goal = self.rng.integers(-2, 3, (2, 2)) / 2

    def forbidden(self) -> list[bool]:
        return [flag for x in self.place for flag in (x == -1, False, x == 1)]

    def step(self, values: np.ndarray, choices: list[int]) -> float:
        return float(self.move((np.array(choices) - 1) / 2) == 1)


class Ladder(Game):
    """Sparse: on each of 12 rungs one of four actions climbs, and the others slip a rung.

    Only the top pays, 1. Random actions reach it in fewer than one episode of 10,000.
    """

    branches, limit = (4,), 40
    CLIMBS = (2, 0, 3, 1, 1, 3, 0, 2, 3, 1, 0, 2)

    def reset(self) -> None:
        super().reset()
        self.rung = 0

    def observations(self) -> list[np.ndarray]:
        return [np.eye(len(self.CLIMBS) + 1)[self.rung]]

    def step(self, values: np.ndarray, choices: list[int]) -> float:
        self.rung = max(0, self.rung + (1 if choices[0] == self.CLIMBS[self.rung] else -1))
        self.is_won = self.rung == len(self.CLIMBS)
        return float(self.is_won)


class Camera(Follow):
    """`Follow` in the shape of the reported run: four stacked 50×50 frames, and 9 floats."""

    def reset(self) -> None:
        super().reset()
        self.frames = [self.frame()] * 4

    def observations(self) -> list[np.ndarray]:
        floats = np.concatenate(
            [*super().observations(), self.goal, [self.time / self.limit, 0, 1]]
        )
        return [np.concatenate(self.frames, axis=2), floats]

    def step(self, values: np.ndarray, choices: list[int]) -> float:
        reward = super().step(values, choices)
        self.frames = [*self.frames[1:], self.frame()]
        return reward

    def frame(self) -> np.ndarray:
        image = np.zeros((50, 50, 3), np.uint8)
        for colour, point in enumerate((self.place, self.goal)):
            row, column = (22 * (point + 1)).astype(int)
            image[row : row + 6, column : column + 6, colour] = 255
        return image


GAMES = {game.__name__: game for game in (Follow, Rook, Grid, Ladder, Camera)}
