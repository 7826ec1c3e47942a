"""Counts the floating-point operations in the products of one update, from pixels."""

import math
from typing import Any

from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.agents.dreamer.v3.config import DreamerV3Config
from dreamer_tf.settings.schema import Tag

_DEFAULT_V1 = {"encoder": 220.0, "decoder": 360.0, "imagination": 370.0}


def gflop(config: Any, weights: dict[str, Any]) -> dict[str, float]:
    """By part. For v1, it is known at the default sizes alone."""
    if isinstance(config, DreamerV3Config):
        return _of_v3(config, weights)
    sizes = {"batch_size", "batch_length", "horizon", *config.tagged(Tag.WEIGHTS)}
    is_default = config.model_dump(include=sizes) == DreamerConfig().model_dump(include=sizes)
    return _DEFAULT_V1 if is_default else {}


def _of_v3(config: DreamerV3Config, weights: dict[str, Any]) -> dict[str, float]:
    """As they are computed here: a decoder stage has 9 taps for each output, where it defines 25.

    A trained layer costs three products, or two if its input needs no gradient.
    """
    pixels = {f"encoder/h{i}": (64 >> i) ** 2 for i in range(4)} | {
        f"decoder/{name}": (8 << i) ** 2 * 9 / 25
        for i, name in enumerate(["h0", "h1", "h2", "hout"])
    }

    def forward(*prefixes: str) -> float:
        products = sum(
            math.prod(weight.shape) * pixels.get(name.removesuffix("/kernel"), 1)
            for name, weight in weights.items()
            if name.startswith(prefixes) and name.endswith("/kernel")
        )
        return 2 * products * config.batch_size * config.batch_length / 1e9

    steps = config.horizon
    trained_heads = 3 * forward("actor/", "value/") - forward("actor/h0", "value/h0")
    return {
        "encoder": 3 * forward("encoder/") - forward("encoder/h0"),
        "decoder": 3 * forward("decoder/"),
        "filtering": 3 * forward("rssm/", "reward/", "pcont/", "value/"),
        "imagination": steps * (forward("rssm/", "actor/") - forward("rssm/posterior")),
        "heads": steps * (trained_heads + forward("reward/", "pcont/", "slow_value/")),
    }
