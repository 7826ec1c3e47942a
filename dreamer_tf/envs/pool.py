"""An arena of separate environments or of one batch, in the caller's thread or in workers."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.envs.arena import Arena, KeepInfo, SeedFor
from dreamer_tf.envs.batch import NUM_ENVS, Observation
from dreamer_tf.envs.goals import Goals, Scores
from dreamer_tf.envs.steps import Steps, has_any, objects, scalars_of
from dreamer_tf.envs.workers import Crashed, Diverged, Opener, Timeout, Worker, start_worker
from dreamer_tf.errors import UsageError


class EnvironmentPool(Arena):
    """Opens `size` environments, and opens one again after a crash.

    If the first is a `Batch`, it is the only one, and its number of copies is the `size`.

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
        parallel: str = "none",
        timeout: float,
        warn: Callable[[str], None],
        check_stop: Callable[[], None] = lambda: None,
        is_robot: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(role, warn=warn, is_robot=is_robot, **options)
        self._opener, self._parallel = opener, parallel
        self._copies, self._is_waiting = itertools.count(), False
        self._timeout = Timeout(timeout, None if is_robot else check_stop)
        self._workers: dict[int, Worker] = {}  # One that has crashed is absent until its reset.
        with contextlib.ExitStack() as stack:
            stack.callback(self.close)
            observations, actions, self.metadata = self._required(0, self._open([0])[0])
            self.is_batch = NUM_ENVS in self.metadata
            self._loss = (
                "The batch's episodes are dropped" if self.is_batch else "The episode is dropped"
            )
            for item in self._open(() if self.is_batch else range(1, size)).items():
                self._required(*item)
            self._describe(self.metadata.get(NUM_ENVS, size), observations, actions)
            stack.pop_all()

    @property
    def faults(self) -> int:
        return self.lost + self._is_waiting

    def begin(
        self, ids: Sequence[int] | np.ndarray, seed_for: SeedFor, most: int | None = None
    ) -> Steps:
        """Resets these environments, with other seeds if that fails."""
        if self.is_batch:
            return self._begin_batch(np.asarray(ids), seed_for, most)
        wanted, parts = {id: seed_for(id) for id in map(int, ids[:most])}, []
        while wanted:
            self._starts[list(wanted)] = self._clock
            for id, reply in self._open(wanted.keys() - self._workers.keys()).items():
                if isinstance(reply, Crashed):
                    self._note_crash(id, reply)
            replies = self._ask("reset", {i: s for i, s in wanted.items() if i in self._workers})
            if replies := {id: x for id, x in replies.items() if self._has_answered(id, x)}:
                steps = self._first_rows(list(replies), _stacked([x[0] for x in replies.values()]))
                parts.append(steps[~steps.is_lost] if has_any(steps.is_lost) else steps)
            failed = wanted.keys() - {id for part in parts for id in part.id.tolist()}
            wanted = {id: seeds.integer(wanted[id], "again") for id in sorted(failed)}
        return Steps.concatenate(parts)

    def halt(self, seed: int) -> None:
        """Brings every environment to rest by a reset. One that hangs or fails is closed."""
        try:
            if not self._is_waiting:
                for id, reply in self._ask("reset", dict.fromkeys(self._workers, seed)).items():
                    if not self._has_answered(id, reply) and id in self._workers:
                        self._close(id, self._warn)
        finally:
            if self._is_waiting:
                self.close()

    def render(self, id: int) -> np.ndarray:
        return self._required(id, self._ask("render", {id: None})[id])

    def score_goals(self, goals: Goals) -> Scores:
        """Asks the first environment what these goals would have paid."""
        if 0 not in self._workers:
            self._required(0, self._open([0])[0])
        return self._required(0, self._ask("goals", {0: goals})[0])

    def close(self) -> None:
        """Closes every environment. One that fails to is a warning, which hides no other error."""
        with contextlib.ExitStack() as stack:
            for id in list(self._workers):
                stack.callback(self._close, id, self._warn)

    def _advance(self, ids: np.ndarray, actions: np.ndarray, keep: KeepInfo) -> Steps:
        if self.is_batch:
            reply = self._ask("advance", {0: (ids, actions)})[0]
            is_sound = self._has_answered(0, reply)
            return reply if is_sound else Steps.of(ids, {}, is_lost=np.ones(len(ids), bool))
        answers = self._ask("step", dict(zip(ids.tolist(), actions, strict=True)))
        replies, columns = list(answers.values()), {}
        if any(type(reply) is not tuple for reply in replies):
            is_lost = [not self._has_answered(*item) for item in answers.items()]
            replies = [self._blank_reply() if x else replies[row] for row, x in enumerate(is_lost)]
            columns["is_lost"] = np.array(is_lost)
        observations, rewards, terminated, truncated, infos = zip(*replies, strict=True)
        if any(terminated) or any(truncated):
            columns["is_terminal"] = is_terminal = np.array(terminated, bool).reshape(-1)
            columns["is_last"] = is_terminal | np.array(truncated, bool).reshape(-1)
            columns["discount"] = 1.0 - is_terminal
        if any(infos):
            pairs = zip(infos, terminated, strict=True)
            columns["discount"] = np.array([x.get("discount", not end) for x, end in pairs], float)
        if any(infos) or keep is not scalars_of:
            columns["info"] = objects(map(keep, infos))
        reward = np.array(rewards, float)
        return Steps.of(ids, _stacked(observations), action=actions, reward=reward, **columns)

    def _begin_batch(self, ids: np.ndarray, seed_for: SeedFor, most: int | None) -> Steps:
        """A failure ends every episode of a batch, so the next call resets it whole."""
        if 0 in self._workers or self._has_answered(0, self._open([0])[0]):
            seed = seed_for(0) if len(ids) == self.size else None
            reply = self._ask("begin", {0: (ids, seed, most)})[0]
            if self._has_answered(0, reply) and len(reply[0]):
                return self._first_rows(*reply)
        return Steps.of([], {})

    def _blank_reply(self) -> tuple[Any, ...]:
        """Fills the row of an environment that gave no readings. Booleans widen no other's type."""
        seen = {key: np.zeros(x.shape or (), bool) for key, x in self.observation_spaces.items()}
        return seen, 0, False, False, {}

    def _close(self, id: int, warn: Callable[[str], None]) -> None:
        try:
            self._workers.pop(id).close()
        except Exception as error:
            warn(f"The {self._name(id)} did not close: {error}")

    def _open(self, ids: Collection[int]) -> dict[int, Any]:
        for id in ids:
            name = self._name(id)
            self._workers[id] = start_worker(self._opener, name, self._parallel, self._timeout)
        return self._ask("open", {id: next(self._copies) for id in sorted(ids)})

    def _ask(self, request: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
        self._is_waiting = True  # It stays so if no answer comes, however the wait ends.
        for id, argument in arguments.items():
            self._workers[id].send(request, argument)
        replies, refusals = {}, []
        for id in arguments:
            try:
                replies[id] = self._workers[id].receive()
            except UsageError as refusal:  # It is an answer, and so no hang to count.
                refusals.append(refusal)
        self._is_waiting = False
        if refusals:
            raise refusals[0]
        return replies

    def _required(self, id: int, reply: Any) -> Any:
        if isinstance(reply, Crashed):
            raise reply.error(self._name(id))
        return reply

    def _note_crash(self, id: int, crash: Crashed) -> None:
        self.lost += 1
        self._close(id, warn=lambda _: None)
        blame = f"{self._place(id)}, the simulator {crash.event}."
        self.streaks.add(id, blame, f"{self._loss}, and it is opened again.", crash.traceback)

    def _has_answered(self, id: int, reply: Any) -> bool:
        """Whether a reset or a step gave readings. If not, it reports why."""
        if isinstance(reply, Crashed):
            self._note_crash(id, reply)
        elif isinstance(reply, Diverged):
            self.lost += 1
            blame = self._blame(id, f"the physics broke down ({reply.reason})")
            self.streaks.add(id, blame, f"{self._loss}.")
        return not isinstance(reply, Crashed | Diverged)


def _stacked(observations: Sequence[Observation]) -> Observation:
    """Copies observations into a batch, since an environment may reuse its arrays."""
    return {key: np.array([seen[key] for seen in observations]) for key in observations[0]}
