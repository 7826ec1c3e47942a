"""Which factories of environments count as the same."""

import argparse
import functools
import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from dreamer_tf.envs import factories
from tests.support import ROOT
from tests.toy import Lamp

SCRIPT = """
import dataclasses, functools, json, pathlib, gymnasium as gym
from dreamer_tf.envs.factories import fingerprint

@dataclasses.dataclass
class Options:
    pay: float = {pay}

class Own(gym.Env):
    action_space = gym.spaces.Box(-1, 1, (1,))
    def __init__(self, pay={pay}):
        super().__init__()
        self.pay = pay in {{"a", "b", "c"}}

OPTIONS, NAMES = Options(), {{"a", "b", "c", {pay}, pathlib.Path("d")}}
def helper(depth): return helper(depth - 1) if depth else OPTIONS.pay
def make(): return gym.make("Pendulum-v1", g=helper(2))
each = make, Own, lambda: Own(), lambda: [name for name in NAMES], functools.partial(make)
print(json.dumps([fingerprint(factory) for factory in each]))
"""


def closure(value):
    return lambda: Lamp(pay=value)


def with_default(value):
    return lambda pay=value: Lamp(pay=pay)


class Maker:
    def __init__(self, pay):
        self.pay = pay

    def __call__(self):
        return Lamp(pay=self.pay)


def compared(first, second):
    return factories.compare(*map(factories.fingerprint, (first, second)))


@pytest.mark.parametrize(
    "factory_of",
    [
        closure,
        with_default,
        Maker,
        lambda value: Maker(value).__call__,
        lambda value: eval(f"lambda: Lamp(pay={value})"),
        lambda value: eval("lambda: PAY", {"PAY": value}),
        lambda value: functools.partial(Lamp, value),
        lambda value: functools.partial(Lamp, pay=value),
        lambda value: functools.partial(closure(value)),
        lambda value: closure({"deep": [argparse.Namespace(pay=value)]}),
        lambda value: closure(np.insert(np.zeros(5000), 2500, value)),
        lambda value: (Lamp, Maker, closure)[value],
    ],
)
def test_other_code_or_values_make_another_factory(factory_of):
    assert compared(factory_of(1), factory_of(1)) == ([], [])
    assert compared(factory_of(1), factory_of(2))[0]


def test_what_cannot_be_compared_is_named():
    assert compared(closure(threading.Lock()), closure(1)) == ([], ["variable value"])
    now = factories.fingerprint(closure(1))
    older = {key.replace(factories.CODE, "code in Python 3.0"): x for key, x in now.items()}
    assert factories.compare(older, now) == ([], [factories.CODE])


def test_a_script_has_the_same_factories_each_time_unless_it_is_edited():
    def printed(pay, seed, lines=0):
        env = os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": str(ROOT)}
        words = [sys.executable, "-c", "\n" * lines + SCRIPT.format(pay=pay)]
        return json.loads(subprocess.check_output(words, env=env))

    first, again, edited = printed(1, "1"), printed(1, "2", lines=3), printed(2, "1")
    for fingerprint, same, other in zip(first, again, edited, strict=True):
        assert factories.compare(fingerprint, same) == ([], [])
        assert factories.compare(fingerprint, other)[0]
