"""Steps several copies of an environment, and checks everything that goes in or comes out."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.batch import NUM_ENVS, Observation
from dreamer_tf.envs.faults.readings import ConstantCheck, FiniteCheck, flaw_in, flawed_rows
from dreamer_tf.envs.faults.streaks import USEFUL_STEPS, FaultStreaks
from dreamer_tf.envs.goals import Goals, Scores
from dreamer_tf.envs.images import is_image
from dreamer_tf.envs.spec import MASK
from dreamer_tf.envs.steps import Info, Steps, has_any, objects, scalars_of
from dreamer_tf.envs.workers import Crashed, Diverged, Opener, Timeout, Worker, start_worker
from dreamer_tf.errors import NumericalFault, UsageError

SeedFor = Callable[[int], int]  # Returns the seed of the episode that this copy begins now.
KeepInfo = Callable[[Info], Info]  # Returns what to keep of an `info`, which may be large.


class EnvironmentPool:
    """Opens `size` copies of an environment, with ids from 0, and reopens one that crashes.

    If `opener` returns a `Batch`, only that is opened, and `size` becomes its number of copies.

    Args:
        role: Such as `training`, for messages. In `evaluation`, an episode goes on after an
            observation that is not finite.
        parallel: `none`, `thread` or `process`.
        timeout: Seconds to wait for an answer before a `SimulatorError`; 0 for no limit.
        check_stop: Called during a wait of more than a second, perhaps from another thread. It
            may end the wait by raising a `RunError`.
        max_faults: How many episodes in a row may have a fault before the run stops.
        checked: Whether observations and rewards must be finite. Actions always must.
        has_rewards: Whether the rewards are used, and so checked.
        first_number: The first copy's number in messages, if other pools have the same role.
        is_robot: If true, no action follows an observation that is not finite, and no stop
            signal interrupts a call, since that call may be the one that brakes.

    Attributes:
        lost: The number of faults that have affected an episode.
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
        max_faults: int = 10,
        checked: bool = True,
        has_rewards: bool = True,
        first_number: int = 0,
        is_robot: bool = False,
    ) -> None:
        self.role, self.lost, self._clock = role, 0, 0
        self._opener, self._parallel, self._warn = opener, parallel, warn
        self._kind, self._first_number = f"{role} environment", first_number
        self._checked, self._has_rewards, self._is_robot = checked, has_rewards, is_robot
        self._check, self._copies, self._is_waiting = self._finite_check(), itertools.count(), False
        self._timeout = Timeout(timeout, None if is_robot else check_stop)
        self._workers: dict[int, Worker] = {}  # One that has crashed is absent until its reset.
        with contextlib.ExitStack() as stack:
            stack.callback(self.close)
            observations, actions, self.metadata = self._required(0, self._open([0])[0])
            self.is_batch = NUM_ENVS in self.metadata
            for item in self._open(() if self.is_batch else range(1, size)).items():
                self._required(*item)
            self.actions = Actions.from_gym(actions)
            stack.pop_all()
        self.size: int = self.metadata.get(NUM_ENVS, size)
        self.observation_spaces: Mapping[str, Any] = dict(observations)
        images = [key for key, space in observations.items() if is_image(space)]
        self.constant_check = ConstantCheck(images, has_rewards=has_rewards)
        self.streaks = FaultStreaks(self.size, max_faults, warn)
        self._starts = np.zeros(self.size, int)  # The value of `_clock` when each episode began.

    @property
    def faults(self) -> int:
        """The number of values that were not finite, physics errors, crashes and hangs."""
        return self.lost + self._is_waiting

    def begin(
        self, ids: Sequence[int] | np.ndarray, seed_for: SeedFor, most: int | None = None
    ) -> Steps:
        """Resets up to `most` of these idle copies, and returns their first rows.

        A reset that fails is tried again with another seed.
        """
        if self.is_batch:
            return self._begin_batch(np.asarray(ids), seed_for, most)
        wanted, parts = {id: seed_for(id) for id in map(int, ids[:most])}, []
        while wanted:
            self._starts[list(wanted)] = self._clock
            for id, reply in self._open(wanted.keys() - self._workers.keys()).items():
                self._has_answered(id, reply)
            replies = self._ask("reset", {i: s for i, s in wanted.items() if i in self._workers})
            if replies := {id: x for id, x in replies.items() if self._has_answered(id, x)}:
                steps = self._first_rows(list(replies), _stacked([x[0] for x in replies.values()]))
                parts.append(steps[~steps.is_lost] if has_any(steps.is_lost) else steps)
            failed = wanted.keys() - {id for part in parts for id in part.id.tolist()}
            wanted = {id: seeds.integer(wanted[id], "again") for id in sorted(failed)}
        return Steps.concatenate(parts)

    def step(self, ids: Any, actions: np.ndarray, keep: KeepInfo = scalars_of) -> Steps:
        """Steps the copies `ids`, which must be in ascending order, with actions `[N, A]`.

        A copy must `begin` again after a row that is last or lost.

        Raises:
            NumericalFault: An action is not finite. Then no copy is stepped.
            Unrecoverable: Too many episodes in a row have had a fault.
            SimulatorError: The last of those faults was a crash, or a copy does not answer.
        """
        ids = np.asarray(ids)
        for row in flawed_rows([actions]):
            flaw = flaw_in({"the action": actions[row]})
            raise NumericalFault(f"{self._place(ids[row])}, {flaw}.")
        self._clock += 1
        if len(ids) < self.size:  # The others' episodes get no longer.
            self._starts += np.bincount(ids, minlength=self.size) == 0
        steps = self._judged(self._advance(ids, actions, keep))
        if has_any(steps.is_last):
            self.streaks.end(ids[steps.is_last & ~steps.is_flawed])
        return steps

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Treats faults as in an evaluation, while the training copies are used for one."""
        before, self.role = (self.role, self._check), "evaluation"
        self._check = self._finite_check()
        try:
            yield
        finally:
            self.role, self._check = before

    def halt(self, seed: int) -> None:
        """Stops every copy with a reset. One that hangs or fails is closed."""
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
        """Returns the first copy's rewards for these goals."""
        if 0 not in self._workers:
            self._required(0, self._open([0])[0])
        return self._required(0, self._ask("goals", {0: goals})[0])

    def close(self) -> None:
        """Closes every copy. A failure is only a warning, so that it hides no other error."""
        with contextlib.ExitStack() as stack:
            for id in list(self._workers):
                stack.callback(self._close, id, self._warn)

    def _advance(self, ids: np.ndarray, actions: np.ndarray, keep: KeepInfo) -> Steps:
        if self.is_batch:
            reply = self._ask("advance", {0: (ids, actions)})[0]
            has_stepped = self._has_answered(0, reply)
            return reply if has_stepped else Steps.of(ids, {}, is_lost=np.ones(len(ids), bool))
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
        """Begins episodes in a batch. After a failure, the whole batch is reset."""
        if 0 in self._workers or self._has_answered(0, self._open([0])[0]):
            seed = seed_for(0) if len(ids) == self.size else None
            reply = self._ask("begin", {0: (ids, seed, most)})[0]
            if self._has_answered(0, reply) and len(reply[0]):
                return self._first_rows(*reply)
        return Steps.of([], {})

    def _first_rows(self, ids: Any, observation: Observation) -> Steps:
        self._starts[ids] = self._clock
        action = np.zeros((len(ids), self.actions.size), np.float32)
        is_first = np.ones(len(ids), bool)
        return self._judged(Steps.of(ids, observation, action=action, is_first=is_first))

    def _finite_check(self) -> FiniteCheck:
        return FiniteCheck(self.role == "evaluation", not self._is_robot, self._has_rewards)

    def _judged(self, steps: Steps) -> Steps:
        """Checks masks and values, reports any faults, and marks the rows that they affect."""
        if has_any(steps.is_lost):  # Such rows hold no values.
            parts = steps[steps.is_lost], self._judged(steps[~steps.is_lost])
            return (steps := Steps.concatenate(parts))[np.argsort(steps.id)]
        if MASK in steps.observation:
            self._require_choice(steps)
        if not self._checked:
            return steps
        self.constant_check.look(steps)
        steps, faults = self._check(steps)
        for fault in faults:
            id = steps.id[fault.row]
            self.lost += 1
            if fault.outcome == "mended":
                self.streaks.tell(self._blame(id, fault.flaw), fault.consequence)
                continue
            if self._clock - self._starts[id] > USEFUL_STEPS:
                self.streaks.end(id)
            self.streaks.add(id, self._blame(id, fault.flaw), fault.consequence)
        return steps

    def _require_choice(self, steps: Steps) -> None:
        """Refuses a mask that leaves a branch no action, unless the episode is over."""
        for branch in self.actions.branches(steps.observation[MASK]):
            if has_any(is_stuck := ~(branch.any(axis=1) | steps.is_last)):
                raise UsageError(
                    f"{self._place(steps.id[is_stuck][0])}, the action mask allows no action. "
                    "Allow one, such as waiting, or end the episode there."
                )

    def _blank_reply(self) -> tuple[Any, ...]:
        """Returns a filler for a failed step. It has booleans, which widen no other row's type."""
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

    def _has_answered(self, id: int, reply: Any) -> bool:
        """Returns whether a call succeeded, and reports the fault if it did not."""
        if not isinstance(reply, Crashed | Diverged):
            return True
        self.lost += 1
        loss = "The batch's episodes are dropped" if self.is_batch else "The episode is dropped"
        if isinstance(reply, Crashed):
            self._close(id, warn=lambda _: None)
            blame = f"{self._place(id)}, the simulator {reply.event}."
            self.streaks.add(id, blame, f"{loss}, and it is opened again.", reply.traceback)
        else:
            blame = self._blame(id, f"the physics broke down ({reply.reason})")
            self.streaks.add(id, blame, f"{loss}.")
        return False

    def _blame(self, id: int, flaw: str) -> str:
        return f"{self._place(id)}, {flaw}. The fault is the simulator's, not the agent's."

    def _name(self, id: int) -> str:
        return f"{self._kind} {self._first_number + id}"

    def _place(self, id: int) -> str:
        return f"In the {self._name(id)}, at step {self._clock - self._starts[id]} of an episode"


def _stacked(observations: Sequence[Observation]) -> Observation:
    """Copies observations into a batch, since an environment may reuse its arrays."""
    return {key: np.array([seen[key] for seen in observations]) for key in observations[0]}
