"""The made-up inputs that both trainers get. It needs only NumPy, in either one's environment."""

import zlib

import numpy as np

# A vector, a goal, an image [H, W, C], and up to four entities.
SHAPES, GOAL = [(3,), (2,), (5, 6, 3), (4, 3)], 1
LENGTHS = (6, 3)  # An episode's two trajectories, of which a horizon cuts the first.
NETWORK = {"hidden_units": 8, "num_layers": 2, "vis_encode_type": "match3"}
MEMORY = {"memory": {"sequence_length": 4, "memory_size": 6}}
# The original's SAC counts filler rows in its losses, which is a fault.
_NO_FILLER = {"memory": {"sequence_length": 3, "memory_size": 6}}
_OWN = {"network_settings": NETWORK | {"num_layers": 1}}
_EXTRINSIC = {"extrinsic": {"gamma": 0.9, "strength": 2.0}}
_RND = {"rnd": {"gamma": 0.8, "strength": 0.1, **_OWN}}
_MODULES = {
    "curiosity": {"strength": 0.5, **_OWN},
    "gail": {"demo_path": "none.demo", "use_actions": True, **_OWN},
}


def _case(kind, actions, ending, network=(), signals=(), **hyperparameters):
    settings = {
        "trainer_type": kind,
        "max_steps": 90,
        "hyperparameters": {"batch_size": 12, "buffer_size": 99, **hyperparameters},
        "network_settings": NETWORK | {"normalize": True} | dict(network),
        "reward_signals": _EXTRINSIC | dict(signals),
    }
    return {"settings": settings, "actions": actions, "ending": ending}


CASES = {
    "ppo": _case("ppo", (2, (3, 2)), "end", signals=_RND, epsilon=0.3, beta=0.1),
    "ppo_memory": _case("ppo", (2, (3, 2)), "time limit", MEMORY),
    "ppo_shared": _case("ppo", (0, (3,)), "end", MEMORY | {"normalize": False}, shared_critic=True),
    "poca": _case("poca", (2, (3,)), "end"),
    "poca_memory": _case("poca", (1, ()), "early end", MEMORY),
    "sac_memory": _case("sac", (2, ()), "end", _NO_FILLER, init_entcoef=0.3),
    "sac_modules": _case("sac", (0, (3, 2)), "end", signals=_MODULES | _RND, init_entcoef=0.3),
}


def numbers(name, *shape):
    """float32 in [-1, 1], the same for the same name."""
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape).astype("f")


def weight(name, shape):
    """By our name and shape. A target network differs from its source."""
    return numbers(name, *shape) * (1.5 / np.prod(shape[:-1]) ** 0.5 if shape[1:] else 0.3)


def observations(who, time):
    seen = [numbers(f"{who} {time} {shape}", *shape) for shape in SHAPES]
    seen[2] = np.abs(seen[2])
    seen[3][time % 5 :] = 0
    return seen


def decision(who, time, actions):
    """The continuous draws, the choices, their log-probabilities, the mask and the memory."""
    (count, branches), name = actions, f"{who} {time}"
    choices = [(time + len(who)) % size for size in branches]
    allowed = [k == c or (k + time) % 3 > 0 for c, n in zip(choices, branches) for k in range(n)]  # noqa: B905
    log_probs = numbers(f"{name} log", count + len(branches)) / 2 - 1
    memory = numbers(f"{name} memory", 6)
    return numbers(f"{name} draw", count), choices, log_probs, np.array(allowed, bool), memory


def rewards(who, time):
    """Its own, and the group's."""
    return float(numbers(f"{who} {time} reward", 1)[0]), 0.1 * time


def mates(time, ending):
    """Each one's name, and whether it is done. One leaves after the fifth decision."""
    stays = ("stays", time + 1 == sum(LENGTHS) and ending == "end")
    return [stays, ("leaving", time == 4)] if time <= 4 else [stays]
