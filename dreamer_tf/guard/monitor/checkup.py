"""Checks a batch at intervals for signs that the agent is not learning, despite finite numbers."""

import collections
from collections.abc import Iterator, Mapping

import numpy as np

from dreamer_tf.guard.config import FlagNamer
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.guard.update.signs import DEAD_UNITS, POLICY_CHANGE
from dreamer_tf.symptoms import Symptom, Symptoms

EVERY, _EARLY, _EARLY_EVERY = 500, 1000, 100  # Updates.
_MOSTLY = 0.9  # Healthy ReLU layers on a small task often have two thirds of their units dead.
_JUMP = 1  # Nats. A healthy policy moves by about 0.01 in a round of updates.
_FAR = 5  # Times the largest sum of rewards.
_LARGE_OBSERVATION = 20  # A normaliser's outputs stay below it.


class Checkup:
    """Examines a batch at intervals, and reports the symptoms that show twice in a row."""

    def __init__(self, learner: Learner, flag_name: FlagNamer) -> None:
        self._learner, self._flag_name = learner, flag_name
        # Each of the three is by kind of update, since each kind trains other modules.
        self._updates = collections.Counter[frozenset[str]]()
        self._suspected: dict[frozenset[str], Symptoms] = {}
        self._confirmed = collections.defaultdict[frozenset[str], Symptoms](dict)
        self._largest_reward = 1.0

    @property
    def symptoms(self) -> Symptoms:
        items = (item for found in self._confirmed.values() for item in found.items())
        return dict(sorted(items, key=lambda item: item[1] is not None))

    def after_update(
        self, batch: Mapping[str, np.ndarray], largest_reward: float, approx_kl: float = 0
    ) -> Symptoms:
        """Counts the update. After a checkup, returns the confirmed symptoms of a `collapse`.

        Args:
            approx_kl: The update's metric. A high one triggers a checkup, since it soon passes.
        """
        kind = frozenset(batch)
        count = self._updates[kind] = self._updates[kind] + 1
        is_urgent = approx_kl > _JUMP and not self._confirmed[kind].get("policy_jumps")
        if count % (_EARLY_EVERY if count < _EARLY else EVERY) and not is_urgent:
            return {}
        measures = self._learner.examine(batch)
        self._largest_reward = max(self._largest_reward, largest_reward, measures.get("reward", 0))
        found, before = dict(self._read(measures)), self._suspected.get(kind, {})
        self._confirmed[kind] |= {k: v for k, v in found.items() if not v or before.get(k)}
        self._suspected[kind] = found
        return {name: found[name] for name in self.collapse(measures) if before.get(name)}

    def collapse(self, measures: Mapping[str, float]) -> list[str]:
        """Lists the symptoms that stop all learning. Dead units only count if all are dead."""
        harmless = {"temperature_at_bound"}
        if max(self._dead_shares(measures).values(), default=0) < 1:
            harmless.add("dead_units")
        return [name for name, symptom in self._read(measures) if symptom and name not in harmless]

    def reset(self) -> None:
        """Clears the symptoms after a rollback, and returns to frequent checkups."""
        self._updates.clear()
        self._suspected.clear()
        for found in self._confirmed.values():
            found.update(dict.fromkeys(found))

    def _read(self, measures: Mapping[str, float]) -> Iterator[tuple[str, Symptom | None]]:
        def judged(is_present: bool, evidence: str, advice: str) -> Symptom | None:
            return Symptom(evidence, advice) if is_present else None

        rescale = self._rescaling(measures)
        for_actor = rescale or f"Start a new run with a lower {self._rate_of('actor', 'policy')}."
        if (share := measures.get("saturated")) is not None:
            evidence = f"Without noise, {share:.0%} of the action's dimensions stay at one bound."
            yield "saturated_actor", judged(share >= 0.5, evidence, for_actor)
        if (same := measures.get("same choice", 0)) > 0.98:
            evidence = f"The policy makes the same choice in {same:.1%} of all pairs of states."
            yield "collapsed_entropy", Symptom(evidence, for_actor)
        elif same or "deviation" in measures:
            # Without an entropy bonus, a policy that has solved its task ends as narrow.
            deviation, is_blind = measures.get("deviation", 1), measures.get("spread", 1) < 0.05
            evidence = f"The policy takes one action in all states, give or take {deviation:.2g}."
            yield "collapsed_entropy", judged(deviation < 1e-3 and is_blind, evidence, for_actor)
        if (change := measures.get(POLICY_CHANGE)) is not None:
            evidence = f"The policy is {change:.3g} nats from the one that collected its rollout."
            advice = f"Lower {self._rate_of('actor', 'policy')}, or {self._flag_name('epochs')}."
            yield "policy_jumps", judged(change > _JUMP, evidence, advice)
        if (divergence := measures.get("divergence")) is not None:
            evidence = f"The posterior is {divergence:.2g} nats from the prior, so it sees nothing."
            advice = f"Raise {self._flag_name('free_nats')}, or give the KL terms less weight."
            yield "collapsed_posterior", judged(divergence < 0.01, evidence, advice)
        if "temperature over lowest" in measures:
            yield "temperature_at_bound", _temperature(measures)
        if (value := measures.get("value")) is not None:
            bound = self._largest_reward * measures["horizon"]
            evidence = f"Values average {value:.3g}, but the rewards allow at most {bound:.3g}."
            advice = f"Lower {self._rate_of('value', 'critic', 'Q_0')}, or the discount."
            yield "values_beyond_rewards", judged(value > _FAR * bound, evidence, advice)
        if dead := self._dead_shares(measures):
            module = max(dead, key=dead.__getitem__)
            evidence = (
                f"In the last hidden layer of {module}, {dead[module]:.0%} of the units give the "
                "same output for every input."
            )
            advice = rescale or f"Start a new run with a lower {self._rate_of(module)}."
            yield "dead_units", judged(dead[module] >= _MOSTLY, evidence, advice)

    def _rescaling(self, measures: Mapping[str, float]) -> str | None:
        """Advises rescaling if observations are large enough to saturate a network."""
        if (size := measures.get("observation", 0)) < _LARGE_OBSERVATION:
            return None
        flag = self._flag_name("normalize_observations")
        return (
            f"The observations' scale is too large: an entry averages {size:.4g} in magnitude. "
            f"Start a new run with {flag}, or scale them to about 1."
        )

    def _rate_of(self, *modules: str) -> str:
        """Names the setting for the learning rate of the first of `modules` that is trained."""
        for module in modules:
            if optimizer := self._learner.optimizer_of(module):
                return self._flag_name(f"{optimizer}_lr")
        return "learning rate"

    def _dead_shares(self, measures: Mapping[str, float]) -> dict[str, float]:
        """Returns the share of dead units in each trained module."""
        shares = {k.removeprefix(DEAD_UNITS): v for k, v in measures.items() if DEAD_UNITS in k}
        return {module: v for module, v in shares.items() if self._learner.optimizer_of(module)}


def _temperature(measures: Mapping[str, float]) -> Symptom | None:
    if measures["temperature over highest"] > 0.99:
        return Symptom(
            "The temperature has risen to its upper bound, and the entropy is still too low.",
            "Lower the target entropy, or scale the rewards down.",
        )
    if measures["temperature over lowest"] < 1.01:
        return Symptom(
            "The temperature has fallen to its lower bound, so nothing rewards exploring.",
            "Raise the target entropy, or scale the rewards up.",
        )
    return None
