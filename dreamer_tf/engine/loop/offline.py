"""The offline schedule, which trains on a dataset alone and counts updates as its steps."""

import statistics
from collections.abc import Collection, Mapping
from typing import Any

from dreamer_tf import seeds
from dreamer_tf.engine.driver import Work
from dreamer_tf.engine.loop.method import Replay
from dreamer_tf.engine.loop.trainer import AgentTrainer
from dreamer_tf.engine.updates import Batches

_HELD_OUT_BATCHES = 4


class OfflineTrainer(AgentTrainer):
    """Learns from a dataset alone. A simulator, if there is one, only evaluates."""

    @property
    def is_done(self) -> bool:
        return self._is_over and not self._wants_evaluation

    @property
    def end(self) -> int:
        return self.config.updates or 0

    def collect(self) -> None:
        """Does nothing, since an offline run collects no steps."""

    def due(self) -> Work[None]:
        """Evaluates, or else updates up to the next log line or evaluation."""
        config = self.config
        if self._wants_evaluation:
            if self.envs.evaluation and config.evaluation_episodes:
                self.console.say("Start evaluation.")
            yield from self._evaluate(self.step, 0)
        elif not self._is_over:
            gaps = (every - self.step % every for every in (config.log_every, config.eval_every))
            batch = yield from self._run_updates(min(self.end - self.step, *gaps))
            if self._is_over or self.step % config.log_every == 0:
                self.means.add(self._held_out_losses())
                self._log(batch)

    def state(self) -> dict[str, Any]:
        """Returns the checkpoint. Its `step` counts environment steps, for a later online run."""
        return super().state() | {"step": self._carried["step"], "offline_updates": self.step}

    def restore(self, state: Mapping[str, Any], fresh: Collection[str] = ()) -> None:
        super().restore(state, fresh)
        self.step = state["offline_updates"] or 0

    @property
    def _wants_evaluation(self) -> bool:
        is_due = self._is_over or (self.step > 0 and self.step % self.config.eval_every == 0)
        return is_due and self.evaluated != [self.step, self.learner.updates]

    def _open_replay(self) -> Batches:
        assert self.dataset
        learnt, held_out = self.dataset.split()
        share, self._held_out_count = held_out.rows / self.dataset.rows, len(held_out.entries)
        self._fit_bounds_to(learnt)
        self._data = self.budget.cache_of(learnt, 1 - share)
        replay = self.method.recorded(self._data, self._score_goals)
        self.parts |= {"dataset": self._data, "dataset_replay": replay}
        self._held_out: Replay | None = None
        if held_out.entries:
            cache = self.budget.cache_of(held_out, share)
            self._held_out = self.method.recorded(cache, self._score_goals, is_held_out=True)
        return replay

    def _begin(self) -> None:
        if self._carried["offline_updates"] is None and not self._is_introduced:
            self.step = 0  # The original's checkpoint brings its count of environment steps.
        count, left = self._held_out_count, max(0, self._updates_left())
        held_out = f"{count or 'no'} episode{'s' * (count != 1)} held out"
        self._start_learning(self._data, f"Training offline for {left} updates, with {held_out}.")

    def _held_out_losses(self) -> dict[str, float]:
        """Returns the mean losses on held-out episodes, with the same batches and noise always."""
        if not (self._held_out and self.config.log_scalars):
            return {}
        results, seed = [], self.config.seed
        for number in range(_HELD_OUT_BATCHES):
            rng = seeds.generator(seed, "held out", number)
            key = seeds.key(seed, "held out", number)
            for _ in range(1 + self.method.held_out_warm_ups):
                metrics = self.learner.metrics_on(self._flagged(self._held_out.sample(rng), 0), key)
                self._held_out.refresh(metrics)
            results.append(metrics)
        names = (name for name in results[0] if name.endswith("_loss"))
        return {f"held_out/{k}": statistics.fmean(each[k] for each in results) for k in names}

    def _count_updates(self, count: int) -> None:
        self.step += count

    def _updates_left(self) -> int:
        return self.end - self.step
