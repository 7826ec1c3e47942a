"""An arena of separate environments, each in the caller's thread or in a worker."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.envs.arena import Arena, KeepInfo, SeedFor
from dreamer_tf.envs.faults.tolerance import Cut
from dreamer_tf.envs.goals import Goals, Scores
from dreamer_tf.envs.steps import Info, Steps, has_any, objects, scalars_of
from dreamer_tf.envs.workers import Crashed, Diverged, Opener, Timeout, Worker, start_worker
from dreamer_tf.envs.wrappers import MASK
from dreamer_tf.errors import UsageError

Observation = dict[str, np.ndarray]


class Outcome(NamedTuple):
    """What followed an action.

    Attributes:
        discount: The environment's own, or else 0 at a real end.
        is_flawed: Whether a reading was not finite. Only an evaluation gets such a step, with a
            stand-in for a flawed observation, and the reward as it came.
    """

    observation: Observation
    reward: float
    discount: float
    is_last: bool
    is_terminal: bool
    info: Mapping[str, Any]
    is_flawed: bool = False


class EnvironmentPool(Arena):
    """Opens `size` environments, and opens one again after a crash.

    Args:
        parallel: `none`, `thread` or `process`.
        timeout: Seconds to wait for any one answer, before a `SimulatorError`; 0 for no limit.
        check_stop: Called during a wait of more than a second, perhaps from another thread, and
            may end it by raising a `RunError`. A deferred stop signal ends such a wait anyway.
        is_robot: Then no stop signal breaks a call off, since that may be the one which brakes.
        options: Those of an `Arena`.
    """

    def __init__(
        self,
        opener: Opener,
        role: str,
        size: int,
        *,
        parallel: str,
        timeout: float,
        warn: Callable[[str], None],
        check_stop: Callable[[], None] = lambda: None,
        is_robot: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(role, size, warn=warn, is_robot=is_robot, **options)
        self._opener, self._parallel, self._warn = opener, parallel, warn
        self._copies, self._is_waiting = itertools.count(), False
        self._timeout = Timeout(timeout, None if is_robot else check_stop)
        self._workers: dict[int, Worker] = {}  # One that has crashed is absent until its reset.
        self.reset_infos: dict[int, Mapping[str, Any]] = {}
        with contextlib.ExitStack() as stack:
            stack.callback(self.close)
            replies = [self._required(*item) for item in self._open(range(size)).items()]
            observations, actions, self.metadata = replies[0]
            self._describe(observations, actions)
            stack.pop_all()
        self.monotony = self.constant_check  # TEMPORARY

    @property
    def faults(self) -> int:
        return self.lost + self._is_waiting

    def begin(
        self, ids: Sequence[int] | np.ndarray, seed_for: SeedFor, most: int | None = None
    ) -> Steps:
        """Resets these environments, with other seeds if that fails."""
        wanted, parts = {id: seed_for(id) for id in map(int, ids[:most])}, []
        while wanted:
            self._starts[list(wanted)] = self._clock
            for id, reply in self._open(wanted.keys() - self._workers.keys()).items():
                if isinstance(reply, Crashed):
                    self._note_crash(id, reply)
            replies = self._ask("reset", {i: s for i, s in wanted.items() if i in self._workers})
            if replies := {id: x for id, x in replies.items() if self._has_answered(id, x)}:
                seen, infos = zip(*((x, info or {}) for x, info in replies.values()), strict=True)
                self.reset_infos.update(zip(replies, infos, strict=True))
                steps = self._first_rows(list(replies), _stacked(seen), mask=self._masks(infos))
                parts.append(steps[~steps.is_lost] if has_any(steps.is_lost) else steps)
            failed = wanted.keys() - {id for part in parts for id in part.id.tolist()}
            wanted = {id: seeds.integer(wanted[id], "again") for id in sorted(failed)}
        return Steps.concatenate(parts)

    def reset(self, episode_seeds: Mapping[int, int]) -> dict[int, Observation]:
        steps = self.begin(list(episode_seeds), episode_seeds.__getitem__)
        return {
            id: {key: x[row, ...] for key, x in steps.observation.items()}
            for row, id in enumerate(steps.id.tolist())
        }

    def step(self, ids: Any, actions: Any = None, keep: KeepInfo = scalars_of) -> Any:
        if actions is not None:
            return super().step(ids, actions, keep)
        if not ids:
            return {}
        s = super().step(list(ids), np.array(list(ids.values())), lambda info: info)
        return {
            id: (Cut() if s.is_flawed[row] else None)
            if s.is_lost[row]
            else Outcome(
                {key: x[row, ...] for key, x in s.observation.items()},
                float(s.reward[row]),
                float(s.discount[row]),
                bool(s.is_last[row]),
                bool(s.is_terminal[row]),
                s.info[row],
                bool(s.is_flawed[row]),
            )
            for row, id in enumerate(s.id.tolist())
        }

    def halt(self, seed: int) -> None:
        """Brings every environment to rest by a reset. One that hangs or fails is closed."""
        try:
            if not self._is_waiting:
                for index, reply in self._ask("reset", dict.fromkeys(self._workers, seed)).items():
                    if not self._has_answered(index, reply) and index in self._workers:
                        self._close(index, self._warn)
        finally:
            if self._is_waiting:
                self.close()

    def render(self, index: int) -> np.ndarray:
        return self._required(index, self._ask("render", {index: None})[index])

    def score_goals(self, goals: Goals) -> Scores:
        """The first environment's `ScoreGoals`."""
        if 0 not in self._workers:
            self._required(0, self._open([0])[0])
        return self._required(0, self._ask("goals", {0: goals})[0])

    def close(self) -> None:
        """Closes every environment. One that fails to is a warning, which hides no other error."""
        with contextlib.ExitStack() as stack:
            for index in list(self._workers):
                stack.callback(self._close, index, self._warn)

    def _advance(self, ids: np.ndarray, actions: np.ndarray, keep: KeepInfo) -> Steps:
        replies = self._ask("step", {id: actions[row] for row, id in enumerate(ids.tolist())})
        rows = []
        for id, reply in replies.items():
            is_lost = not self._has_answered(id, reply)
            seen, reward, terminated, truncated, info = self._blank_reply() if is_lost else reply
            numbers = reward, info.get("discount", not terminated)
            rows.append((seen, info, numbers, (terminated or truncated, terminated, is_lost)))
        observations, infos, all_numbers, all_flags = zip(*rows, strict=True)
        numbers_of, flags = np.array(all_numbers, float), np.array(all_flags, bool)
        return Steps.of(
            ids,
            _stacked(observations),
            action=actions,
            reward=numbers_of[:, 0],
            discount=numbers_of[:, 1],
            is_last=flags[:, 0],
            is_terminal=flags[:, 1],
            is_lost=flags[:, 2],
            mask=self._masks(infos),
            info=objects(map(keep, infos)),
        )

    def _blank_reply(self) -> tuple[Any, ...]:
        """Fills the row of an environment that gave no readings. Booleans widen no other's type."""
        spaces = self.observation_spaces.items()
        return (
            {key: np.zeros(space.shape or (), bool) for key, space in spaces},
            0,
            False,
            False,
            {},
        )

    def _masks(self, infos: Sequence[Info]) -> np.ndarray:
        masks = self._all_allowed[: len(infos)]
        for row, info in enumerate(infos):
            if info.get(MASK) is not None:
                masks = masks.copy() if masks.base is not None else masks
                masks[row] = self.actions.flat_mask(info[MASK])
        return masks

    def _close(self, index: int, warn: Callable[[str], None]) -> None:
        try:
            self._workers.pop(index).close()
        except Exception as error:
            warn(f"The {self._names[index]} did not close: {error}")

    def _open(self, indices: Collection[int]) -> dict[int, Any]:
        for index in indices:
            name = self._names[index]
            self._workers[index] = start_worker(self._opener, name, self._parallel, self._timeout)
        return self._ask("open", {index: next(self._copies) for index in sorted(indices)})

    def _ask(self, request: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
        self._is_waiting = True  # It stays so if no answer comes, however the wait ends.
        for index, argument in arguments.items():
            self._workers[index].send(request, argument)
        replies, refusals = {}, []
        for index in arguments:
            try:
                replies[index] = self._workers[index].receive()
            except UsageError as refusal:  # It is an answer, and so no hang to count.
                refusals.append(refusal)
        self._is_waiting = False
        if refusals:
            raise refusals[0]
        return replies

    def _required(self, index: int, reply: Any) -> Any:
        if isinstance(reply, Crashed):
            raise reply.error(self._names[index])
        return reply

    def _note_crash(self, index: int, crash: Crashed) -> None:
        self.lost += 1
        self._close(index, warn=lambda _: None)
        blame = f"{self._place(index)}, the simulator {crash.event}."
        self.streaks.add(
            index, blame, "The episode is dropped, and it is opened again.", crash.traceback
        )

    def _has_answered(self, index: int, reply: Any) -> bool:
        """Whether a reset or a step gave readings. If not, it reports why."""
        if isinstance(reply, Crashed):
            self._note_crash(index, reply)
        elif isinstance(reply, Diverged):
            self.lost += 1
            blame = self._blame(index, f"the physics broke down ({reply.reason})")
            self.streaks.add(index, blame, "The episode is dropped.")
        return not isinstance(reply, Crashed | Diverged)


def _stacked(observations: Sequence[Observation]) -> Observation:
    """Always copies, since an environment may write its next observation into the same arrays."""
    return {key: np.array([seen[key] for seen in observations]) for key in observations[0]}
