"""The collector on hand-made steps, in which agents come and go."""

import numpy as np

from dreamer_tf.engine.collector import Collector
from dreamer_tf.envs.steps import Steps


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
