"""`sweep --search`: Optuna proposes settings and stops poor ones, and each is a job of the sweep.

The study is rebuilt from the trials' files whenever it is asked. So jobs share nothing but the
folder, and a search resumes as its runs do.
"""

import dataclasses
import functools
import glob
import json
import math
import re
import shlex
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import pydantic
import yaml

from dreamer_tf import seeds
from dreamer_tf.engine.loop import agents, command
from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.envs.config import NO_TASK
from dreamer_tf.errors import NumericalFault, RunError, UsageError, require_extra
from dreamer_tf.runs import storage, sweeps
from dreamer_tf.runs.migrations import SEARCH_TRIAL
from dreamer_tf.runs.plots.curves import Curve, binned
from dreamer_tf.runs.plots.logs import UNSCORED, Log, number
from dreamer_tf.sweep.config import SweepConfig, assignments, listed
from dreamer_tf.sweep.trials import INCIDENTAL, Trial, require_free, trials_of, with_presets

_FORM = "'KEY=loguniform(A,B)', 'KEY=uniform(A,B)' or 'KEY=[A,B]'"
_AT_RANDOM, _BEFORE_PRUNING = 5, 3  # Trials.
_MOST_PROPOSALS = 100
_NOT_IN_A_PRESET = ("seed", "logdir", "track", "allow_code")


class Range(NamedTuple):
    """What a search may try for a flag: a `choice` of `values`, or `(log)uniform` between two."""

    kind: str
    values: list[Any]

    def distribution(self) -> Any:
        """Returns Optuna's distribution. A choice, of any type, is drawn by its index."""
        from optuna import distributions

        if self.kind == "choice":
            return distributions.CategoricalDistribution(range(len(self.values)))
        is_whole = isinstance(self.values[0], int)
        kind = distributions.IntDistribution if is_whole else distributions.FloatDistribution
        return kind(self.values[0], self.values[1], log=self.kind == "loguniform")

    def value_of(self, drawn: Any) -> Any:
        """Returns the flag's value for a draw, with four digits, which keep a preset readable."""
        if self.kind == "choice":
            return self.values[drawn]
        low, high = self.values
        return drawn if isinstance(drawn, int) else min(max(float(f"{drawn:.4g}"), low), high)


def _range_of(key: str, text: str, settings: type[LoopConfig]) -> Range:
    """Reads one `--search`. A flag that takes whole numbers gets whole numbers."""
    if text.startswith("["):
        return Range("choice", listed("search", key, text))
    found = re.fullmatch(r"((?:log)?uniform)\s*\(([^,]*),([^,]*)\)", text)
    if not found:
        raise UsageError(f"--search {key} cannot be {text!r}: it should be written {_FORM}.")
    kind, low, high = found[1], number(found[2]), number(found[3])
    if not (0 if kind == "loguniform" else -math.inf) < low < high:
        first = "above 0 and " * (kind == "loguniform")
        raise UsageError(f"--search {key} needs two numbers, the first {first}below the second.")
    annotation: Any = settings.model_fields[key].annotation
    if '"integer"' not in json.dumps(pydantic.TypeAdapter(annotation).json_schema()):
        return Range(kind, [low, high])
    if not (low.is_integer() and high.is_integer()):
        raise UsageError(f"--search {key} needs whole numbers, as that flag does.")
    return Range(kind, [int(low), int(high)])


class Pruned(RunError):
    """A run has fallen behind those of the finished trials."""


class Record(pydantic.BaseModel):
    """One trial's file.

    Attributes:
        drawn: What Optuna proposed, for each of `space`.
        goal: The other settings, which must match for two trials' scores to be comparable.
        curves: For each task and seed, the mean return by the number of the evaluation.
    """

    space: dict[str, Range]
    goal: dict[str, Any]
    drawn: dict[str, int | float]
    outcome: Literal["running", "finished", "pruned", "failed"] = "running"
    cause: str | None = None
    curves: dict[str, dict[int, float]] = {}

    @property
    def settings(self) -> dict[str, Any]:
        """The flags' values for what Optuna has drawn."""
        return {key: self.space[key].value_of(value) for key, value in self.drawn.items()}

    def __str__(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.settings.items())

    @property
    def score(self) -> float:
        """The mean over its runs of the last quarter of their evaluations."""
        runs = (list(curve.values()) for curve in self.curves.values())
        return statistics.fmean(statistics.fmean(run[-math.ceil(len(run) / 4) :]) for run in runs)


