"""PPO's schedule: collect a rollout, learn from it for some epochs, and forget it."""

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
from dreamer_tf.runs.every import Every
from dreamer_tf.runs.metrics import Means


class PPOTrainer(AgentTrainer):
    """Stores no episode. A resumed run begins new episodes, and a new rollout."""

    config: PPOConfig

    @property
    def end(self) -> int:
        return self.config.steps

    @property
    def is_done(self) -> bool:
        is_over = self.step >= self.end or self.config.is_reached_by(self._last_score)
        return is_over and self.evaluated == [self.step, self.learner.updates]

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
        """Also gives up the rollout and its episodes, since their policy is at fault."""
        self._collector.abandon()
        self._rollout.clear()
        super().recover(refused)

    def _open_replay(self) -> Rollout:
        config, agent = self.config, self.method.agent
        assert isinstance(agent, PPO)
        self._rollout, self._returns = Rollout(config, agent, self.bounds), Means()
        self._evaluations, self._log_lines = Every(config.eval_every), Every(config.log_every)
        self.parts |= {"evaluations": self._evaluations, "log_lines": self._log_lines}
        self.parts["returns"], self._counted["unlogged"] = self._returns, 0
        return self._rollout

    def _begin(self) -> None:
        config, pool, self.is_new = self.config, self.envs.training, False
        assert pool
        self.guard.start()
        self.console.say(f"Simulating agent for {max(0, config.steps - self.step)} steps.")
        self._introduce()
        self.console.start_progress(self.step, config.steps)
        self._rollout.clear()
        self._policy = self._runner(self.method.training_policy, pool)
        # The count tells apart the calls in which every copy of a vector only resets itself.
        self._collector = self._collector_of(
            pool,
            self._act,
            config.seed,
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
        rows, policy, state = np.zeros(self.config.envs, int), self._policy, self._policy.state
        rows[steps.id] = np.arange(len(steps))
        seen = self.bounds.apply({name: x[rows] for name, x in steps.observation.items()})
        try:
            values = policy(seen, np.zeros(len(rows), bool), seeds.key(0, "value"))[:, -1]
        except Refused as refused:
            return self.recover(refused)
        policy.state = state  # It has only looked.
        self._rollout.add_steps(steps, values)

    def _note(self, episode: Trajectory) -> None:
        """Adds an episode to the next log line. There are too many for each to have its own."""
        self._counted["episodes"] += 1
        if not episode.has_score:
            kind = "cut" if episode.is_cut else "train"
            return self._report.episode(kind, episode, {}, self.step, self._counted["episodes"])
        info = episode.info
        self._returns.add(episode_metrics("train", episode, info))
        self._counted["unlogged"] += 1
        self._callbacks.tell(events.Episode(self.step, episode.score, episode.length, info))

    def _learn(self) -> Work[None]:
        config, rollbacks = self.config, self.guard.rollbacks
        transitions = self._rollout.finish(f"the rollout that ends at step {self.step}")
        for activity in self._run_updates(
            config.epochs * math.ceil(transitions / config.batch_size)
        ):
            if self.guard.rollbacks > rollbacks:  # The rest is not of the policy that is back.
                return
            yield activity

    def _log(self, batch: Batch | None) -> None:
        if count := self._counted["unlogged"]:
            self._counted["unlogged"], total = 0, self._counted["episodes"]
            self._report.mean_of_episodes(self._returns.take(), count, self.step, total)
        super()._log(batch)

    def _note_evaluation(self) -> None:
        self._evaluations.take(self.step)

    def _count_updates(self, count: int) -> None:
        """Does nothing, since none stay due."""

    def _updates_left(self) -> int:
        config = self.config
        return config.epochs * (self.end - self.step) // (config.action_repeat * config.batch_size)
