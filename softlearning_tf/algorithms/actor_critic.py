"""The networks that the SAC family shares: a Gaussian policy, critics, and their slow copies."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import tensorflow as tf

from dreamer_tf import seeds
from dreamer_tf.envs.sensors import ObservationSpec
from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.own import OwnEncoder
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import Watched, weights_of
from dreamer_tf.numerics import cloning, runtime
from dreamer_tf.numerics.distributions import Normal, TanhNormal
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.numerics.optimizer import Optimizer
from softlearning_tf.algorithms.config import AlgorithmConfig, ConvnetConfig, NetworkConfig, Variant
from softlearning_tf.algorithms.networks import (
    MLP,
    ConvEncoder,
    Observations,
    as_float,
    flattened,
    shifted,
)
from softlearning_tf.algorithms.pool import DISCOUNTS, NEXT_OBSERVATIONS, OBSERVATIONS
from softlearning_tf.experiments.environments import as_observed
from softlearning_tf.experiments.interface import Interface

CLONING = "cloning"  # In a batch of recorded data, the weight of the term that keeps to it.

_IMAGE_CONVNET = ConvnetConfig(normalization_type="layer")  # That of the original's pixel tasks.


@dataclasses.dataclass(frozen=True)
class Spaces:
    """The shape and dtype of each observation, and the size of an action.

    Attributes:
        images: The fields of each image, as plain values that an incident can store.
        extractor: Makes a user's own network under the given name, to read all observations.
    """

    shapes: Mapping[str, Sequence[int]]
    dtypes: Mapping[str, str]
    action_size: int
    images: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    extractor: Callable[[str], OwnEncoder] | None = None

    @classmethod
    def of(cls, interface: Interface) -> "Spaces":
        raw = sorted(interface.observations.items())
        spaces = [(key, as_observed(box.space())) for key, box in raw]
        shapes, dtypes = {k: v.shape for k, v in spaces}, {k: v.dtype.name for k, v in spaces}
        images = {key: dataclasses.asdict(image) for key, image in interface.images.items()}
        return cls(shapes, dtypes, interface.actions.size, images)


def part_of(batch: Tensors, prefix: str) -> Observations:
    return {k.removeprefix(prefix): v for k, v in batch.items() if k.startswith(prefix)}


def discounts_in(batch: Tensors, config: AlgorithmConfig) -> tf.Tensor:
    """`[N]`: the factor on the value of what follows, unless a row is terminal."""
    return batch.get(DISCOUNTS, tf.fill(tf.shape(batch["rewards"]), config.discount))


def cloning_term(
    step: Step, batch: Tensors, actions: tf.Tensor, values: tf.Tensor
) -> tuple[Tensors, Tensors]:
    """The policy's further loss terms and their metrics: none unless the batch has `CLONING`."""
    if CLONING not in batch:
        return {}, {}
    error = step.mean(cloning.squared_errors(actions, batch["actions"]))
    return {"cloning_loss": batch[CLONING] * step.magnitude(values) * error}, {
        "cloning_loss": error
    }


