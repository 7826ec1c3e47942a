"""PPO's rollout buffer, which turns steps into advantages and batches."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dreamer_tf.agents.frames import stacked
from dreamer_tf.agents.ppo.agent import OBSERVATION, PPO
from dreamer_tf.agents.ppo.config import PPOConfig
from dreamer_tf.agents.ppo.losses import lambda_returns
from dreamer_tf.engine.updates import Batch
from dreamer_tf.envs.steps import Steps
from dreamer_tf.replay.bounds import REWARD, OutlierBounds
from dreamer_tf.replay.episode_files import Episode


class Rollout:
    """Tables `[T, N]`, with a row for each call of the policy and a column for each environment.

    Attributes:
        length: The number of filled rows.
        is_real: Marks the transitions. There is none where a step was lost, or where a vector
            environment spent its step on a reset, as Gymnasium's do by default.
    """

    def __init__(self, config: PPOConfig, agent: PPO, bounds: OutlierBounds) -> None:
        self._config, self._agent, self._bounds = config, agent, bounds
        shape, self.length = (config.rollout_length, config.envs), 0
        self._observations: Episode = {}
        # The action, its log-probability and the value. One extra row holds the last value.
        self._decisions = np.zeros((shape[0] + 1, shape[1], agent.actions.size + 2), np.float32)
        self.is_real, self._is_last = np.zeros((2, *shape), bool)
        self._rewards, self._discounts, self._final_values = np.zeros((3, *shape))
        self._returns = np.zeros(config.envs)  # Discounted sums, from each episode's start.
        self._batches: Iterator[np.ndarray] = iter(())

    @property
    def is_full(self) -> bool:
        return self.length == len(self.is_real)

    def clear(self) -> None:
        """Forgets all rows. Every environment must begin a new episode."""
        self.length, self._returns[:] = 0, 0

    def add_decisions(
        self, observation: Mapping[str, np.ndarray], is_first: np.ndarray, decisions: np.ndarray
    ) -> None:
        """Begins a row with what the training policy saw and gave, for all environments."""
        frames = self._agent.frames
        for name in self._agent.fields.names:
            rows = observation[name]
            if name in frames.shapes:
                earlier = stacked([rows] * (frames.count - 1))
                if name in self._observations:  # Row -1 is the end of the previous rollout.
                    kept = self._observations[name][self.length - 1, ..., rows.shape[-1] :]
                    earlier = np.where(is_first[:, None, None, None], earlier, kept)
                rows = stacked([earlier, rows])
            if name not in self._observations:
                self._observations[name] = np.zeros((len(self.is_real), *rows.shape), rows.dtype)
            self._observations[name][self.length] = rows
        self._decisions[self.length], self.is_real[self.length] = decisions, False
        self.length += 1

    def add_steps(self, steps: Steps, values: np.ndarray | None) -> None:
        """Completes the row with the results of those actions.

        Args:
            values: The values of the new observations, for all environments. They are needed where
                a time limit has ended an episode, and in the rollout's last row.
        """
        place = self.length - 1, steps.id
        self.is_real[place], self._is_last[place] = True, steps.is_last
        self._rewards[place] = steps.reward
        self._discounts[place] = steps.discount * ~steps.is_terminal
        if values is not None:
            self._final_values[self.length - 1] = self._decisions[self.length, :, -1] = values

    def drop_episode(self, id: int) -> None:
        """Removes the transitions of the unfinished episode of environment `id`."""
        ends = np.flatnonzero((self._is_last & self.is_real)[: self.length, id])
        self.is_real[ends.max(initial=-1) + 1 :, id], self._returns[id] = False, 0

    def finish(self, source: str) -> int:
        """Turns the rows into transitions to `sample`, empties the tables, and returns the count.

        It first updates the outlier bounds and the agent's normalisers with the new rows.
        """
        length, self.length = self.length, 0
        is_real, decisions = self.is_real[:length], self._decisions[: length + 1]
        if not is_real.any():
            return 0
        fields, rewards = self._agent.fields, np.where(is_real, self._rewards[:length], 0)
        seen = {name: rows[:length][is_real] for name, rows in self._observations.items()}
        numbers = {k: seen[k] for k, each in fields.others.items() if each.kind == "numbers"}
        self._bounds.add(numbers | {REWARD: rewards[is_real]}, source)
        seen = self._bounds.apply(seen)
        rewards = self._scaled(self._bounds.bounded(REWARD, rewards))
        if normalizer := self._agent.normalizer:
            normalizer.absorb(np.hstack([x.features(seen[k]) for k, x in fields.others.items()]))

        # An episode's last reward gains the value of what would have followed. A place with no
        # transition returns its own value, so that the one before it bootstraps from there.
        values, gammas = decisions[..., -1], self._config.discount * self._discounts[:length]
        is_last = self._is_last[:length]
        gains = np.where(is_last, rewards + gammas * self._final_values[:length], rewards)
        gains, gammas = np.where(is_real, gains, values[:-1]), gammas * (is_real & ~is_last)
        returns = lambda_returns(gains, values, gammas, self._config.gae_lambda)[is_real]
        advantages, decisions = returns - values[:-1][is_real], decisions[:-1][is_real]
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        columns = {"reward": rewards[is_real], "return": returns, "advantage": advantages}
        columns |= {"action": decisions[:, :-2], "log_prob": decisions[:, -2]}
        self._transitions = {OBSERVATION + name: rows for name, rows in seen.items()}
        self._transitions |= {name: rows.astype(np.float32) for name, rows in columns.items()}
        self._batches = iter(())
        return len(returns)

    def sample(self, rng: np.random.Generator) -> Batch:
        """Returns an epoch's next batch. The last one is padded with the epoch's first rows."""
        if (rows := next(self._batches, None)) is None:
            count, size = len(self._transitions["reward"]), self._config.batch_size
            self._batches = iter(np.resize(rng.permutation(count), (-(-count // size), size)))
            rows = next(self._batches)
        return {name: column.take(rows, 0) for name, column in self._transitions.items()}

    def rotate(self, sampled_rows: int) -> None:
        """Does nothing, since all rows are in memory."""

    def refresh(self, results: Mapping[str, Any]) -> None:
        """Does nothing, since no row depends on an update."""

    def _scaled(self, rewards: np.ndarray) -> np.ndarray:
        """Divides rewards `[T, N]` by the root mean square of all discounted returns so far.

        Their deviation alone can be next to 0, and a clip on the result would hide a rare penalty.
        """
        returns, discount = np.zeros_like(rewards), self._config.discount
        goes_on = self.is_real & ~self._is_last
        for row, reward in enumerate(rewards):
            returns[row] = discount * self._returns + reward
            self._returns = returns[row] * goes_on[row]
        scale = self._agent.return_scale
        scale.absorb(returns[self.is_real[: len(rewards)], None])
        return rewards / np.hypot(scale.mean.numpy(), 1 / scale.scale.numpy())
