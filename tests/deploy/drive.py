"""Drives environments with exports, where only TensorFlow can be imported.

Each line of input asks for one episode, as the JSON of [EXPORT, MODULE:ID, KWARGS].
"""

import json
import sys

for name in ("dreamer_tf", "softlearning_tf", "tensorflow_probability"):
    sys.modules[name] = None

import gymnasium as gym  # noqa: E402
import tensorflow as tf  # noqa: E402


def entry(observation, key):
    if not isinstance(observation, dict | tuple):
        return observation
    if isinstance(observation, dict) and key in observation:
        return observation[key]
    first, _, rest = key.partition("/")
    return entry(observation[int(first) if isinstance(observation, tuple) else first], rest)


def drive(folder, name, options):
    signatures = tf.saved_model.load(folder).signatures
    with open(f"{folder}/policy.json") as file:
        inputs = json.load(file)["inputs"].items()
    env = gym.make(name, disable_env_checker=True, **options)
    memory = signatures["initial_state"](batch_size=1) if "initial_state" in signatures else {}
    (observation, _), done = env.reset(seed=0), False
    while not done:
        given = {n: tf.constant([entry(observation, i["key"])], i["dtype"]) for n, i in inputs}
        result = signatures["serving_default"](**given, **memory)
        assert result["valid"].numpy().all()
        memory = {name: result[name] for name in memory}
        observation, _, terminated, truncated, _ = env.step(result["env_action"].numpy()[0])
        done = terminated or truncated


for line in sys.stdin:
    drive(*json.loads(line))
    print("done", flush=True)