class Features:
    """Joins observations into `[N, size]`, in the order of their keys.

    An image gets a convnet, unless `preprocessors` gives it another or none.

    Attributes:
        image_layouts: The shape and the axis of the height of each image that is convolved.
    """

    def __init__(
        self, owner: str, config: NetworkConfig, spaces: Spaces, rng: np.random.Generator
    ) -> None:
        self.keys = tuple(sorted(config.observation_keys or spaces.shapes))
        named = config.preprocessors or {}
        convnets = {key: _IMAGE_CONVNET for key in spaces.images if key not in named}
        convnets |= {key: part.config for key, part in named.items() if part}
        self._images = {
            k: ObservationSpec(**image) for k, image in spaces.images.items() if k in convnets
        }
        for key in (*self.keys, *convnets):
            if key not in spaces.shapes:
                raise UsageError(
                    f"{owner} asks for the observation {key}, but there are only "
                    f"{', '.join(spaces.shapes)}.{suggestion(key, spaces.shapes)}"
                )
            if key in convnets and key not in self._images and len(spaces.shapes[key]) != 3:
                raise UsageError(f"The convnet of {owner} needs an image, which {key} is not.")
        self.encoders: dict[str, ConvEncoder] = {}
        self._own = spaces.extractor(f"{owner}_encoder") if spaces.extractor else None
        for key in (key for key in self.keys if key in convnets and not self._own):
            net = convnets[key]
            self.encoders[key] = ConvEncoder(
                f"{owner}_encoder{len(self.encoders) or ''}",
                list(zip(net.conv_filters, net.conv_kernel_sizes, net.conv_strides, strict=True)),
                net.normalization_type,
                net.downsampling_type == "pool",
                rng,
            )
        self.modules: list[Watched] = [self._own.module] if self._own else [*self.encoders.values()]
        self._convolved = [key for key in self.keys if key in convnets]
        self.image_layouts = {key: (spaces.shapes[key], 0) for key in self._convolved} | {
            key: (image.shape, image.height_axis) for key, image in self._images.items()
        }
        blank = {key: tf.zeros([1, *spaces.shapes[key]], spaces.dtypes[key]) for key in self.keys}
        self.size = self(blank).shape[1]

    def __call__(self, observations: Observations) -> tf.Tensor:
        if self._own:
            images = [tf.cast(observations[key], tf.float32) / 255 for key in self._convolved]
            others = [observations[key] for key in self.keys if key not in self._convolved]
            kinds = {"image": images, "state": others}
            return self._own({kind: tf.concat(some, -1) for kind, some in kinds.items() if some})
        parts = (
            self.encoders.get(key, as_float)(self._input(observations, key)) for key in self.keys
        )
        return tf.concat([flattened(part) for part in parts], axis=1)

    def vectors(self, observations: Observations) -> list[tf.Tensor]:
        """The observations that no convnet reads."""
        return [as_float(observations[key]) for key in self.keys if key not in self._convolved]

    def _input(self, observations: Observations, key: str) -> tf.Tensor:
        """An image becomes `[N, H, W, C]`: uint8, or else floats in [-1, 1]."""
        values, image = observations[key], self._images.get(key)
        if image is None or (values.dtype == tf.uint8 and image.height_axis == 0):
            return values
        values = image.channels_last(values, tf)
        return values if values.dtype == tf.uint8 else 2 * (values / image.white - 0.5)


class Actor(Protocol):
    features: Features
    modules: list[Watched]

    def __call__(self, observations: Observations, /) -> TanhNormal | Normal: ...


class QFunction(Protocol):
    features: Features
    modules: list[Watched]

    def __call__(self, observations: Observations, actions: tf.Tensor, /) -> tf.Tensor: ...


_Actor = TypeVar("_Actor", bound=Actor)
_Critic = TypeVar("_Critic", bound=QFunction)


class _Network:
    """Features, then an MLP that may take further inputs."""

    def __init__(
        self,
        name: str,
        config: NetworkConfig,
        spaces: Spaces,
        rng: np.random.Generator,
        extra_inputs: int,
        outputs: int,
    ) -> None:
        self.features = Features(name, config, spaces, rng)
        sizes = [self.features.size + extra_inputs, *config.hidden_layer_sizes, outputs]
        self.head = MLP(name, sizes, rng, config.activation, config.output_activation)
        self.modules: list[Watched] = [*self.features.modules, self.head]


class GaussianPolicy(_Network):
    def __init__(self, variant: Variant, spaces: Spaces, rng: np.random.Generator) -> None:
        config = variant.policy_params.config
        super().__init__("policy", config, spaces, rng, 0, 2 * spaces.action_size)
        self._family = TanhNormal if config.squash else Normal

    def __call__(self, observations: Observations, repeat: int = 1) -> TanhNormal | Normal:
        """The action distribution, with `repeat` neighbouring rows for each observation."""
        loc, spread = tf.split(_repeated(self.head(self.features(observations)), repeat), 2, axis=1)
        return self._family(loc, tf.nn.softplus(spread) + 1e-5)  # So that its log is finite.


class Critic(_Network):
    def __init__(
        self, name: str, config: NetworkConfig, spaces: Spaces, rng: np.random.Generator
    ) -> None:
        super().__init__(name, config, spaces, rng, spaces.action_size, 1)

    def __call__(
        self, observations: Observations, actions: tf.Tensor, repeat: int = 1
    ) -> tf.Tensor:
        """Values `[N]` of actions `[N, A]`, of which `repeat` in a row share an observation."""
        features = _repeated(self.features(observations), repeat)
        return tf.squeeze(self.head(tf.concat([features, actions], axis=1)), axis=1)


