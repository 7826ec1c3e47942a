"""Gymnasium's Taxi, with a ledger of its own in which each action is allowed or forbidden."""

import os
from pathlib import Path
from typing import Any

import gymnasium as gym

LEDGER = "TAXI_LEDGER"  # The variable that names the file.


class Counted(gym.Wrapper[int, int, int, int]):
    """Judges each action by the simulator's state, and appends a byte: 1 if it was allowed."""

    def __init__(self, env: gym.Env[int, int]) -> None:
        super().__init__(env)
        self._ledger = os.open(os.environ[LEDGER], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)

    def step(self, action: int) -> Any:
        taxi: Any = self.unwrapped
        os.write(self._ledger, bytes([taxi.action_mask(taxi.s)[action]]))
        return super().step(action)

    def close(self) -> None:
        os.close(self._ledger)
        super().close()


def make() -> Counted:
    return Counted(gym.make("Taxi-v4"))


def counts(ledger: Path) -> tuple[int, int]:
    """How many actions were taken, and how many of them were forbidden."""
    verdicts = ledger.read_bytes()
    return len(verdicts), verdicts.count(0)
