"""What a run of MAX reports: the original's console lines and metrics."""

import statistics
import time
from collections.abc import Mapping

from dreamer_tf.runs.board import Board
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.runs.metrics import MetricsFile
from softlearning_tf.exploration.config import MaxConfig
from softlearning_tf.exploration.planner import Plan

_LARGE_SHARE = 0.5


class MaxLogger:
    """Writes the console lines, `metrics.jsonl` and the TensorBoard events of a run."""

    def __init__(self, config: MaxConfig, folder: RunFolder, console: Console) -> None:
        self._config, self._console, self.warn = config, console, console.warn
        self._file, self._board = MetricsFile(folder.metrics), Board(folder.path)
        self.folder, self._explained = folder, set[str]()

    def say(self, function: str, message: str, verbosity: int = 0) -> None:
        if verbosity <= self._config.verbosity:
            level = "DEBUG" if verbosity else "INFO"
            self._console.say(f"{time.strftime('%H:%M:%S')} | {level} | {function} | {message}")

    def metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self._file.write(step, metrics)
        self._board.scalars(step, "", metrics)

    def exploring_plan(self, step: int, number: int, plan: Plan) -> None:
        """Logs a plan's returns. TensorBoard shows its improvement against the plan's `number`."""
        if not plan.returns:
            return
        self.metrics(step, {"explore_ended_early": plan.ended_early})
        self.explain(step, "exploring", plan)
        if len(plan.returns) < 3:
            return
        returns = [value / self._config.policy_explore_horizon for value in plan.returns]
        last = max(returns) if self._config.use_best_policy else returns[-1]
        earlier = {"first": returns[0], "second": returns[1], "median": statistics.median(returns)}
        levels = earlier | {"last": last, "max": max(returns), "min": min(returns)}
        metrics = {f"policy_improvement_{name}_return": value for name, value in levels.items()}
        metrics |= {f"policy_improvement_{k}_last_delta": last - v for k, v in earlier.items()}
        self._file.write(step, {"plan": number, **metrics})
        self._board.scalars(number, "", metrics)

    def explain(self, step: int, purpose: str, plan: Plan) -> None:
        """Warns, once for each purpose, if most of a plan's rollouts were cut."""
        if plan.ended_early > _LARGE_SHARE and purpose not in self._explained:
            self._explained.add(purpose)
            self._console.warn(
                f"At step {step}, {plan.ended_early:.0%} of the imagined rollouts for {purpose} "
                f"went over {self._config.imagination_bound:g} standard deviations beyond the data "
                "(imagination_bound), and were ended. The agent exploits errors of the ensemble, "
                "so this policy may do poorly. More data helps: wait, or raise n_warm_up_steps. "
                "The metrics *_ended_early log the share."
            )

    def close(self) -> None:
        self._board.close()