@dataclasses.dataclass(frozen=True)
class Search:
    """A search in `root`. `chosen` are the flags of every trial, with their presets applied."""

    root: Path
    chosen: dict[str, Any]
    options: SweepConfig
    space: dict[str, Range]

    @classmethod
    def checked(cls, root: Path, given: Mapping[str, Any], options: SweepConfig) -> Self:
        """Builds a search, after checking the flags and both ends of each range."""
        require_extra("--search", "search", "optuna")
        chosen = with_presets(given, f"{glob.escape(options.method or 'trial')}_[0-9][0-9][0-9]")
        texts = dict(assignments("search", options.search, _FORM))
        require_free("search", texts, given, [agent := agents.named_in(chosen)])
        space = {
            key: _range_of(key, texts[key], agents.settings_of(agent)) for key in sorted(texts)
        }
        search = cls(root, chosen, options, space)
        for key, (_, values) in search.space.items():
            for value in values:
                _require_scores(command.resumed_config({}, chosen | {key: value}), options)
        search._runs("unused", {})
        goal, now = search._goal(), command.resumed_config({}, chosen).stored()
        now |= goal
        for index, record in search._records().items():
            changed = [
                key
                for key in record.goal | goal
                if key not in search.space and (key, now.get(key)) not in record.goal.items()
            ]
            if changed or record.space != search.space:
                raise UsageError(
                    f"{search._path(index)} was started with another --{[*changed, 'search'][0]}. "
                    "For another search, give another --logdir or --method."
                )
        return search

    def jobs(self) -> dict[str, sweeps.Job]:
        ended = {index for index, record in self._records().items() if record.outcome != "running"}
        left = (index for index in range(self.options.trials or 0) if index not in ended)
        return {self._name(index): functools.partial(self._run, index) for index in left}

    def conclude(self, say: Callable[[str], None]) -> str | None:
        """Lists the trials, and writes the best one's settings as a preset; or returns why not."""
        records = self._records()
        for index, record in records.items():
            result = record.outcome.replace("running", "unfinished")
            result = f"return {record.score:.4g}" if result == "finished" else result
            say(f"{self._name(index)}: {record}: {result}.")
        finished = {index: each for index, each in records.items() if each.outcome == "finished"}
        if not finished:
            causes = (f" The first: {each.cause}" for each in records.values() if each.cause)
            return f"No trial has finished.{next(causes, '')}"
        index, tasks = max(finished, key=lambda i: finished[i].score), self.options.tasks or ()
        values = self.chosen | finished[index].settings | ({"task": tasks[0]} if tasks else {})
        preset = {key: value for key, value in values.items() if key not in _NOT_IN_A_PRESET}
        path = self.root / "_".join(filter(None, (self.options.method, "best.yaml")))
        with storage.atomic(path) as file:
            head = f"# {self._name(index)}, with a return of {finished[index].score:.4g}.\n"
            file.write((head + yaml.safe_dump(preset, sort_keys=False)).encode())
        say(f"The best is {self._name(index)}. Its settings: --configs {shlex.quote(str(path))}")
        return None

    def _goal(self) -> dict[str, Any]:
        """Returns the flags as JSON values, without those of the machine and the logs."""
        config = command.resumed_config({}, self.chosen)
        scored = {"steps", "updates", "eval_every", "stop_at_return"}
        free = set(config.tagged(*INCIDENTAL)) - scored | self.space.keys()
        kept = self.chosen.keys() - free
        named = {key: value for key, value in config.stored().items() if key in kept}
        return named | self.options.model_dump(mode="json", include={"tasks", "seeds"})

    def _name(self, index: int) -> str:
        return f"{self.options.method or 'trial'}_{index:03}"

    def _path(self, index: int) -> Path:
        return self.root / "search" / f"{self._name(index)}.json"

    def _records(self) -> dict[int, Record]:
        records = {}
        for path in sorted(self._path(0).parent.glob("*.json")):
            digits = path.stem.rpartition("_")[2]
            if digits.isdecimal() and path == self._path(index := int(digits)):
                try:
                    records[index] = storage.read_json(path, SEARCH_TRIAL, Record.model_validate)
                except storage.DamagedFile:
                    raise UsageError(
                        f"{path} is damaged. Remove it, and that trial's runs."
                    ) from None
        return records

    def _save(self, index: int, record: Record) -> None:
        self._path(index).parent.mkdir(exist_ok=True)
        content = record.model_dump(mode="json")
        storage.write_json(self._path(index), SEARCH_TRIAL, content, indent=1)

    def _runs(self, name: str, settings: Mapping[str, Any]) -> dict[str, Trial]:
        """Returns a trial's runs by task and seed, without remedies, which alter the settings."""
        flags = {"remedies": False} | self.chosen | dict(settings)
        trials = trials_of(self.root, {name: flags}, self.options).values()
        return {f"{trial.config.task} {trial.config.seed}": trial for trial in trials}

    def _run(self, index: int, link: sweeps.Link) -> None:
        if not (record := self._records().get(index)):
            if not (record := self._proposed(index)):
                return link.report("Optuna found no valid setting that has not been tried.")
            self._save(index, record)
        link.report(f"Trying {record}")
        try:
            for name, trial in self._runs(self._name(index), record.settings).items():
                try:
                    if not trial.is_finished:
                        trial(self._pruning(name, trial, link))
                finally:
                    record.curves[name] = _evaluations(trial)
                _require_final_score(trial)
            record.outcome = "finished"
        except (Pruned, NumericalFault) as error:
            record.outcome = "pruned" if isinstance(error, Pruned) else "failed"
            record.cause = str(error).splitlines()[0]
            link.report(record.cause)
        self._save(index, record)

    def _proposed(self, index: int) -> Record | None:
        """Asks Optuna for new values. Pruned trials rank below finished ones, and failed last."""
        optuna = _optuna()
        seed = seeds.integer(int(self.chosen.get("seed", 0)), "search", index)
        sampler = optuna.samplers.TPESampler(n_startup_trials=_AT_RANDOM, seed=seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        distributions = {key: each.distribution() for key, each in self.space.items()}
        records, goal = self._records().values(), self._goal()
        for record in records:
            known: dict[str, Any] = {"params": record.drawn, "distributions": distributions}
            if record.outcome == "finished":
                study.add_trial(optuna.trial.create_trial(value=record.score, **known))
            elif record.outcome != "running":
                lasted = sum(map(len, record.curves.values()))
                scores = {lasted: record.score} if record.outcome == "pruned" else {}
                known |= {"state": optuna.trial.TrialState.PRUNED, "intermediate_values": scores}
                study.add_trial(optuna.trial.create_trial(**known))
        tried = [record.drawn for record in records]  # These would only repeat a run.
        draws = (study.ask(distributions).params for _ in range(_MOST_PROPOSALS))
        new = (Record(space=self.space, goal=goal, drawn=x) for x in draws if x not in tried)
        return next(filter(self._can_work, new), None)

    def _can_work(self, record: Record) -> bool:
        """Whether the drawn settings are valid: a size may have to be a multiple of another."""
        try:
            command.resumed_config({}, self.chosen | record.settings)
        except UsageError:
            return False
        return True

    def _pruning(self, name: str, trial: Trial, link: sweeps.Link) -> sweeps.Link:
        """Returns a link that stops the run once an evaluation has shown it to be behind."""
        is_behind = False

        def report(line: str) -> None:
            nonlocal is_behind
            link.report(line)
            is_behind = self._is_behind(name, trial)

        def check_stop() -> None:
            link.check_stop()
            if is_behind:
                raise Pruned("Pruned: its best return is below the median of the finished trials.")

        return dataclasses.replace(link, report=report, check_stop=check_stop)

    def _is_behind(self, name: str, trial: Trial) -> bool:
        """Whether the median rule prunes a run, after its first third and before its end."""
        optuna, config, curve = _optuna(), trial.config, _evaluations(trial)
        last = (config.updates or config.steps) // config.eval_every
        pruner = optuna.pruners.MedianPruner(_BEFORE_PRUNING, n_warmup_steps=math.ceil(last / 3))
        study = optuna.create_study(direction="maximize", pruner=pruner)
        for record in self._records().values():
            if record.outcome == "finished":
                earlier = {"value": record.score, "intermediate_values": record.curves[name]}
                study.add_trial(optuna.trial.create_trial(**earlier))
        asked = study.ask()
        for evaluation, score in curve.items():
            asked.report(score, evaluation)
        return max(curve, default=last) < last and asked.should_prune()


def _require_scores(config: LoopConfig, options: SweepConfig) -> None:
    if not config.evaluation_episodes:
        raise UsageError("--search needs evaluations, but --eval_episodes is 0.")
    if config.task == NO_TASK and not options.tasks:
        raise UsageError("--search needs a --task to evaluate on.")
    if config.stop_at_return is not None:
        raise UsageError("--search compares runs of equal length, so it takes no --stop_at_return.")


def _evaluations(trial: Trial) -> dict[int, float]:
    """Returns the mean return of each fully scored evaluation, by its step in `eval_every`s."""
    scored, unscored = _test_curves(trial)
    if not scored:
        return {}
    [(steps, returns, _)] = binned([scored], 0)
    every, spoilt = trial.config.eval_every, unscored.xs if unscored else ()
    points = zip(steps, returns, strict=True)
    return {int(x // every): float(y) for x, y in points if x not in spoilt}


def _require_final_score(trial: Trial) -> None:
    """Refuses a run with an unscored episode in its last quarter: it would rank by the others."""
    scored, unscored = _test_curves(trial)
    if not scored or (unscored and unscored.xs[-1] > 0.75 * scored.xs[-1]):
        raise NumericalFault(f"A late evaluation episode of {trial.config.logdir} has no score.")


def _test_curves(trial: Trial) -> list[Curve | None]:
    """Returns the run's evaluation episodes that have a score, and those that have none."""
    path, names = trial.config.logdir / "metrics.jsonl", ("test/return", UNSCORED["test/return"])
    log = Log(path, names) if path.exists() else None
    return [log.curve("step", name) if log else None for name in names]


def _optuna() -> Any:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna
