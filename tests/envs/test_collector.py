"""The collector on hand-made steps, in which agents come and go."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dreamer_tf.engine.collector import Collector
from dreamer_tf.envs.steps import Steps, objects


def rows(ids, seen, **columns):
    flags = {key: np.isin(ids, x) for key, x in columns.items() if key.startswith("is_")}
    rewards = np.array(seen, float) / 10
    return Steps.of(ids, {"x": np.array(seen)}, reward=rewards, **flags)


def outline(trajectories):
    return [
        (t.id, t.episode, t.steps.observation["x"].tolist(), t.score, t.length, t.is_cut)
        for t in trajectories
    ]


def test_parts_of_an_episode_share_a_row_and_carry_the_whole_score():
    def convert(steps):
        return steps.replace(extras={"twice": 2 * steps.observation["x"]})

    collector, ended = Collector(lambda steps: steps.id[:, None], convert=convert, horizon=2), []
    for t, x in enumerate([70, 10, 20, 30, 40, 50]):
        ended += collector.add(rows([5], [x], is_first=[5] * (t == 0), is_last=[5] * (t == 5)))[1]
        assert (collector.decide() is None) == (t == 5)
    assert outline(ended) == [
        (5, 0, [70, 10, 20], 3, 2, False),
        (5, 0, [20, 30, 40], 10, 4, False),
        (5, 0, [40, 50], 15, 5, False),
    ]
    assert [t.steps.extras["twice"][:-1].tolist() for t in ended] == [[140, 20], [40, 60], [80]]


def test_episodes_end_in_the_order_of_their_rows_and_a_lost_one_is_forgotten():
    forgotten = []
    collector = Collector(lambda steps: steps.id[:, None], forget=forgotten.append)
    collector.add(rows([3, 0, 1, 2], [0] * 4, is_first=[0, 1, 2, 3]))
    assert collector.decide()[0].tolist() == [3, 0, 1, 2]
    collector.add(rows([0, 1, 2, 3], [10, 20, 30, 40]))
    collector.decide()
    steps = rows([2, 1, 0, 3], [50, 60, 70, 80], is_lost=[1, 2], is_flawed=[2], is_last=[0])
    sound, ended = collector.add(steps)
    assert outline(ended) == [(2, 3, [0, 30], 3, 1, True), (0, 1, [0, 10, 70], 8, 2, False)]
    assert (sound.id.tolist(), forgotten) == ([0, 3], [2])
    collector.add(rows([0], [0], is_first=[0]))
    assert collector.waiting.id.tolist() == [3, 0]
    assert collector.open_actions == 2


def test_an_observation_that_turns_from_integers_to_floats_is_not_rounded():
    collector = Collector(lambda steps: steps.id[:, None])
    collector.add(rows([0], [1], is_first=[0]))
    collector.decide()
    [episode] = collector.add(rows([0], [0.5], is_last=[0]))[1]
    assert episode.steps.observation["x"].tolist() == [1, 0.5]


@given(st.integers(0, 999))
def test_without_rows_the_same_episodes_end_and_the_same_are_void(seed):
    collectors = [Collector(lambda steps: steps.id[:, None], keeps_rows=x) for x in (True, False)]
    rng, ids, is_open = np.random.default_rng(seed), np.arange(4), np.zeros(4, bool)
    for t in range(30):
        is_last, is_lost, is_flawed = (rng.random((3, 4)) < [[0.2], [0.1], [0.5]]) & is_open
        flags = {"is_last": is_last, "is_lost": is_lost, "is_flawed": is_flawed & is_lost}
        info = objects({key: float(t) for key in "ab" if rng.random() < 0.3} for _ in ids)
        steps = Steps.of(ids, {}, reward=rng.normal(size=4), is_first=~is_open, info=info, **flags)
        kept, plain = (
            [(e.id, e.episode, e.score, e.length, e.is_cut, e.info) for e in each.add(steps)[1]]
            for each in collectors
        )
        assert kept == plain
        void = sorted({*ids[is_lost].tolist()} - {id for id, *_ in kept})
        assert [each.voided for each in collectors] == [void, void]
        for each in collectors:
            each.decide()
        is_open = ~(is_last | is_lost)
