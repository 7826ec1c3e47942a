"""Drives an environment for one episode with an export, where only TensorFlow can be imported.

usage: python drive.py EXPORT MODULE:ID KWARGS
"""

import json
import sys

for name in ("dreamer_tf", "softlearning_tf", "tensorflow_probability"):
    sys.modules[name] = None

import gymnasium as gym  # noqa: E402
import tensorflow as tf  # noqa: E402

folder, name, options = sys.argv[1:]
model = tf.saved_model.load(folder)
with open(f"{folder}/policy.json") as file:
    inputs = json.load(file)["inputs"]
env = gym.make(name, disable_env_checker=True, **json.loads(options))


def entry(observation, key):
    if not isinstance(observation, dict | tuple):
        return observation
    if isinstance(observation, dict) and key in observation:
        return observation[key]
    first, _, rest = key.partition("/")
    return entry(observation[int(first) if isinstance(observation, tuple) else first], rest)


memory = {}
if "initial_state" in model.signatures:
    memory = model.signatures["initial_state"](batch_size=1)
(observation, _), done = env.reset(seed=0), False
while not done:
    given = {n: tf.constant([entry(observation, i["key"])], i["dtype"]) for n, i in inputs.items()}
    result = model.signatures["serving_default"](**given, **memory)
    assert result["valid"].numpy().all()
    memory = {name: result[name] for name in memory}
    observation, _, terminated, truncated, _ = env.step(result["env_action"].numpy()[0])
    done = terminated or truncated
