"""The games of `fake_player.py`. Each object is one agent's part in one."""

from collections.abc import Mapping
from typing import Self

import numpy as np


class Game:
    """An agent's episode ends when it `is_won`, or by the time `limit`.

    Attributes:
        players: The agents that share an area, which starts anew once all have ended.
        goals: The indices of the observations that are goals.
        parameters: The environment parameters.
    """

    continuous, limit, players, is_group = 0, 20, 1, False
    branches: tuple[int, ...] = ()
    goals: tuple[int, ...] = ()

    def __init__(self, rng: np.random.Generator, parameters: Mapping[str, float], seat: int):
        self.rng, self.parameters, self.seat = rng, parameters, seat
        self.area: list[Self] = []
        self.reset()

    @classmethod
    def new_area(cls, rng: np.random.Generator, parameters: Mapping[str, float]) -> list[Self]:
        area = [cls(rng, parameters, seat) for seat in range(cls.players)]
        for game in area:
            game.area = area
        return area

    @property
    def behavior(self) -> str:
        return f"{type(self).__name__}?team=0"

    @property
    def is_over(self) -> bool:
        return self.is_won or self.time == self.limit

    @classmethod
    def settle(cls, earned: Mapping[Self, float]) -> dict[Self, tuple[float, float]]:
        """Each agent's own and group reward, once all of an area have taken their step."""
        return {game: (reward / 2, reward / 2) for game, reward in earned.items()}

    def reset(self) -> None:
        self.time, self.is_won = 0, False
        self.place, self.goal = self.parameters.get("spread", 1) * self.rng.uniform(-1, 1, (2, 2))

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


class Glimpse(Game):
    """A small image: name the colour of the one pixel that is lit."""

    branches, limit = (3,), 5

    def reset(self) -> None:
        super().reset()
        self.pixel = tuple(self.rng.integers((5, 6, 3)))

    def observations(self) -> list[np.ndarray]:
        image = np.zeros((5, 6, 3), np.uint8)
        image[self.pixel] = 255
        return [image]

    def step(self, values: np.ndarray, choices: list[int]) -> float:
        reward, self.pixel = float(choices[0] == self.pixel[2]), tuple(self.rng.integers((5, 6, 3)))
        return reward


class Cue(Game):
    """Memory: repeat at the fifth step what only the first one showed. Without memory, 0.5."""

    branches, limit = (2,), 5

    def reset(self) -> None:
        super().reset()
        self.cue = int(self.rng.integers(2))

    def observations(self) -> list[np.ndarray]:
        return [np.array([(2 * self.cue - 1) * (self.time == 0), self.time / self.limit])]

    def step(self, values: np.ndarray, choices: list[int]) -> float:
        self.is_won = self.time + 1 == self.limit
        return float(self.is_won and choices[0] == self.cue)


class Aim(Follow):
    """A goal: as `Follow`, with two points, of which a goal observation names one."""

    goals = (1,)

    def reset(self) -> None:
        super().reset()
        self.named = int(self.rng.integers(2))
        self.points = np.roll([self.goal, self.rng.uniform(-1, 1, 2)], self.named, axis=0)

    def observations(self) -> list[np.ndarray]:
        return [(self.points - self.place).ravel(), np.eye(2)[self.named]]


class Swarm(Follow):
    """Entities: as `Follow`, with up to four points in any order, of which one is marked."""

    def reset(self) -> None:
        super().reset()
        others = self.rng.uniform(-1, 1, (self.rng.integers(4), 2))
        self.points = self.rng.permutation(np.vstack([self.goal, others]))

    def observations(self) -> list[np.ndarray]:
        rows = np.zeros((4, 3))
        marks = 2 * (self.points == self.goal).all(axis=1, keepdims=True) - 1
        rows[: len(self.points)] = np.hstack([self.points - self.place, marks])
        return [self.place, rows]


class Crew(Follow):
    """A group of three that is paid only together, for `Follow`. One leaves after 12 steps."""

    players, is_group = 3, True

    def step(self, values: np.ndarray, choices: list[int]) -> float:
        self.is_won = self.seat == 2 and self.time + 1 == 12
        return super().step(values, choices)

    @classmethod
    def settle(cls, earned: Mapping[Self, float]) -> dict[Self, tuple[float, float]]:
        return dict.fromkeys(earned, (0.0, sum(earned.values()) / cls.players))


class Duel(Follow):
    """Two teams race to their points for 8 steps. Whoever kept nearer gets 1, and the other -1."""

    players, limit = 2, 8

    @property
    def behavior(self) -> str:
        return f"Duel?team={self.seat}"

    def reset(self) -> None:
        super().reset()
        angle = self.rng.uniform(0, 2 * np.pi)
        self.place, self.goal = np.zeros(2), 0.9 * np.array([np.cos(angle), np.sin(angle)])
        self.points = 0.0

    def observations(self) -> list[np.ndarray]:
        lead = self.points - self.area[1 - self.seat].points
        return [self.goal - self.place, np.array([lead / self.limit])]

    def step(self, values: np.ndarray, choices: list[int]) -> float:
        self.points += super().step(values, choices)
        self.is_won = self.time + 1 == self.limit
        return 0.0

    @classmethod
    def settle(cls, earned: Mapping[Self, float]) -> dict[Self, tuple[float, float]]:
        leads = {game: game.points - game.area[1 - game.seat].points for game in earned}
        return {game: (float(np.sign(lead)) * game.is_won, 0.0) for game, lead in leads.items()}


class Rivals(Duel):
    """`Duel` between two behaviours."""

    @property
    def behavior(self) -> str:
        return f"{('Left', 'Right')[self.seat]}?team={self.seat}"


_ALONE = Follow, Rook, Grid, Ladder, Camera, Glimpse, Cue, Aim, Swarm
GAMES: dict[str, type[Game]] = {game.__name__: game for game in (*_ALONE, Crew, Duel, Rivals)}