class ActorCritic(Generic[_Actor, _Critic]):
    """Made in the current Keras precision. The targets start as copies of the critics."""

    def __init__(
        self,
        variant: Variant,
        spaces: Spaces,
        actor: Callable[[Variant, Spaces, np.random.Generator], _Actor],
        critic: Callable[[str, NetworkConfig, Spaces, np.random.Generator], _Critic],
        unit_kernels: bool = False,
    ) -> None:
        rng = seeds.generator(variant.run_params.seed, "weights")
        names, config = [f"Q_{i}" for i in range(variant.critics)], variant.Q_params.config
        self.policy = actor(variant, spaces, rng)
        self.critics = [critic(name, config, spaces, rng) for name in names]
        self.targets = [critic(f"{name}_target", config, spaces, rng) for name in names]
        critics = [module for Q in self.critics for module in Q.modules]
        targets = [module for target in self.targets for module in target.modules]
        self.modules = [*self.policy.modules, *critics, *targets]
        self._copies = [
            pair
            for copy, source in zip(targets, critics, strict=True)
            for pair in _pairs(weights_of([copy]), weights_of([source]))
        ]
        self.target_pairs = [pair for pair in self._copies if pair[1].trainable]

        self._config = rates = variant.algorithm_params.config
        options: dict[str, Any] = {"float16": runtime.is_float16(), "unit_kernels": unit_kernels}
        self.critic_optimizers = [
            Optimizer(name, weights_of(Q.modules), rates.Q_lr, **options)
            for name, Q in zip(names, self.critics, strict=True)
        ]
        self.policy_optimizer = Optimizer(
            "policy", weights_of(self.policy.modules), rates.policy_lr, **options
        )
        self.reset_targets()

    def augmented(self, batch: Tensors, noise: Noise) -> Tensors:
        """The batch, with every image that a network convolves shifted at random."""
        batch, most = dict(batch), self._config.image_shift
        layouts = self.policy.features.image_layouts | self.critics[0].features.image_layouts
        for key, (shape, height_axis) in layouts.items() if most else ():
            for name in (OBSERVATIONS + key, NEXT_OBSERVATIONS + key):
                images = tf.reshape(batch[name], [-1, *shape])
                moved = shifted(images, height_axis + 1, most, noise)
                batch[name] = tf.reshape(moved, batch[name].shape)
        return batch

    def fit_critics(
        self,
        step: Step,
        batch: Tensors,
        target: tf.Tensor,
        reduce: Callable[[tf.Tensor], tf.Tensor],
    ) -> Tensors:
        """Stages a step of each critic on `reduce` of half its squared errors. Returns metrics."""
        observations = part_of(batch, OBSERVATIONS)
        step.signs.observations(*self.policy.features.vectors(observations))
        values = [Q(observations, batch["actions"]) for Q in self.critics]
        errors = [0.5 * tf.square(q - tf.stop_gradient(target)) for q in values]
        for optimizer, error in zip(self.critic_optimizers, errors, strict=True):
            step.minimize(optimizer, {f"{optimizer.name}_loss": reduce(error)})
        return {
            "Q_value-mean": step.mean(tf.stack(values)),
            "Q_loss-mean": step.mean(tf.stack(errors)),
        }

    def reset_targets(self) -> None:
        for target, source in self._copies:
            target.assign(source)


class Acting:
    """An `Actor` as the guard's `Policy`. It needs no state."""

    def __init__(self, policy: Actor, deterministic: bool) -> None:
        self.inputs = policy.features.keys
        self._policy, self._deterministic = policy, deterministic

    def initial_state(self, batch_size: int) -> tf.Tensor:
        return tf.zeros([batch_size, 0])

    def __call__(
        self, observation: Observations, state: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, tf.Tensor]:
        choices = self._policy(observation)
        if self._deterministic:
            return choices.median(), state
        return choices.sample_with_log_prob(noise)[0], state


def lowest(values: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.reduce_min(tf.stack(values), axis=0)


def _pairs(copies: Mapping[str, Any], sources: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """Each weight of a module's copy with its source, which may have running statistics besides."""
    by_place = {name.partition("/")[2]: weight for name, weight in sources.items()}
    return [(weight, by_place[name.partition("/")[2]]) for name, weight in copies.items()]


def _repeated(rows: tf.Tensor, times: int) -> tf.Tensor:
    if times == 1:
        return rows
    return tf.reshape(tf.tile(rows, [1, times]), [-1, rows.shape[1]])
