"""PPO's schedule: collect a rollout, learn from it for some epochs, and discard it."""

import math
from collections.abc import Mapping

import numpy as np

from dreamer_tf import events, seeds
from dreamer_tf.agents.ppo.agent import PPO
from dreamer_tf.agents.ppo.config import PPOConfig
from dreamer_tf.agents.ppo.rollout import Rollout
from dreamer_tf.engine.driver import Work
from dreamer_tf.engine.loop.report import episode_metrics
from dreamer_tf.engine.loop.trainer import AgentTrainer
from dreamer_tf.engine.updates import Batch
from dreamer_tf.envs.steps import Steps, Trajectory, has_any
from dreamer_tf.guard.update.program import Refused
from dreamer_tf.runs.metrics import Means


class PPOTrainer(AgentTrainer):
    """Trains PPO. It stores no episodes, so a resumed run begins new ones, and a new rollout."""

    config: PPOConfig

    @property
    def is_done(self) -> bool:
        return self._is_over and self.evaluated == [self.step, self.learner.updates]

    def collect(self) -> None:
        collector, rollout = self._collector, self._rollout
        if steps := collector.step():
            self.step += len(steps) * self.config.action_repeat
            self._add(steps)
        for id in collector.voided:
            rollout.drop_episode(id)
        for episode in collector.ended:
            self._note(episode)

    def due(self) -> Work[None]:
        """Learns from a rollout that is complete. A run ends with an evaluation and a save."""
        is_last = self.step >= self.end
        if self.is_done or not (is_last or self._rollout.is_full):
            return
        yield from self._learn()
        is_evaluated = is_last or self._evaluations.is_due(self.step)
        may_end = is_last or (is_evaluated and self.config.stop_at_return is not None)
        if self._log_lines.take(self.step) or may_end:
            self._log(batch=None)
        if is_evaluated:
            yield from self._evaluate(self.step, self._counted["episodes"])

    def recover(self, refused: Refused) -> None:
        """Also drops the rollout and its episodes, since their policy is at fault."""
        self._collector.abandon()
        self._rollout.clear()
        super().recover(refused)

    def _open_replay(self) -> Rollout:
        agent = self.method.agent
        assert isinstance(agent, PPO)
        self._rollout, self._returns = Rollout(self.config, agent, self.bounds), Means()
        self.parts |= {"evaluations": self._evaluations, "log_lines": self._log_lines}
        self.parts["returns"] = self._returns
        return self._rollout

    def _begin(self) -> None:
        self._start_learning(None)
        self._rollout.clear()
        self._policy = self._runner(self.method.training_policy, self._pool)
        # The count tells apart the calls in which every copy of a vector only resets itself.
        self._collector = self._collector_of(
            self._pool,
            self._act,
            self.config.seed,
            lambda its: (self.step, its.count),
            is_bounded=False,
            keeps_rows=False,
        )

    def _act(
        self, observation: Mapping[str, np.ndarray], is_first: np.ndarray, key: np.ndarray
    ) -> np.ndarray:
        decisions = self._policy(self.bounds.apply(observation), is_first, key)
        self._rollout.add_decisions(observation, is_first, decisions)
        return decisions[:, :-2].clip(-1, 1)

    def _add(self, steps: Steps) -> None:
        """Adds the steps to the rollout, with the values that returns must bootstrap from."""
        is_over = self._rollout.is_full or self.step >= self.end
        if not (is_over or has_any(steps.is_last & ~steps.is_terminal)):
            return self._rollout.add_steps(steps, None)
        (seen, is_first), state = self._collector.for_all_copies(steps), self._policy.state
        try:
            values = self._policy(self.bounds.apply(seen), is_first, seeds.key(0, "value"))[:, -1]
        except Refused as refused:
            return self.recover(refused)
        self._policy.state = state  # The policy will see these observations again when it acts.
        self._rollout.add_steps(steps, values)

    def _note(self, episode: Trajectory) -> None:
        """Adds an episode to the next log line. There are too many for each to have its own."""
        self._counted["episodes"] += 1
        if not episode.has_score:
            kind = "cut" if episode.is_cut else "train"
            return self._logger.episode(kind, episode, {}, self.step, self._counted["episodes"])
        info = episode.info
        self._returns.add(episode_metrics("train", episode, info))
        self._callbacks.tell(events.Episode(self.step, episode.score, episode.length, info))

    def _learn(self) -> Work[None]:
        config, rollbacks = self.config, self.guard.rollbacks
        transitions = self._rollout.finish(f"the rollout that ends at step {self.step}")
        count = config.epochs * math.ceil(transitions / config.batch_size)
        for activity in self._run_updates(count):
            if self.guard.rollbacks > rollbacks:  # The restored policy did not collect this data.
                return
            yield activity

    def _log(self, batch: Batch | None) -> None:
        if count := self._returns.count("train/length"):
            total = self._counted["episodes"]
            self._logger.mean_of_episodes(self._returns.take(), count, self.step, total)
        super()._log(batch)

    def _updates_left(self) -> int:
        config = self.config
        return config.epochs * (self.end - self.step) // (config.action_repeat * config.batch_size)
